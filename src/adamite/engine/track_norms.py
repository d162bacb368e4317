"""The `track_norms` option: collecting the sums of squares that kernels take during their update.

Nothing here waits for a device. `adamite.statistics` reads the results.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite.engine import norms, shards
from adamite.engine.plan import Job
from adamite.kernels.batch import Shard
from adamite.kernels.safeguards import Safeguards
from adamite.kernels.tensor_ops import load_store


class Measured(NamedTuple):
    """What one kernel has measured in one step."""

    positions: Sequence[int]
    shards: Sequence[Shard]
    # A line for each parameter, with the columns of `Squares`.
    squares: Tensor
    # What GradScaler has multiplied the gradients by.
    grad_scale: Tensor | None
    # Whether each parameter's gradient was sparse. The step then visits too few weights to measure them.
    is_sparse: Sequence[bool]


def collect(jobs: Sequence[Job], safeguards: Safeguards) -> list[Measured]:
    """Take the measurements from jobs that have run."""
    # The scaler may change its tensor before the norms are read.
    scale = None if safeguards.grad_scale is None else safeguards.grad_scale.clone()
    return [
        Measured(
            job.batch.positions,
            job.batch.shards,
            _squares_without_update(job) if job.squares is None else job.squares,
            scale,
            [grad.is_sparse for grad in job.batch.grads],
        )
        for job in jobs
        if job.kernel.formats.track_norms
    ]


def add_across_ranks(measured: Sequence[Measured]) -> None:
    """Complete the sums of sharded parameters. Each step does so, so that one rank can read them alone."""
    shards.add_across_ranks([(each.positions, each.shards, each.squares) for each in measured])


@torch.no_grad()
def _squares_without_update(job: Job) -> Tensor:
    """Measure a skipped step. The host has known of the skip, and so has not called the kernel."""
    grads = torch.stack(norms.of_each(job.batch.grads)).square()
    weights: list[Any] = []
    for index in range(len(grads)):
        tensors = job.kernel.tensors_of(job.batch, index)
        pieces = () if tensors.grad.is_sparse else load_store.pieces(tensors)
        squares = (load_store.weight_squares(piece, job.kernel.formats) for piece in pieces)
        weights.append(sum(squares, torch.zeros_like(grads[0])))
    return torch.stack([grads, torch.zeros_like(grads), torch.stack(weights)], 1)
