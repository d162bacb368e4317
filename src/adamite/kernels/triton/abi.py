"""The interface between the host and the device code. It is three tensors, which are given to each launch.

Two stay on the device for as long as the kernel is kept:

- `records` has a record of 64-bit words for each parameter, with its size and its addresses.
- `block_owners` has, for each block of elements, the index of the parameter that it belongs to.

The third, `step_data`, is uploaded on every step. Its 64-bit words hold, in this order:

- the `Header`;
- the address of each parameter's gradient;
- if the counters are on the host: the index of each parameter's row of scalars, and then those records;
- if they are on the device: each group's numbers, and then a width for each of those numbers. The width is 0
  if the word is the value itself, and 4 or 8 if it is the address of a float of that many bytes.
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

# The bytes in a word.
WORD = 8

# The elements that one instance updates. The number is fixed, because autotuning would run on live weights.
BLOCK = 1024
# A thread takes 8 elements. That was faster on an H100 than 16 in every format, and with fewer the 16-bit
# formats would have no 128-bit accesses.
THREADS = BLOCK // 8
# HIP refuses a launch of 2³² threads or more.
MOST_INSTANCES = 2**31 // THREADS
# The norm has at most this many instances for each dtype, and each takes a fixed share of the blocks.
MOST_NORM_INSTANCES = 2048
# The parameters whose counters one instance of `clocks` advances.
CLOCKS_PER_INSTANCE = 64

# A record has room for this many, so that it has one width for all formats. The weight counts as an array.
MOST_COUNTERS, MOST_ARRAYS = 8, 12
# A record holds the index of the parameter's first block, the place of its group, the size of its full
# tensor, and the addresses of its counters. Its row of `addresses.address_table` follows.
FIRST_BLOCK, GROUP, FULL_SIZE, FIRST_COUNTER_ADDRESS = range(4)
ADDRESS_ROW = FIRST_COUNTER_ADDRESS + MOST_COUNTERS
RECORD_WIDTH = ADDRESS_ROW + addresses.FIRST_ADDRESS + MOST_ARRAYS


class Blocks(NamedTuple):
    """A range of consecutive blocks."""

    first: int
    end: int

    def grids(self) -> list["Blocks"]:
        """Split the range into parts that are each small enough for one launch."""
        starts = range(self.first, self.end, MOST_INSTANCES)
        return [Blocks(first, min(first + MOST_INSTANCES, self.end)) for first in starts]


class ParamRecords:
    """The parameters' records, in the batch's order, and the numbering of their blocks.

    The blocks of one format are consecutive, and so are those of one dtype of gradient. So a launch can cover
    either as a range.

    Attributes:
        packed: The records, and then two lists of int32 from which the device builds `block_owners`: the
            parameters in the order of their blocks, and how many blocks each of them has.
    """

    def __init__(self, params: Sequence[Param], batch: Batch, kernel: Kernel) -> None:
        by_dtype: dict[torch.dtype, dict[Formats, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, param in enumerate(params):
            by_dtype[param.formats.grad][param.formats].append(index)

        records = np.zeros((len(params), RECORD_WIDTH), np.int64)
        order: list[int] = []
        block_counts: list[int] = []
        self.block_count = 0
        self.blocks_by_format: dict[Formats, Blocks] = {}
        self.blocks_by_grad_dtype: dict[torch.dtype, Blocks] = {}
        for dtype, by_format in by_dtype.items():
            first_of_dtype = self.block_count
            for formats, indices in by_format.items():
                selected = [params[index] for index in indices]
                address_table = addresses.address_table(selected, batch.select(indices))
                width = len(address_table) // len(indices)
                records[indices, ADDRESS_ROW : ADDRESS_ROW + width] = np.reshape(address_table, (-1, width))
                format_counts = [-(-size // BLOCK) for size in address_table[addresses.SIZE :: width]]
                order += indices
                block_counts += format_counts
                first_of_format = self.block_count
                self.block_count += sum(format_counts)
                self.blocks_by_format[formats] = Blocks(first_of_format, self.block_count)
            self.blocks_by_grad_dtype[dtype] = Blocks(first_of_dtype, self.block_count)
        records[order, FIRST_BLOCK] = np.cumsum(block_counts) - block_counts

        records[:, GROUP], records[:, FULL_SIZE] = kernel.group_places, kernel.sizes or 0
        if params[0].counters_stay_on_device:
            counters = np.array([param.counter_addresses for param in params], np.uint64)
            records[:, FIRST_COUNTER_ADDRESS:][:, : counters.shape[1]] = counters
        self.packed = records.tobytes() + array("i", order + block_counts).tobytes()


class Header(NamedTuple):
    """The first words of `step_data`. Zero stands for "none" in `max_grad_norm` and in every address."""

    # The step's scale and skip. `norm` and `clocks` may write them, and `update` reads them.
    scale: float = 1.0
    skip: int = 0
    # How many instances of `norm` have finished.
    finished: int = 0
    max_grad_norm: float = 0.0
    skip_nonfinite: bool = False
    # A float64 that receives the norm.
    norm_address: int = 0
    # An int64 that counts the steps that `skip_nonfinite` skips.
    skipped_steps_address: int = 0
    # GradScaler's two float32 tensors.
    grad_scale_address: int = 0
    found_inf_address: int = 0


HEADER_FORMAT = struct.Struct(
    "".join("d" if kind is float else "Q" for kind in Header.__annotations__.values())
)
HEADER_WORD = {name: index for index, name in enumerate(Header._fields)}


def can_address(tensor: Tensor, device: torch.device) -> bool:
    """Tell whether code on this device can read the tensor's value through its address."""
    return type(tensor) in PLAIN_TYPES and tensor.device == device and not tensor.is_neg()


def pack_numbers(
    groups: list[GroupNumbers], has_tensors: bool, device: torch.device, copies: list[Tensor]
) -> bytes:
    """Pack each group's numbers, and then their widths, for `step_data`.

    A tensor is passed by its address, unless the host can read it and the device cannot. If it has to be
    converted first, the copy is appended to `copies`, which the caller must keep until it has launched.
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
