"""A rule is a class's `first_state` and `update_rule`, with all that has been found out about them."""

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, ClassVar

import torch
from torch import Tensor

from adamite.maths.formats.slots import ADDED, SLOTS, STEP, Slot, StateOptions, is_packed, moment_dtype
from adamite.maths.formats.storage import as_real, compute_dtype
from adamite.maths.tracing import first_state
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.program import Layout, Program
from adamite.maths.tracing.trace import trace
from adamite.maths.traits import Traits

# A group's constants may be on a schedule, and so have no end.
_MOST_REMEMBERED = 64
# How often one optimizer may have a rule traced again because a condition has come out differently.
_MOST_GUARDED_TRACES = 16
_tracing = threading.RLock()


class Rule:
    """Get one with `rule_of`.

    Attributes:
        owner: The class.
        token: Finds the rule again from inside a compiled graph, which can hold only constants.
        pair: The keys of the two moments that may be packed, if the class declares any.
        known: The slots that are recognised in a state even while no option asks for them.
        traits: What the class declares about its two functions.
    """

    by_token: ClassVar["weakref.WeakValueDictionary[str, Rule]"] = weakref.WeakValueDictionary()
    _tokens = count()

    def __init__(self, cls: Any) -> None:
        self.owner, self.token = cls, f"rule {next(self._tokens)}"
        Rule.by_token[self.token] = self
        self.pair = _declared_pair(cls)
        self._declared: Mapping[str, Slot] = getattr(cls, "_declared_slots", {})
        self.known = {**SLOTS, **self._declared}
        definers = (_definer(cls.__mro__, name) for name in ("first_state", "update_rule"))
        self.traits: Traits = (
            cls._rule_traits() if all("_rule_traits" in vars(x) for x in definers) else Traits()
        )
        self.name: str = self.traits.name or cls.__name__
        self._predictions: dict[Hashable, list[first_state.Prediction]] = {}
        # The slots of a `first_state` that cannot be predicted, by what a state that has them looks like.
        self._seen_slots: dict[Hashable, list[Slot]] = {}
        self._programs: dict[tuple[Layout, Any], list[Program]] = {}
        self._distinct: list[Program] = []
        # The places outside the rule where a number has been seen to change.
        self._varying: set[Hashable] = set()
        self._guarded_traces = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return rule_of, (self.owner,)

    def slots(self, param: Tensor, options: StateOptions, own: Sequence[Slot]) -> list[Slot]:
        """All that a parameter's state holds under these options, given the rule's `own_slots`."""
        dtype = param.dtype
        if is_packed(dtype, options):
            if not {x.key for x in own if x.dtype is moment_dtype and not x.is_counter}.issuperset(self.pair):
                raise ValueError(f"{self.name}.packed_pair must name two entries that start as zeros_like(p)")
            own = [slot for slot in own if slot.key not in self.pair]
        return [STEP, *own, *[slot for slot in ADDED if slot.is_present(dtype, options)]]

    def prediction(self, param: Tensor, group: Group) -> first_state.Prediction:
        """What `first_state` will make for this parameter, if that can be told without its real call."""
        known = self._predictions_for(param)
        for prediction in known:
            if prediction.holds_for(group):
                return prediction
        shape = real_shape(param.shape, param.dtype)
        new = first_state.predict(self.owner, shape, compute_dtype(param.dtype), param.device, group)
        new = new._replace(slots=new.slots and [*map(self._as_declared, new.slots)])
        known[:] = [new, *known[:_MOST_REMEMBERED]]
        return new

    def _predictions_for(self, param: Tensor) -> list[first_state.Prediction]:
        kind = param.shape, param.dtype, param.device, torch.get_default_dtype()
        return self._predictions.setdefault(kind, [])

    def own_slots(self, param: Tensor, group: Group, state: Mapping[str, Any]) -> list[Slot]:
        """The slots that `first_state` has made for this state, which may come from a file."""
        if state and self._seen_slots and (slots := self._seen_slots.get(_outline(param, state))) is not None:
            return slots
        if (slots := self.prediction(param, group).slots) is None:
            with first_state.same_random_numbers(param.device):
                _, slots = self.observe_first_state(param, param.detach(), group)
            self.remember(param, state, slots)
        elif unclaimed := state.keys() - self.known.keys() - {x.key for x in slots}:
            # An entry stays the rule's own although the settings under which it was made have changed.
            earlier = {x.key: x for other in self._predictions_for(param) for x in other.slots or ()}
            slots = [*slots, *(earlier[key] for key in state if key in unclaimed and key in earlier)]
        return slots

    def first_state(self, param: Tensor, weight: Tensor, group: Group) -> dict[str, Tensor]:
        """The real call. `weight` may be sharded, and is not written."""
        return first_state.call(self.owner, param, _whole_copy(weight), group)

    def observe_first_state(
        self, param: Tensor, weight: Tensor, group: Group
    ) -> tuple[dict[str, Tensor], list[Slot]]:
        """The same, with the slots of its entries."""
        entries, slots = first_state.observe(self.owner, param, _whole_copy(weight), group)
        return entries, [*map(self._as_declared, slots)]

    def remember(self, param: Tensor, state: Mapping[str, Any], slots: list[Slot]) -> None:
        """Note the slots of a state, so that `own_slots` need not call `first_state` for one like it."""
        if state:
            self._seen_slots[_outline(param, state)] = slots

    def start_afresh(self) -> None:
        """For a new optimizer. What kept a user's rule from being fused for an earlier one may have gone."""
        self._guarded_traces = 0
        for known in self._programs.values():
            known[:] = [program for program in known if not program.calls_users_code]

    def _as_declared(self, slot: Slot) -> Slot:
        declared = self._declared.get(slot.key, slot)
        return declared if (declared.fill, declared.is_counter) == (slot.fill, slot.is_counter) else slot

    def program(self, layout: Layout, shape: Sequence[int], group: Group) -> Program:
        """Parameters that would get programs that do the same get the very same, and so share a kernel."""
        earlier: list[Program] = [
            *self._programs.get((layout, None), ()),
            *self._programs.get((layout, shape), ()),
        ]
        for program in earlier:
            if program.fits(group):
                return program
        self._varying.update(*(x.captured.changed_numbers() for x in earlier))
        may_guard = self._guarded_traces < _MOST_GUARDED_TRACES
        self._guarded_traces += any(x.fits_but_for_guards(group) for x in earlier)
        traced = partial(trace, self.owner, self.name, self.traits, layout, shape, group, may_guard=may_guard)
        with _tracing:
            new, is_for_shape = traced(varying=self._varying)
            if new.obstacle and new.reader.reads_outside:
                # The rule may need such a number as a constant, as `range` does.
                new, is_for_shape = traced(varying=())
        new.is_strict = self.traits.refuses_division_by_zero and not new.has_branches
        same = (x for x in self._distinct if x.does_the_same_as(new) and x.captured.are_unchanged())
        if (program := next(same, new)) is new:
            self._distinct[:] = [new, *self._distinct[:_MOST_REMEMBERED]]
        known = self._programs.setdefault((layout, shape if is_for_shape else None), [])
        known[:] = [program, *known[:_MOST_REMEMBERED]]
        program.reader.read(group)  # It refuses a number that no step could take.
        return program


class _Kept:
    """A class that is pickled by value, as by cloudpickle, leaves its rule behind."""

    rule: Rule | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()


def rule_of(owner: Any) -> Rule:
    """It is kept on the class, so that a new optimizer need not trace again."""
    kept: _Kept = vars(owner).get("_adamite_rule") or _Kept()
    if kept.rule is None:
        kept.rule = Rule(owner)
        setattr(owner, "_adamite_rule", kept)  # noqa: B010
    return kept.rule


def real_shape(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    """A rule sees a complex tensor as pairs of reals."""
    return (*shape, 2) if dtype.is_complex else (*shape,)


def _whole_copy(weight: Any) -> Tensor:
    whole: Tensor = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
    return as_real(whole).to(compute_dtype(whole.dtype), copy=True)


def _outline(param: Tensor, state: Mapping[str, Any]) -> Hashable:
    """Whether the parameter is sharded is part of it, so that its ranks all gather it or all do not."""
    own = ((key, x.shape, x.dtype) for key, x in state.items() if key not in SLOTS and isinstance(x, Tensor))
    return hasattr(param, "full_tensor"), param.shape, param.dtype, frozenset(own)


def _definer(classes: Sequence[type], name: str) -> type:
    return next(kind for kind in classes if name in vars(kind))


def _declared_pair(owner: Any) -> tuple[str, ...]:
    """A declaration is about an update. So a subclass inherits it only if it keeps or calls that update."""
    for kind in owner.__mro__:
        if "packed_pair" in vars(kind):
            pair = vars(kind)["packed_pair"] or ()
            if isinstance(pair, str) or len(pair) not in (0, 2):
                raise TypeError(f"{kind.__name__}.packed_pair must be two keys of the state, not {pair!r}")
            return tuple(pair)
        code = getattr(getattr(kind, "update_rule", None), "__code__", None)
        if "update_rule" in vars(kind) and "update_rule" not in getattr(code, "co_names", ()):
            break
    return ()
