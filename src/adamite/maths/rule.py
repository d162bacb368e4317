"""`Rule`, which holds an optimizer class's `first_state` and `update_rule` and what it declares about them.

A rule is the entry to the `tracing` package. It gives the slots of a parameter's state, and the `Program`
that updates that parameter.
"""

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, ClassVar

from torch import Tensor

from adamite.maths.formats.slots import (
    ADDED,
    OPTIONAL_STEP,
    SLOTS,
    STEP,
    Slot,
    StateOptions,
    is_packed,
    moment_dtype,
)
from adamite.maths.tracing.first_state import FirstState
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.program import InputSpec, Program
from adamite.maths.tracing.trace import trace
from adamite.maths.traits import Traits

# A group's constants may follow a schedule, so an unbounded cache could grow for ever.
_MAX_CACHED_PROGRAMS = 64
# How often a rule may be traced again because a guarded condition has changed its outcome. Later traces take
# both branches of such a condition. Each new optimizer of the class resets the count.
_MAX_GUARD_FAILURES = 16
_trace_lock = threading.RLock()


class Rule:
    """The algorithm of one optimizer class, with a cache of its programs. Get one from `rule_of`.

    Attributes:
        owner: The class that has `first_state` and `update_rule`.
        name: The algorithm's name in messages.
        traits: What the class declares about those two functions.
        packed_pair: The keys of the two moments that may be packed, or `()` if the class declares none.
        known_slots: The slots that are recognised in a state even while no option asks for them.
        first_state: Calls the class's `first_state`, and finds out which slots it makes.
        examinations: What the engine has found out about each kind of parameter. See `engine/examine.py`.
        token: The rule's key in `by_token`. A compiled graph holds this, since it can hold only constants.
    """

    by_token: ClassVar["weakref.WeakValueDictionary[str, Rule]"] = weakref.WeakValueDictionary()
    _tokens = count()

    def __init__(self, owner: Any) -> None:
        declared_slots: Mapping[str, Slot] = getattr(owner, "_declared_slots", {})
        self.owner = owner
        self.packed_pair = _declared_pair(owner)
        self.traits = _declared_traits(owner)
        self.name: str = self.traits.name or owner.__name__
        self.known_slots = {**SLOTS, **declared_slots}
        self.first_state = FirstState(owner, declared_slots)
        self.examinations: dict[Hashable, Any] = {}
        self.token = f"rule {next(self._tokens)}"
        Rule.by_token[self.token] = self

        # The shape in a key is None for the programs whose trace did not read it.
        self._programs: dict[tuple[InputSpec, Sequence[int] | None], list[Program]] = {}
        self._distinct_programs: list[Program] = []
        # The captured numbers that have been seen to change. Later traces take them as inputs.
        self._varying_sources: set[Hashable] = set()
        self._guard_failures = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return rule_of, (self.owner,)

    def slots(self, param: Tensor, options: StateOptions, rule_slots: Sequence[Slot]) -> list[Slot]:
        """Return all slots of a parameter's state: `step`, those of `first_state`, and those of options."""
        dtype = param.dtype
        if is_packed(dtype, options):
            moments = {slot.key for slot in rule_slots if slot.dtype is moment_dtype and not slot.is_counter}
            if not moments.issuperset(self.packed_pair):
                raise ValueError(f"{self.name}.packed_pair must name two entries that start as zeros_like(p)")
            rule_slots = [slot for slot in rule_slots if slot.key not in self.packed_pair]
        step = STEP if self.traits.needs_count is None else OPTIONAL_STEP
        return [slot for slot in (step, *rule_slots, *ADDED) if slot.is_present(dtype, options)]

    def program(self, spec: InputSpec, shape: Sequence[int], group: Group) -> Program:
        """Return the program for a parameter of this spec and shape. Trace it if no cached program fits."""
        cached = self._programs.get((spec, None), []) + self._programs.get((spec, shape), [])
        for program in cached:
            if program.fits(group):
                return program
        program, depends_on_shape = self._trace(spec, shape, group, stale=cached)
        program = self._deduplicate(program)
        programs = self._programs.setdefault((spec, shape if depends_on_shape else None), [])
        programs[:] = [program, *programs[:_MAX_CACHED_PROGRAMS]]
        program.read_numbers(group)  # Raises for a setting that no step could take.
        return program

    def reset_for_new_optimizer(self) -> None:
        """Give a user's unfused rule another chance, since its obstacle may have gone in the meantime."""
        self._guard_failures = 0
        for programs in self._programs.values():
            if any(program.calls_user_code for program in programs):
                programs[:] = [program for program in programs if not program.calls_user_code]
                self.examinations.clear()

    def _trace(
        self, spec: InputSpec, shape: Sequence[int], group: Group, stale: list[Program]
    ) -> tuple[Program, bool]:
        """Trace the rule, in a more general way if that avoids what has made the `stale` programs fail."""
        self._varying_sources.update(*(program.changed_sources() for program in stale))
        may_guard = self._guard_failures < _MAX_GUARD_FAILURES
        self._guard_failures += any(program.fits_but_for_conditions(group) for program in stale)
        run = partial(trace, self.owner, self.name, self.traits, spec, shape, group, may_guard=may_guard)
        with _trace_lock:
            program, depends_on_shape = run(varying_sources=self._varying_sources)
            if program.obstacle and program.has_captured_inputs:
                # The rule may need a captured number as a constant, as `range` does.
                return run(varying_sources=())
        return program, depends_on_shape

    def _deduplicate(self, program: Program) -> Program:
        """Return an equivalent earlier program if there is one, so that the parameters share a kernel."""
        for earlier in self._distinct_programs:
            if earlier.is_equivalent_to(program) and earlier.captured_are_unchanged():
                return earlier
        self._distinct_programs[:] = [program, *self._distinct_programs[:_MAX_CACHED_PROGRAMS]]
        return program


class _Kept:
    """Keeps a rule on its class, but out of a pickle of that class by value, such as cloudpickle makes.

    Those pickles name this class, so it cannot be renamed.
    """

    rule: Rule | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()


def rule_of(owner: Any) -> Rule:
    """Return the rule of a class. It is cached on the class, so that a new optimizer need not trace again."""
    holder: _Kept = vars(owner).get("_adamite_rule") or _Kept()
    if holder.rule is None:
        holder.rule = Rule(owner)
        setattr(owner, "_adamite_rule", holder)  # noqa: B010
    return holder.rule


def _declared_traits(owner: Any) -> Traits:
    """Return the class's traits, or the defaults if either function comes from a class that declares none."""
    for name in ("first_state", "update_rule"):
        definer = next(base for base in owner.__mro__ if name in vars(base))
        if "_rule_traits" not in vars(definer):
            return Traits()
    traits: Traits = owner._rule_traits()
    return traits


def _declared_pair(owner: Any) -> tuple[str, ...]:
    """Return the class's `packed_pair`.

    The declaration describes one update, so a subclass inherits it only if it keeps or calls that update.
    """
    for base in owner.__mro__:
        if "packed_pair" in vars(base):
            pair = vars(base)["packed_pair"] or ()
            if isinstance(pair, str) or len(pair) not in (0, 2):
                raise TypeError(f"{base.__name__}.packed_pair must be two keys of the state, not {pair!r}")
            return tuple(pair)
        code = getattr(getattr(base, "update_rule", None), "__code__", None)
        if "update_rule" in vars(base) and "update_rule" not in getattr(code, "co_names", ()):
            break
    return ()
