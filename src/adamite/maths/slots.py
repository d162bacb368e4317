"""The tensors of a parameter's state. Each is declared once, as a slot.

Allocation, checks, loading, sharding, the kernels' address tables and the compiled operator's
arguments all follow from `SLOTS`.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Final, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from adamite.maths import rounding
from adamite.maths.coefficients import Algorithm, Coefficients
from adamite.maths.elementwise import Elementwise, Value

PACKED: Final = "packed"
StateDtype: TypeAlias = torch.dtype | Literal["packed"] | None


class StateOptions(NamedTuple):
    """The options that decide which slots a parameter has, and how they are stored."""

    algorithm: Algorithm
    amsgrad: bool = False
    master_weights: bool = False
    # None is the default, which is on wherever it can be.
    stochastic_rounding: bool | None = None
    state_dtype: StateDtype = None
    sparse: str | None = None
    ema: bool = False


class Shape(Enum):
    SCALAR = auto()
    LIKE_PARAM = auto()
    # Like the parameter, except that a table with `sparse="rowwise"` has one value for each row.
    LIKE_PARAM_OR_ROWS = auto()


def is_packed(param: torch.dtype, options: StateOptions) -> bool:
    return options.state_dtype == PACKED and not (param.is_complex or param == torch.float64)


def _is_not_packed(param: torch.dtype, options: StateOptions) -> bool:
    return not is_packed(param, options)


def moment_dtype(param: torch.dtype, options: StateOptions) -> torch.dtype:
    if param.is_complex:
        return torch.promote_types(param, torch.complex64)
    if isinstance(options.state_dtype, torch.dtype):
        return options.state_dtype
    # In float16, g² underflows for |g| below about 0.005, and eps with it.
    widened = param == torch.float16 or (param == torch.bfloat16 and options.master_weights)
    return torch.float32 if widened else param


class Slot(NamedTuple):
    """One tensor of a parameter's state.

    Attributes:
        key: Its key in the state, and so in checkpoints.
        shape: Scalar slots are the counters. The others are called arrays.
        is_present: Whether a parameter of this dtype has it.
        dtype: An array's dtype, given the parameter's. Counters have the dtype that torch gives them.
        first_value: A number to fill it with or a tensor to copy, given the parameter and the slots before.
        can_start_late: Whether it may be added to a state that has already been stepped.
        in_torch: Whether torch.optim has it too.
        update: For an array that needs nothing else: its next value, given the step's
            coefficients, its own stored value and the new weight.
        is_master: Whether it holds extra bits of a 16-bit weight, which a cast would destroy.
    """

    key: str
    shape: Shape
    is_present: Callable[[torch.dtype, StateOptions], object] = lambda param, options: True
    dtype: Callable[[torch.dtype, StateOptions], torch.dtype] = moment_dtype
    first_value: Callable[[Tensor, Mapping[str, Tensor]], float | Tensor] = lambda param, state: 0.0
    can_start_late: bool = False
    in_torch: bool = True
    update: Callable[[Elementwise, Coefficients, Value, Value], Value] | None = None
    is_master: bool = False

    @property
    def is_counter(self) -> bool:
        return self.shape is Shape.SCALAR

    @property
    def is_disposable(self) -> bool:
        """If so, it is dropped when its option is switched off. Any other slot has to be in a checkpoint."""
        return self.can_start_late and not self.in_torch

    def may_be_rowwise(self, options: StateOptions) -> bool:
        return self.shape is Shape.LIKE_PARAM_OR_ROWS and options.sparse == "rowwise"


STEP = Slot("step", Shape.SCALAR)

MU_PRODUCT = Slot(
    "mu_product",
    Shape.SCALAR,
    is_present=lambda param, options: options.algorithm.momentum_schedule is not None,
    first_value=lambda param, state: 1.0,
)

EXP_AVG = Slot("exp_avg", Shape.LIKE_PARAM, _is_not_packed)

EXP_AVG_SQ = Slot("exp_avg_sq", Shape.LIKE_PARAM_OR_ROWS, _is_not_packed)

# Stands in for the two above, in the format of `packing`.
PACKED_MOMENTS = Slot(
    "packed_moments", Shape.LIKE_PARAM, is_packed, dtype=lambda param, options: torch.int16, in_torch=False
)

MAX_EXP_AVG_SQ = Slot(
    "max_exp_avg_sq",
    Shape.LIKE_PARAM_OR_ROWS,
    is_present=lambda param, options: options.amsgrad and not is_packed(param, options),
    first_value=lambda param, state: state[EXP_AVG_SQ.key],
    can_start_late=True,
)

# The lower half of the float32 weight, which rounding to bfloat16 drops.
MASTER_REMAINDER = Slot(
    "master_remainder",
    Shape.LIKE_PARAM,
    is_present=lambda param, options: options.master_weights and param == torch.bfloat16,
    dtype=lambda param, options: torch.int16,
    can_start_late=True,
    in_torch=False,
    update=lambda xp, k, old, weight: rounding.remainder(xp, weight),
    is_master=True,
)

# The whole float32 weight. It can start at zero, because a copy that does not match its weight is ignored.
MASTER_COPY = Slot(
    "master_copy",
    Shape.LIKE_PARAM,
    is_present=lambda param, options: options.master_weights and param == torch.float16,
    dtype=lambda param, options: torch.float32,
    can_start_late=True,
    in_torch=False,
    update=lambda xp, k, old, weight: weight,
    is_master=True,
)

# The moving average of the weight, in the format of `averaging`. It is zero until the first update copies the
# weight into it. Added after the optimizer has stepped, it starts from the weight.
WEIGHT_EMA = Slot(
    "weight_ema",
    Shape.LIKE_PARAM,
    is_present=lambda param, options: options.ema,
    dtype=lambda param, options: torch.promote_types(param, torch.float32),
    can_start_late=True,
    in_torch=False,
)

# In the order of torch's state dicts.
SLOTS = {
    slot.key: slot
    for slot in (
        *(STEP, MU_PRODUCT, EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ),
        *(PACKED_MOMENTS, MASTER_REMAINDER, MASTER_COPY, WEIGHT_EMA),
    )
}


def present(param: torch.dtype, options: StateOptions) -> list[Slot]:
    return [slot for slot in SLOTS.values() if slot.is_present(param, options)]


def first_moment_in(state: Mapping[str, Tensor]) -> Tensor | None:
    """The tensor that holds it, packed or not."""
    return state.get(EXP_AVG.key if EXP_AVG.key in state else PACKED_MOMENTS.key)


def has_both_forms(state: Mapping[str, Tensor]) -> bool:
    """Whether there is an ordinary moment beside packed ones."""
    return PACKED_MOMENTS.key in state and (EXP_AVG.key in state or EXP_AVG_SQ.key in state)


def unflatten(keys: Sequence[Sequence[str]], tensors: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    """States from the keys of each and the tensors of all, in which form they enter a compiled graph."""
    states, start = [], 0
    for own in keys:
        states.append(dict(zip(own, tensors[start : start + len(own)])))
        start += len(own)
    return states
