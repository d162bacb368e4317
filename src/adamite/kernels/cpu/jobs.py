"""What the kernels in Python and the compiled loops agree on.

A loop is handed a job: an array of int64, in the order of one of the tuples below. A field that
stands for an array holds its address.
"""

from array import array
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from adamite.kernels.safeguards import ScaleAndSkip
from adamite.kernels.scalars import HostScalars
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.program import MAY_FLUSH, SCALE, KernelBody

# A tensor is cut into chunks of this many elements. A sum has a part for each, so threads cannot change it.
CHUNK = 4096
# A thread takes this many elements at a time. For fewer, waking it costs more than it saves.
BLOCK = 8 * CHUNK

# What to do with a sparse row that is listed twice.
DUPLICATES = {"sum": 0, "mean": 1, "each": 2}


class Variant(NamedTuple):
    """All that a compiled loop depends on."""

    formats: Formats
    body: KernelBody
    # The columns whose value is worked into the code, so that a term which no row has costs nothing.
    known: tuple[tuple[int, bool], ...] = ()


# For each formats and body, the known conditions that have a loop of their own.
_specialized: dict[tuple[Formats, KernelBody], set[Any]] = {}
_MOST_SPECIALIZED = 8


def variant_of(formats: Formats, scalars: HostScalars) -> Variant:
    """Only the first few combinations get a loop. The one that knows no condition gives the same bits."""
    program = scalars.program
    known = tuple((i, x) for i, x in zip(program.step_conditions, scalars.known) if x is not None)
    compiled = _specialized.setdefault((formats, program.body), set())
    if len(compiled) < _MOST_SPECIALIZED:
        compiled.add(known)
    return Variant(formats, program.body, known if known in compiled else ())


class DenseJob(NamedTuple):
    """Each gradient's address follows these words, and then a zero for each share.

    The blocks are divided into a share for each thread, and those zeros count how many of each are taken.
    """

    tensors: Any
    # Tensor `i` has the chunks from `bounds[i]` to `bounds[i + 1]`.
    bounds: Any
    addresses: Any
    address_stride: Any
    scalars: Any
    # Which row of scalars each tensor takes.
    rows: Any
    # A float64 for each chunk and sum.
    partials: Any
    shares: Any


class RowsJob(NamedTuple):
    # The gradient's row numbers, sorted, and the place at which it listed each.
    numbers: Any
    listings: Any
    # How many distinct rows there are, and where the run of each starts in `numbers`.
    rows: Any
    bounds: Any
    rows_in_block: Any
    width: Any
    values: Any
    value_stride: Any
    scratch: Any
    scratch_stride: Any
    addresses: Any
    scalars: Any
    duplicates: Any
    # A row of `Squares` for each block.
    partials: Any


def scalars_with(scale_and_skip: ScaleAndSkip, scalars: HostScalars) -> "array[float]":
    """Denormals are flushed only if every row allows it."""
    values: array[float] = scalars.values
    width = scalars.program.body.width
    if type(scale_and_skip.scale) is float and len(values) == width:
        return values
    is_scaled, is_mixed = (
        isinstance(scale_and_skip.scale, Tensor),
        len(values) > width and 0 in values[MAY_FLUSH::width],
    )
    if is_scaled or is_mixed:
        values = values[:]
        np.asarray(values)[SCALE::width] *= float(scale_and_skip.scale)
        np.asarray(values)[MAY_FLUSH::width] *= not is_mixed
    return values


def address_of(values: "array[Any] | NDArray[Any] | Tensor") -> int:
    if isinstance(values, array):
        address, _ = values.buffer_info()
        return address
    return values.data_ptr() if isinstance(values, Tensor) else values.ctypes.data
