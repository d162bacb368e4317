"""The stochastic rounding of `maths.rounding` in a few in-place ops, for eager tensors.

Each widened value is moved to a neighbour that its 16-bit dtype holds exactly, so the copy that stores it
changes nothing more. The result has the bits that the pure functions give.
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

# Tensor ops number elements modulo this, so that their keys can come from a table of 2 MB.
PERIOD = 1 << 19

# An op would convert an int anew on each call, which takes longer than a small op itself.
_GRAD_FACTOR, _HALF, _LOWER_HALF, _UPPER_HALF = (
    torch.tensor(x, dtype=torch.int32, device="cpu") for x in (rounding.STIR_FACTOR, 16, 0xFFFF, -1 << 16)
)


def _signed(word: int) -> int:
    return (word + 2**31) % 2**32 - 2**31


_MOMENT_FACTOR = _signed(rounding.STIR_FACTOR << rounding.MOMENT_SHIFT)


def applies(entry: ParamTensors, formats: Formats) -> bool:
    """Otherwise the pure functions round. A compiler fuses those, and they suit any tensor subclass."""
    if is_compiling() or formats.compute != torch.float32:
        return False
    return memory.PLAIN_TYPES.issuperset(map(type, entry.by_key().values()))


def round_(
    pieces: Sequence[ParamTensors], formats: Formats, step: Scalar, values: dict[str, Tensor], grad: Tensor
) -> None:
    """Round those of the new float32 `values` that `formats` wants rounded, and pack those it wants packed.

    They and the widened `grad` are shaped like a single piece, or else hold the pieces end to end in memory
    order. `grad` is used up. If `step` is a tensor, it has an element for each piece.
    """
    bits, dtypes = _stirred_bits(pieces, formats, step, grad), formats.stored
    if PACKED_MOMENTS.key in dtypes:
        values[PACKED_MOMENTS.key] = packed.pack(
            values.pop(formats.pair[0]), values.pop(formats.pair[1]), bits
        )
    if not (narrow := [key for key in formats.stochastic if key != PACKED_MOMENTS.key]):
        return
    nudges = bits.bitwise_right_shift_(_HALF).bitwise_and_(_LOWER_HALF)
    # A carry could turn a NaN into a zero. But a CPU hands on the NaNs that it is given, and those of
    # bfloat16 have nothing in their lower half.
    nans_are_safe = grad.is_cpu and {formats.grad, *dtypes.values()} == {torch.bfloat16}
    for key in narrow:
        x = values[key]
        if dtypes[key] == torch.float16:
            _round_to_float16(x, nudges)
            continue
        if not nans_are_safe:
            x.nan_to_num_(math.nan, math.inf, -math.inf)
        x.view(torch.int32).add_(nudges).bitwise_and_(_UPPER_HALF)


def _stirred_bits(pieces: Sequence[ParamTensors], formats: Formats, step: Scalar, grad: Tensor) -> Tensor:
    """`storage.stirred`. Scratch memory of its own would cost a tenth of the step."""
    bits = grad.view(torch.int32).mul_(_GRAD_FACTOR)

    def joined(runs: list[Tensor]) -> Tensor:
        flat = torch.cat(runs) if len(runs) > 1 else runs[0]
        return flat if bits.dim() == 1 else memory.shaped_like(pieces[0].param, flat)

    table = _new_table(grad.device) if devices.is_capturing(grad.device) else _table(grad.device)
    runs = [_runs(table, piece.shard.first_element, piece.param.numel()) for piece in pieces]
    if isinstance(step, Tensor):
        seeds = rounding.mix(TENSOR_OPS, step.long()).int().view(-1)
        bits.add_(joined([run * seed for own, seed in zip(runs, seeds) for run in own]))
    else:
        bits.add_(joined([*chain(*runs)]), alpha=_signed(rounding.mix(TENSOR_OPS, int(step))))
    if PACKED_MOMENTS.key in formats.stochastic:
        old = joined([memory.flat_like(piece.param, piece.arrays[PACKED_MOMENTS.key]) for piece in pieces])
        bits.add_(old.int(), alpha=_signed(_MOMENT_FACTOR << 16))
    elif formats.stirrer is not None:
        old = joined([memory.flat_like(piece.param, piece.arrays[formats.stirrer]) for piece in pieces])
        bits.add_(old.float().resolve_neg().view(torch.int32), alpha=_MOMENT_FACTOR)
    return bits


def _round_to_float16(x: Tensor, nudges: Tensor) -> None:
    # The comparisons give numbers, because ops on bools are several times slower on a CPU.
    size, drops = x.abs(), rounding.FLOAT16_DROPS
    in_range = torch.lt(size.view(torch.int32), rounding.LARGEST_FLOAT16_BITS, out=torch.empty_like(nudges))
    lift = size.lt_(rounding.SMALLEST_NORMAL_FLOAT16).copysign_(x)
    x.add_(lift, alpha=rounding.SMALLEST_NORMAL_FLOAT16)
    x.view(torch.int32).add_(in_range.mul_(nudges).bitwise_right_shift_(16 - drops)).bitwise_and_(-1 << drops)
    x.sub_(lift, alpha=rounding.SMALLEST_NORMAL_FLOAT16)


def _runs(table: Tensor, first: int, count: int) -> list[Tensor]:
    """The slices that list the keys of `count` elements, going round the table as often as it takes."""
    head = table[first % PERIOD : first % PERIOD + count]
    rounds, rest = divmod(count - head.numel(), PERIOD)
    return [head, *[table] * rounds, *([table[:rest]] if rest else [])]


def _new_table(device: torch.device) -> Tensor:
    table: Tensor = rounding.key(TENSOR_OPS, torch.arange(PERIOD, device=device)).int()
    return table


# Not during a capture, where the table would stay unwritten until the first replay.
_table = functools.cache(_new_table)
