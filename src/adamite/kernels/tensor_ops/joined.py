"""Widening a bucket of 16-bit or packed tensors into one float32 tensor for each array.

They have to be copied to scratch memory anyway. Lying end to end there, they need one op for each step of the
rounding, however many they are, and usually of the rule too.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import memory
from adamite.kernels.batch import Entry
from adamite.kernels.tensor_ops import packed, stochastic
from adamite.maths import storage
from adamite.maths.slots import GRAD, PACKED_MOMENTS, SLOTS
from adamite.maths.storage import SIXTEEN_BIT, Formats
from adamite.maths.tracing.program import Common


def applies(formats: Formats, shares_scalars: bool) -> bool:
    """Whether only the rule's variables are stored, and some of them are narrower than float32."""
    if PACKED_MOMENTS.key in formats.stored:
        return shares_scalars and formats.stored.keys() & SLOTS.keys() == {PACKED_MOMENTS.key}
    dtypes = set(formats.stored.values())
    return formats.is_plain and dtypes != {torch.float32} and dtypes <= {torch.float32, *SIXTEEN_BIT}


def update(
    on_lists: Callable[..., Any],
    on_tensors: Callable[..., Any] | None,
    formats: Formats,
    keys: Sequence[str],
    pieces: Sequence[Entry],
    k: Common,
) -> None:
    """The two functions update the arrays of `keys`. A tensor `k.step` has a value for each piece."""
    stored = dict(zip(formats.stored, zip(*[piece.stored().values() for piece in pieces])))
    codes = stored.pop(PACKED_MOMENTS.key, None)
    narrow = {key: x for key, x in stored.items() if codes or formats.stored[key] in SIXTEEN_BIT}
    sources = narrow | {GRAD: tuple(piece.grad for piece in pieces)}

    *offsets, size = accumulate([piece.param.numel() for piece in pieces], initial=0)
    scratch = pieces[0].param.new_empty((len(sources), size), dtype=torch.float32)
    rows = dict(zip(sources, scratch.unbind()))
    wide = dict(zip(sources, zip(*[_views(scratch, x.param, at) for x, at in zip(pieces, offsets)])))
    for key in sources:
        _torch.foreach.copy_(wide[key], sources[key])

    grad = rows[GRAD]
    if codes:
        words = scratch.new_empty((1, size), dtype=torch.int16)
        own_words = [_views(words, x.param, at)[0] for x, at in zip(pieces, offsets)]
        _torch.foreach.copy_(own_words, codes)
        rows.update(zip(formats.pair, packed.UNPACKING.packing.unpack(packed.UNPACKING, words[0])))
        grad = storage.load_gradient(packed.UNPACKING, formats, k.scale, rows, grad)
    if len(narrow) == len(stored) and on_tensors is not None:
        on_tensors(*map(rows.get, keys), grad)
    else:
        on_lists(*map((stored | wide).get, keys), wide[GRAD])
    if formats.stochastic:
        stochastic.round_(pieces, formats, k.step, rows, rows[GRAD])
    if codes:
        words[0].copy_(rows[PACKED_MOMENTS.key])
        _torch.foreach.copy_(codes, own_words)
    for key in narrow:
        _torch.foreach.copy_(narrow[key], wide[key])


def _views(scratch: Tensor, param: Tensor, offset: int) -> tuple[Tensor, ...]:
    """A part of each row. It is laid out like a `param` without gaps, so that copies need not transpose."""
    layout = param if memory.is_dense(param) else torch.empty_like(param, device="meta")
    rows, width = scratch.shape
    return scratch.as_strided((rows, *param.shape), (width, *layout.stride()), offset).unbind()
