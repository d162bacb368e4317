"""The table in which a compiled kernel finds its tensors: a row of addresses for each parameter."""

from array import array
from collections.abc import Sequence

from adamite.kernels.batch import Batch
from adamite.kernels.param import Param

# A row of the address table, in int64, has the size, the number of the first element, and
# the address of each stored array.
# Gradients move from step to step, so their addresses are passed beside the table.
SIZE, FIRST_ELEMENT, FIRST_ADDRESS = range(3)


def row(size: int, addresses: Sequence[int]) -> bytes:
    """The first element's number is left for `address_table` to fill in."""
    return array("Q", (size, 0, *addresses)).tobytes()


def address_table(params: Sequence[Param], batch: Batch) -> "array[int]":
    """A row for each parameter, flat. NumPy would take longer to get going than this takes in all."""
    table = array("q", b"".join([param.address_row for param in params]))
    if batch.shards:
        width = len(table) // len(params)
        table[FIRST_ELEMENT::width] = array("q", [shard.first_element for shard in batch.shards])
    return table
