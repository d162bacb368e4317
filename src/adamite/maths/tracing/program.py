"""`Program`, a traced rule with its guards, and the types that describe its inputs and outputs.

A program has two parts. `scalars` computes a row of scalars, such as the step size, once for each step or
tensor. `body` takes that row as anonymous columns, and is what a kernel runs on each element.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from adamite.maths.coefficients import Scalar
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.floats import ARRAYS, FLOATS
from adamite.maths.formats import averaging
from adamite.maths.tracing.captured import CapturedValues, read_number, source_key
from adamite.maths.tracing.graph import Axes, Formula, Graph, Level, Node, dependencies, make_formula
from adamite.maths.tracing.groups import Group, GroupNumbers, SettingKind, TracedGroup
from adamite.maths.tracing.sweeps import SCRATCH, Sweep, kept_nodes, sweeps_for


class CommonScalars(NamedTuple):
    """The scalars that Adamite needs around any rule. Every row of scalars begins with them."""

    # The factor on the gradient. Those of clipping and unscaling are multiplied in once they are known.
    scale: Scalar
    # The new weight's share in the EMA.
    ema_share: Scalar
    # 1 if an EMA that has not started is to copy the new weight, as in `AveragedModel`'s first update.
    ema_copies: Scalar
    # 1 if denormal numbers may be taken for zero.
    may_flush: Scalar
    # The count after this update. In a row, the new values of the other counters follow it.
    step: Scalar


SCALE, MAY_FLUSH, FIRST_COUNTER = map(CommonScalars._fields.index, ("scale", "may_flush", "step"))


def common_scalars(group: Mapping[str, Any], step: Scalar, may_flush: Scalar = 0.0) -> CommonScalars:
    sign = -1.0 if group.get("maximize") else 1.0
    return CommonScalars(sign, *averaging.ema_scalars(group.get("ema_decay"), step), may_flush, step)


class InputSpec(NamedTuple):
    """All that a trace can see of a parameter and its state, apart from the shape."""

    dtype: torch.dtype
    device: torch.device
    # The keys of the arrays, which are the state tensors that a kernel updates element by element.
    arrays: tuple[str, ...]
    # The keys of the arrays that have only one value for each row.
    rowwise: tuple[str, ...]
    # The key and the dtype of `step`, if there is one, and then of the rule's other 0-d entries.
    counters: tuple[tuple[str, torch.dtype], ...]
    # The key, shape and dtype of each entry that is neither an array nor a counter.
    others: tuple[tuple[str, tuple[int, ...], torch.dtype], ...] = ()


class KernelBody(NamedTuple):
    """The part of a rule that runs on each element. Equal bodies share their compiled kernels.

    Each formula takes a row of `width` scalars, the arrays of `keys`, the gradient, and the mean of
    `row_term`.
    """

    keys: tuple[str, ...]
    width: int
    bool_columns: tuple[int, ...]
    # Gives the new value of each array.
    update: Formula
    # One formula for each pass that sums over the tensor. It gives the terms of that pass's sums, and may
    # depend on the sums of earlier passes.
    sum_stages: tuple[Formula, ...]
    # Gives the one term that is averaged over each row of an embedding, if there is such a term.
    row_term: Formula | None
    # Only a rule with values for rows or columns has these two. Its `keys` then go on with the state's other
    # entries and with scratch memory, and each key has its axes.
    axes: tuple[Axes, ...] = ()
    sweeps: tuple[Sweep, ...] = ()

    def sums_in(self, stage: int) -> range:
        """Return the indices of one stage's sums among all sums."""
        first = sum(len(earlier.outputs) for earlier in self.sum_stages[:stage])
        return range(first, first + len(self.sum_stages[stage].outputs))

    def in_order(self) -> Iterator[Sweep | int]:
        """Yield the sweeps and the stages of sums in their order. The update is the stage after the last."""
        for stage in range(len(self.sum_stages) + 1):
            yield from (sweep for sweep in self.sweeps if sweep.stage == stage)
            yield stage
        yield from (sweep for sweep in self.sweeps if sweep.stage is None)

    def smaller_arrays_in(self, formula: Formula, axes: Axes) -> dict[str, Axes]:
        """Return the arrays with fewer than these axes that a formula reads, each with its own axes."""
        nodes = formula.inputs[self.width :]
        # The update lists every array among its outputs, including those that it leaves alone.
        outputs = [new for new, old in zip(formula.outputs, nodes) if new is not old]
        used = set(
            dependencies(
                outputs if formula is self.update else formula.outputs, {*formula.inputs}.__contains__
            )
        )
        return {
            key: own for key, own, node in zip(self.keys, self.axes, nodes) if own != axes and node in used
        }

    @property
    def sum_count(self) -> int:
        return sum(len(stage.outputs) for stage in self.sum_stages)


class Program:
    """A traced rule, with the guards that tell whether the trace still holds.

    A trace assumes three things: the kind of each setting that the rule has read, the outcome of each
    condition on their numbers, and the values that it has captured from outside. `fits` checks them all.

    Attributes:
        name: The algorithm's name in messages.
        counters: The keys of the state's 0-d entries. The first is `step`, unless there are none.
        has_user_code: Whether the rule has any code that Adamite does not ship.
        obstacle: Why the rule cannot be fused, or None. Kernels use the formulas only if it is None.
        has_mistake: Whether the obstacle is an exception that the unfused rule raises too, in some branch.
        setting_kinds: The kind of each setting that the rule has read, by its key in the group.
        number_kinds: The name and the kind of each number that `read_numbers` returns, in that order.
        read_numbers: Returns the numbers of a group, or None if the group needs another trace.
        captured_are_unchanged: Checks the captured values. They do not depend on the group, so a step calls
            this once for each kernel, and `read_numbers` once for each group.
        has_tensor_settings: Whether any of the numbers is a tensor.
        has_captured_inputs: Whether the group's numbers are followed by some from outside the rule.
        has_guarded_conditions: Whether the trace has assumed the outcome of a condition on the numbers.
        scalars: Gives a row of scalars from the numbers, the counters, the tensor's size and its sums.
        raises: Tells from the same inputs whether the unfused rule would raise, as Python's `1 / 0` does.
        body: The formulas that a kernel runs on each element.
        stage_count: How many passes over a tensor the sums take.
        step_conditions: The bool columns that depend on no sum or size, so that a kernel can be specialised
            for their values.
        is_per_tensor: Whether each tensor needs its own row of scalars, because of its size or its sums.
        has_matrices: Whether the rule has values for rows or columns, which most kernels cannot compute.
        has_branches: Whether several branches were merged, so that `scalars` also computes those not taken.
        reads_values: Whether the rule has an `if` or an `item` on a number, which Dynamo cannot trace.
        refuses_division_by_zero: Whether that is an error in `scalars` even where a tensor gives infinity.
        last_scalars: The kernels' cache of the last row that the host has computed: its inputs, its values
            and the outcomes of `step_conditions`.
    """

    scalars: Formula
    raises: Formula
    body: KernelBody

    def __init__(
        self,
        name: str,
        counters: tuple[str, ...],
        group: TracedGroup,
        captured: CapturedValues,
        has_user_code: bool,
    ) -> None:
        self.name, self.counters, self.has_user_code = name, counters, has_user_code
        self.obstacle: str | None = None
        self.has_mistake = False

        self._captured, self.captured_are_unchanged = captured, captured.are_unchanged
        self._captured_inputs, self._conditions = group.captured_sources(), group.guarded_conditions()
        self._float32_names, self._read_group = group.float32_names(), group.make_reader()
        self.setting_kinds = group.setting_kinds
        self.number_kinds = group.number_kinds()
        self.has_tensor_settings = not set(self.number_kinds.values()) <= {SettingKind.NUMBER}
        for index in range(len(self._captured_inputs)):
            self.number_kinds[f"outside number {index}"] = SettingKind.NUMBER
        self.has_captured_inputs = bool(self._captured_inputs)
        self.has_guarded_conditions = bool(self._conditions.outputs)
        # Most rules need only the generated reader, which a step then calls directly.
        is_simple = not (self.has_guarded_conditions or self.has_captured_inputs)
        self.read_numbers: Callable[[Group], GroupNumbers | None] = (
            self._read_group if is_simple else self._read_and_check_conditions
        )

        self.stage_count = 0
        self.step_conditions: tuple[int, ...] = ()
        self.is_per_tensor = self.has_matrices = self.has_branches = False
        self.reads_values = self.refuses_division_by_zero = False
        self.last_scalars: Any = None, None, None

    def set_formulas(
        self,
        scalar_inputs: list[Node],
        arrays: dict[str, Node],
        grad: Node,
        outputs: list[Node],
        has_matrices: bool,
    ) -> None:
        """Partition a graph into `scalars`, `raises` and `body`.

        `outputs` are the node for `raises`, the first columns of the row, and the new value of each array.
        """
        (raises, *first_columns), new_arrays = outputs[: -len(arrays)], outputs[-len(arrays) :]
        nodes = dependencies(outputs)
        # A node's depth is the length of the longest chain of sums that leads to it.
        depth: dict[Node, int] = {}
        for node in nodes:
            depth[node] = max((depth[operand] for operand in node.operands), default=0) + (node.op == "sum")
        sums = sorted((node for node in nodes if node.op == "sum"), key=depth.__getitem__)
        terms_by_stage = [
            [node.operands[0] for node in sums if depth[node] == stage + 1]
            for stage in range(max(depth.values()))
        ]
        # Each scalar that an elementwise operation takes becomes a column.
        operands = dict.fromkeys(operand for node in nodes if not node.is_scalar for operand in node.operands)
        columns = first_columns + [node for node in operands if node.is_scalar and node not in first_columns]
        row_mean = next((node for node in nodes if node.op == "row_mean"), None)
        new_values = dict(zip(arrays.values(), new_arrays))
        uses = [(new, old.axes) for old, new in new_values.items()] + [
            (x.operands[0], Axes.BOTH) for x in sums
        ]
        ranks = kept_nodes(uses) if has_matrices else {}
        keys = {node: key for key, node in arrays.items()} | {x: f"{SCRATCH}{i}" for i, x in enumerate(ranks)}
        body_inputs = [*columns, *keys, grad, row_mean or Graph().input("unused", Level.ELEMENT)]

        self.scalars = make_formula([*scalar_inputs, *sums], columns)
        self.raises = make_formula([*scalar_inputs, *sums], [raises])
        self.body = KernelBody(
            keys=tuple(keys.values()),
            width=len(columns),
            bool_columns=tuple(index for index, node in enumerate(columns) if node.is_bool),
            update=make_formula(
                body_inputs, [new_values.get(x, x) if x.axes == Axes.BOTH else x for x in keys]
            ),
            sum_stages=tuple(make_formula(body_inputs, terms) for terms in terms_by_stage),
            row_term=make_formula(body_inputs, row_mean.operands) if row_mean else None,
            axes=tuple(node.axes for node in keys if has_matrices),
            sweeps=sweeps_for(body_inputs, keys, {x: (depth[x], ranks[x]) for x in ranks}, new_values),
        )
        self.has_matrices = has_matrices
        self.stage_count = len(terms_by_stage)
        self.step_conditions = tuple(i for i in self.body.bool_columns if columns[i].level < Level.TENSOR)
        self.is_per_tensor = any(node.level is Level.TENSOR for node in nodes)

    def set_obstacle(self, obstacle: str, has_mistake: bool, captured: CapturedValues) -> None:
        """Mark the rule as unfused, for as long as the `captured` values are unchanged."""
        self.obstacle, self.has_mistake, self.has_matrices = obstacle, has_mistake, False
        self._captured, self.captured_are_unchanged = captured, captured.are_unchanged

    @property
    def calls_user_code(self) -> bool:
        """Whether each update calls a user's rule unfused, which may raise or have any side effect."""
        return bool(self.obstacle) and self.has_user_code

    @property
    def needs_full_tensors(self) -> bool:
        """Whether the update of an element may depend on the rest of its tensor."""
        return bool(self.obstacle) or self.is_per_tensor or self.has_matrices

    @property
    def needs_device_values(self) -> bool:
        """Whether the scalars depend on sums or settings that the host could read only by synchronising."""
        return not self.obstacle and (
            self.stage_count > 0 or SettingKind.DEVICE_TENSOR in self.number_kinds.values()
        )

    def fits(self, group: Group) -> bool:
        return self.captured_are_unchanged() and self.read_numbers(group) is not None

    def fits_but_for_conditions(self, group: Group) -> bool:
        return self.captured_are_unchanged() and self._read_group(group) is not None

    def changed_sources(self) -> set[Hashable]:
        """Return the keys of the captured numbers that have changed since the trace."""
        return self._captured.changed_numbers()

    def _read_and_check_conditions(self, group: Group) -> GroupNumbers | None:
        from_group, captured = self._read_group(group), [*map(read_number, self._captured_inputs)]
        if from_group is None or None in captured:
            return None
        numbers: Any = (*from_group, *captured)
        try:
            return numbers if all(self._conditions.call(FLOATS, numbers)) else None
        except (ArithmeticError, ValueError):
            return None

    def is_equivalent_to(self, other: "Program") -> bool:
        """Tell whether two programs have the same guards and compute the same."""
        return self._signature() == other._signature()

    def _signature(self) -> object:
        # Neither equality nor the repr is enough alone: a string equals its enum, and enums may share a name.
        settings = repr(self.setting_kinds), [*self.setting_kinds.values()], self._float32_names
        captured = self._captured.source_keys, [*map(source_key, self._captured_inputs)]
        formulas = self.obstacle or (self.scalars, self.raises, self.body)
        columns = self.counters, self.is_per_tensor, self.step_conditions
        return settings, self._conditions, captured, columns, formulas

    def describe_numbers(self, numbers: GroupNumbers) -> str:
        """Format a result of `read_numbers` for a message, as in "lr=0.1, betas=(0.9, 0.99)"."""
        by_key: dict[str, list[str]] = {}
        for name, number in zip(self.number_kinds, numbers):
            by_key.setdefault(name.partition("[")[0], []).append(f"{number:g}")
        return ", ".join(
            f"{key}={texts[0]}" if len(texts) == 1 else f"{key}=({', '.join(texts)})"
            for key, texts in by_key.items()
        )

    def reference_scalars(
        self,
        scalar_inputs: Sequence[float],
        body_inputs: Callable[[list[Any]], list[Any]],
        scale: float = 1.0,
    ) -> list[Any]:
        """Compute one tensor's row of scalars in the simplest way, for checks to compare with.

        Args:
            scalar_inputs: The group's numbers, the counters and the tensor's size.
            body_inputs: Given a row of scalars, returns all that the body's formulas take.
            scale: The factor that clipping and unscaling put on the gradient.
        """
        body, sums = self.body, [1.0] * self.body.sum_count
        for stage in range(len(body.sum_stages) + 1):
            with np.errstate(all="ignore"):
                columns = self.scalars.call(ARRAYS, [*map(np.float64, [*scalar_inputs, *sums])])
            row: list[Any] = [bool(x) if i in body.bool_columns else float(x) for i, x in enumerate(columns)]
            row[SCALE] *= scale
            if stage < len(body.sum_stages):
                terms = body.sum_stages[stage].call(TENSOR_OPS, body_inputs(row))
                for index, term in zip(body.sums_in(stage), terms):
                    sums[index] = term.double().sum().item()
        return row
