"""Checking on every step that each tensor still matches its record.

With small parameters this takes most of a step's time. So neighbours are compared together, by loops that run
in C, and one at a time only where that finds a difference.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, compress, groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from adamite import _torch
from adamite.engine.record import Record
from adamite.kernels.batch import Batch

_address_of = Tensor.data_ptr
# So few that the second look at a tensor finds it in the processor's cache.
_MOST_NEIGHBOURS = 24
# No storage is this many bytes long, so an address beyond it cannot be a mere offset.
_BEYOND_ANY_OFFSET = 1 << 42
_WIDEST_ITEM = 16

# For the guards of some records, one guard for all their tensors. It is slow to build, so it is None until
# they are seen a second time. Models repeat their layers, so a few serve all and stay in the cache.
_joint_guards: dict[tuple[object, ...], object] = {}
_MOST_JOINT_GUARDS = 512


class Neighbours(NamedTuple):
    """Records with the same keys. If those are not ordinary, or very few, there are no getters."""

    where: slice
    records: Sequence[Any]
    getters: Sequence[Any] = ()
    guards: tuple[object, ...] = ()
    addresses: Sequence[int] = ()


def neighbours_in(
    records: Sequence[Record | None], earlier: Sequence[Neighbours] = (), first: int = 0
) -> list[Neighbours]:
    """`earlier` are those of a list in which only some records were different."""
    if earlier:
        renewed = (
            [x] if records[x.where] == x.records else neighbours_in(records[x.where], (), x.where.start)
            for x in earlier
        )
        return [*chain.from_iterable(renewed)]
    found, stop = [], 0
    for keys, alike in groupby([record.ordinary_keys if record else () for record in records]):
        start, stop = stop, stop + len([*alike])
        for index in range(start, stop, _MOST_NEIGHBOURS):
            own = records[index : min(index + _MOST_NEIGHBOURS, stop)]
            plain = Neighbours(slice(first + index, first + index + len(own)), own)
            if keys and len(own) > 2:
                addresses = [*chain(*zip(*map(attrgetter("addresses"), own)))]
                plain = Neighbours(
                    *plain[:2], [*map(itemgetter, keys)], (*map(attrgetter("guard"), own),), addresses
                )
            found.append(plain)
    return found


def changed_in(all_neighbours: Sequence[Neighbours], batch: Batch, written: list[Tensor]) -> list[int]:
    """The indices of the parameters whose record does not hold.

    The tensors of the others are added to `written`, and the addresses of their gradients are put in the
    batch. Gradients are allocated anew on most steps, so they alone may move. Zero stands for no memory.
    """
    changed: list[int] = []
    batch.grad_addresses = [0] * len(batch.params)
    for where, records, getters, guards, addresses in all_neighbours:
        if not getters:
            changed += _changed_among(records, where.start, batch, written)
            continue
        grads, states, tensors = batch.grads[where], batch.states[where], [*batch.params[where]]
        try:
            for getter in getters:
                tensors += map(getter, states)
        except KeyError:
            guards = ()
        if (guard := _joint_guards.get(guards)) and _torch.guard_holds(guard, *grads, *tensors):
            found = batch.grad_addresses[where] = [*map(_address_of, grads)]
            lowest = min(found)
            is_sound = lowest > _BEYOND_ANY_OFFSET or lowest > _WIDEST_ITEM * max(
                map(Tensor.storage_offset, grads)
            )
            if is_sound and [*map(_address_of, tensors)] == addresses:
                written += tensors[: records[0].written_count * len(records)]
                continue
        changed += (own := _changed_among(records, where.start, batch, written))
        if not (own or guard):
            if len(_joint_guards) > _MOST_JOINT_GUARDS:
                _joint_guards.clear()
            _joint_guards[guards] = _torch.guard(*grads, *tensors) if guards in _joint_guards else None
    return changed


def _changed_among(
    records: Iterable[Record | None], first: int, batch: Batch, written: list[Tensor]
) -> list[int]:
    changed, params, grads, states, holds = [], batch.params, batch.grads, batch.states, _torch.guard_holds
    for index, record in enumerate(records, first):
        grad = grads[index]
        try:
            tensors = record and (params[index], *record.pick(states[index]))
        except KeyError:
            tensors = None
        if record and tensors and holds(record.guard, grad, *tensors):
            located = tensors if record.has_address is None else compress(tensors, record.has_address)
            address = batch.grad_addresses[index] = record.grad_length and _address_of(grad)
            is_sound = address > _BEYOND_ANY_OFFSET or not (record.grad_length and _is_freed(grad))
            if is_sound and [*map(_address_of, located)] == record.addresses:
                written += tensors[: record.written_count]
                continue
        changed.append(index)
    return changed


def _is_freed(grad: Tensor) -> bool:
    """Without its storage, `data_ptr()` gives only a tensor's offset."""
    return _address_of(grad) == grad.storage_offset() * grad.itemsize
