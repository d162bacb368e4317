"""The path that a parameter would take, found without a step."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite.engine import programs, routing, shards
from adamite.kernels import memory, offload
from adamite.kernels.batch import Entry, ParameterError, Settings, State
from adamite.maths.formats.slots import Shape
from adamite.maths.rule import real_shape
from adamite.state import conform as states


def forecast(param: Tensor, state: State, settings: Settings) -> tuple[str, str]:
    """The path and the reason. The Triton kernel is named only after it has passed its trial."""
    options = settings.options
    if is_lazy(param):
        return "none", "not initialized yet"
    if not param.requires_grad and param.grad is None:
        return "none", "does not require a gradient"
    if offload.applies(param, options) and (obstacle := offload.obstacle(param)):
        return "none", obstacle
    if not state and options.rule.prediction(param, settings.group).slots is None:
        return "none", "not known until first_state has been called"
    weight = shards.local(param.detach())
    grad = weight if param.grad is None else shards.local(param.grad)
    arrays, counters, slots = {}, {}, settings.slots(param, state)
    for slot in slots:
        if slot.is_counter:
            counters[slot.key] = states.counter(
                0, param, options, routing.home_of_counters(param, settings, slots), slot
            )
        elif slot.shape is not Shape.OTHER:
            # The stand-in is never written, so its pages take no memory.
            dtype = slot.dtype(param.dtype, options.state)
            arrays[slot.key] = weight if dtype == weight.dtype else torch.empty_like(weight, dtype=dtype)
    entry = Entry(weight, grad, arrays)
    program, formats = programs.program_and_formats(
        entry, counters, slots, settings, real_shape(param.shape, param.dtype)
    )
    try:
        path, reason = routing.choose(
            entry, counters, program, formats, options, memory.span(weight) is not None
        )
    except ParameterError as error:
        return "none", error.problem
    return path.value, reason
