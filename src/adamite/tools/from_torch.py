"""`from_torch`, which converts an optimizer that a framework has built into Adamite's.

It builds the class that `counterparts.py` names, with the same settings, and loads the state into it.
`forwarding.py` then makes the original forward to the result.
"""

import warnings
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat
from typing import Any

import torch

from adamite.engine.listing import listings, params_in
from adamite.maths.tracing.groups import Group
from adamite.optimizers import arguments
from adamite.optimizers.base import Optimizer, innermost
from adamite.state import group_metadata, keller_jordan
from adamite.tools import forwarding
from adamite.tools.counterparts import TORCH_COUNTERPARTS, Recipe, read_recipe, third_party_counterpart


def from_torch(optimizer: torch.optim.Optimizer, **options: Any) -> Optimizer:
    """Return Adamite's counterpart of a torch optimizer, with the same groups, settings, hooks and state.

    From then on the original forwards to the result, so a scheduler or wrapper that holds it drives, steps,
    saves and loads the result. Converting it again goes on from the result's state, with the new options in
    place of the old.

    Args:
        optimizer: Any optimizer of torch.optim but `LBFGS`, or
            [one of another package](migration.md#other-packages), by itself or as Accelerate or
            Lightning wrap it.
        **options: [Adamite's own options][adamite.optimizers.arguments.OwnOptions], or torch's arguments such
            as `fused`. Each holds for every group.

    Raises:
        TypeError: For any other class, subclasses of these included.

    Examples:
        >>> theirs = torch.optim.AdamW([torch.ones(2, requires_grad=True)], eps=1e-5)
        >>> from_torch(theirs, ema_decay=0.999).param_groups[0]["eps"]
        1e-05
    """
    original = _unwrap_to_original(optimizer)
    link = forwarding.link_of(original)
    recipe = _next_recipe(link.recipe, original) if link else read_recipe(original, _counterpart(original))
    groups = [
        {key: _copy_if_list(options.get(key, value)) for key, value in group.items()}
        for group in recipe.groups
    ]
    result: Optimizer = recipe.kind(list(map(group_metadata.decoded, groups)), **recipe.settings | options)
    _check_convertible(original, options)
    if not link and keller_jordan.is_distributed(original):
        keller_jordan.share_momenta(original)
    _move_state(original, result, groups)
    forwarding.link(
        original, result, recipe._replace(groups=[*map(dict, recipe.groups)], options=(*options,))
    )
    if original is not optimizer:
        warnings.warn(
            f"from_torch() returns a bare optimizer, without the {type(optimizer).__name__} that handles "
            "gradient accumulation and scaling: go on stepping that wrapper, or wrap the result again",
            stacklevel=2,
        )
    return result


def _check_convertible(original: torch.optim.Optimizer, options: Group) -> None:
    live = innermost(original)
    if isinstance(live, Optimizer) and live._runtime_state.finish_backward is not None:
        raise ValueError(
            "from_torch() cannot convert an optimizer that steps in backward; remove() that first"
        )
    if options.get("amsgrad") and any(
        listing.state and "max_exp_avg_sq" not in listing.state
        for listing in listings(original.param_groups, original.state)
    ):
        raise ValueError(
            "from_torch() cannot turn on amsgrad for an optimizer that has stepped without it, because the "
            "running maximum of those steps was not kept"
        )


def _move_state(original: torch.optim.Optimizer, result: Optimizer, groups: list[Group]) -> None:
    """Load the original's state into `result`, which was built from `groups`."""
    saved = result.state_dict()
    # If torch's optimizer has loaded a checkpoint of Adamite's, its groups still carry this key.
    for saved_group, group in zip(saved["param_groups"], groups):
        saved_group |= {key: group[key] for key in group.keys() & {group_metadata.EMA_STEPS}}
    saved_keys = dict(zip(params_in(result.param_groups), params_in(saved["param_groups"])))
    # The state of a parameter that has left the groups is left out, and entries under other keys are kept.
    saved["state"] = {
        saved_keys.get(key, key): state
        for key, state in original.state.items()
        if key in saved_keys or not isinstance(key, torch.Tensor)
    }
    with _keeping_dtypes(original):
        result.load_state_dict(saved)


def _unwrap_to_original(optimizer: Any) -> Any:
    """Remove wrappers like `innermost`, but do not go on from a converted optimizer to its result."""
    while not forwarding.link_of(optimizer) and innermost(optimizer) is not optimizer:
        optimizer = optimizer.optimizer
    return optimizer


def _next_recipe(last: Recipe, original: torch.optim.Optimizer) -> Recipe:
    """Make the recipe for converting again: the last result's current groups, without the last options."""
    groups = [
        {key: value for key, value in current_group.items() if key not in last.options}
        | {key: value for key, value in earlier_group.items() if key in last.options}
        for current_group, earlier_group in zip(
            innermost(original).param_groups, chain(last.groups, repeat({}))
        )
    ]
    return Recipe(last.kind, last.settings, groups)


def _counterpart(optimizer: object) -> Any:
    """Return Adamite's class that computes what `optimizer` does, or raise TypeError."""
    kind = type(optimizer)
    if counterpart := third_party_counterpart(kind):
        return counterpart
    if isinstance(optimizer, Optimizer):
        # Under `patch`, a script that builds torch's class in order to convert it already gets Adamite's.
        if kind in TORCH_COUNTERPARTS.values() and arguments.PATHS_ARE_HINTS in optimizer._unsaved:
            return kind
        raise TypeError(f"from_torch() was given Adamite's own {kind.__name__}, which needs no converting")
    if kind not in TORCH_COUNTERPARTS:
        hint = (
            "; a subclass may compute something else" if issubclass(kind, tuple(TORCH_COUNTERPARTS)) else ""
        )
        raise TypeError(
            "from_torch() needs a class of torch.optim other than LBFGS, or a class of another package that "
            f"Adamite has too, not a {kind.__module__}.{kind.__name__}{hint}"
        )
    return TORCH_COUNTERPARTS[kind]


def _keeping_dtypes(original: torch.optim.Optimizer) -> AbstractContextManager[object]:
    """Keep moments that are wider than their parameter through a load. torch allows those from 2.16 on."""
    is_wider = any(
        state.get("exp_avg", param).itemsize > param.itemsize
        for _, _, _, param, state in listings(original.param_groups, original.state)
    )
    return getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(is_wider)


def _copy_if_list(value: Any) -> Any:
    return list(value) if type(value) is list else value
