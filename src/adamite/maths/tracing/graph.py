"""A rule as an expression graph, and parts of that graph as Python functions."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter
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


# Each operation as Python. `xp` has the functions, for whatever kind of value the operands are.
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
    # The operands are the start, the end, the weight, whether the start is nearer, and the factor from there.
    "lerp": "xp.where({3}, {0}, {1}) + {4} * ({1} - {0})",
    # The rest are for scalars only.
    "reciprocal": "xp.reciprocal({})",
    "exp": "xp.exp({})",
    "log": "xp.log({})",
    "floor": "xp.floor({})",
    "remainder": "xp.remainder({}, {})",
    "single": "xp.single({})",
    # A node of its own for a value that something else may share.
    "copy": "{}",
}
_LOGIC = {"and", "or", "xor", "not"}
_GIVE_BOOLS = {"gt", "ge", "eq", "ne", *_LOGIC}


@dataclass(frozen=True, eq=False)
class Node:
    """`op` is one of the `OPERATIONS`, or else "input", "constant", "sum" or "row_mean"."""

    op: str
    operands: tuple["Node", ...]
    level: Level
    is_bool: bool
    # An input's name, or a constant's value.
    value: Any
    # A node comes after its operands in this order.
    serial: int

    @property
    def is_scalar(self) -> bool:
        return self.level < Level.ELEMENT

    @property
    def arguments(self) -> tuple["Node", ...]:
        """The operands that it was made from. A `lerp` works out two more."""
        return self.operands[:3] if self.op == "lerp" else self.operands


Operand = Node | float | bool


class Graph:
    """Makes nodes. The same operation on the same operands gives the same node."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}

    def input(self, name: Hashable, level: Level, is_bool: bool = False) -> Node:
        return self._node("input", (), level, is_bool, name)

    def constant(self, value: Operand) -> Node:
        if isinstance(value, Node):
            return value
        is_bool = isinstance(value, bool)
        return self._node("constant", (), Level.CONSTANT, is_bool, value if is_bool else float(value))

    def number(self, x: Operand) -> Node:
        node = self.constant(x)
        if node.op == "constant":
            return self.constant(float(node.value))
        return self._node("number", (node,), node.level) if node.is_bool else node

    def truth(self, x: Operand) -> Node:
        node = self.constant(x)
        return node if node.is_bool else self("ne", node, 0.0)

    def sum(self, term: Node) -> Node:
        return self._node("sum", (self.number(term),), Level.TENSOR)

    def spread(self, x: Node, model: Node) -> Node:
        """`x` as a value for each element of `model`."""
        return self("where", self("eq", model, model), x, x) if x.is_scalar else x

    def __call__(self, op: str, *given: Operand) -> Node:
        """Apply an operation, with bools and numbers converted to what it takes."""
        if op == "where":
            condition, *branches = map(self.constant, given)
            is_bool = all(branch.is_bool for branch in branches)
            operands = self.truth(condition), *(branches if is_bool else map(self.number, branches))
        elif op in _LOGIC:
            # Only a value of the kernel knows how to combine itself with a Python bool.
            is_bool, operands = True, (*sorted(map(self.truth, given), key=attrgetter("is_scalar")),)
        else:
            is_bool, operands = op in _GIVE_BOOLS, (*map(self.number, given),)
        level = max(operand.level for operand in operands)
        return self._rewritten(op, level, *operands) or self._node(op, operands, level, is_bool)

    def _rewritten(self, op: str, level: Level, x: Node, *others: Node) -> Node | None:
        """The operation in simpler or quicker terms, if there are any."""
        y = others[0] if others else x
        if op == "number":
            return x
        if op == "where" and x.op == "constant":
            return others[0 if x.value else 1]
        if op == "mul" and (_is(x, 1) or _is(y, 1)):
            return y if _is(x, 1) else x
        # Not for a sum, which may be so small that its reciprocal overflows float32.
        if op == "div" and y.level <= Level.STEP and not x.is_scalar:
            return self("mul", x, self("reciprocal", y))
        if op == "ne" and _is(y, 0) and (x.op == "constant" or _is_inverse_power(x)):
            return self.constant(x.op != "constant" or x.value != 0)
        if op == "pow" and y.op == "constant":
            return self._power(x, y.value)
        if op == "lerp":
            # Interpolate from the nearer end: from the far one, the sum cancels.
            weight = others[1]
            near = self("gt", 0.5, self("abs", weight))
            factor = self("where", near, weight, self("sub", weight, 1.0))
            return self._node("lerp", (x, y, weight, near, factor), level)
        return None

    def _power(self, x: Node, exponent: float) -> Node | None:
        if exponent in (-2, -1, -0.5) and not x.is_scalar:
            return self("div", 1.0, self("pow", x, -exponent))
        if exponent in (2, 3, 4):
            return self("mul", self("pow", x, exponent - 1), x)
        return self("sqrt", x) if exponent == 0.5 else x if exponent == 1 else None

    def _node(
        self, op: str, operands: tuple[Node, ...], level: Level, is_bool: bool = False, value: Any = None
    ) -> Node:
        key = op, operands, repr(value)  # Its text tells 0.0 from −0.0 and from False.
        return self._nodes.setdefault(key, Node(op, operands, level, is_bool, value, len(self._nodes)))


def _is(node: Node, value: float) -> bool:
    return node.op == "constant" and node.value == value


def _is_inverse_power(node: Node) -> bool:
    """Whether it is 1/√x for a number x of the step, as in a bias correction. That is never zero."""
    return node.op == "pow" and node.level is Level.STEP and _is(node.operands[1], -0.5)


def needed(outputs: Iterable[Node], is_given: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """The outputs and all that they are computed from, in order. What a given node needs is left out."""
    found, waiting = set(), list(outputs)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if is_given(node) else node.operands
    return sorted(found, key=attrgetter("serial"))


@dataclass(frozen=True)
class Formula:
    """Some nodes as a function of others: `formula.call(xp, inputs)` gives a tuple of the outputs.

    Formulas that compute the same in the same way are equal. Their source has none of a user's text.
    """

    source: str
    call: Callable[[Any, Sequence[Any]], tuple[Any, ...]] = field(compare=False)
    inputs: Sequence[Node] = field(compare=False)
    outputs: Sequence[Node] = field(compare=False)


def formula(inputs: Sequence[Node], outputs: Sequence[Node]) -> Formula:
    names = {node: f"x{index}" for index, node in enumerate(inputs)}
    lines = [f"[{', '.join(f'x{index}' for index in range(len(inputs)))}] = inputs"]
    for node in needed(outputs, names.__contains__):
        if node.op == "constant":
            names.setdefault(node, f"({node.value!r})")
        elif node not in names:
            names[node] = f"y{len(lines)}"
            lines.append(f"{names[node]} = {OPERATIONS[node.op].format(*map(names.get, node.operands))}")
    lines.append(f"return ({''.join(f'{names[node]}, ' for node in outputs)})")
    return Formula("\n".join(lines), function("xp, inputs", lines), inputs, outputs)


def function(parameters: str, lines: Collection[str], **names: object) -> Any:
    """A generated function, which can see `names`."""
    scope: dict[str, Any] = {"__name__": __name__, "inf": float("inf"), "nan": float("nan"), **names}
    source = f"def generated({parameters}):\n" + "".join(f"    {line}\n" for line in lines)
    exec(compile(source, "<adamite>", "exec"), scope)
    return scope["generated"]
