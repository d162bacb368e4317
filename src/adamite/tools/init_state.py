"""Creating an optimizer's state without a step."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from adamite import engine
from adamite.kernels.batch import ParameterError, State
from adamite.optimizers.base import Optimizer as Ours
from adamite.optimizers.base import internals, unwrapped
from adamite.optimizers.schema import describe


def init_state(optimizer: Optimizer) -> None:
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


def allocate(optimizer: Ours, is_wanted: Callable[[Tensor], bool]) -> None:
    """Give the wanted parameters the state that a step would, or raise and give it to none."""
    (schema, stepper, _), groups = internals(optimizer), optimizer.param_groups
    keeper = stepper.keeper(optimizer)
    members = [(param, schema.settings(group)) for group in groups for param in group["params"]]
    mended: dict[Tensor, State] = {}
    try:
        for position, (param, settings) in enumerate(members):
            if is_wanted(param):
                if is_lazy(param):
                    raise ParameterError(position, "it has no shape yet; run the model once first")
                engine.check_options(settings.options)
                state = mended.get(param, optimizer.state.get(param, {}))
                mended[param] = schema.finish_state(keeper.mended(param, state, settings, position), param)
    except ParameterError as error:
        raise RuntimeError(f"{describe(groups, error.position)}: {error.problem}") from None
    keeper.keep(mended)
