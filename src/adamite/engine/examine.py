"""Making a `Param`: check a parameter's tensors, find its program and kernel, and note its addresses."""

import ctypes
import functools
import math
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite import _torch
from adamite.engine import checks, counters, routing, shards
from adamite.kernels import addresses, devices, memory, offload, unfused
from adamite.kernels.batch import Batch, Options, ParameterError, ParamTensors, State
from adamite.kernels.param import Param, formats_for, keys_by_kind, program_for
from adamite.maths.formats.slots import GRAD, PACKED_MOMENTS, PARAM, STEP, Shape, Slot
from adamite.maths.plain_call import real_shape
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.program import Program

# A program may go through any number of shapes, so what a rule keeps of them has to be bounded.
_MOST_EXAMINATIONS = 1024
# No real dtype needs its elements aligned to more bytes than this.
_ALIGNMENT = 8
_CELL_TYPES: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}


class Examination:
    """The slow part of making a Param: all that follows from its tensors' types, shapes and strides.

    Most layers of a model are like an earlier one, so one examination can serve many parameters. `covers`
    tells whether it serves another, and `param_for` adds that one's addresses.

    Raises:
        ParameterError: If the parameter cannot be updated.
    """

    def __init__(self, batch: Batch, index: int, slots: Sequence[Slot]) -> None:
        options, state = batch.options_of(index), batch.states[index]
        if missing := [slot.key for slot in slots if slot.key not in state]:
            problem = f"its state has no {missing[0]!r}; clear the whole state to restart it"
            raise ParameterError(batch.positions[index], problem)
        array_keys, other_keys, counter_keys = keys_by_kind(slots)
        tensors = batch.tensors_of(index, array_keys)
        counter_tensors = {key: state[key] for key in counter_keys}
        spans = checks.check_tensors(tensors, state, slots, options)
        grad_span = spans.pop(GRAD)

        param = _unrouted(
            tensors, counter_tensors, slots, options, batch.group_of(index), batch.full_shape(index)
        )
        param.other_keys, param.has_sparse_grad = other_keys, tensors.grad.is_sparse
        param.is_packed = PACKED_MOMENTS.key in array_keys
        param.lacks_addresses = not (all(spans.values()) and (grad_span or param.has_sparse_grad))
        if (
            param.program.has_mistake
            and not param.has_sparse_grad
            and (options.insists_on_fused or options.backend)
        ):
            # A mistake in the rule is to be raised as itself, and not as a reason why it cannot be fused.
            unfused.raise_mistake(batch, index, param.formats, (*counter_keys[1:], *other_keys))
        _route(param, tensors._replace(others=[state[key] for key in other_keys]), counter_tensors)

        keys = *array_keys, *other_keys, *counter_keys
        param.pick = _picker(keys)
        guarded = tensors.grad, tensors.param, *param.pick(state)
        param.guard, param.written_count = _torch.guard(*guarded), 1 + len(array_keys) + len(other_keys)
        spans = {key: spans[key] for key in (PARAM, *keys)}
        param.has_address = None if all(spans.values()) else [span is not None for span in spans.values()]
        param.grad_length = grad_span.length if grad_span else 0
        param.block_keys = keys if param.has_address is None and param.grad_length > 0 else None
        # The keys and the lengths in bytes of the tensors that have an address.
        self._located_keys = [key for key, span in spans.items() if span]
        self._lengths = [span.length for span in spans.values() if span]
        param.lengths = array("Q", filter(None, self._lengths)).tobytes()

        self._template, self._state_keys, self.program = param, [*state], param.program
        self._size = tensors.param.numel() * (2 if tensors.param.is_complex() else 1)
        self._array_count = 1 + len(array_keys)
        # A misaligned tensor may have been kept off a kernel that others like it can take. So may one that is
        # first seen in a graph capture, where no kernel can have its trial.
        is_typical = param.block_keys is not None and _are_aligned(guarded)
        self._can_cover_others = is_typical and not devices.is_capturing(tensors.param.device)
        are_on_host = not param.counters_stay_on_device and all(x.is_cpu for x in counter_tensors.values())
        has_cells = param.kernel.takes_addresses and are_on_host
        self._cell_types = [_CELL_TYPES[x.dtype] for x in counter_tensors.values()] if has_cells else None

    def covers(self, batch: Batch, index: int) -> bool:
        """Tell whether another parameter would come out the same, given the same options and program."""
        template, state = self._template, batch.states[index]
        if not (self._can_cover_others and [*state] == self._state_keys):
            return False
        guarded = batch.grads[index], batch.params[index], *template.pick(state)
        return _torch.guard_holds(template.guard, *guarded) and _are_aligned(guarded)

    def param_for(self, batch: Batch, index: int, has_new_state: bool) -> Param:
        """Make the Param of a parameter that this covers. A state that is new needs fewer checks."""
        param = object.__new__(Param)
        param.__dict__ = self._template.__dict__.copy()  # `copy.copy` would take as long as all the rest.
        weight, grad, position = batch.params[index], batch.grads[index], batch.positions[index]
        tensors = weight, *param.pick(batch.states[index])
        located = tensors if param.has_address is None else tuple(compress(tensors, param.has_address))
        param.addresses = starts = [*map(Tensor.data_ptr, located)]
        checks.check_param(weight, param.options, param.program, position)
        keys = self._located_keys[:1] if has_new_state else self._located_keys
        checks.check_memory(keys, located, starts, self._lengths, position)
        if param.grad_length:
            checks.check_memory([GRAD], [grad], [grad.data_ptr()], [param.grad_length], position)

        param.starts = array("Q", compress(starts, self._lengths)).tobytes()
        param.address_row = addresses.row(self._size, starts[: self._array_count])
        first_counter = self._array_count + len(param.other_keys)
        param.other_addresses = starts[self._array_count : first_counter]
        param.counter_addresses = starts[first_counter:]
        if self._cell_types is not None:
            param.counter_cells = [
                kind.from_address(at) for kind, at in zip(self._cell_types, param.counter_addresses)
            ]
        if param.kernel_key is None:  # Its kernel takes it alone.
            param.kernel_key = object()
        return param


def examination_for(batch: Batch, index: int, fitting: set[tuple[Program, int]]) -> Examination:
    """Return an examination that covers a parameter. The rule keeps them, so a new optimizer finds them too.

    `fitting` has each program that is known to fit a group of this batch, with the group's index.
    """
    given, group_id = batch.distributed or batch, batch.group_ids[index]
    weight, options, group = given.params[index], batch.options[group_id], batch.groups[group_id]
    known = options.rule.examinations
    kind = weight.shape, weight.dtype, options, bool(batch.shards and batch.shards[index].spread)
    examination: Examination | None = known.get(kind)
    if not (
        examination is not None
        and examination.covers(batch, index)
        and ((examination.program, group_id) in fitting or examination.program.fits(group))
    ):
        if len(known) >= _MOST_EXAMINATIONS:
            known.clear()
        examination = known[kind] = Examination(
            batch, index, options.slots(weight, group, given.states[index])
        )
    fitting.add((examination.program, group_id))
    return examination


def predict_route(weight: Tensor, state: State, options: Options, group: Group) -> tuple[str, str]:
    """Name the path that a parameter would take, and the reason, without a step.

    This routes stand-ins for its state, so the Triton kernel is named only after it has passed its trial.
    """
    if is_lazy(weight):
        return "none", "not initialized yet"
    if not weight.requires_grad and weight.grad is None:
        return "none", "does not require a gradient"
    if offload.applies(weight, options) and (obstacle := offload.obstacle(weight)):
        return "none", obstacle
    if not state and options.rule.first_state.predict(weight, group).slots is None:
        return "none", "not known until first_state has been called"
    local, slots = shards.local(weight.detach()), options.slots(weight, group, state)
    tensors = ParamTensors(local, local if weight.grad is None else shards.local(weight.grad), {})
    tensors = tensors._replace(shard=shards.shard_of(weight)) if shards.is_distributed(weight) else tensors
    counter_tensors, home = {}, counters.home(weight, slots, options, group)
    for slot in slots:
        if slot.is_counter:
            counter_tensors[slot.key] = counters.new_counter(0, weight, options, home, slot)
        elif slot.shape is not Shape.OTHER:
            # The stand-in is never written, so its pages take no memory.
            dtype = slot.dtype(weight.dtype, options.state)
            tensors.arrays[slot.key] = local if dtype == local.dtype else torch.empty_like(local, dtype=dtype)
    param = _unrouted(tensors, counter_tensors, slots, options, group, real_shape(weight.shape, weight.dtype))
    param.lacks_addresses = memory.span(local) is None
    try:
        kernel, reason = routing.choose(param, tensors, counter_tensors)
    except ParameterError as error:
        return "none", error.problem
    return kernel.name, reason


def _unrouted(
    tensors: ParamTensors,
    counter_tensors: Mapping[str, Tensor],
    slots: Sequence[Slot],
    options: Options,
    group: Group,
    full_shape: Sequence[int],
) -> Param:
    """Start a Param, with the program and the formats on which its route depends."""
    formats, dtypes = formats_for(tensors, slots, options), [x.dtype for x in counter_tensors.values()]
    param = Param(
        program_for(tensors.param, full_shape, slots, options, group, formats.rowwise, dtypes), formats
    )
    param.options = options
    return param


def _route(param: Param, tensors: ParamTensors, counter_tensors: Mapping[str, Tensor]) -> None:
    """Give a Param its kernel, and the key that says which other Params can share a call of it."""
    param.kernel, param.reason = routing.choose(param, tensors, counter_tensors)
    param.counters_stay_on_device = counters.stay_on_device(
        param.kernel, param, tensors.param, counter_tensors.get(STEP.key)
    )
    if (sharing_key := param.kernel.sharing_key(param, tensors)) is None:
        param.kernel_key = None
        return
    param.kernel_key = _token_for(
        param.program,
        param.kernel,
        sharing_key,
        tensors.param.device,
        param.other_keys,
        param.options.duplicates,
        param.counters_stay_on_device,
        *[(type(counter), counter.dtype, counter.device) for counter in counter_tensors.values()],
    )


@functools.lru_cache(maxsize=4096)
def _token_for(*values: Hashable) -> object:
    """Return the same object for equal values. It is quicker to compare than they are."""
    return object()


def _picker(keys: Sequence[str]) -> Callable[[State], tuple[Tensor, ...]]:
    """Return a function that takes these entries from a state as a tuple, even if they are fewer than two."""
    if len(keys) > 1:
        return itemgetter(*keys)
    return (lambda state: (state[keys[0]],)) if keys else lambda state: ()


def _are_aligned(tensors: Sequence[Tensor]) -> bool:
    return math.gcd(_ALIGNMENT, *map(Tensor.data_ptr, tensors)) == _ALIGNMENT
