"""Finding parameters that share memory. Their result depends on the order of their updates."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from adamite.kernels.param import Param

# Addresses are unsigned, because Intel's GPUs have their memory in the upper half of the address space.
Addresses: TypeAlias = NDArray[np.uint64]

# Up to this many spans are looked up one by one in less time than it takes to call NumPy.
_FEW = 32
# A search for the next start finds this sentinel if there is none.
_BEYOND_ALL_MEMORY = np.array([np.iinfo(np.uint64).max], np.uint64)


class Spans:
    """Ranges of memory that are not empty. Each is given as its first byte and the one past its last."""

    def __init__(self, starts: Addresses, ends: Addresses) -> None:
        self._unsorted = starts, ends
        self._starts, self._ends = np.concatenate((starts, _BEYOND_ALL_MEMORY)), ends.copy()
        self._starts.sort()
        self._ends.sort()
        self._as_lists: tuple[list[int], list[int]] | None = None

    def count_overlaps(self, starts: Addresses, ends: Addresses) -> NDArray[np.intp]:
        """Count, for each of some other ranges, how many of these it overlaps."""
        return self._starts.searchsorted(ends, "left") - self._ends.searchsorted(starts, "right")

    def shared(self) -> list[int]:
        """Return the indices of the ranges that overlap another of these."""
        if not (self._ends > self._starts[1:]).any():
            return []
        indices: list[int] = np.flatnonzero(self.count_overlaps(*self._unsorted) > 1).tolist()
        return indices

    def overlap_any(self, starts: Sequence[int], lengths: "array[int]") -> bool:
        """Tell whether any of some other ranges overlaps one of these. `lengths` are unsigned too."""
        if len(starts) > _FEW:
            others = np.array(starts, np.uint64)
            nearest = self._starts[self._ends.searchsorted(others, "right")]
            return bool((nearest < others + lengths).any())
        if self._as_lists is None:
            self._as_lists = self._starts.tolist(), self._ends.tolist()
        own_starts, own_ends = self._as_lists
        for start, length in zip(starts, lengths):
            if own_starts[bisect_right(own_ends, start)] < start + length:
                return True
        return False


class Overlaps:
    """How the tensors of some parameters lie in memory, given where their gradients are on one step.

    Attributes:
        indices: The parameters that share memory with another one, or with a gradient.
        involve_grads: Whether a gradient lies in memory that the step writes.
    """

    def __init__(self, params: Sequence[Param], grad_addresses: Sequence[int]) -> None:
        starts_of_each = [*map(attrgetter("starts"), params)]
        starts = np.frombuffer(b"".join(starts_of_each), np.uint64)
        ends = starts + np.frombuffer(b"".join(map(attrgetter("lengths"), params)), np.uint64)
        self._written = Spans(starts, ends)
        self._grad_lengths = array("Q", map(attrgetter("grad_length"), params))
        self.involve_grads = self._written.overlap_any(grad_addresses, self._grad_lengths)

        self.indices: set[int] = set()
        shared_spans = self._written.shared()
        if self.involve_grads:
            grad_starts = np.array(grad_addresses, np.uint64)
            grad_ends = grad_starts + np.array(self._grad_lengths, np.uint64)
            self.indices.update(np.flatnonzero(self._written.count_overlaps(grad_starts, grad_ends)).tolist())
            shared_spans += np.flatnonzero(
                Spans(grad_starts, grad_ends).count_overlaps(starts, ends)
            ).tolist()
        if shared_spans:
            span_counts = np.array([*map(len, starts_of_each)]) // starts.itemsize
            self.indices.update(np.arange(len(params)).repeat(span_counts)[shared_spans].tolist())

    def hold_for(self, grad_addresses: Sequence[int]) -> bool:
        """Tell whether `indices` is still right now that the gradients have moved."""
        return not (self.involve_grads or self._written.overlap_any(grad_addresses, self._grad_lengths))
