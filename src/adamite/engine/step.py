"""Assembling a step: first all that can be refused, then the norm if it is needed, then the writes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from adamite import _torch
from adamite.engine import compiled, measuring, shards, sums, undo
from adamite.engine.cache import Cache, SharedCache, StateKeeper
from adamite.engine.launch import Job, Launch
from adamite.engine.safeguards import GO_AHEAD, NO_SAFEGUARDS, judge
from adamite.kernels import cpu
from adamite.kernels.batch import Batch, ParameterError, Safeguards, State, Verdict

_SHARED_CACHE = SharedCache()


def update(
    batch: Batch,
    safeguards: Safeguards = NO_SAFEGUARDS,
    cache: Cache = _SHARED_CACHE,
    keeper: StateKeeper | None = None,
) -> Tensor | None:
    """Make one step on every parameter of `batch`, in place. A refused step writes nothing.

    Args:
        batch: The parameters, gradients, state and settings.
        safeguards: What clips, unscales or skips the step.
        cache: What earlier calls found out about these tensors. It saves time, and never changes a result.
        keeper: Supplies state that is missing or no longer fits. Without one, such state is refused.

    Returns:
        The norm of the unscaled gradients, if the safeguards needed it.

    Raises:
        ParameterError: If a parameter's tensors cannot be updated.
    """
    if is_dynamo_compiling():
        if compiled.is_one_operator(batch):
            return compiled.call_operator(batch, safeguards)
        batch = shards.localize(compiled.with_tensor_numbers(batch))
        verdict, norm = judge(batch, [(None, batch)], safeguards)
        compiled.trace_rule(batch, verdict)
        return norm
    # Even when Dynamo has given up on tracing this function, it would still trace the functions called from
    # here.
    run = _update_outside_dynamo if _torch.dynamo_is_watching() else _update_eagerly
    return run(batch, safeguards, cache, keeper)


def _update_eagerly(
    batch: Batch, safeguards: Safeguards, cache: Cache, keeper: StateKeeper | None
) -> Tensor | None:
    if not batch.params:
        return judge(batch, [], safeguards)[1]
    launch, batch, jobs, written = _prepare(batch, cache, keeper)
    # A write through a raw pointer or a local shard would otherwise be hidden from autograd.
    increment_version(written)
    if launch.may_raise:
        with undo.on_error(jobs, cache, keeper):
            norm = _judge_and_write(launch, batch, jobs, safeguards)
    elif safeguards is NO_SAFEGUARDS and not launch.overlapping:
        norm = None
        _write(jobs, GO_AHEAD)
    else:
        norm = _judge_and_write(launch, batch, jobs, safeguards)
    if launch.is_measured:
        cache.measured += measuring.collected(jobs, safeguards)
    if launch.packed:
        cache.range_watch.see(batch, launch.packed, keeper.name_of if keeper else "parameter {}".format)
    return norm


_update_outside_dynamo = _torch.outside_dynamo(_update_eagerly)


def _judge_and_write(launch: Launch, batch: Batch, jobs: list[Job], safeguards: Safeguards) -> Tensor | None:
    verdict, norm = GO_AHEAD, None
    if safeguards.are_on():
        if len(jobs) == 1 and not any([shard.spread for shard in batch.shards]):  # noqa: C419
            kernel, _, table, _ = jobs[0]
            if (run_whole_step := kernel.with_safeguards(batch, table, safeguards)) is not None:
                table.advance(False)
                return run_whole_step()
        verdict, norm = judge(batch, [job[:2] for job in jobs], safeguards)
    shared = len(jobs) - len(launch.overlapping)
    _write(jobs[:shared], verdict)
    # Each of these has to see what the one before it has written, counters and gradients included.
    for number, (_, part, *_) in enumerate(jobs[shared:], shared):
        if launch.has_aliased_grads:
            part = replace(part, grads=[part.grads[0].clone()])
        (jobs[number],) = launch.jobs(part, slice(number, number + 1)) or [jobs[number]]
        _write([jobs[number]], verdict)
    return norm


def _write(jobs: list[Job], verdict: Verdict) -> None:
    if verdict.skip is not False:
        jobs = [job for job in jobs if job[2].on_device or not verdict.skip]
    for kernel, _, _, _ in jobs:
        if kernel.stages:
            sums.add_to_tables(jobs, verdict)
            break
    for _, _, table, run in jobs:
        table.advance(verdict.skip)
        run(verdict)


def check(batch: Batch, cache: Cache, keeper: StateKeeper) -> None:
    """All of `update` that comes before the writes: the refusals, and the keeper's new state."""
    if batch.params:
        _prepare(batch, cache, keeper)


def _prepare(
    batch: Batch, cache: Cache, keeper: StateKeeper | None
) -> tuple[Launch, Batch, list[Job], list[Tensor]]:
    mended: dict[Tensor, State] = {}
    try:
        prepared = launch, local, _, _ = cache.prepare(batch, keeper, mended)
        if local.shards and not cache.agreed.issuperset(local.positions):
            _check_that_ranks_agree(launch, local)
            cache.agreed.update(local.positions)
        if mended and keeper is not None:
            keeper.keep(mended)
    except cpu.CompileError:
        cache.clear()
        return _prepare(batch, cache, keeper)
    except BaseException:
        if mended:  # The cache has records of states that will not be kept.
            cache.clear()
        raise
    return prepared


def _check_that_ranks_agree(launch: Launch, batch: Batch) -> None:
    """An unfused rule gathers each tensor and a fused one does not, so mixed ranks would wait for ever."""
    own = [index for index, record in enumerate(launch.records) if record.program.is_users]
    obstacles, part = [launch.records[index].program.obstacle for index in own], batch.select(own)
    votes = torch.tensor([[not x, bool(x)] for x in obstacles], dtype=torch.int32, device="cpu")
    sums.complete_across_ranks([(part.positions, part.shards, votes)])
    for position, obstacle, counts in zip(part.positions, obstacles, votes.tolist()):
        if all(counts):
            raise ParameterError(
                position,
                f"the rule can be fused on some ranks only (here {obstacle or 'it can'}). To do something on "
                "one rank, call torch.distributed.get_rank() inside the rule",
            )


def _run_operator(*arguments: Any) -> Tensor:
    batch, safeguards = compiled.unpack(*arguments)
    norm = update(batch, safeguards)
    return batch.params[0].new_empty((), dtype=torch.float64) if norm is None else norm


torch.library.impl(compiled.OPERATOR, "default", _run_operator)
