"""The processors that this process could use before it imported torch.

With OMP_PROC_BIND or its like set, that import pins the thread to one of them. A command that the launcher
starts must not inherit that.
"""

import os
import sys

_AT_START = os.sched_getaffinity(0) if sys.platform == "linux" else set()


def restore() -> None:
    if sys.platform == "linux":
        os.sched_setaffinity(0, _AT_START)
