"""foreach ops over buckets of bounded size, for parameters of one device and format."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels.batch import Batch, Entry, Tick, Ticks, Verdict
from adamite.kernels.devices import scalar_for
from adamite.kernels.kernel import Kernel, Member, Run
from adamite.kernels.tensor_ops import in_place, joined, load_store, single_tensor
from adamite.maths.coefficients import Clock, Coefficients, Scalar
from adamite.maths.rule import Variables


class Foreach(Kernel):
    def __init__(self, members: Sequence[Member], batch: Batch) -> None:
        self._formats = members[0].formats
        is_real = not any(map(Tensor.is_complex, batch.params))
        self._is_wide = is_real and load_store.is_wide(self._formats)
        self._can_join = is_real and joined.applies(self._formats)

    def prepare(self, batch: Batch, ticks: Ticks) -> Run:
        return partial(self._run_on_device if ticks.on_device else self._run, batch, ticks)

    @torch.no_grad()
    def _run(self, batch: Batch, ticks: Ticks, verdict: Verdict) -> None:
        param, compute = batch.params[0], self._formats.compute
        in_step: dict[int, list[Entry]] = defaultdict(list)
        for entry, row in zip(batch.entries(self._formats), ticks.rows):
            in_step[row].append(entry)
        for row, entries in in_step.items():
            clock, k = ticks.distinct[row]
            k = in_place.fold_root_scale(in_place.with_verdict(k, verdict, param, compute))
            operands = in_place.with_tensor_scalars(k, compute) if param.is_cpu else k
            for bucket in load_store.buckets(entries):
                pieces = [piece for _, piece in bucket]
                if self._can_join:
                    joined.update(_HOST_SCALAR_OPS, operands, self._formats, pieces, clock.step)
                else:
                    self._update(_HOST_SCALAR_OPS, operands, pieces, [Tick(clock, k)] * len(pieces))

    @torch.no_grad()
    def _run_on_device(self, batch: Batch, ticks: Ticks, verdict: Verdict) -> None:
        formats, device = self._formats, batch.params[0].device
        for group, (clock, k) in zip(batch.by_group(), ticks.distinct):
            entries, settings = group.entries(formats), group.settings_of(0)
            if isinstance(verdict.skip, Tensor) or isinstance(settings.hyper.weight_decay, Tensor):
                # Both need a `where`, which has no foreach form.
                for row, entry in enumerate(entries):
                    tick = _own_tick(clock, k, row)
                    single_tensor.update_on_device(entry, formats, settings.options, tick, verdict)
                continue
            scaled = k._replace(scale=k.scale * verdict.scale)
            k = Coefficients(*[scalar_for(device, x, formats.compute) for x in scaled])
            for bucket in load_store.buckets(entries):
                rows, pieces = zip(*bucket)
                operands = Coefficients(*[_PerTensor.pick(x, rows) for x in k])
                if self._can_join:
                    steps: Any = clock.step
                    joined.update(
                        _DEVICE_SCALAR_OPS, operands, formats, pieces, steps[rows[0] : rows[-1] + 1]
                    )
                else:
                    ticks_of_rows = (_own_tick(clock, k, row) for row in rows)
                    self._update(_DEVICE_SCALAR_OPS, operands, pieces, ticks_of_rows)

    def _update(self, ops: Any, k: Coefficients, pieces: Sequence[Entry], ticks: Iterable[Tick]) -> None:
        if self._is_wide:
            loaded = [(load_store.variables(piece.stored()), piece.grad) for piece in pieces]
        else:
            loaded = [load_store.load(piece, self._formats, k) for piece in pieces]
        rows, grads = zip(*loaded)
        p, m, v, v_max = zip(*rows)
        in_place.update_(ops, k, Variables(p, m, v, None if v_max[0] is None else v_max), grads)
        if not self._is_wide:
            copies = _DeferredCopies()
            for piece, tick, (new, grad) in zip(pieces, ticks, loaded):
                load_store.store(piece, self._formats, tick, new, grad, copies.add)
            copies.flush()


def _is_stacked(value: Scalar) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _own_tick(clock: Clock, k: Coefficients, row: int) -> Tick:
    """One parameter's share of a tick on the device."""

    def own(values: Iterable[Any]) -> list[Scalar]:
        return [x[row] if _is_stacked(x) else x for x in values]

    return Tick(Clock(*own(clock)), Coefficients(*own(k)))


class _DeferredCopies:
    """Collects conversions so that each pair of dtypes takes one foreach call."""

    def __init__(self) -> None:
        self._pairs: dict[tuple[torch.dtype, torch.dtype], list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def add(self, target: Tensor, source: Tensor) -> None:
        self._pairs[target.dtype, source.dtype].append((target, source))

    def flush(self) -> None:
        for pairs in self._pairs.values():
            targets, sources = zip(*pairs)
            _torch.foreach.copy_(targets, sources)
        self._pairs.clear()


class _PerTensor(list[Tensor]):
    """A coefficient that has its own 0-d tensor for each member of a bucket."""

    @classmethod
    def pick(cls, coefficient: Any, rows: Sequence[int]) -> Any:
        return cls(coefficient[row] for row in rows) if _is_stacked(coefficient) else coefficient

    def __neg__(self) -> "_PerTensor":
        return _PerTensor(_torch.foreach.neg(self))


def _each(coefficient: Any, xs: Sequence[Tensor]) -> Any:
    return [coefficient] * len(xs) if isinstance(coefficient, Tensor) else coefficient


class _DeviceScalarOps(_torch.Foreach):
    """The ops for coefficients on the device, which `value=` and scalar weights would read back."""

    def add_(self, xs: Sequence[Tensor], term: Any) -> None:
        _torch.foreach.add_(xs, _each(term, xs))

    def lerp_(self, xs: Sequence[Tensor], ys: Sequence[Tensor], weight: Any) -> None:
        _torch.foreach.lerp_(xs, ys, _each(weight, xs))

    def addcmul_(self, *operands: Sequence[Tensor], value: Any) -> None:
        self._add_scaled(_torch.foreach.addcmul_, value, *operands)

    def addcdiv_(self, *operands: Sequence[Tensor], value: Any) -> None:
        self._add_scaled(_torch.foreach.addcdiv_, value, *operands)

    def gated_mul_(self, xs: Sequence[Tensor], factor: Any) -> None:
        factors = torch.stack(_each(factor, xs))
        self.clamp_max_(xs, torch.where(factors == 0, factors, torch.inf).unbind())
        self.mul_(xs, factor)

    def _add_scaled(self, op: Any, value: Any, *operands: Sequence[Tensor]) -> None:
        xs, ys, zs = operands
        if isinstance(value, float):
            op(xs, ys, zs, value=value)
        else:
            op(xs, self.mul(ys, value), zs)


_HOST_SCALAR_OPS, _DEVICE_SCALAR_OPS = in_place.ForeachOps(), _DeviceScalarOps()
