"""Both moments of an element in one int16. This layout is stored data, so it can never change.

    bit 15         the sign of m
    bits 14 to 5   v, as a float with 7 exponent and 3 mantissa bits. Code 0 is zero.
    bits 4 to 0    |m| in units of 2^⌊log₂√v⌋: add ⅛, and keep 3 exponent and 2 mantissa bits of the sum

Adam bounds |m|/√v, which is why m needs no scale of its own. The highest code of v is reserved. As in IEEE
floats, it means infinity if the bits below it are zero, and NaN otherwise.

Each field is a run of bits cut out of a float32. So it is rounded as bfloat16 is: add a nudge, and drop the
bits below the run.
"""

import torch

from adamite.maths.elementwise import Elementwise, Value

_M_BITS, _M_FIELD, V_FIELD, _SIGN = 5, 0x001F, 0x7FE0, 0x8000
_INFINITY, _NAN = V_FIELD, V_FIELD | _M_FIELD
_FLOAT32_INFINITY, _FLOAT32_NAN, _LARGEST_FLOAT32 = 0x7F800000, 0x7FC00000, torch.finfo(torch.float32).max

# How many of a float32's low bits each field drops. What is left is called its head.
_V_DROPS, _M_DROPS = 20, 21
# The heads that code 0 stands for: 2⁻⁹⁷ for v, and ⅛ for m.
_V_BASE, _M_BASE = (127 - 97) << 3, (127 - 3) << 2
_V_TOP = _V_BASE + 1022
# With ⅛ added, the codes of m are evenly spaced near zero, and the first is exactly zero.
_KNEE, _M_TOP = 0.125, 28.0

_LARGEST_V = 1.75 * 2.0**30
# From here on, v may have saturated.
_NEARLY_FULL = 2.0**30

# The range of √v, and so of the gradients' root mean square.
SMALLEST_ROOT, LARGEST_ROOT = (1.125 * 2.0**-97) ** 0.5, _LARGEST_V**0.5
# What `V_FIELD` holds for the smallest v above zero, and for one that is nearly full.
SMALLEST_FIELD, NEARLY_FULL_FIELD = 1 << _M_BITS, (97 + 30) << 3 << _M_BITS

# The random bits that round both fields to nearest: each nudge is half of what its field drops.
TO_NEAREST = 1 << 31 | 1 << 23


def unpack(xp: Elementwise, packed: Value) -> tuple[Value, Value]:
    """m and v as float32, which holds them exactly."""
    word = xp.cast(packed, torch.int32)
    v_field = word & V_FIELD
    v_bits = (v_field << (_V_DROPS - _M_BITS)) + (_V_BASE << _V_DROPS)

    # Halving a float's exponent field, and restoring the bias, gives the exponent of its root.
    unit = ((v_bits >> 1) + (127 << 22)) & _FLOAT32_INFINITY
    sign = (word >> 15) << 31
    units = _as_float(xp, ((word & _M_FIELD) << _M_DROPS) + (_M_BASE << _M_DROPS)) - _KNEE
    m = units * _as_float(xp, unit | sign)
    v_bits = xp.where(v_field != 0, v_bits, 0)
    v = _as_float(xp, v_bits)

    def with_reserved_codes() -> tuple[Value, Value]:
        is_number = (word & _NAN) <= _INFINITY
        v_or_infinity = xp.where(v_field != V_FIELD, v_bits, _FLOAT32_INFINITY)
        return (
            _as_float(xp, xp.where(is_number, _as_bits(xp, m), _FLOAT32_NAN)),
            _as_float(xp, xp.where(is_number, v_or_infinity, _FLOAT32_NAN)),
        )

    moments: tuple[Value, Value] = xp.shortcut([(v, _LARGEST_V)], lambda: (m, v), with_reserved_codes)
    return moments


def pack(xp: Elementwise, m: Value, v: Value, bits: Value) -> Value:
    """Round float32 m and v, without bias if the 32 `bits` are random.

    The highest bits of a nudge decide nearly every rounding. v has them in the fourth byte of `bits` and m in
    the third.
    """
    v_nudge = xp.cast(bits >> (32 - _V_DROPS), torch.int32)
    m_nudge = xp.cast((bits >> (24 - _M_DROPS)) & ((1 << _M_DROPS) - 1), torch.int32)

    # A v that is too small must not become zero, or the next step would divide by ε alone.
    v_head = xp.at_least((_as_bits(xp, v) + v_nudge) >> _V_DROPS, _V_BASE + 1)
    v_head = xp.where(v != 0.0, v_head, _V_BASE)
    size = abs(m)

    def in_units(head: Value) -> Value:
        # With exponent field E in the head, 2^−⌊log₂√v⌋ has the field ⌊(382 − E)/2⌋.
        return size * _as_float(xp, (((382 << 3 | 7) - head) >> 4) << 23) + _KNEE

    def joined(head: Value, units: Value) -> Value:
        m_head = (_as_bits(xp, units) + m_nudge) >> _M_DROPS
        magnitude = (head << _M_BITS) + m_head - ((_V_BASE << _M_BITS) + _M_BASE)
        return magnitude | ((_as_bits(xp, m) >> 16) & _SIGN)

    def saturated() -> Value:
        # A v that is too large shrinks, so m has to shrink by more than √v does. It is measured against 4·v,
        # and will be read against the stored v.
        units = in_units(xp.where(v_head <= _V_TOP, v_head, v_head + (2 << 3)))
        word = joined(xp.at_most(v_head, _V_TOP), xp.at_most(units, _M_TOP))
        word = xp.where(v <= _LARGEST_FLOAT32, word, _INFINITY)
        return xp.where((size <= _LARGEST_FLOAT32) & (v >= 0.0), word, _NAN)

    units = in_units(v_head)
    limits = [(v, _LARGEST_V), (units, _M_TOP)]
    return xp.cast(xp.shortcut(limits, lambda: joined(v_head, units), saturated), torch.int16)


def limit_gradient(xp: Elementwise, scale: Value, v: Value, grad: Value) -> Value:
    """Where the stored `v` may have saturated, clip a finite `scale`·`grad` to what v can still hold.

    Otherwise each huge gradient would look like the first after a long calm, and Adam would answer every
    one of them with about three times its usual largest step.
    """

    def limited() -> Value:
        limit = LARGEST_ROOT / (abs(scale) + 1e-30)
        clipped = xp.at_least(xp.at_most(grad, limit), -limit)
        return xp.where((v >= _NEARLY_FULL) & (abs(grad) <= _LARGEST_FLOAT32), clipped, grad)

    return xp.shortcut([(v, _NEARLY_FULL / 2)], lambda: grad, limited)


def _as_float(xp: Elementwise, bits: Value) -> Value:
    return xp.bitcast(bits, torch.float32)


def _as_bits(xp: Elementwise, x: Value) -> Value:
    return xp.bitcast(x, torch.int32)
