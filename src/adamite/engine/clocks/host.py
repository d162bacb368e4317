"""Counters that the host can read.

Coefficients are floats, computed once for all parameters of a group that have made the same number of steps.
"""

import ctypes
import functools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adamite.engine.checks import check_rates
from adamite.engine.clocks.base import Clocks, counters_of
from adamite.kernels import tables
from adamite.kernels.batch import AlikeSettings, Batch, Settings, Tick, Ticks
from adamite.maths.algorithms import BUILT_IN
from adamite.maths.coefficients import Clock, coefficients
from adamite.maths.slots import MU_PRODUCT, STEP

_CELL_TYPES: dict[torch.dtype, Any] = {torch.float32: ctypes.c_float, torch.float64: ctypes.c_double}


def _with_floats(settings: Settings) -> Settings:
    if not settings.has_tensors:
        return settings
    hyper = settings.hyper.converted(lambda name, value: float(value))
    check_rates(hyper)  # A rate that was given as a tensor could not be checked until it was read.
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
    """Reads and writes each counter with tensor ops. A parameter that is listed twice advances twice."""

    def read(self, batch: Batch) -> Ticks:
        settings = {group: _with_floats(given) for group, given in batch.settings.items()}
        rows: dict[tuple[int, float, float, bool], int] = {}
        advanced: dict[int, Any] = {}
        distinct: list[Tick] = []
        index = []
        for group, (step, product) in zip(batch.groups, counters_of(batch)):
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
        for row, (step, product) in zip(ticks.rows, counters_of(batch)):
            clock = ticks.distinct[row].clock
            step.fill_(clock.step)
            if product is not None:
                product.fill_(clock.mu_product)


class Cells(NamedTuple):
    """The memory of a parameter's counters. Only a step that has checked their addresses may touch it."""

    step: Any
    mu_product: Any = None


def cells(counters: Iterable[Tensor]) -> Cells:
    """`counters` are in the order of their slots."""
    return Cells(*[_CELL_TYPES[counter.dtype].from_address(counter.data_ptr()) for counter in counters])


def _one_tick_for_all(count: int, settings: Settings, step: float, mu_product: float, single: bool) -> Ticks:
    distinct = [_tick_on_host(settings, step, mu_product, single)]
    return Ticks(distinct, array("q", [0]) * count, table=tables.host_coefficients(distinct))


# With `functional` or `step_in_backward`, one parameter after another asks for the same tick.
_recent_tick_for_all = functools.lru_cache(maxsize=4)(_one_tick_for_all)


def _table_of_groups(groups: Mapping[int, Settings], step: float, mu_product: float, single: bool) -> Any:
    """A row of coefficients for each group, all of which have made as many steps."""
    if isinstance(groups, AlikeSettings) and (algorithm := groups.sample.options.state.algorithm) in BUILT_IN:
        clock, _ = _tick_on_host(groups.sample, step, mu_product, single)
        rates: dict[str, Any] = {name: np.frombuffer(column) for name, column in groups.columns().items()}
        k = coefficients(algorithm, clock, groups.sample.hyper._replace(**rates))
        return tables.broadcast_coefficients(Tick(clock, k), len(groups))
    ticks = (_tick_on_host(_with_floats(settings), step, mu_product, single) for settings in groups.values())
    return tables.host_coefficients(ticks)


class AddressedClocks(Clocks):
    """Reads and writes counters through their addresses.

    A torch call for each would cost more than the update of a small tensor.
    """

    def __init__(self, members: Sequence[Cells]) -> None:
        self._steps, products = zip(*members)
        self._products = () if products[0] is None else products
        self._single_precision = isinstance(products[0], ctypes.c_float)

    def read(self, batch: Batch) -> Ticks:
        steps = [cell.value for cell in self._steps]
        products = [cell.value for cell in self._products] if self._products else [1.0]
        step, product, single = steps[0], products[0], self._single_precision
        groups = batch.settings
        if steps.count(step) == len(steps) and products.count(product) == len(products):
            if len(groups) == 1:
                settings = _with_floats(groups[batch.groups[0]])
                can_reuse = len(steps) == 1 and settings.options.state.algorithm in BUILT_IN
                tick_for_all = _recent_tick_for_all if can_reuse else _one_tick_for_all
                return tick_for_all(len(steps), settings, step, product, single)
            row_of = dict(zip(groups, range(len(groups))))
            rows = [*map(row_of.__getitem__, batch.groups)]
            return Ticks((), rows, table=_table_of_groups(groups, step, product, single))

        settings_of = {group: _with_floats(given) for group, given in groups.items()}
        clocks = zip(batch.groups, steps, products if self._products else repeat(1.0))
        distinct: dict[tuple[int, float, float], int] = {}
        rows = [distinct.setdefault(clock, len(distinct)) for clock in clocks]
        ticks = (_tick_on_host(settings_of[group], t, mu, single) for group, t, mu in distinct)
        return Ticks((), rows, table=tables.host_coefficients(ticks))

    def advance(self, batch: Batch, ticks: Ticks, skip: bool | Tensor) -> None:
        if len(ticks.distinct) == 1:
            step, mu_product = ticks.distinct[0].clock
            for cell in self._steps:
                cell.value = step
            for cell in self._products:
                cell.value = mu_product
            return
        for cells, slot in ((self._steps, STEP), (self._products, MU_PRODUCT)):
            values = ticks.table[tables.WHOLE_COLUMN[slot.key]]
            for cell, row in zip(cells, ticks.rows):
                cell.value = values[row]
