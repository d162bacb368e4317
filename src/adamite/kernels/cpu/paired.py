"""Loops over 16-bit data, which would be busy converting it if each element had a 32-bit lane to itself.

Two neighbours share a 32-bit word. The first half of the lanes takes the words' lower elements and the second
half their upper ones, so they widen and narrow by shifts and masks, with no shuffle.
"""

from collections.abc import Sequence
from typing import Any

import torch

from adamite.kernels.cpu.lanes import Lanes, VectorOps
from adamite.kernels.cpu.words import Word
from adamite.maths.formats import packing
from adamite.maths.formats.packing import KNEE, M_BASE, M_BITS, M_DROPS, SIGN, V_BASE, V_DROPS, V_FIELD

_EXPONENT, _ONE = 0x7F80, 0x3F80


class PairedOps(VectorOps):
    """A 16-bit value stays in the upper half of its lane, and may have its 16-bit lanes as `narrow`."""

    def __init__(self, builder: Any, width: int, has_float32: bool) -> None:
        super().__init__(builder, width)
        self.packing = _PackingInNarrowLanes
        # Which element each 16-bit lane holds. Beside float32 arrays, the order is one in which those can be
        # taken apart within 128 bits: x86 is slow to move elements further.
        self._order = [*range(width)]
        if has_float32:
            run = min(width, 2 * self.REGISTER)
            firsts = [
                (start + x, start + x + run // 2)
                for start in range(0, width, run)
                for x in range(0, run // 2, 4)
            ]
            self._order = [first + x for pair in firsts for first in pair for x in range(4)]
        self._elements = self._order[::2] + self._order[1::2]

    def offsets(self) -> Lanes:
        return self.constant(self._elements, torch.int32)

    def load(self, address: Word, index: Word, dtype: torch.dtype) -> Lanes:
        loaded = super().load(address, index, dtype)
        if dtype == torch.float32:
            return self._picked(loaded, self._elements)
        wide = self.spread(narrow := self._picked(loaded, self._order))
        x = self.bitcast(wide, torch.float32) if dtype.is_floating_point else Lanes(self, wide.value, dtype)
        x.narrow = narrow
        return x

    def store(self, address: Word, index: Word, x: Lanes) -> None:
        if x.dtype == torch.float32:
            super().store(address, index, self._picked(x, map(self._elements.index, range(self.width))))
            return
        whole = x if x.rounded_from is None else self.bitcast(x.rounded_from, torch.int32)
        upper = self.upper_halves(whole) if x.narrow is None else x.narrow
        if x.rounded_from is not None:
            # Rounding here, in 16-bit lanes, takes a fifth fewer instructions than rounding each float.
            # Taking 1 off the lower half makes a tie round down beside an even upper half.
            even, odd = self._halves(whole)
            lower = self.call("usub.sat", self._in_order(even, odd << 16), (upper ^ -1) & 1)
            upper = upper + (lower >> 15)
        super().store(address, index, self._picked(upper, map(self._order.index, range(self.width))))

    def spread(self, narrow: Lanes) -> Lanes:
        """Each 16-bit lane as the upper half of an int32."""
        words = VectorOps(self.builder, self.width // 2).bitcast(narrow, torch.int32)
        return Lanes(self, self.pick(words << 16, words & 0xFFFF0000, range(self.width)), torch.int32)

    def upper_halves(self, x: Lanes) -> Lanes:
        even, odd = self._halves(x)
        return self._in_order(even >> 16, odd)

    def narrow_mask(self, condition: Lanes) -> Lanes:
        """−1 or 0, in 16-bit lanes."""
        wide = Lanes(self, self.builder.sext(condition.value, self.vector_type(torch.int32)), torch.int32)
        return self._in_order(*self._halves(wide))

    def _halves(self, x: Lanes) -> list[Lanes]:
        half = VectorOps(self.builder, self.width // 2)
        return [half.bitcast(part, torch.int32) for part in half.parts_of(x)]

    def _in_order(self, even: Lanes, odd: Lanes) -> Lanes:
        """The lower half of each word of `even`, in turn with the upper half of each word of `odd`."""
        alternating = [lane + self.width * (lane % 2) for lane in range(self.width)]
        halves = self.bitcast(even, torch.int16), self.bitcast(odd, torch.int16)
        return Lanes(self, self.pick(*halves, alternating), torch.int16)

    def _picked(self, x: Lanes, lanes: Any) -> Lanes:
        return Lanes(self, self.pick(x, x, [*lanes]), x.dtype if x.dtype.itemsize == 4 else torch.int16)

    def cast(self, x: Lanes, dtype: torch.dtype) -> Lanes:
        if (x.dtype, dtype) == (torch.float32, torch.bfloat16):
            rounded = super().cast(x, dtype)
            rounded.rounded_from = x
            return rounded
        if {x.dtype, dtype} != {torch.int16, torch.int32}:
            return super().cast(x, dtype)
        shift = self.builder.shl if dtype == torch.int16 else self.builder.ashr
        return Lanes(self, shift(x.value, self.constant([16] * self.width, torch.int32).value), dtype)

    def widened(self, x: Lanes) -> Lanes:
        return self.bitcast(x & 0xFFFF0000, torch.float32)

    def upper_half(self, bits: Lanes, x: Lanes) -> Lanes:
        # Every NaN here comes from 16 bits, from the processor or from `engine.safeguards.judge`.
        # So its lower half is zero, and rounding cannot carry out of it.
        return bits


class _PackingInNarrowLanes:
    """`maths.packing` for values within its range. Most of that concerns only the upper half of a float32."""

    @staticmethod
    def unpack(xp: PairedOps, packed: Any) -> Sequence[Lanes]:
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
    def limit_gradient(xp: PairedOps, scale: Lanes, v: Lanes, grad: Lanes) -> Lanes:
        return grad

    @staticmethod
    def pack(xp: PairedOps, m: Lanes, v: Lanes, bits: Lanes) -> Lanes:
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
        packed = Lanes(xp, xp.spread(word).value, torch.int16)
        packed.narrow = word
        return packed
