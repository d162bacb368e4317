"""A traced rule, cut into the part that is computed once and the part that a kernel runs on each element."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from adamite.maths.coefficients import Scalar
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.floats import ARRAYS
from adamite.maths.formats import averaging
from adamite.maths.tracing.captured import CapturedValues
from adamite.maths.tracing.graph import Formula, Graph, Level, Node, formula, needed
from adamite.maths.tracing.groups import Form, Group, Reader


class Common(NamedTuple):
    """The scalars that the library needs around any rule. Every row of a table begins with them."""

    # What the gradient is multiplied by. Clipping and unscaling join it once they are known.
    scale: Scalar
    # The new weight's share in the average of the weights.
    ema_share: Scalar
    # 1 if an average that has not started is to copy the new weight, as in `AveragedModel`'s first update.
    ema_copies: Scalar
    # 1 if denormal numbers may be taken for zero.
    may_flush: Scalar
    # The count after this update. The new values of the other counters follow.
    step: Scalar


SCALE, MAY_FLUSH, FIRST_COUNTER = map(Common._fields.index, ("scale", "may_flush", "step"))


def common(group: Mapping[str, Any], step: Scalar, may_flush: Scalar = 0.0) -> Common:
    sign = -1.0 if group.get("maximize") else 1.0
    return Common(sign, *averaging.shares(group.get("ema_decay"), step), may_flush, step)


class Layout(NamedTuple):
    """All that a trace can see of a parameter, but for its shape."""

    dtype: torch.dtype
    device: torch.device
    # The keys of the arrays, and of those among them that have one value for each row.
    arrays: tuple[str, ...]
    per_row: tuple[str, ...]
    # The key and the dtype of `step`, and then of the rule's other 0-d entries.
    counters: tuple[tuple[str, torch.dtype], ...]
    # The keys of the entries that no kernel can take.
    others: tuple[str, ...] = ()


class Body(NamedTuple):
    """The part of a rule that runs on each element. Equal bodies share their compiled kernels.

    Each formula takes a row of `width` columns, the arrays of `keys`, the gradient, and the row's mean.
    """

    keys: tuple[str, ...]
    width: int
    # The columns that are bools.
    conditions: tuple[int, ...]
    # Gives the new arrays.
    update: Formula
    # Each gives the terms of some sums, which need the sums of the stages before.
    stages: tuple[Formula, ...]
    # Gives the one term that is averaged over each row, if there is one.
    row_term: Formula | None

    def sums_in(self, stage: int) -> range:
        """The places of a stage's sums among all."""
        first = sum(len(earlier.outputs) for earlier in self.stages[:stage])
        return range(first, first + len(self.stages[stage].outputs))

    @property
    def sum_count(self) -> int:
        return sum(len(stage.outputs) for stage in self.stages)


@dataclass(eq=False)
class Program:
    """What one trace has found. If there is an `obstacle`, the rule has to be called on whole tensors."""

    name: str
    reader: Reader
    captured: CapturedValues
    counters: tuple[str, ...]
    # Whether the rule has any code that Adamite does not ship.
    is_users: bool
    obstacle: str | None = None
    # Whether the obstacle is an exception that the plain call would raise too, on some way through the rule.
    has_mistake: bool = False
    # Gives a row of columns, from the group's numbers, the counters, the tensor's size and its sums.
    scalars: Formula = field(init=False)
    # From the same inputs: whether the plain call would raise, as Python's `1 / 0` and `math.sqrt(-1)` do.
    raises: Formula = field(init=False)
    body: Body = field(init=False)
    # Whether several ways through the rule were merged, so that its scalars include those of ways not taken.
    has_branches: bool = False
    # Whether the rule has an `if` on a number, or the like. Dynamo could not trace such a rule itself.
    reads_values: bool = False
    # The conditions that are known before any sum, so that a kernel can be compiled for their values.
    settled: tuple[int, ...] = ()
    # How many passes its sums take.
    stages: int = 0
    # Whether each tensor needs a row of its own.
    is_per_tensor: bool = False
    # Whether any division by zero among the scalars is refused, even where a tensor would give infinity.
    is_strict: bool = False
    # The inputs of the last table that the host has made, its values and its known conditions.
    last_table: Any = None, None, None

    def fits(self, group: Group) -> bool:
        return self.captured.are_unchanged() and self.reader.read(group) is not None

    def fits_but_for_guards(self, group: Group) -> bool:
        return self.captured.are_unchanged() and self.reader.read_group(group) is not None

    @property
    def calls_users_code(self) -> bool:
        """Whether each update calls a user's rule as it is written, which may raise or have any effect."""
        return bool(self.obstacle) and self.is_users

    @property
    def needs_whole_tensors(self) -> bool:
        return bool(self.obstacle) or self.is_per_tensor

    @property
    def would_wait_on_the_host(self) -> bool:
        """Whether its scalars depend on values that lie on the parameter's device."""
        return not self.obstacle and (self.stages > 0 or Form.DEVICE_TENSOR in self.reader.numbers.values())

    def does_the_same_as(self, other: "Program") -> bool:
        def signature(x: Program) -> object:
            work = x.obstacle or (x.scalars, x.raises, x.body)
            return x.reader.signature, x.captured.places, x.counters, x.is_per_tensor, x.settled, work

        return signature(self) == signature(other)

    def make_formulas(
        self, given: list[Node], arrays: dict[str, Node], grad: Node, outputs: list[Node]
    ) -> None:
        """Make the formulas from a graph whose scalar inputs are `given`.

        The outputs are the node for `raises`, the first columns of a row, and the new value of each array.
        """
        (raises, *first), new = outputs[: -len(arrays)], outputs[-len(arrays) :]
        everything = needed(outputs)
        stage_of: dict[Node, int] = {}
        for node in everything:
            stage_of[node] = max((stage_of[x] for x in node.operands), default=0) + (node.op == "sum")
        sums = sorted((node for node in everything if node.op == "sum"), key=stage_of.__getitem__)
        stages = [
            [node.operands[0] for node in sums if stage_of[node] == stage + 1]
            for stage in range(max(stage_of.values()))
        ]
        operands = [x for node in everything if not node.is_scalar for x in node.operands if x.is_scalar]
        columns = [*first, *(x for x in dict.fromkeys(operands) if x not in first)]
        row_mean = next((node for node in everything if node.op == "row_mean"), None)
        inputs = [*columns, *arrays.values(), grad, row_mean or Graph().input("unused", Level.ELEMENT)]

        self.scalars, self.raises = formula([*given, *sums], columns), formula([*given, *sums], [raises])
        self.is_per_tensor = any(node.level is Level.TENSOR for node in everything)
        self.settled = tuple(
            i for i, node in enumerate(columns) if node.is_bool and node.level < Level.TENSOR
        )
        self.stages = len(stages)
        self.body = Body(
            keys=tuple(arrays),
            width=len(columns),
            conditions=tuple(index for index, node in enumerate(columns) if node.is_bool),
            update=formula(inputs, new),
            stages=tuple(formula(inputs, terms) for terms in stages),
            row_term=formula(inputs, row_mean.operands) if row_mean else None,
        )

    def row(
        self, given: Sequence[float], inputs: Callable[[list[Any]], list[Any]], scale: float = 1.0
    ) -> list[Any]:
        """One tensor's row of columns, computed in the plainest way, for checks to compare with.

        Args:
            given: The group's numbers, the counters and the tensor's size.
            inputs: Gives all that the body's formulas take, from a row.
            scale: What clipping and unscaling multiply the gradient by.
        """
        body, sums = self.body, [1.0] * self.body.sum_count
        for stage in range(len(body.stages) + 1):
            with np.errstate(all="ignore"):
                columns = self.scalars.call(ARRAYS, [*map(np.float64, [*given, *sums])])
            row: list[Any] = [bool(x) if i in body.conditions else float(x) for i, x in enumerate(columns)]
            row[SCALE] *= scale
            for terms in body.stages[stage : stage + 1]:
                for place, term in zip(body.sums_in(stage), terms.call(TENSOR_OPS, inputs(row))):
                    sums[place] = term.double().sum().item()
        return row
