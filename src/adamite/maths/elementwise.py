"""The few operations, beyond Python's operators, that formulas and the storage formats are written in.

They are written against `xp`, an `Elementwise` namespace, so that the same lines compute with
tensors, emit the vector instructions of the CPU kernel and write the source of the Triton kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from adamite import _torch
from adamite.maths.coefficients import Scalar, select, widest_float
from adamite.maths.floats import FLOATS

# A tensor, or a variable of the kernel being generated.
Value: TypeAlias = Any
# Pairs of a float32 value and the largest that it may be.
Limits: TypeAlias = Sequence[tuple[Value, float]]


class Elementwise(Protocol):
    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value: ...

    def sqrt(self, x: Value) -> Value: ...

    def maximum(self, x: Value, y: Value) -> Value:
        """The larger of the two, or NaN if either is."""

    def minimum(self, x: Value, y: Value) -> Value: ...

    def power(self, x: Value, y: Value) -> Value: ...

    def number(self, condition: Value) -> Value:
        """1 or 0."""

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

    def widened(self, x: Value) -> Value:
        """The float32 of a 16-bit value that has just been rounded."""

    def low32(self, x: Value) -> Value:
        """An integer modulo 2³²."""

    def upper_half(self, bits: Value, x: Value) -> Value:
        """The upper half of int32 `bits` as a bfloat16, or NaN where `x` is."""


QUIET_NAN = 0x7FC0


def upper_half(xp: Elementwise, bits: Value, x: Value) -> Value:
    return xp.bitcast(xp.cast(xp.where(x == x, bits >> 16, QUIET_NAN), torch.int16), torch.bfloat16)


def _for_floats_too(on_tensors: Callable[[Tensor], Tensor], on_floats: Callable[[float], float]) -> Any:
    return staticmethod(lambda x: on_tensors(x) if isinstance(x, Tensor) else on_floats(x))


class TensorOps:
    """Any operand may be a float, as a group's numbers are beside counters on a device."""

    exp, log = _for_floats_too(torch.exp, FLOATS.exp), _for_floats_too(torch.log, FLOATS.log)
    floor = _for_floats_too(torch.floor, FLOATS.floor)
    single = _for_floats_too(lambda x: x.float().to(x.dtype), FLOATS.single)
    reciprocal = _for_floats_too(torch.reciprocal, FLOATS.reciprocal)
    number = _for_floats_too(lambda x: x.to(widest_float(x.device)), float)

    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        if isinstance(condition, Tensor) and isinstance(if_true, bool):  # `select` would give floats.
            if_true = torch.full_like(condition, if_true)
        chosen = select(condition, if_true, if_false)
        if isinstance(chosen, Tensor):
            return chosen
        # What follows may need an array, as the other branch is.
        other = if_false if condition else if_true
        return torch.full_like(other, chosen) if isinstance(other, Tensor) else chosen

    def sqrt(self, x: Value) -> Value:
        if not isinstance(x, Tensor):
            return FLOATS.sqrt(x)
        if torch.is_grad_enabled():  # Only in a differentiable step.
            # The root's derivative at zero is infinite, and that of the square inside it zero: 0·∞ is NaN.
            is_zero = x == 0
            return (x.masked_fill(is_zero, 1) ** 0.5).masked_fill(is_zero, 0)
        return x**0.5

    def power(self, x: Value, y: Value) -> Value:
        return x**y if isinstance(x, Tensor) or isinstance(y, Tensor) else FLOATS.power(x, y)

    def remainder(self, x: Value, y: Value) -> Value:
        return x % y

    def maximum(self, x: Value, y: Value) -> Value:
        return self.where((x > y) | (x != x), x, y)

    def minimum(self, x: Value, y: Value) -> Value:
        return self.where((x < y) | (x != x), x, y)

    def at_most(self, x: Tensor, limit: Scalar) -> Tensor:
        return x.clamp_max(limit)

    def at_least(self, x: Tensor, limit: Scalar) -> Tensor:
        return x.clamp_min(limit)

    def shortcut(self, limits: Limits, quick: Callable[[], Value], general: Callable[[], Value]) -> Value:
        return general()

    def gate(self, coefficient: Scalar, x: Tensor) -> Scalar:
        return select(coefficient == 0, 0.0, x)

    def may_hold_zero(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or not x.is_cpu or _torch.dispatch_mode_is_active():
            return True
        return x.numel() > 0 and not x.abs().amin().item() > 0

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def bitcast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.resolve_neg().view(dtype)

    def widened(self, x: Tensor) -> Tensor:
        # Inductor drops a round trip through a 16-bit float, unless an integer operation stands in between.
        return (self.bitcast(x, torch.int16) | 0).view(x.dtype).float()

    def low32(self, x: Value) -> Value:
        return (x.long() if isinstance(x, Tensor) else x) & 0xFFFFFFFF

    def upper_half(self, bits: Tensor, x: Tensor) -> Value:
        return upper_half(self, bits, x)


TENSOR_OPS = TensorOps()
