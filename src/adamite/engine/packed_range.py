"""Warnings for packed moments that cannot hold what a run gives them."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from adamite.kernels import devices, memory
from adamite.kernels.batch import Batch, Entry
from adamite.kernels.tensor_ops import load_store
from adamite.maths.formats import packing
from adamite.maths.formats.slots import PACKED_MOMENTS

# A parameter is looked at after this many of its updates, and then at this interval. A look takes about
# half as long as a step.
_FIRST_LOOK, _UPDATES_BETWEEN_LOOKS = 16, 61
# A larger eps hides how coarsely the smallest second moments are stored.
_SMALL_EPS = 30 * packing.SMALLEST_ROOT
_SHARE_TOO_SMALL = 0.01

_WAY_OUT = "give its group state_dtype=torch.bfloat16 or torch.float32"
_PROBLEMS = (
    f"its gradients exceed {packing.LARGEST_ROOT:.2g}, where state_dtype='packed' clips them, so training "
    f"can converge to the wrong place. Scale the loss down, set max_grad_norm, or {_WAY_OUT}",
    f"its gradients are below {packing.SMALLEST_ROOT:.0g}, which state_dtype='packed' cannot hold, so its "
    f"steps are too short. Scale the loss up, or {_WAY_OUT}",
)


def check_betas(group: int, betas: Any) -> bool:
    """Warn, and return True, if the format is poor at these. Tensors on an accelerator are not read."""
    if not hasattr(betas, "__len__") or len(betas) < 2:  # A rule of one's own may have other names for them.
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
        f"parameter group {group}: state_dtype='packed' is poor at betas=({float(beta1):g}, "
        f"{float(beta2):g}): {problem}. Keep beta1 <= 0.97 and beta1**2 <= beta2 <= 0.9999, "
        f"or {_WAY_OUT}"
    )
    return True


class RangeWatch:
    """Looks at each packed parameter now and then, and never waits for a device. Each warning comes once."""

    def __init__(self) -> None:
        self._updates: Counter[int] = Counter()
        self._looks: list[tuple[list[int], devices.LateRead]] = []
        self._warned: set[str] = set()

    def see(self, batch: Batch, packed: Sequence[int], name_of: Callable[[int], str]) -> None:
        """Call this after a step. `packed` are the indices of the parameters that have packed moments."""
        part = batch.select(packed)
        if devices.is_capturing(part.params[0].device):
            return
        for number in dict.fromkeys(part.groups):
            if "betas" not in self._warned and check_betas(number, part.settings[number].get("betas")):
                self._warned.add("betas")

        updates = self._updates
        updates.update(part.positions)
        due = [
            i for i, at in enumerate(part.positions) if updates[at] % _UPDATES_BETWEEN_LOOKS == _FIRST_LOOK
        ]
        due = [i for i in due if type(part.params[i]) in memory.PLAIN_TYPES and not part.params[i].is_meta]
        for device in {part.params[index].device for index in due}:
            own = [index for index in due if part.params[index].device == device]
            found = torch.stack([_look(part, index) for index in own])
            look = devices.LateRead(found, has_stream=not found.is_cpu)
            self._looks.append(([part.positions[index] for index in own], look))

        while self._looks and (arrived := self._looks[0][1].values()):
            positions, _ = self._looks.pop(0)
            for problem, flags in zip(_PROBLEMS, arrived[0].T.tolist()):
                if any(flags) and problem not in self._warned:
                    self._warned.add(problem)
                    others = f" (and {sum(flags) - 1} more)" if sum(flags) > 1 else ""
                    _warn(f"{name_of(positions[flags.index(True)])}{others}: {problem}")


@torch.no_grad()
def _look(batch: Batch, index: int) -> Tensor:
    """A bool for each of the `_PROBLEMS`. Old spikes and moments that have decayed to nothing are neither."""
    entry, eps = batch.entry(index, [PACKED_MOMENTS.key]), batch.settings_of(index).group.get("eps", 0.0)
    if entry.grad.is_sparse:
        grad = entry.grad.coalesce()
        codes = entry.arrays[PACKED_MOMENTS.key][tuple(grad.indices())]
        entry = Entry(grad.values(), grad.values(), {PACKED_MOMENTS.key: codes})
    too_large, too_small, given = entry.param.new_zeros(3, dtype=torch.int64)
    for piece in load_store.pieces(entry) if entry.param.numel() else ():
        codes = piece.arrays[PACKED_MOMENTS.key].to(piece.param.device, non_blocking=True)
        sizes = codes & packing.V_FIELD
        too_large += (sizes.amax() >= packing.NEARLY_FULL_FIELD) & (
            piece.grad.abs().amax() > packing.LARGEST_ROOT
        )
        if isinstance(eps, Tensor) or eps < _SMALL_EPS:
            has_gradient = piece.grad != 0
            given += has_gradient.sum()
            too_small += (has_gradient & (sizes <= packing.SMALLEST_FIELD)).sum() * (eps < _SMALL_EPS)
    return torch.stack([too_large > 0, too_small > _SHARE_TOO_SMALL * given])


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
