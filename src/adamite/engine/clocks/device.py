"""Counters that stay on the device, because reading them would make the host wait.

Coefficients are computed there, as float64 tensors.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine.clocks.base import Clocks, counters_of
from adamite.kernels.batch import Batch, Settings, Tick, Ticks
from adamite.kernels.devices import scalar_for
from adamite.kernels.tensor_ops.single_tensor import copy_unless
from adamite.maths.coefficients import Clock, Scalar, coefficients, widest_float
from adamite.maths.slots import MU_PRODUCT, STEP


def _tick_on_device(settings: Settings, step: Tensor, mu_product: Tensor | None) -> Tick:
    """The counters may be single or stacked; the tick takes their shape."""
    algorithm, dtype = settings.options.state.algorithm, widest_float(step.device)

    def placed(name: str, value: Scalar) -> Scalar:
        return scalar_for(step.device, value.reshape(()), dtype) if isinstance(value, Tensor) else value

    hyper = settings.hyper.converted(placed)
    clock = Clock(step.to(dtype) + 1)
    if mu_product is not None and algorithm.momentum_schedule:
        mu = scalar_for(step.device, algorithm.momentum_schedule(clock.step, hyper), mu_product.dtype)
        # The clone keeps the old product for autograd, which would otherwise find it overwritten.
        clock = Clock(clock.step, (mu_product.clone() * mu).to(dtype))
    return Tick(clock, coefficients(algorithm, clock, hyper))


class DeviceClocks(Clocks):
    """Computes each parameter's coefficients by itself, in ops that autograd and Dynamo can follow.

    A parameter that is listed twice advances twice.
    """

    def read(self, batch: Batch) -> Ticks:
        advanced: dict[Tensor, Any] = {}
        distinct = []
        for group, (step, product) in zip(batch.groups, counters_of(batch)):
            settings = batch.settings[group]
            with torch.set_grad_enabled(settings.options.differentiable):
                old = (
                    None if product is None else advanced.get(product, product).to(product.dtype).reshape(())
                )
                tick = _tick_on_device(settings, advanced.get(step, step).reshape(()), old)
            distinct.append(tick)
            advanced[step] = tick.clock.step
            if product is not None:
                advanced[product] = tick.clock.mu_product
        return Ticks(distinct, range(len(distinct)), on_device=True)

    def advance(self, batch: Batch, ticks: Ticks, skip: bool | Tensor) -> None:
        value: Any
        for group, counters, tick in zip(batch.groups, counters_of(batch), ticks.distinct):
            with torch.set_grad_enabled(batch.settings[group].options.differentiable):
                for counter, value in zip(counters, tick.clock):
                    if counter is not None:
                        copy_unless(skip, counter, value)


class StackedClocks(Clocks):
    """A group's counters as vectors, so that its tick costs the same few launches whatever its size."""

    @torch.no_grad()
    def read(self, batch: Batch) -> Ticks:
        distinct: list[Tick] = []
        index: list[int] = []
        for group in batch.by_group():
            steps, products = self._columns(group)
            stacked = torch.stack(steps), torch.stack(products) if products else None
            index += [len(distinct)] * len(steps)
            distinct.append(_tick_on_device(group.settings_of(0), *stacked))
        return Ticks(distinct, index, on_device=True)

    @torch.no_grad()
    def advance(self, batch: Batch, ticks: Ticks, skip: bool | Tensor) -> None:
        new: Any
        for group, tick in zip(batch.by_group(), ticks.distinct):
            for column, new in zip(self._columns(group), tick.clock):
                if column:
                    if isinstance(skip, Tensor):
                        new = torch.where(skip.to(new.device), torch.stack(column), new)
                    _torch.foreach.copy_(column, new.to(column[0].dtype).unbind())

    @staticmethod
    def _columns(group: Batch) -> tuple[list[Tensor], list[Tensor]]:
        has_products = group.settings_of(0).options.state.algorithm.momentum_schedule is not None
        steps = _scalars(state[STEP.key] for state in group.states)
        return steps, _scalars(state[MU_PRODUCT.key] for state in group.states) if has_products else []


class CountersOnly(Clocks):
    """For torch's fused operator, which works out its own coefficients from `step`."""

    def read(self, batch: Batch) -> Ticks:
        return Ticks([], (), on_device=True)

    @torch.no_grad()
    def advance(self, batch: Batch, ticks: Ticks, skip: bool | Tensor) -> None:
        steps = _scalars(state[STEP.key] for state in batch.states)
        if isinstance(skip, Tensor):
            _torch.foreach.add_(steps, [1 - skip.to(steps[0].device, torch.float32)] * len(steps))
        else:
            _torch.foreach.add_(steps, 1)


class LeftToKernel(Clocks):
    """For the Triton kernel, whose clock program makes the ticks and advances the counters."""

    def read(self, batch: Batch) -> Ticks:
        return Ticks([], (), on_device=True)

    def advance(self, batch: Batch, ticks: Ticks, skip: bool | Tensor) -> None:
        pass


def _scalars(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.view(()) if tensor.dim() else tensor for tensor in tensors]
