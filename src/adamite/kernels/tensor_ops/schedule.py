"""Schedules: the elementwise part of a traced rule, as a generated function that calls torch's operators.

An operator overwrites an operand that nothing needs any more, and absorbs neighbouring multiplications as its
`alpha` or `value`. So AdamW comes out as the seven operators that one would write by hand. Here a0 is the
weight, and a1 and a2 are the moments:

    ops.lerp_(a1, grad, scalars[0])
    ops.mul_(a2, scalars[1])
    ops.addcmul_(a2, grad, grad, value=scalars[2])
    t3 = ops.sqrt(a2)
    ops.mul_(a0, scalars[3])
    ops.add_(t3, scalars[4])
    ops.addcdiv_(a0, a1, t3, value=scalars[5])

`ops` is `ONE_TENSOR` on the single-tensor path, and `foreach.LISTS` on the foreach path. Calling the traced
formula itself, with a new tensor for each result, makes a single-tensor step about ten times as slow.
"""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite.maths.tracing.graph import (
    Formula,
    Graph,
    Level,
    Node,
    compile_function,
    dependencies,
    make_formula,
)


class Kind(Enum):
    """What a schedule may assume about the value of a scalar. Other kinds get another schedule."""

    FALSE = auto()
    # It is 1 or True.
    ONE = auto()
    # It is far enough from zero to divide by.
    MODERATE = auto()
    SMALL = auto()
    # It cannot be an `alpha` or a `value`, because torch would read a tensor back, and refuses an overflow.
    TENSOR_OR_LARGE = auto()


def kind_of(scalar: Any) -> Kind:
    if isinstance(scalar, Tensor) or abs(scalar) > 1e6:
        return Kind.TENSOR_OR_LARGE
    if scalar is False or scalar == 1:
        return Kind.ONE if scalar else Kind.FALSE
    return Kind.MODERATE if abs(scalar) > 1e-6 else Kind.SMALL


class Schedule(NamedTuple):
    """A generated function that computes a formula with torch's operators, and the scalars that it takes."""

    # Computes the scalar operands from a row of scalars.
    operands: Formula
    # For each operand, whether it may be a 0-d tensor. That holds for the argument of `add_` and of `mul_`.
    may_be_tensor: tuple[bool, ...]
    # The indices of the scalar operands that an array is divided by.
    divisors: tuple[int, ...]
    # `run(ops, dtype, operands, *arrays, grad)`. An update writes the arrays. Other formulas return results.
    run: Callable[..., Any]


class OneTensorOps:
    """The `ops` with which a schedule runs on single tensors: `ops.mul_` is `Tensor.mul_`."""

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(Tensor, name))

    def each(self, operation: Callable[..., Tensor], *operands: Any) -> Any:
        """Apply an operator that has no foreach form."""
        return operation(*operands)


ONE_TENSOR = OneTensorOps()


class _Call(NamedTuple):
    """One call of an operator. A value is a node, or a bare object for an array that the graph lacks."""

    result: Hashable
    op: str
    operands: tuple[Hashable, ...]
    # The `alpha` or `value` argument, if it has one.
    keyword: tuple[str, Node] | None
    order: int


def _where(dtype: torch.dtype, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Call `torch.where` with operands of which any may be a Python scalar."""
    if not isinstance(condition, Tensor):  # Dropping a branch has made a scalar of it.
        condition = (if_true if isinstance(if_true, Tensor) else if_false).new_full(
            (), condition, dtype=torch.bool
        )
    if not isinstance(if_true, Tensor) and not isinstance(if_false, Tensor):
        if_true = torch.full_like(
            condition, if_true, dtype=torch.bool if isinstance(if_true, bool) else dtype
        )
    return torch.where(condition, if_true, if_false)


# The operations that torch has no foreach operator for. The first two take the compute dtype first.
_ONE_BY_ONE: dict[str, Callable[..., Any]] = {
    "where": _where,
    "number": lambda dtype, x: x.to(dtype),
    "rpow": lambda x, base: base**x,
    "not": operator.invert,
    **{op: getattr(operator, f"__{op}__") for op in ("gt", "ge", "eq", "ne", "and", "or", "xor")},
}
_TORCH_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}


@functools.lru_cache(maxsize=1024)
def schedule_for(source: Formula, kinds: tuple[Kind, ...], is_update: bool) -> Schedule:
    """Generate the schedule of a formula, for scalars of these kinds.

    `source` takes a scalar for each of the `kinds`, then the arrays, the gradient and one unused input.
    """
    graph = Graph()
    columns = [
        graph.input(i, Level.TENSOR, node.is_bool) for i, node in enumerate(source.inputs[: len(kinds)])
    ]
    *arrays, grad = [graph.input(i, Level.ELEMENT) for i in range(len(kinds), len(source.inputs) - 1)]
    known = [
        graph.constant(kind is Kind.ONE if column.is_bool else 1.0)
        if kind in (Kind.FALSE, Kind.ONE)
        else column
        for column, kind in zip(columns, kinds)
    ]
    # Building the graph again with these constants drops the branches not taken and the factors of 1.
    rebuilt = dict(zip(source.inputs, (*known, *arrays, grad)))
    for node in dependencies(source.outputs, rebuilt.__contains__):
        if node not in rebuilt:
            rebuilt[node] = graph(node.op, *[rebuilt[x] for x in node.arguments])
    outputs = [graph.broadcast(rebuilt[node], grad) for node in source.outputs]

    calls = _Lowering(graph, outputs, dict(zip(columns, kinds))).calls()
    lines, operands, may_be_tensor = _generate_lines(calls, arrays, grad, outputs, is_update)
    parameters = ", ".join(["ops, dtype, scalars", *(f"a{index}" for index in range(len(arrays))), "grad"])
    run = compile_function(parameters, lines, one_by_one=_ONE_BY_ONE)
    divided_by = {call.operands[1] for call in calls if call.op == "div"}
    divisors = tuple(i for i, x in enumerate(operands) if x in divided_by)
    return Schedule(make_formula(columns, operands), may_be_tensor, divisors, run)


class _Lowering:
    """Chooses the operators for the nodes of a graph.

    A node is absorbed into the operator that uses it, such as a product into `addcmul`, only if nothing else
    uses it.
    """

    def __init__(self, graph: Graph, outputs: list[Node], kinds: dict[Node, Kind]) -> None:
        self._graph, self._outputs, self._kinds, self._one = graph, outputs, kinds, graph.constant(1.0)
        self._uses, waiting = Counter(outputs), list(set(outputs))
        while waiting:
            for operand in waiting.pop().arguments:
                waiting += [] if self._uses[operand] or operand.is_scalar else [operand]
                self._uses[operand] += 1
        self._calls: dict[Hashable, _Call] = {}

    def calls(self) -> list[_Call]:
        """List the calls in the order of the rule's lines, which usually read a value before replacing it."""
        waiting: list[Any] = [*self._outputs]
        while waiting:
            node = waiting.pop()
            if isinstance(node, Node) and not (node.is_scalar or node.op == "input" or node in self._calls):
                self._order, count = node.serial, len(self._calls)
                self._lower(node)
                waiting += [x for call in [*self._calls.values()][count:] for x in call.operands]
        return sorted(self._calls.values(), key=operator.attrgetter("order"))

    def _emit(self, op: str, *operands: Hashable, keyword: Any = None, result: Hashable = None) -> Hashable:
        result = object() if result is None else result
        self._calls[result] = _Call(result, op, operands, keyword, self._order)
        return result

    def _lower(self, node: Node) -> None:
        """Emit the calls for one node. torch's operators need an array as their first operand."""
        op, (x, *rest), graph = node.op, node.arguments, self._graph
        y = rest[0] if rest else x
        if op in ("add", "mul", "maximum", "minimum") and x.is_scalar:
            x, y, rest = y, x, [x]
        if op in ("add", "sub") and not (x.is_scalar or y.is_scalar):
            if op == "add" and self._should_go_first(y, x):
                x, y = y, x
            self._add(node, x, graph.constant(1.0 if op == "add" else -1.0), y)
        elif op == "sub":
            operands = (self._emit("neg", y), x) if x.is_scalar else (x, graph("neg", y))
            self._emit("add", *operands, result=node)
        elif op == "div" and x.is_scalar:
            self._emit("mul", self._emit("reciprocal", y), x, result=node)
        elif op == "pow" and x.is_scalar:
            self._emit("rpow", y, x, result=node)
        elif op == "lerp" and (x.is_scalar or y.is_scalar):
            # Both ends have to be arrays, so a scalar is broadcast by a `where` that gives it either way.
            array = next(operand for operand in (x, *rest) if not operand.is_scalar)
            ends = [
                self._emit("where", self._emit("eq", array, array), end, end) if end.is_scalar else end
                for end in (x, y)
            ]
            self._emit("lerp", *ends, rest[1], result=node)
        else:
            self._emit(op, x, *rest, result=node)

    def _should_go_first(self, addend: Node, other: Node) -> bool:
        """Tell whether only this addend could be overwritten, and is no product that could be absorbed."""
        (_, core), (_, other_core) = self._split_factor(addend), self._split_factor(other)
        return self._is_used_once(core) and not self._is_used_once(other_core) and not self._is_product(core)

    def _add(self, result: Node, base: Hashable, sign: Node, term: Node) -> None:
        """Emit base + sign·term as `add`, `addcmul` or `addcdiv`, with all scalar factors in the keyword."""
        graph = self._graph
        factor, core = self._split_factor(term)
        factor = graph("mul", sign, factor)
        if not self._is_product(core):
            self._add_scaled("add", result, base, factor, core)
            return
        first, second = core.operands
        if core.op == "mul":
            first_factor, first = self._split_factor(first)
            second_factor, second = self._split_factor(second)
            factor = graph("mul", graph("mul", factor, first_factor), second_factor)
            self._add_scaled("addcmul", result, base, factor, first, second)
            return
        divisor, denominator = self._split_denominator(second)
        first_factor, first = self._split_factor(first)
        factor = graph("mul", factor, first_factor)
        if divisor is not self._one:
            factor = graph("div", factor, divisor)
        # A sum in the numerator would need scratch memory of its own, so each addend gets an `addcdiv`.
        is_sum = (
            first.op == "add" and self._is_used_once(first) and not any(x.is_scalar for x in first.operands)
        )
        addends = first.operands if is_sum else (first,)
        for count, (addend_factor, addend) in enumerate(map(self._split_factor, addends), 1):
            total, value = result if count == len(addends) else None, graph("mul", factor, addend_factor)
            base = self._add_scaled("addcdiv", total, base, value, addend, denominator)

    def _add_scaled(
        self, op: str, result: Hashable, base: Hashable, factor: Node, *terms: Hashable
    ) -> Hashable:
        """Emit `op` with `factor` as its keyword, or after a `mul` if the factor cannot be a keyword."""
        if any(self._kinds.get(x) is Kind.TENSOR_OR_LARGE for x in dependencies([factor])):
            return self._emit(op, base, self._emit("mul", terms[0], factor), *terms[1:], result=result)
        keyword = None if factor is self._one else ("alpha" if op == "add" else "value", factor)
        return self._emit(op, base, *terms, keyword=keyword, result=result)

    def _split_denominator(self, node: Node) -> tuple[Node, Hashable]:
        """Split a denominator k·x + c into k and x + c/k, which saves a pass over x."""
        if node.op == "add" and self._is_used_once(node):
            scaled, offset = sorted(node.operands, key=operator.attrgetter("is_scalar"))
            factor, core = self._split_factor(scaled)
            if offset.is_scalar and self._kinds.get(factor) is Kind.MODERATE:
                return factor, self._emit("add", core, self._graph("div", offset, factor))
        return self._one, node

    def _split_factor(self, node: Node) -> tuple[Node, Node]:
        """Split a node into a scalar factor, which may be 1, and the array that it multiplies."""
        if node.op == "mul" and self._is_used_once(node):
            core, scalar = sorted(node.operands, key=operator.attrgetter("is_scalar"))
            if scalar.is_scalar:
                factor, core = self._split_factor(core)
                return self._graph("mul", scalar, factor), core
        return self._one, node

    def _is_used_once(self, node: Node) -> bool:
        return self._uses[node] == 1

    def _is_product(self, node: Node) -> bool:
        """Tell whether a node is a product or quotient of two arrays, and is used only once."""
        return (
            node.op in ("mul", "div")
            and self._is_used_once(node)
            and not any(x.is_scalar for x in node.operands)
        )


def _generate_lines(
    calls: list[_Call], arrays: Sequence[Node], grad: Node, outputs: Sequence[Node], is_update: bool
) -> tuple[list[str], list[Node], tuple[bool, ...]]:
    """Give each value a variable, and return the schedule's lines, its operands and `may_be_tensor`.

    The arrays are called a0, a1 and so on. Temporaries start with "t", and are deleted after their last use.
    """
    array_names: dict[Hashable, str] = {array: f"a{index}" for index, array in enumerate(arrays)}
    names: dict[Hashable, str] = {**array_names, grad: "grad"}
    last_use: dict[Hashable, int] = {x: index for index, call in enumerate(calls) for x in call.operands}
    last_use |= dict.fromkeys(outputs, len(calls))
    # An array may be overwritten only on the way to its own new value. `ends_in` names that array for each
    # value on such a way.
    by_result, ends_in = {call.result: call for call in calls}, dict[Hashable, str]()
    result: Hashable
    for result, home in zip(outputs, array_names.values()) if is_update else ():
        while result in by_result and result not in ends_in:
            ends_in[result], result = home, by_result[result].operands[0]

    lines: list[str] = []
    scalars: list[tuple[Node, bool]] = []

    def text(value: Any, may_be_tensor: bool = False) -> str:
        if value in names:
            return names[value]
        scalars.append((value, may_be_tensor))
        return f"scalars[{len(scalars) - 1}]"

    for index, (result, op, operands, keyword, _) in enumerate(calls):
        names[result] = f"t{index}"
        if op in _ONE_BY_ONE:
            arguments = ["dtype"] * (op in ("where", "number")) + [*map(text, operands)]
            lines.append(f"t{index} = ops.each(one_by_one[{op!r}], {', '.join(arguments)})")
        else:
            target = names[operands[0]]
            in_place = last_use[operands[0]] == index and (target[0] == "t" or ends_in.get(result) == target)
            arguments = [text(x, in_place and op in ("add", "mul")) for x in operands]
            arguments += [f"{keyword[0]}={text(keyword[1])}"] if keyword else []
            line = f"ops.{_TORCH_NAMES.get(op, op)}{'_' * in_place}({', '.join(arguments)})"
            lines.append(line if in_place else f"t{index} = {line}")
            names[result] = target if in_place else names[result]
        dead = {names[x] for x in operands if x in names and last_use[x] == index} - {names[result]}
        lines += [f"del {name}" for name in sorted(dead) if name[0] == "t"]

    if not is_update:
        lines.append(f"return [{', '.join(names[x] for x in outputs)}]")
    else:
        copies = {home: names[x] for home, x in zip(array_names.values(), outputs) if names[x] != home}
        # One array's new value may lie in another that is about to be overwritten.
        lines += [f"old_{name} = ops.mul({name}, 1.0)" for name in sorted(copies.keys() & copies.values())]
        lines += [f"ops.copy_({home}, {'old_' * (name in copies)}{name})" for home, name in copies.items()]
    return lines or ["pass"], [node for node, _ in scalars], tuple(flag for _, flag in scalars)
