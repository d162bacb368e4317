"""The foreach path: each operator of a rule runs on a list of tensors at once, through `torch._foreach_*`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, repeat
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import memory, obstacles
from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.param import Param
from adamite.kernels.scalars import share_of
from adamite.kernels.single_tensor import ONE_TENSOR, Share, SingleTensor
from adamite.kernels.tensor_ops import load_store, packed, stochastic
from adamite.maths.formats import storage
from adamite.maths.formats.slots import GRAD, PACKED_MOMENTS, SLOTS
from adamite.maths.formats.storage import SIXTEEN_BIT, Formats
from adamite.maths.tracing.program import SCALE, CommonScalars


class ListOps(_torch.Foreach):
    """The same on lists of tensors. A scalar is one for all of them, or a list of 0-d tensors."""

    def each(self, function: Callable[..., Tensor], *operands: Any) -> Any:
        return [*map(function, *[x if isinstance(x, list | tuple) else repeat(x) for x in operands])]

    def add_(self, xs: Sequence[Tensor], term: Any, **alpha: float) -> None:
        # Without `alpha`, torch would make a float of a 0-d tensor again.
        _torch.foreach.add_(xs, term, **({"alpha": 1} if isinstance(term, Tensor) else alpha))


LISTS = ListOps()


class Foreach(SingleTensor):
    name = "foreach"
    is_sequential = False

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        return obstacles.to_lists(param, tensors, counters)

    def _update_all(self, row: Share, batch: Batch, skip: bool | Tensor) -> list[Any]:
        # Holding the results back needs a `where`, and measuring them a sum. Neither has a foreach form.
        if skip is not False or self.formats.is_measured:
            return super()._update_all(row, batch, skip)
        formats, keys = self.formats, self.program.body.keys
        for bucket in load_store.buckets(row.entries):
            places, pieces = zip(*bucket)
            operands = [_for_each(x, places) for x in row.operands] if row.is_stacked else row.operands
            run = partial(row.run, LISTS, formats.compute, operands)
            if self._is_wide:
                run(*zip(*[(piece.param, *piece.arrays.values(), piece.grad) for piece in pieces]))
            elif self._is_real and _can_be_joined(formats, not row.is_stacked):
                k = storage.common_of(share_of(row.columns, slice(places[0], places[-1] + 1)))
                all_at_once = (
                    None if row.is_stacked else partial(row.run, ONE_TENSOR, formats.compute, operands)
                )
                _update_joined(run, all_at_once, formats, keys, pieces, k)
            else:
                columns = [row.of(place)[0] for place in places]
                loaded = [load_store.load(piece, formats, own[SCALE]) for piece, own in zip(pieces, columns)]
                run(*zip(*[(*map(new.get, keys), grad) for new, grad in loaded]))
                copies = _DeferredCopies()
                for piece, own, (new, grad) in zip(pieces, columns, loaded):
                    load_store.store(piece, formats, storage.common_of(own), new, grad, copies.add)
                copies.flush()
        return []


def _for_each(operand: Any, places: Sequence[int]) -> Any:
    if not isinstance(operand, Tensor):
        return operand
    return [operand[place] for place in places] if operand.dim() else [operand] * len(places)


class _DeferredCopies:
    """Collects conversions so that each pair of dtypes takes one foreach call."""

    def __init__(self) -> None:
        self._pairs: dict[tuple[torch.dtype, torch.dtype], list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def add(self, target: Tensor, source: Tensor) -> None:
        self._pairs[target.dtype, source.dtype].append((target, source))

    def flush(self) -> None:
        for pairs in self._pairs.values():
            _torch.foreach.copy_(*zip(*pairs))


def _can_be_joined(formats: Formats, shares_scalars: bool) -> bool:
    """Whether only the rule's variables are stored, and some of them are narrower than float32."""
    if PACKED_MOMENTS.key in formats.stored:
        return shares_scalars and formats.stored.keys() & SLOTS.keys() == {PACKED_MOMENTS.key}
    dtypes = set(formats.stored.values())
    return formats.is_plain and dtypes != {torch.float32} and dtypes <= {torch.float32, *SIXTEEN_BIT}


def _update_joined(
    on_lists: Callable[..., Any],
    on_tensors: Callable[..., Any] | None,
    formats: Formats,
    keys: Sequence[str],
    pieces: Sequence[ParamTensors],
    k: CommonScalars,
) -> None:
    """Widen a bucket of 16-bit or packed tensors into one float32 tensor for each array, and update those.

    They have to be copied to scratch memory anyway. Lying end to end there, they need one op for each step of
    the rounding, however many they are, and usually of the rule too.

    The two functions update the arrays of `keys`. A tensor `k.step` has a value for each piece.
    """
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
