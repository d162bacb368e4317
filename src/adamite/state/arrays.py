"""One array of a parameter's state: which shapes it may have, where it belongs, and making it there."""

import torch
from torch import Tensor

from adamite.engine import shards
from adamite.kernels import memory, offload
from adamite.kernels.batch import Options
from adamite.maths.formats.slots import Slot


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
