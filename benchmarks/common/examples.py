"""The manual's examples. They are scripts, which import each other by their bare names."""

import sys

from benchmarks import ROOT

sys.path.insert(0, str(ROOT / "docs" / "examples"))
import float32_matmul
import train as example

__all__ = ["example", "float32_matmul"]
