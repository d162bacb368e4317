"""RMSprop: its class, with its state and its update, and its function."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths import modifiers
from adamite.maths.adam import add_scaled, eps_hides_flushing
from adamite.maths.coefficients import may_be_nonzero
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.rule import rule_of
from adamite.maths.tracing.groups import Group
from adamite.maths.traits import Traits
from adamite.optimizers import values
from adamite.optimizers.arguments import UpdateOptions
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.optimizers.list_step import options_for, step_lists


class RMSprop(BuiltInOptimizer, torch.optim.RMSprop):
    """RMSprop (Tieleman and Hinton, 2012), in place of `torch.optim.RMSprop`.

        g ← g + λ·p
        v ← α·v + (1 − α)·g²
        m ← α·m + (1 − α)·g        (only if `centered`)
        b ← μ·b + g / (√(v − m²) + ε)
        p ← p − lr·b

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The learning rate.
        alpha: α.
        eps: ε.
        weight_decay: λ.
        momentum: μ. Without it, b is not kept.
        centered: Divide by the gradient's standard deviation. The state is then float32 even for a 16-bit
            parameter, because the rounding errors of v and m could be larger than v − m².
        **options: As for [`Adam`][adamite.Adam]. Of those that change the update, it takes `caution` and
            `clipping_threshold`.
    """

    _group_keys = (
        *("lr", "momentum", "alpha", "eps", "centered", "weight_decay"),
        *("capturable", "foreach", "maximize", "differentiable"),
    )
    _optional_keys = modifiers.CAUTION, modifiers.CLIPPING
    _option_keys = (*BuiltInOptimizer._option_keys, "centered")
    _watched_keys = (*BuiltInOptimizer._watched_keys, "state_dtype")
    _setting_checks: ClassVar = {"momentum": values.number, "alpha": values.fraction}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[UpdateOptions],
    ) -> None:
        given = (
            lr,
            momentum,
            alpha,
            eps,
            centered,
            weight_decay,
            capturable,
            foreach,
            maximize,
            differentiable,
        )
        self._set_up(params, dict(zip(RMSprop._group_keys, given), fused=fused), options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        keys = ["square_avg"]
        keys += ["momentum_buffer"] if may_be_nonzero(group["momentum"]) else []
        keys += ["grad_avg"] if group["centered"] else []
        return {key: torch.zeros_like(p) for key in keys}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        alpha, momentum = group["alpha"], group["momentum"]
        g = add_scaled(g, group["weight_decay"], p)
        variance = state["square_avg"] = alpha * state["square_avg"] + (1 - alpha) * g * g
        if group["centered"]:
            mean = state["grad_avg"] = state["grad_avg"].lerp(g, 1 - alpha)
            variance = (variance - mean * mean).clamp(min=0.0)  # Rounding can make it negative.
        divisor = TENSOR_OPS.sqrt(variance) + group["eps"]
        direction = g / divisor
        if momentum > 0 and "momentum_buffer" in state:
            direction = state["momentum_buffer"] = momentum * state["momentum_buffer"] + direction
        direction = modifiers.clip_update(modifiers.apply_caution(direction, g, group), g, divisor, group)
        return torch.sub(p, group["lr"] * direction)

    @classmethod
    def _rule_traits(cls) -> Traits:
        return Traits(needs_float32=lambda group: group["centered"], may_flush=eps_hides_flushing)

    def _check_edited_groups(self, groups: Sequence[Group]) -> None:
        super()._check_edited_groups(groups)
        if any(group["centered"] and group.get("state_dtype") == torch.bfloat16 for group in groups):
            raise ValueError("state_dtype=torch.bfloat16 is too coarse for the variance of centered=True")


def rmsprop(
    params: list[Tensor],
    grads: list[Tensor],
    square_avgs: list[Tensor],
    grad_avgs: list[Tensor],
    momentum_buffer_list: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    maximize: bool = False,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    *,
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float,
    momentum: float,
    centered: bool,
) -> None:
    """One step of [`RMSprop`][adamite.RMSprop]. Advances the one-element `state_steps`."""
    state = {"step": state_steps, "square_avg": square_avgs}
    state |= {"momentum_buffer": momentum_buffer_list} if momentum > 0 else {}
    state |= {"grad_avg": grad_avgs} if centered else {}
    group = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
    group |= {"centered": bool(centered), "maximize": bool(maximize)}
    step_lists(params, grads, state, [group], options_for(_RULE, foreach, capturable, differentiable))


_RULE = rule_of(RMSprop)
