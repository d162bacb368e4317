"""The moving average of a weight.

An element's average has not started while it is +0 and its second moment is zero too. So it starts from
the weight in new state, and in rows that a user has padded with zeros. Counters play no part in that, since
users reset them. An average that has come out as zero is stored as −0, which tells the two apart.
"""

import torch

from adamite.maths.coefficients import Coefficients
from adamite.maths.elementwise import Elementwise, Value


def started(xp: Elementwise, average: Value, second_moment: Value, start: Value) -> Value:
    """`average`, with `start` wherever it has not started. A packed word may stand for the second moment."""
    bits = xp.bitcast(xp.cast(average, torch.float32), torch.int32)
    return xp.where((bits == 0) & (second_moment == 0), start, average)


def marked(xp: Elementwise, average: Value) -> Value:
    """An average as it is stored."""
    return xp.where(average == 0.0, abs(average) * -1.0, average) if xp.may_hold_zero(average) else average


def moved(xp: Elementwise, k: Coefficients, old: Value, p: Value) -> Value:
    """The next average. A share of 0 or 1 gives `old` or `p` exactly."""
    near_old = k.ema_share < 0.5
    factor = xp.where(near_old, k.ema_share, k.ema_share - 1)
    return xp.where(near_old, old, p) + factor * xp.gate(factor, p - old)
