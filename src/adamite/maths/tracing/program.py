"""A traced rule, cut into the part that is computed once and the part that a kernel runs on each element."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from adamite import _torch
from adamite.maths import averaging
from adamite.maths.coefficients import Scalar
from adamite.maths.slots import GRAD, PARAM, STEP
from adamite.maths.tracing.graph import Formula, Graph, Level, Node, formula, needed
from adamite.maths.tracing.groups import Form, Group, Reader, TracedGroup
from adamite.maths.tracing.outside import Outside
from adamite.maths.tracing.tracer import Traced, Tracer, Unfusable, is_array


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
    outside: Outside
    counters: tuple[str, ...]
    obstacle: str | None = None
    # Gives a row of columns, from the group's numbers, the counters, the tensor's size and its sums.
    scalars: Formula = field(init=False)
    body: Body = field(init=False)
    # The conditions that are known before any sum, so that a kernel can be compiled for their values.
    settled: tuple[int, ...] = ()
    # How many passes its sums take.
    stages: int = 0
    # Whether each tensor needs a row of its own.
    is_per_tensor: bool = False
    # Whether a division by zero among the scalars is refused, rather than left to give infinity.
    is_strict: bool = False
    # The inputs of the last table that the host has made, its values and its known conditions.
    last_table: Any = None, None, None
    # What a rule with an obstacle has been called on without raising.
    rehearsed: set[Any] = field(default_factory=set)

    def fits(self, group: Group) -> bool:
        return self.outside.is_unchanged() and self.reader.read(group) is not None

    @property
    def needs_whole_tensors(self) -> bool:
        return bool(self.obstacle) or self.is_per_tensor

    @property
    def would_wait_on_the_host(self) -> bool:
        """Whether its scalars depend on values that lie on the parameter's device."""
        return not self.obstacle and (self.stages > 0 or Form.DEVICE_TENSOR in self.reader.numbers.values())

    def does_the_same_as(self, other: "Program") -> bool:
        def essence(x: Program) -> object:
            work = x.obstacle or (x.scalars, x.body)
            return [*x.reader.forms.items()], x.reader.fixed, x.counters, x.is_per_tensor, x.settled, work

        return essence(self) == essence(other)


def trace(owner: Any, name: str, layout: Layout, shape: Sequence[int], group: Group) -> tuple[Program, bool]:
    """The program of a class's rule, and whether it is only good for this shape.

    A mistake in the rule is an obstacle like any other. It is raised when the rule meets real tensors.
    """
    tracer, outside = Tracer(layout.dtype, layout.device, (*shape,)), Outside(owner)
    seen, counters = TracedGroup(group, tracer), tuple(key for key, _ in layout.counters)
    inputs = {key: tracer.graph.input(key, Level.STEP) for key in counters}
    inputs |= {key: tracer.graph.input(key, Level.ELEMENT) for key in (PARAM, *layout.arrays, GRAD)}
    obstacle, new, modules = outside.obstacle, None, len(sys.modules)
    if hasattr(owner, "_own_update"):
        obstacle = "has an update of its own"
    elif layout.others:
        obstacle = f"keeps {layout.others[0]!r}, which is neither like the parameter nor a single float"
    try:
        with torch.no_grad(), tracer:
            new = None if obstacle else _run(owner, tracer, layout, inputs, seen)
        if tracer.obstacle:
            raise tracer.obstacle
    except Exception as error:
        obstacle = _described(tracer.obstacle or error)
    # Importing a module is a change too, after which there is more to watch.
    if not obstacle and not outside.is_unchanged():
        if len(sys.modules) > modules:
            return trace(owner, name, layout, shape, group)
        obstacle = "changes a value outside it"

    reader, numbers = seen.finish()
    if new is None or obstacle:
        program = Program(name, reader, Outside(owner, False), counters, f"its rule {obstacle}")
    else:
        program = Program(name, reader, outside, counters)
        given = [*numbers, *(inputs[key] for key in counters), tracer.size]
        _cut(program, given, [inputs[key] for key in (PARAM, *layout.arrays, GRAD)], *new)
    return program, tracer.has_read_shape


def _run(
    owner: Any, tracer: Tracer, layout: Layout, inputs: dict[str, Node], group: TracedGroup
) -> tuple[list[Node], dict[str, Node]]:
    """The first columns of a row, and the new value of each array."""
    g = tracer.graph
    step = g("add", inputs[STEP.key], 1.0)
    state: dict[str, Any] = {STEP.key: tracer.traced(step, torch.float64)}
    state |= {key: tracer.traced(inputs[key], dtype) for key, dtype in layout.counters[1:]}
    state |= {key: tracer.traced(inputs[key]) for key in layout.arrays}
    for key in layout.per_row:
        state[key].is_per_row = True
    keys, weight = [*state], tracer.traced(inputs[PARAM])

    k = common(group, state[STEP.key], getattr(owner, "_may_flush", lambda _: 0.0)(group))
    scale, *rest = [g.number(x.node if type(x) is Traced else float(x)) for x in k]
    scale = g("copy", scale)
    weight = owner.update_rule(weight, tracer.traced(g("mul", scale, inputs[GRAD])), state, group)

    if state.keys() != set(keys) or getattr(state[STEP.key], "node", None) is not step:
        raise Unfusable("changes which entries the state has, or its step")
    new = {}
    for key, value in {PARAM: weight, **state}.items():
        if type(value) is not Traced and inputs[key].is_scalar and isinstance(value, float | int):
            value = tracer.traced(g.constant(value))
        if type(value) is not Traced or is_array(value) == inputs[key].is_scalar:
            raise Unfusable(f"gives {key!r} a value of another shape or kind")
        new[key] = g.spread(g.number(value.node), inputs[GRAD]) if is_array(value) else g.number(value.node)
    first = [scale, *rest, *(new[key] for key, _ in layout.counters[1:])]
    return first, {key: new[key] for key in (PARAM, *layout.arrays)}


def _cut(
    program: Program, given: list[Node], arrays: list[Node], first: list[Node], new: dict[str, Node]
) -> None:
    """Give the program its formulas. `given` are the scalar inputs, and `arrays` end with the gradient."""
    everything = needed([*first, *new.values()])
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
    inputs = [*columns, *arrays, row_mean or Graph().input("unused", Level.ELEMENT)]

    program.scalars = formula([*given, *sums], columns)
    program.is_per_tensor = any(node.level is Level.TENSOR for node in everything)
    program.settled = tuple(i for i, node in enumerate(columns) if node.is_bool and node.level < Level.TENSOR)
    program.stages = len(stages)
    program.body = Body(
        keys=tuple(new),
        width=len(columns),
        conditions=tuple(index for index, node in enumerate(columns) if node.is_bool),
        update=formula(inputs, [*new.values()]),
        stages=tuple(formula(inputs, terms) for terms in stages),
        row_term=formula(inputs, row_mean.operands) if row_mean else None,
    )


def _described(error: Exception) -> str:
    what = str(error) if isinstance(error, Unfusable) else f"raises {type(error).__name__}: {error}"
    place = _torch.innermost_user_line(error)
    return what if place is None else f"{what}, at {os.path.basename(place[0])}:{place[1]}"
