import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths.algorithms import RADAM
from adamite.optimizers.adam_family import AdamFamily
from adamite.optimizers.arguments import UpdateOptions


class RAdam(AdamFamily, torch.optim.RAdam):
    """Rectified Adam (Liu et al., 2020), in place of `torch.optim.RAdam`.

    With m, v and weight decay as in [`Adam`][adamite.Adam]:

        ρ∞ = 2/(1 − β₂) − 1        ρ = ρ∞ − 2·t·β₂ᵗ/(1 − β₂ᵗ)
        r = √((ρ − 4)(ρ − 2)·ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)·ρ))

        ρ > 5:   p ← p − lr · m/(1 − β₁ᵗ) · r·√(1 − β₂ᵗ) / (√v + ε)
        else:    p ← p − lr · m/(1 − β₁ᵗ)

    The arguments are `Adam`'s. Unlike torch's class, this one takes `fused`.
    """

    _algorithm = RADAM
    _group_keys = (
        *("lr", "betas", "eps", "weight_decay", "maximize"),
        *("foreach", "capturable", "decoupled_weight_decay", "differentiable"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[UpdateOptions],
    ) -> None:
        settings = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
        }
        AdamFamily.__init__(self, params, settings, options)
