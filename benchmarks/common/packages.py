"""timm's optimizers, loaded as the tests load them."""

import sys

from benchmarks import ROOT

sys.path.append(str(ROOT / "tests" / "support"))
from packages import timms

__all__ = ["timms"]
