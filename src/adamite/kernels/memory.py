"""Where a tensor's elements lie in memory. Kernels that take addresses rely on these checks of layout."""

import ctypes
import mmap
import sys
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import devices

# Any other subclass of Tensor may redefine operators, or may not own the memory that it appears to have.
PLAIN_TYPES = {Tensor, torch.nn.Parameter}


class Span(NamedTuple):
    """The addresses of a tensor's first byte and of the byte after its last."""

    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


def has_flat_memory(tensor: Tensor) -> bool:
    """Tell whether `data_ptr()` is a byte address on the tensor's device."""
    return tensor.is_cpu or tensor.device.type in devices.WITH_ADDRESSES


def span(tensor: Tensor) -> Span | None:
    """Return the bytes that a tensor covers, or None if it has no memory of its own at a byte address."""
    if type(tensor) not in PLAIN_TYPES or not has_flat_memory(tensor):
        return None
    try:
        start = tensor.data_ptr()
    except RuntimeError:  # The tensor is sparse, or is wrapped by torch.func.
        return None
    if tensor.is_contiguous():
        length = tensor.nbytes
    else:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        length = (last + 1) * tensor.itemsize
    if not start and length and _torch.is_virtual(tensor):
        return None
    return Span(start, start + length)


def is_freed(tensor: Tensor, end: int) -> bool:
    """Tell whether a tensor's storage has been shrunk to stop short of the tensor's `end` address.

    Libraries that offload weights free them in this way.
    """
    storage = tensor.untyped_storage()
    return end > storage.data_ptr() + storage.nbytes()


def memory_order(tensor: Tensor) -> list[int]:
    """List the dimensions from the largest stride to the smallest."""
    strides = tensor.stride()
    return sorted(range(tensor.dim()), key=lambda dim: -strides[dim])


def flat_like(template: Tensor, tensor: Tensor) -> Tensor:
    """Flatten a tensor of the same shape as `template` in the order of `template`'s memory."""
    return tensor.flatten() if template.is_contiguous() else tensor.permute(memory_order(template)).flatten()


def shaped_like(template: Tensor, flat: Tensor) -> Tensor:
    """View a flat tensor with the shape and memory order of `template`. This undoes `flat_like`."""
    if template.is_contiguous():
        return flat.view(template.shape)
    order = memory_order(template)
    nested = flat.view([template.shape[dim] for dim in order])
    return nested.permute([order.index(dim) for dim in range(len(order))])


def _axes(tensor: Tensor) -> list[tuple[int, int]]:
    """List the stride and size of each dimension that is longer than 1, from the innermost outwards."""
    return sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape) if size > 1)


def is_dense(tensor: Tensor) -> bool:
    """Tell whether the elements fill a block of memory exactly, in some order of dimensions."""
    if tensor.is_contiguous():
        return True
    filled = 1
    for stride, size in _axes(tensor):
        if stride != filled:
            return False
        filled *= size
    return True


def same_layout(a: Tensor, b: Tensor) -> bool:
    """Tell whether two tensors of one shape put each element at the same offset."""
    if a.is_contiguous():
        return b.is_contiguous()
    return all(in_a == in_b or size == 1 for in_a, in_b, size in zip(a.stride(), b.stride(), a.shape))


def overlaps_itself(tensor: Tensor) -> bool:
    """Tell whether two elements of a tensor share memory, as they do after `expand`."""
    if tensor.is_contiguous():
        return False
    axes, reach, nested = _axes(tensor), 0, True
    for stride, size in axes:
        nested &= stride > reach
        reach += (size - 1) * stride
    if nested:
        return False
    if tensor.numel() > reach + 1:
        return True
    # Interleaved strides, which only `as_strided` makes, may or may not collide.
    offsets = np.zeros(1, np.int64)
    for stride, size in axes:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return len(np.unique(offsets)) < len(offsets)


_HUGE_PAGE = 2 << 20


def can_use_huge_pages(tensor: Tensor) -> bool:
    return tensor.nbytes >= _HUGE_PAGE and tensor.is_cpu and sys.platform == "linux"


def prefer_huge_pages(tensor: Tensor) -> None:
    """Ask Linux to back untouched CPU memory with huge pages: fewer faults now, fewer TLB misses later."""
    extent = span(tensor) if can_use_huge_pages(tensor) else None
    if extent is not None:
        first, last = -(-extent.start // _HUGE_PAGE) * _HUGE_PAGE, extent.end // _HUGE_PAGE * _HUGE_PAGE
        if first < last:
            madvise = ctypes.CDLL(None).madvise
            madvise(ctypes.c_void_p(first), ctypes.c_size_t(last - first), mmap.MADV_HUGEPAGE)
