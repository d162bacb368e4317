"""Assembling a step: first all that can be refused, then the norm if it is needed, then the writes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from adamite import _torch
from adamite.engine import compiled, shards
from adamite.engine.lineup import Job, Lineup
from adamite.engine.plan import Plan, SharedPlan, StateKeeper
from adamite.engine.safeguards import GO_AHEAD, NO_SAFEGUARDS, judge
from adamite.kernels.batch import Batch, Safeguards, State

_SHARED_PLAN = SharedPlan()


def update(
    batch: Batch,
    safeguards: Safeguards = NO_SAFEGUARDS,
    plan: Plan = _SHARED_PLAN,
    keeper: StateKeeper | None = None,
) -> Tensor | None:
    """Make one step on every parameter of `batch`, in place. A refused step writes nothing.

    Args:
        batch: The parameters, gradients, state and settings.
        safeguards: What clips, unscales or skips the step.
        plan: What earlier calls found out about these tensors. It saves time, and never changes a result.
        keeper: Supplies state that is missing or no longer fits. Without one, such state is refused.

    Returns:
        The norm of the unscaled gradients, if the safeguards needed it.

    Raises:
        ParameterError: If a parameter's tensors cannot be updated.
    """
    if is_dynamo_compiling():
        batch = compiled.with_tensor_settings(batch)
        if compiled.is_one_operator(batch):
            return compiled.call_operator(batch, safeguards)
        batch = shards.localize(batch)
        return _write(batch, compiled.traced_jobs(batch), safeguards)
    # Even when Dynamo has given up on tracing this function, it would still trace the functions called from
    # here.
    run = _update_outside_dynamo if _torch.dynamo_is_watching() else _update_eagerly
    return run(batch, safeguards, plan, keeper)


def _update_eagerly(
    batch: Batch, safeguards: Safeguards, plan: Plan, keeper: StateKeeper | None
) -> Tensor | None:
    if not batch.params:
        return _write(batch, [], safeguards)
    lineup, batch, jobs, written = _prepare(batch, plan, keeper)
    # A write through a raw pointer or a local shard would otherwise be hidden from autograd.
    increment_version(written)
    norm = _write(batch, jobs, safeguards)
    if lineup.packed:
        plan.range_watch.see(batch, lineup.packed, keeper.name_of if keeper else "parameter {}".format)
    return norm


_update_outside_dynamo = _torch.outside_dynamo(_update_eagerly)


def _write(batch: Batch, jobs: list[Job], safeguards: Safeguards) -> Tensor | None:
    verdict, norm = GO_AHEAD, None
    if safeguards.are_on():
        if len(jobs) == 1 and not any([shard.spread for shard in batch.shards]):  # noqa: C419
            kernel, clocks, _, ticks, _ = jobs[0]
            if (run_whole_step := kernel.with_safeguards(batch, ticks, safeguards)) is not None:
                clocks.advance(batch, ticks, False)
                return run_whole_step()
        verdict, norm = judge(batch, jobs, safeguards)
    for _, clocks, part, ticks, run in jobs:
        if ticks.on_device or not verdict.skip:
            clocks.advance(part, ticks, verdict.skip)
            run(verdict)
    return norm


def check(batch: Batch, plan: Plan, keeper: StateKeeper) -> None:
    """All of `update` that comes before the writes: the refusals, and the keeper's new state."""
    if batch.params:
        _prepare(batch, plan, keeper)


def _prepare(
    batch: Batch, plan: Plan, keeper: StateKeeper | None
) -> tuple[Lineup, Batch, list[Job], list[Tensor]]:
    mended: dict[Tensor, State] = {}
    try:
        lineup, local, written = plan.line_up(batch, keeper, mended)
        jobs = [task.prepare(local) for task in lineup.tasks]
        if mended and keeper is not None:
            keeper.keep(mended)
    except BaseException:
        if mended:  # The plan has records of states that will not be kept.
            plan.clear()
        raise
    return lineup, local, jobs, written


def _run_operator(*arguments: Any) -> Tensor:
    batch, safeguards = compiled.unpack(*arguments)
    norm = update(batch, safeguards)
    return batch.params[0].new_empty((), dtype=torch.float64) if norm is None else norm


torch.library.impl(compiled.OPERATOR, ("cpu", "cuda"), _run_operator)
