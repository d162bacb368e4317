"""What the kernels in Python and the compiled loops agree on.

A loop is handed a job: an array of int64, in the order of one of the tuples below. A field that
stands for an array holds its address.
"""

import functools
from array import array
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from adamite.kernels import tables
from adamite.kernels.batch import Batch, Ticks, Verdict

# The gradient norm keeps a partial sum for each chunk of this many elements.
CHUNK = 4096
# A thread takes this many elements at a time. For fewer, waking it costs more than it saves.
BLOCK = 8 * CHUNK

# What to do with a sparse row that is listed twice.
DUPLICATES = {"sum": 0, "mean": 1, "each": 2}


class DenseJob(NamedTuple):
    """The tensors lie end to end in one index space. Tensor `i` runs from `bounds[i]` to `bounds[i + 1]`."""

    tensors: int
    bounds: int
    grads: int
    addresses: int
    address_stride: int
    coefficients: int
    # Which row of coefficients each tensor takes.
    coefficient_rows: int
    may_flush: int
    # The blocks are divided into a share for each thread. `tickets` counts how many of each have been taken.
    blocks: int
    shares: int
    tickets: int


class SquaresJob(NamedTuple):
    tensors: int
    bounds: int
    grads: int
    # A float64 for each chunk.
    sums: int


class RowsJob(NamedTuple):
    # The gradient's row numbers, sorted, and the place at which it listed each.
    numbers: int
    listings: int
    # How many distinct rows there are, and where the run of each starts in `numbers`.
    rows: int
    bounds: int
    rows_in_block: int
    width: int
    values: int
    value_stride: int
    scratch: int
    scratch_stride: int
    addresses: int
    coefficients: int
    duplicates: int
    may_flush: int


class Terms(NamedTuple):
    """Which of the rule's optional terms a step has.

    The loop has a faster variant for each such pair. It serves steps with β₁ > ½ that are past RAdam's
    warm-up, and in which all parameters have the same terms. Other steps take a general variant.
    """

    l2: bool
    gradient: bool


_pick_columns = itemgetter(*[tables.WHOLE_COLUMN[name] for name in ("beta1", "root_scale", "l2", "gradient")])


def terms_of(ticks: Ticks) -> Terms | None:
    """None if the step needs the general variant."""
    return None if ticks.on_device else _terms_on_host(ticks)


# With `functional` or `step_in_backward`, one parameter after another is given the same `Ticks`.
@functools.lru_cache(maxsize=4)
def _terms_on_host(ticks: Ticks) -> Terms | None:
    # The margins keep all this true of the coefficients once they are float32.
    beta1, root_scale, l2, gradient = _pick_columns(ticks.table)
    if not (min(beta1) > 0.51 and min(root_scale) > 1e-30):
        return None
    for values in (l2, gradient):
        if any(values) and min(map(abs, values)) < 1e-30:
            return None
    return Terms(any(l2), any(gradient))


def may_flush(batch: Batch) -> bool:
    """Flushing denormals can take about 3e-18 off √v, which must be small beside eps."""
    for settings in batch.settings_apart_from_rates():
        eps = settings.hyper.eps
        if type(eps) is not float or eps < 1e-15:
            return False
    return True


def coefficient_table(ticks: Ticks, verdict: Verdict) -> "array[float] | Tensor":
    if ticks.on_device:
        return tables.device_coefficients(ticks, verdict)
    table: array[float] = ticks.table
    if isinstance(verdict.scale, Tensor):
        table = table[:]  # Another step may be given the same ticks.
        np.asarray(table)[tables.WHOLE_COLUMN["scale"]] *= float(verdict.scale)
    return table


def address_of(values: "array[Any] | NDArray[Any] | Tensor") -> int:
    if isinstance(values, array):
        address, _ = values.buffer_info()
        return address
    return values.data_ptr() if isinstance(values, Tensor) else values.ctypes.data
