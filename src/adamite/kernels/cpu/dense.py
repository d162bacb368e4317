"""`Dense`: the fused CPU kernel for dense gradients."""

from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adamite.kernels import addresses, obstacles
from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.cpu import abi, loader, threads
from adamite.kernels.cpu.abi import BLOCK, CHUNK, address_of
from adamite.kernels.kernel import Kernel
from adamite.kernels.param import Param
from adamite.kernels.safeguards import NO_SCALE_OR_SKIP, ScaleAndSkip
from adamite.kernels.scalars import HostScalars
from adamite.maths.formats.element_update import Squares
from adamite.maths.tracing.groups import GroupNumbers


class Dense(Kernel):
    """Updates all its tensors in one call of a compiled loop, whatever groups they are in."""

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
        self._chunk_bounds = array("q", accumulate([-(-size // CHUNK) for size in sizes], initial=0))
        self._most_threads = -(-sum(sizes) // BLOCK)
        # These are the first fields of `abi.DenseArguments`, which are the same on every step.
        self._fixed_arguments = count, address_of(self._chunk_bounds), address_of(self._addresses), 8 * width
        # For each value of `HostScalars.known`: the loop of each stage of sums, and then the update's loop.
        self._loops: dict[tuple[bool | None, ...], list[int]] = {}

    def scalars(self, batch: Batch, numbers: list[GroupNumbers]) -> HostScalars:
        return HostScalars(self, batch, numbers)

    def check(self, batch: Batch, scalars: HostScalars) -> None:
        if scalars.known not in self._loops:
            self._loops_for(scalars)

    def sums(self, batch: Batch, scalars: HostScalars, stage: int, scale_and_skip: ScaleAndSkip) -> Tensor:
        loop, sum_count = self._loops_for(scalars)[stage], len(self.program.body.sums_in(stage))
        return sum_by_tensor(self._call(loop, batch, scalars, scale_and_skip, sum_count), self._chunk_bounds)

    def run(self, batch: Batch, scalars: HostScalars, scale_and_skip: ScaleAndSkip) -> Tensor | None:
        sum_count = len(Squares._fields) if self.formats.track_norms else 0
        partial_sums = self._call(self._loops[scalars.known][-1], batch, scalars, scale_and_skip, sum_count)
        return sum_by_tensor(partial_sums, self._chunk_bounds) if sum_count else None

    def gradient_norm(self, batch: Batch) -> Tensor | None:
        if self.formats.grad == torch.float64:  # The squares could overflow, which tensor ops guard against.
            return None
        loop = loader.address("gradient_squares", (self.formats.grad,))
        partial_sums = self._call(loop, batch, None, NO_SCALE_OR_SKIP, 1)
        return torch.from_numpy(np.asarray(np.sqrt(partial_sums[:-1, 0].sum())))

    def _loops_for(self, scalars: HostScalars) -> list[int]:
        """Compile `outer_loops.sums` and `outer_loops.update`, by name so that llvmlite loads late."""
        if (loops := self._loops.get(scalars.known)) is None:
            spec = abi.loop_spec(self.formats, scalars)
            loops = [loader.address("sums", spec, stage) for stage in range(self.stages)]
            loops = self._loops[scalars.known] = [*loops, loader.address("update", spec)]
        return loops

    def _call(
        self,
        loop: int,
        batch: Batch,
        scalars: HostScalars | None,
        scale_and_skip: ScaleAndSkip,
        sum_count: int,
    ) -> Any:
        """Run a loop over all tensors, and return its partial sums, or None if `sum_count` is zero.

        The result has a line for each chunk, and then a line of zeros that `sum_by_tensor` needs.
        """
        shares = self._most_threads
        if shares > 1:
            shares = min(shares, torch.get_num_threads())
        values_address = rows_address = sums_address = 0
        if scalars is not None:
            values = abi.final_scalars(scalars, scale_and_skip)
            values_address, rows_address = values.buffer_info()[0], scalars.rows.buffer_info()[0]
        partial_sums = None
        if sum_count:
            partial_sums = np.zeros((self._chunk_bounds[-1] + 1, sum_count))
            sums_address = address_of(partial_sums)
        arguments = [*self._fixed_arguments, values_address, rows_address, sums_address, shares]
        threads.parallel_for(shares, 1, loop, [*arguments, *batch.grad_addresses, *[0] * shares])
        return partial_sums


def sum_by_tensor(partial_sums: Any, chunk_bounds: "array[int]") -> Tensor:
    """Add up the chunks of each tensor, and return a line of sums for each."""
    bounds = np.asarray(chunk_bounds)
    # `reduceat` needs a line at the last bound, and gives an empty tensor the next tensor's first line.
    with np.errstate(all="ignore"):
        totals = np.add.reduceat(partial_sums, bounds)[:-1]
    return torch.from_numpy(np.where((bounds[1:] > bounds[:-1])[:, None], totals, 0.0))
