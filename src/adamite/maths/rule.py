"""The one update that every algorithm in the family makes, as a pure function."""

from typing import NamedTuple

from adamite.maths.coefficients import Coefficients
from adamite.maths.elementwise import Elementwise, Value


class Variables(NamedTuple):
    """What an update changes. `v_max` is None without amsgrad."""

    p: Value
    m: Value
    v: Value
    v_max: Value = None


def effective_gradient(xp: Elementwise, k: Coefficients, p: Value, g: Value) -> Value:
    """The gradient after unscaling, clipping, `maximize` and L2 decay."""
    return k.scale * g + k.l2 * xp.gate(k.l2, p)


def weighted_square(k: Coefficients, g: Value) -> Value:
    """What `g` adds to the second moment. Weighting first puts off overflow."""
    return k.one_minus_beta2 * g * g


def update(xp: Elementwise, k: Coefficients, old: Variables, g: Value, square: Value = None) -> Variables:
    """One step with gradient `g`. Row-wise state passes its row's mean `weighted_square` as `square`."""
    p, m, v, v_max = old
    g = effective_gradient(xp, k, p, g)

    # Interpolate from the nearer end: from the far one, the sum cancels.
    near_m = k.beta1 > 0.5
    m = xp.where(near_m, m, g) + xp.where(near_m, k.one_minus_beta1, -k.beta1) * (g - m)
    v = k.beta2 * v + (weighted_square(k, g) if square is None else square)
    if v_max is not None:
        v_max = xp.maximum(v_max, v)

    root = xp.sqrt(xp.gate(k.root_scale, v if v_max is None else v_max))
    direction = k.momentum * m + k.gradient * xp.gate(k.gradient, g)
    return Variables(k.keep * p - direction / (k.root_scale * root + k.offset), m, v, v_max)
