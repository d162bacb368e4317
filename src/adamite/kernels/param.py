"""`Param`: all that has been found out about one parameter. `engine/examine.py` makes them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from adamite.kernels.batch import Options, ParamTensors, State
from adamite.maths.formats.dtypes import compute_dtype
from adamite.maths.formats.slots import PACKED_MOMENTS, SLOTS, Shape, Slot, moment_dtype
from adamite.maths.formats.storage import Formats, formats_of
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.program import InputSpec, Program


@dataclass(eq=False)
class Param:
    """A parameter that has passed every check, with its program, its formats and its kernel.

    It is a record, and not the tensor. Code that has both at hand calls the tensor `weight`.

    A Param is kept from step to step. It holds addresses and never tensors, so it keeps no memory alive.
    Its tensors are listed in one order throughout: the parameter, the arrays of its state, the other entries
    of its state, and the counters.
    """

    # How it is updated.
    program: Program
    formats: Formats
    options: Options = field(init=False)
    # The `Kernel` class, and why it was chosen.
    kernel: Any = field(init=False)
    reason: str = field(init=False)
    # Params with the same key can be updated by one call of their kernel.
    kernel_key: object = field(init=False)
    # Whether its counters must not, or cannot cheaply, be read by the host.
    counters_stay_on_device: bool = False
    # The keys of the state's entries that are neither arrays nor counters.
    other_keys: tuple[str, ...] = ()
    is_packed: bool = False
    has_sparse_grad: bool = False

    # Where its tensors are, for a kernel that works on raw memory.
    # It `lacks_addresses` if one of its dense tensors has no memory of its own, as under torch.func.
    lacks_addresses: bool = False
    address_row: bytes = b""
    other_addresses: Sequence[int] = ()
    counter_addresses: Sequence[int] = ()
    # The memory of each counter as a ctypes number, if the host can reach it.
    counter_cells: Sequence[Any] | None = None

    # What each step compares its tensors with. `pick` takes those of the state from its dict.
    pick: Callable[[State], tuple[Tensor, ...]] = field(init=False)
    guard: object = field(init=False)
    addresses: list[int] = field(init=False)
    # Which of its tensors have an address, or None if all do.
    has_address: list[bool] | None = field(init=False)
    # The keys that `pick` takes, if all its tensors have an address and its gradient is dense and not empty.
    # Neighbours with the same keys are checked together. Any other Param has None, and is checked by itself.
    block_keys: tuple[str, ...] | None = field(init=False)
    # How many of its tensors autograd has to be told about. It never saves the counters.
    written_count: int = field(init=False)
    # The first byte and the length of each tensor that is not empty, as uint64, for finding overlaps.
    starts: bytes = field(init=False)
    lengths: bytes = field(init=False)
    grad_length: int = field(init=False)


def keys_by_kind(slots: Sequence[Slot]) -> tuple[tuple[str, ...], ...]:
    """Split the keys of a state into those of its arrays, of its other entries, and of its counters."""
    kinds = (Shape.LIKE_PARAM, Shape.LIKE_PARAM_OR_ROWS), (Shape.OTHER,), (Shape.SCALAR,)
    return tuple([tuple([slot.key for slot in slots if slot.shape in kind]) for kind in kinds])


def formats_for(tensors: ParamTensors, slots: Iterable[Slot], options: Options) -> Formats:
    rule, arrays = options.rule, tensors.arrays
    pair = rule.packed_pair if PACKED_MOMENTS.key in arrays else rule.traits.adam_moments
    zero_initialized = [slot.key for slot in slots if slot.key in arrays and slot.dtype is moment_dtype]
    return formats_of(
        tensors.param,
        tensors.grad,
        arrays,
        options.state,
        options.differentiable,
        pair,
        zero_initialized,
        bool(options.track_norms),
    )


def program_for(
    param: Tensor,
    full_shape: Sequence[int],
    slots: Sequence[Slot],
    options: Options,
    group: Group,
    rowwise: tuple[str, ...],
    counter_dtypes: Iterable[torch.dtype],
) -> Program:
    """Find or trace the program of a parameter with these slots. `rowwise` names those with a value a row."""
    stored, others, counters = keys_by_kind(slots)
    packed = options.rule.packed_pair if PACKED_MOMENTS.key in stored else ()
    arrays = *packed, *(key for key in stored if key not in SLOTS)
    other_specs = [
        (x.key, x.own_shape, x.dtype(param.dtype, options.state)) for x in slots if x.key in others
    ]
    counter_specs = zip(counters, counter_dtypes)
    spec = InputSpec(
        compute_dtype(param.dtype), param.device, arrays, rowwise, (*counter_specs,), (*other_specs,)
    )
    return options.rule.program(spec, full_shape, group)
