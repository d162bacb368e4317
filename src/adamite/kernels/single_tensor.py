"""The single-tensor path: a rule runs as torch's operators, on one tensor at a time.

This corresponds to `_single_tensor_adam` in torch.optim, but the operators are not written by hand. A step
goes as follows:

1. `scalars` computes the numbers that are the same for all elements, such as the bias-corrected step size.
2. `_schedules` turns the elementwise part of the traced rule into a `Schedule`, which is a generated function
   that calls `lerp_`, `addcmul_` and the like. `tensor_ops/schedule.py` shows the one for AdamW.
3. `_update` cuts each parameter into pieces of bounded size, and calls that function on each. Tensors that
   are not stored in the compute dtype are loaded and stored around it. `tensor_ops/joined.py` does that for
   plain 16-bit and packed tensors, and `tensor_ops/load_store.py` for all others.

`foreach.py` replaces only the third part. `sparse.py` has the updates that go row by row.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite.kernels import sparse
from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.devices import scalar_for
from adamite.kernels.kernel import Kernel
from adamite.kernels.memory import PLAIN_TYPES
from adamite.kernels.param import Param
from adamite.kernels.safeguards import ScaleAndSkip
from adamite.kernels.scalars import DeviceScalars, HostScalars, unstack
from adamite.kernels.tensor_ops import joined, load_store
from adamite.kernels.tensor_ops.schedule import ONE_TENSOR, kind_of, schedule_for
from adamite.maths.coefficients import widest_float
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats.element_update import common_of
from adamite.maths.tracing.graph import Formula
from adamite.maths.tracing.groups import GroupNumbers
from adamite.maths.tracing.program import SCALE


class BoundSchedule(NamedTuple):
    """A schedule with this step's scalars, and the parameters that share those scalars."""

    # The index of each parameter in the batch, and its tensors.
    indices: list[int]
    tensors: list[ParamTensors]
    # The row of scalars that the program has computed.
    columns: list[Any]
    # `Schedule.run` and its scalar operands. With row-wise state there is no schedule, and `run` is None.
    run: Any
    operands: Sequence[Any]
    # Whether some scalars are tensors, which may have an element for each parameter.
    is_stacked: bool

    def scalars_of(self, place: int) -> tuple[list[Any], Sequence[Any]]:
        """Return the columns and the operands of the parameter at this place in `tensors`."""
        if not self.is_stacked:
            return self.columns, self.operands
        return unstack(self.columns, place), unstack(self.operands, place)


class SingleTensor(Kernel):
    """The kernel that the others fall back to. It supports any tensor that torch's own operators do."""

    name = "single-tensor"
    is_sequential = True

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        super().__init__(params, batch)
        self._keys = [key for key, _ in self.formats.state]
        self._is_real = not any(map(Tensor.is_complex, batch.params))
        self._updates_in_place = self._is_real and load_store.can_update_in_place(self.formats)
        self._may_go_by_rows = bool(self.formats.rowwise) or any([grad.is_sparse for grad in batch.grads])  # noqa: C419
        tensors = [*batch.params, *batch.grads, *[state[key] for state in batch.states for key in self._keys]]
        are_plain = not self._may_go_by_rows and PLAIN_TYPES.issuperset(map(type, tensors))
        # A CPU op would convert a float anew for each tensor, which takes longer than a small op itself.
        self._wants_tensor_operands = are_plain and batch.params[0].is_cpu
        self._may_join = are_plain and self._is_real and not any(map(Tensor.is_neg, tensors))

    def scalars(self, batch: Batch, numbers: list[GroupNumbers]) -> HostScalars | DeviceScalars:
        return (DeviceScalars if self.counters_stay_on_device else HostScalars)(self, batch, numbers)

    def check(self, batch: Batch, scalars: HostScalars | DeviceScalars) -> None:
        if self._may_go_by_rows:
            for index in range(len(batch.params)):
                sparse.check_gradient(batch, index, self.formats)

    @torch.no_grad()
    def run(
        self, batch: Batch, scalars: HostScalars | DeviceScalars, scale_and_skip: ScaleAndSkip
    ) -> Tensor | None:
        skip = scale_and_skip.skip if scalars.on_device else False
        squares: dict[int, Tensor] = {}
        for schedule in self._schedules(batch, scalars, self.program.body.update, scale_and_skip):
            squares.update(zip(schedule.indices, self._update(schedule, batch, skip)))
        if self.formats.track_norms and len(squares) == len(batch.params):
            return torch.stack([squares[index] for index in range(len(squares))])
        return None

    def _update(self, schedule: BoundSchedule, batch: Batch, skip: bool | Tensor) -> list[Any]:
        """Update the schedule's parameters in turn. With `track_norms`, return the `Squares` of each."""
        formats, body, compute = self.formats, self.program.body, self.formats.compute
        # A step that may be skipped, or that tracks norms, still needs the old values afterwards.
        on_copies = skip is not False or formats.track_norms
        joined_update = None if on_copies else self._joined_update(schedule)
        squares: list[Any] = []
        for place, tensors in enumerate(schedule.tensors):
            columns, operands = schedule.scalars_of(place)
            if self._may_go_by_rows and (tensors.grad.is_sparse or formats.rowwise):
                if not skip:
                    rule = partial(sparse.run_program, body, compute, columns, schedule.run, operands)
                    options = batch.options_of(schedule.indices[place])
                    rows = tensors._replace(grad=sparse.padded_gradient(tensors, options))
                    common = common_of(columns)
                    squares.append(sparse.update_rows(rows, formats, common, options.duplicates, rule))
            elif self._updates_in_place and skip is False:
                for piece in load_store.pieces(tensors):
                    schedule.run(
                        ONE_TENSOR, compute, operands, piece.param, *piece.arrays.values(), piece.grad
                    )
            elif joined_update:
                common, run = common_of(columns), partial(schedule.run, ONE_TENSOR, compute, operands)
                for piece in load_store.pieces(tensors):
                    joined_update.run([piece], common, run)
            else:
                parts: list[Any] = []
                for piece in load_store.pieces(tensors):
                    variables, grad = load_store.load(piece, formats, columns[SCALE], on_copies)
                    schedule.run(ONE_TENSOR, compute, operands, *map(variables.get, body.keys), grad)
                    common = common_of(columns)
                    parts.append(load_store.store_unless(skip, piece, formats, common, variables, grad))
                if formats.track_norms:
                    squares.append(sum(parts[1:], parts[0]))
        return squares

    def _joined_update(self, schedule: BoundSchedule) -> joined.JoinedUpdate | None:
        """Return the quick way to update 16-bit or packed tensors, or None if it does not apply."""
        if self._may_join and joined.can_be_joined(self.formats, not schedule.is_stacked):
            return joined.JoinedUpdate(self.formats, self.program.body.keys)
        return None

    @torch.no_grad()
    def sums(
        self, batch: Batch, scalars: HostScalars | DeviceScalars, stage: int, scale_and_skip: ScaleAndSkip
    ) -> Tensor:
        formats, body, totals = self.formats, self.program.body, {}
        for schedule in self._schedules(batch, scalars, body.sum_stages[stage], scale_and_skip):
            for place, (index, tensors) in enumerate(zip(schedule.indices, schedule.tensors)):
                columns, operands = schedule.scalars_of(place)
                parts = []
                for piece in load_store.pieces(tensors):
                    variables, grad = load_store.load(piece, formats, columns[SCALE])
                    arrays = map(variables.get, body.keys)
                    terms = schedule.run(ONE_TENSOR, formats.compute, operands, *arrays, grad)
                    parts.append(torch.stack([*map(load_store.sum_of, terms)]))
                totals[index] = sum(parts[1:], parts[0])
        return torch.stack([totals[index] for index in range(len(totals))])

    def _schedules(
        self,
        batch: Batch,
        scalars: HostScalars | DeviceScalars,
        formula: Formula,
        scale_and_skip: ScaleAndSkip,
    ) -> Iterator[BoundSchedule]:
        """Find the formula's schedule for each row of scalars, and compute the operands that it takes."""
        device, compute = batch.params[0].device, self.formats.compute
        for columns, indices in self._rows_of_scalars(device, scalars, scale_and_skip):
            is_stacked = scalars.on_device or isinstance(columns[SCALE], Tensor)
            tensors = [batch.tensors_of(index, self._keys) for index in indices]
            if self.formats.rowwise:
                columns = self._to_compute_dtype(columns, device)
                yield BoundSchedule(indices, tensors, columns, None, (), scalars.on_device)
                continue
            schedule = schedule_for(formula, (*map(kind_of, columns),), formula is self.program.body.update)
            operands: Sequence[Any] = schedule.operands.call(TENSOR_OPS, columns)
            if is_stacked:
                columns = self._to_compute_dtype(columns, device)
                operands = self._to_compute_dtype(operands, device)
            elif self._wants_tensor_operands:
                operands = [
                    torch.tensor(operand, dtype=compute, device=device) if may_be_tensor else operand
                    for operand, may_be_tensor in zip(operands, schedule.may_be_tensor)
                ]
            if schedule.divisors and device.type != "cpu":
                operands = _with_safe_divisors(operands, schedule.divisors, device, compute)
            yield BoundSchedule(indices, tensors, columns, schedule.run, operands, is_stacked)

    def _rows_of_scalars(
        self, device: torch.device, scalars: HostScalars | DeviceScalars, scale_and_skip: ScaleAndSkip
    ) -> Iterator[tuple[list[Any], list[int]]]:
        """Yield each row of scalars, with the step's scale multiplied in, and its parameters' indices."""
        scale, largest = scale_and_skip.scale, torch.finfo(self.formats.compute).max
        if isinstance(scale, Tensor):
            read_on_host = not scalars.on_device and (scale.is_cpu or device.type == "cpu")
            scale = float(scale) if read_on_host else scalar_for(device, scale, widest_float(device))
        for columns, indices in scalars.by_row():
            # As in a compiled kernel, a number beyond the range of the dtype becomes infinite.
            columns = [x * math.inf if type(x) is float and abs(x) > largest else x for x in columns]
            columns[SCALE] = columns[SCALE] * scale
            yield columns, indices

    def _to_compute_dtype(self, scalars: Sequence[Any], device: torch.device) -> list[Any]:
        """Cast the scalars that are tensors, apart from conditions, for use with tensors on `device`."""

        def dtype(scalar: Any) -> torch.dtype:
            return torch.bool if getattr(scalar, "dtype", None) == torch.bool else self.formats.compute

        return [scalar_for(device, scalar, dtype(scalar)) for scalar in scalars]


def _with_safe_divisors(
    operands: Sequence[Any], divisors: Sequence[int], device: torch.device, dtype: torch.dtype
) -> list[Any]:
    """Replace each denormal divisor by a tensor.

    On a GPU, torch divides by a float through its reciprocal, which overflows if the float is denormal.
    """
    safe = [*operands]
    for index in divisors:
        if type(safe[index]) is float and abs(safe[index]) < torch.finfo(dtype).tiny:
            safe[index] = torch.full((), safe[index], dtype=dtype, device=device)
    return safe
