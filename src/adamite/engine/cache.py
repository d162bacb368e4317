"""What the engine remembers between steps, so that it need not check and route everything again.

That is a `Record` for each parameter and a `Launch` for parameters that have stepped together. They hold
addresses and never tensors, so they keep no released memory alive.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from adamite.engine import routing, shards
from adamite.engine.launch import Job, Launch
from adamite.engine.packed_range import RangeWatch
from adamite.engine.record import Record
from adamite.kernels import offload
from adamite.kernels.batch import Batch, Settings, State
from adamite.kernels.memory import PLAIN_TYPES
from adamite.maths.slots import has_both_forms

# Launches are quick to make again. All are dropped once they list this many times as many parameters as
# there are records, which keeps a cache's size in proportion to the model's.
_LAUNCHES_FOR_EACH_RECORD = 4


class StateKeeper(Protocol):
    def mended(self, param: Tensor, state: State, settings: Settings, position: int) -> State:
        """The state that the coming update needs, leaving `state` itself alone."""

    def keep(self, mended: Mapping[Tensor, State]) -> None:
        """Called with the mended states once the whole step has passed its checks."""

    def name_of(self, position: int) -> str: ...


class Cache:
    """That of one optimizer, which knows a parameter by its position."""

    def __init__(self) -> None:
        self.range_watch = RangeWatch()
        self.clear()

    def clear(self) -> None:
        self._records: dict[int, Record] = {}
        # The newest record of each shape, dtype and options.
        self._models: weakref.WeakValueDictionary[Hashable, Record] = weakref.WeakValueDictionary()
        # By the keys of their first and last parameters.
        self._launches: dict[tuple[int, int], Launch] = {}
        self._listed = 0
        self._overlapping: set[int] = set()
        self._releases = offload.Region.releases

    def prepare(
        self, given: Batch, keeper: StateKeeper | None, mended: dict[Tensor, State]
    ) -> tuple[Launch, Batch, list[Job], list[Tensor]]:
        """Check every tensor of a batch that is not empty, and share the parameters out among kernels.

        Also returns the batch as kernels take it, and the tensors that the step will write. States that the
        keeper has made anew are put in `mended`.
        """
        # Pinned memory has been released, so a recorded address may now be ordinary memory.
        if self._releases != offload.Region.releases:
            self.clear()
        batch = given if PLAIN_TYPES.issuperset(map(type, given.params)) else shards.localize(given)
        keys = self._keys(batch)
        outline = (
            keys,
            batch.positions,
            batch.groups,
            batch.shards,
            [options for options, _ in batch.settings.values()],
        )
        launch = self._launches.get((keys[0], keys[-1]))
        written = launch.check(batch) if launch and launch.outline == outline else None
        if launch and written and not (launch.packed and self._has_stray_moments(given)):
            jobs = launch.jobs(batch)
        else:
            jobs = None
        if jobs is None:
            batch, written = replace(batch, states=[*batch.states]), []
            launch = Launch(self._renew_records(keys, given, batch, written, keeper, mended), batch, outline)
            self._keep(keys, launch)
            jobs = launch.jobs(batch)
        assert launch and written
        if jobs is None:
            raise RuntimeError("a group's settings changed while the step was reading them")
        if batch.shards:
            written += shards.distributed_arrays(given)
        return launch, batch, jobs, written

    @staticmethod
    def _has_stray_moments(batch: Batch) -> bool:
        """Records know only the slots in use, and would miss a moment that a user has put beside packed ones."""
        pair = batch.settings_of(0).options.rule.pair
        return any([has_both_forms(state, pair) for state in batch.states])  # noqa: C419

    def _renew_records(
        self,
        keys: Sequence[int],
        given: Batch,
        batch: Batch,
        written: list[Tensor],
        keeper: StateKeeper | None,
        mended: dict[Tensor, State],
    ) -> list[Record]:
        """Each parameter's record, made anew unless it still holds. The batch gets its addresses and new states."""
        records, batch.grad_addresses = [], (found := list[int]())
        fitting: dict[tuple[Any, int], bool] = {}
        columns = zip(keys, batch.params, batch.grads, batch.states, batch.groups)
        for index, (key, param, grad, state, number) in enumerate(columns):
            record, address = self._records.get(key), None
            if record is not None:
                if (fits := fitting.get((record.cohort, number))) is None:
                    options, group = batch.settings[number]
                    fits = fitting[record.cohort, number] = record.program.fits(group)
                options = batch.settings[number][0]
                if fits and (record.options is options or record.options == options):
                    if not (record.is_packed and has_both_forms(given.states[index], options.rule.pair)):
                        address = record.check(param, grad, state, written)
            if record is None or address is None:
                record = self._new_record(key, given, batch, index, keeper, mended)
                address = grad.data_ptr() if record.grad_length else 0
                written += param, *record.pick(batch.states[index])
            records.append(record)
            found.append(address)
        return records

    def _new_record(
        self,
        key: int,
        given: Batch,
        batch: Batch,
        index: int,
        keeper: StateKeeper | None,
        mended: dict[Tensor, State],
    ) -> Record:
        param, state, position = given.params[index], given.states[index], batch.positions[index]
        settings = batch.settings_of(index)
        if keeper is not None:
            # A parameter may be listed twice, and must not get two new states.
            state = mended[param] = keeper.mended(param, mended.get(param, state), settings, position)
        assert isinstance(batch.states, list)
        batch.states[index] = shards.local_state(param, state, settings, position) if batch.shards else state

        kind = param.shape, param.dtype, settings.options
        model, slots = self._models.get(kind), None
        if model is None or not model.resembles(batch, index):
            slots = settings.slots(param)
        record = self._models[kind] = Record(batch, index, slots, model)
        self._remember(key, record, batch.states[index])
        return record

    def last_route(self, position: int, settings: Settings) -> routing.Route | None:
        """How a parameter was last updated, if that was under these settings."""
        record = self._records.get(position)
        if record is None or record.options[1:] != settings.options[1:]:
            return None
        # A class may give the engine another rule and other groups than its own.
        if record.options.rule is settings.options.rule and not record.program.fits(settings.group):
            return None
        is_rerouted = position in self._overlapping and record.route.path not in routing.ONE_AT_A_TIME
        return routing.OVERLAPPING if is_rerouted else record.route

    def program_of(self, position: int) -> Any:
        return self._records[position].program

    def _keys(self, batch: Batch) -> Sequence[int]:
        return batch.positions

    def _remember(self, key: int, record: Record, state: State) -> None:
        replaced, self._records[key] = self._records.get(key), record
        # A launch with the old record would still fit if the settings came back, although the state
        # may by then hold a slot that they do not want.
        if replaced and (replaced.options != record.options or replaced.program is not record.program):
            self._launches, self._listed = {}, 0

    def _keep(self, keys: Sequence[int], launch: Launch) -> None:
        replaced = self._launches.pop((keys[0], keys[-1]), None)
        self._listed -= len(replaced.records) if replaced else 0
        self._trim()
        self._launches[keys[0], keys[-1]] = launch
        self._listed += len(keys)
        if self._overlapping:
            self._overlapping.difference_update(keys)
        self._overlapping.update(keys[index] for index in launch.overlapping)

    def _trim(self) -> None:
        if self._listed > _LAUNCHES_FOR_EACH_RECORD * len(self._records):
            self._launches, self._listed = {}, 0


class SharedCache(Cache):
    """That of all callers that have nowhere to keep one.

    It knows a parameter by the address of the last tensor in its state, and forgets it when that memory is
    released. A key only finds a likely record, which is then checked like any other.
    """

    def __init__(self) -> None:
        super().__init__()
        self._watchers: dict[int, object] = {}

    def _keys(self, batch: Batch) -> Sequence[int]:
        try:
            return [
                x.data_ptr() if type(x := _last_of(state)) in PLAIN_TYPES else 0 for state in batch.states
            ]
        except RuntimeError:  # Sparse, or wrapped by torch.func.
            return [0] * len(batch.states)

    def _remember(self, key: int, record: Record, state: State) -> None:
        super()._remember(key, record, state)
        if key:
            # The storage is watched because `swap_tensors` refuses a tensor that has a weak reference.
            self._watchers[key] = weakref.ref(_last_of(state).untyped_storage(), partial(self._forget, key))

    def _forget(self, key: int, watcher: object) -> None:
        self._records.pop(key, None)
        self._watchers.pop(key, None)
        self._overlapping.discard(key)
        self._trim()


def _last_of(state: State) -> Any:
    return next(reversed(state.values()), None)
