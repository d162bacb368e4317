"""The moving average of a weight.

An element's average has not started while it is +0 and its second moment, if any, is zero too. So it starts
from the weight in new state, and in rows that a user has padded with zeros. Counters play no part, since
users reset them. An average that has come out as zero is stored as −0, which tells the two apart.
"""

from typing import Any

import torch

from adamite.maths.coefficients import Scalar, as_scalar, select
from adamite.maths.elementwise import Elementwise, Value


def shares(decay: Any, step: Scalar) -> tuple[Scalar, Scalar]:
    """The new weight's share in the average, and 1 if this is a parameter's first update."""
    if decay is None or decay is False:
        return 0.0, 0.0
    return 1 - as_scalar("ema_decay", decay), select(step > 1, 0.0, 1.0)


def started(xp: Elementwise, average: Value, second_moment: Value, start: Value) -> Value:
    """`average`, with `start` wherever it has not started. A packed word may stand for the second moment."""
    bits = xp.bitcast(xp.cast(average, torch.float32), torch.int32)
    return xp.where((bits == 0) & (second_moment == 0), start, average)


def marked(xp: Elementwise, average: Value) -> Value:
    """An average as it is stored."""
    return xp.where(average == 0.0, abs(average) * -1.0, average) if xp.may_hold_zero(average) else average


def moved(xp: Elementwise, share: Value, old: Value, p: Value) -> Value:
    """The next average. A share of 0 or 1 gives `old` or `p` exactly."""
    near_old = share < 0.5
    factor = xp.where(near_old, share, share - 1)
    return xp.where(near_old, old, p) + factor * xp.gate(factor, p - old)
