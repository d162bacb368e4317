"""AdEMAMix: its class, with its state and its update, and the reading of other packages' checkpoints."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths import modifiers
from adamite.maths.adam import add_scaled
from adamite.maths.formats.slots import PACKED, Slot, StateOptions, moment_dtype
from adamite.maths.tracing.groups import Group
from adamite.optimizers import values
from adamite.optimizers.arguments import AllOptions
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.state import bitsandbytes, foreign, legacy

_FOREIGN_KEYS = "step", "weight_decouple", "fixed_decay", "t_alpha_beta3"
# A lump takes 16% off v, which is little more than the distance between two packed values.
_LOG_OF_LUMP = math.log(2**-0.25)


def _slow_dtype(param: torch.dtype, options: StateOptions) -> torch.dtype:
    """Choose the slow average's dtype. Rounded to nearest, bfloat16 would lose its tiny changes."""
    dtype = moment_dtype(param, options)
    is_lossy = dtype == torch.bfloat16 and options.stochastic_rounding is False and not options.state_dtype
    return torch.float32 if is_lossy else dtype


def _decay_in_lumps(beta2: float | Tensor, step: Tensor) -> Tensor:
    """Return what a packed v without a gradient is multiplied by: mostly 1, and β₂ᵗ over many steps.

    Rounding a slightly smaller v on every step would add up to a large error, which no gradient corrects.
    Adam does not mind, because m soon dies away. But here s goes on moving the weight, divided by √v.
    """
    per_step = torch.as_tensor(beta2, dtype=step.dtype).clamp(min=1e-30).log() / _LOG_OF_LUMP
    due = (per_step * step + 0.5).floor() - (per_step * (step - 1) + 0.5).floor()
    return (due * _LOG_OF_LUMP).exp()


def _duration(name: str, value: Any) -> Any:
    return None if value is None or values.number(name, value) == 0 else values.number(name, value)


def renamed(group: Group) -> Group:
    """Give a group of pytorch-optimizer's or of bitsandbytes' the keys that are used here."""
    implied = {"decoupled_weight_decay": group.get("weight_decouple", True)}
    if "t_alpha_beta3" in group:
        implied |= dict.fromkeys(("t_alpha", "t_beta3"), group["t_alpha_beta3"])
    return implied | {key: value for key, value in group.items() if key not in _FOREIGN_KEYS}


class AdEMAMix(BuiltInOptimizer):
    """AdEMAMix (Pagliardini et al., 2024): AdamW with a second, slow average of the gradients.

    It has bitsandbytes' arguments, and pytorch-optimizer's keys. With m and v as in [`Adam`][adamite.Adam]:

        s ← β₃·s + (1 − β₃)·g
        p ← p·(1 − lr·λ) − lr · (m/(1 − β₁ᵗ) + α·s) / (√(v/(1 − β₂ᵗ)) + ε)

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The learning rate.
        betas: β₁, β₂ and β₃.
        alpha: α.
        t_alpha: The steps in which α rises from zero.
        t_beta3: The steps in which the half-life of s rises from that of m.
        eps: ε.
        weight_decay: λ.
        optim_bits: Only 32. For less state, use `state_dtype`; `"packed"` packs m and v.
        min_8bit_size: It has no effect at 32 bits.
        is_paged: Only False. To keep the state on the host, use `offload_state`.
        decoupled_weight_decay: False adds λ·p to the gradient, which is pytorch-optimizer's default.
        **options: As for `Adam`.
    """

    packed_pair = "exp_avg", "exp_avg_sq"
    _setting_checks: ClassVar = {
        "betas": partial(values.betas, count=3),
        "alpha": values.number,
        "t_alpha": _duration,
        "t_beta3": _duration,
    }
    _declared_slots: ClassVar = {"exp_avg_slow": Slot("exp_avg_slow", dtype=_slow_dtype)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor, float | Tensor] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
        *,
        decoupled_weight_decay: bool = True,
        **options: Unpack[AllOptions],
    ) -> None:
        if optim_bits != 32:
            raise ValueError(f"optim_bits must be 32, not {optim_bits!r}; for less state, use state_dtype")
        if values.flag("is_paged", is_paged):
            raise ValueError("is_paged must be False; offload_state=True keeps the state on the host")
        settings = {"lr": lr, "betas": betas, "alpha": alpha, "t_alpha": t_alpha, "t_beta3": t_beta3}
        settings |= {
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, settings, **options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        return {key: torch.zeros_like(p) for key in ("exp_avg", "exp_avg_sq", "exp_avg_slow")}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        lr, alpha, (beta1, beta2, beta3), step = group["lr"], group["alpha"], group["betas"], state["step"]
        if group["t_alpha"] is not None:
            alpha = alpha * (step / group["t_alpha"]).clamp(max=1.0)
        if group["t_beta3"] is not None:
            done = (step / group["t_beta3"]).clamp(max=1.0)
            first, last = (torch.as_tensor(beta, dtype=step.dtype).log() for beta in (beta1, beta3))
            beta3 = ((1 - done) / first + done / last).reciprocal().exp().clamp(max=beta3)
        if not group["decoupled_weight_decay"]:
            g = add_scaled(g, group["weight_decay"], p)

        is_packed = group.get("state_dtype") == PACKED and p.dtype == torch.float32
        kept = torch.where(g == 0, _decay_in_lumps(beta2, step), beta2) if is_packed else beta2
        m = state["exp_avg"] = state["exp_avg"].lerp(g, 1 - beta1)
        v = state["exp_avg_sq"] = kept * state["exp_avg_sq"] + (1 - beta2) * g * g
        slow = state["exp_avg_slow"] = state["exp_avg_slow"].lerp(g, 1 - beta3)
        direction = m / (1 - beta1**step) + alpha * slow
        divisor = (1 - beta2**step) ** -0.5 * v.sqrt() + group["eps"]
        if group["decoupled_weight_decay"]:
            p = modifiers.decay_factor(p, direction, lr, group["weight_decay"], group) * p
        direction = modifiers.clip_update(modifiers.apply_caution(direction, g, group), g, divisor, group)
        return torch.sub(p, lr * direction / divisor)

    def _read_saved_group(self, saved: Group, states: list[Any], live: Group) -> tuple[Group, list[Any]]:
        foreign.refuse_other_maths(saved, type(self).__name__)
        states = legacy.with_step([*map(bitsandbytes.as_ademamix_state, states)], saved.get("step"))
        return super()._read_saved_group(renamed(saved), states, live)
