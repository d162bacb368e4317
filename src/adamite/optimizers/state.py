"""Allocating a parameter's state, and bringing it in line with the parameter. The slots say what it holds."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from adamite.engine import routing, shards
from adamite.kernels import memory
from adamite.kernels.batch import Options, ParameterError, State
from adamite.maths import slots, storage
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.slots import SLOTS, STEP, Slot


class Keeper:
    """The engine's `StateKeeper` for an optimizer's `state`."""

    def __init__(self, states: MutableMapping[Tensor, State]) -> None:
        self._states = states

    def mended(self, param: Tensor, state: State, options: Options, position: int) -> State:
        if param.layout != torch.strided:
            raise ParameterError(position, f"it has layout {param.layout}, but must be dense")
        with torch.set_grad_enabled(options.differentiable):
            return _conformed(param, state, options)

    def keep(self, mended: Mapping[Tensor, State]) -> None:
        for param, state in mended.items():
            live = self._states.setdefault(param, state)
            if live is not state:  # Users may hold on to the old dict.
                replace_contents(live, state)


def replace_contents(live: dict[str, Any], new: Mapping[str, Any]) -> None:
    """In an order that loses nothing if Ctrl-C comes in between."""
    live.update(new)
    for key in live.keys() - new.keys():
        del live[key]


def _conformed(param: Tensor, state: State, options: Options) -> State:
    """Each tensor that fits is kept. So is each that is beyond repair, for the engine to name its fault."""
    wanted = slots.present(param.dtype, options.state)
    new = {key: value for key, value in state.items() if _is_kept(SLOTS.get(key), value, param, options)}
    is_first_step = not any(slot.in_torch and slot.key in new for slot in wanted)
    has_rows = options.state.sparse and param.dim() > 1 and param.grad is not None and param.grad.is_sparse
    for slot in wanted:
        by_rows = bool(has_rows) and slot.may_be_rowwise(options.state)
        if slot.key not in new:
            if not (is_first_step or slot.can_start_late):
                break
            new[slot.key] = _first_value(slot, param, new, options, by_rows)
        elif slot.is_counter:
            new[slot.key] = _conformed_counter(slot, new, param, options)
        elif _has_shape_for(slot, new[slot.key], param, options):
            value = new[slot.key]
            if by_rows and value.dim() > 1:
                value = value.flatten(1).mean(1)
            new[slot.key] = _conformed_array(value, param, slot.dtype(param.dtype, options.state))
    return new


def _is_kept(slot: Slot | None, value: Any, param: Tensor, options: Options) -> bool:
    if slot is None or slot.in_torch:
        return True
    # torch's loader casts state to the parameter's dtype, which destroys a master.
    intact = isinstance(value, Tensor) and value.dtype == slot.dtype(param.dtype, options.state)
    return intact and bool(slot.is_present(param.dtype, options.state))


def _first_value(slot: Slot, param: Tensor, state: State, options: Options, by_rows: bool = False) -> Tensor:
    first = slot.first_value(param, state)
    if slot.is_counter:
        return counter(first, param, options)
    dtype = slot.dtype(param.dtype, options.state)
    if isinstance(first, Tensor) and _has_shape_for(slot, first, param, options):
        return laid_out_like(param, first, dtype)
    value = first if isinstance(first, float) else 0.0
    if value or by_rows or memory.can_use_huge_pages(param):
        return _empty(param, dtype, by_rows).fill_(value)
    return torch.zeros_like(param, dtype=dtype)


def add_what_torch_expects(param: Tensor, state: State, options: Options) -> None:
    """Start the slots of options that were switched on since the last step, so that a checkpoint is whole."""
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


def _empty(param: Tensor, dtype: torch.dtype, by_rows: bool) -> Tensor:
    if by_rows:
        return param.new_empty(param.shape[:1], dtype=dtype)
    tensor = torch.empty_like(param, dtype=dtype)
    memory.prefer_huge_pages(tensor)
    return tensor


def laid_out_like(param: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy of `value` with the parameter's device, strides and placements."""
    if shards.is_distributed(param) and not shards.is_distributed(value):
        value = shards.distribute_like(param, value)
    return _empty(param, dtype, by_rows=value.shape != param.shape).copy_(value)


def has_right_shape(slot: Slot, value: Tensor, param: Tensor, options: Options) -> bool:
    return value.shape == param.shape or (
        slot.may_be_rowwise(options.state) and value.shape == param.shape[:1]
    )


def _has_shape_for(slot: Slot, value: Any, param: Tensor, options: Options) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return value.is_complex() <= param.is_complex() and has_right_shape(slot, value, param, options)


def _is_frozen(tensor: Tensor) -> bool:
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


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
    fits = placed and value.dtype in (torch.float32, torch.float64) and not _is_frozen(value)
    return value if fits or value.numel() != 1 else counter(value, param, options, home)


def _conformed_array(value: Tensor, param: Tensor, dtype: torch.dtype) -> Tensor:
    placed = value.device == param.device and shards.is_distributed(value) >= shards.is_distributed(param)
    fits = placed and value.dtype == dtype and not _is_frozen(value) and not memory.overlaps_itself(value)
    return value if fits else laid_out_like(param, value, dtype)


def master_value(param: Tensor, state: State, options: Options) -> Tensor:
    weight = param.detach()
    if param.dtype not in (torch.bfloat16, torch.float16):
        return weight
    stored = {storage.PARAM: shards.local(weight)}
    for slot in slots.present(param.dtype, options.state):
        if not slot.in_torch and _is_kept(slot, state.get(slot.key), param, options):
            stored[slot.key] = shards.local(state[slot.key].to(param.device))
    wide = torch.empty_like(weight, dtype=torch.float32)
    shards.local(wide).copy_(storage.load_weight(TENSOR_OPS, stored, torch.float32))
    return wide
