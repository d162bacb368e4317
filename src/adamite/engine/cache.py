"""What the engine remembers between steps, so that it need not check and route everything again.

That is a `Record` for each parameter and a `Launch` for parameters that have stepped together. They hold
addresses and never tensors, so they keep no released memory alive.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

from torch import Tensor

from adamite.engine import routing, shards
from adamite.engine.comparing import changed_in, neighbours_in
from adamite.engine.launch import Job, Launch
from adamite.engine.measuring import Measured
from adamite.engine.packed_range import RangeWatch
from adamite.engine.record import Record
from adamite.kernels import offload
from adamite.kernels.batch import Batch, Settings, State
from adamite.kernels.memory import PLAIN_TYPES
from adamite.maths.formats.slots import has_both_forms

# Launches are quick to make again. All are dropped once they list this many times as many parameters as
# there are records, which keeps a cache's size in proportion to the model's.
_LAUNCHES_FOR_EACH_RECORD = 4


class StateKeeper(Protocol):
    def mended(self, param: Tensor, state: State, settings: Settings, position: int) -> State:
        """The state that the coming update needs, leaving `state` itself alone."""

    def keep(self, mended: Mapping[Tensor, State]) -> None:
        """Called with the mended states once the whole step has passed its checks."""

    def has_made(self, position: int) -> bool:
        """Whether the parameter had no state before this step."""

    def discard_new_states(self) -> None: ...

    def name_of(self, position: int) -> str: ...


class Cache:
    """That of one optimizer, which knows a parameter by its position."""

    def __init__(self) -> None:
        self.range_watch = RangeWatch()
        # What updates have measured, until the caller takes it.
        self.measured: list[Measured] = []
        # The cases on which a user's unfused rule has run without raising. See `undo`.
        self.proven: set[Hashable] = set()
        # The sharded parameters for which all ranks have been found to fuse the rule, or all not to.
        self.agreed: set[int] = set()
        self.clear()

    def clear(self) -> None:
        self._records: dict[int, Record] = {}
        # A record of each shape, dtype and options.
        self._models: dict[Hashable, Record] = {}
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
        outline = keys, batch.positions, batch.groups, batch.shards, batch.options
        launch = self._launches.get((keys[0], keys[-1]))
        written: list[Tensor] = []
        if launch is not None and launch.outline == outline:
            records: Sequence[Any] = launch.records
            neighbours = launch.neighbours
        else:
            launch, records = None, self._records_for(keys, batch)
            neighbours = neighbours_in(records)
        changed = changed_in(neighbours, batch, written)
        if launch.packed if launch else any(map(attrgetter("is_packed"), filter(None, records))):
            changed += _with_stray_moments(records, given, changed)

        # The second round is for records whose rule has to be traced again.
        for _ in (0, 1):
            if changed:
                batch, records = replace(batch, states=[*batch.states]), [*records]
                for index in changed:
                    record = records[index] = self._new_record(
                        keys[index], given, batch, index, keeper, mended
                    )
                    batch.grad_addresses[index] = record.grad_length and batch.grads[index].data_ptr()
                    written += batch.params[index], *record.pick(batch.states[index])
                neighbours = neighbours_in(records, neighbours)
            if changed or launch is None or not launch.is_clear_of(batch.grad_addresses):
                self._keep(keys, launch := Launch(records, neighbours, batch, outline))
            if (jobs := launch.jobs(batch)) is not None:
                if batch.shards:
                    written += shards.distributed_arrays(given)
                return launch, batch, jobs, written
            self._models.clear()
            changed = [
                i for i, x in enumerate(records) if not x.program.fits(batch.settings[batch.groups[i]])
            ]
        raise RuntimeError("a group's settings changed while the step was reading them")

    def _records_for(self, keys: Sequence[int], batch: Batch) -> list[Record | None]:
        """Each parameter's record, or None if it has none that was made under these options."""
        wanted = map(batch.options.__getitem__, batch.groups)
        found = zip(map(self._records.get, keys), wanted)
        return [x if x and (x.options is options or x.options == options) else None for x, options in found]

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
        settings, is_new = batch.settings_of(index), not state
        if keeper is not None:
            # A parameter may be listed twice, and must not get two new states.
            state = mended[param] = keeper.mended(param, mended.get(param, state), settings, position)
        assert isinstance(batch.states, list)
        batch.states[index] = shards.local_state(param, state, settings, position) if batch.shards else state

        model = self._models.get(kind := (param.shape, param.dtype, settings.options))
        # Within its own group, a program that no longer fits is found when the group is read.
        fits = model and (model.group == batch.groups[index] or model.program.fits(settings.group))
        if model and fits and model.resembles(batch, index):
            record = Record(batch, index, model, is_new)
        else:
            record = self._models[kind] = Record(batch, index, settings.slots(param, state))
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
        if len(self._models) > len(self._records):
            self._models.clear()


def _with_stray_moments(records: Sequence[Record | None], batch: Batch, changed: list[int]) -> list[int]:
    """Records know only the slots in use, and would miss a moment that a user has put beside packed ones."""
    packed = [(i, x.formats.pair) for i, x in enumerate(records) if x and x.is_packed]
    return sorted(
        {index for index, pair in packed if has_both_forms(batch.states[index], pair)}.difference(changed)
    )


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
            return [x.data_ptr() if type(x) in PLAIN_TYPES else 0 for x in map(_last_of, batch.states)]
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
