"""The loops that connect the elements of a matrix with the values of its rows and columns.

A rule's formulas stay elementwise, and a chunk of elements is visited in runs. Where rows are long, a run is
a row, in which the row's own value is a constant and the columns' values are an ordinary array.

Short rows would leave most lanes of a vector idle. There a run is a `Tile`, and the values that a formula
reads are first spread out into a buffer with one for each element. Terms that are to be summed along an axis
always go through such a buffer, which stays in the cache.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from operator import add
from typing import NamedTuple

import numpy as np
import torch

from adamite.kernels.cpu import inner_loops
from adamite.kernels.cpu.abi import Task, Tile
from adamite.kernels.cpu.inner_loops import ParamLoops
from adamite.kernels.cpu.vectors import Vector, VectorOps
from adamite.kernels.cpu.words import DOUBLE, Variable, Word, while_
from adamite.maths.tracing.graph import Axes
from adamite.maths.tracing.sweeps import Target


class _Run(NamedTuple):
    start: Word
    stop: Word
    # Its first row and its first matrix, both counted through the whole stack.
    row: Word
    matrix: Word
    # Adding this to the index of an element in that row gives its column, counted through the whole stack.
    to_column: Word

    def first_index(self, axes: Axes) -> Word:
        """Return where the run begins in an array that has these axes."""
        return {Axes.NONE: self.matrix, Axes.ROWS: self.row, Axes.COLUMNS: self.start + self.to_column}[axes]


class Chunk(NamedTuple):
    """Some adjacent values of a task, in a loop over `axes`.

    Attributes:
        arrays: The address of each array.
        buffers: The address of each key's buffer, shifted so that a value has the same index as in the loop.
    """

    task: Task
    start: Word
    stop: Word
    axes: Axes
    tile: Tile | None
    dtype: torch.dtype
    arrays: Mapping[str, Word]
    buffers: Mapping[str, Word]

    @contextmanager
    def spans(self, loops: ParamLoops, smaller: Mapping[str, Axes]) -> Iterator[tuple[Word, Word]]:
        """Emit a loop over spans, in which `loops` can read these arrays as if they had all of `axes`."""
        loops.arrays = {**self.arrays}
        if self.tile is not None or not smaller:
            if smaller:
                self._spread(smaller)
            loops.arrays |= {key: self.buffers[key] for key in smaller}
            yield self.start, self.stop
            return
        with self._each_run() as run:
            for key, axes in smaller.items():
                if axes == Axes.COLUMNS:
                    loops.arrays[key] += run.to_column * self.dtype.itemsize
                else:
                    loops.constants[key] = self._ops(1).load(
                        self.arrays[key], run.first_index(axes), self.dtype
                    )
            yield run.start, run.stop

    def reduce(self, targets: Sequence[Target]) -> None:
        """Emit the sums of buffered terms along an axis, which are added to the targets' arrays."""
        with self._each_run() as run:
            for target in targets:
                sums, buffer = self.arrays[target.key], self.buffers[target.key]
                is_by_column = self.axes == Axes.BOTH and target.axis is Axes.ROWS
                share = self._share(target, self.task.rows if is_by_column else self.task.columns)
                to_column = run.to_column + self.task.sums_offset
                if self.tile is not None:
                    terms = self._ops(self.tile.size).load(buffer, run.start, self.dtype)
                    slices = np.moveaxis(
                        np.arange(self.tile.size).reshape(self.tile), 1 if is_by_column else 2, 0
                    )
                    totals = reduce(add, [terms.lanes(each.ravel().tolist()) for each in slices])
                    self._add(share, sums, run.start + to_column if is_by_column else run.row, totals)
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

    def _spread(self, smaller: Mapping[str, Axes]) -> None:
        assert self.tile is not None
        count, rows, columns = self.tile
        with self._each_run() as run:
            for key, axes in smaller.items():
                shape = count, rows if Axes.ROWS in axes else 1, columns if axes == Axes.COLUMNS else 1
                places = np.arange(np.prod(shape)).reshape(shape)
                values = self._ops(places.size).load(self.arrays[key], run.first_index(axes), self.dtype)
                spread = values.lanes(np.broadcast_to(places, self.tile).ravel().tolist())
                spread.xp.store(self.buffers[key], run.start, spread)

    def _terms(self, buffer: Word, xp: VectorOps, index: Word) -> list[Vector]:
        return [xp.load(buffer, index, self.dtype)]

    def _add_row(
        self, share: Vector, sums: Word, offset: Word, buffer: Word, xp: VectorOps, index: Word
    ) -> None:
        self._add(share, sums, index + offset, xp.load(buffer, index, self.dtype))

    def _add(self, share: Vector, sums: Word, index: Word, terms: Vector) -> None:
        xp = terms.xp
        xp.store(sums, index, terms * xp.repeat(share) + xp.load(sums, index, self.dtype))

    def _share(self, target: Target, length: Word) -> Vector:
        """Return the factor on each term: 1 in a sum, and the inverse of the axis's length in a mean."""
        builder, one = self.start.builder, self._ops(1)
        count = builder.sitofp(length.value, DOUBLE) if target.reduction == "mean_over" else DOUBLE(1)
        return one.cast(one.splat(builder.fdiv(DOUBLE(1), count), torch.float64), self.dtype)

    def _ops(self, width: int) -> VectorOps:
        return VectorOps(self.start.builder, width)

    @contextmanager
    def _each_run(self) -> Iterator[_Run]:
        """Emit a loop over the runs. It counts the rows, since dividing takes longer than a short run."""
        builder, rows, tile = self.start.builder, self.task.rows, self.tile
        columns = self.start.like(tile.columns) if tile else self.task.columns
        matrices, stride = (tile.matrices, tile.matrices * tile.rows) if tile else (1, 1)
        first_row = self.start // columns
        row, matrix, rows_done, start = (
            Variable(builder, x.value) for x in (first_row, first_row // rows, first_row % rows, self.start)
        )
        with while_(builder, lambda: start.word() < self.stop):
            end, to_column = (row.word() + stride) * columns, (matrix.word() - row.word()) * columns
            yield _Run(start.word(), end.at_most(self.stop), row.word(), matrix.word(), to_column)
            is_last = rows <= rows_done.word() + stride
            start.set(end.value)
            row.set((row.word() + stride).value)
            matrix.set(is_last.select(matrix.word() + matrices, matrix.word()).value)
            rows_done.set(is_last.select(0, rows_done.word() + stride).value)
