"""Packed moments: both moments of an element in one int16. Checkpoints hold this layout, so it is fixed.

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

M_BITS, _M_FIELD, V_FIELD, SIGN = 5, 0x001F, 0x7FE0, 0x8000
INFINITY, NAN = V_FIELD, V_FIELD | _M_FIELD
_FLOAT32_INFINITY, _FLOAT32_NAN, _LARGEST_FLOAT32 = 0x7F800000, 0x7FC00000, torch.finfo(torch.float32).max

# How many of a float32's low bits each field drops. What is left is called its head.
V_DROPS, M_DROPS = 20, 21
# The heads that code 0 stands for: 2⁻⁹⁷ for v, and ⅛ for m.
V_BASE, M_BASE = (127 - 97) << 3, (127 - 3) << 2
V_TOP = V_BASE + 1022
# With ⅛ added, the codes of m are evenly spaced near zero, and the first is exactly zero.
KNEE, M_TOP = 0.125, 28.0
# With exponent field E in the head of v, 2^−⌊log₂√v⌋ has the field ⌊(382 − E)/2⌋.
INVERSE_ROOT = 382 << 3 | 7

LARGEST_V = 1.75 * 2.0**30
# A stored v of at least this may have saturated.
NEARLY_FULL = 2.0**30

# The range of √v that can be stored, and so of the gradients' root mean square.
SMALLEST_ROOT, LARGEST_ROOT = (1.125 * 2.0**-97) ** 0.5, LARGEST_V**0.5
# What `V_FIELD` holds for the smallest v above zero, and for one that is nearly full.
SMALLEST_FIELD, NEARLY_FULL_FIELD = 1 << M_BITS, (97 + 30) << 3 << M_BITS

# The random bits that round both fields to nearest: each nudge is half of what its field drops.
TO_NEAREST = 1 << 31 | 1 << 23


def unpack(xp: Elementwise, packed: Value) -> tuple[Value, Value]:
    """Decode m and v to float32, which holds them exactly."""
    word = xp.cast(packed, torch.int32)
    v_field = word & V_FIELD
    v_bits = (v_field << (V_DROPS - M_BITS)) + (V_BASE << V_DROPS)

    # Halving a float's exponent field, and restoring the bias, gives the exponent of its root.
    unit = ((v_bits >> 1) + (127 << 22)) & _FLOAT32_INFINITY
    sign = (word >> 15) << 31
    units = _as_float(xp, ((word & _M_FIELD) << M_DROPS) + (M_BASE << M_DROPS)) - KNEE
    # The sign comes last, so that no compiler fuses this product into a sum on one side of the shortcut only.
    m = _as_float(xp, _as_bits(xp, units * _as_float(xp, unit)) | sign)
    v_bits = xp.where(v_field != 0, v_bits, 0)
    v = _as_float(xp, v_bits)

    def with_reserved_codes() -> tuple[Value, Value]:
        is_number = (word & NAN) <= INFINITY
        v_or_infinity = xp.where(v_field != V_FIELD, v_bits, _FLOAT32_INFINITY)
        return (
            _as_float(xp, xp.where(is_number, _as_bits(xp, m), _FLOAT32_NAN)),
            _as_float(xp, xp.where(is_number, v_or_infinity, _FLOAT32_NAN)),
        )

    moments: tuple[Value, Value] = xp.shortcut([(v, LARGEST_V)], lambda: (m, v), with_reserved_codes)
    return moments


def nudges(xp: Elementwise, bits: Value) -> tuple[Value, Value]:
    """Cut the nudges of v and of m out of 32 random bits.

    The highest bits of a nudge decide nearly every rounding. v has them in the fourth byte of `bits` and m in
    the third.
    """
    m_nudge = (bits >> (24 - M_DROPS)) & ((1 << M_DROPS) - 1)
    return xp.cast(bits >> (32 - V_DROPS), torch.int32), xp.cast(m_nudge, torch.int32)


def pack(xp: Elementwise, m: Value, v: Value, bits: Value) -> Value:
    """Encode float32 m and v as an int16. The rounding is unbiased if the 32 `bits` are random."""
    v_nudge, m_nudge = nudges(xp, bits)

    # A v that is too small must not become zero, or the next step would divide by ε alone.
    v_head = xp.at_least((_as_bits(xp, v) + v_nudge) >> V_DROPS, V_BASE + 1)
    v_head = xp.where(v != 0.0, v_head, V_BASE)
    m_size = abs(m)

    def in_units(head: Value) -> Value:
        """Express |m| in the unit that this head of v gives, and add the knee."""
        return m_size * _as_float(xp, ((INVERSE_ROOT - head) >> 4) << 23) + KNEE

    def join_fields(head: Value, units: Value) -> Value:
        m_head = (_as_bits(xp, units) + m_nudge) >> M_DROPS
        magnitude = (head << M_BITS) + m_head - ((V_BASE << M_BITS) + M_BASE)
        return magnitude | ((_as_bits(xp, m) >> 16) & SIGN)

    def pack_out_of_range() -> Value:
        # A v that is too large shrinks, so m has to shrink by more than √v does. It is measured against 4·v,
        # and will be read against the stored v.
        units = in_units(xp.where(v_head <= V_TOP, v_head, v_head + (2 << 3)))
        word = join_fields(xp.at_most(v_head, V_TOP), xp.at_most(units, M_TOP))
        word = xp.where(v <= _LARGEST_FLOAT32, word, INFINITY)
        return xp.where((m_size <= _LARGEST_FLOAT32) & (v >= 0.0), word, NAN)

    units = in_units(v_head)
    limits = [(v, LARGEST_V), (units, M_TOP)]
    return xp.cast(xp.shortcut(limits, lambda: join_fields(v_head, units), pack_out_of_range), torch.int16)


def limit_gradient(xp: Elementwise, scale: Value, v: Value, grad: Value) -> Value:
    """Where the stored `v` may have saturated, clip a finite `scale`·`grad` to what v can still hold.

    Otherwise each huge gradient would look like the first after a long calm, and Adam would answer every
    one of them with about three times its usual largest step.
    """

    def clip_where_full() -> Value:
        limit = LARGEST_ROOT / (abs(scale) + 1e-30)
        clipped = xp.at_least(xp.at_most(grad, limit), -limit)
        return xp.where((v >= NEARLY_FULL) & (abs(grad) <= _LARGEST_FLOAT32), clipped, grad)

    return xp.shortcut([(v, NEARLY_FULL / 2)], lambda: grad, clip_where_full)


def _as_float(xp: Elementwise, bits: Value) -> Value:
    return xp.bitcast(bits, torch.float32)


def _as_bits(xp: Elementwise, x: Value) -> Value:
    return xp.bitcast(x, torch.int32)
