"""Reads the `param_groups` of a state dict, for `checkpoints.py`. Nothing here changes the optimizer.

`match` pairs the saved groups and parameters with the live ones. `read` then checks each saved group, and
decides for each setting whether the file's value or the live one holds.
"""

import reprlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite.engine.checks import check_options
from adamite.maths.formats.slots import SLOTS
from adamite.maths.modifiers import CLIPPING, PEAK_LR
from adamite.maths.tracing.groups import Group
from adamite.optimizers import arguments, values
from adamite.state import group_metadata, legacy, saved_state

if TYPE_CHECKING:
    from adamite.optimizers.base import Optimizer

_FLAG_CHECKS = values.flag, values.optional_flag
# A schedule may have changed these options, so the file's value holds even if the live group has one.
_SCHEDULED_OPTIONS = "ema_decay", CLIPPING


class LoadedGroup(NamedTuple):
    """A group that is ready to replace the live one."""

    group: Group
    # The options that the user has not set, and that were taken from the file. A later load may change them.
    adopted_keys: list[str]
    warnings: list[str]


def as_plain_groups(param_groups: Any) -> list[Group]:
    """Copy the `param_groups` of a state dict, or raise ValueError if they are no list of groups."""
    if not isinstance(param_groups, Sequence) or isinstance(param_groups, str):
        raise ValueError(
            f"the 'param_groups' of the loaded state dict is {reprlib.repr(param_groups)}, not a list"
        )
    return [_with_plain_lists(group, index) for index, group in enumerate(param_groups)]


def match(live_groups: list[Group], saved_groups: list[Group]) -> list[tuple[Group, list[Hashable]]]:
    """For each live group, return its saved group and the keys under which its parameters' states are saved.

    Parameters are matched by name if both sides have the same unique names, and otherwise by position.
    """
    if len(live_groups) != len(saved_groups):
        raise ValueError(
            "loaded state dict has a different number of parameter groups: "
            f"{len(saved_groups)}, not {len(live_groups)}"
        )

    live_names = {name for group in live_groups for name in group.get("param_names", ())}
    key_by_name = {
        name: key
        for group in saved_groups
        for name, key in zip(group.get("param_names", ()), group["params"])
    }
    param_counts = {sum(len(group["params"]) for group in groups) for groups in (live_groups, saved_groups)}
    if key_by_name.keys() == live_names and param_counts == {len(key_by_name)}:
        return _match_by_name(live_groups, saved_groups, key_by_name)

    for index, (live, saved) in enumerate(zip(live_groups, saved_groups)):
        if len(live["params"]) != len(saved["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of optimizer's "
                f"group: group {index} has {len(saved['params'])} parameters, not {len(live['params'])}"
            )
    return [(saved, saved["params"]) for saved in saved_groups]


def _match_by_name(
    live_groups: list[Group], saved_groups: list[Group], key_by_name: Mapping[str, Hashable]
) -> list[tuple[Group, list[Hashable]]]:
    # If the same groups were only saved in another order, each also finds its own settings.
    live_names = [frozenset(group.get("param_names", ())) for group in live_groups]
    saved_by_names = {frozenset(group.get("param_names", ())): group for group in saved_groups}
    if len(saved_by_names) == len(saved_groups) and saved_by_names.keys() == set(live_names):
        saved_groups = [saved_by_names[names] for names in live_names]
    return [
        (saved | {"param_names": live["param_names"]}, [key_by_name[name] for name in live["param_names"]])
        if "param_names" in live
        else (saved, [])
        for live, saved in zip(live_groups, saved_groups)
    ]


def _with_plain_lists(saved: Any, index: int) -> Group:
    """Copy a saved group, with its `params` and `param_names` checked and turned into plain lists."""
    failure = f"cannot load parameter group {index}"
    if not isinstance(saved, Mapping):
        raise ValueError(f"{failure}: it is {reprlib.repr(saved)}, not a dict")
    if "params" not in saved:
        raise ValueError(f"{failure}: it has no 'params' entry")
    group = dict(saved)
    for key in group.keys() & {"params", "param_names"}:
        items = _as_python(saved[key])
        is_list = isinstance(items, Collection) and not isinstance(items, str | Mapping)
        if not (is_list and all(isinstance(_as_python(item), Hashable) for item in items)):
            raise ValueError(f"{failure}: its {key!r} is {reprlib.repr(saved[key])}")
        group[key] = list(map(_as_python, items))
    return group


def _as_python(value: Any) -> Any:
    """Turn a tensor or an array back into numbers. Some frameworks convert every number in a file."""
    if not isinstance(value, Tensor | np.ndarray):
        return value
    if value.ndim:
        return list(map(_as_python, value))
    number = value.item()
    return int(number) if isinstance(number, float) and number.is_integer() else number


def refuse_another_algorithm(optimizer: "Optimizer", saved: Group, states: list[Any], live: Group) -> None:
    """Refuse a saved group that has both a setting and a state entry which this algorithm lacks.

    Either alone could be the user's own.
    """
    foreign_keys = (saved.keys() & arguments.OPTIONS.keys()) - live.keys() - arguments.IN_EVERY_CLASS.keys()
    if not foreign_keys:
        return
    options = optimizer._options_for_group(live)
    for param, state in zip(live["params"], states):
        if isinstance(state, Mapping) and not is_lazy(param):
            slots = options.slots(param, live | saved, state)
            known_keys = {*SLOTS, *options.rule.packed_pair, *(slot.key for slot in slots)}
            for key, value in state.items():
                if key not in known_keys and isinstance(value, Tensor):
                    name = optimizer._kind_of_group(live).name
                    raise ValueError(
                        f"it has {min(foreign_keys)!r} and the state {key!r}, so {name} did not save it"
                    )


def read(optimizer: "Optimizer", index: int, saved: Group) -> LoadedGroup:
    """Migrate and check a saved group, and merge it with the live group at `index` into a new one."""
    live = optimizer.param_groups[index]
    kind, checks = optimizer._kind_of_group(live), optimizer._checks_for_group(live, for_checkpoint=True)
    saved = group_metadata.decoded(saved)
    saved |= {key: legacy.as_flag(saved[key]) for key in saved if checks.get(key) in _FLAG_CHECKS}
    group = {key: saved_state.copy_value(value) for key, value in saved.items()}
    group = legacy.migrate_group(group, kind.keys, arguments.DEFAULTS)
    if missing := [key for key in kind.keys if key not in group]:
        raise ValueError(f"it has no {missing[0]!r} entry, so {kind.name} did not save it")
    group = arguments.checked(group, checks)

    group["params"] = live["params"]
    if "param_names" in live:
        group.setdefault("param_names", live["param_names"])
    keys_from_live, adopted_keys = list(arguments.NOT_LOADED), []
    for key in optimizer._keys_saved_while_set():
        is_set_in_file = arguments.is_set(key, group.get(key), checks)
        is_set_by_user = (key in live or key in optimizer.defaults) and (index, key) not in optimizer._adopted
        if is_set_by_user:
            if not (is_set_in_file and key in _SCHEDULED_OPTIONS):
                keys_from_live.append(key)
        elif is_set_in_file:
            adopted_keys.append(key)
    for key in keys_from_live:
        group.pop(key, None)
    group |= {key: live[key] for key in keys_from_live if key in live}
    arguments.drop_unused_options(group, optimizer._keys_saved_while_set(), checks)
    if PEAK_LR in live:
        group.setdefault(PEAK_LR, live[PEAK_LR])

    group |= optimizer._fixed_settings
    optimizer._add_derived_keys([group])
    optimizer._check_edited_groups([group])
    warnings = optimizer._warnings_for_loaded_group(index, saved, group, live)
    check_options(optimizer._options_for_group(group))
    return LoadedGroup(group, adopted_keys, warnings)


def reuse_live_tensors(optimizer: "Optimizer", loaded_groups: list[Group]) -> list[tuple[Tensor, float]]:
    """Put the live tensor hyperparameters into the loaded groups, and return each with its loaded value.

    Schedulers and captured graphs hold on to these tensors, so the caller refills them and replaces none.
    """
    refills: dict[int, tuple[Tensor, float]] = {}

    def reuse(live: Any, loaded: Any) -> Any:
        if type(live) in (tuple, list) and type(loaded) in (tuple, list) and len(live) == len(loaded):
            return type(loaded)(map(reuse, live, loaded))
        is_scalar_tensor = isinstance(live, Tensor) and live.numel() == 1 and live.is_floating_point()
        if not is_scalar_tensor or live.is_inference() or loaded is None:
            return loaded
        # If groups share a tensor, the first one keeps it. A group that needs another value gets its own.
        _, value = refills.setdefault(id(live), (live, float(loaded)))
        return live if value == float(loaded) else torch.full_like(live, float(loaded))

    for live, group in zip(optimizer.param_groups, loaded_groups):
        for key in live.keys() & group.keys() & {*optimizer._kind_of_group(live).keys, "ema_decay", PEAK_LR}:
            group[key] = reuse(live[key], group[key])
    return list(refills.values())
