"""Rounding float32 to bfloat16, and the random bits that make it unbiased.

bfloat16 is the upper half of a float32, so every way of rounding is the same operation: add a
nudge to the bit pattern and drop the lower half.
"""

import torch

from adamite.maths.elementwise import Elementwise, Value

TIES_AWAY = 0x8000

# Chris Wellons's low-bias 32-bit hash. Both factors are below 2³¹, so int64 tensors cannot overflow.
MIX_FACTORS = (0x21F0AAAD, 0x735A2D97)
# 2¹⁶ over the golden ratio.
_STIR_FACTOR = 0x9E37


def to_bfloat16(xp: Elementwise, x: Value, nudge: Value) -> Value:
    """Round the magnitude of float32 `x` up if its lower half plus `nudge` carries, else down."""
    # x goes along because a carry could turn a NaN into an infinity or a zero.
    return xp.upper_half(xp.bitcast(x, torch.int32) + nudge, x)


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


def random_bits(xp: Elementwise, step: Value, position: Value, element: Value) -> Value:
    """32 bits that depend only on the step, the parameter's position and the element."""
    return mix(xp, mix(xp, mix(xp, step) + position) + element)


def stir(xp: Elementwise, bits: Value, word: Value) -> Value:
    """Make uniform `bits` depend on the bits of a float32. They stay uniform.

    Gradients of similar size take only a few dozen values in bfloat16. A hash of so few would leave gaps,
    whereas steps by the golden ratio spread them evenly.
    """
    return xp.low32(xp.low32(bits + (word ^ ((word >> 16) & 0xFFFF))) * _STIR_FACTOR)
