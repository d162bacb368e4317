"""The path through torch's own fused Adam operators, for `fused=True` on an accelerator without Triton.

The operators walk raw memory without comparing layouts, so `obstacle` has to check those. They compute their
own scalars, from counters that already include this step.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import obstacles
from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.kernel import Kernel, Scalars
from adamite.kernels.param import Param
from adamite.kernels.safeguards import ScaleAndSkip
from adamite.kernels.tensor_ops import load_store
from adamite.maths import adam
from adamite.maths.adam import EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ
from adamite.maths.formats.slots import STEP
from adamite.maths.modifiers import MODIFIERS
from adamite.maths.tracing.groups import SettingKind


def serves(device: str) -> bool:
    """Tell whether torch's operator is used on this type of device. The CPU has a kernel of our own."""
    return device != "cpu" and device in _torch.fused_devices()


def heeds_scaler_arguments(device: str) -> bool:
    """Tell whether the operator is known to use `found_inf` and `grad_scale`, which it always accepts."""
    return device in ("cpu", "cuda", "xpu") or (device == "mps" and torch.__version__ >= "2.13")


def can_express(param: Param, tensors: ParamTensors, step: Tensor) -> bool:
    """Tell whether the operator computes this parameter's update, with all its options and formats."""
    program, formats, options = param.program, param.formats, param.options
    return (
        options.rule.traits.matches_torch_fused
        and {*map(program.setting_kinds.get, MODIFIERS)} <= {SettingKind.ABSENT, None, False}
        and not formats.track_norms
        and formats.is_plain
        and not formats.stochastic
        and set(formats.stored.values()) == {formats.grad}
        and not tensors.param.is_complex()
        and step.dtype == torch.float32
        and step.device == tensors.param.device
    )


class TorchFused(Kernel):
    """The kernel that calls `torch._fused_adam_` or `torch._fused_adamw_` once for each group."""

    name = "torch fused"

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        return obstacles.to_raw_memory(param, tensors, counters) or obstacles.to_aligned_access(tensors)

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        super().__init__(params, batch)
        self._amsgrad = MAX_EXP_AVG_SQ.key in self.formats.stored
        self._heeds_scaler_arguments = heeds_scaler_arguments(batch.params[0].device.type)

    def _operator(self, group: Batch) -> Any:
        """Bind the operator to the settings of a batch that has only one group."""
        options, settings = group.options_of(0), group.group_of(0)
        hyper = adam.hyperparameters(options.rule.owner, settings)
        lr = hyper.lr
        if isinstance(lr, Tensor):
            lr = float(lr) if lr.is_cpu else lr.to(group.params[0].device, torch.float32).reshape(())
        return partial(
            _torch.fused_adam(hyper.decoupled_weight_decay),
            lr=lr,
            beta1=hyper.beta1,
            beta2=hyper.beta2,
            eps=hyper.eps,
            weight_decay=hyper.weight_decay,
            amsgrad=self._amsgrad,
            maximize=hyper.maximize,
        )

    @torch.no_grad()
    def run(self, batch: Batch, scalars: Scalars, scale_and_skip: ScaleAndSkip) -> None:
        scale, skip = scale_and_skip.scale, scale_and_skip.skip
        if not self._heeds_scaler_arguments and skip:  # This waits for the device.
            return
        indices_by_group = defaultdict(list)
        for index, group_id in enumerate(batch.group_ids):
            indices_by_group[group_id].append(index)
        for group in map(batch.select, indices_by_group.values()):
            operator = self._operator(group)
            if self._heeds_scaler_arguments and isinstance(skip, Tensor):
                operator = partial(operator, found_inf=skip.to(group.params[0].device, torch.float32))
            steps = [state[STEP.key] for state in group.states]
            if isinstance(skip, Tensor):
                _torch.foreach.add_(steps, [1 - skip.to(steps[0].device, torch.float32)] * len(steps))
            else:
                _torch.foreach.add_(steps, 1)
            if isinstance(scale, Tensor):
                self._run_scaled(operator, group, steps, scale)
            else:
                operator(group.params, group.grads, *self._moments(group.states), steps)

    def _run_scaled(self, operator: Any, group: Batch, steps: list[Tensor], scale: Tensor) -> None:
        """Update with gradients that are multiplied by `scale`.

        The operator would write scaled gradients back, so it gets copies, one bucket at a time.
        """
        device, dtype = group.params[0].device, group.params[0].dtype
        # Scaling 16-bit copies would round them, so the operator is left to apply the scale.
        if self._heeds_scaler_arguments and dtype.itemsize == 2:
            operator = partial(operator, grad_scale=scale.reciprocal().to(device, torch.float32))
            scale = torch.ones_like(scale)
        for bucket in load_store.buckets(self.tensors_of(group, index) for index in range(len(steps))):
            indices, pieces = zip(*bucket)
            copies = _torch.foreach.mul([piece.grad for piece in pieces], scale.to(device, dtype))
            moments = self._moments([piece.arrays for piece in pieces])
            operator([piece.param for piece in pieces], copies, *moments, [steps[index] for index in indices])

    def _moments(self, states: Sequence[dict[str, Tensor]]) -> list[list[Tensor]]:
        """List the first moments, the second moments and their maxima, as the operator takes them."""
        first, second = ([state[slot.key] for state in states] for slot in (EXP_AVG, EXP_AVG_SQ))
        return [first, second, [state[MAX_EXP_AVG_SQ.key] for state in states] if self._amsgrad else []]
