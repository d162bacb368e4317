"""Sharing out work on whole matrices among ranks, so that each matrix is orthogonalized by one of them.

A tensor has a `Link` for each group of ranks that holds it together. Across a link that cuts its matrices,
as FSDP2 does, an all-to-all brings the shards to the owner, and another takes the result back. Across one
that replicates it, as DDP does, the owner has it already, and an all-gather follows. With two links, as under
HSDP, the owners of the first share their work again across the second.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from adamite import _torch
from adamite.kernels.batch import Shard
from adamite.maths.layouts import Layout, cost


class Link(NamedTuple):
    """A group of ranks that hold one tensor together."""

    group: Any
    # Whether each rank has a piece of every matrix. Otherwise they all have the same.
    cuts: bool
    # The type of device on which the group communicates. FSDP2 may keep its shards on the CPU.
    device_type: str


class Task(NamedTuple):
    """A tensor that is to be replaced, in place, by a function of its whole matrices."""

    tensor: Tensor
    # Its shape once the pieces of its matrices have been joined.
    shape: tuple[int, ...]
    layout: Layout
    settings: Any
    # For each link, the dimension that it cuts, or None.
    cut_dims: tuple[int | None, ...] = ()


def links_of(shard: Shard, layout: Layout) -> list[tuple[Link, int | None]] | None:
    """List a DTensor's links, each with the dimension that it cuts. Those that cut come first.

    Return None for placements that are not followed here, such as two that cut the same dimension.
    """
    from torch.distributed.tensor import Shard as EvenShard

    mesh = shard.mesh
    links: list[tuple[Link, int | None]] = []
    for mesh_dim, placement in enumerate(shard.placements):
        dim = None if placement.is_replicate() else placement.dim
        is_between_matrices = dim == 0 and layout.is_batch(shard.shape)
        if mesh.size(mesh_dim) > 1 and not is_between_matrices:
            if dim is not None and (type(placement) is not EvenShard or dim in [x for _, x in links]):
                return None
            links.append((Link(mesh.get_group(mesh_dim), dim is not None, mesh.device_type), dim))
    return sorted(links, key=lambda item: not item[0].cuts)


class Owners:
    """Chooses the owners for one step. All ranks choose alike, because they go by the whole shapes alone."""

    def __init__(self, work: Callable[[Sequence[Task]], None]) -> None:
        self._work = work
        # For each group, the cost of all that each of its ranks has been given so far.
        self._loads: dict[Any, list[int]] = defaultdict(list)

    def share(self, tasks: Sequence[Task], links: Sequence[Link]) -> None:
        """Do the work on tasks that all have these links. Every rank of the links has to make this call."""
        if not links:
            self._work(tasks)
        elif tasks:
            link, *further = links
            by_owner = self._assign(tasks, link.group)
            (self._across_shards if link.cuts else self._across_replicas)(by_owner, link, further)

    def _assign(self, tasks: Sequence[Task], group: Any) -> list[list[Task]]:
        """List each rank's tasks. The costliest go first, each to the rank that has the least to do."""
        ranks = range(group.size())
        loads = self._loads[group] = self._loads[group] or [0 for _ in ranks]
        by_owner: list[list[Task]] = [[] for _ in ranks]
        pieces = [piece for task in tasks for piece in _divided(task, len(ranks))]
        for task in sorted(pieces, key=lambda task: -cost(task.layout, task.shape)):
            owner = min(ranks, key=loads.__getitem__)
            loads[owner] += cost(task.layout, task.shape)
            by_owner[owner].append(task)
        return by_owner

    def _across_shards(self, by_owner: list[list[Task]], link: Link, further: list[Link]) -> None:
        like = next(chain(*by_owner)).tensor.new_empty(0, device=link.device_type)
        joined: list[Task] = []
        pieces: list[list[Tensor]] = [[] for _ in by_owner]
        for task in by_owner[link.group.rank()]:
            dim, shape = task.cut_dims[0], [*task.tensor.shape]
            assert dim is not None
            shape[dim] = task.shape[dim]
            joined.append(task._replace(tensor=like.new_empty(shape), cut_dims=task.cut_dims[1:]))
            # As DTensor does, `chunk` may leave the last ranks nothing.
            for of_one_rank, piece in zip(pieces, joined[-1].tensor.chunk(len(by_owner), dim)):
                of_one_rank.append(piece)
        shards = [[task.tensor for task in tasks] for tasks in by_owner]
        _all_to_all(shards, pieces, link.group, like)
        self.share(joined, further)
        _all_to_all(pieces, shards, link.group, like)

    def _across_replicas(self, by_owner: list[list[Task]], link: Link, further: list[Link]) -> None:
        like = next(chain(*by_owner)).tensor.new_empty(0, device=link.device_type)
        self.share(by_owner[link.group.rank()], further)
        tensors = [[task.tensor for task in tasks] for tasks in by_owner]
        gathered = like.new_empty(len(tensors), max(map(_size, tensors)))
        own = like.new_empty(gathered.shape[1])
        _pack(own, tensors[link.group.rank()])
        dist.all_gather([*gathered], own, group=link.group)
        for flat, of_one_rank in zip(gathered, tensors):
            _unpack(flat, of_one_rank)


def _divided(task: Task, count: int) -> list[Task]:
    """Divide a batch of matrices into at most `count` tasks, so that it need not have a single owner."""
    if not task.layout.is_batch(task.shape) or task.shape[0] < 2:
        return [task]
    pieces = task.tensor.tensor_split(min(count, task.shape[0]))
    return [task._replace(tensor=piece, shape=(len(piece), *task.shape[1:])) for piece in pieces]


def _all_to_all(sources: list[list[Tensor]], targets: list[list[Tensor]], group: Any, like: Tensor) -> None:
    """Send `sources[rank]` to each rank, and fill `targets[rank]` with what that rank sends."""
    sizes_out, sizes_in = [*map(_size, sources)], [*map(_size, targets)]
    outgoing, incoming = like.new_empty(sum(sizes_out)), like.new_empty(sum(sizes_in))
    _pack(outgoing, [*chain(*sources)])
    dist.all_to_all_single(incoming, outgoing, sizes_in, sizes_out, group=group)
    _unpack(incoming, [*chain(*targets)])


def _size(tensors: Sequence[Tensor]) -> int:
    return sum(map(Tensor.numel, tensors))


def _pack(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    if tensors:
        _torch.foreach.copy_(_views_like(flat, tensors), tensors)


def _unpack(flat: Tensor, tensors: Sequence[Tensor]) -> None:
    if tensors:
        _torch.foreach.copy_(tensors, _views_like(flat, tensors))


def _views_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Cut the start of a flat tensor into views with the shapes of `tensors`."""
    sizes = [*map(Tensor.numel, tensors)]
    return [*map(Tensor.view_as, flat[: sum(sizes)].split_with_sizes(sizes), tensors)]
