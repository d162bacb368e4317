"""Giving the patch's options to an optimizer that has just been built, as far as it can take them.

They are written into the finished groups and not passed to the constructor. So each group can refuse one by
itself, as Muon's do with packed moments while its groups of AdamW take them.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch

from adamite import _torch
from adamite.engine import packed_range
from adamite.engine.checks import check_options
from adamite.engine.listing import params_in
from adamite.maths import modifiers
from adamite.maths.formats.slots import PACKED
from adamite.maths.tracing.groups import Group
from adamite.optimizers import arguments, safeguard_settings
from adamite.optimizers.arguments import NOT_PER_GROUP, OPTIONS, UpdateOptions
from adamite.optimizers.base import Optimizer

# The options of `patch`, in the order of its lines and of the launcher's help.
KEYS = sorted(UpdateOptions.__annotations__, key=lambda key: {"state_dtype": -1, "backend": 1}.get(key, 0))
# The options that would see only a part of a tensor, or of the gradients, in a flat piece of the model.
NEED_WHOLE_TENSORS = (*NOT_PER_GROUP, "track_norms", "ema_decay", modifiers.CAUTION, modifiers.CLIPPING)
FLAT_PIECES = "it gets only flat pieces of the weights"


def give(
    optimizer: Optimizer,
    options: Mapping[str, Any],
    passed: Mapping[str, Any],
    keys_by_group: Mapping[int, Collection[str]],
) -> dict[str, str]:
    """Set each option, except where the script has `passed` it to the constructor or written it into a group.

    Returns:
        The reason for each option that the optimizer, or some of its groups, cannot take.
    """
    refusals = {}
    for key, value in options.items():
        # None opts out only where it is the default. Elsewhere a class has passed it, to decide for itself.
        is_passed = key in passed and (passed[key] is not None or OPTIONS[key].default is None)
        open_groups = {
            index: group
            for index, group in enumerate(optimizer.param_groups)
            if key not in keys_by_group.get(index, ())
        }
        if not is_passed and (reason := _give_one(optimizer, key, value, open_groups)):
            refusals[key] = reason
    return refusals


def _give_one(optimizer: Optimizer, key: str, value: Any, open_groups: Mapping[int, Group]) -> str | None:
    name, groups = optimizer._group_kind.name, optimizer.param_groups
    if not optimizer._has_plain_step:
        return f"{name} takes no options"
    if any(param.layout != torch.strided for param in params_in(groups)):
        return "one of its parameters is a sparse tensor"
    if key in modifiers.MODIFIERS and key not in optimizer._optional_keys:
        return f"{key} has no meaning for {name}"
    # FullyShardedDataParallel's pieces can be averaged, since `summon_full_params` puts them together.
    if key in NEED_WHOLE_TENSORS and key != "ema_decay" and has_flat_pieces(optimizer):
        return FLAT_PIECES
    if key in NOT_PER_GROUP:
        return _give_safeguard(optimizer, key, value)

    reasons = {index: _refusal(optimizer, group | {key: value}) for index, group in open_groups.items()}
    refused = [index for index, reason in reasons.items() if reason]
    if key in optimizer._unsaved and not refused:
        _set_unsaved(optimizer, key, value)
        return None
    for index, group in open_groups.items():
        if index not in refused:
            group[key] = value
            optimizer._add_derived_keys([group])
            if key == "state_dtype" and value == PACKED:
                packed_range.check_betas(index, group.get("betas"))
    if refused:
        where = "" if len(refused) == len(groups) else f" (group {', '.join(map(str, refused))})"
        return f"{reasons[refused[0]]}{where}"
    if not _refusal(optimizer, optimizer.defaults | {key: value}):  # Later groups then get it too.
        optimizer.defaults[key] = value
    return None


def _give_safeguard(optimizer: Optimizer, key: str, value: Any) -> str | None:
    """Set the option itself, because a subclass may have taken the attribute of its name."""
    try:
        safeguard_settings.check(optimizer, key, value)
        arguments.refuse_safeguards_in(optimizer.param_groups, optimizer._unsaved | {key: value})
    except ValueError as error:
        return first_clause(error)
    _set_unsaved(optimizer, key, optimizer._unsaved[key] or value)
    return None


def _set_unsaved(optimizer: Optimizer, key: str, value: Any) -> None:
    optimizer._unsaved[key] = value
    optimizer._runtime_state.known_options.clear()


def _refusal(optimizer: Optimizer, group: Group) -> str | None:
    """Check a copy of a group as `add_param_group` would, and return the reason if it is refused."""
    try:
        optimizer._add_derived_keys([group])
        optimizer._check_edited_groups([group])
        check_options(optimizer._options_for_group(group))
    except (ValueError, RuntimeError) as error:
        return first_clause(error)
    return None


def first_clause(error: Exception) -> str:
    """Return an error's reason without its advice, which is for people who can edit the script."""
    return re.split("[:;] ", str(error))[0]


def has_flat_pieces(optimizer: Any) -> bool:
    return any(map(_torch.is_flattened, params_in(optimizer.param_groups)))


def in_use(optimizer: Optimizer, keys: Collection[str]) -> dict[str, Any]:
    """Return those of these options that are set, each with its value in the first group that has it."""
    sources = *optimizer.param_groups, optimizer._unsaved
    found: dict[str, Any] = {}
    for key in keys:
        if key in arguments.IN_EVERY_CLASS or key in optimizer._optional_keys:
            for source in sources:
                if arguments.is_set(key, source.get(key)):
                    found.setdefault(key, source[key])
    return found


def withdraw(optimizer: Optimizer, keys: Collection[str]) -> None:
    """Switch these options off in an optimizer that has not stepped."""
    for key in keys:
        for group in (optimizer.defaults, *optimizer.param_groups):
            group.pop(key, None)
        if key in optimizer._unsaved:
            _set_unsaved(optimizer, key, OPTIONS[key].default)
