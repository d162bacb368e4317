"""Exporting the EMA of the weights, and swapping it into the model. `engine/ema.py` maintains it."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from adamite.engine import ema, shards
from adamite.maths.formats.slots import WEIGHT_EMA
from adamite.optimizers.base import check_model
from adamite.tools import weights
from adamite.tools.owners import Optimizers, OwnedParam, ParamOwners, Readers


def ema_state_dict(model: Module, optimizer: Optimizers, *others: torch.optim.Optimizer) -> dict[str, Any]:
    """Return the model's state dict, with a float32 copy of each parameter's EMA in its place.

    Buffers, parameters that have no EMA, and the arguments are treated as in
    [`master_state_dict`][adamite.master_state_dict]. Some group has to have `ema_decay`.
    """
    owners = _owners_with_ema([optimizer, *others], "ema_state_dict")
    return weights.state_dict_with(model, owners, has_ema, read_ema)


@contextmanager
def ema_weights(optimizer: Optimizers, model: Module | None = None) -> Iterator[None]:
    """Swap each parameter's EMA into it, rounded to the parameter's dtype, for the duration of a block.

    Afterwards the weights are restored bit for bit, also after an exception. Inside the block a step raises,
    and so does saving the optimizer. The block takes the memory of one copy of the averaged parameters.

    Args:
        optimizer: As for [`master_state_dict`][adamite.master_state_dict]. Some group needs `ema_decay`.
        model: The root module. It is needed under FSDP2, whose modules keep copies of their weights.

    Examples:
        >>> import adamite
        >>> weight = torch.ones(1, requires_grad=True)
        >>> optimizer = adamite.Adam([weight], lr=0.1, ema_decay=0.5)
        >>> weight.grad = torch.ones(1)
        >>> for _ in range(2):
        ...     optimizer.step()
        >>> with ema_weights(optimizer):
        ...     print(weight.detach())
        tensor([0.8500])
        >>> weight.detach()
        tensor([0.8000])
    """
    owners = _owners_with_ema([optimizer], "ema_weights")
    readers = owners.readers(has_ema, read_ema)
    if model is not None:
        check_model(model, owners.params)
        owners.warn_of_unowned(model, stacklevel=3)
    _check_model_has_shards(owners, model)
    runtimes = [owner._runtime_state for owner in owners.optimizers]
    were_nested = {runtime: runtime.holds_ema for runtime in runtimes}
    try:
        for runtime in runtimes:
            runtime.holds_ema = True
        with swapped_in(readers, model):
            yield
    finally:
        for runtime, is_nested in were_nested.items():
            runtime.holds_ema = is_nested
            while runtime.after_ema and not is_nested:
                runtime.after_ema.pop(0)()
    # Check again, because a module above `model` may have gathered its shards during the block.
    _check_model_has_shards(owners, model)


@contextmanager
def swapped_in(readers: Readers, model: Module | None) -> Iterator[None]:
    """Overwrite each parameter with its reader's value, and restore it when the block ends."""
    # Parameters may share memory, so all are copied before any is written.
    originals = {param: param.detach().clone() for param in readers}
    try:
        _assign(((param, read()) for param, read in readers.items()), model)
        yield
    finally:
        _assign(originals.items(), model)


def _check_model_has_shards(owners: ParamOwners, model: Module | None) -> None:
    """Check that `model` has every sharded parameter, because only the model leads to FSDP2's modules."""
    if "torch.distributed.fsdp" in sys.modules:  # Until it is imported, no FSDP2 module exists.
        in_model = set() if model is None else set(map(id, model.parameters()))
        if any(shards.is_distributed(param) and id(param) not in in_model for param in owners.params):
            raise ValueError(
                "with sharded parameters, call ema_weights(optimizer, model) with the root module that has "
                "them all: FSDP2 keeps copies of the weights, which have to be dropped"
            )


def _owners_with_ema(optimizers: list[Optimizers], caller: str) -> ParamOwners:
    owners = ParamOwners(optimizers, caller)
    if not owners.has_ema:
        raise ValueError(f"{caller}() needs an optimizer with ema_decay, and no group of this one has it")
    owners.wait_for_offloaded_state()
    return owners


def has_ema(owned: OwnedParam) -> bool:
    return owned.options.state.ema and WEIGHT_EMA.key in owned.state


@torch.no_grad()
def read_ema(owned: OwnedParam) -> Tensor:
    """Return a copy of the parameter's EMA, with the weight wherever the EMA has not started."""
    if not has_ema(owned):
        weight = weights.read_weight(owned)
        return weight.clone() if owned.options.state.ema else weight
    try:
        return ema.read(owned.param, owned.state, owned.options)
    except ValueError as error:
        raise RuntimeError(f"{owned.name()}: {error}") from None


@torch.no_grad()
def _assign(values: Iterable[tuple[Tensor, Tensor]], model: Module | None) -> None:
    """Overwrite the weights, and drop the copies that autocast and FSDP2 keep between forward passes."""
    torch.clear_autocast_cache()
    if model is not None:
        shards.reshard(model)
    for param, value in values:
        param.copy_(value)
