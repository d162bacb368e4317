"""Run each from the repository's root as a module, such as `python -m benchmarks.cpu.step`."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
