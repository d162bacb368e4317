"""Finding spans of memory that collide. Parameters that share memory have to be updated in order."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

# Unsigned, because Intel's GPUs have their memory in the upper half of the address space.
Addresses: TypeAlias = NDArray[np.uint64]

# Up to this many spans are looked up one by one in less time than it takes to call NumPy.
_FEW = 32

# A sentinel, which a search for the next start finds if there is none.
_BEYOND_ALL_MEMORY = np.array([np.iinfo(np.uint64).max], np.uint64)


class Footprint:
    """Spans that are not empty, each given as its first byte and the one past its last."""

    def __init__(self, starts: Addresses, ends: Addresses) -> None:
        self._given = starts, ends
        self._starts, self._ends = np.concatenate((starts, _BEYOND_ALL_MEMORY)), ends.copy()
        self._starts.sort()
        self._ends.sort()
        self._as_lists: tuple[list[int], list[int]] | None = None

    def count_overlaps(self, starts: Addresses, ends: Addresses) -> NDArray[np.intp]:
        """How many of the footprint's spans each of these others overlaps."""
        return self._starts.searchsorted(ends, "left") - self._ends.searchsorted(starts, "right")

    def shared(self) -> list[int]:
        """The indices of the footprint's own spans that overlap another."""
        if not (self._ends > self._starts[1:]).any():
            return []
        indices: list[int] = np.flatnonzero(self.count_overlaps(*self._given) > 1).tolist()
        return indices

    def touches(self, starts: Sequence[int], lengths: "array[int]") -> bool:
        """Whether any of these other spans overlaps the footprint. `lengths` are unsigned too."""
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
