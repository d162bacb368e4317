"""Stochastic rounding for eager tensors, in a few in-place ops.

Each widened value is moved to a neighbour that its 16-bit dtype holds exactly, so the copy that stores it
changes nothing more. The results have the same bits as those of `maths/formats/rounding.py`, which is the
definition. Calling that on tensors makes a step about five times as slow.
"""

import functools
import math
from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor
from torch.compiler import is_compiling

from adamite.kernels import devices, memory
from adamite.kernels.batch import ParamTensors
from adamite.kernels.tensor_ops import packed
from adamite.maths.coefficients import Scalar
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import rounding
from adamite.maths.formats.slots import PACKED_MOMENTS
from adamite.maths.formats.storage import Formats

# Tensor ops number elements modulo this, so that `rounding.element_key` can be looked up in 2 MB.
PERIOD = 1 << 19

# An op would convert an int anew on each call, which takes longer than a small op itself.
_GRAD_FACTOR, _SIXTEEN, _LOWER_HALF, _UPPER_HALF = (
    torch.tensor(x, dtype=torch.int32, device="cpu") for x in (rounding.ENTROPY_FACTOR, 16, 0xFFFF, -1 << 16)
)


def _signed(word: int) -> int:
    """Wrap an integer into the range of int32."""
    return (word + 2**31) % 2**32 - 2**31


_MOMENT_FACTOR = _signed(rounding.ENTROPY_FACTOR << rounding.MOMENT_SHIFT)


def applies(tensors: ParamTensors, formats: Formats) -> bool:
    """Tell whether these tensors can be rounded and packed in place.

    Otherwise `storage.store` does it. torch.compile can fuse that, and it suits any tensor subclass.
    """
    if is_compiling() or formats.compute != torch.float32:
        return False
    return memory.PLAIN_TYPES.issuperset(map(type, tensors.by_key().values()))


def round_(formats: Formats, variables: dict[str, Tensor], bits: Tensor) -> None:
    """Round the new float32 variables that are stochastic, and replace packed moments by their codes.

    `bits` come from `write_random_bits`, have the shape of the variables, and are overwritten.
    """
    dtypes = formats.stored
    if PACKED_MOMENTS.key in dtypes:
        variables[PACKED_MOMENTS.key] = packed.pack(
            variables.pop(formats.pair[0]), variables.pop(formats.pair[1]), bits
        )
    if not (narrow_keys := [key for key in formats.stochastic if key != PACKED_MOMENTS.key]):
        return
    nudges = bits.bitwise_right_shift_(_SIXTEEN).bitwise_and_(_LOWER_HALF)
    # A carry could turn a NaN into a zero. But a CPU hands on the NaNs that it is given, and those of
    # bfloat16 have nothing in their lower half.
    nans_are_safe = bits.is_cpu and {formats.grad, *dtypes.values()} == {torch.bfloat16}
    for key in narrow_keys:
        value = variables[key]
        if dtypes[key] == torch.float16:
            _round_to_float16(value, nudges)
            continue
        if not nans_are_safe:
            value.nan_to_num_(math.nan, math.inf, -math.inf)
        value.view(torch.int32).add_(nudges).bitwise_and_(_UPPER_HALF)


def write_random_bits(
    bits: Tensor, pieces: Sequence[ParamTensors], step: Scalar, grad: Tensor, moment: Tensor | None
) -> None:
    """Compute the bits of `storage.add_entropy`.

    Args:
        bits: The int32 result, which may lie in the memory of `grad`. Like the next two tensors, it is shaped
            like a single piece, or else holds the pieces end to end in memory order.
        pieces: The pieces whose elements are to be numbered.
        step: If this is a tensor, it has an element for each piece.
        grad: The gradient as it is stored, widened to float32.
        moment: The old codes of packed moments, or the old moment of `entropy_key` widened to float32.
    """
    torch.mul(grad.view(torch.int32), _GRAD_FACTOR, out=bits)
    if moment is not None and moment.dtype == torch.int16:
        bits.add_(moment.int(), alpha=_signed(_MOMENT_FACTOR << 16))
    elif moment is not None:
        bits.add_(moment.view(torch.int32), alpha=_MOMENT_FACTOR)

    keys = _new_keys(bits.device) if devices.is_capturing(bits.device) else _cached_keys(bits.device)
    runs = [_runs(keys, piece.shard.first_element, piece.param.numel()) for piece in pieces]
    if isinstance(step, Tensor):
        seeds, factor = rounding.mix(TENSOR_OPS, step.long()).int().view(-1), 1
        runs = [[run * seed for run in piece_runs] for piece_runs, seed in zip(runs, seeds)]
    else:
        factor = _signed(rounding.mix(TENSOR_OPS, int(step)))
    parts = [*chain(*runs)]
    flat = torch.cat(parts) if len(parts) > 1 else parts[0]
    bits.add_(flat if bits.dim() == 1 else memory.shaped_like(pieces[0].param, flat), alpha=factor)


def _round_to_float16(x: Tensor, nudges: Tensor) -> None:
    """Move each float32 in place to the value that `rounding.to_float16` would give."""
    # The comparisons give numbers, because ops on bools are several times slower on a CPU.
    size, drops = x.abs(), rounding.FLOAT16_DROPS
    in_range = torch.lt(size.view(torch.int32), rounding.LARGEST_FLOAT16_BITS, out=torch.empty_like(nudges))
    lift = size.lt_(rounding.SMALLEST_NORMAL_FLOAT16).copysign_(x)
    x.add_(lift, alpha=rounding.SMALLEST_NORMAL_FLOAT16)
    x.view(torch.int32).add_(in_range.mul_(nudges).bitwise_right_shift_(16 - drops)).bitwise_and_(-1 << drops)
    x.sub_(lift, alpha=rounding.SMALLEST_NORMAL_FLOAT16)


def _runs(keys: Tensor, first: int, count: int) -> list[Tensor]:
    """Return slices of `keys` for `count` elements from `first` on, wrapping around as often as needed."""
    head = keys[first % PERIOD : first % PERIOD + count]
    rounds, rest = divmod(count - head.numel(), PERIOD)
    return [head, *[keys] * rounds, *([keys[:rest]] if rest else [])]


def _new_keys(device: torch.device) -> Tensor:
    keys: Tensor = rounding.element_key(TENSOR_OPS, torch.arange(PERIOD, device=device)).int()
    return keys


# The cache is not used during a graph capture, where the keys would stay unwritten until the first replay.
_cached_keys = functools.cache(_new_keys)
