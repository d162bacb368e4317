"""Reading a state dict: match it to the parameters, check it, copy it. Nothing live is touched here."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Set
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from adamite import _torch
from adamite.engine.checks import check_options
from adamite.engine.listing import describe
from adamite.kernels.batch import State
from adamite.maths.formats.slots import (
    PACKED_MOMENTS,
    SLOTS,
    STEP,
    WEIGHT_EMA,
    has_both_forms,
    is_left_over_master,
)
from adamite.maths.modifiers import CLIPPING, PEAK_LR
from adamite.optimizers import arguments, values
from adamite.optimizers.arguments import Group
from adamite.optimizers.schema import Schema
from adamite.optimizers.stepping import Stepper
from adamite.state import group_metadata, legacy, matching, partial_loads, saved_state
from adamite.state.conform import Preserved, with_preserved_dtype
from adamite.state.partial_loads import Handout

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


def read(
    state_dict: Mapping[str, Any],
    optimizer: Optimizer,
    schema: Schema,
    adopted: Set[tuple[int, str]],
    stepper: Stepper,
) -> Loaded:
    """`adopted` is what the optimizer's last load left in `Loaded`."""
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
            if (own := schema.of(live)) is not (other := schema.of(saved)):
                raise ValueError(f"it was saved as a group of {other.name}, but is now one of {own.name}")
            saved, found = own.translated(saved, found)
            own.check_saved(saved, found, live)
            group = _read_group(optimizer, own, adopted, index, saved, loaded)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"cannot load parameter group {index}: {error}") from None
        loaded.groups.append(group)
        _read_states(optimizer, own, stepper, position, saved, found, loaded)
        saved_states |= zip(live["params"], found)
        position += len(live["params"])
    _check_as_a_whole(optimizer, stepper, [saved for saved, _ in matches], saved_states, loaded)

    for key, value in unclaimed.values():
        if isinstance(value, Mapping) and value.keys() & {
            (*schema.rule.packed_pair, STEP.key)[0],
            PACKED_MOMENTS.key,
        }:
            raise ValueError(f"loaded state dict has moments under the key {key!r}, which no group lists")
        loaded.state[key] = copy.deepcopy(value)
    _keep_live_tensors(optimizer.param_groups, schema, loaded)
    return loaded


def _read_states(
    optimizer: Optimizer,
    schema: Schema,
    stepper: Stepper,
    first: int,
    saved: Group,
    found: list[Any],
    loaded: Loaded,
) -> None:
    """`found` has the saved state, or None, of each parameter in the last of the loaded groups."""
    group, live = loaded.groups[-1], optimizer.param_groups[len(loaded.groups) - 1]
    handout, options = stepper.handout, schema.options(group)
    pair = schema.rule.packed_pair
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
            if keys and (handout.was_written(state.get(STEP.key)) or not stepper.is_trained):
                state = {
                    key: x
                    for key, x in state.items()
                    if not (key in keys & SLOTS.keys() and SLOTS[key].is_disposable)
                }
            state = _without_stray_moments(state, pair, handout, loaded)
            _preserve_dtype(param, pair, state, owned, stepper.preserved, loaded)
            own_options = with_preserved_dtype(options, param, loaded.preserved)
            loaded.state[param] = saved_state.read(schema, param, state, owned, own_options, group)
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
    optimizer: Optimizer, stepper: Stepper, saved: list[Group], states: dict[Tensor, Any], loaded: Loaded
) -> None:
    """Refuse moments that were never loaded, and restart averages that were not or are stale."""
    is_from_a_file = any(map(partial_loads.is_from_a_file, saved, optimizer.param_groups))
    if is_from_a_file and not stepper.is_trained:
        pairs = [(live, states[p]) for p, live in optimizer.state.items() if live and p in states]
        left_out = partial_loads.left_out_of_copies(pairs)
        if left_out - {WEIGHT_EMA.key}:
            raise ValueError(f"cannot load the state of any parameter: {partial_loads.MOMENTS_LEFT_OUT}")
        for param in states if left_out else ():
            loaded.state.get(param, {}).pop(WEIGHT_EMA.key, None)

    note = next(filter(None, map(group_metadata.in_group, saved)), None)
    # A distributed load hands the optimizer's own note back, beside the file's step counts.
    is_own = is_from_a_file and note is stepper.handout.note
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
    optimizer: Optimizer,
    schema: Schema,
    adopted: Set[tuple[int, str]],
    index: int,
    saved: Group,
    loaded: Loaded,
) -> Group:
    live, keys = optimizer.param_groups[index], schema.group_keys
    checks = schema.checks(for_checkpoint=True)
    saved = group_metadata.removed(saved)
    saved |= {key: legacy.as_flag(saved[key]) for key in saved if checks.get(key) in _FLAG_CHECKS}
    group = legacy.migrate_group({key: saved_state.copied(value) for key, value in saved.items()}, keys)
    if missing := [key for key in keys if key not in group]:
        raise ValueError(f"it has no {missing[0]!r} entry, so {schema.name} did not save it")
    group = arguments.checked(group, checks)

    group["params"] = live["params"]
    if "param_names" in live:
        group.setdefault("param_names", live["param_names"])
    kept = list(arguments.NOT_LOADED)
    for key in schema.saved_while_set:
        is_saved = arguments.is_set(key, group.get(key), checks)
        if (key in live or key in optimizer.defaults) and (index, key) not in adopted:
            if not (is_saved and key in ("ema_decay", CLIPPING)):
                kept.append(key)
        elif is_saved:
            loaded.adopted.add((index, key))
    for key in kept:
        group.pop(key, None)
    group |= {key: live[key] for key in kept if key in live}
    arguments.drop_unused_options(group, schema.saved_while_set, checks)
    if PEAK_LR in live:
        group.setdefault(PEAK_LR, live[PEAK_LR])

    group |= schema.fixed
    schema.complete_settings([group])
    schema.check_groups([group])
    loaded.warnings.extend(schema.warnings_for(index, saved, group, live))
    check_options(schema.options(group))
    return group


def _keep_live_tensors(live_groups: list[Group], schema: Schema, loaded: Loaded) -> None:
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

    for live, group in zip(live_groups, loaded.groups):
        for key in live.keys() & group.keys() & {*schema.of(live).group_keys, "ema_decay", PEAK_LR}:
            group[key] = kept(live[key], group[key])
    loaded.refills.extend(refills.values())
