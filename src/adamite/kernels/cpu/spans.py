"""Emitting the inner loops, each over a run of adjacent elements.

Arguments other than `formats` are LLVM values: addresses and indices are int64.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.registry import cpu_target

from adamite.kernels import tables
from adamite.kernels.cpu.jobs import Terms
from adamite.kernels.cpu.lanes import INDEX, Lanes, PairedOps, VectorOps
from adamite.maths import rounding, rule, storage
from adamite.maths.coefficients import Coefficients
from adamite.maths.slots import PACKED_MOMENTS
from adamite.maths.storage import Formats


class Target(NamedTuple):
    """What numba compiles for."""

    triple: str
    processor: str
    features: str


TARGET = Target(*cpu_target.target_context.codegen().magic_tuple())

WIDTH = 16
# A register holds twice as many pairs of bfloat16. With narrower registers, 32 lanes would spill.
PAIRED_WIDTH = 32 if "+avx512bw" in TARGET.features else 16
# The loop for packed moments spills in any case, and is fastest with four registers of independent work.
PACKED_WIDTH = 64 if "+avx512bw" in TARGET.features else 32 if "+avx2" in TARGET.features else 16
# For the rare vector that has a value beyond the range of packed moments.
RETRY_WIDTH = 8

CACHE_LINE = 64
# How far ahead the loops over dense tensors prefetch. Hints that gain a tenth on one processor have lost a
# fifth on another, so a processor is listed only once they have been measured to help on it.
UPDATE_PREFETCH_BYTES = {"znver3": 512, "znver4": 256}.get(TARGET.processor)
NORM_PREFETCH_BYTES = {"znver3": 1024}.get(TARGET.processor)
# How much of a sparse row is asked for in advance.
ROW_PREFETCH_BYTES = 1024

Body = Callable[[VectorOps, Any], None]


def repeat(xp: VectorOps, start: Any, stop: Any, body: Body) -> None:
    with cgutils.for_range_slice(xp.builder, start, stop, INDEX(xp.width)) as (index, _):
        body(xp, index)


def sweep(builder: Any, start: Any, stop: Any, body: Body, wide: VectorOps | None = None) -> None:
    """Emit `body` twice: for whole vectors, then for what is left."""
    wide = wide or VectorOps(builder, WIDTH)
    tail = builder.sub(stop, builder.urem(builder.sub(stop, start), INDEX(wide.width)))
    repeat(wide, start, tail, body)
    repeat(VectorOps(builder, 1), tail, stop, body)


def total(builder: Any, start: Any, stop: Any, term: Callable[[VectorOps, Any], Lanes]) -> Any:
    """The float64 sum of `term` over a span, in an order that depends on its length alone."""
    sums = {}
    for width in (WIDTH, 1):
        zero = VectorOps(builder, width).constant([0.0] * width, torch.float64)
        sums[width] = cgutils.alloca_once_value(builder, zero.value)

    def add(xp: VectorOps, index: Any) -> None:
        addend = xp.cast(term(xp, index), torch.float64).value
        builder.store(builder.fadd(builder.load(sums[xp.width]), addend), sums[xp.width])

    sweep(builder, start, stop, add)
    result = ir.DoubleType()(0.0)
    for width, slot in sums.items():
        xp = VectorOps(builder, width)
        lanes = Lanes(xp, builder.load(slot), torch.float64)
        for number in range(width):
            result = builder.fadd(result, xp.lane(lanes, number))
    return result


def prefetch(xp: VectorOps, address: Any, index: Any, dtype: torch.dtype, bytes_ahead: int | None) -> None:
    """Ask for the cache lines of a later vector, unless `bytes_ahead` is None."""
    if bytes_ahead is not None and xp.width > 1:
        for offset in range(bytes_ahead, bytes_ahead + xp.width * dtype.itemsize, CACHE_LINE):
            xp.prefetch(address, xp.builder.add(index, INDEX(offset // dtype.itemsize)), dtype)


def prefetch_span(builder: Any, address: Any, length: Any) -> None:
    """Ask for the start of `length` bytes. The processor finds the rest of a long span by itself."""
    limit = INDEX(ROW_PREFETCH_BYTES)
    length = builder.select(builder.icmp_signed("<", length, limit), length, limit)
    # One line more, for a span that starts in the middle of one.
    stop = builder.add(length, builder.urem(address, INDEX(CACHE_LINE)))
    with cgutils.for_range_slice(builder, INDEX(0), stop, INDEX(CACHE_LINE)) as (offset, _):
        VectorOps(builder, 1).prefetch(address, offset, torch.int8)


def sum_of_squares(builder: Any, formats: Formats, grad: Any, start: Any, stop: Any) -> Any:
    def square(xp: VectorOps, index: Any) -> Lanes:
        prefetch(xp, grad, index, formats.grad, NORM_PREFETCH_BYTES)
        g = xp.cast(xp.load(grad, index, formats.grad), torch.float64)
        return g * g

    return total(builder, start, stop, square)


def accumulate(builder: Any, formats: Formats, sums: Any, grad: Any, width: Any, fresh: Any) -> None:
    """Add one listing of a sparse row to `sums`, or start them with it if `fresh`."""

    def body(xp: VectorOps, index: Any) -> None:
        g = xp.cast(xp.load(grad, index, formats.grad), formats.compute)
        restart = xp.splat(builder.icmp_signed("!=", fresh, INDEX(0)), torch.bool)
        xp.store(sums, index, xp.where(restart, g, xp.load(sums, index, formats.compute) + g))

    sweep(builder, INDEX(0), width, body)


def average(builder: Any, formats: Formats, sums: Any, width: Any, count: Any) -> None:
    def body(xp: VectorOps, index: Any) -> None:
        divisor = xp.cast(xp.splat(builder.sitofp(count, ir.DoubleType()), torch.float64), formats.compute)
        xp.store(sums, index, xp.load(sums, index, formats.compute) / divisor)

    sweep(builder, INDEX(0), width, body)


class Update:
    """The rule over elements of one entry, given its rows of the address and coefficient tables."""

    def __init__(
        self,
        builder: Any,
        formats: Formats,
        terms: Terms | None,
        addresses: Any,
        coefficients: Any,
        grad: Any,
    ) -> None:
        self.builder, self.formats, self.terms, self.grad = builder, formats, terms, grad
        # Read before the loops, whose stores could alias the tables for all LLVM knows.
        self.row = _read_row(builder, addresses, INDEX, tables.address_columns(formats))
        self.scalars = _read_row(builder, coefficients, ir.DoubleType(), tables.COEFFICIENT_COLUMNS)
        self.per_element = {key: dtype for key, dtype in formats.stored.items() if key not in formats.rowwise}
        self.per_row = {key: formats.stored[key] for key in formats.rowwise}

    def elements(self, start: Any, stop: Any) -> None:
        def body(xp: VectorOps, index: Any) -> None:
            prefetch(xp, self.grad, index, self.formats.grad, UPDATE_PREFETCH_BYTES)
            for key, dtype in self.per_element.items():
                prefetch(xp, self.row[key], index, dtype, UPDATE_PREFETCH_BYTES)
            self._update(xp, index)

        all_narrow = {self.formats.grad, *self.per_element.values()} <= {torch.bfloat16, torch.int16}
        ops = PairedOps if all_narrow and sys.byteorder == "little" else VectorOps
        is_packed = PACKED_MOMENTS.key in self.per_element
        width = PACKED_WIDTH if is_packed else PAIRED_WIDTH if all_narrow else WIDTH
        sweep(self.builder, start, stop, body, ops(self.builder, width))

    def prefetch_row(self, number: Any, width: Any) -> None:
        for key, dtype in self.formats.stored.items():
            length = self.builder.mul(INDEX(1) if key in self.per_row else width, INDEX(dtype.itemsize))
            start = self.builder.add(self.row[key], self.builder.mul(number, length))
            prefetch_span(self.builder, start, length)

    def one_row(self, number: Any, width: Any) -> None:
        """One row of a table, whose second moment may be a single number."""
        builder, formats, scalar = self.builder, self.formats, VectorOps(self.builder, 1)
        start = builder.mul(number, width)
        stop = builder.add(start, width)
        if not formats.rowwise:
            sweep(builder, start, stop, self._update)
            return

        def square(xp: VectorOps, index: Any) -> Lanes:
            k, p = self._coefficients(xp), storage.load_weight(xp, self._load(xp, index), formats.compute)
            g = xp.cast(xp.load(self.grad, index, formats.grad), formats.compute)
            result: Lanes = rule.weighted_square(k, rule.effective_gradient(xp, k, p, g))
            return result

        mean = builder.fdiv(total(builder, start, stop, square), builder.sitofp(width, ir.DoubleType()))
        old = {key: scalar.load(self.row[key], number, dtype) for key, dtype in self.per_row.items()}

        def updated(xp: VectorOps, index: Any) -> dict[str, Lanes]:
            shared = {key: xp.splat(scalar.lane(value, 0), value.dtype) for key, value in old.items()}
            return self._updated(xp, index, shared, xp.cast(xp.splat(mean, torch.float64), formats.compute))

        # Every element computes the same second moment; the first one's rounding is kept.
        first = updated(scalar, start)
        for key in self.per_row:
            scalar.store(self.row[key], number, first[key])
        sweep(builder, start, stop, lambda xp, index: self._store(xp, index, updated(xp, index)))

    def _update(self, xp: VectorOps, index: Any) -> None:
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
                stop = self.builder.add(index, INDEX(xp.width))
                repeat(VectorOps(self.builder, RETRY_WIDTH), index, stop, self._update)

    def _updated(self, xp: VectorOps, index: Any, shared: dict[str, Lanes], square: Any) -> dict[str, Lanes]:
        stored, grad = self._load(xp, index) | shared, xp.load(self.grad, index, self.formats.grad)
        bits = self._random_bits(xp, index) if self.formats.stochastic else None
        return storage.step(xp, self.formats, self._coefficients(xp), stored, grad, bits, square)

    def _load(self, xp: VectorOps, index: Any) -> dict[str, Lanes]:
        return {key: xp.load(self.row[key], index, dtype) for key, dtype in self.per_element.items()}

    def _store(self, xp: VectorOps, index: Any, values: dict[str, Lanes]) -> None:
        for key in self.per_element:
            xp.store(self.row[key], index, values[key])

    def _coefficients(self, xp: VectorOps) -> Coefficients:
        wide = {name: xp.splat(self.scalars[name], torch.float64) for name in Coefficients._fields}
        k = {name: xp.cast(x, self.formats.compute) for name, x in wide.items()}
        if self.terms is None:
            return Coefficients._make(k.values())
        for name in ("l2", "gradient", "root_scale"):
            k[name].nonzero = True
        # A coefficient that is a Python float is worked into the code as the rule runs. So an absent term
        # costs nothing, and β₁, which is only compared with ½, can be any number above that.
        known = {name: 0.0 for name, present in self.terms._asdict().items() if not present} | {"beta1": 1.0}
        return Coefficients._make({**k, **known}.values())

    def _random_bits(self, xp: VectorOps, index: Any) -> Any:
        def word(x: Any) -> Lanes:
            return xp.splat(self.builder.trunc(x, ir.IntType(32)), torch.int32)

        step = self.builder.fptosi(self.scalars["step"], INDEX)
        elements = word(self.builder.add(self.row["first_element"], index)) + xp.offsets()
        return rounding.random_bits(xp, word(step), elements)


def _read_row(builder: Any, address: Any, element: Any, columns: tuple[str, ...]) -> dict[str, Any]:
    first = builder.inttoptr(address, element.as_pointer())
    return {name: builder.load(builder.gep(first, [INDEX(column)])) for column, name in enumerate(columns)}
