"""Choosing the kernel for a parameter, and saying why. Only a `Plan` overrides it, for shared memory."""

import textwrap
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from adamite import _torch
from adamite.engine import counters
from adamite.kernels import cpu, devices, memory, offload, torch_fused, triton
from adamite.kernels.batch import Options, ParameterError, ParamTensors
from adamite.kernels.foreach import Foreach
from adamite.kernels.in_slices import InSlices
from adamite.kernels.kernel import Kernel
from adamite.kernels.param import Param
from adamite.kernels.single_tensor import SingleTensor
from adamite.kernels.torch_fused import TorchFused
from adamite.kernels.triton.kernel import Triton
from adamite.kernels.unfused import Unfused
from adamite.maths.formats.slots import PARAM, STEP
from adamite.maths.tracing.groups import SettingKind


class Route(NamedTuple):
    kernel: type[Kernel]
    reason: str


# A compiler's error can fill a screen. The warning has all of it, and `explain` this many characters.
_LONGEST_CAUSE = 160


def choose(param: Param, tensors: ParamTensors, counter_tensors: Mapping[str, Tensor]) -> Route:
    """Route a Param that has its options, program and formats. Raise if its options cannot be honoured.

    The first time that a variant of the Triton kernel is chosen, this compiles it and runs its trial.
    """
    route = _unfused_route(param, tensors, counter_tensors) or _traced_route(param, tensors, counter_tensors)
    if not offload.applies(tensors.param, param.options):
        return route
    if route.kernel is not Triton:
        raise ParameterError(tensors.position, offload_problem(route))
    if failure := triton.trial.host_memory_failure(tensors.param.device):
        raise ParameterError(tensors.position, f"offload_state=True cannot be used: {failure}")
    return Route(Triton, f"{route.reason}, with offloaded state")


def for_overlapping(param: Param) -> Route:
    """Return the route with which a plan overrides a parameter's own, since only it sees all parameters."""
    return Route(Unfused if param.program.has_matrices else SingleTensor, "shares memory with another tensor")


def offload_problem(route: Route) -> str:
    return f"offload_state=True needs the Triton kernel, but its path is {route.kernel.name} ({route.reason})"


def _unfused_route(
    param: Param, tensors: ParamTensors, counter_tensors: Mapping[str, Tensor]
) -> Route | None:
    """Return the route of a rule that has to be called as it is written, or None for any other."""
    program, options = param.program, param.options
    own_kernel, reason = options.rule.traits.kernel, program.obstacle or "differentiable=True"
    if own_kernel and (obstacle := own_kernel.obstacle(param, tensors, counter_tensors)):
        own_kernel, reason = None, obstacle
    if tensors.grad.is_sparse and program.needs_full_tensors and not own_kernel:
        cause = (
            program.obstacle
            or "its rule needs a sum over the tensor or its size, as caution and clipping_threshold do"
        )
        raise ParameterError(
            tensors.position, f"{program.name} cannot take a sparse gradient, because {cause}"
        )
    if program.obstacle and (options.insists_on_fused or options.backend):
        request = _request(tensors.param.device.type, options)
        raise ParameterError(
            tensors.position, f"{request}, but {program.name} cannot be fused: {program.obstacle}"
        )
    if not (program.obstacle or options.differentiable):
        return None
    return Route(own_kernel or Unfused, textwrap.shorten(reason, _LONGEST_CAUSE))


def _matrix_route(param: Param, tensors: ParamTensors, counter_tensors: Mapping[str, Tensor]) -> Route:
    """Route a rule with values for rows or columns. Only the CPU has a fused kernel for it."""
    options, device_type = param.options, tensors.param.device.type
    request = _request(device_type, options)
    reason: str | None
    if reason := _subclass_in(tensors, counter_tensors):
        return Route(Unfused, reason)
    if not options.wants_fused_kernel:
        reason = _refusal(options)
    elif device_type != "cpu" or triton.is_wanted(device_type, options):
        reason = "its rule works along rows or columns, which only the CPU kernel can"
        if options.insists_on_fused or options.backend:
            problem = f"{request}, but {param.program.name} cannot be fused: {reason}"
            raise ParameterError(tensors.position, problem)
    elif not (reason := cpu.Factored.obstacle(param, tensors, counter_tensors)):
        return Route(cpu.Factored, request)
    return Route(Unfused if InSlices.obstacle(param, tensors, counter_tensors) else InSlices, reason)


def _subclass_in(tensors: ParamTensors, counter_tensors: Mapping[str, Tensor]) -> str | None:
    for key, tensor in {**tensors.by_key(), **counter_tensors}.items():
        if type(tensor) not in memory.PLAIN_TYPES:
            return f"{key} is a {type(tensor).__name__}"
    return None


def _traced_route(param: Param, tensors: ParamTensors, counter_tensors: Mapping[str, Tensor]) -> Route:
    """Find the kernel that the options ask for, or `SingleTensor` if it does not support these tensors."""
    if param.program.has_matrices:
        return _matrix_route(param, tensors, counter_tensors)
    if obstacle := _subclass_in(tensors, counter_tensors):
        return Route(SingleTensor, obstacle)

    options, device_type, triton_failure = param.options, tensors.param.device.type, None
    if triton.is_wanted(device_type, options):
        if not (triton_failure := triton.trial.absence(device_type)):
            if obstacle := Triton.obstacle(param, tensors, counter_tensors):
                return Route(SingleTensor, obstacle)
            if not (triton_failure := _trial_failure(param, tensors.param, [*counter_tensors.values()])):
                return Route(Triton, _request(device_type, options))
        if options.backend:
            raise ParameterError(tensors.position, f"backend='triton' cannot be used: {triton_failure}")

    kernel, reason = _route_without_triton(param, tensors, counter_tensors.get(STEP.key), triton_failure)
    if obstacle := kernel.obstacle(param, tensors, counter_tensors):
        return Route(SingleTensor, obstacle)
    if triton_failure:
        reason += f", and {textwrap.shorten(triton_failure, _LONGEST_CAUSE)}"
    return Route(kernel, reason)


def _route_without_triton(
    param: Param, tensors: ParamTensors, step: Tensor | None, triton_failure: str | None
) -> Route:
    options, device_type = param.options, tensors.param.device.type
    if not options.wants_fused_kernel:
        return Route(Foreach if options.foreach else SingleTensor, _refusal(options))
    request = _request(device_type, options)
    if options.fused and torch_fused.serves(device_type):
        if PARAM in param.formats.stochastic:
            return Route(Foreach, "torch's fused operator cannot round stochastically")
        if step is not None and torch_fused.can_express(param, tensors, step):
            if any(
                form is not SettingKind.NUMBER
                for name, form in param.program.number_kinds.items()
                if name != "lr"
            ):
                return Route(Foreach, "torch's fused operator takes only lr as a tensor")
            return Route(TorchFused, request)
    if device_type == "cpu":
        return Route(cpu.Rows if tensors.grad.is_sparse else cpu.Dense, request)
    if not options.insists_on_fused:
        return Route(Foreach if device_type in _torch.foreach_devices() else SingleTensor, request)
    raise ParameterError(
        tensors.position,
        f"fused=True, but torch has no fused {options.rule.name} for these settings and "
        f"{tensors.param.dtype} on {device_type}, and {triton_failure or triton.trial.absence(device_type)}",
    )


def _request(device_type: str, options: Options) -> str:
    """Word how the user has asked for a fused kernel."""
    if options.backend:
        return "backend='triton'"
    return "fused=True" if options.fused else f"default on {device_type}"


def _refusal(options: Options) -> str:
    """Word how the user has declined a fused kernel."""
    return "fused=False" if options.foreach is None else f"foreach={options.foreach}"


def _trial_failure(param: Param, weight: Tensor, counter_tensors: list[Tensor]) -> str | None:
    """Say why the Triton kernel cannot be trusted with this parameter, and warn if its trial has failed."""
    options = param.options
    if len(counter_tensors) > triton.MOST_COUNTERS or len(param.formats.stored) > triton.MOST_ARRAYS:
        return (
            f"the Triton kernel takes at most {triton.MOST_ARRAYS} arrays and {triton.MOST_COUNTERS} counters"
        )
    on_device = counters.stay_on_device(Triton, param, weight, next(iter(counter_tensors), None))
    dtypes = tuple(counter.dtype for counter in counter_tensors) if on_device else None
    variant = triton.trial.Candidate(
        param.program, param.formats, options.clips or options.skip_nonfinite, dtypes
    )
    failure = triton.trial.failure(weight.device, variant)
    if failure and not (options.backend or options.offload_state):
        devices.warn_once(f"Adamite is using torch's slower ops on {weight.device}, because {failure}")
    return failure
