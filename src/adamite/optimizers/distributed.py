"""What `torch.distributed.checkpoint` needs of a state dict, and noticing what it has left unloaded."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import shards
from adamite.kernels import memory
from adamite.maths.slots import SLOTS, STEP

# Where a tensor is, and how often it has been written.
_Mark = tuple[int, ...]


def gatherable(state: Any) -> Any:
    """A parameter's state, with a stand-in for each int16 DTensor, which torch's collectives would refuse."""
    if not isinstance(state, dict):
        return state
    narrow = [key for key, x in state.items() if shards.is_distributed(x) and x.dtype == torch.int16]
    return state | {key: _widening_alias(state[key]) for key in narrow} if narrow else state


def _widening_alias(codes: Any) -> Tensor:
    """It shares the memory of `codes`, and is widened to int32 only while it is being gathered.

    A view as a 16-bit float would be gathered too. But torch loads by value, in a broadcast as from sharded
    files, and only integers keep every code when one side has the other dtype.
    """
    alias: Tensor = codes.detach()
    vars(alias).update(
        redistribute=lambda *args, **kwargs: codes.int().redistribute(*args, **kwargs),
        # Copies and files get an ordinary DTensor.
        __reduce_ex__=lambda protocol: codes.__reduce_ex__(protocol),
        __deepcopy__=lambda memo: codes.__deepcopy__(memo),
    )
    return alias


class Handout:
    """The tensors of the last state dict, as they were when it was made.

    A distributed load writes into them, and hands them back. Under `allow_partial_load` it passes over those
    that the file lacks, and nothing in their values shows that.
    """

    def __init__(self, states: Iterable[Any] = ()) -> None:
        values = (x for state in states if isinstance(state, dict) for x in state.values())
        self._marks = set(map(_mark, values)) - {None}
        self._addresses = {mark[0] for mark in self._marks if mark}

    def is_untouched(self, value: Any) -> bool:
        return _mark(value) in self._marks

    def left_out(self, states: Iterable[Mapping[str, Any]]) -> set[str]:
        """The keys of the arrays that were passed over, in states whose step count was loaded."""
        return {
            key
            for state in states
            if isinstance(state.get(STEP.key), Tensor) and not self.is_untouched(state[STEP.key])
            for key, x in state.items()
            if key in SLOTS and not SLOTS[key].is_counter and self.is_untouched(x) and shards.local(x).numel()
        }

    def are_blank_copies(self, averages: Iterable[Any]) -> bool:
        """Whether these are copies that hold nothing but the zeros of `init_state`."""
        parts = list(map(shards.local, averages))
        if not all((mark := _mark(x)) and (not x.numel() or mark[0] not in self._addresses) for x in parts):
            return False
        reals = [torch.view_as_real(part) if part.is_complex() else part for part in parts]
        return any(map(Tensor.numel, parts)) and not any(x.any() or x.signbit().any() for x in reals)


def _mark(value: Any) -> _Mark | None:
    part = shards.local(value)
    if type(part) not in memory.PLAIN_TYPES or part.is_meta or part.is_inference() or part.is_sparse:
        return None
    return part.data_ptr(), _torch.version(part), _torch.version(value)
