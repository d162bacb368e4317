"""The interface between the CPU kernels in Python and their compiled loops.

A loop is compiled for a `LoopSpec`. It is called with the address of an array of int64, whose fields are
those of one of the `Arguments` tuples. A field that stands for an array holds that array's address.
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

# A tensor is cut into chunks of this many elements. Each chunk has its own partial sum, so that a total does
# not depend on the number of threads.
CHUNK = 4096
# A thread takes a block of this many elements at a time. For fewer, waking it costs more than it saves.
BLOCK = 8 * CHUNK

# The code for each way to treat a row that a sparse gradient lists twice.
DUPLICATES = {"sum": 0, "mean": 1, "each": 2}


class LoopSpec(NamedTuple):
    """Everything that a loop's machine code depends on."""

    formats: Formats
    body: KernelBody
    # The conditions that are compiled in as constants, as (column, value). A term that is off costs nothing.
    known_conditions: tuple[tuple[int, bool], ...] = ()


# For each formats and body, the combinations of known conditions that have been given a loop of their own.
_specialized: dict[tuple[Formats, KernelBody], set[Any]] = {}
_MOST_SPECIALIZED = 8


def loop_spec(formats: Formats, scalars: HostScalars) -> LoopSpec:
    """Choose the loop for these scalars.

    Only the first few combinations of conditions get a specialized loop. Later ones share the loop that reads
    every condition at run time, which gives the same bits.
    """
    program = scalars.program
    known = tuple(
        (column, value) for column, value in zip(program.step_conditions, scalars.known) if value is not None
    )
    specialized = _specialized.setdefault((formats, program.body), set())
    if len(specialized) < _MOST_SPECIALIZED:
        specialized.add(known)
    return LoopSpec(formats, program.body, known if known in specialized else ())


class DenseArguments(NamedTuple):
    """The arguments of a loop over dense tensors.

    Two arrays follow these fields in memory. The first has each gradient's address. The second has a counter
    for each share, which starts at zero and says how many of that share's blocks have been taken.
    """

    tensor_count: Any
    # Tensor `i` has the chunks from `chunk_bounds[i]` to `chunk_bounds[i + 1]`.
    chunk_bounds: Any
    address_table: Any
    # The bytes in a row of the address table.
    address_stride: Any
    scalars: Any
    # For each tensor, the index of its row of scalars.
    scalar_rows: Any
    # The output of a loop that sums: a float64 for each chunk and each sum.
    partial_sums: Any
    # The blocks are divided into this many shares, one for each thread.
    share_count: Any


class MatrixArguments(NamedTuple):
    """The arguments of a loop of a rule with values for rows or columns.

    Each gradient's address follows these fields in memory, and then the count of the tasks that are taken.
    """

    task_count: Any
    # The fields of a `Task` for each.
    tasks: Any
    scalars: Any
    partial_sums: Any
    tensor_count: Any
    # A row has the address of each array of `LoopSpec.formats`, or its offset if it is in `scratch`.
    address_table: Any
    scalar_rows: Any
    scratch: Any
    # Each thread has a buffer of one chunk for each of the body's keys.
    buffers: Any
    address_stride: Any


class Task(NamedTuple):
    """A part of one tensor's values that a thread takes at once. It has whole rows."""

    tensor: Any
    # Its range of the loop's values, which are taken for a stack of matrices of this shape.
    start: Any
    stop: Any
    rows: Any
    columns: Any
    # The line of `partial_sums` for its first chunk.
    first_chunk: Any
    # If a matrix is cut into several tasks, each has its own sums of the columns, at this offset.
    sums_offset: Any


class Tile(NamedTuple):
    """A short row, or a few small matrices such as a convolution's, which a loop takes as one vector."""

    matrices: int
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.matrices * self.rows * self.columns


def chunk_length(tile: Tile | None) -> int:
    """Return how many values a loop over matrices takes at once."""
    return CHUNK // tile.size * tile.size if tile else CHUNK


class RowsArguments(NamedTuple):
    """The arguments of the loop over a sparse gradient. Each time that it names a row is one listing."""

    # The listings, sorted by row: the row that each one names, and its position in `values`.
    row_numbers: Any
    positions: Any
    # The number of distinct rows. The listings of the i-th are from `run_bounds[i]` to `run_bounds[i + 1]`.
    row_count: Any
    run_bounds: Any
    rows_per_block: Any
    # The elements in a row.
    width: Any
    # The gradient's values, and the bytes in one row of them.
    values: Any
    value_stride: Any
    # A scratch row for each block, in which the listings of one row are added up.
    scratch: Any
    scratch_stride: Any
    address_row: Any
    scalars: Any
    # One of the codes in `DUPLICATES`.
    duplicates: Any
    # The output for `track_norms`: the `Squares` of each block, as float64.
    partial_sums: Any


def final_scalars(scalars: HostScalars, scale_and_skip: ScaleAndSkip) -> "array[float]":
    """Return the rows of scalars as a loop reads them, with the step's scale multiplied in.

    A loop reads `MAY_FLUSH` only from the first row, so that flag is cleared unless every row has it.
    """
    values: array[float] = scalars.values
    width = scalars.program.body.width
    if type(scale_and_skip.scale) is float and len(values) == width:
        return values
    forbids_flushing = len(values) > width and 0 in values[MAY_FLUSH::width]
    if isinstance(scale_and_skip.scale, Tensor) or forbids_flushing:
        values = values[:]
        np.asarray(values)[SCALE::width] *= float(scale_and_skip.scale)
        np.asarray(values)[MAY_FLUSH::width] *= not forbids_flushing
    return values


def address_of(values: "array[Any] | NDArray[Any] | Tensor") -> int:
    if isinstance(values, array):
        address, _ = values.buffer_info()
        return address
    return values.data_ptr() if isinstance(values, Tensor) else values.ctypes.data
