"""Checking on every step that each tensor still matches its record.

With small parameters this takes most of the step's time.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, compress, groupby
from operator import itemgetter
from typing import Any, ClassVar
from weakref import WeakValueDictionary

from torch import Tensor

from adamite import _torch
from adamite.engine.record import Look, Record
from adamite.kernels.batch import Batch

_address = Tensor.data_ptr

# A stretch is short enough that its second look at a tensor finds it in the processor's cache, and that
# one changed tensor sends few others the slow way.
_LONGEST_STRETCH = 24
_SHORTEST_STRETCH = 3

# No storage is this many bytes long, so an address beyond it cannot be a mere offset.
_BEYOND_ANY_OFFSET = 1 << 42
_WIDEST_ITEM = 16


class Sighting:
    """What one step finds when it compares a batch with the records."""

    __slots__ = ("changed", "grad_addresses", "written")

    def __init__(self, count: int) -> None:
        # The indices of the parameters that need a new record.
        self.changed: list[int] = []
        self.written: list[Tensor] = []
        # Gradients are allocated anew on most steps, so they alone may move. Zero stands for no memory.
        self.grad_addresses = [0] * count

    def note(self, look: Look, batch: Batch, index: int) -> None:
        """Add the gradient's address and the written tensors of a parameter that has just got a record."""
        self.locate(look, batch.grads[index], index)
        self.written += (batch.params[index], *look.pick(batch.states[index]))[: look.array_count]

    def locate(self, look: Look, grad: Tensor, index: int) -> bool:
        """Note the gradient's address.

        Returns False if its storage has been freed, in which case `data_ptr()` gives only its offset.
        """
        if not look.grad_length:
            return True
        address = self.grad_addresses[index] = _address(grad)
        return address > _BEYOND_ANY_OFFSET or address != grad.storage_offset() * look.grad_itemsize


class Stretch:
    """The records of neighbouring parameters, from `start` on. None stands for a parameter without one."""

    def __init__(self, records: Sequence[Record | None], start: int) -> None:
        self.records, self.where = records, slice(start, start + len(records))

    def compare(self, batch: Batch, seen: Sighting) -> None:
        for index, record in enumerate(self.records, self.where.start):
            if record is not None:
                look, grad = record.look, batch.grads[index]
                try:
                    tensors = batch.params[index], *look.pick(batch.states[index])
                except KeyError:
                    tensors = ()
                if tensors and _torch.guard_holds(look.guard, grad, *tensors):
                    located = tensors if look.has_address is None else compress(tensors, look.has_address)
                    if [*map(_address, located)] == record.addresses and seen.locate(look, grad, index):
                        seen.written += tensors[: look.array_count]
                        continue
            seen.changed.append(index)


class Pattern:
    """A sequence of looks. Stretches with the same one share it, so it stays in the processor's cache."""

    _in_use: ClassVar["WeakValueDictionary[tuple[Look, ...], Pattern]"] = WeakValueDictionary()

    def __init__(self, looks: Sequence[Look]) -> None:
        self._guards = [look.guard for look in looks]
        self._guard_of_all: object = None
        self._has_held = False

    @classmethod
    def of(cls, looks: tuple[Look, ...]) -> "Pattern":
        return cls._in_use.get(looks) or cls._in_use.setdefault(looks, cls(looks))

    def holds(self, grads: Sequence[Tensor], tensors: list[Tensor]) -> bool:
        """`tensors` lists all the parameters, then all their tensors of one slot, and so on."""
        if self._guard_of_all is not None and _torch.guard_holds(self._guard_of_all, *grads, *tensors):
            return True
        count = len(grads)
        columns = [tensors[start : start + count] for start in range(0, len(tensors), count)]
        if not all(map(_torch.guard_holds, self._guards, grads, *columns)):
            return False
        # One guard for the whole stretch is a third quicker to check, but slow to build. So it is built only
        # when the pattern is seen a second time.
        if self._has_held and self._guard_of_all is None:
            self._guard_of_all = _torch.guard(*grads, *tensors)
        self._has_held = True
        return True


class UniformStretch(Stretch):
    """A stretch of ordinary parameters with the same slots.

    It is compared in half the time, by loops that run in C.
    """

    def __init__(self, records: Sequence[Record], start: int) -> None:
        super().__init__(records, start)
        look = records[0].look
        self._getters, self._array_count = [*map(itemgetter, look.keys)], look.array_count * len(records)
        self._pattern = Pattern.of(tuple([record.look for record in records]))
        self._addresses = [*chain(*zip(*[record.addresses for record in records]))]

    def compare(self, batch: Batch, seen: Sighting) -> None:
        if not self._holds(batch, seen):
            super().compare(batch, seen)

    def _holds(self, batch: Batch, seen: Sighting) -> bool:
        where = self.where
        grads, tensors, states = batch.grads[where], [*batch.params[where]], batch.states[where]
        try:
            for getter in self._getters:
                tensors += map(getter, states)
        except KeyError:
            return False
        if not self._pattern.holds(grads, tensors) or [*map(_address, tensors)] != self._addresses:
            return False
        addresses = [*map(_address, grads)]
        lowest = min(addresses)
        if lowest <= _BEYOND_ANY_OFFSET and lowest <= max(map(Tensor.storage_offset, grads)) * _WIDEST_ITEM:
            return False
        seen.grad_addresses[where] = addresses
        seen.written += tensors[: self._array_count]
        return True


def stretches_of(records: Sequence[Record | None], start: int = 0) -> list[Stretch]:
    stretches: list[Stretch] = []
    stop = 0
    for keys, alike in groupby([record and record.look.stretch_keys for record in records]):
        first, stop = stop, stop + len(list(alike))
        for index in range(first, stop, _LONGEST_STRETCH):
            part: Any = records[index : min(index + _LONGEST_STRETCH, stop)]
            kind = UniformStretch if keys and len(part) >= _SHORTEST_STRETCH else Stretch
            stretches.append(kind(part, start + index))
    return stretches


def renewed(stretches: Iterable[Stretch], records: Sequence[Record]) -> list[Stretch]:
    """The same stretches, except that any whose records have been replaced is built again."""
    found = []
    for stretch in stretches:
        now = records[stretch.where]
        found += [stretch] if now == stretch.records else stretches_of(now, stretch.where.start)
    return found
