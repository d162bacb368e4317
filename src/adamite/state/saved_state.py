"""Reading one parameter's state from a state dict: check it, and copy it to where it belongs."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite.engine import counters, shards
from adamite.kernels import memory
from adamite.kernels.batch import Options, State
from adamite.maths.coefficients import as_scalar
from adamite.maths.formats import slots
from adamite.maths.formats.master_bits import is_left_over_master
from adamite.maths.formats.slots import Shape, Slot
from adamite.maths.tracing.groups import Group
from adamite.state import arrays, bitsandbytes, foreign, legacy, packed_moments


def read(name: str, param: Tensor, saved: Any, owned: State, options: Options, group: Group) -> State:
    """`name` is the class's, for messages. `owned` is
    the live state, whose tensors are kept if the file holds the very same."""
    if not isinstance(saved, Mapping):
        raise ValueError(f"it is a {type(saved).__name__}, not a dict")
    if options.rule.traits.moments and bitsandbytes.is_its_state(saved):
        if is_lazy(param):
            raise ValueError("the parameter has no shape yet; run the model once first")
        kept, decoded = bitsandbytes.split(saved, param, options)
        saved = kept | decoded
        owned = {**owned, **decoded}  # As the optimizer's own, they are not copied again.
    if is_lazy(param):
        # A lazy parameter has no shape yet, so the file's shape is trusted until the first step.
        found = {
            key: _as_tensor(key, x)
            for key, x in saved.items()
            if key in options.rule.known_slots or isinstance(x, Tensor)
        }
        shape = getattr(slots.first_array_in(found), "shape", ())
        param = torch.empty(shape, dtype=param.dtype, device=param.device)
        if options.rule.first_state.predict(param, group).slots is None:
            raise ValueError("first_state needs the parameter's values; run the model once first")
    wanted, state = {slot.key: slot for slot in options.slots(param, group, saved)}, {}
    known = {key: Slot(key) for key in options.rule.packed_pair} | options.rule.known_slots | wanted
    for key, value in legacy.migrate_state(saved, param, options).items():
        if (slot := known.get(key)) is None or slot.is_counter:
            state[key] = value
            continue
        array = _as_tensor(key, value)
        # Even an array that will be dropped is checked, since it shows whether the file belongs to this
        # model.
        if slot.is_disposable and (problem := slot.problem(array, param, options.state)):
            raise ValueError(problem)
        if key in wanted or not slot.is_disposable or is_left_over_master(slot, param):
            state[key] = array
    state = packed_moments.converted(param, state, options)
    foreign.check_state(state, wanted.keys(), name)
    if saved and (
        missing := [key for key, slot in wanted.items() if not (slot.is_disposable or key in state)]
    ):
        raise ValueError(f"it has no {missing[0]!r} entry, only {list(saved)}")

    new = {}
    for key, value in state.items():
        slot = known.get(key)
        if slot is None:
            new[key] = value if value is owned.get(key) else copied(value, param.device)
        elif slot.is_counter:
            new[key] = _read_counter(slot, value, param, options, owned.get(key))
        elif not _was_spoilt_by_torch(slot, value, param, options):
            new[key] = _read_array(slot, value, param, options, owned.get(key))
    return new


def _was_spoilt_by_torch(slot: Slot, value: Tensor, param: Tensor, options: Options) -> bool:
    """A master that torch's loader has cast to the parameter's dtype is noise, or adds nothing."""
    dtype = slot.dtype(param.dtype, options.state)
    was_cast = value.dtype == param.dtype != dtype or value.is_floating_point() != dtype.is_floating_point
    return slot.is_master and was_cast


def _as_tensor(key: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.array(value)
    if array.dtype.kind not in "fiuc":
        raise ValueError(f"{key} is a {type(value).__name__}, not a tensor")
    return torch.from_numpy(array)


def _is_owned(value: Any, owned: Any) -> bool:
    if value is owned:
        return True
    if not isinstance(value, Tensor) or not isinstance(owned, Tensor):
        return False
    place = memory.span(shards.local(value))
    alike = (value.dtype, value.shape, value.stride()) == (owned.dtype, owned.shape, owned.stride())
    return place is not None and alike and place == memory.span(shards.local(owned))


def _read_counter(slot: Slot, value: Any, param: Tensor, options: Options, owned: Any) -> Tensor:
    key, value = slot.key, as_scalar(slot.key, value)
    is_a_count = key in options.rule.known_slots and not (isinstance(value, Tensor) and value.is_meta)
    if is_a_count and not (math.isfinite(value) and value >= 0):
        raise ValueError(f"{key} is {float(value)}, but must be a finite number of at least 0")
    if isinstance(owned, Tensor) and (_is_owned(value, owned) or _is_owned(value, owned.squeeze())):
        return owned
    return counters.new_counter(
        value.detach() if isinstance(value, Tensor) else value, param, options, slot=slot
    )


def _read_array(slot: Slot, value: Tensor, param: Tensor, options: Options, owned: Any) -> Tensor:
    key, dtype = slot.key, slot.dtype(param.dtype, options.state)
    slot.check(value, param, options.state)
    if slot.shape is Shape.OTHER:
        return owned if _is_owned(value, owned) else arrays.other(slot, value, param, options)
    if param.is_complex() and not value.is_complex():
        raise ValueError(f"{key} is {value.dtype}, but the parameter is {param.dtype}")
    if shards.is_distributed(value) > shards.is_distributed(param) or value.is_meta > param.is_meta:
        raise ValueError(f"{key} does not hold all its values: it is a DTensor or on the meta device")
    laid_out = value.shape != param.shape or not memory.is_dense(param) or memory.same_layout(param, value)
    fits = laid_out and value.dtype == dtype
    if fits and _is_owned(value, owned) and arrays.is_in_place(owned, param, options):
        assert isinstance(owned, Tensor)
        return owned
    with torch.set_grad_enabled(options.differentiable):
        return arrays.laid_out_like(param, value, dtype, options)


def copied(value: Any, device: torch.device | None = None) -> Any:
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    return value.detach().to(device=None if value.is_meta else device, copy=True)
