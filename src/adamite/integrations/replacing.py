"""What the patch does while an optimizer is built: replace it, give it the options, and report on it.

Each public function here wraps a constructor, and gets the `Patch` and the `original` before its arguments.
"""

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from adamite import _torch
from adamite.engine import packed_range
from adamite.engine.listing import params_in
from adamite.integrations import given_options, subclasses
from adamite.integrations.report import Report
from adamite.maths.formats.slots import PACKED
from adamite.optimizers.adam import AdamW
from adamite.optimizers.base import Optimizer
from adamite.state import bitsandbytes
from adamite.state.conform import replace_contents
from adamite.tools.counterparts import TORCH_COUNTERPARTS, read_recipe, third_party_counterpart

Original = Callable[..., Any]

# The classes of other packages whose constructors the patch has wrapped.
third_party_classes: "weakref.WeakSet[type]" = weakref.WeakSet()
# The replaced optimizers of bitsandbytes, whose settings a script may still override.
_from_bitsandbytes: "weakref.WeakSet[Any]" = weakref.WeakSet()
_NO_COUNTERPART = "the patch knows no class of Adamite's that computes the same"


class Patch(NamedTuple):
    """The options and the lines of one call of `patch`."""

    options: dict[str, Any]
    report: Report


class _LeftAlone(Exception):
    """Another package's optimizer stays as it is. The arguments are the reason and perhaps some advice."""


def set_up_ours(
    patch: Patch, original: Original, optimizer: Optimizer, params: Any, settings: Any, options: Any
) -> None:
    """Wrap `Optimizer._set_up`, which every class of Adamite's calls, whoever has chosen that class."""
    is_list = not isinstance(params, torch.Tensor)  # A bare tensor is passed on, for torch to refuse.
    params = list(params) if is_list else params
    # The finished groups will not show where the script has switched an option off.
    keys_by_group = {
        index: {*group} for index, group in enumerate(params if is_list else ()) if isinstance(group, dict)
    }
    original(optimizer, params, settings, options)
    refusals = given_options.give(optimizer, patch.options, options, keys_by_group)
    in_use = given_options.in_use(optimizer, given_options.KEYS)
    patch.report.built(optimizer, subclasses.replaced_class(optimizer), in_use, refusals)


def init_any(patch: Patch, original: Original, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Wrap the constructor of torch's base class, to report the optimizers that no other wrapper sees."""
    original(optimizer, *args, **kwargs)
    kind = type(optimizer)
    # ZeroRedundancyOptimizer only holds another optimizer, which gets the line.
    is_wrapper = kind.__module__.startswith("torch.distributed.optim.zero_redundancy")
    if not (is_wrapper or isinstance(optimizer, Optimizer) or _replaced_base(kind)):
        patch.report.left(kind, _NO_COUNTERPART)


def init_torchs(
    replaced: type, patch: Patch, original: Original, optimizer: Any, /, *args: Any, **kwargs: Any
) -> None:
    """Wrap the constructor of one of torch's classes, and run that of Adamite's namesake in its place."""
    kind, adamite_class = type(optimizer), TORCH_COUNTERPARTS[replaced]
    # AdamW's own `__init__` calls Adam's, perhaps just after another thread has applied the patch.
    if isinstance(optimizer, Optimizer) or _replaced_base(kind) is not replaced:
        original(optimizer, *args, **kwargs)
    elif obstacle := subclasses.find_obstacle(kind, replaced, adamite_class):
        patch.report.left(kind, obstacle)
        original(optimizer, *args, **kwargs)
    else:
        subclasses.switch_class(optimizer, adamite_class)
        adamite_class.__init__(optimizer, *args, **kwargs)


def init_third_partys(
    replaced: type, patch: Patch, original: Original, optimizer: Any, /, *args: Any, **kwargs: Any
) -> None:
    """Wrap the constructor of another package's class, and turn the finished optimizer into Adamite's.

    That constructor runs first, so the names, defaults and checks of the arguments stay the package's own,
    and the optimizer has every attribute that the package gives it.
    """
    original(optimizer, *args, **kwargs)
    kind = type(optimizer)
    if not isinstance(optimizer, Optimizer) and _replaced_base(kind) is replaced:
        try:
            _convert_in_place(optimizer, replaced, patch)
        except _LeftAlone as left:
            patch.report.left(kind, *left.args)


def _replaced_base(kind: type) -> type | None:
    return next(
        (base for base in kind.__mro__ if base in TORCH_COUNTERPARTS or base in third_party_classes), None
    )


def _convert_in_place(optimizer: Any, replaced: Any, patch: Patch) -> None:
    kind, adamite_class = type(optimizer), third_party_counterpart(replaced)
    options: Mapping[str, Any] = {}
    if is_bitsandbytes := bitsandbytes.is_its_optimizer(optimizer):
        state_dtype = _state_dtype_for_bitsandbytes(optimizer, adamite_class)
        options = {} if "state_dtype" in patch.options else {"state_dtype": state_dtype}
    if obstacle := subclasses.find_obstacle(kind, replaced, adamite_class) or _other_maths(optimizer):
        raise _LeftAlone(obstacle)

    recipe, attributes = read_recipe(optimizer, adamite_class), dict(vars(optimizer))
    subclasses.switch_class(optimizer, adamite_class)
    try:
        adamite_class.__init__(optimizer, recipe.groups, **recipe.settings, **options)
    except (TypeError, ValueError, RuntimeError) as error:
        optimizer.__class__ = kind
        replace_contents(vars(optimizer), attributes)
        raise _LeftAlone(f"Adamite's class refuses its arguments ({error})", "change those") from None
    # As with torch, the dicts that the script has passed are the groups, so it may go on editing them.
    for index, group in enumerate(attributes["param_groups"]):
        replace_contents(group, optimizer.param_groups[index])
        optimizer.param_groups[index] = group
    if is_bitsandbytes:
        _from_bitsandbytes.add(optimizer)


def _other_maths(optimizer: Any) -> str | None:
    if any(param.is_complex() for param in params_in(optimizer.param_groups)):
        return "it does not treat a complex parameter as two real ones"
    if getattr(optimizer, "decoupled_wd", False):  # This is lion-pytorch's.
        return "its decoupled_weight_decay=True divides the decay by a rate that its checkpoints do not have"
    return None


def _state_dtype_for_bitsandbytes(optimizer: Any, adamite_class: type | None) -> Any:
    """Choose the format that stands for bitsandbytes' bits, or raise `_LeftAlone` if none does."""
    has_8_bits = getattr(getattr(optimizer, "args", None), "optim_bits", 32) == 8
    if getattr(optimizer, "is_paged", False):
        raise _LeftAlone(
            "it pages its state out of the GPU's memory",
            "choose one that is not paged (in Trainer, optim='adamw_8bit'), perhaps with --offload-state",
        )
    if has_8_bits and adamite_class is not AdamW:
        raise _LeftAlone("Adamite has no class that computes the same with as little state")
    if adamite_class is None:
        raise _LeftAlone(_NO_COUNTERPART)
    if refusal := _refusal_of_hidden_setting(optimizer):
        raise _LeftAlone(*refusal)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The warning would be about an option that the script does not have.
        if has_8_bits and any(packed_range.check_betas(0, x["betas"]) for x in optimizer.param_groups):
            raise _LeftAlone("packed moments are poor at its betas", "choose torch.optim.AdamW")
    return PACKED if has_8_bits else torch.float32


def _refusal_of_hidden_setting(optimizer: Any) -> tuple[str, str] | None:
    """Return the reason and the advice, if an optimizer of bitsandbytes has a setting outside its groups."""
    if setting := bitsandbytes.find_hidden_setting(optimizer):
        return f"it has {setting}, which no group shows", "set only what a group can have"
    return None


def override_in_bitsandbytes(patch: Patch, original: Original, *args: Any, **kwargs: Any) -> None:
    """Wrap the methods of `GlobalOptimManager`, which a script may call after it has built its optimizer."""
    original(*args, **kwargs)
    for optimizer in list(_from_bitsandbytes):
        if refusal := _refusal_of_hidden_setting(optimizer):
            _from_bitsandbytes.remove(optimizer)
            _restore(optimizer, patch, *refusal)


def _restore(optimizer: Optimizer, patch: Patch, reason: str, advice: str) -> None:
    """Give a replaced optimizer its script's class back, once it turns out that ours cannot stand for it."""
    kind = subclasses.replaced_class(optimizer)
    if any(optimizer.state.values()):
        raise RuntimeError(
            f"Adamite's class cannot stand for {kind.__name__} any longer, because {reason}. It already has "
            "state that the other class cannot read, so start the script without `adamite run` or the patch"
        )
    given_options.withdraw(optimizer, given_options.KEYS)
    del optimizer._unsaved
    _torch.set_unscales_in_step(optimizer, False)
    _torch.mark_as_stepped(optimizer)  # A scheduler that has seen Adamite's class does not watch the step.
    optimizer.__class__ = kind
    patch.report.left(kind, reason, advice)
