"""Remembering the processors that this process could use before it imported torch.

If OMP_PROC_BIND or a similar variable is set, that import pins the thread to one processor. A command that
the launcher starts must not inherit the pinning.
"""

import os
import sys

_AT_START = os.sched_getaffinity(0) if sys.platform == "linux" else set()


def restore() -> None:
    if sys.platform == "linux":
        os.sched_setaffinity(0, _AT_START)
