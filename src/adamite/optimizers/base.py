"""`Optimizer`, the base of every class. `step.py` has its step, and `checkpoints.py` its state dict."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim.optimizer import ParamsT

from adamite import _torch
from adamite.engine import packed_range, shards
from adamite.engine.checks import check_options
from adamite.engine.listing import listings, params_in
from adamite.kernels.batch import Batch, Options, State
from adamite.kernels.safeguards import Safeguards
from adamite.maths.formats.slots import PACKED, STEP, Shape
from adamite.maths.rule import Rule, rule_of
from adamite.maths.tracing.groups import Group
from adamite.optimizers import (
    arguments,
    checkpoints,
    compiled_step,
    safeguard_settings,
    saved_groups,
    step,
    values,
)
from adamite.optimizers.runtime import RuntimeState, ensure_runtime_state, place_skip_count
from adamite.optimizers.values import Check
from adamite.state import group_metadata, legacy, masters
from adamite.state.conform import replace_contents

# The keys that torch's optimizers have in common, which every group of a user's class gets too.
_TORCHS_KEYS = "maximize", "foreach", "capturable", "fused"


class GroupKind(NamedTuple):
    """The algorithm of a group. It is the same for all groups, except in `Muon`."""

    # The name of the class, for messages.
    name: str
    rule: Rule
    # The keys that such a group always has.
    keys: tuple[str, ...]


class Optimizer(_torch.Optimizer):
    """The base class of an optimizer that is given by its first state and its update, in ordinary torch.

    A step computes what [`first_state`][adamite.Optimizer.first_state] and
    [`update_rule`][adamite.Optimizer.update_rule] compute when they are called on plain tensors.
    [Write your own optimizer](own-optimizer.md) has the whole contract.

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        defaults: The rule's settings, for every group that does not have its own.
        **options: [Adamite's own options][adamite.optimizers.arguments.OwnOptions], and `maximize`,
            `foreach`, `fused`, `capturable` and `differentiable` as in [`Adam`][adamite.Adam].

    Attributes:
        packed_pair: The keys of a first and a second moment that `state_dtype="packed"` may keep in two
            bytes. Declare it only if |m| stays below 28·√v, as in Adam.

    Examples:
        >>> class SignSGD(Optimizer):
        ...     @staticmethod
        ...     def update_rule(p, g, state, group):
        ...         return p - group["lr"] * g.sign()
        >>> weight = torch.ones(2, requires_grad=True)
        >>> weight.grad = torch.tensor([3.0, -0.5])
        >>> SignSGD([weight], {"lr": 0.25}).step()
        >>> weight.detach()
        tensor([0.7500, 1.2500])
    """

    packed_pair: ClassVar[tuple[str, str] | None] = None

    # The keys that every group has. In a class that replaces one of torch's, they are exactly torch's.
    _group_keys: tuple[str, ...] = _TORCHS_KEYS
    # The keywords that the class takes beyond `OwnOptions`. A group has them only while they are set.
    _optional_keys: ClassVar[tuple[str, ...]] = ()
    # The settings that define the class, whatever a checkpoint says.
    _fixed_settings: ClassVar[Group] = {}
    # The keys that `_make_engine_options` depends on.
    _option_keys: ClassVar[tuple[str, ...]] = arguments.ENGINE_KEYS
    # A step calls `_check_edited_groups` only if some group has one of these keys.
    _watched_keys: ClassVar[tuple[str, ...]] = arguments.NOT_PER_GROUP
    # False for a class whose step is more than an update of each parameter by itself. It can neither step in
    # backward, nor clip, skip or unscale.
    _has_plain_step: ClassVar[bool] = True
    # Whether its step may be part of a compiled graph.
    _can_be_in_graph: ClassVar[bool] = True
    # The safeguards whose names a subclass has given to arguments of its own constructor.
    _named_by_subclass: ClassVar[frozenset[str]] = frozenset()
    _is_under_zero = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._named_by_subclass |= _torch.constructor_arguments(cls).intersection(arguments.NOT_PER_GROUP)

    def __init__(self, params: ParamsT, defaults: Mapping[str, Any], **options: Any) -> None:
        if not isinstance(defaults, Mapping):
            raise TypeError(f"defaults must be a dict of the rule's settings, not {defaults!r}")
        settings = {key: arguments.OPTIONS[key].default for key in _TORCHS_KEYS} | dict(defaults)
        settings |= {key: options.pop(key) for key in _TORCHS_KEYS if key in options}
        if taken := defaults.keys() & arguments.OwnOptions.__optional_keys__:
            raise ValueError(
                f"defaults has {min(taken)!r}, which is an option of Adamite's: pass it as a keyword, or "
                "give your own setting another name"
            )
        self._group_keys = (*dict.fromkeys([*defaults, *_TORCHS_KEYS]),)
        self._set_up(params, settings, options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        """The state of a parameter before its first update. By default there is none.

        A subclass gives this as a static or a class method. An entry may have any shape.
        """
        return {}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        """Return the new weight, and assign the new state. Give this as a static or a class method.

        Args:
            p: The weight at full precision.
            g: The gradient after unscaling, clipping and `maximize`.
            state: What `first_state` made, and `"step"`, which counts this update.
            group: The settings of the parameter's group.
        """
        raise NotImplementedError

    def _set_up(self, params: ParamsT, settings: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """Do the constructor's work, given a class's named arguments and its other keywords."""
        _check_methods(type(self))
        if unknown := options.keys() - {*arguments.IN_EVERY_CLASS, *self._keys_saved_while_set()}:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}")
        assigned = safeguard_settings.take_early_assignments(self, options)
        given = {**arguments.IN_EVERY_CLASS, **assigned, **settings, **options, **self._fixed_settings}
        self._set_group_kind()
        checks = self._checks_for_group({})
        given = arguments.checked(given, checks)
        self._is_under_zero = _torch.called_by_zero()
        for key in arguments.NOT_PER_GROUP:
            safeguard_settings.check(self, key, given[key])

        # `patch` sets this mark before it calls `__init__`.
        marks = vars(self).get("_unsaved", {}).keys() & {arguments.PATHS_ARE_HINTS}
        # An extra group key would break distributed checkpoints, so these options live beside the groups.
        # No state dict has them, but a pickle does.
        self._unsaved = {key: given[key] for key in arguments.unsaved_defaults(self._group_keys)}
        self._unsaved |= dict.fromkeys(marks, True) | arguments.first_lr(given)
        defaults = {key: given.get(key) for key in (*self._group_keys, *self._keys_saved_while_set())}
        arguments.drop_unused_options(defaults, self._keys_saved_while_set(), checks)

        self._group_kind.rule.reset_for_new_optimizer()
        self._adopted: set[tuple[int, str]] = set()
        # A subclass may have assigned `grad_norm` or `skipped_steps` before it called `__init__`.
        reports = vars(self)["_runtime_state"].reports() if "_runtime_state" in vars(self) else {}
        self._runtime_state = RuntimeState()
        vars(self._runtime_state).update(reports)
        torch.optim.Optimizer.__init__(self, params, defaults)
        self._announce_amp_support()

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, whose settings are checked like the constructor's."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        checks = self._checks_for_group(param_group)
        try:
            settings = arguments.checked(param_group, checks)
        except (TypeError, ValueError) as error:
            raise type(error)(f"parameter group {len(self.param_groups)}: {error}") from None
        # A group of another kind, such as AdamW's in Muon, does not keep the keys that only ours has.
        unwanted = {*self._group_kind.keys}.difference(self._kind_of_group(param_group).keys)
        with_defaults = {
            key: value for key, value in (self.defaults | settings).items() if key not in unwanted
        }
        self._add_derived_keys([with_defaults])
        self._check_edited_groups([with_defaults])
        check_options(self._options_for_group(with_defaults))

        torch.optim.Optimizer.add_param_group(self, param_group)
        param_group.update({key: settings[key] for key in checks if key in settings})
        for key in unwanted:
            del param_group[key]
        arguments.drop_unused_options(param_group, self._keys_saved_while_set(), checks)
        self._add_derived_keys([param_group])
        if param_group.get("state_dtype") == PACKED:
            packed_range.check_betas(len(self.param_groups) - 1, param_group.get("betas"))

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient.

        A step that is refused, for a bad tensor or setting, has written nothing. One that runs out of
        memory or is interrupted may have updated some parameters, as in torch.

        Args:
            closure: Evaluates the model again and returns the loss, which is then returned from here.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._add_derived_keys(self.param_groups)
        self._update_parameters()
        return loss

    def _update_parameters(self) -> None:
        if is_dynamo_compiling():
            if not compiled_step.traced_step(self):
                compiled_step.step_outside_graph(self)
        elif _torch.dynamo_is_watching():  # It has given up on this function, but would trace the next call.
            compiled_step.step_outside_graph(self)
        else:
            step.step(self)

    def master_parameters(self) -> Iterator[Tensor]:
        """Yield each parameter, in group order, at the precision it is being trained in.

        A 16-bit parameter comes as a new float32 tensor that includes its master's extra bits.
        Any other comes detached, and shares its memory. For the model's names and order, use
        [`master_state_dict`][adamite.master_state_dict].
        """
        self._runtime_state.refuse_while_ema_is_held("master_parameters()")
        for _, _, group, param, state in listings(self.param_groups, self.state):
            yield masters.read(param, state, self._options_for_group(group))

    def state_dict(self) -> dict[str, Any]:
        """Return the state and the groups, in torch's format."""
        return checkpoints.save(self)

    @_torch.outside_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this algorithm, whole or not at all. It may be from any release of torch."""
        checkpoints.load(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        runtime = self._runtime_state
        checkpoints.prepare_to_copy_state(self, "copying or pickling the optimizer")
        # These are plain values, because a pickle must not depend on where a private class lives.
        ours: dict[str, Any] = {
            "_unsaved": self._unsaved,
            "_adopted": self._adopted,
            "_reported": runtime.reports(),
        }
        ours |= {"_preserved": runtime.preserved_dtypes, "_is_trained": runtime.has_real_state}
        ours |= {key: vars(self)[key] for key in vars(self).keys() & {"_algorithm", "_group_keys"}}
        return torch.optim.Optimizer.__getstate__(self) | ours

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle, or finish a load. `state/legacy.py` migrates old groups and int steps."""
        torch.optim.Optimizer.__setstate__(self, legacy.migrate_attributes(state))
        # The pickle of torch's class lacks all of Adamite's attributes, and an older one may lack some.
        unsaved = vars(self).get("_unsaved", {})
        first_lr = {} if arguments.FIRST_LR in unsaved else arguments.first_lr(self.defaults)
        self._unsaved = arguments.unsaved_defaults(self._group_keys) | first_lr | unsaved
        vars(self).setdefault("_adopted", set())
        runtime = ensure_runtime_state(self)
        vars(runtime).update(vars(self).pop("_reported", {}))
        runtime.preserved_dtypes = vars(self).pop("_preserved", runtime.preserved_dtypes)
        runtime.has_real_state = vars(self).pop("_is_trained", False)
        runtime.has_stepped = group_metadata.highest_step(self.state.values()) > 0
        self._set_group_kind()
        if "differentiable" not in self._group_keys and not self.defaults["differentiable"]:
            del self.defaults["differentiable"]  # torch's `__setstate__` has just added it.

        for group in (self.defaults, *self.param_groups):
            migrated = legacy.migrate_group(group, self._kind_of_group(group).keys, arguments.DEFAULTS)
            replace_contents(group, migrated | self._fixed_settings)
        for _, _, group, param, param_state in listings(self.param_groups, self.state):
            if param_state:
                migrated = legacy.migrate_state(param_state, param, self._options_for_group(group))
                self.state[param] = self._finish_loaded_state(migrated, param)
        checkpoints.learn_slots(self, [self.defaults | {"params": x["params"]} for x in self.param_groups])
        self._announce_amp_support()

    @property
    def max_grad_norm(self) -> float | None:
        """The constructor's argument. It can be set at any time, and is checked in the same way."""
        limit: float | None = safeguard_settings.get(self, "max_grad_norm")
        return limit

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        safeguard_settings.assign(self, "max_grad_norm", value)

    @property
    def skip_nonfinite(self) -> bool:
        """The constructor's argument. It can be set at any time, and is checked in the same way."""
        skips: bool = safeguard_settings.get(self, "skip_nonfinite")
        return skips

    @skip_nonfinite.setter
    def skip_nonfinite(self, value: bool) -> None:
        safeguard_settings.assign(self, "skip_nonfinite", value)

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, as a float64 tensor.

        It is None until a step with `max_grad_norm` or `skip_nonfinite` has measured one.
        """
        return self._runtime_state.grad_norm

    @grad_norm.setter
    def grad_norm(self, value: Tensor | None) -> None:
        ensure_runtime_state(safeguard_settings.behind_wrapper(self)).grad_norm = value

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps `skip_nonfinite` has skipped, as an int64 tensor."""
        return self._runtime_state.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, value: Tensor | int) -> None:
        # The tensor is refilled and not replaced, because a captured graph may still use it.
        ensure_runtime_state(safeguard_settings.behind_wrapper(self)).skipped_steps.fill_(int(value))

    # A class with settings or state of its own overrides the methods from here to `_finish_loaded_state`.

    def _kind_of_group(self, group: Mapping[str, Any]) -> GroupKind:
        return self._group_kind

    def _checks_for_group(self, group: Group, for_checkpoint: bool = False) -> dict[str, Check]:
        """Return the check for each setting. These are mild, since a user's `betas` need not be Adam's."""
        check = values.saved_setting if for_checkpoint else values.setting
        return dict.fromkeys(self._group_keys, check) | arguments.checks_for(_TORCHS_KEYS)

    def _add_derived_keys(self, groups: Iterable[Group]) -> None:
        """Give groups the keys that follow from those that a user has written. Dynamo traces this."""

    def _check_edited_groups(self, groups: Sequence[Group]) -> None:
        """Refuse settings that a user may write into a group at any time."""
        arguments.refuse_safeguards_in(groups, self._unsaved)

    def _make_engine_options(self, group: Group) -> Options:
        """Make the engine's options for a group. They may depend only on its `_option_keys`."""
        kind = self._kind_of_group(group)
        return arguments.read_options(group, kind.rule, kind.keys, self._unsaved)

    def _prepare_groups_for_update(self, groups: Sequence[Group]) -> None:
        """Prepare these groups, or refuse them, before any of their parameters is updated outside a graph."""

    def _batch_for_engine(self, batch: Batch) -> Batch:
        """Return the batch, or one with more groups if the rule needs settings for single parameters."""
        return batch

    def _update_groups_after_step(self, safeguards: Safeguards, norm: Tensor | None) -> None:
        """Update what the groups count. `safeguards.skips(norm)` tells whether the step was skipped."""

    def _state_for_saving(self, state: State, param: Tensor, group: Group) -> State:
        """Return a parameter's state as a state dict has it, without changing `state`."""
        return state

    def _groups_for_loading(self, saved_groups: list[Group]) -> list[Group]:
        """Return the live groups, or copies with other members if the checkpoint needs those."""
        return self.param_groups

    def _read_saved_group(self, saved: Group, states: list[Any], live: Group) -> tuple[Group, list[Any]]:
        """Translate a saved group and its states from another package's format, or refuse them."""
        states = legacy.with_step(states, saved.get(STEP.key))  # Many packages count in the group.
        saved_groups.refuse_another_algorithm(self, saved, states, live)
        return saved, states

    def _warnings_for_loaded_group(self, index: int, saved: Group, loaded: Group, live: Group) -> list[str]:
        return []

    def _finish_loaded_state(self, state: State, param: Tensor) -> State:
        """Adjust a parameter's state after a load, or refuse it with ValueError."""
        return state

    def _state_bytes(self, param: Tensor, group: Group) -> int:
        """Count the bytes of state, apart from counters, that this rank will have for a parameter."""
        options, elements = self._options_for_group(group), shards.local(param).numel()
        return sum(
            (math.prod(slot.own_shape) if slot.shape is Shape.OTHER else elements)
            * slot.dtype(param.dtype, options.state).itemsize
            for slot in options.slots(param, group, {})
            if not slot.is_counter
        )

    def _options_for_group(self, group: Group) -> Options:
        """Return what `_make_engine_options` does, from a cache, because a step reads every group."""
        if is_dynamo_compiling():
            return self._make_engine_options(group)
        has_ema = (decay := group.get("ema_decay")) is not None and decay is not False
        written = has_ema, *map(group.get, self._option_keys, repeat(...))
        known = self._runtime_state.known_options
        try:
            return known[written]
        except KeyError:
            return known.setdefault(written, self._make_engine_options(group))
        except TypeError:  # A value cannot be hashed.
            return self._make_engine_options(group)

    def _set_group_kind(self, rule_owner: type | None = None) -> None:
        self._group_kind = GroupKind(type(self).__name__, rule_of(rule_owner or type(self)), self._group_keys)
        if runtime := vars(self).get("_runtime_state"):
            runtime.known_options.clear()

    def _keys_saved_while_set(self) -> tuple[str, ...]:
        if_not_always = () if "differentiable" in self._group_keys else ("differentiable",)
        return *arguments.SAVED_WHILE_SET, *self._optional_keys, *if_not_always

    def _announce_amp_support(self) -> None:
        # The step offers to unscale only with `fused=True`, because Lightning refuses to clip gradients for
        # an optimizer that does.
        if self._options_for_group(self.defaults).fused:
            _torch.set_unscales_in_step(self, True)

    def _must_unscale(self) -> bool:
        # GradScaler refuses float16 gradients, because they would underflow in place.
        with_masters = [group for group in self.param_groups if group.get("master_weights")]
        grads = (param.grad for param in params_in(with_masters))
        return self._has_plain_step and any(
            grad is not None and grad.dtype == torch.float16 for grad in grads
        )

    def _list_for_dynamo(self, group: Group, *lists: list[Any]) -> None:
        compiled_step.list_group(self, group, *lists)
        place_skip_count(self)


def _check_methods(kind: type[Optimizer]) -> None:
    if next(base for base in kind.__mro__ if "update_rule" in vars(base)) is Optimizer:
        raise TypeError(f"{kind.__name__} needs a static method update_rule(p, g, state, group)")
    for name in ("first_state", "update_rule"):
        method = getattr(kind, name)
        method = getattr(method, "__wrapped__", method) if isinstance(method, FunctionType) else method
        if isinstance(method, FunctionType) and method.__code__.co_varnames[:1] == ("self",):
            raise TypeError(
                f"{_torch.place_of(method)} must be a @staticmethod or a @classmethod, without `self`"
            )


def innermost(optimizer: Any) -> Any:
    """Return the optimizer inside any wrappers of Accelerate's and Lightning's."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def unwrapped(wrapped: Any, caller: str) -> Optimizer:
    """Return the Adamite optimizer inside any wrappers, or raise in the name of the `caller`."""
    optimizer = innermost(wrapped)
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer)
        raise TypeError(f"{caller}() needs an Adamite optimizer, not a {kind.__module__}.{kind.__name__}")
    return optimizer


def check_model(model: Module, params: Iterable[Tensor]) -> None:
    """Raise unless it is a module with some of these parameters. An FSDP2 model is left resharded."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    shards.reshard(model)
    if set(map(id, params)).isdisjoint(map(id, model.parameters())):
        raise ValueError("the optimizer has none of this model's parameters")
