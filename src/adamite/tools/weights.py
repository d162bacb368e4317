"""Exporting and loading a model's weights at the precision that they are trained in.

With `master_weights`, the model has 16 bits of each weight and the optimizer's state has the rest, so both
directions need the model and its optimizers.
"""

import copy
import warnings
from collections.abc import Callable, Container, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from adamite.engine import shards
from adamite.kernels import offload
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import rounding, slots
from adamite.maths.formats.master_bits import master_in
from adamite.maths.formats.slots import Slot
from adamite.optimizers.base import Optimizer, check_model
from adamite.optimizers.early_state import allocate
from adamite.state import masters
from adamite.tools.owners import Optimizers, OwnedParam, ParamOwners, abbreviate


def master_state_dict(model: Module, optimizer: Optimizers, *others: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the model's state dict with each trained 16-bit parameter in float32, master bits included.

    All else is as in `model.state_dict()`: frozen parameters and buffers keep their dtype and share the
    model's memory, tied weights are one tensor, and DTensors stay sharded. A warning names the parameters
    that require a gradient and that no given optimizer holds.

    Args:
        model: The module whose parameters the optimizers train.
        optimizer: One of Adamite's, by itself or as Accelerate, Lightning or `ZeroRedundancyOptimizer` wrap
            it, or a list of all the model's optimizers. With ZeRO, every rank has to make this call.
        *others: Further optimizers, of any class.

    Examples:
        >>> import adamite
        >>> model = torch.nn.Linear(8, 1, dtype=torch.bfloat16)
        >>> optimizer = adamite.AdamW(model.parameters(), master_weights=True)
        >>> master_state_dict(model, optimizer)["weight"].dtype
        torch.float32
    """
    owners = ParamOwners([optimizer, *others], "master_state_dict")
    owners.refuse_while_ema_is_held()
    return state_dict_with(model, owners, has_master, read_weight)


def load_master_state_dict(model: Module, optimizer: Optimizers, state_dict: Mapping[str, Any]) -> None:
    """Load float32 weights into a 16-bit model, and the bits that it has no room for into its masters.

    This is the exact inverse of [`master_state_dict`][adamite.master_state_dict], and also takes any float32
    checkpoint of the model. It works before the first step. If you load the optimizer's own state dict
    too, do that first.

    Args:
        model: The module whose parameters the optimizer trains.
        optimizer: As for `master_state_dict`.
        state_dict: Has the keys of `model.state_dict()`, though one key is enough for tied weights. A
            sharded parameter takes a DTensor, or the full tensor on every rank.

    Raises:
        ValueError: If a key is missing or unexpected, or a value does not fit. Nothing has then changed.
    """
    owners = ParamOwners([optimizer], "load_master_state_dict")
    owners.refuse_while_ema_is_held()
    live, trained = _live_state_dict(model, owners)
    values = _check_state_dict(state_dict, live)

    master_writes: dict[tuple[Optimizer, Tensor], tuple[Slot, Tensor]] = {}
    first_rounded_key = None
    for key, param in live.items():
        if id(param) in trained and masters.is_narrow(param):
            weight = values[key]
            master_slots = [(owned, slot) for owned in trained[id(param)] for slot in _master_slots(owned)]
            for owned, slot in master_slots:
                if owned.optimizer is not None:
                    master_writes[owned.optimizer, param] = slot, weight
                elif slot is slots.MASTER_REMAINDER:
                    # Another rank of ZeRO has the remainder, so this rank has to round as that one does.
                    values[key] = rounding.to_bfloat16(TENSOR_OPS, weight.float(), rounding.TIES_AWAY)
            if not (master_slots or first_rounded_key or _are_equal(weight, weight.to(param.dtype))):
                first_rounded_key = key
        elif isinstance(param, Tensor) and param.requires_grad and param.dtype == torch.bfloat16:
            values[key] = masters.rounded_for_another_optimizer(param, values[key])
    if first_rounded_key:
        warnings.warn(
            f"load_master_state_dict() rounds {first_rounded_key!r} to 16 bits, and any other parameter "
            "whose group does not have master_weights=True",
            stacklevel=2,
        )

    # A parameter that was cast to a wider dtype may still have master bits, which belong to its old weight.
    # `allocate` brings its state up to date before the weight is overwritten.
    widened = [
        (owned.optimizer, owned.param)
        for owned in chain.from_iterable(trained.values())
        if not masters.is_narrow(owned.param) and has_master(owned)
    ]
    without_state = {(owner, param) for owner, param in master_writes if not owner.state.get(param)}
    _allocate_for(owners, {*master_writes, *widened})
    offload.wait_for(tensor for owner, param in master_writes for tensor in owner.state[param].values())
    model.load_state_dict(values)
    for (owner, param), (slot, weight) in master_writes.items():
        masters.write(param, owner.state[param], slot, weight)
        # New state may start from the weights, so all of it but the master is created again below.
        if (owner, param) in without_state:
            owner.state[param] = {slot.key: owner.state[param][slot.key]}
    _allocate_for(owners, without_state)


def _master_slots(owned: OwnedParam) -> list[Slot]:
    """List the master slots that the options call for, whether or not the state has them yet."""
    dtype, options = owned.param.dtype, owned.options.state
    return [slot for slot in slots.ADDED if slot.is_master and slot.is_present(dtype, options)]


def _allocate_for(owners: ParamOwners, wanted: Container[tuple[Optimizer | None, Tensor]]) -> None:
    for owner in owners.optimizers:
        allocate(owner, lambda param: (owner, param) in wanted)  # noqa: B023


def has_master(owned: OwnedParam) -> bool:
    return master_in(owned.state, owned.param, owned.options.state) is not None


def read_weight(owned: OwnedParam) -> Tensor:
    return masters.read(owned.param, owned.state, owned.options)


def state_dict_with(
    model: Module,
    owners: ParamOwners,
    has_value: Callable[[OwnedParam], bool],
    read: Callable[[OwnedParam], Tensor],
) -> dict[str, Any]:
    """Return the model's state dict, with the result of `read` in place of each trained parameter.

    If several optimizers or ranks list a parameter, it is read from one for which `has_value` is true.
    """
    state_dict, trained = _live_state_dict(model, owners)
    owners.warn_of_unowned(model, stacklevel=3)
    in_model = set(map(id, model.parameters()))
    readers = owners.readers(lambda owned: id(owned.param) in in_model and has_value(owned), read)
    values = {id(param): reader() for param, reader in readers.items()}
    values |= {
        param_id: read(param_owners[0])
        for param_id, param_owners in trained.items()
        if param_id not in values
    }
    for key, value in state_dict.items():
        if isinstance(value, Tensor):
            state_dict[key] = values[id(value)] if id(value) in values else value.detach()
    return state_dict


def _live_state_dict(
    model: Module, owners: ParamOwners
) -> tuple[dict[str, Any], dict[int, list[OwnedParam]]]:
    """Return a state dict of the model's own tensors, and the owners of each trained parameter by `id`."""
    check_model(model, owners.params)
    state_dict = model.state_dict(keep_vars=True)
    in_state_dict, trained = set(map(id, state_dict.values())), {}
    for name, param in model.named_parameters():
        if is_lazy(param):
            raise ValueError(f"parameter {name!r} has no shape yet; run the model once first")
        param_owners = owners.by_id.get(id(param), [])
        if any(param.requires_grad or owned.state for owned in param_owners):
            if id(param) not in in_state_dict:
                raise ValueError(
                    f"model.state_dict() leaves out or replaces the trained parameter {name!r}, as it does "
                    "under FullyShardedDataParallel; fully_shard is supported"
                )
            trained[id(param)] = param_owners
    return state_dict, trained


def _check_state_dict(state_dict: Mapping[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """Check a state dict against the model's, and return it with every key and with this rank's shards."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, not a {type(state_dict).__name__}")
    # A tied tensor has several keys. It is loaded from the first of them that `state_dict` has.
    source_keys = {
        id(value): key
        for key, value in reversed(live.items())
        if key in state_dict and isinstance(value, Tensor)
    }
    missing = [key for key, value in live.items() if key not in state_dict and id(value) not in source_keys]
    unexpected = [key for key in state_dict if key not in live]
    faults = [
        f"{verb} {abbreviate(keys)}" for verb, keys in (("lacks", missing), ("has", unexpected)) if keys
    ]
    if faults:
        raise ValueError(f"state_dict does not have the model's keys: it {' and '.join(faults)}")

    values = copy.copy(live)  # The copy keeps the attribute that holds the modules' versions.
    for key, target in live.items():
        source_key = source_keys.get(id(target), key)
        # Only the module knows what its extra state should look like, so that is passed on unchecked.
        if not isinstance(target, Tensor) or key.endswith("_extra_state"):
            values[key] = state_dict[source_key]
            continue
        values[key] = _check_tensor(key, state_dict.get(key, state_dict[source_key]), target)
        if (
            key in state_dict
            and key != source_key
            and not _are_equal(state_dict[key], state_dict[source_key])
        ):
            raise ValueError(f"{key!r} and {source_key!r} are tied in the model, but differ in state_dict")
    return values


def _check_tensor(key: str, value: Any, target: Any) -> Tensor:
    """Check that `value` can be loaded into `target`, and return it sharded like `target`."""
    if not isinstance(value, Tensor):
        raise ValueError(f"{key!r} is a {type(value).__name__}, not a tensor")
    if value.shape != target.shape:
        raise ValueError(f"{key!r} has shape {tuple(value.shape)}, but the model has {tuple(target.shape)}")
    if value.is_complex() > target.is_complex() or value.layout != target.layout:
        raise ValueError(f"{key!r} is {value.dtype} and {value.layout}, which the model's tensor is not")
    if value.is_meta or target.is_meta:
        raise ValueError(f"{key!r} is on the meta device, in state_dict or in the model")
    if not shards.is_distributed(value):
        return shards.distribute_like(target, value.detach())
    shardings = [
        (getattr(tensor, "device_mesh", None), getattr(tensor, "placements", None))
        for tensor in (value, target)
    ]
    if shardings[0] != shardings[1]:
        raise ValueError(f"{key!r} is not sharded as the model's tensor is; give its full_tensor()")
    return value


def _are_equal(first: Tensor, second: Tensor) -> bool:
    """Compare two tensors on this rank, counting NaN as equal to NaN."""
    if first is second:
        return True
    if shards.is_distributed(first) != shards.is_distributed(second):
        return False
    first, second = shards.local(first), shards.local(second).to(first.device)
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
