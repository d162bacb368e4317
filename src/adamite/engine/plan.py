"""What the engine remembers between steps, so that it need not check and route everything again.

A plan has a `Record` for each parameter and a `Lineup` for parameters that have stepped together.
It holds addresses and never tensors, so it keeps no released memory alive.
"""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from adamite.engine import routing, shards
from adamite.engine.lineup import Lineup
from adamite.engine.packed_range import RangeWatch
from adamite.engine.record import Look, Record
from adamite.engine.sighting import Sighting, stretches_of
from adamite.kernels import offload
from adamite.kernels.batch import Batch, Options, State
from adamite.kernels.memory import PLAIN_TYPES
from adamite.maths.slots import PACKED, first_moment_in, has_both_forms

# Lineups are quick to make again. All are dropped once they list this many times as many parameters as
# there are records, which keeps a plan's size in proportion to the model's.
_LINEUPS_FOR_EACH_RECORD = 4


class StateKeeper(Protocol):
    def mended(self, param: Tensor, state: State, options: Options, position: int) -> State:
        """The state that the coming update needs, leaving `state` itself alone."""

    def keep(self, mended: Mapping[Tensor, State]) -> None:
        """Called with the mended states once the whole step has passed its checks."""

    def name_of(self, position: int) -> str: ...


class Plan:
    """The plan of one optimizer, which knows a parameter by its position."""

    def __init__(self) -> None:
        self._looks: weakref.WeakValueDictionary[Hashable, Look] = weakref.WeakValueDictionary()
        self.range_watch = RangeWatch()
        self.clear()

    def clear(self) -> None:
        self._records: dict[int, Record] = {}
        # Each lineup is found by the keys of its first and last parameters. It is stored with the positions,
        # groups and options that it was made for.
        self._lineups: dict[tuple[int, int], tuple[Lineup, object]] = {}
        self._lined_up = 0
        self._overlapping: set[int] = set()
        self._releases = offload.Region.releases

    def line_up(
        self, given: Batch, keeper: StateKeeper | None, mended: dict[Tensor, State]
    ) -> tuple[Lineup, Batch, list[Tensor]]:
        """Check every tensor of a batch that is not empty, and share the parameters out among kernels.

        Returns the lineup, the batch as kernels take it, and the arrays that the step will write.
        States that the keeper has made anew are put in `mended`.
        """
        # Pinned memory has been released, so a recorded address may now be ordinary memory.
        if self._releases != offload.Region.releases:
            self.clear()
        batch = shards.localize(given)
        keys = self._keys(batch)
        options = [settings.options for settings in batch.settings_apart_from_rates()]
        # Records know only the slots in use, and would miss a moment that a user has put beside packed ones.
        if any([x.state.state_dtype == PACKED for x in options]) and any(map(has_both_forms, given.states)):  # noqa: C419
            self.clear()
        outline = keys, batch.positions, batch.groups, batch.shards, options
        lineup, known_outline = self._lineups.get((keys[0], keys[-1]), (None, None))
        records: Any  # A parameter has None until its record is made.
        if lineup is not None and known_outline == outline:
            records, stretches = lineup.records, lineup.stretches()
        else:
            lineup, records = None, self._records_for(keys, batch)
            stretches = stretches_of(records)

        seen = Sighting(len(keys))
        for stretch in stretches:
            stretch.compare(batch, seen)
        if seen.changed:
            lineup, records, batch = None, list(records), replace(batch, states=list(batch.states))
            for index in seen.changed:
                _mend(given, batch, index, keeper, mended)
                look = self._look_of(batch, index)
                records[index] = Record(look, batch, index)
                self._remember(keys[index], records[index], batch.states[index])
                seen.note(look, batch, index)
        batch.grad_addresses = seen.grad_addresses

        if lineup is None or not lineup.is_clear_of(seen.grad_addresses):
            lineup = Lineup(records, batch, stretches)
            self._keep(keys, lineup, outline)
        if batch.shards:
            seen.written += shards.distributed_arrays(given)
        return lineup, batch, seen.written

    def last_route(self, position: int, options: Options) -> routing.Route | None:
        """How a parameter was last updated, if that was under these options."""
        record = self._records.get(position)
        if record is None or not record.look.was_made_for(options):
            return None
        is_rerouted = (
            position in self._overlapping and record.look.route.path is not routing.Path.SINGLE_TENSOR
        )
        return routing.OVERLAPPING if is_rerouted else record.look.route

    def _keys(self, batch: Batch) -> Sequence[int]:
        return batch.positions

    def _records_for(self, keys: Sequence[int], batch: Batch) -> list[Record | None]:
        """Each parameter's record, or None if it has none that was made under these options."""
        options = {group: settings.options for group, settings in batch.settings.items()}
        return [
            record if record and record.look.options == options[group] else None
            for record, group in zip(map(self._records.get, keys), batch.groups)
        ]

    def _look_of(self, batch: Batch, index: int) -> Look:
        """Reuse a known look if one fits.

        Most layers resemble an earlier one, and a tensor that has only moved keeps its look.
        """
        param = batch.params[index]
        kind = param.shape, param.dtype, batch.settings_of(index).options
        look = self._looks.get(kind)
        if look is None or not look.fits(batch, index):
            look = self._looks[kind] = Look(batch, index)
        return look

    def _remember(self, key: int, record: Record, state: State) -> None:
        replaced, self._records[key] = self._records.get(key), record
        # A lineup with the old record would still fit if the options came back, although the state
        # may by then hold a slot that they do not want.
        if replaced and replaced.look.options != record.look.options:
            self._lineups, self._lined_up = {}, 0

    def _keep(self, keys: Sequence[int], lineup: Lineup, outline: object) -> None:
        replaced, _ = self._lineups.pop((keys[0], keys[-1]), (None, None))
        self._lined_up -= len(replaced.records) if replaced else 0
        self._trim()
        self._lineups[keys[0], keys[-1]] = lineup, outline
        self._lined_up += len(keys)
        if self._overlapping:
            self._overlapping.difference_update(keys)
        self._overlapping.update(keys[index] for index in lineup.overlapping)

    def _trim(self) -> None:
        if self._lined_up > _LINEUPS_FOR_EACH_RECORD * len(self._records):
            self._lineups, self._lined_up = {}, 0


def _mend(
    given: Batch, local: Batch, index: int, keeper: StateKeeper | None, mended: dict[Tensor, State]
) -> None:
    """Put the state that a changed parameter needs into `local`."""
    param, state = given.params[index], given.states[index]
    options, position = local.settings_of(index).options, local.positions[index]
    if keeper is not None:
        # A parameter may be listed twice, and must not get two new states.
        state = mended[param] = keeper.mended(param, mended.get(param, state), options, position)
    assert isinstance(local.states, list)
    local.states[index] = shards.local_state(param, state, options, position)


class SharedPlan(Plan):
    """The plan of all callers that have nowhere to keep one.

    It knows a parameter by the address of its first moment, and forgets it when that memory is released.
    A key only finds a likely record, which is then checked like any other.
    """

    def __init__(self) -> None:
        super().__init__()
        self._watchers: dict[int, object] = {}

    def _keys(self, batch: Batch) -> Sequence[int]:
        try:
            moments: Any = map(first_moment_in, batch.states)
            return [moment.data_ptr() if type(moment) in PLAIN_TYPES else 0 for moment in moments]
        except RuntimeError:  # Sparse, or wrapped by torch.func.
            return [0] * len(batch.states)

    def _remember(self, key: int, record: Record, state: State) -> None:
        super()._remember(key, record, state)
        if key and (moment := first_moment_in(state)) is not None:
            # The storage is watched because `swap_tensors` refuses a tensor that has a weak reference.
            storage = moment.untyped_storage()
            self._watchers[key] = weakref.ref(storage, partial(self._forget, key))

    def _forget(self, key: int, watcher: object) -> None:
        self._records.pop(key, None)
        self._watchers.pop(key, None)
        self._overlapping.discard(key)
        self._trim()
