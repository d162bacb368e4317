"""`Elementwise` for Triton: running the rule on these objects writes the kernel's source."""

from collections.abc import Callable
from typing import Any

import torch

from adamite.maths import rounding
from adamite.maths.coefficients import Symbol
from adamite.maths.elementwise import Limits, upper_half

TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    # bfloat16 travels as its bits, so that all its roundings are the integer ones of `maths.rounding`.
    torch.bfloat16: "tl.uint16",
    # Unsigned, so that it wraps and shifts in zeros, as the CPU kernel's does.
    torch.int32: "tl.uint32",
    torch.int16: "tl.int16",
    torch.int64: "tl.int64",
}


def _operator(symbol: str, result: torch.dtype | None = None) -> Callable[["Expression", Any], Any]:
    return lambda x, y: x.xp.assign(f"{x} {symbol} {y}", result or x.dtype)


def _reflected(symbol: str) -> Callable[["Expression", float], Any]:
    return lambda x, y: x.xp.assign(f"{y} {symbol} {x}", x.dtype)


class Expression(Symbol):
    """A variable of the function being written. A Python number beside it takes its type."""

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

    # The rest is for the coefficients, which are float64.

    def __pow__(self, exponent: "Expression | float") -> Any:
        if isinstance(exponent, float) and abs(exponent) == 0.5:
            return self.xp.sqrt(self) if exponent > 0 else 1 / self.xp.sqrt(self)
        return self.xp.assign(f"power({self}, {self.xp.number(exponent)})", self.dtype)

    def __rpow__(self, base: float) -> Any:
        return self.xp.number(base) ** self

    def select(self, if_true: Any, if_false: Any) -> Any:
        return self.xp.where(self, self.xp.number(if_true), self.xp.number(if_false))


class SourceOps:
    def __init__(self) -> None:
        self._assigned: dict[str, Expression] = {}

    @property
    def lines(self) -> list[str]:
        return [f"{variable} = {text}" for text, variable in self._assigned.items()]

    def assign(self, text: str, dtype: torch.dtype) -> Expression:
        """The same text gives the same variable, so all stores have to come after these lines."""
        return self._assigned.setdefault(text, Expression(self, f"x{len(self._assigned)}", dtype))

    def number(self, x: Any) -> Expression:
        """A Python number as a float64 variable. By itself, Triton would take it for a float32."""
        return (
            x
            if isinstance(x, Expression)
            else self.assign(f"tl.full((), {float(x)}, tl.float64)", torch.float64)
        )

    def where(self, condition: Expression, if_true: Expression, if_false: Any) -> Expression:
        return self.assign(f"tl.where({condition}, {if_true}, {if_false})", if_true.dtype)

    def divide(self, x: Expression | float, y: Expression | float) -> Expression:
        dtype = next(operand.dtype for operand in (x, y) if isinstance(operand, Expression))
        # In float32, Triton's plain division is approximate.
        return self.assign(f"tl.div_rn({x}, {y})" if dtype == torch.float32 else f"{x} / {y}", dtype)

    def sqrt(self, x: Expression) -> Expression:
        # In float32, Triton's plain root is approximate.
        return self.assign(f"tl.sqrt_rn({x})" if x.dtype == torch.float32 else f"tl.sqrt({x})", x.dtype)

    def maximum(self, x: Expression, y: Expression) -> Expression:
        return self.where((x > y) | (x != x), x, y)

    def at_most(self, x: Expression, limit: Any) -> Expression:
        return self.assign(f"tl.minimum({x}, {limit})", x.dtype)

    def at_least(self, x: Expression, limit: Any) -> Expression:
        return self.assign(f"tl.maximum({x}, {limit})", x.dtype)

    def shortcut(self, limits: Limits, quick: Callable[[], Any], general: Callable[[], Any]) -> Any:
        return general()

    def gate(self, coefficient: Expression, x: Expression) -> Expression:
        return self.where(coefficient != 0, x, 0.0)

    def may_hold_zero(self, x: Expression) -> bool:
        return True

    def low32(self, x: Expression) -> Expression:
        return x

    def upper_half(self, bits: Expression, x: Expression) -> Any:
        return upper_half(self, bits, x)

    def bitcast(self, x: Expression, dtype: torch.dtype) -> Expression:
        return self.assign(f"{x}.to({TYPES[dtype]}, bitcast=True)", dtype)

    def cast(self, x: Expression, dtype: torch.dtype) -> Any:
        if x.dtype == dtype:
            return x
        if x.dtype == torch.bfloat16:
            bits = self.assign(f"{x}.to({TYPES[torch.int32]})", torch.int32)
            return self.cast(self.bitcast(bits << 16, torch.float32), dtype)
        if dtype == torch.bfloat16:
            return rounding.to_nearest_bfloat16(self, self.cast(x, torch.float32))
        return self.assign(f"{x}.to({TYPES[dtype]})", dtype)
