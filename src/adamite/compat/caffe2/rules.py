"""What Caffe2 computes beyond the family's rule: smart decay, and the sums that adapt its rate."""

import torch
from torch import Tensor

from adamite.kernels.batch import Entry, Tick
from adamite.kernels.tensor_ops import sparse_rows
from adamite.maths.coefficients import Algorithm, Clock, Coefficients, Hyperparameters, StepSize
from adamite.maths.rule import Variables
from adamite.maths.storage import Formats


def _adaptive(clock: Clock, h: Hyperparameters) -> StepSize:
    return StepSize(h.lr, root_scale=1.0, offset=h.eps)


def _momentum_only(clock: Clock, h: Hyperparameters) -> StepSize:
    return StepSize(h.lr, root_scale=0.0, offset=1.0)


# One counter serves the whole net, so the optimizer works out the bias correction and passes it in `lr`.
ADAPTIVE = Algorithm("AdamOptimizer", _adaptive)
MOMENTUM_ONLY = Algorithm("AdamOptimizer", _momentum_only)


class AdaptedRate:
    """A group's rate, which each parameter's update changes for the next: `rate · factor + shift`."""

    def __init__(self, rate: float, factor: float, shift: float, size: float, normalized: bool) -> None:
        self._rate, self._size, self._normalized = rate, size, normalized
        self.factor, self.shift = factor, shift

    def update(self, duplicates: str, entry: Entry, formats: Formats, tick: Tick) -> None:
        adaption = Adaption(self._rate * self.factor + self.shift)
        rows = entry if entry.param.dim() else entry.viewed(lambda tensor: tensor[None])
        sparse_rows.update_rows(rows, formats, tick, duplicates, adaption)
        if self._normalized:
            self.factor *= 1 - self._size * adaption.cosine
        else:
            self.shift += self._size * adaption.agreement


class Adaption:
    """A row rule that moves by `rate` times the direction d, and sums g·d, g·g and d·d as it goes."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self.agreement = self._grad_squares = self._direction_squares = 0.0

    def __call__(self, k: Coefficients, old: Variables, g: Tensor, index: sparse_rows.Index) -> Variables:
        new = sparse_rows.advance(k, old._replace(p=torch.zeros_like(old.p)), g, index)
        d = -new.p
        self.agreement += float((g * d).sum())
        self._grad_squares += float((g * g).sum())
        self._direction_squares += float((d * d).sum())
        return new._replace(p=old.p - self._rate * d)

    @property
    def cosine(self) -> float:
        return self.agreement / (
            max(self._grad_squares**0.5, 1e-12) * max(self._direction_squares**0.5, 1e-12)
        )


class SmartDecay:
    """A row rule that catches up on the decay, and roughly the moves, that a row has missed.

    It has no bias correction: `k.momentum` is the plain rate.
    """

    def __init__(self, last_seen: Tensor, t: int) -> None:
        self._last_seen, self._t = last_seen, t

    def __call__(self, k: Coefficients, old: Variables, g: Tensor, index: sparse_rows.Index) -> Variables:
        gap = sparse_rows.per_row(self._t - self._last_seen[index], g).to(g.dtype)
        self._last_seen[index] = self._t
        # β₁ + β₁² + … + β₁^(gap − 1)
        missed = (k.beta1 - k.beta1 ** gap.clamp(min=1)) / k.one_minus_beta1
        m = k.beta1**gap * old.m + k.one_minus_beta1 * g
        v = k.beta2**gap * old.v + k.one_minus_beta2 * g * g
        return Variables(old.p - k.momentum * (m + missed * old.m) / (v.sqrt() + k.offset), m, v)
