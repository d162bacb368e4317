"""`init_state`, which creates an optimizer's state without a step."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite.engine.checks import check_options
from adamite.engine.listing import listings, named
from adamite.kernels.batch import ParameterError
from adamite.optimizers.base import Optimizer, unwrapped
from adamite.state.conform import PendingStates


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


def allocate(optimizer: Optimizer, is_wanted: Callable[[Tensor], bool]) -> None:
    """Give the wanted parameters the state that a step would. If this raises, no state has changed."""
    runtime = optimizer._runtime_state
    pending = PendingStates(runtime.preserved_dtypes, runtime.has_stepped)
    try:
        for position, _, group, param, state in listings(optimizer.param_groups, optimizer.state):
            if is_wanted(param):
                if is_lazy(param):
                    raise ParameterError(position, "it has no shape yet; run the model once first")
                check_options(options := optimizer._options_for_group(group))
                new_state = pending.ensure_state(param, state, options, group, position)
                new_state.update(optimizer._finish_loaded_state(new_state, param))
    except ParameterError as error:
        raise named(optimizer.param_groups, error) from None
    pending.commit(optimizer.state)
