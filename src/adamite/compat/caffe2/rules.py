"""Caffe2's updates: Adam without its own bias correction, the adapted learning rate, and smart decay.

The plain update is `AdamRule`, and runs on any kernel. The other two are not elementwise, so the optimizer
puts them into a group as its `"update"`, which `_OwnKernel` calls for each parameter.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from adamite.compat.caffe2 import policies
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

# Some rows of a parameter and of its state, by key.
Rows = dict[str, Tensor]
# The factor and the shift of an `AdaptedRate` that is still the policy's.
UNADAPTED = (1.0, 0.0)


def _adaptive(clock: Clock, hyperparameters: Hyperparameters) -> StepSize:
    return StepSize(hyperparameters.lr, root_scale=1.0, offset=hyperparameters.eps)


def _momentum_only(clock: Clock, hyperparameters: Hyperparameters) -> StepSize:
    return StepSize(hyperparameters.lr, root_scale=0.0, offset=1.0)


# One counter serves the whole net, so the optimizer works out the bias correction and passes it in `lr`.
# `MOMENTUM_ONLY` is for RAdam's first steps, which do not divide by √v.
ADAPTIVE = Algorithm("AdamOptimizer", _adaptive)
MOMENTUM_ONLY = Algorithm("AdamOptimizer", _momentum_only)


class _Adaptive(AdamRule):
    _algorithm, _group_keys = ADAPTIVE, ()


class _MomentumOnly(AdamRule):
    _algorithm, _group_keys = MOMENTUM_ONLY, ()


class _OwnKernel(Unfused):
    """The kernel that calls a group's `"update"` on each parameter, and counts the step."""

    reads_counters = True

    @torch.no_grad()
    def _update_all(self, batch: Batch, scale_and_skip: ScaleAndSkip, run_pass: object) -> list[Any]:
        for index, state in enumerate(batch.states):
            group = batch.group_of(index)
            scalars = common_scalars(group, float(state[STEP.key]) + 1)
            group["update"](self.tensors_of(batch, index), self.formats, scalars, group)
            state[STEP.key].fill_(scalars.step)
        return []


class _WithOwnUpdate(_Adaptive):
    @classmethod
    def _rule_traits(cls) -> Traits:
        return super()._rule_traits()._replace(kernel=_OwnKernel)


def rule_for(algorithm: Algorithm, has_own_update: bool = False) -> Rule:
    if has_own_update:
        return rule_of(_WithOwnUpdate)
    return rule_of(_Adaptive if algorithm is ADAPTIVE else _MomentumOnly)


class AdaptedRate:
    """A group's learning rate during one step, which is `policy_rate · factor + shift`.

    With `use_lr_adaption`, each parameter's update changes the factor or the shift for the next parameter.
    """

    factor: float
    shift: float

    def __init__(self, group: Mapping[str, Any]) -> None:
        self.policy_rate = policies.rate(group, group["iteration"] + 1)
        self.factor, self.shift = UNADAPTED if group["legacy_quirks"] else group["adaption"]
        self._lr_alpha, self._is_normalized = float(group["lr_alpha"]), group["normalized_lr_adaption"]

    def update(
        self,
        algorithm: Algorithm,
        duplicates: str,
        tensors: ParamTensors,
        formats: Formats,
        scalars: CommonScalars,
        group: Mapping[str, Any],
    ) -> None:
        """Move a parameter in Adam's direction, and adapt the rate by that direction's dot product with g."""
        rate = self.policy_rate * self.factor + self.shift
        dot_products = torch.zeros(3, dtype=torch.float64, device="cpu")

        def advance(old: Rows, grad: Tensor, index: sparse.Index) -> Rows:
            weight, state = old.pop(PARAM), old | {STEP.key: torch.as_tensor(scalars.step)}
            direction = -rule_for(algorithm).owner.update_rule(torch.zeros_like(weight), grad, state, group)
            pairs = (grad, direction), (grad, grad), (direction, direction)
            dot_products.add_(torch.stack([(left * right).sum() for left, right in pairs]).cpu())
            return {PARAM: weight - rate * direction, **{key: state[key] for key in old}}

        rows = tensors if tensors.param.dim() else tensors.viewed(lambda tensor: tensor[None])
        sparse.update_rows(rows, formats, scalars, duplicates, advance)
        agreement, grad_squares, direction_squares = dot_products.tolist()
        if self._is_normalized:
            norms = max(grad_squares**0.5, 1e-12) * max(direction_squares**0.5, 1e-12)
            self.factor *= 1 - self._lr_alpha * agreement / norms
        else:
            self.shift += self._lr_alpha * agreement


def decay_smartly(
    last_seen: Tensor, step: int, group: Mapping[str, Any], old: Rows, grad: Tensor, index: sparse.Index
) -> Rows:
    """Update rows without bias correction, catching up on the decay and roughly the moves they missed."""
    (beta1, beta2), m_key, v_key = group["betas"], EXP_AVG.key, EXP_AVG_SQ.key
    gap = sparse.per_row(step - last_seen[index], grad).to(grad.dtype)
    last_seen[index] = step
    # β₁ + β₁² + … + β₁^(gap − 1)
    missed = (beta1 - beta1 ** gap.clamp(min=1)) / (1 - beta1)
    m = beta1**gap * old[m_key] + (1 - beta1) * grad
    v = beta2**gap * old[v_key] + (1 - beta2) * grad * grad
    return {
        PARAM: old[PARAM] - group["lr"] * (m + missed * old[m_key]) / (v.sqrt() + group["eps"]),
        m_key: m,
        v_key: v,
    }
