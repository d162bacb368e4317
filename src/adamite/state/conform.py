"""Allocating a parameter's state, and bringing it in line with the parameter. The slots say what it holds."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from adamite.engine import counters, ema, shards
from adamite.kernels import memory, offload
from adamite.kernels.batch import Options, ParameterError, State
from adamite.maths.formats import slots
from adamite.maths.formats.master_bits import is_intact_master, master_in
from adamite.maths.formats.slots import PACKED_MOMENTS, SLOTS, STEP, WEIGHT_EMA, Shape, Slot
from adamite.maths.tracing.groups import Group
from adamite.state import arrays, masters, packed_moments

# For each parameter that was loaded under `torch.optim.preserve_state_dtype_on_load()`: its own dtype at that
# time, and the dtype that its moments keep for as long as it has that one.
Preserved: TypeAlias = dict[Tensor, tuple[torch.dtype, torch.dtype]]


def with_preserved_dtype(options: Options, param: Tensor, preserved: Preserved) -> Options:
    """The options by which to allocate this parameter's state. An explicit `state_dtype` comes first."""
    own, moments = preserved.get(param, (None, None)) if preserved else (None, None)
    if own != param.dtype or options.state.state_dtype is not None:
        return options
    return options._replace(state=options.state._replace(state_dtype=moments))


class PendingStates:
    """New and repaired states for one step. They reach the optimizer once all checks have passed."""

    def __init__(self, preserved: Preserved, has_stepped: bool) -> None:
        self._preserved, self._has_stepped = preserved, has_stepped
        self._pending: dict[Tensor, State] = {}
        # The parameters that have been widened while their extra bits were in the state.
        self._widened: dict[Tensor, Options] = {}
        # New states that a parameter of the same kind can copy, which is quicker than making its own.
        self._templates: dict[Any, State] = {}

    def ensure_state(
        self, param: Tensor, state: State, options: Options, group: Group, position: int
    ) -> State:
        """Return the state that the parameter's next update needs. `state` itself is left as it is."""
        # A parameter may be listed twice, and must not get two new states.
        new = self._pending[param] = self._conformed(
            param, self._pending.get(param, state), options, group, position
        )
        return new

    def commit(self, states: MutableMapping[Tensor, State]) -> None:
        """Put the pending states into the optimizer's `state`."""
        for param, options in self._widened.items():
            param.detach().copy_(masters.read(param, states[param], options))
        for param, state in self._pending.items():
            live = states.setdefault(param, state)
            if live is not state:  # Users may hold on to the old dict.
                replace_contents(live, state)

    def _conformed(self, param: Tensor, state: State, options: Options, group: Group, position: int) -> State:
        if param.layout != torch.strided:
            raise ParameterError(position, f"it has layout {param.layout}, but must be dense")
        # Many layers of a model are alike.
        kind = param.shape, param.dtype, param.device, id(group), param.is_contiguous()
        if not state and (template := self._templates.get(kind)) and type(param) in memory.PLAIN_TYPES:
            return {key: x.clone() for key, x in template.items()}

        rule, made = options.rule, None
        own = predicted = rule.first_state.predict(param, group).slots
        if STEP.key in state:
            own = rule.first_state.slots_in(param, group, state)
        elif own is None:
            made, own = rule.first_state.observe(param, masters.read(param, state, options), group)
        wanted = rule.slots(param, options.state, own)
        home = counters.home(param, wanted, options, group)
        options = with_preserved_dtype(options, param, self._preserved)
        first_entries = partial(_first_entries, param, state, options, group, home, self._has_stepped, made)
        try:
            if state:
                if not masters.is_narrow(param) and master_in(state, param, options.state):
                    self._widened[param] = options
                with torch.set_grad_enabled(options.differentiable):
                    converted = packed_moments.converted(param, state, options)
                    new = _conformed(wanted, param, converted, options, home, first_entries)
            else:
                new = first_entries(wanted)
        except ValueError as error:
            raise ParameterError(position, str(error)) from None

        if predicted is None:
            rule.first_state.remember(param, new, own)
        elif not state and self._can_be_copied(param, options, wanted):
            self._templates[kind] = new
        return new

    def _can_be_copied(self, param: Tensor, options: Options, wanted: Sequence[Slot]) -> bool:
        """Whether the parameter's new state would do for any other of its kind."""
        is_special = options.offload_state or options.state.sparse or options.state.ema or self._preserved
        is_ordinary = (
            type(param) in memory.PLAIN_TYPES
            and param.is_contiguous()
            and not memory.can_use_huge_pages(param)
        )
        return is_ordinary and not is_special and None not in [slot.fill for slot in wanted]


def replace_contents(live: dict[str, Any], new: Mapping[str, Any]) -> None:
    """Make one dict equal to another, in an order that loses nothing if Ctrl-C comes in between."""
    live.update(new)
    for key in live.keys() - new.keys():
        del live[key]


def _conformed(
    wanted: Sequence[Slot],
    param: Tensor,
    state: State,
    options: Options,
    home: torch.device,
    first_entries: Callable[[Sequence[Slot]], State],
) -> State:
    """The state as the next update needs it.

    Tensors that fit are kept. So are those beyond repair, so that the engine can report what is wrong with
    them.
    """
    new = {key: value for key, value in state.items() if _is_kept(SLOTS.get(key), value, param, options)}
    if all(slot.is_disposable or slot.key not in new for slot in wanted):
        new |= first_entries([slot for slot in wanted if slot.key not in new])
    for slot in wanted:
        if slot.key not in new:
            if not (slot.is_disposable or slot.late_copy_of):
                break
            new[slot.key] = _late_entry(slot, param, state | new, options)
        elif slot.is_counter:
            new[slot.key] = _conformed_counter(slot, new, param, options, home)
        elif not slot.problem(value := new[slot.key], param, options.state):
            if slot.shape is Shape.OTHER:
                fits = value.device == param.device and not _is_frozen(value)
                new[slot.key] = value if fits else arrays.other(slot, value, param, options)
                continue
            if _is_by_rows(slot, param, options) and value.dim() > 1:
                offload.wait_for([value])
                value = value.flatten(1).mean(1)
            new[slot.key] = _conformed_array(value, param, slot.dtype(param.dtype, options.state), options)
    return new


def _is_by_rows(slot: Slot, param: Tensor, options: Options) -> bool:
    return (
        slot.may_be_rowwise(options.state)
        and param.dim() > 1
        and param.grad is not None
        and param.grad.is_sparse
    )


def _first_entries(
    param: Tensor,
    state: State,
    options: Options,
    group: Group,
    home: torch.device,
    has_stepped: bool,
    made: State | None,
    wanted: Sequence[Slot],
) -> State:
    """`made` is what `first_state` has returned, if it has been called.

    Otherwise it is called only for what is no mere fill, which spares a float32 copy of the rest.
    """
    new = {}
    if made is None and None in [slot.fill for slot in wanted]:
        made = options.rule.first_state.call(param, masters.read(param, state, options), group)
    for slot in wanted:
        key, value = slot.key, (made or {})[slot.key] if slot.fill is None else slot.fill
        if slot.shape is Shape.SCALAR:
            new[key] = counters.new_counter(value, param, options, home, slot)
        elif slot.shape is Shape.OTHER:
            new[key] = arrays.other(
                slot, torch.as_tensor(value, device=param.device).expand(slot.own_shape), param, options
            )
        elif slot is WEIGHT_EMA and has_stepped:
            new[key] = _average_from_weight(param, state, options)
        elif isinstance(value, Tensor):
            value = torch.view_as_complex(value.contiguous()) if param.is_complex() else value
            new[key] = arrays.laid_out_like(param, value, slot.dtype(param.dtype, options.state), options)
        else:
            by_rows = _is_by_rows(slot, param, options)
            new[key] = arrays.filled(param, value, slot.dtype(param.dtype, options.state), options, by_rows)
    return new


def _late_entry(slot: Slot, param: Tensor, state: State, options: Options) -> Tensor:
    """For an option that is switched on in mid-run."""
    if slot is WEIGHT_EMA:
        return _average_from_weight(param, state, options)
    dtype, source = slot.dtype(param.dtype, options.state), state.get(slot.late_copy_of or "")
    if source is not None and not slot.problem(source, param, options.state):
        return arrays.laid_out_like(param, source, dtype, options)
    return arrays.filled(param, 0.0, dtype, options, _is_by_rows(slot, param, options))


def _average_from_weight(param: Tensor, state: State, options: Options) -> Tensor:
    dtype = WEIGHT_EMA.dtype(param.dtype, options.state)
    return arrays.laid_out_like(
        param, ema.started_at(masters.read(param, state, options), dtype), dtype, options
    )


def _is_kept(slot: Slot | None, value: Any, param: Tensor, options: Options) -> bool:
    if slot is None or not slot.is_disposable:
        return True
    intact = not slot.is_master or is_intact_master(slot, value, param, options.state)
    return intact and bool(slot.is_present(param.dtype, options.state))


def add_what_torch_expects(param: Tensor, state: State, options: Options, group: Group) -> None:
    """Catch up with options that were switched since the last step, so that a checkpoint is whole.

    Ordinary moments are packed here only if a user has put one beside packed ones: saving must lose nothing.
    """
    can_unpack = not PACKED_MOMENTS.problem(state.get(PACKED_MOMENTS.key), param, options.state)
    if can_unpack and (
        slots.has_both_forms(state, options.rule.packed_pair)
        or not slots.is_packed(param.dtype, options.state)
    ):
        replace_contents(state, packed_moments.converted(param, state, options))
    for slot in options.slots(param, group, state):
        if slot.key not in state:
            if not slot.late_copy_of:
                return
            state[slot.key] = _late_entry(slot, param, state, options)


def _is_frozen(tensor: Tensor) -> bool:
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def _is_shared(tensor: Tensor) -> bool:
    """Whether a copy would cut it off from other processes."""
    return tensor.is_cpu and tensor.is_shared()


def _conformed_counter(slot: Slot, state: State, param: Tensor, options: Options, home: torch.device) -> Any:
    value, step = state[slot.key], state[STEP.key]
    # torch.compile moves `step` to the device. It stays there, or the step would be compiled again, and
    # the other counters join it.
    if slot is not STEP and isinstance(step, Tensor):
        home = step.device
    if not isinstance(value, Tensor):
        return (
            counters.new_counter(value, param, options, home, slot)
            if isinstance(value, int | float)
            else value
        )
    placed = value.device == home or (slot is STEP and value.device == param.device)
    has_right_dtype = value.dtype in (torch.float32, torch.float64) or _is_shared(value)
    fits = placed and has_right_dtype and not _is_frozen(value)
    return value if fits or value.numel() != 1 else counters.new_counter(value, param, options, home, slot)


def _conformed_array(value: Tensor, param: Tensor, dtype: torch.dtype, options: Options) -> Tensor:
    fits = value.dtype == dtype and not _is_frozen(value) and not memory.overlaps_itself(value)
    if fits and arrays.is_in_place(value, param, options) and not _should_be_laid_out_again(value, param):
        return value
    return arrays.laid_out_like(param, value, dtype, options)


def _should_be_laid_out_again(value: Tensor, param: Tensor) -> bool:
    """Kernels need the parameter's strides. But state in a user's own buffer or in shared memory stays."""
    if value.shape != param.shape or not memory.is_dense(param) or memory.same_layout(param, value):
        return False
    part = shards.local(value)
    return bool(memory.span(part)) and part.untyped_storage().nbytes() == part.nbytes and not _is_shared(part)
