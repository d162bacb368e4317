"""What a saved group has that a live one lacks.

`torch.distributed.checkpoint` demands every value of the optimizer's groups from a file, so an ordinary new
entry would shut out the files of torch and of earlier releases. It passes over an empty dict, so that is the
only kind of value here.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from adamite.kernels import memory
from adamite.maths.formats.slots import STEP, WEIGHT_EMA
from adamite.maths.modifiers import PEAK_LR
from adamite.maths.tracing.groups import Group

# It holds `{"1500 in 3": {}}` if three parameters have an average, and their step counts add up to 1,500.
# torch's optimizers carry it along unchanged, so a higher sum shows that the averages have missed steps.
EMA_STEPS = "ema_steps"
# The options for which False can differ from the default. It is saved as an empty dict.
_SWITCHES = "stochastic_rounding", "master_weights"


def of_averages(states: Iterable[Any]) -> str | None:
    counts = _counts(state for state in states if isinstance(state, Mapping) and WEIGHT_EMA.key in state)
    return f"{sum(counts):.0f} in {len(counts)}" if counts else None


def write(saved: Group, of_averages: str | None) -> None:
    saved.update({key: {} for key in _SWITCHES if saved.get(key) is False})
    # A distributed load needs the same type on both sides, and a new optimizer may have a float.
    if isinstance(peak := saved.get(PEAK_LR), Tensor) and _has_value(peak):
        saved[PEAK_LR] = float(peak)
    if of_averages and "ema_decay" in saved:
        saved[EMA_STEPS] = {of_averages: {}}


def removed(saved: Group) -> Group:
    """The group as a live one has it."""
    group = {key: value for key, value in saved.items() if key != EMA_STEPS}
    return group | {key: False for key in _SWITCHES if isinstance(group.get(key), Mapping)}


def in_group(saved: Group) -> str | None:
    """What `of_averages` gave when the group was saved."""
    entry = saved.get(EMA_STEPS)
    return next(iter(entry), None) if isinstance(entry, Mapping) else None


def have_missed_steps(then: str | None, now: str | None) -> bool:
    """If averages have been added or left out since, the sums say nothing."""
    old, new = (re.fullmatch(r"(\d+) in (\d+)", str(note)) for note in (then, now))
    return bool(old and new and old[2] == new[2] and int(old[1]) < int(new[1]))


def highest_count(states: Iterable[Any]) -> float:
    return max(_counts(state for state in states if isinstance(state, Mapping)), default=0.0)


def _counts(states: Iterable[Mapping[str, Any]]) -> list[float]:
    """Counters that have no values, as on the meta device, are left out."""
    counts = [state.get(STEP.key, 0) for state in states]
    return [float(x) for x in counts if not isinstance(x, Tensor) or _has_value(x)]


def _has_value(counter: Tensor) -> bool:
    return type(counter) in memory.PLAIN_TYPES and not counter.is_meta and counter.numel() == 1
