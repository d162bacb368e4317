"""`Kernel`: the interface that every way of updating parameters has."""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor

from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.param import Param
from adamite.kernels.safeguards import Safeguards, ScaleAndSkip
from adamite.maths.coefficients import widest_float
from adamite.maths.tracing.groups import GroupNumbers

# Plans and runs a batch, and returns what a kernel's `run` does.
RunPass: TypeAlias = Callable[[Batch, ScaleAndSkip], Tensor | None]


class Kernel(ABC):
    """Updates the same parameters on every step. They all have one program and one device.

    The engine asks the class whether it supports a parameter (`obstacle`), and builds an instance for all
    that can be updated together. Each step then calls `scalars`, `check`, `sums` if the program has any, and
    `run`.

    A kernel is kept between steps, so it must hold on to none of its tensors. It is built anew whenever other
    parameters have gradients, so building it must be quick.

    Attributes:
        stages: How many times `sums` has to be called before `run`.
        group_ids: The groups that its parameters are in.
        group_places: For each parameter, the place of its group in `group_ids`.
        sizes: The number of elements of each full tensor, if the program needs it.
        counter_cells: For each counter, the cells of all parameters. It is None if some have no address.
    """

    # The name of its path, which `explain` shows.
    name: ClassVar[str]
    # Whether it updates one parameter after another, and so can take parameters that share memory.
    is_sequential: ClassVar[bool] = False
    # Whether the host always reads its counters, even if that means waiting for a device.
    reads_counters: ClassVar[bool] = False
    # Whether it is given addresses in place of tensors.
    takes_addresses: ClassVar[bool] = False
    # Whether the engine calls `run_with_passes` in place of `run`.
    makes_passes: ClassVar[bool] = False

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        """Say why this kernel does not support these tensors, or return None if it does."""
        return None

    @classmethod
    def sharing_key(cls, param: Param, tensors: ParamTensors) -> Hashable | None:
        """Return what parameters must have in common to share an instance, or None if this one cannot."""
        return param.formats

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        first, count = params[0], len(params)
        self.program, self.formats = first.program, first.formats
        self.counters_stay_on_device = first.counters_stay_on_device
        self.stages = self.program.stage_count
        self.group_ids = [*dict.fromkeys(batch.group_ids)]
        if len(self.group_ids) == 1:
            self.group_places = array("q", bytes(8 * count))
        else:
            place_of = dict(zip(self.group_ids, range(count)))
            self.group_places = array("q", map(place_of.__getitem__, batch.group_ids))
        self.sizes = (
            [math.prod(batch.full_shape(i)) for i in range(count)] if self.program.is_per_tensor else []
        )
        cells: list[Any] = [param.counter_cells for param in params]
        self.counter_cells: Sequence[Sequence[Any]] | None = None if None in cells else [*zip(*cells)]

    def tensors_of(self, batch: Batch, index: int) -> ParamTensors:
        return batch.tensors_of(index, [key for key, _ in self.formats.state])

    def scalars(self, batch: Batch, numbers: list[GroupNumbers]) -> "Scalars":
        """Make the scalars of the coming step, given the numbers of each group in `group_ids`."""
        return Scalars(self, batch, numbers)

    def check(self, batch: Batch, scalars: Any) -> None:  # noqa: B027
        """Do everything that can fail, such as compiling, and write nothing."""

    def sums(self, batch: Batch, scalars: Any, stage: int, scale_and_skip: ScaleAndSkip) -> Tensor:
        """Compute this rank's part of one stage's sums, as a matrix with a line for each parameter."""
        raise NotImplementedError

    @abstractmethod
    def run(self, batch: Batch, scalars: Any, scale_and_skip: ScaleAndSkip) -> Tensor | None:
        """Update the parameters and their state. With `track_norms`, return the `Squares` of each.

        `scalars` has advanced the counters by now. If those are on the host, a skipped step never runs.
        """

    def run_with_passes(self, batch: Batch, scale_and_skip: ScaleAndSkip, run_pass: RunPass) -> Tensor | None:
        """Do what `run` does, but leave the elementwise work to other kernels. See `passes.py`."""
        raise NotImplementedError

    def gradient_norm(self, batch: Batch) -> Tensor | None:
        """Return the L2 norm of all the gradients together, or None to leave that to tensor ops."""
        return None

    def can_apply(self, safeguards: Safeguards) -> bool:
        """Tell whether `run` can compute the norm, the scale and the skip itself, given all the gradients."""
        return False


class Scalars:
    """The per-step numbers of a kernel's parameters, such as each one's bias-corrected step size.

    This base class holds only the groups' numbers, for a kernel that advances its own counters and computes
    the rest itself. `scalars.py` has the two subclasses that compute them for a kernel.
    """

    on_device = True
    # The sums that are known so far, with a line for each parameter. A kernel may write into it directly.
    sums: Tensor | None = None

    def __init__(self, kernel: Kernel, batch: Batch, numbers: list[GroupNumbers]) -> None:
        self.program, self.numbers = kernel.program, numbers
        if self.program.stage_count:
            device, shape = batch.params[0].device, (len(batch.params), self.program.body.sum_count)
            self.sums = torch.ones(shape, dtype=widest_float(device), device=device)

    def add_sums(self, stage: int, sums: Tensor) -> None:
        assert self.sums is not None
        columns = self.program.body.sums_in(stage)
        self.sums[:, columns.start : columns.stop] = sums

    def advance(self, skip: bool | Tensor) -> None:
        """Write the new counters. Scalars on the host are never asked to for a step that is skipped."""
