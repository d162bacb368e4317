"""The keys of an `AdamOptimizer` group: their checks, and what they mean to the engine."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from adamite.compat.caffe2 import policies
from adamite.maths.tracing.groups import Group
from adamite.optimizers import values
from adamite.optimizers.values import Check

_any_number = partial(values.number, low=-math.inf)


def _aggregator(name: str, value: Any) -> str | None:
    """Any string passes, as in Caffe2, until a sparse gradient needs it."""
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{name} must be 'sum', 'mean' or None, not {value!r}")
    return value.lower() if value else None


def _betas(name: str, value: Any) -> Any:
    pair = values.betas(name, value)
    for label, beta in zip(("beta1", "beta2"), pair):
        if np.float32(beta) == 1:
            raise ValueError(f"{label} must be below 1 in float32, which is how Caffe2 holds it, not {beta}")
    return pair


CHECKS: dict[str, Check] = {
    "lr": lambda name, value: _any_number("alpha", value),
    "betas": _betas,
    "eps": lambda name, value: values.number("epsilon", value),
    "policy": policies.policy_name,
    "use_lr_adaption": values.flag,
    "lr_alpha": _any_number,
    "normalized_lr_adaption": values.flag,
    "sparse_dedup_aggregator": _aggregator,
    "rowWise": values.flag,
    "enableRAdam": values.flag,
    "use_smart_decay": values.flag,
    "legacy_quirks": values.flag,
    # Finished steps, the same in every group.
    "iteration": lambda name, value: policies.whole_number("iter_val", value),
    # Without the legacy quirks, the adapted rate is the policy's times the first, plus the second.
    "adaption": lambda name, value: tuple(map(float, value)),
    "frozen": values.flag,
}


def renamed(group: Group, defaults: Mapping[str, Any]) -> Group:
    """`group` with Caffe2's names replaced by those that torch's schedulers look for."""
    group = dict(group)
    for theirs, ours in (("alpha", "lr"), ("epsilon", "eps")):
        if theirs in group:
            group[ours] = group.pop(theirs)
    if "beta1" in group or "beta2" in group:
        inherited = group.get("betas") or defaults.get("betas", (None, None))
        group["betas"] = tuple(
            values.number(name, group.pop(name), below=1.0) if name in group else beta
            for name, beta in zip(("beta1", "beta2"), inherited)
        )
    return group


def check_together(group: Mapping[str, Any]) -> policies.Keywords:
    """Refuse combinations that Caffe2 has no kernel for. Returns what the policy made of its keywords."""
    for other in ("rowWise", "enableRAdam", "use_lr_adaption"):
        if group["use_smart_decay"] and group[other]:
            raise NotImplementedError(f"use_smart_decay is not implemented with {other}")
    if group["rowWise"] and group["enableRAdam"] and not group["frozen"]:
        raise ValueError("rowWise cannot be combined with enableRAdam")
    keywords = policies.Keywords(group)
    policies.POLICIES[group["policy"]](keywords)
    return keywords


def as_caffe2_holds_them(group: Group) -> Group:
    """The numbers in float32, which for β₂ = 0.999 shifts v by 1.3e-5."""
    beta1, beta2, eps = (float(np.float32(x)) for x in (*group["betas"], group["eps"]))
    return {"betas": (beta1, beta2), "eps": eps, "ema_decay": group.get("ema_decay")}
