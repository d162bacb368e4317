"""RAdam. It gives its step size to the update in `maths/adam.py`, which it shares with Adam.

`adam_family.py` says where the step, the paths and `__setstate__` are.
"""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths.coefficients import Algorithm, Clock, Hyperparameters, StepSize, select
from adamite.maths.rule import rule_of
from adamite.optimizers.adam_family import AdamFamily
from adamite.optimizers.arguments import UpdateOptions
from adamite.optimizers.list_step import as_group, options_for, step_lists


def radam_step_size(clock: Clock, h: Hyperparameters) -> StepSize:
    """Take steps of momentum SGD until the variance of √v is tractable, and rectified steps of Adam after.

    This is algorithm 2 of Liu et al.
    """
    bias_correction2 = 1 - h.beta2**clock.step
    # The maximum length of the approximated simple moving average (SMA), and its length at this step.
    rho_inf = 2 / (1 - h.beta2) - 1
    rho = rho_inf - 2 * clock.step * h.beta2**clock.step / bias_correction2
    is_rectified = rho > 5

    # Both branches are evaluated, so the untaken one gets inputs that keep its derivative finite.
    rho, rho_inf = select(is_rectified, rho, 6.0), select(is_rectified, rho_inf, 6.0)
    variance_ratio = (rho - 4) * (rho - 2) * rho_inf / ((rho_inf - 4) * (rho_inf - 2) * rho)
    rectification = select(is_rectified, (variance_ratio * bias_correction2) ** 0.5, 1.0)
    return StepSize(
        momentum=h.lr * rectification / (1 - h.beta1**clock.step),
        # An unrectified step divides by 0·√v + 1.
        root_scale=select(is_rectified, 1.0, 0.0),
        offset=select(is_rectified, h.eps, 1.0),
    )


RADAM = Algorithm("RAdam", radam_step_size)


def radam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    decoupled_weight_decay: bool = False,
    foreach: bool | None = None,
    differentiable: bool = False,
    capturable: bool = False,
    has_complex: bool = False,
    maximize: bool = False,
    *,
    beta1: float,
    beta2: float,
    lr: float,
    weight_decay: float,
    eps: float,
) -> None:
    """One step of [`RAdam`][adamite.RAdam]. Advances the one-element `state_steps`."""
    state = {"step": state_steps, "exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs}
    group = as_group(lr, beta1, beta2, eps, maximize, weight_decay, decoupled_weight_decay)
    step_lists(params, grads, state, [group], options_for(_RULE, foreach, capturable, differentiable))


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


# The function shares the rule of the class. It is fetched here because Dynamo could not trace `rule_of`.
_RULE = rule_of(RAdam)
