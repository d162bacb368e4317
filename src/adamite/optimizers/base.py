"""The base of every Adamite optimizer: groups, pickling and loading. `stepping` holds the step."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import filterfalse
from types import FunctionType
from typing import Any, ClassVar, NamedTuple, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from adamite import _torch
from adamite.engine import packed_range
from adamite.engine.checks import check_options
from adamite.engine.examine import predict_route
from adamite.kernels import offload
from adamite.maths.formats.slots import PACKED
from adamite.maths.rule import Rule, rule_of
from adamite.maths.tracing.purity import is_built_in
from adamite.optimizers import arguments, stepping
from adamite.optimizers.arguments import Group
from adamite.optimizers.safeguarded import Safeguarded
from adamite.optimizers.schema import Schema
from adamite.optimizers.tracing import list_for_tracing, traced_step
from adamite.state import conform as states
from adamite.state import group_metadata, legacy, loading, masters
from adamite.state.gathering import gatherable
from adamite.state.partial_loads import Handout

_step_outside_dynamo = _torch.outside_dynamo(stepping.Stepper.step_after_dynamo)


# The keys that torch's optimizers have in common, which every group of a user's class gets too.
_TORCHS_KEYS = "maximize", "foreach", "capturable", "fused"


class Optimizer(Safeguarded):
    """The base class of an optimizer that is given by its first state and its update, in ordinary torch.

    A step computes what [`first_state`][adamite.Optimizer.first_state] and
    [`update_rule`][adamite.Optimizer.update_rule] compute when they are called on plain tensors.
    [Write your own optimizer](own-optimizer.md) has the whole contract.

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        defaults: The rule's settings, for every group that does not have its own.
        **options: [Adamite's own options][adamite.optimizers.arguments.OwnOptions], and `maximize`,
            `foreach`, `fused` and `capturable` as in [`Adam`][adamite.Adam].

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
    # Settings that define the class, whatever a checkpoint says.
    _fixed_settings: ClassVar[Group] = {}
    _schema_type: ClassVar[type[Schema]] = Schema
    # False for classes whose step is more than an update of each parameter by itself. They can neither
    # step in backward, nor clip, skip or unscale.
    _has_plain_step: ClassVar[bool] = True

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
        _check_methods(type(self))
        if unknown := options.keys() - {*arguments.OwnOptions.__optional_keys__, *self._schema_type.optional}:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}")
        # An extra group key would break distributed checkpoints, so these live beside the groups.
        marks = vars(self).get("_unsaved", {}).keys() & {arguments.PATHS_ARE_HINTS}  # See `turn_into`.
        self._unsaved = arguments.unsaved_defaults(self._group_keys)
        assigned = self._safeguards_assigned_early(options)
        given = {**arguments.IN_EVERY_CLASS, **assigned, **settings, **options, **self._fixed_settings}
        self._schema = self._make_schema()
        checks = self._schema.checks()
        given = arguments.checked(given, checks)
        self._is_under_zero = _torch.called_by_zero()
        for key in arguments.NOT_PER_GROUP:
            self._check_safeguard(key, given[key])
        self._unsaved = {key: given[key] for key in self._unsaved} | dict.fromkeys(marks, True)
        self._unsaved |= arguments.first_lr(given)
        self._schema = self._make_schema()
        defaults = {key: given.get(key) for key in (*self._group_keys, *self._schema.saved_while_set)}
        arguments.drop_unused_options(defaults, self._schema.saved_while_set, checks)

        self._schema.rule.reset_for_new_optimizer()
        self._adopted: set[tuple[int, str]] = set()
        self._stepper = stepping.Stepper()
        self._ensure_report()
        torch.optim.Optimizer.__init__(self, params, defaults)
        self._announce_amp_support()

    def _find_rule(self) -> Rule:
        return rule_of(type(self))

    def _make_schema(self) -> Schema:
        name = type(self).__name__
        return self._schema_type(
            name, self._find_rule(), self._group_keys, self._fixed_settings, self._unsaved
        )

    # For an instance whose attributes were restored without `__setstate__`.
    _schema = cached_property(_make_schema)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, whose settings are checked like the constructor's."""
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        schema = self._schema.of(param_group)
        checks = schema.checks()
        try:
            settings = arguments.checked(param_group, checks)
        except (TypeError, ValueError) as error:
            raise type(error)(f"parameter group {len(self.param_groups)}: {error}") from None
        schema.complete_settings([whole := self.defaults | settings])
        schema.check_groups([whole])
        check_options(schema.options(whole))

        torch.optim.Optimizer.add_param_group(self, param_group)
        param_group.update({key: settings[key] for key in checks if key in settings})
        arguments.drop_unused_options(param_group, schema.saved_while_set, checks)
        schema.complete_settings([param_group])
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
        self._schema.complete_settings(self.param_groups)
        self._update_parameters()
        return loss

    def _update_parameters(self) -> None:
        stepper, schema, report = self._stepper, self._schema, self._report
        if not is_dynamo_compiling():
            # Even when Dynamo has given up on tracing this function, it may still trace the next call.
            step = _step_outside_dynamo if _torch.dynamo_is_watching() else stepping.Stepper.step
            step(stepper, self, schema, report)
        elif not (stepper.can_be_traced(self, schema) and traced_step(stepper, self, schema, report)):
            _step_outside_dynamo(stepper, self, schema, report)

    def _list_for_tracing(self, group: Group, *lists: list[Any]) -> None:
        list_for_tracing(self._stepper, self, self._schema, group, *lists)
        self._place_skip_count()

    def master_parameters(self) -> Iterator[Tensor]:
        """Yield each parameter, in group order, at the precision it is being trained in.

        A 16-bit parameter comes as a new float32 tensor that includes its master's extra bits.
        Any other comes detached, and shares its memory. For the model's names and order, use
        [`master_state_dict`][adamite.master_state_dict].
        """
        self._stepper.refuse_while_averaged("master_parameters()")
        for group in self.param_groups:
            for param in group["params"]:
                yield masters.read(param, self.state.get(param, {}), self._schema.options(group))

    def state_dict(self) -> dict[str, Any]:
        """The state and groups, in torch's format."""
        self._stepper.refuse_while_averaged("state_dict()")
        self._wait_for_offloaded_state()
        self._schema.complete_settings(self.param_groups)
        for group in self.param_groups:
            options = self._schema.options(group)
            for param in filter(self.state.get, group["params"]):
                if not is_lazy(param):
                    states.add_what_torch_expects(param, self.state[param], options, group)
        note = group_metadata.of_averages(self.state.values()) if self._stepper.is_trained else None
        state_dict = torch.optim.Optimizer.state_dict(self)
        for group in state_dict.get("param_groups", ()):
            for key in self._unsaved:
                group.pop(key, None)
            group.update(arguments.without_numpy(group))
            group_metadata.write(group, note)
        if "state" in state_dict:
            state_dict["state"] = {key: gatherable(state) for key, state in state_dict["state"].items()}
            self._stepper.handout = Handout(state_dict["state"].values(), note)
        return state_dict

    @_torch.outside_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this algorithm, whole or not at all. It may be from any release of torch."""
        self._stepper.refuse_while_averaged("load_state_dict()")
        self._wait_for_offloaded_state()
        if not isinstance(state_dict, Mapping):
            raise ValueError(f"a state dict must be a dict, not a {type(state_dict).__name__}")
        state_dict = dict(state_dict)
        for pre_hook in _torch.load_pre_hooks(self):
            adapted = pre_hook(self, state_dict)
            state_dict = state_dict if adapted is None else adapted

        self._learn_entries(self.param_groups)
        loaded = loading.read(state_dict, self, self._schema, self._adopted, self._stepper)
        for message in loaded.warnings:
            # The level skips the two frames of `outside_dynamo`, to point at the user's call.
            warnings.warn(message, stacklevel=4)
        with torch.no_grad():
            for tensor, value in loaded.refills:
                tensor.fill_(value)
        ours: dict[str, Any] = {"_adopted": loaded.adopted, "_preserved": loaded.preserved}
        ours["_is_trained"] = any(map(group_metadata.in_group, state_dict["param_groups"]))
        self.__setstate__({"state": loaded.state, "param_groups": loaded.groups, **ours})
        # An old record might match the new addresses by chance, and the step would then overlook these
        # masters.
        if loaded.has_left_over_masters:
            self._stepper.planner.clear()
        self._prepare_for_capture()

        for post_hook in _torch.load_post_hooks(self):
            post_hook(self)

    def _prepare_for_capture(self) -> None:
        """A loaded optimizer may be captured at once, and no kernel can have its trial during a capture."""
        self._place_skip_count()
        for group in self.param_groups:
            if (options := self._schema.options(group)).capturable:
                for param in {(p.device, p.dtype): p for p in group["params"] if self.state.get(p)}.values():
                    predict_route(param, self.state[param], options, group)

    def _wait_for_offloaded_state(self) -> None:
        held = (self.state.get(param, {}) for group in self.param_groups for param in group["params"])
        offload.wait_for(value for state in held for value in state.values())

    def __getstate__(self) -> dict[str, Any]:
        self._stepper.refuse_while_averaged("copying or pickling the optimizer")
        self._wait_for_offloaded_state()
        # Plain values only: a pickle must not depend on where a private class lives.
        ours: dict[str, Any] = {
            "_unsaved": self._unsaved,
            "_adopted": self._adopted,
            "_reported": vars(self._report),
        }
        ours |= {"_preserved": self._stepper.preserved, "_is_trained": self._stepper.is_trained}
        ours |= {key: vars(self)[key] for key in vars(self).keys() & {"_algorithm", "_group_keys"}}
        return torch.optim.Optimizer.__getstate__(self) | ours

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.optim.Optimizer.__setstate__(self, state)
        # The state of torch's class lacks all of these, and that of an earlier release may lack some.
        own = vars(self).get("_unsaved", {})
        first_lr = {} if arguments.FIRST_LR in own else arguments.first_lr(self.defaults)
        self._unsaved = arguments.unsaved_defaults(self._group_keys) | first_lr | own
        self._schema = self._make_schema()
        vars(self).setdefault("_adopted", set())
        vars(self._ensure_report()).update(vars(self).pop("_reported", {}))
        vars(self).setdefault("_stepper", stepping.Stepper())
        self._stepper.preserved = vars(self).pop("_preserved", self._stepper.preserved)
        self._stepper.is_trained = vars(self).pop("_is_trained", False)
        self._stepper.has_stepped = group_metadata.highest_count(self.state.values()) > 0
        if "differentiable" not in self._group_keys:
            # torch's `__setstate__` adds this key, which this class does not have.
            del self.defaults["differentiable"]

        for group in (self.defaults, *self.param_groups):
            schema = self._schema.of(group)
            states.replace_contents(group, legacy.migrate_group(group, schema.group_keys) | schema.fixed)
        for group in self.param_groups:
            options = self._schema.options(group)
            for param in filter(self.state.get, group["params"]):
                migrated = legacy.migrate_state(self.state[param], param, options)
                self.state[param] = self._schema.finish_state(migrated, param)
        self._learn_entries([self.defaults | {"params": group["params"]} for group in self.param_groups])
        self._announce_amp_support()

    def _learn_entries(self, groups: list[Group]) -> None:
        """Tell a user's rule of the entries that a run began with. Its saved groups may not ask for them."""
        if not is_built_in(self.first_state):
            for group in groups:
                for param in filterfalse(is_lazy, group["params"]):
                    self._schema.of(group).rule.first_state.predict(param, group)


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


class Internals(NamedTuple):
    """What the package's functions need of an optimizer, beyond its public attributes."""

    schema: Schema
    stepper: stepping.Stepper
    has_plain_step: bool


def internals(optimizer: Optimizer) -> Internals:
    return Internals(optimizer._schema, optimizer._stepper, optimizer._has_plain_step)


def innermost(optimizer: Any) -> Any:
    """The optimizer inside any wrappers of Accelerate's and Lightning's."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def unwrapped(wrapped: Any, caller: str) -> Optimizer:
    optimizer = innermost(wrapped)
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer)
        raise TypeError(f"{caller}() needs an Adamite optimizer, not a {kind.__module__}.{kind.__name__}")
    return optimizer
