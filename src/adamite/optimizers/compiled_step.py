"""An optimizer's step under `torch.compile`. `engine/compiled.py` puts the update itself into the graph.

Dynamo cannot trace the checks or the creation of state. But it runs an optimizer's `_init_group` for real,
once, and traces on with the lists that this has filled. So `list_group` plans the step as an eager one would,
and `traced_step` makes a batch from what it has listed.
"""

import weakref
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import compiled, ema
from adamite.engine.listing import params_in
from adamite.engine.run import update
from adamite.kernels import offload
from adamite.kernels.batch import Batch
from adamite.maths.formats.slots import WEIGHT_EMA
from adamite.maths.rule import Rule
from adamite.maths.tracing.groups import Group, SettingKind, setting_kind
from adamite.maths.tracing.program import Program
from adamite.optimizers import arguments, step

if TYPE_CHECKING:
    from adamite.optimizers.base import Optimizer


class _Listed(NamedTuple):
    """What `list_group` finds for one group. Dynamo can be handed flat lists only."""

    # It is not empty if the step cannot be in a graph.
    obstacles: list[bool]
    # The keys of the group that the rule reads.
    setting_keys: list[str]
    # The parameters that have a gradient. Their states are flattened into the keys of each and all tensors.
    params: list[Tensor]
    grads: list[Tensor]
    positions: list[int]
    state_keys: list[tuple[str, ...]]
    state_tensors: list[Tensor]
    # The parameters that have only an EMA to move, with its sources flattened in the same way.
    idle_params: list[Tensor]
    idle_keys: list[tuple[str, ...]]
    idle_tensors: list[Tensor]


def traced_step(optimizer: "Optimizer") -> bool:
    """Put the step into the graph. Return False, with nothing written, if it has to be made outside."""
    if not _can_be_traced(optimizer):
        return False
    runtime = optimizer._runtime_state
    batch: Any = Batch([], [], [], [], [], {}, {})
    idle = []
    with torch.no_grad():
        for group_id, group in enumerate(optimizer.param_groups):
            listed = _Listed([], [], [], [], [], [], [], [], [], [])
            _torch.list_under_dynamo(optimizer, group, *listed)
            if listed.obstacles:
                return False
            for param, sources in zip(
                listed.idle_params, compiled.unflatten(listed.idle_keys, listed.idle_tensors)
            ):
                moment_keys = optimizer._kind_of_group(group).rule.traits.adam_moments
                idle.append(ema.IdleParam(param, sources, group["ema_decay"], moment_keys))
            if listed.params:
                batch.params.extend(listed.params)
                batch.grads.extend(listed.grads)
                batch.states.extend(compiled.unflatten(listed.state_keys, listed.state_tensors))
                batch.positions.extend(listed.positions)
                batch.group_ids.extend([group_id] * len(listed.params))
                batch.options[group_id] = optimizer._options_for_group(group)
                batch.groups[group_id] = {key: group[key] for key in listed.setting_keys}
        arguments.refuse_safeguards_in(optimizer.param_groups, optimizer._unsaved)
        safeguards = step.safeguards_for(optimizer, batch)
        norm = update(batch, safeguards)
        optimizer._update_groups_after_step(safeguards, norm)
        if idle:
            ema.advance_idle(idle, {}, safeguards.skips(norm))
        runtime.has_stepped = runtime.has_real_state = True
        if norm is not None:
            runtime.grad_norm = norm
    return True


@_torch.outside_dynamo
def step_outside_graph(optimizer: "Optimizer") -> None:
    """Make an eager step while Dynamo is at work."""
    for group in optimizer.param_groups:
        # On a GPU, Dynamo makes each group without state capturable, which would bar sparse gradients.
        is_new = not any(param in optimizer.state for param in group["params"])
        if is_new and optimizer._options_for_group(group).state.sparse and "capturable" in optimizer.defaults:
            group["capturable"] = optimizer.defaults["capturable"]
    step.step(optimizer)


def list_group(optimizer: "Optimizer", group: Group, *lists: list[Any]) -> None:
    """Check one group and create its state as an eager step would, then fill `traced_step`'s lists."""
    runtime = optimizer._runtime_state
    group_id = next(index for index, other in enumerate(optimizer.param_groups) if other is group)
    groups = _completed_copies(optimizer, optimizer.param_groups)
    options = step.options_of_each(optimizer, groups)
    group, first = groups[group_id], len(params_in(groups[:group_id]))
    positions = range(first, first + len(group["params"]))
    batch = step.batch_of(
        optimizer, [*group["params"]], positions, [group_id] * len(positions), options, groups
    )
    programs = dict.fromkeys(checked.program for checked in step.plan(optimizer, batch).checked_params)

    listed, rule = _Listed(*lists), options[group_id].rule
    listed.obstacles.extend(True for x in programs if not _can_be_in_a_graph(x, rule, batch))
    keys_read = {key for program in programs for key in program.setting_kinds}
    if not rule.traits.dynamo_can_trace:  # The operator finds the slots again, so `first_state` reads too.
        for param in batch.params:
            settings = rule.first_state.predict(param, group).settings
            keys_read.update(key for key, x in settings.items() if setting_kind(x) is not SettingKind.OTHER)
    listed.setting_keys.extend(key for key in group if key in keys_read)
    listed.params.extend(batch.params)
    listed.grads.extend(batch.grads)
    listed.positions.extend(batch.positions)
    for param in batch.params:
        state = optimizer.state.get(param, {})
        keys = tuple(slot.key for slot in options[group_id].slots(param, group, state))
        listed.state_keys.append(keys)
        listed.state_tensors.extend(state[key] for key in keys)
    for param, sources, *_ in ema.find_idle(
        groups, optimizer.state, options, map(id, batch.params), group_id
    ):
        if sources is None:
            del optimizer.state[param][WEIGHT_EMA.key]
        else:
            listed.idle_params.append(param)
            listed.idle_keys.append(tuple(sources))
            listed.idle_tensors.extend(sources.values())
    guard = _GraphGuard(optimizer, group_id, listed.params + listed.idle_params, programs)
    _torch.guard_graph(runtime.dynamo_guards.setdefault(guard.key, guard), "holds")


class _GraphGuard:
    """Makes Dynamo trace again when a parameter, its gradient or its program has changed.

    Dynamo knows an optimizer's parameters by identity alone. After `model.float()` or a change of memory
    format it would run the old graph on the new memory.
    """

    def __init__(
        self, optimizer: "Optimizer", group_id: int, params: Sequence[Tensor], programs: Collection[Program]
    ) -> None:
        self._optimizer, self._group_id = weakref.ref(optimizer), group_id
        self._params, self._programs = list(params), programs
        self._layouts = self._layouts_now()
        self.key = (group_id, *map(id, params), *programs, self._layouts)

    @property
    def holds(self) -> bool:
        optimizer: Any = self._optimizer()
        try:
            (group,) = _completed_copies(optimizer, [optimizer.param_groups[self._group_id]])
            return self._layouts_now() == self._layouts and all(x.fits(group) for x in self._programs)
        except (AttributeError, IndexError, ValueError):  # The next trace raises what there is to raise.
            return False

    def _layouts_now(self) -> tuple[Any, ...]:
        tensors = [x for param in self._params for x in (param, param.grad) if x is not None]
        return tuple([(x.dtype, x.device, x.shape, x.is_sparse or x.stride()) for x in tensors])


def _can_be_traced(optimizer: "Optimizer") -> bool:
    """Tell whether the optimizer's options allow its step to be part of a graph.

    Dynamo cannot trace sparse tensors, what hooks have done, or the keeping of norms. A compiled graph may
    copy its inputs, and would do that to offloaded state without waiting for the device.
    """
    for group in optimizer.param_groups:
        options = optimizer._options_for_group(group)
        is_offloaded = any([offload.applies(param, options) for param in group["params"]])  # noqa: C419
        may_be_sparse = group["params"] if options.rule.traits.sparse_problem else []
        if any([param.grad is not None and param.grad.is_sparse for param in may_be_sparse]):  # noqa: C419
            return False
        if options.state.sparse or options.track_norms or is_offloaded:
            return False
    runtime = optimizer._runtime_state
    return optimizer._can_be_in_graph and runtime.finish_backward is None and not runtime.holds_ema


def _can_be_in_a_graph(program: Program, rule: Rule, batch: Batch) -> bool:
    if program.obstacle:
        return False
    if rule.traits.dynamo_can_trace:
        return not program.reads_values
    # A graph keeps the group's numbers on the parameters' device, where no guard could read them.
    has_unreadable_guards = program.has_guarded_conditions and not all(param.is_cpu for param in batch.params)
    return compiled.can_be_in_graph(batch) and not has_unreadable_guards


def _completed_copies(optimizer: "Optimizer", groups: Sequence[Group]) -> list[Group]:
    """Complete copies of the groups, because Dynamo's guards must find the real ones as they were."""
    optimizer._add_derived_keys(copies := [*map(dict, groups)])
    return copies
