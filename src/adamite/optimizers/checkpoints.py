"""Implements `state_dict` and `load_state_dict`.

A load reads, checks and copies the whole state dict before it changes the optimizer, so a refused load
changes nothing. `saved_groups.py` reads each group, and `state/saved_state.py` each parameter's state.
"""

import copy
import warnings
from collections import defaultdict
from collections.abc import Mapping
from itertools import filterfalse, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite import _torch
from adamite.engine.examine import predict_route
from adamite.engine.listing import describe, listings
from adamite.kernels import offload
from adamite.kernels.batch import State
from adamite.maths.formats.master_bits import is_left_over_master
from adamite.maths.formats.slots import PACKED_MOMENTS, SLOTS, STEP, WEIGHT_EMA, has_both_forms
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.purity import is_built_in
from adamite.optimizers import arguments, saved_groups
from adamite.optimizers.runtime import RuntimeState, place_skip_count
from adamite.state import conform, distributed, group_metadata, saved_state
from adamite.state.conform import PreservedDtypes
from adamite.state.distributed import SavedVersions

if TYPE_CHECKING:
    from adamite.optimizers.base import Optimizer

_MOMENT_DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16
_FLOAT16_WARNING = "float16 moments would underflow, so they are loaded as float32 despite the dtype policy"
_STRAY_MOMENTS_WARNING = (
    "the checkpoint has exp_avg or exp_avg_sq beside packed_moments, and only the packed ones are loaded. To "
    "replace a moment, assign it in optimizer.state after the load"
)
_STALE_EMA_WARNING = (
    "the checkpoint's average of the weights has missed steps, made by an optimizer that does not keep it, "
    "so it restarts from the weights"
)
_OTHER_GROUPS_WARNING = (
    "the checkpoint has some parameters in another group than this optimizer had, and the run goes on with "
    "the checkpoint's groups"
)


class _PendingLoad(NamedTuple):
    """What a load has read so far. It is given to the optimizer once all checks have passed."""

    state: defaultdict[Any, Any]
    groups: list[Group]
    # The group index and the key of each option that the user has not set, and that came from the file.
    adopted: set[tuple[int, str]]
    preserved_dtypes: PreservedDtypes
    warnings: list[str]

    def warn_once(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def has_left_over_masters(self) -> bool:
        return any(
            is_left_over_master(SLOTS[key], param)
            for param, state in self.state.items()
            if isinstance(param, Tensor)
            for key in state.keys() & SLOTS.keys()
        )


def save(optimizer: "Optimizer") -> dict[str, Any]:
    """Make a state dict. As in torch, it shares its tensors with the optimizer."""
    runtime = optimizer._runtime_state
    prepare_to_copy_state(optimizer, "state_dict()")
    optimizer._add_derived_keys(optimizer.param_groups)
    # torch's state dict has the live dicts themselves, so each is found again by its `id`.
    saved_forms = {}
    for _, _, group, param, state in listings(optimizer.param_groups, optimizer.state):
        if state and not is_lazy(param):
            conform.complete_for_saving(param, state, optimizer._options_for_group(group), group)
            saved_forms[id(state)] = optimizer._state_for_saving(state, param, group)
    ema_steps = group_metadata.count_ema_steps(optimizer.state.values()) if runtime.has_real_state else None
    state_dict = torch.optim.Optimizer.state_dict(optimizer)
    # A user's post-hook may have removed either entry.
    for group in state_dict.get("param_groups", ()):
        for key in optimizer._unsaved:
            group.pop(key, None)
        group.update(arguments.without_numpy(group))
        group_metadata.encode(group, ema_steps)
    if "state" in state_dict:
        state_dict["state"] = {
            key: distributed.gatherable(saved_forms.get(id(state), state))
            for key, state in state_dict["state"].items()
        }
        runtime.saved_versions = SavedVersions(state_dict["state"].values(), ema_steps)
    return state_dict


def load(optimizer: "Optimizer", state_dict: dict[str, Any]) -> None:
    """Load a state dict, or raise ValueError and leave the optimizer as it was."""
    prepare_to_copy_state(optimizer, "load_state_dict()")
    if not isinstance(state_dict, Mapping):
        raise ValueError(f"a state dict must be a dict, not a {type(state_dict).__name__}")
    state_dict = dict(state_dict)
    for pre_hook in _torch.load_pre_hooks(optimizer):
        replacement = pre_hook(optimizer, state_dict)
        state_dict = state_dict if replacement is None else replacement

    learn_slots(optimizer, optimizer.param_groups)
    pending = _read_into_its_own_groups(optimizer, state_dict)
    refills = saved_groups.reuse_live_tensors(optimizer, pending.groups)
    for message in pending.warnings:
        # The level skips `load_state_dict` and the two frames of `outside_dynamo`, to reach the user's call.
        warnings.warn(message, stacklevel=5)

    with torch.no_grad():
        for tensor, value in refills:
            tensor.fill_(value)
    optimizer.__setstate__(
        {
            "state": pending.state,
            "param_groups": pending.groups,
            "_adopted": pending.adopted,
            "_preserved": pending.preserved_dtypes,
            "_is_trained": any(map(group_metadata.saved_ema_steps, state_dict["param_groups"])),
        }
    )
    # An old Param might match the new addresses by chance, and the step would then overlook these masters.
    if pending.has_left_over_masters():
        optimizer._runtime_state.planner.clear()
    _prepare_for_capture(optimizer)

    for post_hook in _torch.load_post_hooks(optimizer):
        post_hook(optimizer)


def prepare_to_copy_state(optimizer: "Optimizer", action: str) -> None:
    """Refuse the action while the parameters hold their EMA, and wait for any offloaded state."""
    optimizer._runtime_state.refuse_while_ema_is_held(action)
    states = (listing.state for listing in listings(optimizer.param_groups, optimizer.state))
    offload.wait_for(value for state in states for value in state.values())


def learn_slots(optimizer: "Optimizer", groups: list[Group]) -> None:
    """Have a user's rule record the slots that `first_state` makes under the settings of these groups.

    A schedule may have changed the settings since a run began. Its saved state can then have entries that
    `first_state` would not make for the saved groups, and the rule still has to recognise them.
    """
    if not is_built_in(optimizer.first_state):
        for group in groups:
            for param in filterfalse(is_lazy, group["params"]):
                optimizer._kind_of_group(group).rule.first_state.predict(param, group)


def _prepare_for_capture(optimizer: "Optimizer") -> None:
    """Try each kernel now. A loaded optimizer may be captured at once, and a capture allows no trial."""
    place_skip_count(optimizer)
    for group in optimizer.param_groups:
        if (options := optimizer._options_for_group(group)).capturable:
            params = filter(optimizer.state.get, group["params"])
            for param in {(param.device, param.dtype): param for param in params}.values():
                predict_route(param, optimizer.state[param], options, group)


def _read_into_its_own_groups(optimizer: "Optimizer", state_dict: Mapping[str, Any]) -> _PendingLoad:
    """Read a state dict, after moving parameters to other groups if it needs that."""
    for key in ("state", "param_groups"):
        if key not in state_dict:
            raise ValueError(f"loaded state dict has no {key!r} entry; its keys are {list(state_dict)}")
    if not isinstance(state_dict["state"], Mapping):
        raise ValueError(f"the 'state' of the loaded state dict is {state_dict['state']!r}, not a dict")
    groups, live_groups = saved_groups.as_plain_groups(state_dict["param_groups"]), optimizer.param_groups
    if (regrouped := optimizer._groups_for_loading(groups)) is live_groups:
        return _read(optimizer, state_dict, groups)
    optimizer.param_groups = regrouped
    try:
        pending = _read(optimizer, state_dict, groups)
    finally:
        optimizer.param_groups = live_groups
    pending.warnings.append(_OTHER_GROUPS_WARNING)
    return pending


def _read(optimizer: "Optimizer", state_dict: Mapping[str, Any], groups: list[Group]) -> _PendingLoad:
    """Match a state dict and its `groups` to the parameters, check it and copy it. Nothing is changed."""
    pending = _PendingLoad(defaultdict(dict), [], set(), {}, [])
    unclaimed = _by_text_of_key(state_dict["state"])

    state_by_param: dict[Tensor, Any] = {}
    position, matches = 0, saved_groups.match(optimizer.param_groups, groups)
    for index, (live, (saved, keys)) in enumerate(zip(optimizer.param_groups, matches)):
        states = [unclaimed.pop(str(key), (None, None))[1] for key in keys]
        try:
            kind, saved_kind = optimizer._kind_of_group(live), optimizer._kind_of_group(saved)
            if kind is not saved_kind:
                raise ValueError(
                    f"it was saved as a group of {saved_kind.name}, but is now one of {kind.name}"
                )
            saved, states = optimizer._read_saved_group(saved, states, live)
            loaded = saved_groups.read(optimizer, index, saved)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"cannot load parameter group {index}: {error}") from None
        pending.groups.append(loaded.group)
        pending.adopted.update((index, key) for key in loaded.adopted_keys)
        pending.warnings.extend(loaded.warnings)
        _read_states(optimizer, index, position, saved, states, pending)
        state_by_param |= zip(live["params"], states)
        position += len(live["params"])

    groups_as_saved = [saved for saved, _ in matches]
    is_from_a_file = any(map(distributed.is_from_a_file, groups_as_saved, optimizer.param_groups))
    if is_from_a_file and not optimizer._runtime_state.has_real_state:
        _check_for_partly_loaded_copy(optimizer, state_by_param, pending)
    _drop_stale_ema(optimizer._runtime_state, groups_as_saved, is_from_a_file, pending)

    # As in torch, `state` may have entries that belong to no parameter. But one that looks like a parameter's
    # state shows that the groups are wrong.
    packed_pair = optimizer._group_kind.rule.packed_pair
    telltale_keys = {packed_pair[0] if packed_pair else STEP.key, PACKED_MOMENTS.key}
    for key, value in unclaimed.values():
        if isinstance(value, Mapping) and value.keys() & telltale_keys:
            raise ValueError(f"loaded state dict has moments under the key {key!r}, which no group lists")
        pending.state[key] = copy.deepcopy(value)
    return pending


def _by_text_of_key(states: Mapping[Any, Any]) -> dict[str, tuple[Any, Any]]:
    """Return each key and state under the key's text.

    JSON turns the keys into strings, but not the lists that refer to them. A distributed load fills the
    tensors under the key 0, but puts a plain number, such as an int `step`, under "0".
    """
    found: dict[str, tuple[Any, Any]] = {}
    for key, state in states.items():
        _, earlier = found.get(str(key), (None, None))
        are_halves = isinstance(earlier, Mapping) and isinstance(state, Mapping)
        found[str(key)] = key, {**earlier, **state} if are_halves else state
    return found


def _read_states(
    optimizer: "Optimizer",
    index: int,
    first_position: int,
    saved_group: Group,
    states: list[Any],
    pending: _PendingLoad,
) -> None:
    """Add the states of group `index` to `pending`. `states` has None for a parameter that has none."""
    runtime, group, live_group = (
        optimizer._runtime_state,
        pending.groups[index],
        optimizer.param_groups[index],
    )
    kind, group_options = optimizer._kind_of_group(live_group), optimizer._options_for_group(group)
    packed_pair = kind.rule.packed_pair
    is_from_a_file = distributed.is_from_a_file(saved_group, live_group)
    unloaded = runtime.saved_versions.unloaded_keys(states, packed_pair) if is_from_a_file else repeat(set())
    for position, (param, state, keys) in enumerate(zip(group["params"], states, unloaded), first_position):
        if state is None:
            continue
        live = optimizer.state.get(param, {})
        try:
            if keys:
                state = _without_unloaded_entries(runtime, state, keys, packed_pair)
            if isinstance(state, Mapping):
                state = _without_stray_moments(runtime, state, packed_pair, pending)
                _preserve_dtype(runtime, param, state, live, packed_pair, pending)
            options = conform.with_preserved_dtype(group_options, param, pending.preserved_dtypes)
            state = saved_state.read(kind.name, param, state, live, options, group)
            pending.state[param] = optimizer._finish_loaded_state(state, param)
        except (TypeError, ValueError) as error:
            name = describe(optimizer.param_groups, position)
            raise ValueError(f"cannot load the state of {name}: {error}") from None


def _without_unloaded_entries(
    runtime: RuntimeState, state: Mapping[str, Any], unloaded_keys: set[str], packed_pair: tuple[str, ...]
) -> Mapping[str, Any]:
    """Drop the masters and the EMA that a distributed load has not filled. Refuse unfilled moments."""
    if unloaded_keys & {*packed_pair[:1], PACKED_MOMENTS.key}:
        raise ValueError(distributed.MOMENTS_NOT_LOADED)
    # If `step` was not filled in place either, a user may have put a trained optimizer's EMA into another
    # state dict on purpose.
    if runtime.has_real_state and not runtime.saved_versions.was_written(state.get(STEP.key)):
        return state
    dropped_keys = {key for key in unloaded_keys & SLOTS.keys() if SLOTS[key].is_disposable}
    return {key: value for key, value in state.items() if key not in dropped_keys}


def _without_stray_moments(
    runtime: RuntimeState, state: Mapping[str, Any], packed_pair: tuple[str, ...], pending: _PendingLoad
) -> Mapping[str, Any]:
    """Drop ordinary moments that a file has beside packed ones.

    Release 0.2.0 saved such moments if a user had assigned them, although no step used them. If the packed
    moments are this optimizer's own, the user has edited its state dict, and the ordinary ones are kept.
    """
    if not has_both_forms(state, packed_pair):
        return state
    if runtime.saved_versions.was_written(state[PACKED_MOMENTS.key]) is not None:
        return state
    pending.warn_once(_STRAY_MOMENTS_WARNING)
    return {key: value for key, value in state.items() if key not in packed_pair}


def _preserve_dtype(
    runtime: RuntimeState,
    param: Tensor,
    saved: Mapping[str, Any],
    live: State,
    packed_pair: tuple[str, ...],
    pending: _PendingLoad,
) -> None:
    """Record the dtype of the saved moments, if `torch.optim.preserve_state_dtype_on_load()` asks for it."""
    moments = [*map(saved.get, packed_pair)]
    dtypes = [
        moment.dtype for moment in moments if isinstance(moment, Tensor) and moment.dtype in _MOMENT_DTYPES
    ]
    if len(dtypes) < 2:
        return
    if not _torch.preserves_state_dtype():
        # Accelerate loads an optimizer's own state back into it, which must change nothing.
        if param in runtime.preserved_dtypes and moments[0] is live.get(packed_pair[0]):
            pending.preserved_dtypes[param] = runtime.preserved_dtypes[param]
        return
    dtype = torch.promote_types(*dtypes)
    if dtype == torch.float16:
        pending.warn_once(_FLOAT16_WARNING)
        dtype = torch.float32
    pending.preserved_dtypes[param] = param.dtype, dtype


def _check_for_partly_loaded_copy(
    optimizer: "Optimizer", state_by_param: dict[Tensor, Any], pending: _PendingLoad
) -> None:
    """Refuse moments, and drop an EMA, that a distributed load has not filled in a copy of the state dict."""
    live_and_saved = [
        (live, state_by_param[param])
        for param, live in optimizer.state.items()
        if live and param in state_by_param
    ]
    unloaded_keys = distributed.unloaded_keys_in_copy(live_and_saved)
    if unloaded_keys - {WEIGHT_EMA.key}:
        raise ValueError(f"cannot load the state of any parameter: {distributed.MOMENTS_NOT_LOADED}")
    if unloaded_keys:
        for state in pending.state.values():
            state.pop(WEIGHT_EMA.key, None)


def _drop_stale_ema(
    runtime: RuntimeState, groups_as_saved: list[Group], is_from_a_file: bool, pending: _PendingLoad
) -> None:
    """Drop an EMA that another optimizer has carried along without updating it. The next step restarts it."""
    ema_steps = next(filter(None, map(group_metadata.saved_ema_steps, groups_as_saved)), None)
    # A distributed load leaves this optimizer's own `ema_steps` beside the file's step counts.
    if not ema_steps or (is_from_a_file and ema_steps is runtime.saved_versions.ema_steps):
        return
    if group_metadata.ema_has_missed_steps(ema_steps, pending.state.values()):
        pending.warnings.append(_STALE_EMA_WARNING)
        for state in pending.state.values():
            state.pop(WEIGHT_EMA.key, None)
