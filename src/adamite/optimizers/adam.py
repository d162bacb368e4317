"""Adam and AdamW. `maths/adam.py` has the update that they share with NAdam and RAdam.

`adam_family.py` says where the step, the paths and `__setstate__` are.
"""

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.maths.coefficients import Algorithm, Clock, Hyperparameters, StepSize
from adamite.maths.rule import rule_of
from adamite.maths.traits import Traits
from adamite.optimizers.adam_family import AdamFamily
from adamite.optimizers.arguments import UpdateOptions
from adamite.optimizers.list_step import as_group, options_for, step_lists


def adam_step_size(clock: Clock, h: Hyperparameters) -> StepSize:
    """Bias-corrected Adam (Kingma and Ba, algorithm 1)."""
    return StepSize(
        momentum=h.lr / (1 - h.beta1**clock.step),
        root_scale=(1 - h.beta2**clock.step) ** -0.5,
        offset=h.eps,
    )


ADAM = Algorithm("Adam", adam_step_size)


def adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    decoupled_weight_decay: bool = False,
    *,
    amsgrad: bool,
    beta1: Tensor | float,
    beta2: Tensor | float,
    lr: float | Tensor,
    weight_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """One step of [`Adam`][adamite.Adam].

    `state_steps` holds one-element tensors that count finished updates; this call advances them.
    Gradients are divided by `grad_scale`, and nothing changes if `found_inf` is not zero.
    """
    state = {"step": state_steps, "exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs}
    if amsgrad:
        state["max_exp_avg_sq"] = max_exp_avg_sqs
    group = as_group(lr, beta1, beta2, eps, maximize, weight_decay, decoupled_weight_decay, amsgrad)
    options = options_for(_RULE, foreach, capturable, differentiable, fused)
    step_lists(params, grads, state, [group], options, grad_scale, found_inf)


def adamw(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    state_steps: list[Tensor],
    foreach: bool | None = None,
    capturable: bool = False,
    differentiable: bool = False,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    has_complex: bool = False,
    *,
    amsgrad: bool,
    beta1: float | Tensor,
    beta2: float | Tensor,
    lr: float | Tensor,
    weight_decay: float,
    eps: float,
    maximize: bool,
) -> None:
    """One step of [`AdamW`][adamite.AdamW]: `adam` with `decoupled_weight_decay=True`."""
    # Calling `adam` with all these keywords would add a tenth to the update of one small tensor.
    state = {"step": state_steps, "exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs}
    if amsgrad:
        state["max_exp_avg_sq"] = max_exp_avg_sqs
    group = as_group(lr, beta1, beta2, eps, maximize, weight_decay, True, amsgrad)
    options = options_for(_RULE, foreach, capturable, differentiable, fused)
    step_lists(params, grads, state, [group], options, grad_scale, found_inf)


class Adam(AdamFamily, torch.optim.Adam):
    """Adam (Kingma and Ba, 2015), in place of `torch.optim.Adam`.

    At a parameter's t-th update, with gradient g and weight decay λ:

        g ← g + λ·p                  (if decoupled: p ← p·(1 − lr·λ) instead)
        m ← β₁·m + (1 − β₁)·g
        v ← β₂·v + (1 − β₂)·g²
        p ← p − lr · m/(1 − β₁ᵗ) / (√(v/(1 − β₂ᵗ)) + ε)

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The learning rate. A tensor can be changed in place without recompiling or recapturing.
        betas: β₁ and β₂, each a number or a tensor.
        eps: ε.
        weight_decay: λ.
        amsgrad: Put the running maximum of v under the root.
        foreach: True for `torch._foreach` ops, False for one tensor at a time.
        maximize: Ascend the gradient.
        capturable: Keep every scalar on the parameter's device, so that a graph can capture the step.
        differentiable: Let autograd record the step.
        fused: True insists on a fused kernel and lets GradScaler unscale inside it. False forbids one.
        decoupled_weight_decay: Decay as AdamW does.
        **options: [Adamite's own options][adamite.optimizers.arguments.OwnOptions], and
            [those that change the update][adamite.optimizers.arguments.UpdateOptions].

    Examples:
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = Adam([weight], lr=0.1)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 0.9000])
    """

    _algorithm = ADAM
    _group_keys = (
        *("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"),
        *("foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"),
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[UpdateOptions],
    ) -> None:
        settings = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        AdamFamily.__init__(self, params, settings, options)

    @classmethod
    def _rule_traits(cls) -> Traits:
        return super()._rule_traits()._replace(matches_torch_fused=cls._algorithm is ADAM)


class AdamW(Adam, torch.optim.AdamW):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), in place of `torch.optim.AdamW`.

    The decay shrinks the parameter and stays out of the moments:

        p ← p·(1 − lr·λ) − lr · m/(1 − β₁ᵗ) / (√(v/(1 − β₂ᵗ)) + ε)

    The arguments are [`Adam`][adamite.Adam]'s.
    """

    _fixed_settings = {"decoupled_weight_decay": True}  # noqa: RUF012

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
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
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
        }
        AdamFamily.__init__(self, params, settings, options)


# The functions share the rule of the class. It is fetched here because Dynamo could not trace `rule_of`.
_RULE = rule_of(Adam)
