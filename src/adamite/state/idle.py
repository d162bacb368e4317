"""The averages of the parameters that a step does not update, because they have no gradient."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from adamite.engine import averages, shards
from adamite.kernels import memory
from adamite.kernels.batch import Options, State
from adamite.maths.coefficients import Scalar, widest_float
from adamite.maths.formats.slots import WEIGHT_EMA, Slot
from adamite.maths.tracing.groups import checked_number
from adamite.optimizers.arguments import Group
from adamite.optimizers.schema import Schema, describe
from adamite.state import arrays, masters


class Idle(NamedTuple):
    param: Tensor
    # The part of its state that `averages.stored_of` takes, or None if its average is no longer wanted.
    sources: State | None
    decay: Scalar
    pair: tuple[str, ...]


def find(
    optimizer: Optimizer, schema: Schema, active: Iterable[Tensor], updated: Iterable[int]
) -> list[Idle]:
    """Those that have an average, and are neither `active` nor, by their `id`, `updated` already.

    A parameter without one has not moved since averaging began, so its weight is its average.
    """
    key = WEIGHT_EMA.key
    if not any([key in state for state in optimizer.state.values() if isinstance(state, dict)]):  # noqa: C419
        return []
    found: list[Idle] = []
    seen, first = {*map(id, active), *updated}, 0
    for group in optimizer.param_groups:
        found += _in_group(optimizer, schema, group, first, seen)
        first += len(group["params"])
    return found


def _in_group(
    optimizer: Optimizer, schema: Schema, group: Group, first: int, seen: set[int]
) -> Iterator[Idle]:
    options = None
    for position, param in enumerate(group["params"], first):
        # An emptied parameter has been retired, and has nothing left to average.
        if (
            id(param) not in seen
            and WEIGHT_EMA.key in (state := optimizer.state.get(param, {}))
            and param.numel()
        ):
            seen.add(id(param))
            options = options or schema.options(group)
            try:
                sources = sources_of(param, state, options) if options.state.ema else None
            except ValueError as error:
                raise RuntimeError(f"{describe(optimizer.param_groups, position)}: {error}") from None
            decay = 0.0 if sources is None else checked_number("ema_decay", group["ema_decay"])
            yield Idle(param, sources, decay, options.rule.traits.moments)


def sources_of(param: Tensor, state: State, options: Options) -> State:
    """The tensors that the average depends on. Raises ValueError if one of them does not fit."""
    master = masters.slot_of(param, state, options) if masters.is_narrow(param) else None
    found = [
        options.rule.known.get(key, Slot(key))
        for key in averages.sources_in(state, options.rule.traits.moments)
    ]
    wanted = [slot for slot in found if not slot.is_master or slot is master]
    for slot in wanted:
        if problem := arrays.problem(slot, state[slot.key], param, options):
            raise ValueError(problem)
    sources = {slot.key: state[slot.key] for slot in wanted}
    for part in map(shards.local, (param, *sources.values())):
        if (where := memory.span(part)) and memory.is_freed(part, where.end):
            raise ValueError("it has an average, but its storage or that of its state has been freed")
    return sources


def advance(idle: Sequence[Idle], states: Mapping[Tensor, State], skip: bool | Tensor) -> None:
    for param, sources, decay, pair in idle:
        if sources is None:
            del states[param][WEIGHT_EMA.key]
        elif skip is not True:
            # State that was loaded in inference mode can be written only in it.
            with torch.inference_mode() if sources[WEIGHT_EMA.key].is_inference() else nullcontext():
                averages.advance(averages.stored_of(param, sources, pair), pair, 1 - decay, skip)


def list_for_tracing(
    optimizer: Optimizer, schema: Schema, group: Group, first: int, *lists: list[Any]
) -> None:
    """Add one group's idle parameters, the keys of their sources, and those tensors to the three lists."""
    params, keys, tensors = lists
    active = {id(param) for param in group["params"] if param.grad is not None}
    for param, sources, *_ in _in_group(optimizer, schema, group, first, active):
        if sources is None:
            del optimizer.state[param][WEIGHT_EMA.key]
        else:
            params.append(param)
            keys.append(tuple(sources))
            tensors += sources.values()


def advance_traced(idle: Sequence[Any], skip: bool | Tensor) -> None:
    for param, sources, decay, pair in idle:
        # A float decay becomes a tensor, so that a new value needs no new graph.
        one = torch.ones((), dtype=widest_float(param.device), device=param.device)
        averages.advance(averages.stored_of(param, sources, pair), pair, one - one * decay, skip)
