"""The layouts that torch 1.2 to 2.6, timm and the original RAdam saved, brought to today's.

Both `load_state_dict` and `__setstate__` come through here.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from adamite.engine import counters
from adamite.kernels.batch import Options, State
from adamite.maths.adam import MU_PRODUCT
from adamite.optimizers.arguments import OPTIONS, REQUIRED, Group


def migrate_group(saved: Mapping[str, Any], keys: tuple[str, ...]) -> Group:
    """`keys` are those that a group of the loading class has."""
    group = dict(saved)
    if "momentum_decay" in keys and "schedule_decay" in group:  # timm's Nadam.
        group["momentum_decay"] = group.pop("schedule_decay")
    if is_original_radam(group):
        del group["buffer"]
        group["decoupled_weight_decay"] = True
    for key in keys:  # An older release did not have all of them yet.
        if key in OPTIONS and OPTIONS[key].default is not REQUIRED:
            group.setdefault(key, OPTIONS[key].default)
    return group


def is_original_radam(group: Mapping[str, Any]) -> bool:
    """Liu's RAdam, whose decay is decoupled, caches ten triples under a key that a user might use too."""
    cache = group.get("buffer")
    return isinstance(cache, list) and len(cache) == 10 and all(isinstance(x, list | tuple) for x in cache)


def migrate_state(saved: Mapping[str, Any], param: Tensor, options: Options) -> State:
    renamed = {"m_schedule": MU_PRODUCT.key} if options.rule.traits.moments else {}  # timm's.
    state = {renamed.get(key, key): value for key, value in saved.items()}
    for key, value in state.items():
        if key not in options.rule.known_slots or not options.rule.known_slots[key].is_counter:
            continue
        # Plain numbers up to torch 1.11; shape (1,) for capturable and fused steps up to 2.0.
        if isinstance(value, int | float):
            state[key] = counters.new_counter(value, param, options)
        elif isinstance(value, Tensor) and value.shape == (1,):
            state[key] = value.view(())  # Not a copy: other processes may share its memory.
    return state


def as_flag(value: Any) -> Any:
    """A framework may have turned every number in a file into a tensor or an array."""
    if isinstance(value, Tensor | np.ndarray) and value.shape in ((), (1,)):
        return bool(value) if value.item() in (0, 1) else value.item()
    return value
