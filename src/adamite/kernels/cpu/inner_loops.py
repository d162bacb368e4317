"""The inner loops of the CPU kernels, each of which covers a span of adjacent elements.

The vector widths and prefetch distances are tuned for each processor. They change no bit of an update.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir

from adamite.kernels import addresses
from adamite.kernels.cpu.abi import LoopSpec
from adamite.kernels.cpu.compiler import FEATURES, PROCESSOR
from adamite.kernels.cpu.paired import PairedOps
from adamite.kernels.cpu.vectors import Vector, VectorOps
from adamite.kernels.cpu.words import DOUBLE, INDEX, Variable, Word, for_
from adamite.maths.formats import element_update, rounding
from adamite.maths.formats.element_update import Squares
from adamite.maths.formats.slots import GRAD, PACKED_MOMENTS
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.graph import Formula, dependencies
from adamite.maths.tracing.program import FIRST_COUNTER

# The elements in a vector.
WIDTH = 16
# A register holds twice as many paired bfloat16. With narrower registers, 32 lanes would spill.
PAIRED_WIDTH = 32 if "+avx512bw" in FEATURES else 16
# The loop for packed moments spills in any case, and is fastest with four registers of independent work.
PACKED_WIDTH = 64 if "+avx512bw" in FEATURES else 32 if "+avx2" in FEATURES else 16
# The rare vector that has a value beyond the range of packed moments is computed again at this width.
RETRY_WIDTH = 8


CACHE_LINE = 64
# How far ahead the loops over dense tensors prefetch. Hints that gain a tenth on one processor have lost a
# fifth on another, so a processor is listed only once they have been measured to help on it.
# These gain 3% to 10%, and on a Zen 5 up to a fifth. On a Zen 4, 1,024 bytes lose up to 15% in either loop.
UPDATE_PREFETCH_BYTES = {"znver3": 512, "znver4": 256, "znver5": 2048}.get(PROCESSOR)
NORM_PREFETCH_BYTES = {"znver3": 1024}.get(PROCESSOR)
# How much of a sparse row is prefetched. That gains about a fifth.
ROW_PREFETCH_BYTES = 1024

# Emits the body of a loop, for the vector that starts at an index.
Visit = Callable[[VectorOps, Word], None]
# The result of `element_update.step`.
Updated = tuple[dict[str, Vector], Squares | None]


def _for_each_vector(xp: VectorOps, start: Word, stop: Word, visit: Visit) -> None:
    with for_(start, stop, xp.width) as index:
        visit(xp, index)


def sweep(start: Word, stop: Word, visit: Visit, wide: VectorOps | None = None) -> None:
    """Emit two loops over a span: one for its full vectors, and a scalar one for its tail."""
    wide = wide or VectorOps(start.builder, WIDTH)
    tail = stop - (stop - start) % wide.width
    _for_each_vector(wide, start, tail, visit)
    _for_each_vector(VectorOps(start.builder, 1), tail, stop, visit)


def totals(
    start: Word,
    stop: Word,
    terms: Callable[[VectorOps, Word], Sequence[Vector]],
    count: int,
    dtype: torch.dtype = torch.float64,
) -> list[Any]:
    """Emit the sums of `count` terms over a span, in an order that depends only on its length.

    They are added up in `dtype`, and returned as float64.
    """
    builder = start.builder
    zeros = {width: VectorOps(builder, width).constant([0.0] * width, dtype) for width in (WIDTH, 1)}
    sums = [{width: Variable(builder, zero.value) for width, zero in zeros.items()} for _ in range(count)]

    def add(xp: VectorOps, index: Word) -> None:
        for by_width, term in zip(sums, terms(xp, index)):
            by_width[xp.width].set(builder.fadd(by_width[xp.width].get(), xp.cast(term, dtype).value))

    sweep(start, stop, add)
    return [_add_lanes(builder, by_width) for by_width in sums]


def _add_lanes(builder: Any, by_width: dict[int, Variable]) -> Any:
    """Add up all lanes of one sum's accumulators, one for each vector width, and return that as float64."""
    lanes = [
        builder.extract_element(accumulator.get(), INDEX(lane))
        for width, accumulator in by_width.items()
        for lane in range(width)
    ]
    while len(lanes) > 1:
        lanes = [*lanes[2:], builder.fadd(*lanes[:2])]
    return lanes[0] if lanes[0].type == DOUBLE else builder.fpext(lanes[0], DOUBLE)


class SumsOfSquares:
    """The running sums of `Squares`, for `track_norms`.

    Each sum is one register of the compute dtype. That loses precision over a long span, so flush them often.
    """

    def __init__(self, builder: Any, dtype: torch.dtype) -> None:
        self._builder, self._dtype = builder, dtype
        self._zeros = {
            width: VectorOps(builder, width).constant([0.0] * width, dtype)
            for width in (VectorOps.REGISTER, RETRY_WIDTH, 1)
        }
        self._sums = [
            {width: Variable(builder, zero.value) for width, zero in self._zeros.items()}
            for _ in Squares._fields
        ]

    def add(self, values: Squares) -> None:
        for by_width, x in zip(self._sums, values):
            xp = VectorOps(self._builder, min(x.xp.width, VectorOps.REGISTER))
            for part in xp.split(x):
                by_width[xp.width].set(
                    (part * part + Vector(xp, by_width[xp.width].get(), self._dtype)).value
                )

    def flush(self, partial_sums: Word, line: Word) -> None:
        """Store the sums as float64 in this line of `partial_sums`, and reset them to zero."""
        for index, by_width in enumerate(self._sums):
            total = _add_lanes(self._builder, by_width)
            self._builder.store(total, partial_sums.pointer(line * len(self._sums) + index, DOUBLE))
            for width, variable in by_width.items():
                variable.set(self._zeros[width].value)


def prefetch(xp: VectorOps, address: Word, index: Word, dtype: torch.dtype, bytes_ahead: int | None) -> None:
    """Prefetch the cache lines of a later vector, unless `bytes_ahead` is None."""
    if bytes_ahead is not None and xp.width > 1:
        for offset in range(bytes_ahead, bytes_ahead + xp.width * dtype.itemsize, CACHE_LINE):
            xp.prefetch(address, index + offset // dtype.itemsize, dtype)


def prefetch_span(address: Word, length: Word) -> None:
    """Prefetch the start of a span of `length` bytes. The processor predicts the rest of a long one."""
    # A span that starts in the middle of a cache line may need one line more.
    stop = length.at_most(ROW_PREFETCH_BYTES) + address % CACHE_LINE
    with for_(address.like(0), stop, CACHE_LINE) as offset:
        VectorOps(address.builder, 1).prefetch(address, offset, torch.int8)


def square(xp: VectorOps, grad: Word, index: Word, dtype: torch.dtype) -> Vector:
    """Load a vector of the gradient, and square it in float64."""
    prefetch(xp, grad, index, dtype, NORM_PREFETCH_BYTES)
    wide = xp.cast(xp.load(grad, index, dtype), torch.float64)
    return wide * wide


def add_listing(formats: Formats, scratch: Word, values: Word, width: Word, is_first: Word) -> None:
    """Add one listing of a sparse row to the scratch row. The first listing overwrites it instead."""

    def visit(xp: VectorOps, index: Word) -> None:
        grad = xp.cast(xp.load(values, index, formats.grad), formats.compute)
        overwrites = xp.splat(is_first.value, torch.bool)
        xp.store(scratch, index, xp.where(overwrites, grad, xp.load(scratch, index, formats.compute) + grad))

    sweep(width.like(0), width, visit)


def divide_row(formats: Formats, scratch: Word, width: Word, count: Word) -> None:
    """Turn the sum of `count` listings in the scratch row into their mean."""

    def visit(xp: VectorOps, index: Word) -> None:
        divisor = xp.cast(xp.splat(xp.builder.sitofp(count.value, DOUBLE), torch.float64), formats.compute)
        xp.store(scratch, index, xp.load(scratch, index, formats.compute) / divisor)

    sweep(width.like(0), width, visit)


class ParamLoops:
    """Emits the loops that run a program's body over elements of one parameter.

    Where a method takes `row_state`, that holds the arrays with one value for each row, broadcast to vectors.
    """

    def __init__(
        self, spec: LoopSpec, address_row: Word, scalars: Word, grad: Word, squares: SumsOfSquares | None
    ) -> None:
        formats = spec.formats
        self.formats, self.body, self.known_conditions = formats, spec.body, dict(spec.known_conditions)
        self.builder, self.grad, self.squares = address_row.builder, grad, squares
        # These are loaded before the loops, because LLVM cannot tell that the loops' stores leave them alone.
        self.arrays = {
            key: address_row[column] for column, key in enumerate(formats.stored, addresses.FIRST_ADDRESS)
        }
        self.first_element = address_row[addresses.FIRST_ELEMENT]
        self.scalars = [scalars.load_double(column) for column in range(self.body.width)]
        # The dtypes of the arrays that have a value for each element, and of those with one for each row.
        self.per_element = {key: dtype for key, dtype in formats.stored.items() if key not in formats.rowwise}
        self.rowwise = {key: formats.stored[key] for key in formats.rowwise}
        # The arrays that come from memory, and so are worth prefetching.
        self.streamed = self.per_element
        # The arrays that have one value for the whole of the next span, each with that value.
        self.constants: dict[str, Vector] = {}

    def update(self, start: Word, stop: Word) -> None:
        """Emit the update of a span of a dense tensor, with the vectors that suit its formats."""

        def visit(xp: VectorOps, index: Word) -> None:
            prefetch(xp, self.grad, index, self.formats.grad, UPDATE_PREFETCH_BYTES)
            for key, dtype in self.streamed.items():
                prefetch(xp, self.arrays[key], index, dtype, UPDATE_PREFETCH_BYTES)
            self._update_vector(xp, index)

        dtypes = {self.formats.grad, *self.per_element.values()}
        all_narrow = dtypes <= {torch.bfloat16, torch.int16}
        is_packed = PACKED_MOMENTS.key in self.per_element
        width = PACKED_WIDTH if is_packed else PAIRED_WIDTH if all_narrow else WIDTH
        is_paired = (all_narrow or dtypes == {torch.float32, torch.int16}) and sys.byteorder == "little"
        xp = PairedOps(self.builder, width, not all_narrow) if is_paired else VectorOps(self.builder, width)
        sweep(start, stop, visit, xp)

    def dense_terms(self, formula: Formula, xp: VectorOps, index: Word) -> Sequence[Vector]:
        """Emit one vector of each term of a formula, and prefetch only the arrays that the formula reads."""
        used_nodes = set(dependencies(formula.outputs))
        array_nodes = zip((*self.body.keys, GRAD), formula.inputs[self.body.width :])
        used_keys = {key for key, node in array_nodes if node in used_nodes}
        if used_keys & {*self.formats.pair}:
            used_keys.add(PACKED_MOMENTS.key)
        for key, dtype in (self.streamed | {GRAD: self.formats.grad}).items():
            if key in used_keys:
                prefetch(xp, self.arrays.get(key, self.grad), index, dtype, NORM_PREFETCH_BYTES)
        return self._terms(formula, xp, index, {})

    def prefetch_row(self, row: Word, width: Word) -> None:
        for key, dtype in self.formats.stored.items():
            length = (width.like(1) if key in self.rowwise else width) * dtype.itemsize
            prefetch_span(self.arrays[key] + row * length, length)

    def update_row(self, row: Word, width: Word) -> None:
        """Emit the update of one row of a table, whose second moment may be one number for the whole row."""
        builder, scalar_ops, term = self.builder, VectorOps(self.builder, 1), self.body.row_term
        start, stop = row * width, (row + 1) * width
        if term is None:
            sweep(start, stop, self._update_vector)
            return
        old = {key: scalar_ops.load(self.arrays[key], row, dtype) for key, dtype in self.rowwise.items()}

        def row_state(xp: VectorOps) -> dict[str, Vector]:
            return {
                key: xp.splat(builder.extract_element(x.value, INDEX(0)), x.dtype) for key, x in old.items()
            }

        (total,) = totals(start, stop, lambda xp, index: self._terms(term, xp, index, row_state(xp)), 1)
        mean = builder.fdiv(total, builder.sitofp(width.value, DOUBLE))

        def compute(xp: VectorOps, index: Word) -> Updated:
            return self._compute(
                xp, index, row_state(xp), xp.cast(xp.splat(mean, torch.float64), self.formats.compute)
            )

        # Every element computes the same second moment. The first element's rounding of it is stored.
        first_values, _ = compute(scalar_ops, start)
        for key in self.rowwise:
            scalar_ops.store(self.arrays[key], row, first_values[key])
        sweep(start, stop, lambda xp, index: self._store(xp, index, compute(xp, index)))

    def _update_vector(self, xp: VectorOps, index: Word) -> None:
        """Emit one vector's update: take all shortcuts, test their ranges once, and redo it if that fails."""
        if xp.width <= RETRY_WIDTH:
            self._store(xp, index, self._compute(xp, index, {}, None))
            return
        updated, is_in_range = xp.assuming_shortcuts(lambda: self._compute(xp, index, {}, None))
        if is_in_range is None:
            self._store(xp, index, updated)
            return
        with self.builder.if_else(is_in_range, likely=True) as (then, otherwise):
            with then:
                self._store(xp, index, updated)
            with otherwise:
                # The retry is narrower and reloads its inputs, so it ties up no registers in the usual case.
                retry_ops = VectorOps(self.builder, RETRY_WIDTH)
                _for_each_vector(retry_ops, index, index + xp.width, self._update_vector)

    def _terms(
        self, formula: Formula, xp: VectorOps, index: Word, row_state: dict[str, Vector]
    ) -> Sequence[Vector]:
        stored, grad = self._load(xp, index, row_state)
        return formula.call(
            xp, element_update.inputs(xp, self.formats, self.body, self._scalars(xp), stored, grad)
        )

    def _compute(self, xp: VectorOps, index: Word, row_state: dict[str, Vector], row_mean: Any) -> Updated:
        stored, grad = self._load(xp, index, row_state)
        bits = self._random_bits(xp, index) if self.formats.stochastic else None
        return element_update.step(
            xp, self.formats, self.body, self._scalars(xp), stored, grad, bits, row_mean
        )

    def _load(
        self, xp: VectorOps, index: Word, row_state: dict[str, Vector]
    ) -> tuple[dict[str, Vector], Vector]:
        """Load one vector of each stored array and of the gradient."""
        stored = {key: xp.load(self.arrays[key], index, dtype) for key, dtype in self.per_element.items()}
        stored |= {key: xp.repeat(value) for key, value in self.constants.items()}
        return stored | row_state, xp.load(self.grad, index, self.formats.grad)

    def _store(self, xp: VectorOps, index: Word, updated: Updated) -> None:
        values, squares = updated
        if self.squares is not None and squares is not None:
            self.squares.add(squares)
        for key in filter(values.__contains__, self.per_element):
            xp.store(self.arrays[key], index, values[key])

    def _scalars(self, xp: VectorOps) -> list[Any]:
        """Broadcast the row of scalars in the compute dtype. A known condition becomes a Python bool."""
        xp.compute = self.formats.compute
        scalars: list[Any] = [xp.cast(xp.splat(x, torch.float64), self.formats.compute) for x in self.scalars]
        for column in self.body.bool_columns:
            scalars[column] = self.known_conditions.get(column, scalars[column] != 0.0)
        return scalars

    def _random_bits(self, xp: VectorOps, index: Word) -> Any:
        def splat_int32(integer: Any) -> Vector:
            return xp.splat(self.builder.trunc(integer, ir.IntType(32)), torch.int32)

        step = self.builder.fptosi(self.scalars[FIRST_COUNTER], INDEX)
        elements = splat_int32((self.first_element + index).value) + xp.offsets()
        return rounding.random_bits(xp, splat_int32(step), elements)
