"""The updates as functions, with the signatures of their namesakes in `torch.optim`.

Each changes its parameters and state in place, never writes a gradient, and checks everything
before it writes anything. `has_complex` is a hint that is not needed: complex tensors are
recognised whatever it says.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from adamite import _torch, engine
from adamite.kernels.batch import Batch, Options
from adamite.maths.algorithms import ADAM, NADAM, RADAM, SPARSE_ADAM
from adamite.maths.coefficients import Hyperparameters
from adamite.maths.slots import EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ, MU_PRODUCT, SLOTS, STEP, StateOptions

__all__ = ["adam", "adamw", "nadam", "radam", "sparse_adam"]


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
        Options(StateOptions(ADAM, amsgrad), foreach, fused, capturable, differentiable),
        Hyperparameters(lr, beta1, beta2, eps, weight_decay, 0.0, decoupled_weight_decay, maximize),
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
        Options(StateOptions(ADAM, amsgrad), foreach, fused, capturable, differentiable),
        Hyperparameters(lr, beta1, beta2, eps, weight_decay, 0.0, True, maximize),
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
        _columns(state_steps, exp_avgs, exp_avg_sqs) | {MU_PRODUCT.key: mu_products},
        Options(StateOptions(NADAM), foreach=foreach, capturable=capturable, differentiable=differentiable),
        Hyperparameters(
            lr, beta1, beta2, eps, weight_decay, momentum_decay, decoupled_weight_decay, maximize
        ),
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
        Options(StateOptions(RADAM), foreach=foreach, capturable=capturable, differentiable=differentiable),
        Hyperparameters(lr, beta1, beta2, eps, weight_decay, 0.0, decoupled_weight_decay, maximize),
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
        Options(StateOptions(SPARSE_ADAM, sparse="lazy")),
        Hyperparameters(lr, beta1, beta2, eps, maximize=maximize),
    )


def _columns(
    steps: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    maxima: Sequence[Tensor] | None = None,
) -> dict[str, Sequence[Tensor]]:
    columns = {EXP_AVG.key: exp_avgs, EXP_AVG_SQ.key: exp_avg_sqs, STEP.key: steps}
    if maxima is not None:
        columns[MAX_EXP_AVG_SQ.key] = maxima
    return columns


def _update(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    columns: dict[str, Sequence[Tensor]],
    options: Options,
    hyper: Hyperparameters,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """`columns` has a list for each slot. As in torch, a stacked tensor serves as a list."""
    count = len(params)
    for key, column in (("param", params), ("grad", grads), *columns.items()):
        if len(column) != count:
            raise ValueError(f"`{_argument(key)}` has {len(column)} entries, but `params` has {count}")
        for item in column:
            if not isinstance(item, Tensor):
                is_counter = key in SLOTS and SLOTS[key].is_counter
                wanted = "singleton tensors, which this call advances" if is_counter else "tensors"
                raise RuntimeError(f"`{_argument(key)}` argument must contain a list of {wanted}")
    engine.check_options(options)
    settings = engine.settings(options, hyper)
    if not count:
        return

    states = [dict(zip(columns, tensors)) for tensors in zip(*columns.values())]
    batch = Batch(list(params), list(grads), states, range(count), [0] * count, {0: settings})
    if grad_scale is None and found_inf is None:
        engine.update(batch)
    else:
        engine.update(batch, engine.Safeguards(grad_scale=grad_scale, found_inf=found_inf))


def _argument(key: str) -> str:
    """The name of the argument that lists these tensors."""
    return "state_steps" if key == STEP.key else f"{key}s"
