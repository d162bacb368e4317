"""Decides each Python `if` in a rule that is being traced, and so each `min`, `max`, `and` and `or`.

A condition on numbers that the host knows, such as a group's, takes the branch that those numbers take and
leaves a guard. Any other condition, such as one on `step`, may differ between parameters or lie on a device.
For those the rule is run once for each outcome, and the results are merged into one graph with `where`.
"""

from collections.abc import Callable
from functools import cache

from adamite.maths.floats import FLOATS
from adamite.maths.tracing.graph import REDUCTIONS, Graph, Node, Unfusable, dependencies, make_formula

# Six independent conditions need this many runs of a rule.
_MAX_RUNS = 64


class Branches:
    """The conditions of one trace, and their outcomes.

    Attributes:
        host_values: The values of the inputs that a guard may read.
        guards: The outcome of each condition that depends on those inputs alone.
        run_count: How many times the rule has been run.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.host_values: dict[Node, float] = {}
        self.guards: dict[Node, bool] = {}
        self.run_count = 0
        # The outcomes that the current run assumes for the conditions without a guard.
        self._assumed: dict[Node, bool] = {}

    def decide(self, condition: Node) -> bool:
        """Return a condition's outcome in the current run. One without a guard is first tried as true."""
        if condition not in self.guards and (outcome := self._evaluate_on_host(condition)) is not None:
            self.guards[condition] = outcome
        if condition in self.guards:
            return self.guards[condition]
        outcome = self._assumed.setdefault(condition, True)
        if max(self.run_count, len(self._assumed)) > _MAX_RUNS:
            raise Unfusable(f"has more than {_MAX_RUNS} ways through its branches (torch.where has no limit)")
        return outcome

    def _evaluate_on_host(self, condition: Node) -> bool | None:
        inputs = [node for node in dependencies([condition]) if node.op == "input"]
        if not all(node in self.host_values for node in inputs):
            return None
        try:
            return bool(*make_formula(inputs, [condition]).call(FLOATS, [*map(self.host_values.get, inputs)]))
        except (ArithmeticError, ValueError):  # The step will meet this error again, and report it.
            return None

    def run_and_merge(
        self, run: Callable[[], list[Node]], fixed: dict[Node, bool] | None = None
    ) -> list[Node]:
        """Call `run` for each combination of outcomes that begins with `fixed`, and merge its outputs."""
        assumed = self._assumed = dict(fixed or {})
        self.run_count += 1
        outputs = run()
        while len(assumed) > len(fixed or {}):
            condition, _ = assumed.popitem()
            if_false = self.run_and_merge(run, {**assumed, condition: False})
            outputs = _merge(self._graph, condition, outputs, if_false)
        return outputs


def _merge(graph: Graph, condition: Node, if_true: list[Node], if_false: list[Node]) -> list[Node]:
    """Return `where(condition, a, b)` for each pair of outputs.

    The `where` is moved to the operands in which a and b differ, so that what follows is computed once.
    """

    @cache
    def choose(a: Node, b: Node) -> Node:
        if a is b:
            return a
        is_same_op = (a.op, a.is_bool) == (b.op, b.is_bool) and a.op not in ("input", "row_mean", *REDUCTIONS)
        # If one is computed from the other, as in `p = p - x`, the branch has only added a term.
        if a.is_scalar or b.is_scalar or not is_same_op or a in dependencies([b]) or b in dependencies([a]):
            return graph("where", condition, a, b)
        return graph(a.op, *map(choose, a.arguments, b.arguments))

    return [*map(choose, if_true, if_false)]
