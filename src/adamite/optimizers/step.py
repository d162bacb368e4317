"""An optimizer's step: collect, plan, norm, run. `compiled_step.py` has the one that Dynamo traces."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import compress, repeat
from operator import is_, itemgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from adamite.engine import ema, track_norms
from adamite.engine.listing import named
from adamite.engine.planner import PlannedStep
from adamite.engine.run import decide_scale_and_skip, run_kernels
from adamite.kernels import devices
from adamite.kernels.batch import Batch, Options, ParameterError
from adamite.kernels.safeguards import NO_SAFEGUARDS, Safeguards, ScaleAndSkip
from adamite.maths.formats.slots import STEP
from adamite.maths.tracing.groups import Group
from adamite.optimizers import undo
from adamite.state.conform import PendingStates

if TYPE_CHECKING:
    from adamite.optimizers.base import Optimizer

# From about this many groups on, it is quicker to find out whether they are alike than to read each.
_MANY_GROUPS = 8


def step(optimizer: "Optimizer", batch: Batch | None = None) -> None:
    """Update every parameter that has a gradient. A class may bring a `batch` that it has collected."""
    runtime = optimizer._runtime_state
    try:
        updated_in_backward = () if runtime.finish_backward is None else runtime.finish_backward()
        batch = batch or collect(optimizer)
        idle = _find_idle(optimizer, batch, updated_in_backward)
        is_priming = not optimizer.state and _has_no_rate(optimizer)
        safeguards = safeguards_for(optimizer, batch)

        planned = plan(optimizer, batch)
        scale_and_skip = decide_scale_and_skip(planned, safeguards)
        run(optimizer, planned, safeguards, scale_and_skip)

        _finish(optimizer, batch, safeguards, scale_and_skip.norm, idle)
        runtime.has_real_state = not is_priming
    except Exception:
        runtime.newly_measured = []
        # GradScaler removes these only after a step that returns, and would unscale a retry twice.
        if vars(optimizer).pop("found_inf", None) is not None:
            vars(optimizer).pop("grad_scale", None)
        raise


def collect(optimizer: "Optimizer") -> Batch:
    """Check the groups, and make a batch of every parameter that has a gradient."""
    groups = optimizer.param_groups
    if _is_being_captured():
        _check_capture(optimizer)
    optimizer._prepare_groups_for_update(groups)
    params: list[Tensor] = []
    group_ids: list[int] = []
    for group_id, group in enumerate(groups):
        params += group["params"]
        group_ids += [group_id] * len(group["params"])
    return batch_of(
        optimizer, params, range(len(params)), group_ids, options_of_each(optimizer, groups), groups
    )


def batch_of(
    optimizer: "Optimizer",
    params: list[Tensor],
    positions: Sequence[int],
    group_ids: list[int],
    options: Sequence[Options] | Mapping[int, Options],
    groups: Sequence[Group],
) -> Batch:
    """Make a batch of those `params` that have a gradient. One without state gets an empty dict for now."""
    grads: list[Any] = [param.grad for param in params]
    state = optimizer.state
    # Looking up each parameter is slow, because hashing a tensor calls into Python. States are created in
    # group order, so the lookups can usually be skipped.
    if len(state) == len(params) and all(map(is_, state, params)):
        states = list(state.values())
    elif not state:
        states = [{}] * len(params)
    else:
        states = list(map(state.get, params, repeat({})))
    if any(map(is_, grads, repeat(None))):
        has_grad = [grad is not None for grad in grads]
        params, grads = list(compress(params, has_grad)), list(compress(grads, has_grad))
        states, group_ids = list(compress(states, has_grad)), list(compress(group_ids, has_grad))
        positions = list(compress(positions, has_grad))
    return Batch(params, grads, states, positions, group_ids, options, groups)


def safeguards_for(optimizer: "Optimizer", batch: Batch) -> Safeguards:
    max_grad_norm, skip_nonfinite = optimizer._unsaved["max_grad_norm"], optimizer._unsaved["skip_nonfinite"]
    # GradScaler sets these two attributes for the duration of its call.
    grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if max_grad_norm is None and not skip_nonfinite and grad_scale is None and found_inf is None:
        return NO_SAFEGUARDS
    count = None
    if skip_nonfinite and len(batch.params) > 0:
        count = optimizer._runtime_state.skipped_steps_on(batch.params[0].device)
    return Safeguards(max_grad_norm, skip_nonfinite, grad_scale, found_inf, count)


def plan(optimizer: "Optimizer", batch: Batch) -> PlannedStep:
    """Check each parameter, give it state if needed, and choose its kernel. A refusal changes nothing."""
    runtime = optimizer._runtime_state
    if runtime.holds_ema:
        runtime.refuse_while_ema_is_held("a step")
    batch = optimizer._batch_for_engine(batch)
    try:
        planned = runtime.planner.plan(batch)
        if planned.stale:
            _create_or_repair_state(optimizer, batch, planned)
    except ParameterError as error:
        raise named(optimizer.param_groups, error) from None
    return planned


def _create_or_repair_state(optimizer: "Optimizer", batch: Batch, planned: PlannedStep) -> None:
    """Create or repair the state of the parameters that are new or have changed, and plan again."""
    runtime = optimizer._runtime_state
    pending = PendingStates(runtime.preserved_dtypes, runtime.has_stepped)
    try:
        while planned.stale:
            states = [
                pending.ensure_state(
                    batch.params[i],
                    batch.states[i],
                    batch.options_of(i),
                    batch.group_of(i),
                    batch.positions[i],
                )
                for i in planned.stale
            ]
            runtime.planner.renew(planned, states)
        pending.commit(optimizer.state)
    except BaseException:
        runtime.planner.clear()  # It has Params for states that will not be kept.
        raise


def run(
    optimizer: "Optimizer", planned: PlannedStep, safeguards: Safeguards, scale_and_skip: ScaleAndSkip
) -> None:
    """Run the kernels, and keep what they have measured."""
    runtime = optimizer._runtime_state
    if planned.plan.calls_user_code:
        with undo.on_error(planned, runtime.proven_cases, optimizer.state):
            run_kernels(planned, scale_and_skip)
    else:
        run_kernels(planned, scale_and_skip)
    if planned.plan.tracks_norms:
        runtime.newly_measured += track_norms.collect(planned.jobs, safeguards)
    if planned.plan.packed:
        runtime.range_watch.see(planned.batch.select(planned.plan.packed), optimizer.param_groups)


def _finish(
    optimizer: "Optimizer",
    batch: Batch,
    safeguards: Safeguards,
    norm: Tensor | None,
    idle: list[ema.IdleParam],
) -> None:
    """Do what belongs to the step as a whole, and so is not done for each update in backward."""
    runtime = optimizer._runtime_state
    if runtime.measured or runtime.newly_measured:
        runtime.measured, runtime.newly_measured = runtime.newly_measured, []
        track_norms.add_across_ranks(runtime.measured)
    optimizer._update_groups_after_step(safeguards, norm)
    if idle or not runtime.has_stepped:
        skip = safeguards.skips(norm)
        if isinstance(skip, Tensor) and skip.is_cpu and not _is_capturable(optimizer):
            skip = bool(skip)
        ema.advance_idle(idle, optimizer.state, skip)
        runtime.has_stepped |= skip is not True
    if norm is not None:
        runtime.grad_norm = norm
        if safeguards.skipped_steps is not None and not _is_capturable(optimizer):
            has_waited = optimizer.state.get(batch.params[0], {}).get(STEP.key, norm).is_cpu
            runtime.skip_watch.see(norm, safeguards.skipped_steps, batch, has_waited, optimizer.param_groups)


def options_of_each(optimizer: "Optimizer", groups: Sequence[Group]) -> list[Options]:
    """Read each group's options. Equal groups share one result, which can save a fifth of a step."""
    keys = set[str]().union(*groups) if len(groups) != 1 else groups[0].keys()
    if not keys.isdisjoint(optimizer._watched_keys):
        optimizer._check_edited_groups(groups)
    if len(groups) >= _MANY_GROUPS and (option_keys := keys & {*optimizer._option_keys, "ema_decay"}):
        decay = groups[0].get("ema_decay")
        # Only some groups may have a key, or a value be unhashable. A set compares tensors by identity.
        with suppress(KeyError, TypeError):
            are_equal = len(set(map(itemgetter(*option_keys), groups))) == 1
            if are_equal and (isinstance(decay, Tensor) or decay != 0):  # 0.0 is on, and equals False.
                return [optimizer._options_for_group(groups[0])] * len(groups)
    return [*map(optimizer._options_for_group, groups)]


def _find_idle(optimizer: "Optimizer", batch: Batch, updated: Collection[int]) -> list[ema.IdleParam]:
    """List the parameters whose EMA has to move although the step does not update them."""
    groups = optimizer.param_groups
    if len(batch.params) + len(updated) >= sum(map(len, map(itemgetter("params"), groups))):
        return []
    if not ema.any_in(optimizer.state):
        return []
    options = [*map(optimizer._options_for_group, groups)]
    return ema.find_idle(groups, optimizer.state, options, [*map(id, batch.params), *updated])


def _is_capturable(optimizer: "Optimizer") -> bool:
    """Tell whether the step is captured or may be, in which case it must read nothing back."""
    return any(group.get("capturable") for group in optimizer.param_groups) or _is_being_captured()


def _is_being_captured() -> bool:
    return devices.is_capturing(torch.accelerator.current_accelerator())


def _has_no_rate(optimizer: "Optimizer") -> bool:
    """Recognise the step with `lr=0` that `torch.distributed.checkpoint` makes to create the state."""
    for group in optimizer.param_groups:
        lr = group.get("lr")
        if (isinstance(lr, Tensor) and (group.get("capturable") or not lr.is_cpu)) or lr != 0:
            return False
    return True


def _check_capture(optimizer: "Optimizer") -> None:
    """Refuse a capture unless the counters are on the device. Not every class has a flag for that."""
    needs_no_flag = optimizer._group_kind.rule.traits.needs_count is not None
    if not all(
        group.get("capturable", needs_no_flag or group.get("fused")) for group in optimizer.param_groups
    ):
        raise RuntimeError(
            f"{type(optimizer).__name__}.step() is being captured in a graph, but a group's capturable "
            "is False: every replay would use this step's bias correction"
        )
