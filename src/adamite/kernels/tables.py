"""The tables that the compiled kernels read: a row of addresses for each parameter, and the coefficients."""

from array import array
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adamite.kernels.batch import Batch, Tick, Ticks, Verdict
from adamite.kernels.devices import scalar_for
from adamite.kernels.kernel import Member
from adamite.maths.coefficients import Clock, Coefficients
from adamite.maths.storage import Formats

# A row of the address table, in int64, has these columns and then the address of each stored array.
# Gradients move from step to step, so their addresses are passed beside the table.
_PLACE_COLUMNS = ("size", "first_element")
SIZE, FIRST_ELEMENT = range(len(_PLACE_COLUMNS))
FIRST_ADDRESS = len(_PLACE_COLUMNS)

# The columns of the coefficient table, in float64.
COEFFICIENT_COLUMNS = (*Coefficients._fields, *Clock._fields, "skip")
COLUMN = {name: index for index, name in enumerate(COEFFICIENT_COLUMNS)}
SCALE, SKIP = COLUMN["scale"], COLUMN["skip"]
# Each as a slice of the flat table.
WHOLE_COLUMN = {name: slice(index, None, len(COLUMN)) for name, index in COLUMN.items()}


def address_columns(formats: Formats) -> tuple[str, ...]:
    return *_PLACE_COLUMNS, *formats.stored


def row_head(param: Tensor) -> bytes:
    """The columns before the addresses. The first element's number is left for `address_table` to fill in."""
    head = array("q", [0] * FIRST_ADDRESS)
    head[SIZE] = param.numel() * (2 if param.is_complex() else 1)
    return head.tobytes()


def address_table(members: Sequence[Member], batch: Batch) -> "array[int]":
    """A row for each parameter, flat. NumPy would take longer to get going than this takes in all."""
    table = array("q", b"".join(map(attrgetter("addresses"), members)))
    if batch.shards:
        width = len(table) // len(members)
        table[FIRST_ELEMENT::width] = array("q", [shard.first_element for shard in batch.shards])
    return table


def host_coefficients(ticks: Iterable[Tick]) -> "array[float]":
    """A row for each tick, flat."""
    values: list[Any] = []
    for clock, k in ticks:
        values += k
        values += clock
        values.append(0.0)
    return array("d", values)


def broadcast_coefficients(tick: Tick, rows: int) -> "array[float]":
    """The same, from one tick in which some coefficients are NumPy arrays with a value for each row."""
    table = np.zeros((rows, len(COLUMN)))
    for index, value in enumerate((*tick.k, *tick.clock)):
        table[:, index] = value
    return array("d", table.tobytes())


@torch.no_grad()
def device_coefficients(ticks: Ticks, verdict: Verdict) -> Tensor:
    """A row for each parameter, flat, with the verdict in it."""
    groups = [_stacked_rows(tick, verdict) for tick in ticks.distinct]
    return (torch.cat(groups) if len(groups) > 1 else groups[0]).view(-1)


def _stacked_rows(tick: Tick, verdict: Verdict) -> Tensor:
    step: Any = tick.clock.step
    row = (*tick.k._replace(scale=tick.k.scale * verdict.scale), *tick.clock, verdict.skip)
    zero = torch.zeros_like(step)
    return torch.stack([zero + scalar_for(step.device, x, step.dtype) for x in row], dim=1)


def coefficient_rows(ticks: Ticks) -> Sequence[int]:
    """Which row of the coefficient table each parameter takes."""
    return range(len(ticks.rows)) if ticks.on_device else ticks.rows
