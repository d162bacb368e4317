"""Sparse gradients and row-wise state with tensor ops: gather the listed rows, update them, put them back.

A row is what one index of the gradient selects. That is a slice along the first axis for an embedding, and a
single element if every dimension is sparse. With row-wise state, a dense gradient counts as listing each row.

The single-tensor kernel and Caffe2's optimizer call `update_rows`. `cpu/rows.py` is its fused counterpart.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels.batch import Batch, Options, ParameterError, ParamTensors
from adamite.kernels.tensor_ops import load_store
from adamite.kernels.tensor_ops.schedule import ONE_TENSOR
from adamite.maths.coefficients import widest_float
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import storage
from adamite.maths.formats.element_update import Squares
from adamite.maths.formats.slots import PARAM
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.program import CommonScalars, KernelBody

# The coordinates of some rows, with one tensor for each sparse dimension.
Index: TypeAlias = tuple[Tensor, ...]
# Returns the new variables of some rows, given the old ones, which it may overwrite, the gradient and index.
RowRule: TypeAlias = Callable[[dict[str, Tensor], Tensor, Index], dict[str, Tensor]]

_WIDENED = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.complex32: torch.complex64}
_sparse = partial(torch.sparse_coo_tensor, check_invariants=False)


def check_gradient(batch: Batch, index: int, formats: Formats) -> None:
    """Refuse a sparse gradient that is malformed, or that the group's settings rule out.

    torch builds sparse tensors unchecked, so a bad index would first show as a write out of bounds.
    """
    if not (grad := batch.grads[index]).is_sparse:
        return
    tensors, options = batch.tensors_of(index, ()), batch.options_of(index)
    find_problem = None if options.state.sparse else options.rule.traits.sparse_problem
    if find_problem and (problem := find_problem(batch.group_of(index))):
        raise ParameterError(tensors.position, problem)
    indices, values = _torch.sparse_parts(grad)
    dims = len(indices)
    if dims == 0 or (formats.rowwise and dims > 1):
        problem = f"its gradient has {dims} sparse dimensions; make it with to_sparse(1)"
        raise ParameterError(tensors.position, problem)
    if values.shape != (indices.shape[1], *tensors.param.shape[dims:]):
        problem = f"its gradient has {indices.shape[1]} indices but values of shape {tuple(values.shape)}"
        raise ParameterError(tensors.position, problem)
    if not indices.numel():
        return
    # Both are read back together, because each read waits for the device.
    lowest, highest = torch.stack(indices.aminmax(dim=1)).tolist()
    for dim, (*extremes, size) in enumerate(zip(lowest, highest, tensors.param.shape)):
        for extreme in extremes:
            if not 0 <= extreme < size:
                problem = f"its gradient has index {extreme}, out of range for dimension {dim} of size {size}"
                raise ParameterError(tensors.position, problem)


def moving_arrays(tensors: ParamTensors, options: Options) -> list[Tensor]:
    """List the arrays, such as SGD's momentum, that move a row even if a sparse gradient does not list it.

    There are none with the option `sparse`, which asks for only the listed rows to be updated.
    """
    if options.state.sparse or not tensors.grad.is_sparse:
        return []
    slots = options.rule.known_slots
    return [array for key, array in tensors.arrays.items() if key in slots and slots[key].may_be_sparse]


def padded_gradient(tensors: ParamTensors, options: Options) -> Tensor:
    """Pad a sparse gradient with zeros, so that it lists every row in which a moving array has a value."""
    grad = tensors.grad
    for array in moving_arrays(tensors, options):
        listed = array if array.is_sparse else array.to_sparse(grad.sparse_dim())
        grad = coalesce_wide(grad + _zeros_at_rows_of(listed, grad.dtype))
    return grad


def update_rows(
    tensors: ParamTensors, formats: Formats, common: CommonScalars, duplicates: str, row_rule: RowRule
) -> Tensor | None:
    """Update the rows that the gradient lists. With `track_norms`, return the `Squares` of those rows."""
    squares = None
    if formats.track_norms:
        squares = tensors.param.new_zeros(len(Squares._fields), dtype=widest_float(tensors.param.device))
    for index, grad_rows in _rounds(tensors.grad, duplicates):
        if not grad_rows.numel():
            continue
        arrays = {key: _take_rows(index, array) for key, array in tensors.arrays.items()}
        arrays |= {key: per_row(arrays[key], grad_rows) for key in formats.rowwise}
        rows = tensors._replace(param=tensors.param[index], grad=grad_rows, arrays=arrays)

        variables, grad = load_store.load(rows, formats, common.scale, copy=formats.track_norms)
        variables = row_rule(variables, grad, index)
        if squares is not None:
            squares[:2] += torch.stack(
                load_store.squares_before_store(rows, formats, variables[PARAM], False)
            )

        bits = None
        if formats.stochastic:
            elements = _element_numbers(tensors, index, grad_rows)
            bits = load_store.random_bits(rows, formats, common.step, elements)
        encoded = storage.store(TENSOR_OPS, formats, common, load_store.real_stored(rows), variables, bits)
        for key in formats.rowwise:
            # Every element of a row has computed the same moment. The first one's rounding is kept.
            encoded[key] = encoded[key].flatten(1)[:, 0]
        load_store.write(tensors, encoded, partial(_put_rows, index))
        if squares is not None:
            squares[2] += load_store.sum_of(
                storage.load_weight(TENSOR_OPS, encoded, formats.compute).square()
            )
    return squares


def run_program(
    body: KernelBody,
    compute: torch.dtype,
    columns: list[Any],
    run_schedule: Callable[..., Any],
    operands: Sequence[Any],
    variables: dict[str, Tensor],
    grad: Tensor,
    index: Index,
) -> dict[str, Tensor]:
    """Run a traced rule on some rows. With its first five arguments bound, this is a `RowRule`."""
    arrays = [*map(variables.get, body.keys), grad]
    if body.row_term is None:
        run_schedule(ONE_TENSOR, compute, operands, *arrays)
        return variables
    # Row-wise state needs a mean over each row, which a schedule cannot take. So the formulas are called.
    (term,) = body.row_term.call(TENSOR_OPS, [*columns, *arrays, None])
    row_mean = per_row(term.flatten(1).mean(1), grad)
    return dict(zip(body.keys, body.update.call(TENSOR_OPS, [*columns, *arrays, row_mean])))


def _rounds(grad: Tensor, duplicates: str) -> Iterator[tuple[Index, Tensor]]:
    """Split the gradient into successive updates, each of which lists a row at most once."""
    if not grad.is_sparse:
        yield (torch.arange(len(grad), device=grad.device),), grad
    elif duplicates == "each":
        # Round n has the nth listing of every row that is listed that often.
        indices, values = _torch.sparse_parts(grad)
        rows, order = row_numbers(tuple(indices), grad.shape).sort(stable=True)
        earlier_listings = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
        by_round = order[earlier_listings.argsort(stable=True)]
        for listings in by_round.split(earlier_listings.bincount().tolist() or [0]):
            yield tuple(indices[:, listings]), values[listings]
    else:
        distinct, values = _torch.sparse_parts(coalesce_wide(grad))
        if duplicates == "mean":
            indices, _ = _torch.sparse_parts(grad)
            _, counts = torch.unique(row_numbers(tuple(indices), grad.shape), return_counts=True)
            values = values / per_row(counts, values)
        yield tuple(distinct), values


def coalesce_wide(grad: Tensor) -> Tensor:
    """Sum the duplicate rows of a sparse gradient, in at least float32."""
    return grad.to(_WIDENED.get(grad.dtype, grad.dtype)).coalesce()


def row_numbers(index: Index, shape: torch.Size) -> Tensor:
    """Flatten the coordinates of each row into one number, in row-major order."""
    numbers = index[0]
    for coordinates, size in zip(index[1:], shape[1:]):
        numbers = numbers * size + coordinates
    return numbers


def per_row(values: Tensor, rows: Tensor) -> Tensor:
    """Reshape one value for each row, so that it broadcasts against `rows`."""
    return values.reshape(len(values), *[1] * (rows.dim() - 1))


def _take_rows(index: Index, table: Tensor) -> Tensor:
    """Copy these rows. For a sparse table they are sorted, and include all of its own."""
    if not table.is_sparse:
        return table[index]
    indices, values = _torch.sparse_parts(table)
    places = torch.searchsorted(row_numbers(index, table.shape), row_numbers((*indices,), table.shape))
    return values.new_zeros((len(index[0]), *values.shape[1:])).index_add_(0, places, values)


def _put_rows(index: Index, table: Tensor, rows: Tensor) -> None:
    if table.is_sparse:
        table.copy_(_sparse(torch.stack(index), rows, table.shape, is_coalesced=True))
    else:
        table.index_put_(index, rows)


def _zeros_at_rows_of(table: Tensor, dtype: torch.dtype) -> Tensor:
    indices, values = _torch.sparse_parts(table)
    return _sparse(indices, torch.zeros_like(values, dtype=dtype), table.shape)


def _element_numbers(tensors: ParamTensors, index: Index, rows: Tensor) -> Tensor:
    """Give each element of the rows its number in the parameter, which its random bits depend on."""
    width = math.prod(rows.shape[1:])
    firsts = row_numbers(index, tensors.param.shape) * width
    return (firsts[:, None] + torch.arange(width, device=firsts.device)).view(rows.shape)
