"""The address table, in which the CPU and Triton kernels find each parameter's tensors.

It has a row of int64 for each parameter. Gradients move from step to step, so their addresses are not in the
table, and are passed beside it.
"""

from array import array
from collections.abc import Sequence

from adamite.kernels.batch import Batch
from adamite.kernels.param import Param

# A row of addresses holds the number of elements, the index of a shard's first element in the full tensor,
# and then the address of each array in `Formats.stored`.
SIZE, FIRST_ELEMENT, FIRST_ADDRESS = range(3)


def row(size: int, addresses: Sequence[int]) -> bytes:
    """Pack one parameter's row of addresses. `address_table` fills in `FIRST_ELEMENT`."""
    return array("Q", (size, 0, *addresses)).tobytes()


def address_table(params: Sequence[Param], batch: Batch) -> "array[int]":
    """Join the parameters' rows of addresses into one flat array."""
    # NumPy's overhead alone would be more than this function takes.
    table = array("q", b"".join([param.address_row for param in params]))
    if batch.shards:
        width = len(table) // len(params)
        table[FIRST_ELEMENT::width] = array("q", [shard.first_element for shard in batch.shards])
    return table
