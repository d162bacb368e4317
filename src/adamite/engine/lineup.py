"""The parameters that take part in one step, shared out among kernels.

Everything slow is in the records, so a lineup costs much less than a step. A loop in which other
parameters have gradients on every step simply gets a new one each time.
"""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from adamite.engine import clocks
from adamite.engine.overlaps import Footprint
from adamite.engine.record import Record, Sighting, Snapshot
from adamite.engine.routing import Path
from adamite.kernels import cpu, triton
from adamite.kernels.batch import Batch, Options, Shard, Ticks
from adamite.kernels.foreach import Foreach
from adamite.kernels.kernel import Kernel, Run
from adamite.kernels.single_tensor import SingleTensor
from adamite.kernels.torch_fused import TorchFused

_KERNELS: dict[Path, type[Kernel]] = {
    Path.FOREACH: Foreach,
    Path.FUSED_CPU: cpu.Dense,
    Path.FUSED_ROWS: cpu.Rows,
    Path.TORCH_FUSED: TorchFused,
    Path.TRITON: triton.Triton,
}

# A snapshot covers few enough parameters that its second look at a tensor finds it in the processor's cache.
_LONGEST_RUN = 48
_SHORTEST_RUN = 3


class Outline(NamedTuple):
    """All that a lineup depends on, apart from the tensors themselves."""

    keys: Sequence[int]
    positions: Sequence[int]
    groups: Sequence[int]
    shards: Sequence[Shard]
    options: list[Options]


def outline_of(keys: Sequence[int], batch: Batch) -> Outline:
    options = [settings.options for settings in batch.settings.values()]
    return Outline(keys, batch.positions, batch.groups, batch.shards, options)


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

    def prepare(self, batch: Batch) -> Job:
        kernel, own_clocks, indices = self
        part = batch if indices is None else batch.select(indices)
        ticks = own_clocks.read(part)
        return Job(kernel, own_clocks, part, ticks, kernel.prepare(part, ticks))


class Lineup:
    def __init__(self, outline: Outline, records: Sequence[Record], batch: Batch) -> None:
        self.outline, self.records = outline, records
        self._runs: list[tuple[range, Snapshot | None]] = [(range(len(records)), None)]
        self._wants_snapshots = len(records) >= _SHORTEST_RUN

        self._grad_lengths = array("q", map(attrgetter("grad_length"), records))
        overlapping = self._find_overlaps(batch.grad_addresses)
        # The records that `overlapping` takes off their own route.
        self.rerouted = {records[i] for i in overlapping if records[i].route.path is not Path.SINGLE_TENSOR}
        self.tasks = [
            self._task(indices, batch, overlapping) for indices in self._share_out(batch, overlapping)
        ]

    def look_at(self, batch: Batch, seen: Sighting) -> None:
        """Compare a batch that has this lineup's outline with the records."""
        for indices, snapshot in self._runs:
            if snapshot is None or not snapshot.holds(batch, seen):
                seen.compare(self.records, batch, indices)

    def is_clear_of(self, grad_addresses: Sequence[int]) -> bool:
        """Whether no gradient lies in memory that the step writes, and none did when the lineup was made."""
        return not (self._has_aliased_grads or self._footprint.touches(grad_addresses, self._grad_lengths))

    def expect_again(self, batch: Batch) -> None:
        """Take the snapshots. They cost about one step, so they wait until a lineup has come twice."""
        if not self._wants_snapshots:
            return
        runs: list[tuple[range, Snapshot | None]] = []
        stop = 0
        for keys, alike in groupby(self.records, lambda record: Snapshot.can_hold(record) and record.keys):
            first, stop = stop, stop + len(list(alike))
            for start in range(first, stop, _LONGEST_RUN):
                run = slice(start, min(start + _LONGEST_RUN, stop))
                worthwhile = keys and run.stop - run.start >= _SHORTEST_RUN
                snapshot = Snapshot(self.records[run], batch, run) if worthwhile else None
                runs.append((range(run.start, run.stop), snapshot))
        self._runs, self._wants_snapshots = runs, False

    def _find_overlaps(self, grad_addresses: Sequence[int]) -> set[int]:
        """The parameters whose result depends on the order in which they are updated."""
        spans = list(map(attrgetter("spans"), self.records))
        starts, ends = np.frombuffer(b"".join(spans), np.int64).reshape(-1, 2).T
        self._footprint = Footprint(starts, ends)
        self._has_aliased_grads = self._footprint.touches(grad_addresses, self._grad_lengths)
        crowded, overlapping = self._footprint.shared(), set()
        if self._has_aliased_grads:
            grad_starts = np.array(grad_addresses, np.int64)
            grad_ends = grad_starts + self._grad_lengths
            overlapping.update(
                np.flatnonzero(self._footprint.count_overlaps(grad_starts, grad_ends)).tolist()
            )
            crowded += np.flatnonzero(Footprint(grad_starts, grad_ends).count_overlaps(starts, ends)).tolist()
        if crowded:
            span_counts = np.array(list(map(len, spans))) // (starts.itemsize + ends.itemsize)
            overlapping.update(np.arange(len(spans)).repeat(span_counts)[crowded].tolist())
        return overlapping

    def _share_out(self, batch: Batch, overlapping: set[int]) -> list[list[int]]:
        """The indices of each kernel's parameters. Which groups they are in makes no difference."""
        members: dict[Hashable, list[int]] = defaultdict(list)
        overlaps_on_device = any(self.records[index].counters_stay_on_device for index in overlapping)
        for index, record in enumerate(self.records):
            path = record.route.path
            if index in overlapping:
                members[Path.SINGLE_TENSOR, overlaps_on_device].append(index)
            elif path is Path.SINGLE_TENSOR:
                members[path, record.counters_stay_on_device].append(index)
            elif path is Path.FUSED_ROWS:  # That kernel takes one table.
                members[index].append(index)
            elif batch.shards:  # A kernel may add up its norms, so they must be spread over the same ranks.
                members[record.cohort, batch.shards[index].spread].append(index)
            else:
                members[record.cohort].append(index)
        return list(members.values())

    def _task(self, indices: list[int], batch: Batch, overlapping: set[int]) -> Task:
        records, part = [self.records[index] for index in indices], batch.select(indices)
        members, first = [record.member for record in records], records[0]
        path = Path.SINGLE_TENSOR if indices[0] in overlapping else first.route.path
        own_clocks: clocks.Clocks
        if path is Path.SINGLE_TENSOR:
            kernel: Kernel = SingleTensor(members, part, self._has_aliased_grads)
            on_device = any(record.counters_stay_on_device for record in records)
            own_clocks = clocks.DeviceClocks() if on_device else clocks.HostClocks()
        else:
            kernel = _KERNELS[path](members, part)
            if path is Path.TORCH_FUSED:
                own_clocks = clocks.CountersOnly()
            elif first.counters_stay_on_device:
                own_clocks = clocks.StackedClocks()
            elif first.cells is None:
                own_clocks = clocks.HostClocks()
            else:
                own_clocks = clocks.AddressedClocks([record.cells for record in records], part)  # type: ignore[misc]
        return Task(kernel, own_clocks, None if part is batch else indices)
