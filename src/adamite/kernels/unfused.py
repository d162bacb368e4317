"""Calling a rule as it is written, on whole tensors: if it cannot be fused, for autograd and for Dynamo."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from adamite.kernels import memory, sparse
from adamite.kernels.batch import UNSHARDED, Batch, ParamTensors, Shard
from adamite.kernels.devices import scalar_for
from adamite.kernels.kernel import Kernel, Scalars
from adamite.kernels.param import Param
from adamite.kernels.safeguards import NO_SCALE_OR_SKIP, ScaleAndSkip
from adamite.kernels.tensor_ops import load_store
from adamite.maths.coefficients import widest_float
from adamite.maths.formats.slots import PARAM, STEP
from adamite.maths.formats.storage import Formats
from adamite.maths.plain_call import CheckedState, Weight, read_only
from adamite.maths.tracing.first_state import preserve_rng_state
from adamite.maths.tracing.groups import CHECKED_KEYS, SettingKind, checked_number, numbers_in, setting_kind
from adamite.maths.tracing.program import CommonScalars, common_scalars
from adamite.maths.tracing.purity import is_built_in


class Unfused(Kernel):
    name = "whole tensors"
    is_sequential = True

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        super().__init__(params, batch)
        self.stages = 0
        # A skipped step does not call the rule.
        self.has_called_rule = False
        self._extras = *self.program.counters[1:], *params[0].other_keys

    def check(self, batch: Batch, scalars: Scalars) -> None:
        for group in map(batch.groups.__getitem__, self.group_ids):
            for key in group.keys() & CHECKED_KEYS:
                for name, value, form in numbers_in(key, group[key], setting_kind(group[key])):
                    if form is SettingKind.NUMBER:
                        checked_number(name, value)
        for index in range(len(batch.params)):
            sparse.check_indices(self.tensors_of(batch, index), self.formats)

    def run(self, batch: Batch, scalars: Scalars, scale_and_skip: ScaleAndSkip) -> Tensor | None:
        if not self.counters_stay_on_device:
            if scale_and_skip.skip:
                return None
            scale_and_skip = scale_and_skip._replace(skip=False)
        squares: list[Any] = [
            self._update(batch, index, scale_and_skip) for index in range(len(batch.params))
        ]
        self.has_called_rule = True
        return torch.stack(squares) if self.formats.is_measured else None

    def _update(self, batch: Batch, index: int, scale_and_skip: ScaleAndSkip) -> Tensor | None:
        return update(batch, index, self.formats, self._extras, scale_and_skip, self.program.has_mistake)


def raise_mistake(batch: Batch, index: int, formats: Formats, extras: Sequence[str]) -> None:
    """Call a rule whose trace has raised, on copies, so that the error comes from the user's own line."""
    if not (batch.shards and batch.shards[index].spread):  # Another rank may not be gathering.
        with preserve_rng_state(batch.params[index].device), torch.no_grad():
            _called(batch, index, formats, extras, NO_SCALE_OR_SKIP, on_copies=True)


def update(
    batch: Batch,
    index: int,
    formats: Formats,
    extras: Sequence[str],
    scale_and_skip: ScaleAndSkip,
    has_mistake: bool = False,
) -> Tensor | None:
    """`extras` are the keys of the rule's entries that are not arrays.
    A tensor in `scale_and_skip` is not read.

    A rule that `has_mistake` is given copies, so that it leaves nothing half written.
    If the formats are measured, this gives the parameter's `storage.Squares`.
    """
    options, state = batch.options_of(index), batch.states[index]
    copy = partial(load_store.copy_unless, scale_and_skip.skip)
    with torch.set_grad_enabled(options.differentiable):
        on_copies = (
            has_mistake or is_compiling() or options.differentiable or scale_and_skip.skip is not False
        )
        on_copies = on_copies or not (load_store.is_wide(formats) and memory.span(batch.params[index]))
        entry, k, step, new, grad = _called(batch, index, formats, extras, scale_and_skip, on_copies)
        for key, value in [(STEP.key, step), *[(key, new.pop(key)) for key in extras]]:
            copy(state[key], value)
        # Rounding works in place, and a rule may have returned any tensor.
        new = {key: x.to(formats.compute, copy=len(formats.stochastic) > 0) for key, x in new.items()}
        return load_store.store_unless(scale_and_skip.skip, entry, formats, k, new, grad)


def _called(
    batch: Batch,
    index: int,
    formats: Formats,
    extras: Sequence[str],
    scale_and_skip: ScaleAndSkip,
    on_copies: bool,
) -> tuple[ParamTensors, CommonScalars, Tensor, dict[str, Tensor], Tensor]:
    """What the rule makes of a parameter's tensors. The last is the gradient as it was loaded."""
    options, group, state = batch.options_of(index), batch.group_of(index), batch.states[index]
    entry, counter = batch.tensors_of(index, [key for key, _ in formats.state]), state[STEP.key]
    for key in formats.rowwise:
        entry.arrays[key] = sparse.per_row(entry.arrays[key], entry.param)
    step = counter.reshape(()).to(widest_float(counter.device)) + 1
    k = common_scalars(group, step)
    k = CommonScalars._make(
        [*[_placed(x, entry.param, formats) for x in (k.scale * scale_and_skip.scale, *k[1:-1])], step]
    )
    old, grad = load_store.load(entry, formats, k.scale)

    traits = options.rule.traits
    dtype = widest_float(grad.device) if grad.dim() == 0 and traits.widens_0d_weights else formats.compute
    shard = UNSHARDED if traits.is_elementwise and traits.is_elementwise(group) else entry.shard
    given = {
        key: _gathered(x.to(dtype, copy=True) if on_copies else x.detach().to(dtype), shard)
        for key, x in old.items()
    }
    given[STEP.key] = step.clone()
    for key in extras:
        given[key] = state[key].clone()
    weight, scaled = given.pop(PARAM), _gathered((k.scale * grad).to(dtype), shard)
    update_rule = options.rule.owner.update_rule
    if is_compiling():
        new = {PARAM: update_rule(weight, scaled, given, group), **given}
    else:
        if weight.dim() == 0:  # A setting of shape (1,) would give the result that shape.
            group = {key: x if key == "params" else _without_dimensions(x) for key, x in group.items()}
        checked = CheckedState(given, update_rule)
        if not is_built_in(update_rule):
            weight = Weight.of((batch.distributed or batch).params[index], weight, scaled)
        new = checked.checked_results(weight.shape, update_rule(weight, scaled, checked, read_only(group)))
    del new[STEP.key]
    new = {key: _own_part(x, shard) if key in old else x for key, x in new.items()}
    return entry, k, step, new if on_copies else _safe_to_write(new, old), grad


def _without_dimensions(setting: Any) -> Any:
    if type(setting) in (tuple, list):
        return type(setting)(map(_without_dimensions, setting))
    return setting.reshape(()) if isinstance(setting, Tensor) and setting.numel() == 1 else setting


def _safe_to_write(new: dict[str, Tensor], old: dict[str, Tensor]) -> dict[str, Tensor]:
    """A value that lies in an old array is either that array itself, or has to be copied before any write."""

    def safe(key: str, x: Tensor) -> Tensor:
        if key in old and x.is_set_to(old[key]) and x.is_neg() == old[key].is_neg():
            return old[key]
        return x.clone() if any(x.untyped_storage() is y.untyped_storage() for y in old.values()) else x

    return {key: safe(key, x) for key, x in new.items()}


def _placed(x: Any, param: Tensor, formats: Formats) -> Any:
    return scalar_for(param.device, x.reshape(()), formats.compute) if isinstance(x, Tensor) else x


def _gathered(part: Tensor, shard: Shard) -> Tensor:
    if not shard.spread:
        return part
    from torch.distributed.tensor import DTensor

    whole = torch.empty((*shard.shape, *part.shape[len(shard.shape) :]), device="meta")
    layout: Any = {"shape": whole.shape, "stride": whole.stride()}
    return (
        DTensor.from_local(part.contiguous(), shard.mesh, shard.placements, **layout)
        .full_tensor()
        .to(part.device)
    )


def _own_part(whole: Tensor, shard: Shard) -> Tensor:
    if not shard.spread:
        return whole
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, shard.mesh, shard.placements, src_data_rank=None).to_local()
