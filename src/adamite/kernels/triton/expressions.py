"""The elementwise functions as Triton source. Running a formula on `Expression`s writes its lines."""

import math
import struct
from collections.abc import Callable
from typing import Any

import torch

from adamite.maths.elementwise import BFLOAT16_QUIET_NAN, Elementwise, Limits
from adamite.maths.formats import rounding

# The Triton type in which the generated code holds each dtype.
TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    # A bfloat16 is held as its bits, so that it is always rounded by the integer code in `formats.rounding`.
    torch.bfloat16: "tl.uint16",
    # An int32 is unsigned, so that it wraps and shifts in zeros, as in the CPU kernel.
    torch.int32: "tl.uint32",
    torch.int16: "tl.int16",
    torch.int64: "tl.int64",
}


def float32_bits(x: float) -> int:
    return int.from_bytes(struct.pack("<f", x), "little")


def _operator(symbol: str, result: torch.dtype | None = None) -> Callable[["Expression", Any], Any]:
    return lambda x, y: x.xp.assign(f"{x} {symbol} {x.xp.operand_for(x, y)}", result or x.dtype)


def _reflected(symbol: str) -> Callable[["Expression", float], Any]:
    return lambda x, y: x.xp.assign(f"{x.xp.operand_for(x, y)} {symbol} {x}", x.dtype)


class Expression:
    """A variable in the generated source. Its operators write lines, and Python operands take its type."""

    def __init__(self, xp: "SourceOps", name: str, dtype: torch.dtype) -> None:
        self.xp, self.name, self.dtype = xp, name, dtype

    def __str__(self) -> str:
        return self.name

    __add__, __sub__, __mul__ = _operator("+"), _operator("-"), _operator("*")
    __radd__, __rsub__, __rmul__ = _reflected("+"), _reflected("-"), _reflected("*")
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __eq__ = _operator("==", torch.bool)
    __ne__ = _operator("!=", torch.bool)
    __gt__ = _operator(">", torch.bool)
    __lt__ = _operator("<", torch.bool)
    __ge__ = _operator(">=", torch.bool)
    __le__ = _operator("<=", torch.bool)

    def __neg__(self) -> "Expression":
        return self.xp.assign(f"-{self}", self.dtype)

    def __abs__(self) -> "Expression":
        return self.xp.assign(f"tl.abs({self})", self.dtype)

    def __truediv__(self, other: "Expression") -> "Expression":
        return self.xp.divide(self, other)

    def __rtruediv__(self, other: float) -> "Expression":
        return self.xp.divide(other, self)


class SourceOps(Elementwise):
    """The elementwise functions that write the body of one Triton function, and collect it in `lines`."""

    def __init__(self, compute: torch.dtype = torch.float64) -> None:
        self._compute = compute
        self._assigned: dict[str, Expression] = {}

    @property
    def lines(self) -> list[str]:
        return [f"{variable} = {text}" for text, variable in self._assigned.items()]

    def assign(self, text: str, dtype: torch.dtype) -> Expression:
        """Return a variable that holds the value of this source text.

        The same text always gives the same variable, even for a load. So all stores must come after `lines`.
        """
        return self._assigned.setdefault(text, Expression(self, f"x{len(self._assigned)}", dtype))

    def variable(self, x: Any) -> Expression:
        """Return `x` as a variable. A Python number becomes a float64; Triton would make it a float32."""
        if isinstance(x, Expression):
            return x
        if isinstance(x, bool):
            return self.truth(self.variable(float(x)))
        if math.isfinite(x):
            return self.assign(f"tl.full((), {float(x)}, tl.float64)", torch.float64)
        (bits,) = struct.unpack("q", struct.pack("d", x))
        return self.bitcast(self.assign(f"tl.full((), {bits}, tl.int64)", torch.int64), torch.float64)

    def truth(self, x: Expression) -> Expression:
        """Convert `x` to a bool through an integer, or Triton's interpreter would broadcast it as a float."""
        return self.assign(f"({x} != 0).to(tl.int32) != 0", torch.bool)

    def operand_for(self, model: Expression, x: Any) -> Any:
        """Prepare `x` to be combined with `model`. Beside a float64, a literal would lose precision."""
        return self.variable(x) if model.dtype == torch.float64 else x

    def where(self, condition: Expression, if_true: Any, if_false: Any) -> Expression:
        if_true = self.variable(if_true)
        return self.assign(
            f"tl.where({condition}, {if_true}, {self.operand_for(if_true, if_false)})", if_true.dtype
        )

    def number(self, condition: Expression) -> Expression:
        return self.assign(f"{self.variable(condition)}.to({TYPES[self._compute]})", self._compute)

    def divide(self, x: Any, y: Any) -> Expression:
        dtype = next(operand.dtype for operand in (x, y) if isinstance(operand, Expression))
        if dtype == torch.float32:  # Triton's plain division of float32 is approximate.
            return self.assign(f"tl.div_rn({x}, {y})", dtype)
        return self.assign(f"{self.variable(x)} / {self.variable(y)}", dtype)

    def sqrt(self, x: Any) -> Expression:
        x = self.variable(x)
        # Triton's plain square root of a float32 is approximate.
        return self.assign(f"tl.sqrt_rn({x})" if x.dtype == torch.float32 else f"tl.sqrt({x})", x.dtype)

    def divide_by_root(self, x: Any, square: Expression, scale: Any, offset: Expression) -> Expression:
        """Compute x / (scale·√square + offset), approximately if those two scalars allow it."""
        return self.assign(f"instructions.divide_by_root({x}, {square}, {scale}, {offset})", square.dtype)

    def power(self, x: Any, y: Any) -> Any:
        if isinstance(y, float) and y == -0.5:
            return self.reciprocal(self.sqrt(x))
        base, exponent = (self.cast(self.variable(operand), torch.float64) for operand in (x, y))
        return self.cast(self.assign(f"power({base}, {exponent})", torch.float64), self._compute)

    def maximum(self, x: Any, y: Any) -> Expression:
        x = self.variable(x)
        return self.where(x != x, x, self.where(x > y, x, y))

    def minimum(self, x: Any, y: Any) -> Expression:
        x = self.variable(x)
        return self.where(x != x, x, self.where(x < y, x, y))

    def at_most(self, x: Expression, limit: Any) -> Expression:
        return self.assign(f"tl.minimum({x}, {limit})", x.dtype)

    def at_least(self, x: Expression, limit: Any) -> Expression:
        return self.assign(f"tl.maximum({x}, {limit})", x.dtype)

    def bitcast(self, x: Expression, dtype: torch.dtype) -> Expression:
        return self.assign(f"{x}.to({TYPES[dtype]}, bitcast=True)", dtype)

    def cast(self, x: Expression, dtype: torch.dtype) -> Any:
        if x.dtype == dtype:
            return x
        if x.dtype == torch.bfloat16:
            return self.cast(self.assign(f"instructions.widen_bfloat16({x})", torch.float32), dtype)
        if (x.dtype, dtype) == (torch.int16, torch.int32):
            return self.assign(f"instructions.widen_int16({x})", dtype)
        if dtype == torch.bfloat16:
            return rounding.to_nearest_bfloat16(self, self.cast(x, torch.float32))
        return self.assign(f"{x}.to({TYPES[dtype]})", dtype)

    def upper_half(self, bits: Expression, x: Expression) -> Expression:
        bits_or_nan = self.where(x == x, bits, BFLOAT16_QUIET_NAN << 16)
        return self.assign(f"instructions.upper_half({bits_or_nan})", torch.bfloat16)

    # The remaining functions are only for scalars, which are float64.

    def exp(self, x: Any) -> Expression:
        return self.assign(f"tl.exp({self.variable(x)})", torch.float64)

    def log(self, x: Any) -> Expression:
        return self.assign(f"tl.log({self.variable(x)})", torch.float64)

    def floor(self, x: Any) -> Expression:
        return self.assign(f"tl.floor({self.variable(x)})", torch.float64)

    def remainder(self, x: Any, y: Any) -> Any:
        """Compute Python's `%`. If the rounded quotient is one too large, the exact residual shows it."""
        x, y = self.variable(x), self.variable(y)
        quotient = self.floor(x / y)
        residual: Any = self.where(quotient == 0.0, x, self.assign(f"tl.fma({-quotient}, {y}, {x})", x.dtype))
        return self.where((residual != 0.0) & ((residual < 0.0) ^ (y < 0.0)), residual + y, residual)

    def reciprocal(self, x: Any) -> Expression:
        return self.divide(1.0, self.variable(x))

    def single(self, x: Any) -> Any:
        return self.cast(self.cast(self.variable(x), torch.float32), torch.float64)


class QuickSourceOps(SourceOps):
    """Leaves out the rare cases, and collects the source of the tests that show whether that was right.

    Attributes:
        scalar_tests: The conditions on the row of scalars.
    """

    def __init__(self, compute: torch.dtype) -> None:
        super().__init__(compute)
        self.scalar_tests: list[str] = []
        # The lowest of each variable's limits, by the variable's name.
        self._limits: dict[str, float] = {}

    @property
    def element_tests(self) -> list[str]:
        """The conditions on the elements, each of which gives a bool for each thread."""
        return [f"instructions.is_within({x}, {float32_bits(limit)})" for x, limit in self._limits.items()]

    def shortcut(self, limits: Limits, quick: Callable[[], Any], general: Callable[[], Any]) -> Any:
        for x, limit in limits:
            self._limits[x.name] = min(limit, self._limits.get(x.name, limit))
        return quick()

    def divide_by_root(self, x: Any, square: Expression, scale: Any, offset: Expression) -> Expression:
        self.scalar_tests.append(f"instructions.allows_approximation({scale}, {offset})")
        return self.assign(
            f"instructions.quick_divide_by_root({x}, {square}, {scale}, {offset})", square.dtype
        )
