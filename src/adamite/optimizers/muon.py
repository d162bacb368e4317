"""Muon: its class and its update. The same class updates the rest of a model as AdamW does."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.engine.listing import describe, params_in
from adamite.maths import modifiers
from adamite.maths.formats.slots import PACKED
from adamite.maths.rule import rule_of
from adamite.maths.tracing.groups import Group
from adamite.optimizers import values
from adamite.optimizers.adam import AdamW
from adamite.optimizers.adam_family import read_saved_adam_group
from adamite.optimizers.arguments import AllOptions
from adamite.optimizers.base import GroupKind, Optimizer
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.optimizers.values import Check
from adamite.state import legacy

USE_MUON = "use_muon"
# What a group of AdamW has unless it is given others. Muon's `eps` has another meaning.
_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "decoupled_weight_decay": True}
_ADAMW = GroupKind("AdamW", rule_of(AdamW), ("lr", "weight_decay", *_ADAMW_DEFAULTS))
_FOR_ADAMW_ALONE = f"give it only to the groups that have {USE_MUON!r}: False"


def _coefficients(name: str, value: Any) -> tuple[float, ...]:
    return tuple(float(values.number(name, x, low=-math.inf)) for x in values.items(name, value, 3))


def _adjustment(name: str, value: Any) -> str | None:
    try:
        return values.choice(name, value, among=("original", "match_rms_adamw", "spectral_unclamped"))
    except ValueError as error:  # Callers match torch's words.
        raise ValueError(f"Adjust learning rate function {value} is not supported: {error}") from None


_MUON_CHECKS: dict[str, Check] = {
    "momentum": values.number,
    "nesterov": values.flag,
    "ns_coefficients": _coefficients,
    "ns_steps": partial(values.whole_number, below=100),
    "adjust_lr_fn": _adjustment,
}


class Muon(BuiltInOptimizer, torch.optim.Muon):  # type: ignore[misc]
    """Muon (Jordan et al., 2024), in place of `torch.optim.Muon`, and AdamW for the rest of the model.

        m ← μ·m + (1 − μ)·g
        p ← p·(1 − lr·λ) − lr·s·orthogonalized(μ·m + (1 − μ)·g)

    A group with `"use_muon": False` is updated as by [`AdamW`][adamite.AdamW]. It has the constructor's `lr`
    and `weight_decay`, and AdamW's `betas` and `eps`, unless it is given its own.
    [`muon_groups`][adamite.muon_groups] makes both groups.

    Args:
        params: Matrices, `(name, matrix)` pairs, or dicts that define groups.
        lr: The learning rate.
        weight_decay: λ.
        momentum: μ.
        nesterov: False orthogonalizes m itself.
        ns_coefficients: Those of the polynomial in the Newton-Schulz iteration.
        eps: The least norm that the iteration divides its input by.
        ns_steps: How many iterations there are, below 100.
        adjust_lr_fn: How s follows from the shape: √max(1, rows / columns) for None and `"original"`,
            √(rows / columns) for `"spectral_unclamped"`, and 0.2·√max(rows, columns) for `"match_rms_adamw"`,
            which suits the rates of AdamW.
        **options: As for [`Adam`][adamite.Adam]. `clipping_threshold`, packed moments and `fused=True` are
            for the groups of AdamW alone.
    """

    # torch's Muon lacks the last three, and distributed checkpoints need the same keys on both sides.
    _optional_keys = (*modifiers.MODIFIERS, "maximize", "foreach", "capturable")
    _option_keys = (*BuiltInOptimizer._option_keys, USE_MUON)
    _watched_keys = (*BuiltInOptimizer._watched_keys, "state_dtype")
    _setting_checks: ClassVar = {USE_MUON: values.flag}
    _group_keys = (
        *("lr", "weight_decay", "momentum", "nesterov"),
        *("ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Unpack[AllOptions],
    ) -> None:
        given = lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
        self._set_up(params, dict(zip(Muon._group_keys, given)), options)

    def add_param_group(self, param_group: Group) -> None:
        is_adamw = isinstance(param_group, dict) and not values.flag(
            USE_MUON, param_group.get(USE_MUON, True)
        )
        if is_adamw:
            param_group |= _ADAMW_DEFAULTS | param_group
        Optimizer.add_param_group(self, param_group)
        for index, param in enumerate(() if is_adamw else param_group["params"]):
            if param.dim() != 2 or param.is_complex():
                name = describe(self.param_groups, len(params_in(self.param_groups[:-1])) + index)
                self.param_groups.pop()
                advice = f"Give its group {USE_MUON!r}: False, as muon_groups(model) does"
                if param.dim() == 2:
                    raise RuntimeError(f"{name}: Muon does not support complex parameters. {advice}")
                raise ValueError(f"{name}: Muon only supports 2D parameters, not {(*param.shape,)}. {advice}")

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(p)}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        # This rule is never fused, so it saves memory by working in place.
        lr, momentum, (rows, columns) = group["lr"], group["momentum"], p.shape
        m = state["momentum_buffer"].lerp_(g, 1 - momentum)
        direction = _orthogonalized(g.lerp(m, momentum) if group["nesterov"] else m, group)
        if group["adjust_lr_fn"] == "match_rms_adamw":
            length = lr * (0.2 * max(rows, columns) ** 0.5)
        else:
            least = 0 if group["adjust_lr_fn"] == "spectral_unclamped" else 1
            length = lr * max(least, rows / max(columns, 1)) ** 0.5
        p.mul_(modifiers.decay_factor(p, direction, lr, group["weight_decay"], group))
        direction = modifiers.apply_caution(direction, g, group)
        # A tensor cannot be an `alpha` without being read back.
        return (
            p.addcmul_(direction, -length) if isinstance(length, Tensor) else p.sub_(direction, alpha=length)
        )

    def _kind_of_group(self, group: Mapping[str, Any]) -> GroupKind:
        return self._group_kind if _uses_muon(group) else _ADAMW

    def _checks_for_group(self, group: Group, for_checkpoint: bool = False) -> dict[str, Check]:
        return super()._checks_for_group(group, for_checkpoint) | (_MUON_CHECKS if _uses_muon(group) else {})

    def _add_derived_keys(self, groups: Iterable[Group]) -> None:
        for group in groups:
            # The schedulers that cycle the momentum write Muon's key into every group.
            if "momentum" in group and not _uses_muon(group):
                group["betas"] = group.pop("momentum"), group["betas"][1]
            super()._add_derived_keys([group])

    def _first_peak_lr(self, group: Group) -> Any:
        """Return the group's own rate, because the rates of Muon and of AdamW are far apart."""
        return float(next(group[key] for key in ("max_lr", "initial_lr", "lr") if key in group))

    def _check_edited_groups(self, groups: Sequence[Group]) -> None:
        super()._check_edited_groups(groups)
        if any(group.get("state_dtype") == PACKED and _uses_muon(group) for group in groups):
            raise RuntimeError(
                f"state_dtype='packed' needs two moments, and Muon has one: {_FOR_ADAMW_ALONE}, or use "
                "state_dtype=torch.bfloat16"
            )

    def _check_modifier(self, key: str, group: Group) -> None:
        if key == modifiers.CLIPPING and _uses_muon(group):
            raise ValueError(
                f"{key} has no meaning for Muon, whose update is already normalized: {_FOR_ADAMW_ALONE}"
            )
        super()._check_modifier(key, group)

    def _prepare_groups_for_update(self, groups: Sequence[Group]) -> None:
        """Check settings that a user may have edited. The rule reads them only after it has written."""
        for group in filter(_uses_muon, groups):
            for key in ("ns_coefficients", "ns_steps", "adjust_lr_fn"):
                group[key] = _MUON_CHECKS[key](key, group[key])

    def _read_saved_group(self, saved: Group, states: list[Any], live: Group) -> tuple[Group, list[Any]]:
        if not _uses_muon(live):
            return read_saved_adam_group(_ADAMW, saved, states, live), states
        if "conv_mode" in saved:
            raise ValueError(f"it was saved by timm's Muon, not by {type(self).__name__}")
        return saved, legacy.with_step(states, 1)  # The update needs no count, so torch keeps none.


def _uses_muon(group: Mapping[str, Any]) -> bool:
    return bool(group.get(USE_MUON, True))


def _orthogonalized(matrix: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Bring a matrix's singular values close to 1 by Newton-Schulz iteration. bfloat16 is exact enough."""
    linear, cubic, quintic = group["ns_coefficients"]
    is_tall = matrix.shape[0] > matrix.shape[1]  # Its transpose has the smaller `x @ x.T`.
    x = (matrix.T if is_tall else matrix).bfloat16()
    x /= x.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if is_tall else x
