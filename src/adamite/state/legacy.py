"""Migrates the groups and states that torch 1.2 to 2.6, timm and the original RAdam saved to today's layout.

Both `load_state_dict` and `__setstate__` come through here. `migrate_state` makes an int `step` a tensor.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from adamite.engine import counters
from adamite.kernels.batch import Options, State
from adamite.maths.adam import MU_PRODUCT
from adamite.maths.formats.slots import STEP
from adamite.maths.tracing.groups import Group


def migrate_group(saved: Mapping[str, Any], keys: tuple[str, ...], defaults: Mapping[str, Any]) -> Group:
    """Return a saved group in today's layout. Any of the required `keys` that it lacks gets its default."""
    group = dict(saved)
    if "momentum_decay" in keys and "schedule_decay" in group:  # timm's Nadam.
        group["momentum_decay"] = group.pop("schedule_decay")
    if is_original_radam(group):
        del group["buffer"]
        group["decoupled_weight_decay"] = True
    for key in keys:  # An older release did not have all of them yet.
        if key in defaults:
            group.setdefault(key, defaults[key])
    return group


def is_original_radam(group: Mapping[str, Any]) -> bool:
    """Recognise a group of Liu's RAdam, whose weight decay is decoupled, by its cache of ten triples.

    The key alone is not enough, because a user might have a "buffer" too.
    """
    cache = group.get("buffer")
    return (
        isinstance(cache, list) and len(cache) == 10 and all(isinstance(row, list | tuple) for row in cache)
    )


def migrate_state(saved: Mapping[str, Any], param: Tensor, options: Options) -> State:
    """Return a parameter's saved state with today's keys, and with each counter as a 0-d tensor."""
    renamed = {"m_schedule": MU_PRODUCT.key} if options.rule.traits.adam_moments else {}  # timm's Nadam.
    state = {renamed.get(key, key): value for key, value in saved.items()}
    for key, value in state.items():
        if key not in options.rule.known_slots or not options.rule.known_slots[key].is_counter:
            continue
        # torch saved plain numbers up to 1.11, and shape (1,) for capturable and fused steps up to 2.0.
        if isinstance(value, int | float):
            state[key] = counters.new_counter(value, param, options)
        elif isinstance(value, Tensor) and value.shape == (1,):
            state[key] = value.view(())  # A view, because other processes may share its memory.
    return state


def with_step(states: Sequence[Any], count: Any) -> list[Any]:
    """Add `count` as the `step` of each saved state that has none, since some packages keep none there."""

    def lacks_step(state: Any) -> bool:
        return count is not None and isinstance(state, Mapping) and bool(state) and STEP.key not in state

    return [{STEP.key: count, **state} if lacks_step(state) else state for state in states]


def migrate_attributes(pickled: dict[str, Any]) -> dict[str, Any]:
    """Bring an optimizer's pickled attributes up to date.

    A subclass whose `__getstate__` returns `self.__dict__` has saved private objects of its release too.
    """
    attributes = {key: value for key, value in pickled.items() if not isinstance(value, Retired)}
    if isinstance(report := pickled.get("_report"), Retired):
        attributes["_reported"] = vars(report)
    return attributes


class Retired:
    """Stands in for an object of a private class that an earlier release had, when a pickle names it."""

    def __init__(self, *arguments: Any) -> None:
        pass


def as_flag(value: Any) -> Any:
    """Turn a one-element tensor or array back into a bool. Some frameworks convert every number in a file.

    A value other than 0 or 1 comes back as a number, which the check of the flag then refuses.
    """
    if isinstance(value, Tensor | np.ndarray) and value.shape in ((), (1,)):
        return bool(value) if value.item() in (0, 1) else value.item()
    return value
