"""The table of options, from which constructors, groups, pickles and loads all follow."""

import math
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import partial
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
import torch

from adamite.kernels.batch import Options
from adamite.maths.formats.slots import StateOptions
from adamite.maths.rule import Rule
from adamite.maths.tracing.groups import Group
from adamite.optimizers import values
from adamite.optimizers.values import Check, choice, flag, number, optional_flag


class Saved(Enum):
    """Whether a state dict has an option, and whose value holds after a load."""

    # The file's value holds.
    ALWAYS = auto()
    # Saved because torch saves it. It only chooses a path, so the live value holds.
    BUT_NOT_LOADED = auto()
    # For options that shape the state. The live value holds if it is set, and otherwise the file's.
    # A number may be on a schedule, so there the file's holds whenever it has one.
    # torch.distributed.checkpoint demands every key of the live groups from a file, so one that is
    # not set must not be a key.
    WHILE_SET = auto()
    # Kept beside the groups, and in pickles.
    NEVER = auto()


REQUIRED: Any = object()


class Option(NamedTuple):
    """One row of the table. The engine takes each option under its own name.

    Attributes:
        check: For values in a constructor, a new group or a checkpoint.
        default: What it means when a group or a checkpoint lacks the key.
        saved: For a class whose namesake in torch lacks the key, only `WHILE_SET` is saved.
        per_group: False for an option that looks at all gradients at once.
        in_every_class: Otherwise a class has it only if its groups or its schema list it.
        check_saved: A milder check for checkpoints, if it needs one.
    """

    check: Check
    default: Any = REQUIRED
    saved: Saved = Saved.ALWAYS
    per_group: bool = True
    in_every_class: bool = False
    check_saved: Check | None = None


_rate = partial(number, label="learning rate")
_own = partial(Option, in_every_class=True)

OPTIONS = {
    # A schedule may have left these two just below zero: OneCycleLR does.
    "lr": Option(_rate, check_saved=partial(_rate, low=-math.inf)),
    "weight_decay": Option(number, check_saved=partial(number, low=-math.inf)),
    "betas": Option(values.betas),
    "eps": Option(partial(number, label="epsilon value")),
    "momentum_decay": Option(number),
    "amsgrad": Option(flag, False),
    "maximize": Option(flag, False),
    "decoupled_weight_decay": Option(flag, False),
    "cautious_weight_decay": Option(flag, False, Saved.WHILE_SET),
    "corrected_weight_decay": Option(flag, False, Saved.WHILE_SET),
    "caution": Option(flag, False, Saved.WHILE_SET),
    "clipping_threshold": Option(values.threshold, None, Saved.WHILE_SET),
    "foreach": Option(optional_flag, None, Saved.BUT_NOT_LOADED),
    "capturable": Option(flag, False, Saved.BUT_NOT_LOADED),
    "differentiable": Option(flag, False, Saved.BUT_NOT_LOADED),
    "master_weights": _own(flag, False, Saved.WHILE_SET),
    "stochastic_rounding": _own(optional_flag, None, Saved.WHILE_SET),
    "state_dtype": _own(values.state_dtype, None, Saved.WHILE_SET),
    "sparse": _own(partial(choice, among=("lazy", "rowwise")), None, Saved.WHILE_SET),
    "ema_decay": _own(values.ema_decay, None, Saved.WHILE_SET),
    "backend": _own(partial(choice, among=("triton",)), None, Saved.NEVER),
    "offload_state": _own(flag, False, Saved.NEVER),
    "track_norms": _own(flag, False, Saved.NEVER),
    "fused": _own(optional_flag, None, Saved.BUT_NOT_LOADED),
    "max_grad_norm": _own(values.max_grad_norm, None, Saved.NEVER, per_group=False),
    "skip_nonfinite": _own(flag, False, Saved.NEVER, per_group=False),
}


class OwnOptions(TypedDict, total=False):
    """The keyword options that Adamite adds to torch's. All but `stochastic_rounding` are off by default.

    All but `max_grad_norm` and `skip_nonfinite` can also be set for a single group.

    Attributes:
        master_weights: Train 16-bit parameters in float32, keeping the extra bits in the state.
            `AdamWScheduleFree` does so unless this is False.
        stochastic_rounding: False rounds 16-bit weights and moments to nearest, which loses small updates.
            By default they are rounded without bias, except in a `differentiable` step.
        state_dtype: Store the moments as `torch.float32` or, rounded stochastically, `torch.bfloat16`.
            `"packed"` keeps both in two bytes.
        offload_state: Keep the state of CUDA parameters in pinned host memory. Experimental.
        sparse: Accept sparse gradients. `"lazy"` updates only the listed rows; `"rowwise"` also
            keeps a single second moment for each row.
        ema_decay: Keep a float32 moving average of the weights: `ema ← decay·ema + (1 − decay)·weight`.
        max_grad_norm: Clip the L2 norm of all gradients together to this, without writing them.
        skip_nonfinite: Skip a step in which any gradient holds NaN or infinity.
        track_norms: Measure each parameter in the step, for [`statistics`][adamite.statistics].
        backend: `"triton"` insists on Adamite's GPU kernel. Where that cannot be used, the default takes
            a slower path, and this raises.
    """

    master_weights: bool
    stochastic_rounding: bool | None
    state_dtype: torch.dtype | Literal["packed"] | None
    offload_state: bool
    sparse: Literal["lazy", "rowwise"] | None
    ema_decay: float | torch.Tensor | None
    max_grad_norm: float | None
    skip_nonfinite: bool
    track_norms: bool
    backend: Literal["triton"] | None


class UpdateOptions(OwnOptions, total=False):
    """Adamite's own options, and four that change the update. Those are per group, and off by default.

    [More optimizers](optimizers.md#options-that-change-the-update) says which classes take which.

    Attributes:
        cautious_weight_decay: Decay only the weights that the update does not move away from zero.
        corrected_weight_decay: Decay by `lr² / max_lr_snapshot` in place of `lr` (AdamC). That group key
            starts as the constructor's `lr` unless you set it, and a step at a higher rate raises it.
        caution: Update only where the momentum agrees with the gradient, and lengthen those steps.
        clipping_threshold: Shorten a tensor's step when the root mean square of g / (√v̂ + ε) exceeds this.
    """

    cautious_weight_decay: bool
    corrected_weight_decay: bool
    caution: bool
    clipping_threshold: float | None


class AllOptions(UpdateOptions, total=False):
    """For a class whose signature does not name these arguments of torch's."""

    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool


DEFAULTS = {key: option.default for key, option in OPTIONS.items() if option.default is not REQUIRED}
IN_EVERY_CLASS = {key: option.default for key, option in OPTIONS.items() if option.in_every_class}
SAVED_WHILE_SET = tuple(key for key in IN_EVERY_CLASS if OPTIONS[key].saved is Saved.WHILE_SET)
NOT_LOADED = tuple(
    key for key, option in OPTIONS.items() if option.saved in (Saved.BUT_NOT_LOADED, Saved.NEVER)
)
NOT_PER_GROUP = tuple(key for key, option in OPTIONS.items() if not option.per_group)
# The keys of a group that the engine's `Options` have under the same name.
ENGINE_KEYS = tuple(
    x for x in (*StateOptions._fields, *Options._fields) if x in OPTIONS and OPTIONS[x].per_group
)
# Kept with the unsaved options of an optimizer that `patch` has built. Its groups have the script's `foreach`
# and `fused`, so that a checkpoint means to torch what torch's own would.
PATHS_ARE_HINTS = "paths_are_hints"
# Kept there too: the constructor's `lr`. A scheduler may write into the tensor that `defaults` has.
FIRST_LR = "first_lr"


def unsaved_defaults(group_keys: tuple[str, ...]) -> Group:
    """The options that live beside the groups of a class with these keys."""
    return {key: value for key, value in IN_EVERY_CLASS.items() if key not in (*group_keys, *SAVED_WHILE_SET)}


def first_lr(defaults: Group) -> Group:
    lr = defaults.get("lr")
    return {FIRST_LR: lr.item() if isinstance(lr, torch.Tensor) and lr.numel() == 1 else lr}


def checked(given: Mapping[str, Any], checks: Mapping[str, Check]) -> Group:
    """`given` with the keys that have a check made plain. Other keys are the user's own."""
    return {key: checks[key](key, value) if key in checks else value for key, value in given.items()}


def without_numpy(group: Group) -> Group:
    """Turn NumPy values into plain ones.

    A schedule may leave them in a group, and `torch.load` would refuse them.
    """

    def plain(value: Any, is_option: bool) -> Any:
        if type(value) in (tuple, list):
            return type(value)(plain(item, is_option) for item in value)
        convert = isinstance(value, np.generic) or (is_option and isinstance(value, np.ndarray))
        return value.tolist() if convert else value

    return {key: plain(value, key in OPTIONS) for key, value in group.items()}


def is_set(key: str, value: Any, checks: Mapping[str, Check] | None = None) -> bool:
    """Whether an option has been given a value that makes a difference.

    An `ema_decay` of 0 has, since a warm-up may start there. So has False, where the default is to decide.
    That can depend on the class, whose `checks` then show it.
    """
    check = (checks or {}).get(key, OPTIONS[key].check)
    return value is not None and (value is not False or check is optional_flag)


def drop_unused_options(group: Group, keys: Iterable[str], checks: Mapping[str, Check]) -> None:
    for key in keys:
        if key in group and not is_set(key, group[key], checks):
            del group[key]


def checks_for(keys: Iterable[str], for_checkpoint: bool = False) -> dict[str, Check]:
    """Return the table's checks for these keys, and for the options that every class has."""
    wanted = {*keys, *IN_EVERY_CLASS}
    return {
        key: (for_checkpoint and option.check_saved) or option.check
        for key, option in OPTIONS.items()
        if key in wanted
    }


def read_options(group: Group, rule: Rule, group_keys: tuple[str, ...], unsaved: Group) -> Options:
    """Make the engine's options from a group, taking what it lacks from the optimizer's `unsaved` options."""
    fields = {**unsaved}
    for key in ENGINE_KEYS:
        # A key that only another optimizer has, such as `amsgrad` in RAdam, is the user's own, as in torch.
        if key in group_keys or OPTIONS[key].saved is not Saved.ALWAYS:
            fields[key] = group.get(key, unsaved.get(key, OPTIONS[key].default))
    # Only whether these two are set is an option. Their values may change on every step.
    fields["ema"] = (decay := group.get("ema_decay")) is not None and decay is not False
    fields["clips"] = fields["max_grad_norm"] is not None
    # In torch 2.16, Dynamo swaps this value for one that becomes a constant only in an `if`.
    fields["capturable"] = True if fields["capturable"] else False  # noqa: SIM210
    if fields["stochastic_rounding"] is not None:  # A saved group has False as an empty dict.
        fields["stochastic_rounding"] = bool(fields["stochastic_rounding"])
    if fields.get(PATHS_ARE_HINTS):
        # `fused=True` stays, because GradScaler and devices without Triton gain from it.
        fields["foreach"], fields["fused"] = None, fields["fused"] or None
    state = StateOptions(**{key: fields[key] for key in StateOptions._fields if key in fields})
    return Options(rule, state, **{key: fields[key] for key in Options._fields if key in fields})


def refuse_safeguards_in(groups: Iterable[Group], unsaved: Group) -> None:
    """Refuse a group that sets, or opts out of, an option which looks at all gradients together."""
    for key in NOT_PER_GROUP:
        for group in groups:
            if key in group and (group[key] or unsaved[key]):
                raise ValueError(
                    f"{key} looks at all gradients together, so it is not a group option: "
                    "give it to the constructor"
                )
