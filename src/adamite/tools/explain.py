"""`explain`, which tabulates the kernel that each parameter is routed to, and why."""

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


class _ParamSize(NamedTuple):
    name: str
    elements: int
    state_bytes: int


def explain(optimizer: torch.optim.Optimizer) -> str:
    """Return a table of the path that each parameter takes, the reason, and the bytes of its state.

    A parameter that has been stepped shows the path that it last took. Any other shows the path that it
    would take with an ordinary gradient. For a sharded parameter, only this rank's shard is counted.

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
    sizes_by_line: dict[tuple[str, ...], list[_ParamSize]] = defaultdict(list)
    for cells, size in _describe_params(optimizer):
        sizes_by_line[cells].append(size)

    lines = [_HEADINGS, *((*cells, *_totals(sizes), _names(sizes)) for cells, sizes in sizes_by_line.items())]
    lines.append(
        ("total", "", "", "", "", *_totals([size for sizes in sizes_by_line.values() for size in sizes]), "")
    )
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join(
        "  ".join(
            cell.rjust(width) if heading in _NUMERIC else cell.ljust(width)
            for heading, cell, width in zip(_HEADINGS, line, widths)
        ).rstrip()
        for line in lines
    )


def _totals(sizes: list[_ParamSize]) -> tuple[str, ...]:
    totals = len(sizes), sum(size.elements for size in sizes), sum(size.state_bytes for size in sizes)
    return tuple(f"{total:,}" for total in totals)


def _names(sizes: list[_ParamSize]) -> str:
    return ", ".join(size.name for size in sizes[:_NAMES_SHOWN]) + (
        ", ..." if len(sizes) > _NAMES_SHOWN else ""
    )


def _describe_params(optimizer: Optimizer) -> Iterator[tuple[tuple[str, ...], _ParamSize]]:
    """Yield each parameter's first five cells, which decide its line of the table, and its size."""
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
        state_bytes = sum(shards.local(value).nbytes for value in state.values() if isinstance(value, Tensor))
        cells = (str(group_id), path, reason, str(param.dtype).removeprefix("torch."), str(local.device))
        yield cells, _ParamSize(labels[position], 0 if is_lazy(param) else local.numel(), state_bytes)
