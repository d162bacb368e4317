"""Finding the `Plan` for a step, and keeping Params and Plans so that a steady step need not make them."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor

from adamite.engine import routing, shards
from adamite.engine.examine import examination_for
from adamite.engine.guard import Guard
from adamite.engine.plan import Job, Plan
from adamite.kernels import cpu, offload
from adamite.kernels.batch import Batch, Options, State
from adamite.kernels.memory import PLAIN_TYPES
from adamite.kernels.param import Param
from adamite.maths.formats.slots import has_both_forms
from adamite.maths.rule import Rule
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.program import Program

# Plans are quick to make again. All are dropped once the average Param is in more plans than this, which
# keeps a planner's size in proportion to the model's.
_PLANS_FOR_EACH_PARAM = 4
_EMPTY_PLAN = Plan([], Batch([], [], [], [], [], [], []), None)


@dataclass(slots=True)
class PlannedStep:
    """One step on a batch, as far as it has been planned. Planning is complete once `stale` is empty."""

    planner: "Planner"
    # This has the local shard of each DTensor.
    batch: Batch
    plan: Plan
    # The Param of each tensor in `batch.params`, or None for a stale parameter that has none yet.
    checked_params: Sequence[Any]
    # The indices of the parameters that need a new Param, and perhaps new state. That is so if they are new,
    # if a tensor or an option has changed, if their program no longer fits, or if a kernel did not compile.
    stale: Sequence[int]
    # The tensors that the step will write.
    written: list[Tensor]
    jobs: list[Job]
    # The indices of the parameters that had no state before this step.
    new: Sequence[int] = ()
    has_traced_again: bool = False


class Planner:
    """The Params and Plans of one optimizer. It knows a parameter by its position.

    What it keeps only saves time, and never changes a result.
    """

    def __init__(self) -> None:
        # The sharded parameters for which all ranks have been found to fuse the rule, or all not to.
        self._agreed_by_ranks: set[int] = set()
        self.clear()

    def clear(self) -> None:
        self._params: dict[int, Param] = {}
        # A plan is found by the keys of its first and last parameters.
        self._plans: dict[tuple[int, int], Plan] = {}
        self._listed_in_plans = 0
        self._overlapping: set[int] = set()
        self._pass_planners: dict[Rule, Planner] = defaultdict(Planner)
        self._offload_releases = offload.Region.releases

    def plan(self, batch: Batch) -> PlannedStep:
        """Check every tensor against its Param. If all match, share them out among kernels.

        Otherwise the step lists the `stale` parameters, and the caller has to `renew` it.
        """
        if not batch.params:
            return PlannedStep(self, batch, _EMPTY_PLAN, (), (), [], [])
        if self._offload_releases != offload.Region.releases:  # A pinned address may now be ordinary memory.
            self.clear()
        if not PLAIN_TYPES.issuperset(map(type, batch.params)):
            batch = shards.localize(batch)
        written: list[Tensor] = []
        keys = self._keys(batch)
        plan = self._plans.get((keys[0], keys[-1]), _EMPTY_PLAN)
        if plan.signature == (keys, batch.positions, batch.group_ids, batch.shards, batch.options):
            params: Sequence[Any] = plan.checked_params
            stale, has_packed = plan.guard.find_stale(batch, written), bool(plan.packed)
        else:
            plan, params = _EMPTY_PLAN, self._known_params(keys, batch)
            stale = Guard(params).find_stale(batch, written)
            has_packed = any(map(attrgetter("is_packed"), filter(None, params)))
        if has_packed:
            stale += sorted(_with_stray_moments(params, batch).difference(stale))
        planned = PlannedStep(self, batch, plan, params, stale, written, [])
        if not stale:
            self._make_jobs(planned)
        return planned

    def renew(self, planned: PlannedStep, states: Sequence[State] | None = None) -> None:
        """Examine the stale parameters and plan again. Call this for as long as any is stale.

        Args:
            planned: What `plan` has returned.
            states: A state for each stale parameter, to use in place of the one in the batch.

        Raises:
            ParameterError: If a parameter cannot be updated.
        """
        batch, params = planned.batch, [*planned.checked_params]
        given, keys = batch.distributed or batch, self._keys(batch)
        planned.new = [*planned.new, *(index for index in planned.stale if not given.states[index])]
        batch.states, given.states = [*batch.states], [*given.states]
        fitting: set[tuple[Program, int]] = set()
        for index, state in zip(planned.stale, states or map(given.states.__getitem__, planned.stale)):
            has_new_state, given.states[index] = not given.states[index], state
            if batch.shards:
                batch.states[index] = shards.local_state(given, index)
            examination = examination_for(batch, index, fitting)
            param = params[index] = examination.param_for(batch, index, has_new_state)
            self._keep_param(keys[index], param, _last_of(batch.params[index], batch.states[index]))
            batch.grad_addresses[index] = param.grad_length and batch.grads[index].data_ptr()
            planned.written += batch.params[index], *param.pick(batch.states[index])
        planned.plan, planned.checked_params, planned.stale = _EMPTY_PLAN, params, ()
        self._make_jobs(planned)

    def plan_as_it_is(self, batch: Batch) -> PlannedStep:
        """Plan a batch whose state is not to be repaired, or raise ParameterError."""
        planned = self.plan(batch)
        while planned.stale:
            self.renew(planned)
        return planned

    def plan_pass(self, batch: Batch) -> PlannedStep:
        """Plan a pass that an unfused kernel asks for. Each rule's passes have Params of their own."""
        return self._pass_planners[batch.options_of(0).rule].plan_as_it_is(batch)

    def last_route(self, position: int, options: Options, group: Group) -> routing.Route | None:
        """Tell how a parameter was last updated, if that was under these settings."""
        param = self._params.get(position)
        if param is None or param.options[1:] != options[1:]:
            return None
        # A class may give the engine another rule and other groups than its own, as Caffe2's does.
        if param.options.rule is options.rule and not param.program.fits(group):
            return None
        if position in self._overlapping and not param.kernel.is_sequential:
            return routing.for_overlapping(param)
        return routing.Route(param.kernel, param.reason)

    def _make_jobs(self, planned: PlannedStep) -> None:
        """Complete a step whose tensors all match their Params, or find that more of them are stale."""
        batch = planned.batch
        try:
            if planned.plan is _EMPTY_PLAN or not planned.plan.overlaps.hold_for(batch.grad_addresses):
                planned.plan = self._new_plan(planned.checked_params, batch)
            jobs = planned.plan.jobs(batch)
        except cpu.CompileError:  # Routing now knows of the failure, and will choose another kernel.
            self.clear()
            for param in planned.checked_params:
                param.options.rule.examinations.clear()
            planned.stale = range(len(planned.checked_params))
            return
        if jobs is None:
            planned.stale = [
                i
                for i, param in enumerate(planned.checked_params)
                if not param.program.fits(batch.group_of(i))
            ]
            if planned.has_traced_again or not planned.stale:
                raise RuntimeError("a group's settings changed while the step was reading them")
            planned.has_traced_again = True
            return
        planned.jobs = jobs
        if batch.distributed is not None:
            planned.written += shards.distributed_arrays(batch.distributed)
            if not self._agreed_by_ranks.issuperset(batch.positions):
                shards.check_that_ranks_agree([param.program for param in planned.checked_params], batch)
                self._agreed_by_ranks.update(batch.positions)

    def _new_plan(self, params: Sequence[Param], batch: Batch) -> Plan:
        keys = self._keys(batch)
        plan = Plan(params, batch, (keys, batch.positions, batch.group_ids, batch.shards, batch.options))
        self._listed_in_plans -= len(self._plans.pop((keys[0], keys[-1]), _EMPTY_PLAN).checked_params)
        self._trim()
        self._plans[keys[0], keys[-1]] = plan
        self._listed_in_plans += len(keys)
        if self._overlapping:
            self._overlapping.difference_update(keys)
        self._overlapping.update(keys[index] for index in plan.overlaps.indices)
        return plan

    def _keys(self, batch: Batch) -> Sequence[int]:
        return batch.positions

    def _known_params(self, keys: Sequence[int], batch: Batch) -> list[Param | None]:
        """List each parameter's Param, or None if it has none that was made under its present options."""
        pairs = zip(map(self._params.get, keys), map(batch.options.__getitem__, batch.group_ids))
        return [
            param if param and (param.options is options or param.options == options) else None
            for param, options in pairs
        ]

    def _keep_param(self, key: int, param: Param, last_tensor: Any) -> None:
        replaced, self._params[key] = self._params.get(key), param
        # A plan with the old Param would match again if the settings came back, although the state may by
        # then hold a slot that they do not want.
        if replaced and (replaced.options != param.options or replaced.program is not param.program):
            self._plans, self._listed_in_plans = {}, 0

    def _trim(self) -> None:
        if self._listed_in_plans > _PLANS_FOR_EACH_PARAM * len(self._params):
            self._plans, self._listed_in_plans = {}, 0


class SharedPlanner(Planner):
    """The process-wide planner of `functional` and of the compiled operator, which have no optimizer.

    It knows a parameter by the address of the last of its tensors, and forgets it when that memory is
    released. A key only finds a likely Param, which is then checked like any other.
    """

    def __init__(self) -> None:
        super().__init__()
        self._watchers: dict[int, object] = {}

    def _keys(self, batch: Batch) -> Sequence[int]:
        keys: list[int] = []
        try:
            for state in batch.states:
                last = next(reversed(state.values())) if state else batch.params[len(keys)]
                keys.append(last.data_ptr() if type(last) in PLAIN_TYPES else 0)
        except RuntimeError:  # The tensor is sparse, or is wrapped by torch.func.
            return [0] * len(batch.states)
        return keys

    def _keep_param(self, key: int, param: Param, last_tensor: Any) -> None:
        super()._keep_param(key, param, last_tensor)
        if key:
            # The storage is watched because `swap_tensors` refuses a tensor that has a weak reference.
            self._watchers[key] = weakref.ref(last_tensor.untyped_storage(), partial(self._forget, key))

    def _forget(self, key: int, watcher: object) -> None:
        self._params.pop(key, None)
        self._watchers.pop(key, None)
        self._overlapping.discard(key)
        self._trim()


def _last_of(weight: Tensor, state: State) -> Any:
    return next(reversed(state.values()), weight)


def _with_stray_moments(params: Sequence[Param | None], batch: Batch) -> set[int]:
    """Find the ordinary moments that a user has put beside packed ones, which a guard does not see."""
    states = (batch.distributed or batch).states
    return {
        i for i, x in enumerate(params) if x and x.is_packed and has_both_forms(states[i], x.formats.pair)
    }
