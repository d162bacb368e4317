"""`InSlices`: the tensor-op kernel for a large parameter whose rule has values for rows or columns.

Called as it is written, such a rule makes several float32 tensors of the parameter's size, which would undo
the point of Adafactor. This kernel runs the program's formulas on one slice of the first dimension at a time.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.param import Param
from adamite.kernels.safeguards import ScaleAndSkip
from adamite.kernels.scalars import DeviceScalars, HostScalars, unstack
from adamite.kernels.single_tensor import SingleTensor
from adamite.kernels.tensor_ops import load_store
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats.element_update import common_of
from adamite.maths.tracing.graph import Axes, Formula
from adamite.maths.tracing.sweeps import SCRATCH, Sweep

# Slices take more passes over memory than the rule itself, and a formula keeps all its temporaries until it
# returns. So they save memory only for a tensor of more than this many slices.
_FEWEST_SLICES = 4


class InSlices(SingleTensor):
    """Updates one parameter. It computes its own sums, so that only one has scratch memory at a time."""

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        weight = tensors.param
        if (
            weight.numel() <= _FEWEST_SLICES * load_store.piece_limit(weight)
            or weight.is_complex()
            or tensors.shard.spread
        ):
            return "it is small, complex or sharded"
        are_plain = all(x.is_contiguous() and x.dtype == param.formats.compute for x in tensors.others)
        return None if are_plain else "the state of its rows or columns has gaps or another dtype"

    @classmethod
    def sharing_key(cls, param: Param, tensors: ParamTensors) -> None:
        return None

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        super().__init__(params, batch)
        self.stages, self._other_keys = 0, params[0].other_keys

    @torch.no_grad()
    def run(
        self, batch: Batch, scalars: HostScalars | DeviceScalars, scale_and_skip: ScaleAndSkip
    ) -> Tensor | None:
        body, tensors = self.program.body, self.tensors_of(batch, 0)
        skip = scale_and_skip.skip if scalars.on_device else False
        # These broadcast against the parameter.
        others: dict[str, Tensor] = {}
        for key, axes in zip(body.keys, body.axes):
            shape = axes.shape_for(tensors.param.shape)
            if key.startswith(SCRATCH):
                others[key] = tensors.param.new_zeros(shape, dtype=self.formats.compute)
            elif key in self._other_keys:
                others[key] = batch.states[0][key].view(shape)

        squares = []
        for work in body.in_order():
            ((columns, _),) = self._rows_of_scalars(tensors.param.device, scalars, scale_and_skip)
            columns = unstack(self._to_compute_dtype(columns, tensors.param.device), 0)
            if isinstance(work, Sweep):
                self._sweep(work, columns, tensors, others, skip)
            elif work < len(body.sum_stages):
                parts = [
                    torch.stack([load_store.sum_of(term.expand_as(part.param)) for term in terms])
                    for part, _, terms in self._in_slices(body.sum_stages[work], columns, tensors, others)
                ]
                scalars.add_sums(work, torch.stack(parts).sum(0, keepdim=True))
            else:
                scalars.advance(skip)  # A counter may depend on the sums.
                squares = [*self._update_slices(columns, tensors, others, skip)]
        return torch.stack(squares).sum(0, keepdim=True) if self.formats.track_norms else None

    def _sweep(
        self, sweep: Sweep, columns: list[Any], tensors: ParamTensors, others: dict[str, Tensor], skip: Any
    ) -> None:
        shape = sweep.axes.shape_for(tensors.param.shape)
        if sweep.axes == Axes.BOTH:
            results = self._in_slices(sweep.formula, columns, tensors, others)
            parts = ((part.param.shape, its_others, outputs) for part, its_others, outputs in results)
        else:  # It reads no array of the parameter's size.
            inputs = [*columns, *map(others.get, self.program.body.keys), None, None]
            parts = iter([(shape, others, sweep.formula.call(TENSOR_OPS, inputs))])  # type: ignore[assignment]
        for part_shape, its_others, outputs in parts:
            # An output may be an entry of the state that another output is about to overwrite.
            outputs = [x.clone() for x in outputs] if sweep.stage is None else outputs
            for (key, reduction, axis), output in zip(sweep.targets, outputs):
                if reduction is None:
                    load_store.copy_unless(skip if sweep.stage is None else False, its_others[key], output)
                else:
                    dim, target = -2 if axis is Axes.ROWS else -1, its_others[key]
                    terms = torch.as_tensor(output, dtype=target.dtype, device=target.device).expand(
                        part_shape
                    )
                    target.add_(
                        terms.sum(dim, keepdim=True), alpha=1 / shape[dim] if reduction == "mean_over" else 1
                    )

    def _update_slices(
        self, columns: list[Any], tensors: ParamTensors, others: dict[str, Tensor], skip: Any
    ) -> Iterator[Any]:
        """Update each slice, and yield its `Squares` if they are tracked."""
        body, formats = self.program.body, self.formats
        for part, its_others, outputs in self._in_slices(body.update, columns, tensors, others):
            # The copies are for rounding in place, and in case an output is another of the stored tensors.
            new = {
                key: torch.empty_like(part.param, dtype=formats.compute).copy_(output)
                for key, axes, output in zip(body.keys, body.axes, outputs)
                if axes == Axes.BOTH and not key.startswith(SCRATCH)
            }
            for key in new.keys() & its_others.keys():
                load_store.copy_unless(skip, its_others[key], new.pop(key))
            grad = part.grad.to(formats.compute)
            yield load_store.store_unless(skip, part, formats, common_of(columns), new, grad)

    def _in_slices(
        self, formula: Formula, columns: list[Any], tensors: ParamTensors, others: dict[str, Tensor]
    ) -> Iterator[tuple[ParamTensors, dict[str, Tensor], Sequence[Any]]]:
        """Yield each slice of the tensors and of the others, with the formula's outputs for it."""
        size = math.prod(tensors.param.shape[1:])
        count = max(load_store.piece_limit(tensors.param) // size, 1)
        for first in range(0, len(tensors.param), count):
            take = itemgetter(slice(first, first + count))
            part = tensors.viewed(take)._replace(shard=tensors.shard._replace(first_element=first * size))
            its_others = {key: take(x) if len(x) > 1 else x for key, x in others.items()}
            variables, grad = load_store.load(part, self.formats, common_of(columns).scale)
            inputs = [
                *columns,
                *map((variables | its_others).__getitem__, self.program.body.keys),
                grad,
                None,
            ]
            yield part, its_others, formula.call(TENSOR_OPS, inputs)
