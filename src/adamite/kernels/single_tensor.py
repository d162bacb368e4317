"""The single-tensor path: a rule's operators run on one tensor at a time, in pieces of bounded size."""

import math
from collections.abc import Callable, Iterator, Sequence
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
from adamite.kernels.scalars import DeviceScalars, HostScalars, share_of
from adamite.kernels.tensor_ops import load_store
from adamite.kernels.tensor_ops.schedule import kind_of, schedule
from adamite.maths.coefficients import widest_float
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import storage
from adamite.maths.tracing.graph import Formula
from adamite.maths.tracing.groups import GroupNumbers
from adamite.maths.tracing.program import SCALE


class OneTensorOps:
    """A schedule's operators on tensors."""

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(Tensor, name))

    def each(self, function: Callable[..., Tensor], *operands: Any) -> Any:
        return function(*operands)


ONE_TENSOR = OneTensorOps()


class Share(NamedTuple):
    """What is worked out once for all parameters that take a row of the table."""

    indices: list[int]
    entries: list[ParamTensors]
    columns: list[Any]
    run: Callable[..., Any]
    operands: Sequence[Any]
    is_stacked: bool

    def of(self, place: int) -> tuple[list[Any], Sequence[Any]]:
        """The columns and the operands of one of its parameters."""
        if not self.is_stacked:
            return self.columns, self.operands
        return share_of(self.columns, place), share_of(self.operands, place)


class SingleTensor(Kernel):
    """It takes any tensor that torch's own operators do."""

    name = "single-tensor"
    is_sequential = True

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        super().__init__(params, batch)
        self._keys = [key for key, _ in self.formats.state]
        self._is_real = not any(map(Tensor.is_complex, batch.params))
        self._is_wide = self._is_real and load_store.is_wide(self.formats)
        self._has_rows = bool(self.formats.rowwise) or any([grad.is_sparse for grad in batch.grads])  # noqa: C419
        # A CPU op would convert a float anew for each tensor, which takes longer than a small op itself.
        self._wants_tensor_scalars = batch.params[0].is_cpu and not self._has_rows
        for index in range(len(params)):
            self._wants_tensor_scalars &= PLAIN_TYPES.issuperset(
                map(type, batch.tensors_of(index, self._keys).by_key().values())
            )

    def scalars(self, batch: Batch, numbers: list[GroupNumbers]) -> HostScalars | DeviceScalars:
        return (DeviceScalars if self.counters_stay_on_device else HostScalars)(self, batch, numbers)

    def check(self, batch: Batch, scalars: HostScalars | DeviceScalars) -> None:
        for index in range(len(batch.params) if self._has_rows else 0):
            sparse.check_indices(batch.tensors_of(index, self._keys), self.formats)

    def _rows(
        self,
        batch: Batch,
        scalars: HostScalars | DeviceScalars,
        formula: Formula,
        scale_and_skip: ScaleAndSkip,
    ) -> Iterator[Share]:
        device, compute, scale = batch.params[0].device, self.formats.compute, scale_and_skip.scale
        if isinstance(scale, Tensor):
            must_wait = not scalars.on_device and (scale.is_cpu or device.type == "cpu")
            scale = float(scale) if must_wait else scalar_for(device, scale, widest_float(device))
        largest = torch.finfo(compute).max
        for columns, indices in scalars.by_row():
            # As in a kernel, a number beyond the range of the dtype becomes infinite.
            columns = [x * math.inf if type(x) is float and abs(x) > largest else x for x in columns]
            columns[SCALE] = columns[SCALE] * scale
            entries = [batch.tensors_of(index, self._keys) for index in indices]
            if self.formats.rowwise:
                yield Share(
                    indices, entries, self._narrowed(columns, device), formula.call, (), scalars.on_device
                )
                continue
            made = schedule(formula, (*map(kind_of, columns),), formula is self.program.body.update)
            operands: Sequence[Any] = made.operands.call(TENSOR_OPS, columns)
            if scalars.on_device or isinstance(scale, Tensor):
                columns, operands = self._narrowed(columns, device), self._narrowed(operands, device)
            elif self._wants_tensor_scalars:
                operands = [
                    torch.tensor(x, dtype=compute, device=device) if is_whole else x
                    for x, is_whole in zip(operands, made.is_whole)
                ]
            if made.divisors and device.type != "cpu":
                operands = _with_safe_divisors(operands, made.divisors, device, compute)
            yield Share(
                indices, entries, columns, made.run, operands, scalars.on_device or isinstance(scale, Tensor)
            )

    def _narrowed(self, scalars: Sequence[Any], device: torch.device) -> list[Any]:
        def dtype(x: Any) -> torch.dtype:
            return torch.bool if getattr(x, "dtype", None) == torch.bool else self.formats.compute

        return [scalar_for(device, x, dtype(x)) for x in scalars]

    @torch.no_grad()
    def sums(
        self, batch: Batch, scalars: HostScalars | DeviceScalars, stage: int, scale_and_skip: ScaleAndSkip
    ) -> Tensor:
        formats, body, found = self.formats, self.program.body, {}
        for row in self._rows(batch, scalars, body.sum_stages[stage], scale_and_skip):
            for place, (index, entry) in enumerate(zip(row.indices, row.entries)):
                columns, operands = row.of(place)
                parts = []
                for piece in load_store.pieces(entry):
                    old, grad = load_store.load(piece, formats, columns[SCALE])
                    terms = row.run(ONE_TENSOR, formats.compute, operands, *map(old.get, body.keys), grad)
                    parts.append(torch.stack([*map(load_store.sum_of, terms)]))
                found[index] = sum(parts[1:], parts[0])
        return torch.stack([found[index] for index in range(len(found))])

    @torch.no_grad()
    def run(
        self, batch: Batch, scalars: HostScalars | DeviceScalars, scale_and_skip: ScaleAndSkip
    ) -> Tensor | None:
        skip = scale_and_skip.skip if scalars.on_device else False
        squares: dict[int, Tensor] = {}
        for row in self._rows(batch, scalars, self.program.body.update, scale_and_skip):
            squares.update(zip(row.indices, self._update_all(row, batch, skip)))
        if self.formats.is_measured and len(squares) == len(batch.params):
            return torch.stack([squares[index] for index in range(len(squares))])
        return None

    def _update_all(self, row: Share, batch: Batch, skip: bool | Tensor) -> list[Any]:
        """Gives each parameter's `storage.Squares`, if the formats are measured."""
        formats, keys, compute, squares = self.formats, self.program.body.keys, self.formats.compute, []
        for place, entry in enumerate(row.entries):
            columns, operands = row.of(place)
            if self._has_rows and sparse.by_rows(entry, formats):
                if skip:
                    continue
                advance = partial(self._advance_rows, row.run, columns, operands)
                duplicates = batch.options_of(0).duplicates
                squares.append(
                    sparse.update_rows(entry, formats, storage.common_of(columns), duplicates, advance)
                )
            elif self._is_wide and skip is False:
                for piece in load_store.pieces(entry):
                    row.run(ONE_TENSOR, compute, operands, piece.param, *piece.arrays.values(), piece.grad)
            else:
                parts: list[Any] = []
                for piece in load_store.pieces(entry):
                    new, grad = load_store.load(
                        piece, formats, columns[SCALE], skip is not False or formats.is_measured
                    )
                    row.run(ONE_TENSOR, compute, operands, *map(new.get, keys), grad)
                    parts.append(
                        load_store.store_unless(skip, piece, formats, storage.common_of(columns), new, grad)
                    )
                squares += [sum(parts[1:], parts[0])] if formats.is_measured else []
        return squares

    def _advance_rows(
        self,
        run: Callable[..., Any],
        columns: list[Any],
        operands: Sequence[Any],
        old: dict[str, Tensor],
        grad: Tensor,
        _: Any,
    ) -> dict[str, Tensor]:
        body = self.program.body
        arrays = [*map(old.get, body.keys), grad]
        if body.row_term is None:
            run(ONE_TENSOR, self.formats.compute, operands, *arrays)
            return old
        (term,) = body.row_term.call(TENSOR_OPS, [*columns, *arrays, None])
        mean = sparse.per_row(term.flatten(1).mean(1), grad)
        return dict(zip(body.keys, run(TENSOR_OPS, [*columns, *arrays, mean])))


def _with_safe_divisors(
    operands: Sequence[Any], divisors: Sequence[int], device: torch.device, dtype: torch.dtype
) -> list[Any]:
    """On a GPU torch divides by a float through its reciprocal, which overflows if the float is denormal."""
    safe = [*operands]
    for index in divisors:
        if type(safe[index]) is float and abs(safe[index]) < torch.finfo(dtype).tiny:
            safe[index] = torch.full((), safe[index], dtype=dtype, device=device)
    return safe
