"""Orders the work of a rule that has values for rows or columns.

Such a value is computed once, kept in scratch memory, and then read like one more array of the state. A
`Sweep` is one loop that computes some of them: over the elements, the rows, the columns or the matrices.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adamite.maths.tracing.graph import REDUCTIONS, Axes, Formula, Graph, Level, Node, make_formula

# The keys of scratch memory start with this, which keeps them apart from those of a user's rule.
SCRATCH = "\0scratch "


class Target(NamedTuple):
    """Where a sweep puts one output of its formula."""

    key: str
    # One of `REDUCTIONS` and the axis that it takes away, unless the output is stored as it is.
    reduction: str | None = None
    axis: Axes = Axes.NONE


class Sweep(NamedTuple):
    """One loop over `axes`. Its formula has the inputs of the other formulas in a `KernelBody`."""

    axes: Axes
    formula: Formula
    targets: tuple[Target, ...]
    # How many stages of sums over the whole tensor come before it. None puts it after the update.
    stage: int | None


def kept_nodes(uses: Sequence[tuple[Node, Axes]]) -> dict[Node, int]:
    """Find the nodes that need scratch memory, given each output with the axes of the loop that needs it.

    These are the reductions, and whatever a loop would otherwise compute again along an axis. Each comes with
    the number of sweeps that have to come before its own.
    """
    ranks: dict[Node, int] = {}
    waits: dict[tuple[Node, Axes], int] = {}

    def sweeps_before(node: Node, axes: Axes) -> int:
        if node.is_scalar or node.op == "input":
            return 0
        # Scratch memory holds floats, so a mask is computed where it is used.
        if node.op in REDUCTIONS or (node.axes != axes and not node.is_bool):
            if node not in ranks:
                ranks[node] = before_operands(node, _loop_axes(node))
            return ranks[node] + 1
        return before_operands(node, axes)

    def before_operands(node: Node, axes: Axes) -> int:
        if (node, axes) not in waits:
            waits[node, axes] = max(sweeps_before(operand, axes) for operand in node.operands)
        return waits[node, axes]

    for node, axes in uses:
        sweeps_before(node, axes)
    return ranks


def sweeps_for(
    inputs: Sequence[Node],
    keys: Mapping[Node, str],
    order: Mapping[Node, tuple[int, int]],
    new_state: Mapping[Node, Node],
) -> tuple[Sweep, ...]:
    """Return all sweeps in their order.

    Args:
        inputs: The inputs that all formulas of the body share.
        keys: The key of each array among them.
        order: For each kept node, the stages of sums and then the sweeps that come before it.
        new_state: The new value of each entry of the state that has fewer axes than the parameter.
    """
    together: dict[tuple[int, int, Axes], list[Node]] = defaultdict(list)
    for node, (stage, rank) in order.items():
        together[stage, rank, _loop_axes(node)].append(node)
    sweeps = []
    for (stage, _, axes), nodes in sorted(together.items()):
        outputs = [node.operands[0] if node.op in REDUCTIONS else node for node in nodes]
        targets = [Target(keys[x], x.op, x.value) if x.op in REDUCTIONS else Target(keys[x]) for x in nodes]
        given = [Graph().input("unused", Level.ELEMENT) if node in nodes else node for node in inputs]
        sweeps.append(Sweep(axes, make_formula(given, outputs), (*targets,), stage))
    # Rows and columns are written first, since their sweeps may still read the old entries of the matrices.
    for axes in (Axes.ROWS, Axes.COLUMNS, Axes.NONE):
        if changed := {old: new for old, new in new_state.items() if old.axes == axes and new is not old}:
            targets = [Target(keys[old]) for old in changed]
            sweeps.append(Sweep(axes, make_formula(inputs, [*changed.values()]), (*targets,), None))
    return (*sweeps,)


def _loop_axes(node: Node) -> Axes:
    return node.axes | node.value if node.op in REDUCTIONS else node.axes
