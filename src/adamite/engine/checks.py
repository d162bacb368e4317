"""Faults that no path can work around. They are found before anything is written."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from adamite import _torch
from adamite.kernels import memory, offload
from adamite.kernels.batch import Entry, Options, ParameterError, Settings
from adamite.maths.coefficients import NUMBERS, Hyperparameters, as_scalar
from adamite.maths.slots import EXP_AVG, EXP_AVG_SQ, PACKED, SLOTS, STEP, Shape
from adamite.maths.storage import PARAM, SUPPORTED_DTYPES, VARIABLE_KEYS

_ROLES = {PARAM: "it", "grad": "its gradient"}
_PLAIN_SETTINGS = {float, bool}
# Up to this, lr·weight_decay and lr over any bias correction still fit in a float32.
_LARGEST_RATE = 1e19


def settings(options: Options, hyper: Hyperparameters) -> Settings:
    """A group's settings for one step. Schedulers and users write numbers of any type into `hyper`."""
    has_tensors = False
    if not _PLAIN_SETTINGS.issuperset(map(type, hyper)):
        hyper = hyper.converted(as_scalar)
        tensors = [name for name in NUMBERS if isinstance(getattr(hyper, name), Tensor)]
        has_tensors = len(tensors) > 0
        beyond_lr = has_tensors and tensors != ["lr"]
        on_device = not all([getattr(hyper, name).is_cpu for name in tensors])  # noqa: C419
        if beyond_lr or on_device:
            # `_replace` is avoided because torch 2.11's Dynamo does not treat its result as a constant.
            fields: dict[str, Any] = dict(zip(Options._fields, options))
            fields["has_tensor_settings"], fields["has_device_settings"] = beyond_lr, on_device
            options = Options(**fields)
    # While tracing, this check would make Dynamo compile again for each new rate.
    if not is_dynamo_compiling():
        check_rates(hyper)
    return Settings(options, hyper, has_tensors)


def are_plain_rates(rates: Sequence[Any]) -> bool:
    """Whether `settings` would surely take all these values of `lr` or `weight_decay` as they are."""
    return set(map(type, rates)) == {float} and sum(map(abs, rates)) <= _LARGEST_RATE


def check_rates(hyper: Hyperparameters) -> None:
    """Refuse settings that are not finite, and huge rates.

    With one, a kernel would ruin every weight, and tensor ops would raise with the state half written.
    """
    for name, value in zip(hyper._fields, hyper):
        if type(value) is float and not abs(value) <= _LARGEST_RATE and name != "ema_decay":
            if value != value:
                raise ValueError(f"{name} is nan, but must be a finite number")
            raise ValueError(f"{name} is {value:g}; beyond {_LARGEST_RATE:g} a step can overflow float32")
    if type(hyper.ema_decay) is float and not 0 <= hyper.ema_decay <= 1:
        raise ValueError(f"ema_decay is {hyper.ema_decay:g}, but must be in [0, 1]")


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
    if state.state_dtype == PACKED and state.amsgrad:
        raise RuntimeError("state_dtype='packed' does not support `amsgrad`: it has no room for the maximum")
    if state.state_dtype == PACKED and state.sparse == "rowwise":
        raise RuntimeError(
            "state_dtype='packed' keeps a second moment for each element, so it does not support "
            "sparse='rowwise'; sparse='lazy' works with it, and takes less memory"
        )


def check_entry(
    entry: Entry, counters: Mapping[str, Tensor], options: Options
) -> dict[str, memory.Span | None]:
    """Raise if tensors that look like these cannot be updated. Returns their spans, by key."""
    check_options(options)
    if problem := _layout_problem(entry, options) or _counter_problem(entry, counters, options):
        raise ParameterError(entry.position, problem)
    spans = {}
    for key, tensor in (entry.tensors() | dict(counters)).items():
        problem = None if key in counters else _array_problem(key, tensor, entry, options)
        if not problem and key != "grad":
            problem = _writing_problem(tensor)
        if problem:
            raise _error(entry.position, key, problem)
        spans[key] = memory.span(tensor)
    return spans


def check_param(param: Tensor, options: Options, position: int) -> None:
    """The checks that each parameter needs for itself, even if another of its type and shape has passed."""
    if (options.clips or options.skip_nonfinite) and _torch.is_fsdp1_shard(param):
        raise ParameterError(
            position,
            "it is sharded by FullyShardedDataParallel, where max_grad_norm and skip_nonfinite would see "
            "only this rank's gradients; use fully_shard",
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
            f"{options.state.algorithm.name} does not support sparse gradients by default; give the "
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


def _array_problem(key: str, tensor: Tensor, entry: Entry, options: Options) -> str | None:
    param = entry.param
    if not isinstance(tensor, Tensor):
        return f"is a {type(tensor).__name__}, not a tensor"
    if key != "grad" and tensor.layout != torch.strided:
        return f"has layout {tensor.layout}, but must be dense"
    if problem := _dtype_problem(key, tensor.dtype, entry, options):
        return problem
    if key == PARAM:
        return None
    is_offloaded = key != "grad" and tensor.is_cpu and offload.applies(param, options)
    if tensor.device != param.device and not is_offloaded:
        return f"is on {tensor.device}, but the parameter is on {param.device}"

    slot, shape = SLOTS.get(key), tensor.shape
    if slot and slot is not EXP_AVG_SQ and slot.shape is Shape.LIKE_PARAM_OR_ROWS:
        if shape != (wanted := entry.arrays[EXP_AVG_SQ.key].shape):
            return f"has shape {tuple(shape)}, but {EXP_AVG_SQ.key} has {tuple(wanted)}"
    elif shape != param.shape and not (
        slot and slot.may_be_rowwise(options.state) and shape == param.shape[:1]
    ):
        return f"has shape {tuple(shape)}, but the parameter has {tuple(param.shape)}"
    return None


def _dtype_problem(key: str, dtype: torch.dtype, entry: Entry, options: Options) -> str | None:
    """The variables of the rule may have any float type, since `functional` is given them ready made."""
    if key != "grad" and key not in VARIABLE_KEYS:
        wanted = SLOTS[key].dtype(entry.param.dtype, options.state)
        return None if dtype == wanted else f"has dtype {dtype}, but must be {wanted}"
    if dtype not in SUPPORTED_DTYPES:
        return f"has dtype {dtype}, but must be float64, float32, bfloat16, float16 or complex"
    if dtype.is_complex != entry.param.dtype.is_complex:
        return f"has dtype {dtype}, but the parameter has {entry.param.dtype}"
    if key in entry.arrays and dtype != (first := entry.arrays[EXP_AVG.key].dtype):
        return f"has dtype {dtype}, but {EXP_AVG.key} has {first}"
    return None


def _writing_problem(tensor: Tensor) -> str | None:
    if memory.overlaps_itself(tensor):
        return "overlaps itself: several elements share one memory location, so clone() it first"
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        return "was created in inference mode, so it cannot be updated outside it"
    return None
