"""Sparse gradients with tensor ops: gather the listed rows, update them, put them back.

A "row" is what one index selects: a slice along the first axis for an embedding's gradient, a
single element if every dimension is sparse.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels.batch import ParameterError, ParamTensors
from adamite.kernels.tensor_ops import load_store
from adamite.maths.coefficients import widest_float
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import storage
from adamite.maths.formats.slots import PARAM
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.program import CommonScalars

# One tensor of coordinates for each sparse dimension.
Index: TypeAlias = tuple[Tensor, ...]
# Gives the new variables of some rows, from the old ones, which it may overwrite, and the gradient.
RowRule: TypeAlias = Callable[[dict[str, Tensor], Tensor, Index], dict[str, Tensor]]

_WIDENED = {torch.bfloat16: torch.float32, torch.float16: torch.float32, torch.complex32: torch.complex64}


def by_rows(entry: ParamTensors, formats: Formats) -> bool:
    return entry.grad.is_sparse or bool(formats.rowwise)


def check_indices(entry: ParamTensors, formats: Formats) -> None:
    """torch builds sparse tensors unchecked, so a bad index would first show as a wild write."""
    grad = entry.grad
    if not grad.is_sparse:
        return
    indices, values = _torch.sparse_parts(grad)
    dims = len(indices)
    if dims == 0 or (formats.rowwise and dims > 1):
        problem = f"its gradient has {dims} sparse dimensions; make it with to_sparse(1)"
        raise ParameterError(entry.position, problem)
    if values.shape != (indices.shape[1], *entry.param.shape[dims:]):
        problem = f"its gradient has {indices.shape[1]} indices but values of shape {tuple(values.shape)}"
        raise ParameterError(entry.position, problem)
    if not indices.numel():
        return
    # Read back together, since each read waits for the device.
    lowest, highest = torch.stack(indices.aminmax(dim=1)).tolist()
    for dim, (*extremes, size) in enumerate(zip(lowest, highest, entry.param.shape)):
        for index in extremes:
            if not 0 <= index < size:
                problem = f"its gradient has index {index}, out of range for dimension {dim} of size {size}"
                raise ParameterError(entry.position, problem)


def row_numbers(index: Index, shape: torch.Size) -> Tensor:
    numbers = index[0]
    for coordinates, size in zip(index[1:], shape[1:]):
        numbers = numbers * size + coordinates
    return numbers


def summed(grad: Tensor) -> Tensor:
    """`grad` coalesced in at least float32."""
    return grad.to(_WIDENED.get(grad.dtype, grad.dtype)).coalesce()


def rounds(grad: Tensor, duplicates: str) -> Iterator[tuple[Index, Tensor]]:
    """The gradient as successive updates, each of which lists a row at most once."""
    if not grad.is_sparse:
        yield (torch.arange(len(grad), device=grad.device),), grad
    elif duplicates == "each":
        indices, values = _torch.sparse_parts(grad)
        rows, order = row_numbers(tuple(indices), grad.shape).sort(stable=True)
        earlier_listings = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
        by_round = order[earlier_listings.argsort(stable=True)]
        for chosen in by_round.split(earlier_listings.bincount().tolist() or [0]):
            yield tuple(indices[:, chosen]), values[chosen]
    else:
        distinct, values = _torch.sparse_parts(summed(grad))
        if duplicates == "mean":
            listed, _ = _torch.sparse_parts(grad)
            _, counts = torch.unique(row_numbers(tuple(listed), grad.shape), return_counts=True)
            values = values / per_row(counts, values)
        yield tuple(distinct), values


def per_row(x: Tensor, like: Tensor) -> Tensor:
    """A value for each row, shaped to broadcast against the rows."""
    return x.reshape(len(x), *[1] * (like.dim() - 1))


def update_rows(
    entry: ParamTensors, formats: Formats, k: CommonScalars, duplicates: str, row_rule: RowRule
) -> Tensor | None:
    """If the formats are measured, this gives the `storage.Squares` of the listed rows."""
    squares = None
    if formats.is_measured:
        squares = entry.param.new_zeros(len(storage.Squares._fields), dtype=widest_float(entry.param.device))
    for index, values in rounds(entry.grad, duplicates):
        if not values.numel():
            continue
        arrays = {key: array[index] for key, array in entry.arrays.items()}
        arrays |= {key: per_row(arrays[key], values) for key in formats.rowwise}
        rows = entry._replace(param=entry.param[index], grad=values, arrays=arrays)
        old, grad = load_store.load(rows, formats, k.scale, copy=formats.is_measured)
        wide = row_rule(old, grad, index)
        if squares is not None:
            squares[:2] += torch.stack(load_store.squares_before_store(rows, formats, wide[PARAM], False))
        bits = None
        if formats.stochastic:
            elements = _element_numbers(entry, index, values)
            bits = load_store.random_bits(rows, formats, k.step, elements)
        new = storage.store(TENSOR_OPS, formats, k, load_store.real_stored(rows), wide, bits)
        for key in formats.rowwise:
            # Every element of a row computed the same moment; the first one's rounding is kept.
            new[key] = new[key].flatten(1)[:, 0]
        load_store.write(entry, new, partial(_put_rows, index))
        if squares is not None:
            squares[2] += load_store.sum_of(storage.load_weight(TENSOR_OPS, new, formats.compute).square())
    return squares


def _put_rows(index: Index, table: Tensor, rows: Tensor) -> None:
    table.index_put_(index, rows)


def _element_numbers(entry: ParamTensors, index: Index, rows: Tensor) -> Tensor:
    width = math.prod(rows.shape[1:])
    firsts = row_numbers(index, entry.param.shape) * width
    return (firsts[:, None] + torch.arange(width, device=firsts.device)).view(rows.shape)
