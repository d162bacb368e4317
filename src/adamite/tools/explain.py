"""A table of which parameters take which path."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite.engine import shards
from adamite.engine.examine import predict_route
from adamite.engine.listing import listings
from adamite.optimizers.base import Optimizer, unwrapped

_HEADINGS = ("group", "path", "reason", "dtype", "device", "tensors", "elements", "state bytes", "parameters")
_NUMERIC = ("tensors", "elements", "state bytes")
_NAMES_SHOWN = 3


class _Row(NamedTuple):
    name: str
    elements: int
    state_bytes: int


def explain(optimizer: torch.optim.Optimizer) -> str:
    """A table of the path each parameter takes, the reason, and the bytes of its state.

    A parameter that has been stepped shows the path it last took; any other, the one it would
    take with an ordinary gradient. Sharded parameters count this rank's part.

    Examples:
        >>> import adamite
        >>> print(explain(adamite.AdamW([torch.zeros(8, requires_grad=True)])))
        group  path   reason          dtype    device  tensors  elements  state bytes  parameters
        0      fused  default on cpu  float32  cpu           1         8            0  0
        total                                                1         8            0
    """
    # ZeRO keeps this rank's optimizer as `optim`, and may itself be wrapped.
    optimizer = getattr(optimizer, "optimizer", optimizer)
    optimizer = unwrapped(getattr(optimizer, "optim", optimizer), "explain")
    alike: dict[tuple[str, ...], list[_Row]] = defaultdict(list)
    for key, row in _rows(optimizer):
        alike[key].append(row)

    lines = [_HEADINGS, *((*key, *_totals(rows), _names(rows)) for key, rows in alike.items())]
    lines.append(("total", "", "", "", "", *_totals([row for rows in alike.values() for row in rows]), ""))
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if heading in _NUMERIC else cell.ljust(width)
            for heading, cell, width in zip(_HEADINGS, line, widths)
        ).rstrip()
        for line in lines
    )


def _totals(rows: list[_Row]) -> tuple[str, ...]:
    return f"{len(rows):,}", f"{sum(r.elements for r in rows):,}", f"{sum(r.state_bytes for r in rows):,}"


def _names(rows: list[_Row]) -> str:
    return ", ".join(row.name for row in rows[:_NAMES_SHOWN]) + (", ..." if len(rows) > _NAMES_SHOWN else "")


def _rows(optimizer: Optimizer) -> Iterator[tuple[tuple[str, ...], _Row]]:
    runtime = optimizer._runtime_state
    labels = [
        str(group["param_names"][index] if index < len(group.get("param_names", ())) else index)
        for group in optimizer.param_groups
        for index in range(len(group["params"]))
    ]
    for position, group_id, group, param, state in listings(optimizer.param_groups, optimizer.state):
        options, local = optimizer._options_for_group(group), shards.local(param)
        if state and (route := runtime.planner.last_route(position, options, group)):
            path, reason = route.kernel.name, route.reason
        else:
            path, reason = predict_route(param, state, options, group)
        size = sum(shards.local(x).nbytes for x in state.values() if isinstance(x, Tensor))
        key = (str(group_id), path, reason, str(param.dtype).removeprefix("torch."), str(local.device))
        yield key, _Row(labels[position], 0 if is_lazy(param) else local.numel(), size)
