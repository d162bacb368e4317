"""torch's own fused Adam operators, for `fused=True` on accelerators.

They walk raw memory without comparing layouts, so parameters reach them only through our routing.
They work out their own scalars, from counters that already count this step.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels.batch import Batch, Entry, Options, Verdict
from adamite.kernels.kernel import Kernel, Member, Run
from adamite.kernels.scalars import Table
from adamite.kernels.tensor_ops import load_store
from adamite.maths import adam
from adamite.maths.adam import EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ
from adamite.maths.formats.slots import STEP
from adamite.maths.formats.storage import Formats
from adamite.maths.modifiers import MODIFIERS
from adamite.maths.tracing.groups import Form, Numbers
from adamite.maths.tracing.program import Program


def serves(device: str) -> bool:
    """Whether torch's operator is used on this type of device. On the CPU Adamite has a kernel of its own."""
    return device != "cpu" and device in _torch.fused_devices()


def heeds_scaler_arguments(device: str) -> bool:
    """Whether the operator is known to use `found_inf` and `grad_scale`. It accepts them everywhere."""
    return device in ("cpu", "cuda", "xpu") or (device == "mps" and torch.__version__ >= "2.13")


def can_express(entry: Entry, step: Tensor, program: Program, formats: Formats, options: Options) -> bool:
    return (
        options.rule.traits.matches_torch_fused
        and {*map(program.reader.forms.get, MODIFIERS)} <= {Form.ABSENT, None, False}
        and not formats.is_measured
        and formats.is_plain
        and not formats.stochastic
        and set(formats.stored.values()) == {formats.grad}
        and not entry.param.is_complex()
        and step.dtype == torch.float32
        and step.device == entry.param.device
    )


class TorchFused(Kernel):
    def __init__(self, members: Sequence[Member], batch: Batch) -> None:
        super().__init__(members, batch)
        self._amsgrad = MAX_EXP_AVG_SQ.key in self.formats.stored
        self._heeds_scaler_arguments = heeds_scaler_arguments(batch.params[0].device.type)

    def table(self, batch: Batch, numbers: list[Numbers]) -> Table:
        return Table(self._roster, batch, numbers)

    def prepare(self, batch: Batch, table: Table) -> Run:
        members = defaultdict(list)
        for index, group in enumerate(batch.groups):
            members[group].append(index)
        return partial(
            self._run, [(group, self._operator(group)) for group in map(batch.select, members.values())]
        )

    def _operator(self, group: Batch) -> Any:
        options, settings = group.settings_of(0)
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
    def _run(self, groups: list[tuple[Batch, Any]], verdict: Verdict) -> None:
        if not self._heeds_scaler_arguments and verdict.skip:  # This waits for the device.
            return
        for group, operator in groups:
            if self._heeds_scaler_arguments and isinstance(verdict.skip, Tensor):
                operator = partial(operator, found_inf=verdict.skip.to(group.params[0].device, torch.float32))
            steps = [state[STEP.key] for state in group.states]
            if isinstance(verdict.skip, Tensor):
                _torch.foreach.add_(steps, [1 - verdict.skip.to(steps[0].device, torch.float32)] * len(steps))
            else:
                _torch.foreach.add_(steps, 1)
            if isinstance(verdict.scale, Tensor):
                self._run_scaled(operator, group, steps, verdict.scale)
            else:
                operator(group.params, group.grads, *self._moments(group.states), steps)

    def _run_scaled(self, operator: Any, group: Batch, steps: list[Tensor], factor: Tensor) -> None:
        """The operator writes unscaled gradients back, so it gets copies, a bucket at a time."""
        device, dtype = group.params[0].device, group.params[0].dtype
        # Scaling 16-bit copies would round them, so the operator is left to apply the factor.
        if self._heeds_scaler_arguments and dtype.itemsize == 2:
            operator = partial(operator, grad_scale=factor.reciprocal().to(device, torch.float32))
            factor = torch.ones_like(factor)
        for bucket in load_store.buckets(self.entry(group, index) for index in range(len(steps))):
            rows, pieces = zip(*bucket)
            copies = _torch.foreach.mul([piece.grad for piece in pieces], factor.to(device, dtype))
            moments = self._moments([piece.arrays for piece in pieces])
            operator([piece.param for piece in pieces], copies, *moments, [steps[row] for row in rows])

    def _moments(self, states: Sequence[dict[str, Tensor]]) -> list[list[Tensor]]:
        first, second = ([state[slot.key] for state in states] for slot in (EXP_AVG, EXP_AVG_SQ))
        return [first, second, [state[MAX_EXP_AVG_SQ.key] for state in states] if self._amsgrad else []]
