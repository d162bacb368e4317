"""Loading and storing with tensor ops: cut a parameter into pieces, widen each, and write it back.

This applies `maths/formats/storage.py` to real tensors, and takes the quicker `stochastic` and `packed` where
they apply. A piece is a `ParamTensors` that holds the same slice of each of a parameter's tensors.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from adamite.kernels import memory
from adamite.kernels.batch import ParamTensors, Shard
from adamite.kernels.tensor_ops import packed, stochastic
from adamite.maths.coefficients import Scalar, widest_float
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import rounding, storage
from adamite.maths.formats.dtypes import as_real
from adamite.maths.formats.slots import PACKED_MOMENTS, PARAM, WEIGHT_EMA
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.program import CommonScalars

# Sums are taken over blocks of this length. torch gives so short a block to a single thread, so the result
# does not depend on the number of threads.
SUM_BLOCK = 4096

# Copies its second argument into its first, now or as part of a later foreach call.
Copy: TypeAlias = Callable[[Tensor, Tensor], object]


def copy_unless(skip: bool | Tensor, target: Tensor, value: Tensor) -> None:
    """Copy `value` into `target` unless `skip` is true. It is False, or a tensor that is not read back."""
    if isinstance(skip, Tensor):
        value = torch.where(skip.to(target.device), target, value.to(target))
    # torch's copy from float32 to float16 overlooks that its target is lazily negated.
    target.copy_(value.to(target.dtype) if torch.compiler.is_compiling() or target.is_neg() else value)


def can_update_in_place(formats: Formats) -> bool:
    """Tell whether a rule can work directly on real tensors in these formats, with no load and no store."""
    return (
        formats.is_plain
        and not formats.track_norms
        and {formats.grad, *formats.stored.values()} == {formats.compute}
    )


def piece_limit(tensor: Tensor) -> int:
    """Return the largest number of elements to work on at once.

    On the CPU a piece stays in cache through the whole op sequence. Elsewhere it must be large
    enough to hide the launches. Either way it bounds the scratch memory.
    """
    return 1 << 19 if tensor.is_cpu else 1 << 24


def pieces(tensors: ParamTensors) -> Iterator[ParamTensors]:
    """Cut a large parameter and its other tensors into flat slices, if they are all laid out alike."""
    param, limit = tensors.param, piece_limit(tensors.param)
    if param.numel() <= limit or not _can_be_flattened(tensors):
        yield tensors
        return
    params, grads, *arrays = (memory.flat_like(param, x).split(limit) for x in tensors.by_key().values())
    for index, (piece, grad, *state) in enumerate(zip(params, grads, *arrays)):
        shard = Shard(tensors.shard.first_element + index * limit, *tensors.shard[1:])
        yield ParamTensors(piece, grad, dict(zip(tensors.arrays, state)), tensors.position, shard)


def _can_be_flattened(tensors: ParamTensors) -> bool:
    return memory.is_dense(tensors.param) and all(
        type(tensor) in memory.PLAIN_TYPES and memory.same_layout(tensors.param, tensor)
        for tensor in tensors.by_key().values()
    )


def buckets(params: Iterable[ParamTensors]) -> Iterator[list[tuple[int, ParamTensors]]]:
    """Gather the parameters' pieces into lists within the piece limit, each with its parameter's index."""
    bucket: list[tuple[int, ParamTensors]] = []
    filled = 0
    for index, tensors in enumerate(params):
        for piece in pieces(tensors):
            size = piece.param.numel()
            if bucket and filled + size > piece_limit(piece.param):
                yield bucket
                bucket, filled = [], 0
            bucket.append((index, piece))
            filled += size
    yield bucket


def real_stored(tensors: ParamTensors) -> dict[str, Tensor]:
    """Return the tensors that a step writes, with complex ones viewed as pairs of reals."""
    return {key: as_real(tensor) for key, tensor in tensors.stored().items()}


def load(
    tensors: ParamTensors, formats: Formats, scale: Scalar, copy: bool = False
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the variables and the gradient, real and in the compute dtype.

    Without `copy`, the variables may be the stored tensors themselves. The gradient always may.
    """
    stored = real_stored(tensors)
    xp = (
        packed.UNPACKING
        if PACKED_MOMENTS.key in stored and stochastic.applies(tensors, formats)
        else TENSOR_OPS
    )
    variables = storage.load(xp, formats, stored)
    # An EMA that has yet to start needs the stored values as they were, and the rule may work in place.
    if copy or (WEIGHT_EMA.key in stored and TENSOR_OPS.may_hold_zero(stored[WEIGHT_EMA.key])):
        variables = {
            key: value.clone() if key in stored and value is stored[key] else value
            for key, value in variables.items()
        }
    return variables, storage.load_gradient(xp, formats, scale, variables, as_real(tensors.grad))


def sum_of(tensor: Tensor) -> Tensor:
    """Sum all elements in the widest float, in an order that does not depend on the number of threads."""
    flat, dtype = tensor.reshape(-1), widest_float(tensor.device)
    if len(flat) <= SUM_BLOCK:
        return flat.sum(dtype=dtype)
    in_blocks = len(flat) // SUM_BLOCK * SUM_BLOCK
    block_sums = flat[:in_blocks].view(-1, SUM_BLOCK).sum(1, dtype=dtype)
    return sum_of(block_sums) + flat[in_blocks:].sum(dtype=dtype)


def weight_squares(tensors: ParamTensors, formats: Formats) -> Tensor:
    """Sum the squares of the stored weight, including the bits of its master."""
    return sum_of(storage.load_weight(TENSOR_OPS, real_stored(tensors), formats.compute).square())


@torch.no_grad()
def squares_before_store(
    tensors: ParamTensors, formats: Formats, new_weight: Tensor, skip: bool | Tensor
) -> list[Tensor]:
    """Sum the squares of the gradient and of the update, while `tensors` still has the old weight."""
    change = new_weight - storage.load_weight(TENSOR_OPS, real_stored(tensors), formats.compute)
    update = sum_of(change.square_())
    del change  # The gradient's squares need as much memory again.
    if isinstance(skip, Tensor):
        update = update.masked_fill(skip.to(update.device), 0.0)
    return [sum_of(as_real(tensors.grad).to(formats.compute).square()), update]


def store_unless(
    skip: bool | Tensor,
    tensors: ParamTensors,
    formats: Formats,
    common: CommonScalars,
    variables: dict[str, Tensor],
    grad: Tensor,
) -> Tensor | None:
    """Store the new variables unless `skip` is true. With `track_norms`, return the piece's `Squares`.

    The variables must then be copies, because the old weight is still needed.
    """
    squares = squares_before_store(tensors, formats, variables[PARAM], skip) if formats.track_norms else None
    store(tensors, formats, common, variables, grad, partial(copy_unless, skip))
    return None if squares is None else torch.stack([*squares, weight_squares(tensors, formats).detach()])


def element_numbers(tensors: ParamTensors) -> Tensor:
    """Number the elements for their random bits by their place in memory, as the fused kernels do."""
    numbers = torch.arange(tensors.param.numel(), device=tensors.param.device) + tensors.shard.first_element
    return memory.shaped_like(tensors.param, numbers)


def random_bits(tensors: ParamTensors, formats: Formats, step: Scalar, elements: Tensor) -> Tensor:
    """Compute the random bits that `storage.store` needs for the elements with these numbers."""
    count = step.long() if isinstance(step, Tensor) else int(step)
    bits = rounding.random_bits(TENSOR_OPS, count, elements % stochastic.PERIOD)
    with_entropy: Tensor = storage.add_entropy(TENSOR_OPS, formats, bits, tensors.arrays, tensors.grad)
    return with_entropy


def store(
    tensors: ParamTensors,
    formats: Formats,
    common: CommonScalars,
    variables: dict[str, Tensor],
    grad: Tensor,
    copy: Copy,
) -> None:
    """Round the new variables and write them with `copy`.

    `grad` is the gradient that `load` has returned. The variables may be overwritten, and so may `grad` if it
    is a copy.
    """
    if formats.stochastic and stochastic.applies(tensors, formats):
        # Rounding needs the gradient as it is stored, and `load` may have limited it beside packed moments.
        is_scratch = formats.grad != formats.compute and PACKED_MOMENTS.key not in tensors.arrays
        scratch = (grad if is_scratch else tensors.grad.to(formats.compute, copy=True)).resolve_neg()
        moment = tensors.arrays.get(PACKED_MOMENTS.key)
        if moment is None and formats.entropy_key is not None:
            moment = tensors.arrays[formats.entropy_key].float().resolve_neg()
        # Memory of their own for the bits would cost a tenth of the step.
        stochastic.write_random_bits(scratch.view(torch.int32), [tensors], common.step, scratch, moment)
        stochastic.round_(formats, variables, scratch.view(torch.int32))
        formats = formats._replace(stochastic=())
    if formats.stochastic or not formats.is_plain:  # Otherwise the copy does all the rounding that is left.
        bits = None
        if formats.stochastic:
            bits = random_bits(tensors, formats, common.step, element_numbers(tensors))
        variables = storage.store(TENSOR_OPS, formats, common, real_stored(tensors), variables, bits)
    write(tensors, variables, copy)


def write(tensors: ParamTensors, encoded: Mapping[str, Tensor], copy: Copy) -> None:
    """Copy each encoded value into its stored tensor, unless it was updated in place."""
    for key, target in tensors.stored().items():
        if (value := encoded[key]) is not target:
            copy(target, torch.view_as_complex(value.contiguous()) if target.is_complex() else value)
