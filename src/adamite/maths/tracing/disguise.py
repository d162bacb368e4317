"""Letting small or empty tensors stand for a real weight, without misleading the code that looks at them."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adamite.maths.tracing.torch_ops import name_of

_FROM_SHAPE: dict[str, Any] = {
    "shape": lambda shape: shape,
    "size": lambda shape, dim=None: shape if dim is None else shape[dim],
    "dim": len,
    "ndim": len,
    "__len__": lambda shape: shape[0],
}


class Disguise(TorchFunctionMode):
    """Within it, tensors lie on the `actual` device, and report the real weight's.

    If a `shape` is given, every tensor that is not 0-d reports that too.
    """

    def __init__(self, actual: str, device: torch.device, shape: tuple[int, ...] | None = None) -> None:
        super().__init__()
        self._actual, self._device, self._shape = torch.device(actual), device, shape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name == "device":
            return self._device
        if name in _FROM_SHAPE and self._shape is not None and Tensor.dim(args[0]):
            return _FROM_SHAPE[name](torch.Size(self._shape), *args[1:], **kwargs)
        args = [self._actual if isinstance(x, torch.device) else x for x in args]
        return func(*args, **kwargs | ({"device": self._actual} if "device" in kwargs else {}))
