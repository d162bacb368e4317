"""Which path a parameter takes, and why."""

import textwrap
from collections.abc import Mapping, Sequence
from enum import Enum
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import programs, shards
from adamite.kernels import cpu, devices, memory, offload, torch_fused, triton
from adamite.kernels.batch import Entry, Options, ParameterError, Settings
from adamite.maths.coefficients import widest_float
from adamite.maths.formats.slots import GRAD, PARAM, STEP, Slot
from adamite.maths.formats.storage import Formats, real_dtype
from adamite.maths.rule import real_shape
from adamite.maths.tracing.groups import Form
from adamite.maths.tracing.program import Program


class Path(Enum):
    WHOLE = "whole tensors"
    SINGLE_TENSOR = "single-tensor"
    FOREACH = "foreach"
    FUSED_CPU = "fused"
    FUSED_ROWS = "fused rows"
    TORCH_FUSED = "torch fused"
    TRITON = "triton"


# Adamite's own kernels, which are given addresses in place of tensors.
COMPILED_PATHS = (Path.FUSED_CPU, Path.FUSED_ROWS, Path.TRITON)
ONE_AT_A_TIME = (Path.WHOLE, Path.SINGLE_TENSOR)


class Route(NamedTuple):
    path: Path
    reason: str


OVERLAPPING = Route(Path.SINGLE_TENSOR, "shares memory with another tensor")

_HOST = torch.device("cpu")
# A compiler's error can fill a screen. The warning has all of it, and `explain` this many characters.
_LONGEST_CAUSE = 160


def choose(
    entry: Entry,
    counters: Mapping[str, Tensor],
    program: Program,
    formats: Formats,
    options: Options,
    addressable: bool,
) -> Route:
    """`addressable` says that every dense tensor of the entry has memory of its own."""
    route = _choose(entry, counters, program, formats, options, addressable)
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
    entry: Entry,
    counters: Mapping[str, Tensor],
    program: Program,
    formats: Formats,
    options: Options,
    addressable: bool,
) -> Route:
    if entry.grad.is_sparse and program.needs_whole_tensors and not options.rule.traits.kernel:
        cause = (
            program.obstacle
            or "its rule needs a sum over the tensor or its size, as caution and clipping_threshold do"
        )
        raise ParameterError(entry.position, f"{program.name} cannot take a sparse gradient, because {cause}")
    if program.obstacle and (options.insists_on_fused or options.backend):
        wish = "backend='triton'" if options.backend else "fused=True"
        raise ParameterError(
            entry.position, f"{wish}, but {program.name} cannot be fused: {program.obstacle}"
        )
    if program.obstacle or options.differentiable:
        return Route(Path.WHOLE, textwrap.shorten(program.obstacle or "differentiable=True", _LONGEST_CAUSE))
    for key, tensor in {**entry.tensors(), **counters}.items():
        if type(tensor) not in memory.PLAIN_TYPES:
            return Route(Path.SINGLE_TENSOR, f"{key} is a {type(tensor).__name__}")

    device, step, hindrance = entry.param.device, counters[STEP.key], None
    if _wants_triton(device.type, options):
        hindrance = triton.trial.absence(device.type)
        if not hindrance:
            wish = "backend='triton'" if options.backend else _wish(device.type, options)
            route = _if_possible(
                Route(Path.TRITON, wish), entry, counters, program, formats, options, addressable
            )
            if route.path is not Path.TRITON:
                return route
            hindrance = _trial_failure(entry.param, [*counters.values()], program, formats, options)
            if not hindrance:
                return route
        if options.backend:
            raise ParameterError(entry.position, f"backend='triton' cannot be used: {hindrance}")

    path, reason = _without_triton(entry, step, program, formats, options, hindrance)
    if hindrance:
        reason += f", and {textwrap.shorten(hindrance, _LONGEST_CAUSE)}"
    return _if_possible(Route(path, reason), entry, counters, program, formats, options, addressable)


def home_of_counters(param: Tensor, settings: Settings, slots: Sequence[Slot]) -> torch.device:
    options, program = settings.options, None
    if _wants_triton(param.device.type, options):
        program = programs.program_for(
            param, slots, (), repeat(torch.float32), settings, real_shape(param.shape, param.dtype)
        )
    return param.device if puts_counters_on_device(param, options, program) else _HOST


def puts_counters_on_device(param: Tensor, options: Options, program: Program | None = None) -> bool:
    """Whether new counters are created on the device.

    They are on the host, as in torch, unless that would make steps wait.
    """
    if options.capturable or options.fused:
        return True
    if not (options.skip_nonfinite or (program and program.would_wait_on_the_host)):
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
    return triton.trial.works_at_all(param.device)


def counters_stay_on_device(
    path: Path, param: Tensor, step: Tensor, options: Options, program: Program
) -> bool:
    """Whether a parameter's counters must not, or cannot cheaply, be read.

    A device without float64 cannot work out exact scalars, so there the wait is the lesser harm.
    """
    if path in (Path.FUSED_CPU, Path.FUSED_ROWS) or options.rule.traits.kernel:
        return False
    if options.capturable or options.differentiable or type(step) not in memory.PLAIN_TYPES:
        return True
    if (
        path is Path.TRITON and param.is_cpu
    ):  # Triton's interpreter is given the programs that a GPU would be.
        return puts_counters_on_device(param, options, program)
    return not step.is_cpu and widest_float(step.device) == torch.float64


def takes_triton(device: torch.device, options: Options) -> bool:
    """Whether an ordinary parameter would take the Triton kernel, assuming that its trial passes."""
    return _wants_triton(device.type, options) and triton.trial.may_work(device)


def _wants_triton(device: str, options: Options) -> bool:
    return bool(options.backend) or (device in triton.DEVICES and options.wants_fused_kernel)


def _wish(device: str, options: Options) -> str:
    return "fused=True" if options.fused else f"default on {device}"


def _trial_failure(
    param: Tensor, counters: list[Tensor], program: Program, formats: Formats, options: Options
) -> str | None:
    if len(counters) > triton.MOST_COUNTERS or len(formats.stored) > triton.MOST_ARRAYS:
        return (
            f"the Triton kernel takes at most {triton.MOST_ARRAYS} arrays and {triton.MOST_COUNTERS} counters"
        )
    on_device = counters_stay_on_device(Path.TRITON, param, counters[0], options, program)
    dtypes = tuple(counter.dtype for counter in counters if on_device)
    variant = triton.trial.Variant(program, formats, options.clips or options.skip_nonfinite, dtypes)
    failure = triton.trial.failure(param.device, variant)
    if failure and not (options.backend or options.offload_state):
        devices.warn_once(f"Adamite is using torch's slower ops on {param.device}, because {failure}")
    return failure


def _without_triton(
    entry: Entry, step: Tensor, program: Program, formats: Formats, options: Options, hindrance: str | None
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
        if torch_fused.can_express(entry, step, program, formats, options):
            if any(form is not Form.NUMBER for name, form in program.reader.numbers.items() if name != "lr"):
                return Route(Path.FOREACH, "torch's fused operator takes only lr as a tensor")
            return Route(Path.TORCH_FUSED, wish)
    if device == "cpu":
        return Route(Path.FUSED_CPU, wish)
    if not options.insists_on_fused:
        return Route(Path.FOREACH if device in _torch.foreach_devices() else Path.SINGLE_TENSOR, wish)
    raise ParameterError(
        entry.position,
        f"fused=True, but torch has no fused {options.rule.name} for these settings and "
        f"{entry.param.dtype} on {device}, and {hindrance or triton.trial.absence(device)}",
    )


def _if_possible(
    route: Route,
    entry: Entry,
    counters: Mapping[str, Tensor],
    program: Program,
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
        obstacle = obstacle or cpu.obstacle(formats, program.body, required=options.insists_on_fused)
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
        del tensors[GRAD]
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
