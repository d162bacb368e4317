"""What the host and the programs agree on. Every table is made of 64-bit words.

`rows` and `owners` stay on the device while the launch holds. A row describes one parameter, and `owners`
says which row each block of elements belongs to. `words` is uploaded for each step, and holds in turn:

- the `Header`;
- the address of each parameter's gradient;
- with counters on the host, each parameter's row of the table of scalars, and then that table;
- with counters on the device, each group's numbers, and then the width of each of those words:
  0 for a value, and 4 or 8 for the address of a float of that size.
"""

import struct
from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adamite.kernels import addresses
from adamite.kernels.batch import Batch
from adamite.kernels.kernel import Kernel
from adamite.kernels.memory import PLAIN_TYPES
from adamite.kernels.param import Param
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.groups import GroupNumbers

WORD = 8

# The elements that one program updates. It is fixed, because autotuning would run on live weights.
BLOCK = 1024
# A thread takes 8 elements. That was faster on an H100 than 16 in every format, and with fewer the 16-bit
# formats would have no 128-bit accesses.
THREADS = BLOCK // 8
# HIP refuses a launch of 2³² threads or more.
MOST_PROGRAMS = 2**31 // THREADS
# The norm has at most this many programs for each dtype, and each takes a fixed share of the blocks.
NORM_PROGRAMS = 2048
# The parameters whose counters one program advances.
CLOCKS_IN_PROGRAM = 64

# A row has room for this many, so that rows of all formats can share a table. The weight counts as an array.
MOST_COUNTERS, MOST_ARRAYS = 8, 12
# A row has these columns, and then the parameter's row of `addresses.address_table`.
FIRST_BLOCK, GROUP, WHOLE_SIZE, FIRST_COUNTER_ADDRESS = range(4)
ADDRESS_ROW = FIRST_COUNTER_ADDRESS + MOST_COUNTERS
ROW_WIDTH = ADDRESS_ROW + addresses.FIRST_ADDRESS + MOST_ARRAYS


class Blocks(NamedTuple):
    """Consecutive blocks."""

    first: int
    end: int

    def launches(self) -> list["Blocks"]:
        starts = range(self.first, self.end, MOST_PROGRAMS)
        return [Blocks(first, min(first + MOST_PROGRAMS, self.end)) for first in starts]


class Rows:
    """The rows, in the batch's order. Blocks are numbered format by format, and gradient dtype by dtype.

    Attributes:
        packed: The rows, and then two lists of int32 from which the owners follow: the rows in the order of
            their blocks, and how many blocks each of them has.
    """

    def __init__(self, params: Sequence[Param], batch: Batch, kernel: Kernel) -> None:
        by_dtype: dict[torch.dtype, dict[Formats, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, param in enumerate(params):
            by_dtype[param.formats.grad][param.formats].append(index)

        rows = np.zeros((len(params), ROW_WIDTH), np.int64)
        order: list[int] = []
        counts: list[int] = []
        self.blocks = 0
        self.blocks_by_format: dict[Formats, Blocks] = {}
        self.blocks_by_grad_dtype: dict[torch.dtype, Blocks] = {}
        for dtype, by_format in by_dtype.items():
            first_of_dtype = self.blocks
            for formats, indices in by_format.items():
                table = addresses.address_table([params[index] for index in indices], batch.select(indices))
                width = len(table) // len(indices)
                rows[indices, ADDRESS_ROW : ADDRESS_ROW + width] = np.reshape(table, (-1, width))
                own = [-(-size // BLOCK) for size in table[addresses.SIZE :: width]]
                order += indices
                counts += own
                self.blocks_by_format[formats] = Blocks(self.blocks, self.blocks + sum(own))
                self.blocks += sum(own)
            self.blocks_by_grad_dtype[dtype] = Blocks(first_of_dtype, self.blocks)
        rows[order, FIRST_BLOCK] = np.cumsum(counts) - counts

        rows[:, GROUP], rows[:, WHOLE_SIZE] = kernel.group_places, kernel.sizes or 0
        if params[0].counters_stay_on_device:
            counters = np.array([param.counter_addresses for param in params], np.uint64)
            rows[:, FIRST_COUNTER_ADDRESS:][:, : counters.shape[1]] = counters
        self.packed = rows.tobytes() + array("i", order + counts).tobytes()


class Header(NamedTuple):
    """A zero stands for "none" in the limit and in every address."""

    # The verdict. The norm and clock programs may write it, and the update programs read it.
    scale: float = 1.0
    skip: int = 0
    # How many of the norm's programs have finished.
    finished: int = 0
    max_grad_norm: float = 0.0
    skip_nonfinite: bool = False
    # Where the norm goes, as a float64.
    norm_address: int = 0
    # An int64 that counts the steps that `skip_nonfinite` skips.
    skipped_steps_address: int = 0
    # GradScaler's two float32 tensors.
    grad_scale_address: int = 0
    found_inf_address: int = 0

    def packed(self) -> bytes:
        return _HEADER.pack(*self)


_HEADER = struct.Struct("".join("d" if kind is float else "Q" for kind in Header.__annotations__.values()))
HEADER_WORD = {name: index for index, name in enumerate(Header._fields)}


def can_address(tensor: Tensor, device: torch.device) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.device == device and not tensor.is_neg()


def packed_numbers(
    groups: list[GroupNumbers], has_tensors: bool, device: torch.device, copies: list[Tensor]
) -> bytes:
    """Each group's numbers, and then their widths.

    A tensor goes by its address, unless the host can read it and the device cannot. One that needs converting
    first is put in `copies`, which the caller has to keep until it has launched.
    """
    values: list[Any] = [*chain.from_iterable(groups)]
    by_address: dict[int, Tensor] = {}
    for index, value in enumerate(values) if has_tensors else ():
        if not isinstance(value, Tensor):
            continue
        if can_address(value, device) and value.dtype in (torch.float32, torch.float64):
            by_address[index], values[index] = value, 0.0
        elif not value.is_cpu:
            by_address[index], values[index] = value.detach().to(device, torch.float64, copy=True), 0.0
            copies.append(by_address[index])

    numbers, widths = array("d", values), array("q", [0]) * len(values)
    for index, tensor in by_address.items():
        struct.pack_into("Q", numbers, index * WORD, tensor.data_ptr())
        widths[index] = tensor.itemsize
    return numbers.tobytes() + widths.tobytes()
