"""Vector instructions for loops over 16-bit data, in which conversions would otherwise take much of the time.

Two neighbouring elements share a 32-bit word in memory. The first half of the lanes takes the words' lower
elements and the second half takes their upper ones, so they widen and narrow by shifts and masks, with no
shuffle. Without this, a step takes 1.07 to 1.25 times as long.
"""

from collections.abc import Sequence
from typing import Any

import torch

from adamite.kernels.cpu.vectors import Vector, VectorOps
from adamite.kernels.cpu.words import Word
from adamite.maths.formats import packing
from adamite.maths.formats.packing import KNEE, M_BASE, M_BITS, M_DROPS, SIGN, V_BASE, V_DROPS, V_FIELD

# The exponent field and the number 1, as the bits of a bfloat16.
_EXPONENT, _ONE = 0x7F80, 0x3F80


class PairedOps(VectorOps):
    """`VectorOps` that keep each 16-bit value in the upper half of a 32-bit lane."""

    def __init__(self, builder: Any, width: int, has_float32: bool) -> None:
        super().__init__(builder, width)
        self.packing = _PackingInNarrowLanes
        # The element that each 16-bit lane holds. If the loop also has float32 arrays, the order lets them be
        # shuffled within 128 bits, because x86 is slow to move elements further.
        self._order = [*range(width)]
        if has_float32:
            run = min(width, 2 * self.REGISTER)
            firsts = [
                (start + offset, start + offset + run // 2)
                for start in range(0, width, run)
                for offset in range(0, run // 2, 4)
            ]
            self._order = [first + offset for pair in firsts for first in pair for offset in range(4)]
        # The element that each 32-bit lane holds.
        self._elements = self._order[::2] + self._order[1::2]

    def offsets(self) -> Vector:
        return self.constant(self._elements, torch.int32)

    def load(self, address: Word, index: Word, dtype: torch.dtype) -> Vector:
        loaded = super().load(address, index, dtype)
        if dtype == torch.float32:
            return self._permute(loaded, self._elements)
        wide = self.spread(narrow := self._permute(loaded, self._order))
        x = self.bitcast(wide, torch.float32) if dtype.is_floating_point else Vector(self, wide.value, dtype)
        x.narrow = narrow
        return x

    def store(self, address: Word, index: Word, x: Vector) -> None:
        if x.dtype == torch.float32:
            super().store(address, index, self._permute(x, map(self._elements.index, range(self.width))))
            return
        wide = x if x.rounded_from is None else self.bitcast(x.rounded_from, torch.int32)
        upper = self.upper_halves(wide) if x.narrow is None else x.narrow
        if x.rounded_from is not None:
            # Rounding here, in 16-bit lanes, takes a fifth fewer instructions than rounding each float.
            # Taking 1 off the lower half makes a tie round down beside an even upper half.
            even, odd = self._halves(wide)
            lower = self.call("usub.sat", self._interleave(even, odd << 16), (upper ^ -1) & 1)
            upper = upper + (lower >> 15)
        super().store(address, index, self._permute(upper, map(self._order.index, range(self.width))))

    def spread(self, narrow: Vector) -> Vector:
        """Move each 16-bit lane into the upper half of an int32."""
        words = VectorOps(self.builder, self.width // 2).bitcast(narrow, torch.int32)
        return Vector(self, self.shuffle(words << 16, words & 0xFFFF0000, range(self.width)), torch.int32)

    def upper_halves(self, x: Vector) -> Vector:
        """Gather the upper half of each 32-bit lane into 16-bit lanes. This undoes `spread`."""
        even, odd = self._halves(x)
        return self._interleave(even >> 16, odd)

    def narrow_mask(self, condition: Vector) -> Vector:
        """Convert a condition to −1 or 0, in 16-bit lanes."""
        wide = Vector(self, self.builder.sext(condition.value, self.vector_type(torch.int32)), torch.int32)
        return self._interleave(*self._halves(wide))

    def _halves(self, x: Vector) -> list[Vector]:
        """Split a vector into the lanes of its even elements and those of its odd ones, as int32."""
        half = VectorOps(self.builder, self.width // 2)
        return [half.bitcast(part, torch.int32) for part in half.split(x)]

    def _interleave(self, even: Vector, odd: Vector) -> Vector:
        """Interleave the lower halves of the words of `even` with the upper halves of those of `odd`."""
        alternating = [lane + self.width * (lane % 2) for lane in range(self.width)]
        halves = self.bitcast(even, torch.int16), self.bitcast(odd, torch.int16)
        return Vector(self, self.shuffle(*halves, alternating), torch.int16)

    def _permute(self, x: Vector, lanes: Any) -> Vector:
        return Vector(self, self.shuffle(x, x, [*lanes]), x.dtype if x.dtype.itemsize == 4 else torch.int16)

    def cast(self, x: Vector, dtype: torch.dtype) -> Vector:
        if (x.dtype, dtype) == (torch.float32, torch.bfloat16):
            rounded = super().cast(x, dtype)
            rounded.rounded_from = x
            return rounded
        if {x.dtype, dtype} != {torch.int16, torch.int32}:
            return super().cast(x, dtype)
        shift = self.builder.shl if dtype == torch.int16 else self.builder.ashr
        return Vector(self, shift(x.value, self.constant([16] * self.width, torch.int32).value), dtype)

    def widened(self, x: Vector) -> Vector:
        return self.bitcast(x & 0xFFFF0000, torch.float32)

    def upper_half(self, bits: Vector, x: Vector) -> Vector:
        # Every NaN here comes from a 16-bit value, from the processor, or from `Safeguards.decide`.
        # So its lower half is zero, and rounding cannot carry out of it.
        return bits


class _PackingInNarrowLanes:
    """A quicker `formats.packing`, which assumes that all values are within the packed range.

    Most of the packing concerns only the upper half of a float32, so it is done in 16-bit lanes.
    """

    @staticmethod
    def unpack(xp: PairedOps, packed: Any) -> Sequence[Vector]:
        word = packed.narrow
        xp.assume(field := word & V_FIELD, packing.NEARLY_FULL_FIELD - (8 << M_BITS))
        v = (field >> 1) + (V_BASE << (V_DROPS - 16))
        unit = (((v >> 1) + (_ONE >> 1)) & _EXPONENT) | (word & SIGN)
        # Adding exponents multiplies by the unit, which leaves one subtraction to be made in floats.
        knee = unit - (_ONE - (M_BASE << (M_DROPS - 16)))
        with_knee = ((word << (16 - M_BITS)) >> (32 - M_BITS - M_DROPS)) + knee
        floats = [
            xp.bitcast(xp.spread(x), torch.float32) for x in (with_knee, knee, xp.where(field != 0, v, 0))
        ]
        return floats[0] - floats[1], floats[2]

    @staticmethod
    def limit_gradient(xp: PairedOps, scale: Vector, v: Vector, grad: Vector) -> Vector:
        return grad

    @staticmethod
    def pack(xp: PairedOps, m: Vector, v: Vector, bits: Vector) -> Vector:
        v_nudge, m_nudge = packing.nudges(xp, bits)
        v_head = xp.upper_halves(xp.bitcast(v, torch.int32) + v_nudge) >> (V_DROPS - 16)
        v_head = xp.call("umax", v_head, xp.narrow_mask(v == 0.0) + (V_BASE + 1))
        sign = xp.upper_halves(m) & SIGN
        per_unit = (((packing.INVERSE_ROOT - v_head) << 3) & _EXPONENT) | sign
        units = m * xp.bitcast(xp.spread(per_unit), torch.float32) + KNEE
        xp.assume(v, packing.LARGEST_V)
        xp.assume(units, packing.M_TOP)
        m_head = xp.upper_halves(xp.bitcast(units, torch.int32) + m_nudge) >> (M_DROPS - 16)
        word = ((v_head << M_BITS) + m_head - ((V_BASE << M_BITS) + M_BASE)) | sign
        packed = Vector(xp, xp.spread(word).value, torch.int16)
        packed.narrow = word
        return packed
