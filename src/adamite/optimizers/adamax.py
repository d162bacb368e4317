"""Adamax: its class, with its state and its update, and its function."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths import modifiers
from adamite.maths.adam import add_scaled, eps_hides_flushing
from adamite.maths.rule import rule_of
from adamite.maths.traits import Traits
from adamite.optimizers.arguments import UpdateOptions
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.optimizers.list_step import as_group, options_for, step_lists


class Adamax(BuiltInOptimizer, torch.optim.Adamax):
    """Adamax (Kingma and Ba, 2015), in place of `torch.optim.Adamax`.

        g ← g + λ·p
        m ← β₁·m + (1 − β₁)·g
        u ← max(β₂·u, |g| + ε)
        p ← p − lr/(1 − β₁ᵗ) · m / u

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The learning rate.
        betas: β₁ and β₂.
        eps: ε.
        weight_decay: λ.
        **options: As for [`Adam`][adamite.Adam]. Of those that change the update, it takes `caution`.
    """

    _group_keys = "lr", "betas", "eps", "weight_decay", "foreach", "maximize", "differentiable", "capturable"
    _optional_keys = (modifiers.CAUTION,)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        **options: Unpack[UpdateOptions],
    ) -> None:
        given = lr, betas, eps, weight_decay, foreach, maximize, differentiable, capturable
        self._set_up(params, dict(zip(Adamax._group_keys, given), fused=fused), options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"exp_avg": torch.zeros_like(p), "exp_inf": torch.zeros_like(p)}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        beta1, beta2 = group["betas"]
        g = add_scaled(g, group["weight_decay"], p)
        m = state["exp_avg"] = state["exp_avg"].lerp(g, 1 - beta1)
        u = state["exp_inf"] = torch.maximum(beta2 * state["exp_inf"], g.abs() + group["eps"])
        rate = group["lr"] / (1 - beta1 ** state["step"])
        return torch.sub(p, rate * modifiers.apply_caution(m, g, group) / u)

    @classmethod
    def _rule_traits(cls) -> Traits:
        return Traits(refuses_division_by_zero=True, may_flush=eps_hides_flushing)


def adamax(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_infs: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    *,
    eps: float,
    beta1: float,
    beta2: float,
    lr: float,
    weight_decay: float,
) -> None:
    """One step of [`Adamax`][adamite.Adamax]. Advances the one-element `state_steps`."""
    state = {"step": state_steps, "exp_avg": exp_avgs, "exp_inf": exp_infs}
    group = as_group(lr, beta1, beta2, eps, maximize, weight_decay)
    step_lists(params, grads, state, [group], options_for(_RULE, foreach, capturable, differentiable))


_RULE = rule_of(Adamax)
