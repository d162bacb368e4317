"""SparseAdam. It gives its step size to the update in `maths/adam.py`, which it shares with Adam."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from adamite import _torch
from adamite.engine.listing import describe, params_in
from adamite.kernels.batch import Options, State
from adamite.maths.coefficients import Algorithm, Clock, Hyperparameters, StepSize
from adamite.maths.formats.slots import STEP, StateOptions
from adamite.maths.rule import rule_of
from adamite.maths.tracing.groups import Group
from adamite.optimizers import values
from adamite.optimizers.adam_family import AdamFamily
from adamite.optimizers.list_step import as_group, step_lists


def sparse_adam_step_size(clock: Clock, h: Hyperparameters) -> StepSize:
    """Adam with ε added to the uncorrected root (Kingma and Ba, end of section 2)."""
    return StepSize(
        momentum=h.lr * (1 - h.beta2**clock.step) ** 0.5 / (1 - h.beta1**clock.step),
        root_scale=1.0,
        offset=h.eps,
    )


SPARSE_ADAM = Algorithm("SparseAdam", sparse_adam_step_size)


@_torch.outside_dynamo
def sparse_adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    state_steps: list[int],
    *,
    eps: float,
    beta1: float,
    beta2: float,
    lr: float,
    maximize: bool,
) -> None:
    """One step of [`SparseAdam`][adamite.SparseAdam].

    Unlike the others, and like torch's, it takes integers that already count this update.
    """
    finished = [torch.tensor(float(count) - 1, dtype=torch.float64, device="cpu") for count in state_steps]
    state = {"step": finished, "exp_avg": exp_avgs, "exp_avg_sq": exp_avg_sqs}
    options = Options(rule_of(SparseAdam), StateOptions(sparse="lazy"))
    step_lists(params, grads, state, [as_group(lr, beta1, beta2, eps, maximize)], options)


class SparseAdam(AdamFamily, torch.optim.SparseAdam):
    """Adam on the entries that a sparse gradient lists, in place of `torch.optim.SparseAdam`.

    With m and v as in [`Adam`][adamite.Adam], and t counting the parameter's steps:

        p ← p − lr · √(1 − β₂ᵗ)/(1 − β₁ᵗ) · m / (√v + ε)

    For weight decay, or dense parameters in the same optimizer, give one of the other classes
    `sparse="lazy"`.
    """

    _algorithm = SPARSE_ADAM
    _group_keys = ("lr", "betas", "eps", "maximize")
    _has_plain_step = False
    _optional_keys = ()
    _setting_checks: ClassVar = {"eps": partial(values.positive, label="epsilon value")}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        AdamFamily.__init__(self, params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize}, {})
        for position, param in enumerate(params_in(self.param_groups)):
            if param.layout != torch.strided:
                raise ValueError(
                    f"{describe(self.param_groups, position)}: SparseAdam requires dense parameter tensors"
                )
            if param.is_complex():
                raise ValueError(
                    f"{describe(self.param_groups, position)}: SparseAdam does not support complex parameters"
                )

    @_torch.outside_dynamo
    def _update_parameters(self) -> None:
        """Make a step, and turn each count back into an integer, which the step has made a tensor."""
        counts: dict[Tensor, int] = {}
        for position, param in enumerate(params_in(self.param_groups)):
            if param.grad is None:
                continue
            if not param.grad.is_sparse:
                raise RuntimeError(
                    f"{describe(self.param_groups, position)}: SparseAdam does not support dense gradients, "
                    "please consider Adam with sparse='lazy' instead"
                )
            counts[param] = counts.get(param, int(self.state.get(param, {}).get(STEP.key, 0))) + 1
        super()._update_parameters()
        for param, count in counts.items():
            self.state[param][STEP.key] = count

    def _make_engine_options(self, group: Group) -> Options:
        options = super()._make_engine_options(group)
        return options._replace(state=options.state._replace(sparse=options.state.sparse or "lazy"))

    def _finish_loaded_state(self, state: State, param: Tensor) -> State:
        """Keep `step` an integer, as torch's class and its checkpoints do."""
        return state | {STEP.key: int(state[STEP.key])} if STEP.key in state else state
