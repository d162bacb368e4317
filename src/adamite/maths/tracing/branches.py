"""Python's `if` inside a rule, and so `min`, `max`, `and` and `or`.

A condition on numbers that the host has, such as a group's, takes the branch that they take and leaves a
guard. Any other condition, such as one on `step`, differs between parameters or lies on a device. There the
rule is run once for each way, and the results are merged into one graph that chooses with `where`.
"""

from collections.abc import Callable
from functools import cache

from adamite.maths.floats import FLOATS
from adamite.maths.tracing.graph import Graph, Node, Unfusable, formula, needed

# Six conditions that do not exclude each other give this many ways through a rule.
MOST_PATHS = 64


class Branches:
    """Decides the conditions of one trace.

    Attributes:
        values: The inputs whose value the host has, and which a guard may therefore read.
        guards: The outcome of each condition on those.
        paths: How many ways through the rule have been run.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.values: dict[Node, float] = {}
        self.guards: dict[Node, bool] = {}
        self.paths = 0
        # The outcomes of the other conditions on the way that is being run.
        self._path: dict[Node, bool] = {}

    def decide(self, condition: Node) -> bool:
        if condition not in self.guards and (outcome := self._outcome(condition)) is not None:
            self.guards[condition] = outcome
        if condition in self.guards:
            return self.guards[condition]
        outcome = self._path.setdefault(condition, True)
        if max(self.paths, len(self._path)) > MOST_PATHS:
            raise Unfusable(
                f"has more than {MOST_PATHS} ways through its branches (torch.where has no limit)"
            )
        return outcome

    def _outcome(self, condition: Node) -> bool | None:
        inputs = [node for node in needed([condition]) if node.op == "input"]
        if not all(node in self.values for node in inputs):
            return None
        try:
            return bool(*formula(inputs, [condition]).call(FLOATS, [*map(self.values.get, inputs)]))
        except (ArithmeticError, ValueError):  # The step will meet this error again, and report it.
            return None

    def merged(self, run: Callable[[], list[Node]], given: dict[Node, bool] | None = None) -> list[Node]:
        """What `run` gives, over all the ways that begin with the `given` outcomes."""
        path = self._path = dict(given or {})
        self.paths += 1
        outputs = run()
        while len(path) > len(given or {}):
            condition, _ = path.popitem()
            others = self.merged(run, {**path, condition: False})
            outputs = [*map(_chooser(self._graph, condition), outputs, others)]
        return outputs


def _chooser(g: Graph, condition: Node) -> Callable[[Node, Node], Node]:
    """`where(condition, a, b)`, moved down to where a and b differ, so that what follows is computed once."""

    @cache
    def choose(a: Node, b: Node) -> Node:
        if a is b:
            return a
        is_alike = (a.op, a.is_bool) == (b.op, b.is_bool) and a.op not in ("input", "row_mean")
        # If one is computed from the other, as in `p = p - x`, the branch has only added a term.
        if a.is_scalar or b.is_scalar or not is_alike or a in needed([b]) or b in needed([a]):
            return g("where", condition, a, b)
        return g(a.op, *map(choose, a.arguments, b.arguments))

    return choose
