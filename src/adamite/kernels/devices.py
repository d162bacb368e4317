"""What sets one kind of device apart from the others."""

import functools
import warnings

import torch
from torch import Tensor

from adamite.maths.coefficients import Scalar

# Devices on which `data_ptr()` is a byte address. On MPS, for one, it is the handle of a buffer.
WITH_ADDRESSES = {"cpu", "cuda", "xpu"}


def scalar_for(device: torch.device, value: Scalar, dtype: torch.dtype) -> Scalar:
    """A scalar that tensors on `device` can be combined with. One on the CPU already is."""
    if not isinstance(value, Tensor):
        return value
    return value.to(value.device if value.is_cpu else device, dtype)


def is_capturing(device: torch.device | None) -> bool:
    """Whether work on the current stream of this kind of device is being recorded in a graph, and not run."""
    module = None if device is None else getattr(torch, device.type, None)
    # Not every kind has graphs. Asking one that is not in use yet would start it.
    if module is None or not hasattr(module, "is_current_stream_capturing"):
        return False
    return bool(module.is_initialized() and module.is_current_stream_capturing())


class LateRead:
    """Copies of some tensors of one device, which the host gets without waiting for it."""

    def __init__(self, *tensors: Tensor, has_stream: bool = True) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        stream = torch.accelerator.current_stream(tensors[0].device) if has_stream else None
        self._arrival = None if stream is None else stream.record_event()

    def values(self) -> list[Tensor] | None:
        """None until they have arrived."""
        return self._copies if self._arrival is None or self._arrival.query() else None


@functools.cache
def warn_once(message: str) -> None:
    """For a kernel that this machine cannot run."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)
