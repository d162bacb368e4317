"""The checks of Muon's settings, and what its groups of AdamW inherit from the constructor."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from adamite.maths.layouts import ADJUSTMENTS
from adamite.maths.tracing.groups import Group
from adamite.optimizers import values
from adamite.optimizers.values import Check

USE_MUON = "use_muon"
# What a group of AdamW has unless it is given others. Muon's `eps` has another meaning.
ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "decoupled_weight_decay": True}
_ADAMW_LR = 1e-3


def uses_muon(group: Mapping[str, Any]) -> bool:
    return bool(group.get(USE_MUON, True))


def _coefficients(name: str, value: Any) -> Any:
    """Return `"polar_express"`, a tuple of three floats, or a tuple of such tuples."""
    if isinstance(value, str):
        if value != "polar_express":
            raise ValueError(
                f"{name} must be 3 numbers, a list of such triples or 'polar_express', not {value!r}"
            )
        return str(value)
    items = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(items, Sequence) and items and all(map(_is_collection, items)):
        return tuple(_triple(f"{name}[{index}]", item) for index, item in enumerate(items))
    return _triple(name, value)


def _is_collection(value: Any) -> bool:
    return isinstance(value, Sequence) or math.prod(getattr(value, "shape", ())) > 1


def _triple(name: str, value: Any) -> tuple[float, ...]:
    return tuple([float(values.number(name, x, low=-math.inf)) for x in values.items(name, value, 3)])


def _adjustment(name: str, value: Any) -> str | None:
    try:
        return values.choice(name, value, among=ADJUSTMENTS)
    except ValueError as error:  # Callers match torch's words.
        raise ValueError(f"Adjust learning rate function {value} is not supported: {error}") from None


CHECKS: dict[str, Check] = {
    "momentum": values.number,
    "ns_coefficients": _coefficients,
    "ns_steps": partial(values.whole_number, below=100),
    "adjust_lr_fn": _adjustment,
}


def check_iterations(group: Group) -> None:
    """Refuse a checked list of coefficients that does not have one triple for each iteration."""
    coefficients, steps = group["ns_coefficients"], group["ns_steps"]
    if isinstance(coefficients[0], tuple) and len(coefficients) != steps:
        raise ValueError(
            f"ns_coefficients has triples for {len(coefficients)} iterations, but ns_steps is {steps}"
        )


def check_before_step(group: Group) -> None:
    """Check the settings that a user may have edited. They are read only after other weights were written."""
    plain = {key: check(key, group[key]) for key, check in CHECKS.items() if key != "momentum"}
    check_iterations(plain)
    for key in ("lr", "weight_decay", "momentum", "eps"):
        if not (isinstance(value := group[key], Tensor) and value.numel() == 1):  # That would need a wait.
            values.number(key, value, low=-math.inf)
    group |= plain


def checked_process_group(value: Any) -> Any:
    if not (torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)):
        raise TypeError(
            "process_group must be a group that this rank is in, such as torch.distributed.group.WORLD, "
            f"not {value!r}"
        )
    return value


def adamw_defaults(defaults: Group, groups: Sequence[Group]) -> Group:
    """Return the settings that a new group of AdamW gets, given Muon's `defaults` and its earlier groups.

    Muon's rates are about twenty times those that AdamW can bear, unless they are adjusted to match.
    """
    lr, muon_groups = defaults["lr"], [*filter(uses_muon, groups)] or [defaults]
    if lr > _ADAMW_LR and not all(group["adjust_lr_fn"] == "match_rms_adamw" for group in muon_groups):
        lr = torch.full_like(lr, _ADAMW_LR) if isinstance(lr, Tensor) else _ADAMW_LR
    return ADAMW_DEFAULTS | {"lr": lr}


def without_inherited(group: Group, zero_defaults: Group) -> Group:
    """Return a group of AdamW without the `lr` and `eps` that ZeroRedundancyOptimizer has copied into it.

    That class appends the very objects that it was given for Muon, in their order, to each group that lacks
    them. So they are found at the end of the group.
    """
    keys = [key for key in group if key != "params"]
    for key in reversed(zero_defaults):
        if keys and keys[-1] == key and group[key] is zero_defaults[key]:
            keys.pop()
    return {key: value for key, value in group.items() if key in keys or key not in ("lr", "eps")}
