"""One array of a parameter's state: which shapes it may have, where it belongs, and making it there."""

import math
from typing import Any

import torch
from torch import Tensor

from adamite.engine import shards
from adamite.kernels import memory, offload
from adamite.kernels.batch import Options
from adamite.maths.formats.slots import PACKED_MOMENTS, Shape, Slot


def problem(slot: Slot, value: Any, param: Tensor, options: Options) -> str | None:
    """Why `value` cannot be used for this slot even after a copy or a cast, or None if it can."""
    key = slot.key
    if not isinstance(value, Tensor):
        return f"{key} is a {type(value).__name__}, not a tensor"
    if slot.shape is Shape.OTHER:
        fits = value.shape == slot.own_shape
        return (
            None
            if fits
            else f"{key} has shape {tuple(value.shape)}, but first_state gives it {slot.own_shape}"
        )
    is_one_for_each_row = value.shape == param.shape[:1]
    if value.shape != param.shape and not (is_one_for_each_row and slot.may_be_rowwise(options.state)):
        hint = "; row-wise state needs sparse='rowwise'" if is_one_for_each_row else ""
        return f"{key} has shape {tuple(value.shape)}, but the parameter has {tuple(param.shape)}{hint}"
    if (value.is_complex() and not param.is_complex()) or value.layout != torch.strided:
        return f"{key} is {value.dtype} and {value.layout}, but the parameter is dense {param.dtype}"
    if slot is PACKED_MOMENTS and value.dtype != torch.int16 and not _holds_every_code(shards.local(value)):
        return f"{key} holds bits and must be torch.int16, but has been cast to {value.dtype}"
    return None


def _holds_every_code(cast: Tensor) -> bool:
    """Whether a cast has surely lost nothing. torch's loader casts state to the parameter's dtype."""
    if cast.itemsize < 2:
        return False
    # Below this, a float cannot be another integer that was rounded.
    exact_below = 2 / torch.finfo(cast.dtype).eps if cast.is_floating_point() else math.inf
    return cast.is_meta or bool(((cast.short() == cast) & (cast.abs() < exact_below)).all())


def _is_offloaded(param: Tensor, options: Options, by_rows: bool) -> bool:
    return not by_rows and offload.applies(param, options)


def is_in_place(value: Tensor, param: Tensor, options: Options) -> bool:
    if _is_offloaded(param, options, by_rows=value.shape != param.shape):
        # Only the Triton kernel can update offloaded state, and it needs the parameter's strides.
        return offload.device_of(value) == param.device and memory.same_layout(param, value)
    on_device = value.device == param.device and offload.device_of(value) is None
    return on_device and (shards.is_distributed(value) or not shards.is_distributed(param))


def filled(param: Tensor, value: float, dtype: torch.dtype, options: Options, by_rows: bool) -> Tensor:
    if value or by_rows or memory.can_use_huge_pages(param) or offload.applies(param, options):
        return _empty(param, dtype, options, by_rows).fill_(value)
    return torch.zeros_like(param, dtype=dtype)


def laid_out_like(param: Tensor, value: Tensor, dtype: torch.dtype, options: Options) -> Tensor:
    """A copy of `value` in the place for this parameter's state, with its strides and placements."""
    copy = _empty(param, dtype, options, by_rows=value.shape != param.shape)
    if not shards.is_distributed(value):
        value = shards.distribute_like(param, value)
    offload.wait_for([value])
    return copy.copy_(value)


def other(slot: Slot, value: Tensor, param: Tensor, options: Options) -> Tensor:
    """A copy of an entry that is neither like the parameter nor a counter."""
    return value.detach().to(param.device, slot.dtype(param.dtype, options.state), copy=True)


def _empty(param: Tensor, dtype: torch.dtype, options: Options, by_rows: bool) -> Tensor:
    if _is_offloaded(param, options, by_rows):
        return offload.zeros_like(param, dtype)
    if by_rows:
        return param.new_empty(param.shape[:1], dtype=dtype)
    tensor = torch.empty_like(param, dtype=dtype)
    memory.prefer_huge_pages(tensor)
    return tensor
