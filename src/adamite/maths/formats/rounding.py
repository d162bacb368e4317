"""Rounding float32 to 16 bits, and the random bits that make it unbiased.

bfloat16 is the upper half of a float32, so every way of rounding is the same operation: add a
nudge to the bit pattern and drop the lower half. float16 drops 13 bits in the same way.
"""

import torch

from adamite.maths.elementwise import Elementwise, Value

TIES_AWAY = 0x8000

# Chris Wellons's low-bias 32-bit hash. Both factors are below 2³¹, so int64 tensors cannot overflow.
MIX_FACTORS = (0x21F0AAAD, 0x735A2D97)
# Its lower half, which is all that a bfloat16 meets, is 2¹⁶ over the golden ratio.
STIR_FACTOR = 0x61C89E37
# Keeps a change of the first moment from cancelling a like change of the gradient.
MOMENT_SHIFT = 7

FLOAT16_DROPS = 13
SMALLEST_NORMAL_FLOAT16 = 2.0**-14
# As float32.
_SMALLEST_NORMAL_FLOAT16_BITS, LARGEST_FLOAT16_BITS = 0x38800000, 0x477FE000


def to_bfloat16(xp: Elementwise, x: Value, nudge: Value) -> Value:
    """Round the magnitude of float32 `x` up if its lower half plus `nudge` carries, else down."""
    # x goes along because a carry could turn a NaN into an infinity or a zero.
    return xp.upper_half(xp.bitcast(x, torch.int32) + nudge, x)


def to_float16(xp: Elementwise, x: Value, nudge: Value) -> Value:
    """The same for float16, with the upper 13 bits of the nudge. Chance alone never makes an infinity."""
    bits = xp.bitcast(x, torch.int32)
    size = bits & 0x7FFFFFFF
    # Subnormals are spaced like the smallest normal numbers, so they are lifted to there and back.
    signed_lift = ((bits >> 31) << 31) | _SMALLEST_NORMAL_FLOAT16_BITS
    lift = xp.bitcast(xp.where(size < _SMALLEST_NORMAL_FLOAT16_BITS, signed_lift, 0), torch.float32)
    own_nudge = xp.where(size < LARGEST_FLOAT16_BITS, nudge >> (16 - FLOAT16_DROPS), 0)
    head = (xp.bitcast(x + lift, torch.int32) + own_nudge) >> FLOAT16_DROPS
    return xp.cast(xp.bitcast(head << FLOAT16_DROPS, torch.float32) - lift, torch.float16)


def to_nearest_bfloat16(xp: Elementwise, x: Value) -> Value:
    odd = (xp.bitcast(x, torch.int32) >> 16) & 1
    return to_bfloat16(xp, x, odd + 0x7FFF)


def remainder(xp: Elementwise, x: Value) -> Value:
    """The signed 16 bits that, with `x` rounded to bfloat16 by `TIES_AWAY`, are exactly float32 `x`.

    Ties have to go away from zero, because a remainder can be −2¹⁵ but not +2¹⁵.
    """
    return xp.cast(xp.bitcast(x, torch.int32), torch.int16)


def join(xp: Elementwise, weight: Value, remainder: Value) -> Value:
    """The float32 weight. A remainder left over from before the weight was overwritten is dropped.

    Beside most weights any remainder rounds back. Beside a zero or an infinity it may not.
    """
    wide = xp.cast(weight, torch.float32)
    joined = xp.bitcast(xp.bitcast(wide, torch.int32) + xp.cast(remainder, torch.int32), torch.float32)
    return xp.where((joined == joined) & (wide != 0.0), joined, wide)


def mix(xp: Elementwise, x: Value) -> Value:
    x = xp.low32(x)
    x = xp.low32((x ^ (x >> 16)) * MIX_FACTORS[0])
    x = xp.low32((x ^ (x >> 15)) * MIX_FACTORS[1])
    return x ^ (x >> 15)


def key(xp: Elementwise, element: Value) -> Value:
    """An odd number below 2³¹ for each element of a tensor."""
    x = xp.low32(xp.low32(element) * MIX_FACTORS[0])
    return ((x ^ (x >> 15)) & 0x7FFFFFFF) | 1


def random_bits(xp: Elementwise, step: Value, element: Value) -> Value:
    """32 bits that depend only on the step and the element, so that copies of a tensor round alike.

    An odd key maps a uniform seed to uniform bits. The upper ones are also independent between elements.
    """
    return xp.low32(key(xp, element) * mix(xp, step))


def stir(xp: Elementwise, bits: Value, word: Value) -> Value:
    """Make the upper half of uniform `bits` depend on an int32. They stay uniform.

    Gradients of similar size take only a few dozen values in bfloat16. A hash of so few would leave gaps,
    whereas steps by the golden ratio spread them evenly.
    """
    return xp.low32(bits + xp.low32(word) * STIR_FACTOR)
