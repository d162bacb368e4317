"""Collecting the sums of squares that kernels take for `track_norms`. Nothing here waits for a device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from adamite.engine import norm, sums
from adamite.engine.launch import Job
from adamite.kernels.batch import Batch, Safeguards, Shard
from adamite.kernels.kernel import Kernel
from adamite.kernels.tensor_ops import load_store


class Measured(NamedTuple):
    """What one kernel has found."""

    positions: Sequence[int]
    shards: Sequence[Shard]
    # A row for each parameter, with the columns of `storage.Squares`.
    squares: Tensor
    # What GradScaler has multiplied the gradients by.
    grad_scale: Tensor | None
    # Whether each parameter's gradient was sparse. The step then visits too few weights to measure them.
    is_sparse: Sequence[bool]


def collected(jobs: Sequence[Job], safeguards: Safeguards) -> list[Measured]:
    """Call this after the writes."""
    # The scaler may change its tensor before the norms are read.
    scale = None if safeguards.grad_scale is None else safeguards.grad_scale.clone()
    return [
        Measured(
            part.positions,
            part.shards,
            _of_a_skipped_step(kernel, part) if table.squares is None else table.squares,
            scale,
            [grad.is_sparse for grad in part.grads],
        )
        for kernel, part, table, _ in jobs
        if kernel.formats.is_measured
    ]


@torch.no_grad()
def _of_a_skipped_step(kernel: Kernel, part: Batch) -> Tensor:
    """If the host knows of the skip, it calls no kernel."""
    grads = torch.stack(norm.of_each(part.grads)).square()
    weights = [
        sum(load_store.weight_squares(piece, kernel.formats) for piece in load_store.pieces(entry))
        if not (entry := kernel.entry(part, index)).grad.is_sparse
        else torch.zeros_like(grads[0])
        for index in range(len(grads))
    ]
    return torch.stack([grads, torch.zeros_like(grads), torch.stack(weights)], 1)  # type: ignore[arg-type]


def complete_across_ranks(found: Sequence[Measured]) -> None:
    """Every rank makes this call in its step, so that any of them can read the norms by itself."""
    sums.complete_across_ranks([(x.positions, x.shards, x.squares) for x in found])
