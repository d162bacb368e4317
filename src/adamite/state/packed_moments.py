"""Packing and unpacking the moments of a whole parameter, outside a step.

This happens where the moments lie, and in small pieces. So a checkpoint on the CPU reaches the device packed.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from adamite.engine import shards
from adamite.kernels import memory, offload
from adamite.kernels.batch import Options, State
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import packing, slots
from adamite.maths.formats.slots import PACKED_MOMENTS, Slot

# Small on a GPU too, unlike a step's pieces: a load must add little to the device's peak memory.
PIECE_ELEMENTS = 1 << 19


def converted(param: Tensor, state: State, options: Options) -> State:
    """`state` with its moments in the form that the options ask for, or itself if it has no others.

    An ordinary moment beside packed ones has been put there by the user, and replaces its part of them.

    Raises:
        ValueError: If the moments that have to be converted do not fit the parameter.
    """
    is_packed, pair = slots.is_packed(param.dtype, options.state), options.rule.packed_pair
    if not (is_packed or PACKED_MOMENTS.key in state):
        return state
    if not pair:
        raise ValueError(f"it has packed moments, but {options.rule.name} has no packed_pair")
    ordinary = [options.rule.known_slots.get(key, Slot(key)) for key in pair]
    if PACKED_MOMENTS.key in state and (slots.has_both_forms(state, pair) or not is_packed):
        assigned = [(slot, state[slot.key]) for slot in ordinary if slot.key in state]
        state = _in_form([PACKED_MOMENTS], ordinary, param, state, options)
        for slot, value in assigned:
            slot.check(value, param, options.state)
            state[slot.key].copy_(value.detach())
    if is_packed and not state.keys().isdisjoint(pair):
        state = _in_form(ordinary, [PACKED_MOMENTS], param, state, options)
        # A maximum that is left over from amsgrad would take twice the room of the packed moments.
        state = {
            key: x
            for key, x in state.items()
            if not options.rule.known_slots.get(key, PACKED_MOMENTS).late_copy_of
        }
    return state


def _in_form(
    old: Sequence[Slot], new: Sequence[Slot], param: Tensor, state: State, options: Options
) -> State:
    dtype, convert = (torch.int16, pack) if new[0] is PACKED_MOMENTS else (torch.float32, _unpack)
    sources = _checked(old, state, param, options)
    targets = {slot.key: torch.empty_like(sources[0], dtype=dtype) for slot in new}
    offload.wait_for(sources)
    with torch.no_grad():
        _in_pieces(convert, [*map(shards.local, sources)], [*map(shards.local, targets.values())])
    return {key: value for key, value in state.items() if key not in [slot.key for slot in old]} | targets


def _checked(form: Sequence[Slot], state: State, param: Tensor, options: Options) -> list[Tensor]:
    for slot in form:
        if slot.key not in state:
            raise ValueError(f"it has no {slot.key!r} entry, only {list(state)}")
        slot.check(state[slot.key], param, options.state)
    tensors = [state[slot.key] for slot in form]
    if len({(x.shape, x.device, getattr(x, "placements", None)) for x in tensors}) > 1:
        raise ValueError(f"{form[0].key} and {form[1].key} differ in shape, device or placements")
    return tensors


def pack(m: Tensor, v: Tensor) -> list[Tensor]:
    """Round to the nearest code.

    A single rounding has no bias that could build up, and this has half the largest error of a stochastic
    one.
    """
    bits = torch.full((), packing.TO_NEAREST, dtype=torch.int64, device=m.device)
    return [packing.pack(TENSOR_OPS, m.float(), v.float(), bits)]


def _unpack(packed: Tensor) -> Sequence[Tensor]:
    return packing.unpack(TENSOR_OPS, packed)


def _in_pieces(
    convert: Callable[..., Sequence[Tensor]], sources: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    first = sources[0]
    if first.numel() <= PIECE_ELEMENTS:
        for target, values in zip(targets, convert(*sources)):
            target.copy_(values)
        return
    outermost = next(dim for dim in memory.memory_order(first) if first.shape[dim] > 1)
    for halves in zip(*[tensor.chunk(2, outermost) for tensor in (*sources, *targets)]):
        _in_pieces(convert, halves[: len(sources)], halves[len(sources) :])
