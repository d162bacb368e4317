"""Allocating a parameter's state, and bringing it in line with the parameter. The slots say what it holds."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from adamite.engine import routing, shards
from adamite.kernels import memory, offload
from adamite.kernels.batch import Options, ParameterError, State
from adamite.kernels.tensor_ops import load_store
from adamite.maths import averaging, slots
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.slots import PACKED_MOMENTS, SLOTS, STEP, WEIGHT_EMA, Slot
from adamite.optimizers.schema import describe
from adamite.optimizers.state import arrays, masters, moments

# For each parameter that was loaded under `torch.optim.preserve_state_dtype_on_load()`: its own dtype at that
# time, and the dtype that its moments keep for as long as it has that one.
Preserved: TypeAlias = dict[Tensor, tuple[torch.dtype, torch.dtype]]


def with_preserved_dtype(options: Options, param: Tensor, preserved: Preserved) -> Options:
    """The options by which to allocate this parameter's state. An explicit `state_dtype` comes first."""
    own, moments = preserved.get(param, (None, None))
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

    def mended(self, param: Tensor, state: State, options: Options, position: int) -> State:
        if param.layout != torch.strided:
            raise ParameterError(position, f"it has layout {param.layout}, but must be dense")
        if not masters.is_narrow(param) and masters.slot_of(param, state, options):
            self._widened[param] = options
        options = with_preserved_dtype(options, param, self._preserved)
        try:
            with torch.set_grad_enabled(options.differentiable):
                state = moments.converted(param, state, options)
                return _conformed(param, state, options, self._has_stepped)
        except ValueError as error:
            raise ParameterError(position, str(error)) from None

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


def _conformed(param: Tensor, state: State, options: Options, has_stepped: bool) -> State:
    """The state as the next update needs it.

    Tensors that fit are kept. So are those beyond repair, so that the engine can report what is wrong with
    them.
    """
    wanted = slots.present(param.dtype, options.state)
    new = {key: value for key, value in state.items() if _is_kept(SLOTS.get(key), value, param, options)}
    is_first_step = all(slot.is_disposable or slot.key not in new for slot in wanted)
    has_rows = options.state.sparse and param.dim() > 1 and param.grad is not None and param.grad.is_sparse
    for slot in wanted:
        by_rows = bool(has_rows) and slot.may_be_rowwise(options.state)
        if slot.key not in new:
            if not (is_first_step or slot.can_start_late):
                break
            if slot is WEIGHT_EMA and (has_stepped or not is_first_step):
                new[slot.key] = _average_from_weight(param, state, options)
            else:
                new[slot.key] = _first_value(slot, param, new, options, by_rows)
        elif slot.is_counter:
            new[slot.key] = _conformed_counter(slot, new, param, options)
        elif not arrays.problem(slot, new[slot.key], param, options):
            value = new[slot.key]
            if by_rows and value.dim() > 1:
                offload.wait_for([value])
                value = value.flatten(1).mean(1)
            new[slot.key] = _conformed_array(value, param, slot.dtype(param.dtype, options.state), options)
    return new


def _average_from_weight(param: Tensor, state: State, options: Options) -> Tensor:
    weight = masters.read(param, state, options).to(WEIGHT_EMA.dtype(param.dtype, options.state), copy=True)
    values = load_store.as_real(shards.local(weight))
    values.copy_(averaging.marked(TENSOR_OPS, values))
    return arrays.laid_out_like(param, weight, weight.dtype, options)


def _is_kept(slot: Slot | None, value: Any, param: Tensor, options: Options) -> bool:
    if slot is None or not slot.is_disposable:
        return True
    intact = not slot.is_master or masters.is_intact(slot, value, param, options)
    return intact and bool(slot.is_present(param.dtype, options.state))


def _first_value(slot: Slot, param: Tensor, state: State, options: Options, by_rows: bool = False) -> Tensor:
    first = slot.first_value(param, state)
    if slot.is_counter:
        return counter(first, param, options)
    dtype = slot.dtype(param.dtype, options.state)
    if isinstance(first, Tensor) and not arrays.problem(slot, first, param, options):
        return arrays.laid_out_like(param, first, dtype, options)
    return arrays.filled(param, first if isinstance(first, float) else 0.0, dtype, options, by_rows)


def add_what_torch_expects(param: Tensor, state: State, options: Options) -> None:
    """Catch up with options that were switched since the last step, so that a checkpoint is whole.

    Ordinary moments are packed here only if a user has put one beside packed ones: saving must lose nothing.
    """
    can_unpack = not arrays.problem(PACKED_MOMENTS, state.get(PACKED_MOMENTS.key), param, options)
    if can_unpack and (slots.has_both_forms(state) or not slots.is_packed(param.dtype, options.state)):
        replace_contents(state, moments.converted(param, state, options))
    for slot in slots.present(param.dtype, options.state):
        if slot.key not in state:
            if not (slot.can_start_late and slot.in_torch):
                return
            state[slot.key] = _first_value(slot, param, state, options)


def counter(value: Any, param: Tensor, options: Options, device: torch.device | None = None) -> Tensor:
    """A new `step` or `mu_product`, of torch's dtype."""
    if device is None:
        device = param.device if routing.puts_counters_on_device(param, options) else torch.device("cpu")
    if isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64):
        dtype = torch.float32 if options.fused and not param.is_cpu else value.dtype
        return value.to(device, dtype, copy=True).reshape(())
    double = torch.get_default_dtype() == torch.float64 and not options.fused
    return torch.full((), float(value), dtype=torch.float64 if double else torch.float32, device=device)


def _is_frozen(tensor: Tensor) -> bool:
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def _is_shared(tensor: Tensor) -> bool:
    """Whether a copy would cut it off from other processes."""
    return tensor.is_cpu and tensor.is_shared()


def _conformed_counter(slot: Slot, state: State, param: Tensor, options: Options) -> Any:
    value, step = state[slot.key], state[STEP.key]
    # torch.compile moves `step` to the device. It stays there, or the step would be compiled again, and
    # the other counter joins it.
    home = step.device if slot is not STEP and isinstance(step, Tensor) else None
    if not isinstance(value, Tensor):
        return counter(value, param, options, home) if isinstance(value, int | float) else value
    if home is not None:
        placed = value.device == home
    else:
        placed = value.device == param.device or (
            value.is_cpu and not routing.puts_counters_on_device(param, options)
        )
    has_right_dtype = value.dtype in (torch.float32, torch.float64) or _is_shared(value)
    fits = placed and has_right_dtype and not _is_frozen(value)
    return value if fits or value.numel() != 1 else counter(value, param, options, home)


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
