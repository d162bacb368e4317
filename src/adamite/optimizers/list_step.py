"""The step behind `adamite.functional`, whose callers keep each kind of state tensor in a list."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from adamite import _torch
from adamite.engine import run, shards
from adamite.engine.checks import check_options
from adamite.kernels.batch import Batch, Options, State
from adamite.kernels.safeguards import NO_SAFEGUARDS, Safeguards
from adamite.maths.adam import MU_PRODUCT, hyperparameters
from adamite.maths.formats.dtypes import SIXTEEN_BIT
from adamite.maths.formats.slots import STEP, StateOptions
from adamite.maths.rule import Rule

# torch names the list for any other key by adding an "s".
_IRREGULAR_ARGUMENTS = {
    STEP.key: "state_steps",
    "sum": "state_sums",
    "momentum_buffer": "momentum_buffer_list",
}

# The counts of `counts_for_rounding`, by a parameter's storage and offset. They go when that memory does.
_COUNTS: "WeakKeyDictionary[torch.UntypedStorage, dict[Any, Tensor]]" = WeakKeyDictionary()


def step_lists(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    state: Mapping[str, Sequence[Any]],
    groups: Sequence[dict[str, Any]],
    options: Options,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    optional_keys: Sequence[str] = (),
) -> None:
    """Update `params` in place.

    `state` has a list for each key; as in torch, a stacked tensor serves too. Those of `optional_keys` may
    hold None. `groups` has one group for all parameters, or one for each.
    """
    count = len(params)
    if not count or is_dynamo_compiling() or len(grads) != count:
        _check_lists(params, grads, state, optional_keys)
    if not count:
        if options.rule.traits.adam_moments:  # Bad settings are refused even without parameters.
            hyperparameters(options.rule.owner, groups[0])
        return
    states: list[State] = [{} for _ in params]
    for key, tensors in state.items():
        if len(tensors) != count:
            _check_lists(params, grads, state, optional_keys)
        index = 0
        for tensor in tensors:  # `zip` would take longer to set up than this loop takes for one tensor.
            if tensor is not None or key not in optional_keys:
                states[index][key] = tensor
            index += 1  # noqa: SIM113
    group_ids = [0] * count if len(groups) == 1 else [*range(count)]
    batch = Batch([*params], [*grads], states, range(count), group_ids, [options] * len(groups), groups)
    is_scaled = grad_scale is not None or found_inf is not None
    safeguards = Safeguards(grad_scale=grad_scale, found_inf=found_inf) if is_scaled else NO_SAFEGUARDS
    try:
        run.update(batch, safeguards)
    except Exception:
        # The engine refuses whatever is not a tensor, but only this check can name the argument.
        _check_lists(params, grads, state, optional_keys)
        raise


def counts_for_rounding(params: Sequence[Tensor]) -> dict[str, list[Tensor]]:
    """Return a `step` for each parameter if any has 16 bits, for a function whose caller keeps no counts.

    Without them, a constant gradient would meet the same random bits on every step.
    """
    if not any([getattr(param, "dtype", None) in SIXTEEN_BIT for param in params]):  # noqa: C419
        return {}
    return {STEP.key: (_kept_counts_outside_dynamo if is_dynamo_compiling() else _kept_counts)(params)}


def _kept_counts(params: Sequence[Tensor]) -> list[Tensor]:
    counts = []
    for local in map(shards.local, params):
        by_offset, offset = _COUNTS.setdefault(local.untyped_storage(), {}), local.storage_offset()
        if offset not in by_offset:
            # It starts at 1, because the caller's state shows by itself whether this is its first update.
            with torch.inference_mode(False):
                by_offset[offset] = torch.ones((), dtype=torch.float32, device=local.device)
        counts.append(by_offset[offset])
    return counts


_kept_counts_outside_dynamo = _torch.outside_dynamo(_kept_counts)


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
    rule: Rule,
    foreach: bool | None,
    capturable: bool,
    differentiable: bool,
    fused: bool | None = None,
    needs_count: bool = True,
) -> Options:
    """Make the options for a function's choice of path, and refuse choices that cannot be combined."""
    make = _checked_options if is_dynamo_compiling() else _cached_options
    return make(rule, needs_count, foreach, fused, capturable, differentiable)


def _checked_options(rule: Rule, needs_count: bool, *choices: Any) -> Options:
    options = Options(rule, StateOptions(needs_count=needs_count), *choices)
    check_options(options)
    return options


_cached_options = functools.cache(_checked_options)


def _check_lists(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    state: Mapping[str, Sequence[Any]],
    optional_keys: Sequence[str],
) -> None:
    for key, tensors in (("param", params), ("grad", grads), *state.items()):
        argument = _IRREGULAR_ARGUMENTS.get(key, f"{key}s")
        if len(tensors) != len(params):
            raise ValueError(f"`{argument}` has {len(tensors)} entries, but `params` has {len(params)}")
        for item in tensors:
            if not (isinstance(item, Tensor) or (item is None and key in optional_keys)):
                is_counter = key in (STEP.key, MU_PRODUCT.key)
                wanted = "singleton tensors, which this call advances" if is_counter else "tensors"
                raise RuntimeError(f"`{argument}` argument must contain a list of {wanted}") from None
