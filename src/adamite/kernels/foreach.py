"""The foreach path: each operator of a rule runs on a list of tensors at once, through `torch._foreach_*`.

This corresponds to `_multi_tensor_adam` in torch.optim. It computes the same scalars and runs the same
schedule as `single_tensor.py`, but gives the schedule `LISTS`, so that `ops.lerp_` is `torch._foreach_lerp_`.
The lists are buckets of bounded total size, so that scratch memory does not grow with the model.
"""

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
from adamite.kernels.scalars import unstack
from adamite.kernels.single_tensor import BoundSchedule, SingleTensor
from adamite.kernels.tensor_ops import load_store, packed, stochastic
from adamite.kernels.tensor_ops.schedule import ONE_TENSOR
from adamite.maths.formats import storage
from adamite.maths.formats.dtypes import SIXTEEN_BIT
from adamite.maths.formats.element_update import common_of
from adamite.maths.formats.slots import GRAD, PACKED_MOMENTS, SLOTS
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.program import SCALE, CommonScalars


class ListOps(_torch.Foreach):
    """A schedule's operators on lists of tensors. A scalar is shared by them, or is a list of 0-d tensors."""

    def each(self, function: Callable[..., Tensor], *operands: Any) -> Any:
        """Apply an operator that has no foreach form to one tensor after another."""
        return [*map(function, *[x if isinstance(x, list | tuple) else repeat(x) for x in operands])]

    def add_(self, tensors: Sequence[Tensor], term: Any, **alpha: float) -> None:
        # Without `alpha`, torch would turn a 0-d tensor back into a float.
        _torch.foreach.add_(tensors, term, **({"alpha": 1} if isinstance(term, Tensor) else alpha))


LISTS = ListOps()


class Foreach(SingleTensor):
    """The kernel for `foreach=True`, and the default on an accelerator that has no fused kernel."""

    name = "foreach"
    is_sequential = False

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        return obstacles.to_lists(param, tensors, counters)

    def _update(self, schedule: BoundSchedule, batch: Batch, skip: bool | Tensor) -> list[Any]:
        # A step that may be skipped needs a `where`, and `track_norms` a sum. Neither has a foreach form.
        if skip is not False or self.formats.track_norms:
            return super()._update(schedule, batch, skip)
        formats, keys, is_stacked = self.formats, self.program.body.keys, schedule.is_stacked
        for bucket in load_store.buckets(schedule.tensors):
            places, pieces = zip(*bucket)
            operands = [_as_list(x, places) for x in schedule.operands] if is_stacked else schedule.operands
            run_on_lists = partial(schedule.run, LISTS, formats.compute, operands)
            if self._updates_in_place:
                # The usual case. It takes a list of weights, a list for each array, and a list of gradients.
                run_on_lists(*zip(*[(piece.param, *piece.arrays.values(), piece.grad) for piece in pieces]))
            elif self._is_real and _can_be_joined(formats, not is_stacked):
                # 16-bit or packed tensors are widened together.
                common = common_of(unstack(schedule.columns, slice(places[0], places[-1] + 1)))
                run_joined = (
                    None if is_stacked else partial(schedule.run, ONE_TENSOR, formats.compute, operands)
                )
                _update_joined(run_on_lists, run_joined, formats, keys, pieces, common)
            else:
                # Any other tensors, such as those with a master or an EMA, are loaded and stored one by one.
                rows = [schedule.scalars_of(place)[0] for place in places]
                loaded = [load_store.load(piece, formats, row[SCALE]) for piece, row in zip(pieces, rows)]
                run_on_lists(*zip(*[(*map(variables.get, keys), grad) for variables, grad in loaded]))
                copies = _DeferredCopies()
                for piece, row, (variables, grad) in zip(pieces, rows, loaded):
                    load_store.store(piece, formats, common_of(row), variables, grad, copies.add)
                copies.flush()
        return []


def _as_list(operand: Any, places: Sequence[int]) -> Any:
    """Turn a tensor operand into a list with a 0-d tensor for each piece. Return a float as it is."""
    if not isinstance(operand, Tensor):
        return operand
    return [operand[place] for place in places] if operand.dim() else [operand] * len(places)


class _DeferredCopies:
    """Collects copies, so that each pair of dtypes takes one foreach call."""

    def __init__(self) -> None:
        self._pairs: dict[tuple[torch.dtype, torch.dtype], list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def add(self, target: Tensor, source: Tensor) -> None:
        self._pairs[target.dtype, source.dtype].append((target, source))

    def flush(self) -> None:
        for pairs in self._pairs.values():
            _torch.foreach.copy_(*zip(*pairs))


def _can_be_joined(formats: Formats, shares_scalars: bool) -> bool:
    """Tell whether only the rule's variables are stored, and some of them are packed or 16-bit."""
    if PACKED_MOMENTS.key in formats.stored:
        return shares_scalars and formats.stored.keys() & SLOTS.keys() == {PACKED_MOMENTS.key}
    dtypes = set(formats.stored.values())
    return formats.is_plain and dtypes != {torch.float32} and dtypes <= {torch.float32, *SIXTEEN_BIT}


def _update_joined(
    run_on_lists: Callable[..., Any],
    run_joined: Callable[..., Any] | None,
    formats: Formats,
    keys: Sequence[str],
    pieces: Sequence[ParamTensors],
    common: CommonScalars,
) -> None:
    """Widen a bucket of 16-bit or packed tensors into one float32 tensor for each array, and update those.

    They have to be copied to scratch memory anyway. Lying end to end there, they need one op for each step of
    the rounding, however many they are, and usually for each step of the rule too.

    Args:
        run_on_lists: Runs the schedule on a list of pieces for each variable.
        run_joined: Runs it on one tensor for each variable. It is None if the pieces' scalars may differ.
        formats: The formats that all pieces have.
        keys: The keys of the variables, in the order in which the schedule takes them.
        pieces: The bucket.
        common: Its `step` may be a tensor with an element for each piece.
    """
    stored = dict(zip(formats.stored, zip(*[piece.stored().values() for piece in pieces])))
    codes = stored.pop(PACKED_MOMENTS.key, None)
    # Unpacked moments exist only joined, so beside them every other array is joined too.
    to_join = {key: arrays for key, arrays in stored.items() if codes or formats.stored[key] in SIXTEEN_BIT}
    sources = to_join | {GRAD: tuple(piece.grad for piece in pieces)}

    # Load. `joined` has one flat tensor for each key, and `views` has each piece's part of it.
    *offsets, size = accumulate([piece.param.numel() for piece in pieces], initial=0)
    scratch = pieces[0].param.new_empty((len(sources), size), dtype=torch.float32)
    joined = dict(zip(sources, scratch.unbind()))
    views = dict(zip(sources, zip(*[_views(scratch, piece.param, at) for piece, at in zip(pieces, offsets)])))
    for key in sources:
        _torch.foreach.copy_(views[key], sources[key])
    grad = joined[GRAD]
    if codes:
        joined_codes = scratch.new_empty((1, size), dtype=torch.int16)
        code_views = [_views(joined_codes, piece.param, at)[0] for piece, at in zip(pieces, offsets)]
        _torch.foreach.copy_(code_views, codes)
        joined.update(zip(formats.pair, packed.UNPACKING.packing.unpack(packed.UNPACKING, joined_codes[0])))
        grad = storage.load_gradient(packed.UNPACKING, formats, common.scale, joined, grad)

    if len(to_join) == len(stored) and run_joined is not None:
        run_joined(*map(joined.get, keys), grad)
    else:
        run_on_lists(*map((stored | views).get, keys), views[GRAD])

    # Store.
    if formats.stochastic:
        stochastic.round_(pieces, formats, common.step, joined, joined[GRAD])
    if codes:
        joined_codes[0].copy_(joined[PACKED_MOMENTS.key])
        _torch.foreach.copy_(codes, code_views)
    for key in to_join:
        _torch.foreach.copy_(to_join[key], views[key])


def _views(scratch: Tensor, param: Tensor, offset: int) -> tuple[Tensor, ...]:
    """Return a view shaped like `param` into each line of the matrix `scratch`, starting at `offset`.

    The views have the memory order of `param`, so that copies to and from them need not transpose.
    """
    template = param if memory.is_dense(param) else torch.empty_like(param, device="meta")
    lines, width = scratch.shape
    return scratch.as_strided((lines, *param.shape), (width, *template.stride()), offset).unbind()
