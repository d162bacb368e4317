"""Makes an optimizer's state before its first step, for `init_state` and for Adagrad's constructor."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite.engine.checks import check_options
from adamite.engine.listing import listings, named
from adamite.kernels.batch import ParameterError
from adamite.maths.formats.dtypes import as_real
from adamite.optimizers.base import Optimizer
from adamite.state.conform import PendingStates
from adamite.state.distributed import SavedVersions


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
    listed = listings(optimizer.param_groups, optimizer.state)
    new_params = [listing.param for listing in listed if not listing.state]
    pending.commit(optimizer.state)
    if new_params:
        runtime.made_early = SavedVersions(map(optimizer.state.get, new_params))


def restart_from_rate(optimizer: Optimizer, key: str) -> None:
    """Refill an entry that starts as `lr`, if `init_state` has made it. A scheduler may have come since."""
    runtime = optimizer._runtime_state
    made_early, runtime.made_early = runtime.made_early, None
    if made_early is not None:
        for _, _, group, _, state in listings(optimizer.param_groups, optimizer.state):
            if made_early.was_written(state.get(key)) is False:
                as_real(state[key].detach()).fill_(float(group["lr"]))
