"""An optimizer's step as `torch.compile` traces it."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from adamite import _torch
from adamite.engine import compiled, ema
from adamite.engine.step import update
from adamite.kernels.batch import Batch
from adamite.maths.formats.slots import WEIGHT_EMA
from adamite.maths.rule import Rule
from adamite.maths.tracing.groups import SettingKind, setting_kind
from adamite.maths.tracing.program import Program
from adamite.optimizers import stepping
from adamite.optimizers.arguments import Group
from adamite.optimizers.report import Report
from adamite.optimizers.schema import Schema
from adamite.optimizers.stepping import Stepper


def _completed(schema: Schema, groups: Sequence[Group]) -> list[Group]:
    """Copies, since Dynamo's guards must find the real groups as they were. It completes those by itself."""
    schema.complete_settings(copies := [*map(dict, groups)])
    return copies


class _Guard:
    """Has Dynamo trace again when a parameter, its gradient or its rule has changed.

    Dynamo knows an optimizer's parameters by identity alone. After `model.float()` or a change of memory
    format it would run the old graph on the new memory.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schema: Schema,
        number: int,
        params: Sequence[Tensor],
        programs: Collection[Program],
    ) -> None:
        self._optimizer, self._schema, self._number = weakref.ref(optimizer), schema, number
        self._params, self._programs = list(params), programs
        self._layouts = self._layouts_now()
        self.key = (number, *map(id, params), *programs, self._layouts)

    @property
    def holds(self) -> bool:
        try:
            live = self._optimizer().param_groups[self._number]  # type: ignore[union-attr]
            (group,) = _completed(self._schema, [live])
            return self._layouts_now() == self._layouts and all(x.fits(group) for x in self._programs)
        except (AttributeError, IndexError, ValueError):  # The next trace raises what there is to raise.
            return False

    def _layouts_now(self) -> tuple[Any, ...]:
        tensors = [x for param in self._params for x in (param, param.grad) if x is not None]
        return tuple([(x.dtype, x.device, x.shape, x.is_sparse or x.stride()) for x in tensors])


def _can_be_in_a_graph(program: Program, rule: Rule, params: list[Tensor]) -> bool:
    if program.obstacle:
        return False
    if rule.traits.dynamo_can_trace:  # Dynamo may be given the rule itself.
        return not program.reads_values
    # A graph keeps the group's numbers on the parameters' device, where no guard could read them.
    has_unreadable_guards = program.has_guarded_conditions and not all(param.is_cpu for param in params)
    return compiled.can_be_one_operator(params) and not has_unreadable_guards


def list_for_tracing(
    stepper: Stepper, optimizer: Optimizer, schema: Schema, group: Group, *lists: list[Any]
) -> None:
    """Check one group and create its state as an eager step would, then fill `traced_step`'s lists."""
    number = next(number for number, other in enumerate(optimizer.param_groups) if other is group)
    groups = _completed(schema, optimizer.param_groups)
    group, count = groups[number], len(group["params"])
    first = sum(len(earlier["params"]) for earlier in groups[:number])
    batch = stepping.batch_of(
        optimizer, schema, groups, list(group["params"]), range(first, first + count), [number] * count
    )
    stepper.plan(optimizer, batch)

    obstacles, settings_read, params, grads, positions, keys, tensors, *of_idle = lists
    rule, programs = (
        schema.of(group).rule,
        dict.fromkeys(stepper.planner.param_at(x).program for x in batch.positions),
    )
    obstacles += [True for x in programs if not _can_be_in_a_graph(x, rule, [*batch.params])]
    read = {key for program in programs for key in program.setting_kinds}
    if not rule.traits.dynamo_can_trace:  # The operator finds the slots again.
        entries = (rule.first_state.predict(param, group).settings for param in batch.params)
        read.update(
            key for each in entries for key, x in each.items() if setting_kind(x) is not SettingKind.OTHER
        )
    settings_read += [key for key in group if key in read]
    params += batch.params
    grads += batch.grads
    positions += batch.positions
    for param in batch.params:
        keys.append(
            tuple(slot.key for slot in schema.options(group).slots(param, group, optimizer.state[param]))
        )
        tensors += [optimizer.state[param][key] for key in keys[-1]]
    idle_params, idle_keys, idle_tensors = of_idle
    options = [*map(schema.options, groups)]
    for param, sources, *_ in ema.find_idle(groups, optimizer.state, options, map(id, batch.params), number):
        if sources is None:
            del optimizer.state[param][WEIGHT_EMA.key]
        else:
            idle_params.append(param)
            idle_keys.append(tuple(sources))
            idle_tensors += sources.values()
    guard = _Guard(optimizer, schema, number, [*params, *of_idle[0]], programs)
    _torch.guard_trace(stepper.trace_guards.setdefault(guard.key, guard), "holds")


def traced_step(stepper: Stepper, optimizer: _torch.Optimizer, schema: Schema, report: Report) -> bool:
    """False, with nothing written, if the step has to be made outside the graph.

    Dynamo can be handed flat lists only, so the states are put together here.
    """
    batch: Any = Batch([], [], [], [], [], {}, {})
    waiting = []
    with torch.no_grad():
        for number, group in enumerate(optimizer.param_groups):
            lists: tuple[list[Any], ...] = [], [], [], [], [], [], [], [], [], []
            _torch.list_while_tracing(optimizer, group, *lists)
            obstacles, read, params, grads, positions, keys, tensors, idle_params, idle_keys, idle_tensors = (
                lists
            )
            if obstacles:
                return False
            for param, sources in zip(idle_params, compiled.unflatten(idle_keys, idle_tensors)):
                waiting.append(
                    ema.IdleParam(param, sources, group["ema_decay"], schema.of(group).rule.traits.moments)
                )
            if params:
                batch.params.extend(params)
                batch.grads.extend(grads)
                batch.states.extend(compiled.unflatten(keys, tensors))
                batch.positions.extend(positions)
                batch.group_ids.extend([number] * len(params))
                batch.options[number] = schema.options(group)
                batch.groups[number] = {key: group[key] for key in read}
        safeguards = stepping.safeguards_of(optimizer, schema, report, batch)
        norm = update(batch, safeguards)
        schema.after_step(optimizer.param_groups, lambda: safeguards.skips(norm))
        if waiting:
            ema.advance_idle(waiting, {}, safeguards.skips(norm))
        stepper.has_stepped = stepper.is_trained = True
        if norm is not None:
            report.grad_norm = norm
    return True
