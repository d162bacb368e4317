"""The adapter from an optimizer to the engine: it makes a `Batch` of the groups and their state."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import is_
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer

from adamite.engine import ema, track_norms
from adamite.engine.listing import describe, named
from adamite.engine.packed_range import RangeWatch
from adamite.engine.planner import Planner, Step
from adamite.engine.step import clip_and_check, run
from adamite.kernels import devices, offload
from adamite.kernels.batch import Batch, ParameterError, State
from adamite.kernels.safeguards import NO_SAFEGUARDS, Safeguards
from adamite.maths.formats import slots
from adamite.optimizers import undo
from adamite.optimizers.arguments import Group
from adamite.optimizers.report import Report, SkipWatch
from adamite.optimizers.schema import Schema
from adamite.state.conform import PendingStates, Preserved
from adamite.state.partial_loads import Handout


def whole_batch(optimizer: Optimizer, schema: Schema) -> Batch:
    """Every parameter that has a gradient."""
    params: list[Tensor] = []
    numbers: list[int] = []
    for number, group in enumerate(optimizer.param_groups):
        params += group["params"]
        numbers += [number] * len(group["params"])
    return batch_of(optimizer, schema, optimizer.param_groups, params, range(len(params)), numbers)


def batch_of(
    optimizer: Optimizer,
    schema: Schema,
    groups: Sequence[Group],
    params: list[Tensor],
    positions: Sequence[int],
    numbers: list[int],
) -> Batch:
    """Those of `params` that have a gradient. `numbers` says which group each is in."""
    grads: list[Any] = [param.grad for param in params]
    states = states_of(optimizer, params)
    if any(map(is_, grads, repeat(None))):
        has_grad = [grad is not None for grad in grads]
        params, grads = list(compress(params, has_grad)), list(compress(grads, has_grad))
        states, numbers = list(compress(states, has_grad)), list(compress(numbers, has_grad))
        positions = list(compress(positions, has_grad))
    return Batch(params, grads, states, positions, numbers, schema.options_of_each(groups), groups)


def states_of(optimizer: Optimizer, params: Sequence[Tensor]) -> list[State]:
    """Each parameter's state. One that has none gets an empty dict, which is not added to the optimizer."""
    state = optimizer.state
    # Looking up each parameter is slow, because hashing a tensor calls into Python. States are created in
    # group order, so the lookups can usually be skipped.
    if len(state) == len(params) and all(map(is_, state, params)):
        return list(state.values())
    return list(map(state.get, params, repeat({})))


def safeguards_of(optimizer: Optimizer, schema: Schema, report: Report, batch: Batch) -> Safeguards:
    if is_dynamo_compiling():  # An eager step has seen to this in reading the options.
        schema.refuse_in_groups(optimizer.param_groups)
    limit, skip = schema.unsaved["max_grad_norm"], schema.unsaved["skip_nonfinite"]
    grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    if limit is None and not skip and grad_scale is None and found_inf is None:
        return NO_SAFEGUARDS
    count = report.skipped_steps_on(batch.params[0].device) if skip and len(batch.params) > 0 else None
    return Safeguards(limit, skip, grad_scale, found_inf, count)


class Stepper:
    """What an optimizer keeps between steps. None of it is pickled here."""

    def __init__(self) -> None:
        self.planner, self.range_watch = Planner(), RangeWatch()
        self.proven: set[Hashable] = set()
        self.newly_measured: list[track_norms.Measured] = []
        # Set by `step_in_backward`, which has made most of the step by the time it is called. It returns the
        # `id` of each parameter that it has updated.
        self.before_step: Callable[[], Collection[int]] | None = None
        # Set by `ema_weights`, while the parameters hold their averages.
        self.holds_averages = False
        # What has to wait for the end of that.
        self.after_averages: list[Callable[[], None]] = []
        # What `track_norms` has found in the last step.
        self.measured: list[track_norms.Measured] = []
        self.preserved: Preserved = {}
        # After the first step, a new average starts from the weight that it would have been following.
        self.has_stepped = False
        # False for state that may only be waiting for a load, or whose averages have an unknown past.
        self.is_trained = False
        self.handout = Handout()
        # What `torch.compile` has traced. Dynamo holds these only weakly.
        self.trace_guards: dict[Hashable, object] = {}
        self._skip_watch = SkipWatch()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Stepper, ()

    def step(self, optimizer: Optimizer, schema: Schema, report: Report) -> None:
        try:
            updated = () if self.before_step is None else self.before_step()
            if devices.is_capturing(torch.accelerator.current_accelerator()):
                _check_capture(optimizer)
            schema.check_update(optimizer.param_groups)
            batch = whole_batch(optimizer, schema)
            safeguards = safeguards_of(optimizer, schema, report, batch)
            norm = self.finish(optimizer, schema, batch, safeguards, updated)
        except Exception:
            self.newly_measured = []
            # GradScaler removes these only after a step that returns, and would unscale a retry twice.
            if vars(optimizer).pop("found_inf", None) is not None:
                vars(optimizer).pop("grad_scale", None)
            raise
        if norm is not None:
            report.grad_norm = norm
            count = safeguards.skipped_steps
            if count is not None and not _is_capturable(optimizer):
                has_waited = optimizer.state[batch.params[0]][slots.STEP.key].is_cpu
                self._skip_watch.see(
                    norm, count, batch, has_waited, partial(describe, optimizer.param_groups)
                )

    def can_be_traced(self, optimizer: Optimizer, schema: Schema) -> bool:
        """Dynamo cannot trace sparse tensors, what hooks have done, or the keeping of norms. A compiled graph
        may copy its inputs, and would do that to offloaded state without waiting for the device.
        """
        for group in optimizer.param_groups:
            options = schema.options(group)
            is_offloaded = any([offload.applies(p, options) for p in group["params"]])  # noqa: C419
            if options.state.sparse or options.track_norms or is_offloaded:
                return False
        return schema.can_be_traced and self.before_step is None and not self.holds_averages

    def step_after_dynamo(self, optimizer: Optimizer, schema: Schema, report: Report) -> None:
        """On a GPU, Dynamo makes each group without state capturable. That would bar sparse gradients."""
        for group in optimizer.param_groups:
            is_new = not any(param in optimizer.state for param in group["params"])
            if is_new and schema.options(group).state.sparse and "capturable" in optimizer.defaults:
                group["capturable"] = optimizer.defaults["capturable"]
        self.step(optimizer, schema, report)

    def finish(
        self,
        optimizer: Optimizer,
        schema: Schema,
        batch: Batch,
        safeguards: Safeguards = NO_SAFEGUARDS,
        updated: Collection[int] = (),
    ) -> Tensor | None:
        """Update the batch, and move the averages of the parameters that are neither in it nor `updated`."""
        is_priming = not optimizer.state and _has_no_rate(optimizer)
        waiting = []
        listed = sum([len(group["params"]) for group in optimizer.param_groups])
        if len(batch.params) + len(updated) < listed:
            options = [*map(schema.options, optimizer.param_groups)]
            waiting = ema.find_idle(
                optimizer.param_groups, optimizer.state, options, [*map(id, batch.params), *updated]
            )
        norm = self.update(optimizer, batch, safeguards)
        if self.measured or self.newly_measured:
            self.measured, self.newly_measured = self.newly_measured, []
            track_norms.add_across_ranks(self.measured)
        schema.after_step(optimizer.param_groups, was_skipped := partial(safeguards.skips, norm))
        if waiting or not self.has_stepped:
            skip = was_skipped()
            if isinstance(skip, Tensor) and skip.is_cpu and not _is_capturable(optimizer):
                skip = bool(skip)
            ema.advance_idle(waiting, optimizer.state, skip)
            self.has_stepped |= skip is not True
        self.is_trained = not is_priming
        return norm

    def plan(self, optimizer: Optimizer, batch: Batch) -> tuple[Step, dict[int, Tensor]]:
        planner, new = self.planner, {}
        try:
            step = planner.plan(batch)
            if step.stale:
                pending = PendingStates(self.preserved, self.has_stepped)
                while step.stale:
                    states = []
                    for index in step.stale:
                        param, state, position = (
                            batch.params[index],
                            batch.states[index],
                            batch.positions[index],
                        )
                        if not state:
                            new[position] = param
                        states.append(
                            pending.ensure_state(
                                param, state, batch.options_of(index), batch.group_of(index), position
                            )
                        )
                    planner.renew(step, states)
                pending.commit(optimizer.state)
        except ParameterError as error:
            planner.clear()
            raise named(optimizer.param_groups, error) from None
        except BaseException:
            planner.clear()
            raise
        return step, new

    def update(
        self, optimizer: Optimizer, batch: Batch, safeguards: Safeguards = NO_SAFEGUARDS
    ) -> Tensor | None:
        self.refuse_while_averaged("a step")
        step, new = self.plan(optimizer, batch)
        scale_and_skip = clip_and_check(step, safeguards)
        if step.plan.calls_user_code:
            with undo.on_error(step.jobs, self.proven, optimizer.state, new):
                run(step, scale_and_skip)
        else:
            run(step, scale_and_skip)
        if step.plan.tracks_norms:
            self.newly_measured += track_norms.collect(step.jobs, safeguards)
        if step.plan.packed:
            self.range_watch.see(step.batch.select(step.plan.packed), optimizer.param_groups)
        return scale_and_skip.norm

    def refuse_while_averaged(self, action: str) -> None:
        if self.holds_averages:
            raise RuntimeError(
                f"{action} is not possible inside `with ema_weights(optimizer)`, where the parameters hold "
                "their averages"
            )


def _is_capturable(optimizer: Optimizer) -> bool:
    """If any group is, the step reads nothing back."""
    return any(group.get("capturable") for group in optimizer.param_groups)


def _has_no_rate(optimizer: Optimizer) -> bool:
    """As in the step by which `torch.distributed.checkpoint` makes a new optimizer create its state."""
    for group in optimizer.param_groups:
        lr = group.get("lr")
        if (isinstance(lr, Tensor) and (group.get("capturable") or not lr.is_cpu)) or lr != 0:
            return False
    return True


def _check_capture(optimizer: Optimizer) -> None:
    if not all(group.get("capturable") for group in optimizer.param_groups):
        raise RuntimeError(
            f"{type(optimizer).__name__}.step() is being captured in a graph, but a group's capturable "
            "is False: every replay would use this step's bias correction"
        )
