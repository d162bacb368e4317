"""The tensors of a parameter's state. Each is declared once, as a slot.

Allocation, checks, loading, sharding, the kernels' address tables and the compiled operator's
arguments all follow from `SLOTS`.
"""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from adamite.maths import rounding
from adamite.maths.coefficients import Algorithm, Coefficients
from adamite.maths.elementwise import Elementwise, Value


class StateOptions(NamedTuple):
    """The options that decide which slots a parameter has, and how they are stored."""

    algorithm: Algorithm
    amsgrad: bool = False
    master_weights: bool = False
    stochastic_rounding: bool = False
    state_dtype: torch.dtype | None = None
    sparse: str | None = None


class Shape(Enum):
    SCALAR = auto()
    LIKE_PARAM = auto()
    # Like the parameter, except that a table with `sparse="rowwise"` has one value for each row.
    LIKE_PARAM_OR_ROWS = auto()


def moment_dtype(param: torch.dtype, options: StateOptions) -> torch.dtype:
    if param.is_complex:
        return torch.promote_types(param, torch.complex64)
    if options.state_dtype:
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
        in_torch: torch.optim has it too, so a checkpoint must. One of Adamite's own is dropped when its
            option is switched off, and starts afresh if torch's loader has cast it.
        update: For an array that is no variable of the rule: its next value, given the step's
            coefficients, its own stored value and the new weight before rounding.
    """

    key: str
    shape: Shape
    is_present: Callable[[torch.dtype, StateOptions], object] = lambda param, options: True
    dtype: Callable[[torch.dtype, StateOptions], torch.dtype] = moment_dtype
    first_value: Callable[[Tensor, Mapping[str, Tensor]], float | Tensor] = lambda param, state: 0.0
    can_start_late: bool = False
    in_torch: bool = True
    update: Callable[[Elementwise, Coefficients, Value, Value], Value] | None = None

    @property
    def is_counter(self) -> bool:
        return self.shape is Shape.SCALAR

    def may_be_rowwise(self, options: StateOptions) -> bool:
        return self.shape is Shape.LIKE_PARAM_OR_ROWS and options.sparse == "rowwise"


STEP = Slot("step", Shape.SCALAR)

MU_PRODUCT = Slot(
    "mu_product",
    Shape.SCALAR,
    is_present=lambda param, options: options.algorithm.momentum_schedule is not None,
    first_value=lambda param, state: 1.0,
)

EXP_AVG = Slot("exp_avg", Shape.LIKE_PARAM)

EXP_AVG_SQ = Slot("exp_avg_sq", Shape.LIKE_PARAM_OR_ROWS)

MAX_EXP_AVG_SQ = Slot(
    "max_exp_avg_sq",
    Shape.LIKE_PARAM_OR_ROWS,
    is_present=lambda param, options: options.amsgrad,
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
)

# In the order of torch's state dicts.
SLOTS = {
    slot.key: slot
    for slot in (STEP, MU_PRODUCT, EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ, MASTER_REMAINDER, MASTER_COPY)
}


def present(param: torch.dtype, options: StateOptions) -> list[Slot]:
    return [slot for slot in SLOTS.values() if slot.is_present(param, options)]


def unflatten(keys: Sequence[Sequence[str]], tensors: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    """States from the keys of each and the tensors of all, in which form they enter a compiled graph."""
    states, start = [], 0
    for own in keys:
        states.append(dict(zip(own, tensors[start : start + len(own)])))
        start += len(own)
    return states
