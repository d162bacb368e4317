"""Warning a user whose gradients or betas are beyond what packed moments can hold."""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adamite.engine.listing import describe
from adamite.kernels import devices, memory
from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.tensor_ops import load_store
from adamite.maths.formats import packing
from adamite.maths.formats.slots import PACKED_MOMENTS
from adamite.maths.tracing.groups import Group

# A parameter is sampled after this many of its updates, and then at this interval. A sample takes about
# half as long as a step.
_FIRST_SAMPLE, _UPDATES_BETWEEN_SAMPLES = 16, 61
# A larger eps hides how coarsely the smallest second moments are stored.
_SMALL_EPS = 30 * packing.SMALLEST_ROOT
_SHARE_TOO_SMALL = 0.01

_REMEDY = "give its group state_dtype=torch.bfloat16 or torch.float32"
_PROBLEMS = (
    f"its gradients exceed {packing.LARGEST_ROOT:.2g}, where state_dtype='packed' clips them, so training "
    f"can converge to the wrong place. Scale the loss down, set max_grad_norm, or {_REMEDY}",
    f"its gradients are below {packing.SMALLEST_ROOT:.0g}, which state_dtype='packed' cannot hold, so its "
    f"steps are too short. Scale the loss up, or {_REMEDY}",
)


def check_betas(group_id: int, betas: Any) -> bool:
    """Warn, and return True, if packed moments are poor at these betas. Tensors on a device are not read."""
    if not hasattr(betas, "__len__") or len(betas) < 2:  # A user's rule may have no `betas`.
        return False
    beta1, beta2, *_ = betas
    if any(isinstance(beta, Tensor) and not beta.is_cpu for beta in (beta1, beta2)):
        return False
    # The margins allow for betas that are float32.
    if beta1 > 0.9701:
        problem = "the first moment's rounding errors add up, so steps are noisy and too long"
    elif beta2 > 0.99991 or beta1 * beta1 > beta2:
        problem = "the first moment can outgrow its range, so steps are too short"
    else:
        return False
    _warn(
        f"parameter group {group_id}: state_dtype='packed' is poor at betas=({float(beta1):g}, "
        f"{float(beta2):g}): {problem}. Keep beta1 <= 0.97 and beta1**2 <= beta2 <= 0.9999, "
        f"or {_REMEDY}"
    )
    return True


class RangeWatch:
    """Samples each packed parameter now and then, without waiting for a device. Each warning comes once."""

    def __init__(self) -> None:
        self._updates: Counter[int] = Counter()
        self._pending: list[tuple[list[int], devices.AsyncHostCopy]] = []
        self._warned: set[str] = set()

    def see(self, batch: Batch, groups: Sequence[Group]) -> None:
        """Count a step that has updated these packed parameters. `groups` name them in a warning."""
        if devices.is_capturing(batch.params[0].device):
            return
        for group_id in dict.fromkeys(batch.group_ids):
            if "betas" not in self._warned and check_betas(group_id, batch.groups[group_id].get("betas")):
                self._warned.add("betas")

        updates = self._updates
        updates.update(batch.positions)
        due = [
            i
            for i, at in enumerate(batch.positions)
            if updates[at] % _UPDATES_BETWEEN_SAMPLES == _FIRST_SAMPLE
        ]
        due = [i for i in due if type(batch.params[i]) in memory.PLAIN_TYPES and not batch.params[i].is_meta]
        for device in {batch.params[index].device for index in due}:
            on_device = [index for index in due if batch.params[index].device == device]
            flags = torch.stack([_sample(batch, index) for index in on_device])
            sample = devices.AsyncHostCopy(flags, has_stream=not flags.is_cpu)
            self._pending.append(([batch.positions[index] for index in on_device], sample))

        while self._pending and (arrived := self._pending[0][1].values()):
            positions, _ = self._pending.pop(0)
            for problem, flags in zip(_PROBLEMS, arrived[0].T.tolist()):
                if any(flags) and problem not in self._warned:
                    self._warned.add(problem)
                    others = f" (and {sum(flags) - 1} more)" if sum(flags) > 1 else ""
                    _warn(f"{describe(groups, positions[flags.index(True)])}{others}: {problem}")


@torch.no_grad()
def _sample(batch: Batch, index: int) -> Tensor:
    """Return a bool for each of the `_PROBLEMS`. Old spikes and vanished moments do not count."""
    tensors, eps = batch.tensors_of(index, [PACKED_MOMENTS.key]), batch.group_of(index).get("eps", 0.0)
    if tensors.grad.is_sparse:
        grad = tensors.grad.coalesce()
        codes = tensors.arrays[PACKED_MOMENTS.key][tuple(grad.indices())]
        tensors = ParamTensors(grad.values(), grad.values(), {PACKED_MOMENTS.key: codes})
    too_large, too_small, nonzero = tensors.param.new_zeros(3, dtype=torch.int64)
    for piece in load_store.pieces(tensors) if tensors.param.numel() else ():
        codes = piece.arrays[PACKED_MOMENTS.key].to(piece.param.device, non_blocking=True)
        sizes = codes & packing.V_FIELD
        too_large += (sizes.amax() >= packing.NEARLY_FULL_FIELD) & (
            piece.grad.abs().amax() > packing.LARGEST_ROOT
        )
        if isinstance(eps, Tensor) or eps < _SMALL_EPS:
            has_gradient = piece.grad != 0
            nonzero += has_gradient.sum()
            too_small += (has_gradient & (sizes <= packing.SMALLEST_FIELD)).sum() * (eps < _SMALL_EPS)
    return torch.stack([too_large > 0, too_small > _SHARE_TOO_SMALL * nonzero])


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
