"""Packing and unpacking the moments of eager tensors in few ops, most of them in place.

The results have the same bits as those of `maths/formats/packing.py`, which defines the format.
"""

import functools
import math

import torch
from torch import Tensor

from adamite.maths.coefficients import Scalar
from adamite.maths.elementwise import TensorOps
from adamite.maths.formats import packing
from adamite.maths.formats.packing import (
    KNEE,
    LARGEST_V,
    M_BASE,
    M_BITS,
    M_DROPS,
    M_TOP,
    SIGN,
    V_BASE,
    V_DROPS,
    V_FIELD,
)

_EXPONENT, _LARGEST_FLOAT32 = 0x7F800000, torch.finfo(torch.float32).max


@functools.cache
def _int(x: int, dtype: torch.dtype = torch.int32) -> Tensor:
    """Return a constant as a tensor. Converting an int on each call would take longer than a small op."""
    with torch.inference_mode(False):
        return torch.tensor(x, dtype=dtype, device="cpu")


_short = functools.partial(_int, dtype=torch.int16)


def _may_exceed(x: Tensor, limit: float) -> bool:
    """Tell whether an element may be NaN or above `limit`. Only a CPU can say no without a wait."""
    return not x.is_cpu or (x.numel() > 0 and not x.amax().item() <= limit)


class _EagerPacking:
    """The two functions of `packing` that loading needs."""

    @staticmethod
    def unpack(xp: TensorOps, packed: Tensor) -> tuple[Tensor, Tensor]:
        """Decode m and v. Only the upper half of each float32 is nonzero, so the work is done in int16."""
        v_field, units = packed & _short(V_FIELD), packed & _short((1 << M_BITS) - 1)
        is_reserved = v_field == V_FIELD if _may_exceed(v_field, V_FIELD - 1) else None
        is_nan = None if is_reserved is None else is_reserved & (units != 0)
        v = (v_field >> _short(1)).add_(_short(V_BASE << (V_DROPS - 16)))
        unit = (v >> _short(1)).add_(_short(127 << 6)).bitwise_and_(_short(_EXPONENT >> 16))
        # Adding exponents multiplies by the unit, which leaves one subtraction to be made in floats.
        knee = unit.sub_(_short((127 << 7) - (M_BASE << (M_DROPS - 16))))
        with_knee = torch.add(knee, units, alpha=1 << (M_DROPS - 16), out=units)
        m = with_knee.view(torch.bfloat16).float().sub_(knee.view(torch.bfloat16)).copysign_(packed)
        v = v.mul_(v_field.sign_()).view(torch.bfloat16).float()
        if is_reserved is not None and is_nan is not None:
            m.masked_fill_(is_nan, math.nan)
            v.masked_fill_(is_reserved, math.inf).masked_fill_(is_nan, math.nan)
        return m, v

    @staticmethod
    def limit_gradient(xp: TensorOps, scale: Scalar, v: Tensor, grad: Tensor) -> Tensor:
        is_needed = _may_exceed(v, packing.NEARLY_FULL / 2)
        return packing.limit_gradient(xp, scale, v, grad) if is_needed else grad


class _Unpacking(TensorOps):
    """The `xp` with which `storage.load` uses these functions in place of those of `packing`."""

    packing = _EagerPacking


UNPACKING = _Unpacking()


def pack(m: Tensor, v: Tensor, bits: Tensor) -> Tensor:
    """Encode m and v with int32 random bits, and return the codes as int32. `m` is overwritten."""
    v_bits, low_bits = v.view(torch.int32), _int((1 << V_DROPS) - 1)
    head = (
        (bits >> _int(32 - V_DROPS)).bitwise_and_(low_bits).add_(v_bits).bitwise_right_shift_(_int(V_DROPS))
    )
    # A v that is too small must not become zero.
    scratch = v_bits.clamp(0, 1)
    v_code = torch.maximum(head.sub_(_int(V_BASE)), scratch, out=head)
    signs = m.view(torch.int32) >> _int(31)
    m_size, measured_against = m.abs_(), v_code

    may_be_out_of_range = (
        _may_exceed(v, LARGEST_V) or _may_exceed(m_size, _LARGEST_FLOAT32) or (v.numel() > 0 and v.amin() < 0)
    )
    if may_be_out_of_range:
        is_nan = ((m_size <= _LARGEST_FLOAT32) & (v >= 0)).logical_not_()
        # See `packing.pack` for why a saturated v measures m against 4·v.
        measured_against = v_code.add(v_code > packing.V_TOP - V_BASE, alpha=2 << 3)
        v_code.clamp_max_(packing.V_TOP - V_BASE)
    per_unit = torch.mul(measured_against, _int(-1 << 19), out=scratch)
    per_unit.add_(_int((packing.INVERSE_ROOT - V_BASE) << 19))
    per_unit = per_unit.bitwise_and_(_int(_EXPONENT)).view(torch.float32)
    units = m_size.mul_(per_unit).add_(KNEE).clamp_max_(M_TOP)

    word = torch.bitwise_right_shift(bits, _int(24 - M_DROPS), out=scratch).bitwise_and_(
        _int((1 << M_DROPS) - 1)
    )
    word.add_(units.view(torch.int32)).bitwise_right_shift_(_int(M_DROPS)).sub_(_int(M_BASE))
    word.add_(v_code, alpha=1 << M_BITS).add_(signs, alpha=SIGN)
    if may_be_out_of_range:
        word.masked_fill_(v > _LARGEST_FLOAT32, packing.INFINITY).masked_fill_(is_nan, packing.NAN)
    return word
