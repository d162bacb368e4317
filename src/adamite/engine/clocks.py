"""Reading `step` and `mu_product`, turning them into coefficients in float64, and advancing them.

On the host that costs one evaluation for each distinct clock of a group. On the device nothing is read back.
"""

import ctypes
import functools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine.checks import check_rates
from adamite.kernels import tables
from adamite.kernels.batch import Batch, Options, Settings, Tick, Ticks, scalar_for, widest_float
from adamite.kernels.memory import PLAIN_TYPES
from adamite.kernels.single_tensor import copy_unless
from adamite.maths.coefficients import Clock, Scalar, coefficients
from adamite.maths.slots import MU_PRODUCT, STEP


class Clocks(ABC):
    """One way to get at the counters of a batch."""

    @abstractmethod
    def read(self, batch: Batch) -> Ticks:
        """The ticks of the coming update. Writes nothing."""

    @abstractmethod
    def advance(self, batch: Batch, ticks: Ticks, skip: bool | Tensor) -> None:
        """Write the new clocks. Only clocks on the device are asked to for a step that may be skipped."""


def stay_on_device(step: Tensor, options: Options) -> bool:
    """Whether a parameter's counters must not, or cannot cheaply, be read."""
    if options.has_own_update:
        return False
    if options.capturable or options.differentiable or type(step) not in PLAIN_TYPES:
        return True
    return not step.is_cpu and not step.is_mps  # MPS has no float64.


def _counters(batch: Batch, index: int) -> tuple[Tensor, Tensor | None]:
    state, algorithm = batch.states[index], batch.settings_of(index).options.state.algorithm
    return state[STEP.key], state[MU_PRODUCT.key] if algorithm.momentum_schedule else None


def _with_floats(settings: Settings) -> Settings:
    if not settings.has_tensors:
        return settings
    hyper = settings.hyper.converted(lambda name, value: float(value))
    check_rates(hyper)  # Only now are the values of tensors known.
    return Settings(settings.options, hyper)


def _tick_on_host(settings: Settings, step: float, mu_product: float, single_precision: bool) -> Tick:
    """`settings` hold floats. `single_precision` says that the product is stored as float32."""
    algorithm, hyper = settings.options.state.algorithm, settings.hyper
    step += 1
    try:
        if algorithm.momentum_schedule:
            mu = float(algorithm.momentum_schedule(step, hyper))
            # Rounded as it will be stored, so that a resumed run sees the same number.
            mu_product = _float32(mu_product * _float32(mu)) if single_precision else mu_product * mu
        clock = Clock(step, mu_product)
        k = coefficients(algorithm, clock, hyper)
        if isinstance(sum(k), complex):
            raise ArithmeticError("root of a negative number")
    except ArithmeticError as error:
        raise ValueError(
            f"{algorithm.name} cannot take step {step:g} with betas=({hyper.beta1}, {hyper.beta2}): {error}"
        ) from None
    return Tick(clock, k)


def _float32(x: float) -> float:
    return ctypes.c_float(x).value


class HostClocks(Clocks):
    """With tensor ops, one counter at a time. A parameter that is listed twice ticks twice."""

    def read(self, batch: Batch) -> Ticks:
        settings = {group: _with_floats(given) for group, given in batch.settings.items()}
        rows: dict[tuple[int, float, float, bool], int] = {}
        advanced: dict[int, Any] = {}
        distinct: list[Tick] = []
        index = []
        for member, group in enumerate(batch.groups):
            step, product = _counters(batch, member)
            count = advanced[id(step)] if id(step) in advanced else step.item()
            value = 1.0 if product is None else advanced.get(id(product), product.item())
            single_precision = product is not None and product.dtype == torch.float32
            row = rows.setdefault((group, count, value, single_precision), len(rows))
            if row == len(distinct):
                distinct.append(_tick_on_host(settings[group], count, value, single_precision))
            index.append(row)
            advanced[id(step)], advanced[id(product)] = distinct[row].clock
        return Ticks(distinct, index)

    @torch.no_grad()
    def advance(self, batch: Batch, ticks: Ticks, skip: bool | Tensor) -> None:
        for member, row in enumerate(ticks.rows):
            (step, product), clock = _counters(batch, member), ticks.distinct[row].clock
            step.fill_(clock.step)
            if product is not None:
                product.fill_(clock.mu_product)


class Cells(NamedTuple):
    """The memory of a parameter's counters. Only a step that has checked their addresses may touch it."""

    step: Any
    mu_product: Any = None


def cells(counters: Mapping[str, Tensor]) -> Cells:
    kinds: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}
    return Cells(**{key: kinds[x.dtype].from_address(x.data_ptr()) for key, x in counters.items()})


def _tabled(ticks: Iterable[Tick], rows: Sequence[int]) -> Ticks:
    """Without `distinct`: with many groups, so many live tuples would keep the garbage collector busy."""
    return Ticks((), rows, table=tables.host_coefficients(ticks))


# With `functional` or `step_in_backward`, one parameter after another asks for the same tick.
@functools.lru_cache(maxsize=4)
def _one_tick_for_all(count: int, settings: Settings, step: float, mu_product: float, single: bool) -> Ticks:
    distinct = [_tick_on_host(settings, step, mu_product, single)]
    return Ticks(distinct, array("q", [0]) * count, table=tables.host_coefficients(distinct))


class AddressedClocks(Clocks):
    """Through their addresses. A torch call for each would cost more than the update of a small tensor."""

    def __init__(self, members: Sequence[Cells]) -> None:
        self._steps, products = zip(*members)
        self._products = () if products[0] is None else products
        self._single_precision = isinstance(products[0], ctypes.c_float)

    def read(self, batch: Batch) -> Ticks:
        steps = [cell.value for cell in self._steps]
        products = [cell.value for cell in self._products] if self._products else [1.0]
        step, product, single = steps[0], products[0], self._single_precision
        groups = [*map(_with_floats, batch.settings.values())]
        if steps.count(step) == len(steps) and products.count(product) == len(products):
            if len(groups) == 1:
                return _one_tick_for_all(len(steps), groups[0], step, product, single)
            row_of = dict(zip(batch.settings, range(len(groups))))
            ticks = (_tick_on_host(settings, step, product, single) for settings in groups)
            return _tabled(ticks, [*map(row_of.__getitem__, batch.groups)])

        settings_of = dict(zip(batch.settings, groups))
        clocks = zip(batch.groups, steps, products if self._products else repeat(1.0))
        distinct: dict[tuple[int, float, float], int] = {}
        rows = [distinct.setdefault(clock, len(distinct)) for clock in clocks]
        return _tabled((_tick_on_host(settings_of[group], t, mu, single) for group, t, mu in distinct), rows)

    def advance(self, batch: Batch, ticks: Ticks, skip: bool | Tensor) -> None:
        if len(ticks.distinct) == 1:
            step, mu_product = ticks.distinct[0].clock
            for cell in self._steps:
                cell.value = step
            for cell in self._products:
                cell.value = mu_product
            return
        for cells, slot in ((self._steps, STEP), (self._products, MU_PRODUCT)):
            values = tables.column(ticks.table, slot.key)
            for cell, row in zip(cells, ticks.rows):
                cell.value = values[row]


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
    """A tick for each parameter, which autograd and Dynamo can follow. One listed twice ticks twice."""

    def read(self, batch: Batch) -> Ticks:
        advanced: dict[Tensor, Any] = {}
        distinct = []
        for member in range(len(batch.params)):
            settings, (step, product) = batch.settings_of(member), _counters(batch, member)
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
        for member, tick in enumerate(ticks.distinct):
            with torch.set_grad_enabled(batch.settings_of(member).options.differentiable):
                for counter, value in zip(_counters(batch, member), tick.clock):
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


def _scalars(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.view(()) if tensor.dim() else tensor for tensor in tensors]
