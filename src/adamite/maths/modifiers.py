"""The options that change an update without changing its state, for the rules that Adamite ships.

A group has their keys only while they are set. Signs are compared with one of the two made ±1, because the
product of two tiny values would underflow to zero.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from adamite.maths.coefficients import Scalar, Symbol, select

CAUTIOUS_DECAY, CORRECTED_DECAY = "cautious_weight_decay", "corrected_weight_decay"
CAUTION, CLIPPING = "caution", "clipping_threshold"
MODIFIERS = CAUTIOUS_DECAY, CORRECTED_DECAY, CAUTION, CLIPPING
# The rate at which corrected decay equals ordinary decay. timm's checkpoints have it under this key.
PEAK_LR = "max_lr_snapshot"


def is_on(group: Mapping[str, Any], key: str) -> bool:
    value = group.get(key)
    return value is not None and value is not False if key == CLIPPING else bool(value)


def kept_by_decay(
    p: Tensor, direction: Tensor, lr: Scalar, weight_decay: Scalar, group: Mapping[str, Any]
) -> Scalar:
    """What decoupled decay multiplies a weight by, that is about to move against `direction`."""
    rate = lr * weight_decay
    if is_on(group, CORRECTED_DECAY):
        peak = group[PEAK_LR]
        if not isinstance(peak, Symbol) and isinstance(peak, Tensor):
            peak = peak.reshape(())
        # A rate above the peak is the new peak. The group is told after the step.
        rate = rate * lr / select(lr > peak, lr, peak)
    if is_on(group, CAUTIOUS_DECAY):
        rate = rate * (direction * p.sign() >= 0).to(p.dtype)
    return 1 - rate


def cautioned(direction: Tensor, g: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Elements that oppose the gradient stand still, and the others make up for them."""
    if not is_on(group, CAUTION):
        return direction
    agrees = (direction * g.sign() > 0).to(g.dtype)
    return direction * agrees * _mean(agrees).clamp(min=1e-3).reciprocal()


def clipped(direction: Tensor, g: Tensor, divisor: Tensor, group: Mapping[str, Any]) -> Tensor:
    """Shortened by as much as the root mean square of g / (√v̂ + ε), the `divisor`, exceeds the threshold."""
    if not is_on(group, CLIPPING):
        return direction
    excess: Tensor = _mean((g / divisor).square()) / group[CLIPPING] ** 2
    return direction * excess.clamp(min=1.0).rsqrt()


def _mean(x: Tensor) -> Tensor:
    """Zero for an empty tensor."""
    return x.sum() / select(x.numel() > 0, x.numel(), 1.0)
