"""Checking on every step that each tensor is still what its `Param` says.

Kernels write through remembered addresses, which bypasses torch's own checks. With small parameters this
check takes most of a step's time, so it runs in C for many parameters at once wherever it can.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, compress, groupby
from operator import attrgetter, itemgetter

from torch import Tensor

from adamite import _torch
from adamite.kernels.batch import Batch
from adamite.kernels.param import Param

_address_of = Tensor.data_ptr
# No storage is this many bytes long, so an address beyond it cannot be a mere offset.
_BEYOND_ANY_OFFSET = 1 << 42
_LARGEST_ITEM_SIZE = 16
# A block is so small that the second look at each tensor, for its address, finds it in the processor's cache.
# One block for 10,000 tensors makes their step a fifth slower.
_BLOCK_SIZE = 32
_TOO_FEW_FOR_A_BLOCK = 2


class Guard:
    """The check of one plan's parameters, which takes them in blocks of neighbours.

    The blocks are slow to build, so that waits until the plan is used a second time. A loop in which other
    parameters have gradients on every step never pays for them.
    """

    def __init__(self, params: Sequence[Param]) -> None:
        self._params = params
        self._blocks: list[_Block] = []

    def find_stale(self, batch: Batch, written: list[Tensor]) -> list[int]:
        """Do what `find_stale` does, but compare a block's Params one by one only if it has changed."""
        batch.grad_addresses = [0] * len(batch.params)
        if not self._blocks:
            stale = _compare_each(self._params, 0, batch, written)
            if not stale and len(self._params) > _TOO_FEW_FOR_A_BLOCK:
                self._blocks = self._build_blocks(batch)
            return stale
        stale = []
        for block in self._blocks:
            if not block.holds(batch, written):
                stale += _compare_each(self._params[block.indices], block.indices.start, batch, written)
        return stale

    def _build_blocks(self, batch: Batch) -> "list[_Block]":
        blocks, end = [], 0
        # Models repeat their layers, so a few joint guards serve all blocks, and stay in the cache.
        joint_guards: dict[Hashable, object] = {}
        for _, run in groupby(self._params, attrgetter("block_keys")):
            first, end = end, end + len([*run])
            for start in range(first, end, _BLOCK_SIZE):
                indices = slice(start, min(start + _BLOCK_SIZE, end))
                blocks.append(_Block(self._params[indices], indices, batch, joint_guards))
        return blocks


class _Block:
    """Neighbouring Params with the same keys, under one joint guard. Some blocks get none, and never hold."""

    def __init__(
        self, params: Sequence[Param], indices: slice, batch: Batch, joint_guards: dict[Hashable, object]
    ) -> None:
        self.indices, self._guard = indices, None
        if params[0].block_keys is not None and len(params) > _TOO_FEW_FOR_A_BLOCK:
            # The tensors are listed key by key, so those that a step writes come first.
            self._getters = [*map(itemgetter, params[0].block_keys)]
            self._addresses = [*chain.from_iterable(zip(*map(attrgetter("addresses"), params)))]
            self._written_count = params[0].written_count * len(params)
            if (key := (*map(attrgetter("guard"), params),)) not in joint_guards:
                joint_guards[key] = _torch.guard(*batch.grads[indices], *self._tensors_in(batch))
            self._guard = joint_guards[key]

    def holds(self, batch: Batch, written: list[Tensor]) -> bool:
        if self._guard is None:
            return False
        try:
            grads, tensors = batch.grads[self.indices], self._tensors_in(batch)
        except KeyError:
            return False
        if not _torch.guard_holds(self._guard, *grads, *tensors):
            return False
        grad_addresses = batch.grad_addresses[self.indices] = [*map(_address_of, grads)]
        lowest = min(grad_addresses)
        if lowest <= _BEYOND_ANY_OFFSET and lowest <= _LARGEST_ITEM_SIZE * max(
            map(Tensor.storage_offset, grads)
        ):
            return False  # A gradient may have had its storage freed.
        if [*map(_address_of, tensors)] != self._addresses:
            return False
        written += tensors[: self._written_count]
        return True

    def _tensors_in(self, batch: Batch) -> list[Tensor]:
        tensors, states = [*batch.params[self.indices]], batch.states[self.indices]
        for getter in self._getters:
            tensors += map(getter, states)
        return tensors


def find_stale(params: Iterable[Param | None], batch: Batch, written: list[Tensor]) -> list[int]:
    """Return the indices of the parameters that have no Param, or whose tensors no longer match it.

    The tensors of all the others are added to `written`, and the addresses of their gradients are put in the
    batch. Gradients are allocated anew on most steps, so they alone may move.
    """
    batch.grad_addresses = [0] * len(batch.params)
    return _compare_each(params, 0, batch, written)


def _compare_each(
    params: Iterable[Param | None], first: int, batch: Batch, written: list[Tensor]
) -> list[int]:
    stale, weights, grads, states, holds = [], batch.params, batch.grads, batch.states, _torch.guard_holds
    for index, param in enumerate(params, first):
        grad = grads[index]
        try:
            tensors = param and (weights[index], *param.pick(states[index]))
        except KeyError:
            tensors = None
        if param and tensors and holds(param.guard, grad, *tensors):
            located = tensors if param.has_address is None else compress(tensors, param.has_address)
            address = batch.grad_addresses[index] = param.grad_length and _address_of(grad)
            has_memory = address > _BEYOND_ANY_OFFSET or not (param.grad_length and _is_freed(grad))
            if has_memory and [*map(_address_of, located)] == param.addresses:
                written += tensors[: param.written_count]
                continue
        stale.append(index)
    return stale


def _is_freed(grad: Tensor) -> bool:
    """Tell whether a gradient has lost its storage, in which case `data_ptr()` gives only its offset."""
    return _address_of(grad) == grad.storage_offset() * grad.itemsize
