"""Finding out which slots a rule's `first_state` makes.

A pure one that looks only at the weight's shape, dtype and device is run in a sandbox on a meta tensor, which
takes no memory. The slots of any other are read off its real call, on the real weight.
"""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adamite import _torch
from adamite.maths import identity
from adamite.maths.formats.slots import GRAD, PARAM, SLOTS, Shape, Slot, moment_dtype, weight_dtype
from adamite.maths.identity import IdentityError
from adamite.maths.plain_call import Weight, read_only
from adamite.maths.tracing.captured import CapturedValues, is_same
from adamite.maths.tracing.disguise import Disguise
from adamite.maths.tracing.graph import Unfusable
from adamite.maths.tracing.groups import Form, Group
from adamite.maths.tracing.purity import is_constant
from adamite.maths.tracing.sandbox import Sandbox
from adamite.maths.tracing.torch_ops import name_of

_FILLS = {
    name: value
    for kind, value in (("zeros", 0.0), ("ones", 1.0))
    for name in (kind, f"{kind}_like", f"new_{kind}")
}
# These take a shape, and so show that a 0-d entry is not meant to be like a 0-d parameter.
_SIZED = {"zeros", "ones", "full", "tensor", "new_zeros", "new_ones", "new_full", "new_tensor"}
# The questions to which a disguised meta tensor gives the real weight's answer.
_QUESTIONS = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "is_floating_point"}


class Prediction(NamedTuple):
    """The slots for weights of one kind, or None if only the real call can tell, and what that rests on."""

    slots: list[Slot] | None
    entries: Group
    captured: CapturedValues

    def holds_for(self, group: Group) -> bool:
        for key, value in self.entries.items():
            if (now := group.get(key, Form.ABSENT)) is not value and not is_same(now, value):
                return False
        return self.captured.are_unchanged()


class _Makers(TorchFunctionMode):
    """Notes the function that made each tensor, and the number that it was filled with."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[int, tuple[Tensor, str, float | None]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), name_of(func)
        # Only small or likely entries are kept alive: the rest may be large scratch tensors.
        if isinstance(result, Tensor) and (name in _FILLS or name in _SIZED):
            self.made[id(result)] = result, name, _FILLS.get(name)
        if name == "data":  # A write through `.data` does not count as one of the tensor's own.
            self.made[id(args[0])] = args[0], name, None
        return result


class _WithoutValues(Disguise):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = super().__torch_function__(func, types, args, kwargs), name_of(func)
        if not (isinstance(result, Tensor) or name in _QUESTIONS or name.endswith("set_grad_enabled")):
            raise Unfusable(f"asks for `{name}`")
        return result


class _WatchedGroup(Mapping[str, Any]):
    def __init__(self, group: Group) -> None:
        self._group = group
        self.entries: Group = {}

    def __getitem__(self, key: str) -> Any:
        value = self._group.get(key, Form.ABSENT)
        self.entries[key] = [*value] if type(value) is list else value
        if not is_constant(tuple(value) if type(value) is list else value):
            raise Unfusable(f"reads the group's {key}")
        return [*value] if type(value) is list else self._group[key]

    def __iter__(self) -> Iterator[str]:
        raise Unfusable("goes through all of the group's entries")

    def __len__(self) -> int:
        return len([*iter(self)])


def predict(
    owner: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, group: Group
) -> Prediction:
    sandbox, watched = Sandbox(), _WatchedGroup(group)
    with _torch.without_dispatch_modes(), torch.inference_mode(False), torch.no_grad(), torch.device("meta"):
        sandbox.weight = weight = torch.empty(shape, dtype=dtype)
        try:
            with _WithoutValues("meta", device), _Makers() as makers:
                state = sandbox.proxy(owner).first_state(weight, watched)
            return Prediction(
                _slots(_checked(owner, state), weight, makers), watched.entries, sandbox.captured
            )
        except IdentityError:
            raise
        except Exception:  # It is not pure, or it needs values, or the real call will raise its mistake.
            identity.check_unfused(owner, "first_state")
            return Prediction(None, watched.entries, sandbox.captured)


def call(owner: Any, param: Tensor, values: Tensor, group: Group) -> dict[str, Tensor]:
    """The real call. `values` are a copy of the parameter's whole weight."""
    with torch.no_grad(), torch.device(values.device):
        return _checked(owner, owner.first_state(Weight.of(param, values), read_only(group)))


def observe(owner: Any, param: Tensor, values: Tensor, group: Group) -> tuple[dict[str, Tensor], list[Slot]]:
    """The entries of the real call, and their slots."""
    # A tensor that is made in inference mode does not count its writes.
    with torch.inference_mode(False), _Makers() as makers:
        state = call(owner, param, values.clone() if values.is_inference() else values, group)
    return state, _slots(state, values, makers)


def _slots(state: dict[str, Tensor], weight: Tensor, makers: _Makers) -> list[Slot]:
    slots = []
    for key, value in state.items():
        _, maker, fill = makers.made.get(id(value), (None, "", None))
        # NumPy or a kernel of the user's may write a tensor without raising its version.
        if fill is not None and (_torch.version(value) or not (value.is_meta or (value == fill).all())):
            fill = None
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


def _checked(owner: Any, state: Any) -> dict[str, Tensor]:
    """What `first_state` has returned, unless it is no state."""
    where: Callable[[], str] = partial(_torch.place_of, owner.first_state)
    if not isinstance(state, Mapping):
        raise TypeError(f"{where()} must return a dict of tensors, not {type(state).__name__}")
    for key, value in state.items():
        if not isinstance(key, str) or key in (PARAM, GRAD, *SLOTS):
            raise ValueError(f"{where()} returns the key {key!r}, which is not a string or is Adamite's own")
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise TypeError(
                f"{where()} must give {key!r} a dense tensor, not {value!r}; a number can be a 0-d one"
            )
    return {key: x.detach() if type(x) is Weight else x for key, x in state.items()}


class _PuttingGeneratorsBack(TorchFunctionMode):
    def __init__(self, stack: ExitStack) -> None:
        super().__init__()
        self._stack = stack

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (generator := (kwargs or {}).get("generator")) is not None:
            self._stack.callback(generator.set_state, generator.get_state())
        return func(*args, **kwargs or {})


@contextmanager
def same_random_numbers(device: torch.device) -> Iterator[None]:
    """Puts back the global generators, and each of torch's that is drawn from."""
    has_generator = device.type not in ("cpu", "meta")
    kind = device.type if has_generator else "cpu"
    with ExitStack() as stack, torch.random.fork_rng([device] if has_generator else [], device_type=kind):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        with _PuttingGeneratorsBack(stack):
            yield
