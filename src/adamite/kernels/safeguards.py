"""What depends on all gradients together: clipping, skipping, and GradScaler's unscaling."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from adamite.maths.coefficients import Scalar


class Safeguards(NamedTuple):
    """What one step is asked to do about large, scaled or non-finite gradients."""

    max_grad_norm: float | None = None
    skip_nonfinite: bool = False
    # GradScaler's two values. `found_inf` is the integer 0 when it saw no gradient.
    grad_scale: Tensor | None = None
    found_inf: Tensor | int | None = None
    # An int64 on the first parameter's device, which counts the steps that `skip_nonfinite` skips.
    skipped_steps: Tensor | None = None

    # This is a method because torch 2.10's Dynamo cannot trace a property of a named tuple.
    def need_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

    def decide(self, scaled_norm: Tensor | None) -> "ScaleAndSkip":
        """Work out the scale and the skip. `scaled_norm` is that of the stored gradients, if it is needed."""
        scale: Scalar = 1.0 if self.grad_scale is None else self.grad_scale.reshape(()).reciprocal()
        if scaled_norm is None:
            return ScaleAndSkip(scale, self.skips(None))

        norm = scaled_norm * scale
        if self.max_grad_norm is not None and self.max_grad_norm < math.inf:
            # The margin of 1e-6 is the one in `clip_grad_norm_`.
            factor = (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
            # A NaN that came from a float32 gradient can have all its low bits set. The CPU's rounding to
            # bfloat16 would carry that into a zero, so it is replaced by an ordinary NaN.
            scale = factor.nan_to_num(math.nan) * scale
        self.count_if_skipped(norm)
        return ScaleAndSkip(scale, self.skips(norm), norm)

    def defer(self, device: torch.device) -> "ScaleAndSkip":
        """Leave the decision to a kernel on this device, which saves a GPU an upload and several launches."""
        norm = torch.empty((), dtype=torch.float64, device=device) if self.need_norm() else None
        return ScaleAndSkip(norm=norm, left_to_kernel=self)

    def skips(self, norm: Tensor | None) -> bool | Tensor:
        """Tell whether a step with this gradient norm is skipped, without waiting for the device."""
        skip = self.found_inf.reshape(()) != 0 if isinstance(self.found_inf, Tensor) else False
        return ~norm.isfinite() | skip if self.skip_nonfinite and norm is not None else skip

    def count_if_skipped(self, norm: Tensor) -> None:
        if self.skip_nonfinite and self.skipped_steps is not None:
            # The count is updated in place, so that replays of a CUDA graph count too.
            self.skipped_steps.add_(~norm.isfinite().to(self.skipped_steps.device))


class ScaleAndSkip(NamedTuple):
    """What the safeguards have decided for one step."""

    # What every gradient is multiplied by, to unscale and to clip it.
    scale: Scalar = 1.0
    skip: bool | Tensor = False
    # The norm of the unscaled gradients, if it was needed.
    norm: Tensor | None = None
    # If this is set, nothing is decided yet. The step's only kernel decides as it runs, and fills `norm`.
    left_to_kernel: Safeguards | None = None


NO_SAFEGUARDS = Safeguards()
NO_SCALE_OR_SKIP = ScaleAndSkip()
