"""Copies data to the device without waiting for it, in eager steps and during the capture of a CUDA graph."""

import ctypes
import threading

import torch
from torch import Tensor

from adamite.kernels.triton.abi import WORD

# The tensors that captured graphs read.
_captured: list[Tensor] = []


def keep_for_replays(*tensors: Tensor) -> None:
    """Keep these tensors alive for good.

    A replay reads the same memory as its capture did, and torch does not report when a graph is dropped.
    """
    _captured.extend(tensors)


class _Reserve:
    """Pinned memory that is set aside for captures, because torch 2.10 cannot allocate any during one."""

    _FEWEST_BYTES = 1 << 20
    # The reserve lasts for this many captures, even if no eager step refills it in between.
    _CAPTURES = 8

    def __init__(self) -> None:
        self._memory: Tensor
        self._bytes_left, self._lock = 0, threading.Lock()

    def refill(self, step_bytes: int, device: torch.device) -> None:
        """Allocate a new reserve if too little is left for steps that upload this many bytes each."""
        if self._bytes_left < self._CAPTURES * step_bytes:
            with self._lock:
                self._memory = _pinned(max(2 * self._CAPTURES * step_bytes, self._FEWEST_BYTES), device)
                self._bytes_left = self._memory.nbytes

    def take(self, size: int, device: torch.device) -> Tensor:
        """Return `size` bytes of the reserve, or try to allocate them if it has too few left."""
        with self._lock:
            if size > self._bytes_left:
                return _pinned(size, device)
            self._bytes_left -= size
            return self._memory.narrow(0, self._bytes_left // WORD, size // WORD)


reserve = _Reserve()


def _pinned(size: int, device: torch.device) -> Tensor:
    return torch.empty(size // WORD, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu")


def upload(data: bytes, device: torch.device, is_captured: bool) -> Tensor:
    """Copy data to a new int64 tensor on the device, through a pinned buffer that no later step writes to.

    torch's allocators reuse neither buffer before the work that is queued on it has run. So the host can
    be any number of steps ahead.
    """
    if is_captured:
        staged = reserve.take(len(data), device)
        keep_for_replays(staged)
    else:
        staged = _pinned(len(data), device)
    ctypes.memmove(staged.data_ptr(), data, len(data))
    return staged.to(device, non_blocking=True, copy=True)
