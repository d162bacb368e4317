"""NAdam. It gives its step size to the update in `maths/adam.py`, which it shares with Adam.

`adam_family.py` says where the step, the paths and `__setstate__` are.
"""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths.coefficients import Algorithm, Clock, Hyperparameters, Scalar, StepSize
from adamite.maths.rule import rule_of
from adamite.optimizers.adam_family import AdamFamily
from adamite.optimizers.arguments import UpdateOptions
from adamite.optimizers.list_step import as_group, options_for, step_lists


def nadam_momentum(step: Scalar, h: Hyperparameters) -> Scalar:
    """μ, which rises from β₁/2 towards β₁."""
    return h.beta1 * (1 - 0.5 * 0.96 ** (step * h.momentum_decay))


def nadam_step_size(clock: Clock, h: Hyperparameters) -> StepSize:
    """Adam with Nesterov momentum (Dozat): look ahead along next step's first moment."""
    mu, next_mu = nadam_momentum(clock.step, h), nadam_momentum(clock.step + 1, h)
    return StepSize(
        momentum=h.lr * next_mu / (1 - clock.mu_product * next_mu),
        gradient=h.lr * (1 - mu) / (1 - clock.mu_product),
        root_scale=(1 - h.beta2**clock.step) ** -0.5,
        offset=h.eps,
    )


NADAM = Algorithm("NAdam", nadam_step_size, momentum_schedule=nadam_momentum)


def nadam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    mu_products: list[Tensor],
    state_steps: list[Tensor],
    decoupled_weight_decay: bool = False,
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    has_complex: bool = False,
    maximize: bool = False,
    *,
    beta1: float,
    beta2: float,
    lr: float,
    weight_decay: float,
    momentum_decay: float,
    eps: float,
) -> None:
    """One step of [`NAdam`][adamite.NAdam]. Advances the one-element `state_steps` and `mu_products`."""
    state = {"mu_product": mu_products, "step": state_steps, "exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs}
    group = as_group(lr, beta1, beta2, eps, maximize, weight_decay, decoupled_weight_decay)
    group["momentum_decay"] = momentum_decay
    step_lists(params, grads, state, [group], options_for(_RULE, foreach, capturable, differentiable))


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


# The function shares the rule of the class. It is fetched here because Dynamo could not trace `rule_of`.
_RULE = rule_of(NAdam)
