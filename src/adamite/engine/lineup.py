"""The parameters that take part in one step, shared out among kernels.

Everything slow is in the records, so a lineup costs much less than a step. A loop in which other
parameters have gradients on every step simply gets a new one each time.
"""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from adamite.engine import averages, clocks
from adamite.engine.overlaps import Footprint
from adamite.engine.record import Record, cohort
from adamite.engine.routing import OVERLAPPING, Path, offload_problem
from adamite.engine.sighting import Stretch, renewed
from adamite.kernels import cpu, offload, triton
from adamite.kernels.batch import Batch, ParameterError, Ticks
from adamite.kernels.kernel import Kernel, Run
from adamite.kernels.tensor_ops.foreach import Foreach
from adamite.kernels.tensor_ops.single_tensor import SingleTensor
from adamite.kernels.tensor_ops.torch_fused import TorchFused
from adamite.maths.slots import PACKED_MOMENTS

_KERNELS: dict[Path, type[Kernel]] = {
    Path.FOREACH: Foreach,
    Path.FUSED_CPU: cpu.Dense,
    Path.FUSED_ROWS: cpu.Rows,
    Path.TORCH_FUSED: TorchFused,
    Path.TRITON: triton.Triton,
}


class Job(NamedTuple):
    """A task's part of one step. It has passed every check, and nothing has been written yet."""

    kernel: Kernel
    clocks: clocks.Clocks
    batch: Batch
    ticks: Ticks
    run: Run


class Task(NamedTuple):
    """A kernel with the parameters that it updates. `indices` is None for all of them."""

    kernel: Kernel
    clocks: clocks.Clocks
    indices: Sequence[int] | None
    # Which of its own parameters have both a sparse gradient and an average of their weights.
    averaged_tables: Sequence[int] = ()

    def prepare(self, batch: Batch) -> Job:
        kernel, own_clocks, indices, averaged_tables = self
        part = batch if indices is None else batch.select(indices)
        ticks = own_clocks.read(part)
        run = kernel.prepare(part, ticks)
        if averaged_tables:
            run = partial(averages.run_and_average_all_rows, run, part, ticks, averaged_tables)
        return Job(kernel, own_clocks, part, ticks, run)


class Lineup:
    def __init__(self, records: Sequence[Record], batch: Batch, stretches: list[Stretch]) -> None:
        """`stretches` are those that this step compared, before it replaced any records."""
        self.records = records
        self._stretches, self._stretches_are_renewed = stretches, False
        self._grad_lengths = array("Q", [record.look.grad_length for record in records])
        # The indices of the parameters that are taken off their own route.
        self.overlapping = self._find_overlaps(batch.grad_addresses)
        for index in self.overlapping:
            if offload.applies(batch.params[index], records[index].look.options):
                raise ParameterError(batch.positions[index], offload_problem(OVERLAPPING))
        self.packed = [
            index for index, record in enumerate(records) if PACKED_MOMENTS.key in record.look.keys
        ]
        self.tasks = [self._task(indices, batch) for indices in self._share_out(batch)]

    def stretches(self) -> list[Stretch]:
        """The stretches to compare on the next step.

        They are updated on demand, because many lineups serve only one step.
        """
        if not self._stretches_are_renewed:
            self._stretches, self._stretches_are_renewed = renewed(self._stretches, self.records), True
        return self._stretches

    def is_clear_of(self, grad_addresses: Sequence[int]) -> bool:
        """Whether no gradient lies in memory that the step writes, and none did when the lineup was made."""
        return not (self._has_aliased_grads or self._footprint.touches(grad_addresses, self._grad_lengths))

    def _find_overlaps(self, grad_addresses: Sequence[int]) -> set[int]:
        """Find the parameters that share memory, whose result depends on the order of their updates."""
        packed = [record.starts for record in self.records]
        starts = np.frombuffer(b"".join(packed), np.uint64)
        ends = starts + np.frombuffer(b"".join([r.look.packed_lengths for r in self.records]), np.uint64)
        self._footprint = Footprint(starts, ends)
        self._has_aliased_grads = self._footprint.touches(grad_addresses, self._grad_lengths)
        crowded, overlapping = self._footprint.shared(), set()
        if self._has_aliased_grads:
            grad_starts = np.array(grad_addresses, np.uint64)
            grad_ends = grad_starts + np.array(self._grad_lengths, np.uint64)
            overlapping.update(
                np.flatnonzero(self._footprint.count_overlaps(grad_starts, grad_ends)).tolist()
            )
            crowded += np.flatnonzero(Footprint(grad_starts, grad_ends).count_overlaps(starts, ends)).tolist()
        if crowded:
            span_counts = np.array(list(map(len, packed))) // starts.itemsize
            overlapping.update(np.arange(len(packed)).repeat(span_counts)[crowded].tolist())
        return overlapping

    def _share_out(self, batch: Batch) -> list[Sequence[int]]:
        """The indices of each kernel's parameters. Which groups they are in makes no difference."""
        cohorts: list[Hashable] = [record.cohort for record in self.records]
        # A kernel sums its parameters' norms, so they must all be sharded over the same ranks.
        if batch.shards:
            cohorts = [(each, shard.spread) for each, shard in zip(cohorts, batch.shards)]
        on_device = any(self.records[index].look.counters_stay_on_device for index in self.overlapping)
        for index in self.overlapping:
            cohorts[index] = cohort(Path.SINGLE_TENSOR, on_device)
        if cohorts.count(cohorts[0]) == len(cohorts):
            return [range(len(cohorts))]
        members = defaultdict(list)
        for index, each in enumerate(cohorts):
            members[each].append(index)
        return list(members.values())

    def _task(self, indices: Sequence[int], batch: Batch) -> Task:
        part = batch.select(indices)
        records = self.records if part is batch else [self.records[index] for index in indices]
        members, look = [record.member for record in records], records[0].look
        path = Path.SINGLE_TENSOR if indices[0] in self.overlapping else look.route.path
        own_clocks: clocks.Clocks
        if path is Path.SINGLE_TENSOR:
            kernel: Kernel = SingleTensor(members, part, self._has_aliased_grads)
            on_device = any(record.look.counters_stay_on_device for record in records)
            own_clocks = clocks.DeviceClocks() if on_device else clocks.HostClocks()
        else:
            kernel = _KERNELS[path](members, part)
            if path is Path.TORCH_FUSED:
                own_clocks = clocks.CountersOnly()
            elif look.has_clock_program:
                own_clocks = clocks.LeftToKernel()
            elif look.counters_stay_on_device:
                own_clocks = clocks.StackedClocks()
            elif not look.by_address:
                own_clocks = clocks.HostClocks()
            else:
                own_clocks = clocks.AddressedClocks([record.cells for record in records])  # type: ignore[misc]
        tables = [index for index, record in enumerate(records) if record.look.is_averaged_table]
        return Task(kernel, own_clocks, None if part is batch else indices, tables)
