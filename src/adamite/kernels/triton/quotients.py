"""Finds the quotients of a rule that may be approximate, because a 16-bit weight rounds their error away.

An exact root and an exact quotient take about twenty instructions, and the approximate ones take three.
They are used only for Adam's kind of quotient, x / (scale·√square + offset), with scalars for `scale` and
`offset`. Those two numbers show whether the instructions are safe for all elements at once, which
`instructions.allows_approximation` tests. The quotient must also feed nothing but a term of the new weight.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from adamite.maths.formats.slots import PARAM
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.graph import Graph, Node, dependencies, make_formula
from adamite.maths.tracing.program import KernelBody

# A bound on the relative difference between an approximate quotient and an exact one. PTX documents 2⁻²³ for
# the root and as much for the reciprocal. A flushed square adds 2⁻²⁴. So does each of the two roundings
# here, and each of the four in the exact form.
ERROR = 11 * 2.0**-24

# The operations through which a small error stays small. A condition is always a comparison, which is not.
_LINEAR = "add", "sub", "neg", "mul", "where"


class Parts(NamedTuple):
    """The operands of dividend / (scale·√square + offset). The last two are scalars."""

    dividend: Node
    square: Node
    scale: Node
    offset: Node


def approximable(formats: Formats, body: KernelBody) -> dict[Node, Parts]:
    """Return each quotient of the update that may be approximate, with its parts."""
    # Only a 16-bit weight without a master is rounded stochastically. One that is rounded to nearest is meant
    # to follow torch's, so it stays exact too.
    if PARAM not in formats.stochastic:
        return {}
    formula, place = body.update, body.keys.index(PARAM)
    is_input = {*formula.inputs}.__contains__
    new_weight = formula.outputs[place]
    nodes = dependencies([new_weight], is_input)

    # An error in the state would add up from step to step, whatever its dtype.
    sensitive = [new for index, new in enumerate(formula.outputs) if index != place]
    holds_weight = {formula.inputs[body.width + place]}
    for node in nodes:
        if is_input(node):
            continue
        has_weight = any(operand in holds_weight for operand in node.operands)
        if node.op not in _LINEAR:
            # This covers comparisons, signs, roots and divisors, each of which can magnify an error.
            sensitive += node.operands[1:] if node.op == "div" else node.operands
        if has_weight and node.op in _LINEAR:
            holds_weight.add(node)
        # The error of a factor on the weight would be a share of the weight, however small the update is.
        if has_weight and node.op == "mul":
            sensitive += [x for x, other in (node.operands, node.operands[::-1]) if other in holds_weight]
        if has_weight and node.op == "div":
            sensitive.append(node)

    exact = {*dependencies(sensitive, is_input)}
    candidates = [node for node in nodes if node.op == "div" and node not in exact and not is_input(node)]
    return {node: parts for node in candidates if (parts := _parts_of(node))}


def _parts_of(quotient: Node) -> Parts | None:
    dividend, divisor = quotient.operands
    if not (summands := _array_and_scalar(divisor, "add")):
        return None
    product, offset = summands
    root, scale = _array_and_scalar(product, "mul") or (product, Graph().constant(1.0))
    return Parts(dividend, root.operands[0], scale, offset) if root.op == "sqrt" else None


def _array_and_scalar(node: Node, op: str) -> tuple[Node, Node] | None:
    if node.op != op:
        return None
    array, scalar = sorted(node.operands, key=lambda operand: operand.is_scalar)
    return (array, scalar) if scalar.is_scalar and not array.is_scalar else None


def approximated(formats: Formats, body: KernelBody) -> KernelBody:
    """Return a body whose update computes each `approximable` quotient with `SourceOps.divide_by_root`."""
    return _substituted(body, approximable(formats, body), lambda xp, *parts: xp.divide_by_root(*parts))


def extremes(formats: Formats, body: KernelBody) -> list[KernelBody]:
    """Return bodies whose `approximable` quotients are off by `ERROR` either way, or else only `body`."""
    quotients = {node: [node] for node in approximable(formats, body)}

    def scaled(factor: float) -> KernelBody:
        return _substituted(body, quotients, lambda xp, quotient: quotient * factor)

    return [scaled(1 - ERROR), scaled(1 + ERROR)] if quotients else [body]


def _substituted(
    body: KernelBody, operands: Mapping[Node, Sequence[Node]], compute: Callable[..., Any]
) -> KernelBody:
    """Return a body whose update has `compute(xp, *operands[node])` in place of each of these nodes."""

    def call(xp: Any, inputs: Sequence[Any]) -> tuple[Any, ...]:
        # Each node becomes one more input. The formulas overlap, but `SourceOps` writes no line twice.
        nodes, values = [*body.update.inputs], [*inputs]
        for node, own_operands in operands.items():
            values.append(compute(xp, *make_formula(nodes, own_operands).call(xp, values)))
            nodes.append(node)
        return make_formula(nodes, body.update.outputs).call(xp, values)

    return body._replace(update=replace(body.update, call=call)) if operands else body
