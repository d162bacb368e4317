"""A step's scalars: reading the counters, computing a row of columns from them, and advancing them.

They are computed in float64 from each parameter's own step: in float32, RAdam rectifies at the wrong one.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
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
_first_of = itemgetter(0)


class _Item:
    """Stands for the memory of a counter that has no address."""

    def __init__(self, counter: Tensor) -> None:
        self._counter = counter.detach() if counter.requires_grad else counter

    @property
    def value(self) -> float:
        return float(self._counter.item())

    @value.setter
    def value(self, number: float) -> None:
        self._counter.fill_(number)


class HostScalars(Scalars):
    """For counters that the host can read. Parameters whose inputs are the same share a row.

    Attributes:
        values: The rows, end to end.
        rows: Which of them each parameter takes.
        known: For each of the program's settled conditions: its value, or None if the rows disagree.
    """

    on_device = False

    def __init__(self, kernel: Kernel, batch: Batch, numbers: list[GroupNumbers]) -> None:
        program, ranks, sizes, cells = kernel.program, kernel.group_places, kernel.sizes, kernel.counter_cells
        if program.has_tensor_settings:
            names = program.number_kinds
            numbers = [(*map(checked_number, names, map(float, own)),) for own in numbers]
        if cells is None:
            cells = [[_Item(state[key]) for state in batch.states] for key in program.counters]
        self.program, self._cells, self.rows = program, cells, ranks
        counts = [[cell.value for cell in column] for column in cells]

        if sizes:
            self.rows = array("q", range(len(sizes)))
            self._given = [(*numbers[rank], *own) for rank, *own in zip(ranks, *counts, map(float, sizes))]
            self._sums = np.ones((len(sizes), program.body.sum_count))
            inputs = self._with_sums()
        elif len(ranks) == 1 or all([column.count(column[0]) == len(column) for column in counts]):  # noqa: C419
            shared = (*map(_first_of, counts), 0.0)
            # With `functional` or `step_in_backward`, one parameter after another asks for the same row.
            given, values, known = program.last_scalars
            if given != (numbers, shared):
                values = _evaluated(program, numbers, shared)
                known = _known(program, values)
                if len(numbers) == 1:
                    program.last_scalars = (numbers, shared), values, known
            self.values, self.known = values, known
            return
        else:
            distinct: dict[tuple[Any, ...], int] = {}
            self.rows = array("q", [distinct.setdefault(key, len(distinct)) for key in zip(ranks, *counts)])
            inputs = [(*numbers[rank], *own, 0.0) for rank, *own in distinct]
        self.values = _evaluated(program, inputs, (), lacks_sums=program.stage_count > 0)
        self.known = _known(program, self.values)

    def _with_sums(self) -> list[GroupNumbers]:
        return [(*given, *sums) for given, sums in zip(self._given, self._sums.tolist())]

    def add_sums(self, stage: int, sums: Tensor) -> None:
        self._sums[:, self.program.body.sums_in(stage)] = sums.cpu().numpy()
        self.values = _evaluated(self.program, self._with_sums(), (), stage + 1 < self.program.stage_count)

    def row_of(self, index: int) -> list[Any]:
        body = self.program.body
        row: list[Any] = self.values[(start := self.rows[index] * body.width) : start + body.width].tolist()
        for column in body.bool_columns:
            row[column] = row[column] != 0
        return row

    def by_row(self) -> Iterator[tuple[list[Any], list[int]]]:
        """Each row, with the indices of the parameters that take it."""
        takers = defaultdict(list)
        for index, row in enumerate(self.rows):
            takers[row].append(index)
        return ((self.row_of(indices[0]), indices) for indices in takers.values())

    def advance(self, skip: bool | Tensor) -> None:
        values, width = self.values, self.program.body.width
        for column, cells in enumerate(self._cells, FIRST_COUNTER):
            if len(values) == width:
                value = values[column]
                for cell in cells:
                    cell.value = value
            else:
                new = values[column::width].tolist()
                for cell, row in zip(cells, self.rows):
                    cell.value = new[row]


def _known(program: Program, values: "array[float]") -> tuple[bool | None, ...]:
    if len(values) == program.body.width:
        return (*map(bool, map(values.__getitem__, program.step_conditions)),)
    columns = [values[column :: program.body.width] for column in program.step_conditions]
    return tuple([True if all(column) else None if any(column) else False for column in columns])


def _evaluated(
    program: Program, inputs: list[GroupNumbers], shared: GroupNumbers, lacks_sums: bool = False
) -> "array[float]":
    """Each row has its own `inputs`, and then the `shared` ones. With `lacks_sums`, some are still 1."""
    if len(inputs) >= _MANY_ROWS:
        # An input that all rows share stays a float, so that most of the work is done once.
        own = np.fromiter(chain.from_iterable(inputs), np.float64).reshape(len(inputs), -1).T
        varies = (own != own[:, :1]).any(1).tolist()
        columns = [*(x if is_own else first for x, is_own, first in zip(own, varies, inputs[0])), *shared]
        table = np.empty((len(inputs), program.body.width))
        with suppress(ArithmeticError, ValueError), np.errstate(all="raise", under="ignore"):
            for index, column in enumerate(program.scalars.call(ARRAYS, columns)):
                table[:, index] = column
            return array("d", table.tobytes())
    values = array("d")
    for row in inputs:
        try:
            values.extend(program.scalars.call(FLOATS, row + shared))
        except (ArithmeticError, ValueError) as error:
            values.extend(_after_fault(program, row + shared, error, lacks_sums))
    return values


def _after_fault(
    program: Program, inputs: GroupNumbers, error: Exception, lacks_sums: bool
) -> Iterator[float]:
    """A float has raised. The plain call may not: it may have a tensor there, or take another branch."""
    names = program.number_kinds
    numbers, rest = inputs[: len(names)], inputs[len(names) :]
    # Adam's own numbers do not depend on its sums, and are judged before those are known.
    if not (program.refuses_division_by_zero and (lacks_sums or not program.stage_count)):
        with suppress(ArithmeticError, ValueError), np.errstate(all="ignore"):
            wide = [*map(np.float64, inputs)]
            if lacks_sums or not program.raises.call(ARRAYS, wide)[0]:
                return map(float, program.scalars.call(ARRAYS, wide))
    listed = f" with {program.describe_numbers(numbers)}" if numbers else ""
    cause = "root of a negative number" if isinstance(error, ValueError) else error
    raise ValueError(f"{program.name} cannot take step {rest[0] + 1:g}{listed}: {cause}") from None


class DeviceScalars(Scalars):
    """For counters that stay on the device, because reading them would make the host wait.

    A group's counters are stacked, so that its row costs the same few launches whatever its size. A column
    that depends on them has an element for each of the group's parameters.
    """

    @torch.no_grad()
    def __init__(self, kernel: Kernel, batch: Batch, numbers: list[GroupNumbers]) -> None:
        super().__init__(kernel, batch, numbers)
        self._sizes = kernel.sizes
        self._members: list[list[int]] = [[] for _ in numbers]
        for index, rank in enumerate(kernel.group_places):
            self._members[rank].append(index)
        self._counters = [
            [[_scalar(batch.states[index][key]) for index in members] for key in self.program.counters]
            for members in self._members
        ]
        self._old = [[*map(torch.stack, counters)] for counters in self._counters]
        self._evaluate()

    def _evaluate(self) -> None:
        self._columns = []
        for numbers, members, old in zip(self.numbers, self._members, self._old):
            device, dtype = old[0].device, widest_float(old[0].device)
            inputs: list[Scalar] = [scalar_for(device, _scalar(x), dtype) for x in numbers]
            if self.program.has_branches:  # A float could raise in a branch that is not taken.
                inputs = [x if isinstance(x, Tensor) else old[0].new_full((), x, dtype=dtype) for x in inputs]
            inputs += [counter.to(dtype) for counter in old]
            # Filled on the device, since a graph could not capture an upload.
            sizes = [old[0].new_full((), n, dtype=dtype) for n in self._sizes[members[0] : members[-1] + 1]]
            inputs.append(torch.stack(sizes) if sizes else 0.0)
            if self.sums is not None:
                inputs += self.sums[members[0] : members[-1] + 1].to(device).unbind(1)
            self._columns.append([*self.program.scalars.call(TENSOR_OPS, inputs)])

    @torch.no_grad()
    def add_sums(self, stage: int, sums: Tensor) -> None:
        super().add_sums(stage, sums)
        self._evaluate()

    def by_row(self) -> Iterator[tuple[list[Any], list[int]]]:
        return zip(self._columns, self._members)

    @torch.no_grad()
    def advance(self, skip: bool | Tensor) -> None:
        for columns, counters, stacked in zip(self._columns, self._counters, self._old):
            for new, own, old in zip(columns[FIRST_COUNTER:], counters, stacked):
                new = new.to(old).expand_as(old) if isinstance(new, Tensor) else torch.full_like(old, new)
                if isinstance(skip, Tensor):
                    new = torch.where(skip.to(old.device), old, new)
                _torch.foreach.copy_(own, new.unbind())


def _scalar(x: Any) -> Any:
    return x.view(()) if isinstance(x, Tensor) and x.dim() else x


def share_of(columns: Sequence[Any], place: int | slice) -> list[Any]:
    """The part of a group's columns that is for some of its parameters."""
    return [x[place] if isinstance(x, Tensor) and x.dim() else x for x in columns]
