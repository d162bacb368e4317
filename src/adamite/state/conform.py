"""Creates a parameter's state, and conforms existing state to the parameter and its options.

Between steps a user may move or cast the model, switch an option, or assign to `optimizer.state`. The slots
say what the state must then hold. A step and `init_state` both come here through `PendingStates`.
"""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from adamite.engine import counters, ema
from adamite.kernels import memory, offload
from adamite.kernels.batch import Options, ParameterError, State
from adamite.maths.formats import slots
from adamite.maths.formats.master_bits import is_intact_master, master_in
from adamite.maths.formats.slots import OPTIONAL_STEP, PACKED_MOMENTS, SLOTS, STEP, WEIGHT_EMA, Shape, Slot
from adamite.maths.tracing.groups import Group
from adamite.state import arrays, masters, packed_moments

# Maps each parameter that was loaded under `torch.optim.preserve_state_dtype_on_load()` to its dtype at that
# time and to the dtype of its moments. The moments keep theirs until the parameter's changes.
PreservedDtypes: TypeAlias = dict[Tensor, tuple[torch.dtype, torch.dtype]]


def with_preserved_dtype(options: Options, param: Tensor, preserved: PreservedDtypes) -> Options:
    """Return the options with the parameter's preserved dtype as `state_dtype`, unless the user set one."""
    param_dtype, moment_dtype = preserved.get(param, (None, None)) if preserved else (None, None)
    if param_dtype != param.dtype or options.state.state_dtype is not None:
        return options
    return options._replace(state=options.state._replace(state_dtype=moment_dtype))


class PendingStates:
    """The new and repaired states of one step, held back so that a refused step changes nothing."""

    def __init__(self, preserved: PreservedDtypes, has_stepped: bool) -> None:
        self._preserved, self._has_stepped = preserved, has_stepped
        self._pending: dict[Tensor, State] = {}
        # The parameters that were cast to a wider dtype while a master held their extra bits.
        self._widened: dict[Tensor, Options] = {}
        # Many layers of a model are alike, and cloning a new state is quicker than building another.
        self._templates: dict[Any, State] = {}

    def ensure_state(
        self, param: Tensor, state: State, options: Options, group: Group, position: int
    ) -> State:
        """Return the state that the parameter's next update needs. `state` itself is left as it is."""
        # A parameter may be listed twice, and must not get two new states.
        new_state = self._pending[param] = self._create_or_conform(
            param, self._pending.get(param, state), options, group, position
        )
        return new_state

    def commit(self, states: MutableMapping[Tensor, State]) -> None:
        """Put the pending states into the optimizer's `state`."""
        # A widened parameter takes in its extra bits before its master is dropped.
        for param, options in self._widened.items():
            param.detach().copy_(masters.read(param, states[param], options))
        for param, state in self._pending.items():
            if not state and param not in states:  # As in torch, plain SGD has no entry at all.
                continue
            live = states.setdefault(param, state)
            if live is not state:  # Users may hold on to the old dict.
                replace_contents(live, state)

    def _create_or_conform(
        self, param: Tensor, state: State, options: Options, group: Group, position: int
    ) -> State:
        if param.layout != torch.strided:
            raise ParameterError(position, f"it has layout {param.layout}, but must be dense")
        template_key = param.shape, param.dtype, param.device, id(group), param.is_contiguous()
        if not state and (template := self._templates.get(template_key)) and _is_ordinary(param):
            return {key: tensor.clone() for key, tensor in template.items()}

        first_state, rule_entries = options.rule.first_state, None
        rule_slots = predicted_slots = first_state.predict(param, group).slots
        if STEP.key in state or (state and options.rule.traits.needs_count):
            rule_slots = first_state.slots_in(param, group, state)
        elif rule_slots is None:
            rule_entries, rule_slots = first_state.observe(param, masters.read(param, state, options), group)
        all_slots = options.rule.slots(param, options.state, rule_slots)
        counter_device = counters.home(param, all_slots, options, group)
        options = with_preserved_dtype(options, param, self._preserved)
        create = partial(self._create_entries, param, state, options, group, counter_device, rule_entries)
        try:
            if state:
                if not masters.is_narrow(param) and master_in(state, param, options.state):
                    self._widened[param] = options
                with torch.set_grad_enabled(options.differentiable):
                    new_state = _conform(state, param, all_slots, options, counter_device, create)
            else:
                new_state = create(all_slots)
        except ValueError as error:
            raise ParameterError(position, str(error)) from None

        if predicted_slots is None:
            first_state.remember(param, new_state, rule_slots)
        elif not state and self._can_be_template(param, options, all_slots):
            self._templates[template_key] = new_state
        return new_state

    def _create_entries(
        self,
        param: Tensor,
        state: State,
        options: Options,
        group: Group,
        counter_device: torch.device,
        rule_entries: State | None,
        new_slots: Sequence[Slot],
    ) -> State:
        """Create the entries that `new_slots` have before a parameter's first update.

        `rule_entries` is the result of `first_state`, if that has been called. Otherwise it is called only if
        some slot does not start as a constant, which spares a float32 copy of every entry.
        """
        entries = {}
        if rule_entries is None and None in [slot.fill for slot in new_slots]:
            rule_entries = options.rule.first_state.call(param, masters.read(param, state, options), group)
        for slot in new_slots:
            value = (rule_entries or {})[slot.key] if slot.fill is None else slot.fill
            if slot.shape is Shape.SCALAR:
                entries[slot.key] = counters.new_counter(value, param, options, counter_device, slot)
            elif slot.shape is Shape.OTHER:
                value = torch.as_tensor(value, device=param.device).expand(slot.own_shape)
                entries[slot.key] = arrays.copy_into_place(slot, value, param, options)
            elif slot is WEIGHT_EMA and self._has_stepped:
                entries[slot.key] = _ema_from_weight(param, state, options)
            elif isinstance(value, Tensor):
                value = torch.view_as_complex(value.contiguous()) if param.is_complex() else value
                entries[slot.key] = arrays.copy_into_place(slot, value, param, options)
            else:
                entries[slot.key] = arrays.filled(slot, value, param, options)
        return entries

    def _can_be_template(self, param: Tensor, options: Options, all_slots: Sequence[Slot]) -> bool:
        """Tell whether a clone of this parameter's new state would suit any parameter like it."""
        # A clone is neither pinned nor on huge pages. Row-wise state depends on each parameter's gradient,
        # an EMA on its weight, and a preserved dtype on its checkpoint.
        is_special = options.offload_state or options.state.sparse or options.state.ema or self._preserved
        is_ordinary = _is_ordinary(param) and param.is_contiguous() and not memory.can_use_huge_pages(param)
        return is_ordinary and not is_special and None not in [slot.fill for slot in all_slots]


def _is_ordinary(param: Tensor) -> bool:
    return type(param) in memory.PLAIN_TYPES and not arrays.has_sparse_gradient(param)


def complete_for_saving(param: Tensor, state: State, options: Options, group: Group) -> None:
    """Update a live state for the options that were switched since the last step, so that torch can load it.

    Packed moments are unpacked if packing has been switched off. Packing loses precision, so moments are
    packed here only if a user has assigned an ordinary moment beside packed ones.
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
            state[slot.key] = _create_late_entry(slot, param, state, options)


def replace_contents(live: dict[str, Any], new: Mapping[str, Any]) -> None:
    """Make one dict equal to another, in an order that loses nothing if Ctrl-C comes in between."""
    live.update(new)
    for key in live.keys() - new.keys():
        del live[key]


def _conform(
    state: State,
    param: Tensor,
    all_slots: Sequence[Slot],
    options: Options,
    counter_device: torch.device,
    create: Callable[[Sequence[Slot]], State],
) -> State:
    """Return a new dict with the entries of `state` as the next update needs them.

    Tensors that fit are kept. So are those beyond repair, so that the engine can say what is wrong with them.
    """
    state = packed_moments.converted(param, state, options)
    new_state = {key: value for key, value in state.items() if not _is_obsolete(key, value, param, options)}
    # A state that has never been stepped may still hold a master, or entries of the user's.
    if all(slot.is_disposable or slot.key not in new_state for slot in all_slots):
        missing = [slot for slot in all_slots if slot.key not in new_state]
        # A count starts with the rule's own entries, even if an option has needed one before.
        restarts = OPTIONAL_STEP in all_slots and not all(slot.is_disposable for slot in missing)
        new_state |= create([OPTIONAL_STEP, *missing] if restarts else missing)
    for slot in all_slots:
        if slot.key not in new_state:
            if not (slot.is_disposable or slot.late_copy_of):
                break
            new_state[slot.key] = _create_late_entry(slot, param, state | new_state, options)
        elif slot.is_counter:
            new_state[slot.key] = _conform_counter(slot, new_state, param, options, counter_device)
        elif not slot.problem(new_state[slot.key], param, options.state):
            new_state[slot.key] = _conform_array(slot, new_state[slot.key], param, options)
    return new_state


def _is_obsolete(key: str, value: Any, param: Tensor, options: Options) -> bool:
    """Tell whether an entry belongs to an option that is now off, or is a master that a cast has ruined."""
    if value is None and options.rule.traits.needs_count:  # This is how torch's SGD is told to start again.
        return key in options.rule.known_slots
    slot = SLOTS.get(key)
    if slot is None or not slot.is_disposable:
        return False
    is_ruined = slot.is_master and not is_intact_master(slot, value, param, options.state)
    return is_ruined or not slot.is_present(param.dtype, options.state)


def _conform_array(slot: Slot, array: Tensor, param: Tensor, options: Options) -> Tensor:
    """Keep an array that fits and can be updated in place. Otherwise, return a copy of it."""
    if arrays.should_be_rowwise(slot, param, options) and array.dim() > 1:
        offload.wait_for([array])
        array = array.flatten(1).mean(1)
    is_writable = not _is_read_only(array) and (
        slot.shape is Shape.OTHER or array.is_sparse or not memory.overlaps_itself(array)
    )
    if is_writable and arrays.fits(slot, array, param, options, spare_buffers=True):
        return array
    return arrays.copy_into_place(slot, array, param, options)


def _conform_counter(slot: Slot, state: State, param: Tensor, options: Options, device: torch.device) -> Any:
    """Keep a counter that fits or that is not a single number. Otherwise, return a new one with its value."""
    value, step = state[slot.key], state[STEP.key]
    # torch.compile moves `step` to the parameter's device. It stays there, or the step would be compiled
    # again, and the other counters join it.
    if slot.key != STEP.key and isinstance(step, Tensor):
        device = step.device
    if isinstance(value, Tensor):
        is_in_place = value.device == device or (slot.key == STEP.key and value.device == param.device)
        # Casting a counter in shared memory would cut it off from the other processes.
        can_keep_dtype = value.dtype in (torch.float32, torch.float64) or arrays.is_in_shared_memory(value)
        if (is_in_place and can_keep_dtype and not _is_read_only(value)) or value.numel() != 1:
            return value
    elif not isinstance(value, int | float):
        return value
    return counters.new_counter(value, param, options, device, slot)


def _is_read_only(tensor: Tensor) -> bool:
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def _create_late_entry(slot: Slot, param: Tensor, state: State, options: Options) -> Tensor:
    """Create the entry of an option that has been switched on in mid-run."""
    if slot is WEIGHT_EMA:
        return _ema_from_weight(param, state, options)
    if slot is OPTIONAL_STEP:  # The rule's entries show that there has been an update.
        return counters.new_counter(1, param, options)
    source = state.get(slot.late_copy_of or "")
    if source is not None and not slot.problem(source, param, options.state):
        return arrays.copy_into_place(slot, source, param, options)
    return arrays.filled(slot, 0.0, param, options)


def _ema_from_weight(param: Tensor, state: State, options: Options) -> Tensor:
    start = ema.started_at(masters.read(param, state, options), WEIGHT_EMA.dtype(param.dtype, options.state))
    return arrays.copy_into_place(WEIGHT_EMA, start, param, options)
