"""L2 norms in float64 that cannot overflow and, on the CPU, do not depend on the thread count."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import shards
from adamite.kernels import memory, sparse
from adamite.kernels.batch import UNSHARDED, Batch
from adamite.kernels.kernel import Kernel
from adamite.kernels.safeguards import Safeguards, ScaleAndSkip
from adamite.kernels.tensor_ops import load_store
from adamite.kernels.tensor_ops.load_store import SUM_BLOCK
from adamite.maths.coefficients import widest_float
from adamite.maths.formats.dtypes import as_real


@torch.no_grad()
def apply_safeguards(
    batch: Batch, parts: Sequence[tuple[Kernel | None, Batch]], safeguards: Safeguards
) -> ScaleAndSkip:
    """Apply the safeguards to all gradients of a batch. `parts` share it out, each with its kernel if any."""
    return safeguards.decide(_gradient_norm(batch, parts) if safeguards.need_norm() else None)


def _gradient_norm(batch: Batch, parts: Sequence[tuple[Kernel | None, Batch]]) -> Tensor:
    # The keys are in parameter order, so that all ranks make their collective calls in the same order.
    by_spread: dict[Any, list[Tensor]] = {shard.spread: [] for shard in batch.shards or [UNSHARDED]}
    counted = set()
    for kernel, part in parts:
        part_shards = part.shards or [UNSHARDED] * len(part.params)
        if (kernel_norm := kernel.gradient_norm(part) if kernel else None) is not None:
            by_spread[part_shards[0].spread].append(kernel_norm)
            continue
        for param, shard, norm in zip(part.params, part_shards, of_each(part.grads)):
            if id(param) not in counted:  # A parameter may be listed twice.
                counted.add(id(param))
                by_spread[shard.spread].append(norm)
    totals = [
        shards.across(spread, combined(norms), combined) for spread, norms in by_spread.items() if norms
    ]
    return combined(totals) if totals else torch.zeros((), dtype=torch.float64, device="cpu")


def of_each(grads: Sequence[Tensor]) -> list[Tensor]:
    values = [as_real(sparse.coalesce_wide(g).values() if g.is_sparse else g) for g in grads]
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
    """Return the norm of all the tensors together, given the norm of each."""
    if len(norms) == 1:
        return norms[0]
    return of(torch.stack([norm.to(norms[0]) for norm in norms]))


def _in_fixed_order(flat: Tensor, dtype: torch.dtype) -> Tensor:
    if len(flat) <= SUM_BLOCK or torch.compiler.is_compiling():
        norm: Tensor = torch.linalg.vector_norm(flat, dtype=dtype)
        return norm
    in_full_rows = len(flat) // SUM_BLOCK * SUM_BLOCK
    blocks = flat[:in_full_rows].view(-1, SUM_BLOCK).split(load_store.piece_limit(flat) // SUM_BLOCK)
    rows = [torch.linalg.vector_norm(x, dim=1, dtype=dtype) for x in (*blocks, flat[None, in_full_rows:])]
    return _in_fixed_order(torch.cat(rows), dtype)
