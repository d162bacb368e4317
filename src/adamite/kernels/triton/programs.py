"""The Triton programs of a step: norm, clocks, sums and update. `layout` describes their tables."""

# Triton reads annotations as part of its language.
# mypy: disable-error-code="no-untyped-def, untyped-decorator, no-untyped-call, misc"

import functools
import hashlib
import linecache
from typing import Any

import torch
import triton
import triton.language as tl

from adamite.kernels import addresses
from adamite.kernels.triton import layout, source
from adamite.kernels.triton.expressions import TYPES
from adamite.maths.formats.slots import WEIGHT_EMA
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.graph import Formula
from adamite.maths.tracing.program import KernelBody

# A program can read only those globals that are marked as constants.
BLOCK, CLOCKS_IN_PROGRAM = tl.constexpr(layout.BLOCK), tl.constexpr(layout.CLOCKS_IN_PROGRAM)
ROW_WIDTH, ADDRESS_ROW = tl.constexpr(layout.ROW_WIDTH), tl.constexpr(layout.ADDRESS_ROW)
FIRST_BLOCK, GROUP = tl.constexpr(layout.FIRST_BLOCK), tl.constexpr(layout.GROUP)
SIZE = tl.constexpr(layout.ADDRESS_ROW + addresses.SIZE)
FIRST_ADDRESS = tl.constexpr(layout.ADDRESS_ROW + addresses.FIRST_ADDRESS)
GRADS = tl.constexpr(len(layout.HEADER_WORD))
SCALE = tl.constexpr(layout.HEADER_WORD["scale"])
SKIP = tl.constexpr(layout.HEADER_WORD["skip"])
FINISHED = tl.constexpr(layout.HEADER_WORD["finished"])
MAX_GRAD_NORM = tl.constexpr(layout.HEADER_WORD["max_grad_norm"])
SKIP_NONFINITE = tl.constexpr(layout.HEADER_WORD["skip_nonfinite"])
NORM_ADDRESS = tl.constexpr(layout.HEADER_WORD["norm_address"])
SKIPPED_STEPS_ADDRESS = tl.constexpr(layout.HEADER_WORD["skipped_steps_address"])
GRAD_SCALE_ADDRESS = tl.constexpr(layout.HEADER_WORD["grad_scale_address"])
FOUND_INF_ADDRESS = tl.constexpr(layout.HEADER_WORD["found_inf_address"])

# The square of any float64 is finite after it has been multiplied by this.
SHRINK = tl.constexpr(2.0**-600)
PARTIALS_AT_ONCE = tl.constexpr(256)


@triton.jit
def as_float(word):
    return word.to(tl.float64, bitcast=True)


@triton.jit
def as_word(number):
    return number.to(tl.int64, bitcast=True)


@triton.jit
def is_nonfinite(number):
    """A float64 whose exponent bits are all set."""
    return ((as_word(number) >> 52) & 0x7FF) == 0x7FF


@triton.jit
def pointers(address, offsets, TYPE: tl.constexpr, ALIGNED: tl.constexpr):
    first = address.to(tl.pointer_type(TYPE))
    if ALIGNED:
        first = tl.multiple_of(first, 16)
    return first + offsets


@triton.jit
def scaler_value(words, WORD: tl.constexpr, ABSENT: tl.constexpr):
    address = tl.load(words + WORD)
    return tl.load(address.to(tl.pointer_type(tl.float32)), address != 0, ABSENT).to(tl.float64)


# The norm


@triton.jit
def gradient_block(rows, owners, words, block, GRAD: tl.constexpr):
    """As float64, with zeros past the tensor's end."""
    entry = tl.load(owners + block)
    row, grad = rows + entry * ROW_WIDTH, tl.load(words + GRADS + entry)
    size, start = tl.load(row + SIZE), (block - tl.load(row + FIRST_BLOCK)) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    if (grad % 16 == 0) & (start + BLOCK <= size):
        g = tl.load(pointers(grad, offsets, GRAD, True))
    else:
        g = tl.load(pointers(grad, offsets, GRAD, False), offsets < size, 0)
    if tl.uint16 == GRAD:  # The bits of a bfloat16.
        g = (g.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return g.to(tl.float64)


@triton.jit
def sum_of(partials, count):
    total, start = tl.zeros((PARTIALS_AT_ONCE,), tl.float64), 0
    while start < count:
        offsets = start + tl.arange(0, PARTIALS_AT_ONCE)
        total += as_float(tl.load(partials + offsets, offsets < count, 0, volatile=True))
        start += PARTIALS_AT_ONCE
    return tl.sum(total)


@triton.jit
def judge(words, norm):
    """`engine.safeguards.judge`, given the norm of the scaled gradients. The clocks do GradScaler's part."""
    norm /= scaler_value(words, GRAD_SCALE_ADDRESS, 1.0)
    tl.store(tl.load(words + NORM_ADDRESS).to(tl.pointer_type(tl.float64)), norm)

    limit = as_float(tl.load(words + MAX_GRAD_NORM))
    factor = limit / (norm + 1e-6)
    tl.store(words + SCALE, as_word(tl.where((limit == 0) | (factor > 1), 1.0, factor)))

    if (tl.load(words + SKIP_NONFINITE) != 0) & is_nonfinite(norm):
        tl.store(words + SKIP, 1)
        skipped_steps = tl.load(words + SKIPPED_STEPS_ADDRESS)
        if skipped_steps != 0:
            tl.atomic_add(skipped_steps.to(tl.pointer_type(tl.int64)), 1)


@triton.jit(do_not_specialize=["first_block", "end_block", "first_program", "all_programs"])
def norm(
    rows, owners, words, partials, first_block, end_block, first_program, all_programs, GRAD: tl.constexpr
):
    """Sum the squares of one dtype's blocks. Which program adds what is fixed, so the result is too.

    `all_programs` counts those of every dtype's launch. The last of them to finish completes the norm.
    """
    squares, shrunk_squares = tl.zeros((BLOCK,), tl.float64), tl.zeros((BLOCK,), tl.float64)
    block = first_block + tl.program_id(0)
    while block < end_block:
        g = gradient_block(rows, owners, words, block, GRAD)
        squares += g * g
        if tl.float64 == GRAD:  # Only the squares of float64 gradients can overflow.
            shrunk_squares += (g * SHRINK) * (g * SHRINK)
        block += tl.num_programs(0)
    total = tl.sum(squares)
    shrunk_total = tl.sum(shrunk_squares) if tl.float64 == GRAD else total * SHRINK * SHRINK
    own = partials + first_program + tl.program_id(0)
    tl.store(own, as_word(total))
    tl.store(own + all_programs, as_word(shrunk_total))

    # The barrier and the atomic's ordering make these stores visible to the program that counts last.
    tl.debug_barrier()
    if tl.atomic_add(words + FINISHED, 1, sem="acq_rel") == all_programs - 1:
        length = tl.sqrt(sum_of(partials, all_programs))
        if is_nonfinite(length):
            length = tl.sqrt(sum_of(partials + all_programs, all_programs)) / SHRINK
        judge(words, length)


# The clocks


@triton.jit
def group_number(group, widths, INDEX: tl.constexpr):
    word, width = tl.load(group + INDEX), tl.load(widths + INDEX)
    single = tl.load(word.to(tl.pointer_type(tl.float32)), width == 4, 0.0).to(tl.float64)
    double = tl.load(word.to(tl.pointer_type(tl.float64)), width == 8, 0.0)
    return tl.where(width == 0, as_float(word), single + double)


@triton.jit
def power(base, exponent):
    """Triton has no `pow`."""
    whole = exponent.to(tl.int64)
    # The logarithm of a base below zero gives the NaN that a fractional exponent needs.
    size = tl.exp(exponent * tl.log(tl.where(whole.to(tl.float64) == exponent, tl.abs(base), base)))
    signed = size * tl.where(base < 0, 1 - 2 * (whole & 1), 1)
    return tl.where(exponent == 0, 1.0, tl.where(base == 1, 1.0, signed))


@triton.jit(do_not_specialize=["count", "groups", "advances"])
def clocks(rows, words, table, sums, count, groups, advances, TICK: tl.constexpr, NUMBERS: tl.constexpr):
    """Write each parameter's row of scalars. Its counters advance once a step, when its sums are known."""
    lanes = tl.program_id(0) * CLOCKS_IN_PROGRAM + tl.arange(0, CLOCKS_IN_PROGRAM)
    entry = tl.minimum(lanes, count - 1).to(tl.int64)
    row = rows + entry * ROW_WIDTH
    group = words + GRADS + count + tl.load(row + GROUP) * NUMBERS
    unscale = 1 / scaler_value(words, GRAD_SCALE_ADDRESS, 1.0)

    if scaler_value(words, FOUND_INF_ADDRESS, 0.0) != 0:
        tl.store(words + SKIP, 1)
    elif tl.load(words + SKIP) == 0:
        TICK(
            row,
            group,
            group + groups * NUMBERS,
            unscale,
            entry,
            table,
            sums,
            lanes < count,
            lanes < count * advances,
        )


# The sums and the update


@triton.jit
def locate(rows, owners, words, table, block, count, table_start, WIDTH: tl.constexpr, ARRAYS: tl.constexpr):
    """A block's parameter, gradient and scalars, its start, the size, and whether it is whole and aligned.

    A `table` made on the device has a row for each parameter. One made on the host is `words` itself,
    from `table_start` on, and parameters share its rows.
    """
    entry = tl.load(owners + block)
    row, grad = rows + entry * ROW_WIDTH, tl.load(words + GRADS + entry)
    table_row = tl.load(words + GRADS + count + entry, table_start != 0, entry)
    size, start = tl.load(row + SIZE), (block - tl.load(row + FIRST_BLOCK)) * BLOCK
    # DDP's bucket views are the usual case of misalignment.
    low_bits = grad
    for array in tl.static_range(ARRAYS):
        low_bits |= tl.load(row + FIRST_ADDRESS + array)
    is_regular = (low_bits % 16 == 0) & (start + BLOCK <= size)
    return row + ADDRESS_ROW, grad, table + table_start + table_row * WIDTH, start, size, is_regular


@triton.jit(do_not_specialize=["first_block", "count", "table_start", "blocks"])
def partial_sums(
    rows,
    owners,
    words,
    table,
    first_block,
    count,
    table_start,
    partials,
    blocks,
    SUM_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ARRAYS: tl.constexpr,
):
    """One program for each block of one format. `partials` has all blocks of one sum, then of the next."""
    block = first_block + tl.program_id(0)
    row, grad, k, start, size, is_regular = locate(
        rows, owners, words, table, block, count, table_start, WIDTH, ARRAYS
    )
    scale, offsets, own = as_float(tl.load(words + SCALE)), start + tl.arange(0, BLOCK), partials + block
    if is_regular:
        SUM_BLOCK(row, grad, k, scale, offsets, None, own, blocks, ALIGNED=True)
    else:
        SUM_BLOCK(row, grad, k, scale, offsets, offsets < size, own, blocks, ALIGNED=False)


@triton.jit
def total_of(terms, mask):
    if mask is not None:
        terms = tl.where(mask, terms, 0.0)
    return tl.sum(terms.to(tl.float64))


@triton.jit(do_not_specialize=["blocks", "first_term", "terms", "width"])
def totals(rows, partials, sums, blocks, first_term, terms, width):
    """One program for each parameter and term. It adds that parameter's blocks in a fixed order."""
    entry, term = tl.program_id(0) // terms, (tl.program_id(0) % terms).to(tl.int64)
    row = rows + entry * ROW_WIDTH
    own, count = (
        partials + term * blocks + tl.load(row + FIRST_BLOCK),
        (tl.load(row + SIZE) + BLOCK - 1) // BLOCK,
    )
    tl.store(sums + entry * width + first_term + term, sum_of(own, count))


@triton.jit(do_not_specialize=["first_block", "count", "table_start"])
def update(
    rows,
    owners,
    words,
    table,
    first_block,
    count,
    table_start,
    UPDATE_BLOCK: tl.constexpr,
    SLICE: tl.constexpr,
    WIDTH: tl.constexpr,
    ARRAYS: tl.constexpr,
):
    """One program for each block of one format."""
    block = first_block + tl.program_id(0)
    row, grad, k, start, size, is_regular = locate(
        rows, owners, words, table, block, count, table_start, WIDTH, ARRAYS
    )
    scale = as_float(tl.load(words + SCALE))
    if tl.load(words + SKIP) == 0:
        if is_regular:
            UPDATE_BLOCK(row, grad, k, scale, start + tl.arange(0, BLOCK), None, ALIGNED=True)
        else:
            end = tl.minimum(start + BLOCK, size)
            while start < end:
                offsets = start + tl.arange(0, SLICE)
                UPDATE_BLOCK(row, grad, k, scale, offsets, offsets < end, ALIGNED=False)
                start += SLICE


@triton.jit(do_not_specialize=["first_block", "count", "table_start", "blocks"])
def measured_update(
    rows,
    owners,
    words,
    table,
    first_block,
    count,
    table_start,
    partials,
    blocks,
    UPDATE_BLOCK: tl.constexpr,
    SLICE: tl.constexpr,
    WIDTH: tl.constexpr,
    ARRAYS: tl.constexpr,
):
    """`update`, which also leaves `Squares` as `partial_sums` would, even in a skipped step."""
    block = first_block + tl.program_id(0)
    row, grad, k, start, size, is_regular = locate(
        rows, owners, words, table, block, count, table_start, WIDTH, ARRAYS
    )
    scale, goes_ahead = as_float(tl.load(words + SCALE)), tl.load(words + SKIP) == 0
    grads, updates, weights = tl.zeros((), tl.float64), tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    if is_regular & goes_ahead:
        grads, updates, weights = UPDATE_BLOCK(
            row, grad, k, scale, start + tl.arange(0, BLOCK), None, None, True
        )
    else:
        end = tl.minimum(start + BLOCK, size)
        while start < end:
            offsets = start + tl.arange(0, SLICE)
            g, u, w = UPDATE_BLOCK(
                row, grad, k, scale, offsets, offsets < end, offsets < tl.where(goes_ahead, end, 0), False
            )
            grads, updates, weights, start = grads + g, updates + u, weights + w, start + SLICE
    tl.store(partials + block, as_word(grads))
    tl.store(partials + block + blocks.to(tl.int64), as_word(updates))
    tl.store(partials + block + 2 * blocks.to(tl.int64), as_word(weights))


@triton.jit
def own_address(word):
    """Triton hands a program the address at which the device sees a tensor."""
    tl.store(word, word.to(tl.int64))


# Variants

INTERPRETED = not isinstance(update, triton.JITFunction)


class Variant:
    """A program with its compile-time arguments, for one device."""

    def __init__(self, program: Any, *constants: object, threads: int = layout.THREADS) -> None:
        self.program, self.constants, self._threads = program, constants, threads
        self._compiled: Any = None

    def launch(self, stream: int, programs: int, *arguments: object) -> None:
        """Tensors among the arguments are whole allocations, so they are aligned as on the first call."""
        if INTERPRETED:
            self.program[(programs,)](*arguments, *self.constants)
            return
        # Having Triton choose a compiled kernel for the arguments would take about as long as the launch.
        if self._compiled is None:
            warp = triton.runtime.driver.active.get_current_target().warp_size
            # Triton's default for fusing multiplies with adds differs between its releases.
            options = {"num_warps": max(self._threads // warp, 1), "enable_fp_fusion": True}
            self._compiled = self.program.warmup(*arguments, *self.constants, grid=(1,), **options)
        self._compiled[programs, 1, 1](*arguments, *self.constants, stream=stream)


@functools.cache
def norm_variant(device: torch.device, grad: torch.dtype) -> Variant:
    return Variant(norm, getattr(tl, TYPES[grad].removeprefix("tl.")))


@functools.cache
def clocks_variant(
    device: torch.device, scalars: Formula, numbers: int, counters: tuple[torch.dtype, ...]
) -> Variant:
    # With one warp, no two threads hold the same parameter, whether a warp has 32 threads or 64.
    return Variant(clocks, _generated("tick", *source.tick(scalars, numbers, counters)), numbers, threads=1)


@functools.cache
def sums_variant(device: torch.device, formats: Formats, body: KernelBody, stage: int) -> Variant:
    sum_block = _generated("sum_block", *source.sum_block(formats, body, stage))
    return Variant(partial_sums, sum_block, body.width, len(formats.stored))


@functools.cache
def totals_variant(device: torch.device) -> Variant:
    return Variant(totals)


@functools.cache
def update_variant(device: torch.device, formats: Formats, body: KernelBody) -> Variant:
    update_block = _generated("update_block", *source.update_block(formats, body))
    # A ragged or misaligned block is updated a slice at a time. It needs an address for every element, and
    # all of them at once would double the program's registers, so that half as many could run together.
    slices = 4 if WEIGHT_EMA.key in formats.stored or formats.track_norms else 2
    program = measured_update if formats.track_norms else update
    return Variant(program, update_block, layout.BLOCK // slices, body.width, len(formats.stored))


def _generated(name: str, parameters: str, lines: list[str]) -> Any:
    body = "".join(f"    {line}\n" for line in lines)
    # Named after its text, so that no cache of Triton's can take one variant for another.
    name += f"_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    text, filename = f"def {name}({parameters}):\n{body}", f"<adamite {name}>"
    # Triton asks `inspect` for a function's source, and `inspect` looks here before it opens a file.
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    names = dict(globals())
    exec(compile(text, filename, "exec"), names)
    return triton.jit(names[name])


def current_stream(device: torch.device) -> int:
    """The stream's handle. torch's own call builds an object around it, which takes several microseconds."""
    return 0 if device.type == "cpu" else int(triton.runtime.driver.active.get_current_stream(device.index))
