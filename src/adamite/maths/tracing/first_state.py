"""Finding out which slots a rule's `first_state` makes, without the memory for them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adamite import _torch
from adamite.maths.slots import GRAD, PARAM, SLOTS, Shape, Slot, moment_dtype, weight_dtype
from adamite.maths.tracing.groups import Form, Group

_FILLS = {
    name: value
    for kind, value in (("zeros", 0.0), ("ones", 1.0))
    for name in (kind, f"{kind}_like", f"new_{kind}")
}
# These take a shape, and so show that a 0-d entry is not meant to be like a 0-d parameter.
_SIZED = {"zeros", "ones", "full", "tensor", "new_zeros", "new_ones", "new_full", "new_tensor"}


class _Makers(TorchFunctionMode):
    """Notes the function that made each tensor, and the number that it was filled with."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[int, tuple[Tensor, str, float | None]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__
        if isinstance(result, Tensor) and id(result) not in self.made:
            self.made[id(result)] = result, name, _FILLS.get(name)
        # A write through `.data` does not count as one of the tensor's own.
        if name in ("__get__", "__set__") and func.__self__.__name__ == "data":
            self.made[id(args[0])] = args[0], name, None
        return result


class _WatchedGroup(dict[str, Any]):
    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.read: Group = {}

    def __getitem__(self, key: str) -> Any:
        self.get(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        return self.get(key, Form.ABSENT) is not Form.ABSENT

    def get(self, key: str, default: Any = None) -> Any:
        self.read[key] = super().get(key, Form.ABSENT)
        return super().get(key, default)


def probe(
    owner: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, group: Group
) -> tuple[list[Slot], Group]:
    """The slots for a real weight of this kind, and the entries of the group that they depend on."""
    watched = _WatchedGroup(group)
    with suppress(Exception), torch.device("meta"):
        return _slots(owner, torch.empty(shape, dtype=dtype), watched), watched.read
    # It needs values, or else it has a mistake, which is now raised.
    with same_random_numbers(device), torch.device(device):
        return _slots(owner, torch.ones(shape, dtype=dtype, device=device), watched), watched.read


@contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """For a call that is only a rehearsal."""
    has_generator = device.type not in ("cpu", "meta")
    kind = device.type if has_generator else "cpu"
    with torch.random.fork_rng([device] if has_generator else [], device_type=kind):
        yield


def _slots(owner: Any, weight: Tensor, group: Group) -> list[Slot]:
    with torch.inference_mode(False), torch.no_grad(), _Makers() as makers:
        state = owner.first_state(weight, group)
    slots = []
    for key, value in checked(owner, state).items():
        _, maker, fill = makers.made.get(id(value), (None, "", None))
        fill = None if fill is None or _torch.version(value) else fill
        if (
            value.shape == weight.shape
            and value.dtype == weight.dtype
            and (value.dim() or maker not in _SIZED)
        ):
            slots.append(Slot(key, Shape.LIKE_PARAM, moment_dtype if fill == 0 else weight_dtype, fill))
        elif value.dim() == 0 and value.dtype in (torch.float32, torch.float64):
            slots.append(Slot(key, Shape.SCALAR, partial(_always, value.dtype), fill))
        else:
            slots.append(
                Slot(key, Shape.OTHER, partial(_always, value.dtype), fill, own_shape=(*value.shape,))
            )
    return slots


def _always(dtype: torch.dtype, *_: object) -> torch.dtype:
    return dtype


def checked(owner: Any, state: Any) -> dict[str, Tensor]:
    """What `first_state` has returned, unless it is no state."""
    where = _torch.place_of(owner.first_state)
    if not isinstance(state, Mapping):
        raise TypeError(f"{where} must return a dict of tensors, not {type(state).__name__}")
    for key, value in state.items():
        if not isinstance(key, str) or key in (PARAM, GRAD, *SLOTS):
            raise ValueError(f"{where} returns the key {key!r}, which is not a string or is Adamite's own")
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise TypeError(
                f"{where} must give {key!r} a dense tensor, not {value!r}; a number can be a 0-d one"
            )
    return dict(state)
