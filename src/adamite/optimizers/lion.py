from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths import modifiers
from adamite.optimizers.arguments import AllOptions, Group
from adamite.optimizers.base import Optimizer
from adamite.optimizers.built_in import BuiltInSchema
from adamite.state import foreign


class _LionSchema(BuiltInSchema):
    optional = modifiers.CAUTIOUS_DECAY, modifiers.CORRECTED_DECAY, modifiers.CAUTION

    def saved_count(self, saved: Group) -> Any:
        """The update needs no count, so most packages keep none."""
        return saved.get("step", 1)

    def check_saved(self, saved: Group, states: list[Any], live: Group) -> None:
        super().check_saved(saved, states, live)
        foreign.refuse_other_maths(saved, self.name)
        if saved.get("weight_decay") and not saved.get("weight_decouple", True):
            raise ValueError(
                f"it was trained with weight_decouple=False, which {self.name} does not implement"
            )


class Lion(Optimizer):
    """Lion (Chen et al., 2023), in place of timm's and lion-pytorch's. It keeps one moment.

        p ← p·(1 − lr·λ) − lr·sign(β₁·m + (1 − β₁)·g)
        m ← β₂·m + (1 − β₂)·g

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The learning rate, which is how far each weight moves.
        betas: β₁ and β₂.
        weight_decay: λ.
        **options: As for [`Adam`][adamite.Adam], but for `clipping_threshold`.
    """

    _schema_type = _LionSchema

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
        kept = modifiers.kept_by_decay(p, direction, lr, group["weight_decay"], group)
        return torch.sub(kept * p, lr * modifiers.cautioned(direction, g, group))
