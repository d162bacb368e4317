"""A step's scalars: the numbers that are the same for all elements of a tensor, such as its step size.

`Program.scalars` computes a row of them from a group's numbers and a parameter's counters, size and sums.
The classes here read the counters, call that formula, and write the new counters back. They use float64 and
each parameter's own step count, because in float32 RAdam would start to rectify at the wrong step.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels.batch import Batch
from adamite.kernels.devices import scalar_for
from adamite.kernels.kernel import Kernel, Scalars
from adamite.maths.coefficients import Scalar, widest_float
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.floats import ARRAYS, FLOATS
from adamite.maths.tracing.groups import GroupNumbers, checked_number
from adamite.maths.tracing.program import FIRST_COUNTER, Program

# From this many rows on, NumPy is quicker than a loop.
_MANY_ROWS = 12


class _TensorCell:
    """Gives a counter that has no address the `value` attribute of a ctypes number."""

    def __init__(self, counter: Tensor) -> None:
        self._counter = counter.detach() if counter.requires_grad else counter

    @property
    def value(self) -> float:
        return float(self._counter.item())

    @value.setter
    def value(self, number: float) -> None:
        self._counter.fill_(number)


class HostScalars(Scalars):
    """Scalars that are computed on the host. Parameters with the same inputs share a row of scalars.

    Attributes:
        values: The rows, end to end.
        rows: For each parameter, the index of its row.
        known: The value of each condition that depends on no sum, or None if the rows disagree about it.
    """

    on_device = False

    def __init__(self, kernel: Kernel, batch: Batch, numbers: list[GroupNumbers]) -> None:
        program, places = kernel.program, kernel.group_places
        sizes, cells = kernel.sizes, kernel.counter_cells
        if program.has_tensor_settings:
            names = program.number_kinds
            numbers = [(*map(checked_number, names, map(float, values)),) for values in numbers]
        if cells is None:
            cells = [[_TensorCell(state[key]) for state in batch.states] for key in program.counters]
        self.program, self._cells, self.rows = program, cells, places
        # Each counter's values, and those counters on which all parameters agree.
        counts: list[list[float]] = []
        shared: GroupNumbers = ()
        for column in cells:
            counts.append(count := [cell.value for cell in column])
            if count.count(count[0]) == len(count):
                shared += (count[0],)

        if sizes:
            # The program needs each tensor's size or sums, so each has its own row. The sums start as 1.
            self.rows = array("q", range(len(sizes)))
            self._inputs = [
                (*numbers[place], *rest) for place, *rest in zip(places, *counts, map(float, sizes))
            ]
            self._sums = np.ones((len(sizes), program.body.sum_count))
            inputs = self._inputs_with_sums()
        elif len(shared) == len(counts):
            # The usual case: all counters agree, so each group has one row. The 0.0 is the unused size.
            shared += (0.0,)
            # With `functional` or `step_in_backward`, one call after another asks for the same row.
            last_inputs, values, known = program.last_scalars
            if last_inputs != (numbers, shared):
                values = _compute_rows(program, numbers, shared)
                known = _known_conditions(program, values)
                if len(numbers) == 1:
                    program.last_scalars = (numbers, shared), values, known
            self.values, self.known = values, known
            return
        else:
            # Each combination of a group and counter values has one row.
            distinct: dict[tuple[Any, ...], int] = {}
            self.rows = array("q", [distinct.setdefault(key, len(distinct)) for key in zip(places, *counts)])
            inputs = [(*numbers[place], *counters, 0.0) for place, *counters in distinct]
        self.values = _compute_rows(program, inputs, (), lacks_sums=program.stage_count > 0)
        self.known = _known_conditions(program, self.values)

    def _inputs_with_sums(self) -> list[GroupNumbers]:
        return [(*inputs, *sums) for inputs, sums in zip(self._inputs, self._sums.tolist())]

    def add_sums(self, stage: int, sums: Tensor) -> None:
        self._sums[:, self.program.body.sums_in(stage)] = sums.cpu().numpy()
        lacks_sums = stage + 1 < self.program.stage_count
        self.values = _compute_rows(self.program, self._inputs_with_sums(), (), lacks_sums)

    def row_of(self, index: int) -> list[Any]:
        """Return a parameter's row of scalars, with bools for the conditions."""
        body = self.program.body
        row: list[Any] = self.values[(start := self.rows[index] * body.width) : start + body.width].tolist()
        for column in body.bool_columns:
            row[column] = row[column] != 0
        return row

    def by_row(self) -> Iterator[tuple[list[Any], list[int]]]:
        """Yield each row of scalars with the indices of the parameters that share it."""
        indices_by_row = defaultdict(list)
        for index, row in enumerate(self.rows):
            indices_by_row[row].append(index)
        return ((self.row_of(indices[0]), indices) for indices in indices_by_row.values())

    def advance(self, skip: bool | Tensor) -> None:
        values, width = self.values, self.program.body.width
        for column, cells in enumerate(self._cells, FIRST_COUNTER):
            if len(values) == width:
                value = values[column]
                for cell in cells:
                    cell.value = value
            else:
                counts = values[column::width].tolist()
                for cell, row in zip(cells, self.rows):
                    cell.value = counts[row]


def _known_conditions(program: Program, values: "array[float]") -> tuple[bool | None, ...]:
    """Compute `HostScalars.known` from the rows."""
    if len(values) == program.body.width:
        return (*map(bool, map(values.__getitem__, program.step_conditions)),)
    columns = [values[column :: program.body.width] for column in program.step_conditions]
    return tuple([True if all(column) else None if any(column) else False for column in columns])


def _compute_rows(
    program: Program, inputs: list[GroupNumbers], shared: GroupNumbers, lacks_sums: bool = False
) -> "array[float]":
    """Compute the rows of scalars, end to end. Each takes its item of `inputs`, followed by `shared`.

    `lacks_sums` says that some sums are not known yet, and that 1 stands in for them.
    """
    if len(inputs) >= _MANY_ROWS:
        # An input that all rows share stays a float, so that most of the work is done once.
        matrix = np.fromiter(chain.from_iterable(inputs), np.float64).reshape(len(inputs), -1).T
        varies = (matrix != matrix[:, :1]).any(1).tolist()
        columns = [column if differs else first for column, differs, first in zip(matrix, varies, inputs[0])]
        columns += shared
        rows = np.empty((len(inputs), program.body.width))
        # After an error, the loop below finds the row that has caused it.
        with suppress(ArithmeticError, ValueError), np.errstate(all="raise", under="ignore"):
            for index, column in enumerate(program.scalars.call(ARRAYS, columns)):
                rows[:, index] = column
            return array("d", rows.tobytes())
    values = array("d")
    for row in inputs:
        try:
            values.extend(program.scalars.call(FLOATS, row + shared))
        except (ArithmeticError, ValueError) as error:
            values.extend(_row_after_error(program, row + shared, error, lacks_sums))
    return values


def _row_after_error(
    program: Program, inputs: GroupNumbers, error: Exception, lacks_sums: bool
) -> Iterator[float]:
    """Compute a row whose Python floats have raised, or raise a ValueError if the rule itself would fail.

    The unfused rule might not fail, because it may have a tensor in that place, or take another branch. The
    row is then computed with infinities and NaNs.
    """
    names = program.number_kinds
    numbers, rest = inputs[: len(names)], inputs[len(names) :]
    # Adam's own numbers do not depend on its sums, and are checked before those are known.
    if not (program.refuses_division_by_zero and (lacks_sums or not program.stage_count)):
        with suppress(ArithmeticError, ValueError), np.errstate(all="ignore"):
            floats = [*map(np.float64, inputs)]
            if lacks_sums or not program.raises.call(ARRAYS, floats)[0]:
                return map(float, program.scalars.call(ARRAYS, floats))
    settings = f" with {program.describe_numbers(numbers)}" if numbers else ""
    cause = "root of a negative number" if isinstance(error, ValueError) else error
    step = f"step {rest[0] + 1:g}" if program.counters else "a step"
    raise ValueError(f"{program.name} cannot take {step}{settings}: {cause}") from None


class DeviceScalars(Scalars):
    """Scalars that are computed with tensor ops, because reading the counters would make the host wait.

    A group's counters are stacked, so that its row of scalars costs the same few launches whatever its size.
    A column that depends on them has an element for each of the group's parameters.
    """

    @torch.no_grad()
    def __init__(self, kernel: Kernel, batch: Batch, numbers: list[GroupNumbers]) -> None:
        super().__init__(kernel, batch, numbers)
        self._sizes, self._weights_device = kernel.sizes, batch.params[0].device
        self._members: list[list[int]] = [[] for _ in numbers]
        for index, place in enumerate(kernel.group_places):
            self._members[place].append(index)
        self._counters = [
            [[_as_0d(batch.states[index][key]) for index in members] for key in self.program.counters]
            for members in self._members
        ]
        self._old_counts = [[*map(torch.stack, counters)] for counters in self._counters]
        self._evaluate()

    def _evaluate(self) -> None:
        """Compute each group's row of scalars from the sums that are known so far."""
        self._columns = []
        for numbers, members, old in zip(self.numbers, self._members, self._old_counts):
            dtype = widest_float(device := old[0].device if old else self._weights_device)
            filled = partial(torch.full, (), dtype=dtype, device=device)
            inputs: list[Scalar] = [scalar_for(device, _as_0d(x), dtype) for x in numbers]
            if self.program.has_branches:  # A float could raise in a branch that is not taken.
                inputs = [x if isinstance(x, Tensor) else filled(x) for x in inputs]
            inputs += [counter.to(dtype) for counter in old]
            # The sizes are filled in on the device, because a CUDA graph could not capture an upload.
            sizes = [*map(filled, self._sizes[members[0] : members[-1] + 1])]
            inputs.append(torch.stack(sizes) if sizes else 0.0)
            if self.sums is not None:
                inputs += self.sums[members[0] : members[-1] + 1].to(device).unbind(1)
            self._columns.append([*self.program.scalars.call(TENSOR_OPS, inputs)])

    @torch.no_grad()
    def add_sums(self, stage: int, sums: Tensor) -> None:
        super().add_sums(stage, sums)
        self._evaluate()

    def by_row(self) -> Iterator[tuple[list[Any], list[int]]]:
        """Yield each group's row of scalars with the indices of its parameters."""
        return zip(self._columns, self._members)

    @torch.no_grad()
    def advance(self, skip: bool | Tensor) -> None:
        for columns, counters, stacked in zip(self._columns, self._counters, self._old_counts):
            for new, targets, old in zip(columns[FIRST_COUNTER:], counters, stacked):
                new = new.to(old).expand_as(old) if isinstance(new, Tensor) else torch.full_like(old, new)
                if isinstance(skip, Tensor):
                    new = torch.where(skip.to(old.device), old, new)
                _torch.foreach.copy_(targets, new.unbind())


def _as_0d(value: Any) -> Any:
    return value.view(()) if isinstance(value, Tensor) and value.dim() else value


def unstack(columns: Sequence[Any], place: int | slice) -> list[Any]:
    """Select some of a group's parameters from each column that has an element for each parameter."""
    return [column[place] if isinstance(column, Tensor) and column.dim() else column for column in columns]
