"""What a rule reads from a group. Numbers are inputs of its graph, and all else is a constant."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from enum import Enum, auto
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from adamite.maths.coefficients import Scalar, as_scalar
from adamite.maths.tracing.graph import Level, Node, function
from adamite.maths.tracing.tracer import Tracer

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


_INPUTS = Form.NUMBER, Form.HOST_TENSOR, Form.DEVICE_TENSOR


def form_of(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if value is None or isinstance(value, str | Form | torch.dtype):
        return value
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
    elif form in _INPUTS:
        yield name, value, form


class TracedGroup(Mapping[str, Any]):
    """A group as a rule sees it in a trace. It notes what is read."""

    def __init__(self, group: Group, tracer: Tracer) -> None:
        self._tracer = tracer
        # Tensors are looked at now, since within the trace that would count as using them.
        self._all_forms = {key: Form.OTHER if key == "params" else form_of(x) for key, x in group.items()}
        self._group = {
            key: [*x] if isinstance(self._all_forms[key], tuple) else x for key, x in group.items()
        }
        self._forms: dict[str, Any] = {}
        self._inputs: dict[str, Node] = {}

    def __getitem__(self, key: str) -> Any:
        form = self._forms[key] = self._all_forms.get(key, Form.ABSENT)
        if form is Form.ABSENT:
            raise KeyError(key)
        return self._traced(str(key), self._group[key], form)

    def _traced(self, name: str, value: Any, form: Any) -> Any:
        tracer = self._tracer
        if form is Form.OTHER:
            tracer.refuse(f"reads the group's {name}, which is a {type(value).__name__}")
        if isinstance(form, tuple):
            return tuple(self._traced(f"{name}[{i}]", *pair) for i, pair in enumerate(zip(value, form)))
        if form not in _INPUTS:
            return form
        node = self._inputs.setdefault(name, tracer.graph.input(("group", name), Level.STEP))
        if type(value) is int:
            tracer.integers[node] = value
        return tracer.traced(node, float if form is Form.NUMBER else torch.float64)

    def __iter__(self) -> Iterator[str]:
        self._tracer.refuse("goes through all of the group's entries")

    def __len__(self) -> int:
        return len([*iter(self)])

    def finish(self) -> tuple["Reader", list[Node]]:
        """The reader for this trace, and the input that each of its numbers is."""
        fixed = {
            name: self._tracer.integers[x] for name, x in self._inputs.items() if x in self._tracer.fixed
        }
        forms = {name: form for key in self._forms for name, _, form in self._numbers_in(key)}
        whole = {name for name, x in self._inputs.items() if x in self._tracer.integers}
        return Reader(self._forms, forms, fixed, whole), [self._inputs[name] for name in forms]

    def _numbers_in(self, key: str) -> Iterator[tuple[str, Any, Form]]:
        found = numbers_in(str(key), self._group.get(key), self._forms[key])
        return (number for number in found if number[0] in self._inputs)


class Reader:
    """Takes a group's numbers for a trace, and tells whether the trace still holds for that group.

    Attributes:
        forms: Of each entry that the rule has read.
        numbers: The name and the form of each number.
        fixed: The numbers that the rule has used as flags.
        read: Gives a group's numbers, or None if the group needs another trace.
    """

    def __init__(
        self, forms: dict[str, Any], numbers: dict[str, Form], fixed: dict[str, int], integers: set[str]
    ) -> None:
        """`integers` names the numbers that are ints now, and so are likely to stay ints."""
        self.forms, self.numbers, self.fixed = forms, numbers, fixed
        self.has_tensors = not set(numbers.values()) <= {Form.NUMBER}
        self.read: Callable[[Group], Numbers | None] = self._read_anything
        if not (fixed or self.has_tensors) and all(map(_is_flat, forms.values())):
            self.read = self._reader_of_plain_numbers(integers)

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
            if key != "params" and form_of(value) != form:
                return None
            found |= {name: number for name, number, _ in numbers_in(str(key), value, form)}
        if any(bool(found[name]) != bool(value) for name, value in self.fixed.items()):
            return None
        return tuple([checked_number(name, found[name]) for name in self.numbers])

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


def _is_flat(form: Any) -> bool:
    return set(form) <= {Form.NUMBER} if isinstance(form, tuple) else form is not Form.OTHER
