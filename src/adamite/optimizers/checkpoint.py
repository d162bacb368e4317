"""Reading a state dict: match it to the parameters, check it, copy it. Nothing live is touched here."""

import copy
from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from adamite import _torch, engine
from adamite.engine import shards
from adamite.kernels.batch import State
from adamite.maths.coefficients import NUMBERS
from adamite.maths.slots import EXP_AVG, EXP_AVG_SQ, SLOTS, STEP, WEIGHT_EMA, first_moment_in
from adamite.optimizers import arguments, masters, matching, migration, saved_state, values
from adamite.optimizers.arguments import Group
from adamite.optimizers.schema import Schema, describe
from adamite.optimizers.state import Preserved, with_preserved_dtype

_MOMENT_DTYPES = torch.float64, torch.float32, torch.bfloat16, torch.float16
_FLOAT16_WARNING = "float16 moments would underflow, so they are loaded as float32 despite the dtype policy"
_FLAG_CHECKS = values.flag, values.optional_flag
# Settings with which timm's AdamW and NAdamW compute something else than torch's.
_TIMM_ONLY = "caution", "corrected_weight_decay", "clipping_threshold"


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
        return any(masters.is_left_over(SLOTS[key], p) for p, x in states for key in x.keys() & SLOTS.keys())


def read(
    state_dict: Mapping[str, Any],
    optimizer: Optimizer,
    schema: Schema,
    adopted: Set[tuple[int, str]],
    preserved: Preserved,
) -> Loaded:
    """`adopted` and `preserved` are what the optimizer's last load left in `Loaded`."""
    for key in ("state", "param_groups"):
        if key not in state_dict:
            raise ValueError(f"loaded state dict has no {key!r} entry; its keys are {list(state_dict)}")
    if not isinstance(state_dict["state"], Mapping):
        raise ValueError(f"the 'state' of the loaded state dict is {state_dict['state']!r}, not a dict")
    loaded = Loaded(defaultdict(dict), [], [], set(), {}, [])
    # JSON turns the keys of `state` into strings, but not the lists that refer to them.
    unclaimed = {str(key): (key, value) for key, value in state_dict["state"].items()}

    position, matches = 0, matching.match(optimizer.param_groups, state_dict["param_groups"])
    for index, (live, (saved, keys)) in enumerate(zip(optimizer.param_groups, matches)):
        try:
            group = _read_group(optimizer, schema, adopted, index, saved, loaded)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"cannot load parameter group {index}: {error}") from None
        loaded.groups.append(group)
        options = schema.options(group)
        for param, saved_key in zip(live["params"], keys):
            _, found = unclaimed.pop(str(saved_key), (None, None))
            try:
                if found is not None:
                    owned = optimizer.state.get(param, {})
                    _preserve_dtype(param, found, owned, preserved, loaded)
                    own_options = with_preserved_dtype(options, param, loaded.preserved)
                    loaded.state[param] = saved_state.read(schema, param, found, owned, own_options)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"cannot load the state of {describe(optimizer.param_groups, position)}: {error}"
                ) from None
            position += 1
        _drop_blank_averages([loaded.state[param] for param in live["params"] if param in loaded.state])

    for key, value in unclaimed.values():
        if isinstance(value, Mapping) and first_moment_in(value) is not None:
            raise ValueError(f"loaded state dict has moments under the key {key!r}, which no group lists")
        loaded.state[key] = copy.deepcopy(value)
    if _moments_were_left_out(loaded.state, optimizer.state):
        loaded.warnings.append(
            "the checkpoint has made steps, but its moments are all zero. Under allow_partial_load, a "
            "distributed checkpoint loses them if only one side has state_dtype='packed': load it with the "
            "state_dtype that saved it, and then change that in each group"
        )
    _keep_live_tensors(optimizer.param_groups, loaded)
    return loaded


def _preserve_dtype(param: Tensor, saved: Any, owned: State, so_far: Preserved, loaded: Loaded) -> None:
    moments = [saved.get(slot.key) for slot in (EXP_AVG, EXP_AVG_SQ)] if isinstance(saved, Mapping) else []
    dtypes = [x.dtype for x in moments if isinstance(x, Tensor) and x.dtype in _MOMENT_DTYPES]
    if len(dtypes) < 2:
        return
    if not _torch.preserves_state_dtype():
        # Accelerate loads an optimizer's own state back into it, which must change nothing.
        if param in so_far and moments[0] is owned.get(EXP_AVG.key):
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
    matching.check_algorithm(saved, live, keys, schema.name)
    checks = schema.checks(for_checkpoint=True)
    saved = saved | {key: _as_flag(saved[key]) for key in saved if checks.get(key) in _FLAG_CHECKS}
    group = migration.migrate_group({key: saved_state.copied(value) for key, value in saved.items()}, keys)
    if missing := [key for key in keys if key not in group]:
        raise ValueError(f"it has no {missing[0]!r} entry, so {schema.name} did not save it")
    group = arguments.checked(group, checks)

    group["params"] = live["params"]
    if "param_names" in live:
        group.setdefault("param_names", live["param_names"])
    kept = list(arguments.NOT_LOADED)
    for key in arguments.SAVED_WHILE_ON:
        is_saved = arguments.is_on(group.get(key))
        if (key in live or key in optimizer.defaults) and (index, key) not in adopted:
            if not (is_saved and key in NUMBERS):
                kept.append(key)
        elif is_saved:
            loaded.adopted.add((index, key))
    for key in kept:
        group.pop(key, None)
    group |= {key: live[key] for key in kept if key in live}
    arguments.drop_unused_options(group)

    kinds = {live.get("decoupled_weight_decay"), saved.get("decoupled_weight_decay")}
    group |= schema.fixed
    decoupled = group.get("decoupled_weight_decay")
    if group.get("weight_decay") and decoupled is not None and (not decoupled) in kinds:
        old, new = ("L2", "decoupled") if decoupled else ("decoupled", "L2")
        loaded.warnings.append(
            f"loading changes the weight decay of parameter group {index} from {old} to {new} "
            f"(decoupled_weight_decay={decoupled}): the checkpoint and the optimizer disagree"
        )
    for key in _TIMM_ONLY:
        # A subclass that implements one of these settings has it in `defaults`, and needs no warning.
        if _as_flag(group.get(key)) not in (None, False) and key not in optimizer.defaults:
            loaded.warnings.append(
                f"parameter group {index} was trained with timm's {key}={group[key]}, which Adamite does "
                f"not implement: training goes on without it. To accept that, delete {key!r} from the group"
            )
    engine.check_options(schema.options(group))
    return group


def _as_flag(value: Any) -> Any:
    """A framework may have turned every number in a file into a tensor or an array."""
    if isinstance(value, Tensor | np.ndarray) and value.shape in ((), (1,)):
        return bool(value) if value.item() in (0, 1) else value.item()
    return value


def _moments_were_left_out(loaded: Mapping[Any, Any], live: Mapping[Any, Any]) -> bool:
    """torch.distributed.checkpoint makes one step with zero gradients, and then fills the live tensors."""
    has_stepped = False
    for param, state in loaded.items():
        if isinstance(param, Tensor) and (moment := first_moment_in(state)) is not None:
            part = shards.local(moment)
            is_readable = type(part) is Tensor and not part.is_meta
            if moment is not first_moment_in(live.get(param, {})) or not is_readable or part.any():
                return False
            has_stepped |= part.numel() > 0 and bool(state[STEP.key] > 1)
    return has_stepped


def _drop_blank_averages(states: list[State]) -> None:
    """torch.distributed.checkpoint fills the tensors that `init_state` made. If the file has no averages,
    those are still zero although the counts have moved. Without them, the next step starts from the weights.

    A whole group is judged at once, so that all ranks agree although some have empty shards.
    """
    averaged = [state for state in states if WEIGHT_EMA.key in state]
    parts = [shards.local(state[WEIGHT_EMA.key]) for state in averaged]
    if any(part.is_meta or part.any() for part in parts) or not any(map(Tensor.numel, parts)):
        return
    for state in averaged:
        if state[STEP.key] > 0:
            del state[WEIGHT_EMA.key]


def _keep_live_tensors(live_groups: list[Group], loaded: Loaded) -> None:
    """Where a live hyperparameter is a tensor that can be refilled, keep it and note its new value."""
    refills: dict[int, tuple[Tensor, float]] = {}

    def kept(live: Any, saved: Any) -> Any:
        if not isinstance(live, Tensor) or not live.is_floating_point() or live.is_inference():
            return saved
        # The first group to share a tensor keeps it; one that needs another value gets its own.
        _, value = refills.setdefault(id(live), (live, float(saved)))
        return live if value == float(saved) else torch.full_like(live, float(saved))

    for live, group in zip(live_groups, loaded.groups):
        for key in live.keys() & group.keys() & arguments.OPTIONS.keys() & set(NUMBERS):
            group[key] = kept(live[key], group[key])
        if "betas" in live:
            group["betas"] = tuple(map(kept, live["betas"], group["betas"]))
    loaded.refills.extend(refills.values())
