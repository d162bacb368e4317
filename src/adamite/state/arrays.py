"""Allocates, inspects and copies one tensor of a parameter's state, other than a counter.

A step (`conform.py`) and a load (`saved_state.py`) both keep an array that `fits`, and otherwise replace it
with `copy_into_place`. Each adds its own conditions for keeping one. Callers check the shape first, with
`Slot.problem`.
"""

from typing import cast

import torch
from torch import Tensor

from adamite.engine import shards
from adamite.kernels import memory, offload
from adamite.kernels.batch import Options
from adamite.maths.formats.slots import Shape, Slot


def fits(slot: Slot, array: Tensor, param: Tensor, options: Options, spare_buffers: bool = False) -> bool:
    """Tell whether an array has the dtype, location and strides that `copy_into_place` would give it.

    With `spare_buffers`, other strides are accepted if a copy would cut the array off from a user's buffer or
    from other processes.
    """
    if array.dtype != slot.dtype(param.dtype, options.state):
        return False
    if slot.shape is Shape.OTHER:
        return array.device == param.device
    if array.is_sparse:
        return array.device == param.device and _stays_sparse(array, param, options)
    is_rowwise = array.shape != param.shape
    if _is_offloaded(param, options, is_rowwise):
        # Only the Triton kernel can update offloaded state, and it needs the parameter's strides.
        return offload.device_of(array) == param.device and memory.same_layout(param, array)
    if array.device != param.device or offload.device_of(array) is not None:
        return False
    if shards.is_distributed(param) and not shards.is_distributed(array):
        return False
    if is_rowwise or not memory.is_dense(param) or memory.same_layout(param, array):
        return True
    return spare_buffers and not _has_private_memory(shards.local(array))


def copy_into_place(slot: Slot, source: Tensor, param: Tensor, options: Options) -> Tensor:
    """Copy `source` to where the parameter's state lives, in the slot's dtype.

    A copy that has the parameter's shape also gets its strides and its DTensor placements.
    """
    dtype = slot.dtype(param.dtype, options.state)
    if slot.shape is Shape.OTHER or (source.is_sparse and _stays_sparse(source, param, options)):
        return source.detach().to(param.device, dtype, copy=True)
    source = source.to_dense() if source.is_sparse else source
    array = _empty(param, dtype, options, is_rowwise=source.shape != param.shape)
    if not shards.is_distributed(source):
        source = shards.distribute_like(param, source)
    offload.wait_for([source])
    return array.copy_(source)


def filled(slot: Slot, fill: float, param: Tensor, options: Options) -> Tensor:
    """Allocate an array with the parameter's shape, or with one value for each row, and fill it."""
    dtype, is_rowwise = slot.dtype(param.dtype, options.state), should_be_rowwise(slot, param, options)
    if slot.may_be_sparse and has_sparse_gradient(param) and not options.state.sparse:
        return torch.zeros_like(cast(Tensor, param.grad), dtype=dtype)
    if fill or is_rowwise or memory.can_use_huge_pages(param) or offload.applies(param, options):
        return _empty(param, dtype, options, is_rowwise).fill_(fill)
    return torch.zeros_like(param, dtype=dtype)


def should_be_rowwise(slot: Slot, param: Tensor, options: Options) -> bool:
    """Tell whether `sparse="rowwise"` applies to this slot. It does only once the gradient is sparse."""
    return slot.may_be_rowwise(options.state) and param.dim() > 1 and has_sparse_gradient(param)


def has_sparse_gradient(param: Tensor) -> bool:
    return param.is_leaf and param.grad is not None and param.grad.is_sparse


def is_in_shared_memory(tensor: Tensor) -> bool:
    # torch's `is_shared` is true of every CUDA tensor.
    return tensor.is_cpu and tensor.is_shared()


def _has_private_memory(tensor: Tensor) -> bool:
    """Tell whether a tensor fills its whole storage, and other processes cannot see that storage."""
    fills_storage = bool(memory.span(tensor)) and tensor.untyped_storage().nbytes() == tensor.nbytes
    return fills_storage and not is_in_shared_memory(tensor)


def _stays_sparse(array: Tensor, param: Tensor, options: Options) -> bool:
    """Tell whether a sparse array can serve. The gradient, if there is one yet, has to be like it."""
    grad = array if param.grad is None else param.grad
    return grad.is_sparse and grad.sparse_dim() == array.sparse_dim() and not options.state.sparse


def _is_offloaded(param: Tensor, options: Options, is_rowwise: bool) -> bool:
    return not is_rowwise and offload.applies(param, options)


def _empty(param: Tensor, dtype: torch.dtype, options: Options, is_rowwise: bool) -> Tensor:
    if _is_offloaded(param, options, is_rowwise):
        return offload.zeros_like(param, dtype)
    if is_rowwise:
        return param.new_empty(param.shape[:1], dtype=dtype)
    array = torch.empty_like(param, dtype=dtype)
    memory.prefer_huge_pages(array)
    return array
