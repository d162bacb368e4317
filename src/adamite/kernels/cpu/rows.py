"""The rows of one table that a sparse gradient lists. Time and scratch follow their number."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from adamite import _torch
from adamite.kernels import addresses, sparse
from adamite.kernels.batch import Batch, Verdict
from adamite.kernels.cpu import jobs, loader, threads
from adamite.kernels.cpu.jobs import RowsJob, address_of
from adamite.kernels.kernel import Kernel, Member, Run
from adamite.kernels.scalars import HostTable
from adamite.maths.formats.storage import Squares, as_real

Integers: TypeAlias = NDArray[np.int64]

# Threads share out blocks of rows with about this many elements.
_BLOCK_ELEMENTS = 8192


class Rows(Kernel):
    def __init__(self, members: Sequence[Member], batch: Batch) -> None:
        super().__init__(members, batch)
        self._addresses = addresses.address_table(members, batch)

    def prepare(self, batch: Batch, table: HostTable) -> Run:
        entry = self.entry(batch, 0)
        sparse.check_indices(entry, self.formats)
        indices, values = _torch.sparse_parts(entry.grad.detach())
        values = as_real(values).resolve_neg().contiguous()
        numbers, listings = _sort(sparse.row_numbers(tuple(indices), entry.param.shape).numpy())
        bounds = _bounds(numbers)
        rows, width = len(bounds) - 1, math.prod(values.shape[1:])
        blocks = math.ceil(rows / _rows_in_block(width)) if width else 0
        # A thread sums into the scratch row of its first block.
        scratch = values.new_empty((blocks, width), dtype=self.formats.compute)
        loop = loader.address("rows", jobs.variant_of(self.formats, table))

        def run(verdict: Verdict) -> None:
            scalars = jobs.scalars_with(verdict, table)
            partials = np.zeros((blocks * self.formats.is_measured, len(Squares._fields)))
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
                scalars=address_of(scalars),
                duplicates=jobs.DUPLICATES[batch.settings_of(0).options.duplicates],
                partials=address_of(partials),
            )
            threads.parallel_for(blocks, 1, loop, job)
            if self.formats.is_measured:
                table.squares = torch.from_numpy(partials.sum(0, keepdims=True))

        return run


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
