"""Adagrad: its class, with its state and its update, and its function."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.engine.listing import listings
from adamite.maths.adam import add_scaled, eps_hides_flushing
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats.dtypes import SUPPORTED_DTYPES
from adamite.maths.formats.slots import STEP, Slot
from adamite.maths.rule import rule_of
from adamite.maths.traits import Traits
from adamite.optimizers import values
from adamite.optimizers.arguments import AllOptions
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.optimizers.early_state import allocate
from adamite.optimizers.list_step import options_for, step_lists
from adamite.optimizers.sgd import refuse_sparse_decay


class Adagrad(BuiltInOptimizer, torch.optim.Adagrad):
    """Adagrad (Duchi et al., 2011), in place of `torch.optim.Adagrad`.

        g ← g + λ·p
        s ← s + g²
        p ← p − lr/(1 + (t − 1)·η) · g / (√s + ε)

    As in torch, the constructor makes the state, and a sparse gradient gives the result of its dense form.
    s is float32 even for a 16-bit parameter, because each term is an ever smaller part of it.

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The learning rate.
        lr_decay: η.
        weight_decay: λ.
        initial_accumulator_value: The first s.
        eps: ε.
        **options: As for [`Adam`][adamite.Adam], except those that change the update.
    """

    _group_keys = (
        *("lr", "lr_decay", "eps", "weight_decay", "initial_accumulator_value"),
        *("foreach", "maximize", "differentiable", "fused"),
    )
    _optional_keys = ("capturable",)
    _setting_checks: ClassVar = {"lr_decay": values.number, "initial_accumulator_value": values.number}
    _declared_slots: ClassVar = {"sum": Slot("sum", fill=None)}

    def __init__(  # type: ignore[misc]
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[AllOptions],
    ) -> None:
        given = lr, lr_decay, eps, weight_decay, initial_accumulator_value
        self._set_up(
            params,
            dict(zip(Adagrad._group_keys, (*given, foreach, maximize, differentiable, fused))),
            options,
        )
        allocate(self, lambda param: param.dtype in SUPPORTED_DTYPES and not is_lazy(param))

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        first = group["initial_accumulator_value"]
        return {"sum": torch.zeros_like(p) if first == 0 else first * torch.ones_like(p)}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        g = add_scaled(g, group["weight_decay"], p)
        state["sum"] = state["sum"] + g * g
        rate = group["lr"] / (1 + (state["step"] - 1) * group["lr_decay"])
        return torch.sub(p, rate * g / (TENSOR_OPS.sqrt(state["sum"]) + group["eps"]))

    @classmethod
    def _rule_traits(cls) -> Traits:
        return Traits(
            needs_float32=lambda group: True, sparse_problem=refuse_sparse_decay, may_flush=eps_hides_flushing
        )

    def share_memory(self) -> None:
        """Move the state to shared memory, for Hogwild training. Each process counts its own steps."""
        for _, _, _, _, state in listings(self.param_groups, self.state):
            for key, value in state.items():
                if key != STEP.key and isinstance(value, Tensor):
                    value.share_memory_()


def adagrad(
    params: list[Tensor],
    grads: list[Tensor],
    state_sums: list[Tensor],
    state_steps: list[Tensor],
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_sparse_grad: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    has_complex: bool = False,
    *,
    lr: float,
    weight_decay: float,
    lr_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """One step of [`Adagrad`][adamite.Adagrad]. Advances the one-element `state_steps`."""
    group = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
    group |= {"initial_accumulator_value": 0.0, "maximize": bool(maximize)}
    options = options_for(_RULE, foreach, False, differentiable, fused)
    step_lists(
        params, grads, {"step": state_steps, "sum": state_sums}, [group], options, grad_scale, found_inf
    )


_RULE = rule_of(Adagrad)
