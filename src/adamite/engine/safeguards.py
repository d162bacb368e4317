"""What depends on all gradients together: clipping, skipping, and GradScaler's unscaling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adamite.engine import norm as norms
from adamite.engine import shards
from adamite.kernels.batch import WHOLE, Batch, Safeguards, Verdict
from adamite.kernels.kernel import Kernel

NO_SAFEGUARDS = Safeguards()
GO_AHEAD = Verdict()


@torch.no_grad()
def judge(
    batch: Batch, jobs: Sequence[tuple[Kernel | None, Batch]], safeguards: Safeguards
) -> tuple[Verdict, Tensor | None]:
    """The verdict, and the norm of the unscaled gradients if it was needed. `jobs` share out the batch."""
    scale: float | Tensor = 1.0
    if safeguards.grad_scale is not None:
        scale = safeguards.grad_scale.reshape(()).reciprocal()
    if not safeguards.need_norm():
        return Verdict(scale, was_skipped(safeguards, None)), None

    norm = _gradient_norm(batch, jobs) * scale
    if safeguards.max_grad_norm is not None and safeguards.max_grad_norm < math.inf:
        # The margin of 1e-6 is `clip_grad_norm_`'s.
        factor = (safeguards.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
        # A NaN that came from a float32 gradient can have all its low bits set. The CPU's rounding to
        # bfloat16 would carry that into a zero, so it is replaced by an ordinary NaN.
        scale = factor.nan_to_num(math.nan) * scale
    if safeguards.skip_nonfinite:
        count_if_nonfinite(norm, safeguards)
    return Verdict(scale, was_skipped(safeguards, norm)), norm


def was_skipped(safeguards: Safeguards, norm: Tensor | None) -> bool | Tensor:
    """The verdict on a step that has given this norm. A kernel may have reached it by itself."""
    skip = safeguards.found_inf.reshape(()) != 0 if isinstance(safeguards.found_inf, Tensor) else False
    return ~norm.isfinite() | skip if safeguards.skip_nonfinite and norm is not None else skip


def count_if_nonfinite(norm: Tensor, safeguards: Safeguards) -> None:
    if (count := safeguards.skipped_steps) is not None:
        # The count is updated in place, so that replays of a CUDA graph count too.
        count.add_(~norm.isfinite().to(count.device))


def _gradient_norm(batch: Batch, jobs: Sequence[tuple[Kernel | None, Batch]]) -> Tensor:
    # Keyed in parameter order, so that all ranks make their collective calls in the same order.
    parts: dict[Any, list[Tensor]] = {shard.spread: [] for shard in batch.shards or [WHOLE]}
    counted = set()
    for kernel, part in jobs:
        places = part.shards or [WHOLE] * len(part.params)
        if (together := kernel.gradient_norm(part) if kernel else None) is not None:
            parts[places[0].spread].append(together)
            continue
        for param, shard, norm in zip(part.params, places, norms.of_each(part.grads)):
            if id(param) not in counted:  # A parameter may be listed twice.
                counted.add(id(param))
                parts[shard.spread].append(norm)
    totals = [
        shards.across(spread, norms.combined(found), norms.combined)
        for spread, found in parts.items()
        if found
    ]
    return norms.combined(totals) if totals else torch.zeros((), dtype=torch.float64, device="cpu")
