"""Requirements that several kernels share. Each function says why some tensors fail one, or returns None."""

from collections.abc import Mapping

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import memory
from adamite.kernels.batch import ParamTensors
from adamite.kernels.param import Param
from adamite.maths.formats.dtypes import real_dtype
from adamite.maths.formats.slots import STEP


def to_lists(param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
    """Check what any kernel needs that updates many dense tensors at once."""
    return _to_dense_updates(param, tensors) or _to_plain_values(tensors, counters)


def to_raw_memory(
    param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor], by_rows: bool = False
) -> str | None:
    """Check that a kernel which walks raw memory would find each element where it expects it."""
    if not by_rows and (obstacle := _to_dense_updates(param, tensors)):
        return obstacle
    dense = tensors.stored() if tensors.grad.is_sparse else tensors.by_key()
    if param.lacks_addresses and memory.has_flat_memory(tensors.param):
        return "a tensor has no memory of its own"
    if obstacle := _to_plain_values(tensors, counters):
        return obstacle
    if _torch.dispatch_mode_is_active():
        return "a TorchDispatchMode is active"
    if tensors.grad.is_sparse and not tensors.param.is_contiguous():
        return "its rows are not contiguous"
    if all(map(Tensor.is_contiguous, dense.values())):
        return None
    if not memory.is_dense(tensors.param):
        return "param has gaps between its elements"
    for key, tensor in dense.items():
        if not memory.same_layout(tensors.param, tensor):
            return f"{key} is laid out differently from param"
    return None


def to_aligned_access(tensors: ParamTensors) -> str | None:
    """Check what a GPU needs. The CPU kernel takes any address, as in a mapped safetensors file."""
    for key, tensor in tensors.by_key().items():
        if memory.has_flat_memory(tensor) and tensor.data_ptr() % real_dtype(tensor.dtype).itemsize:
            return f"{key} is not aligned to its element size"
    return None


def _to_dense_updates(param: Param, tensors: ParamTensors) -> str | None:
    return "updated row by row" if tensors.grad.is_sparse or param.formats.rowwise else None


def _to_plain_values(tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
    for key, tensor in {**tensors.by_key(), **counters}.items():
        if tensor.is_neg() or tensor.is_conj():
            return f"{key} is a lazily negated or conjugated view"
    for key, counter in counters.items():
        if counter.dtype not in (torch.float32, torch.float64):
            return f"{key} has dtype {counter.dtype}"
        if (span := memory.span(counter)) and span.start % counter.itemsize:
            return f"{key} is not aligned to its element size"
        device = counter.device
        if device != counters[STEP.key].device or not (counter.is_cpu or device == tensors.param.device):
            return f"{key} is on {device}"
    return None
