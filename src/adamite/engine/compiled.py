"""A step under `torch.compile`, where tensors have no addresses to check or to plan with.

Where Adamite has a fused kernel, the graph calls the eager step as one operator. A compiler has nothing
to add to that kernel: its own loops take the tensors one by one, and work out each one's coefficients
again. Elsewhere the compiler is given the pure rule.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from adamite.engine import checks
from adamite.engine.clocks import DeviceClocks
from adamite.engine.lineup import Job, Task
from adamite.engine.safeguards import count_if_nonfinite
from adamite.kernels.batch import Batch, Safeguards, Settings
from adamite.kernels.kernel import Member
from adamite.kernels.memory import PLAIN_TYPES
from adamite.kernels.tensor_ops.single_tensor import SingleTensor
from adamite.maths.coefficients import NUMBERS, SWITCHES, Hyperparameters, Scalar, widest_float
from adamite.maths.slots import SLOTS, unflatten
from adamite.maths.storage import formats_of

OPERATOR = "adamite::step"

torch.library.define(
    OPERATOR,
    "(Tensor(a!)[] params, Tensor(b!)[] state, Tensor[] grads, Tensor numbers, int outline, "
    "float? max_grad_norm, bool skip_nonfinite, Tensor? grad_scale, Tensor? found_inf) -> Tensor",
    # The step keeps tables on the device between calls, which the compiler's own CUDA graphs do not allow.
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.register_fake(OPERATOR, lambda params, state, grads, numbers, *_: numbers.new_empty(()))


def with_tensor_settings(batch: Batch) -> Batch:
    """Turn float settings into tensors, so that a new value needs no new graph.

    They are multiplied by a tensor of 1, because most other conversions make Dynamo compile again for each
    value.
    """
    settings = {}
    for param, group in zip(batch.params, batch.groups):
        if group not in settings:
            one = torch.ones((), dtype=widest_float(param.device), device=param.device)
            hyper = batch.settings[group].hyper.converted(partial(_times, one))
            settings[group] = Settings(batch.settings[group].options, hyper, has_tensors=True)
    return Batch(batch.params, batch.grads, batch.states, batch.positions, batch.groups, settings)


def _times(one: Tensor, name: str, value: Scalar) -> Tensor:
    return one * (value.reshape(()) if isinstance(value, Tensor) else value)


def is_one_operator(batch: Batch) -> bool:
    from adamite.engine import outlines  # Imported here because it imports Dynamo, which takes over a second.

    # Inductor cannot hand complex tensors to an operator that writes them.
    plain = [type(p) in PLAIN_TYPES and not p.is_complex() for p in batch.params]
    if len(plain) == 0 or not all(plain):
        return False
    options = tuple([settings.options for settings in batch.settings.values()])
    return bool(outlines.have_fused_kernels(tuple({p.device: None for p in batch.params}), options))


def call_operator(batch: Batch, safeguards: Safeguards) -> Tensor | None:
    from adamite.engine import outlines

    numbers, groups, device = [], [], batch.params[0].device
    for group, settings in batch.settings.items():
        numbers += [getattr(settings.hyper, name).to(device) for name in NUMBERS]
        switches = tuple([getattr(settings.hyper, name) for name in SWITCHES])
        groups.append((group, settings.options, switches))
    keys = tuple([tuple(state.keys()) for state in batch.states])
    norm: Tensor = torch.ops.adamite.step(
        list(batch.params),
        [tensor for state in batch.states for tensor in state.values()],
        list(batch.grads),
        torch.stack(numbers),
        outlines.file(tuple(batch.positions), tuple(batch.groups), keys, tuple(groups)),
        safeguards.max_grad_norm,
        safeguards.skip_nonfinite,
        safeguards.grad_scale,
        safeguards.found_inf if isinstance(safeguards.found_inf, Tensor) else None,
    )
    if safeguards.skip_nonfinite:
        count_if_nonfinite(norm, safeguards)
    return norm if safeguards.need_norm() else None


def unpack(
    params: list[Tensor], state: list[Tensor], grads: list[Tensor], numbers: Tensor, number: int, *rest: Any
) -> tuple[Batch, Safeguards]:
    """What `call_operator` was given, from the operator's arguments."""
    from adamite.engine import outlines

    outline, settings = outlines.FILED[number], {}
    # Reading the settings from a GPU would make the host wait. The kernel reads them itself.
    values = numbers.tolist() if numbers.is_cpu else numbers.unbind()
    for index, (group, options, switches) in enumerate(outline.settings):
        row = values[index * len(NUMBERS) : (index + 1) * len(NUMBERS)]
        hyper = Hyperparameters(**dict(zip(NUMBERS + SWITCHES, (*row, *switches))))
        # Dynamo reports every group as capturable, which would only slow the counters down here.
        settings[group] = checks.settings(options._replace(capturable=False), hyper)
    batch = Batch(params, grads, unflatten(outline.keys, state), outline.positions, outline.groups, settings)
    return batch, Safeguards(*rest)


def traced_jobs(batch: Batch) -> list[Job]:
    """Every parameter through the single-tensor kernel, with nothing read back."""
    members = []
    for index, state in enumerate(batch.states):
        entry = batch.entry(index, [key for key in state if not SLOTS[key].is_counter])
        options = batch.settings_of(index).options
        formats = formats_of(entry.param, entry.grad, entry.arrays, options.state, options.differentiable)
        members.append(Member(formats))
    return [Task(SingleTensor(members, batch), DeviceClocks(), None).prepare(batch)] if members else []
