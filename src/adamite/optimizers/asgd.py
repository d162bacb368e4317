"""Averaged SGD: its class, with its state and its update, and its function."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths.adam import add_scaled
from adamite.maths.formats.slots import Shape, Slot
from adamite.maths.rule import rule_of
from adamite.maths.tracing.groups import Group
from adamite.maths.traits import Traits
from adamite.optimizers import values
from adamite.optimizers.arguments import OwnOptions
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.optimizers.early_state import restart_from_rate
from adamite.optimizers.list_step import options_for, step_lists


class ASGD(BuiltInOptimizer, torch.optim.ASGD):
    """Averaged SGD (Polyak and Juditsky, 1992), in place of `torch.optim.ASGD`.

        p ← p·(1 − λ·η) − η·(g + `weight_decay`·p)
        a ← a + μ·(p − a)
        η ← lr / (1 + λ·lr·t)^α        (the first η is lr)
        μ ← 1 / max(1, t − t₀)         (the first μ is 1)

    The average a is the state's `"ax"`. It is float32 even for a 16-bit parameter, because each step has an
    ever smaller share in it.

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The learning rate.
        lambd: λ.
        alpha: α.
        t0: t₀, the step at which averaging starts.
        weight_decay: The L2 penalty.
        **options: As for [`Adam`][adamite.Adam], except those that change the update.
    """

    _group_keys = (
        *("lr", "lambd", "alpha", "t0", "weight_decay"),
        *("foreach", "maximize", "differentiable", "capturable"),
    )
    _optional_keys = ()
    _setting_checks: ClassVar = {"lambd": values.number, "alpha": values.number, "t0": values.limit}
    _declared_slots: ClassVar = {key: Slot(key, Shape.SCALAR, fill=None) for key in ("eta", "mu")}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[OwnOptions],
    ) -> None:
        given = lr, lambd, alpha, t0, weight_decay, foreach, maximize, differentiable, capturable
        self._set_up(params, dict(zip(ASGD._group_keys, given), fused=fused), options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"eta": torch.full((), float(group["lr"])), "mu": torch.ones(()), "ax": torch.zeros_like(p)}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        lr, lambd, eta, mu, step = group["lr"], group["lambd"], state["eta"], state["mu"], state["step"]
        eta, mu = eta.to(step.dtype), mu.to(step.dtype)
        p = torch.sub(p * (1 - lambd * eta), eta * add_scaled(g, group["weight_decay"], p))
        state["ax"] = torch.where(mu == 1, p, state["ax"] + mu * (p - state["ax"]))
        state["eta"] = lr / (1 + lambd * lr * step) ** group["alpha"]
        state["mu"] = 1 / (step - group["t0"]).clamp(min=1.0)
        return p

    @classmethod
    def _rule_traits(cls) -> Traits:
        return Traits(needs_float32=lambda group: True)

    def _prepare_groups_for_update(self, groups: Sequence[Group]) -> None:
        restart_from_rate(self, "eta")


def asgd(
    params: list[Tensor],
    grads: list[Tensor],
    axs: list[Tensor],
    mus: list[Tensor],
    etas: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    *,
    lambd: float,
    lr: float,
    t0: float,
    alpha: float,
    weight_decay: float,
) -> None:
    """One step of [`ASGD`][adamite.ASGD]. Advances the one-element `mus`, `etas` and `state_steps`."""
    state = {"step": state_steps, "eta": etas, "mu": mus, "ax": axs}
    group = {"lr": lr, "lambd": lambd, "alpha": alpha, "t0": t0, "weight_decay": weight_decay}
    group |= {"maximize": bool(maximize)}
    step_lists(params, grads, state, [group], options_for(_RULE, foreach, capturable, differentiable))


_RULE = rule_of(ASGD)
