"""Adadelta: its class, with its state and its update, and its function."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths.adam import add_scaled, eps_hides_flushing
from adamite.maths.rule import rule_of
from adamite.maths.traits import Traits
from adamite.optimizers import values
from adamite.optimizers.arguments import OwnOptions
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.optimizers.list_step import options_for, step_lists


class Adadelta(BuiltInOptimizer, torch.optim.Adadelta):
    """Adadelta (Zeiler, 2012), in place of `torch.optim.Adadelta`.

        g ← g + λ·p
        v ← ρ·v + (1 − ρ)·g²
        Δ = √(u + ε) / √(v + ε) · g
        u ← ρ·u + (1 − ρ)·Δ²
        p ← p − lr·Δ

    A 16-bit parameter has [a master](precision.md#master_weights) by default, because with stochastic
    rounding alone the loss falls ever further behind float32's. `master_weights=False` does without it.

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The learning rate.
        rho: ρ.
        eps: ε.
        weight_decay: λ.
        **options: As for [`Adam`][adamite.Adam], except those that change the update.
    """

    _group_keys = "lr", "rho", "eps", "weight_decay", "maximize", "capturable", "foreach", "differentiable"
    _optional_keys = ()
    _has_masters_by_default = True
    _setting_checks: ClassVar = {"rho": values.fraction}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[OwnOptions],
    ) -> None:
        given = lr, rho, eps, weight_decay, maximize, capturable, foreach, differentiable
        self._set_up(params, dict(zip(Adadelta._group_keys, given), fused=fused), options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"square_avg": torch.zeros_like(p), "acc_delta": torch.zeros_like(p)}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        rho, eps = group["rho"], group["eps"]
        g = add_scaled(g, group["weight_decay"], p)
        v = state["square_avg"] = rho * state["square_avg"] + (1 - rho) * g * g
        delta = (state["acc_delta"] + eps).sqrt() / (v + eps).sqrt() * g
        state["acc_delta"] = rho * state["acc_delta"] + (1 - rho) * delta * delta
        return torch.sub(p, group["lr"] * delta)

    @classmethod
    def _rule_traits(cls) -> Traits:
        return Traits(may_flush=eps_hides_flushing)


def adadelta(
    params: list[Tensor],
    grads: list[Tensor],
    square_avgs: list[Tensor],
    acc_deltas: list[Tensor],
    state_steps: list[Tensor],
    capturable: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    has_complex: bool = False,
    *,
    lr: float,
    rho: float,
    eps: float,
    weight_decay: float,
    maximize: bool,
) -> None:
    """One step of [`Adadelta`][adamite.Adadelta]. Advances the one-element `state_steps`."""
    state = {"step": state_steps, "square_avg": square_avgs, "acc_delta": acc_deltas}
    group = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": bool(maximize)}
    step_lists(params, grads, state, [group], options_for(_RULE, foreach, capturable, differentiable))


_RULE = rule_of(Adadelta)
