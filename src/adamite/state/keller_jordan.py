"""Reads the groups and the state of Keller Jordan's Muon classes, from the package `muon-optimizer`.

His groups have only `lr`, `momentum` and `weight_decay`, and the rest is fixed. His Adam is AdamW. His two
distributed classes sort each group by size, and keep a matrix's momentum only on the rank that updates it.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite.maths.tracing.groups import Group

MODULE = "muon"
_DISTRIBUTED_CLASSES = "Muon", "MuonWithAuxAdam"
CLASSES = *_DISTRIBUTED_CLASSES, "SingleDeviceMuon", "SingleDeviceMuonWithAuxAdam"

_MOMENTUM = "momentum_buffer"
_FIXED = {"nesterov": True, "ns_coefficients": (3.4445, -4.7750, 2.0315), "eps": 1e-7, "ns_steps": 5}
# The groups of SGD, of RMSprop and of other Muons have some of these.
_NOT_HIS = {*_FIXED, "adjust_lr_fn", "dampening", "betas", "maximize", "foreach", "adamw_betas"}


def is_his_muon_group(group: Mapping[str, Any]) -> bool:
    return group.keys() >= {"lr", "momentum", "weight_decay"} and _NOT_HIS.isdisjoint(group)


def completed(group: Group, params: Sequence[Tensor]) -> Group:
    """Add the settings with which Adamite's Muon computes what his does for these parameters."""
    if shapes := [(*param.shape,) for param in params if param.dim() > 4]:
        raise ValueError(
            f"Keller Jordan's Muon takes a parameter of shape {shapes[0]} for a batch of matrices, and "
            "Adamite's would flatten it"
        )
    has_convolutions = any(param.dim() == 4 for param in params)
    return group | _FIXED | {"adjust_lr_fn": "last_two_sizes" if has_convolutions else None}


def in_live_order(states: list[Any], params: Sequence[Tensor]) -> list[Any]:
    """Undo the sorting of a distributed class, if the saved states fit the sorted parameters."""
    order = sorted(range(len(params)), key=lambda index: params[index].shape, reverse=True)
    shapes = [getattr(x.get(_MOMENTUM), "shape", None) if isinstance(x, Mapping) else None for x in states]
    if any(shape not in (None, params[index].shape) for shape, index in zip(shapes, order)):
        return states
    # Each rank has every n-th state. In the other classes, only a parameter without gradients has none.
    saved = [place for place, shape in enumerate(shapes) if shape is not None]
    rank_count = saved[1] - saved[0] if len(saved) > 1 else 0
    if rank_count > 1 and saved == [*range(saved[0] % rank_count, len(params), rank_count)]:
        _check_share(saved[0], rank_count)
    elif all(shapes[place] == params[place].shape for place in saved):
        return states
    by_index = dict(zip(order, states))
    return [by_index[index] for index in range(len(params))]


def _check_share(rank: int, rank_count: int) -> None:
    """Warn that a file has only one rank's momenta. Refuse it if each rank may be loading its own."""
    problem = f"it has only the momenta of rank {rank} of {rank_count}, as Keller Jordan's Muon saves them"
    advice = "To keep all, load each rank's file into his class and convert that with from_torch()"
    if rank > 0 and _has_ranks() and torch.distributed.get_rank() == rank:
        raise ValueError(f"{problem}, and the replicas would drift apart. {advice}")
    warnings.warn(f"the checkpoint is incomplete: {problem}. The others restart. {advice}", stacklevel=2)


def _has_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def as_our_groups(optimizer: torch.optim.Optimizer) -> list[Group]:
    """Return the constructor's settings for converting one of his optimizers, followed by the groups."""
    groups = []
    for index, group in enumerate(optimizer.param_groups):
        if not group.get("use_muon", True):
            groups.append(dict(group))
        elif is_his_muon_group(group):
            groups.append(completed(group, group["params"]) | {"use_muon": True})
        else:  # Many projects have a file of this name.
            raise TypeError(
                f"from_torch() knows only the Muon of the package muon-optimizer, but group {index} of this "
                f"{type(optimizer).__name__} has other settings: {[*group]}"
            )
    settings = {"lr": 0.02, "weight_decay": 0.0} | optimizer.defaults
    if is_distributed(optimizer):
        settings["process_group"] = torch.distributed.group.WORLD
    return [settings, *groups]


def is_distributed(optimizer: torch.optim.Optimizer) -> bool:
    kind = type(optimizer)
    is_of_that_class = kind.__module__ == MODULE and kind.__name__ in _DISTRIBUTED_CLASSES
    return is_of_that_class and _has_ranks()


def share_momenta(optimizer: torch.optim.Optimizer) -> None:
    """Give every rank of a distributed class all the momenta. Each rank has to make this call."""
    rank_count = torch.distributed.get_world_size()
    for group in filter(is_his_muon_group, optimizer.param_groups):
        for index, param in enumerate(group["params"]):
            state = optimizer.state[param]
            state.setdefault(_MOMENTUM, torch.zeros_like(param))
            momentum = state[_MOMENTUM].contiguous()
            torch.distributed.broadcast(momentum, index % rank_count)
            state[_MOMENTUM].copy_(momentum)
