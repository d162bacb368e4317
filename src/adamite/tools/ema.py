"""Using the moving average of the weights that `ema_decay` keeps."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from adamite.engine import ema, shards
from adamite.maths.formats.slots import WEIGHT_EMA
from adamite.optimizers.base import check_model
from adamite.tools import weights
from adamite.tools.owners import Held, Holdings, Optimizers


def ema_state_dict(model: Module, optimizer: Optimizers, *others: Optimizer) -> dict[str, Any]:
    """The model's state dict, with a float32 copy of each parameter's moving average in its place.

    Buffers, parameters that have no average, and the arguments are as in
    [`master_state_dict`][adamite.master_state_dict]. Some group has to have `ema_decay`.
    """
    holdings = _averaging([optimizer, *others], "ema_state_dict")
    return weights.exported(model, holdings, has_average, read_average)


@contextmanager
def ema_weights(optimizer: Optimizers, model: Module | None = None) -> Iterator[None]:
    """Within this block the parameters hold their moving averages, rounded to their own dtype.

    Afterwards they have every bit back, also after an exception. Inside the block a step raises, and so does
    saving the optimizer. The block takes the memory of one copy of the averaged parameters.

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
    holdings = _averaging([optimizer], "ema_weights")
    readers = holdings.readers(has_average, read_average)
    if model is not None:
        check_model(model, holdings.params)
        holdings.warn_of_the_rest(model, stacklevel=3)
    _check_shards_are_reached(holdings, model)
    runtimes = {(runtime := ours._runtime_state): runtime.holds_ema for ours in holdings.ours}
    try:
        for runtime in runtimes:
            runtime.holds_ema = True
        with swapped_in(readers, model):
            yield
    finally:
        for runtime, is_nested in runtimes.items():
            runtime.holds_ema = is_nested
            while runtime.after_ema and not is_nested:
                runtime.after_ema.pop(0)()
    _check_shards_are_reached(holdings, model)  # A module above `model` may have gathered them in the block.


@contextmanager
def swapped_in(readers: Mapping[Tensor, Callable[[], Tensor]], model: Module | None) -> Iterator[None]:
    """Within this block each parameter holds what its reader gives."""
    # All are copied before any is written, since parameters may share memory.
    originals = {param: param.detach().clone() for param in readers}
    try:
        _assign(((param, read()) for param, read in readers.items()), model)
        yield
    finally:
        _assign(originals.items(), model)


def _check_shards_are_reached(holdings: Holdings, model: Module | None) -> None:
    """Nothing leads from a sharded parameter to its FSDP2 module. None exists before this import, though."""
    if "torch.distributed.fsdp" in sys.modules:
        reached = set() if model is None else set(map(id, model.parameters()))
        if any(shards.is_distributed(param) and id(param) not in reached for param in holdings.params):
            raise ValueError(
                "with sharded parameters, call ema_weights(optimizer, model) with the root module that has "
                "them all: FSDP2 keeps copies of the weights, which have to be dropped"
            )


def _averaging(given: list[Optimizers], caller: str) -> Holdings:
    holdings = Holdings(given, caller)
    if not holdings.has_ema:
        raise ValueError(f"{caller}() needs an optimizer with ema_decay, and no group of this one has it")
    holdings.wait_for_offloaded_state()
    return holdings


def has_average(held: Held) -> bool:
    return held.options.state.ema and WEIGHT_EMA.key in held.state


@torch.no_grad()
def read_average(held: Held) -> Tensor:
    """A copy of the average, with the weight wherever that has not started."""
    if not has_average(held):
        weight = weights.read_weight(held)
        return weight.clone() if held.options.state.ema else weight
    try:
        return ema.read(held.param, held.state, held.options)
    except ValueError as error:
        raise RuntimeError(f"{held.name()}: {error}") from None


@torch.no_grad()
def _assign(values: Iterable[tuple[Tensor, Tensor]], model: Module | None) -> None:
    """Overwrite the weights, and drop the copies that autocast and FSDP2 keep between forward passes."""
    torch.clear_autocast_cache()
    if model is not None:
        shards.reshard(model)
    for param, value in values:
        param.copy_(value)
