"""The updates as functions, with the signatures of their namesakes in `torch.optim`.

Each changes its parameters and state in place, never writes a gradient, and checks everything
before it writes anything. `has_complex` is a hint that is not needed: complex tensors are
recognised whatever it says.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from adamite import _torch, engine
from adamite.kernels.batch import Batch, Options
from adamite.maths.adam import MAX_EXP_AVG_SQ, MU_PRODUCT, hyperparameters, rule_with
from adamite.maths.algorithms import ADAM, NADAM, RADAM, SPARSE_ADAM
from adamite.maths.formats.slots import STEP, StateOptions
from adamite.maths.rule import Rule

__all__ = ["adam", "adamw", "nadam", "radam", "sparse_adam"]

_DECAY = "weight_decay", "decoupled_weight_decay"
_ADAM, _NADAM, _RADAM = (
    rule_with(ADAM, "amsgrad", *_DECAY),
    rule_with(NADAM, *_DECAY),
    rule_with(RADAM, *_DECAY),
)
_SPARSE_ADAM = rule_with(SPARSE_ADAM)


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
    _update(
        params,
        grads,
        _columns(state_steps, exp_avgs, exp_avg_sqs, max_exp_avg_sqs if amsgrad else None),
        _options(_ADAM, foreach, fused, capturable, differentiable),
        _group(lr, beta1, beta2, eps, maximize, weight_decay, decoupled_weight_decay, amsgrad),
        grad_scale,
        found_inf,
    )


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
    _update(
        params,
        grads,
        _columns(state_steps, exp_avgs, exp_avg_sqs, max_exp_avg_sqs if amsgrad else None),
        _options(_ADAM, foreach, fused, capturable, differentiable),
        _group(lr, beta1, beta2, eps, maximize, weight_decay, True, amsgrad),
        grad_scale,
        found_inf,
    )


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
    _update(
        params,
        grads,
        {MU_PRODUCT.key: mu_products} | _columns(state_steps, exp_avgs, exp_avg_sqs),
        _options(_NADAM, foreach, None, capturable, differentiable),
        _group(lr, beta1, beta2, eps, maximize, weight_decay, decoupled_weight_decay)
        | {"momentum_decay": momentum_decay},
    )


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
    _update(
        params,
        grads,
        _columns(state_steps, exp_avgs, exp_avg_sqs),
        _options(_RADAM, foreach, None, capturable, differentiable),
        _group(lr, beta1, beta2, eps, maximize, weight_decay, decoupled_weight_decay),
    )


@_torch.outside_dynamo
def sparse_adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    state_steps: list[int],
    *,
    eps: float,
    beta1: float,
    beta2: float,
    lr: float,
    maximize: bool,
) -> None:
    """One step of [`SparseAdam`][adamite.SparseAdam].

    Unlike the others, and like torch's, it takes integers that already count this update.
    """
    finished = [torch.tensor(float(count) - 1, dtype=torch.float64, device="cpu") for count in state_steps]
    _update(
        params,
        grads,
        _columns(finished, exp_avgs, exp_avg_sqs),
        Options(_SPARSE_ADAM, StateOptions(sparse="lazy")),
        _group(lr, beta1, beta2, eps, maximize),
    )


def _options(rule: Rule, *choices: Any) -> Options:
    """`choices` are `foreach`, `fused`, `capturable` and `differentiable`."""
    return (_checked_options if is_dynamo_compiling() else _known_options)(rule, *choices)


def _checked_options(rule: Rule, *choices: Any) -> Options:
    options = Options(rule, StateOptions(), *choices)
    engine.check_options(options)
    return options


_known_options = functools.cache(_checked_options)


def _group(
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
    maximize: Any,
    decay: Any = 0.0,
    decoupled: Any = False,
    amsgrad: Any = False,
) -> dict[str, Any]:
    return {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": float(decay) if type(decay) is int else decay,
        "maximize": bool(maximize),
        "decoupled_weight_decay": bool(decoupled),
        "amsgrad": bool(amsgrad),
    }


def _columns(
    steps: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    maxima: Sequence[Tensor] | None = None,
) -> dict[str, Sequence[Tensor]]:
    columns = {"step": steps, "exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs}
    if maxima is not None:
        columns[MAX_EXP_AVG_SQ.key] = maxima
    return columns


def _update(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    columns: dict[str, Sequence[Tensor]],
    options: Options,
    group: dict[str, Any],
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """`columns` has a list for each slot. As in torch, a stacked tensor serves as a list."""
    count = len(params)
    if not count or is_dynamo_compiling() or {*map(len, columns.values()), len(grads)} != {count}:
        _check_lists(params, grads, columns)
    if not count:
        hyperparameters(options.rule.owner, group)  # For its refusals.
        return
    states = [dict(zip(columns, tensors)) for tensors in zip(*columns.values())]
    batch = Batch([*params], [*grads], states, range(count), [0] * count, [options], [group])
    is_scaled = grad_scale is not None or found_inf is not None
    try:
        engine.update(
            batch,
            engine.Safeguards(None, False, grad_scale, found_inf) if is_scaled else engine.NO_SAFEGUARDS,
        )
    except Exception:  # The engine has refused whatever is no tensor, but not by its argument's name.
        _check_lists(params, grads, columns)
        raise


def _check_lists(
    params: Sequence[Tensor], grads: Sequence[Tensor], columns: dict[str, Sequence[Tensor]]
) -> None:
    for key, column in (("param", params), ("grad", grads), *columns.items()):
        if len(column) != len(params):
            raise ValueError(f"`{_argument(key)}` has {len(column)} entries, but `params` has {len(params)}")
        for item in column:
            if not isinstance(item, Tensor):
                is_counter = key in (STEP.key, MU_PRODUCT.key)
                wanted = "singleton tensors, which this call advances" if is_counter else "tensors"
                raise RuntimeError(f"`{_argument(key)}` argument must contain a list of {wanted}") from None


def _argument(key: str) -> str:
    """The name of the argument that lists these tensors."""
    return "state_steps" if key == STEP.key else f"{key}s"
