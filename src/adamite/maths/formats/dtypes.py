"""The dtypes that a parameter may have, and the dtype in which its update is computed.

A complex tensor is treated as pairs of real numbers throughout, as in torch.optim.
"""

import torch
from torch import Tensor

SIXTEEN_BIT = torch.bfloat16, torch.float16
_REAL_DTYPES = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
SUPPORTED_DTYPES = {torch.bfloat16, *_REAL_DTYPES, *_REAL_DTYPES.values()}


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return _REAL_DTYPES.get(dtype, dtype)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj().resolve_neg()) if tensor.is_complex() else tensor


def compute_dtype(param_dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if real_dtype(param_dtype) == torch.float64 else torch.float32
