import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths.algorithms import NADAM
from adamite.optimizers.adam_family import AdamFamily
from adamite.optimizers.arguments import UpdateOptions


class NAdam(AdamFamily, torch.optim.NAdam):
    """Adam with Nesterov momentum (Dozat, 2016), in place of `torch.optim.NAdam`.

    With m, v and weight decay as in [`Adam`][adamite.Adam], and ψ the `momentum_decay`:

        μₜ = β₁·(1 − ½·0.96^(t·ψ))        Π ← Π·μₜ
        p ← p − lr · (μₜ₊₁·m/(1 − Π·μₜ₊₁) + (1 − μₜ)·g/(1 − Π)) / (√(v/(1 − β₂ᵗ)) + ε)

    The other arguments are `Adam`'s. Unlike torch's class, this one takes `fused`.
    """

    _algorithm = NADAM
    _group_keys = (
        *("lr", "betas", "eps", "weight_decay", "momentum_decay", "decoupled_weight_decay"),
        *("maximize", "foreach", "capturable", "differentiable"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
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
            "momentum_decay": momentum_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
        }
        AdamFamily.__init__(self, params, settings, options)
