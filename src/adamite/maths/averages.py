"""Means and moving averages that several rules share."""

from torch import Tensor

from adamite.maths.coefficients import Scalar, select
from adamite.maths.elementwise import TENSOR_OPS


def mean(x: Tensor) -> Tensor:
    """Return the mean, or zero for an empty tensor."""
    return x.sum() / select(x.numel() > 0, x.numel(), 1.0)


def rms(x: Tensor) -> Tensor:
    """Return the root of the mean square."""
    root: Tensor = TENSOR_OPS.sqrt(mean(x * x))
    return root


def moved(average: Tensor, x: Tensor, share: Scalar) -> Tensor:
    """Move an average towards `x`, in the dtype of `x`. `functional` may be given one of another dtype."""
    return average.to(x.dtype).lerp(x, share)
