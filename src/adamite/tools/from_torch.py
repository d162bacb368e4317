"""Turning an optimizer that a framework has built into Adamite's."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from adamite import _torch
from adamite.maths.modifiers import MODIFIERS
from adamite.maths.tracing.groups import Group
from adamite.optimizers import arguments
from adamite.optimizers.base import Optimizer as Ours
from adamite.optimizers.base import innermost
from adamite.state import group_metadata
from adamite.tools import counterparts, forwarding
from adamite.tools.counterparts import NAMESAKES


def from_torch(optimizer: Optimizer, **options: Any) -> Ours:
    """Adamite's counterpart of a torch optimizer, with the same groups, settings, hooks and state.

    From then on the original stands for the result, so a scheduler or a wrapper that holds it drives, steps,
    saves and loads the result. Converting it again goes on from the result's state, with the new options in
    place of the old.

    Args:
        optimizer: torch's `Adam`, `AdamW`, `NAdam`, `RAdam`, `SparseAdam` or `Muon`, or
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
    theirs = _original_in(optimizer)
    link = forwarding.link_of(theirs)
    kind, settings, groups, _ = source = _resumed(link.notes, theirs) if link else _source(theirs)
    given = [{key: _own(options.get(key, x)) for key, x in group.items()} for group in groups]
    ours: Ours = kind(list(map(group_metadata.decoded, given)), **settings | options)

    if isinstance(live := innermost(theirs), Ours) and live._runtime_state.finish_backward is not None:
        raise ValueError(
            "from_torch() cannot convert an optimizer that steps in backward; remove() that first"
        )
    if options.get("amsgrad") and any(
        theirs.state.get(param) and "max_exp_avg_sq" not in theirs.state[param]
        for group in theirs.param_groups
        for param in group["params"]
    ):
        raise ValueError(
            "from_torch() cannot turn on amsgrad for an optimizer that has stepped without it, because the "
            "running maximum of those steps was not kept"
        )

    saved = ours.state_dict()
    for listed, group in zip(saved["param_groups"], given):  # torch may have carried a note of ours.
        listed |= {key: group[key] for key in group.keys() & {group_metadata.EMA_STEPS}}
    keys = {
        param: key
        for group, listed in zip(ours.param_groups, saved["param_groups"])
        for param, key in zip(group["params"], listed["params"])
    }
    # The state of a parameter that has left the groups is left out, and entries under other keys are kept.
    saved["state"] = {
        keys.get(key, key): state
        for key, state in theirs.state.items()
        if key in keys or not isinstance(key, torch.Tensor)
    }
    with _keeping_dtypes(theirs):
        ours.load_state_dict(saved)
    forwarding.link(theirs, ours, source._replace(groups=[*map(dict, groups)], options=(*options,)))
    if theirs is not optimizer:
        warnings.warn(
            f"from_torch() returns a bare optimizer, without the {type(optimizer).__name__} that sees to "
            "gradient accumulation and scaling: go on stepping that wrapper, or wrap the result again",
            stacklevel=2,
        )
    return ours


class _Source(NamedTuple):
    """What a conversion builds its result from, and the names of the options that it puts over that."""

    kind: Any
    settings: Group
    groups: list[Group]
    options: tuple[str, ...] = ()


def _original_in(optimizer: Any) -> Any:
    """Like `innermost`, but it does not go on from a converted optimizer to the result."""
    while not forwarding.link_of(optimizer) and innermost(optimizer) is not optimizer:
        optimizer = optimizer.optimizer
    return optimizer


def _source(theirs: Optimizer) -> _Source:
    kind = _namesake(theirs)
    defaults, groups = theirs.defaults, theirs.param_groups
    names = {*_torch.constructor_arguments(kind), *MODIFIERS, "maximize", "capturable"}
    if isinstance(theirs, Ours):
        hints = dict.fromkeys(defaults.keys() & {"foreach", "fused"})
        defaults, groups = theirs._unsaved | defaults | hints, [x | hints for x in groups]
        names |= arguments.OwnOptions.__optional_keys__
    elif type(theirs) not in NAMESAKES:
        defaults, *groups = counterparts.settings_of(theirs)
    settings = {key: value for key, value in defaults.items() if key in names}
    if isinstance(settings.get("lr"), torch.Tensor):  # A scheduler may have written into it.
        first = (x.get("initial_lr") for x in groups if x["lr"] is settings["lr"])
        settings["lr"] = next((lr for lr in first if lr is not None), settings["lr"])
    return _Source(kind, settings, groups)


def _resumed(last: _Source, theirs: Optimizer) -> _Source:
    """The groups as the last result has them now, with what its options had replaced put back."""
    groups = [
        {key: x for key, x in now.items() if key not in last.options}
        | {key: x for key, x in then.items() if key in last.options}
        for now, then in zip(innermost(theirs).param_groups, chain(last.groups, repeat({})))
    ]
    return _Source(last.kind, last.settings, groups)


def _namesake(optimizer: object) -> Any:
    kind = type(optimizer)
    if ours := counterparts.of_another_package(kind):
        return ours
    if isinstance(optimizer, Ours):
        # Under `patch`, this is what a script gets that builds torch's class in order to convert it.
        if kind in NAMESAKES.values() and arguments.PATHS_ARE_HINTS in optimizer._unsaved:
            return kind
        raise TypeError(f"from_torch() was given Adamite's own {kind.__name__}, which needs no converting")
    if kind not in NAMESAKES:
        hint = "; a subclass may compute something else" if issubclass(kind, tuple(NAMESAKES)) else ""
        raise TypeError(
            "from_torch() needs torch.optim's Adam, AdamW, NAdam, RAdam, SparseAdam or Muon, or a "
            f"class of another package that Adamite has too, not a {kind.__module__}.{kind.__name__}{hint}"
        )
    return NAMESAKES[kind]


def _keeping_dtypes(theirs: Optimizer) -> AbstractContextManager[object]:
    """From torch 2.16 on, a load can leave moments wider than their parameter. They must stay so."""
    moments = [
        (p, theirs.state.get(p, {}).get("exp_avg", p)) for g in theirs.param_groups for p in g["params"]
    ]
    is_wider = any(moment.itemsize > param.itemsize for param, moment in moments)
    return getattr(torch.optim, "preserve_state_dtype_on_load", nullcontext)(is_wider)


def _own(value: Any) -> Any:
    return list(value) if type(value) is list else value
