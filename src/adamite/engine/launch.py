"""The parameters that take part in one step, shared out among kernels.

Everything slow is in the records, so a launch costs much less than a step. A loop in which other
parameters have gradients on every step simply gets a new one each time.
"""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from adamite.engine import averages
from adamite.engine.comparing import Neighbours
from adamite.engine.overlaps import Footprint
from adamite.engine.record import Record
from adamite.engine.routing import OVERLAPPING, Path, offload_problem
from adamite.kernels import cpu, foreach, offload, single_tensor, torch_fused, triton, unfused
from adamite.kernels.batch import Batch, ParameterError
from adamite.kernels.kernel import Kernel, Run
from adamite.kernels.scalars import Table

_KERNELS: dict[Path, type[Kernel]] = {
    Path.WHOLE: unfused.Whole,
    Path.SINGLE_TENSOR: single_tensor.SingleTensor,
    Path.FOREACH: foreach.Foreach,
    Path.FUSED_CPU: cpu.Dense,
    Path.FUSED_ROWS: cpu.Rows,
    Path.TORCH_FUSED: torch_fused.TorchFused,
    Path.TRITON: triton.Triton,
}


# A kernel's part of one step. It has passed every check, and nothing has been written yet.
Job: TypeAlias = tuple[Kernel, Batch, Table, Run]


class Launch:
    """Records, and the kernels that they have been given to.

    Attributes:
        overlapping: The indices of the parameters that share memory. The last jobs are theirs, one each.
        packed: The indices of those that have packed moments.
        is_measured: Whether any has `track_norms`.
        may_raise: Whether a user's rule will be called as it is written.
    """

    def __init__(
        self, records: Sequence[Record], neighbours: list[Neighbours], batch: Batch, outline: object
    ) -> None:
        """`outline` is all else that has to stay the same for the launch to be used again."""
        self.records, self.neighbours, self.outline = records, neighbours, outline
        self._grad_lengths = array("Q", map(attrgetter("grad_length"), records))
        self.overlapping = self._find_overlaps(batch.grad_addresses)
        for index in self.overlapping:
            if offload.applies(batch.params[index], records[index].options):
                raise ParameterError(batch.positions[index], offload_problem(OVERLAPPING))
        self._kernels = [self._kernel(indices, batch) for indices in self._share_out(batch)]
        self.is_measured = any([kernel.formats.is_measured for kernel, _, _ in self._kernels])  # noqa: C419
        self.may_raise = any([kernel.program.calls_users_code for kernel, _, _ in self._kernels])  # noqa: C419
        self.packed = [*compress(range(len(records)), map(attrgetter("is_packed"), records))]

    def _find_overlaps(self, grad_addresses: Sequence[int]) -> set[int]:
        """Find the parameters that share memory, whose result depends on the order of their updates."""
        packed = [*map(attrgetter("starts"), self.records)]
        starts = np.frombuffer(b"".join(packed), np.uint64)
        ends = starts + np.frombuffer(b"".join(map(attrgetter("lengths"), self.records)), np.uint64)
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
        cohorts: list[Hashable] = [*map(attrgetter("cohort"), self.records)]
        # A kernel sums its parameters' norms, so they must all be sharded over the same ranks.
        if batch.shards:
            cohorts = [(each, shard.spread) for each, shard in zip(cohorts, batch.shards)]
        if not self.overlapping and cohorts.count(cohorts[0]) == len(cohorts):
            return [range(len(cohorts))]
        members = defaultdict(list)
        for index, each in enumerate(cohorts):
            if index not in self.overlapping:
                members[each].append(index)
        # A rule that is called as it is written may raise, which leaves less to undo if it is first.
        shared = sorted(members.values(), key=lambda own: self.records[own[0]].route.path is not Path.WHOLE)
        return [*shared, *([index] for index in sorted(self.overlapping))]

    def _kernel(self, indices: Sequence[int], batch: Batch) -> tuple[Kernel, Sequence[int], list[int]]:
        """With its indices, and which of its own parameters have both a sparse gradient and an average."""
        part = batch.select(indices)
        records = self.records if part is batch else [self.records[index] for index in indices]
        path = records[0].route.path
        if path is not Path.WHOLE and indices[0] in self.overlapping:
            path = Path.SINGLE_TENSOR
        tables = [*compress(range(len(records)), map(attrgetter("is_averaged_table"), records))]
        return (records[0].options.rule.traits.kernel or _KERNELS[path])(records, part), indices, tables

    def is_clear_of(self, grad_addresses: Sequence[int]) -> bool:
        """Whether no gradient lies in memory that the step writes, and none did when the launch was made."""
        return not (self.has_aliased_grads or self._footprint.touches(grad_addresses, self._grad_lengths))

    def jobs(self, batch: Batch, only: slice | None = None) -> list[Job] | None:
        """None if a group or a value outside its rule has changed, so that the rule has to be traced again.

        With `only` one of the kernels, `batch` is that kernel's part.
        """
        jobs = []
        for kernel, indices, averaged_tables in self._kernels if only is None else self._kernels[only]:
            part, program = batch.select(indices), kernel.program
            numbers: list[Any] = [*map(program.reader.read, map(batch.settings.__getitem__, kernel.groups))]
            if None in numbers or not program.captured.are_unchanged():
                return None
            table = kernel.table(part, numbers)
            run = kernel.prepare(part, table)
            if averaged_tables:
                run = partial(averages.run_and_average_all_rows, run, part, averaged_tables)
            jobs.append((kernel, part, table, run))
        return jobs
