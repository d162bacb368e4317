"""Stores extra facts in a saved group without making older checkpoints unloadable.

`torch.distributed.checkpoint` demands that a file hold every value in the groups of the loading optimizer's
state dict. An ordinary new entry would therefore shut out the files of torch and of earlier releases. But an
empty dict has no values to demand, so two facts are encoded with empty dicts:

- `stochastic_rounding=False` and `master_weights=False` are saved as `{}`.
- `ema_steps` records how far the run had come when its EMA was saved. torch's optimizers carry both the EMA
  and this entry along without updating them. If a file's step counts are higher than it says, the EMA has
  missed steps. It is `{"1500 in 3": {}}` if three parameters have an EMA and their counts add up to 1,500.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from adamite.kernels import memory
from adamite.maths.formats.slots import STEP, WEIGHT_EMA
from adamite.maths.modifiers import PEAK_LR
from adamite.maths.tracing.groups import Group

EMA_STEPS = "ema_steps"
# The options for which False can differ from the default, and so has to be saved.
_SAVED_WHEN_FALSE = "stochastic_rounding", "master_weights"


def encode(saved: Group, ema_steps: str | None) -> None:
    """Give a group of a new state dict its saved form, in place."""
    saved.update({key: {} for key in _SAVED_WHEN_FALSE if saved.get(key) is False})
    # A distributed load needs the same type on both sides, and a new optimizer may have a float.
    if isinstance(peak_lr := saved.get(PEAK_LR), Tensor) and _is_readable_scalar(peak_lr):
        saved[PEAK_LR] = float(peak_lr)
    if ema_steps and "ema_decay" in saved:
        saved[EMA_STEPS] = {ema_steps: {}}


def decoded(saved: Group) -> Group:
    """Return a saved group as a live one has it: without `ema_steps`, and with False in place of `{}`."""
    group = {key: value for key, value in saved.items() if key != EMA_STEPS}
    return group | {key: False for key in _SAVED_WHEN_FALSE if isinstance(group.get(key), Mapping)}


def count_ema_steps(states: Iterable[Any]) -> str | None:
    """Sum the step counts of the states that have an EMA, as in "1500 in 3". Return None if none has one."""
    steps = _step_counts(state for state in states if isinstance(state, Mapping) and WEIGHT_EMA.key in state)
    return f"{sum(steps):.0f} in {len(steps)}" if steps else None


def saved_ema_steps(saved: Group) -> str | None:
    """Return what `count_ema_steps` gave when the group was saved."""
    entry = saved.get(EMA_STEPS)
    return next(iter(entry), None) if isinstance(entry, Mapping) else None


def ema_has_missed_steps(ema_steps: str, states: Iterable[Any]) -> bool:
    """Tell whether the states have made more steps than `ema_steps` says that their EMA has seen."""
    then, now = (re.fullmatch(r"(\d+) in (\d+)", str(text)) for text in (ema_steps, count_ema_steps(states)))
    # The sums can be compared only if they are over equally many parameters.
    return bool(then and now and then[2] == now[2] and int(then[1]) < int(now[1]))


def highest_step(states: Iterable[Any]) -> float:
    return max(_step_counts(state for state in states if isinstance(state, Mapping)), default=0.0)


def _step_counts(states: Iterable[Mapping[str, Any]]) -> list[float]:
    """List each state's `step`, except for those that cannot be read, as on the meta device."""
    steps = [state.get(STEP.key, 0) for state in states]
    return [float(step) for step in steps if not isinstance(step, Tensor) or _is_readable_scalar(step)]


def _is_readable_scalar(tensor: Tensor) -> bool:
    return type(tensor) in memory.PLAIN_TYPES and not tensor.is_meta and tensor.numel() == 1
