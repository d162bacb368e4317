"""The loops that connect the elements of a matrix with the values of its rows and columns.

A rule's formulas stay elementwise. Before one runs on a chunk, the values that it reads are spread out into a
buffer with one for each element. Terms that are to be summed along an axis go through a buffer too. The
buffers stay in the cache, and the formulas run on full vectors however short the rows are.

A chunk is visited in runs. A run is a `Tile` if the loop is compiled for one, and otherwise part of a row.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import torch

from adamite.kernels.cpu import inner_loops
from adamite.kernels.cpu.abi import Task, Tile
from adamite.kernels.cpu.vectors import Vector, VectorOps
from adamite.kernels.cpu.words import DOUBLE, Variable, Word, while_
from adamite.maths.tracing.graph import Axes
from adamite.maths.tracing.sweeps import Target


class _Run(NamedTuple):
    start: Word
    stop: Word
    # Its first row and its matrix, both counted through the whole stack.
    row: Word
    matrix: Word
    # Adding this to the index of an element in that row gives its column, counted through the whole stack.
    to_column: Word


class Chunk(NamedTuple):
    """Some adjacent values of a task, in a loop over `axes`."""

    task: Task
    start: Word
    stop: Word
    axes: Axes
    tile: Tile | None
    dtype: torch.dtype

    def spread(self, sources: Sequence[tuple[Word, Axes, Word]]) -> None:
        """Emit the copies of some arrays, each given with its axes, to their buffers."""
        with self._each_run() as run:
            for source, axes, buffer in sources:
                if self.tile is not None:
                    self._spread_tile(self.tile, run, source, axes, buffer)
                elif axes == Axes.COLUMNS:
                    inner_loops.sweep(run.start, run.stop, partial(self._copy, source, run.to_column, buffer))
                else:
                    value = self._ops(1).load(source, run.row if axes else run.matrix, self.dtype)
                    inner_loops.sweep(run.start, run.stop, partial(self._fill, value, buffer))

    def reduce(self, buffers: Mapping[Target, Word], arrays: Mapping[str, Word]) -> None:
        """Emit the sums of buffered terms along an axis, which are added to the targets' arrays."""
        with self._each_run() as run:
            for target, buffer in buffers.items():
                sums, is_by_column = arrays[target.key], self.axes == Axes.BOTH and target.axis is Axes.ROWS
                share = self._share(target, self.task.rows if is_by_column else self.task.columns)
                to_column = run.to_column + self.task.sums_offset
                if self.tile is not None:
                    index = run.start + to_column if is_by_column else run.row
                    self._add(share, sums, index, self._sum_tile(self.tile, run, buffer, is_by_column))
                elif is_by_column:
                    inner_loops.sweep(
                        run.start, run.stop, partial(self._add_row, share, sums, to_column, buffer)
                    )
                else:
                    (total,) = inner_loops.totals(
                        run.start, run.stop, partial(self._terms, buffer), 1, self.dtype
                    )
                    one = self._ops(1)
                    self._add(share, sums, run.row, one.cast(one.splat(total, torch.float64), self.dtype))

    def _spread_tile(self, tile: Tile, run: _Run, source: Word, axes: Axes, buffer: Word) -> None:
        places = range(tile.size)
        if axes == Axes.COLUMNS:
            first, lanes = run.start + run.to_column, [place % tile.columns for place in places]
        else:
            first, lanes = (
                run.row if axes else run.matrix,
                [place // tile.columns if axes else 0 for place in places],
            )
        values = self._ops(max(lanes) + 1).load(source, first, self.dtype)
        self._ops(tile.size).store(buffer, run.start, self._lanes(values, lanes))

    def _sum_tile(self, tile: Tile, run: _Run, buffer: Word, is_by_column: bool) -> Vector:
        terms = self._ops(tile.size).load(buffer, run.start, self.dtype)
        rows = [range(first, first + tile.columns) for first in range(0, tile.size, tile.columns)]
        return reduce(add, [self._lanes(terms, lanes) for lanes in (rows if is_by_column else zip(*rows))])

    def _copy(self, source: Word, offset: Word, buffer: Word, xp: VectorOps, index: Word) -> None:
        xp.store(buffer, index, xp.load(source, index + offset, self.dtype))

    def _fill(self, value: Vector, buffer: Word, xp: VectorOps, index: Word) -> None:
        xp.store(buffer, index, self._lanes(value, [0] * xp.width))

    def _terms(self, buffer: Word, xp: VectorOps, index: Word) -> list[Vector]:
        return [xp.load(buffer, index, self.dtype)]

    def _add_row(
        self, share: Vector, sums: Word, offset: Word, buffer: Word, xp: VectorOps, index: Word
    ) -> None:
        self._add(share, sums, index + offset, xp.load(buffer, index, self.dtype))

    def _add(self, share: Vector, sums: Word, index: Word, terms: Vector) -> None:
        xp = terms.xp
        xp.store(sums, index, terms * self._lanes(share, [0] * xp.width) + xp.load(sums, index, self.dtype))

    def _share(self, target: Target, length: Word) -> Vector:
        """Return the factor on each term: 1 in a sum, and the inverse of the axis's length in a mean."""
        builder, one = self.start.builder, self._ops(1)
        count = builder.sitofp(length.value, DOUBLE) if target.reduction == "mean_over" else DOUBLE(1)
        return one.cast(one.splat(builder.fdiv(DOUBLE(1), count), torch.float64), self.dtype)

    def _ops(self, width: int) -> VectorOps:
        return VectorOps(self.start.builder, width)

    def _lanes(self, x: Vector, lanes: Sequence[int]) -> Vector:
        xp = self._ops(len(lanes))
        return Vector(xp, xp.shuffle(x, x, lanes), self.dtype)

    @contextmanager
    def _each_run(self) -> Iterator[_Run]:
        """Emit a loop over the runs. It counts the rows, since dividing takes longer than a short run."""
        builder, rows, tile = self.start.builder, self.task.rows, self.tile
        columns, stride = (self.start.like(tile.columns), tile.rows) if tile else (self.task.columns, 1)
        first_row = self.start // columns
        row, matrix, rows_done, start = (
            Variable(builder, x.value) for x in (first_row, first_row // rows, first_row % rows, self.start)
        )
        with while_(builder, lambda: start.word() < self.stop):
            end, to_column = (row.word() + stride) * columns, (matrix.word() - row.word()) * columns
            yield _Run(start.word(), end.at_most(self.stop), row.word(), matrix.word(), to_column)
            is_last = (rows_done.word() + stride).equals(rows)
            start.set(end.value)
            row.set((row.word() + stride).value)
            matrix.set(is_last.select(matrix.word() + 1, matrix.word()).value)
            rows_done.set(is_last.select(0, rows_done.word() + stride).value)
