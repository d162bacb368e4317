"""The parameters that take part in one step, shared out among kernels.

Everything slow is in the records, so a launch costs much less than a step. A loop in which other
parameters have gradients on every step simply gets a new one each time.
"""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from adamite import _torch
from adamite.engine import averages
from adamite.engine.overlaps import Footprint
from adamite.engine.record import BEYOND_ANY_OFFSET, Record, is_freed
from adamite.engine.routing import OVERLAPPING, Path, offload_problem
from adamite.kernels import cpu, offload, triton
from adamite.kernels.batch import Batch, ParameterError
from adamite.kernels.kernel import Kernel, Run
from adamite.kernels.scalars import Table
from adamite.kernels.tensor_ops import eager, torch_fused, whole

_KERNELS: dict[Path, type[Kernel]] = {
    Path.WHOLE: whole.Whole,
    Path.SINGLE_TENSOR: eager.SingleTensor,
    Path.FOREACH: eager.Foreach,
    Path.FUSED_CPU: cpu.Dense,
    Path.FUSED_ROWS: cpu.Rows,
    Path.TORCH_FUSED: torch_fused.TorchFused,
    Path.TRITON: triton.Triton,
}
_address = Tensor.data_ptr


class Job(NamedTuple):
    """A kernel's part of one step. It has passed every check, and nothing has been written yet."""

    kernel: Kernel
    batch: Batch
    table: Table
    run: Run


class Launch:
    """Attributes:
    overlapping: The indices of the parameters that share memory. The last jobs are theirs, one each, in order.
    packed: The indices of those that have packed moments.
    """

    def __init__(self, records: Sequence[Record], batch: Batch, outline: object) -> None:
        """`outline` is all else that has to stay the same for the launch to be used again."""
        self.records, self.outline = records, outline
        self._grad_lengths = array("Q", [record.grad_length for record in records])
        self.overlapping = self._find_overlaps(batch.grad_addresses)
        for index in self.overlapping:
            if offload.applies(batch.params[index], records[index].options):
                raise ParameterError(batch.positions[index], offload_problem(OVERLAPPING))
        self._kernels = [self._kernel(indices, batch) for indices in self._share_out(batch)]
        self.packed = [index for index, record in enumerate(records) if record.is_packed]
        self._guard: object = None
        self._guarded: list[int] | None = None

    def _find_overlaps(self, grad_addresses: Sequence[int]) -> set[int]:
        """Find the parameters that share memory, whose result depends on the order of their updates."""
        packed = [record.starts for record in self.records]
        starts = np.frombuffer(b"".join(packed), np.uint64)
        ends = starts + np.frombuffer(b"".join([record.lengths for record in self.records]), np.uint64)
        self._footprint = Footprint(starts, ends)
        self.has_aliased_grads = self._footprint.touches(grad_addresses, self._grad_lengths)
        crowded, overlapping = self._footprint.shared(), set()
        if self.has_aliased_grads:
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
        if not self.overlapping and cohorts.count(cohorts[0]) == len(cohorts):
            return [range(len(cohorts))]
        members = defaultdict(list)
        for index, each in enumerate(cohorts):
            if index not in self.overlapping:
                members[each].append(index)
        # A rule that is called as it is written may still raise, and had better do so before any write.
        shared = sorted(members.values(), key=lambda own: self.records[own[0]].route.path is not Path.WHOLE)
        return [*shared, *([index] for index in sorted(self.overlapping))]

    def _kernel(self, indices: Sequence[int], batch: Batch) -> tuple[Kernel, Sequence[int], list[int]]:
        """With its indices, and which of its own parameters have both a sparse gradient and an average."""
        part = batch.select(indices)
        records = self.records if part is batch else [self.records[index] for index in indices]
        path = records[0].route.path
        if path is not Path.WHOLE and indices[0] in self.overlapping:
            path = Path.SINGLE_TENSOR
        tables = [index for index, record in enumerate(records) if record.is_averaged_table]
        return _KERNELS[path](records, part), indices, tables

    def check(self, batch: Batch) -> list[Tensor] | None:
        """The tensors that the step will write, if all records still hold. It notes the gradients' addresses.

        With small parameters this takes most of a step's time. So one call compares all ordinary ones.
        """
        if self._guarded is None:  # Many launches serve only one step, so this waits for the second.
            self._guarded = [
                i for i, x in enumerate(self.records) if x.is_ordinary and i not in self.overlapping
            ]
            self._rest = sorted(set(range(len(self.records))).difference(self._guarded))
            self._picks = [self.records[index].pick for index in self._guarded]
            listed = [self.records[index].addresses for index in self._guarded]
            self._addresses = [*(own[0] for own in listed), *chain.from_iterable(own[1:] for own in listed)]
        part: Any = batch.select(self._guarded) if self._rest else batch
        written, grads = [*part.params], part.grads
        try:
            for pick, state in zip(self._picks, part.states):
                written += pick(state)
        except KeyError:
            return None
        if self._guard is None or not _torch.guard_holds(self._guard, *grads, *written):
            # The records' own guards also allow one gradient for several parameters, which this one does not.
            if None in map(
                Record.check, self.records, batch.params, batch.grads, batch.states, [[]] * len(batch.grads)
            ):
                return None
            self._guard = self._guard or _torch.guard(*grads, *written)
        if [*map(_address, written)] != self._addresses:
            return None
        found: list[Any] = [*map(_address, grads)]
        if (
            found
            and min(found) <= BEYOND_ANY_OFFSET
            and min(found) <= 16 * max(map(Tensor.storage_offset, grads))
        ):
            if any(map(is_freed, grads)):
                return None
        for index in self._rest:
            found.insert(
                index,
                self.records[index].check(
                    batch.params[index], batch.grads[index], batch.states[index], written
                ),
            )
            if found[index] is None:
                return None
        batch.grad_addresses = found
        return (
            None if self.has_aliased_grads or self._footprint.touches(found, self._grad_lengths) else written
        )

    def jobs(self, batch: Batch) -> list[Job] | None:
        """None if a group or a value outside its rule has changed, so that the rule has to be traced again."""
        jobs = []
        for number, (_, indices, _) in enumerate(self._kernels):
            if (job := self.job(number, batch.select(indices))) is None:
                return None
            jobs.append(job)
        return jobs

    def job(self, number: int, part: Batch) -> Job | None:
        kernel, _, averaged_tables = self._kernels[number]
        program = kernel.program
        read = program.reader.read
        numbers: list[Any] = [read(group) for _, group in part.settings.values()]
        if None in numbers or not program.outside.is_unchanged():
            return None
        table = kernel.table(part, numbers)
        run = kernel.prepare(part, table)
        if averaged_tables:
            run = partial(averages.run_and_average_all_rows, run, part, averaged_tables)
        return Job(kernel, part, table, run)
