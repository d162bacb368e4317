"""The expression graph that a trace records, and the Python functions that are generated from its nodes.

A generated function, a `Formula`, is written against `xp`, a namespace of elementwise operations. Depending
on `xp`, the same formula computes with floats or tensors, emits LLVM instructions, or writes Triton source.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from functools import reduce
from operator import attrgetter, or_
from typing import Any


class Unfusable(Exception):
    """The rule does something that no graph can hold. Its text completes "the rule ..."."""


class Level(IntEnum):
    """How often a value has to be computed. A node has the highest level of its operands."""

    CONSTANT = 0
    STEP = 1
    # Once for each tensor, because it depends on the tensor's size or on a sum over it.
    TENSOR = 2
    ELEMENT = 3


class Axes(IntFlag):
    """Along which of its last two dimensions an array varies. A parameter is taken for a stack of matrices.

    The mean of each row has only `ROWS`, and a value for each matrix has neither.
    """

    NONE = 0
    ROWS = 1
    COLUMNS = 2
    BOTH = 3

    def shape_for(self, param_shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape in which an array with these axes broadcasts against the parameter."""
        *stack, rows, columns = param_shape
        return *stack, rows if Axes.ROWS in self else 1, columns if Axes.COLUMNS in self else 1


# The operations that take one axis away. A node's `value` is that axis.
REDUCTIONS = "sum_over", "mean_over"

# The Python source of each operation.
OPERATIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-{}",
    "abs": "abs({})",
    "gt": "{} > {}",
    "ge": "{} >= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "{} ^ True",
    "where": "xp.where({}, {}, {})",
    "number": "xp.number({})",
    "maximum": "xp.maximum({}, {})",
    "minimum": "xp.minimum({}, {})",
    "sqrt": "xp.sqrt({})",
    "pow": "xp.power({}, {})",
    "sign": "xp.number({0} > 0.0) - xp.number({0} < 0.0)",
    # The operands are the start, the end, the weight, whether the start is the nearer of the two, and the
    # weight as measured from the nearer one.
    "lerp": "xp.where({3}, {0}, {1}) + {4} * ({1} - {0})",
    # The rest are for scalars only.
    "reciprocal": "xp.reciprocal({})",
    "exp": "xp.exp({})",
    "log": "xp.log({})",
    "floor": "xp.floor({})",
    "remainder": "xp.remainder({}, {})",
    # Rounds to float32.
    "single": "xp.single({})",
    # Gives a value a node of its own, which equal values do not share.
    "copy": "{}",
}
_LOGICAL_OPS = {"and", "or", "xor", "not"}
_BOOL_OPS = {"gt", "ge", "eq", "ne", *_LOGICAL_OPS}


@dataclass(frozen=True, eq=False)
class Node:
    """One value in a graph. `op` is in `OPERATIONS` or `REDUCTIONS`, or is "input", "constant", "sum" or
    "row_mean".
    """

    op: str
    operands: tuple["Node", ...]
    level: Level
    is_bool: bool
    # An input's name, or a constant's value.
    value: Any
    # The order of creation, in which a node comes after its operands.
    serial: int
    axes: Axes

    @property
    def is_scalar(self) -> bool:
        return self.level < Level.ELEMENT

    @property
    def arguments(self) -> tuple["Node", ...]:
        """The operands that the caller gave, without the two that the graph derives for a `lerp`."""
        return self.operands[:3] if self.op == "lerp" else self.operands


Operand = Node | float | bool


class Graph:
    """A factory of nodes, in which the same operation on the same operands gives the same node."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}

    def input(self, name: Hashable, level: Level, is_bool: bool = False, axes: Axes = Axes.BOTH) -> Node:
        return self._node("input", (), level, is_bool, name, axes)

    def constant(self, value: Operand) -> Node:
        if isinstance(value, Node):
            return value
        is_bool = isinstance(value, bool)
        return self._node("constant", (), Level.CONSTANT, is_bool, value if is_bool else float(value))

    def number(self, x: Operand) -> Node:
        """Convert `x` to a number if it is a bool."""
        node = self.constant(x)
        if node.op == "constant":
            return self.constant(float(node.value))
        return self._node("number", (node,), node.level) if node.is_bool else node

    def truth(self, x: Operand) -> Node:
        """Convert `x` to a bool if it is a number."""
        node = self.constant(x)
        return node if node.is_bool else self("ne", node, 0.0)

    def sum(self, term: Node) -> Node:
        return self._node("sum", (self.number(term),), Level.TENSOR)

    def reduction(self, op: str, term: Node, axis: Axes, kept: Axes) -> Node:
        """Apply one of `REDUCTIONS`. The result has the `kept` axes even if `term` lacks them."""
        axes = (term.axes | kept) & ~axis
        return self._node(op, (self.number(term),), Level.ELEMENT, value=axis, axes=axes)

    def broadcast(self, x: Node, like: Node) -> Node:
        """Return `x` as an elementwise node. A scalar is made to depend on the array `like`."""
        return self("where", self("eq", like, like), x, x) if x.is_scalar else x

    def __call__(self, op: str, *arguments: Operand) -> Node:
        """Apply an operation, with bools and numbers converted to what it takes."""
        if op == "where":
            condition, *branches = map(self.constant, arguments)
            is_bool = all(branch.is_bool for branch in branches)
            operands = self.truth(condition), *(branches if is_bool else map(self.number, branches))
        elif op in _LOGICAL_OPS:
            # Arrays go first, since only a kernel's value knows how to combine itself with a Python bool.
            is_bool, operands = True, (*sorted(map(self.truth, arguments), key=attrgetter("is_scalar")),)
        else:
            is_bool, operands = op in _BOOL_OPS, (*map(self.number, arguments),)
        level = max(operand.level for operand in operands)
        return self._simplify(op, level, *operands) or self._node(op, operands, level, is_bool)

    def _simplify(self, op: str, level: Level, x: Node, *others: Node) -> Node | None:
        """Return a simpler or faster form of the operation, or None if there is none."""
        y = others[0] if others else x
        if op == "number":
            return x
        if op == "where" and x.op == "constant":
            return others[0 if x.value else 1]
        if op == "mul" and (_equals(x, 1) or _equals(y, 1)):
            return y if _equals(x, 1) else x
        # A divisor that depends on a sum is left alone: it may be so small that its reciprocal overflows.
        if op == "div" and y.level <= Level.STEP and not x.is_scalar:
            return self("mul", x, self("reciprocal", y))
        if op == "ne" and _equals(y, 0) and (x.op == "constant" or _is_inverse_power(x)):
            return self.constant(x.op != "constant" or x.value != 0)
        if op == "pow" and y.op == "constant":
            return self._simplify_power(x, y.value)
        if op == "lerp":
            # Interpolate from the nearer end, since cancellation loses precision from the far one.
            weight = others[1]
            near = self("gt", 0.5, self("abs", weight))
            factor = self("where", near, weight, self("sub", weight, 1.0))
            return self._node("lerp", (x, y, weight, near, factor), level)
        return None

    def _simplify_power(self, x: Node, exponent: float) -> Node | None:
        if exponent in (-2, -1, -0.5) and not x.is_scalar:
            return self("div", 1.0, self("pow", x, -exponent))
        if exponent in (2, 3, 4):
            return self("mul", self("pow", x, exponent - 1), x)
        return self("sqrt", x) if exponent == 0.5 else x if exponent == 1 else None

    def _node(
        self,
        op: str,
        operands: tuple[Node, ...],
        level: Level,
        is_bool: bool = False,
        value: Any = None,
        axes: Axes | None = None,
    ) -> Node:
        if level is not Level.ELEMENT:
            axes = Axes.NONE
        elif axes is None:
            axes = reduce(or_, [operand.axes for operand in operands])
        key = op, operands, repr(value)  # The repr tells 0.0 from −0.0 and from False.
        return self._nodes.setdefault(key, Node(op, operands, level, is_bool, value, len(self._nodes), axes))


def _equals(node: Node, value: float) -> bool:
    return node.op == "constant" and node.value == value


def _is_inverse_power(node: Node) -> bool:
    """Tell whether the node is 1/√x for a per-step scalar x, as in a bias correction. That is never zero."""
    return node.op == "pow" and node.level is Level.STEP and _equals(node.operands[1], -0.5)


def dependencies(
    outputs: Iterable[Node], is_given: Callable[[Node], bool] = lambda node: False
) -> list[Node]:
    """Return the outputs and all that they are computed from, in topological order.

    The search does not go on to the operands of a node that `is_given`.
    """
    visited, pending = set(), list(outputs)
    while pending:
        if (node := pending.pop()) not in visited:
            visited.add(node)
            pending += () if is_given(node) else node.operands
    return sorted(visited, key=attrgetter("serial"))


@dataclass(frozen=True)
class Formula:
    """A generated function from some nodes to others. `call(xp, inputs)` returns a tuple of the outputs.

    Formulas that compute the same in the same way are equal. The source contains no text of a user's.
    """

    source: str
    call: Callable[[Any, Sequence[Any]], tuple[Any, ...]] = field(compare=False)
    inputs: Sequence[Node] = field(compare=False)
    outputs: Sequence[Node] = field(compare=False)


def make_formula(inputs: Sequence[Node], outputs: Sequence[Node]) -> Formula:
    names = {node: f"x{index}" for index, node in enumerate(inputs)}
    lines = [f"[{', '.join(f'x{index}' for index in range(len(inputs)))}] = inputs"]
    for node in dependencies(outputs, names.__contains__):
        if node.op == "constant":
            names.setdefault(node, f"({node.value!r})")
        elif node not in names:
            names[node] = f"y{len(lines)}"
            lines.append(f"{names[node]} = {OPERATIONS[node.op].format(*map(names.get, node.operands))}")
    lines.append(f"return ({''.join(f'{names[node]}, ' for node in outputs)})")
    return Formula("\n".join(lines), compile_function("xp, inputs", lines), inputs, outputs)


def compile_function(parameters: str, lines: Collection[str], **names: object) -> Any:
    """Compile a function whose body is `lines`, and whose globals are `names`."""
    scope: dict[str, Any] = {"__name__": __name__, "inf": float("inf"), "nan": float("nan"), **names}
    source = f"def generated({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    exec(compile(source, "<adamite>", "exec"), scope)
    return scope["generated"]
