"""The step behind `adamite.functional`, whose callers keep each kind of state tensor in a list."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from adamite.engine import run
from adamite.engine.checks import check_options
from adamite.kernels.batch import Batch, Options
from adamite.kernels.safeguards import NO_SAFEGUARDS, Safeguards
from adamite.maths.adam import MU_PRODUCT, hyperparameters
from adamite.maths.formats.slots import STEP, StateOptions
from adamite.maths.rule import Rule


def step_lists(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    state: Mapping[str, Sequence[Tensor]],
    group: dict[str, Any],
    options: Options,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    """Update `params` in place. `state` has a list for each key; as in torch, a stacked tensor serves too."""
    count = len(params)
    if not count or is_dynamo_compiling() or {*map(len, state.values()), len(grads)} != {count}:
        _check_lists(params, grads, state)
    if not count:
        hyperparameters(options.rule.owner, group)  # Bad settings are refused even without parameters.
        return
    states = [dict(zip(state, tensors)) for tensors in zip(*state.values())]
    batch = Batch([*params], [*grads], states, range(count), [0] * count, [options], [group])
    is_scaled = grad_scale is not None or found_inf is not None
    safeguards = Safeguards(grad_scale=grad_scale, found_inf=found_inf) if is_scaled else NO_SAFEGUARDS
    try:
        run.update(batch, safeguards)
    except Exception:
        # The engine refuses whatever is not a tensor, but only this check can name the argument.
        _check_lists(params, grads, state)
        raise


def as_group(
    lr: Any,
    beta1: Any,
    beta2: Any,
    eps: Any,
    maximize: Any,
    weight_decay: Any = 0.0,
    decoupled_weight_decay: Any = False,
    amsgrad: Any = False,
) -> dict[str, Any]:
    """Put a function's arguments into a group, with the types that a rule reads most quickly."""
    return {
        "lr": lr,
        "betas": (beta1, beta2),
        "eps": eps,
        "weight_decay": float(weight_decay) if type(weight_decay) is int else weight_decay,
        "maximize": bool(maximize),
        "decoupled_weight_decay": bool(decoupled_weight_decay),
        "amsgrad": bool(amsgrad),
    }


def options_for(
    rule: Rule, foreach: bool | None, capturable: bool, differentiable: bool, fused: bool | None = None
) -> Options:
    """Make the options for a function's choice of path, and refuse choices that cannot be combined."""
    make = _checked_options if is_dynamo_compiling() else _cached_options
    return make(rule, foreach, fused, capturable, differentiable)


def _checked_options(rule: Rule, *choices: Any) -> Options:
    options = Options(rule, StateOptions(), *choices)
    check_options(options)
    return options


_cached_options = functools.cache(_checked_options)


def _check_lists(
    params: Sequence[Tensor], grads: Sequence[Tensor], state: Mapping[str, Sequence[Tensor]]
) -> None:
    for key, tensors in (("param", params), ("grad", grads), *state.items()):
        argument = "state_steps" if key == STEP.key else f"{key}s"
        if len(tensors) != len(params):
            raise ValueError(f"`{argument}` has {len(tensors)} entries, but `params` has {len(params)}")
        for item in tensors:
            if not isinstance(item, Tensor):
                is_counter = key in (STEP.key, MU_PRODUCT.key)
                wanted = "singleton tensors, which this call advances" if is_counter else "tensors"
                raise RuntimeError(f"`{argument}` argument must contain a list of {wanted}") from None
