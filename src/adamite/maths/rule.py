"""A rule is a class's `first_state` and `update_rule`, with all that has been found out about them."""

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, ClassVar

import torch
from torch import Tensor

from adamite.maths.slots import ADDED, SLOTS, STEP, Slot, StateOptions, is_packed, moment_dtype
from adamite.maths.storage import compute_dtype
from adamite.maths.tracing import first_state
from adamite.maths.tracing.groups import Form, Group
from adamite.maths.tracing.program import Layout, Program, trace

# A group's constants may be on a schedule, and so have no end.
_MOST_REMEMBERED = 64
_tracing = threading.RLock()


class Rule:
    """Get one with `rule_of`.

    Attributes:
        owner: The class.
        token: Finds the rule again from inside a compiled graph, which can hold only constants.
        pair: The keys of the two moments that may be packed, if the class declares any.
        known: The slots that are recognised in a state even while no option asks for them.
        is_adam: Whether both functions are the Adam family's own.
        adams_pair: If so, the pair. Its second moment helps to tell whether an average has started.
        own_update: Called with a parameter's real tensors in place of the rule, for what no rule can say.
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
        self.is_adam = all("_is_adam" in vars(kind) for kind in definers)
        self.adams_pair = self.pair if self.is_adam else ()
        self.name: str = cls._algorithm.name if self.is_adam else cls.__name__
        self.own_update: Callable[..., None] | None = getattr(cls, "_own_update", None)
        self._slots: dict[Any, list[tuple[Group, list[Slot]]]] = {}
        self._programs: dict[tuple[Layout, Any], list[Program]] = {}
        self._distinct: list[Program] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return rule_of, (self.owner,)

    def slots(self, param: Tensor, options: StateOptions, group: Group) -> list[Slot]:
        """All that a parameter's state holds under these options."""
        dtype, own = param.dtype, self._own_slots(param, group)
        if is_packed(dtype, options):
            if not {x.key for x in own if x.dtype is moment_dtype and not x.is_counter}.issuperset(self.pair):
                raise ValueError(f"{self.name}.packed_pair must name two entries that start as zeros_like(p)")
            own = [slot for slot in own if slot.key not in self.pair]
        return [STEP, *own, *[slot for slot in ADDED if slot.is_present(dtype, options)]]

    def _own_slots(self, param: Tensor, group: Group) -> list[Slot]:
        known = self._slots.setdefault((self.owner.first_state, param.shape, param.dtype), [])
        for read, slots in known:
            if all([_is_same(group.get(key, Form.ABSENT), value) for key, value in read.items()]):  # noqa: C419
                return slots
        shape = real_shape(param.shape, param.dtype)
        slots, read = first_state.probe(self.owner, shape, compute_dtype(param.dtype), param.device, group)
        slots = [self._as_declared(slot) for slot in slots]
        known[:] = [(read, slots), *known[:_MOST_REMEMBERED]]
        return slots

    def forget_slots(self) -> None:
        """For a new optimizer. A user's `first_state` may depend on values that have changed since."""
        if not self.is_adam:
            self._slots.clear()

    def _as_declared(self, slot: Slot) -> Slot:
        declared = self._declared.get(slot.key, slot)
        return declared if (declared.fill, declared.is_counter) == (slot.fill, slot.is_counter) else slot

    def program(self, layout: Layout, shape: Sequence[int], group: Group) -> Program:
        """Parameters that would get programs that do the same get the very same, and so share a kernel."""
        for key in ((layout, None), (layout, shape)):
            for program in self._programs.get(key, ()):
                if program.fits(group):
                    return program
        with _tracing:
            new, is_for_shape = trace(self.owner, self.name, layout, shape, group)
        new.is_strict = self.is_adam
        same = (x for x in self._distinct if x.does_the_same_as(new) and x.outside.is_unchanged())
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


def _is_same(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, float | int | str) and now == then)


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
