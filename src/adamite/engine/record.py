"""What is found out about one parameter, its gradient and its state. None of them is held on to."""

import ctypes
import functools
import math
from array import array
from collections.abc import Hashable, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import checks, programs, routing
from adamite.engine.routing import Path
from adamite.kernels import addresses, unfused
from adamite.kernels.batch import Batch, ParameterError
from adamite.maths.formats.slots import GRAD, PACKED_MOMENTS, Slot

# No real dtype needs its elements aligned to more bytes than this.
_ALIGNMENT = 8
_CELL_TYPES: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}


class Record:
    """A parameter that has passed every check, with its route and the addresses of its tensors.

    Tensors are listed in one order throughout: the parameter, the arrays, the other entries, the counters.
    """

    def __init__(
        self, batch: Batch, index: int, like: "Record | Sequence[Slot]", is_new: bool = False
    ) -> None:
        """Raises ParameterError if the parameter cannot be updated.

        `like` is the parameter's slots, or else a record that `resembles` it. `is_new` says that its state
        has only just been allocated.
        """
        if isinstance(like, Record):
            self.__dict__ = like.__dict__.copy()
        else:
            self._examine(batch, index, like)
        self._locate(batch, index, is_new)

    def _examine(self, batch: Batch, index: int, slots: Sequence[Slot]) -> None:
        """All that follows from the tensors' types, shapes and strides. This is the slow part."""
        settings, state = batch.settings_of(index), batch.states[index]
        self.options, self.group, self._state_keys = settings.options, batch.groups[index], [*state]
        if missing := [slot.key for slot in slots if slot.key not in state]:
            problem = f"its state has no {missing[0]!r}; clear the whole state to restart it"
            raise ParameterError(batch.positions[index], problem)
        arrays, self.others, counter_keys = programs.keys_by_kind(slots)
        entry, counters = batch.entry(index, arrays), {key: state[key] for key in counter_keys}
        spans = checks.check_entry(entry, state, slots, self.options)
        grad_span = spans.pop(GRAD)

        self.program, self.formats = programs.program_and_formats(
            entry, counters, slots, settings, batch.whole_shape(index)
        )
        if (
            self.program.has_mistake
            and not entry.grad.is_sparse
            and (self.options.insists_on_fused or self.options.backend)
        ):
            # A mistake in the rule is to be raised as itself, and not as a reason why it cannot be fused.
            unfused.raise_mistake(batch, index, self.formats, (*counter_keys[1:], *self.others))
        addressable = all(spans.values()) and (bool(grad_span) or entry.grad.is_sparse)
        self.route = routing.choose(entry, counters, self.program, self.formats, self.options, addressable)
        path, step = self.route.path, counters[counter_keys[0]]
        self.counters_stay_on_device = routing.counters_stay_on_device(
            path, entry.param, step, self.options, self.program
        )
        self.is_packed = PACKED_MOMENTS.key in arrays
        self.is_averaged_table = self.options.state.ema and entry.grad.is_sparse
        # One Triton kernel takes all formats, so that they share an upload and a clock program.
        kinds = [(type(x), x.dtype, x.device) for x in counters.values()]
        traits = self.program, path, self.counters_stay_on_device, entry.param.device, self.others, *kinds
        formats = self.formats.is_measured if path is Path.TRITON else self.formats
        self.cohort = _cohort(*traits, formats, self.options.duplicates)

        keys = *arrays, *self.others, *counter_keys
        self.pick = itemgetter(*keys) if len(keys) > 1 else lambda state: (state[keys[0]],)
        tensors = entry.grad, entry.param, *self.pick(state)
        self.guard, self._array_count = _torch.guard(*tensors), 1 + len(arrays)
        # The counters are left out, since autograd never saves them.
        self.written_count = self._array_count + len(self.others)
        spans = {key: spans[key] for key in (*entry.stored(), *self.others, *counter_keys)}
        self.has_address = None if all(spans.values()) else [span is not None for span in spans.values()]
        # The names and byte lengths of the tensors that have an address.
        self._located = [key for key, span in spans.items() if span]
        self._lengths = [span.length for span in spans.values() if span]
        # The lengths of the tensors that are not empty, as uint64, in the order of `starts`.
        self.lengths = array("Q", filter(None, self._lengths)).tobytes()
        self.grad_length = grad_span.length if grad_span else 0
        self._size = entry.param.numel() * (2 if entry.param.is_complex() else 1)
        # An ordinary parameter is dense, is not empty, and has a plain address for each of its tensors.
        is_ordinary = self.has_address is None and self.grad_length > 0
        self.ordinary_keys = keys if is_ordinary else ()
        # A misaligned tensor may have been kept off a path that others like it can take.
        self._can_be_a_model = is_ordinary and _are_aligned(tensors)
        has_cells = path in routing.COMPILED_PATHS and not self.counters_stay_on_device and step.is_cpu
        self._cell_types = [_CELL_TYPES[x.dtype] for x in counters.values()] if has_cells else None

    def _locate(self, batch: Batch, index: int, is_new: bool) -> None:
        param, grad, position = batch.params[index], batch.grads[index], batch.positions[index]
        tensors = param, *self.pick(batch.states[index])
        located = tensors if self.has_address is None else tuple(compress(tensors, self.has_address))
        self.addresses = found = [*map(Tensor.data_ptr, located)]
        checks.check_param(param, self.options, self.program, position)
        checks.check_memory(
            self._located[:1] if is_new else self._located, located, found, self._lengths, position
        )
        if self.grad_length:
            checks.check_memory([GRAD], [grad], [grad.data_ptr()], [self.grad_length], position)

        # The first byte of each tensor that is not empty, as uint64.
        self.starts = array("Q", compress(found, self._lengths)).tobytes()
        self.row = addresses.row(self._size, found[: self._array_count])
        self.counter_addresses: Sequence[int] = found[self._array_count :]
        self.cells: Sequence[Any] | None = self._cell_types and [
            kind.from_address(address) for kind, address in zip(self._cell_types, self.counter_addresses)
        ]
        if self.route.path is Path.FUSED_ROWS:  # That kernel takes one table at a time.
            self.cohort = object()

    def resembles(self, batch: Batch, index: int) -> bool:
        """The quick test for a parameter with the same options. Most layers are like an earlier one."""
        state = batch.states[index]
        if not (self._can_be_a_model and [*state] == self._state_keys):
            return False
        tensors = batch.grads[index], batch.params[index], *self.pick(state)
        return _torch.guard_holds(self.guard, *tensors) and _are_aligned(tensors)


def _are_aligned(tensors: Sequence[Tensor]) -> bool:
    return math.gcd(_ALIGNMENT, *map(Tensor.data_ptr, tensors)) == _ALIGNMENT


@functools.lru_cache(maxsize=4096)
def _cohort(*traits: Hashable) -> object:
    """One token for all parameters that can share a kernel. It is quicker to compare than their traits."""
    return object()
