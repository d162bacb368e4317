"""Transformers' Adafactor, as a rule. This module does not import Transformers."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.kernels.batch import State
from adamite.maths import modifiers
from adamite.maths.averages import means_of_squares, moved, rms
from adamite.maths.coefficients import Scalar
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats.slots import STEP
from adamite.maths.tracing.groups import Group
from adamite.maths.traits import Traits
from adamite.optimizers import values
from adamite.optimizers.arguments import AllOptions
from adamite.optimizers.built_in import BuiltInOptimizer

__all__ = ["Adafactor"]


def _or_none(check: values.Check) -> values.Check:
    return lambda name, value: None if value is None else check(name, value)


def _eps(name: str, value: Any) -> tuple[Scalar, ...]:
    return tuple(values.number(name, eps) for eps in values.items(name, value, 2))


class Adafactor(BuiltInOptimizer):
    """Adafactor (Shazeer and Stern, 2018), in place of `transformers.optimization.Adafactor`.

    A tensor of two or more dimensions keeps the second moments of only its rows R and its columns C. A vector
    keeps all of V. The state is float32. With w = t^`decay_rate`:

        R ← R + w·(the rows' means of (g² + ε₁) − R)        and C likewise
        V = R·C / mean(R)
        U = g / √V
        p ← p·(1 − γ·λ) − γ·U / max(1, RMS(U)/`clip_threshold`)

    For an ordinary learning rate γ, pass `lr`, `relative_step=False` and `scale_parameter=False`.

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The rate, unless it is relative.
        eps: ε₁ and ε₂.
        clip_threshold: The RMS to which an update is clipped.
        decay_rate: How quickly a new gradient's share in the moments falls.
        beta1: If given, the weights move by an average of the updates with this decay.
        weight_decay: λ.
        scale_parameter: Multiply the rate by max(ε₂, RMS(p)).
        relative_step: Take min(0.01, 1/√t) for the rate.
        warmup_init: Take min(t/10⁶, 1/√t) instead.
        **options: As for [`Adam`][adamite.Adam]. Of those that change the update, it takes `caution` and
            `cautious_weight_decay`.
    """

    _group_keys = (
        *("lr", "eps", "clip_threshold", "decay_rate", "beta1", "weight_decay"),
        *("scale_parameter", "relative_step", "warmup_init"),
    )
    _optional_keys = modifiers.CAUTION, modifiers.CAUTIOUS_DECAY, "maximize", "foreach", "capturable"
    _setting_checks: ClassVar = {
        "lr": _or_none(values.number),
        "eps": _eps,
        "clip_threshold": values.limit,
        "decay_rate": values.signed,
        "beta1": _or_none(values.number),
        **dict.fromkeys(("scale_parameter", "relative_step", "warmup_init"), values.flag),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        if lr is not None and relative_step:
            raise ValueError("Cannot combine manual `lr` and `relative_step=True` options")
        if warmup_init and not relative_step:
            raise ValueError("`warmup_init=True` requires `relative_step=True`")
        numbers = lr, eps, clip_threshold, decay_rate, beta1, weight_decay
        given = *numbers, scale_parameter, relative_step, warmup_init
        self._set_up(params, dict(zip(Adafactor._group_keys, given)), options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        state = {} if group["beta1"] is None else {"exp_avg": torch.zeros_like(p)}
        if p.dim() < 2:
            state["exp_avg_sq"] = torch.zeros_like(p)
        else:
            state["exp_avg_sq_row"] = p.new_zeros(p.shape[:-1])
            state["exp_avg_sq_col"] = p.new_zeros((*p.shape[:-2], p.shape[-1]))
        return state | {"RMS": p.new_zeros(())}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        eps1, share = group["eps"][0], state["step"] ** group["decay_rate"]
        if "exp_avg_sq" in state:
            state["exp_avg_sq"] = moved(state["exp_avg_sq"], g * g + eps1, share)
            update = g * state["exp_avg_sq"].rsqrt()
        else:
            row_means, column_means = means_of_squares(g, keepdim=False)
            rows = state["exp_avg_sq_row"] = moved(state["exp_avg_sq_row"], row_means + eps1, share)
            columns = state["exp_avg_sq_col"] = moved(state["exp_avg_sq_col"], column_means + eps1, share)
            # The roots are taken one by one, because the product of a row and a column could underflow.
            row_factors = (rows / rows.mean(-1, keepdim=True)).rsqrt()
            update = (row_factors.unsqueeze(-1) * columns.rsqrt().unsqueeze(-2)).mul_(g)
        state["RMS"] = rms(p)
        rate = cls._get_lr(group, state)
        update = update * (rate / (rms(update) / group["clip_threshold"]).clamp(min=1.0))
        if group["beta1"] is not None:
            update = state["exp_avg"] = moved(state["exp_avg"], update, 1 - group["beta1"])
        kept = modifiers.decay_factor(p, update, rate, group["weight_decay"], group)
        return (p * kept).sub_(modifiers.apply_caution(update, g, group))

    @classmethod
    def _rule_traits(cls) -> Traits:
        return Traits(
            needs_float32=lambda group: True,
            is_factored=True,
            may_flush=lambda group: group["eps"][0] >= 1e-30,
        )

    @staticmethod
    def _get_lr(group: Mapping[str, Any], state: Mapping[str, Any]) -> Any:
        """Return γ. Transformers' `AdafactorSchedule` calls this by its name."""
        rate = group["lr"]
        if group["relative_step"]:
            limit = 1e-6 * state["step"] if group["warmup_init"] else 1e-2
            rate = TENSOR_OPS.minimum(state["step"] ** -0.5, limit)
        return rate * TENSOR_OPS.maximum(state["RMS"], group["eps"][1]) if group["scale_parameter"] else rate

    def _prepare_groups_for_update(self, groups: Sequence[Group]) -> None:
        if any(group["lr"] is None and not group["relative_step"] for group in groups):
            raise ValueError("Adafactor needs an lr unless relative_step=True")

    def _state_for_saving(self, state: State, param: Tensor, group: Group) -> State:
        """Save `step` as the integer that Transformers has, since a distributed load needs the same type."""
        count = state.get(STEP.key)
        return state | {STEP.key: int(count)} if isinstance(count, Tensor) and not count.is_meta else state
