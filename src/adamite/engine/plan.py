"""What the engine remembers between steps, so that it need not check and route everything again.

A plan has a `Record` for each parameter and a `Lineup` for the parameters that last stepped together.
It holds addresses and never tensors, so it keeps no released memory alive.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from torch import Tensor

from adamite.engine import routing, shards
from adamite.engine.lineup import Lineup, outline_of
from adamite.engine.record import Record, Sighting
from adamite.kernels.batch import Batch, Options, State
from adamite.kernels.memory import PLAIN_TYPES
from adamite.maths.slots import EXP_AVG


class StateKeeper(Protocol):
    def mended(self, param: Tensor, state: State, options: Options, position: int) -> State:
        """The state that the coming update needs, leaving `state` itself alone."""

    def keep(self, mended: Mapping[Tensor, State]) -> None:
        """Called with the mended states once the whole step has passed its checks."""


class LinedUp(NamedTuple):
    lineup: Lineup
    # The batch as kernels take it: with local shards, mended states and the gradients' addresses.
    batch: Batch
    # The arrays that the step will write.
    written: list[Tensor]
    mended: dict[Tensor, State]


class Plan:
    """The plan of one optimizer, which knows a parameter by its position."""

    def __init__(self) -> None:
        self._records: dict[int, Record] = {}
        # The lineup that each record last stood in.
        self._lineups: dict[int, Lineup] = {}

    def line_up(self, given: Batch, keeper: StateKeeper | None) -> LinedUp:
        """Check every tensor of a batch that is not empty, and share the parameters out among kernels."""
        batch = shards.localize(given)
        keys = self._keys(batch)
        outline = outline_of(keys, batch)
        lineup = self._lineups.get(keys[0])
        seen = Sighting(len(keys))
        if lineup is not None and lineup.outline == outline:
            records: Sequence[Record | None] = lineup.records
            lineup.look_at(batch, seen)
        else:
            lineup, records = None, list(map(self._records.get, keys))
            seen.compare(records, batch, range(len(keys)))

        mended: dict[Tensor, State] = {}
        if seen.changed:
            lineup, records, batch = None, list(records), replace(batch, states=list(batch.states))
            for index in seen.changed:
                records[index] = record = self._record_anew(given, batch, index, keeper, mended)
                self._remember(keys[index], record, batch.states[index])
                seen.note(record, batch, index)
        batch.grad_addresses = seen.grad_addresses

        if lineup is not None and lineup.is_clear_of(batch.grad_addresses):
            lineup.expect_again(batch)
        else:
            lineup = Lineup(outline, records, batch)  # type: ignore[arg-type]
            self._retire_lineups(keys)
            self._lineups.update(dict.fromkeys(keys, lineup))
        if batch.shards:
            seen.written += shards.distributed_arrays(given)
        return LinedUp(lineup, batch, seen.written, mended)

    def last_route(self, position: int, options: Options) -> routing.Route | None:
        """How a parameter was last updated, if that was under these options."""
        record, lineup = self._records.get(position), self._lineups.get(position)
        if record is None or not record.was_made_for(options):
            return None
        return routing.OVERLAPPING if lineup is not None and record in lineup.rerouted else record.route

    def _record_anew(
        self, given: Batch, batch: Batch, index: int, keeper: StateKeeper | None, mended: dict[Tensor, State]
    ) -> Record:
        param, state = given.params[index], given.states[index]
        options, position = batch.settings_of(index).options, batch.positions[index]
        if keeper is not None:
            # A parameter may be listed twice, and must not get two new states.
            state = mended[param] = keeper.mended(param, mended.get(param, state), options, position)
        assert isinstance(batch.states, list)
        batch.states[index] = shards.local_state(param, state, options, position)
        return Record(batch, index)

    def _keys(self, batch: Batch) -> Sequence[int]:
        return batch.positions

    def _remember(self, key: int, record: Record, state: State) -> None:
        self._records[key] = record

    def _retire_lineups(self, keys: Sequence[int]) -> None:
        """A record stands in one lineup at most, which keeps a plan's size in proportion to the model's."""
        for lineup in set(map(self._lineups.get, keys)):
            for key in () if lineup is None else lineup.outline.keys:
                self._lineups.pop(key, None)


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
            return [m.data_ptr() if type(m := s.get(EXP_AVG.key)) in PLAIN_TYPES else 0 for s in batch.states]  # type: ignore[union-attr]
        except RuntimeError:  # Sparse, or wrapped by torch.func.
            return [0] * len(batch.states)

    def _remember(self, key: int, record: Record, state: State) -> None:
        super()._remember(key, record, state)
        if key:
            # The storage is watched because `swap_tensors` refuses a tensor that has a weak reference.
            storage = state[EXP_AVG.key].untyped_storage()
            self._watchers[key] = weakref.ref(storage, partial(self._forget, key))

    def _forget(self, key: int, watcher: object) -> None:
        self._retire_lineups([key])
        self._records.pop(key, None)
        self._watchers.pop(key, None)
