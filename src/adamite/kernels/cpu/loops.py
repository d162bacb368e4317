"""Emitting the outer loops, as C functions `(begin, end, job)` for torch's thread pool.

`job` is the address of the words of one of the tuples in `jobs`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from adamite.kernels import addresses
from adamite.kernels.cpu import compiler, spans
from adamite.kernels.cpu.jobs import BLOCK, CHUNK, DUPLICATES, DenseJob, RowsJob, Variant
from adamite.kernels.cpu.words import DOUBLE, Variable, Word, for_, intrinsic, while_
from adamite.maths.tracing.program import MAY_FLUSH, SCALE

# Clipping a huge gradient takes a factor that is itself denormal, and must not be flushed.
SMALLEST_SCALE = 1e-37
_FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO = 0x8040

# Sparse rows lie anywhere, so the processor cannot guess the next. They are asked for this far ahead.
ROWS_AHEAD = 4
LISTINGS_AHEAD = 8


class _Piece(NamedTuple):
    """The part of a tensor that lies in one block."""

    addresses: Word
    grad: Word
    start: Word
    stop: Word
    # The number of its first chunk among all, and of its tensor.
    chunk: Word
    tensor: Word


def _read(kind: Any, job: Word) -> Any:
    return kind._make(job[index] for index in range(len(kind._fields)))


@contextmanager
def _pieces(own_share: Word, address: Word) -> Iterator[tuple[DenseJob, _Piece]]:
    """Go through blocks of all tensors' chunks.

    Each thread starts on a share of its own, which may still be in its cache from the last step, and then
    helps with the others. So a core that is slower, or busy with other work, does not hold up the step.
    """
    job, builder, step = _read(DenseJob, address), address.builder, BLOCK // CHUNK
    grads = address + 8 * len(job)
    tickets, blocks = grads + job.tensors * 8, (job.bounds[job.tensors] + (step - 1)) // step
    with for_(own_share, own_share + job.shares) as turn:
        share = turn % job.shares
        block = Variable(builder, share.value)

        def take_block() -> Word:
            block.set((share * blocks // job.shares + tickets.take_ticket(share)).value)
            is_left: Word = block.word() < (share + 1) * blocks // job.shares
            return is_left

        with while_(builder, take_block):
            first, end = block.word() * step, (block.word() + 1) * step
            number = Variable(builder, _tensor_at(first, job).value)
            with while_(builder, lambda: (number.word() < job.tensors) & (job.bounds[number.word()] < end)):
                tensor = number.word()
                row, base = job.addresses + tensor * job.address_stride, job.bounds[tensor]
                chunk, stop = first.at_least(base), ((end - base) * CHUNK).at_most(row[addresses.SIZE])
                yield job, _Piece(row, grads[tensor], (chunk - base) * CHUNK, stop, chunk, tensor)
                number.set((tensor + 1).value)


def _tensor_at(chunk: Word, job: DenseJob) -> Word:
    """The first tensor that ends after `chunk`."""
    low, high = Variable(chunk.builder, chunk.like(0).value), Variable(chunk.builder, job.tensors.value)
    with while_(chunk.builder, lambda: low.word() < high.word()):
        middle = (low.word() + high.word()) // 2
        is_later = job.bounds[middle + 1] <= chunk
        low.set(is_later.choose(middle + 1, low.word()).value)
        high.set(is_later.choose(high.word(), middle).value)
    return low.word()


@contextmanager
def _flushing_denormals(scalars: Word) -> Iterator[None]:
    """If this row of scalars allows it. Only x86 is slowed by them."""
    if not compiler.IS_X86:
        yield
        return
    builder, word = scalars.builder, ir.IntType(32)
    mode = Variable(builder, word(0))

    def access(instruction: str) -> None:
        place = builder.bitcast(mode.place, ir.IntType(8).as_pointer())
        intrinsic(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), place)

    scale = intrinsic(builder, "llvm.fabs.f64", DOUBLE, scalars.double(SCALE))
    is_allowed = builder.and_(
        builder.fcmp_ordered("!=", scalars.double(MAY_FLUSH), DOUBLE(0)),
        builder.fcmp_ordered(">", scale, DOUBLE(SMALLEST_SCALE)),
    )
    access("stmxcsr")
    old = mode.get()
    mode.set(builder.select(is_allowed, builder.or_(old, word(_FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO)), old))
    access("ldmxcsr")
    yield
    mode.set(old)
    access("ldmxcsr")


@contextmanager
def _updates(
    variant: Variant, own_share: Word, address: Word
) -> Iterator[tuple[DenseJob, _Piece, spans.Update]]:
    with _flushing_denormals(_read(DenseJob, address).scalars), _pieces(own_share, address) as (job, piece):
        scalars = job.scalars + job.rows[piece.tensor] * (8 * variant.body.width)
        yield (
            job,
            piece,
            spans.Update(variant, piece.addresses, scalars, piece.grad, _squares(variant, address)),
        )


def _squares(variant: Variant, address: Word) -> spans.SumsOfSquares | None:
    formats = variant.formats
    return spans.SumsOfSquares(address.builder, formats.compute) if formats.track_norms else None


def _sum_each_chunk(job: DenseJob, piece: _Piece, terms: Callable[..., Any], count: int) -> None:
    with for_(piece.start, piece.stop, CHUNK) as start:
        first = (piece.chunk + (start - piece.start) // CHUNK) * count
        for index, total in enumerate(spans.totals(start, (start + CHUNK).at_most(piece.stop), terms, count)):
            start.builder.store(total, job.partials.pointer(first + index, DOUBLE))


def update(variant: Variant, own_share: Word, _: Word, address: Word) -> None:
    with _updates(variant, own_share, address) as (job, piece, elements):
        if elements.squares is None:
            elements.update(piece.start, piece.stop)
            return
        with for_(piece.start, piece.stop, CHUNK) as start:
            elements.update(start, (start + CHUNK).at_most(piece.stop))
            elements.squares.store(job.partials, piece.chunk + (start - piece.start) // CHUNK)


def sums(variant: Variant, stage: int, own_share: Word, _: Word, address: Word) -> None:
    """It computes the terms as the update will, and writes nothing but their sums."""
    formula = variant.body.sum_stages[stage]
    with _updates(variant, own_share, address) as (job, piece, elements):
        _sum_each_chunk(
            job, piece, lambda xp, index: elements.dense_terms(formula, xp, index), len(formula.outputs)
        )


def squares(dtypes: tuple[torch.dtype], own_share: Word, _: Word, address: Word) -> None:
    with _pieces(own_share, address) as (job, piece):
        _sum_each_chunk(job, piece, lambda xp, index: [spans.square(xp, piece.grad, index, *dtypes)], 1)


def rows(variant: Variant, begin: Word, end: Word, address: Word) -> None:
    """Update blocks of distinct rows of one table."""
    job, formats = _read(RowsJob, address), variant.formats
    summed = variant._replace(formats=formats._replace(grad=formats.compute))
    scratch, stop = job.scratch + begin * job.scratch_stride, (end * job.rows_in_block).at_most(job.rows)
    takes_each, takes_mean = (job.duplicates.equals(DUPLICATES[name]) for name in ("each", "mean"))
    measured = _squares(variant, address)
    with _flushing_denormals(job.scalars), for_(begin * job.rows_in_block, stop) as row:
        first, last = job.bounds[row], job.bounds[row + 1]
        number = job.numbers[first]
        # Shifted so that an element has the same index in the scratch row as in the table.
        grad = scratch - number * job.width * formats.compute.itemsize
        elements = spans.Update(summed, job.addresses, job.scalars, grad, measured)
        with (row + ROWS_AHEAD < stop).if_true():
            elements.prefetch_row(job.numbers[job.bounds[row + ROWS_AHEAD]], job.width)
        with for_(first, last) as listing:
            with (listing + LISTINGS_AHEAD < job.bounds[stop]).if_true():
                coming = job.values + job.listings[listing + LISTINGS_AHEAD] * job.value_stride
                spans.prefetch_span(coming, job.value_stride)
            values, is_last = job.values + job.listings[listing] * job.value_stride, listing.equals(last - 1)
            spans.accumulate(formats, scratch, values, job.width, listing.equals(first) | takes_each)
            with (is_last & takes_mean).if_true():
                spans.average(formats, scratch, job.width, last - first)
            with (is_last | takes_each).if_true():
                elements.update_row(number, job.width)
        if measured is not None:
            with (((row + 1) % job.rows_in_block).equals(0) | (row + 1).equals(stop)).if_true():
                measured.store(job.partials, row // job.rows_in_block)
