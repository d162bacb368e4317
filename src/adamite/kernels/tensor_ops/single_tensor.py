"""One parameter at a time, in order. This path takes any tensor that torch's own ops do."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from adamite.kernels.batch import Batch, Entry, Options, Tick, Ticks, Verdict
from adamite.kernels.devices import scalar_for
from adamite.kernels.kernel import Kernel, Member, Run
from adamite.kernels.tensor_ops import in_place, load_store, sparse_rows
from adamite.maths import rule
from adamite.maths.coefficients import Coefficients
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.rule import Variables
from adamite.maths.storage import Formats


class SingleTensor(Kernel):
    """Unlike the other kernels, it takes any mix of devices and formats."""

    def __init__(self, members: Sequence[Member], batch: Batch, copy_gradients: bool = False) -> None:
        """`copy_gradients` is for gradients that lie in memory which the step writes."""
        self._formats = [member.formats for member in members]
        self._keys = [[key for key, _ in formats.state] for formats in self._formats]
        self._copy_gradients = copy_gradients
        # Each parameter's device, and whether it wants tensor scalars. Found at the first eager step.
        self._places: list[tuple[torch.device, bool]] = []

    def prepare(self, batch: Batch, ticks: Ticks) -> Run:
        entries = [batch.entry(index, keys) for index, keys in enumerate(self._keys)]
        for entry, formats in zip(entries, self._formats):
            sparse_rows.check_indices(entry, formats)
        return partial(self._run_on_device if ticks.on_device else self._run, batch, entries, ticks)

    @torch.no_grad()
    def _run(self, batch: Batch, entries: list[Entry], ticks: Ticks, verdict: Verdict) -> None:
        if not self._places:
            self._places = [(entry.param.device, in_place.wants_tensor_scalars(entry)) for entry in entries]
        previous = None
        for entry, formats, place, group, row in zip(
            entries, self._formats, self._places, batch.groups, ticks.rows
        ):
            # Neighbours usually agree in all this, and can then share the work below.
            kind = row, formats, place
            if kind != previous:
                previous, settings, is_wide = kind, batch.settings[group], load_store.is_wide(formats)
                clock, k = ticks.distinct[row]
                k = in_place.fold_root_scale(in_place.with_verdict(k, verdict, entry.param, formats.compute))
                tick = Tick(clock, k)
                if in_place.wants_tensor_scalars(entry):
                    k = in_place.with_tensor_scalars(k, formats.compute)

            if self._copy_gradients:
                entry = entry._replace(grad=entry.grad.clone())
            if settings.own_update:
                settings.own_update(entry, formats, tick)
            elif sparse_rows.by_rows(entry, formats):
                sparse_rows.update_rows(entry, formats, tick, settings.options.duplicates)
            elif is_wide and not entry.param.is_complex():
                for piece in load_store.pieces(entry):
                    in_place.update_(
                        in_place.OneTensorOps, k, load_store.variables(piece.stored()), piece.grad
                    )
            else:
                for piece in load_store.pieces(entry):
                    variables, grad = load_store.load(piece, formats, k)
                    in_place.update_(in_place.OneTensorOps, k, variables, grad)
                    load_store.store(piece, formats, tick, variables, grad)

    def _run_on_device(self, batch: Batch, entries: list[Entry], ticks: Ticks, verdict: Verdict) -> None:
        for entry, formats, group, tick in zip(entries, self._formats, batch.groups, ticks.distinct):
            options = batch.settings[group].options
            with torch.set_grad_enabled(options.differentiable):
                update_on_device(entry, formats, options, tick, verdict)


def update_on_device(entry: Entry, formats: Formats, options: Options, tick: Tick, verdict: Verdict) -> None:
    """The pure rule on tensors, reading nothing back: for autograd, graph capture and tracing."""
    k = tick.k._replace(scale=tick.k.scale * verdict.scale)
    tick = Tick(tick.clock, Coefficients(*[scalar_for(entry.param.device, x, formats.compute) for x in k]))
    if sparse_rows.by_rows(entry, formats):
        if not verdict.skip:
            sparse_rows.update_rows(entry, formats, tick, options.duplicates)
        return
    old, grad = load_store.load(entry, formats, tick.k)
    if options.differentiable:  # Autograd saves its inputs, and these are about to be overwritten.
        old = Variables(*[None if x is None else x.clone() for x in old])
    new = rule.update(TENSOR_OPS, tick.k, old, grad)
    load_store.store(entry, formats, tick, new, grad, partial(copy_unless, verdict.skip))


def copy_unless(skip: bool | Tensor, target: Tensor, value: Tensor) -> None:
    """`skip` is False, or a tensor that must not be read back."""
    value = value.to(target.dtype)
    if isinstance(skip, Tensor):
        value = torch.where(skip.to(target.device), target, value)
    target.copy_(value)
