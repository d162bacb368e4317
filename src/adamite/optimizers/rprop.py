"""Rprop: its class, with its state and its update, and its function."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths.coefficients import Scalar, as_scalar
from adamite.maths.formats.slots import Slot
from adamite.maths.rule import rule_of
from adamite.maths.tracing.groups import Group
from adamite.optimizers import values
from adamite.optimizers.arguments import OwnOptions
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.optimizers.early_state import restart_from_rate
from adamite.optimizers.list_step import options_for, step_lists


def _etas(name: str, value: Any) -> tuple[Scalar, ...]:
    shrink, grow = (values.signed(name, eta) for eta in values.items(name, value, 2))
    if not 0 < shrink < 1 < grow:
        raise ValueError(f"Invalid eta values: {shrink}, {grow} (they must have 0 < etas[0] < 1 < etas[1])")
    return shrink, grow


def _step_sizes(name: str, value: Any) -> tuple[Scalar, ...]:
    smallest, largest = (as_scalar(name, size) for size in values.items(name, value, 2))
    if not 0 <= smallest <= largest:
        raise ValueError(
            f"Invalid step size values: {smallest}, {largest} (step_sizes must rise from 0 or more)"
        )
    return smallest, largest


class Rprop(BuiltInOptimizer, torch.optim.Rprop):
    """Resilient backpropagation (Riedmiller and Braun, 1993), in place of `torch.optim.Rprop`.

    Each weight has a step size s, and moves by −s·sign(g). s grows while the gradient keeps its sign. When
    the sign changes, s shrinks, the weight stays where it is, and that gradient is forgotten.

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The first step size. A later change has no effect.
        etas: The factors by which a step size shrinks and grows.
        step_sizes: The smallest and the largest step size.
        **options: As for [`Adam`][adamite.Adam], except those that change the update.
    """

    _group_keys = "lr", "etas", "step_sizes", "foreach", "maximize", "differentiable", "capturable"
    _optional_keys = ()
    _setting_checks: ClassVar = {"etas": _etas, "step_sizes": _step_sizes}
    _declared_slots: ClassVar = {"step_size": Slot("step_size", fill=None)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[OwnOptions],
    ) -> None:
        given = lr, etas, step_sizes, foreach, maximize, differentiable, capturable
        self._set_up(params, dict(zip(Rprop._group_keys, given), fused=fused), options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        first_size = torch.as_tensor(group["lr"], dtype=p.dtype, device=p.device).reshape(())
        return {"prev": torch.zeros_like(p), "step_size": first_size * torch.ones_like(p)}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        (shrink, grow), size, agreement = group["etas"], state["step_size"], g * state["prev"]
        size = torch.where(agreement > 0, grow * size, torch.where(agreement < 0, shrink * size, size))
        smallest, largest = group["step_sizes"]
        size = state["step_size"] = size.clamp(min=smallest).clamp(max=largest)
        g = state["prev"] = g.masked_fill(agreement < 0, 0.0)
        return p - size * g.sign()

    def _prepare_groups_for_update(self, groups: Sequence[Group]) -> None:
        restart_from_rate(self, "step_size")


def rprop(
    params: list[Tensor],
    grads: list[Tensor],
    prevs: list[Tensor],
    step_sizes: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    maximize: bool = False,
    differentiable: bool = False,
    has_complex: bool = False,
    *,
    step_size_min: float,
    step_size_max: float,
    etaminus: float,
    etaplus: float,
) -> None:
    """One step of [`Rprop`][adamite.Rprop]. Advances the one-element `state_steps`."""
    state = {"step": state_steps, "prev": prevs, "step_size": step_sizes}
    group = {"etas": (etaminus, etaplus), "step_sizes": (step_size_min, step_size_max)}
    group |= {"lr": 1.0, "maximize": bool(maximize)}  # type: ignore[dict-item]
    step_lists(params, grads, state, [group], options_for(_RULE, foreach, capturable, differentiable))


_RULE = rule_of(Rprop)
