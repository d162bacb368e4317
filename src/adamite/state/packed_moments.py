"""Packs and unpacks a parameter's moments outside a step. `maths/formats/packing.py` defines the format.

The conversion runs in small pieces, on the device that the moments are on. So a checkpoint that was loaded to
the CPU is packed before it reaches the GPU.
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

# Unlike a step's pieces, these are small on a GPU too, because a load must add little to its peak memory.
PIECE_ELEMENTS = 1 << 19


def converted(param: Tensor, state: State, options: Options) -> State:
    """Return the state with its moments packed or unpacked, as the options ask. `state` is not changed.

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
        state = _replace_slots([PACKED_MOMENTS], ordinary, param, state, options)
        for slot, value in assigned:
            slot.check(value, param, options.state)
            state[slot.key].copy_(value.detach())
    if is_packed and not state.keys().isdisjoint(pair):
        state = _replace_slots(ordinary, [PACKED_MOMENTS], param, state, options)
        # A maximum that is left over from amsgrad would take twice the room of the packed moments.
        maxima = {key for key, slot in options.rule.known_slots.items() if slot.late_copy_of}
        state = {key: value for key, value in state.items() if key not in maxima}
    return state


def _replace_slots(
    old: Sequence[Slot], new: Sequence[Slot], param: Tensor, state: State, options: Options
) -> State:
    """Return a state in which the entries of the `old` slots are converted to those of the `new` ones."""
    dtype, convert = (torch.int16, pack) if new[0] is PACKED_MOMENTS else (torch.float32, _unpack)
    sources = _checked_tensors(old, state, param, options)
    targets = {slot.key: torch.empty_like(sources[0], dtype=dtype) for slot in new}
    offload.wait_for(sources)
    with torch.no_grad():
        _convert_in_pieces(convert, [*map(shards.local, sources)], [*map(shards.local, targets.values())])
    return {key: value for key, value in state.items() if key not in [slot.key for slot in old]} | targets


def _checked_tensors(moments: Sequence[Slot], state: State, param: Tensor, options: Options) -> list[Tensor]:
    for slot in moments:
        if slot.key not in state:
            raise ValueError(f"it has no {slot.key!r} entry, only {list(state)}")
        slot.check(state[slot.key], param, options.state)
    tensors = [state[slot.key] for slot in moments]
    if len({(tensor.shape, tensor.device, getattr(tensor, "placements", None)) for tensor in tensors}) > 1:
        raise ValueError(f"{moments[0].key} and {moments[1].key} differ in shape, device or placements")
    return tensors


def pack(m: Tensor, v: Tensor) -> list[Tensor]:
    """Pack the first moment `m` and the second moment `v`, rounding to the nearest code.

    A step rounds stochastically so that no bias builds up. A single rounding has no such risk, and rounding
    to nearest halves its largest error.
    """
    bits = torch.full((), packing.TO_NEAREST, dtype=torch.int64, device=m.device)
    return [packing.pack(TENSOR_OPS, m.float(), v.float(), bits)]


def _unpack(packed: Tensor) -> Sequence[Tensor]:
    return packing.unpack(TENSOR_OPS, packed)


def _convert_in_pieces(
    convert: Callable[..., Sequence[Tensor]], sources: Sequence[Tensor], targets: Sequence[Tensor]
) -> None:
    """Write `convert(*sources)` into `targets`, halving all of them until the pieces are small enough."""
    first = sources[0]
    if first.numel() <= PIECE_ELEMENTS:
        for target, values in zip(targets, convert(*sources)):
            target.copy_(values)
        return
    outermost = next(dim for dim in memory.memory_order(first) if first.shape[dim] > 1)
    for halves in zip(*[tensor.chunk(2, outermost) for tensor in (*sources, *targets)]):
        _convert_in_pieces(convert, halves[: len(sources)], halves[len(sources) :])
