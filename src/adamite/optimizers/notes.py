"""What a saved group has that a live one lacks, in forms that `torch.distributed.checkpoint` tolerates.

It demands every value of the live groups from a file, so a plain new key would shut out the files of torch
and of earlier releases. And with `full_state_dict` it fails on a plain value that only the file has.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from adamite.kernels import memory
from adamite.maths.slots import STEP, WEIGHT_EMA
from adamite.optimizers.arguments import Group

# The highest step count among a group's averaged parameters. torch's optimizers carry this and the averages
# along unchanged, so a higher count shows that the averages have missed steps. It is a tensor of shape (1,),
# and is left out for state that may only be waiting for a load.
EMA_STEP = "ema_step"
_ROUNDING = "stochastic_rounding"


def write(saved: Group, states: Iterable[Any], is_trained: bool) -> None:
    if saved.get(_ROUNDING) is False:
        saved[_ROUNDING] = {}  # It has no value for a distributed checkpoint to demand.
    if is_trained and (averaged := [state for state in states if state and WEIGHT_EMA.key in state]):
        device = getattr(averaged[0][WEIGHT_EMA.key], "device", "cpu")
        saved[EMA_STEP] = torch.full((1,), int(highest_count(averaged)), device=device)


def removed(saved: Group) -> Group:
    """The group as a live one has it."""
    group = {key: value for key, value in saved.items() if key != EMA_STEP}
    return group | {_ROUNDING: False} if isinstance(group.get(_ROUNDING), Mapping) else group


def missed_steps(saved: Group, states: Iterable[Mapping[str, Any]]) -> float:
    """How many steps the averages of a loaded group have missed."""
    if EMA_STEP not in saved:
        return 0
    try:
        noted = torch.as_tensor(saved[EMA_STEP])
        last = math.inf if noted.is_meta else noted.item()
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"the loaded {EMA_STEP} is {saved[EMA_STEP]!r}, not a number") from None
    return max(highest_count(state for state in states if WEIGHT_EMA.key in state) - last, 0)


def highest_count(states: Iterable[Any]) -> float:
    """Counters that have no values, as on the meta device, are left out."""
    counts = [state.get(STEP.key, 0) for state in states if isinstance(state, Mapping)]
    return max([float(x) for x in counts if not isinstance(x, Tensor) or _has_value(x)], default=0.0)


def _has_value(counter: Tensor) -> bool:
    return type(counter) in memory.PLAIN_TYPES and not counter.is_meta and counter.numel() == 1
