"""The `ema_decay` option, for the weights that no kernel visits.

A kernel moves the EMA of each element that it updates, as part of its format (`maths/formats/averaging.py`).
But every EMA has to move on every step. So a parameter without a gradient, and the rows that a sparse
gradient leaves out, take a pass of their own here. `tools/ema.py` gives the result to users.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from adamite import _torch
from adamite.engine import shards
from adamite.engine.listing import describe, listings
from adamite.engine.plan import Job
from adamite.kernels import memory, offload, sparse
from adamite.kernels.batch import Options, State
from adamite.kernels.safeguards import ScaleAndSkip
from adamite.kernels.tensor_ops import load_store
from adamite.maths.coefficients import Scalar, widest_float
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import averaging, storage
from adamite.maths.formats.dtypes import SIXTEEN_BIT, as_real
from adamite.maths.formats.master_bits import master_in
from adamite.maths.formats.slots import PARAM, SLOTS, STEP, WEIGHT_EMA, Slot
from adamite.maths.tracing.groups import Group, checked_number
from adamite.maths.tracing.program import common_scalars


class IdleParam(NamedTuple):
    """A parameter that has an EMA, but no gradient on this step."""

    param: Tensor
    # The entries of its state that the EMA depends on, or None if its group no longer wants an EMA.
    sources: State | None
    decay: Any
    moment_keys: tuple[str, ...]


def any_in(states: Mapping[Tensor, Any]) -> bool:
    return any([WEIGHT_EMA.key in state for state in states.values() if isinstance(state, dict)])  # noqa: C419


def find_idle(
    groups: Sequence[Group],
    states: Mapping[Tensor, State],
    options: Sequence[Options],
    active: Iterable[int],
    only_group: int | None = None,
) -> list[IdleParam]:
    """List the parameters that have an EMA and whose `id` is not `active`. `options` are each group's.

    A parameter without an EMA has not moved since averaging began, so its weight is its average.
    """
    idle, seen = [], set(active)
    for position, group_id, group, param, state in listings(groups, states):
        if only_group not in (None, group_id):
            continue
        # An emptied parameter has been retired, and has nothing left to average.
        if id(param) in seen or WEIGHT_EMA.key not in state or not param.numel():
            continue
        seen.add(id(param))
        try:
            sources = (
                checked_sources(param, state, options[group_id]) if options[group_id].state.ema else None
            )
        except ValueError as error:
            raise RuntimeError(f"{describe(groups, position)}: {error}") from None
        decay = 0.0 if sources is None else checked_number("ema_decay", group["ema_decay"])
        idle.append(IdleParam(param, sources, decay, options[group_id].rule.traits.adam_moments))
    return idle


def advance_idle(idle: Sequence[IdleParam], states: Mapping[Tensor, State], skip: bool | Tensor) -> None:
    """Move each EMA towards its unchanged weight, or drop it if it is no longer wanted."""
    for param, sources, decay, moment_keys in idle:
        if sources is None:
            del states[param][WEIGHT_EMA.key]
        elif is_compiling():  # A float decay becomes a tensor, so that a new value needs no new graph.
            one = torch.ones((), dtype=widest_float(param.device), device=param.device)
            _advance(_stored(param, sources, moment_keys), moment_keys, one - one * decay, skip)
        elif skip is not True:
            # State that was loaded in inference mode can be written only in it.
            with torch.inference_mode() if sources[WEIGHT_EMA.key].is_inference() else nullcontext():
                _advance(_stored(param, sources, moment_keys), moment_keys, 1 - decay, skip)


@torch.no_grad()
def run_with_sparse_gradients(job: Job, scale_and_skip: ScaleAndSkip) -> Tensor | None:
    """Run a job, and then move the EMA of every row of its tables, whether the gradient lists it or not."""
    batch, indices = job.batch, job.sparse_with_ema
    moment_keys = batch.options_of(0).rule.traits.adam_moments
    tables = [_stored(batch.params[index], batch.states[index], moment_keys) for index in indices]
    grads = [sparse.padded_gradient(job.kernel.tensors_of(batch, i), batch.options_of(i)) for i in indices]
    listed_rows = [tuple(_torch.sparse_parts(grad)[0]) for grad in grads]
    old_rows = [_rows_of(table, rows) for table, rows in zip(tables, listed_rows)]
    squares = job.kernel.run(batch, job.scalars, scale_and_skip)
    if scale_and_skip.skip:
        return squares
    for index, table, rows, old in zip(indices, tables, listed_rows, old_rows):
        scalars = common_scalars(batch.group_of(index), float(batch.states[index][STEP.key]))
        scalars, average = scalars._replace(ema_share=float(scalars.ema_share)), table[WEIGHT_EMA.key]
        _advance(table, moment_keys, scalars.ema_share)
        # The listed rows are worked out again, because a kernel may have visited one several times.
        weight = storage.load_weight(TENSOR_OPS, _rows_of(table, rows), average.dtype)
        average[rows] = storage.next_average(TENSOR_OPS, scalars, old, moment_keys, weight, average.dtype)
    return squares


@torch.no_grad()
def read(param: Tensor, state: State, options: Options) -> Tensor:
    """Return a copy of a parameter's EMA, with the weight wherever that has not started."""
    moment_keys, sources = options.rule.traits.adam_moments, checked_sources(param, state, options)
    sources = {key: x.to(param.device, copy=key == WEIGHT_EMA.key) for key, x in sources.items()}
    for average, piece in _pieces(_stored(param, sources, moment_keys)):
        weight = storage.load_weight(TENSOR_OPS, piece, average.dtype)
        average.copy_(
            averaging.load_average(TENSOR_OPS, piece, moment_keys, weight) + 0.0
        )  # This turns −0 into 0.
    copy: Tensor = sources[WEIGHT_EMA.key]
    return copy


def started_at(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Make an EMA that starts from this weight, for a parameter that gets one in mid-run."""
    average = weight.to(dtype, copy=True)
    values = as_real(shards.local(average))
    values.copy_(averaging.encode(TENSOR_OPS, values))
    return average


def checked_sources(param: Tensor, state: State, options: Options) -> State:
    """Pick the entries that an EMA depends on. Raise ValueError if one of them does not fit the parameter."""
    master = master_in(state, param, options.state) if param.dtype in SIXTEEN_BIT else None
    sources = {}
    for key in _source_keys(state, options.rule.traits.adam_moments):
        slot = options.rule.known_slots.get(key) or Slot(key)
        if not slot.is_master or (master and key == master.key):
            slot.check(state[key], param, options.state)
            sources[key] = state[key]
    for local in map(shards.local, (param, *sources.values())):
        if (span := memory.span(local)) and memory.is_freed(local, span.end):
            raise ValueError("it has an average, but its storage or that of its state has been freed")
    return sources


def _source_keys(state: Mapping[str, Tensor], moment_keys: Sequence[str]) -> list[str]:
    """List the EMA, the master, and the second moment, which helps to tell whether the EMA has started."""
    return [key for key in state if (key in SLOTS and key != STEP.key) or key in moment_keys[1:]]


def _stored(param: Tensor, state: Mapping[str, Tensor], moment_keys: Sequence[str]) -> dict[str, Tensor]:
    """Return this rank's part of the weight and of the sources, as real tensors that broadcast together."""
    sources = {key: state[key] for key in _source_keys(state, moment_keys)}
    stored = {key: as_real(shards.local(x)) for key, x in {PARAM: param, **sources}.items()}
    weight = stored[PARAM]
    return {key: x if x.dim() == weight.dim() else sparse.per_row(x, weight) for key, x in stored.items()}


@torch.no_grad()
def _advance(
    stored: Mapping[str, Tensor], moment_keys: Sequence[str], share: Scalar, skip: bool | Tensor = False
) -> None:
    """Move an EMA by this share of the way towards a weight that has not changed."""
    for average, piece in _pieces(stored):
        weight = storage.load_weight(TENSOR_OPS, piece, average.dtype)
        old = averaging.load_average(TENSOR_OPS, piece, moment_keys, weight)
        new = torch.lerp(old, weight, share.to(old).reshape(()) if isinstance(share, Tensor) else share)
        load_store.copy_unless(skip, average, averaging.encode(TENSOR_OPS, new))


def _pieces(stored: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Yield each piece of the EMA, with the same piece of all the tensors, moved to its device."""
    average = stored[WEIGHT_EMA.key]
    if is_compiling():
        yield average, dict(stored)
        return
    offload.wait_for(stored.values())
    count = 1 + average.numel() // load_store.piece_limit(average)
    for tensors in zip(*[x.chunk(count) if count > 1 else [x] for x in stored.values()]):
        piece = {key: x.to(average.device) for key, x in zip(stored, tensors)}
        yield piece[WEIGHT_EMA.key], piece


def _rows_of(table: Mapping[str, Tensor], rows: tuple[Tensor, ...]) -> dict[str, Tensor]:
    return {key: tensor[rows] for key, tensor in table.items()}
