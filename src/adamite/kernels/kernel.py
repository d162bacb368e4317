"""What every path has in common."""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from torch import Tensor

from adamite.kernels.batch import Batch, Entry, Safeguards, Verdict
from adamite.kernels.scalars import DeviceTable, HostTable, Roster, Table
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.groups import Numbers
from adamite.maths.tracing.program import Program

Run: TypeAlias = Callable[[Verdict], None]


class Member(Protocol):
    """What a kernel is told about a parameter before any step."""

    program: Program
    formats: Formats
    # The keys of the entries that are neither arrays nor counters.
    others: tuple[str, ...]
    counters_stay_on_device: bool
    # Its row of the address table, and the address of each counter, if the kernel works on raw memory.
    row: bytes
    counter_addresses: Sequence[int]
    # The memory of each counter as a ctypes number, if the host can reach it.
    cells: Sequence[Any] | None


class Kernel(ABC):
    """Updates batches that are just like the one it was built for, apart from their gradients' addresses.

    All its parameters have one program. A kernel is kept between steps, so it must hold on to none of their
    tensors. It is built anew whenever other parameters have gradients, so building it must be quick.
    """

    def __init__(self, members: Sequence[Member], batch: Batch) -> None:
        first, count = members[0], len(members)
        self.program, self.formats, self._on_device = (
            first.program,
            first.formats,
            first.counters_stay_on_device,
        )
        # How many times `sums` has to be called before the update.
        self.stages = self.program.stages
        # The numbers of its groups.
        self.groups = [*dict.fromkeys(batch.groups)]
        if len(self.groups) == 1:
            ranks = array("q", bytes(8 * count))
        else:
            ranks = array("q", map(dict(zip(self.groups, range(count))).__getitem__, batch.groups))
        sizes = [math.prod(batch.whole_shape(i)) for i in range(count)] if self.program.is_per_tensor else []
        cells: list[Any] = [member.cells for member in members]
        self._roster = Roster(self.program, ranks, sizes, None if None in cells else [*zip(*cells)])

    def entry(self, batch: Batch, index: int) -> Entry:
        return batch.entry(index, [key for key, _ in self.formats.state])

    def table(self, batch: Batch, numbers: list[Numbers]) -> Table:
        """The scalars of the coming step, given the numbers of each of its `groups`."""
        return (DeviceTable if self._on_device else HostTable)(self._roster, batch, numbers)

    @abstractmethod
    def prepare(self, batch: Batch, table: Any) -> Run:
        """Do all that can be refused, writing nothing, and return the function that writes.

        That function is called after the table has advanced the counters. With a table on the host, it is not
        called at all for a skipped step.
        """

    def sums(self, batch: Batch, table: Any, stage: int, verdict: Verdict) -> Tensor:
        """A row for each parameter, with this rank's part of the stage's sums."""
        raise NotImplementedError

    def gradient_norm(self, batch: Batch) -> Tensor | None:
        """The L2 norm of all the gradients together, if the kernel has a faster way than tensor ops."""
        return None

    def with_safeguards(
        self, batch: Batch, table: Any, safeguards: Safeguards
    ) -> Callable[[], Tensor | None] | None:
        """If the kernel can reach the verdict itself, a function that does so, writes, and returns the norm.

        A kernel is asked only if `batch` has all of the step's gradients.
        """
        return None
