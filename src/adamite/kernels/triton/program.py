"""The Triton program: each instance finds its block of one tensor, and calls a generated function on it."""

# Triton reads annotations as part of its language.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, misc"

import functools
import hashlib
import linecache
from typing import Any

import torch
import triton
import triton.language as tl

from adamite.kernels import tables
from adamite.kernels.triton import source
from adamite.maths.storage import Formats

# Fixed, because autotuning would run an in-place kernel on live weights. A thread takes 16 elements.
BLOCK = 2048
COMPILER_OPTIONS = {"num_warps": 4}

_BLOCK = tl.constexpr(BLOCK)
_SIZE, _FIRST_ADDRESS, _SKIP = map(tl.constexpr, (tables.SIZE, tables.FIRST_ADDRESS, tables.SKIP))
_COEFFICIENT_COLUMNS = tl.constexpr(len(tables.COEFFICIENT_COLUMNS))


@functools.cache
def constants(formats: Formats) -> dict[str, Any]:
    """The compile-time arguments of `update`."""
    return {"UPDATE_BLOCK": _generated(formats), "COLUMNS": len(tables.address_columns(formats))}


def _generated(formats: Formats) -> Any:
    body = "".join(f"    {line}\n" for line in source.update_block(formats))
    # Named after its text, so that no cache of Triton's can take one variant for another.
    name = f"update_block_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    text, filename = f"def {name}({source.PARAMETERS}):\n{body}", f"<adamite {name}>"
    # Triton asks `inspect` for a function's source, and `inspect` looks here before it opens a file.
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    names = {"__name__": __name__, "tl": tl, "pointers": pointers}
    exec(compile(text, filename, "exec"), names)
    return triton.jit(names[name])


def warm_up(formats: Formats) -> None:
    """Compile for the current device, without launching."""
    arrays = torch.int64, torch.float64, torch.float64
    update.warmup(*arrays, has_late_scale=0, count=1, grid=(1,), **constants(formats), **COMPILER_OPTIONS)


@triton.jit
def pointers(address, offsets, TYPE: tl.constexpr, ALIGNED: tl.constexpr):
    first = address.to(tl.pointer_type(TYPE))
    if ALIGNED:
        first = tl.multiple_of(first, 16)
    return first + offsets


@triton.jit(
    do_not_specialize=["has_late_scale", "count"],
    do_not_specialize_on_alignment=["words", "coefficients", "late_scale"],
)
def update(
    words, coefficients, late_scale, has_late_scale, count, UPDATE_BLOCK: tl.constexpr, COLUMNS: tl.constexpr
):
    """`words` holds the address table and then the three arrays below, each with a word for every tensor."""
    block_ends = words + count * COLUMNS
    grads = block_ends + count
    coefficient_rows = grads + count

    block = tl.program_id(0)
    tensor, last = 0, count - 1
    while tensor < last:
        middle = (tensor + last) // 2
        beyond = tl.load(block_ends + middle) <= block
        tensor, last = tl.where(beyond, middle + 1, tensor), tl.where(beyond, last, middle)

    row = words + tensor * COLUMNS
    k = coefficients + tl.load(coefficient_rows + tensor) * _COEFFICIENT_COLUMNS
    size, grad = tl.load(row + _SIZE), tl.load(grads + tensor)
    start = (block - tl.load(block_ends + tensor) + tl.cdiv(size, _BLOCK)) * _BLOCK
    offsets = start + tl.arange(0, _BLOCK)
    scale = tl.where(has_late_scale != 0, tl.load(late_scale), 1.0)

    # DDP's bucket views are the usual case of misalignment.
    low_bits = grad
    for column in tl.static_range(_FIRST_ADDRESS, COLUMNS):
        low_bits |= tl.load(row + column)
    if tl.load(k + _SKIP) == 0:
        if (low_bits % 16 == 0) & (start + _BLOCK <= size):
            UPDATE_BLOCK(row, grad, k, scale, offsets, None, ALIGNED=True)
        else:
            UPDATE_BLOCK(row, grad, k, scale, offsets, offsets < size, ALIGNED=False)
