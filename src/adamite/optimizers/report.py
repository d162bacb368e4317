"""What clipping and skipping have seen, and the warning for a run in which every step is skipped."""

import warnings

import torch
from torch import Tensor

from adamite.kernels.devices import LateRead

# A stray overflow is routine. This many in a row means that the run has stopped learning.
_SKIPS_BEFORE_WARNING = 10
# Where steps do not wait for the device, the warning looks at it only this often.
_STEPS_BETWEEN_LOOKS = 100


class Report:
    """Kept apart from the optimizer, because Dynamo would drop an assignment to its own attributes."""

    def __init__(self) -> None:
        self.grad_norm: Tensor | None = None
        self.skipped_steps = torch.zeros((), dtype=torch.int64, device="cpu")

    def skipped_steps_on(self, device: torch.device) -> Tensor:
        """The count, moved to where a step can add to it without waiting."""
        if self.skipped_steps.device != device:
            self.skipped_steps = self.skipped_steps.to(device)
        return self.skipped_steps


class SkipWatch:
    def __init__(self) -> None:
        self._skips_in_a_row = self._steps = self._skips_at_last_look = 0
        self._look: LateRead | None = None

    def see(self, norm: Tensor, skipped_steps: Tensor, has_waited: bool) -> None:
        """`has_waited` says that the step has read its verdict, so that reading the norm costs nothing."""
        if has_waited:
            self._skips_in_a_row = 0 if norm.isfinite() else self._skips_in_a_row + 1
            if self._skips_in_a_row == _SKIPS_BEFORE_WARNING:
                _warn(skipped_steps)
            return

        self._steps += 1
        if self._look is None:
            if self._steps % _STEPS_BETWEEN_LOOKS == 0:
                self._look = LateRead(norm, skipped_steps)
        elif arrived := self._look.values():
            (norm, skipped_steps), self._look = arrived, None
            before, self._skips_at_last_look = self._skips_at_last_look, int(skipped_steps)
            if not norm.isfinite() and self._skips_at_last_look - before >= _SKIPS_BEFORE_WARNING:
                _warn(skipped_steps)


def _warn(skipped_steps: Tensor) -> None:
    warnings.warn(
        f"skip_nonfinite keeps skipping steps ({int(skipped_steps)} so far): the gradients "
        "hold NaN or infinity, and the model is not being trained",
        RuntimeWarning,
        stacklevel=7,
    )
