"""The few operations, beyond Python's operators, that the rule and the storage formats are written in.

They are written against `xp`, an `Elementwise` namespace, so that the same lines compute with
tensors, emit the vector instructions of the CPU kernel and write the source of the Triton kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from adamite import _torch
from adamite.maths.coefficients import Scalar, select

# A tensor, or a variable of the kernel being generated.
Value: TypeAlias = Any
# Pairs of a float32 value and the largest that it may be.
Limits: TypeAlias = Sequence[tuple[Value, float]]


class Elementwise(Protocol):
    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value: ...

    def sqrt(self, x: Value) -> Value: ...

    def maximum(self, x: Value, y: Value) -> Value:
        """The larger of the two, or NaN if either is."""

    def at_most(self, x: Value, limit: Value) -> Value:
        """Integers must not be negative, and a NaN gives any result."""

    def at_least(self, x: Value, limit: Value) -> Value: ...

    def shortcut(self, limits: Limits, quick: Callable[[], Value], general: Callable[[], Value]) -> Value:
        """`general()`. `quick()` must equal it wherever each value is between zero and its limit.

        Only the CPU loop gains by this. It takes the quick way for a vector whose elements all allow it.
        """

    def gate(self, coefficient: Value, x: Value) -> Value:
        """`x`, or zero if its coefficient is, because 0·∞ would be NaN."""

    def may_hold_zero(self, x: Value) -> bool:
        """False only if it surely does not. Eager CPU tensors gain by this, since their `where` is slow."""

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        """Floats round to nearest even; integers keep their low bits."""

    def bitcast(self, x: Value, dtype: torch.dtype) -> Value: ...

    def low32(self, x: Value) -> Value:
        """An integer modulo 2³²."""

    def upper_half(self, bits: Value, x: Value) -> Value:
        """The upper half of int32 `bits` as a bfloat16, or NaN where `x` is."""


QUIET_NAN = 0x7FC0


def upper_half(xp: Elementwise, bits: Value, x: Value) -> Value:
    return xp.bitcast(xp.cast(xp.where(x == x, bits >> 16, QUIET_NAN), torch.int16), torch.bfloat16)


class TensorOps:
    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return select(condition, if_true, if_false)

    def sqrt(self, x: Value) -> Value:
        if isinstance(x, Tensor) and torch.is_grad_enabled():  # Only in a differentiable step.
            # The root's derivative at zero is infinite, and that of the square inside it zero: 0·∞ is NaN.
            is_zero = x == 0
            return (x.masked_fill(is_zero, 1) ** 0.5).masked_fill(is_zero, 0)
        return x**0.5

    def maximum(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.maximum(x, y)

    def at_most(self, x: Tensor, limit: Scalar) -> Tensor:
        return x.clamp_max(limit)

    def at_least(self, x: Tensor, limit: Scalar) -> Tensor:
        return x.clamp_min(limit)

    def shortcut(self, limits: Limits, quick: Callable[[], Value], general: Callable[[], Value]) -> Value:
        return general()

    def gate(self, coefficient: Scalar, x: Tensor) -> Scalar:
        dropped = coefficient == 0
        if isinstance(coefficient, Tensor) and coefficient.requires_grad:
            # x is the derivative with respect to the coefficient, even at zero.
            dropped = ~x.isfinite() & dropped
        return select(dropped, 0.0, x)

    def may_hold_zero(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or not x.is_cpu or _torch.dispatch_mode_is_active():
            return True
        return x.numel() > 0 and not x.abs().amin().item() > 0

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def bitcast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.resolve_neg().view(dtype)

    def low32(self, x: Value) -> Value:
        return (x.long() if isinstance(x, Tensor) else x) & 0xFFFFFFFF

    def upper_half(self, bits: Tensor, x: Tensor) -> Value:
        return upper_half(self, bits, x)


TENSOR_OPS = TensorOps()
