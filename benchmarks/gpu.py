"""Test and measure Adamite on a GPU. This only starts `gpu/command.py`, from any directory.

It is never imported: `benchmarks.gpu` is the folder, because Python prefers a package to a module.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from benchmarks.gpu.command import main

    sys.exit(main())
