"""`Plan`: the Params that step together, shared out among kernels."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress
from operator import attrgetter

from torch import Tensor

from adamite.engine import routing
from adamite.engine.guard import Guard
from adamite.engine.overlaps import Overlaps
from adamite.kernels import offload
from adamite.kernels.batch import Batch, ParameterError
from adamite.kernels.kernel import Kernel, Scalars
from adamite.kernels.param import Param
from adamite.kernels.unfused import Unfused


@dataclass(slots=True)
class Job:
    """One kernel's part of one step. It has passed every check, and nothing has been written yet."""

    kernel: Kernel
    batch: Batch
    scalars: Scalars
    # The indices in `batch` of the parameters that have both an EMA and a sparse gradient.
    sparse_with_ema: Sequence[int]
    # What the kernel has measured for `track_norms`, once it has run.
    squares: Tensor | None = None


class Plan:
    """The parameters that have a gradient, with one guard for all of them and a kernel for each kind.

    Everything slow is in the Params, so a plan costs much less than a step. A loop in which other parameters
    have gradients on every step simply gets a new plan each time.

    Attributes:
        signature: All that has to stay equal, besides the tensors, for the plan to be used again.
        overlaps: The parameters that share memory. The last jobs are theirs, one each.
        packed: The indices of the parameters that have packed moments.
        tracks_norms: Whether any parameter has `track_norms`.
        calls_user_code: Whether a user's rule will be called as it is written, and so may raise.
    """

    def __init__(self, params: Sequence[Param], batch: Batch, signature: object) -> None:
        self.checked_params, self.signature, self.guard = params, signature, Guard(params)
        self.overlaps = Overlaps(params, batch.grad_addresses)
        for index in self.overlaps.indices:
            if offload.applies(batch.params[index], params[index].options):
                raise ParameterError(
                    batch.positions[index], routing.offload_problem(routing.for_overlapping(params[index]))
                )
        self._kernels = [self._build_kernel(indices, batch) for indices in self._share_out(batch)]
        self.packed = [*compress(range(len(params)), map(attrgetter("is_packed"), params))]
        self.tracks_norms = any(kernel.formats.track_norms for kernel, _, _ in self._kernels)
        self.calls_user_code = any(kernel.program.calls_user_code for kernel, _, _ in self._kernels)

    def jobs(self, batch: Batch, only: slice | None = None) -> list[Job] | None:
        """Read the groups, compute each kernel's scalars, and let it check all that could still fail.

        Args:
            batch: The step's batch or, with `only`, the part of it that belongs to that kernel.
            only: Selects a single kernel.

        Returns:
            A job for each kernel, or None if a program no longer fits its group or the values that it has
            captured, so that the rule has to be traced again.
        """
        jobs = []
        for kernel, indices, sparse_with_ema in self._kernels if only is None else self._kernels[only]:
            part, program = batch.select(indices), kernel.program
            numbers = []
            for group_id in kernel.group_ids:
                if (of_group := program.read_numbers(batch.groups[group_id])) is None:
                    return None
                numbers.append(of_group)
            if not program.captured_are_unchanged():
                return None
            scalars = kernel.scalars(part, numbers)
            kernel.check(part, scalars)
            jobs.append(Job(kernel, part, scalars, sparse_with_ema))
        return jobs

    def _share_out(self, batch: Batch) -> list[Sequence[int]]:
        """List the indices of each kernel's parameters. Which groups they are in makes no difference."""
        keys: list[Hashable] = [*map(attrgetter("kernel_key"), self.checked_params)]
        if (
            batch.shards
        ):  # A kernel adds up its parameters' norms, so they must be sharded over the same ranks.
            keys = [(key, shard.spread) for key, shard in zip(keys, batch.shards)]
        overlapping = self.overlaps.indices
        if keys and not overlapping and keys.count(keys[0]) == len(keys):
            return [range(len(keys))]
        by_key = defaultdict(list)
        for index, key in enumerate(keys):
            if index not in overlapping:
                by_key[key].append(index)
        # A rule that is called as it is written may raise, which leaves less to undo if it runs first.
        together = sorted(
            by_key.values(),
            key=lambda indices: not issubclass(self.checked_params[indices[0]].kernel, Unfused),
        )
        return [*together, *([index] for index in sorted(overlapping))]

    def _build_kernel(self, indices: Sequence[int], batch: Batch) -> tuple[Kernel, Sequence[int], list[int]]:
        part = batch.select(indices)
        params = self.checked_params if part is batch else [self.checked_params[index] for index in indices]
        kernel = params[0].kernel
        if indices[0] in self.overlaps.indices and not kernel.is_sequential:
            kernel = routing.for_overlapping(params[0]).kernel
        sparse = compress(range(len(params)), map(attrgetter("has_sparse_grad"), params))
        return kernel(params, part), indices, [index for index in sparse if params[index].options.state.ema]
