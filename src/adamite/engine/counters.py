"""Where a parameter's counters live. The counters are `step` and any other 0-d float in its state.

They are on the host, as in torch, unless that would make every step wait for the device.
"""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import shards
from adamite.kernels import memory, triton
from adamite.kernels.batch import Options
from adamite.kernels.kernel import Kernel
from adamite.kernels.param import Param, program_for
from adamite.maths.coefficients import widest_float
from adamite.maths.formats.slots import STEP, Slot
from adamite.maths.plain_call import real_shape
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.program import Program

_HOST = torch.device("cpu")


def new_counter(
    value: Any, param: Tensor, options: Options, device: torch.device | None = None, slot: Slot = STEP
) -> Tensor:
    """Make a counter with this value. One that torch's classes have too gets the dtype that they give it."""
    if device is None:
        device = param.device if are_created_on_device(param, options) else _HOST
    if slot.key not in options.rule.known_slots:
        dtype = slot.dtype(param.dtype, options.state)
    elif isinstance(value, Tensor) and value.dtype in (torch.float32, torch.float64):
        dtype = torch.float32 if options.fused and not param.is_cpu else value.dtype
    else:
        is_double = torch.get_default_dtype() == torch.float64 and not options.fused
        dtype = torch.float64 if is_double else torch.float32
    if isinstance(value, Tensor):
        return value.to(device, dtype, copy=True).reshape(())
    return torch.scalar_tensor(float(value), dtype=dtype, device=device)


def home(param: Tensor, slots: Sequence[Slot], options: Options, group: Group) -> torch.device:
    """Choose the device for a parameter's counters. On a GPU this traces the rule, whose program matters."""
    program = None
    if triton.is_wanted(param.device.type, options):
        shape = real_shape(param.shape, param.dtype)
        program = program_for(param, shape, slots, options, group, (), repeat(torch.float32))
    return param.device if are_created_on_device(param, options, program) else _HOST


def are_created_on_device(param: Tensor, options: Options, program: Program | None = None) -> bool:
    if options.capturable or options.fused:
        return True
    # An update that needs no count can be captured in a graph without being asked, as torch's SGD can.
    if options.rule.traits.needs_count and param.device.type in triton.DEVICES:
        return True
    needs_device_values = options.rule.traits.counts_on_device or (program and program.needs_device_values)
    if not (options.skip_nonfinite or needs_device_values):
        return False
    if not triton.is_wanted(param.device.type, options) or triton.trial.absence(param.device.type):
        return False
    # Only the Triton kernel is quick with counters on the device, and these parameters would not reach it.
    has_sparse_grad = param.is_leaf and param.grad is not None and param.grad.is_sparse
    is_subclass = type(shards.local(param)) not in memory.PLAIN_TYPES
    if has_sparse_grad or is_subclass or _torch.dispatch_mode_is_active():
        return False
    return triton.trial.works_at_all(param.device)


def stay_on_device(kernel: type[Kernel], param: Param, weight: Tensor, step: Tensor | None) -> bool:
    """Tell whether this kernel must not, or cannot cheaply, read a parameter's counters on the host.

    For a parameter without counters, the answer says where its scalars are computed.
    """
    options = param.options
    if kernel.reads_counters:
        return False
    if step is None:
        is_on_gpu = kernel is triton.Triton or weight.is_cuda
        return options.differentiable or (is_on_gpu and are_created_on_device(weight, options))
    if options.capturable or options.differentiable or type(step) not in memory.PLAIN_TYPES:
        return True
    if kernel is triton.Triton and weight.is_cpu:  # Triton's interpreter gets the programs that a GPU would.
        return are_created_on_device(weight, options, param.program)
    # A device without float64 cannot compute exact scalars, so there the wait is the lesser harm.
    return not step.is_cpu and widest_float(step.device) == torch.float64
