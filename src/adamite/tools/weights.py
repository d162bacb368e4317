"""A model's state dict at the precision that it is trained in: out, and back in."""

import copy
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from adamite.engine import shards
from adamite.kernels import offload
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import rounding, slots
from adamite.maths.formats.master_bits import master_in
from adamite.maths.formats.slots import Slot
from adamite.optimizers.base import Optimizer as Ours
from adamite.optimizers.base import check_model
from adamite.state import masters
from adamite.tools.init_state import allocate
from adamite.tools.owners import Held, Holdings, Optimizers, some


def master_state_dict(model: Module, optimizer: Optimizers, *others: Optimizer) -> dict[str, Any]:
    """The model's state dict, with each trained 16-bit parameter at float32, its master's bits included.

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
    holdings = Holdings([optimizer, *others], "master_state_dict")
    holdings.refuse_while_ema_is_held()
    return exported(model, holdings, has_master, read_weight)


def load_master_state_dict(model: Module, optimizer: Optimizers, state_dict: Mapping[str, Any]) -> None:
    """Load float32 weights into a 16-bit model, and the bits that it has no room for into its masters.

    This is the exact inverse of [`master_state_dict`][adamite.master_state_dict], and also takes any float32
    checkpoint of the model. It works before the first step. If you load the optimizer's own state dict
    too, do that first.

    Args:
        model: The module whose parameters the optimizer trains.
        optimizer: As for `master_state_dict`.
        state_dict: Has the keys of `model.state_dict()`, though one key is enough for tied weights. A
            sharded parameter takes a DTensor, or the whole tensor on every rank.

    Raises:
        ValueError: If a key is missing or unexpected, or a value does not fit. Nothing has then changed.
    """
    holdings = Holdings([optimizer], "load_master_state_dict")
    holdings.refuse_while_ema_is_held()
    live, trained = _contents(model, holdings)
    values = _checked(state_dict, live)

    with_master: dict[tuple[Ours, Tensor], tuple[Slot, Tensor]] = {}
    rounded: list[str] = []
    for key, param in live.items():
        if id(param) in trained and masters.is_narrow(param):
            weight, has_any = values[key], False
            for held in trained[id(param)]:
                for slot in [
                    x for x in slots.ADDED if x.is_master and x.is_present(param.dtype, held.options.state)
                ]:
                    has_any = True
                    if held.optimizer is not None:
                        with_master[held.optimizer, param] = slot, weight
                    elif slot is slots.MASTER_REMAINDER:  # Another rank of ZeRO has it, and this must agree.
                        values[key] = rounding.to_bfloat16(TENSOR_OPS, weight.float(), rounding.TIES_AWAY)
            if not (has_any or rounded or _are_equal(weight, weight.to(param.dtype))):
                rounded.append(key)
        elif isinstance(param, Tensor) and param.requires_grad and param.dtype == torch.bfloat16:
            values[key] = masters.rounded_for_another_optimizer(param, values[key])
    if rounded:
        warnings.warn(
            f"load_master_state_dict() rounds {rounded[0]!r} to 16 bits, and any other parameter whose "
            "group does not have master_weights=True",
            stacklevel=2,
        )

    # Every key is overwritten, so extra bits that wait beside a widened parameter must not outlive this.
    widened = [
        x for each in trained.values() for x in each if not masters.is_narrow(x.param) and has_master(x)
    ]
    wanted = {*with_master, *((held.optimizer, held.param) for held in widened)}
    new = {(ours, param) for ours, param in with_master if not ours.state.get(param)}
    for ours in holdings.ours:
        allocate(ours, lambda param: (ours, param) in wanted)  # noqa: B023
    offload.wait_for(value for ours, param in with_master for value in ours.state[param].values())
    model.load_state_dict(values)
    for (ours, param), (slot, weight) in with_master.items():
        masters.write(param, ours.state[param], slot, weight)
        if (ours, param) in new:  # The rest is made again, since it may start from the weights.
            ours.state[param] = {slot.key: ours.state[param][slot.key]}
    for ours in holdings.ours:
        allocate(ours, lambda param: (ours, param) in new)  # noqa: B023


def has_master(held: Held) -> bool:
    return master_in(held.state, held.param, held.options.state) is not None


def read_weight(held: Held) -> Tensor:
    return masters.read(held.param, held.state, held.options)


def exported(
    model: Module, holdings: Holdings, has_value: Callable[[Held], bool], read: Callable[[Held], Tensor]
) -> dict[str, Any]:
    """The model's state dict, with what `read` gives in place of each trained parameter.

    Of several optimizers or ranks that list a parameter, one is chosen that `has_value`.
    """
    state_dict, trained = _contents(model, holdings)
    holdings.warn_of_the_rest(model, stacklevel=3)
    in_model = set(map(id, model.parameters()))
    readers = holdings.readers(lambda held: id(held.param) in in_model and has_value(held), read)
    values = {id(param): reader() for param, reader in readers.items()}
    values |= {identity: read(each[0]) for identity, each in trained.items() if identity not in values}
    for key, value in state_dict.items():
        if isinstance(value, Tensor):
            state_dict[key] = values[id(value)] if id(value) in values else value.detach()
    return state_dict


def _contents(model: Module, holdings: Holdings) -> tuple[dict[str, Any], dict[int, list[Held]]]:
    """A state dict that holds the model's very tensors, and by `id` those of them that are trained."""
    check_model(model, holdings.params)
    state_dict = model.state_dict(keep_vars=True)
    exposed, trained = set(map(id, state_dict.values())), {}
    for name, param in model.named_parameters():
        if is_lazy(param):
            raise ValueError(f"parameter {name!r} has no shape yet; run the model once first")
        holders = holdings.held.get(id(param), [])
        if any(param.requires_grad or held.state for held in holders):
            if id(param) not in exposed:
                raise ValueError(
                    f"model.state_dict() leaves out or replaces the trained parameter {name!r}, as it does "
                    "under FullyShardedDataParallel; fully_shard is supported"
                )
            trained[id(param)] = holders
    return state_dict, trained


def _checked(given: Mapping[str, Any], live: dict[str, Any]) -> dict[str, Any]:
    """`given` with every key of `live`, and with this rank's part of each sharded tensor."""
    if not isinstance(given, Mapping):
        raise TypeError(f"state_dict must be a dict, not a {type(given).__name__}")
    # For each of the model's tensors, the first of its keys that is given.
    sources = {id(x): key for key, x in reversed(live.items()) if key in given and isinstance(x, Tensor)}
    missing = [key for key, value in live.items() if key not in given and id(value) not in sources]
    unexpected = [key for key in given if key not in live]
    if faults := [f"{x} {some(keys)}" for x, keys in (("lacks", missing), ("has", unexpected)) if keys]:
        raise ValueError(f"state_dict does not have the model's keys: it {' and '.join(faults)}")

    values = copy.copy(live)  # With the modules' versions, which a state dict has as an attribute.
    for key, target in live.items():
        source = sources.get(id(target), key)
        # A module's extra state is whatever the module makes of it.
        if not isinstance(target, Tensor) or key.endswith("_extra_state"):
            values[key] = given[source]
            continue
        values[key] = _fitted(key, given.get(key, given[source]), target)
        if key in given and key != source and not _are_equal(given[key], given[source]):
            raise ValueError(f"{key!r} and {source!r} are tied in the model, but differ in state_dict")
    return values


def _fitted(key: str, value: Any, target: Any) -> Tensor:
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
    places = [(getattr(x, "device_mesh", None), getattr(x, "placements", None)) for x in (value, target)]
    if places[0] != places[1]:
        raise ValueError(f"{key!r} is not sharded as the model's tensor is; give its full_tensor()")
    return value


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if shards.is_distributed(first) != shards.is_distributed(second):
        return False
    first, second = shards.local(first), shards.local(second).to(first.device)
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
