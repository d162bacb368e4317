"""What clipping and skipping have seen, and the warning for a run in which every step is skipped."""

import warnings
from collections.abc import Callable, Collection, Sequence
from itertools import compress

import torch
from torch import Tensor

from adamite.engine import norms, shards
from adamite.kernels.batch import Batch
from adamite.kernels.devices import LateRead

# A stray overflow is routine. This many in a row means that the run has stopped learning.
_SKIPS_BEFORE_WARNING = 10
# Where steps do not wait for the device, the warning looks at it only this often.
_STEPS_BETWEEN_LOOKS = 100
_NAMES_SHOWN = 5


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
        # The positions of the parameters whose gradients have caused those skips.
        self._causes: set[int] = set()
        self._look: tuple[LateRead, Sequence[int]] | None = None

    def see(
        self,
        norm: Tensor,
        skipped_steps: Tensor,
        batch: Batch,
        has_waited: bool,
        name_of: Callable[[int], str],
    ) -> None:
        """`has_waited` says that the step has read its verdict, so that reading the norm costs nothing."""
        if has_waited:
            self._skips_in_a_row = 0 if norm.isfinite() else self._skips_in_a_row + 1
            if self._skips_in_a_row <= 1:
                self._causes.clear()
            if 0 < self._skips_in_a_row <= _SKIPS_BEFORE_WARNING:
                self._causes.update(compress(batch.positions, _are_nonfinite(batch, norm.device).tolist()))
            if self._skips_in_a_row == _SKIPS_BEFORE_WARNING:
                _warn(skipped_steps, self._causes, name_of)
            return

        self._steps += 1
        if self._look is None:
            if self._steps % _STEPS_BETWEEN_LOOKS == 0:
                self._look = (
                    LateRead(norm, skipped_steps, _are_nonfinite(batch, norm.device)),
                    batch.positions,
                )
        elif arrived := self._look[0].values():
            (norm, skipped_steps, are_nonfinite), positions, self._look = arrived, self._look[1], None
            before, self._skips_at_last_look = self._skips_at_last_look, int(skipped_steps)
            if not norm.isfinite() and self._skips_at_last_look - before >= _SKIPS_BEFORE_WARNING:
                _warn(skipped_steps, {*compress(positions, are_nonfinite.tolist())}, name_of)


@torch.no_grad()
def _are_nonfinite(batch: Batch, device: torch.device) -> Tensor:
    """For this rank's part of each gradient."""
    return ~torch.stack([x.to(device) for x in norms.of_each([*map(shards.local, batch.grads)])]).isfinite()


def _warn(skipped_steps: Tensor, causes: Collection[int], name_of: Callable[[int], str]) -> None:
    names = ", ".join(map(name_of, sorted(causes)[:_NAMES_SHOWN])) or "another rank's shards"
    more = f" and {len(causes) - _NAMES_SHOWN} more" if len(causes) > _NAMES_SHOWN else ""
    warnings.warn(
        f"skip_nonfinite keeps skipping steps ({int(skipped_steps)} so far), and the model is not being "
        f"trained: the gradients hold NaN or infinity, for {names}{more}",
        RuntimeWarning,
        stacklevel=7,
    )
