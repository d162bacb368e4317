"""The average of a table's weights. A kernel visits only the rows that a sparse gradient lists, but the
average of every row has to move, so here it takes a pass of its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import load_store
from adamite.kernels.batch import Batch, Entry, Ticks, Verdict
from adamite.kernels.kernel import Run
from adamite.maths import storage
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.slots import SLOTS, WEIGHT_EMA


def run_and_average_all_rows(
    run: Run, batch: Batch, ticks: Ticks, indices: Sequence[int], verdict: Verdict
) -> None:
    """`indices` are those of the parameters that have an average and a sparse gradient."""
    tables = [_table(batch, index) for index in indices]
    listed = [tuple(_torch.sparse_parts(table.grad)[0]) for table in tables]
    averages = [table.arrays[WEIGHT_EMA.key] for table in tables]
    before = [average[rows] for average, rows in zip(averages, listed)]
    run(verdict)
    if verdict.skip:
        return
    # Undo the kernel's share of the work, so that one pass can treat all rows alike.
    for average, rows, values in zip(averages, listed, before):
        average[rows] = values
    for index, table in zip(indices, tables):
        _average(table.stored(), float(ticks.distinct[ticks.rows[index]].k.ema_share))


def _table(batch: Batch, index: int) -> Entry:
    masters = [key for key in batch.states[index] if key in SLOTS and SLOTS[key].is_master]
    return batch.entry(index, [WEIGHT_EMA.key, *masters])


@torch.no_grad()
def _average(stored: dict[str, Tensor], share: float) -> None:
    """In pieces, because a 16-bit weight has to be widened first."""
    whole = stored[WEIGHT_EMA.key]
    pieces = 1 + whole.numel() // load_store.piece_limit(whole)
    for tensors in zip(*[tensor.chunk(pieces) for tensor in stored.values()]):
        piece = dict(zip(stored, tensors))
        piece[WEIGHT_EMA.key].lerp_(storage.load_weight(TENSOR_OPS, piece, whole.dtype), share)
