"""Helpers that hide the differences between types of device from the kernels and the engine."""

import functools
import warnings

import torch
from torch import Tensor

from adamite import _torch
from adamite.maths.coefficients import Scalar

# Devices on which `data_ptr()` is a byte address. On MPS, for one, it is the handle of a buffer.
WITH_ADDRESSES = {"cpu", "cuda", "xpu"}


def scalar_for(device: torch.device, value: Scalar, dtype: torch.dtype) -> Scalar:
    """Cast a tensor scalar for use with tensors on `device`. It need not move if it is on the CPU."""
    if not isinstance(value, Tensor):
        return value
    return value.to(value.device if value.is_cpu else device, dtype)


def is_capturing(device: torch.device | None) -> bool:
    """Tell whether the current stream of this type of device is being captured into a graph."""
    module = None if device is None else getattr(torch, device.type, None)
    # Not every backend has graphs, and asking one that is not in use yet would initialize it.
    if module is None or not hasattr(module, "is_current_stream_capturing"):
        return False
    return bool(module.is_initialized() and module.is_current_stream_capturing())


@functools.cache
def multiplies_bfloat16(device: torch.device) -> bool:
    """Tell whether a device has instructions for bfloat16 matrix products. Emulated ones are far slower."""
    if device.type == "cpu":
        return _torch.cpu_multiplies_bfloat16()
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


class AsyncHostCopy:
    """An asynchronous copy of some tensors from one device, which the host can poll without waiting."""

    def __init__(self, *tensors: Tensor, has_stream: bool = True) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        stream = torch.accelerator.current_stream(tensors[0].device) if has_stream else None
        self._done = None if stream is None else stream.record_event()

    def values(self) -> list[Tensor] | None:
        """Return the copies on the host, or None if the device has not finished them yet."""
        return self._copies if self._done is None or self._done.query() else None


@functools.cache
def warn_once(message: str) -> None:
    """Warn, once for each message, that a fused kernel cannot be used and a slower one takes its place."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)
