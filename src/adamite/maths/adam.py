"""The update rule that Adam, AdamW, NAdam and RAdam share.

They differ only in their `Algorithm`, which gives the step size. Each defines it in `optimizers/`.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from adamite.maths import modifiers
from adamite.maths.coefficients import Algorithm, Clock, Hyperparameters, Scalar, Symbol, as_scalar, select
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats.slots import Shape, Slot
from adamite.maths.traits import Traits

MU_PRODUCT = Slot("mu_product", Shape.SCALAR, fill=1.0)
EXP_AVG = Slot("exp_avg")
EXP_AVG_SQ = Slot("exp_avg_sq", Shape.LIKE_PARAM_OR_ROWS)
MAX_EXP_AVG_SQ = Slot("max_exp_avg_sq", Shape.LIKE_PARAM_OR_ROWS, late_copy_of=EXP_AVG_SQ.key)


class AdamRule:
    """The rule of the Adam family. With the four numbers of an algorithm's `StepSize`, it computes:

    m' = m + (1 − β₁)·(g − m)
    v' = β₂·v + (1 − β₂)·g²
    p' = p − (momentum·m' + gradient·g) / (root_scale·√v' + offset)
    """

    _algorithm: ClassVar[Algorithm]
    # The settings that this class has. A key that only another member of the family has, such as `amsgrad`
    # in a group of NAdam, is the user's own and is ignored.
    _group_keys: tuple[str, ...]

    packed_pair: ClassVar[tuple[str, str] | None] = EXP_AVG.key, EXP_AVG_SQ.key
    # These add what `first_state` cannot say: which entries may be row-wise, and which can come in mid-run.
    _declared_slots: ClassVar = {slot.key: slot for slot in (MU_PRODUCT, EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ)}

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        state = (
            {"mu_product": torch.ones((), dtype=torch.float32)} if cls._algorithm.momentum_schedule else {}
        )
        state |= {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        if _setting(cls, group, "amsgrad"):
            state["max_exp_avg_sq"] = torch.zeros_like(p)
        return state

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        hyper = hyperparameters(cls, group)
        step_size = cls._algorithm.step_size(_advance_clock(cls, state, hyper), hyper)
        if not hyper.decoupled_weight_decay:
            g = add_scaled(g, hyper.weight_decay, p)

        m = state["exp_avg"] = torch.lerp(state["exp_avg"], g, 1 - hyper.beta1)
        # Weighting before squaring puts off overflow.
        square = _mean_like((1 - hyper.beta2) * g * g, state["exp_avg_sq"])
        v = state["exp_avg_sq"] = hyper.beta2 * state["exp_avg_sq"] + square
        if _setting(cls, group, "amsgrad"):
            v = state["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], v)

        # An algorithm drops √v by a `root_scale` of zero, as RAdam does early on, and 0·∞ would be NaN.
        root: Tensor = TENSOR_OPS.sqrt(select(step_size.root_scale != 0, v, 0.0))
        direction = add_scaled(step_size.momentum * m, step_size.gradient, g)
        if hyper.decoupled_weight_decay:
            p = modifiers.decay_factor(p, direction, hyper.lr, hyper.weight_decay, group) * p
        direction = modifiers.apply_caution(direction, g, group)
        if modifiers.is_on(group, modifiers.CLIPPING):  # An algorithm's own divisor need not be √v̂ + ε.
            divisor = (1 - hyper.beta2 ** state["step"]) ** -0.5 * TENSOR_OPS.sqrt(v) + hyper.eps
            direction = modifiers.clip_update(direction, g, divisor, group)
        return p - direction / (step_size.root_scale * root + step_size.offset)

    @classmethod
    def _rule_traits(cls) -> Traits:
        return Traits(
            name=cls._algorithm.name,
            adam_moments=(EXP_AVG.key, EXP_AVG_SQ.key),
            supports_rowwise=True,
            dynamo_can_trace=True,
            widens_0d_weights=True,
            refuses_division_by_zero=True,
            is_elementwise=_has_no_sums,
            may_flush=eps_hides_flushing,
        )


def _has_no_sums(group: Mapping[str, Any]) -> bool:
    return not (modifiers.is_on(group, modifiers.CAUTION) or modifiers.is_on(group, modifiers.CLIPPING))


def eps_hides_flushing(group: Mapping[str, Any]) -> Any:
    """Tell whether eps is large beside the 3e-18 or so that flushing denormals can take off √v."""
    return as_scalar("eps", group["eps"]) >= 1e-15


def _setting(cls: Any, group: Mapping[str, Any], key: str, neutral: Any = False) -> Any:
    """Read a setting from the group, or return its `neutral` value if the class has no such setting."""
    is_scheduled = key == "momentum_decay" and cls._algorithm.momentum_schedule is not None
    if key in cls._group_keys:  # A missing number becomes None, which is refused.
        return group.get(key, False if neutral is False else None)
    return group.get(key, neutral) if is_scheduled else neutral


def hyperparameters(cls: Any, group: Mapping[str, Any]) -> Hyperparameters:
    """Read the settings of a group, as the class `cls` of the Adam family understands them."""
    beta1, beta2 = group["betas"]
    numbers = {"lr": group["lr"], "beta1": beta1, "beta2": beta2, "eps": group["eps"]}
    numbers |= {key: _setting(cls, group, key, 0.0) for key in ("weight_decay", "momentum_decay")}
    return Hyperparameters(
        **{name: as_scalar(name, value) for name, value in numbers.items()},
        decoupled_weight_decay=bool(_setting(cls, group, "decoupled_weight_decay")),
        maximize=bool(group.get("maximize")),
        ema_decay=0.0 if (decay := group.get("ema_decay")) is None else decay,
    )


def _advance_clock(cls: Any, state: dict[str, Tensor], hyper: Hyperparameters) -> Clock:
    """Return the parameter's clock, after updating `mu_product` if the algorithm has a momentum schedule."""
    step, schedule = state["step"], cls._algorithm.momentum_schedule
    if schedule is None:
        return Clock(step)
    # The product is rounded to its stored dtype before it is used, as in torch's NAdam.
    dtype = state["mu_product"].dtype
    mu = torch.as_tensor(schedule(step, hyper), dtype=dtype)
    state["mu_product"] = (state["mu_product"] * mu).to(dtype)
    return Clock(step, state["mu_product"].to(step.dtype))


def add_scaled(x: Tensor, factor: Scalar, term: Tensor) -> Tensor:
    """Compute x + factor·term. A zero factor drops the term, since 0·∞ is NaN."""
    if isinstance(factor, Tensor) and factor.requires_grad:
        # The term is the derivative with respect to the factor, even at zero.
        return x + factor * term.masked_fill(~term.isfinite() & (factor == 0), 0)
    return cast(Tensor, select(factor != 0, x + factor * term, x))


def _mean_like(x: Tensor, moment: Tensor) -> Any:
    """Return `x`, or the mean of each of its rows if `moment` has one value for each row."""
    if isinstance(x, Symbol):
        return x.mean_like(moment)
    return x if x.shape == moment.shape else x.flatten(1).mean(1).view(moment.shape)
