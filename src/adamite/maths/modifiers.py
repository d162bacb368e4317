"""Options that change an update but not the state: cautious and corrected decay, caution and clipping.

The built-in rules call these functions. A group has a modifier's key only while it is set. To compare two
signs, one of the values is first made ±1, because the product of two tiny values would underflow to zero.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from adamite.maths.averages import mean
from adamite.maths.coefficients import Scalar, Symbol, select

CAUTIOUS_DECAY, CORRECTED_DECAY = "cautious_weight_decay", "corrected_weight_decay"
CAUTION, CLIPPING = "caution", "clipping_threshold"
MODIFIERS = CAUTIOUS_DECAY, CORRECTED_DECAY, CAUTION, CLIPPING
# The key of the learning rate at which corrected decay equals ordinary decay. timm uses the same key.
PEAK_LR = "max_lr_snapshot"


def is_on(group: Mapping[str, Any], key: str) -> bool:
    value = group.get(key)
    return value is not None and value is not False if key == CLIPPING else bool(value)


def decay_factor(
    p: Tensor, direction: Tensor, lr: Scalar, weight_decay: Scalar, group: Mapping[str, Any]
) -> Scalar:
    """Return the factor by which decoupled decay multiplies a weight that will move by −`direction`."""
    rate = lr * weight_decay
    if is_on(group, CORRECTED_DECAY):
        peak = group[PEAK_LR]
        if not isinstance(peak, Symbol) and isinstance(peak, Tensor):
            peak = peak.reshape(())
        # A learning rate above the peak is the new peak. The optimizer records it after the step.
        rate = rate * lr / select(lr > peak, lr, peak)
    if is_on(group, CAUTIOUS_DECAY):
        rate = rate * (direction * p.sign() >= 0).to(p.dtype)
    return 1 - rate


def apply_caution(direction: Tensor, g: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Zero the elements of `direction` that oppose the gradient, and scale the others up to compensate."""
    if not is_on(group, CAUTION):
        return direction
    agrees = (direction * g.sign() > 0).to(g.dtype)
    return direction * agrees * mean(agrees).clamp(min=1e-3).reciprocal()


def clip_update(direction: Tensor, g: Tensor, divisor: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Shrink `direction` by the factor by which the RMS of g / `divisor` exceeds the threshold.

    The divisor is √v̂ + ε.
    """
    if not is_on(group, CLIPPING):
        return direction
    excess: Tensor = mean((g / divisor).square()) / group[CLIPPING] ** 2
    return direction * excess.clamp(min=1.0).rsqrt()
