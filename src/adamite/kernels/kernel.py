"""What every path has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

from adamite.kernels.batch import Batch, Safeguards, Ticks, Verdict
from adamite.maths.storage import Formats

Run: TypeAlias = Callable[[Verdict], None]


class Member(NamedTuple):
    """What a kernel is told about a parameter before any step."""

    formats: Formats
    # Its row of the address table, if it goes to a kernel that works on raw memory.
    addresses: bytes = b""
    # The address of each counter, by key, if the kernel is to advance them.
    counters: Mapping[str, int] = {}


class Kernel(ABC):
    """Updates batches that are just like the one it was built for, apart from their gradients' addresses.

    A kernel is kept between steps, so it must hold on to none of their tensors. It is built anew whenever
    other parameters have gradients, so building it must cost much less than a step.
    """

    @abstractmethod
    def __init__(self, members: Sequence[Member], batch: Batch) -> None: ...

    @abstractmethod
    def prepare(self, batch: Batch, ticks: Ticks) -> Run:
        """Do all that can be refused, writing nothing, and return the function that writes.

        That function is called after the counters have been advanced. With ticks on the host, it is
        not called at all for a skipped step.
        """

    def gradient_norm(self, batch: Batch) -> Tensor | None:
        """The L2 norm of all the gradients together, if the kernel has a faster way than tensor ops."""
        return None

    def with_safeguards(
        self, batch: Batch, ticks: Ticks, safeguards: Safeguards
    ) -> Callable[[], Tensor | None] | None:
        """If the kernel can reach the verdict itself, a function that does so, writes, and returns the norm.

        A kernel is asked only if `batch` has all of the step's gradients.
        """
        return None
