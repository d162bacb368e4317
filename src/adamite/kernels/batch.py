"""The input of one step: parameters, gradients and state as flat lists, with their groups' settings."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from adamite.maths.formats.slots import GRAD, PARAM, Slot, StateOptions
from adamite.maths.plain_call import real_shape
from adamite.maths.rule import Rule
from adamite.maths.tracing.groups import Group

State: TypeAlias = dict[str, Any]


class Options(NamedTuple):
    """The settings of a group that decide how its state is stored and which kernel updates it.

    They rarely change, so a `Param` stays valid for as long as they are equal. Numbers such as `lr` are not
    options: a program reads those from the group on every step.
    """

    rule: Rule
    state: StateOptions
    foreach: bool | None = None
    fused: bool | None = None
    capturable: bool = False
    differentiable: bool = False
    backend: str | None = None
    # Whether there is a `max_grad_norm`. Its value may change on every step.
    clips: bool = False
    skip_nonfinite: bool = False
    offload_state: bool = False
    track_norms: bool = False
    # A row listed twice in a sparse gradient gets one update with the "sum" or "mean", or "each" in turn.
    duplicates: str = "sum"
    # Whether `foreach` and `fused` were written for torch's class, and so are no reason to refuse a step.
    paths_are_hints: bool = False

    @property
    def wants_fused_kernel(self) -> bool:
        """Whether the user has asked for a fused kernel, or has left the choice open."""
        is_open = self.fused is None and self.foreach is None and not self.differentiable
        return bool(self.backend or self.fused or is_open)

    @property
    def insists_on_fused(self) -> bool:
        return bool(self.fused) and not self.paths_are_hints

    def slots(self, param: Tensor, group: Group, state: Mapping[str, Any]) -> list[Slot]:
        """List every entry that the parameter's state should hold under these options."""
        return self.rule.slots(param, self.state, self.rule.first_state.slots_in(param, group, state))


class Shard(NamedTuple):
    """Where this rank's part of a DTensor lies in the full tensor."""

    first_element: int = 0
    # The (mesh, dimension) pairs across which the rest of the tensor is spread.
    spread: tuple[tuple[Any, int], ...] = ()
    # The mesh, placements and full shape of the DTensor.
    mesh: Any = None
    placements: Any = None
    shape: Sequence[int] = ()


UNSHARDED = Shard()


class ParamTensors(NamedTuple):
    """One parameter with its gradient and the arrays of its state, or the same piece of each."""

    param: Tensor
    grad: Tensor
    arrays: dict[str, Tensor]
    position: int = 0
    shard: Shard = UNSHARDED
    # The state's entries that are neither arrays nor counters. They are given only for routing.
    others: Sequence[Tensor] = ()

    def stored(self) -> dict[str, Tensor]:
        """Return the tensors that a step writes, by key."""
        return {PARAM: self.param, **self.arrays}

    def by_key(self) -> dict[str, Tensor]:
        return {PARAM: self.param, GRAD: self.grad, **self.arrays}

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "ParamTensors":
        arrays = {key: view(tensor) for key, tensor in self.arrays.items()}
        return ParamTensors(view(self.param), view(self.grad), arrays, self.position, self.shard)


@dataclass(slots=True)
class Batch:
    """The parameters that one step updates. Its lists are parallel, so loops that run in C can check them."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: list[State]
    # Each parameter's index in its optimizer, counted through all groups.
    positions: Sequence[int]
    # The index of each parameter's group. The parameters of a group stand together.
    group_ids: Sequence[int]
    # The options and the group for each such index. They may have more groups than the batch uses.
    options: Sequence[Options] | Mapping[int, Options]
    groups: Sequence[Group] | Mapping[int, Group]
    # If any parameter is a DTensor, the engine puts this rank's shards in the lists above. It then notes
    # where each of them lies, and keeps the batch that it was given.
    shards: Sequence[Shard] = ()
    distributed: "Batch | None" = None
    # The engine fills these in. Zero stands for a gradient without memory of its own.
    grad_addresses: Any = ()

    def tensors_of(self, index: int, keys: Iterable[str]) -> ParamTensors:
        state = self.states[index]
        arrays = {key: state[key] for key in keys}
        shard = self.shards[index] if self.shards else UNSHARDED
        return ParamTensors(self.params[index], self.grads[index], arrays, self.positions[index], shard)

    def options_of(self, index: int) -> Options:
        return self.options[self.group_ids[index]]

    def group_of(self, index: int) -> Group:
        return self.groups[self.group_ids[index]]

    def full_shape(self, index: int) -> tuple[int, ...]:
        """Return a parameter's shape as its rule sees it, even if this rank has only a part of it."""
        param, shard = self.params[index], self.shards[index] if self.shards else UNSHARDED
        return real_shape(param.shape if shard.mesh is None else shard.shape, param.dtype)

    def select(self, indices: Sequence[int]) -> "Batch":
        if len(indices) == len(self.params):
            return self

        def pick(column: Sequence[Any]) -> Any:
            return column and [column[index] for index in indices]

        return Batch(
            pick(self.params),
            pick(self.grads),
            pick(self.states),
            pick(self.positions),
            pick(self.group_ids),
            self.options,
            self.groups,
            pick(self.shards),
            self.distributed and self.distributed.select(indices),
            pick(self.grad_addresses),
        )


class ParameterError(RuntimeError):
    """A fault in one parameter's tensors. An optimizer raises it again under the parameter's name."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(position, problem)
        self.position, self.problem = position, problem

    def __str__(self) -> str:
        return f"parameter {self.position}: {self.problem}"
