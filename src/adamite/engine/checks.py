"""Refusing options and tensors that no kernel could take. These checks run before anything is written."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import memory, offload
from adamite.kernels.batch import Options, ParameterError, ParamTensors
from adamite.maths.formats.dtypes import SUPPORTED_DTYPES
from adamite.maths.formats.slots import GRAD, PACKED, PARAM, SLOTS, STEP, Shape, Slot
from adamite.maths.tracing.program import Program

# float16 is not among them, because the second moment would underflow.
_STATE_DTYPES = torch.float64, torch.float32, torch.bfloat16, PACKED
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
    if state.state_dtype and state.state_dtype not in _STATE_DTYPES:  # A user may have edited the group.
        raise RuntimeError(
            "a group's state_dtype must be torch.float32, torch.bfloat16 or 'packed', "
            f"not {state.state_dtype!r}"
        )
    if options.differentiable and (state.master_weights or state.stochastic_rounding or state.state_dtype):
        raise RuntimeError(
            "`master_weights`, `stochastic_rounding` and `state_dtype` work on bit patterns, "
            "so they do not support `differentiable`"
        )
    if options.differentiable and state.ema:
        raise RuntimeError("`ema_decay` does not support `differentiable`")
    if state.state_dtype == PACKED and not options.rule.packed_pair:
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


def check_tensors(
    tensors: ParamTensors, state: Mapping[str, Any], slots: Sequence[Slot], options: Options
) -> dict[str, memory.Span | None]:
    """Refuse tensors whose types, shapes or strides rule out an update. Return their spans by key."""
    check_options(options)
    counters = {slot.key: state[slot.key] for slot in slots if slot.is_counter}
    if problem := _layout_problem(tensors, options) or _counter_problem(tensors, counters, options):
        raise ParameterError(tensors.position, problem)
    spans, slots_by_key = {}, {slot.key: slot for slot in slots}
    for key, tensor in (tensors.by_key() | {key: state[key] for key in slots_by_key}).items():
        problem = (
            None if key in counters else _array_problem(key, slots_by_key.get(key), tensor, tensors, options)
        )
        if not problem and key != GRAD:
            problem = _writing_problem(tensor)
        if problem:
            raise _error(tensors.position, key, problem)
        spans[key] = memory.span(tensor)
    return spans


def check_param(param: Tensor, options: Options, program: Program, position: int) -> None:
    """Make the checks that each parameter needs, even if another of its type and shape has passed."""
    if program.needs_full_tensors and not options.rule.traits.is_factored and _torch.is_flattened(param):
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


def _layout_problem(tensors: ParamTensors, options: Options) -> str | None:
    if tensors.param.is_complex() and options.rule.traits.is_factored:
        return f"{options.rule.name} does not support complex parameters"
    layout = getattr(tensors.grad, "layout", torch.strided)
    if layout == torch.strided:
        return None
    if options.rule.traits.is_factored:
        return f"{options.rule.name} does not support sparse gradients"
    if not (options.state.sparse or options.rule.traits.sparse_problem):
        return (
            f"{options.rule.name} does not support sparse gradients by default; give the "
            "optimizer or this group sparse='lazy' to update only the rows in the gradient"
        )
    if layout != torch.sparse_coo:
        return f"its gradient has layout {layout}, and only torch.sparse_coo is supported"
    if offload.applies(tensors.param, options):
        return "a sparse gradient cannot be used with offload_state=True; switch that off for its group"
    if options.capturable or options.differentiable:
        return "a sparse gradient cannot be used with capturable=True or differentiable=True"
    if options.state.sparse == "rowwise" and tensors.param.is_complex():
        return "sparse='rowwise' does not support complex parameters"
    return None


def _counter_problem(tensors: ParamTensors, counters: Mapping[str, Tensor], options: Options) -> str | None:
    for key, counter in counters.items():
        if not isinstance(counter, Tensor) or counter.numel() != 1:
            return f"its {key} must be a tensor with one element, not {counter!r}"
        if options.capturable and counter.device != tensors.param.device:
            return f"capturable=True needs its {key} on {tensors.param.device}, not on {counter.device}"
    if counters and counters[STEP.key].requires_grad:
        return "`requires_grad` is not supported for `step`"
    return None


def _array_problem(
    key: str, slot: Slot | None, tensor: Tensor, tensors: ParamTensors, options: Options
) -> str | None:
    """Say what is wrong with a tensor of the state or, without a slot, with the parameter or gradient."""
    param = tensors.param
    may_be_sparse = key == GRAD or (slot is not None and slot.may_be_sparse and tensors.grad.is_sparse)
    if isinstance(tensor, Tensor) and tensor.layout != torch.strided and not may_be_sparse:
        return f"has layout {tensor.layout}, but must be dense"
    if problem := (slot or Slot(key)).shape_problem(tensor, param, options.state):
        return problem
    if slot and slot.shape is Shape.OTHER:
        return None
    if problem := _dtype_problem(key, tensor.dtype, tensors, options):
        return problem
    is_offloaded = slot is not None and tensor.is_cpu and offload.applies(param, options)
    if tensor.device != param.device and not is_offloaded:
        return f"is on {tensor.device}, but the parameter is on {param.device}"
    if slot and slot.late_copy_of and tensor.shape != (shape := tensors.arrays[slot.late_copy_of].shape):
        return f"has shape {tuple(tensor.shape)}, but {slot.late_copy_of} has {tuple(shape)}"
    return None


def _dtype_problem(key: str, dtype: torch.dtype, tensors: ParamTensors, options: Options) -> str | None:
    if key in SLOTS:
        wanted = SLOTS[key].dtype(tensors.param.dtype, options.state)
        return None if dtype == wanted else f"has dtype {dtype}, but must be {wanted}"
    # A rule's own arrays may have any float type, since `functional` is given them ready made.
    if dtype not in SUPPORTED_DTYPES:
        return f"has dtype {dtype}, but must be float64, float32, bfloat16, float16 or complex"
    if dtype.is_complex != tensors.param.dtype.is_complex:
        return f"has dtype {dtype}, but the parameter has {tensors.param.dtype}"
    if options.rule.traits.adam_moments and key in tensors.arrays:
        first, moment = next(iter(tensors.arrays.items()))
        return None if dtype == moment.dtype else f"has dtype {dtype}, but {first} has {moment.dtype}"
    return None


def _writing_problem(tensor: Tensor) -> str | None:
    if not tensor.is_sparse and memory.overlaps_itself(tensor):
        return "overlaps itself: several elements share one memory location, so clone() it first"
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "was created in inference mode, so it cannot be updated outside it"
    return None
