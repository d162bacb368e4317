"""Finding, for each live group and parameter, its counterpart in a state dict."""

import reprlib
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from adamite.maths.tracing.groups import Group

_short = reprlib.repr


def match(live: list[Group], given: Any) -> list[tuple[Group, list[Hashable]]]:
    """For each live group: the saved group with its settings, and the saved key of each parameter."""
    if not isinstance(given, Sequence) or isinstance(given, str):
        raise ValueError(f"the 'param_groups' of the loaded state dict is {_short(given)}, not a list")
    saved = [_well_formed(group, index) for index, group in enumerate(given)]
    if len(live) != len(saved):
        raise ValueError(
            f"loaded state dict has a different number of parameter groups: {len(saved)}, not {len(live)}"
        )

    live_names = [name for group in live for name in group.get("param_names", ())]
    key_of = {
        name: key for group in saved for name, key in zip(group.get("param_names", ()), group["params"])
    }
    named_alike = key_of.keys() == set(live_names)
    if named_alike and all(len(key_of) == sum(len(g["params"]) for g in side) for side in (live, saved)):
        members = [frozenset(group.get("param_names", ())) for group in live]
        by_members = {frozenset(group.get("param_names", ())): group for group in saved}
        if len(by_members) == len(saved) and by_members.keys() == set(members):
            saved = [by_members[names] for names in members]
        return [
            (theirs | {"param_names": ours["param_names"]}, [key_of[name] for name in ours["param_names"]])
            if "param_names" in ours
            else (theirs, [])
            for ours, theirs in zip(live, saved)
        ]

    for index, (ours, theirs) in enumerate(zip(live, saved)):
        if len(ours["params"]) != len(theirs["params"]):
            raise ValueError(
                "loaded state dict contains a parameter group that doesn't match the size of optimizer's "
                f"group: group {index} has {len(theirs['params'])} parameters, not {len(ours['params'])}"
            )
    return [(group, group["params"]) for group in saved]


def _well_formed(saved: Any, index: int) -> Group:
    failure = f"cannot load parameter group {index}"
    if not isinstance(saved, Mapping):
        raise ValueError(f"{failure}: it is {_short(saved)}, not a dict")
    if "params" not in saved:
        raise ValueError(f"{failure}: it has no 'params' entry")
    group = dict(saved)
    for key in group.keys() & {"params", "param_names"}:
        listed = _plain(saved[key])
        is_list = isinstance(listed, Collection) and not isinstance(listed, str | Mapping)
        if not (is_list and all(isinstance(_plain(item), Hashable) for item in listed)):
            raise ValueError(f"{failure}: its {key!r} is {_short(saved[key])}")
        group[key] = list(map(_plain, listed))
    return group


def _plain(value: Any) -> Any:
    """A framework may have turned every number in a file into a tensor or an array."""
    if not isinstance(value, Tensor | np.ndarray):
        return value
    if value.ndim:
        return list(map(_plain, value))
    plain = value.item()
    return int(plain) if isinstance(plain, float) and plain.is_integer() else plain
