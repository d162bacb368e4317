"""Noticing what `torch.distributed.checkpoint` has left unloaded.

It takes a state dict from the optimizer, fills in what the file has, and hands it back. Under
`allow_partial_load` or `full_state_dict`, the rest stays as it was, and nothing says so.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import shards
from adamite.kernels import memory
from adamite.kernels.batch import State
from adamite.kernels.tensor_ops import load_store
from adamite.maths.slots import SLOTS, STEP, WEIGHT_EMA, first_array_in
from adamite.optimizers.arguments import Group
from adamite.optimizers.checkpoints import notes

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


def check_copies(pairs: Sequence[tuple[State, State]]) -> bool:
    """For a load into a copy of a new optimizer's state dict, where only the values show what was left out.

    `pairs` has the live and the loaded state of each parameter. Averages that were left out are dropped.
    Returns whether the moments were.
    """
    if notes.highest_count(live for live, _ in pairs) > 1:
        return False
    moved = [(live, new) for live, new in pairs if notes.highest_count([new]) > notes.highest_count([live])]
    averaged = [(live, new) for live, new in moved if WEIGHT_EMA.key in new]
    if _are_copies([(live.get(WEIGHT_EMA.key), new[WEIGHT_EMA.key]) for live, new in averaged]):
        for _, new in averaged:
            del new[WEIGHT_EMA.key]
    return _are_copies([(first_array_in(live), first_array_in(new)) for live, new in moved])


def _are_copies(pairs: Sequence[tuple[Any, Any]]) -> bool:
    """Whether each second tensor is another with the bits of the first, and they are not all empty."""
    size = 0
    for live, new in pairs:
        if live is None or live is new or (live.dtype, live.shape) != (new.dtype, new.shape) or new.is_meta:
            return False
        first, second = (load_store.as_real(shards.local(x).to(new.device)) for x in (live, new))
        if not (first.equal(second) and first.signbit().equal(second.signbit())):
            return False
        size += first.numel()
    return size > 0
