"""Faults that no path can work around. They are found before anything is written."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import memory, offload
from adamite.kernels.batch import Entry, Options, ParameterError
from adamite.maths.formats.slots import GRAD, PACKED, PARAM, SLOTS, STEP, Shape, Slot
from adamite.maths.formats.storage import SUPPORTED_DTYPES
from adamite.maths.tracing.program import Program

_ROLES = {PARAM: "it", GRAD: "its gradient"}


def check_options(options: Options) -> None:
    """Refuse options that cannot be combined."""
    if options.fused and options.differentiable:
        raise RuntimeError("`fused` does not support `differentiable`")
    if options.fused and options.foreach:
        raise RuntimeError("`fused` and `foreach` cannot be `True` together.")
    if options.foreach and options.differentiable:
        raise RuntimeError("`foreach=True` does not support `differentiable`: foreach ops work in place")
    if options.backend and (options.foreach or options.differentiable or options.fused is False):
        raise RuntimeError(
            f"backend={options.backend!r} is a fused kernel, so it cannot be combined with "
            "foreach=True, fused=False or differentiable=True"
        )
    state = options.state
    if state.state_dtype and not isinstance(state.state_dtype, torch.dtype) and state.state_dtype != PACKED:
        raise RuntimeError(
            f"a group's state_dtype must be a torch.dtype or 'packed', not {state.state_dtype!r}"
        )
    if options.differentiable and (state.master_weights or state.stochastic_rounding or state.state_dtype):
        raise RuntimeError(
            "`master_weights`, `stochastic_rounding` and `state_dtype` work on bit patterns, "
            "so they do not support `differentiable`"
        )
    if options.differentiable and state.ema:
        raise RuntimeError("`ema_decay` does not support `differentiable`")
    if state.state_dtype == PACKED and not options.rule.pair:
        raise RuntimeError(
            f"state_dtype='packed' needs a pair of moments like Adam's, and {options.rule.name} has no such "
            "packed_pair; state_dtype=torch.bfloat16 works with any rule"
        )
    if state.sparse == "rowwise" and not options.rule.traits.supports_rowwise:
        raise RuntimeError(
            f"sparse='rowwise' is for Adam's own update; {options.rule.name} can use sparse='lazy'"
        )
    if state.state_dtype == PACKED and state.amsgrad:
        raise RuntimeError("state_dtype='packed' does not support `amsgrad`: it has no room for the maximum")
    if state.state_dtype == PACKED and state.sparse == "rowwise":
        raise RuntimeError(
            "state_dtype='packed' keeps a second moment for each element, so it does not support "
            "sparse='rowwise'; sparse='lazy' works with it, and takes less memory"
        )


def check_entry(
    entry: Entry, state: Mapping[str, Any], slots: Sequence[Slot], options: Options
) -> dict[str, memory.Span | None]:
    """Raise if tensors that look like these cannot be updated. Returns their spans, by key."""
    check_options(options)
    counters = {slot.key: state[slot.key] for slot in slots if slot.is_counter}
    if problem := _layout_problem(entry, options) or _counter_problem(entry, counters, options):
        raise ParameterError(entry.position, problem)
    spans, by_key = {}, {slot.key: slot for slot in slots}
    for key, tensor in (entry.tensors() | {key: state[key] for key in by_key}).items():
        problem = None if key in counters else _array_problem(key, by_key, tensor, entry, options)
        if not problem and key != GRAD:
            problem = _writing_problem(tensor)
        if problem:
            raise _error(entry.position, key, problem)
        spans[key] = memory.span(tensor)
    return spans


def check_param(param: Tensor, options: Options, program: Program, position: int) -> None:
    """The checks that each parameter needs for itself, even if another of its type and shape has passed."""
    if program.needs_whole_tensors and _torch.is_flattened(param):
        raise ParameterError(
            position,
            f"it is a flat piece that FullyShardedDataParallel or DeepSpeed has made, but {program.name} "
            "needs each tensor whole; use fully_shard",
        )
    if (options.clips or options.skip_nonfinite) and _torch.is_fsdp1_shard(param):
        raise ParameterError(
            position,
            "it is sharded by FullyShardedDataParallel, where max_grad_norm and skip_nonfinite would see "
            "only this rank's gradients; use fully_shard",
        )
    if options.track_norms and _torch.is_flattened(param):
        raise ParameterError(
            position,
            "it is a flat piece that FullyShardedDataParallel or DeepSpeed has made, where track_norms would "
            "not see each tensor whole; use fully_shard",
        )
    if options.differentiable and param.is_leaf and param.requires_grad:
        raise ParameterError(
            position, "differentiable=True cannot write to a leaf Variable that requires grad; pass a clone()"
        )


def check_memory(
    keys: Sequence[str],
    tensors: Sequence[Tensor],
    starts: Sequence[int],
    lengths: Sequence[int],
    position: int,
) -> None:
    """Raise unless each tensor still has its memory, and starts at an address of its own."""
    owners: dict[int, str] = {}
    for key, tensor, start, length in zip(keys, tensors, starts, lengths):
        if length:
            if memory.is_freed(tensor, start + length):
                raise _error(position, key, "has had its storage freed")
            if owners.setdefault(start, key) != key:
                raise _error(position, key, f"shares memory with its {owners[start]}")


def _error(position: int, key: str, problem: str) -> ParameterError:
    return ParameterError(position, f"{_ROLES.get(key, f'its {key}')} {problem}")


def _layout_problem(entry: Entry, options: Options) -> str | None:
    layout = getattr(entry.grad, "layout", torch.strided)
    if layout == torch.strided:
        return None
    if not options.state.sparse:
        return (
            f"{options.rule.name} does not support sparse gradients by default; give the "
            "optimizer or this group sparse='lazy' to update only the rows in the gradient"
        )
    if layout != torch.sparse_coo:
        return f"its gradient has layout {layout}, and only torch.sparse_coo is supported"
    if offload.applies(entry.param, options):
        return "a sparse gradient cannot be used with offload_state=True; switch that off for its group"
    if options.capturable or options.differentiable:
        return "a sparse gradient cannot be used with capturable=True or differentiable=True"
    if options.state.sparse == "rowwise" and entry.param.is_complex():
        return "sparse='rowwise' does not support complex parameters"
    return None


def _counter_problem(entry: Entry, counters: Mapping[str, Tensor], options: Options) -> str | None:
    for key, counter in counters.items():
        if not isinstance(counter, Tensor) or counter.numel() != 1:
            return f"its {key} must be a tensor with one element, not {counter!r}"
        if options.capturable and counter.device != entry.param.device:
            return f"capturable=True needs its {key} on {entry.param.device}, not on {counter.device}"
    if counters[STEP.key].requires_grad:
        return "`requires_grad` is not supported for `step`"
    return None


def _array_problem(
    key: str, slots: Mapping[str, Slot], tensor: Tensor, entry: Entry, options: Options
) -> str | None:
    param, slot = entry.param, slots.get(key)
    if not isinstance(tensor, Tensor):
        return f"is a {type(tensor).__name__}, not a tensor"
    if key != GRAD and tensor.layout != torch.strided:
        return f"has layout {tensor.layout}, but must be dense"
    if slot is not None and slot.shape is Shape.OTHER:
        fits = tensor.shape == slot.own_shape
        return None if fits else f"has shape {tuple(tensor.shape)}, but first_state gives it {slot.own_shape}"
    if problem := _dtype_problem(key, tensor.dtype, entry, options):
        return problem
    is_offloaded = slot is not None and tensor.is_cpu and offload.applies(param, options)
    if tensor.device != param.device and not is_offloaded:
        return f"is on {tensor.device}, but the parameter is on {param.device}"

    shape = tensor.shape
    if slot and slot.late_copy_of:
        if shape != (wanted := entry.arrays[slot.late_copy_of].shape):
            return f"has shape {tuple(shape)}, but {slot.late_copy_of} has {tuple(wanted)}"
    elif shape != param.shape and not (
        slot and slot.may_be_rowwise(options.state) and shape == param.shape[:1]
    ):
        return f"has shape {tuple(shape)}, but the parameter has {tuple(param.shape)}"
    return None


def _dtype_problem(key: str, dtype: torch.dtype, entry: Entry, options: Options) -> str | None:
    """A rule's own arrays may have any float type, since `functional` is given them ready made."""
    if key in SLOTS:
        wanted = SLOTS[key].dtype(entry.param.dtype, options.state)
        return None if dtype == wanted else f"has dtype {dtype}, but must be {wanted}"
    if dtype not in SUPPORTED_DTYPES:
        return f"has dtype {dtype}, but must be float64, float32, bfloat16, float16 or complex"
    if dtype.is_complex != entry.param.dtype.is_complex:
        return f"has dtype {dtype}, but the parameter has {entry.param.dtype}"
    if options.rule.traits.moments and key in entry.arrays:
        first, moment = next(iter(entry.arrays.items()))
        return None if dtype == moment.dtype else f"has dtype {dtype}, but {first} has {moment.dtype}"
    return None


def _writing_problem(tensor: Tensor) -> str | None:
    if memory.overlaps_itself(tensor):
        return "overlaps itself: several elements share one memory location, so clone() it first"
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "was created in inference mode, so it cannot be updated outside it"
    return None
