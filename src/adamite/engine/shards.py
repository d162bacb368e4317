"""DTensors. Every kernel works on this rank's shards, and sums are completed across the ranks here."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from adamite.kernels.batch import UNSHARDED, Batch, ParameterError, Shard, State
from adamite.maths.formats.slots import Shape
from adamite.maths.tracing.program import Program


def is_distributed(tensor: object) -> bool:
    # This avoids importing DTensor's module, which takes most of a second. No DTensor can exist unless it has
    # been imported already.
    return type(tensor).__name__ == "DTensor" and "torch.distributed.tensor" in sys.modules


def localize(batch: Batch) -> Batch:
    """Replace each DTensor in the batch by this rank's shard."""
    if not any(map(is_distributed, batch.params)):
        return batch
    params, grads, states = list(batch.params), list(batch.grads), list(batch.states)
    shards = [UNSHARDED] * len(params)
    param: Any
    for index, (param, position) in enumerate(zip(batch.params, batch.positions)):
        if is_distributed(param):
            with torch.set_grad_enabled(batch.options_of(index).differentiable):
                grads[index] = _local_grad(param, grads[index], position)
                params[index], shards[index] = param.to_local(), shard_of(param)
            try:
                states[index] = local_state(batch, index)
            except ParameterError:
                # An empty state makes the parameter stale, so that the real one is repaired or refused.
                states[index] = {}
    return Batch(
        params, grads, states, batch.positions, batch.group_ids, batch.options, batch.groups, shards, batch
    )


def _local_grad(param: Any, grad: Any, position: int) -> Tensor:
    placements = param.placements
    if any(placement.is_partial() for placement in placements):
        raise ParameterError(position, f"a DTensor with placements {placements} cannot be optimized")
    _check_mesh("grad", grad, param, position)
    return local(grad if grad.placements == placements else grad.redistribute(placements=placements))


def local_state(batch: Batch, index: int) -> State:
    """Return this rank's part of one parameter's state, from a batch that still has its DTensors."""
    param, state, options = batch.params[index], batch.states[index], batch.options_of(index)
    if not (is_distributed(param) and state):
        return state
    # Under Dynamo the state has only what the step uses, and no rule can be asked for its slots.
    if torch.compiler.is_compiling():
        return {key: local(value) for key, value in state.items()}
    local_entries = {}
    with torch.set_grad_enabled(options.differentiable):
        for key, shape, *_ in options.slots(param, batch.group_of(index), state):
            if key in state:
                is_replicated = shape in (Shape.SCALAR, Shape.OTHER)
                local_entries[key] = (
                    state[key]
                    if is_replicated
                    else _local_array(key, state[key], param, batch.positions[index])
                )
    return local_entries


def _local_array(key: str, array: Any, param: Any, position: int) -> Tensor:
    _check_mesh(key, array, param, position)
    if array.placements != param.placements:
        problem = f"its {key} has placements {array.placements}, but the parameter has {param.placements}"
        raise ParameterError(position, problem)
    return local(array)


def _check_mesh(key: str, tensor: Any, param: Any, position: int) -> None:
    if not is_distributed(tensor) or tensor.device_mesh != param.device_mesh:
        raise ParameterError(position, f"its {key} is not a DTensor on the parameter's mesh")


def distributed_arrays(batch: Batch) -> list[Tensor]:
    """List the DTensors that a step writes. Each has a version counter apart from its local shard's."""
    arrays = (value for state in batch.states for value in state.values())
    return list(filter(is_distributed, (*batch.params, *arrays)))


def shard_of(param: Any) -> Shard:
    """Locate this rank's shard in the full tensor.

    Stochastic rounding is seeded by an element's flat index. If the tensor is cut along its first axis, as by
    FSDP2, each element keeps the index that it has in the full tensor.
    """
    mesh = param.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:  # This rank holds none of it.
        return UNSHARDED
    first_element, spread = 0, []
    for mesh_dim, placement in enumerate(param.placements):
        if not placement.is_replicate():
            rows = -(-param.shape[placement.dim] // mesh.size(mesh_dim))
            first_element += coordinate[mesh_dim] * rows * math.prod(param.shape[placement.dim + 1 :])
            spread.append((mesh, mesh_dim))
    return Shard(first_element, tuple(spread), mesh, param.placements, param.shape)


def across(
    spread: tuple[tuple[Any, int], ...], value: Tensor, combine: Callable[[list[Tensor]], Tensor]
) -> Tensor:
    """Combine the values of all ranks in `spread`. Each of them gets the same result, to the bit."""
    for mesh, mesh_dim in spread:
        # Shards that FSDP2 has offloaded are on the CPU, for which the mesh may have no backend.
        own = value.to(mesh.device_type)
        gathered = [torch.empty_like(own) for _ in range(mesh.size(mesh_dim))]
        torch.distributed.all_gather(gathered, own, group=mesh.get_group(mesh_dim))
        value = combine(gathered).to(value.device)
    return value


def add_across_ranks(parts: Sequence[tuple[Sequence[int], Sequence[Shard], Tensor]]) -> None:
    """Add the other ranks' sums in place. Each part has some parameters' positions, shards and lines of sums.

    Each mesh takes one collective call. Ranks may route a parameter differently, so they go by position.
    """
    sharded = [
        (position, shard.spread, sums[index])
        for positions, shards, sums in parts
        for index, (position, shard) in enumerate(zip(positions, shards))
        if shard.spread
    ]
    by_spread: dict[Any, list[Tensor]] = defaultdict(list)
    for _, spread, line in sorted(sharded, key=itemgetter(0)):
        by_spread[spread].append(line)
    for spread, lines in by_spread.items():
        joined = torch.cat([line.to(lines[0]) for line in lines])
        totals = across(spread, joined, lambda of_each_rank: sum(of_each_rank[1:], of_each_rank[0]))
        for line, total in zip(lines, totals.split([len(line) for line in lines])):
            line.copy_(total)


def check_that_ranks_agree(programs: Sequence[Program], batch: Batch) -> None:
    """Refuse a user's rule that only some ranks can fuse.

    An unfused rule gathers each tensor and a fused one does not, so such ranks would deadlock.
    """
    indices = [index for index, program in enumerate(programs) if program.has_user_code]
    obstacles, part = [programs[index].obstacle for index in indices], batch.select(indices)
    votes = torch.tensor([[not x, bool(x)] for x in obstacles], dtype=torch.int32, device="cpu")
    add_across_ranks([(part.positions, part.shards, votes)])
    for position, obstacle, counts in zip(part.positions, obstacles, votes.tolist()):
        if all(counts):
            raise ParameterError(
                position,
                f"the rule can be fused on some ranks only (here {obstacle or 'it can'}). To do something on "
                "one rank, call torch.distributed.get_rank() inside the rule",
            )


def distribute_like(param: Any, full: Tensor) -> Tensor:
    """Shard a tensor that every rank holds in full as `param` is sharded, if that is a DTensor."""
    if not is_distributed(param):
        return full
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full, param.device_mesh, param.placements, src_data_rank=None)


def local(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return part


def reshard(model: Module) -> None:
    """Make FSDP2 drop the whole copies that it keeps between passes, and show its sharded parameters."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for module in model.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
