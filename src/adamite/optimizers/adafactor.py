"""Adafactor as torch has it: its class, with its state and its update, and its function.

`compat/transformers.py` has the form that Transformers has.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths import modifiers
from adamite.maths.averages import means_of_squares, moved, rms
from adamite.maths.coefficients import Scalar
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.rule import rule_of
from adamite.maths.traits import Traits
from adamite.optimizers import values
from adamite.optimizers.arguments import AllOptions
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.optimizers.list_step import options_for, step_lists


def _within(label: str, low: float = -math.inf, high: float = math.inf) -> values.Check:
    """Make the check of a number. Callers match the words with which torch's class refuses it."""

    def check(name: str, value: Any) -> Scalar:
        if not low <= (number := values.signed(name, value)) <= high:
            bound = f">= {low:g}" if number < low else f"<= {high:g}"
            raise ValueError(f"{label} should be {bound} but is: {value} (the argument {name})")
        return number

    return check


def _eps(name: str, value: Any) -> tuple[Scalar | None, Scalar]:
    first, second = values.items(name, value, 2)
    first = None if first is None else _within("epsilon1", low=0)(name, first)
    return first, _within("epsilon2", low=0)(name, second)


def _eps_hides_flushing(group: Mapping[str, Any]) -> Any:
    return 1.0 if group["eps"][0] is None else group["eps"][0] >= 1e-15


class Adafactor(BuiltInOptimizer, torch.optim.Adafactor):
    """Adafactor (Shazeer and Stern, 2018), in place of `torch.optim.Adafactor`.

    A tensor of two or more dimensions keeps the second moments of only its rows R and its columns C, in
    float32. A vector keeps all of V. With w = t^`beta2_decay`:

        R ← R + w·(the rows' means of g² − R)        and C likewise
        V = R·C / max(mean(R), ε₁)
        U = g / √max(V, ε₁²)
        p ← p·(1 − lr·λ) − min(lr, 1/√t)·max(ε₂, RMS(p)) · U / max(1, RMS(U)/d)

    Most recipes are written for [the form that Transformers has][adamite.compat.transformers.Adafactor].

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The largest step, relative to the size of the weights.
        beta2_decay: How quickly a new gradient's share in the moments falls.
        eps: ε₁ and ε₂. None stands for the precision of float32, or of float64 for such a parameter.
        d: The RMS to which an update is clipped.
        weight_decay: λ.
        **options: As for [`Adam`][adamite.Adam]. Of those that change the update, it takes
            `cautious_weight_decay` and `corrected_weight_decay`.
    """

    _group_keys = "lr", "beta2_decay", "eps", "d", "weight_decay", "foreach", "maximize"
    _optional_keys = modifiers.CAUTIOUS_DECAY, modifiers.CORRECTED_DECAY, "capturable"
    _setting_checks: ClassVar = {
        "beta2_decay": _within("beta2_decay", high=0),
        "eps": _eps,
        "d": _within("Clipping threshold d", low=1),
    }

    def __init__(  # type: ignore[misc]
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Unpack[AllOptions],
    ) -> None:
        given = lr, beta2_decay, eps, d, weight_decay, foreach, maximize
        self._set_up(params, dict(zip(Adafactor._group_keys, given)), options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        if p.dim() < 2:
            return {"variance": torch.zeros_like(p)}
        *batch, rows, columns = p.shape
        return {"row_var": p.new_zeros((*batch, rows, 1)), "col_var": p.new_zeros((*batch, 1, columns))}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        lr, (eps1, eps2), share = group["lr"], group["eps"], state["step"] ** group["beta2_decay"]
        eps1 = torch.finfo(p.dtype).eps if eps1 is None else eps1
        # Where this runs unfused, the in-place methods keep it to two temporaries of the parameter's size.
        if "variance" in state:
            state["variance"] = moved(state["variance"], g * g, share)
            update = g * state["variance"].clamp(min=eps1 * eps1).rsqrt_()
        else:
            row_means, column_means = means_of_squares(g, keepdim=True)
            rows = state["row_var"] = moved(state["row_var"], row_means, share)
            columns = state["col_var"] = moved(state["col_var"], column_means, share)
            rows = rows / rows.mean(-2, keepdim=True).clamp(min=eps1)
            update = g / (rows * columns).clamp_(min=eps1 * eps1).sqrt_()
        rate = TENSOR_OPS.minimum(state["step"] ** -0.5, lr) * rms(p).clamp(min=eps2)
        rate = rate / (rms(update) / group["d"]).clamp(min=1.0)
        kept = modifiers.decay_factor(p, update, lr, group["weight_decay"], group)
        return (p * kept).addcmul_(update, rate.to(p), value=-1)

    @classmethod
    def _rule_traits(cls) -> Traits:
        return Traits(
            needs_float32=lambda group: True,
            is_factored=True,
            may_flush=_eps_hides_flushing,
        )


def adafactor(
    params: list[Tensor],
    grads: list[Tensor],
    row_vars: list[Tensor | None],
    col_vars: list[Tensor | None],
    variances: list[Tensor | None],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    *,
    d: float,
    lr: float | Tensor,
    beta2_decay: float,
    weight_decay: float,
    eps1: float | None,
    eps2: float,
    maximize: bool,
) -> None:
    """One step of [`Adafactor`][adamite.Adafactor]. A list has None where a parameter lacks that entry."""
    moments = {"row_var": row_vars, "col_var": col_vars, "variance": variances}
    state: dict[str, list[Any]] = {"step": state_steps, **moments}
    group = {"lr": lr, "beta2_decay": beta2_decay, "eps": (eps1, eps2), "d": d, "weight_decay": weight_decay}
    group |= {"maximize": bool(maximize)}
    options = options_for(_RULE, foreach, False, False)
    step_lists(params, grads, state, [group], options, grad_scale, found_inf, optional_keys=[*moments])


_RULE = rule_of(Adafactor)
