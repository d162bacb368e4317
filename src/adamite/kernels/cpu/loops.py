"""The outer loops, as C functions `(begin, end, job)` for torch's thread pool.

`job` points at the words of one of the tuples in `jobs`.
"""

import functools
import hashlib
from collections.abc import Callable
from importlib import resources
from typing import Any

import numba
from numba import types

from adamite import maths
from adamite.kernels import tables
from adamite.kernels.cpu.intrinsics import (
    IS_X86,
    accumulate,
    average,
    doubles_at,
    flush_denormals,
    prefetch_row,
    prefetch_span,
    restore_mode,
    sum_of_squares,
    take_ticket,
    update_elements,
    update_row,
    variant_of,
    words_at,
)
from adamite.kernels.cpu.jobs import BLOCK, CHUNK, DUPLICATES, DenseJob, RowsJob, SquaresJob, Terms
from adamite.kernels.cpu.spans import TARGET
from adamite.kernels.tables import SCALE, SKIP
from adamite.maths.storage import Formats

CONVERTS_FLOAT16 = "+f16c" in TARGET.features if IS_X86 else TARGET.triple.startswith(("aarch64", "arm64"))

# Clipping a huge gradient takes a factor that is itself denormal, and must not be flushed.
SMALLEST_SCALE = 1e-37

# Sparse rows lie anywhere, so the processor cannot guess the next. They are asked for this far ahead.
ROWS_AHEAD = 4
LISTINGS_AHEAD = 8

COEFFICIENT_STRIDE = 8 * len(tables.COEFFICIENT_COLUMNS)
MEAN, EACH = DUPLICATES["mean"], DUPLICATES["each"]

# The index of each field in its job.
DENSE = DenseJob._make(range(len(DenseJob._fields)))
SQUARES = SquaresJob._make(range(len(SquaresJob._fields)))
ROWS = RowsJob._make(range(len(RowsJob._fields)))

Loop = Callable[[int, int, Any], None]


def _tensor_at(element: int, bounds: Any, count: int) -> int:
    """The first tensor that ends after `element`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if bounds[middle + 1] <= element:
            low = middle + 1
        else:
            high = middle
    return low


tensor_at = numba.njit(inline="always")(_tensor_at)


def dense(variant: str) -> Loop:
    """Update blocks of the index space in which all tensors lie end to end.

    Each thread starts on a share of its own, which may still be in its cache from the last step, and then
    helps with the others. So a core that is slower, or busy with other work, does not hold up the step.
    """

    def loop(own_share: int, _: int, job: Any) -> None:
        count, bounds, grads = job[DENSE.tensors], words_at(job[DENSE.bounds]), words_at(job[DENSE.grads])
        coefficients, coefficient_rows = job[DENSE.coefficients], words_at(job[DENSE.coefficient_rows])
        scale = doubles_at(coefficients)[SCALE]
        mode = flush_denormals(job[DENSE.may_flush] != 0 and abs(scale) > SMALLEST_SCALE)
        shares, blocks, shares_finished = job[DENSE.shares], job[DENSE.blocks], 0
        while shares_finished < shares:
            share = (own_share + shares_finished) % shares
            block = share * blocks // shares + take_ticket(job[DENSE.tickets] + 8 * share)
            if block >= (share + 1) * blocks // shares:
                shares_finished += 1
                continue
            start, stop = block * BLOCK, (block + 1) * BLOCK
            tensor = tensor_at(start, bounds, count)
            while tensor < count and bounds[tensor] < stop:
                base, limit = bounds[tensor], bounds[tensor + 1]
                first = (start if start > base else base) - base
                last = (stop if stop < limit else limit) - base
                scalars = coefficients + coefficient_rows[tensor] * COEFFICIENT_STRIDE
                if doubles_at(scalars)[SKIP] == 0:
                    addresses = job[DENSE.addresses] + tensor * job[DENSE.address_stride]
                    update_elements(variant, (addresses, scalars, grads[tensor], first, last))
                tensor += 1
        restore_mode(mode)

    return loop


def squares(variant: str) -> Loop:
    """Sum the squared gradients of each chunk apart, so that threads cannot change the total."""

    def loop(begin: int, end: int, job: Any) -> None:
        count, bounds = job[SQUARES.tensors], words_at(job[SQUARES.bounds])
        grads, sums = words_at(job[SQUARES.grads]), doubles_at(job[SQUARES.sums])
        for chunk in range(begin, end):
            start, stop = chunk * CHUNK, (chunk + 1) * CHUNK
            tensor = tensor_at(start, bounds, count)
            while tensor < count and bounds[tensor] < stop:
                base, limit = bounds[tensor], bounds[tensor + 1]
                first = (start if start > base else base) - base
                last = (stop if stop < limit else limit) - base
                sums[chunk] += sum_of_squares(variant, (grads[tensor], first, last))
                tensor += 1

    return loop


def rows(variant: str) -> Loop:
    """Update blocks of distinct rows of one table."""

    def loop(begin: int, end: int, job: Any) -> None:
        numbers, listings = words_at(job[ROWS.numbers]), words_at(job[ROWS.listings])
        count, bounds, block = job[ROWS.rows], words_at(job[ROWS.bounds]), job[ROWS.rows_in_block]
        values, value_stride, width = job[ROWS.values], job[ROWS.value_stride], job[ROWS.width]
        addresses, coefficients, duplicates = (
            job[ROWS.addresses],
            job[ROWS.coefficients],
            job[ROWS.duplicates],
        )
        scale = doubles_at(coefficients)[SCALE]
        mode = flush_denormals(job[ROWS.may_flush] != 0 and abs(scale) > SMALLEST_SCALE)
        sums = job[ROWS.scratch] + begin * job[ROWS.scratch_stride]
        stop = end * block if end * block < count else count
        for row in range(begin * block, stop):
            if row + ROWS_AHEAD < stop:
                prefetch_row(variant, (addresses, coefficients, numbers[bounds[row + ROWS_AHEAD]], width))
            first, last = bounds[row], bounds[row + 1]
            for i in range(first, last):
                if i + LISTINGS_AHEAD < bounds[stop]:
                    coming = values + listings[i + LISTINGS_AHEAD] * value_stride
                    prefetch_span(variant, (coming, value_stride))
                fresh = 1 if i == first or duplicates == EACH else 0
                accumulate(variant, (sums, values + listings[i] * value_stride, width, fresh))
                if i == last - 1 and duplicates == MEAN:
                    average(variant, (sums, width, last - first))
                if i == last - 1 or duplicates == EACH:
                    update_row(variant, (addresses, coefficients, sums, numbers[i], width))
        restore_mode(mode)

    return loop


@functools.cache
def compiled(make_loop: Callable[[str], Loop], formats: Formats, terms: Terms | None) -> Any:
    variant = variant_of(formats, terms)
    loop = make_loop(variant)
    # numba names its cache files after the function, watches only this source file, and can mix up
    # variants that processes write under one name at once. A name of its own for each mends all that.
    identity = hashlib.sha256(f"{variant}{TARGET}{numba.__version__}".encode() + _sources()).hexdigest()
    loop.__qualname__ = loop.__name__ = f"{make_loop.__name__}_{identity[:20]}"
    signature = types.void(types.int64, types.int64, types.CPointer(types.int64))
    try:
        return numba.cfunc(signature, error_model="numpy", cache=True)(loop)
    except Exception:  # The cache is unwritable or damaged. A real compile error comes again below.
        return numba.cfunc(signature, error_model="numpy")(loop)


@functools.cache
def _sources() -> bytes:
    """Read as resources, since the package may be in a zip."""
    folders = resources.files("adamite.kernels.cpu"), resources.files(maths)
    files = [file for folder in folders for file in folder.iterdir() if file.name.endswith(".py")]
    files.append(resources.files("adamite.kernels") / "tables.py")
    return b"".join(file.read_bytes() for file in sorted(files, key=str))
