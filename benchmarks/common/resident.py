"""Peaks of the resident set. Linux only."""

import ctypes
import re
from pathlib import Path

M_MMAP_THRESHOLD = -3
libc = ctypes.CDLL(None)


def fix_mmap_threshold():
    """Left to itself, malloc raises it, and freed tensors then stay in the resident set."""
    libc.mallopt(M_MMAP_THRESHOLD, 1 << 17)


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak(call):
    """How far the process grows during `call`."""
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident("VmRSS")
    call()
    return resident("VmHWM") - before


def megabytes(size):
    return f"{max(size, 0) / 1e6:,.1f}"
