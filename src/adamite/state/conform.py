"""Allocating a parameter's state, and bringing it in line with the parameter. The slots say what it holds."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from adamite.engine import routing, shards
from adamite.kernels import memory, offload
from adamite.kernels.batch import Options, ParameterError, Settings, State
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import averaging, slots
from adamite.maths.formats.slots import PACKED_MOMENTS, SLOTS, STEP, WEIGHT_EMA, Shape, Slot
from adamite.maths.formats.storage import as_real
from adamite.optimizers.schema import describe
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


class Keeper:
    """The engine's `StateKeeper` for an optimizer's `state`."""

    def __init__(self, optimizer: Optimizer, preserved: Preserved, has_stepped: bool) -> None:
        self._states, self._groups = optimizer.state, optimizer.param_groups
        self._preserved, self._has_stepped = preserved, has_stepped
        # The parameters that have been widened while their extra bits were in the state.
        self._widened: dict[Tensor, Options] = {}
        # New states that a parameter of the same kind can copy, which is quicker than making its own.
        self._templates: dict[Any, State] = {}
        # By position, the parameters that had no state.
        self._new: dict[int, Tensor] = {}

    def mended(self, param: Tensor, state: State, settings: Settings, position: int) -> State:
        if param.layout != torch.strided:
            raise ParameterError(position, f"it has layout {param.layout}, but must be dense")
        if not state:
            self._new[position] = param
        # A keeper serves one step, in which many layers are alike.
        kind = param.shape, param.dtype, param.device, id(settings.group), param.is_contiguous()
        if not state and (template := self._templates.get(kind)) and type(param) in memory.PLAIN_TYPES:
            return {key: x.clone() for key, x in template.items()}

        rule, group, made = settings.options.rule, settings.group, None
        own = predicted = rule.prediction(param, group).slots
        if STEP.key in state:
            own = rule.own_slots(param, group, state)
        elif own is None:
            made, own = rule.observe_first_state(param, masters.read(param, state, settings.options), group)
        wanted = rule.slots(param, settings.options.state, own)
        home = routing.home_of_counters(param, settings, wanted)
        options = with_preserved_dtype(settings.options, param, self._preserved)
        first_entries = partial(
            _first_entries, param, state, Settings(options, group), home, self._has_stepped, made
        )
        try:
            if state:
                if not masters.is_narrow(param) and masters.slot_of(param, state, options):
                    self._widened[param] = options
                with torch.set_grad_enabled(options.differentiable):
                    converted = packed_moments.converted(param, state, options)
                    new = _conformed(wanted, param, converted, options, home, first_entries)
            else:
                new = first_entries(wanted)
        except ValueError as error:
            raise ParameterError(position, str(error)) from None

        if predicted is None:
            rule.remember(param, new, own)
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

    def has_made(self, position: int) -> bool:
        return position in self._new

    def discard_new_states(self) -> None:
        for param in self._new.values():
            self._states.pop(param, None)

    def name_of(self, position: int) -> str:
        return describe(self._groups, position)

    def keep(self, mended: Mapping[Tensor, State]) -> None:
        for param, options in self._widened.items():
            param.detach().copy_(masters.read(param, self._states[param], options))
        for param, state in mended.items():
            live = self._states.setdefault(param, state)
            if live is not state:  # Users may hold on to the old dict.
                replace_contents(live, state)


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
        elif not arrays.problem(slot, value := new[slot.key], param, options):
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
    settings: Settings,
    home: torch.device,
    has_stepped: bool,
    made: State | None,
    wanted: Sequence[Slot],
) -> State:
    """`made` is what `first_state` has returned, if it has been called.

    Otherwise it is called only for what is no mere fill, which spares a float32 copy of the rest.
    """
    options, new = settings.options, {}
    if made is None and None in [slot.fill for slot in wanted]:
        made = options.rule.first_state(param, masters.read(param, state, options), settings.group)
    for slot in wanted:
        key, value = slot.key, (made or {})[slot.key] if slot.fill is None else slot.fill
        if slot.shape is Shape.SCALAR:
            new[key] = counter(value, param, options, home, slot)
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
    if source is not None and not arrays.problem(slot, source, param, options):
        return arrays.laid_out_like(param, source, dtype, options)
    return arrays.filled(param, 0.0, dtype, options, _is_by_rows(slot, param, options))


def _average_from_weight(param: Tensor, state: State, options: Options) -> Tensor:
    weight = masters.read(param, state, options).to(WEIGHT_EMA.dtype(param.dtype, options.state), copy=True)
    values = as_real(shards.local(weight))
    values.copy_(averaging.marked(TENSOR_OPS, values))
    return arrays.laid_out_like(param, weight, weight.dtype, options)


def _is_kept(slot: Slot | None, value: Any, param: Tensor, options: Options) -> bool:
    if slot is None or not slot.is_disposable:
        return True
    intact = not slot.is_master or masters.is_intact(slot, value, param, options)
    return intact and bool(slot.is_present(param.dtype, options.state))


def add_what_torch_expects(param: Tensor, state: State, settings: Settings) -> None:
    """Catch up with options that were switched since the last step, so that a checkpoint is whole.

    Ordinary moments are packed here only if a user has put one beside packed ones: saving must lose nothing.
    """
    options = settings.options
    can_unpack = not arrays.problem(PACKED_MOMENTS, state.get(PACKED_MOMENTS.key), param, options)
    if can_unpack and (
        slots.has_both_forms(state, options.rule.pair) or not slots.is_packed(param.dtype, options.state)
    ):
        replace_contents(state, packed_moments.converted(param, state, options))
    for slot in settings.slots(param, state):
        if slot.key not in state:
            if not slot.late_copy_of:
                return
            state[slot.key] = _late_entry(slot, param, state, options)


def counter(
    value: Any, param: Tensor, options: Options, device: torch.device | None = None, slot: Slot = STEP
) -> Tensor:
    """A new 0-d entry. Those that torch has too get torch's dtype."""
    if device is None:
        device = param.device if routing.puts_counters_on_device(param, options) else torch.device("cpu")
    if slot.key not in options.rule.known:
        dtype = slot.dtype(param.dtype, options.state)
    elif isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64):
        dtype = torch.float32 if options.fused and not param.is_cpu else value.dtype
    else:
        dtype = (
            torch.float64
            if torch.get_default_dtype() == torch.float64 and not options.fused
            else torch.float32
        )
    if isinstance(value, Tensor):
        return value.to(device, dtype, copy=True).reshape(())
    return torch.scalar_tensor(float(value), dtype=dtype, device=device)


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
        return counter(value, param, options, home, slot) if isinstance(value, int | float) else value
    placed = value.device == home or (slot is STEP and value.device == param.device)
    has_right_dtype = value.dtype in (torch.float32, torch.float64) or _is_shared(value)
    fits = placed and has_right_dtype and not _is_frozen(value)
    return value if fits or value.numel() != 1 else counter(value, param, options, home, slot)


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
