"""`Layout`: how a weight is seen as the matrices that Muon orthogonalizes, and how far each of them moves."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# The values of `adjust_lr_fn`, apart from None.
ADJUSTMENTS = "original", "match_rms_adamw", "spectral_unclamped", "last_two_sizes"


@dataclass(frozen=True)
class Layout:
    """What a weight's shape does not tell. The default suits linear layers, stacked experts and Conv2d.

    Attributes:
        batched: Whether a 3-D weight is a batch of matrices. Any other is flattened to (outputs, the rest).
        outputs: The dimension of the outputs. None stands for the first that is not the batch.
        parts: The sizes into which the outputs are cut, if several weights are fused into this one.
    """

    batched: bool = True
    outputs: int | None = None
    parts: tuple[int, ...] = ()

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Layout":
        """Make a layout from an entry of a group's `"layouts"`, in which the parts are a list."""
        return cls(**{**fields, "parts": (*fields.get("parts", ()),)})

    def is_batch(self, shape: Sequence[int]) -> bool:
        return self.batched and len(shape) == 3

    def output_dim(self, shape: Sequence[int]) -> int:
        return int(self.is_batch(shape)) if self.outputs is None else self.outputs

    def stacks(self, tensor: Tensor, adjustment: str | None) -> list[tuple[Tensor, float]]:
        """Return a view of each part of a tensor, with the factor on that part's learning rate.

        `view.flatten(2)` is a stack of matrices. Those of a transposed layer stay as they are stored, because
        orthogonalizing commutes with transposing.
        """
        shape = tensor.shape
        stack, dim = tensor, self.output_dim(shape)
        if not self.is_batch(shape):
            stack, dim = tensor.unsqueeze(0), dim + 1
        if stack.dim() > 3:
            stack, dim = stack.movedim(dim, 1), 1
        inputs = math.prod(stack.shape[2:]) if dim == 1 else stack.shape[1]
        parts = stack.split_with_sizes(self.parts, dim) if self.parts else [stack]
        return [(part, _rate_factor(adjustment, part.shape[dim], inputs, shape)) for part in parts]


DEFAULT_LAYOUT = Layout()


@functools.lru_cache(maxsize=4096)
def cost(layout: Layout, shape: tuple[int, ...]) -> int:
    """Count the multiplications that one Newton-Schulz iteration takes for a weight."""
    total = 0
    for stack, _ in layout.stacks(torch.empty(shape, device="meta"), None):
        short, long = sorted(stack.flatten(2).shape[1:])
        total += len(stack) * short**2 * (2 * long + short)
    return total


def _rate_factor(adjustment: str | None, outputs: int, inputs: int, shape: Sequence[int]) -> float:
    if adjustment == "match_rms_adamw":
        return 0.2 * math.sqrt(max(outputs, inputs))
    if adjustment == "last_two_sizes":
        outputs, inputs = shape[-2:]
    return math.sqrt(max(0 if adjustment == "spectral_unclamped" else 1, outputs / max(inputs, 1)))
