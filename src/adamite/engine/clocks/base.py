"""The interface for reading and advancing counters, wherever they are kept."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from adamite.kernels.batch import Batch, Options, Ticks
from adamite.kernels.memory import PLAIN_TYPES
from adamite.maths.coefficients import widest_float
from adamite.maths.slots import MU_PRODUCT, STEP


class Clocks(ABC):
    """Reads and advances the counters (`step`, `mu_product`) of a batch."""

    @abstractmethod
    def read(self, batch: Batch) -> Ticks:
        """The counters' next values, with the coefficients that follow from them. Writes nothing."""

    @abstractmethod
    def advance(self, batch: Batch, ticks: Ticks, skip: bool | Tensor) -> None:
        """Write the new counters.

        If the step may be skipped, this is called only for counters on the device.
        """


def stay_on_device(step: Tensor, options: Options) -> bool:
    """Whether a parameter's counters must not, or cannot cheaply, be read.

    A device without float64 cannot work out exact coefficients, so there the wait is the lesser harm.
    """
    if options.has_own_update:
        return False
    if options.capturable or options.differentiable or type(step) not in PLAIN_TYPES:
        return True
    return not step.is_cpu and widest_float(step.device) == torch.float64


def counters_of(batch: Batch) -> list[tuple[Tensor, Tensor | None]]:
    """Each parameter's `step`, and its `mu_product` if its algorithm keeps one."""
    schedules = {n: each.options.state.algorithm.momentum_schedule for n, each in batch.settings.items()}
    return [
        (state[STEP.key], state[MU_PRODUCT.key] if schedules[group] else None)
        for state, group in zip(batch.states, batch.groups)
    ]
