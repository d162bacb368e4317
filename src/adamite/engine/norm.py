"""L2 norms in float64 that cannot overflow and, on the CPU, do not depend on the thread count."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import memory, sparse
from adamite.kernels.tensor_ops import load_store
from adamite.kernels.tensor_ops.load_store import ROW
from adamite.maths.coefficients import widest_float
from adamite.maths.formats.storage import as_real


def of_each(grads: Sequence[Tensor]) -> list[Tensor]:
    values = [as_real(sparse.summed(g).values() if g.is_sparse else g) for g in grads]
    if all(x.is_cuda and x.dtype != torch.float64 and type(x) in memory.PLAIN_TYPES for x in values):
        return list(_torch.foreach.norm(values, 2, dtype=torch.float64))
    return [of(x) for x in values]


def of(x: Tensor) -> Tensor:
    dtype = widest_float(x.device)
    if x.numel() == 0:
        return x.new_zeros((), dtype=dtype)
    # The square of a narrower float cannot overflow float64, so it needs no scaling.
    if x.dtype != dtype and dtype == torch.float64:
        return _in_fixed_order(x.reshape(-1), dtype)
    largest = x.abs().amax().to(dtype)
    unit = torch.where(largest.isfinite() & (largest > 1), largest, 1.0)
    return _in_fixed_order((x / unit).reshape(-1), dtype) * unit


def combined(norms: Sequence[Tensor]) -> Tensor:
    """The norm of everything that these are the norms of."""
    if len(norms) == 1:
        return norms[0]
    return of(torch.stack([norm.to(norms[0]) for norm in norms]))


def _in_fixed_order(flat: Tensor, dtype: torch.dtype) -> Tensor:
    if len(flat) <= ROW or torch.compiler.is_compiling():
        norm: Tensor = torch.linalg.vector_norm(flat, dtype=dtype)
        return norm
    whole = len(flat) // ROW * ROW
    blocks = flat[:whole].view(-1, ROW).split(load_store.piece_limit(flat) // ROW)
    rows = [torch.linalg.vector_norm(x, dim=1, dtype=dtype) for x in (*blocks, flat[None, whole:])]
    return _in_fixed_order(torch.cat(rows), dtype)
