"""Averaging the weights that no kernel visits: those of a parameter without a gradient, and the rows that a
sparse gradient leaves out. Every average has to move on every step, so here they take a pass of their own.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from adamite import _torch
from adamite.engine import shards
from adamite.kernels import offload, sparse
from adamite.kernels.batch import Batch, Verdict
from adamite.kernels.kernel import Run
from adamite.kernels.tensor_ops import load_store
from adamite.maths.coefficients import Scalar
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import averaging, storage
from adamite.maths.formats.slots import PARAM, SLOTS, STEP, WEIGHT_EMA
from adamite.maths.formats.storage import as_real
from adamite.maths.tracing.program import common


def sources_in(state: Mapping[str, Tensor], pair: Sequence[str]) -> list[str]:
    """The keys of what an average's next value depends on."""
    return [key for key in state if (key in SLOTS and key != STEP.key) or key in pair[1:]]


def stored_of(param: Tensor, state: Mapping[str, Tensor], pair: Sequence[str]) -> dict[str, Tensor]:
    """This rank's part of the weight and of its sources, as real tensors that broadcast together."""
    found = {key: state[key] for key in sources_in(state, pair)}
    stored = {key: as_real(shards.local(x)) for key, x in {PARAM: param, **found}.items()}
    weight = stored[PARAM]
    return {key: x if x.dim() == weight.dim() else sparse.per_row(x, weight) for key, x in stored.items()}


@torch.no_grad()
def advance(
    stored: Mapping[str, Tensor], pair: Sequence[str], share: Scalar, skip: bool | Tensor = False
) -> None:
    """Move an average towards a weight that has not changed."""
    for target, piece in _pieces(stored):
        weight = storage.load_weight(TENSOR_OPS, piece, target.dtype)
        old = storage.load_average(TENSOR_OPS, piece, pair, weight)
        own_share = share.to(old).reshape(()) if isinstance(share, Tensor) else share
        load_store.copy_unless(skip, target, averaging.marked(TENSOR_OPS, torch.lerp(old, weight, own_share)))


def start(stored: Mapping[str, Tensor], pair: Sequence[str]) -> None:
    """Give an average the weight's value wherever it has not started."""
    for target, piece in _pieces(stored):
        weight = storage.load_weight(TENSOR_OPS, piece, target.dtype)
        target.copy_(storage.load_average(TENSOR_OPS, piece, pair, weight) + 0.0)  # The sum turns −0 into 0.


def _pieces(stored: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
    """Each part of the average, with the same part of all the tensors on its device."""
    whole = stored[WEIGHT_EMA.key]
    if is_compiling():
        yield whole, dict(stored)
        return
    offload.wait_for(stored.values())
    count = 1 + whole.numel() // load_store.piece_limit(whole)
    for tensors in zip(*[x.chunk(count) if count > 1 else [x] for x in stored.values()]):
        piece = {key: x.to(whole.device) for key, x in zip(stored, tensors)}
        yield piece[WEIGHT_EMA.key], piece


@torch.no_grad()
def run_and_average_all_rows(run: Run, batch: Batch, indices: Sequence[int], verdict: Verdict) -> None:
    """`indices` are those of the parameters that have an average and a sparse gradient."""
    pair = batch.settings_of(0).options.rule.traits.moments
    tables = [stored_of(batch.params[index], batch.states[index], pair) for index in indices]
    listed = [tuple(_torch.sparse_parts(batch.grads[index])[0]) for index in indices]
    before = [_rows(table, rows) for table, rows in zip(tables, listed)]
    run(verdict)
    if verdict.skip:
        return
    for index, table, rows, old in zip(indices, tables, listed, before):
        k, average = (
            common(batch.settings_of(index).group, float(batch.states[index][STEP.key])),
            table[WEIGHT_EMA.key],
        )
        k = k._replace(ema_share=float(k.ema_share))
        advance(table, pair, k.ema_share)
        # The listed rows are worked out again, because a kernel may have visited one several times.
        weight = storage.load_weight(TENSOR_OPS, _rows(table, rows), average.dtype)
        average[rows] = storage.next_average(TENSOR_OPS, k, old, pair, weight, average.dtype)


def _rows(table: Mapping[str, Tensor], rows: tuple[Tensor, ...]) -> dict[str, Tensor]:
    return {key: tensor[rows] for key, tensor in table.items()}
