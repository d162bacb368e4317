"""Using the moving average of the weights that `ema_decay` keeps."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from adamite import _torch
from adamite.engine import shards
from adamite.kernels import offload
from adamite.kernels.batch import Options, State
from adamite.maths.slots import STEP, WEIGHT_EMA
from adamite.optimizers import arrays, masters, weights
from adamite.optimizers.base import AdamFamily, internals, unwrapped
from adamite.optimizers.schema import describe


def ema_state_dict(model: Module, optimizer: Optimizer) -> dict[str, Any]:
    """The model's state dict, with a float32 copy of each parameter's moving average in its place.

    Buffers, and parameters that have no average, are as in [`master_state_dict`][adamite.master_state_dict].

    Args:
        model: The module whose parameters the optimizer trains.
        optimizer: One of Adamite's with `ema_decay`, by itself or as Accelerate or Lightning wrap it.
    """
    averages = _averages(ours := unwrapped(optimizer, "ema_state_dict"), "ema_state_dict")

    def read(param: Tensor, state: State, options: Options) -> Tensor:
        if param in averages:
            return averages[param].to(param.device, copy=True)
        weight = masters.read(param, state, options)
        return weight.clone() if options.state.ema else weight

    return weights.exported(model, ours, read)


@contextmanager
def ema_weights(optimizer: Optimizer) -> Iterator[None]:
    """Within this block the parameters hold their moving averages, rounded to their own dtype.

    Afterwards they have every bit back, also after an exception. A step inside the block raises. The block
    takes the memory of one copy of the averaged parameters.

    Args:
        optimizer: One of Adamite's with `ema_decay`, by itself or as Accelerate or Lightning wrap it.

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
    averages = _averages(ours := unwrapped(optimizer, "ema_weights"), "ema_weights")
    # All are copied before any is written, since parameters may share memory.
    originals = {param: param.detach().clone() for param in averages}
    stepper = internals(ours).stepper
    is_nested = stepper.holds_averages
    try:
        stepper.holds_averages = True
        _assign(averages)
        yield
    finally:
        _assign(originals)
        stepper.holds_averages = is_nested


def _averages(optimizer: AdamFamily, caller: str) -> dict[Tensor, Tensor]:
    """Each parameter's average. One that has had no update yet is left out, since it equals the weight."""
    schema, groups = internals(optimizer).schema, optimizer.param_groups
    if not any(schema.options(group).state.ema for group in groups):
        raise ValueError(f"{caller}() needs an optimizer with ema_decay, and no group of this one has it")
    members = [(param, schema.options(group)) for group in groups for param in group["params"]]
    averages = {}
    for position, (param, options) in enumerate(members):
        state = optimizer.state.get(param, {})
        if options.state.ema and WEIGHT_EMA.key in state and state[STEP.key] > 0:
            if problem := arrays.problem(WEIGHT_EMA, state[WEIGHT_EMA.key], param, options):
                raise RuntimeError(f"{describe(groups, position)}: {problem}")
            averages[param] = state[WEIGHT_EMA.key]
    offload.wait_for(averages.values())
    return averages


@torch.no_grad()
def _assign(values: dict[Tensor, Tensor]) -> None:
    """Overwrite the weights, and drop the copies that autocast and FSDP2 keep between forward passes."""
    torch.clear_autocast_cache()
    if any(map(shards.is_distributed, values)) and (fsdp := sys.modules.get("torch.distributed.fsdp")):
        for module in _torch.instances_of(fsdp.FSDPModule):
            module.reshard()
    for param, value in values.items():
        param.copy_(value)
