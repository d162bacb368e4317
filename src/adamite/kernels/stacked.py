"""`Stacked`: the kernel of Muon, which orthogonalizes all matrices of one shape together.

It goes through the parameters in rounds of bounded size. A round has three parts:

1. A pass writes into scratch memory what is to be orthogonalized. It only reads the state.
2. The matrices are stacked by shape and orthogonalized, each on one rank only (`ownership.py`).
3. A pass makes the whole elementwise update, with that result as its direction.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import devices, memory, passes, unfused
from adamite.kernels.batch import Batch, ParameterError, ParamTensors
from adamite.kernels.kernel import RunPass
from adamite.kernels.ownership import Link, Owners, Task, links_of
from adamite.kernels.param import Param
from adamite.kernels.safeguards import ScaleAndSkip
from adamite.maths.formats.slots import StateOptions
from adamite.maths.layouts import DEFAULT_LAYOUT
from adamite.maths.newton_schulz import orthogonalize_stack, triples_for
from adamite.maths.rule import Rule
from adamite.maths.tracing.groups import Group

# The keys that the engine's copy of a group may have: the `Layout` of all its parameters, and DDP's ranks.
LAYOUT, PROCESS_GROUP = "muon_layout", "muon_process_group"
# The key under which the second pass finds the orthogonalized matrices.
DIRECTION = "direction"

# The most elements in a round, and in a stack. On the CPU they are small enough to stay in the cache.
# Elsewhere, and between ranks, they are large enough to hide the launches and the collectives.
_CPU_ROUND, _CPU_STACK, _LARGE = 1 << 22, 1 << 20, 1 << 26
# Each tensor starts at a multiple of this many elements of the scratch memory, for a GPU's wide accesses.
_ALIGNMENT = 16
_KEPT_BYTES = 5 * _CPU_ROUND  # This holds a round in float32, with the gaps between its tensors.
_of_this_thread = threading.local()


class _Round(NamedTuple):
    indices: list[int]
    # The strides and the offset of each parameter's tensor in the scratch memory, and the size of that.
    strides: list[tuple[int, ...]]
    offsets: list[int]
    size: int


class Stacked(unfused.Unfused):
    """Muon's kernel, but for the rules of its two passes. Those stand beside Muon's own, in a subclass."""

    name = "stacked"
    why_unfused = "multiplies matrices"
    # This rule returns what is to be orthogonalized. Its `p` is scratch memory.
    before: ClassVar[Rule]
    # This rule is the update, and has `state[DIRECTION]`.
    after: ClassVar[Rule]

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        weight = tensors.param
        if (weight.dim() < 2 and weight.numel()) or weight.is_complex():  # A user has edited the groups.
            problem = f"Muon needs real matrices, but it is {weight.dtype} of shape {(*weight.shape,)}"
            raise ParameterError(tensors.position, problem)
        if param.options.foreach is False:
            return "foreach=False"
        if param.options.differentiable:
            return "differentiable=True"
        if tensors.grad.is_sparse:
            return "its gradient is sparse"
        for key, tensor in tensors.by_key().items():
            if type(tensor) not in memory.PLAIN_TYPES:
                return f"{key} is a {type(tensor).__name__}"
        return None

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        super().__init__(params, batch)
        only_reading: Any = {"state": StateOptions(stochastic_rounding=False), "track_norms": False}
        options = {group_id: batch.options[group_id] for group_id in self.group_ids}
        self._before = {key: x._replace(rule=self.before, **only_reading) for key, x in options.items()}
        self._after = {key: x._replace(rule=self.after) for key, x in options.items()}

        device = batch.params[0].device
        process_group = batch.group_of(0).get(PROCESS_GROUP)
        self._replicas = () if process_group is None else (Link(process_group, False, device.type),)
        meshes = {shard.mesh for shard in batch.shards} - {None}
        rank_count = max([mesh.size() for mesh in meshes] + [x.group.size() for x in self._replicas] + [1])
        # Ranks may differ in their processors, so the dtype that they exchange depends on the device's type.
        exchanged_dtype = self.formats.compute if device.type == "cpu" else torch.bfloat16
        self._scratch_dtype = self._product_dtype(device) if rank_count == 1 else exchanged_dtype
        limit = _CPU_ROUND if device.type == "cpu" and rank_count == 1 else _LARGE
        self._rounds = [_lay_out(batch, indices) for indices in _divide(batch, limit, rank_count)]

    def _product_dtype(self, device: torch.device) -> torch.dtype:
        return torch.bfloat16 if devices.multiplies_bfloat16(device) else self.formats.compute

    def _update_all(self, batch: Batch, scale_and_skip: ScaleAndSkip, run_pass: RunPass | None) -> list[Any]:
        assert run_pass is not None
        owners = Owners(self._orthogonalize)
        squares: dict[int, Tensor] = {}
        with torch.no_grad():
            for each in self._rounds:
                lines = self._run_round(batch.select(each.indices), each, owners, scale_and_skip, run_pass)
                squares.update(zip(each.indices, () if lines is None else lines))
        return [squares[index] for index in range(len(squares))]

    def _run_round(
        self, batch: Batch, places: _Round, owners: Owners, scale_and_skip: ScaleAndSkip, run_pass: RunPass
    ) -> Tensor | None:
        scratch = _scratch(places.size, self._scratch_dtype, batch.params[0].device)
        shapes = [weight.shape for weight in batch.params]
        directions = [*map(scratch.as_strided, shapes, places.strides, places.offsets)]
        run_pass(passes.batch_for(batch, self._before, batch.states, directions), scale_and_skip)

        settings = {group_id: _settings(batch.groups[group_id]) for group_id in set(batch.group_ids)}
        by_links: dict[tuple[Link, ...], list[Task]] = defaultdict(list)
        for index, (direction, group_id) in enumerate(zip(directions, batch.group_ids)):
            layout = batch.groups[group_id].get(LAYOUT, DEFAULT_LAYOUT)
            task = Task(direction, direction.shape, layout, settings[group_id])
            if not batch.shards or (shard := batch.shards[index]).mesh is None:
                by_links[self._replicas].append(task)
            elif (links := links_of(shard, layout)) is not None:
                # Experts that are on other ranks do not count.
                rows = len(direction) if layout.is_batch(shard.shape) else shard.shape[0]
                task = task._replace(shape=(rows, *shard.shape[1:]), cut_dims=tuple(dim for _, dim in links))
                by_links[tuple(link for link, _ in links)].append(task)
            else:
                self._orthogonalize([task._replace(tensor=(full := unfused.gather(direction, shard)))])
                direction.copy_(unfused.local_shard(full, shard))
        for shared_links, tasks in by_links.items():
            owners.share(tasks, shared_links)

        states = [state | {DIRECTION: direction} for state, direction in zip(batch.states, directions)]
        return run_pass(passes.batch_for(batch, self._after, states), scale_and_skip)

    def _orthogonalize(self, tasks: Sequence[Task]) -> None:
        """Replace each task's tensor by its direction, which includes the adjustment of the rate."""
        alike = defaultdict(list)
        for tensor, _, layout, settings, _ in tasks:
            if tensor.numel():
                for view, factor in layout.stacks(tensor, settings.adjustment):
                    alike[view.shape[1], math.prod(view.shape[2:]), factor, settings].append(view)
        for (rows, columns, factor, settings), views in alike.items():
            dtype = self._product_dtype(device := views[0].device)
            most = max((_CPU_STACK if device.type == "cpu" else _LARGE) // (rows * columns), 1)
            for members in _in_stacks_of(most, views):
                if members[0].dtype == dtype and _lie_end_to_end(members):
                    count = sum([view.shape[0] for view in members])
                    stack = members[0].as_strided((count, rows, columns), (rows * columns, columns, 1))
                    orthogonalize_stack(stack, settings.triples, settings.eps, factor)
                else:
                    stack = torch.cat([view.flatten(2) for view in members]).to(dtype).contiguous()
                    orthogonalize_stack(stack, settings.triples, settings.eps, factor)
                    pieces = stack.split_with_sizes([view.shape[0] for view in members])
                    _torch.foreach.copy_(members, [*map(Tensor.view_as, pieces, members)])


class _Settings(NamedTuple):
    """What the orthogonalization reads from a group. Groups that agree on it share their stacks."""

    triples: Any
    eps: Any
    adjustment: str | None


def _settings(group: Group) -> _Settings:
    triples = triples_for(group["ns_coefficients"], group["ns_steps"])
    return _Settings(triples, group["eps"], group["adjust_lr_fn"])


def _divide(batch: Batch, limit: int, rank_count: int) -> Iterator[list[int]]:
    """Yield the indices of each round's parameters, which all ranks have to agree on.

    Equal shapes stand together, so that they can be stacked. A round ends only when the ranks can have
    equally many tensors, and so it may pass the limit by one tensor for each rank.
    """
    shapes = [batch.full_shape(index) for index in range(len(batch.params))]
    # The parameters of one kernel are all spread over the same ranks.
    spread = batch.shards[0].spread if batch.shards else ()
    limit *= math.prod(mesh.size(mesh_dim) for mesh, mesh_dim in spread)
    indices: list[int] = []
    filled = 0
    for index in sorted(range(len(shapes)), key=lambda i: (-math.prod(shapes[i]), shapes[i])):
        size = math.prod(shapes[index])
        if indices and filled + size > limit and len(indices) % rank_count == 0:
            yield sorted(indices)
            indices, filled = [], 0
        indices.append(index)
        filled += size
    yield sorted(indices)


def _scratch(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return memory for one round. On the CPU each thread keeps that of an ordinary round.

    malloc would move it about, and planning the passes for new addresses adds half to a step on LoRA.
    """
    if device.type != "cpu" or size * dtype.itemsize > _KEPT_BYTES:
        return torch.empty(size, dtype=dtype, device=device)
    if not hasattr(_of_this_thread, "scratch"):
        _of_this_thread.scratch = torch.UntypedStorage(_KEPT_BYTES, device=device)
    return torch.empty(0, dtype=dtype, device=device).set_(_of_this_thread.scratch)


def _lay_out(batch: Batch, indices: list[int]) -> _Round:
    """Give each parameter a place in scratch memory, in its own memory order, as the fused kernels need."""
    weights = [batch.params[index] for index in indices]
    strides = [(x if memory.is_dense(x) else torch.empty_like(x, device="meta")).stride() for x in weights]
    offsets, size = [0] * len(weights), 0
    # Equal shapes lie side by side, and so are usually a stack already.
    for place in sorted(range(len(weights)), key=lambda place: weights[place].shape):
        offsets[place] = size
        size += -(-weights[place].numel() // _ALIGNMENT) * _ALIGNMENT
    return _Round(indices, strides, offsets, size)


def _in_stacks_of(most: int, views: list[Tensor]) -> Iterator[list[Tensor]]:
    """Gather views into lists that have at most this many matrices, cutting those that have more."""
    members: list[Tensor] = []
    count = 0
    for view in views:
        for piece in view.split(most) if view.shape[0] > most else [view]:
            if count + piece.shape[0] > most:
                yield members
                members, count = [], 0
            members.append(piece)
            count += piece.shape[0]
    yield members


def _lie_end_to_end(views: list[Tensor]) -> bool:
    storage, offset = views[0].untyped_storage(), views[0].storage_offset()
    for view in views:
        if not (
            view.is_contiguous() and view.storage_offset() == offset and view.untyped_storage() is storage
        ):
            return False
        offset += view.numel()
    return True
