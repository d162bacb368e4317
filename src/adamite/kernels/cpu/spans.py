"""Emitting the inner loops, each over a run of adjacent elements."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir

from adamite.kernels import addresses
from adamite.kernels.cpu.compiler import FEATURES, PROCESSOR
from adamite.kernels.cpu.jobs import Variant
from adamite.kernels.cpu.lanes import Lanes, VectorOps
from adamite.kernels.cpu.paired import PairedOps
from adamite.kernels.cpu.words import DOUBLE, INDEX, Variable, Word, for_
from adamite.maths.formats import element_update, rounding
from adamite.maths.formats.element_update import Squares
from adamite.maths.formats.slots import GRAD, PACKED_MOMENTS
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.graph import Formula, dependencies
from adamite.maths.tracing.program import FIRST_COUNTER

WIDTH = 16
# A register holds twice as many pairs of bfloat16. With narrower registers, 32 lanes would spill.
PAIRED_WIDTH = 32 if "+avx512bw" in FEATURES else 16
# The loop for packed moments spills in any case, and is fastest with four registers of independent work.
PACKED_WIDTH = 64 if "+avx512bw" in FEATURES else 32 if "+avx2" in FEATURES else 16
# For the rare vector that has a value beyond the range of packed moments.
RETRY_WIDTH = 8


CACHE_LINE = 64
# How far ahead the loops over dense tensors prefetch. Hints that gain a tenth on one processor have lost a
# fifth on another, so a processor is listed only once they have been measured to help on it.
# These gain 3% to 10%, and on a Zen 5 up to a fifth. On a Zen 4, 1,024 bytes lose up to 15% in either loop.
UPDATE_PREFETCH_BYTES = {"znver3": 512, "znver4": 256, "znver5": 2048}.get(PROCESSOR)
NORM_PREFETCH_BYTES = {"znver3": 1024}.get(PROCESSOR)
# How much of a sparse row is asked for in advance. That gains about a fifth.
ROW_PREFETCH_BYTES = 1024

Visit = Callable[[VectorOps, Word], None]
Updated = tuple[dict[str, Lanes], Squares | None]


def repeat(xp: VectorOps, start: Word, stop: Word, visit: Visit) -> None:
    with for_(start, stop, xp.width) as index:
        visit(xp, index)


def sweep(start: Word, stop: Word, visit: Visit, wide: VectorOps | None = None) -> None:
    """Emit `visit` twice: for whole vectors, then for what is left."""
    wide = wide or VectorOps(start.builder, WIDTH)
    tail = stop - (stop - start) % wide.width
    repeat(wide, start, tail, visit)
    repeat(VectorOps(start.builder, 1), tail, stop, visit)


def totals(
    start: Word, stop: Word, terms: Callable[[VectorOps, Word], Sequence[Lanes]], count: int
) -> list[Any]:
    """The float64 sum of each of `count` terms over a span, in an order that depends on its length alone."""
    builder = start.builder
    zeros = {width: VectorOps(builder, width).constant([0.0] * width, torch.float64) for width in (WIDTH, 1)}
    sums = [{width: Variable(builder, zero.value) for width, zero in zeros.items()} for _ in range(count)]

    def add(xp: VectorOps, index: Word) -> None:
        for own, term in zip(sums, terms(xp, index)):
            own[xp.width].set(builder.fadd(own[xp.width].get(), xp.cast(term, torch.float64).value))

    sweep(start, stop, add)
    return [_across_lanes(builder, own) for own in sums]


def _across_lanes(builder: Any, sums: dict[int, Variable]) -> Any:
    """`sums` has a vector of each width."""
    lanes = [builder.extract_element(x.get(), INDEX(i)) for width, x in sums.items() for i in range(width)]
    while len(lanes) > 1:
        lanes = [*lanes[2:], builder.fadd(*lanes[:2])]
    return lanes[0]


class SumsOfSquares:
    """Running sums of `Squares`. Each is one register of the compute dtype, so store them every so often."""

    def __init__(self, builder: Any, dtype: torch.dtype) -> None:
        self._builder, self._dtype = builder, dtype
        self._zeros = {
            x: VectorOps(builder, x).constant([0.0] * x, dtype) for x in (VectorOps.REGISTER, RETRY_WIDTH, 1)
        }
        self._sums = [
            {width: Variable(builder, zero.value) for width, zero in self._zeros.items()}
            for _ in Squares._fields
        ]

    def add(self, values: Squares) -> None:
        for own, x in zip(self._sums, values):
            xp = VectorOps(self._builder, min(x.xp.width, VectorOps.REGISTER))
            for part in xp.parts_of(x):
                own[xp.width].set((part * part + Lanes(xp, own[xp.width].get(), self._dtype)).value)

    def store(self, partials: Word, number: Word) -> None:
        """As that row of float64, and start again from zero."""
        for index, own in enumerate(self._sums):
            total = _across_lanes(self._builder, own)
            total = total if self._dtype == torch.float64 else self._builder.fpext(total, DOUBLE)
            self._builder.store(total, partials.pointer(number * len(self._sums) + index, DOUBLE))
            for width, variable in own.items():
                variable.set(self._zeros[width].value)


def prefetch(xp: VectorOps, address: Word, index: Word, dtype: torch.dtype, bytes_ahead: int | None) -> None:
    """Ask for the cache lines of a later vector, unless `bytes_ahead` is None."""
    if bytes_ahead is not None and xp.width > 1:
        for offset in range(bytes_ahead, bytes_ahead + xp.width * dtype.itemsize, CACHE_LINE):
            xp.prefetch(address, index + offset // dtype.itemsize, dtype)


def prefetch_span(address: Word, length: Word) -> None:
    """Ask for the start of `length` bytes. The processor finds the rest of a long span by itself."""
    # One line more, for a span that starts in the middle of one.
    with for_(
        address.like(0), length.at_most(ROW_PREFETCH_BYTES) + address % CACHE_LINE, CACHE_LINE
    ) as offset:
        VectorOps(address.builder, 1).prefetch(address, offset, torch.int8)


def square(xp: VectorOps, grad: Word, index: Word, dtype: torch.dtype) -> Lanes:
    prefetch(xp, grad, index, dtype, NORM_PREFETCH_BYTES)
    g = xp.cast(xp.load(grad, index, dtype), torch.float64)
    return g * g


def accumulate(formats: Formats, sums: Word, grad: Word, width: Word, is_fresh: Word) -> None:
    """Add one listing of a sparse row to `sums`, or start them with it."""

    def visit(xp: VectorOps, index: Word) -> None:
        g, restart = (
            xp.cast(xp.load(grad, index, formats.grad), formats.compute),
            xp.splat(is_fresh.value, torch.bool),
        )
        xp.store(sums, index, xp.where(restart, g, xp.load(sums, index, formats.compute) + g))

    sweep(width.like(0), width, visit)


def average(formats: Formats, sums: Word, width: Word, count: Word) -> None:
    def visit(xp: VectorOps, index: Word) -> None:
        divisor = xp.cast(xp.splat(xp.builder.sitofp(count.value, DOUBLE), torch.float64), formats.compute)
        xp.store(sums, index, xp.load(sums, index, formats.compute) / divisor)

    sweep(width.like(0), width, visit)


class Update:
    """The rule over elements of one parameter, given its rows of addresses and of scalars."""

    def __init__(
        self, variant: Variant, row: Word, scalars: Word, grad: Word, squares: SumsOfSquares | None
    ) -> None:
        (formats, self.body, self.known), self.builder, self.grad = variant, row.builder, grad
        # Read before the loops, whose stores could alias the tables for all LLVM knows.
        self.row = {key: row[index] for index, key in enumerate(formats.stored, addresses.FIRST_ADDRESS)}
        self.first_element = row[addresses.FIRST_ELEMENT]
        self.scalars = [scalars.double(index) for index in range(self.body.width)]
        self.formats = formats
        self.squares = squares
        self.per_element = {key: dtype for key, dtype in formats.stored.items() if key not in formats.rowwise}
        self.per_row = {key: formats.stored[key] for key in formats.rowwise}

    def update(self, start: Word, stop: Word) -> None:
        def visit(xp: VectorOps, index: Word) -> None:
            prefetch(xp, self.grad, index, self.formats.grad, UPDATE_PREFETCH_BYTES)
            for key, dtype in self.per_element.items():
                prefetch(xp, self.row[key], index, dtype, UPDATE_PREFETCH_BYTES)
            self._update(xp, index)

        dtypes = {self.formats.grad, *self.per_element.values()}
        all_narrow = dtypes <= {torch.bfloat16, torch.int16}
        is_packed = PACKED_MOMENTS.key in self.per_element
        width = PACKED_WIDTH if is_packed else PAIRED_WIDTH if all_narrow else WIDTH
        is_paired = (all_narrow or dtypes == {torch.float32, torch.int16}) and sys.byteorder == "little"
        xp = PairedOps(self.builder, width, not all_narrow) if is_paired else VectorOps(self.builder, width)
        sweep(start, stop, visit, xp)

    def terms(self, formula: Formula, xp: VectorOps, index: Word, shared: Any = ()) -> Sequence[Lanes]:
        stored, grad = self._load(xp, index) | dict(shared), xp.load(self.grad, index, self.formats.grad)
        return formula.call(
            xp, element_update.inputs(xp, self.formats, self.body, self._columns(xp), stored, grad)
        )

    def dense_terms(self, formula: Formula, xp: VectorOps, index: Word) -> Sequence[Lanes]:
        """With hints for the arrays that the formula reads, and for no others."""
        read = set(dependencies(formula.outputs))
        keys = {
            key
            for key, node in zip((*self.body.keys, GRAD), formula.inputs[self.body.width :])
            if node in read
        }
        keys |= {PACKED_MOMENTS.key} if keys & {*self.formats.pair} else set()
        for key, dtype in (self.per_element | {GRAD: self.formats.grad}).items():
            if key in keys:
                prefetch(xp, self.row.get(key, self.grad), index, dtype, NORM_PREFETCH_BYTES)
        return self.terms(formula, xp, index)

    def prefetch_row(self, number: Word, width: Word) -> None:
        for key, dtype in self.formats.stored.items():
            length = (width.like(1) if key in self.per_row else width) * dtype.itemsize
            prefetch_span(self.row[key] + number * length, length)

    def update_row(self, number: Word, width: Word) -> None:
        """One row of a table, whose second moment may be a single number."""
        builder, scalar, term = self.builder, VectorOps(self.builder, 1), self.body.row_term
        start, stop = number * width, (number + 1) * width
        if term is None:
            sweep(start, stop, self._update)
            return
        old = {key: scalar.load(self.row[key], number, dtype) for key, dtype in self.per_row.items()}

        def shared(xp: VectorOps) -> dict[str, Lanes]:
            return {
                key: xp.splat(builder.extract_element(x.value, INDEX(0)), x.dtype) for key, x in old.items()
            }

        (total,) = totals(start, stop, lambda xp, index: self.terms(term, xp, index, shared(xp)), 1)
        mean = builder.fdiv(total, builder.sitofp(width.value, DOUBLE))

        def updated(xp: VectorOps, index: Word) -> Updated:
            return self._updated(
                xp, index, shared(xp), xp.cast(xp.splat(mean, torch.float64), self.formats.compute)
            )

        # Every element computes the same second moment; the first one's rounding is kept.
        first, _ = updated(scalar, start)
        for key in self.per_row:
            scalar.store(self.row[key], number, first[key])
        sweep(start, stop, lambda xp, index: self._store(xp, index, updated(xp, index)))

    def _update(self, xp: VectorOps, index: Word) -> None:
        """Take all shortcuts and test them with one branch, which is far cheaper than a branch for each."""
        if xp.width <= RETRY_WIDTH:
            self._store(xp, index, self._updated(xp, index, {}, None))
            return
        values, allowed = xp.assuming_shortcuts(lambda: self._updated(xp, index, {}, None))
        if allowed is None:
            self._store(xp, index, values)
            return
        with self.builder.if_else(allowed, likely=True) as (then, otherwise):
            with then:
                self._store(xp, index, values)
            with otherwise:
                # Being narrower, this starts again from memory, and ties up no registers in the usual case.
                repeat(VectorOps(self.builder, RETRY_WIDTH), index, index + xp.width, self._update)

    def _updated(self, xp: VectorOps, index: Word, shared: dict[str, Lanes], mean: Any) -> Updated:
        stored, grad = self._load(xp, index) | shared, xp.load(self.grad, index, self.formats.grad)
        bits = self._random_bits(xp, index) if self.formats.stochastic else None
        return element_update.step(xp, self.formats, self.body, self._columns(xp), stored, grad, bits, mean)

    def _load(self, xp: VectorOps, index: Word) -> dict[str, Lanes]:
        return {key: xp.load(self.row[key], index, dtype) for key, dtype in self.per_element.items()}

    def _store(self, xp: VectorOps, index: Word, updated: Updated) -> None:
        values, squares = updated
        if self.squares is not None and squares is not None:
            self.squares.add(squares)
        for key in self.per_element:
            xp.store(self.row[key], index, values[key])

    def _columns(self, xp: VectorOps) -> list[Any]:
        xp.compute = self.formats.compute
        columns: list[Any] = [xp.cast(xp.splat(x, torch.float64), self.formats.compute) for x in self.scalars]
        for index in self.body.bool_columns:
            columns[index] = dict(self.known).get(index, columns[index] != 0.0)
        return columns

    def _random_bits(self, xp: VectorOps, index: Word) -> Any:
        def word(x: Any) -> Lanes:
            return xp.splat(self.builder.trunc(x, ir.IntType(32)), torch.int32)

        step = self.builder.fptosi(self.scalars[FIRST_COUNTER], INDEX)
        elements = word((self.first_element + index).value) + xp.offsets()
        return rounding.random_bits(xp, word(step), elements)
