"""Lion: its class, with its state and its update."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths import modifiers
from adamite.maths.tracing.groups import Group
from adamite.optimizers.arguments import AllOptions
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.state import foreign, legacy


class Lion(BuiltInOptimizer):
    """Lion (Chen et al., 2023), in place of timm's and lion-pytorch's. It keeps one moment.

        p ← p·(1 − lr·λ) − lr·sign(β₁·m + (1 − β₁)·g)
        m ← β₂·m + (1 − β₂)·g

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The learning rate, which is how far each weight moves.
        betas: β₁ and β₂.
        weight_decay: λ.
        **options: As for [`Adam`][adamite.Adam], except `clipping_threshold`.
    """

    _optional_keys = modifiers.CAUTIOUS_DECAY, modifiers.CORRECTED_DECAY, modifiers.CAUTION

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Unpack[AllOptions],
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"exp_avg": torch.zeros_like(p)}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        lr, (beta1, beta2) = group["lr"], group["betas"]
        direction = state["exp_avg"].lerp(g, 1 - beta1).sign()
        state["exp_avg"] = state["exp_avg"].lerp(g, 1 - beta2)
        kept = modifiers.decay_factor(p, direction, lr, group["weight_decay"], group)
        return torch.sub(kept * p, lr * modifiers.apply_caution(direction, g, group))

    def _read_saved_group(self, saved: Group, states: list[Any], live: Group) -> tuple[Group, list[Any]]:
        # The update needs no count, so most packages keep none.
        saved, states = super()._read_saved_group(saved, legacy.with_step(states, saved.get("step", 1)), live)
        name = type(self).__name__
        foreign.refuse_other_maths(saved, name)
        if saved.get("weight_decay") and not saved.get("weight_decouple", True):
            raise ValueError(f"it was trained with weight_decouple=False, which {name} does not implement")
        return saved, states
