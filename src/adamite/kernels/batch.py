"""What a step is made of: tensors, and the settings of their groups."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from adamite.maths.coefficients import Scalar
from adamite.maths.formats.slots import GRAD, PARAM, Slot, StateOptions
from adamite.maths.rule import Rule, real_shape
from adamite.maths.tracing.groups import Group

State: TypeAlias = dict[str, Any]


class Options(NamedTuple):
    """The choices that usually stay the same from step to step, and so are part of a parameter's record."""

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
        """By asking for one, or by leaving the choice open."""
        is_open = self.fused is None and self.foreach is None and not self.differentiable
        return bool(self.backend or self.fused or is_open)

    @property
    def insists_on_fused(self) -> bool:
        return bool(self.fused) and not self.paths_are_hints


class Shard(NamedTuple):
    """Where a local tensor lies in a distributed one."""

    first_element: int = 0
    # The (mesh, dimension) pairs across which the rest of it is spread.
    spread: tuple[tuple[Any, int], ...] = ()
    # The distributed tensor's.
    mesh: Any = None
    placements: Any = None
    shape: Sequence[int] = ()


WHOLE = Shard()


class Entry(NamedTuple):
    """One parameter with its gradient and its array slots."""

    param: Tensor
    grad: Tensor
    arrays: dict[str, Tensor]
    position: int = 0
    shard: Shard = WHOLE

    def stored(self) -> dict[str, Tensor]:
        return {PARAM: self.param, **self.arrays}

    def tensors(self) -> dict[str, Tensor]:
        return {PARAM: self.param, GRAD: self.grad, **self.arrays}

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Entry":
        arrays = {key: view(tensor) for key, tensor in self.arrays.items()}
        return Entry(view(self.param), view(self.grad), arrays, self.position, self.shard)


class Settings(NamedTuple):
    """All that a group says about a step. The rule reads the rest from the group itself."""

    options: Options
    group: Group

    def slots(self, param: Tensor, state: Mapping[str, Any]) -> list[Slot]:
        """All that the parameter's state should hold under these settings."""
        rule = self.options.rule
        return rule.slots(param, self.options.state, rule.own_slots(param, self.group, state))


class Safeguards(NamedTuple):
    max_grad_norm: float | None = None
    skip_nonfinite: bool = False
    # GradScaler's two values. `found_inf` is the integer 0 when it saw no gradient.
    grad_scale: Tensor | None = None
    found_inf: Tensor | int | None = None
    # An int64 on the first parameter's device. It counts the steps that `skip_nonfinite` skips.
    skipped_steps: Tensor | None = None

    # These two are methods because torch 2.10's Dynamo cannot trace a property of a named tuple.
    def need_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

    def are_on(self) -> bool:
        return self.need_norm() or self.grad_scale is not None or self.found_inf is not None


class Verdict(NamedTuple):
    """What is known only once all gradients have been seen."""

    scale: Scalar = 1.0
    skip: bool | Tensor = False


@dataclass(slots=True)
class Batch:
    """The parameters that a step updates, as parallel lists, which can be checked without a Python loop."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: Sequence[State]
    # Each parameter's index in its optimizer, which names it in errors.
    positions: Sequence[int]
    # The number of each parameter's group. The members of a group stand together.
    groups: Sequence[int]
    # By number, each group's options and the group itself. They may have more groups than the batch uses.
    options: Sequence[Options] | Mapping[int, Options]
    settings: Sequence[Group] | Mapping[int, Group]
    # The engine fills in the rest. If no parameter is distributed, `shards` and `originals` stay empty.
    shards: Sequence[Shard] = ()
    grad_addresses: Any = ()
    # The parameters as the optimizer has them, where `params` has this rank's parts.
    originals: Sequence[Tensor] = ()

    def entry(self, index: int, keys: Iterable[str]) -> Entry:
        state = self.states[index]
        arrays = {key: state[key] for key in keys}
        shard = self.shards[index] if self.shards else WHOLE
        return Entry(self.params[index], self.grads[index], arrays, self.positions[index], shard)

    def settings_of(self, index: int) -> Settings:
        return Settings(self.options[self.groups[index]], self.settings[self.groups[index]])

    def whole_shape(self, index: int) -> tuple[int, ...]:
        """A parameter's shape as its rule sees it, even if this rank has only a part of it."""
        param, shard = self.params[index], self.shards[index] if self.shards else WHOLE
        return real_shape(param.shape if shard.mesh is None else shard.shape, param.dtype)

    def select(self, indices: Sequence[int]) -> "Batch":
        if len(indices) == len(self.params):
            return self

        def pick(column: Sequence[Any]) -> Sequence[Any]:
            return column and [column[index] for index in indices]

        return Batch(
            pick(self.params),
            pick(self.grads),
            pick(self.states),
            pick(self.positions),
            pick(self.groups),
            self.options,
            self.settings,
            pick(self.shards),
            pick(self.grad_addresses),
            pick(self.originals),
        )


class ParameterError(RuntimeError):
    """A fault in one parameter's tensors. An optimizer re-raises it under the parameter's name."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(position, problem)
        self.position, self.problem = position, problem

    def __str__(self) -> str:
        return f"parameter {self.position}: {self.problem}"
