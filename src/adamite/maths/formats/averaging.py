"""The format of the EMA of the weights, which also records for each element whether its average has started.

An element's EMA has not started while it is +0 and its second moment, if any, is zero too. So it starts from
the weight in new state, and in rows that a user has padded with zeros. Counters play no part, because users
reset them. An EMA that really has come out as zero is stored as −0, which tells the two cases apart.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from adamite.maths.coefficients import Scalar, as_scalar, select
from adamite.maths.elementwise import Elementwise, Value
from adamite.maths.formats.slots import PACKED_MOMENTS, WEIGHT_EMA


def ema_scalars(decay: Any, step: Scalar) -> tuple[Scalar, Scalar]:
    """Return the new weight's share in the EMA, and a flag that is 1 in a parameter's first update."""
    if decay is None or decay is False:
        return 0.0, 0.0
    return 1 - as_scalar("ema_decay", decay), select(step > 1, 0.0, 1.0)


def load_average(xp: Elementwise, stored: Mapping[str, Value], pair: Sequence[str], start: Value) -> Value:
    """Return the stored EMA, with `start` wherever it has not started. `pair` has the keys of the moments."""
    average = stored[WEIGHT_EMA.key]
    if not xp.may_hold_zero(average):
        return average
    if PACKED_MOMENTS.key in stored:
        second_moment = xp.cast(stored[PACKED_MOMENTS.key], torch.int32)
    else:
        # A user may have deleted the moments of a frozen layer.
        second_moment = xp.cast(stored.get(pair[1], average) if pair else average, torch.float32)
    bits = xp.bitcast(xp.cast(average, torch.float32), torch.int32)
    return xp.where((bits == 0) & (second_moment == 0), start, average)


def encode(xp: Elementwise, average: Value) -> Value:
    """Turn each zero of an EMA into −0, which marks it as started."""
    return xp.where(average == 0.0, abs(average) * -1.0, average) if xp.may_hold_zero(average) else average


def lerp(xp: Elementwise, share: Value, average: Value, weight: Value) -> Value:
    """Move the EMA towards the weight by `share`. A share of 0 or 1 gives the EMA or the weight exactly."""
    is_near_average = share < 0.5
    factor = xp.where(is_near_average, share, share - 1)
    return xp.where(is_near_average, average, weight) + factor * xp.gate(factor, weight - average)
