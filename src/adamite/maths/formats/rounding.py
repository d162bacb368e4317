"""Rounding float32 to 16 bits, and the random bits that make it unbiased.

bfloat16 is the upper half of a float32, so every way of rounding is the same operation: add a
nudge to the bit pattern and drop the lower half. float16 drops 13 bits in the same way.
"""

import torch

from adamite.maths.elementwise import Elementwise, Value

# The nudge that rounds to the nearest bfloat16, with ties away from zero.
TIES_AWAY = 0x8000

# The factors of Chris Wellons's low-bias 32-bit hash. Both are below 2³¹, so int64 tensors cannot overflow.
MIX_FACTORS = (0x21F0AAAD, 0x735A2D97)
# The lower half of this factor is 2¹⁶ over the golden ratio. A widened bfloat16 meets only that half.
ENTROPY_FACTOR = 0x61C89E37
# A moment's bits are shifted by this, so that a change in them cannot cancel a like change of the gradient.
MOMENT_SHIFT = 7

# How many low bits of a float32's mantissa a float16 lacks.
FLOAT16_DROPS = 13
SMALLEST_NORMAL_FLOAT16 = 2.0**-14
# The smallest normal and the largest float16, as the bits of a float32.
_SMALLEST_NORMAL_FLOAT16_BITS, LARGEST_FLOAT16_BITS = 0x38800000, 0x477FE000


def to_bfloat16(xp: Elementwise, x: Value, nudge: Value) -> Value:
    """Round the magnitude of float32 `x` up if its lower half plus `nudge` carries, else down."""
    # `upper_half` needs x itself, because a carry could turn a NaN into an infinity or a zero.
    return xp.upper_half(xp.bitcast(x, torch.int32) + nudge, x)


def to_float16(xp: Elementwise, x: Value, nudge: Value) -> Value:
    """Round float32 `x` to float16 by the upper 13 bits of `nudge`. The nudge never causes an overflow."""
    bits = xp.bitcast(x, torch.int32)
    magnitude = bits & 0x7FFFFFFF
    # Subnormals are spaced like the smallest normal numbers, so they are lifted to there and back.
    signed_lift = ((bits >> 31) << 31) | _SMALLEST_NORMAL_FLOAT16_BITS
    lift = xp.bitcast(xp.where(magnitude < _SMALLEST_NORMAL_FLOAT16_BITS, signed_lift, 0), torch.float32)
    safe_nudge = xp.where(magnitude < LARGEST_FLOAT16_BITS, nudge >> (16 - FLOAT16_DROPS), 0)
    head = (xp.bitcast(x + lift, torch.int32) + safe_nudge) >> FLOAT16_DROPS
    return xp.cast(xp.bitcast(head << FLOAT16_DROPS, torch.float32) - lift, torch.float16)


def to_nearest_bfloat16(xp: Elementwise, x: Value) -> Value:
    is_odd = (xp.bitcast(x, torch.int32) >> 16) & 1
    return to_bfloat16(xp, x, is_odd + 0x7FFF)


def mix(xp: Elementwise, x: Value) -> Value:
    """Hash an integer to 32 uniform bits."""
    x = xp.low32(x)
    x = xp.low32((x ^ (x >> 16)) * MIX_FACTORS[0])
    x = xp.low32((x ^ (x >> 15)) * MIX_FACTORS[1])
    return x ^ (x >> 15)


def element_key(xp: Elementwise, element: Value) -> Value:
    """Hash an element's number to an odd integer below 2³¹."""
    x = xp.low32(xp.low32(element) * MIX_FACTORS[0])
    return ((x ^ (x >> 15)) & 0x7FFFFFFF) | 1


def random_bits(xp: Elementwise, step: Value, element: Value) -> Value:
    """Return 32 bits that depend only on the step and the element, so that copies of a tensor round alike.

    An odd key maps a uniform seed to uniform bits. The upper ones are also independent between elements.
    """
    return xp.low32(element_key(xp, element) * mix(xp, step))


def mix_in(xp: Elementwise, bits: Value, entropy: Value) -> Value:
    """Make the upper half of uniform `bits` depend on the int32 `entropy`. They stay uniform.

    Gradients of similar size take only a few dozen values in bfloat16. A hash of so few would leave gaps,
    whereas steps by the golden ratio spread them evenly.
    """
    return xp.low32(bits + xp.low32(entropy) * ENTROPY_FACTOR)
