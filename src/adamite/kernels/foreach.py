"""The foreach path: each operator of a rule runs on a list of tensors at once, through `torch._foreach_*`.

This corresponds to `_multi_tensor_adam` in torch.optim. It computes the same scalars and runs the same
schedule as `single_tensor.py`, but gives the schedule `LISTS`, so that `ops.lerp_` is `torch._foreach_lerp_`.
The lists are buckets of bounded total size, so that scratch memory does not grow with the model.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import obstacles
from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.param import Param
from adamite.kernels.scalars import unstack
from adamite.kernels.single_tensor import BoundSchedule, SingleTensor
from adamite.kernels.tensor_ops import load_store
from adamite.kernels.tensor_ops.schedule import ONE_TENSOR
from adamite.maths.formats.element_update import common_of
from adamite.maths.tracing.program import SCALE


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
        joined_update = self._joined_update(schedule)
        for bucket in load_store.buckets(schedule.tensors):
            places, pieces = zip(*bucket)
            operands = [_as_list(x, places) for x in schedule.operands] if is_stacked else schedule.operands
            run_on_lists = partial(schedule.run, LISTS, formats.compute, operands)
            if self._updates_in_place:
                # The usual case. It takes a list of weights, a list for each array, and a list of gradients.
                run_on_lists(*zip(*[(piece.param, *piece.arrays.values(), piece.grad) for piece in pieces]))
            elif joined_update:
                # 16-bit or packed tensors are widened together.
                common = common_of(unstack(schedule.columns, slice(places[0], places[-1] + 1)))
                run_joined = (
                    None if is_stacked else partial(schedule.run, ONE_TENSOR, formats.compute, operands)
                )
                joined_update.run(pieces, common, run_joined, run_on_lists)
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
