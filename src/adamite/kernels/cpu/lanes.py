"""`Elementwise` for LLVM vectors: running the rule on these emits the kernel's instructions.

The instructions are chosen here, fused multiply-adds included, and LLVM may not reorder them. So an
element gets the same bits in a vector as in the scalar tail, and vectorisation never depends on
what the optimiser can prove.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import torch
from llvmlite import ir

from adamite.kernels.cpu.compiler import FEATURES
from adamite.kernels.cpu.words import Word, intrinsic
from adamite.maths.elementwise import Elementwise, Limits
from adamite.maths.formats import rounding

_TYPES = {
    torch.float64: ir.DoubleType(),
    torch.float32: ir.FloatType(),
    torch.float16: ir.HalfType(),
    torch.bfloat16: ir.IntType(16),
    torch.int32: ir.IntType(32),
    torch.int16: ir.IntType(16),
    torch.int8: ir.IntType(8),
    torch.bool: ir.IntType(1),
}
_LANE_INDEX = ir.IntType(32)


def _operator(on_floats: str, on_integers: str) -> Callable[["Lanes", Any], "Lanes"]:
    def emit(x: "Lanes", y: Any) -> "Lanes":
        instruction = getattr(x.xp.builder, on_floats if x.dtype.is_floating_point else on_integers)
        return Lanes(x.xp, instruction(x.value, x.xp.like(x, y).value), x.dtype)

    return emit


def _comparison(symbol: str) -> Callable[["Lanes", Any], Any]:
    def emit(x: "Lanes", y: Any) -> "Lanes":
        builder = x.xp.builder
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = on_floats if x.dtype.is_floating_point else builder.icmp_signed
        return Lanes(x.xp, compare(symbol, x.value, x.xp.like(x, y).value), torch.bool)

    return emit


class Lanes:
    """A vector register. Integers wrap, and shift in zeros."""

    def __init__(self, xp: "VectorOps", value: Any, dtype: torch.dtype) -> None:
        self.xp, self.value, self.dtype = xp, value, dtype
        # If it is the product of these, a sum that takes it becomes a fused multiply-add.
        self.factors: tuple[Lanes, Lanes] | None = None
        # The float32 of which this is the nearest bfloat16.
        self.rounded_from: Lanes | None = None
        # The same 16-bit values in lanes of their own size, where `value` has wider ones.
        self.narrow: Lanes | None = None

    _plus = _operator("fadd", "add")
    _times = _operator("fmul", "mul")
    __truediv__ = _operator("fdiv", "")
    __and__ = _operator("", "and_")
    __or__ = _operator("", "or_")
    __xor__ = _operator("", "xor")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "lshr")
    __eq__ = _comparison("==")
    __ne__ = _comparison("!=")
    __gt__ = _comparison(">")
    __lt__ = _comparison("<")
    __ge__ = _comparison(">=")
    __le__ = _comparison("<=")

    def __mul__(self, other: Any) -> "Lanes":
        product = self._times(other)
        if self.dtype.is_floating_point:
            product.factors = self, other
        return product

    def __add__(self, other: Any) -> "Lanes":
        if not isinstance(other, Lanes):
            return self + self.xp.like(self, other) if other else Lanes(self.xp, self.value, self.dtype)
        for product, addend in ((self, other), (other, self)):
            if product.factors:
                return self.xp.call("fmuladd", *product.factors, addend)
        return self._plus(other)

    def __sub__(self, other: Any) -> "Lanes":
        return self.__add__(-other)

    def __rsub__(self, other: float) -> "Lanes":
        return -self + other

    def __rtruediv__(self, other: float) -> "Lanes":
        return self.xp.like(self, other) / self

    def __neg__(self) -> "Lanes":
        negate = self.xp.builder.fneg if self.dtype.is_floating_point else self.xp.builder.neg
        return Lanes(self.xp, negate(self.value), self.dtype)

    def __abs__(self) -> "Lanes":
        return self.xp.call("fabs", self)


class VectorOps(Elementwise):
    """Emits instructions on `width` elements at a time."""

    # How many float32 a register holds.
    REGISTER = 16 if "+avx512bw" in FEATURES else 8

    def __init__(self, builder: Any, width: int) -> None:
        self.builder, self.width = builder, width
        # What a condition becomes as a number.
        self.compute = torch.float32
        self.assumed: list[tuple[Lanes, float]] | None = None

    def offsets(self) -> Lanes:
        """Which element each lane holds, counted from the first."""
        return self.constant(list(range(self.width)), torch.int32)

    def vector_type(self, dtype: torch.dtype) -> Any:
        return ir.VectorType(_TYPES[dtype], self.width)

    def constant(self, values: list[Any], dtype: torch.dtype) -> Lanes:
        return Lanes(self, ir.Constant(self.vector_type(dtype), values), dtype)

    def like(self, model: Lanes, x: Any) -> Lanes:
        return x if isinstance(x, Lanes) else self.constant([x] * self.width, model.dtype)

    def splat(self, scalar: Any, dtype: torch.dtype) -> Lanes:
        """Every lane set to an LLVM scalar."""
        empty = ir.Constant(self.vector_type(dtype), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _LANE_INDEX(0))
        everywhere = ir.Constant(ir.VectorType(_LANE_INDEX, self.width), None)
        return Lanes(self, self.builder.shuffle_vector(first, empty, everywhere), dtype)

    def pick(self, x: Lanes, y: Lanes, lanes: Sequence[int]) -> Any:
        mask = ir.Constant(ir.VectorType(_LANE_INDEX, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(x.value, y.value, mask)

    def parts_of(self, x: Lanes) -> list[Lanes]:
        """A wider vector, cut into this width."""
        firsts = range(0, x.xp.width, self.width)
        return [Lanes(self, self.pick(x, x, range(first, first + self.width)), x.dtype) for first in firsts]

    def pointer(self, address: Word, index: Word, dtype: torch.dtype) -> Any:
        return self.builder.bitcast(
            address.pointer(index, _TYPES[dtype]), self.vector_type(dtype).as_pointer()
        )

    def load(self, address: Word, index: Word, dtype: torch.dtype) -> Lanes:
        pointer = self.pointer(address, index, dtype)
        return Lanes(self, self.builder.load(pointer, align=1, typ=self.vector_type(dtype)), dtype)

    def store(self, address: Word, index: Word, x: Lanes) -> None:
        self.builder.store(x.value, self.pointer(address, index, x.dtype), align=1)

    def prefetch(self, address: Word, index: Word, dtype: torch.dtype) -> None:
        """A hint, which never faults: it may point past the end of the tensor."""
        target = self.builder.bitcast(self.pointer(address, index, dtype), ir.IntType(8).as_pointer())
        intrinsic(self.builder, "llvm.prefetch.p0", ir.VoidType(), target, *map(_LANE_INDEX, (0, 3, 1)))

    def call(self, name: str, *operands: Lanes) -> Lanes:
        dtype = operands[0].dtype
        name = f"llvm.{name}.v{self.width}{'f' if dtype.is_floating_point else 'i'}{8 * dtype.itemsize}"
        return Lanes(
            self, intrinsic(self.builder, name, self.vector_type(dtype), *[x.value for x in operands]), dtype
        )

    def where(self, condition: Lanes | bool, if_true: Any, if_false: Any) -> Any:
        model: Any = next(x for x in (if_true, if_false, condition) if isinstance(x, Lanes))
        first, second = self.like(model, if_true).value, self.like(model, if_false).value
        # Even a known choice gives no bare product to fuse into a later sum, so all variants round alike.
        if isinstance(condition, bool):
            return Lanes(self, first if condition else second, model.dtype)
        return Lanes(self, self.builder.select(condition.value, first, second), model.dtype)

    def number(self, condition: Lanes) -> Lanes:
        return Lanes(self, self.builder.uitofp(condition.value, self.vector_type(self.compute)), self.compute)

    def power(self, x: Lanes, y: Lanes) -> Lanes:
        return self.call("pow", x, y)

    def sqrt(self, x: Lanes) -> Lanes:
        return self.call("sqrt", x)

    def shortcut(self, limits: Limits, quick: Callable[[], Any], general: Callable[[], Any]) -> Any:
        if self.assumed is None:
            return general()
        for x, limit in limits:
            self.assume(x, limit)
        result = quick()
        # `general` gives no bare product to fuse into a later sum, and both ways must round alike.
        for x in result if isinstance(result, tuple) else [result]:
            x.factors = None
        return result

    def assuming_shortcuts(self, emit: Callable[[], Any]) -> tuple[Any, Any]:
        """What `emit` gives if every `shortcut` is taken, and an LLVM flag for whether all lanes allow that.

        The flag is None if there was no shortcut.
        """
        self.assumed = []
        result, limits, self.assumed = emit(), self.assumed, None
        tightest = {id(x): (x, limit) for x, limit in sorted(limits, key=itemgetter(1), reverse=True)}
        if not tightest:
            return result, None
        # Positive floats are in the order of their bits, and negative ones and NaN come after them all.
        flags = []
        for x, limit in tightest.values():
            kind = torch.int32 if x.dtype.is_floating_point else x.dtype
            bits, top = self.bitcast(x, kind), self.bitcast(self.like(x, limit), kind)
            xp = VectorOps(self.builder, min(self.width, self.REGISTER * 4 // kind.itemsize))
            largest = reduce(partial(xp.call, "umax"), xp.parts_of(bits))
            exceeds = self.builder.icmp_unsigned(">", largest.value, xp.parts_of(top)[0].value)
            # As words, so that the flags of both widths can be joined before they leave the vector unit.
            words = ir.VectorType(_LANE_INDEX, xp.width * kind.itemsize // 4)
            flags.append(self.builder.bitcast(self.builder.sext(exceeds, xp.vector_type(kind)), words))
        joined = reduce(self.builder.or_, flags)
        whole = ir.IntType(32 * joined.type.count)
        return result, self.builder.icmp_signed("==", self.builder.bitcast(joined, whole), whole(0))

    def assume(self, x: Lanes, limit: float) -> None:
        """Within `assuming_shortcuts`: the result holds only if `x` is between zero and the limit."""
        assert self.assumed is not None
        self.assumed.append((x, limit))

    def bitcast(self, x: Lanes, dtype: torch.dtype) -> Lanes:
        return Lanes(self, self.builder.bitcast(x.value, self.vector_type(dtype)), dtype)

    def cast(self, x: Lanes, dtype: torch.dtype) -> Lanes:
        if x.dtype == dtype:
            return x
        if x.dtype == torch.bfloat16:
            bits = Lanes(self, self.builder.zext(x.value, self.vector_type(torch.int32)), torch.int32)
            return self.cast(self.bitcast(bits << 16, torch.float32), dtype)
        if dtype == torch.bfloat16:
            rounded: Lanes = rounding.to_nearest_bfloat16(self, self.cast(x, torch.float32))
            return rounded
        if {x.dtype, dtype} == {torch.float64, torch.float16}:  # No instruction does this directly.
            return self.cast(self.cast(x, torch.float32), dtype)
        widen, narrow = ("fpext", "fptrunc") if dtype.is_floating_point else ("sext", "trunc")
        convert = getattr(self.builder, widen if dtype.itemsize > x.dtype.itemsize else narrow)
        return Lanes(self, convert(x.value, self.vector_type(dtype)), dtype)
