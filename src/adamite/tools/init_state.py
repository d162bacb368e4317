"""`init_state`, which creates an optimizer's state without a step."""

import torch

from adamite.optimizers.base import unwrapped
from adamite.optimizers.early_state import allocate


def init_state(optimizer: torch.optim.Optimizer) -> None:
    """Allocate the state of every parameter that requires a gradient, without a step.

    Training then goes on exactly as it would have. State that exists is kept. Call this before a new
    optimizer meets `torch.distributed.checkpoint`, which loads only into tensors that exist, and would
    otherwise make a step with zero gradients to get them.

    Args:
        optimizer: One of Adamite's, by itself or as Accelerate or Lightning wrap it.

    Examples:
        >>> import adamite, torch
        >>> weight = torch.ones(2, requires_grad=True)
        >>> optimizer = adamite.AdamW([weight])
        >>> init_state(optimizer)
        >>> optimizer.state[weight]
        {'step': tensor(0.), 'exp_avg': tensor([0., 0.]), 'exp_avg_sq': tensor([0., 0.])}
    """
    allocate(unwrapped(optimizer, "init_state"), lambda param: param.requires_grad)
