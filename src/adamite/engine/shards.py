"""DTensors. Every path works on the local shards."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from adamite.kernels.batch import WHOLE, Batch, ParameterError, Settings, Shard, State
from adamite.maths.formats.slots import Shape


def is_distributed(tensor: object) -> bool:
    # This avoids importing DTensor's module, which takes most of a second. No DTensor can exist unless it has
    # been imported already.
    return type(tensor).__name__ == "DTensor" and "torch.distributed.tensor" in sys.modules


def localize(batch: Batch) -> Batch:
    """The batch with each DTensor replaced by this rank's shard.

    A state that does not fit its parameter is left empty.
    """
    if not any(map(is_distributed, batch.params)):
        return batch
    params, grads, states = list(batch.params), list(batch.grads), list(batch.states)
    shards = [WHOLE] * len(params)
    param: Any
    for index, (param, position) in enumerate(zip(batch.params, batch.positions)):
        if is_distributed(param):
            settings = batch.settings_of(index)
            with torch.set_grad_enabled(settings.options.differentiable):
                grads[index] = _local_grad(param, grads[index], position)
                params[index], shards[index] = param.to_local(), _locate(param)
            try:
                states[index] = local_state(param, states[index], settings, position)
            except ParameterError:
                # An empty state makes the engine repair the real one, or report what is wrong with it.
                states[index] = {}
    unchanged = batch.positions, batch.groups, batch.options, batch.settings
    return Batch(params, grads, states, *unchanged, shards, originals=batch.params)


def _local_grad(param: Any, grad: Any, position: int) -> Tensor:
    placements = param.placements
    if any(placement.is_partial() for placement in placements):
        raise ParameterError(position, f"a DTensor with placements {placements} cannot be optimized")
    _check_mesh("grad", grad, param, position)
    return local(grad if grad.placements == placements else grad.redistribute(placements=placements))


def local_state(param: Any, state: State, settings: Settings, position: int) -> State:
    if not (is_distributed(param) and state):
        return state
    # Under Dynamo the state has only what the step uses, and no rule can be asked for its slots.
    if torch.compiler.is_compiling():
        return {key: local(value) for key, value in state.items()}
    found = {}
    with torch.set_grad_enabled(settings.options.differentiable):
        for key, shape, *_ in settings.slots(param, state):
            if key in state:
                is_whole = shape in (Shape.SCALAR, Shape.OTHER)
                found[key] = state[key] if is_whole else _local_array(key, state[key], param, position)
    return found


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
    """The DTensors that a step writes. Each has a version counter apart from its local shard's."""
    arrays = (value for state in batch.states for value in state.values())
    return list(filter(is_distributed, (*batch.params, *arrays)))


def _locate(param: Any) -> Shard:
    """Numbers elements as the whole tensor does when it is cut along its first axis, as FSDP2 cuts it."""
    mesh = param.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:  # This rank holds none of it.
        return WHOLE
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
    """The values of all ranks in `spread` combined, the same to the bit on each of them."""
    for mesh, mesh_dim in spread:
        # Shards that FSDP2 has offloaded are on the CPU, for which the mesh may have no backend.
        own = value.to(mesh.device_type)
        gathered = [torch.empty_like(own) for _ in range(mesh.size(mesh_dim))]
        torch.distributed.all_gather(gathered, own, group=mesh.get_group(mesh_dim))
        value = combine(gathered).to(value.device)
    return value


def distribute_like(param: Any, whole: Tensor) -> Tensor:
    """This rank's part of a tensor that every rank holds in full. For an ordinary parameter, all of it."""
    if not is_distributed(param):
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)


def local(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_distributed(tensor) else tensor
    return part
