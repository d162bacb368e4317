"""The last two phases of a step, norm and run, and the whole step for a caller that has no optimizer.

A step is: collect a `Batch`, plan it (`planner.py`), find the gradient norm, and run the kernels. Everything
that can be refused is refused while planning, so a refused step has written nothing.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from adamite import _torch
from adamite.engine import compiled, ema, norms, shards
from adamite.engine.packed_range import RangeWatch
from adamite.engine.plan import Job
from adamite.engine.planner import PlannedStep, Planner, SharedPlanner
from adamite.kernels.batch import Batch
from adamite.kernels.safeguards import NO_SAFEGUARDS, NO_SCALE_OR_SKIP, Safeguards, ScaleAndSkip

_SHARED_PLANNER = SharedPlanner()
_SHARED_RANGE_WATCH = RangeWatch()


def decide_scale_and_skip(planned: PlannedStep, safeguards: Safeguards) -> ScaleAndSkip:
    """Decide what the gradients are multiplied by, and whether the step is skipped.

    If one GPU kernel has all the gradients, this only defers the decision to it. That kernel then computes
    the norm, the scale and the skip on the device, in the launches that come before its update.
    """
    if safeguards is NO_SAFEGUARDS:
        return NO_SCALE_OR_SKIP
    batch, jobs = planned.batch, planned.jobs
    sees_all_gradients = len(jobs) == 1 and not any(shard.spread for shard in batch.shards)
    if sees_all_gradients and jobs[0].kernel.can_apply(safeguards):
        return safeguards.defer(batch.params[0].device)
    return norms.apply_safeguards(batch, [(job.kernel, job.batch) for job in jobs], safeguards)


def run_kernels(planned: PlannedStep, scale_and_skip: ScaleAndSkip) -> None:
    """Write the parameters and their state."""
    # A write through a raw pointer or a local shard would otherwise be hidden from autograd.
    increment_version(planned.written)
    plan, jobs = planned.plan, planned.jobs
    if not plan.overlaps.indices:
        _run_together(planned.planner, jobs, scale_and_skip)
        return
    first_overlapping = len(jobs) - len(plan.overlaps.indices)
    _run_together(planned.planner, jobs[:first_overlapping], scale_and_skip)
    # Each of these has to see what the one before it has written, counters and gradients included.
    for index in range(first_overlapping, len(jobs)):
        part = jobs[index].batch
        if plan.overlaps.involve_grads:
            part = replace(part, grads=[part.grads[0].clone()])
        (jobs[index],) = plan.jobs(part, slice(index, index + 1)) or [jobs[index]]
        _run_together(planned.planner, [jobs[index]], scale_and_skip)


def _run_together(planner: Planner, jobs: list[Job], scale_and_skip: ScaleAndSkip) -> None:
    skip = scale_and_skip.skip
    if skip is not False:  # A kernel whose counters are on the device finds out about a skip by itself.
        jobs = [job for job in jobs if job.scalars.on_device or not skip]
    for job in jobs:
        if job.kernel.stages:
            _add_sums(jobs, scale_and_skip)
            break
    for job in jobs:
        job.scalars.advance(skip)
        if job.sparse_with_ema:
            job.squares = ema.run_with_sparse_gradients(job, scale_and_skip)
        elif job.kernel.makes_passes:
            job.squares = job.kernel.run_with_passes(job.batch, scale_and_skip, partial(_run_pass, planner))
        else:
            job.squares = job.kernel.run(job.batch, job.scalars, scale_and_skip)


def _run_pass(planner: Planner, batch: Batch, scale_and_skip: ScaleAndSkip) -> Tensor | None:
    """Plan and run one of `kernels/passes.py`. With `track_norms`, return the `Squares` of each parameter."""
    planned = planner.plan_pass(batch)
    run_kernels(planned, scale_and_skip)
    squares = {
        position: line
        for job in planned.jobs
        if job.squares is not None
        for position, line in zip(job.batch.positions, job.squares)
    }
    return torch.stack([squares[position] for position in batch.positions]) if squares else None


def _add_sums(jobs: list[Job], scale_and_skip: ScaleAndSkip) -> None:
    """Compute the rules' sums over whole tensors. Each stage of them takes a pass that only reads."""
    stage = 0
    while jobs := [job for job in jobs if stage < job.kernel.stages]:
        all_sums = [job.kernel.sums(job.batch, job.scalars, stage, scale_and_skip) for job in jobs]
        shards.add_across_ranks(
            [(job.batch.positions, job.batch.shards, sums) for job, sums in zip(jobs, all_sums)]
        )
        for job, sums in zip(jobs, all_sums):
            job.scalars.add_sums(stage, sums)
        stage += 1


def update(batch: Batch, safeguards: Safeguards) -> Tensor | None:
    """Make a whole step on state that the caller has allocated, in a compiled graph or outside one.

    Returns:
        The norm of the unscaled gradients, if the safeguards needed it.

    Raises:
        ParameterError: If a parameter's tensors cannot be updated.
    """
    if is_dynamo_compiling():
        in_graph = compiled.can_be_in_graph(batch)
        return (compiled.update_in_graph if in_graph else _update_outside_dynamo)(batch, safeguards)
    # Even when Dynamo has given up on this function, it would still trace the functions that it calls.
    return (_update_outside_dynamo if _torch.dynamo_is_watching() else _update_eagerly)(batch, safeguards)


def _update_eagerly(batch: Batch, safeguards: Safeguards) -> Tensor | None:
    planned = _SHARED_PLANNER.plan_as_it_is(batch)
    scale_and_skip = decide_scale_and_skip(planned, safeguards)
    run_kernels(planned, scale_and_skip)
    if planned.plan.packed:
        _SHARED_RANGE_WATCH.see(planned.batch.select(planned.plan.packed), ())
    return scale_and_skip.norm


_update_outside_dynamo = _torch.outside_dynamo(_update_eagerly)


def _run_operator(*arguments: Any) -> Tensor:
    batch, safeguards = compiled.from_operator_arguments(*arguments)
    norm = update(batch, safeguards)
    return batch.params[0].new_empty((), dtype=torch.float64) if norm is None else norm


torch.library.impl(compiled.OPERATOR, "default", _run_operator)
