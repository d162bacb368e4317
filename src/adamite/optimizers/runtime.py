"""What an optimizer keeps from step to step, beside its `state` and `param_groups`."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from adamite.engine.listing import params_in
from adamite.engine.packed_range import RangeWatch
from adamite.engine.planner import Planner
from adamite.engine.track_norms import Measured
from adamite.kernels.batch import Options
from adamite.optimizers.skip_warning import SkipWatch
from adamite.state.conform import PreservedDtypes
from adamite.state.distributed import SavedVersions


class RuntimeState:
    """Plain data, in one mutable object.

    These are not attributes of the optimizer because Dynamo drops assignments to those, and because a wrapper
    such as Lightning's forwards reads to the optimizer but not writes.
    """

    def __init__(self) -> None:
        # Caches. They only save time.
        self.planner = Planner()
        self.known_options: dict[tuple[Any, ...], Options] = {}
        # The cases on which a user's unfused rule has run without raising. See `undo.py`.
        self.proven_cases: set[Hashable] = set()
        # The guards of the graphs that `torch.compile` has made. Dynamo holds them only weakly.
        self.dynamo_guards: dict[Hashable, object] = {}

        # What steps report.
        self.grad_norm: Tensor | None = None
        self.skipped_steps = torch.zeros((), dtype=torch.int64, device="cpu")
        self.skip_watch, self.range_watch = SkipWatch(), RangeWatch()
        # What `track_norms` found in the last step, and what it has found so far in this one.
        self.measured: list[Measured] = []
        self.newly_measured: list[Measured] = []

        # True after any step, unless the host knew it was skipped. A new EMA then starts from the weight.
        self.has_stepped = False
        # True after a real step, or after loading a file that has `ema_steps`. A first step with `lr=0` is
        # not real, since that is how a distributed checkpoint makes the optimizer create its state.
        self.has_real_state = False
        self.preserved_dtypes: PreservedDtypes = {}
        # The last state dict, by which a load can tell what a distributed checkpoint has filled in.
        self.saved_versions = SavedVersions()
        # The state that `init_state` has made, until the next step.
        self.made_early: SavedVersions | None = None

        # Under `step_in_backward`, this ends the backward's updates and returns their parameters' `id`s.
        self.finish_backward: Callable[[], Collection[int]] | None = None
        # Whether `ema_weights` has put the EMA into the parameters, and what has to wait until it ends.
        self.holds_ema = False
        self.after_ema: list[Callable[[], None]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out all but the reports, for a subclass that pickles every attribute of the optimizer."""
        return RuntimeState, (), self.reports()

    def reports(self) -> dict[str, Any]:
        return {"grad_norm": self.grad_norm, "skipped_steps": self.skipped_steps}

    def skipped_steps_on(self, device: torch.device) -> Tensor:
        """Move the count of skipped steps to where a step can add to it without waiting, and return it."""
        if self.skipped_steps.device != device:
            self.skipped_steps = self.skipped_steps.to(device)
        return self.skipped_steps

    def refuse_while_ema_is_held(self, action: str) -> None:
        if self.holds_ema:
            raise RuntimeError(
                f"{action} is not possible inside `with ema_weights(optimizer)`, where the parameters hold "
                "their averages"
            )


def ensure_runtime_state(optimizer: Any) -> RuntimeState:
    """Return the optimizer's runtime state. One that has not been through `__init__` gets one first."""
    if "_runtime_state" not in vars(optimizer):  # `hasattr` would ask a wrapper's `__getattr__` too early.
        optimizer._runtime_state = RuntimeState()
    runtime: RuntimeState = optimizer._runtime_state
    return runtime


def place_skip_count(optimizer: Any) -> None:
    """Move the count of skipped steps to the parameters' device, as a step in a graph could not."""
    with_state = (param for param in params_in(optimizer.param_groups) if optimizer.state.get(param))
    if optimizer._unsaved["skip_nonfinite"] and (first := next(with_state, None)) is not None:
        optimizer._runtime_state.skipped_steps_on(first.device)
