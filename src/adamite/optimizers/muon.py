import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.engine.listing import describe
from adamite.kernels.batch import Options
from adamite.maths import modifiers
from adamite.maths.formats.slots import PACKED
from adamite.maths.rule import Rule, rule_of
from adamite.optimizers import values
from adamite.optimizers.adam import AdamW
from adamite.optimizers.adam_family import AdamSchema
from adamite.optimizers.arguments import AllOptions, Group
from adamite.optimizers.base import Optimizer
from adamite.optimizers.built_in import BuiltInSchema

USE_MUON = "use_muon"
_MUONS_OWN = "momentum", "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn"
# What a group of AdamW has unless it is given others. Muon's `eps` has another meaning.
_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "decoupled_weight_decay": True}
_FOR_ADAMW_ALONE = f"give it only to the groups that have {USE_MUON!r}: False"


def _coefficients(name: str, value: Any) -> tuple[float, ...]:
    return tuple(float(values.number(name, x, low=-math.inf)) for x in values.items(name, value, 3))


def _adjustment(name: str, value: Any) -> str | None:
    try:
        return values.choice(name, value, among=("original", "match_rms_adamw", "spectral_unclamped"))
    except ValueError as error:  # Callers match torch's words.
        raise ValueError(f"Adjust learning rate function {value} is not supported: {error}") from None


class _OfEitherGroup(BuiltInSchema):
    # torch's Muon lacks the last three, and distributed checkpoints need the same keys on both sides.
    optional = (*modifiers.MODIFIERS, "maximize", "foreach", "capturable")

    def peak_lr(self, group: Group) -> Any:
        """The group's own, because the rates of Muon and of AdamW are far apart."""
        return float(next(group[key] for key in ("max_lr", "initial_lr", "lr") if key in group))


class _AdamWSchema(_OfEitherGroup, AdamSchema):
    own_checks: ClassVar = {USE_MUON: values.flag}


class _MuonSchema(_OfEitherGroup):
    own_checks: ClassVar = {
        USE_MUON: values.flag,
        "momentum": values.number,
        "nesterov": values.flag,
        "ns_coefficients": _coefficients,
        "ns_steps": partial(values.whole_number, below=100),
        "adjust_lr_fn": _adjustment,
    }

    def __init__(self, name: str, rule: Rule, keys: tuple[str, ...], fixed: Group, unsaved: Group) -> None:
        super().__init__(name, rule, keys, fixed, unsaved)
        self._adamw = _AdamWSchema(
            "AdamW", rule_of(AdamW), ("lr", "weight_decay", *_ADAMW_DEFAULTS), {}, unsaved
        )

    def of(self, group: Mapping[str, Any]) -> Any:
        return self if group.get(USE_MUON, True) else self._adamw

    def options(self, group: Group) -> Options:
        return super().options(group) if self.of(group) is self else self._adamw.options(group)

    def options_of_each(self, groups: Sequence[Group]) -> list[Options]:
        self.check_groups(groups)
        return [*map(self.options, groups)]

    def complete_settings(self, groups: Iterable[Group]) -> None:
        for group in groups:
            # The schedulers that cycle the momentum write Muon's key into every group.
            if "momentum" in group and self.of(group) is not self:
                group["betas"] = group.pop("momentum"), group["betas"][1]
            super().complete_settings([group])

    def set_unsaved(self, key: str, value: Any) -> None:
        super().set_unsaved(key, value)
        self._adamw.set_unsaved(key, value)

    def check_groups(self, groups: Sequence[Group]) -> None:
        super().check_groups(groups)
        if any(group.get("state_dtype") == PACKED and self.of(group) is self for group in groups):
            raise RuntimeError(
                f"state_dtype='packed' needs two moments, and Muon has one: {_FOR_ADAMW_ALONE}, or use "
                "state_dtype=torch.bfloat16"
            )

    def check_update(self, groups: Sequence[Group]) -> None:
        """The rule writes the momentum in place before it reads these, which a user may have edited."""
        for group in groups:
            for key in ("ns_coefficients", "ns_steps", "adjust_lr_fn") if self.of(group) is self else ():
                group[key] = self.own_checks[key](key, group[key])

    def check_option(self, key: str, group: Group) -> None:
        if key == modifiers.CLIPPING:
            raise ValueError(
                f"{key} has no meaning for Muon, whose steps have one length: {_FOR_ADAMW_ALONE}"
            )
        super().check_option(key, group)

    def saved_count(self, saved: Group) -> Any:
        """The update needs no count, so torch keeps none."""
        return 1

    def check_saved(self, saved: Group, states: list[Any], live: Group) -> None:
        if "conv_mode" in saved:
            raise ValueError(f"it was saved by timm's Muon, not by {self.name}")


class Muon(Optimizer, torch.optim.Muon):  # type: ignore[misc]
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

    _schema_type = _MuonSchema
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
        for key in _MUONS_OWN if is_adamw else ():
            del param_group[key]
        for index, param in enumerate(() if is_adamw else param_group["params"]):
            if param.dim() != 2 or param.is_complex():
                first = sum(len(group["params"]) for group in self.param_groups[:-1])
                name = describe(self.param_groups, first + index)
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
        """It is not fused, so it works in place."""
        lr, momentum, (rows, columns) = group["lr"], group["momentum"], p.shape
        m = state["momentum_buffer"].lerp_(g, 1 - momentum)
        direction = _orthogonalized(g.lerp(m, momentum) if group["nesterov"] else m, group)
        if group["adjust_lr_fn"] == "match_rms_adamw":
            length = lr * (0.2 * max(rows, columns) ** 0.5)
        else:
            least = 0 if group["adjust_lr_fn"] == "spectral_unclamped" else 1
            length = lr * max(least, rows / max(columns, 1)) ** 0.5
        p.mul_(modifiers.kept_by_decay(p, direction, lr, group["weight_decay"], group))
        direction = modifiers.cautioned(direction, g, group)
        # A tensor cannot be an `alpha` without being read back.
        return (
            p.addcmul_(direction, -length) if isinstance(length, Tensor) else p.sub_(direction, alpha=length)
        )


def _orthogonalized(matrix: Tensor, group: Mapping[str, Any]) -> Tensor:
    """The matrix with its singular values brought close to 1, for which bfloat16 is exact enough."""
    linear, cubic, quintic = group["ns_coefficients"]
    is_tall = matrix.shape[0] > matrix.shape[1]  # Lying on its side, it has the smaller Gram matrix.
    x = (matrix.T if is_tall else matrix).bfloat16()
    x /= x.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x.T if is_tall else x
