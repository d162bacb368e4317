"""The elementwise functions as LLVM vector instructions. Running a formula on `Vector`s emits its code.

Every instruction is chosen here, fused multiply-adds included, and LLVM may not reorder them. So an element
gets the same bits in a vector as in the scalar tail, and vectorisation never depends on what the optimiser
can prove.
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


def _operator(on_floats: str, on_integers: str) -> Callable[["Vector", Any], "Vector"]:
    def emit(x: "Vector", y: Any) -> "Vector":
        instruction = getattr(x.xp.builder, on_floats if x.dtype.is_floating_point else on_integers)
        return Vector(x.xp, instruction(x.value, x.xp.like(x, y).value), x.dtype)

    return emit


def _comparison(symbol: str) -> Callable[["Vector", Any], Any]:
    def emit(x: "Vector", y: Any) -> "Vector":
        builder = x.xp.builder
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = on_floats if x.dtype.is_floating_point else builder.icmp_signed
        return Vector(x.xp, compare(symbol, x.value, x.xp.like(x, y).value), torch.bool)

    return emit


class Vector:
    """A vector in the generated code. Its operators emit instructions. Integers wrap, and shift in zeros."""

    def __init__(self, xp: "VectorOps", value: Any, dtype: torch.dtype) -> None:
        self.xp, self.value, self.dtype = xp, value, dtype
        # If this vector is a product, its factors. Adding to it then emits a fused multiply-add.
        self.factors: tuple[Vector, Vector] | None = None
        # Only `PairedOps` sets the next two. If this is a bfloat16, the float32 that it was rounded from.
        self.rounded_from: Vector | None = None
        # If `value` keeps 16-bit values in 32-bit lanes, the same values in 16-bit lanes.
        self.narrow: Vector | None = None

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

    def __mul__(self, other: Any) -> "Vector":
        product = self._times(other)
        if self.dtype.is_floating_point:
            product.factors = self, other
        return product

    def __add__(self, other: Any) -> "Vector":
        if not isinstance(other, Vector):
            return self + self.xp.like(self, other) if other else Vector(self.xp, self.value, self.dtype)
        for product, addend in ((self, other), (other, self)):
            if product.factors:
                return self.xp.call("fmuladd", *product.factors, addend)
        return self._plus(other)

    def __sub__(self, other: Any) -> "Vector":
        return self.__add__(-other)

    def __rsub__(self, other: float) -> "Vector":
        return -self + other

    def __rtruediv__(self, other: float) -> "Vector":
        return self.xp.like(self, other) / self

    def __neg__(self) -> "Vector":
        negate = self.xp.builder.fneg if self.dtype.is_floating_point else self.xp.builder.neg
        return Vector(self.xp, negate(self.value), self.dtype)

    def __abs__(self) -> "Vector":
        return self.xp.call("fabs", self)

    def lanes(self, indices: Sequence[int]) -> "Vector":
        """Return a vector of these lanes, which may be more or fewer than this one has."""
        xp = VectorOps(self.xp.builder, len(indices))
        return Vector(xp, xp.shuffle(self, self, indices), self.dtype)


class VectorOps(Elementwise):
    """The elementwise functions, with loads and stores, on vectors of `width` elements."""

    # How many float32 a register holds.
    REGISTER = 16 if "+avx512bw" in FEATURES else 8

    def __init__(self, builder: Any, width: int) -> None:
        self.builder, self.width = builder, width
        # The dtype to which `number` converts a condition.
        self.compute = torch.float32
        # Within `assuming_shortcuts`: each value whose range has been assumed, with its upper limit.
        self.assumed: list[tuple[Vector, float]] | None = None

    def offsets(self) -> Vector:
        """Return the index of the element that each lane holds, counted from the vector's first element."""
        return self.constant(list(range(self.width)), torch.int32)

    def vector_type(self, dtype: torch.dtype) -> Any:
        return ir.VectorType(_TYPES[dtype], self.width)

    def constant(self, values: list[Any], dtype: torch.dtype) -> Vector:
        return Vector(self, ir.Constant(self.vector_type(dtype), values), dtype)

    def like(self, model: Vector, x: Any) -> Vector:
        """Return `x` as a vector. A Python number takes the dtype of `model`."""
        return x if isinstance(x, Vector) else self.constant([x] * self.width, model.dtype)

    def splat(self, scalar: Any, dtype: torch.dtype) -> Vector:
        """Broadcast an LLVM scalar to every lane."""
        empty = ir.Constant(self.vector_type(dtype), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _LANE_INDEX(0))
        everywhere = ir.Constant(ir.VectorType(_LANE_INDEX, self.width), None)
        return Vector(self, self.builder.shuffle_vector(first, empty, everywhere), dtype)

    def repeat(self, x: Vector) -> Vector:
        """Broadcast a vector of one lane to every lane."""
        return Vector(self, x.lanes([0] * self.width).value, x.dtype)

    def shuffle(self, x: Vector, y: Vector, lanes: Sequence[int]) -> Any:
        """Return an LLVM vector of these lanes, which are numbered through `x` and then `y`."""
        mask = ir.Constant(ir.VectorType(_LANE_INDEX, len(lanes)), list(lanes))
        return self.builder.shuffle_vector(x.value, y.value, mask)

    def split(self, x: Vector) -> list[Vector]:
        """Cut a wider vector into vectors of this width."""
        firsts = range(0, x.xp.width, self.width)
        return [
            Vector(self, self.shuffle(x, x, range(first, first + self.width)), x.dtype) for first in firsts
        ]

    def pointer(self, address: Word, index: Word, dtype: torch.dtype) -> Any:
        return self.builder.bitcast(
            address.pointer(index, _TYPES[dtype]), self.vector_type(dtype).as_pointer()
        )

    def load(self, address: Word, index: Word, dtype: torch.dtype) -> Vector:
        pointer = self.pointer(address, index, dtype)
        return Vector(self, self.builder.load(pointer, align=1, typ=self.vector_type(dtype)), dtype)

    def store(self, address: Word, index: Word, x: Vector) -> None:
        self.builder.store(x.value, self.pointer(address, index, x.dtype), align=1)

    def prefetch(self, address: Word, index: Word, dtype: torch.dtype) -> None:
        """Emit a prefetch hint. It never faults, so it may point past the end of the tensor."""
        target = self.builder.bitcast(self.pointer(address, index, dtype), ir.IntType(8).as_pointer())
        intrinsic(self.builder, "llvm.prefetch.p0", ir.VoidType(), target, *map(_LANE_INDEX, (0, 3, 1)))

    def call(self, name: str, *operands: Vector) -> Vector:
        """Emit the LLVM intrinsic of this name, whose result has the type of its operands."""
        dtype = operands[0].dtype
        name = f"llvm.{name}.v{self.width}{'f' if dtype.is_floating_point else 'i'}{8 * dtype.itemsize}"
        return Vector(
            self, intrinsic(self.builder, name, self.vector_type(dtype), *[x.value for x in operands]), dtype
        )

    def where(self, condition: Vector | bool, if_true: Any, if_false: Any) -> Any:
        model: Any = next(x for x in (if_true, if_false, condition) if isinstance(x, Vector))
        first, second = self.like(model, if_true).value, self.like(model, if_false).value
        # A known condition drops the `factors` as a select does, so that specialized loops round alike.
        if isinstance(condition, bool):
            return Vector(self, first if condition else second, model.dtype)
        return Vector(self, self.builder.select(condition.value, first, second), model.dtype)

    def number(self, condition: Vector) -> Vector:
        return Vector(
            self, self.builder.uitofp(condition.value, self.vector_type(self.compute)), self.compute
        )

    def power(self, x: Vector, y: Vector) -> Vector:
        return self.call("pow", x, y)

    def sqrt(self, x: Vector) -> Vector:
        return self.call("sqrt", x)

    def shortcut(self, limits: Limits, quick: Callable[[], Any], general: Callable[[], Any]) -> Any:
        if self.assumed is None:
            return general()
        for x, limit in limits:
            self.assume(x, limit)
        result = quick()
        # The results of `general` are never fused into a later sum, and both ways must round alike.
        for x in result if isinstance(result, tuple) else [result]:
            x.factors = None
        return result

    def assuming_shortcuts(self, emit: Callable[[], Any]) -> tuple[Any, Any]:
        """Call `emit` with every `shortcut` taken, and then test whether all lanes allow that.

        Returns:
            The result of `emit`, and the test as an LLVM flag. The flag is None if there was no shortcut.
        """
        self.assumed = []
        result, limits, self.assumed = emit(), self.assumed, None
        tightest = {id(x): (x, limit) for x, limit in sorted(limits, key=itemgetter(1), reverse=True)}
        if not tightest:
            return result, None
        # As unsigned integers, positive floats keep their order, and negative ones and NaN come after them.
        # So one comparison of the bits tests both ends of the range.
        flags = []
        for x, limit in tightest.values():
            integer = torch.int32 if x.dtype.is_floating_point else x.dtype
            bits, limit_bits = self.bitcast(x, integer), self.bitcast(self.like(x, limit), integer)
            xp = VectorOps(self.builder, min(self.width, self.REGISTER * 4 // integer.itemsize))
            largest = reduce(partial(xp.call, "umax"), xp.split(bits))
            exceeds = self.builder.icmp_unsigned(">", largest.value, xp.split(limit_bits)[0].value)
            # In 32-bit lanes, the flags of both widths can be joined before they leave the vector unit.
            words = ir.VectorType(_LANE_INDEX, xp.width * integer.itemsize // 4)
            flags.append(self.builder.bitcast(self.builder.sext(exceeds, xp.vector_type(integer)), words))
        joined = reduce(self.builder.or_, flags)
        all_bits = ir.IntType(32 * joined.type.count)
        return result, self.builder.icmp_signed("==", self.builder.bitcast(joined, all_bits), all_bits(0))

    def assume(self, x: Vector, limit: float) -> None:
        """Make `assuming_shortcuts` test that `x` is between zero and the limit."""
        assert self.assumed is not None
        self.assumed.append((x, limit))

    def bitcast(self, x: Vector, dtype: torch.dtype) -> Vector:
        return Vector(self, self.builder.bitcast(x.value, self.vector_type(dtype)), dtype)

    def cast(self, x: Vector, dtype: torch.dtype) -> Vector:
        if x.dtype == dtype:
            return x
        if x.dtype == torch.bfloat16:
            bits = Vector(self, self.builder.zext(x.value, self.vector_type(torch.int32)), torch.int32)
            return self.cast(self.bitcast(bits << 16, torch.float32), dtype)
        if dtype == torch.bfloat16:
            rounded: Vector = rounding.to_nearest_bfloat16(self, self.cast(x, torch.float32))
            return rounded
        if {x.dtype, dtype} == {torch.float64, torch.float16}:  # No instruction does this directly.
            return self.cast(self.cast(x, torch.float32), dtype)
        widen, narrow = ("fpext", "fptrunc") if dtype.is_floating_point else ("sext", "trunc")
        convert = getattr(self.builder, widen if dtype.itemsize > x.dtype.itemsize else narrow)
        return Vector(self, convert(x.value, self.vector_type(dtype)), dtype)
