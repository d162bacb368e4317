"""Updating a bucket of 16-bit tensors as one float32 tensor.

They have to be widened into scratch memory anyway. Lying end to end there, they need one op for each step of
the rule, however many they are.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import in_place, load_store, memory
from adamite.kernels.batch import Entry
from adamite.maths.coefficients import Coefficients
from adamite.maths.storage import Formats


def applies(formats: Formats) -> bool:
    """Whether loading and storing are only casts, and every stored array needs one."""
    return formats.is_plain and formats.compute not in formats.stored.values()


def update(k: Coefficients, formats: Formats, pieces: Sequence[Entry]) -> None:
    *offsets, size = accumulate([piece.param.numel() for piece in pieces], initial=0)
    # A row for each stored array, and a last one for the gradient.
    scratch = pieces[0].param.new_empty((len(formats.stored) + 1, size), dtype=formats.compute)
    *wide, wide_grads = zip(*[_views(scratch, piece.param, at) for piece, at in zip(pieces, offsets)])
    narrow = list(zip(*[piece.stored().values() for piece in pieces]))

    _torch.foreach.copy_(wide_grads, [piece.grad for piece in pieces])
    for targets, sources in zip(wide, narrow):
        _torch.foreach.copy_(targets, sources)
    *rows, grad = scratch.unbind()
    in_place.update_(in_place.OneTensorOps, k, load_store.variables(dict(zip(formats.stored, rows))), grad)
    for targets, sources in zip(narrow, wide):
        _torch.foreach.copy_(targets, sources)


def _views(scratch: Tensor, param: Tensor, offset: int) -> tuple[Tensor, ...]:
    """A part of each row. It is laid out like a `param` without gaps, so that copies need not transpose."""
    layout = param if memory.is_dense(param) else torch.empty_like(param, device="meta")
    rows, width = scratch.shape
    return scratch.as_strided((rows, *param.shape), (width, *layout.stride()), offset).unbind()
