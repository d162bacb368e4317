"""What the keys in one optimizer's groups mean, and reading a step's settings from them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any, ClassVar

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parameter import is_lazy
from typing_extensions import Self

from adamite.kernels.batch import Options, State
from adamite.maths.formats.slots import SLOTS, STEP, StateOptions
from adamite.maths.rule import Rule
from adamite.optimizers import arguments, values
from adamite.optimizers.arguments import OPTIONS, Group, Saved
from adamite.optimizers.values import Check

# From about this many groups on, it is quicker to find out whether they are alike than to read each.
_MANY_GROUPS = 8
_OPTION_KEYS = [x for x in (*StateOptions._fields, *Options._fields) if x in OPTIONS and OPTIONS[x].per_group]


class Schema:
    """A class with settings or state of its own has a subclass of this.

    Args:
        name: The class's, for messages.
        rule: Its rule.
        group_keys: The keys that every group has.
        fixed: Settings that define the class, whatever a checkpoint says.
        unsaved: This optimizer's values for the options that live beside the groups.

    Attributes:
        optional: The keywords that the class takes beyond `OwnOptions`, and that groups have only while set.
        watched: If any group has one of these keys, a step calls `check_groups`.
        can_be_traced: Whether the step may be part of a compiled graph.
    """

    optional: ClassVar[tuple[str, ...]] = ()
    watched: ClassVar[tuple[str, ...]] = arguments.NOT_PER_GROUP
    can_be_traced: ClassVar[bool] = True

    def __init__(
        self, name: str, rule: Rule, group_keys: tuple[str, ...], fixed: Group, unsaved: Group
    ) -> None:
        self.name, self.rule, self.group_keys = name, rule, group_keys
        self.fixed, self.unsaved = fixed, unsaved
        self.saved_while_set = (*arguments.SAVED_WHILE_SET, *self.optional)

        # A key that only another member of the family has is the user's own, as it is in torch.
        self._option_keys = [
            x for x in _OPTION_KEYS if x in group_keys or OPTIONS[x].saved is not Saved.ALWAYS
        ]
        self._option_defaults = [unsaved.get(key, OPTIONS[key].default) for key in self._option_keys]
        self._known_options: dict[tuple[Any, ...], Options] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.rule, self.group_keys, self.fixed, self.unsaved)

    def of(self, group: Mapping[str, Any]) -> Self:
        """The schema of one group, for a class whose groups do not all have the same rule."""
        return self

    def checks(self, for_checkpoint: bool = False) -> dict[str, Check]:
        """A rule may have other meanings for the names of Adam's settings."""
        own = dict.fromkeys(self.group_keys, values.saved_setting if for_checkpoint else values.setting)
        common = (
            key
            for key, x in OPTIONS.items()
            if x.in_every_class or key in ("maximize", "foreach", "capturable")
        )
        return own | {key: OPTIONS[key].check for key in common}

    def translated(self, saved: Group, states: list[Any]) -> tuple[Group, list[Any]]:
        """A saved group and the state of each of its parameters, if another package has saved them."""
        count = self.saved_count(saved)

        def counted(state: Any) -> Any:
            is_counted = count is None or not (state and isinstance(state, Mapping)) or STEP.key in state
            return state if is_counted else {STEP.key: count, **state}

        return saved, [*map(counted, states)]

    def saved_count(self, saved: Group) -> Any:
        """The `step` of a saved state that has none. Many packages count in the group."""
        return saved.get(STEP.key)

    def check_saved(self, saved: Group, states: list[Any], live: Group) -> None:
        """Refuse a group and its states if another algorithm has saved them.

        A user may keep entries of their own in a state, or keys in a group. Both together give it away.
        """
        if not (
            foreign := sorted(saved.keys() & OPTIONS.keys() - live.keys() - arguments.IN_EVERY_CLASS.keys())
        ):
            return
        for param, state in zip(live["params"], states):
            if isinstance(state, Mapping) and not is_lazy(param):
                own = {
                    *SLOTS,
                    *self.rule.packed_pair,
                    *(slot.key for slot in self.options(live).slots(param, live | saved, state)),
                }
                if extra := [key for key, x in state.items() if key not in own and isinstance(x, Tensor)]:
                    raise ValueError(
                        f"it has {foreign[0]!r} and the state {extra[0]!r}, so {self.name} did not save it"
                    )

    def warnings_for(self, index: int, saved: Group, loaded: Group, live: Group) -> list[str]:
        """What a user should know about a group that has been read from a checkpoint."""
        return []

    def set_unsaved(self, key: str, value: Any) -> None:
        """For an option that no group can have. The optimizer shares this dict."""
        self.unsaved[key] = value
        self._known_options.clear()

    def options(self, group: Group) -> Options:
        # Only whether there is a decay is an option. Its value may change on every step.
        has_ema = (decay := group.get("ema_decay")) is not None and decay is not False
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

    def options_of_each(self, groups: Sequence[Group]) -> list[Options]:
        """With a group for each tensor, reading them one by one would take a fifth of the host's time."""
        keys = set[str]().union(*groups) if len(groups) != 1 else groups[0].keys()
        if not keys.isdisjoint(self.watched):
            self.check_groups(groups)
        if len(groups) >= _MANY_GROUPS and (shared := keys & {*self._option_keys, "ema_decay"}):
            # Only some groups may have a key, or a value be unhashable. A set compares tensors by identity.
            with suppress(KeyError, TypeError):
                if len(set(map(itemgetter(*shared), groups))) == 1:
                    return [self.options(groups[0])] * len(groups)
        return [*map(self.options, groups)]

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
        state = StateOptions(**{key: given[key] for key in StateOptions._fields if key in given})
        return Options(self.rule, state, **{key: given[key] for key in Options._fields if key in given})

    def refuse_in_groups(self, groups: Iterable[Group]) -> None:
        """A group can neither set nor opt out of an option that looks at all gradients."""
        for key in arguments.NOT_PER_GROUP:
            for group in groups:
                if key in group and (group[key] or self.unsaved[key]):
                    raise ValueError(
                        f"{key} looks at all gradients together, so it is not a group option: "
                        "give it to the constructor"
                    )

    def check_groups(self, groups: Sequence[Group]) -> None:
        """Refuse what users may write into a group at any time."""
        self.refuse_in_groups(groups)

    def complete_settings(self, groups: Iterable[Group]) -> None:
        """Give groups the keys that follow from those that a user has written. Dynamo traces this."""

    def check_update(self, groups: Sequence[Group]) -> None:
        """Called before any parameter of these groups is updated, outside a compiled graph."""

    def after_step(self, groups: Sequence[Group], was_skipped: Callable[[], bool | Tensor]) -> None:
        """For a class that counts in its groups."""

    def finish_state(self, state: State, param: Tensor) -> State:
        """A subclass can adjust a parameter's loaded state here, or refuse it with ValueError."""
        return state
