"""What a step is made of: tensors, and the settings of their groups."""

from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from adamite.maths.coefficients import Clock, Coefficients, Hyperparameters, Scalar
from adamite.maths.slots import StateOptions
from adamite.maths.storage import PARAM, Formats

State: TypeAlias = dict[str, Any]


class Options(NamedTuple):
    """The choices that usually stay the same from step to step, and so can shape a plan."""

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
    # A row listed twice in a sparse gradient gets one update with the "sum" or "mean", or "each" in turn.
    duplicates: str = "sum"
    # Whether a hyperparameter other than `lr` is a tensor, and whether any is a tensor on an accelerator.
    has_tensor_settings: bool = False
    has_device_settings: bool = False
    # Whether `Settings.own_update` is given.
    has_own_update: bool = False
    # Whether `foreach` and `fused` were written for torch's class, and so are no reason to refuse a step.
    paths_are_hints: bool = False

    @property
    def wants_fused_kernel(self) -> bool:
        """By asking for one, or by leaving the choice open."""
        is_open = (
            self.fused is None and self.foreach is None and not (self.differentiable or self.has_own_update)
        )
        return bool(self.backend or self.fused or is_open)

    @property
    def insists_on_fused(self) -> bool:
        return bool(self.fused) and not self.paths_are_hints


class Shard(NamedTuple):
    """Where a local tensor lies in a distributed one."""

    first_element: int = 0
    # The (mesh, dimension) pairs across which the rest of it is spread.
    spread: tuple[tuple[Any, int], ...] = ()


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
        return {PARAM: self.param, "grad": self.grad, **self.arrays}

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Entry":
        arrays = {key: view(tensor) for key, tensor in self.arrays.items()}
        return Entry(view(self.param), view(self.grad), arrays, self.position, self.shard)


class Tick(NamedTuple):
    """A clock after the coming update, and that update's coefficients."""

    clock: Clock
    k: Coefficients


@dataclass(eq=False)
class Ticks:
    """The ticks of a batch. Parameter `i` takes `distinct[rows[i]]`.

    On the host a tick holds floats, and serves the parameters of a group that have made as many steps.
    On the device it holds float64 tensors, with an element for each parameter that takes it.
    """

    distinct: Sequence[Tick]
    rows: Sequence[int]
    on_device: bool = False
    # A compiled kernel reads ticks on the host as `tables.host_coefficients`. `distinct` may then be empty:
    # with many groups, so many live tuples would keep the garbage collector busy.
    table: Any = None


class Settings(NamedTuple):
    """All that a group says about a step. `engine.settings` makes one from what a user wrote."""

    options: Options
    hyper: Hyperparameters
    # Whether any hyperparameter is a tensor. The others are floats.
    has_tensors: bool = False
    # Called in place of the rule, for each parameter in turn.
    own_update: Callable[[Entry, Formats, Tick], None] | None = None


class AlikeSettings(Mapping[int, Settings]):
    """Groups of floats that differ only in their `RATES`, as with a rate for each layer.

    Code that knows this class can treat them all at once. With a group for each tensor, making their settings
    one by one would take half of the host's time for a GPU step.
    """

    RATES = ("lr", "weight_decay")

    def __init__(self, sample: Settings, rates: dict[int, tuple[float, ...]]) -> None:
        self.sample, self.rates = sample, rates

    def __getitem__(self, group: int) -> Settings:
        lr, weight_decay = self.rates[group]
        return Settings(self.sample.options, self.sample.hyper._replace(lr=lr, weight_decay=weight_decay))

    def __iter__(self) -> Iterator[int]:
        return iter(self.rates)

    def __len__(self) -> int:
        return len(self.rates)

    def columns(self) -> dict[str, "array[float]"]:
        return {name: array("d", column) for name, column in zip(self.RATES, zip(*self.rates.values()))}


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


@dataclass
class Batch:
    """The parameters that a step updates, as parallel lists, which can be checked without a Python loop."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: Sequence[State]
    # Each parameter's index in its optimizer, which names it in errors.
    positions: Sequence[int]
    # Each parameter's group. The members of a group stand together, and `settings` has just these groups.
    groups: Sequence[int]
    settings: Mapping[int, Settings]
    # The engine fills in these two. `shards` stays empty if no parameter is distributed.
    shards: Sequence[Shard] = ()
    grad_addresses: Sequence[int] = ()

    def entry(self, index: int, keys: Iterable[str]) -> Entry:
        state = self.states[index]
        arrays = {key: state[key] for key in keys}
        shard = self.shards[index] if self.shards else WHOLE
        return Entry(self.params[index], self.grads[index], arrays, self.positions[index], shard)

    def entries(self, formats: Formats) -> list[Entry]:
        keys = [key for key, _ in formats.state]
        return [self.entry(index, keys) for index in range(len(self.params))]

    def settings_of(self, index: int) -> Settings:
        return self.settings[self.groups[index]]

    def settings_apart_from_rates(self) -> Iterable[Settings]:
        """Each group's, or one that stands for all."""
        return [self.settings.sample] if isinstance(self.settings, AlikeSettings) else self.settings.values()

    def select(self, indices: Sequence[int]) -> "Batch":
        if len(indices) == len(self.params):
            return self

        def pick(column: Sequence[Any]) -> Sequence[Any]:
            return column and [column[index] for index in indices]

        groups = pick(self.groups)
        return Batch(
            pick(self.params),
            pick(self.grads),
            pick(self.states),
            pick(self.positions),
            groups,
            self._settings_for(dict.fromkeys(groups)),
            pick(self.shards),
            pick(self.grad_addresses),
        )

    def _settings_for(self, groups: Collection[int]) -> Mapping[int, Settings]:
        if len(groups) > 1 and isinstance(self.settings, AlikeSettings):
            rates = self.settings.rates
            return AlikeSettings(self.settings.sample, {group: rates[group] for group in groups})
        return {group: self.settings[group] for group in groups}

    def by_group(self) -> list["Batch"]:
        members: dict[int, list[int]] = {}
        for index, group in enumerate(self.groups):
            members.setdefault(group, []).append(index)
        return [self.select(indices) for indices in members.values()]


class ParameterError(RuntimeError):
    """A fault in one parameter's tensors. An optimizer re-raises it under the parameter's name."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(position, problem)
        self.position, self.problem = position, problem

    def __str__(self) -> str:
        return f"parameter {self.position}: {self.problem}"
