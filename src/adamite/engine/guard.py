"""Checking on every step that each tensor is still what its `Param` says.

Kernels write through remembered addresses, which bypasses torch's own checks. With small parameters this
check takes most of a step's time, so it runs in C for many parameters at once wherever it can.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, compress, groupby
from operator import attrgetter, itemgetter
from typing import Any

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
    """The check of some parameters, which takes them in blocks of neighbours. A new one has no Param.

    A block first calls each Param's own guard. One joint guard is a fifth quicker, but slow to build, so it
    waits until the block is used again. A loop in which other parameters have gradients on every step never
    pays for it.
    """

    def __init__(self, params: Sequence[Any]) -> None:
        self._params = params
        self._blocks: list[_Block] = []

    def find_stale(self, batch: Batch, written: list[Tensor]) -> list[int]:
        """Return the indices of the parameters that have no Param, or whose tensors no longer match it.

        The tensors of all the others are added to `written`, and the addresses of their gradients are put in
        the batch. Gradients are allocated anew on most steps, so they alone may move.
        """
        batch.grad_addresses = [0] * len(batch.params)
        if not self._blocks:
            if len(self._params) <= _TOO_FEW_FOR_A_BLOCK or None in self._params:
                return _compare_each(self._params, 0, batch, written)
            self._blocks = [*self._cut_into_blocks()]
        stale = []
        for block in self._blocks:
            if not block.holds(batch, written):
                stale += _compare_each(self._params[block.indices], block.indices.start, batch, written)
        return stale

    def _cut_into_blocks(self) -> "Iterator[_Block]":
        end = 0
        # Models repeat their layers, so a few joint guards serve all blocks, and stay in the cache.
        joint_guards: dict[Hashable, object] = {}
        for _, run in groupby(self._params, attrgetter("block_keys")):
            first, end = end, end + len([*run])
            for start in range(first, end, _BLOCK_SIZE):
                indices = slice(start, min(start + _BLOCK_SIZE, end))
                yield _Block(self._params[indices], indices, joint_guards)


class _Block:
    """Neighbouring Params with the same keys. Some blocks get no guards, and never hold."""

    def __init__(self, params: Sequence[Param], indices: slice, joint_guards: dict[Hashable, object]) -> None:
        self.indices, self._joint_guards = indices, joint_guards
        self._own_guards: tuple[object, ...] = ()
        self._joint_guard: object = None
        self._has_held = False
        if params[0].block_keys is not None and len(params) > _TOO_FEW_FOR_A_BLOCK:
            self._own_guards = (*map(attrgetter("guard"), params),)
            # The tensors are listed key by key, so those that a step writes come first.
            self._getters = [*map(itemgetter, params[0].block_keys)]
            self._addresses = [*chain.from_iterable(zip(*map(attrgetter("addresses"), params)))]
            self._written_count = params[0].written_count * len(params)

    def holds(self, batch: Batch, written: list[Tensor]) -> bool:
        if not self._own_guards:
            return False
        grads, states = batch.grads[self.indices], batch.states[self.indices]
        tensors = [*batch.params[self.indices]]
        try:
            for getter in self._getters:
                tensors += map(getter, states)
        except KeyError:
            return False
        if self._joint_guard is not None:
            if not _torch.guard_holds(self._joint_guard, *grads, *tensors):
                return False
        elif not self._own_guards_hold(grads, tensors):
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

    def _own_guards_hold(self, grads: Sequence[Tensor], tensors: list[Tensor]) -> bool:
        """Check each Param by itself. When that succeeds for the second time, build the joint guard."""
        count = len(grads)
        columns = [tensors[start : start + count] for start in range(0, len(tensors), count)]
        if not all(map(_torch.guard_holds, self._own_guards, grads, *columns)):
            return False
        if self._has_held:
            if self._own_guards not in self._joint_guards:
                self._joint_guards[self._own_guards] = _torch.guard(*grads, *tensors)
            self._joint_guard = self._joint_guards[self._own_guards]
        self._has_held = True
        return True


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
