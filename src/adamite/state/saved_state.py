"""Reads one parameter's state from a state dict: checks it, and copies it to where it belongs.

A load differs from a step's `conform.py` in two ways. It never aliases a tensor of the state dict that is not
the optimizer's own. And it raises at once for a bad entry, which a step leaves for the engine to report.
"""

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


def read(class_name: str, param: Tensor, saved: Any, live: State, options: Options, group: Group) -> State:
    """Return the state that `saved` describes, or raise ValueError. The `live` state is not changed."""
    if not isinstance(saved, Mapping):
        raise ValueError(f"it is a {type(saved).__name__}, not a dict")
    if options.rule.traits.adam_moments and bitsandbytes.is_bitsandbytes_state(saved):
        if is_lazy(param):
            raise ValueError("the parameter has no shape yet; run the model once first")
        unchanged, decoded = bitsandbytes.as_adam_state(saved, param, options)
        saved = unchanged | decoded
        live = {**live, **decoded}  # The decoded tensors are new, so they need no second copy.
    if is_lazy(param):
        param = _stand_in_for_lazy(param, saved, options, group)

    needed_slots = {slot.key: slot for slot in options.slots(param, group, saved)}
    known_slots = (
        {key: Slot(key) for key in options.rule.packed_pair} | options.rule.known_slots | needed_slots
    )
    entries = {}
    for key, value in legacy.migrate_state(saved, param, options).items():
        if (slot := known_slots.get(key)) is None or slot.is_counter:
            entries[key] = value
            continue
        array = _as_tensor(key, value)
        # Even an array that will be dropped is checked, since it shows whether the file fits this model.
        if slot.is_disposable:
            slot.check(array, param, options.state)
        if key in needed_slots or not slot.is_disposable or is_left_over_master(slot, param):
            entries[key] = array
    entries = packed_moments.converted(param, entries, options)
    foreign.check_state(entries, needed_slots.keys(), class_name)
    missing = [key for key, slot in needed_slots.items() if not (slot.is_disposable or key in entries)]
    if saved and missing:
        raise ValueError(f"it has no {missing[0]!r} entry, only {list(saved)}")

    state = {}
    for key, value in entries.items():
        slot = known_slots.get(key)
        if slot is None:
            state[key] = value if value is live.get(key) else copy_value(value, param.device)
        elif slot.is_counter:
            state[key] = _read_counter(slot, value, param, options, live.get(key))
        elif not _is_ruined_master(slot, value, param, options):
            state[key] = _read_array(slot, value, param, options, live.get(key))
    return state


def copy_value(value: Any, device: torch.device | None = None) -> Any:
    """Copy any value of a state dict. A tensor is moved to `device`, unless it is on the meta device."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    return value.detach().to(device=None if value.is_meta else device, copy=True)


def _stand_in_for_lazy(param: Tensor, saved: Mapping[str, Any], options: Options, group: Group) -> Tensor:
    """Make a tensor with the file's shape, which is trusted until the lazy parameter has its own."""
    tensors = {
        key: _as_tensor(key, value)
        for key, value in saved.items()
        if key in options.rule.known_slots or isinstance(value, Tensor)
    }
    shape = getattr(slots.first_array_in(tensors), "shape", ())
    stand_in = torch.empty(shape, dtype=param.dtype, device=param.device)
    if options.rule.first_state.predict(stand_in, group).slots is None:
        raise ValueError("first_state needs the parameter's values; run the model once first")
    return stand_in


def _as_tensor(key: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    array = np.array(value)
    if array.dtype.kind not in "fiuc":
        raise ValueError(f"{key} is a {type(value).__name__}, not a tensor")
    return torch.from_numpy(array)


def _is_ruined_master(slot: Slot, array: Tensor, param: Tensor, options: Options) -> bool:
    """Tell whether torch's loader has cast a master to the weight's dtype, which leaves nothing of use."""
    dtype = slot.dtype(param.dtype, options.state)
    was_cast = array.dtype == param.dtype != dtype or array.is_floating_point() != dtype.is_floating_point
    return slot.is_master and was_cast


def _read_array(slot: Slot, saved: Tensor, param: Tensor, options: Options, live: Any) -> Tensor:
    """Check a saved array. Return the `live` one if it is that very tensor and fits, and otherwise a copy."""
    slot.check(saved, param, options.state)
    is_like_param = slot.shape is not Shape.OTHER
    if is_like_param:
        if param.is_complex() and not saved.is_complex():
            raise ValueError(f"{slot.key} is {saved.dtype}, but the parameter is {param.dtype}")
        is_only_a_shard = shards.is_distributed(saved) and not shards.is_distributed(param)
        if is_only_a_shard or (saved.is_meta and not param.is_meta):
            raise ValueError(
                f"{slot.key} does not hold all its values: it is a DTensor or on the meta device"
            )
    if _is_alias(saved, live) and (not is_like_param or arrays.fits(slot, live, param, options)):
        assert isinstance(live, Tensor)
        return live
    with torch.set_grad_enabled(options.differentiable):
        return arrays.copy_into_place(slot, saved, param, options)


def _read_counter(slot: Slot, saved: Any, param: Tensor, options: Options, live: Any) -> Tensor:
    """Check a saved counter. Return the `live` one if it is that very tensor, and otherwise a copy."""
    value = as_scalar(slot.key, saved)
    # A counter of a user's rule may hold any number, and a meta tensor holds none.
    can_check = slot.key in options.rule.known_slots and not (isinstance(value, Tensor) and value.is_meta)
    if can_check and not (math.isfinite(value) and value >= 0):
        raise ValueError(f"{slot.key} is {float(value)}, but must be a finite number of at least 0")
    # The migration turns a counter of shape (1,) into a 0-d view of itself.
    if isinstance(live, Tensor) and (_is_alias(value, live) or _is_alias(value, live.squeeze())):
        return live
    return counters.new_counter(
        value.detach() if isinstance(value, Tensor) else value, param, options, slot=slot
    )


def _is_alias(saved: Any, live: Any) -> bool:
    """Tell whether two values are one object, or are tensors that view the same memory in the same way."""
    if saved is live:
        return True
    if not isinstance(saved, Tensor) or not isinstance(live, Tensor):
        return False
    span = memory.span(shards.local(saved))
    are_alike = (saved.dtype, saved.shape, saved.stride()) == (live.dtype, live.shape, live.stride())
    return span is not None and are_alike and span == memory.span(shards.local(live))
