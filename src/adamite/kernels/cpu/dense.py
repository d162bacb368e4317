"""One call that updates a whole list of dense tensors, whatever groups they are in."""

from array import array
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from adamite.kernels import addresses
from adamite.kernels.batch import Batch, Verdict
from adamite.kernels.cpu import jobs, loader, threads
from adamite.kernels.cpu.jobs import BLOCK, CHUNK, address_of
from adamite.kernels.kernel import Kernel, Member, Run
from adamite.kernels.scalars import HostTable
from adamite.maths.formats.storage import Squares


class Dense(Kernel):
    def __init__(self, members: Sequence[Member], batch: Batch) -> None:
        super().__init__(members, batch)
        self._addresses, count = addresses.address_table(members, batch), len(members)
        width = len(self._addresses) // count
        sizes = self._addresses[addresses.SIZE :: width]
        self._bounds = array("q", accumulate([(size + CHUNK - 1) // CHUNK for size in sizes], initial=0))
        self._most_threads = -(-sum(sizes) // BLOCK)
        # The first words of a `DenseJob`.
        self._head = count, address_of(self._bounds), address_of(self._addresses), 8 * width
        # By the known conditions: the loop of each stage of sums, and then that of the update.
        self._loops: dict[tuple[bool | None, ...], list[int]] = {}

    def prepare(self, batch: Batch, table: HostTable) -> Run:
        loop = (self._loops.get(table.known) or self._loops_for(table))[-1]
        if self.formats.is_measured:
            return partial(self._update_and_measure, loop, batch, table)
        return partial(self._call, loop, batch, table, 0)

    def _update_and_measure(self, loop: int, batch: Batch, table: HostTable, verdict: Verdict) -> None:
        table.squares = self._totals(loop, len(Squares._fields), batch, table, verdict)

    def _loops_for(self, table: HostTable) -> list[int]:
        if (loops := self._loops.get(table.known)) is None:
            variant = jobs.variant_of(self.formats, table)
            loops = [loader.address("sums", variant, stage) for stage in range(len(variant.body.stages))]
            loops = self._loops[table.known] = [*loops, loader.address("update", variant)]
        return loops

    def _call(
        self, loop: int, batch: Batch, table: HostTable | None, partials: int, verdict: Verdict
    ) -> None:
        shares = (
            self._most_threads if self._most_threads < 2 else min(self._most_threads, torch.get_num_threads())
        )
        scalars = rows = 0
        if table is not None:
            values = jobs.scalars_with(verdict, table)
            scalars, rows = values.buffer_info()[0], table.rows.buffer_info()[0]
        job = [*self._head, scalars, rows, partials, shares, *batch.grad_addresses, *[0] * shares]
        threads.parallel_for(shares, 1, loop, job)

    def sums(self, batch: Batch, table: HostTable, stage: int, verdict: Verdict) -> Tensor:
        count = len(self.program.body.sums_in(stage))
        return self._totals(self._loops_for(table)[stage], count, batch, table, verdict)

    def _totals(self, loop: int, count: int, batch: Batch, table: HostTable, verdict: Verdict) -> Tensor:
        """For a loop that leaves `count` sums for each chunk: those of each tensor."""
        # `reduceat` gives an empty tensor the next one's first part, and needs one to follow the last.
        bounds = np.asarray(self._bounds)
        partials = np.zeros((bounds[-1] + 1, count))
        self._call(loop, batch, table, address_of(partials), verdict)
        with np.errstate(all="ignore"):
            totals = np.add.reduceat(partials, bounds)[:-1]
        return torch.from_numpy(np.where((bounds[1:] > bounds[:-1])[:, None], totals, 0.0))

    def gradient_norm(self, batch: Batch) -> Tensor | None:
        if self.formats.grad == torch.float64:  # Its squares can overflow.
            return None
        partials = np.zeros(self._bounds[-1])
        self._call(
            loader.address("squares", (self.formats.grad,)), batch, None, address_of(partials), Verdict()
        )
        return torch.from_numpy(np.asarray(np.sqrt(partials.sum())))
