"""Saving and loading a state dict. A load reads and checks all of it before it changes the optimizer.

This module sees to the groups. `state/` has what is done to each parameter's state.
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
from adamite.engine.checks import check_options
from adamite.engine.examine import predict_route
from adamite.engine.listing import describe, listings
from adamite.kernels import offload
from adamite.kernels.batch import State
from adamite.maths.formats.master_bits import is_left_over_master
from adamite.maths.formats.slots import PACKED_MOMENTS, SLOTS, STEP, WEIGHT_EMA, has_both_forms
from adamite.maths.modifiers import CLIPPING, PEAK_LR
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.purity import is_built_in
from adamite.optimizers import arguments, safeguard_settings, values
from adamite.state import conform, group_metadata, legacy, matching, partial_loads, saved_state
from adamite.state.conform import Preserved, with_preserved_dtype
from adamite.state.gathering import gatherable
from adamite.state.partial_loads import Handout

if TYPE_CHECKING:
    from adamite.optimizers.base import Optimizer

_MOMENT_DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16
_FLOAT16_WARNING = "float16 moments would underflow, so they are loaded as float32 despite the dtype policy"
_STRAY_WARNING = (
    "the checkpoint has exp_avg or exp_avg_sq beside packed_moments, and only the packed ones are loaded. To "
    "replace a moment, assign it in optimizer.state after the load"
)
_FLAG_CHECKS = values.flag, values.optional_flag


class Loaded(NamedTuple):
    state: defaultdict[Any, Any]
    groups: list[Group]
    # Live tensor hyperparameters, which schedulers and captured graphs hold on to, and their new values.
    refills: list[tuple[Tensor, float]]
    # The (group index, key) of each state option that came from the file.
    adopted: set[tuple[int, str]]
    preserved: Preserved
    warnings: list[str]

    @property
    def has_left_over_masters(self) -> bool:
        states = [(param, state) for param, state in self.state.items() if isinstance(param, Tensor)]
        return any(is_left_over_master(SLOTS[key], p) for p, x in states for key in x.keys() & SLOTS.keys())


def save(optimizer: "Optimizer") -> dict[str, Any]:
    runtime = optimizer._runtime_state
    prepare_to_copy_state(optimizer, "state_dict()")
    optimizer._complete_groups(optimizer.param_groups)
    for _, _, group, param, state in listings(optimizer.param_groups, optimizer.state):
        if state and not is_lazy(param):
            conform.add_what_torch_expects(param, state, optimizer._options_for_group(group), group)
    note = group_metadata.of_averages(optimizer.state.values()) if runtime.is_trained else None
    state_dict = torch.optim.Optimizer.state_dict(optimizer)
    for group in state_dict.get("param_groups", ()):
        for key in optimizer._unsaved:
            group.pop(key, None)
        group.update(arguments.without_numpy(group))
        group_metadata.write(group, note)
    if "state" in state_dict:
        state_dict["state"] = {key: gatherable(state) for key, state in state_dict["state"].items()}
        runtime.saved_versions = Handout(state_dict["state"].values(), note)
    return state_dict


def load(optimizer: "Optimizer", state_dict: dict[str, Any]) -> None:
    prepare_to_copy_state(optimizer, "load_state_dict()")
    if not isinstance(state_dict, Mapping):
        raise ValueError(f"a state dict must be a dict, not a {type(state_dict).__name__}")
    state_dict = dict(state_dict)
    for pre_hook in _torch.load_pre_hooks(optimizer):
        adapted = pre_hook(optimizer, state_dict)
        state_dict = state_dict if adapted is None else adapted

    learn_slots(optimizer, optimizer.param_groups)
    loaded = _read(state_dict, optimizer)
    for message in loaded.warnings:
        # The level skips `load_state_dict` and the two frames of `outside_dynamo`, to reach the user's call.
        warnings.warn(message, stacklevel=5)
    with torch.no_grad():
        for tensor, value in loaded.refills:
            tensor.fill_(value)
    ours: dict[str, Any] = {"_adopted": loaded.adopted, "_preserved": loaded.preserved}
    ours["_is_trained"] = any(map(group_metadata.in_group, state_dict["param_groups"]))
    optimizer.__setstate__({"state": loaded.state, "param_groups": loaded.groups, **ours})
    # An old Param might match the new addresses by chance, and the step would then overlook these masters.
    if loaded.has_left_over_masters:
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
    """Tell a user's rule of the entries that a run began with, which its saved groups may not ask for."""
    if not is_built_in(optimizer.first_state):
        for group in groups:
            for param in filterfalse(is_lazy, group["params"]):
                optimizer._kind_of_group(group).rule.first_state.predict(param, group)


def refuse_another_algorithm(optimizer: "Optimizer", saved: Group, states: list[Any], live: Group) -> None:
    """Refuse a saved group that has both a setting and a state entry which this algorithm lacks.

    Either alone could be the user's own.
    """
    foreign_keys = (saved.keys() & arguments.OPTIONS.keys()) - live.keys() - arguments.IN_EVERY_CLASS.keys()
    if not foreign_keys:
        return
    options = optimizer._options_for_group(live)
    for param, state in zip(live["params"], states):
        if isinstance(state, Mapping) and not is_lazy(param):
            slots = options.slots(param, live | saved, state)
            known = {*SLOTS, *options.rule.packed_pair, *(slot.key for slot in slots)}
            if extra := [key for key, x in state.items() if key not in known and isinstance(x, Tensor)]:
                name = optimizer._kind_of_group(live).name
                raise ValueError(
                    f"it has {min(foreign_keys)!r} and the state {extra[0]!r}, so {name} did not save it"
                )


def _prepare_for_capture(optimizer: "Optimizer") -> None:
    """Try each kernel now. A loaded optimizer may be captured at once, and a capture allows no trial."""
    safeguard_settings.place_skip_count(optimizer)
    for group in optimizer.param_groups:
        if (options := optimizer._options_for_group(group)).capturable:
            one_of_each = {(p.device, p.dtype): p for p in group["params"] if optimizer.state.get(p)}
            for param in one_of_each.values():
                predict_route(param, optimizer.state[param], options, group)


def _read(state_dict: Mapping[str, Any], optimizer: "Optimizer") -> Loaded:
    """Match a state dict to the parameters, check it and copy it. Nothing live is touched here."""
    for key in ("state", "param_groups"):
        if key not in state_dict:
            raise ValueError(f"loaded state dict has no {key!r} entry; its keys are {list(state_dict)}")
    if not isinstance(state_dict["state"], Mapping):
        raise ValueError(f"the 'state' of the loaded state dict is {state_dict['state']!r}, not a dict")
    loaded = Loaded(defaultdict(dict), [], [], set(), {}, [])
    # JSON turns the keys of `state` into strings, but not the lists that refer to them.
    unclaimed = {str(key): (key, value) for key, value in state_dict["state"].items()}

    saved_states: dict[Tensor, Any] = {}
    position, matches = 0, matching.match(optimizer.param_groups, state_dict["param_groups"])
    for index, (live, (saved, keys)) in enumerate(zip(optimizer.param_groups, matches)):
        found = [unclaimed.pop(str(key), (None, None))[1] for key in keys]
        try:
            if (kind := optimizer._kind_of_group(live)) is not (other := optimizer._kind_of_group(saved)):
                raise ValueError(f"it was saved as a group of {other.name}, but is now one of {kind.name}")
            saved, found = optimizer._read_saved_group(saved, found, live)
            group = _read_group(optimizer, index, saved, loaded)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"cannot load parameter group {index}: {error}") from None
        loaded.groups.append(group)
        _read_states(optimizer, position, saved, found, loaded)
        saved_states |= zip(live["params"], found)
        position += len(live["params"])
    _check_as_a_whole(optimizer, [saved for saved, _ in matches], saved_states, loaded)

    for key, value in unclaimed.values():
        if isinstance(value, Mapping) and value.keys() & {
            (*optimizer._group_kind.rule.packed_pair, STEP.key)[0],
            PACKED_MOMENTS.key,
        }:
            raise ValueError(f"loaded state dict has moments under the key {key!r}, which no group lists")
        loaded.state[key] = copy.deepcopy(value)
    _keep_live_tensors(optimizer, loaded)
    return loaded


def _read_states(
    optimizer: "Optimizer",
    first: int,
    saved: Group,
    found: list[Any],
    loaded: Loaded,
) -> None:
    """`found` has the saved state, or None, of each parameter in the last of the loaded groups."""
    group, live = loaded.groups[-1], optimizer.param_groups[len(loaded.groups) - 1]
    runtime, kind, options = (
        optimizer._runtime_state,
        optimizer._kind_of_group(live),
        optimizer._options_for_group(group),
    )
    handout, pair = runtime.saved_versions, kind.rule.packed_pair
    passed_over = (
        handout.passed_over(found, pair) if partial_loads.is_from_a_file(saved, live) else repeat(set())
    )
    for position, (param, state, keys) in enumerate(zip(group["params"], found, passed_over), first):
        if state is None:
            continue
        owned = optimizer.state.get(param, {})
        try:
            if keys & {*pair[:1], PACKED_MOMENTS.key}:
                raise ValueError(partial_loads.MOMENTS_LEFT_OUT)
            # Beside a step count from elsewhere, a user may have put a trained average there on purpose.
            if keys and (handout.was_written(state.get(STEP.key)) or not runtime.is_trained):
                state = {
                    key: x
                    for key, x in state.items()
                    if not (key in keys & SLOTS.keys() and SLOTS[key].is_disposable)
                }
            state = _without_stray_moments(state, pair, handout, loaded)
            _preserve_dtype(param, pair, state, owned, runtime.preserved_dtypes, loaded)
            own_options = with_preserved_dtype(options, param, loaded.preserved)
            state = saved_state.read(kind.name, param, state, owned, own_options, group)
            loaded.state[param] = optimizer._finish_loaded_state(state, param)
        except (TypeError, ValueError) as error:
            name = describe(optimizer.param_groups, position)
            raise ValueError(f"cannot load the state of {name}: {error}") from None


def _without_stray_moments(state: Any, pair: tuple[str, ...], handout: Handout, loaded: Loaded) -> Any:
    """Release 0.2.0 saved ordinary moments that a user had put beside packed ones, and that no step used.

    Beside the optimizer's own packed moments they are an edit, and count.
    """
    if not (isinstance(state, Mapping) and has_both_forms(state, pair)):
        return state
    if handout.was_written(state[PACKED_MOMENTS.key]) is not None:
        return state
    if _STRAY_WARNING not in loaded.warnings:
        loaded.warnings.append(_STRAY_WARNING)
    return {key: value for key, value in state.items() if key not in pair}


def _check_as_a_whole(
    optimizer: "Optimizer", saved: list[Group], states: dict[Tensor, Any], loaded: Loaded
) -> None:
    """Refuse moments that were never loaded, and restart averages that were not or are stale."""
    runtime = optimizer._runtime_state
    is_from_a_file = any(map(partial_loads.is_from_a_file, saved, optimizer.param_groups))
    if is_from_a_file and not runtime.is_trained:
        pairs = [(live, states[p]) for p, live in optimizer.state.items() if live and p in states]
        left_out = partial_loads.left_out_of_copies(pairs)
        if left_out - {WEIGHT_EMA.key}:
            raise ValueError(f"cannot load the state of any parameter: {partial_loads.MOMENTS_LEFT_OUT}")
        for param in states if left_out else ():
            loaded.state.get(param, {}).pop(WEIGHT_EMA.key, None)

    note = next(filter(None, map(group_metadata.in_group, saved)), None)
    # A distributed load hands the optimizer's own note back, beside the file's step counts.
    is_own = is_from_a_file and note is runtime.saved_versions.note
    if (
        note
        and not is_own
        and group_metadata.have_missed_steps(note, group_metadata.of_averages(loaded.state.values()))
    ):
        loaded.warnings.append(
            "the checkpoint's average of the weights has missed steps, made by an optimizer that does not "
            "keep it, so it restarts from the weights"
        )
        for state in loaded.state.values():
            state.pop(WEIGHT_EMA.key, None)


def _preserve_dtype(
    param: Tensor, pair: tuple[str, ...], saved: Any, owned: State, so_far: Preserved, loaded: Loaded
) -> None:
    moments = [*map(saved.get, pair)] if isinstance(saved, Mapping) else []
    dtypes = [x.dtype for x in moments if isinstance(x, Tensor) and x.dtype in _MOMENT_DTYPES]
    if len(dtypes) < 2:
        return
    if not _torch.preserves_state_dtype():
        # Accelerate loads an optimizer's own state back into it, which must change nothing.
        if param in so_far and moments[0] is owned.get(pair[0]):
            loaded.preserved[param] = so_far[param]
        return
    dtype = torch.promote_types(*dtypes)
    if dtype == torch.float16 and _FLOAT16_WARNING not in loaded.warnings:
        loaded.warnings.append(_FLOAT16_WARNING)
    loaded.preserved[param] = param.dtype, torch.float32 if dtype == torch.float16 else dtype


def _read_group(
    optimizer: "Optimizer",
    index: int,
    saved: Group,
    loaded: Loaded,
) -> Group:
    live, adopted = optimizer.param_groups[index], optimizer._adopted
    name, _, keys = optimizer._kind_of_group(live)
    checks = optimizer._checks_for_group(live, for_checkpoint=True)
    saved = group_metadata.removed(saved)
    saved |= {key: legacy.as_flag(saved[key]) for key in saved if checks.get(key) in _FLAG_CHECKS}
    group = legacy.migrate_group(
        {key: saved_state.copied(value) for key, value in saved.items()}, keys, arguments.DEFAULTS
    )
    if missing := [key for key in keys if key not in group]:
        raise ValueError(f"it has no {missing[0]!r} entry, so {name} did not save it")
    group = arguments.checked(group, checks)

    group["params"] = live["params"]
    if "param_names" in live:
        group.setdefault("param_names", live["param_names"])
    kept = list(arguments.NOT_LOADED)
    for key in optimizer._keys_saved_while_set():
        is_saved = arguments.is_set(key, group.get(key), checks)
        if (key in live or key in optimizer.defaults) and (index, key) not in adopted:
            if not (is_saved and key in ("ema_decay", CLIPPING)):
                kept.append(key)
        elif is_saved:
            loaded.adopted.add((index, key))
    for key in kept:
        group.pop(key, None)
    group |= {key: live[key] for key in kept if key in live}
    arguments.drop_unused_options(group, optimizer._keys_saved_while_set(), checks)
    if PEAK_LR in live:
        group.setdefault(PEAK_LR, live[PEAK_LR])

    group |= optimizer._fixed_settings
    optimizer._complete_groups([group])
    optimizer._check_groups([group])
    loaded.warnings.extend(optimizer._warnings_for_loaded_group(index, saved, group, live))
    check_options(optimizer._options_for_group(group))
    return group


def _keep_live_tensors(optimizer: "Optimizer", loaded: Loaded) -> None:
    """Where a live hyperparameter is a tensor that can be refilled, keep it and note its new value."""
    refills: dict[int, tuple[Tensor, float]] = {}

    def kept(live: Any, saved: Any) -> Any:
        if type(live) in (tuple, list) and type(saved) in (tuple, list) and len(live) == len(saved):
            return type(saved)(map(kept, live, saved))
        is_number = isinstance(live, Tensor) and live.numel() == 1 and live.is_floating_point()
        if not is_number or live.is_inference() or saved is None:
            return saved
        # The first group to share a tensor keeps it; one that needs another value gets its own.
        _, value = refills.setdefault(id(live), (live, float(saved)))
        return live if value == float(saved) else torch.full_like(live, float(saved))

    for live, group in zip(optimizer.param_groups, loaded.groups):
        for key in live.keys() & group.keys() & {*optimizer._kind_of_group(live).keys, "ema_decay", PEAK_LR}:
            group[key] = kept(live[key], group[key])
    loaded.refills.extend(refills.values())
