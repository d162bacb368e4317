"""What the keys in one optimizer's groups mean, and reading a step's settings from them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from adamite import engine
from adamite.kernels.batch import AlikeSettings, Options, Settings, State
from adamite.maths.coefficients import Algorithm, Hyperparameters
from adamite.maths.slots import StateOptions
from adamite.optimizers import arguments
from adamite.optimizers.arguments import OPTIONS, REQUIRED, Group, Saved
from adamite.optimizers.values import Check

# Looked up in place of a key that the class does not have. No group holds it.
_NO_KEY = "a key that this class does not have"
# From about this many groups on, it is quicker to find out whether they are alike than to read each.
_MANY_GROUPS = 8


class Schema:
    """A class with settings or state of its own has a subclass of this.

    Args:
        name: The class's, for messages.
        algorithm: Its algorithm.
        group_keys: The keys that every group has, which are exactly torch's.
        fixed: Settings that define the class, whatever a checkpoint says.
        unsaved: This optimizer's values for the options that live beside the groups.
    """

    def __init__(
        self, name: str, algorithm: Algorithm, group_keys: tuple[str, ...], fixed: Group, unsaved: Group
    ) -> None:
        self.name, self.algorithm, self.group_keys = name, algorithm, group_keys
        self.fixed, self.unsaved = fixed, unsaved

        # A key that only another member of the family has is the user's own, as it is in torch.
        known = {
            key for key, option in OPTIONS.items() if key in group_keys or option.saved is not Saved.ALWAYS
        }
        known |= {"momentum_decay"} if algorithm.momentum_schedule else set()
        fields = (*StateOptions._fields, *Options._fields)
        self._option_keys = [key for key in fields if key in known and OPTIONS[key].per_group]
        self._option_defaults = [unsaved.get(key, OPTIONS[key].default) for key in self._option_keys]
        self._known_options: dict[tuple[Any, ...], Options] = {}

        # The hyperparameters that some class lacks. A missing number becomes None, which a step refuses.
        self._hyper_keys, self._hyper_defaults = [], []
        for key, neutral in Hyperparameters._field_defaults.items():
            self._hyper_keys.append(key if key in known else _NO_KEY)
            self._hyper_defaults.append(
                None if key in group_keys and OPTIONS[key].default is REQUIRED else neutral
            )

        # A subclass reads other keys, and SparseAdam has only one of the rates.
        self._can_be_alike = type(self) is Schema and known.issuperset(AlikeSettings.RATES)
        self._shared_keys = known.difference(AlikeSettings.RATES)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.algorithm, self.group_keys, self.fixed, self.unsaved)

    def checks(self, for_checkpoint: bool = False) -> dict[str, Check]:
        return {
            key: (for_checkpoint and option.check_saved) or option.check
            for key, option in OPTIONS.items()
            if option.in_every_class or key in self.group_keys
        }

    def set_unsaved(self, key: str, value: Any) -> None:
        """For an option that no group can have. The optimizer shares this dict."""
        self.unsaved[key] = value
        self._known_options.clear()

    def options(self, group: Group) -> Options:
        # Only whether there is a decay is an option. Its value may change on every step.
        has_ema = arguments.is_set("ema_decay", group.get("ema_decay"))
        written = (*map(group.get, self._option_keys, self._option_defaults), has_ema)
        if is_dynamo_compiling():
            return self.make_options(written)
        # Groups mostly agree, and a step reads every group.
        try:
            return self._known_options[written]
        except KeyError:
            return self._known_options.setdefault(written, self.make_options(written))
        except TypeError:  # A value that cannot be hashed.
            return self.make_options(written)

    def make_options(self, written: Sequence[Any]) -> Options:
        given = {**self.unsaved, **dict(zip((*self._option_keys, "ema"), written))}
        given["clips"] = given["max_grad_norm"] is not None
        # In torch 2.16, Dynamo swaps this value for one that becomes a constant only in an `if`.
        given["capturable"] = True if given.get("capturable") else False  # noqa: SIM210
        if given["stochastic_rounding"] is not None:  # A saved group has False as an empty dict.
            given["stochastic_rounding"] = bool(given["stochastic_rounding"])
        if given.get(arguments.PATHS_ARE_HINTS):
            # `fused=True` stays, because GradScaler and devices without Triton gain from it.
            given["foreach"], given["fused"] = None, given.get("fused") or None
        state = StateOptions(
            self.algorithm, **{key: given[key] for key in StateOptions._fields if key in given}
        )
        return Options(state, **{key: given[key] for key in Options._fields if key in given})

    def hyperparameters(self, group: Group) -> Hyperparameters:
        beta1, beta2 = group["betas"]
        others: Iterable[Any] = map(group.get, self._hyper_keys, self._hyper_defaults)
        hyper = Hyperparameters(group["lr"], beta1, beta2, group["eps"], *others)
        return hyper._replace(ema_decay=0.0) if hyper.ema_decay is None else hyper

    def settings(self, group: Group) -> Settings:
        return engine.settings(self.options(group), self.hyperparameters(group))

    def settings_by_number(self, groups: Sequence[Group], numbers: Collection[int]) -> Mapping[int, Settings]:
        alike = self._can_be_alike and len(numbers) >= _MANY_GROUPS and self._alike_settings(groups, numbers)
        return alike or {number: self.settings(groups[number]) for number in numbers}

    def _alike_settings(self, groups: Sequence[Group], numbers: Collection[int]) -> AlikeSettings | None:
        listed = [groups[number] for number in numbers]
        try:
            rates = list(map(itemgetter(*AlikeSettings.RATES), listed))
            # A set compares tensors by identity, whereas `==` on a tensor would wait for its device.
            kinds = set(map(itemgetter(*self._shared_keys & set().union(*listed)), listed))
        except (KeyError, TypeError):  # A key that only some groups have, or a value that cannot be hashed.
            return None
        if len(kinds) > 1 or not engine.are_plain_rates([*chain(*rates)]):
            return None
        sample = self.settings(listed[0])
        return None if sample.has_tensors else AlikeSettings(sample, dict(zip(numbers, rates)))

    def refuse_in_groups(self, groups: Iterable[Group]) -> None:
        """A group can neither set nor opt out of an option that looks at all gradients."""
        for key in arguments.NOT_PER_GROUP:
            for group in groups:
                if key in group and (group[key] or self.unsaved[key]):
                    raise ValueError(
                        f"{key} looks at all gradients together, so it is not a group option: "
                        "give it to the constructor"
                    )

    def rename_settings(self, groups: Iterable[Group]) -> None:
        """For a class with other names for its settings, which users may write into a group at any time."""

    def finish_state(self, state: State, param: Tensor) -> State:
        """A subclass can adjust a parameter's loaded state here, or refuse it with ValueError."""
        return state


def describe(groups: Sequence[Group], position: int) -> str:
    """Name the parameter at `position`, counted through all groups."""
    for number, group in enumerate(groups):
        if position < len(group["params"]):
            names = group.get("param_names", ())
            name = repr(names[position]) if position < len(names) else position
            return f"parameter {name} of group {number}"
        position -= len(group["params"])
    raise IndexError(position)
