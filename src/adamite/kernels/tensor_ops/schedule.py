"""A formula as a sequence of torch's operators, on tensors or on lists of them.

An operator overwrites an operand that nothing needs any more, and takes neighbouring multiplications with it
as `alpha` or `value`. So AdamW comes out as the seven operators that one would write by hand.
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
    """What a schedule may assume about a column."""

    FALSE = auto()
    ONE = auto()
    # It is safe to divide by.
    MODERATE = auto()
    SMALL = auto()
    # It cannot be an `alpha` or a `value`. torch would read a tensor back, and refuses an overflow.
    TENSOR_OR_LARGE = auto()


def kind_of(x: Any) -> Kind:
    if isinstance(x, Tensor) or abs(x) > 1e6:
        return Kind.TENSOR_OR_LARGE
    if x is False or x == 1:
        return Kind.ONE if x else Kind.FALSE
    return Kind.MODERATE if abs(x) > 1e-6 else Kind.SMALL


class Schedule(NamedTuple):
    # Gives the scalar operands, from a row of the table.
    operands: Formula
    # Which of them is all that an in-place sum or product takes.
    is_whole: tuple[bool, ...]
    # The indices of the scalar operands that an array is divided by.
    divisors: tuple[int, ...]
    # `run(ops, dtype, operands, *arrays, grad)`. An update writes the arrays; any other returns its results.
    run: Callable[..., Any]


class _Step(NamedTuple):
    """Operands are scalar nodes, or whatever stands for an array."""

    result: Hashable
    op: str
    operands: tuple[Hashable, ...]
    keyword: tuple[str, Node] | None
    order: int


def _where(dtype: torch.dtype, condition: Any, if_true: Any, if_false: Any) -> Any:
    if not isinstance(condition, Tensor):  # Dropping a branch has made a scalar of it.
        condition = (if_true if isinstance(if_true, Tensor) else if_false).new_full(
            (), condition, dtype=torch.bool
        )
    if not isinstance(if_true, Tensor) and not isinstance(if_false, Tensor):
        if_true = torch.full_like(
            condition, if_true, dtype=torch.bool if isinstance(if_true, bool) else dtype
        )
    return torch.where(condition, if_true, if_false)


# What torch has no foreach operator for. The first two take the compute dtype first.
_ONE_BY_ONE: dict[str, Callable[..., Any]] = {
    "where": _where,
    "number": lambda dtype, x: x.to(dtype),
    "rpow": lambda x, base: base**x,
    "not": operator.invert,
    **{op: getattr(operator, f"__{op}__") for op in ("gt", "ge", "eq", "ne", "and", "or", "xor")},
}
_TORCH_NAMES = {"maximum": "clamp_min", "minimum": "clamp_max"}


@functools.lru_cache(maxsize=1024)
def schedule(source: Formula, kinds: tuple[Kind, ...], is_update: bool) -> Schedule:
    """`source` takes a column for each of the `kinds`, then the arrays, the gradient and one unused input."""
    g = Graph()
    columns = [g.input(i, Level.TENSOR, node.is_bool) for i, node in enumerate(source.inputs[: len(kinds)])]
    *arrays, grad = [g.input(i, Level.ELEMENT) for i in range(len(kinds), len(source.inputs) - 1)]
    known = [
        g.constant(kind is Kind.ONE if x.is_bool else 1.0) if kind in (Kind.FALSE, Kind.ONE) else x
        for x, kind in zip(columns, kinds)
    ]
    # Building the graph again with these drops the branches not taken and the factors of 1.
    new = dict(zip(source.inputs, (*known, *arrays, grad)))
    for node in dependencies(source.outputs, new.__contains__):
        if node not in new:
            new[node] = g(node.op, *[new[x] for x in node.arguments])
    outputs = [g.broadcast(new[node], grad) for node in source.outputs]

    steps = _Lowering(g, outputs, dict(zip(columns, kinds))).steps()
    lines, operands, is_whole = _written(steps, arrays, grad, outputs, is_update)
    parameters = ", ".join(["ops, dtype, k", *(f"a{index}" for index in range(len(arrays))), "grad"])
    run = compile_function(parameters, lines, one_by_one=_ONE_BY_ONE)
    divided_by = {step.operands[1] for step in steps if step.op == "div"}
    divisors = tuple(i for i, x in enumerate(operands) if x in divided_by)
    return Schedule(make_formula(columns, operands), is_whole, divisors, run)


class _Lowering:
    """Chooses the operators."""

    def __init__(self, g: Graph, outputs: list[Node], kinds: dict[Node, Kind]) -> None:
        self._g, self._outputs, self._kinds, self._one = g, outputs, kinds, g.constant(1.0)
        self._uses, waiting = Counter(outputs), list(set(outputs))
        while waiting:
            for operand in waiting.pop().arguments:
                waiting += [] if self._uses[operand] or operand.is_scalar else [operand]
                self._uses[operand] += 1
        self._steps: dict[Hashable, _Step] = {}

    def steps(self) -> list[_Step]:
        """In the order of the rule's lines, which usually read an old value before they replace it."""
        waiting: list[Any] = [*self._outputs]
        while waiting:
            node = waiting.pop()
            if isinstance(node, Node) and not (node.is_scalar or node.op == "input" or node in self._steps):
                self._order, count = node.serial, len(self._steps)
                self._lower(node)
                waiting += [x for step in [*self._steps.values()][count:] for x in step.operands]
        return sorted(self._steps.values(), key=operator.attrgetter("order"))

    def _emit(self, op: str, *operands: Hashable, keyword: Any = None, result: Hashable = None) -> Hashable:
        result = object() if result is None else result
        self._steps[result] = _Step(result, op, operands, keyword, self._order)
        return result

    def _lower(self, node: Node) -> None:
        op, (x, *rest), g = node.op, node.arguments, self._g
        y = rest[0] if rest else x
        if op in ("add", "mul", "maximum", "minimum") and x.is_scalar:
            x, y, rest = y, x, [x]
        if op in ("add", "sub") and not (x.is_scalar or y.is_scalar):
            if op == "add" and self._is_private(self._factored(y)[1]) > self._is_private(
                self._factored(x)[1]
            ):
                x, y = (x, y) if self._is_product(self._factored(y)[1]) else (y, x)
            self._add(node, x, g.constant(1.0 if op == "add" else -1.0), y)
        elif op == "sub":
            operands = (self._emit("neg", y), x) if x.is_scalar else (x, g("neg", y))
            self._emit("add", *operands, result=node)
        elif op == "div" and x.is_scalar:
            self._emit("mul", self._emit("reciprocal", y), x, result=node)
        elif op == "pow" and x.is_scalar:
            self._emit("rpow", y, x, result=node)
        elif op == "lerp" and (x.is_scalar or y.is_scalar):
            model = next(operand for operand in (x, *rest) if not operand.is_scalar)
            ends = [
                self._emit("where", self._emit("eq", model, model), z, z) if z.is_scalar else z
                for z in (x, y)
            ]
            self._emit("lerp", *ends, rest[1], result=node)
        else:
            self._emit(op, x, *rest, result=node)

    def _add(self, result: Node, base: Hashable, sign: Node, term: Node) -> None:
        g = self._g
        factor, core = self._factored(term)
        factor = g("mul", sign, factor)
        if not self._is_product(core):
            self._add_scaled("add", result, base, factor, core)
            return
        first, second = core.operands
        if core.op == "mul":
            (own, first), (other, second) = self._factored(first), self._factored(second)
            self._add_scaled("addcmul", result, base, g("mul", g("mul", factor, own), other), first, second)
            return
        divisor, denominator = self._denominator(second)
        own, first = self._factored(first)
        factor = g("mul", factor, own) if divisor is self._one else g("div", g("mul", factor, own), divisor)
        # A sum above the line would need scratch memory of its own.
        is_sum = (
            first.op == "add" and self._is_private(first) and not any(x.is_scalar for x in first.operands)
        )
        addends = first.operands if is_sum else (first,)
        for left, (own, addend) in zip(range(len(addends), 0, -1), map(self._factored, addends)):
            base = self._add_scaled(
                "addcdiv", None if left > 1 else result, base, g("mul", factor, own), addend, denominator
            )

    def _add_scaled(
        self, op: str, result: Hashable, base: Hashable, factor: Node, *terms: Hashable
    ) -> Hashable:
        if any(self._kinds.get(x) is Kind.TENSOR_OR_LARGE for x in dependencies([factor])):
            return self._emit(op, base, self._emit("mul", terms[0], factor), *terms[1:], result=result)
        keyword = None if factor is self._one else ("alpha" if op == "add" else "value", factor)
        return self._emit(op, base, *terms, keyword=keyword, result=result)

    def _denominator(self, node: Node) -> tuple[Node, Hashable]:
        """k·x + c as k and x + c/k, which saves a pass over it."""
        if node.op == "add" and self._is_private(node):
            scaled, offset = sorted(node.operands, key=operator.attrgetter("is_scalar"))
            factor, core = self._factored(scaled)
            if offset.is_scalar and self._kinds.get(factor) is Kind.MODERATE:
                return factor, self._emit("add", core, self._g("div", offset, factor))
        return self._one, node

    def _factored(self, node: Node) -> tuple[Node, Node]:
        """A scalar, and what it multiplies."""
        if node.op == "mul" and self._is_private(node):
            core, scalar = sorted(node.operands, key=operator.attrgetter("is_scalar"))
            if scalar.is_scalar:
                factor, core = self._factored(core)
                return self._g("mul", scalar, factor), core
        return self._one, node

    def _is_private(self, node: Node) -> bool:
        return self._uses[node] == 1

    def _is_product(self, node: Node) -> bool:
        """Of two arrays, or their quotient, and needed nowhere else."""
        return (
            node.op in ("mul", "div")
            and self._is_private(node)
            and not any(x.is_scalar for x in node.operands)
        )


def _written(
    steps: list[_Step], arrays: Sequence[Node], grad: Node, outputs: Sequence[Node], is_update: bool
) -> tuple[list[str], list[Node], tuple[bool, ...]]:
    """The lines of the function, its scalar operands, and which of those are whole."""
    homes: dict[Hashable, str] = {array: f"a{index}" for index, array in enumerate(arrays)}
    names: dict[Hashable, str] = {**homes, grad: "grad"}
    last_use: dict[Hashable, int] = {x: index for index, step in enumerate(steps) for x in step.operands}
    last_use |= dict.fromkeys(outputs, len(steps))
    # An array may be overwritten only on the way to its own new value.
    by_result, ends_in = {step.result: step for step in steps}, dict[Hashable, str]()
    result: Hashable
    for result, home in zip(outputs, homes.values()) if is_update else ():
        while result in by_result and result not in ends_in:
            ends_in[result], result = home, by_result[result].operands[0]

    lines: list[str] = []
    scalars: list[tuple[Node, bool]] = []

    def text(x: Any, is_whole: bool = False) -> str:
        if x in names:
            return names[x]
        scalars.append((x, is_whole))
        return f"k[{len(scalars) - 1}]"

    for index, (result, op, operands, keyword, _) in enumerate(steps):
        names[result] = f"t{index}"
        if op in _ONE_BY_ONE:
            listed = ["dtype"] * (op in ("where", "number")) + [*map(text, operands)]
            lines.append(f"t{index} = ops.each(one_by_one[{op!r}], {', '.join(listed)})")
        else:
            target = names[operands[0]]
            in_place = last_use[operands[0]] == index and (target[0] == "t" or ends_in.get(result) == target)
            listed = [text(x, in_place and op in ("add", "mul")) for x in operands]
            listed += [f"{keyword[0]}={text(keyword[1])}"] if keyword else []
            call = f"ops.{_TORCH_NAMES.get(op, op)}{'_' * in_place}({', '.join(listed)})"
            lines.append(call if in_place else f"t{index} = {call}")
            names[result] = target if in_place else names[result]
        dead = {names[x] for x in operands if x in names and last_use[x] == index} - {names[result]}
        lines += [f"del {name}" for name in sorted(dead) if name[0] == "t"]

    if not is_update:
        lines.append(f"return [{', '.join(names[x] for x in outputs)}]")
    else:
        copies = {home: names[x] for home, x in zip(homes.values(), outputs) if names[x] != home}
        # One array's new value may lie in another that is about to be overwritten.
        lines += [f"old_{name} = ops.mul({name}, 1.0)" for name in sorted(copies.keys() & copies.values())]
        lines += [f"ops.copy_({home}, {'old_' * (name in copies)}{name})" for home, name in copies.items()]
    return lines or ["pass"], [node for node, _ in scalars], tuple(is_whole for _, is_whole in scalars)
