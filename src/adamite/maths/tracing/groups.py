"""What a rule reads from a group. Numbers are inputs of its graph, and all else is a constant."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from decimal import Decimal
from enum import Enum, auto
from functools import partial
from numbers import Real
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor

from adamite.maths.coefficients import Scalar, as_scalar
from adamite.maths.floats import FLOATS
from adamite.maths.plain_call import GroupWriteError
from adamite.maths.tracing.captured import is_same, number_from, place_of
from adamite.maths.tracing.graph import Formula, Level, Node, Unfusable, formula, function
from adamite.maths.tracing.purity import is_constant
from adamite.maths.tracing.tracer import Traced, Tracer

Group: TypeAlias = dict[str, Any]
Numbers: TypeAlias = tuple[Scalar, ...]

# Up to this, lr·weight_decay and lr over any bias correction still fit in a float32.
_LARGEST_RATE = 1e19
_RATES = {"lr", "betas", "eps", "weight_decay", "momentum_decay"}
_LABELS = {"betas[0]": "beta1", "betas[1]": "beta2"}
CHECKED_KEYS = {*_RATES, "ema_decay"}


class Form(Enum):
    """What a trace assumes about an entry. A constant is its own form, and a sequence has a tuple."""

    NUMBER = auto()
    HOST_TENSOR = auto()
    DEVICE_TENSOR = auto()
    ABSENT = auto()
    OTHER = auto()


def _is_input(form: Any) -> bool:
    return form in (Form.NUMBER, Form.HOST_TENSOR, Form.DEVICE_TENSOR)


def form_of(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if value is None or type(value) in (str, np.str_, Form, torch.dtype):
        return value
    if isinstance(value, Enum | str):
        return value if is_constant(value) else Form.OTHER
    if isinstance(value, Real | Decimal) or (isinstance(value, np.ndarray) and value.size == 1):
        return Form.NUMBER
    if isinstance(value, Tensor) and value.numel() == 1:
        return Form.HOST_TENSOR if value.is_cpu else Form.DEVICE_TENSOR
    is_array = isinstance(value, np.ndarray | Tensor)
    if (value.ndim == 1 and len(value) < 10) if is_array else isinstance(value, Sequence):
        return tuple(map(form_of, value))
    return Form.OTHER


def checked_number(key: str, value: Any) -> Scalar:
    """A float or a tensor. With a number that is refused here, a kernel would ruin every weight."""
    is_rate, key = key.partition("[")[0] in _RATES, _LABELS.get(key, key)
    number = as_scalar(key, value)
    if type(number) is float:
        if key == "ema_decay" and not 0 <= number <= 1:
            raise ValueError(f"ema_decay is {number:g}, but must be in [0, 1]")
        if number != number:
            raise ValueError(f"{key} is nan, but must be a finite number")
        if abs(number) > _LARGEST_RATE and is_rate:
            raise ValueError(f"{key} is {number:g}; beyond {_LARGEST_RATE:g} a step can overflow float32")
    return number


def numbers_in(name: str, value: Any, form: Any) -> Iterator[tuple[str, Any, Form]]:
    """The name, the value and the form of each number in an entry."""
    if isinstance(form, tuple):
        for index, (item, own) in enumerate(zip(value, form)):
            yield from numbers_in(f"{name}[{index}]", item, own)
    elif _is_input(form):
        yield name, value, form


class _Items(tuple[Any, ...]):
    """A group's sequence in a trace. It may be a tuple, a list or an array, which differ in these."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unfusable("computes with a whole sequence of the group")

    __eq__ = __ne__ = __hash__ = __add__ = __radd__ = __mul__ = __rmul__ = _refuse


class TracedGroup(Mapping[str, Any]):
    """A group as a rule sees it in a trace. It notes what is read."""

    def __init__(self, group: Group, tracer: Tracer, may_guard: bool) -> None:
        self._tracer, self._may_guard = tracer, may_guard
        # Tensors are looked at now, since within the trace that would count as using them.
        self._all_forms = {key: Form.OTHER if key == "params" else form_of(x) for key, x in group.items()}
        self._group = {
            key: [*x] if isinstance(self._all_forms[key], tuple) else x for key, x in group.items()
        }
        self._singles = {
            name
            for key, form in self._all_forms.items()
            for name, number, _ in numbers_in(str(key), self._group[key], form)
            if _is_single(number)
        }
        self._forms: dict[str, Any] = {}
        self._inputs: dict[str, Node] = {}
        self._integers: set[str] = set()
        self._outside: dict[Hashable, tuple[partial[Any], Node]] = {}
        # What the rule has been given, since it may change a tensor in place and then read it again.
        self._given: dict[str, Any] = {}

    def start_again(self) -> None:
        self._given.clear()

    def __getitem__(self, key: str) -> Any:
        form = self._forms[key] = self._all_forms.get(key, Form.ABSENT)
        if form is Form.ABSENT:
            raise KeyError(key)
        if key not in self._given:
            self._given[key] = self._traced(str(key), self._group[key], form)
        return self._given[key]

    def __setitem__(self, key: str, value: Any = None) -> NoReturn:
        raise GroupWriteError(key)

    pop = setdefault = __setitem__

    def _traced(self, name: str, value: Any, form: Any) -> Any:
        if form is Form.OTHER:
            raise Unfusable(f"reads the group's {name}, which is a {type(value).__name__}")
        if isinstance(form, tuple):
            return _Items(self._traced(f"{name}[{i}]", *pair) for i, pair in enumerate(zip(value, form)))
        if not _is_input(form):
            return form
        node = self._inputs.setdefault(name, self._tracer.graph.input(("group", name), Level.STEP))
        if type(value) is int:
            self._integers.add(name)
        if form is Form.NUMBER:
            return self._number(node, value)
        return self._tracer.traced(node, torch.float32 if name in self._singles else torch.float64)

    def outside_number(self, read: partial[Any]) -> Traced:
        """A number from outside the rule that each step reads, as it does the group's."""
        node = self._tracer.graph.input(("outside", len(self._outside)), Level.STEP)
        return self._number(self._outside.setdefault(place_of(read), (read, node))[1], read())

    def _number(self, node: Node, value: Any) -> Traced:
        if self._may_guard:
            self._tracer.branches.values[node] = float(as_scalar("a setting", value))
        return self._tracer.traced(node, float)

    def __iter__(self) -> Iterator[str]:
        raise Unfusable("goes through all of the group's entries")

    def __len__(self) -> int:
        return len([*iter(self)])

    def finish(self) -> tuple["Reader", list[Node]]:
        """The reader for this trace, and the input that each of its numbers is."""
        forms = {name: form for key in self._forms for name, _, form in self._numbers_in(key)}
        inputs = [*(self._inputs[name] for name in forms), *(node for _, node in self._outside.values())]
        g, outcomes = self._tracer.graph, self._tracer.branches.guards
        guards = [condition if outcome else g("not", condition) for condition, outcome in outcomes.items()]
        outside = [read for read, _ in self._outside.values()]
        singles = self._singles & forms.keys()
        return Reader(self._forms, forms, self._integers, singles, outside, formula(inputs, guards)), inputs

    def _numbers_in(self, key: str) -> Iterator[tuple[str, Any, Form]]:
        found = numbers_in(str(key), self._group.get(key), self._forms[key])
        return (number for number in found if number[0] in self._inputs)


class Reader:
    """Takes a group's numbers for a trace, and tells whether the trace still holds for that group.

    Args:
        forms: The form of each entry that the rule has read.
        numbers: The name and the form of each number in those.
        integers: The numbers that are ints now, and so are likely to stay ints.
        singles: The numbers that are float32 tensors, and so are compared in float32.
        outside: How to read each number from outside the rule. These come after the group's.
        guards: The conditions on all those numbers that the trace has assumed.

    Attributes:
        read: Gives the numbers, or None if the group needs another trace.
        read_group: The same for the group's own numbers, whatever the guards say.
        signature: It is equal for readers that do the same.
    """

    def __init__(
        self,
        forms: dict[str, Any],
        numbers: dict[str, Form],
        integers: set[str],
        singles: set[str],
        outside: list[partial[Any]],
        guards: Formula,
    ) -> None:
        self.forms, self._names, self._outside, self._guards = forms, [*numbers], outside, guards
        self.numbers = numbers | {f"outside number {index}": Form.NUMBER for index in range(len(outside))}
        self._singles = singles
        self.has_tensors = not set(numbers.values()) <= {Form.NUMBER}
        self.has_guards, self.reads_outside = bool(guards.outputs), bool(outside)
        self.signature = repr(forms), [*forms.values()], singles, [*map(place_of, outside)], guards
        self.read_group: Callable[[Group], Numbers | None] = self._read_anything
        if not self.has_tensors and all(map(_is_flat, forms.values())):
            self.read_group = self._reader_of_plain_numbers(integers)
        self.read = self._read_and_test if self.has_guards or outside else self.read_group

    def _read_and_test(self, group: Group) -> Numbers | None:
        own, outside = self.read_group(group), [*map(number_from, self._outside)]
        if own is None or None in outside:
            return None
        numbers: Any = (*own, *outside)
        try:
            return numbers if all(self._guards.call(FLOATS, numbers)) else None
        except (ArithmeticError, ValueError):
            return None

    def described(self, numbers: Numbers) -> str:
        by_key = defaultdict(list)
        for name, number in zip(self.numbers, numbers):
            by_key[name.partition("[")[0]].append(f"{number:g}")
        return ", ".join(
            f"{key}={x[0]}" if len(x) == 1 else f"{key}=({', '.join(x)})" for key, x in by_key.items()
        )

    def _read_anything(self, group: Group) -> Numbers | None:
        found: dict[str, Any] = {}
        for key, form in self.forms.items():
            value = group.get(key, Form.ABSENT)
            if key != "params" and not is_same(form_of(value), form):
                return None
            found |= {name: number for name, number, _ in numbers_in(str(key), value, form)}
        if self.has_tensors and {name for name in self._names if _is_single(found[name])} != self._singles:
            return None
        return tuple([checked_number(name, found[name]) for name in self._names])

    def _reader_of_plain_numbers(self, integers: set[str]) -> Any:
        """Straight-line code for the usual case. A step reads every group, and there may be thousands."""
        lines, tests, numbers, scope = [], [], [], {}
        for index, (key, form) in enumerate(self.forms.items()):
            scope[f"key{index}"], scope[f"form{index}"] = key, form
            if isinstance(form, tuple):
                own = [f"x{index}_{place}" for place in range(len(form))]
                lines.append(f"[{', '.join(own)}] = group[key{index}]")
                numbers += own
            elif form is Form.NUMBER:
                lines.append(f"x{index} = group[key{index}]")
                lines += [f"if type(x{index}) is int: x{index} += 0.0"] if key in integers else []
                numbers.append(f"x{index}")
                tests += [f"0.0 <= x{index} <= 1.0"] if key == "ema_decay" else []
            else:
                tests.append(f"group.get(key{index}, absent) is form{index}")
        if numbers:
            are_floats = " is ".join(f"type({x})" for x in numbers) + " is float"
            tests[:0] = are_floats, " + ".join(f"abs({x})" for x in numbers) + f" <= {_LARGEST_RATE}"
        lines.append(f"if {' and '.join(tests) or True}: return ({''.join(f'{x}, ' for x in numbers)})")
        lines = ["try:", *(f"    {line}" for line in lines), "except Exception: pass"]
        lines.append("return read_anything(group)")
        return function("group", lines, absent=Form.ABSENT, read_anything=self._read_anything, **scope)


def _is_single(number: Any) -> bool:
    return isinstance(number, Tensor) and number.dtype == torch.float32


def _is_flat(form: Any) -> bool:
    return set(form) <= {Form.NUMBER} if isinstance(form, tuple) else form is not Form.OTHER
