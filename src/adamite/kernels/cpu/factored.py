"""`Factored`: the fused CPU kernel for a rule that has values for rows or columns, as Adafactor does."""

import math
from array import array
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adamite.kernels import memory
from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.cpu import abi, loader, threads
from adamite.kernels.cpu.abi import BLOCK, CHUNK, Task, Tile, address_of
from adamite.kernels.cpu.dense import Dense, sum_by_tensor
from adamite.kernels.param import Param
from adamite.kernels.safeguards import ScaleAndSkip
from adamite.kernels.scalars import HostScalars
from adamite.maths.formats.element_update import Squares
from adamite.maths.formats.storage import Formats
from adamite.maths.plain_call import real_shape
from adamite.maths.tracing.graph import Axes
from adamite.maths.tracing.sweeps import SCRATCH, Sweep, Target

# Each shape of tile up to this gets loops of its own. That covers convolutions, and LoRA's low ranks.
_LONGEST_TILE_SIDE = 15
# A tile of this many tiny matrices is a whole number of registers.
_REGISTER = 8
# A matrix is cut into tasks of at least this many rows, so that their sums of the columns take little memory.
_FEWEST_ROWS = 64


class _Stack(NamedTuple):
    """A shape, as a stack of matrices."""

    count: int  # type: ignore[assignment]
    rows: int
    columns: int

    @staticmethod
    def of(weight: Tensor) -> "_Stack":
        *stack, rows, columns = real_shape(weight.shape, weight.dtype)
        return _Stack(math.prod(stack), rows, columns)

    def along(self, axes: Axes) -> "_Stack":
        """Return the shape of a loop over these axes. The values of one axis are taken for a single row."""
        if axes == Axes.BOTH:
            return self
        return _Stack(self.count, 1, {Axes.ROWS: self.rows, Axes.COLUMNS: self.columns}.get(axes, 1))

    @property
    def size(self) -> int:
        return math.prod(self)

    @property
    def tile(self) -> Tile | None:
        if self.columns > _LONGEST_TILE_SIDE:
            return None
        if self.rows > _LONGEST_TILE_SIDE:
            return Tile(1, 1, self.columns)
        fills_registers = self.count % _REGISTER == 0 and self.rows * self.columns <= _LONGEST_TILE_SIDE
        return Tile(_REGISTER if fills_registers else 1, self.rows, self.columns)

    @property
    def rows_per_task(self) -> int:
        return max(_FEWEST_ROWS, BLOCK // self.columns)

    @property
    def tasks_per_matrix(self) -> int:
        return -(-self.rows // self.rows_per_task)

    def cut(self) -> list[tuple[int, int, int]]:
        """List the `start`, `stop` and `sums_offset` of each task."""
        matrix, parts = self.rows * self.columns, self.tasks_per_matrix
        if parts == 1:
            unit = max(matrix, self.tile.size if self.tile else 0)
            length = max(BLOCK // unit, 1) * unit
            return [(start, min(start + length, self.size), 0) for start in range(0, self.size, length)]
        length = self.rows_per_task * self.columns
        return [
            (first + start, first + min(start + length, matrix), part * self.count * self.columns)
            for first in range(0, self.size, matrix)
            for part, start in enumerate(range(0, matrix, length))
        ]


class _Tasks:
    """The tasks of all loops over the same axes."""

    def __init__(self, stacks: Sequence[_Stack]) -> None:
        self.tile = stacks[0].tile
        self.table, self.chunk_bounds = array("q"), array("q", [0])
        chunk, chunk_length = 0, abi.chunk_length(self.tile)
        for tensor, stack in enumerate(stacks):
            for start, stop, offset in stack.cut():
                self.table.extend(Task(tensor, start, stop, stack.rows, stack.columns, chunk, offset))
                chunk += -(-(stop - start) // chunk_length)
            self.chunk_bounds.append(chunk)
        self.count, self.address = len(self.table) // len(Task._fields), address_of(self.table)
        self.most_threads = min(self.count, -(-sum(stack.size for stack in stacks) // BLOCK))


class Factored(Dense):
    """Runs the program's sweeps, its sums and its update, each as one call of a loop over all its tensors.

    It computes its own sums, so that only one kernel's scratch memory is there at a time.
    """

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        if tensors.shard.spread:
            return "its rows or columns are spread over ranks"
        if not tensors.param.numel():
            return "it is empty"
        if not tensors.param.is_contiguous():
            return "its rows are not contiguous"
        for other in tensors.others:
            is_plain = memory.span(other) and other.is_contiguous() and not other.is_neg()
            if not (is_plain and other.is_cpu and other.dtype == param.formats.compute):
                return (
                    f"the state of its rows or columns is not contiguous {param.formats.compute} on the CPU"
                )
        return super().obstacle(param, tensors, counters) or loader.obstacle(
            _with_all_keys(param), param.program.body, required=param.options.insists_on_fused
        )

    @classmethod
    def sharing_key(cls, param: Param, tensors: ParamTensors) -> Hashable | None:
        stack = _Stack.of(tensors.param)
        # Small matrices have nearly as many rows and columns as elements, and so need much scratch memory.
        if stack.count * (stack.rows + stack.columns) > BLOCK and param.program.body.sweeps:
            return None
        return param.formats, *(stack.along(Axes(axes)).tile for axes in range(Axes.BOTH + 1))

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        super().__init__(params, batch)
        self.stages, self._loop_formats = 0, _with_all_keys(params[0])
        body, stacks = self.program.body, [*map(_Stack.of, batch.params)]
        all_axes = {Axes.BOTH, *(sweep.axes for sweep in body.sweeps)}
        self._tasks = {axes: _Tasks([stack.along(axes) for stack in stacks]) for axes in all_axes}

        column_sums = {x.key for sweep in body.sweeps for x in sweep.targets if _sums_columns(sweep, x)}
        scratch_axes = {key: axes for key, axes in zip(body.keys, body.axes) if key.startswith(SCRATCH)}
        self._table, self._scratch_size = array("q"), 0
        # For each key, the offset, count and length of the sums that several tasks have each made a part of.
        partial_columns: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
        for param, stack in zip(params, stacks):
            self._table.frombytes(param.address_row)
            self._table.extend(param.other_addresses)
            for key, axes in scratch_axes.items():
                size, parts = stack.along(axes).size, stack.tasks_per_matrix if key in column_sums else 1
                if parts > 1:
                    partial_columns[key].append((self._scratch_size, parts, size))
                self._table.append(self._scratch_size * self.formats.compute.itemsize)
                self._scratch_size += parts * size
        self._stride = 8 * len(self._table) // len(params)
        self._order: list[tuple[Sweep | int, _Tasks, list[tuple[int, int, int]]]] = [
            (
                work,
                self._tasks[work.axes],
                [x for target in work.targets for x in partial_columns[target.key]],
            )
            if isinstance(work, Sweep)
            else (work, self._tasks[Axes.BOTH], [])
            for work in body.in_order()
        ]

    def run(self, batch: Batch, scalars: HostScalars, scale_and_skip: ScaleAndSkip) -> Tensor | None:
        body, dtype = self.program.body, self.formats.compute
        thread_count = min(torch.get_num_threads(), self._tasks[Axes.BOTH].most_threads)
        scratch = torch.zeros(self._scratch_size, dtype=dtype, device="cpu")
        buffers = scratch.new_empty(thread_count * len(body.keys) * CHUNK)
        # These are the fields of `abi.MatrixArguments` from `tensor_count` on, and what follows them.
        shared = [len(batch.params), address_of(self._table), address_of(scalars.rows)]
        shared += scratch.data_ptr(), buffers.data_ptr(), self._stride
        shared += *batch.grad_addresses, 0
        values, squares = abi.final_scalars(scalars, scale_and_skip), None

        def call(loop: int, tasks: _Tasks, sum_count: int = 0) -> Any:
            partial_sums = np.zeros((tasks.chunk_bounds[-1] + 1, sum_count)) if sum_count else None
            sums_address = 0 if partial_sums is None else address_of(partial_sums)
            own = tasks.count, tasks.address, address_of(values), sums_address
            threads.parallel_for(min(thread_count, tasks.most_threads), 1, loop, [*own, *shared])
            return sum_by_tensor(partial_sums, tasks.chunk_bounds) if sum_count else None

        for loop, (work, tasks, partial_columns) in zip(self._loops[scalars.known], self._order):
            if isinstance(work, Sweep):
                call(loop, tasks)
                for start, parts, size in partial_columns:
                    scratch[start : start + size] = (
                        scratch[start : start + parts * size].view(parts, -1).sum(0)
                    )
            elif work < len(body.sum_stages):
                scalars.add_sums(work, call(loop, tasks, len(body.sums_in(work))))
                values = abi.final_scalars(scalars, scale_and_skip)
            else:
                scalars.advance(False)  # A counter may depend on the sums.
                squares = call(loop, tasks, len(Squares._fields) * self.formats.track_norms)
        return squares

    def _loops_for(self, scalars: HostScalars) -> list[int]:
        spec = abi.loop_spec(self._loop_formats, scalars)
        loops = [loader.address("matrices", spec, work, tasks.tile) for work, tasks, _ in self._order]
        return self._loops.setdefault(scalars.known, loops)


def _with_all_keys(param: Param) -> Formats:
    """Return the formats as a loop sees them, in which other entries and scratch memory are more arrays."""
    formats = param.formats
    more = [key for key in param.program.body.keys if key not in (*formats.stored, *formats.pair)]
    return formats._replace(state=(*formats.state, *((key, formats.compute) for key in more)))


def _sums_columns(sweep: Sweep, target: Target) -> bool:
    return sweep.axes == Axes.BOTH and target.axis is Axes.ROWS
