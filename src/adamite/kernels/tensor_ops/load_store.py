"""`maths.storage` for tensor ops: cut an entry into pieces, widen each, and write it back rounded once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import itemgetter
from typing import TypeAlias

import torch
from torch import Tensor

from adamite.kernels import memory
from adamite.kernels.batch import ParamTensors
from adamite.kernels.tensor_ops import packed, stochastic
from adamite.maths.coefficients import Scalar, widest_float
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import rounding, storage
from adamite.maths.formats.slots import PACKED_MOMENTS, PARAM, WEIGHT_EMA
from adamite.maths.formats.storage import Formats, as_real
from adamite.maths.tracing.program import CommonScalars

# Sums are taken over rows of this length. torch gives so short a row to a single thread, so the result does
# not depend on the number of threads.
ROW = 4096

# Copies its second argument into its first, now or as part of a later foreach call.
Copy: TypeAlias = Callable[[Tensor, Tensor], object]


def copy_unless(skip: bool | Tensor, target: Tensor, value: Tensor) -> None:
    """`skip` is False, or a tensor that must not be read back."""
    if isinstance(skip, Tensor):
        value = torch.where(skip.to(target.device), target, value.to(target))
    # torch's copy from float32 to float16 overlooks that its target is lazily negated.
    target.copy_(value.to(target.dtype) if torch.compiler.is_compiling() or target.is_neg() else value)


def is_wide(formats: Formats) -> bool:
    """Whether real tensors in these formats can be computed on as they are, with nothing else to do."""
    return (
        formats.is_plain
        and not formats.is_measured
        and {formats.grad, *formats.stored.values()} == {formats.compute}
    )


def piece_limit(tensor: Tensor) -> int:
    """The most elements to work on at once.

    On the CPU a piece stays in cache through the whole op sequence. Elsewhere it must be large
    enough to hide the launches. Either way it bounds the scratch memory.
    """
    return 1 << 19 if tensor.is_cpu else 1 << 24


def pieces(entry: ParamTensors) -> Iterator[ParamTensors]:
    """Cut a large entry into flat slices, if its tensors are laid out alike."""
    param, limit = entry.param, piece_limit(entry.param)
    if param.numel() <= limit or not _can_be_flattened(entry):
        yield entry
        return
    flat = entry.viewed(partial(memory.flat_like, param))
    for start in range(0, param.numel(), limit):
        shard = entry.shard._replace(first_element=entry.shard.first_element + start)
        yield flat.viewed(itemgetter(slice(start, start + limit)))._replace(shard=shard)


def _can_be_flattened(entry: ParamTensors) -> bool:
    return memory.is_dense(entry.param) and all(
        type(tensor) in memory.PLAIN_TYPES and memory.same_layout(entry.param, tensor)
        for tensor in entry.by_key().values()
    )


def buckets(entries: Iterable[ParamTensors]) -> Iterator[list[tuple[int, ParamTensors]]]:
    """Pieces of the entries, each with its entry's index, in lists that stay within the piece limit."""
    bucket: list[tuple[int, ParamTensors]] = []
    filled = 0
    for index, entry in enumerate(entries):
        for piece in pieces(entry):
            size = piece.param.numel()
            if bucket and filled + size > piece_limit(piece.param):
                yield bucket
                bucket, filled = [], 0
            bucket.append((index, piece))
            filled += size
    yield bucket


def real_stored(entry: ParamTensors) -> dict[str, Tensor]:
    return {key: as_real(tensor) for key, tensor in entry.stored().items()}


def load(
    entry: ParamTensors, formats: Formats, scale: Scalar, copy: bool = False
) -> tuple[dict[str, Tensor], Tensor]:
    """The variables and the gradient, real and in the compute dtype. Without `copy`, they may be views."""
    stored = real_stored(entry)
    xp = (
        packed.UNPACKING
        if PACKED_MOMENTS.key in stored and stochastic.applies(entry, formats)
        else TENSOR_OPS
    )
    old = storage.load(xp, formats, stored)
    # An average that has yet to start needs the stored values as they were, and the rule may work in place.
    if copy or (WEIGHT_EMA.key in stored and TENSOR_OPS.may_hold_zero(stored[WEIGHT_EMA.key])):
        old = {key: x.clone() if key in stored and x is stored[key] else x for key, x in old.items()}
    return old, storage.load_gradient(xp, formats, scale, old, as_real(entry.grad))


def sum_of(x: Tensor) -> Tensor:
    flat, dtype = x.reshape(-1), widest_float(x.device)
    if len(flat) <= ROW:
        return flat.sum(dtype=dtype)
    whole = len(flat) // ROW * ROW
    return sum_of(flat[:whole].view(-1, ROW).sum(1, dtype=dtype)) + flat[whole:].sum(dtype=dtype)


def weight_squares(entry: ParamTensors, formats: Formats) -> Tensor:
    return sum_of(storage.load_weight(TENSOR_OPS, real_stored(entry), formats.compute).square())


@torch.no_grad()
def squares_before_store(
    entry: ParamTensors, formats: Formats, new: Tensor, skip: bool | Tensor
) -> list[Tensor]:
    """The first two sums of `storage.Squares`, given the new weight while `entry` still has the old."""
    update = sum_of((new - storage.load_weight(TENSOR_OPS, real_stored(entry), formats.compute)).square_())
    if isinstance(skip, Tensor):
        update = update.masked_fill(skip.to(update.device), 0.0)
    return [sum_of(as_real(entry.grad).to(formats.compute).square()), update]


def store_unless(
    skip: bool | Tensor,
    entry: ParamTensors,
    formats: Formats,
    k: CommonScalars,
    values: dict[str, Tensor],
    grad: Tensor,
) -> Tensor | None:
    """`store`. If the formats are measured, `values` must be copies, and this gives `storage.Squares`."""
    first = squares_before_store(entry, formats, values[PARAM], skip) if formats.is_measured else None
    store(entry, formats, k, values, grad, partial(copy_unless, skip))
    return None if first is None else torch.stack([*first, weight_squares(entry, formats).detach()])


def element_numbers(entry: ParamTensors) -> Tensor:
    """Each element's number for the random bits: its place in memory, as the fused kernels count."""
    numbers = torch.arange(entry.param.numel(), device=entry.param.device) + entry.shard.first_element
    return memory.shaped_like(entry.param, numbers)


def random_bits(entry: ParamTensors, formats: Formats, step: Scalar, elements: Tensor) -> Tensor:
    count = step.long() if isinstance(step, Tensor) else int(step)
    bits = rounding.random_bits(TENSOR_OPS, count, elements % stochastic.PERIOD)
    stirred: Tensor = storage.stirred(TENSOR_OPS, formats, bits, entry.arrays, entry.grad)
    return stirred


def store(
    entry: ParamTensors,
    formats: Formats,
    k: CommonScalars,
    values: dict[str, Tensor],
    grad: Tensor,
    copy: Copy,
) -> None:
    """`grad` is what `load` gave. It and the new `values` are used up."""
    if formats.stochastic and stochastic.applies(entry, formats):
        # Beside packed moments, `grad` may have been limited.
        is_scratch = formats.grad != formats.compute and PACKED_MOMENTS.key not in entry.arrays
        scratch = (grad if is_scratch else entry.grad.to(formats.compute, copy=True)).resolve_neg()
        stochastic.round_([entry], formats, k.step, values, scratch)
        formats = formats._replace(stochastic=())
    if formats.stochastic or not formats.is_plain:  # Otherwise the copy does all the rounding that is left.
        bits = None
        if formats.stochastic:
            bits = random_bits(entry, formats, k.step, element_numbers(entry))
        values = storage.store(TENSOR_OPS, formats, k, real_stored(entry), values, bits)
    write(entry, values, copy)


def write(entry: ParamTensors, values: Mapping[str, Tensor], copy: Copy) -> None:
    for key, target in entry.stored().items():
        if (value := values[key]) is not target:
            copy(target, torch.view_as_complex(value.contiguous()) if target.is_complex() else value)
