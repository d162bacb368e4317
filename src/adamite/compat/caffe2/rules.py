"""What Caffe2 computes beyond the family's rule: smart decay, and the sums that adapt its rate."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from adamite.kernels import sparse
from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.safeguards import ScaleAndSkip
from adamite.kernels.unfused import Unfused
from adamite.maths.adam import EXP_AVG, EXP_AVG_SQ, AdamRule
from adamite.maths.coefficients import Algorithm, Clock, Hyperparameters, StepSize
from adamite.maths.formats.slots import PARAM, STEP
from adamite.maths.formats.storage import Formats
from adamite.maths.rule import Rule, rule_of
from adamite.maths.tracing.program import CommonScalars, common_scalars
from adamite.maths.traits import Traits

Rows = dict[str, Tensor]


def _adaptive(clock: Clock, h: Hyperparameters) -> StepSize:
    return StepSize(h.lr, root_scale=1.0, offset=h.eps)


def _momentum_only(clock: Clock, h: Hyperparameters) -> StepSize:
    return StepSize(h.lr, root_scale=0.0, offset=1.0)


# One counter serves the whole net, so the optimizer works out the bias correction and passes it in `lr`.
ADAPTIVE = Algorithm("AdamOptimizer", _adaptive)
MOMENTUM_ONLY = Algorithm("AdamOptimizer", _momentum_only)


class _Adaptive(AdamRule):
    _algorithm, _group_keys = ADAPTIVE, ()


class _MomentumOnly(AdamRule):
    _algorithm, _group_keys = MOMENTUM_ONLY, ()


class _OwnKernel(Unfused):
    """Hands each parameter to its group's `"update"`, which is one of the updates below."""

    reads_counters = True

    @torch.no_grad()
    def _update(self, batch: Batch, index: int, scale_and_skip: ScaleAndSkip) -> None:
        group, step = batch.group_of(index), batch.states[index][STEP.key]
        k = common_scalars(group, float(step) + 1)
        group["update"](self.tensors_of(batch, index), self.formats, k, group)
        step.fill_(k.step)


class _WithOwnUpdate(_Adaptive):
    @classmethod
    def _rule_traits(cls) -> Traits:
        return super()._rule_traits()._replace(kernel=_OwnKernel)


def rule_for(algorithm: Algorithm, has_own_update: bool = False) -> Rule:
    return rule_of(
        _WithOwnUpdate if has_own_update else _Adaptive if algorithm is ADAPTIVE else _MomentumOnly
    )


class AdaptedRate:
    """A group's rate, which each parameter's update changes for the next: `rate · factor + shift`."""

    def __init__(self, rate: float, factor: float, shift: float, size: float, normalized: bool) -> None:
        self._rate, self._size, self._normalized = rate, size, normalized
        self.factor, self.shift = factor, shift

    def update(
        self,
        algorithm: Algorithm,
        duplicates: str,
        entry: ParamTensors,
        formats: Formats,
        k: CommonScalars,
        group: Mapping[str, Any],
    ) -> None:
        """Move by the rate times Adam's direction d, and sum g·d, g·g and d·d on the way."""
        rate, sums = self._rate * self.factor + self.shift, torch.zeros(3, dtype=torch.float64, device="cpu")

        def advance(old: Rows, g: Tensor, index: sparse.Index) -> Rows:
            p, state = old.pop(PARAM), old | {STEP.key: torch.as_tensor(k.step)}
            d = -rule_for(algorithm).owner.update_rule(torch.zeros_like(p), g, state, group)
            sums.add_(torch.stack([(x * y).sum() for x, y in ((g, d), (g, g), (d, d))]).cpu())
            return {PARAM: p - rate * d, **{key: state[key] for key in old}}

        rows = entry if entry.param.dim() else entry.viewed(lambda tensor: tensor[None])
        sparse.update_rows(rows, formats, k, duplicates, advance)
        agreement, grad_squares, direction_squares = sums.tolist()
        if self._normalized:
            self.factor *= 1 - self._size * agreement / (
                max(grad_squares**0.5, 1e-12) * max(direction_squares**0.5, 1e-12)
            )
        else:
            self.shift += self._size * agreement


def decay_smartly(
    last_seen: Tensor, t: int, group: Mapping[str, Any], old: Rows, g: Tensor, index: sparse.Index
) -> Rows:
    """Catch up on the decay, and roughly the moves, that each row has missed. It has no bias correction."""
    (beta1, beta2), first, second = group["betas"], EXP_AVG.key, EXP_AVG_SQ.key
    gap = sparse.per_row(t - last_seen[index], g).to(g.dtype)
    last_seen[index] = t
    # β₁ + β₁² + … + β₁^(gap − 1)
    missed = (beta1 - beta1 ** gap.clamp(min=1)) / (1 - beta1)
    m = beta1**gap * old[first] + (1 - beta1) * g
    v = beta2**gap * old[second] + (1 - beta2) * g * g
    return {
        PARAM: old[PARAM] - group["lr"] * (m + missed * old[first]) / (v.sqrt() + group["eps"]),
        first: m,
        second: v,
    }
