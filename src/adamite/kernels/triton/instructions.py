"""Triton functions for the arithmetic that Triton's own operations would spend too many instructions on.

On NVIDIA's GPUs most of them are a line of PTX. Other GPUs and the interpreter get plain Triton, which is
exact. `python -m benchmarks.gpu.instructions` shows what a change to them costs.
"""

# Triton reads annotations as part of its language.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, misc"

import triton
import triton.language as tl
from triton.language import inline_asm_elementwise as ptx

from adamite.kernels.triton import abi
from adamite.kernels.triton.expressions import float32_bits

THREADS = tl.constexpr(abi.THREADS)
# The bits of the lowest and the highest offset that `allows_approximation` accepts.
SMALLEST_OFFSET, LARGEST_OFFSET = tl.constexpr(float32_bits(2.0**-126)), tl.constexpr(float32_bits(2.0**20))


@triton.jit
def as_bits(x):
    """As unsigned integers, positive floats keep their order, and negative ones and NaN come after them."""
    return x.to(tl.uint32, bitcast=True)


INTERPRETED = not isinstance(as_bits, triton.JITFunction)


@triton.constexpr_function
def has_ptx():
    return not INTERPRETED and tl.target_info.is_cuda()


# A register holds two 16-bit elements. The compiler would take them apart first, and convert them second.


@triton.jit
def widen_bfloat16(bits):
    if has_ptx():
        code: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
        wide = ptx(code, "=r,=r,r", [bits], tl.float32, is_pure=True, pack=2)
    else:
        wide = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return wide


@triton.jit
def widen_int16(x):
    if has_ptx():
        code: tl.constexpr = "prmt.b32 $0, $2, 0, 0x9910; shr.s32 $1, $2, 16;"
        wide = ptx(code, "=r,=r,r", [x], tl.uint32, is_pure=True, pack=2)
    else:
        wide = x.to(tl.uint32)
    return wide


@triton.jit
def upper_half(bits):
    if has_ptx():
        code: tl.constexpr = "prmt.b32 $0, $1, $2, 0x7632;"
        half = ptx(code, "=r,r,r", [bits], tl.uint16, is_pure=True, pack=2)
    else:
        half = (bits >> 16).to(tl.uint16)
    return half


# The tests for rare values


@triton.jit
def is_within(x, LIMIT_BITS: tl.constexpr):
    """Tell for each thread whether all its elements of a block are between +0 and a limit."""
    return tl.max(tl.reshape(as_bits(x), (THREADS, x.numel // THREADS)), 1) <= LIMIT_BITS


@triton.jit
def all_of(flags):
    return tl.min(flags.to(tl.int32)) != 0


# The approximate quotient


@triton.jit
def allows_approximation(scale, offset):
    """Tell whether `divide_by_root` keeps within `quotients.ERROR` for every element, with these scalars.

    The approximate root takes a subnormal square for zero. That takes less than scale·2⁻⁶³ off the divisor,
    so the offset must be 2²⁴ times as much. The scale is then at most 2⁵⁹, and a finite root is below 2⁶⁴.
    So a finite divisor lies between 2⁻¹²⁶ and 2¹²⁴, where the approximate reciprocal flushes nothing.
    """
    is_in_range = as_bits(offset) - SMALLEST_OFFSET <= LARGEST_OFFSET - SMALLEST_OFFSET
    return is_in_range & (as_bits(tl.cast(scale, tl.float32)) <= as_bits(offset * 2.0**39))


@triton.jit
def divide_by_root(x, square, scale, offset):
    """Compute x / (scale·√square + offset) in float32, approximately if the scalars allow it."""
    if has_ptx() and allows_approximation(scale, offset):
        quotient = quick_divide_by_root(x, square, scale, offset)
    else:
        quotient = tl.div_rn(x, scale * tl.sqrt_rn(square) + offset)
    return quotient


@triton.jit
def quick_divide_by_root(x, square, scale, offset):
    """Do what `divide_by_root` does on NVIDIA's GPUs, with scalars that pass `allows_approximation`."""
    root = ptx("sqrt.approx.ftz.f32 $0, $1;", "=r,r", [square], tl.float32, is_pure=True, pack=1)
    divisor = tl.fma(root, scale, offset)
    inverse = ptx("rcp.approx.ftz.f32 $0, $1;", "=r,r", [divisor], tl.float32, is_pure=True, pack=1)
    # A product with `.rn` is never fused into a later sum, so an element gets the same bits in any block.
    return ptx("mul.rn.f32 $0, $1, $2;", "=r,r,r", [x, inverse], tl.float32, is_pure=True, pack=1)
