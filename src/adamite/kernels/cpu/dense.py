"""One call that updates a whole list of dense tensors, whatever groups they are in."""

from array import array
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from adamite.kernels import tables
from adamite.kernels.batch import Batch, Ticks, Verdict
from adamite.kernels.cpu import jobs, loader, threads
from adamite.kernels.cpu.jobs import BLOCK, CHUNK, DenseJob, SquaresJob, address_of
from adamite.kernels.kernel import Kernel, Member, Run
from adamite.maths.storage import Formats


class Dense(Kernel):
    def __init__(self, members: Sequence[Member], batch: Batch) -> None:
        self._formats, self._count = members[0].formats, len(members)
        table = tables.address_table(members, batch)
        width = len(table) // self._count
        bounds = array("q", accumulate(table[tables.SIZE :: width], initial=0))
        self._chunks, self._blocks = -(-bounds[-1] // CHUNK), -(-bounds[-1] // BLOCK)
        self._kept_alive = table, bounds
        self._addresses, self._bounds = address_of(table), address_of(bounds)
        self._address_stride = width * table.itemsize

    def prepare(self, batch: Batch, ticks: Ticks) -> Run:
        return partial(self._run, loader.address("dense", self._formats, jobs.terms_of(ticks)), batch, ticks)

    def _run(self, loop: int, batch: Batch, ticks: Ticks, verdict: Verdict) -> None:
        coefficients = jobs.coefficient_table(ticks, verdict)
        grads, rows = array("q", batch.grad_addresses), array("q", tables.coefficient_rows(ticks))
        shares = min(self._blocks, torch.get_num_threads())
        tickets = array("q", bytes(8 * shares))
        job = DenseJob(
            self._count,
            self._bounds,
            address_of(grads),
            self._addresses,
            self._address_stride,
            address_of(coefficients),
            address_of(rows),
            jobs.may_flush(batch),
            self._blocks,
            shares,
            address_of(tickets),
        )
        threads.parallel_for(shares, 1, loop, job)

    def gradient_norm(self, batch: Batch) -> Tensor | None:
        dtype = self._formats.grad
        if dtype == torch.float64:  # Its squares can overflow.
            return None
        grads, sums = array("q", batch.grad_addresses), np.zeros(self._chunks)
        job = SquaresJob(self._count, self._bounds, address_of(grads), address_of(sums))
        loop = loader.address("squares", Formats(dtype, dtype, ()))
        threads.parallel_for(self._chunks, BLOCK // CHUNK, loop, job)
        return torch.from_numpy(np.asarray(np.sqrt(sums.sum())))
