"""Sending tables to the device without waiting for it, in eager steps and in captured ones."""

import ctypes
import threading

import torch
from torch import Tensor

from adamite.kernels.triton.layout import WORD

_captured: list[Tensor] = []


def keep_for_replays(*tensors: Tensor) -> None:
    """A replay reads the same memory as its capture did, and nothing tells when a graph has been dropped."""
    _captured.extend(tensors)


class _Reserve:
    """Pinned memory that is set aside for captures, because torch 2.10 cannot allocate any during one."""

    _FEWEST_BYTES = 1 << 20
    # How many captures in a row it allows for, with no eager step in between to refill it.
    _CAPTURES = 8

    def __init__(self) -> None:
        self._memory: Tensor
        self._bytes_left, self._lock = 0, threading.Lock()

    def refill(self, bytes_of_a_step: int, device: torch.device) -> None:
        if self._bytes_left < self._CAPTURES * bytes_of_a_step:
            with self._lock:
                self._memory = _pinned(max(2 * self._CAPTURES * bytes_of_a_step, self._FEWEST_BYTES), device)
                self._bytes_left = self._memory.nbytes

    def take(self, size: int, device: torch.device) -> Tensor:
        with self._lock:
            if size > self._bytes_left:
                return _pinned(size, device)
            self._bytes_left -= size
            return self._memory.narrow(0, self._bytes_left // WORD, size // WORD)


reserve = _Reserve()


def _pinned(size: int, device: torch.device) -> Tensor:
    return torch.empty(size // WORD, dtype=torch.int64, device="cpu", pin_memory=device.type != "cpu")


def upload(data: bytes, device: torch.device, is_captured: bool) -> Tensor:
    """Copy whole words to the device, through buffers that no later step writes to.

    torch's allocators hand neither buffer out again before the work queued on it has run. So the host
    can be any number of steps ahead.
    """
    if is_captured:
        staged = reserve.take(len(data), device)
        keep_for_replays(staged)
    else:
        staged = _pinned(len(data), device)
    ctypes.memmove(staged.data_ptr(), data, len(data))
    return staged.to(device, non_blocking=True, copy=True)
