"""Which path a parameter takes, and why."""

import textwrap
from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import clocks, shards
from adamite.kernels import cpu, devices, memory, offload, triton
from adamite.kernels.batch import Entry, Options, ParameterError
from adamite.kernels.tensor_ops import torch_fused
from adamite.maths.algorithms import BUILT_IN
from adamite.maths.slots import EXP_AVG, EXP_AVG_SQ, STEP
from adamite.maths.storage import PARAM, Formats, real_dtype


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

_FLOAT32 = Formats(
    torch.float32, torch.float32, ((EXP_AVG.key, torch.float32), (EXP_AVG_SQ.key, torch.float32))
)
# A compiler's error can fill a screen. The warning has all of it, and `explain` this many characters.
_LONGEST_CAUSE = 160


def choose(
    entry: Entry, counters: Mapping[str, Tensor], formats: Formats, options: Options, addressable: bool
) -> Route:
    """`addressable` says that every dense tensor of the entry has memory of its own."""
    route = _choose(entry, counters, formats, options, addressable)
    if not offload.applies(entry.param, options):
        return route
    if route.path is not Path.TRITON:
        raise ParameterError(entry.position, offload_problem(route))
    if failure := triton.trial.host_memory_failure(entry.param.device):
        raise ParameterError(entry.position, f"offload_state=True cannot be used: {failure}")
    return Route(Path.TRITON, f"{route.reason}, with offloaded state")


def offload_problem(route: Route) -> str:
    return f"offload_state=True needs the Triton kernel, but its path is {route.path.value} ({route.reason})"


def _choose(
    entry: Entry, counters: Mapping[str, Tensor], formats: Formats, options: Options, addressable: bool
) -> Route:
    if options.differentiable:
        return Route(Path.SINGLE_TENSOR, "differentiable=True")
    if options.has_own_update:
        return Route(Path.SINGLE_TENSOR, "the optimizer has an update of its own")
    for key, tensor in {**entry.tensors(), **counters}.items():
        if type(tensor) not in memory.PLAIN_TYPES:
            return Route(Path.SINGLE_TENSOR, f"{key} is a {type(tensor).__name__}")

    device, step, hindrance = entry.param.device, counters[STEP.key], None
    if _wants_triton(device.type, options):
        hindrance = triton.trial.absence(device.type)
        if not hindrance:
            wish = "backend='triton'" if options.backend else _wish(device.type, options)
            route = _if_possible(Route(Path.TRITON, wish), entry, counters, formats, options, addressable)
            if route.path is not Path.TRITON:
                return route
            hindrance = _trial_failure(entry.param, [*counters.values()], formats, options)
            if not hindrance:
                return route
        if options.backend:
            raise ParameterError(entry.position, f"backend='triton' cannot be used: {hindrance}")

    path, reason = _without_triton(entry, step, formats, options, hindrance)
    if hindrance:
        reason += f", and {textwrap.shorten(hindrance, _LONGEST_CAUSE)}"
    return _if_possible(Route(path, reason), entry, counters, formats, options, addressable)


def puts_counters_on_device(param: Tensor, options: Options) -> bool:
    """Whether new counters are created on the device.

    They are on the host, as in torch, unless that would make steps wait.
    """
    if options.capturable or options.fused:
        return True
    if not (options.skip_nonfinite or options.has_device_settings):
        return False
    if not _wants_triton(param.device.type, options) or triton.trial.absence(param.device.type):
        return False
    # Only the Triton kernel is quick with counters on the device, and these would not reach it.
    has_sparse_grad = param.is_leaf and param.grad is not None and param.grad.is_sparse
    if (
        has_sparse_grad
        or type(shards.local(param)) not in memory.PLAIN_TYPES
        or _torch.dispatch_mode_is_active()
    ):
        return False
    return triton.trial.failure(param.device, triton.trial.Variant(_FLOAT32)) is None


def counters_stay_on_device(path: Path, param: Tensor, step: Tensor, options: Options) -> bool:
    # Triton's interpreter runs on the CPU, and is given the programs that a GPU would be.
    is_interpreted = path is Path.TRITON and param.is_cpu
    return clocks.stay_on_device(step, options) or (
        is_interpreted and puts_counters_on_device(param, options)
    )


def has_clock_program(path: Path, param: Tensor, step: Tensor, options: Options) -> bool:
    """Whether the Triton kernel advances the counters itself.

    It does not for a user's own algorithm, which may call any torch function or depend on outside state.
    """
    is_built_in = options.state.algorithm in BUILT_IN
    return path is Path.TRITON and is_built_in and counters_stay_on_device(path, param, step, options)


def takes_triton(device: torch.device, options: Options) -> bool:
    """Whether an ordinary parameter would take the Triton kernel, assuming that its trial passes."""
    return _wants_triton(device.type, options) and triton.trial.may_work(device)


def _wants_triton(device: str, options: Options) -> bool:
    return bool(options.backend) or (device in triton.DEVICES and options.wants_fused_kernel)


def _wish(device: str, options: Options) -> str:
    return "fused=True" if options.fused else f"default on {device}"


def _trial_failure(param: Tensor, counters: list[Tensor], formats: Formats, options: Options) -> str | None:
    variant = triton.trial.Variant(formats, has_norm=options.clips or options.skip_nonfinite)
    if has_clock_program(Path.TRITON, param, counters[0], options):
        dtypes = tuple(counter.dtype for counter in counters)
        variant = variant._replace(counters=dtypes, algorithm=options.state.algorithm)
    failure = triton.trial.failure(param.device, variant)
    if failure and not (options.backend or options.offload_state):
        devices.warn_once(f"Adamite is using torch's slower ops on {param.device}, because {failure}")
    return failure


def _without_triton(
    entry: Entry, step: Tensor, formats: Formats, options: Options, hindrance: str | None
) -> Route:
    device = entry.param.device.type
    if not options.wants_fused_kernel:
        if options.foreach is None:
            return Route(Path.SINGLE_TENSOR, "fused=False")
        return Route(Path.FOREACH if options.foreach else Path.SINGLE_TENSOR, f"foreach={options.foreach}")
    wish = _wish(device, options)
    if options.fused and torch_fused.serves(device):
        if PARAM in formats.stochastic:
            return Route(Path.FOREACH, "torch's fused operator cannot round stochastically")
        if torch_fused.can_express(entry, step, formats, options):
            if options.has_tensor_settings:
                return Route(Path.FOREACH, "torch's fused operator takes only lr as a tensor")
            return Route(Path.TORCH_FUSED, wish)
    if device == "cpu":
        return Route(Path.FUSED_CPU, wish)
    if not options.insists_on_fused:
        return Route(Path.FOREACH if device in _torch.foreach_devices() else Path.SINGLE_TENSOR, wish)
    raise ParameterError(
        entry.position,
        f"fused=True, but torch has no fused {options.state.algorithm.name} for these settings and "
        f"{entry.param.dtype} on {device}, and {hindrance or triton.trial.absence(device)}",
    )


def _if_possible(
    route: Route,
    entry: Entry,
    counters: Mapping[str, Tensor],
    formats: Formats,
    options: Options,
    addressable: bool,
) -> Route:
    """The route, or the single-tensor one if these tensors cannot take it."""
    path = route.path
    if path is Path.SINGLE_TENSOR:
        return route
    if entry.grad.is_sparse and path is Path.FUSED_CPU:
        path = Path.FUSED_ROWS
    elif entry.grad.is_sparse or formats.rowwise:
        return Route(Path.SINGLE_TENSOR, "updated row by row")

    if not addressable and memory.has_flat_memory(entry.param) and path is not Path.FOREACH:
        return Route(Path.SINGLE_TENSOR, "a tensor has no memory of its own")
    obstacle = _lazy_obstacle({**entry.tensors(), **counters}) or _counter_obstacle(entry, counters)
    if path is not Path.FOREACH:
        obstacle = obstacle or _pointer_obstacle(entry)
    if path in (Path.TORCH_FUSED, Path.TRITON):
        obstacle = obstacle or _alignment_obstacle(entry)
    if path in (Path.FUSED_CPU, Path.FUSED_ROWS):
        obstacle = obstacle or cpu.obstacle(formats, required=options.insists_on_fused)
    return Route(Path.SINGLE_TENSOR, obstacle) if obstacle else Route(path, route.reason)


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
        if memory.has_flat_memory(tensor) and tensor.data_ptr() % real_dtype(tensor.dtype).itemsize:
            return f"{key} is not aligned to its element size"
    return None
