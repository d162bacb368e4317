"""Makes state dicts safe to use with `torch.distributed.checkpoint` (DCP), which has two problems.

To save with `full_state_dict=True`, DCP gathers each DTensor, but torch's collectives refuse int16. Packed
moments and master remainders are int16, so `gatherable` has them widened while they are gathered.

To load, DCP takes the optimizer's state dict, fills its tensors in place from the file, and passes it to
`load_state_dict`. Under `allow_partial_load` or `full_state_dict`, a tensor that the file lacks is silently
left unchanged. Training would then go on with the file's step count beside moments, masters or an EMA that do
not match it. Values cannot reveal this, because a valid file may hold any. What reveals it is a tensor's
version counter, which torch raises at each write. `SavedVersions` records the versions in `state_dict()`, so
that the load can compare them. `unloaded_keys_in_copy` covers the case in which DCP was given a copy.
"""

import copy
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import shards
from adamite.kernels import memory
from adamite.kernels.batch import State
from adamite.maths.formats.dtypes import as_real
from adamite.maths.formats.slots import SLOTS, STEP, WEIGHT_EMA, first_array_in
from adamite.maths.tracing.groups import Group
from adamite.state.group_metadata import highest_step

MOMENTS_NOT_LOADED = (
    "its step count was loaded, but its moments were not. With allow_partial_load or full_state_dict, a "
    "distributed checkpoint leaves them out if only one side has state_dtype='packed': load it into a new "
    "optimizer with the state_dtype that saved it, and then change that in each group"
)


def gatherable(state: Any) -> Any:
    """Return a parameter's state with each int16 DTensor replaced by an alias that can be gathered."""
    if not isinstance(state, dict):
        return state
    keys = [
        key for key, value in state.items() if shards.is_distributed(value) and value.dtype == torch.int16
    ]
    return state | {key: _widening_alias(state[key]) for key in keys} if keys else state


def _widening_alias(codes: Any) -> Tensor:
    """Make a DTensor that shares the memory of `codes`, and is widened to int32 only while it is gathered.

    A view as a 16-bit float could be gathered too. But torch loads by value, both in a broadcast and from
    sharded files, and only integers keep every code when the two sides differ in dtype.
    """
    alias: Tensor = codes.detach()
    vars(alias).update(
        redistribute=lambda *args, **kwargs: codes.int().redistribute(*args, **kwargs),
        # Copies and files get an ordinary DTensor.
        __reduce_ex__=lambda protocol: codes.__reduce_ex__(protocol),
        __deepcopy__=lambda memo: codes.__deepcopy__(memo),
    )
    return alias


class SavedVersions:
    """The version of each tensor in the last state dict, at the time when it was made.

    Attributes:
        ema_steps: The string that this state dict has as its `ema_steps` metadata, if any.
    """

    def __init__(self, states: Iterable[Any] = (), ema_steps: str | None = None) -> None:
        self.ema_steps = ema_steps
        values = (value for state in states if isinstance(state, dict) for value in state.values())
        # The references are weak, so that they keep no memory alive. They expose an `id` that was reused.
        self._versions = {
            (id(storage), offset): (weakref.ref(storage), versions)
            for storage, offset, versions in filter(None, map(_snapshot, values))
        }

    def was_written(self, value: Any) -> bool | None:
        """Tell whether a tensor has been written since. Return None if it was not in the state dict."""
        if (snapshot := _snapshot(value)) is None:
            return None
        storage, offset, versions = snapshot
        reference, saved_versions = self._versions.get((id(storage), offset), (None, None))
        return versions != saved_versions if reference and reference() is storage else None

    def unloaded_keys(self, states: Sequence[Any], packed_pair: Sequence[str]) -> list[set[str]]:
        """For each of a group's saved states, find the entries that were not loaded although `step` was.

        An empty shard is never written, so a key counts only if some tensor of the group that has elements
        was left out under it. All ranks then agree, although some have empty shards.
        """
        unwritten = [self._unwritten_keys(state, packed_pair) for state in states]
        confirmed = {
            key for state, keys in zip(states, unwritten) for key in keys if shards.local(state[key]).numel()
        }
        return [keys & confirmed for keys in unwritten]

    def _unwritten_keys(self, state: Any, packed_pair: Sequence[str]) -> set[str]:
        if not isinstance(state, Mapping) or self.was_written(state.get(STEP.key)) is False:
            return set()
        keys = [key for key in state if key != STEP.key and (key in SLOTS or key in packed_pair)]
        return {key for key in keys if self.was_written(state[key]) is False}


def _snapshot(value: Any) -> tuple[torch.UntypedStorage, int, tuple[int, int]] | None:
    """Return a tensor's storage, offset and versions, or None for a value that lacks any of them.

    There are two versions because a DTensor can be written through its local shard or through itself.
    """
    shard = shards.local(value)
    if type(shard) not in memory.PLAIN_TYPES or shard.is_inference() or shard.layout != torch.strided:
        return None
    versions = _torch.version(shard), _torch.version(value)
    return shard.untyped_storage(), int(shard.storage_offset()), versions


def is_from_a_file(saved: Group, live: Group) -> bool:
    """Tell whether a saved group was read from a file, rather than copied or edited in memory.

    Even a deep copy has the same float objects as the live group, whereas reading a file makes new ones. The
    test avoids `lr`, which a scheduler may have replaced since the copy was made.
    """
    keys = (key for key in ("eps", *live) if key != "lr" and isinstance(live.get(key), float | Tensor))
    key = next(keys, "lr")
    return saved.get(key) is not live.get(key)


def unloaded_keys_in_copy(live_and_saved: Sequence[tuple[State, Any]]) -> set[str]:
    """Find out whether DCP left the first moment or the EMA unloaded in a copy of a new optimizer's state.

    `SavedVersions` does not know the tensors of a copy. So a key is returned only if, in every state whose
    step count has risen, its tensor looks unwritten and also still has the bits of the live one.
    """
    # A new optimizer has made at most the one step by which DCP has it create its state.
    if highest_step(live for live, _ in live_and_saved) > 1:
        return set()
    advanced = [
        (live, saved) for live, saved in live_and_saved if highest_step([saved]) > highest_step([live])
    ]
    # A copy of a dict has the same string objects as its keys. A dict that was unpickled has others.
    if not all({*map(id, live)} <= {*map(id, saved)} for live, saved in advanced):
        return set()

    def is_unloaded(key: str) -> bool:
        pairs = [(live, saved) for live, saved in advanced if key in live]
        # An EMA that has not started is +0, which no step writes, so dropping it loses nothing.
        is_blank_ema = key == WEIGHT_EMA.key and highest_step(live for live, _ in pairs) == 0
        is_unwritten = is_blank_ema or all(
            _is_unwritten_copy(live[key], saved[key], saved) for live, saved in pairs
        )
        return is_unwritten and _are_exact_copies([(live[key], saved[key]) for live, saved in pairs])

    moment_keys = {key for live, _ in advanced for key in live if live[key] is first_array_in(live)}
    return {*filter(is_unloaded, moment_keys - {STEP.key} | {WEIGHT_EMA.key})}


def _is_unwritten_copy(live: Tensor, saved: Any, saved_state: State) -> bool:
    """Tell whether `saved` has the version of a fresh copy, while the `step` beside it was written once."""
    if shards.is_distributed(saved) and saved.device != live.device:  # DCP's `cpu_offload` made this copy.
        return _version(saved) == 0
    fresh = _version(copy.deepcopy(torch.empty(1, device="cpu")))
    return fresh is not None and (_version(saved), _version(saved_state.get(STEP.key))) == (fresh, fresh + 1)


def _version(value: Any) -> int | None:
    if (snapshot := _snapshot(value)) is None:
        return None
    _, _, versions = snapshot
    return max(versions)


def _are_exact_copies(live_and_saved: Sequence[tuple[Any, Any]]) -> bool:
    """Tell whether each pair is two tensors with the same bits. Empty tensors alone prove nothing."""
    elements = 0
    for live, saved in live_and_saved:
        if (
            live is saved
            or not isinstance(saved, Tensor)
            or (live.dtype, live.shape) != (saved.dtype, saved.shape)
            or saved.is_meta
        ):
            return False
        first, second = (as_real(shards.local(tensor).to(saved.device)) for tensor in (live, saved))
        if not (first.equal(second) and first.signbit().equal(second.signbit())):
            return False
        elements += first.numel()
    return elements > 0
