"""The unfused path: a rule's `update_rule` is called as it is written, on full tensors.

It serves rules that cannot be traced, `differentiable=True`, and steps that Dynamo traces itself.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from adamite.kernels import memory, passes, sparse
from adamite.kernels.batch import UNSHARDED, Batch, ParamTensors, Shard
from adamite.kernels.devices import scalar_for
from adamite.kernels.kernel import Kernel, RunPass, Scalars
from adamite.kernels.param import Param
from adamite.kernels.safeguards import NO_SCALE_OR_SKIP, ScaleAndSkip
from adamite.kernels.tensor_ops import load_store
from adamite.maths.coefficients import widest_float
from adamite.maths.formats.dtypes import as_real
from adamite.maths.formats.slots import PARAM, STEP
from adamite.maths.formats.storage import Formats
from adamite.maths.plain_call import CheckedState, Weight, read_only
from adamite.maths.tracing.first_state import preserve_rng_state
from adamite.maths.tracing.groups import CHECKED_KEYS, SettingKind, checked_number, numbers_in, setting_kind
from adamite.maths.tracing.program import CommonScalars, common_scalars
from adamite.maths.tracing.purity import is_built_in


class Unfused(Kernel):
    """The kernel that calls the rule once for each parameter. The rule computes its own scalars and sums."""

    name = "whole tensors"
    is_sequential = makes_passes = True
    # Completes "its rule ..." in `explain`, for a subclass that a rule names as its own kernel.
    why_unfused = "has an update of its own"

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        super().__init__(params, batch)
        self.stages = 0
        # Whether a step has got through all parameters. A step that the host skips does not call the rule.
        self.has_called_rule = False
        self._extra_keys = *self.program.counters[1:], *params[0].other_keys

    def check(self, batch: Batch, scalars: Scalars) -> None:
        for group in map(batch.groups.__getitem__, self.group_ids):
            for key in group.keys() & CHECKED_KEYS:
                for name, value, kind in numbers_in(key, group[key], setting_kind(group[key])):
                    if kind is SettingKind.NUMBER:
                        checked_number(name, value)
        for index in range(len(batch.params)):
            sparse.check_gradient(batch, index, self.formats)

    def run(self, batch: Batch, scalars: Scalars, scale_and_skip: ScaleAndSkip) -> Tensor | None:
        return self.run_with_passes(batch, scale_and_skip, None)

    def run_with_passes(
        self, batch: Batch, scale_and_skip: ScaleAndSkip, run_pass: RunPass | None
    ) -> Tensor | None:
        if not self.counters_stay_on_device:
            if scale_and_skip.skip:
                return None
            scale_and_skip = scale_and_skip._replace(skip=False)
        squares = self._update_all(batch, scale_and_skip, run_pass)
        self.has_called_rule = True
        return torch.stack(squares) if self.formats.track_norms else None

    def _update_all(self, batch: Batch, scale_and_skip: ScaleAndSkip, run_pass: RunPass | None) -> list[Any]:
        """Update the parameters, and list their `Squares`. A rule's own kernel overrides this."""
        formats, has_mistake = self.formats, self.program.has_mistake
        return [
            update(batch, index, formats, self._extra_keys, scale_and_skip, has_mistake, run_pass)
            for index in range(len(batch.params))
        ]


def update(
    batch: Batch,
    index: int,
    formats: Formats,
    extra_keys: Sequence[str],
    scale_and_skip: ScaleAndSkip,
    has_mistake: bool = False,
    run_pass: RunPass | None = None,
) -> Tensor | None:
    """Call the rule on one parameter and store the results. With `track_norms`, return its `Squares`.

    `extra_keys` name the rule's entries that are neither arrays nor `step`. The host does not read a tensor
    in `scale_and_skip`. A rule that `has_mistake` may raise half way through, so it is given copies.
    """
    options, state = batch.options_of(index), batch.states[index]
    copy = partial(load_store.copy_unless, scale_and_skip.skip)
    with torch.set_grad_enabled(options.differentiable):
        on_copies = (
            has_mistake or is_compiling() or options.differentiable or scale_and_skip.skip is not False
        )
        on_copies = on_copies or not (
            load_store.can_update_in_place(formats) and memory.span(batch.params[index])
        )
        tensors, scalars, results = _call_rule(batch, index, formats, extra_keys, scale_and_skip, on_copies)
        step = results.pop(STEP.key)
        for key in extra_keys:
            copy(state[key], results.pop(key))
        if run_pass is not None and passes.pays_for_storing(tensors.param, formats, options):
            squares = run_pass(passes.storing(batch.select([index]), formats, results), scale_and_skip)
            return None if squares is None else squares[0]
        if STEP.key in state:
            copy(state[STEP.key], step)
        # Stochastic rounding works in place, and a rule may have returned a tensor that it still uses.
        variables = {
            key: result.to(formats.compute, copy=len(formats.stochastic) > 0)
            for key, result in results.items()
        }
        grad = as_real(tensors.grad).to(formats.compute)
        return load_store.store_unless(scale_and_skip.skip, tensors, formats, scalars, variables, grad)


def raise_mistake(batch: Batch, index: int, formats: Formats, extra_keys: Sequence[str]) -> None:
    """Call a rule whose trace has raised, on copies, so that the error comes from the user's own line."""
    # A sharded tensor would have to be gathered, and the other ranks may not be making this call.
    if not (batch.shards and batch.shards[index].spread):
        with preserve_rng_state(batch.params[index].device), torch.no_grad():
            _call_rule(batch, index, formats, extra_keys, NO_SCALE_OR_SKIP, on_copies=True)


def _call_rule(
    batch: Batch,
    index: int,
    formats: Formats,
    extra_keys: Sequence[str],
    scale_and_skip: ScaleAndSkip,
    on_copies: bool,
) -> tuple[ParamTensors, CommonScalars, dict[str, Tensor]]:
    """Load a parameter and call the rule on it. Unless it is called `on_copies`, the rule may write in place.

    Returns:
        The parameter's tensors, the scalars for storing, and the rule's results by key.
    """
    options, group, state = batch.options_of(index), batch.group_of(index), batch.states[index]
    tensors = batch.tensors_of(index, [key for key, _ in formats.state])
    # A state without a count is treated as one that is past its first update.
    counter = state[STEP.key] if STEP.key in state else tensors.param.new_ones((), dtype=torch.float32)
    for key in formats.rowwise:
        tensors.arrays[key] = sparse.per_row(tensors.arrays[key], tensors.param)
    step = counter.reshape(()).to(widest_float(counter.device)) + int(options.rule.traits.counts_steps)
    scalars = common_scalars(group, step)
    # The step is the last of the scalars, and keeps its width and its device.
    others = scalars.scale * scale_and_skip.scale, *scalars[1:-1]
    scalars = CommonScalars._make(
        [*[_scalar_for_param(scalar, tensors.param, formats) for scalar in others], step]
    )
    variables, grad = load_store.load(tensors, formats, scalars.scale)

    traits = options.rule.traits
    dtype = widest_float(grad.device) if grad.dim() == 0 and traits.widens_0d_weights else formats.compute
    shard = UNSHARDED if traits.is_elementwise and traits.is_elementwise(group) else tensors.shard
    # A variable that is stored in another dtype has been copied already.
    # Dynamo in torch 2.10 cannot iterate over `formats.stored`, because that is a NamedTuple's property.
    shared = [key for key, stored in ((PARAM, formats.param), *formats.state) if stored == formats.compute]
    rule_state = {
        key: gather(value.to(dtype, copy=key in shared) if on_copies else value.detach().to(dtype), shard)
        for key, value in variables.items()
    }
    rule_state[STEP.key] = step.clone()
    for key in extra_keys:
        rule_state[key] = state[key].clone()
    weight, scaled_grad = rule_state.pop(PARAM), gather((scalars.scale * grad).to(dtype), shard)
    del grad  # It may be a copy, which would add to the rule's peak of memory.

    update_rule = options.rule.owner.update_rule
    if is_compiling():
        results = {PARAM: update_rule(weight, scaled_grad, rule_state, group), **rule_state}
    else:
        if weight.dim() == 0:  # A setting of shape (1,) would give the result that shape.
            group = {key: value if key == "params" else _as_0d(value) for key, value in group.items()}
        checked = CheckedState(rule_state, update_rule)
        if not is_built_in(update_rule):
            weight = Weight.of((batch.distributed or batch).params[index], weight, scaled_grad)
        results = checked.checked_results(
            weight.shape, update_rule(weight, scaled_grad, checked, read_only(group))
        )

    del results[STEP.key]
    results = {
        key: local_shard(value, shard) if key in variables else value for key, value in results.items()
    }
    if not on_copies:
        results = _without_aliases(results, variables)
    results[STEP.key] = step  # The count is ours, whatever the rule has done with its copy.
    return tensors, scalars, results


def _scalar_for_param(scalar: Any, param: Tensor, formats: Formats) -> Any:
    if isinstance(scalar, Tensor):
        return scalar_for(param.device, scalar.reshape(()), formats.compute)
    return scalar


def _as_0d(setting: Any) -> Any:
    """Reshape each one-element tensor in a group's setting to have no dimensions."""
    if type(setting) in (tuple, list):
        return type(setting)(map(_as_0d, setting))
    return setting.reshape(()) if isinstance(setting, Tensor) and setting.numel() == 1 else setting


def _without_aliases(results: dict[str, Tensor], old: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy each result that storing could overwrite: one that lies in an old array, but is not its own."""

    def unaliased(key: str, result: Tensor) -> Tensor:
        if key in old and result.is_set_to(old[key]) and result.is_neg() == old[key].is_neg():
            return old[key]
        is_alias = any(result.untyped_storage() is array.untyped_storage() for array in old.values())
        return result.clone() if is_alias else result

    return {key: unaliased(key, result) for key, result in results.items()}


def gather(local: Tensor, shard: Shard) -> Tensor:
    """Return the full tensor of which this rank has the shard `local`."""
    if not shard.spread:
        return local
    from torch.distributed.tensor import DTensor

    # The real view of a complex tensor has one more dimension than `shard.shape`.
    full = torch.empty((*shard.shape, *local.shape[len(shard.shape) :]), device="meta")
    layout: Any = {"shape": full.shape, "stride": full.stride()}
    return (
        DTensor.from_local(local.contiguous(), shard.mesh, shard.placements, **layout)
        .full_tensor()
        .to(local.device)
    )


def local_shard(full: Tensor, shard: Shard) -> Tensor:
    """Cut this rank's shard out of a full tensor, without communication."""
    if not shard.spread:
        return full
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full, shard.mesh, shard.placements, src_data_rank=None).to_local()
