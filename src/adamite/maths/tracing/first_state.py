"""Calls a rule's `first_state`, and finds out which slots it makes.

There are two ways. If the function is pure and looks only at the weight's shape, dtype and device, its slots
are predicted: it runs in the sandbox on a meta tensor, which takes no memory. Otherwise they are observed in
its real call, on a copy of the real weight.
"""

import random
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adamite import _torch
from adamite.maths import bytecode
from adamite.maths.formats.dtypes import as_real, compute_dtype
from adamite.maths.formats.slots import GRAD, PARAM, SLOTS, Shape, Slot, moment_dtype, weight_dtype
from adamite.maths.plain_call import IdentityError, Weight, read_only, real_shape
from adamite.maths.tracing.captured import CapturedValues, is_same
from adamite.maths.tracing.graph import Unfusable
from adamite.maths.tracing.groups import Group, SettingKind
from adamite.maths.tracing.purity import is_constant
from adamite.maths.tracing.sandbox import Sandbox
from adamite.maths.tracing.torch_ops import FakeMetadata, name_of

# A group's settings may follow a schedule, so an unbounded cache could grow for ever.
_MAX_CACHED_PREDICTIONS = 64
_FILL_VALUES = {
    name: value
    for word, value in (("zeros", 0.0), ("ones", 1.0))
    for name in (word, f"{word}_like", f"new_{word}")
}
# These are told a shape. So a 0-d result is meant to be 0-d, and not to be like a parameter that is 0-d.
_SIZED_FACTORIES = {"zeros", "ones", "full", "tensor", "new_zeros", "new_ones", "new_full", "new_tensor"}
# The queries that a meta tensor under `FakeMetadata` answers as the real weight would.
_METADATA_QUERIES = {
    "shape",
    "size",
    "dim",
    "ndim",
    "numel",
    "__len__",
    "dtype",
    "device",
    "is_floating_point",
}


class Prediction(NamedTuple):
    """The slots that `first_state` makes for weights of one shape, dtype and device, with their guards."""

    # None if only the real call can tell.
    slots: list[Slot] | None
    # The values of the settings that `first_state` has read.
    settings: Group
    captured: CapturedValues

    def fits(self, group: Group) -> bool:
        for key, value in self.settings.items():
            if (current := group.get(key, SettingKind.ABSENT)) is not value and not is_same(current, value):
                return False
        return self.captured.are_unchanged()


class FirstState:
    """The `first_state` of one class, with what is known about its slots."""

    def __init__(self, owner: Any, declared_slots: Mapping[str, Slot]) -> None:
        self._owner, self._declared_slots = owner, declared_slots
        self._known_keys = {*SLOTS, *declared_slots}
        # A prediction follows from the weight's metadata and the group. Observed slots may also depend on
        # the weight's values, so they can only be recognised by the state that has them.
        self._predictions: dict[Hashable, list[Prediction]] = {}
        self._observed: dict[Hashable, list[Slot]] = {}

    def predict(self, param: Tensor, group: Group) -> Prediction:
        """Return what `first_state` will make for this parameter, without its real call."""
        predictions = self._predictions_for(param)
        for prediction in predictions:
            if prediction.fits(group):
                return prediction
        prediction = self._run_on_meta_tensor(param, group)
        predictions[:] = [prediction, *predictions[:_MAX_CACHED_PREDICTIONS]]
        return prediction

    def call(self, param: Tensor, weight: Tensor, group: Group) -> dict[str, Tensor]:
        """Call `first_state` on a copy of `weight`, which may be sharded, and return its entries."""
        return self._call_on(param, _full_copy(weight), group)

    def observe(self, param: Tensor, weight: Tensor, group: Group) -> tuple[dict[str, Tensor], list[Slot]]:
        """Do the same as `call`, and also return the slots of the entries."""
        copy = _full_copy(weight)
        # A tensor that is made in inference mode does not count its writes.
        with torch.inference_mode(False), _FactoryLog() as log:
            state = self._call_on(param, copy.clone() if copy.is_inference() else copy, group)
        return state, self._infer_slots(state, copy, log)

    def remember(self, param: Tensor, state: Mapping[str, Any], slots: list[Slot]) -> None:
        """Record a state's observed slots, so that `slots_in` needs no real call for a state like it."""
        if state:
            self._observed[_state_key(param, state)] = slots

    def slots_in(self, param: Tensor, group: Group, state: Mapping[str, Any]) -> list[Slot]:
        """Return the slots that `first_state` has made in an existing state, which may come from a file."""
        if state and self._observed and (slots := self._observed.get(_state_key(param, state))) is not None:
            return slots
        if (slots := self.predict(param, group).slots) is None:
            with preserve_rng_state(param.device):
                _, slots = self.observe(param, param.detach(), group)
            self.remember(param, state, slots)
        elif unclaimed := state.keys() - self._known_keys - {slot.key for slot in slots}:
            # An entry still belongs to the rule after the settings under which it was made have changed.
            earlier = {slot.key: slot for other in self._predictions_for(param) for slot in other.slots or ()}
            slots = [*slots, *(earlier[key] for key in state if key in unclaimed and key in earlier)]
        return slots

    def _predictions_for(self, param: Tensor) -> list[Prediction]:
        key = param.shape, param.dtype, param.device, torch.get_default_dtype()
        return self._predictions.setdefault(key, [])

    def _run_on_meta_tensor(self, param: Tensor, group: Group) -> Prediction:
        shape, dtype, device = real_shape(param.shape, param.dtype), compute_dtype(param.dtype), param.device
        sandbox, recorder = Sandbox(), _RecordingGroup(group)
        with (
            _torch.without_dispatch_modes(),
            torch.inference_mode(False),
            torch.no_grad(),
            torch.device("meta"),
        ):
            sandbox.weight = weight = torch.empty(shape, dtype=dtype)
            try:
                with _MetadataOnly("meta", device), _FactoryLog() as log:
                    state = sandbox.proxy(self._owner).first_state(weight, recorder)
                slots = self._infer_slots(self._checked(state), weight, log)
            except IdentityError:
                raise
            except (
                Exception
            ):  # It is impure, or needs values, or has a mistake that the real call will raise.
                bytecode.refuse_identity_tests_in_module(self._owner, "first_state")
                slots = None
        return Prediction(slots, recorder.settings, sandbox.captured)

    def _call_on(self, param: Tensor, copy: Tensor, group: Group) -> dict[str, Tensor]:
        with torch.no_grad(), torch.device(copy.device):
            return self._checked(self._owner.first_state(Weight.of(param, copy), read_only(group)))

    def _checked(self, state: Any) -> dict[str, Tensor]:
        """Return the result of `first_state` as a dict of plain tensors, or raise if it is no valid state."""
        where: Callable[[], str] = partial(_torch.place_of, self._owner.first_state)
        if not isinstance(state, Mapping):
            raise TypeError(f"{where()} must return a dict of tensors, not {type(state).__name__}")
        for key, value in state.items():
            if not isinstance(key, str) or key in (PARAM, GRAD, *SLOTS):
                raise ValueError(
                    f"{where()} returns the key {key!r}, which is not a string or is Adamite's own"
                )
            if not isinstance(value, Tensor) or value.layout != torch.strided:
                raise TypeError(
                    f"{where()} must give {key!r} a dense tensor, not {value!r}; a number can be a 0-d one"
                )
        return {key: value.detach() if type(value) is Weight else value for key, value in state.items()}

    def _infer_slots(self, state: dict[str, Tensor], weight: Tensor, log: "_FactoryLog") -> list[Slot]:
        """Return a slot for each entry. The class's declared slot is used if it agrees with the entry."""
        slots = []
        for key, value in state.items():
            slot = _infer_slot(key, value, weight, log)
            declared = self._declared_slots.get(key, slot)
            # A declaration without a fill value leaves that to `first_state`.
            agrees = declared.fill in (None, slot.fill) and declared.is_counter == slot.is_counter
            slots.append(declared._replace(fill=slot.fill) if agrees else slot)
        return slots


def _infer_slot(key: str, value: Tensor, weight: Tensor, log: "_FactoryLog") -> Slot:
    _, factory, fill = log.tensors.get(id(value), (None, "", None))
    # The values are compared too, since NumPy or a user's kernel can write without raising the version.
    if fill is not None and (_torch.version(value) or not (value.is_meta or (value == fill).all())):
        fill = None
    is_like_weight = value.shape == weight.shape and value.dtype == weight.dtype
    if is_like_weight and (value.dim() or factory not in _SIZED_FACTORIES):
        return Slot(key, Shape.LIKE_PARAM, moment_dtype if fill == 0 else weight_dtype, fill)
    if value.dim() == 0 and value.dtype in (torch.float32, torch.float64):
        return Slot(key, Shape.SCALAR, partial(_fixed_dtype, value.dtype), fill)
    return Slot(key, Shape.OTHER, partial(_fixed_dtype, value.dtype), fill, own_shape=(*value.shape,))


def _fixed_dtype(dtype: torch.dtype, *_: object) -> torch.dtype:
    return dtype


def _full_copy(weight: Any) -> Tensor:
    """Return an unsharded copy of a weight, as real numbers in the dtype that a rule computes in."""
    full: Tensor = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
    return as_real(full).to(compute_dtype(full.dtype), copy=True)


def _state_key(param: Tensor, state: Mapping[str, Any]) -> Hashable:
    """Return a key for the shapes and dtypes of a parameter and of its rule's entries.

    It includes whether the parameter is sharded, so that either all ranks gather the weight or none does.
    """
    entries = (
        (key, x.shape, x.dtype) for key, x in state.items() if key not in SLOTS and isinstance(x, Tensor)
    )
    return hasattr(param, "full_tensor"), param.shape, param.dtype, frozenset(entries)


class _FactoryLog(TorchFunctionMode):
    """Records which factory function made each tensor.

    Attributes:
        tensors: By a tensor's `id`: the tensor, its factory's name, and its fill value if that is known.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, tuple[Tensor, str, float | None]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), name_of(func)
        # The log keeps its tensors alive, so it leaves out other results, which may be large temporaries.
        if isinstance(result, Tensor) and (name in _FILL_VALUES or name in _SIZED_FACTORIES):
            self.tensors[id(result)] = result, name, _FILL_VALUES.get(name)
        if name == "data":  # A write through `.data` does not raise the tensor's version.
            self.tensors[id(args[0])] = args[0], name, None
        return result


class _MetadataOnly(FakeMetadata):
    """Stops a prediction at any query that a meta tensor may answer differently from the real weight."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = super().__torch_function__(func, types, args, kwargs), name_of(func)
        if not (isinstance(result, Tensor) or name in _METADATA_QUERIES or name.endswith("set_grad_enabled")):
            raise Unfusable(f"asks for `{name}`")
        return result


class _RecordingGroup(Mapping[str, Any]):
    """Stands in for a group during a prediction, and records the `settings` that are read."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.settings: Group = {}

    def __getitem__(self, key: str) -> Any:
        value = self._group.get(key, SettingKind.ABSENT)
        self.settings[key] = [*value] if type(value) is list else value
        if not is_constant(tuple(value) if type(value) is list else value):
            raise Unfusable(f"reads the group's {key}")
        return [*value] if type(value) is list else self._group[key]

    def __iter__(self) -> Iterator[str]:
        raise Unfusable("goes through all of the group's entries")

    def __len__(self) -> int:
        return len([*iter(self)])


@contextmanager
def preserve_rng_state(device: torch.device) -> Iterator[None]:
    """Undo the block's draws from the global generators and from any `torch.Generator`.

    An extra call of a user's function then leaves the random numbers of the run as they were.
    """
    has_generator = device.type not in ("cpu", "meta")
    devices, device_type = ([device], device.type) if has_generator else ([], "cpu")
    with ExitStack() as stack, torch.random.fork_rng(devices, device_type=device_type):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        with _RestoreGenerators(stack):
            yield


class _RestoreGenerators(TorchFunctionMode):
    """Has an `ExitStack` restore each generator that is passed to a torch function."""

    def __init__(self, stack: ExitStack) -> None:
        super().__init__()
        self._stack = stack

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (generator := (kwargs or {}).get("generator")) is not None:
            self._stack.callback(generator.set_state, generator.get_state())
        return func(*args, **kwargs or {})
