"""The methods that scripts call on an optimizer of bitsandbytes, for the class that replaces it.

Some scripts step each parameter as its gradient arrives, with `init_state` and `update_step`. The package's
own versions of those could not read Adamite's state.
"""

from typing import Any

from torch import Tensor

from adamite.integrations import given_options
from adamite.kernels.safeguards import NO_SAFEGUARDS, NO_SCALE_OR_SKIP
from adamite.maths.tracing.groups import Group
from adamite.optimizers import step
from adamite.optimizers.arguments import NOT_PER_GROUP
from adamite.optimizers.base import Optimizer


def load_state_dict(self: Optimizer, state_dict: dict[str, Any], move_to_device: bool = True) -> None:
    """Load a checkpoint. The state always goes where the step needs it."""
    Optimizer.load_state_dict(self, state_dict)


def init_state(self: Optimizer, group: Group, p: Tensor, gindex: int, pindex: int) -> None:
    """Do nothing, because the first update creates the state."""


def update_step(self: Optimizer, group: Group, p: Tensor, gindex: int, pindex: int) -> None:
    """Update one parameter, which has the index `pindex` in the group `gindex`."""
    if options := given_options.in_use(self, [*NOT_PER_GROUP, "track_norms"]):
        raise ValueError(
            f"{min(options)} needs a whole step, and this script calls update_step(): leave it out"
        )
    groups = self.param_groups
    position = sum(len(earlier["params"]) for earlier in groups[:gindex]) + pindex
    batch = step.batch_of(self, [p], [position], [gindex], step.options_of_each(self, groups), groups)
    step.run(self, step.plan(self, batch), NO_SAFEGUARDS, NO_SCALE_OR_SKIP)


METHODS = {method.__name__: method for method in (load_state_dict, init_state, update_step)}
