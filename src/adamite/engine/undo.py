"""Taking back a step in which a user's unfused rule raises on a shape that it has not met before.

Such a rule may draw random numbers, count its calls or talk to other ranks, so it cannot be tried out first.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from adamite.engine.cache import Cache, StateKeeper
from adamite.engine.launch import Job
from adamite.kernels import devices
from adamite.kernels.unfused import Whole


@contextmanager
def on_error(jobs: Sequence[Job], cache: Cache, keeper: StateKeeper | None) -> Iterator[None]:
    """Keep a copy, on the host, of what is written until the last job that has a new case has run."""
    cases = [_cases(job) - cache.proven for job in jobs]
    last = max((number for number, own in enumerate(cases) if own), default=-1)
    tensors: list[Tensor] = []
    for _, part, _, _ in jobs[: last + 1]:
        # A capture only records the step, and allows no copy to the host.
        if not (devices.is_capturing(part.params[0].device) or part.params[0].is_meta):
            old = (
                x for x, place in zip(part.states, part.positions) if not (keeper and keeper.has_made(place))
            )
            tensors += *part.params, *(x for state in old for x in state.values() if isinstance(x, Tensor))
    copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        yield
    except Exception:
        with torch.no_grad():
            for tensor, copy in zip(tensors, copies):
                tensor.copy_(copy)
        if keeper is not None and last >= 0:
            keeper.discard_new_states()
            cache.clear()
        raise
    for (kernel, _, _, _), own in zip(jobs, cases):
        if isinstance(kernel, Whole) and kernel.has_called_rule:
            cache.proven |= own


def _cases(job: Job) -> set[Hashable]:
    kernel, part, _, _ = job
    if not kernel.program.calls_users_code:
        return set()
    return {(kernel.program, part.whole_shape(index), group) for index, group in enumerate(part.groups)}
