"""Letting `full_state_dict=True` gather state that is stored as int16."""

from typing import Any

import torch
from torch import Tensor

from adamite.engine import shards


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
