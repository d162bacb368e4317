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
from adamite.kernels import load_store
from adamite.kernels.batch import Entry, ParameterError, Tick
from adamite.maths import rule, storage
from adamite.maths.coefficients import Coefficients
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.rule import Variables
from adamite.maths.storage import Formats

# One tensor of coordinates for each sparse dimension.
Index: TypeAlias = tuple[Tensor, ...]
RowRule: TypeAlias = Callable[[Coefficients, Variables, Tensor, Index], Variables]


def by_rows(entry: Entry, formats: Formats) -> bool:
    return entry.grad.is_sparse or bool(formats.rowwise)


def check_indices(entry: Entry, formats: Formats) -> None:
    """torch builds sparse tensors unchecked, so a bad index would first show as a wild write."""
    grad = entry.grad
    if not grad.is_sparse:
        return
    if grad.sparse_dim() == 0 or (formats.rowwise and grad.sparse_dim() > 1):
        problem = f"its gradient has {grad.sparse_dim()} sparse dimensions; make it with to_sparse(1)"
        raise ParameterError(entry.position, problem)
    indices, values = _torch.sparse_parts(grad)
    if values.shape != (indices.shape[1], *entry.param.shape[grad.sparse_dim() :]):
        problem = f"its gradient has {indices.shape[1]} indices but values of shape {tuple(values.shape)}"
        raise ParameterError(entry.position, problem)
    if not indices.numel():
        return
    for dim, (coordinates, size) in enumerate(zip(indices, entry.param.shape)):
        for index in map(int, coordinates.aminmax()):
            if not 0 <= index < size:
                problem = f"its gradient has index {index}, out of range for dimension {dim} of size {size}"
                raise ParameterError(entry.position, problem)


def row_numbers(index: Index, shape: torch.Size) -> Tensor:
    numbers = index[0]
    for coordinates, size in zip(index[1:], shape[1:]):
        numbers = numbers * size + coordinates
    return numbers


def summed(grad: Tensor, values: Tensor | None = None) -> Tensor:
    """`grad` coalesced in at least float32, optionally with other values at the same indices."""
    indices, own_values = _torch.sparse_parts(grad)
    values = own_values if values is None else values
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    shape = (*grad.shape[: grad.sparse_dim()], *values.shape[1:])
    return torch.sparse_coo_tensor(
        indices, values, shape, device=grad.device, check_invariants=False
    ).coalesce()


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
            counts = summed(grad, values.new_ones(listed.shape[1])).values()
            values = values / per_row(counts, values)
        yield tuple(distinct), values


def per_row(x: Tensor, like: Tensor) -> Tensor:
    """A value for each row, shaped to broadcast against the rows."""
    return x.reshape(len(x), *[1] * (like.dim() - 1))


def advance(k: Coefficients, old: Variables, grad: Tensor, index: Index) -> Variables:
    """The rule on gathered rows, whose second moment may be a single number a row."""
    if old.v.dim() == old.p.dim():
        return rule.update(TENSOR_OPS, k, old, grad)
    squares = rule.weighted_square(k, rule.effective_gradient(TENSOR_OPS, k, old.p, grad))
    v, v_max = [None if x is None else per_row(x, grad) for x in (old.v, old.v_max)]
    square = per_row(squares.flatten(1).mean(1), grad)
    return rule.update(TENSOR_OPS, k, Variables(old.p, old.m, v, v_max), grad, square)


def update_rows(
    entry: Entry, formats: Formats, tick: Tick, duplicates: str, row_rule: RowRule = advance
) -> None:
    for index, values in rounds(entry.grad, duplicates):
        if not values.numel():
            continue
        arrays = {key: array[index] for key, array in entry.arrays.items()}
        rows = entry._replace(param=entry.param[index], grad=values, arrays=arrays)
        old, grad = load_store.load(rows, formats)
        wide = row_rule(tick.k, old, grad, index)
        bits = _random_bits(entry, index, values.shape, tick) if formats.stochastic else None
        new = storage.store(TENSOR_OPS, formats, tick.k, load_store.real_stored(rows), wide, bits)
        for key in formats.rowwise:
            # Every element of a row computed the same moment; the first one's rounding is kept.
            new[key] = new[key].flatten(1)[:, 0]
        load_store.write(entry, new, partial(_put_rows, index))


def _put_rows(index: Index, table: Tensor, rows: Tensor) -> None:
    table.index_put_(index, rows)


def _random_bits(entry: Entry, index: Index, shape: torch.Size, tick: Tick) -> Tensor:
    width = math.prod(shape[1:])
    firsts = row_numbers(index, entry.param.shape) * width
    elements = firsts[:, None] + torch.arange(width, device=firsts.device)
    return load_store.random_bits(entry, tick.clock.step, elements.view(shape))
