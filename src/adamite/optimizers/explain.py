"""A table of which parameters take which path."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from adamite.engine import routing, shards
from adamite.kernels import memory
from adamite.kernels.batch import Entry, Options, ParameterError
from adamite.maths import slots
from adamite.maths.storage import formats_of
from adamite.optimizers import state as states
from adamite.optimizers.base import AdamFamily, internals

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
    for inner in ("optimizer", "optim"):  # Accelerate's and Lightning's wrappers, then ZeRO's.
        optimizer = getattr(optimizer, inner, optimizer)
    if not isinstance(optimizer, AdamFamily):
        kind = type(optimizer)
        raise TypeError(f"explain() needs an Adamite optimizer, not a {kind.__module__}.{kind.__name__}")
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


def _rows(optimizer: AdamFamily) -> Iterator[tuple[tuple[str, ...], _Row]]:
    schema, stepper, _ = internals(optimizer)
    position = 0
    for number, group in enumerate(optimizer.param_groups):
        options, names = schema.options(group), group.get("param_names", ())
        for index, param in enumerate(group["params"]):
            state, local = optimizer.state.get(param, {}), shards.local(param)
            if state and (route := stepper.plan.last_route(position, options)):
                path, reason = route.path.value, route.reason
            else:
                path, reason = _forecast(param, options)
            size = sum(shards.local(x).nbytes for x in state.values() if isinstance(x, Tensor))
            elements = 0 if is_lazy(param) else local.numel()
            key = (str(number), path, reason, str(param.dtype).removeprefix("torch."), str(local.device))
            yield key, _Row(str(names[index] if index < len(names) else index), elements, size)
            position += 1


def _forecast(param: Tensor, options: Options) -> tuple[str, str]:
    if is_lazy(param):
        return "none", "not initialized yet"
    if not param.requires_grad and param.grad is None:
        return "none", "does not require a gradient"
    weight = shards.local(param.detach())
    grad = weight if param.grad is None else shards.local(param.grad)
    arrays, counters = {}, {}
    for slot in slots.present(param.dtype, options.state):
        if slot.is_counter:
            counters[slot.key] = states.counter(0, param, options)
        else:
            # Left unwritten, so that its pages are never allocated.
            dtype = slot.dtype(param.dtype, options.state)
            arrays[slot.key] = weight if dtype == weight.dtype else torch.empty_like(weight, dtype=dtype)
    entry, formats = Entry(weight, grad, arrays), formats_of(weight, grad, arrays, options.state)
    try:
        path, reason = routing.choose(entry, counters, formats, options, memory.span(weight) is not None)
    except ParameterError as error:
        return "none", error.problem
    return path.value, reason
