"""The rows of one table that a sparse gradient lists. Time and scratch follow their number."""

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
from adamite.kernels.cpu import jobs, loader, threads
from adamite.kernels.cpu.jobs import RowsJob, address_of
from adamite.kernels.kernel import Kernel
from adamite.kernels.param import Param
from adamite.kernels.safeguards import ScaleAndSkip
from adamite.kernels.scalars import HostScalars
from adamite.maths.formats.dtypes import as_real
from adamite.maths.formats.element_update import Squares
from adamite.maths.tracing.groups import GroupNumbers

Integers: TypeAlias = NDArray[np.int64]

# Threads share out blocks of rows with about this many elements.
_BLOCK_ELEMENTS = 8192


class Rows(Kernel):
    name = "fused rows"
    reads_counters = takes_addresses = True

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        return obstacles.to_raw_memory(param, tensors, counters, by_rows=True) or loader.obstacle(
            param.formats, param.program.body, required=param.options.insists_on_fused
        )

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        super().__init__(params, batch)
        self._addresses = addresses.address_table(params, batch)

    def scalars(self, batch: Batch, numbers: list[GroupNumbers]) -> HostScalars:
        return HostScalars(self, batch, numbers)

    def check(self, batch: Batch, scalars: HostScalars) -> None:
        sparse.check_indices(self.tensors_of(batch, 0), self.formats)
        self._loop = loader.address("rows", jobs.variant_of(self.formats, scalars))

    def run(self, batch: Batch, scalars: HostScalars, scale_and_skip: ScaleAndSkip) -> Tensor | None:
        indices, values = _torch.sparse_parts(batch.grads[0].detach())
        values = as_real(values).resolve_neg().contiguous()
        numbers, listings = _sort(sparse.row_numbers(tuple(indices), batch.params[0].shape).numpy())
        bounds = _bounds(numbers)
        rows, width = len(bounds) - 1, math.prod(values.shape[1:])
        blocks = math.ceil(rows / _rows_in_block(width)) if width else 0
        # A thread sums into the scratch row of its first block.
        scratch = values.new_empty((blocks, width), dtype=self.formats.compute)
        columns = jobs.scalars_with(scale_and_skip, scalars)
        partials = np.zeros((blocks * self.formats.track_norms, len(Squares._fields)))
        job = RowsJob(
            numbers=address_of(numbers),
            listings=address_of(listings),
            rows=rows,
            bounds=address_of(bounds),
            rows_in_block=_rows_in_block(width),
            width=width,
            values=address_of(values),
            value_stride=width * values.itemsize,
            scratch=address_of(scratch),
            scratch_stride=width * scratch.itemsize,
            addresses=address_of(self._addresses),
            scalars=address_of(columns),
            duplicates=jobs.DUPLICATES[batch.options_of(0).duplicates],
            partials=address_of(partials),
        )
        threads.parallel_for(blocks, 1, self._loop, job)
        return torch.from_numpy(partials.sum(0, keepdims=True)) if self.formats.track_norms else None


def _rows_in_block(width: int) -> int:
    return _BLOCK_ELEMENTS // max(width, 1) + 1


def _bounds(numbers: Integers) -> Integers:
    """Where each run of equal numbers starts, and where the last one ends."""
    starts = np.ones(len(numbers) + 1, bool)
    np.not_equal(numbers[1:], numbers[:-1], out=starts[1:-1])
    return starts.nonzero()[0].astype(np.int64, copy=False)


def _sort(numbers: Integers) -> tuple[Integers, Integers]:
    """The sorted row numbers and where each was listed, keeping equal ones in order."""
    shift = len(numbers).bit_length()
    if int(numbers.max(initial=0)).bit_length() + shift > 63:
        listings = numbers.argsort(kind="stable")
        return numbers[listings], listings
    # Sorting plain keys is vectorised, and several times faster than a stable argsort.
    keys = np.sort(numbers << shift | np.arange(len(numbers)))
    return keys >> shift, keys & (1 << shift) - 1
