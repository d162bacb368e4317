"""`Rows`: the fused CPU kernel for sparse gradients."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamite import _torch
from adamite.kernels import addresses, obstacles, sparse
from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.cpu import abi, loader, threads
from adamite.kernels.cpu.abi import RowsArguments, address_of
from adamite.kernels.kernel import Kernel
from adamite.kernels.param import Param
from adamite.kernels.safeguards import ScaleAndSkip
from adamite.kernels.scalars import HostScalars
from adamite.maths.formats.dtypes import as_real
from adamite.maths.formats.element_update import Squares
from adamite.maths.tracing.groups import GroupNumbers

Integers: TypeAlias = NDArray[np.int64]

# A thread takes whole blocks of rows. A block has about this many elements.
_BLOCK_ELEMENTS = 8192


class Rows(Kernel):
    """Updates the rows of one table that its gradient lists.

    Its time and scratch memory grow with the number of those rows, and not with the size of the table.
    """

    name = "fused rows"
    reads_counters = takes_addresses = True

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        if sparse.moving_arrays(tensors, param.options):
            return "its momentum moves rows that the gradient does not list"
        return obstacles.to_raw_memory(param, tensors, counters, by_rows=True) or loader.obstacle(
            param.formats, param.program.body, required=param.options.insists_on_fused
        )

    @classmethod
    def sharing_key(cls, param: Param, tensors: ParamTensors) -> None:
        return None

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        super().__init__(params, batch)
        self._addresses = addresses.address_table(params, batch)

    def scalars(self, batch: Batch, numbers: list[GroupNumbers]) -> HostScalars:
        return HostScalars(self, batch, numbers)

    def check(self, batch: Batch, scalars: HostScalars) -> None:
        sparse.check_gradient(batch, 0, self.formats)
        self._loop = loader.address("rows", abi.loop_spec(self.formats, scalars))

    def run(self, batch: Batch, scalars: HostScalars, scale_and_skip: ScaleAndSkip) -> Tensor | None:
        indices, values = _torch.sparse_parts(batch.grads[0].detach())
        values = as_real(values).resolve_neg().contiguous()
        row_numbers, positions = _sort(sparse.row_numbers(tuple(indices), batch.params[0].shape).numpy())
        run_bounds = _run_bounds(row_numbers)
        row_count, width = len(run_bounds) - 1, math.prod(values.shape[1:])
        rows_per_block = _BLOCK_ELEMENTS // max(width, 1) + 1
        block_count = math.ceil(row_count / rows_per_block) if width else 0
        # Each thread uses the scratch row of its first block.
        scratch = values.new_empty((block_count, width), dtype=self.formats.compute)
        final_scalars = abi.final_scalars(scalars, scale_and_skip)
        partial_sums = np.zeros((block_count * self.formats.track_norms, len(Squares._fields)))
        arguments = RowsArguments(
            row_numbers=address_of(row_numbers),
            positions=address_of(positions),
            row_count=row_count,
            run_bounds=address_of(run_bounds),
            rows_per_block=rows_per_block,
            width=width,
            values=address_of(values),
            value_stride=width * values.itemsize,
            scratch=address_of(scratch),
            scratch_stride=width * scratch.itemsize,
            address_row=address_of(self._addresses),
            scalars=address_of(final_scalars),
            duplicates=abi.DUPLICATES[batch.options_of(0).duplicates],
            partial_sums=address_of(partial_sums),
        )
        threads.parallel_for(block_count, 1, self._loop, arguments)
        return torch.from_numpy(partial_sums.sum(0, keepdims=True)) if self.formats.track_norms else None


def _run_bounds(numbers: Integers) -> Integers:
    """Return the index at which each run of equal numbers starts, and then the end of the last run."""
    is_start = np.ones(len(numbers) + 1, bool)
    np.not_equal(numbers[1:], numbers[:-1], out=is_start[1:-1])
    return is_start.nonzero()[0].astype(np.int64, copy=False)


def _sort(numbers: Integers) -> tuple[Integers, Integers]:
    """Sort the row numbers stably, and return them with the position that each one had."""
    shift = len(numbers).bit_length()
    if int(numbers.max(initial=0)).bit_length() + shift > 63:
        positions = numbers.argsort(kind="stable")
        return numbers[positions], positions
    # Each key holds a number and its position. A plain sort is vectorised, and several times faster.
    keys = np.sort(numbers << shift | np.arange(len(numbers)))
    return keys >> shift, keys & (1 << shift) - 1
