"""Taking back a step in which a user's unfused rule raises on a shape that it has not met before.

Such a rule may draw random numbers, count its calls or talk to other ranks, so it cannot be tried out first.
"""

from collections.abc import Hashable, Iterator, MutableMapping
from contextlib import contextmanager

import torch
from torch import Tensor

from adamite.engine.plan import Job
from adamite.engine.planner import PlannedStep
from adamite.kernels import devices
from adamite.kernels.batch import State
from adamite.kernels.unfused import Unfused


@contextmanager
def on_error(
    planned: PlannedStep, proven: set[Hashable], states: MutableMapping[Tensor, State]
) -> Iterator[None]:
    """Restore the parameters and their state if the block raises, from copies that are kept on the host.

    Args:
        planned: What the block runs. Only its jobs up to the last that has an unproven case are copied.
        proven: The cases on which the rule has run without raising. Those of this step are added.
        states: The optimizer's `state`. A parameter that had none before this step loses it again.
    """
    jobs, given = planned.jobs, planned.batch.distributed or planned.batch
    new = {given.positions[index]: given.params[index] for index in planned.new}
    unproven = [_cases(job) - proven for job in jobs]
    last = max((index for index, cases in enumerate(unproven) if cases), default=-1)
    tensors: list[Tensor] = []
    for batch in (job.batch for job in jobs[: last + 1]):
        # A capture only records the step, and allows no copy to the host.
        if not (devices.is_capturing(batch.params[0].device) or batch.params[0].is_meta):
            old_states = (
                state for state, position in zip(batch.states, batch.positions) if position not in new
            )
            tensors += (
                *batch.params,
                *(x for state in old_states for x in state.values() if isinstance(x, Tensor)),
            )
    copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    except Exception:
        with torch.no_grad():
            for tensor, copy in zip(tensors, copies):
                tensor.copy_(copy)
        for param in new.values() if last >= 0 else ():
            states.pop(param, None)
        raise
    for job, cases in zip(jobs, unproven):
        if isinstance(job.kernel, Unfused) and job.kernel.has_called_rule:
            proven |= cases


def _cases(job: Job) -> set[Hashable]:
    """Return each program, shape and group for which this job calls a user's rule."""
    program, batch = job.kernel.program, job.batch
    if not program.calls_user_code:
        return set()
    return {(program, batch.full_shape(index), group_id) for index, group_id in enumerate(batch.group_ids)}
