"""Runs a compiled loop on torch's intra-op thread pool, through torch's stable C ABI.

A pool of our own would compete with torch's for the cores, and would not obey `torch.set_num_threads`.
"""

import ctypes
import functools
import os
import sys
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

_LIBRARIES = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def entry_point() -> Any:
    """Return the C function `torch_parallel_for`."""
    library = Path(torch.__file__).parent / "lib" / _LIBRARIES.get(sys.platform, "libtorch_cpu.so")
    # conda installs the library elsewhere. torch has already loaded it, so its bare name is enough.
    function = ctypes.CDLL(str(library) if library.exists() else library.name).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    function.restype = ctypes.c_int32
    return function


def parallel_for(count: int, grain: int, loop: int, arguments: Sequence[int]) -> None:
    """Call the C function `loop(begin, end, arguments)` over `range(count)`, `grain` or more at a time."""
    words = array("Q", arguments)
    # OpenMP's workers do not survive a fork, and waiting for them would hang the child.
    if count and entry_point()(0, count, count if _forked else grain, loop, words.buffer_info()[0]):
        raise RuntimeError("torch_parallel_for failed")
