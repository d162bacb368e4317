"""Warning a user whose steps `skip_nonfinite` keeps skipping."""

import warnings
from collections.abc import Collection, Sequence
from itertools import compress

import torch
from torch import Tensor

from adamite.engine import norms, shards
from adamite.engine.listing import describe
from adamite.kernels.batch import Batch
from adamite.kernels.devices import AsyncHostCopy
from adamite.maths.tracing.groups import Group

# A stray overflow is routine. This many in a row means that the run has stopped learning.
_SKIPS_BEFORE_WARNING = 10
# Where steps do not wait for the device, the warning reads from it only this often.
_STEPS_BETWEEN_READS = 100
_NAMES_SHOWN = 5


class SkipWatch:
    """Follows the skipped steps, and finds the parameters whose gradients cause them."""

    def __init__(self) -> None:
        self._skips_in_a_row = self._steps = self._skips_at_last_read = 0
        # The positions of the parameters whose gradients have caused the present run of skips.
        self._causes: set[int] = set()
        self._pending: tuple[AsyncHostCopy, Sequence[int]] | None = None

    def see(
        self, norm: Tensor, skipped_steps: Tensor, batch: Batch, has_waited: bool, groups: Sequence[Group]
    ) -> None:
        """Note a step. If it `has_waited` for the device anyway, reading its norm costs nothing."""
        if has_waited:
            self._skips_in_a_row = 0 if norm.isfinite() else self._skips_in_a_row + 1
            if self._skips_in_a_row <= 1:
                self._causes.clear()
            if 0 < self._skips_in_a_row <= _SKIPS_BEFORE_WARNING:
                self._causes.update(compress(batch.positions, _are_nonfinite(batch, norm.device).tolist()))
            if self._skips_in_a_row == _SKIPS_BEFORE_WARNING:
                _warn(skipped_steps, self._causes, groups)
            return

        self._steps += 1
        if self._pending is None:
            if self._steps % _STEPS_BETWEEN_READS == 0:
                self._pending = (
                    AsyncHostCopy(norm, skipped_steps, _are_nonfinite(batch, norm.device)),
                    batch.positions,
                )
        elif arrived := self._pending[0].values():
            (norm, skipped_steps, are_nonfinite), positions, self._pending = arrived, self._pending[1], None
            before, self._skips_at_last_read = self._skips_at_last_read, int(skipped_steps)
            if not norm.isfinite() and self._skips_at_last_read - before >= _SKIPS_BEFORE_WARNING:
                _warn(skipped_steps, {*compress(positions, are_nonfinite.tolist())}, groups)


@torch.no_grad()
def _are_nonfinite(batch: Batch, device: torch.device) -> Tensor:
    """Return a bool for this rank's part of each gradient."""
    return ~torch.stack([x.to(device) for x in norms.of_each([*map(shards.local, batch.grads)])]).isfinite()


def _warn(skipped_steps: Tensor, causes: Collection[int], groups: Sequence[Group]) -> None:
    names = (
        ", ".join(describe(groups, position) for position in sorted(causes)[:_NAMES_SHOWN])
        or "another rank's shards"
    )
    more = f" and {len(causes) - _NAMES_SHOWN} more" if len(causes) > _NAMES_SHOWN else ""
    warnings.warn(
        f"skip_nonfinite keeps skipping steps ({int(skipped_steps)} so far), and the model is not being "
        f"trained: the gradients hold NaN or infinity, for {names}{more}",
        RuntimeWarning,
        stacklevel=8,  # The user's call of `step`.
    )
