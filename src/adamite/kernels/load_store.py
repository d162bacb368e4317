"""`maths.storage` for tensor ops: cut an entry into pieces, widen each, and write it back rounded once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import itemgetter
from typing import TypeAlias

import torch
from torch import Tensor

from adamite.kernels import memory
from adamite.kernels.batch import Entry, Tick
from adamite.maths import rounding, storage
from adamite.maths.coefficients import Coefficients, Scalar
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.rule import Variables
from adamite.maths.storage import VARIABLE_KEYS, Formats

# Copies its second argument into its first, now or as part of a later foreach call.
Copy: TypeAlias = Callable[[Tensor, Tensor], object]


def copy_now(target: Tensor, source: Tensor) -> None:
    target.copy_(source)


def is_wide(formats: Formats) -> bool:
    """Whether real tensors in these formats can be computed on as they are."""
    return formats.is_plain and {formats.grad, *formats.stored.values()} == {formats.compute}


def variables(stored: Mapping[str, Tensor]) -> Variables:
    return Variables(*map(stored.get, VARIABLE_KEYS))


def piece_limit(tensor: Tensor) -> int:
    """The most elements to work on at once.

    On the CPU a piece stays in cache through the whole op sequence. Elsewhere it must be large
    enough to hide the launches. Either way it bounds the scratch memory.
    """
    return 1 << 19 if tensor.is_cpu else 1 << 24


def pieces(entry: Entry) -> Iterator[Entry]:
    """Cut a large entry into flat slices, if its tensors are laid out alike."""
    param, limit = entry.param, piece_limit(entry.param)
    if param.numel() <= limit or not _can_be_flattened(entry):
        yield entry
        return
    order = memory.memory_order(param)
    flat = entry.viewed(lambda tensor: tensor.permute(order).view(-1))
    for start in range(0, param.numel(), limit):
        shard = entry.shard._replace(first_element=entry.shard.first_element + start)
        yield flat.viewed(itemgetter(slice(start, start + limit)))._replace(shard=shard)


def _can_be_flattened(entry: Entry) -> bool:
    return memory.is_dense(entry.param) and all(
        type(tensor) in memory.PLAIN_TYPES and memory.same_layout(entry.param, tensor)
        for tensor in entry.tensors().values()
    )


def buckets(entries: Iterable[Entry]) -> Iterator[list[tuple[int, Entry]]]:
    """Pieces of the entries, each with its entry's index, in lists that stay within the piece limit."""
    bucket: list[tuple[int, Entry]] = []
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


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj().resolve_neg()) if tensor.is_complex() else tensor


def real_stored(entry: Entry) -> dict[str, Tensor]:
    return {key: as_real(tensor) for key, tensor in entry.stored().items()}


def load(entry: Entry, formats: Formats, k: Coefficients, copy: Copy = copy_now) -> tuple[Variables, Tensor]:
    """The variables and the gradient, real and in the compute dtype. Copies only where it has to."""
    compute, stored = formats.compute, real_stored(entry)

    def widen(tensor: Tensor) -> Tensor:
        if tensor.dtype == compute:
            return tensor
        wide = torch.empty_like(tensor, dtype=compute)
        copy(wide, tensor)
        return wide

    grad = as_real(entry.grad)
    if formats.is_plain:
        return variables({key: widen(tensor) for key, tensor in stored.items()}), widen(grad)
    old = storage.load(TENSOR_OPS, formats, stored)
    return old, storage.load_gradient(TENSOR_OPS, formats, k, old, grad)


def element_numbers(entry: Entry) -> Tensor:
    """Each element's number for the random bits: its place in memory, as the fused kernels count."""
    order = memory.memory_order(entry.param)
    numbers = torch.arange(entry.param.numel(), device=entry.param.device) + entry.shard.first_element
    numbers = numbers.view([entry.param.shape[dim] for dim in order])
    return numbers.permute([order.index(dim) for dim in range(len(order))])


def random_bits(entry: Entry, formats: Formats, step: Scalar, elements: Tensor) -> Tensor:
    count = step.long() if isinstance(step, Tensor) else int(step)
    bits = rounding.random_bits(TENSOR_OPS, count, entry.position, elements)
    stirred: Tensor = storage.stirred(TENSOR_OPS, formats, bits, entry.arrays, entry.grad)
    return stirred


def store(entry: Entry, formats: Formats, tick: Tick, new: Variables, copy: Copy = copy_now) -> None:
    if formats.is_plain:  # The copy does the rounding.
        values = dict(zip(VARIABLE_KEYS, new))
    else:
        bits = None
        if formats.stochastic:
            bits = random_bits(entry, formats, tick.clock.step, element_numbers(entry))
        values = storage.store(TENSOR_OPS, formats, tick.k, real_stored(entry), new, bits)
    write(entry, values, copy)


def write(entry: Entry, values: Mapping[str, Tensor], copy: Copy) -> None:
    for key, target in entry.stored().items():
        if (value := values[key]) is not target:
            copy(target, torch.view_as_complex(value.contiguous()) if target.is_complex() else value)
