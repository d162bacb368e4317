"""What the host and the programs agree on. Every table is made of 64-bit words.

`rows` and `owners` stay on the device while the plan holds. A row describes one parameter, and `owners`
says which row each block of elements belongs to. `words` is uploaded for each step, and holds in turn:

- the `Header`;
- the address of each parameter's gradient;
- with counters on the host, each parameter's row of the coefficient table, and then that table;
- with counters on the device, each group's `Hyperparameters`, and then the width of each of those words:
  0 for a value, and 4 or 8 for the address of a float of that size.
"""

import struct
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adamite.kernels import tables
from adamite.kernels.batch import AlikeSettings, Batch, Settings
from adamite.kernels.kernel import Member
from adamite.kernels.memory import PLAIN_TYPES
from adamite.maths.slots import SLOTS
from adamite.maths.storage import Formats

WORD = 8

# The elements that one program updates. It is fixed, because autotuning would run on live weights.
# With four warps a thread takes 8 elements, which was faster on an H100 than 16 in every format.
BLOCK = 1024
# The norm has at most this many programs for each dtype, and each takes a fixed share of the blocks.
NORM_PROGRAMS = 2048
# The parameters whose counters one program advances.
CLOCKS_IN_PROGRAM = 64

# A row has these columns, and then the parameter's row of `tables.address_table`.
FIRST_BLOCK, GROUP, FIRST_COUNTER_ADDRESS = range(3)
ADDRESS_ROW = FIRST_COUNTER_ADDRESS + sum(slot.is_counter for slot in SLOTS.values())
# There is room for the weight and every array, so that rows of all formats can share a table.
ROW_WIDTH = ADDRESS_ROW + tables.FIRST_ADDRESS + 1 + sum(not slot.is_counter for slot in SLOTS.values())


class Blocks(NamedTuple):
    """Consecutive blocks, which one launch covers."""

    first: int
    end: int


class Rows:
    """The rows, in the batch's order. Blocks are numbered format by format, and gradient dtype by dtype.

    Attributes:
        packed: The rows, and then two lists of int32 from which the owners follow: the rows in the order of
            their blocks, and how many blocks each of them has.
    """

    def __init__(self, members: Sequence[Member], batch: Batch) -> None:
        by_dtype: dict[torch.dtype, dict[Formats, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, member in enumerate(members):
            by_dtype[member.formats.grad][member.formats].append(index)

        rows = np.zeros((len(members), ROW_WIDTH), np.int64)
        order: list[int] = []
        counts: list[int] = []
        self.blocks = 0
        self.blocks_by_format: dict[Formats, Blocks] = {}
        self.blocks_by_grad_dtype: dict[torch.dtype, Blocks] = {}
        for dtype, by_format in by_dtype.items():
            first_of_dtype = self.blocks
            for formats, indices in by_format.items():
                table = tables.address_table([members[index] for index in indices], batch.select(indices))
                width = len(table) // len(indices)
                rows[indices, ADDRESS_ROW : ADDRESS_ROW + width] = np.reshape(table, (-1, width))
                own = [-(-size // BLOCK) for size in table[tables.SIZE :: width]]
                order += indices
                counts += own
                self.blocks_by_format[formats] = Blocks(self.blocks, self.blocks + sum(own))
                self.blocks += sum(own)
            self.blocks_by_grad_dtype[dtype] = Blocks(first_of_dtype, self.blocks)
        rows[order, FIRST_BLOCK] = np.cumsum(counts) - counts

        if counters := len(members[0].counters):
            row_of_group = dict(zip(batch.settings, range(len(batch.settings))))
            rows[:, GROUP] = [row_of_group[group] for group in batch.groups]
            addresses = np.array([address for m in members for address in m.counters.values()], np.uint64)
            rows[:, FIRST_COUNTER_ADDRESS:][:, :counters] = addresses.reshape(-1, counters)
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


def packed_settings(groups: Mapping[int, Settings], device: torch.device, copies: list[Tensor]) -> bytes:
    """Each group's hyperparameters, and then their widths.

    A tensor goes by its address, unless the host can read it and the device cannot. One that needs converting
    first is put in `copies`, which the caller has to keep until it has launched.
    """
    if isinstance(groups, AlikeSettings):
        return _packed_alike(groups)
    values: list[Any] = []
    by_address: dict[int, Tensor] = {}
    for settings in groups.values():
        if settings.has_tensors:
            for index, value in enumerate(settings.hyper, len(values)):
                if not isinstance(value, Tensor):
                    continue
                if can_address(value, device) and value.dtype in (torch.float32, torch.float64):
                    by_address[index] = value
                elif not value.is_cpu:
                    by_address[index] = value.detach().to(device, torch.float64, copy=True)
                    copies.append(by_address[index])
        values += settings.hyper
    for index in by_address:
        values[index] = 0.0

    numbers, widths = array("d", values), array("q", [0]) * len(values)
    for index, tensor in by_address.items():
        struct.pack_into("Q", numbers, index * WORD, tensor.data_ptr())
        widths[index] = tensor.itemsize
    return numbers.tobytes() + widths.tobytes()


def _packed_alike(groups: AlikeSettings) -> bytes:
    hyper: Any = groups.sample.hyper
    numbers = array("d", hyper) * len(groups)
    for name, column in groups.columns().items():
        numbers[hyper._fields.index(name) :: len(hyper)] = column
    return numbers.tobytes() + bytes(len(numbers) * WORD)
