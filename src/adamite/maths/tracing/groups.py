"""How a rule's parameter group is read, both while it is traced and on each later step.

A setting that is a number becomes an input of the graph, so a scheduler can change it without a new trace.
Any other setting, such as a bool or a string, is a constant of the trace.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from decimal import Decimal
from enum import Enum, auto
from numbers import Real
from typing import Any, NoReturn, TypeAlias

import numpy as np
import torch
from torch import Tensor

from adamite.maths.coefficients import Scalar, as_scalar
from adamite.maths.plain_call import GroupWriteError
from adamite.maths.tracing.captured import Source, is_same, source_key
from adamite.maths.tracing.graph import Formula, Level, Node, Unfusable, compile_function, make_formula
from adamite.maths.tracing.purity import is_constant
from adamite.maths.tracing.tracer import Traced, Tracer

Group: TypeAlias = dict[str, Any]
# The numbers that a program takes from one group, followed by its captured inputs.
GroupNumbers: TypeAlias = tuple[Scalar, ...]
_Reader: TypeAlias = Callable[[Group], GroupNumbers | None]

# Up to this size, lr·weight_decay and lr over any bias correction still fit in a float32.
_MAX_RATE = 1e19
_RATE_KEYS = {"lr", "betas", "eps", "weight_decay", "momentum_decay"}
_NAMES_IN_MESSAGES = {"betas[0]": "beta1", "betas[1]": "beta2"}
# The settings whose range `checked_number` knows.
CHECKED_KEYS = {*_RATE_KEYS, "ema_decay"}


class SettingKind(Enum):
    """What a trace assumes about a setting that is neither a constant nor a sequence."""

    NUMBER = auto()
    HOST_TENSOR = auto()
    DEVICE_TENSOR = auto()
    ABSENT = auto()
    # A rule that reads such a setting cannot be fused.
    OTHER = auto()


def setting_kind(value: Any) -> Any:
    """Return what a trace assumes about a setting.

    That is the value itself for a constant, a tuple of kinds for a sequence, and otherwise a `SettingKind`.
    """
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if value is None or type(value) in (str, np.str_, SettingKind, torch.dtype):
        return value
    if isinstance(value, Enum | str):
        return value if is_constant(value) else SettingKind.OTHER
    if isinstance(value, Real | Decimal) or (isinstance(value, np.ndarray) and value.size == 1):
        return SettingKind.NUMBER
    if isinstance(value, Tensor) and value.numel() == 1:
        return SettingKind.HOST_TENSOR if value.is_cpu else SettingKind.DEVICE_TENSOR
    is_array = isinstance(value, np.ndarray | Tensor)
    if (value.ndim == 1 and len(value) < 10) if is_array else isinstance(value, Sequence):
        return tuple(map(setting_kind, value))
    return SettingKind.OTHER


def checked_number(name: str, value: Any) -> Scalar:
    """Return a setting as a float or a tensor. Raise for a float that would ruin every weight."""
    is_rate, name = name.partition("[")[0] in _RATE_KEYS, _NAMES_IN_MESSAGES.get(name, name)
    number = as_scalar(name, value)
    if type(number) is float:
        if name == "ema_decay" and not 0 <= number <= 1:
            raise ValueError(f"ema_decay is {number:g}, but must be in [0, 1]")
        if number != number:
            raise ValueError(f"{name} is nan, but must be a finite number")
        if abs(number) > _MAX_RATE and is_rate:
            raise ValueError(f"{name} is {number:g}; beyond {_MAX_RATE:g} a step can overflow float32")
    return number


def numbers_in(name: str, value: Any, kind: Any) -> Iterator[tuple[str, Any, SettingKind]]:
    """Yield the name, the value and the kind of each number in a setting. A name is like "betas[0]"."""
    if isinstance(kind, tuple):
        for index, (item, item_kind) in enumerate(zip(value, kind)):
            yield from numbers_in(f"{name}[{index}]", item, item_kind)
    elif _is_input(kind):
        yield name, value, kind


def _is_input(kind: Any) -> bool:
    return kind in (SettingKind.NUMBER, SettingKind.HOST_TENSOR, SettingKind.DEVICE_TENSOR)


def _is_float32(number: Any) -> bool:
    return isinstance(number, Tensor) and number.dtype == torch.float32


class _TracedSequence(tuple[Any, ...]):
    """Stands in for a tuple, a list or an array, and refuses the operators in which those differ."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unfusable("computes with a whole sequence of the group")

    __eq__ = __ne__ = __hash__ = __add__ = __radd__ = __mul__ = __rmul__ = _refuse


class TracedGroup(Mapping[str, Any]):
    """Stands in for a group during a trace, and records what the rule reads.

    Attributes:
        setting_kinds: The kind of each setting that has been read.
    """

    def __init__(self, group: Group, tracer: Tracer, may_guard: bool) -> None:
        self._tracer, self._may_guard = tracer, may_guard
        # Tensors are inspected now, since the tracer would take that for a use by the rule.
        self._all_kinds = {
            key: SettingKind.OTHER if key == "params" else setting_kind(value) for key, value in group.items()
        }
        self._group = {
            key: [*value] if isinstance(self._all_kinds[key], tuple) else value
            for key, value in group.items()
        }
        self._all_float32_names = {
            name
            for key, kind in self._all_kinds.items()
            for name, number, _ in numbers_in(str(key), self._group[key], kind)
            if _is_float32(number)
        }
        self.setting_kinds: dict[str, Any] = {}
        self._inputs: dict[str, Node] = {}
        self._int_names: set[str] = set()
        self._captured_inputs: dict[Hashable, tuple[Source, Node]] = {}
        # The rule may change a tensor in place and then read it again, so it must get the same stand-in.
        self._stand_ins: dict[str, Any] = {}

    def start_run(self) -> None:
        """Forget what an earlier run of the rule has done to the stand-ins."""
        self._stand_ins.clear()

    def __getitem__(self, key: str) -> Any:
        kind = self.setting_kinds[key] = self._all_kinds.get(key, SettingKind.ABSENT)
        if kind is SettingKind.ABSENT:
            raise KeyError(key)
        if key not in self._stand_ins:
            self._stand_ins[key] = self._stand_in(str(key), self._group[key], kind)
        return self._stand_ins[key]

    def __setitem__(self, key: str, value: Any = None) -> NoReturn:
        raise GroupWriteError(key)

    pop = setdefault = __setitem__

    def __iter__(self) -> Iterator[str]:
        raise Unfusable("goes through all of the group's entries")

    def __len__(self) -> int:
        return len([*iter(self)])

    def _stand_in(self, name: str, value: Any, kind: Any) -> Any:
        if kind is SettingKind.OTHER:
            raise Unfusable(f"reads the group's {name}, which is a {type(value).__name__}")
        if isinstance(kind, tuple):
            items = enumerate(zip(value, kind))
            return _TracedSequence(self._stand_in(f"{name}[{index}]", *item) for index, item in items)
        if not _is_input(kind):
            return kind
        node = self._inputs.setdefault(name, self._tracer.graph.input(("group", name), Level.STEP))
        if type(value) is int:
            self._int_names.add(name)
        if kind is SettingKind.NUMBER:
            return self._python_number(node, value)
        return self._tracer.traced(node, torch.float32 if name in self._all_float32_names else torch.float64)

    def captured_input(self, source: Source) -> Traced:
        """Return a stand-in for a number from outside the rule, which each step reads like a setting."""
        node = self._tracer.graph.input(("captured", len(self._captured_inputs)), Level.STEP)
        _, node = self._captured_inputs.setdefault(source_key(source), (source, node))
        return self._python_number(node, source())

    def _python_number(self, node: Node, value: Any) -> Traced:
        if self._may_guard:
            self._tracer.branches.host_values[node] = float(as_scalar("a setting", value))
        return self._tracer.traced(node, float)

    # The methods below report what the finished trace has read.

    def number_kinds(self) -> dict[str, SettingKind]:
        """Return the name and the kind of each of the group's numbers that is an input of the graph."""
        return {
            name: number_kind
            for key, kind in self.setting_kinds.items()
            for name, _, number_kind in numbers_in(str(key), self._group.get(key), kind)
            if name in self._inputs
        }

    def float32_names(self) -> set[str]:
        """Return the names of the numbers that are float32 tensors, and so are compared in float32."""
        return self._all_float32_names & self.number_kinds().keys()

    def captured_sources(self) -> list[Source]:
        return [source for source, _ in self._captured_inputs.values()]

    def input_nodes(self) -> list[Node]:
        """Return the graph's inputs in the order of `GroupNumbers`."""
        captured = [node for _, node in self._captured_inputs.values()]
        return [self._inputs[name] for name in self.number_kinds()] + captured

    def guarded_conditions(self) -> Formula:
        """Return a formula of the numbers, whose outputs are all true if the rule takes the same branches."""
        graph, outcomes = self._tracer.graph, self._tracer.branches.guards
        conditions = [node if outcome else graph("not", node) for node, outcome in outcomes.items()]
        return make_formula(self.input_nodes(), conditions)

    def make_reader(self) -> _Reader:
        """Return a function that reads the numbers of a group, or gives None if a kind has changed."""
        kinds, number_kinds, float32_names = self.setting_kinds, self.number_kinds(), self.float32_names()
        has_tensors = not set(number_kinds.values()) <= {SettingKind.NUMBER}

        def read_any_group(group: Group) -> GroupNumbers | None:
            numbers: dict[str, Any] = {}
            for key, kind in kinds.items():
                value = group.get(key, SettingKind.ABSENT)
                if key != "params" and not is_same(setting_kind(value), kind):
                    return None
                numbers |= {name: number for name, number, _ in numbers_in(str(key), value, kind)}
            if has_tensors and {name for name in number_kinds if _is_float32(numbers[name])} != float32_names:
                return None
            return tuple([checked_number(name, numbers[name]) for name in number_kinds])

        if has_tensors or not all(map(_suits_fast_reader, kinds.values())):
            return read_any_group
        return _generate_fast_reader(kinds, self._int_names, read_any_group)


def _suits_fast_reader(kind: Any) -> bool:
    return set(kind) <= {SettingKind.NUMBER} if isinstance(kind, tuple) else kind is not SettingKind.OTHER


def _generate_fast_reader(kinds: dict[str, Any], int_names: set[str], fallback: _Reader) -> _Reader:
    """Generate straight-line code that reads a group of valid floats, and leaves any other to `fallback`.

    A step reads every group, and there may be thousands. The settings in `int_names` were ints in the trace
    and are likely to stay so, so the code converts them.
    """
    lines, tests, numbers, scope = [], [], [], {}
    for index, (key, kind) in enumerate(kinds.items()):
        scope[f"key{index}"], scope[f"kind{index}"] = key, kind
        if isinstance(kind, tuple):
            items = [f"x{index}_{position}" for position in range(len(kind))]
            lines.append(f"[{', '.join(items)}] = group[key{index}]")
            numbers += items
        elif kind is SettingKind.NUMBER:
            lines.append(f"x{index} = group[key{index}]")
            lines += [f"if type(x{index}) is int: x{index} += 0.0"] if key in int_names else []
            numbers.append(f"x{index}")
            tests += [f"0.0 <= x{index} <= 1.0"] if key == "ema_decay" else []
        else:
            tests.append(f"group.get(key{index}, absent) is kind{index}")
    if numbers:
        are_floats = " is ".join(f"type({number})" for number in numbers) + " is float"
        are_in_range = " + ".join(f"abs({number})" for number in numbers) + f" <= {_MAX_RATE}"
        tests[:0] = are_floats, are_in_range
    lines.append(f"if {' and '.join(tests) or True}: return ({''.join(f'{number}, ' for number in numbers)})")
    lines = ["try:", *(f"    {line}" for line in lines), "except Exception: pass", "return fallback(group)"]
    reader: _Reader = compile_function("group", lines, absent=SettingKind.ABSENT, fallback=fallback, **scope)
    return reader
