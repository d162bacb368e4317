"""One call that updates a whole list of dense tensors, whatever groups they are in."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from adamite.kernels import addresses, obstacles
from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.cpu import jobs, loader, threads
from adamite.kernels.cpu.jobs import BLOCK, CHUNK, address_of
from adamite.kernels.kernel import Kernel
from adamite.kernels.param import Param
from adamite.kernels.safeguards import ScaleAndSkip
from adamite.kernels.scalars import HostScalars
from adamite.maths.formats.element_update import Squares
from adamite.maths.tracing.groups import GroupNumbers


class Dense(Kernel):
    name = "fused"
    reads_counters = takes_addresses = True

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        return obstacles.to_raw_memory(param, tensors, counters) or loader.obstacle(
            param.formats, param.program.body, required=param.options.insists_on_fused
        )

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        super().__init__(params, batch)
        self._addresses, count = addresses.address_table(params, batch), len(params)
        width = len(self._addresses) // count
        sizes = self._addresses[addresses.SIZE :: width]
        self._bounds = array("q", accumulate([(size + CHUNK - 1) // CHUNK for size in sizes], initial=0))
        self._most_threads = -(-sum(sizes) // BLOCK)
        # The first words of a `DenseJob`.
        self._head = count, address_of(self._bounds), address_of(self._addresses), 8 * width
        # By the known conditions: the loop of each stage of sums, and then that of the update.
        self._loops: dict[tuple[bool | None, ...], list[int]] = {}

    def scalars(self, batch: Batch, numbers: list[GroupNumbers]) -> HostScalars:
        return HostScalars(self, batch, numbers)

    def check(self, batch: Batch, scalars: HostScalars) -> None:
        if scalars.known not in self._loops:
            self._loops_for(scalars)

    def run(self, batch: Batch, scalars: HostScalars, scale_and_skip: ScaleAndSkip) -> Tensor | None:
        loop = self._loops[scalars.known][-1]
        if self.formats.track_norms:
            return self._totals(loop, len(Squares._fields), batch, scalars, scale_and_skip)
        self._call(loop, batch, scalars, 0, scale_and_skip)
        return None

    def _loops_for(self, scalars: HostScalars) -> list[int]:
        if (loops := self._loops.get(scalars.known)) is None:
            variant = jobs.variant_of(self.formats, scalars)
            loops = [loader.address("sums", variant, stage) for stage in range(len(variant.body.sum_stages))]
            loops = self._loops[scalars.known] = [*loops, loader.address("update", variant)]
        return loops

    def _call(
        self,
        loop: int,
        batch: Batch,
        scalars: HostScalars | None,
        partials: int,
        scale_and_skip: ScaleAndSkip,
    ) -> None:
        shares = (
            self._most_threads if self._most_threads < 2 else min(self._most_threads, torch.get_num_threads())
        )
        values_address = rows = 0
        if scalars is not None:
            values = jobs.scalars_with(scale_and_skip, scalars)
            values_address, rows = values.buffer_info()[0], scalars.rows.buffer_info()[0]
        job = [*self._head, values_address, rows, partials, shares, *batch.grad_addresses, *[0] * shares]
        threads.parallel_for(shares, 1, loop, job)

    def sums(self, batch: Batch, scalars: HostScalars, stage: int, scale_and_skip: ScaleAndSkip) -> Tensor:
        count = len(self.program.body.sums_in(stage))
        return self._totals(self._loops_for(scalars)[stage], count, batch, scalars, scale_and_skip)

    def _totals(
        self, loop: int, count: int, batch: Batch, scalars: HostScalars, scale_and_skip: ScaleAndSkip
    ) -> Tensor:
        """For a loop that leaves `count` sums for each chunk: those of each tensor."""
        # `reduceat` gives an empty tensor the next one's first part, and needs one to follow the last.
        bounds = np.asarray(self._bounds)
        partials = np.zeros((bounds[-1] + 1, count))
        self._call(loop, batch, scalars, address_of(partials), scale_and_skip)
        with np.errstate(all="ignore"):
            totals = np.add.reduceat(partials, bounds)[:-1]
        return torch.from_numpy(np.where((bounds[1:] > bounds[:-1])[:, None], totals, 0.0))

    def gradient_norm(self, batch: Batch) -> Tensor | None:
        if self.formats.grad == torch.float64:  # Its squares can overflow.
            return None
        partials = np.zeros(self._bounds[-1])
        self._call(
            loader.address("squares", (self.formats.grad,)), batch, None, address_of(partials), ScaleAndSkip()
        )
        return torch.from_numpy(np.asarray(np.sqrt(partials.sum())))
