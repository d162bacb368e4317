"""Means and moving averages that several rules share."""

import torch
from torch import Tensor

from adamite.maths.coefficients import Scalar, select


def mean(x: Tensor) -> Tensor:
    """Return the mean, or zero for an empty tensor."""
    return x.sum() / select(x.numel() > 0, x.numel(), 1.0)


def rms(x: Tensor) -> Tensor:
    """Return the root of the mean square, or zero for an empty tensor."""
    root: Tensor = torch.linalg.vector_norm(x) / select(x.numel() > 0, x.numel(), 1.0) ** 0.5
    return root


def means_of_squares(x: Tensor, keepdim: bool) -> tuple[Tensor, Tensor]:
    """Return the mean square of each row, and that of each column."""
    squares = x * x
    return squares.mean(-1, keepdim=keepdim), squares.mean(-2, keepdim=keepdim)


def moved(average: Tensor, x: Tensor, share: Scalar) -> Tensor:
    """Move an average towards `x`, in the dtype of `x`. `functional` may be given one of another dtype."""
    return average.to(x.dtype).lerp(x, share)
