"""The table of options, and the functions that apply it to a group.

`OPTIONS` says how each option is checked, defaulted, saved and offered on the command line. Constructors,
checkpoints, pickles and the launcher all read it. `values.py` has the checks themselves.
"""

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
    """Whether a state dict has an option, and whether a load takes the file's value or the live one."""

    # A load takes the file's value.
    ALWAYS = auto()
    # The option is saved because torch saves it. It only chooses a path, so a load keeps the live value.
    BUT_NOT_LOADED = auto()
    # For options that shape the state. A load keeps the live value if it is set, and otherwise takes the
    # file's. A number may be on a schedule, so a load takes it from any file that has it. An option that is
    # not set is not a key of the group, because torch.distributed.checkpoint demands every key from a file.
    WHILE_SET = auto()
    # The option is kept in the optimizer's `_unsaved`. Pickles have it, and state dicts do not.
    NEVER = auto()


# The default of an option that a group must have.
REQUIRED: Any = object()


class Option(NamedTuple):
    """The description of one option. Its key in `OPTIONS` is its name in constructors and in groups.

    Attributes:
        check: Checks and normalises a value from a constructor, a new group or a checkpoint.
        default: The value for a group or a checkpoint that lacks the key.
        saved: How it is saved. If torch's class of the same name lacks the key, only `WHILE_SET` saves it.
        per_group: False for an option that looks at all gradients at once.
        in_every_class: If False, a class has the option only if it is in `_group_keys` or `_optional_keys`.
        check_saved: A milder check for checkpoints, if it needs one.
        help: The text of its flag in `adamite run --help`.
        choices: The values of its flag, if it takes one of a few words.
        metavar: The name of its flag's value, if it takes a number. Any other flag is a switch.
    """

    check: Check
    default: Any = REQUIRED
    saved: Saved = Saved.ALWAYS
    per_group: bool = True
    in_every_class: bool = False
    check_saved: Check | None = None
    help: str = ""
    choices: tuple[str, ...] = ()
    metavar: str = ""


_learning_rate = partial(number, label="learning rate")
# An option that changes the update, in the classes that take it.
_modifier = partial(Option, saved=Saved.WHILE_SET)
# Options that every class has: those that are saved with the state, and those that only affect a step.
_state_option = partial(Option, saved=Saved.WHILE_SET, in_every_class=True)
_step_option = partial(Option, saved=Saved.NEVER, in_every_class=True)
_SPARSE_MODES, _BACKENDS = ("lazy", "rowwise"), ("triton",)

OPTIONS = {
    # A schedule may have left these two just below zero: OneCycleLR does.
    "lr": Option(_learning_rate, check_saved=partial(_learning_rate, low=-math.inf)),
    "weight_decay": Option(number, check_saved=partial(number, low=-math.inf)),
    "betas": Option(values.betas),
    "eps": Option(partial(number, label="epsilon value")),
    "momentum_decay": Option(number),
    "amsgrad": Option(flag, False),
    "maximize": Option(flag, False),
    "nesterov": Option(flag, False),
    "centered": Option(flag, False),
    "decoupled_weight_decay": Option(flag, False),
    "cautious_weight_decay": _modifier(
        flag, False, help="decay only weights that the update moves towards zero"
    ),
    "corrected_weight_decay": _modifier(
        flag, False, help="let the decay follow the square of the schedule (AdamC)"
    ),
    "caution": _modifier(flag, False, help="update only where the momentum agrees with the gradient"),
    "clipping_threshold": _modifier(
        values.threshold, None, metavar="RMS", help="clip each tensor's update (StableAdamW)"
    ),
    "foreach": Option(optional_flag, None, Saved.BUT_NOT_LOADED),
    "capturable": Option(flag, False, Saved.BUT_NOT_LOADED),
    "differentiable": Option(flag, False, Saved.BUT_NOT_LOADED),
    "master_weights": _state_option(
        flag, False, help="train 16-bit weights in float32, with the extra bits in the state"
    ),
    "stochastic_rounding": _state_option(
        optional_flag,
        None,
        help="round 16-bit weights and moments without bias, so that small updates add up; on by default",
    ),
    "state_dtype": _state_option(
        values.state_dtype,
        None,
        choices=("packed", "bfloat16", "float32"),
        help="how the two moments are stored; packed takes 2 bytes a parameter where float32 takes 8",
    ),
    "sparse": _state_option(
        partial(choice, among=_SPARSE_MODES),
        None,
        choices=_SPARSE_MODES,
        help="accept sparse gradients and update only their rows; rowwise has one second moment a row",
    ),
    "ema_decay": _state_option(
        values.ema_decay, None, metavar="DECAY", help="keep a moving average of the weights"
    ),
    "backend": _step_option(
        partial(choice, among=_BACKENDS),
        None,
        choices=_BACKENDS,
        help="raise if the GPU kernel cannot be used",
    ),
    "offload_state": _step_option(
        flag, False, help="keep the state of CUDA parameters in pinned host memory"
    ),
    "track_norms": _step_option(
        flag, False, help="measure each parameter in the step, for adamite.statistics"
    ),
    "fused": Option(optional_flag, None, Saved.BUT_NOT_LOADED, in_every_class=True),
    "max_grad_norm": _step_option(
        values.max_grad_norm,
        None,
        per_group=False,
        metavar="NORM",
        help="clip the norm of all gradients in the step",
    ),
    "skip_nonfinite": _step_option(
        flag, False, per_group=False, help="skip a step in which a gradient holds NaN or infinity"
    ),
}


class OwnOptions(TypedDict, total=False):
    """The keyword options that Adamite adds to torch's. All but `stochastic_rounding` are off by default.

    All but `max_grad_norm` and `skip_nonfinite` can also be set for a single group.

    Attributes:
        master_weights: Train 16-bit parameters in float32, keeping the extra bits in the state.
            `AdamWScheduleFree` and `Adadelta` do so unless this is False.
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
    """`UpdateOptions` and torch's common arguments, for a class whose signature does not name those."""

    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool


DEFAULTS = {key: option.default for key, option in OPTIONS.items() if option.default is not REQUIRED}
IN_EVERY_CLASS = {key: option.default for key, option in OPTIONS.items() if option.in_every_class}
SAVED_WHILE_SET = tuple(key for key in IN_EVERY_CLASS if OPTIONS[key].saved is Saved.WHILE_SET)
NOT_LOADED = tuple(
    key for key, option in OPTIONS.items() if option.saved in (Saved.BUT_NOT_LOADED, Saved.NEVER)
)
NOT_PER_GROUP = tuple(key for key, option in OPTIONS.items() if not option.per_group)
# The keys of a group that the engine's `Options` have under the same name.
ENGINE_KEYS = tuple(
    key for key in (*StateOptions._fields, *Options._fields) if key in OPTIONS and OPTIONS[key].per_group
)
# A key of `_unsaved` that marks an optimizer built by `patch`. Its groups keep the script's `foreach` and
# `fused`, so that a checkpoint means the same to torch, but those do not restrict Adamite's choice of path.
PATHS_ARE_HINTS = "paths_are_hints"
# The key of `_unsaved` for the constructor's `lr`. A scheduler may overwrite a tensor `lr` in `defaults`.
FIRST_LR = "first_lr"


def unsaved_defaults(group_keys: tuple[str, ...]) -> Group:
    """Return the defaults of the options that a class with these group keys keeps in `_unsaved`."""
    return {key: value for key, value in IN_EVERY_CLASS.items() if key not in (*group_keys, *SAVED_WHILE_SET)}


def first_lr(defaults: Group) -> Group:
    """Return the `FIRST_LR` entry for `_unsaved`."""
    lr = defaults.get("lr")
    return {FIRST_LR: lr.item() if isinstance(lr, torch.Tensor) and lr.numel() == 1 else lr}


def checked(settings: Mapping[str, Any], checks: Mapping[str, Check]) -> Group:
    """Return the settings, checked and normalised. A key without a check is the user's, and is kept."""
    return {key: checks[key](key, value) if key in checks else value for key, value in settings.items()}


def without_numpy(group: Group) -> Group:
    """Turn a group's NumPy values, which a schedule may leave and `torch.load` refuses, into Python's."""

    def plain(value: Any, is_option: bool) -> Any:
        if type(value) in (tuple, list):
            return type(value)(plain(item, is_option) for item in value)
        convert = isinstance(value, np.generic) or (is_option and isinstance(value, np.ndarray))
        return value.tolist() if convert else value

    return {key: plain(value, key in OPTIONS) for key, value in group.items()}


def is_set(key: str, value: Any, checks: Mapping[str, Check] | None = None) -> bool:
    """Tell whether an option has a value that makes a difference.

    An `ema_decay` of 0 counts as set, since a warm-up may start there. False counts for an option whose
    default, None, lets Adamite decide. Which options those are can depend on the class, and its `checks` show
    it.
    """
    check = (checks or {}).get(key, OPTIONS[key].check)
    return value is not None and (value is not False or check is optional_flag)


def drop_unused_options(group: Group, keys: Iterable[str], checks: Mapping[str, Check]) -> None:
    """Delete from `group` each of these options that is not set."""
    for key in keys:
        if key in group and not is_set(key, group[key], checks):
            del group[key]


def checks_for(keys: Iterable[str], for_checkpoint: bool = False) -> dict[str, Check]:
    """Return the table's checks for these keys, and for the options that every class has."""
    wanted = {*keys, *IN_EVERY_CLASS, "differentiable"}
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
    for key in ("needs_count", "needs_float32"):
        if (is_needed := getattr(rule.traits, key)) is not None:
            fields[key] = True if is_needed(group) else False  # noqa: SIM210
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
