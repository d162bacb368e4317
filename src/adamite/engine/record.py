"""Checking and routing one parameter, and proving on later steps that nothing about it has changed."""

import functools
from array import array
from collections.abc import Hashable, Iterable, Sequence
from itertools import compress
from operator import itemgetter

from torch import Tensor

from adamite import _torch
from adamite.engine import checks, clocks, routing
from adamite.kernels import tables
from adamite.kernels.batch import Batch, Options, ParameterError
from adamite.kernels.kernel import Member
from adamite.maths import slots
from adamite.maths.storage import PARAM, formats_of

_address = Tensor.data_ptr


class Record:
    """All that was found out about one parameter, its gradient and its state. It holds none of them."""

    __slots__ = (
        "addresses",
        "array_count",
        "cells",
        "cohort",
        "counters_stay_on_device",
        "grad_itemsize",
        "grad_length",
        "has_address",
        "keys",
        "looks_the_same",
        "member",
        "options",
        "pick",
        "route",
        "spans",
    )

    def __init__(self, batch: Batch, index: int) -> None:
        """Raises ParameterError if the parameter cannot be updated."""
        self.options = options = batch.settings_of(index).options
        state, array_keys, counters = batch.states[index], [], {}
        for slot in slots.present(batch.params[index].dtype, options.state):
            if slot.key not in state:
                problem = f"its state has no {slot.key!r}; clear the whole state to restart it"
                raise ParameterError(batch.positions[index], problem)
            if slot.is_counter:
                counters[slot.key] = state[slot.key]
            else:
                array_keys.append(slot.key)
        entry = batch.entry(index, array_keys)
        spans = checks.check_entry(entry, counters, options)
        grad_span = spans.pop("grad")

        formats = formats_of(entry.param, entry.grad, entry.arrays, options.state)
        addressable = all(spans.values()) and (bool(grad_span) or entry.grad.is_sparse)
        self.route = routing.choose(entry, counters, formats, options, addressable)
        self.counters_stay_on_device = clocks.stay_on_device(counters[slots.STEP.key], options)
        by_address = self.route.path in routing.COMPILED_PATHS
        self.member = Member(formats, tables.address_row(entry) if by_address else b"")
        self.cells = clocks.cells(counters) if by_address and not self.counters_stay_on_device else None
        kinds = [(counter.dtype, counter.device) for counter in counters.values()]
        self.cohort = _cohort(
            self.route.path, entry.param.device, formats, self.counters_stay_on_device, *kinds
        )

        # From here on the tensors are always listed in one order: the parameter, the arrays, the counters.
        self.keys, self.array_count = (*array_keys, *counters), 1 + len(array_keys)
        self.pick = itemgetter(*self.keys)
        self.looks_the_same = _torch.guard(entry.grad, entry.param, *self.pick(state))
        written = [spans[key] for key in (PARAM, *self.keys)]
        self.has_address = None if all(written) else [span is not None for span in written]
        self.addresses = [span.start for span in written if span]
        self.spans = array(
            "q", [bound for span in written if span and span.length for bound in span]
        ).tobytes()
        self.grad_length = grad_span.length if grad_span else 0
        self.grad_itemsize = entry.grad.itemsize

    def was_made_for(self, options: Options) -> bool:
        """Leaves out what follows from a group's hyperparameters or from a subclass's step."""
        return options == self.options._replace(
            state=self.options.state._replace(algorithm=options.state.algorithm),
            has_tensor_settings=False,
            has_own_update=False,
        )


@functools.cache
def _cohort(*traits: Hashable) -> object:
    """One token for all parameters that can share a kernel. It is quicker to compare than their traits."""
    return object()


class Sighting:
    """What one step finds when it compares a batch with the records."""

    __slots__ = ("changed", "grad_addresses", "written")

    def __init__(self, count: int) -> None:
        # The indices of the parameters that need a new record.
        self.changed: list[int] = []
        self.written: list[Tensor] = []
        # Gradients are allocated anew on most steps, so they alone may move. Zero stands for no memory.
        self.grad_addresses = [0] * count

    def compare(self, records: Sequence[Record | None], batch: Batch, indices: Iterable[int]) -> None:
        params, grads, states, groups, settings = (
            batch.params,
            batch.grads,
            batch.states,
            batch.groups,
            batch.settings,
        )
        for index in indices:
            record, grad = records[index], grads[index]
            if record is not None and record.options == settings[groups[index]].options:
                try:
                    tensors = params[index], *record.pick(states[index])
                except KeyError:
                    tensors = ()
                if tensors and record.looks_the_same(grad, *tensors):
                    located = tensors if record.has_address is None else compress(tensors, record.has_address)
                    if [*map(_address, located)] == record.addresses and self._locate(record, grad, index):
                        self.written += tensors[: record.array_count]
                        continue
            self.changed.append(index)

    def note(self, record: Record, batch: Batch, index: int) -> None:
        """Take in a parameter whose record has just been made."""
        self._locate(record, batch.grads[index], index)
        self.written += (batch.params[index], *record.pick(batch.states[index]))[: record.array_count]

    def _locate(self, record: Record, grad: Tensor, index: int) -> bool:
        """False if the gradient's storage has been freed. Its address is then only its offset."""
        if not record.grad_length:
            return True
        address = self.grad_addresses[index] = _address(grad)
        return address != grad.storage_offset() * record.grad_itemsize


class Snapshot:
    """Neighbouring records with the same slots, which it compares in a few loops that run in C.

    That takes half the time of `Sighting.compare`, and on small parameters comparing is most of a step.
    """

    def __init__(self, records: Sequence[Record], batch: Batch, run: slice) -> None:
        self._run, self._getters = run, [itemgetter(key) for key in records[0].keys]
        self._array_count = records[0].array_count * len(records)
        self._grad_itemsize = max(record.grad_itemsize for record in records)
        tensors = self._tensors(batch)
        self._looks_the_same = _torch.guard(*batch.grads[run], *tensors)
        self._addresses = [*map(_address, tensors)]

    @staticmethod
    def can_hold(record: Record) -> bool:
        return record.has_address is None and record.grad_length > 0

    def _tensors(self, batch: Batch) -> list[Tensor]:
        tensors, states = [*batch.params[self._run]], batch.states[self._run]
        for getter in self._getters:
            tensors += map(getter, states)
        return tensors

    def holds(self, batch: Batch, seen: Sighting) -> bool:
        """If so, the parameters are entered in `seen`. If not, some of them may still be unchanged."""
        try:
            grads, tensors = batch.grads[self._run], self._tensors(batch)
        except KeyError:
            return False
        if not self._looks_the_same(*grads, *tensors) or [*map(_address, tensors)] != self._addresses:
            return False
        addresses = [*map(_address, grads)]
        # A gradient in freed storage has only its offset for an address.
        if min(addresses) <= max(map(Tensor.storage_offset, grads)) * self._grad_itemsize:
            return False
        seen.grad_addresses[self._run] = addresses
        seen.written += tensors[: self._array_count]
        return True
