"""What is found out about one parameter, its gradient and its state. None of them is held on to."""

import functools
from array import array
from collections.abc import Hashable
from itertools import compress
from operator import itemgetter

from torch import Tensor

from adamite import _torch
from adamite.engine import checks, clocks, routing
from adamite.engine.routing import Path
from adamite.kernels import tables
from adamite.kernels.batch import Batch, Options, ParameterError
from adamite.kernels.kernel import Member
from adamite.maths import slots
from adamite.maths.storage import formats_of

# No real dtype needs its elements aligned to more bytes than this.
_ALIGNMENT = 8


class Look:
    """All that follows from the tensors' types, shapes and strides, and from the options.

    This is the slow part of a record, so parameters that look alike share it. Tensors are listed in one
    order throughout: the parameter, the arrays, the counters.
    """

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

        self.formats = formats = formats_of(
            entry.param, entry.grad, entry.arrays, options.state, options.differentiable
        )
        addressable = all(spans.values()) and (bool(grad_span) or entry.grad.is_sparse)
        self.route = routing.choose(entry, counters, formats, options, addressable)
        self.is_averaged_table = options.state.ema and entry.grad.is_sparse
        self.by_address = self.route.path in routing.COMPILED_PATHS
        placed = self.route.path, entry.param, counters[slots.STEP.key], options
        self.counters_stay_on_device = routing.counters_stay_on_device(*placed)
        self.has_clock_program = routing.has_clock_program(*placed)
        traits: tuple[Hashable, ...] = ()
        if self.route.path is not Path.SINGLE_TENSOR:
            kinds = [(counter.dtype, counter.device) for counter in counters.values()]
            # One Triton kernel takes all formats, so that they share an upload and a clock program.
            program = self.has_clock_program and options.state.algorithm
            own = program if self.route.path is Path.TRITON else formats
            traits = entry.param.device, own, *kinds
        self.cohort = cohort(self.route.path, self.counters_stay_on_device, *traits)

        self.keys, self.array_count = (*array_keys, *counters), 1 + len(array_keys)
        self.pick = itemgetter(*self.keys)
        self.guard = _torch.guard(entry.grad, entry.param, *self.pick(state))
        self.has_address = None if all(spans.values()) else [span is not None for span in spans.values()]
        # The names and byte lengths of the tensors that have an address.
        self.located_keys = [key for key, span in spans.items() if span]
        self.lengths = [span.length for span in spans.values() if span]
        # The lengths of the tensors that are not empty, as uint64, in the order of `Record.starts`.
        self.packed_lengths = array("Q", filter(None, self.lengths)).tobytes()
        self.row_head = tables.row_head(entry.param)
        self.grad_length, self.grad_itemsize = grad_span.length if grad_span else 0, entry.grad.itemsize
        # An ordinary parameter is dense, is not empty, and has a plain address for each of its tensors.
        is_ordinary = self.has_address is None and self.grad_length > 0
        # Neighbouring parameters with the same keys are checked together, which is faster. None means that
        # this one is checked alone.
        self.stretch_keys = self.keys if is_ordinary else None
        # A misaligned tensor may have been kept off a path that others of its look can take.
        self._can_be_shared = is_ordinary and _are_aligned(entry.grad, entry.param, *self.pick(state))

    def fits(self, batch: Batch, index: int) -> bool:
        """Whether a parameter with the same options can have this look."""
        if not self._can_be_shared:
            return False
        try:
            tensors = batch.grads[index], batch.params[index], *self.pick(batch.states[index])
        except KeyError:
            return False
        return _torch.guard_holds(self.guard, *tensors) and _are_aligned(*tensors)

    def was_made_for(self, options: Options) -> bool:
        """Compare the options, except those that follow from hyperparameters or from a subclass's step."""
        return options == self.options._replace(
            state=self.options.state._replace(algorithm=options.state.algorithm),
            has_tensor_settings=False,
            has_device_settings=False,
            has_own_update=False,
        )


def _are_aligned(*tensors: Tensor) -> bool:
    return not any([tensor.data_ptr() % _ALIGNMENT for tensor in tensors])  # noqa: C419


@functools.cache
def cohort(*traits: Hashable) -> object:
    """One token for all parameters that can share a kernel. It is quicker to compare than their traits."""
    return object()


class Record:
    """A look, and where the tensors of one parameter that has it lie."""

    __slots__ = ("addresses", "cells", "cohort", "look", "member", "starts")

    def __init__(self, look: Look, batch: Batch, index: int) -> None:
        """Raises ParameterError if the parameter cannot be updated."""
        param, position = batch.params[index], batch.positions[index]
        tensors = param, *look.pick(batch.states[index])
        located = tensors if look.has_address is None else tuple(compress(tensors, look.has_address))
        addresses = [*map(Tensor.data_ptr, located)]
        checks.check_param(param, look.options, position)
        checks.check_memory(look.located_keys, located, addresses, look.lengths, position)
        if look.grad_length:
            grad = batch.grads[index]
            checks.check_memory(["grad"], [grad], [grad.data_ptr()], [look.grad_length], position)

        self.look, self.addresses = look, addresses
        # The first byte of each tensor that is not empty, as uint64.
        self.starts = array("Q", [*compress(addresses, look.lengths)]).tobytes()
        # The kernel for sparse rows takes one table at a time, so each gets a cohort of its own.
        self.cohort = object() if look.route.path is Path.FUSED_ROWS else look.cohort
        row, counters, self.cells = b"", {}, None
        if look.by_address:
            row = look.row_head + array("Q", addresses[: look.array_count]).tobytes()
            if look.has_clock_program:
                counters = dict(zip(look.located_keys[look.array_count :], addresses[look.array_count :]))
            elif not look.counters_stay_on_device:
                self.cells = clocks.cells(tensors[look.array_count :])
        self.member = Member(look.formats, row, counters)
