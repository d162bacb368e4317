"""The outer loops of the CPU kernels, which divide the work among threads.

Each public function emits the body of one C function `(begin, end, arguments)` for torch's thread pool.
`arguments` is the address of the fields of one of `abi`'s tuples. A dense loop is called with a range of
shares, a loop over matrices with a range of threads, and the sparse loop with a range of blocks.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from adamite.kernels import addresses
from adamite.kernels.cpu import compiler, inner_loops
from adamite.kernels.cpu.abi import (
    BLOCK,
    CHUNK,
    DUPLICATES,
    DenseArguments,
    LoopSpec,
    MatrixArguments,
    RowsArguments,
    Task,
    Tile,
    chunk_length,
)
from adamite.kernels.cpu.inner_loops import ParamLoops, SumsOfSquares
from adamite.kernels.cpu.matrix_loops import Chunk
from adamite.kernels.cpu.vectors import VectorOps
from adamite.kernels.cpu.words import DOUBLE, Variable, Word, for_, intrinsic, while_
from adamite.maths.tracing.graph import Axes
from adamite.maths.tracing.program import MAY_FLUSH, SCALE
from adamite.maths.tracing.sweeps import SCRATCH, Sweep

# Denormals are kept if the scale is below this, because clipping a huge gradient takes a denormal factor.
SMALLEST_SCALE = 1e-37
_FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO = 0x8040

# Sparse rows may lie anywhere, so the processor cannot predict the next. They are prefetched this far ahead.
ROWS_AHEAD = 4
LISTINGS_AHEAD = 8


class _Piece(NamedTuple):
    """The part of one tensor that lies in one block."""

    address_row: Word
    grad: Word
    # Its range of elements within the tensor.
    start: Word
    stop: Word
    # The index of its first chunk, counted through all tensors.
    first_chunk: Word
    tensor_index: Word

    def chunk_at(self, element: Word) -> Word:
        return self.first_chunk + (element - self.start) // CHUNK


def update(spec: LoopSpec, first_share: Word, _: Word, arguments: Word) -> None:
    """Emit the loop that updates all dense tensors. For `track_norms` it also sums squares in each chunk."""
    with _each_piece_with_loops(spec, first_share, arguments) as (args, piece, loops):
        if loops.squares is None:
            loops.update(piece.start, piece.stop)
            return
        with for_(piece.start, piece.stop, CHUNK) as start:
            loops.update(start, (start + CHUNK).at_most(piece.stop))
            loops.squares.flush(args.partial_sums, piece.chunk_at(start))


def sums(spec: LoopSpec, stage: int, first_share: Word, _: Word, arguments: Word) -> None:
    """Emit the loop for one stage of the program's sums. It computes the terms as the update will."""
    formula = spec.body.sum_stages[stage]
    with _each_piece_with_loops(spec, first_share, arguments) as (args, piece, loops):
        _sum_each_chunk(
            args, piece, lambda xp, index: loops.dense_terms(formula, xp, index), len(formula.outputs)
        )


def gradient_squares(spec: tuple[torch.dtype], first_share: Word, _: Word, arguments: Word) -> None:
    """Emit the loop for the gradient norm. It depends on nothing but the gradients' dtype."""
    (dtype,) = spec
    with _each_piece(first_share, arguments) as (args, piece):
        _sum_each_chunk(args, piece, lambda xp, index: [inner_loops.square(xp, piece.grad, index, dtype)], 1)


def matrices(
    spec: LoopSpec, work: Sweep | int, tile: Tile | None, thread: Word, _: Word, arguments: Word
) -> None:
    """Emit one loop of a rule with values for rows or columns: a sweep, a stage of sums, or the update."""
    args, body, dtype = _load_arguments(MatrixArguments, arguments), spec.body, spec.formats.compute
    axes = work.axes if isinstance(work, Sweep) else Axes.BOTH
    formula = work.formula if isinstance(work, Sweep) else (*body.sum_stages, body.update)[work]
    smaller = body.smaller_arrays_in(formula, axes)
    squares, length = _sums_of_squares(spec, arguments.builder), chunk_length(tile)

    with _flushing_denormals(args.scalars), _each_task(args, arguments) as (task, grad):
        address_row = args.address_table + task.tensor * args.address_stride
        scalars = args.scalars + args.scalar_rows[task.tensor] * (8 * body.width)
        loops = ParamLoops(spec, address_row, scalars, grad, squares)
        arrays = {key: x + args.scratch if key.startswith(SCRATCH) else x for key, x in loops.arrays.items()}
        other_axes = {key for key, own_axes in zip(body.keys, body.axes) if own_axes != axes}
        loops.streamed = {key: x for key, x in loops.streamed.items() if key not in other_axes}
        with for_(task.start, task.stop, length) as start:
            buffers = {
                key: args.buffers + ((thread * len(body.keys) + index) * CHUNK - start) * dtype.itemsize
                for index, key in enumerate(body.keys)
            }
            chunk = Chunk(
                task, start, (start + length).at_most(task.stop), axes, tile, dtype, arrays, buffers
            )
            line = task.first_chunk + (start - task.start) // length
            if isinstance(work, Sweep):
                _sweep_chunk(chunk, loops, smaller, work)
            elif formula is not body.update:
                with chunk.spans(loops, smaller) as span:
                    terms = partial(loops.dense_terms, formula)
                    _add_totals(
                        args.partial_sums, line, inner_loops.totals(*span, terms, len(formula.outputs), dtype)
                    )
            else:
                with chunk.spans(loops, smaller) as span:
                    loops.update(*span)
                if squares is not None:
                    squares.flush(args.partial_sums, line)


def _sweep_chunk(chunk: Chunk, loops: ParamLoops, smaller: dict[str, Axes], sweep: Sweep) -> None:
    def store(xp: VectorOps, index: Word) -> None:
        for target, value in zip(sweep.targets, loops.dense_terms(sweep.formula, xp, index)):
            xp.store((chunk.buffers if target.reduction else chunk.arrays)[target.key], index, value)

    with chunk.spans(loops, smaller) as span:
        inner_loops.sweep(*span, store)
    if reductions := [target for target in sweep.targets if target.reduction]:
        chunk.reduce(reductions)


def rows(spec: LoopSpec, first_block: Word, end_block: Word, arguments: Word) -> None:
    """Emit the loop that updates the rows of one table. It adds up each row's listings in a scratch row."""
    args, formats = _load_arguments(RowsArguments, arguments), spec.formats
    # The update reads its gradient from the scratch row, which has the compute dtype.
    scratch_spec = spec._replace(formats=formats._replace(grad=formats.compute))
    scratch = args.scratch + first_block * args.scratch_stride
    stop = (end_block * args.rows_per_block).at_most(args.row_count)
    takes_each, takes_mean = (args.duplicates.equals(DUPLICATES[name]) for name in ("each", "mean"))
    squares = _sums_of_squares(spec, arguments.builder)
    with _flushing_denormals(args.scalars), for_(first_block * args.rows_per_block, stop) as run:
        first, end = args.run_bounds[run], args.run_bounds[run + 1]
        row = args.row_numbers[first]
        # The address is shifted so that an element has the same index in the scratch row as in the table.
        grad = scratch - row * args.width * formats.compute.itemsize
        loops = ParamLoops(scratch_spec, args.address_row, args.scalars, grad, squares)
        with (run + ROWS_AHEAD < stop).if_true():
            loops.prefetch_row(args.row_numbers[args.run_bounds[run + ROWS_AHEAD]], args.width)
        with for_(first, end) as listing:
            with (listing + LISTINGS_AHEAD < args.run_bounds[stop]).if_true():
                later_values = args.values + args.positions[listing + LISTINGS_AHEAD] * args.value_stride
                inner_loops.prefetch_span(later_values, args.value_stride)
            values = args.values + args.positions[listing] * args.value_stride
            is_last = listing.equals(end - 1)
            inner_loops.add_listing(formats, scratch, values, args.width, listing.equals(first) | takes_each)
            with (is_last & takes_mean).if_true():
                inner_loops.divide_row(formats, scratch, args.width, end - first)
            with (is_last | takes_each).if_true():
                loops.update_row(row, args.width)
        if squares is not None:
            with (((run + 1) % args.rows_per_block).equals(0) | (run + 1).equals(stop)).if_true():
                squares.flush(args.partial_sums, run // args.rows_per_block)


def _load_arguments(tuple_type: Any, address: Word) -> Any:
    return tuple_type._make(address[index] for index in range(len(tuple_type._fields)))


def _sums_of_squares(spec: LoopSpec, builder: Any) -> SumsOfSquares | None:
    return SumsOfSquares(builder, spec.formats.compute) if spec.formats.track_norms else None


def _sum_each_chunk(args: DenseArguments, piece: _Piece, terms: Callable[..., Any], count: int) -> None:
    """Emit a loop that stores, for each chunk of the piece, the partial sums of `count` terms."""
    with for_(piece.start, piece.stop, CHUNK) as start:
        stop = (start + CHUNK).at_most(piece.stop)
        _add_totals(args.partial_sums, piece.chunk_at(start), inner_loops.totals(start, stop, terms, count))


def _add_totals(partial_sums: Word, line: Word, totals: list[Any]) -> None:
    for index, total in enumerate(totals):
        place = line * len(totals) + index
        total = line.builder.fadd(partial_sums.load_double(place), total)
        line.builder.store(total, partial_sums.pointer(place, DOUBLE))


@contextmanager
def _each_task(args: MatrixArguments, arguments: Word) -> Iterator[tuple[Task, Word]]:
    """Emit the loop in which a thread takes tasks. Yield each with the address of its gradient."""
    grads, index = arguments + 8 * len(args), Variable(arguments.builder, arguments.value)

    def take_task() -> Any:
        index.set(grads.atomic_increment(args.tensor_count).value)
        return index.word() < args.task_count

    with while_(arguments.builder, take_task):
        task = _load_arguments(Task, args.tasks + index.word() * (8 * len(Task._fields)))
        yield task, grads[task.tensor]


@contextmanager
def _each_piece(first_share: Word, arguments: Word) -> Iterator[tuple[DenseArguments, _Piece]]:
    """Emit the loops in which a thread takes blocks, and visits each tensor's piece of each block.

    A thread starts on its own share of the blocks, which may still be in its cache from the last step, and
    then helps with the other shares. So a core that is slower, or has other work, does not hold up the step.
    """
    args, builder = _load_arguments(DenseArguments, arguments), arguments.builder
    chunks_per_block = BLOCK // CHUNK
    grads = arguments + 8 * len(args)
    blocks_taken = grads + args.tensor_count * 8
    block_count = (args.chunk_bounds[args.tensor_count] + (chunks_per_block - 1)) // chunks_per_block
    with for_(first_share, first_share + args.share_count) as turn:
        share = turn % args.share_count
        block = Variable(builder, share.value)

        def take_block() -> Word:
            block.set((share * block_count // args.share_count + blocks_taken.atomic_increment(share)).value)
            is_in_share: Word = block.word() < (share + 1) * block_count // args.share_count
            return is_in_share

        with while_(builder, take_block):
            first_chunk, end_chunk = block.word() * chunks_per_block, (block.word() + 1) * chunks_per_block
            cursor = Variable(builder, _tensor_at(first_chunk, args).value)

            def is_in_block() -> Any:
                return (cursor.word() < args.tensor_count) & (args.chunk_bounds[cursor.word()] < end_chunk)

            with while_(builder, is_in_block):
                tensor = cursor.word()
                address_row = args.address_table + tensor * args.address_stride
                base_chunk = args.chunk_bounds[tensor]
                chunk = first_chunk.at_least(base_chunk)
                stop = ((end_chunk - base_chunk) * CHUNK).at_most(address_row[addresses.SIZE])
                yield (
                    args,
                    _Piece(address_row, grads[tensor], (chunk - base_chunk) * CHUNK, stop, chunk, tensor),
                )
                cursor.set((tensor + 1).value)


@contextmanager
def _each_piece_with_loops(
    spec: LoopSpec, first_share: Word, arguments: Word
) -> Iterator[tuple[DenseArguments, _Piece, ParamLoops]]:
    """Emit `_each_piece` for a loop that runs the program, and so needs each tensor's arrays and scalars."""
    with (
        _flushing_denormals(_load_arguments(DenseArguments, arguments).scalars),
        _each_piece(first_share, arguments) as (args, piece),
    ):
        scalars = args.scalars + args.scalar_rows[piece.tensor_index] * (8 * spec.body.width)
        squares = _sums_of_squares(spec, arguments.builder)
        yield args, piece, ParamLoops(spec, piece.address_row, scalars, piece.grad, squares)


def _tensor_at(chunk: Word, args: DenseArguments) -> Word:
    """Emit a binary search for the index of the first tensor that ends after this chunk."""
    builder = chunk.builder
    low, high = Variable(builder, chunk.like(0).value), Variable(builder, args.tensor_count.value)
    with while_(builder, lambda: low.word() < high.word()):
        middle = (low.word() + high.word()) // 2
        is_later = args.chunk_bounds[middle + 1] <= chunk
        low.set(is_later.select(middle + 1, low.word()).value)
        high.set(is_later.select(high.word(), middle).value)
    return low.word()


@contextmanager
def _flushing_denormals(scalars: Word) -> Iterator[None]:
    """Flush denormals to zero in the enclosed code, if this row of scalars allows it. They slow only x86."""
    if not compiler.IS_X86:
        yield
        return
    builder, int32 = scalars.builder, ir.IntType(32)
    mode = Variable(builder, int32(0))

    def access_mxcsr(instruction: str) -> None:
        pointer = builder.bitcast(mode.pointer, ir.IntType(8).as_pointer())
        intrinsic(builder, f"llvm.x86.sse.{instruction}", ir.VoidType(), pointer)

    scale = intrinsic(builder, "llvm.fabs.f64", DOUBLE, scalars.load_double(SCALE))
    is_allowed = builder.and_(
        builder.fcmp_ordered("!=", scalars.load_double(MAY_FLUSH), DOUBLE(0)),
        builder.fcmp_ordered(">", scale, DOUBLE(SMALLEST_SCALE)),
    )
    access_mxcsr("stmxcsr")
    old_mode = mode.get()
    flushing_mode = builder.or_(old_mode, int32(_FLUSH_TO_ZERO_AND_DENORMALS_ARE_ZERO))
    mode.set(builder.select(is_allowed, flushing_mode, old_mode))
    access_mxcsr("ldmxcsr")
    yield
    mode.set(old_mode)
    access_mxcsr("ldmxcsr")
