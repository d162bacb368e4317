"""Checking on every step that each tensor is still what its `Param` says.

Kernels write through remembered addresses, which bypasses torch's own checks. With small parameters this
check takes most of a step's time, so it runs in C for all parameters at once wherever it can.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, compress
from operator import attrgetter

from torch import Tensor

from adamite import _torch
from adamite.kernels.batch import Batch
from adamite.kernels.param import Param

_address_of = Tensor.data_ptr
# No storage is this many bytes long, so an address beyond it cannot be a mere offset.
_BEYOND_ANY_OFFSET = 1 << 42
_LARGEST_ITEM_SIZE = 16


class Guard:
    """One check for all the parameters of a plan.

    It is slow to build, so that waits until the plan is used a second time. A loop in which other parameters
    have gradients on every step never pays for it.
    """

    def __init__(self, params: Sequence[Param]) -> None:
        self._params = params
        self._is_built = False
        self._guard: object = None

    def find_stale(self, batch: Batch, written: list[Tensor]) -> list[int]:
        """Do what `find_stale` does, but for all parameters at once unless one has changed."""
        if self._guard is not None and self._holds(batch, written):
            return []
        stale = find_stale(self._params, batch, written)
        if not (stale or self._is_built):
            self._build(batch)
        return stale

    def _build(self, batch: Batch) -> None:
        params, self._is_built = self._params, True
        if all(map(attrgetter("is_ordinary"), params)):
            self._picks = [*map(attrgetter("pick"), params)]
            self._addresses = [*chain.from_iterable(map(attrgetter("addresses"), params))]
            self._is_written = [
                i < param.written_count for param in params for i in range(len(param.addresses))
            ]
            self._guard = _torch.guard(*batch.grads, *self._tensors_in(batch))

    def _tensors_in(self, batch: Batch) -> list[Tensor]:
        tensors: list[Tensor] = []
        for weight, pick, state in zip(batch.params, self._picks, batch.states):
            tensors.append(weight)
            tensors += pick(state)
        return tensors

    def _holds(self, batch: Batch, written: list[Tensor]) -> bool:
        try:
            tensors = self._tensors_in(batch)
        except KeyError:
            return False
        if not _torch.guard_holds(self._guard, *batch.grads, *tensors):
            return False
        batch.grad_addresses = [*map(_address_of, batch.grads)]
        lowest = min(batch.grad_addresses)
        if lowest <= _BEYOND_ANY_OFFSET and lowest <= _LARGEST_ITEM_SIZE * max(
            map(Tensor.storage_offset, batch.grads)
        ):
            return False  # A gradient may have had its storage freed.
        if [*map(_address_of, tensors)] != self._addresses:
            return False
        written += compress(tensors, self._is_written)
        return True


def find_stale(params: Iterable[Param | None], batch: Batch, written: list[Tensor]) -> list[int]:
    """Return the indices of the parameters that have no Param, or whose tensors no longer match it.

    The tensors of all the others are added to `written`, and the addresses of their gradients are put in the
    batch. Gradients are allocated anew on most steps, so they alone may move.
    """
    stale, holds = [], _torch.guard_holds
    grad_addresses = batch.grad_addresses = [0] * len(batch.params)
    for index, (param, weight, grad, state) in enumerate(
        zip(params, batch.params, batch.grads, batch.states)
    ):
        try:
            tensors = param and (weight, *param.pick(state))
        except KeyError:
            tensors = None
        if param and tensors and holds(param.guard, grad, *tensors):
            located = tensors if param.has_address is None else compress(tensors, param.has_address)
            address = grad_addresses[index] = param.grad_length and _address_of(grad)
            has_memory = address > _BEYOND_ANY_OFFSET or not (param.grad_length and _is_freed(grad))
            if has_memory and [*map(_address_of, located)] == param.addresses:
                written += tensors[: param.written_count]
                continue
        stale.append(index)
    return stale


def _is_freed(grad: Tensor) -> bool:
    """Tell whether a gradient has lost its storage, in which case `data_ptr()` gives only its offset."""
    return _address_of(grad) == grad.storage_offset() * grad.itemsize
