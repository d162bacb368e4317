"""Noticing what `torch.distributed.checkpoint` has left unloaded.

It takes a state dict from the optimizer, fills in what the file has, and hands it back. Under
`allow_partial_load` or `full_state_dict`, the rest stays as it was, and nothing says so. Values cannot
tell, since a valid file may hold any. What tells is that a tensor has not been written.
"""

import copy
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import shards
from adamite.kernels import memory
from adamite.kernels.batch import State
from adamite.maths.formats.dtypes import as_real
from adamite.maths.formats.slots import SLOTS, STEP, WEIGHT_EMA, first_array_in
from adamite.maths.tracing.groups import Group
from adamite.state import group_metadata

MOMENTS_LEFT_OUT = (
    "its step count was loaded, but its moments were not. With allow_partial_load or full_state_dict, a "
    "distributed checkpoint leaves them out if only one side has state_dtype='packed': load it into a new "
    "optimizer with the state_dtype that saved it, and then change that in each group"
)


class Handout:
    """The last state dict as it was when it was made. Its tensors are not kept alive."""

    def __init__(self, states: Iterable[Any] = (), note: str | None = None) -> None:
        self.note = note
        values = (x for state in states if isinstance(state, dict) for x in state.values())
        # By storage and offset: a reference to that storage, and how often the tensor had been written.
        self._seen = {
            (id(storage), offset): (weakref.ref(storage), writes)
            for storage, offset, writes in filter(None, map(_trace_of, values))
        }

    def was_written(self, value: Any) -> bool | None:
        """None for anything that was not in the state dict."""
        if (trace := _trace_of(value)) is None:
            return None
        storage, offset, writes = trace
        seen = self._seen.get((id(storage), offset))
        return writes != seen[1] if seen and seen[0]() is storage else None

    def passed_over(self, states: Sequence[Any], pair: Sequence[str]) -> list[set[str]]:
        """For each of a group's saved states whose step count was loaded, the arrays that were not.

        The group is judged as a whole, so that all ranks agree although some have empty shards.
        """
        found = [self._unwritten(state, pair) for state in states]
        sure = {key for state, keys in zip(states, found) for key in keys if shards.local(state[key]).numel()}
        return [keys & sure for keys in found]

    def _unwritten(self, state: Any, pair: Sequence[str]) -> set[str]:
        if not isinstance(state, Mapping) or self.was_written(state.get(STEP.key)) is False:
            return set()
        arrays = [key for key in state if key != STEP.key and (key in SLOTS or key in pair)]
        return {key for key in arrays if self.was_written(state[key]) is False}


def _trace_of(value: Any) -> tuple[torch.UntypedStorage, int, tuple[int, int]] | None:
    part = shards.local(value)
    if type(part) not in memory.PLAIN_TYPES or part.is_inference() or part.layout != torch.strided:
        return None
    writes = _torch.version(part), _torch.version(value)
    return part.untyped_storage(), int(part.storage_offset()), writes


def is_from_a_file(saved: Group, live: Group) -> bool:
    """A copy in memory has the very same floats. Whoever changed its step counts was not loading anything."""
    key = next(
        (key for key in ("eps", *live) if key != "lr" and isinstance(live.get(key), float | Tensor)), "lr"
    )
    return saved.get(key) is not live.get(key)


def left_out_of_copies(pairs: Sequence[tuple[State, Any]]) -> set[str]:
    """Which of the first moment and the average were not loaded into a copy of a new state dict.

    `pairs` has the live and the saved state of each parameter. All are judged together.
    """
    if group_metadata.highest_count(live for live, _ in pairs) > 1:
        return set()
    moved = [
        (live, new)
        for live, new in pairs
        if group_metadata.highest_count([new]) > group_metadata.highest_count([live])
    ]
    # A copy has the very strings of the original as its keys. Whatever was read from a file has others.
    if not all({*map(id, live)} <= {*map(id, new)} for live, new in moved):
        return set()

    def is_left_out(key: str) -> bool:
        holders = [(live, new) for live, new in moved if key in live]
        # A new average is +0, which no step writes, so nothing is lost with it.
        is_blank = key == WEIGHT_EMA.key and group_metadata.highest_count(live for live, _ in holders) == 0
        is_unwritten = is_blank or all(_is_unwritten(live[key], new[key], new) for live, new in holders)
        return is_unwritten and _are_copies([(live[key], new[key]) for live, new in holders])

    firsts = {key for live, _ in moved for key in live if live[key] is first_array_in(live)}
    return {*filter(is_left_out, firsts - {STEP.key} | {WEIGHT_EMA.key})}


def _is_unwritten(live: Tensor, array: Any, saved: State) -> bool:
    """Whether `array` is as it was when it was copied, although something has been loaded beside it."""
    if shards.is_distributed(array) and array.device != live.device:  # `cpu_offload` has copied it.
        return _writes(array) == 0
    fresh = _writes(copy.deepcopy(torch.empty(1, device="cpu")))
    return fresh is not None and (_writes(array), _writes(saved.get(STEP.key))) == (fresh, fresh + 1)


def _writes(value: Any) -> int | None:
    trace = _trace_of(value)
    return None if trace is None else max(trace[2])


def _are_copies(pairs: Sequence[tuple[Any, Any]]) -> bool:
    """Whether each second tensor is another with the bits of the first, and they are not all empty."""
    size = 0
    for live, new in pairs:
        if (
            live is new
            or not isinstance(new, Tensor)
            or (live.dtype, live.shape) != (new.dtype, new.shape)
            or new.is_meta
        ):
            return False
        first, second = (as_real(shards.local(x).to(new.device)) for x in (live, new))
        if not (first.equal(second) and first.signbit().equal(second.signbit())):
            return False
        size += first.numel()
    return size > 0
