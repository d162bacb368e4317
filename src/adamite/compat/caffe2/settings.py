"""The keys of an `AdamOptimizer` group: their checks, and their names in Caffe2 and in torch."""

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
    """Check the aggregator. As in Caffe2, any string passes until a sparse gradient needs it."""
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
    # The number of finished steps, which is the same in every group.
    "iteration": lambda name, value: policies.whole_number("iter_val", value),
    # The factor and shift of `rules.AdaptedRate`. Without the legacy quirks they carry into the next step.
    "adaption": lambda name, value: tuple(map(float, value)),
    "frozen": values.flag,
}


def with_torch_names(group: Group, defaults: Mapping[str, Any]) -> Group:
    """Copy `group`, with Caffe2's names replaced by those that torch's schedulers look for."""
    group = dict(group)
    for caffe2_name, torch_name in (("alpha", "lr"), ("epsilon", "eps")):
        if caffe2_name in group:
            group[torch_name] = group.pop(caffe2_name)
    if "beta1" in group or "beta2" in group:
        inherited = group.get("betas") or defaults.get("betas", (None, None))
        group["betas"] = tuple(
            values.number(name, group.pop(name), below=1.0) if name in group else beta
            for name, beta in zip(("beta1", "beta2"), inherited)
        )
    return group


def check_combination(group: Mapping[str, Any]) -> policies.Keywords:
    """Refuse settings that Caffe2 has no kernel for, and return the policy's record of its keywords."""
    for other in ("rowWise", "enableRAdam", "use_lr_adaption"):
        if group["use_smart_decay"] and group[other]:
            raise NotImplementedError(f"use_smart_decay is not implemented with {other}")
    if group["rowWise"] and group["enableRAdam"] and not group["frozen"]:
        raise ValueError("rowWise cannot be combined with enableRAdam")
    keywords = policies.Keywords(group)
    policies.POLICIES[group["policy"]](keywords)
    return keywords


def rounded_to_float32(group: Group) -> Group:
    """Round the settings to float32, as Caffe2 holds them. For β₂ = 0.999 that shifts v by 1.3e-5."""
    beta1, beta2, eps = (float(np.float32(value)) for value in (*group["betas"], group["eps"]))
    return {"betas": (beta1, beta2), "eps": eps, "ema_decay": group.get("ema_decay")}
