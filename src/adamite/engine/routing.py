"""Which path a parameter takes, and why."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import cpu, memory, torch_fused, triton
from adamite.kernels.batch import Entry, Options, ParameterError
from adamite.maths.slots import STEP
from adamite.maths.storage import Formats, real_dtype


class Path(Enum):
    SINGLE_TENSOR = "single-tensor"
    FOREACH = "foreach"
    FUSED_CPU = "fused"
    FUSED_ROWS = "fused rows"
    TORCH_FUSED = "torch fused"
    TRITON = "triton"


# Adamite's own kernels, which are given addresses in place of tensors.
COMPILED_PATHS = (Path.FUSED_CPU, Path.FUSED_ROWS, Path.TRITON)


class Route(NamedTuple):
    path: Path
    reason: str


OVERLAPPING = Route(Path.SINGLE_TENSOR, "shares memory with another tensor")


def choose(
    entry: Entry, counters: Mapping[str, Tensor], formats: Formats, options: Options, addressable: bool
) -> Route:
    """`addressable` says that every dense tensor of the entry has memory of its own."""
    if options.differentiable:
        return Route(Path.SINGLE_TENSOR, "differentiable=True")
    if options.has_own_update:
        return Route(Path.SINGLE_TENSOR, "the optimizer has an update of its own")
    tensors = {**entry.tensors(), **counters}
    for key, tensor in tensors.items():
        if type(tensor) not in memory.PLAIN_TYPES:
            return Route(Path.SINGLE_TENSOR, f"{key} is a {type(tensor).__name__}")

    path, reason = _requested(entry, counters[STEP.key], formats, options)
    if path is Path.SINGLE_TENSOR:
        return Route(path, reason)
    if entry.grad.is_sparse and path is Path.FUSED_CPU:
        path = Path.FUSED_ROWS
    elif entry.grad.is_sparse or formats.rowwise:
        return Route(Path.SINGLE_TENSOR, "updated row by row")

    if not addressable and not entry.param.is_mps and path is not Path.FOREACH:
        return Route(Path.SINGLE_TENSOR, "a tensor has no memory of its own")
    obstacle = _lazy_obstacle(tensors) or _counter_obstacle(entry, counters)
    if path is not Path.FOREACH:
        obstacle = obstacle or _pointer_obstacle(entry)
    if path in (Path.TORCH_FUSED, Path.TRITON):
        obstacle = obstacle or _alignment_obstacle(entry)
    if path in (Path.FUSED_CPU, Path.FUSED_ROWS):
        obstacle = obstacle or cpu.obstacle(formats, required=bool(options.fused))
    return Route(Path.SINGLE_TENSOR, obstacle) if obstacle else Route(path, reason)


def _requested(entry: Entry, step: Tensor, formats: Formats, options: Options) -> Route:
    device = "cpu" if entry.param.is_cpu else entry.param.device.type
    if options.backend == "triton":
        if obstacle := triton.obstacle(device):
            raise ParameterError(entry.position, f"backend='triton' cannot be used: {obstacle}")
        return Route(Path.TRITON, "backend='triton'")
    if options.fused:
        return _fused(entry, step, formats, options, device)
    if options.foreach is not None:
        return Route(Path.FOREACH if options.foreach else Path.SINGLE_TENSOR, f"foreach={options.foreach}")
    if options.fused is not None:
        return Route(Path.SINGLE_TENSOR, "fused=False")
    if device == "cpu":
        return Route(Path.FUSED_CPU, "default on cpu")
    return Route(
        Path.FOREACH if device in _torch.foreach_devices() else Path.SINGLE_TENSOR, f"default on {device}"
    )


def _fused(entry: Entry, step: Tensor, formats: Formats, options: Options, device: str) -> Route:
    if device in torch_fused.DEVICES and torch_fused.can_express(entry, step, formats, options):
        if options.has_tensor_settings:
            return Route(Path.FOREACH, "torch's fused operator takes only lr as a tensor")
        return Route(Path.TORCH_FUSED, "fused=True")
    if device == "cpu":
        return Route(Path.FUSED_CPU, "fused=True")
    if obstacle := triton.obstacle(device):
        raise ParameterError(
            entry.position,
            f"fused=True, but torch has no fused {options.state.algorithm.name} for these settings and "
            f"{entry.param.dtype} on {device}, and {obstacle}",
        )
    return Route(Path.TRITON, "fused=True, and torch has no operator for it")


def _lazy_obstacle(tensors: Mapping[str, Tensor]) -> str | None:
    for key, tensor in tensors.items():
        if tensor.is_neg() or tensor.is_conj():
            return f"{key} is a lazily negated or conjugated view"
    return None


def _counter_obstacle(entry: Entry, counters: Mapping[str, Tensor]) -> str | None:
    for key, counter in counters.items():
        if counter.dtype not in (torch.float32, torch.float64):
            return f"{key} has dtype {counter.dtype}"
        if (where := memory.span(counter)) and where.start % counter.itemsize:
            return f"{key} is not aligned to its element size"
        device = counter.device
        if device != counters[STEP.key].device or not (counter.is_cpu or device == entry.param.device):
            return f"{key} is on {device}"
    return None


def _pointer_obstacle(entry: Entry) -> str | None:
    """Why a kernel that walks raw memory would not find the elements where it expects them."""
    if _torch.dispatch_mode_is_active():
        return "a TorchDispatchMode is active"
    param, tensors = entry.param, entry.tensors()
    if entry.grad.is_sparse:
        del tensors["grad"]
        if not param.is_contiguous():
            return "its rows are not contiguous"
    if all(map(Tensor.is_contiguous, tensors.values())):
        return None
    if not memory.is_dense(param):
        return "param has gaps between its elements"
    for key, tensor in tensors.items():
        if not memory.same_layout(param, tensor):
            return f"{key} is laid out differently from param"
    return None


def _alignment_obstacle(entry: Entry) -> str | None:
    """The CPU kernel takes any address, which it needs for weights mapped from a safetensors file."""
    for key, tensor in entry.tensors().items():
        if not tensor.is_mps and tensor.data_ptr() % real_dtype(tensor.dtype).itemsize:
            return f"{key} is not aligned to its element size"
    return None
