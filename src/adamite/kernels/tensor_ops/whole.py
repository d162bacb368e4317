"""Calling a rule as it is written, on whole tensors: if it cannot be fused, for autograd and for Dynamo."""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from adamite import _torch
from adamite.kernels import memory
from adamite.kernels.batch import WHOLE, Batch, Entry, Shard, Verdict
from adamite.kernels.devices import scalar_for
from adamite.kernels.kernel import Kernel, Member, Run
from adamite.kernels.scalars import Table
from adamite.kernels.tensor_ops import load_store, sparse_rows
from adamite.maths.coefficients import widest_float
from adamite.maths.modifiers import CAUTION, CLIPPING, is_on
from adamite.maths.slots import PARAM, STEP
from adamite.maths.storage import Formats
from adamite.maths.tracing.first_state import same_random_numbers
from adamite.maths.tracing.groups import CHECKED_KEYS, Form, Numbers, checked_number, form_of, numbers_in
from adamite.maths.tracing.program import Common, common

_NO_VERDICT = Verdict()


class Whole(Kernel):
    def __init__(self, members: Sequence[Member], batch: Batch) -> None:
        super().__init__(members, batch)
        self.stages = 0
        self._extras = *self.program.counters[1:], *members[0].others

    def table(self, batch: Batch, numbers: list[Numbers]) -> Table:
        return Table(self._roster, batch, numbers)

    def prepare(self, batch: Batch, table: Table) -> Run:
        for group in map(batch.settings.__getitem__, self.groups):
            for key in group.keys() & CHECKED_KEYS:
                for name, value, form in numbers_in(key, group[key], form_of(group[key])):
                    if form is Form.NUMBER:
                        checked_number(name, value)
        for index in range(len(batch.params)):
            sparse_rows.check_indices(self.entry(batch, index), self.formats)
            if self.program.obstacle:
                rehearse(batch, index, self.formats, self._extras, self.program.rehearsed)
        return partial(self._run, batch, table)

    def _run(self, batch: Batch, table: Table, verdict: Verdict) -> None:
        if self._on_device or not verdict.skip:
            verdict = verdict if self._on_device else verdict._replace(skip=False)
            squares: list[Any] = [
                update(batch, i, self.formats, self._extras, verdict) for i in range(len(batch.params))
            ]
            if self.formats.is_measured:
                table.squares = torch.stack(squares)


def rehearse(batch: Batch, index: int, formats: Formats, extras: Sequence[str], rehearsed: set[Any]) -> None:
    """Call the rule once for each shape and drop the result, so that a mistake is raised before any write."""
    settings, shape = batch.settings_of(index), batch.whole_shape(index)
    if (shape, batch.groups[index]) in rehearsed or settings.options.rule.own_update:
        return
    generators = random.getstate(), np.random.get_state()
    try:
        with same_random_numbers(batch.params[index].device), torch.no_grad():
            _called(batch, index, formats, extras, _NO_VERDICT, on_copies=True)
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
    rehearsed.add((shape, batch.groups[index]))


def update(
    batch: Batch, index: int, formats: Formats, extras: Sequence[str], verdict: Verdict
) -> Tensor | None:
    """`extras` are the keys of the rule's entries that are not arrays. A tensor in `verdict` is not read.

    If the formats are measured, this gives the parameter's `storage.Squares`.
    """
    (options, group), state = batch.settings_of(index), batch.states[index]
    copy = partial(load_store.copy_unless, verdict.skip)
    with torch.set_grad_enabled(options.differentiable):
        if options.rule.own_update:
            k = common(group, float(state[STEP.key]) + 1)
            options.rule.own_update(batch.entry(index, dict(formats.state)), formats, k, group)
            state[STEP.key].fill_(k.step)
            return None
        on_copies = is_compiling() or options.differentiable or verdict.skip is not False
        on_copies = on_copies or not (load_store.is_wide(formats) and memory.span(batch.params[index]))
        entry, k, step, new, grad = _called(batch, index, formats, extras, verdict, on_copies)
        for key, value in [(STEP.key, step), *[(key, new.pop(key)) for key in extras]]:
            copy(state[key], value)
        # Rounding works in place, and a rule may have returned any tensor.
        new = {key: x.to(formats.compute, copy=len(formats.stochastic) > 0) for key, x in new.items()}
        return load_store.store_unless(verdict.skip, entry, formats, k, new, grad)


def _called(
    batch: Batch, index: int, formats: Formats, extras: Sequence[str], verdict: Verdict, on_copies: bool
) -> tuple[Entry, Common, Tensor, dict[str, Tensor], Tensor]:
    """What the rule makes of a parameter's tensors. The last is the gradient as it was loaded."""
    (options, group), state = batch.settings_of(index), batch.states[index]
    entry, counter = batch.entry(index, [key for key, _ in formats.state]), state[STEP.key]
    for key in formats.rowwise:
        entry.arrays[key] = sparse_rows.per_row(entry.arrays[key], entry.param)
    step = counter.reshape(()).to(widest_float(counter.device)) + 1
    k = common(group, step)
    k = Common._make([*[_placed(x, entry.param, formats) for x in (k.scale * verdict.scale, *k[1:-1])], step])
    old, grad = load_store.load(entry, formats, k.scale)

    # Beside another 0-d tensor, torch would widen a 0-d weight to float64 half way through Adam's rule.
    dtype = widest_float(grad.device) if grad.dim() == 0 and options.rule.is_adam else formats.compute
    # Adam's rule can take a shard as it is, unless an option has it sum over the tensor.
    is_elementwise = options.rule.is_adam and not any([is_on(group, key) for key in (CAUTION, CLIPPING)])  # noqa: C419
    shard = WHOLE if is_elementwise else entry.shard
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
        checked = _State(given, update_rule)
        own = {key: x.clone() if isinstance(x, Tensor) else x for key, x in group.items()}
        new = checked.with_weight(weight.shape, update_rule(weight, scaled, checked, MappingProxyType(own)))
    del new[STEP.key]
    new = {key: _own_part(x, shard) if key in old else x for key, x in new.items()}
    return entry, k, step, new if on_copies else _safe_to_write(new, old), grad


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


class _State(dict[str, Any]):
    """The state as a rule gets it. A wrong key or value is raised from the rule's own line."""

    def __init__(self, given: Mapping[str, Tensor], update_rule: Any) -> None:
        super().__init__(given)
        self._shapes, self._update_rule = {key: x.shape for key, x in given.items()}, update_rule
        self._integers = {key for key, x in given.items() if not (x.is_floating_point() or x.is_complex())}
        self._step = (
            given[STEP.key],
            _torch.version(given[STEP.key]) if not given[STEP.key].is_inference() else None,
        )

    def __missing__(self, key: str) -> Any:
        raise KeyError(
            f"{key!r} is not in the state. first_state has to make it; the state has {[*self._shapes]}"
        )

    def __setitem__(self, key: str, value: Any) -> None:
        if key == STEP.key:
            raise ValueError("state['step'] is supplied, and already counts this update: do not assign it")
        super().__setitem__(key, self._checked(key, value))

    def _checked(self, key: str, value: Any) -> Tensor:
        shape = self._shapes[key] if key in self._shapes else self.__missing__(key)
        if isinstance(value, float | int) and not shape:
            value = torch.tensor(
                value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu"
            )
        if not isinstance(value, Tensor) or value.shape != shape:
            raise ValueError(f"state[{key!r}] must be a tensor of shape {(*shape,)}, not {_described(value)}")
        if value.is_floating_point() and key in self._integers:
            raise ValueError(f"state[{key!r}] cannot hold {value.dtype}: first_state has made it of integers")
        return value

    def with_weight(self, shape: torch.Size, weight: Any) -> dict[str, Tensor]:
        """Also notices what has gone round `__setitem__`."""
        where, (step, writes) = partial(_torch.place_of, self._update_rule), self._step
        if not isinstance(weight, Tensor) or weight.shape != shape:
            raise ValueError(
                f"{where()} must return the new weight, of shape {(*shape,)}, not {_described(weight)}"
            )
        if missing := self._shapes.keys() - self.keys():
            raise ValueError(f"{where()} has removed {min(missing)!r} from the state")
        if self[STEP.key] is not step or (writes is not None and _torch.version(step) != writes):
            raise ValueError(
                f"{where()} changes state['step'], which is supplied and already counts this update"
            )
        try:
            return {PARAM: weight, **{key: self._checked(key, value) for key, value in self.items()}}
        except (KeyError, ValueError) as error:
            raise type(error)(f"{where()}: {error.args[0]}") from None


def _described(value: Any) -> str:
    return f"one of shape {(*value.shape,)}" if isinstance(value, Tensor) else repr(value)
