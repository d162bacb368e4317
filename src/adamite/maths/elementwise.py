"""The elementwise functions that formulas and storage formats need, beyond Python's operators.

Formulas and formats call these functions on `xp`, an `Elementwise` object, much as array API code does. So
the same lines compute with tensors (`TensorOps`), emit the CPU kernel's vector instructions (`VectorOps`),
and write the Triton kernel's source (`SourceOps`). `floats.py` has the functions for scalars on the host.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from adamite import _torch
from adamite.maths.coefficients import Scalar, select, widest_float
from adamite.maths.floats import FLOATS

# A tensor, or a variable of the kernel that is being generated.
Value: TypeAlias = Any
# Pairs of a float32 value and its upper limit.
Limits: TypeAlias = Sequence[tuple[Value, float]]

BFLOAT16_QUIET_NAN = 0x7FC0


class Elementwise:
    """The base class of every set of elementwise functions.

    A subclass implements the primitives. The other functions have defaults here, which it may override.

    Only the functions here can be used on every element. A set that also computes a step's scalars has more,
    such as `exp` and `log`: those are the functions of `floats.FLOATS`, and the CPU kernel lacks them.
    """

    # The primitives

    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        raise NotImplementedError

    def sqrt(self, x: Value) -> Value:
        raise NotImplementedError

    def power(self, x: Value, y: Value) -> Value:
        raise NotImplementedError

    def number(self, condition: Value) -> Value:
        """Convert a condition to the float 1 or 0."""
        raise NotImplementedError

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        """Convert `x` to another dtype. Floats round to nearest even, and integers keep their low bits."""
        raise NotImplementedError

    def bitcast(self, x: Value, dtype: torch.dtype) -> Value:
        raise NotImplementedError

    # The functions that have defaults

    def maximum(self, x: Value, y: Value) -> Value:
        """Return the larger operand, or NaN if either is NaN."""
        return self.where((x > y) | (x != x), x, y)

    def minimum(self, x: Value, y: Value) -> Value:
        """Return the smaller operand, or NaN if either is NaN."""
        return self.where((x < y) | (x != x), x, y)

    def at_most(self, x: Value, limit: Value) -> Value:
        """Clamp `x` from above. The result is undefined for NaN and for negative integers."""
        return self.where(x < limit, x, limit)

    def at_least(self, x: Value, limit: Value) -> Value:
        """Clamp `x` from below. The result is undefined for NaN and for negative integers."""
        return self.where(x > limit, x, limit)

    def gate(self, coefficient: Value, x: Value) -> Value:
        """Return `x`, or zero if its coefficient is zero, because 0·∞ would be NaN."""
        return self.where(coefficient != 0.0, x, 0.0)

    def shortcut(self, limits: Limits, quick: Callable[[], Value], general: Callable[[], Value]) -> Value:
        """Return `general()`, which `quick()` must equal wherever each value is between zero and its limit.

        The CPU kernel takes the quick way for a vector whose elements all allow it. The Triton kernel's
        `quick_update` does so for a block.
        """
        return general()

    def may_hold_zero(self, x: Value) -> bool:
        """Return False only if `x` surely has no zero, so that eager CPU tensors can skip a slow `where`."""
        return True

    def widened(self, x: Value) -> Value:
        """Convert a 16-bit float that has just been rounded back to float32."""
        return self.cast(x, torch.float32)

    def low32(self, x: Value) -> Value:
        """Reduce an integer modulo 2³². The integers of generated kernels wrap by themselves."""
        return x

    def upper_half(self, bits: Value, x: Value) -> Value:
        """Return the upper half of the int32 `bits` as a bfloat16, or NaN where `x` is NaN."""
        upper = self.where(x == x, bits >> 16, BFLOAT16_QUIET_NAN)
        return self.bitcast(self.cast(upper, torch.int16), torch.bfloat16)


def _for_floats_too(on_tensors: Callable[[Tensor], Tensor], on_floats: Callable[[float], float]) -> Any:
    return staticmethod(lambda x: on_tensors(x) if isinstance(x, Tensor) else on_floats(x))


class TensorOps(Elementwise):
    """The elementwise functions as torch's operators.

    An operand may also be a Python float, because a group's numbers stay floats when its counters are tensors
    on a device.
    """

    exp = _for_floats_too(torch.exp, FLOATS.exp)
    log = _for_floats_too(torch.log, FLOATS.log)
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
        # If the other branch is a tensor, later operations may need the result to be one too.
        other = if_false if condition else if_true
        return torch.full_like(other, chosen) if isinstance(other, Tensor) else chosen

    def sqrt(self, x: Value) -> Value:
        if not isinstance(x, Tensor):
            return FLOATS.sqrt(x)
        if torch.is_grad_enabled():  # This is a differentiable step.
            # At zero, the root's derivative is ∞ and the inner square's is 0. Their product would be NaN.
            is_zero = x == 0
            return (x.masked_fill(is_zero, 1) ** 0.5).masked_fill(is_zero, 0)
        return x**0.5

    def power(self, x: Value, y: Value) -> Value:
        return x**y if isinstance(x, Tensor) or isinstance(y, Tensor) else FLOATS.power(x, y)

    def remainder(self, x: Value, y: Value) -> Value:
        return x % y

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def bitcast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.resolve_neg().view(dtype)

    def at_most(self, x: Tensor, limit: Scalar) -> Tensor:
        return x.clamp_max(limit)

    def at_least(self, x: Tensor, limit: Scalar) -> Tensor:
        return x.clamp_min(limit)

    def gate(self, coefficient: Scalar, x: Tensor) -> Scalar:
        return select(coefficient == 0, 0.0, x)

    def may_hold_zero(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling() or not x.is_cpu or _torch.dispatch_mode_is_active():
            return True
        return x.numel() > 0 and not x.abs().amin().item() > 0

    def widened(self, x: Tensor) -> Tensor:
        # Inductor drops a round trip through a 16-bit float, unless an integer operation stands in between.
        return (self.bitcast(x, torch.int16) | 0).view(x.dtype).float()

    def low32(self, x: Value) -> Value:
        return (x.long() if isinstance(x, Tensor) else x) & 0xFFFFFFFF


TENSOR_OPS = TensorOps()
