"""The tensors of a parameter's state. Each is described by a slot.

A rule's own slots follow from its `first_state`. Those that the library adds to any rule are here.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

PACKED: Final = "packed"
StateDtype: TypeAlias = torch.dtype | Literal["packed"] | None
# What stands for the weight and its gradient, beside the keys of the state.
PARAM, GRAD = "param", "grad"


class StateOptions(NamedTuple):
    """The options that decide how a rule's state is stored, and what is added to it."""

    amsgrad: bool = False
    master_weights: bool = False
    # None is the default, which is on wherever it can be.
    stochastic_rounding: bool | None = None
    state_dtype: StateDtype = None
    sparse: str | None = None
    ema: bool = False
    # A class sets this if its rule needs a master although the user has not asked for one. Unlike
    # `master_weights`, it does not widen the moments.
    needs_master: bool = False

    @property
    def has_master(self) -> bool:
        return self.master_weights or self.needs_master


class Shape(Enum):
    # A single float. These are called counters, and are kept wherever `step` is.
    SCALAR = auto()
    LIKE_PARAM = auto()
    # Like the parameter, except that a table with `sparse="rowwise"` has one value for each row.
    LIKE_PARAM_OR_ROWS = auto()
    # Any other shape or dtype. It stays as `first_state` made it, and every rank has all of it.
    OTHER = auto()


def is_packed(param: torch.dtype, options: StateOptions) -> bool:
    return options.state_dtype == PACKED and not (param.is_complex or param == torch.float64)


def weight_dtype(param: torch.dtype, options: StateOptions) -> torch.dtype:
    """For an array that needs as much precision as the weight."""
    if param.is_complex:
        return torch.promote_types(param, torch.complex64)
    # In float16, g² underflows for |g| below about 0.005, and eps with it.
    widened = param == torch.float16 or (param == torch.bfloat16 and options.has_master)
    return torch.float32 if widened else param


def moment_dtype(param: torch.dtype, options: StateOptions) -> torch.dtype:
    """For an array that starts at zero."""
    if isinstance(options.state_dtype, torch.dtype) and not param.is_complex:
        return options.state_dtype
    return param if param == torch.bfloat16 and not options.master_weights else weight_dtype(param, options)


class Slot(NamedTuple):
    """One tensor of a parameter's state.

    Attributes:
        key: Its key in the state, and so in checkpoints.
        dtype: Given the parameter's. Counters have the dtype that torch gives `step`.
        fill: The number that it starts as, or None if `first_state` has to be asked.
        late_copy_of: The slot that it starts from if it is added to a state that has been stepped.
        own_shape: For `Shape.OTHER`.
        is_present: For a slot of the library: whether a parameter of this dtype has it.
        is_disposable: If so, it can be added at any time, and is dropped when its option is switched off.
        is_master: Whether it holds extra bits of a 16-bit weight, which a cast would destroy.
    """

    key: str
    shape: Shape = Shape.LIKE_PARAM
    dtype: Callable[[torch.dtype, StateOptions], torch.dtype] = moment_dtype
    fill: float | None = 0.0
    late_copy_of: str | None = None
    own_shape: tuple[int, ...] = ()
    is_present: Callable[[torch.dtype, StateOptions], object] = lambda param, options: True
    is_disposable: bool = False
    is_master: bool = False

    @property
    def is_counter(self) -> bool:
        return self.shape is Shape.SCALAR

    def may_be_rowwise(self, options: StateOptions) -> bool:
        return self.shape is Shape.LIKE_PARAM_OR_ROWS and options.sparse == "rowwise"

    def shape_problem(self, value: Any, param: Tensor, options: StateOptions) -> str | None:
        """Say why `value` is not a tensor with a shape that this slot may have, or return None."""
        if not isinstance(value, Tensor):
            return f"is a {type(value).__name__}, not a tensor"
        if self.shape is Shape.OTHER:
            fits = value.shape == self.own_shape
            return (
                None if fits else f"has shape {tuple(value.shape)}, but first_state gives it {self.own_shape}"
            )
        is_rowwise = value.shape == param.shape[:1]
        if value.shape == param.shape or (is_rowwise and self.may_be_rowwise(options)):
            return None
        hint = (
            "; row-wise state needs sparse='rowwise'" if is_rowwise and self.key not in (PARAM, GRAD) else ""
        )
        return f"has shape {tuple(value.shape)}, but the parameter has {tuple(param.shape)}{hint}"

    def problem(self, value: Any, param: Tensor, options: StateOptions) -> str | None:
        """Say why `value` cannot fill this slot even after a copy or a cast, or return None."""
        if problem := self.shape_problem(value, param, options):
            return f"{self.key} {problem}"
        if self.shape is Shape.OTHER:
            return None
        if (value.is_complex() and not param.is_complex()) or value.layout != torch.strided:
            return f"{self.key} is {value.dtype} and {value.layout}, but the parameter is dense {param.dtype}"
        if self is PACKED_MOMENTS and value.dtype != torch.int16 and not _holds_every_code(value):
            return f"{self.key} holds bits and must be torch.int16, but has been cast to {value.dtype}"
        return None

    def check(self, value: Any, param: Tensor, options: StateOptions) -> None:
        """Raise the `problem`, if there is one, as a ValueError."""
        if problem := self.problem(value, param, options):
            raise ValueError(problem)


def _holds_every_code(cast: Any) -> bool:
    """Tell whether a cast has surely lost nothing. torch's loader casts state to the parameter's dtype."""
    if cast.itemsize < 2:
        return False
    cast = cast.to_local() if hasattr(cast, "to_local") else cast
    # Below this, a float cannot be another integer that was rounded.
    exact_below = 2 / torch.finfo(cast.dtype).eps if cast.is_floating_point() else math.inf
    return bool(cast.is_meta or ((cast.short() == cast) & (cast.abs() < exact_below)).all())


STEP = Slot("step", Shape.SCALAR)

# Stands in for a rule's pair of moments, in the format of `packing`.
PACKED_MOMENTS = Slot("packed_moments", dtype=lambda param, options: torch.int16, is_present=is_packed)

# The lower half of the float32 weight, which rounding to bfloat16 drops.
MASTER_REMAINDER = Slot(
    "master_remainder",
    dtype=lambda param, options: torch.int16,
    is_present=lambda param, options: options.has_master and param == torch.bfloat16,
    is_disposable=True,
    is_master=True,
)

# The whole float32 weight. It can start at zero, because a copy that does not match its weight is ignored.
MASTER_COPY = Slot(
    "master_copy",
    dtype=lambda param, options: torch.float32,
    is_present=lambda param, options: options.has_master and param == torch.float16,
    is_disposable=True,
    is_master=True,
)

# The moving average of the weight, in the format of `averaging`. It is zero until the first update copies the
# weight into it. Added after the optimizer has stepped, it starts from the weight.
WEIGHT_EMA = Slot(
    "weight_ema",
    dtype=lambda param, options: torch.promote_types(param, torch.float32),
    is_present=lambda param, options: options.ema,
    is_disposable=True,
)

# The arrays that options add, in the order of a state dict.
ADDED = PACKED_MOMENTS, MASTER_REMAINDER, MASTER_COPY, WEIGHT_EMA
SLOTS = {slot.key: slot for slot in (STEP, *ADDED)}


def is_left_over_master(slot: Slot, param: Tensor) -> bool:
    """Tell whether this is the master of a parameter that has since been widened, as by `model.float()`."""
    return slot.is_master and param.dtype in (torch.float32, torch.float64)


def is_intact_master(slot: Slot, value: Any, param: Tensor, options: StateOptions) -> bool:
    """Tell whether a master is usable. torch's loader destroys one by casting it to the weight's dtype."""
    return isinstance(value, Tensor) and value.dtype == slot.dtype(param.dtype, options)


def master_in(state: Mapping[str, Any], param: Tensor, options: StateOptions) -> Slot | None:
    """Find the slot of the master in `state` whose bits belong to the weight."""
    for slot in (MASTER_REMAINDER, MASTER_COPY):
        if slot.key in state and (slot.is_present(param.dtype, options) or is_left_over_master(slot, param)):
            value = state[slot.key]
            if is_intact_master(slot, value, param, options) and not slot.problem(value, param, options):
                return slot
    return None


def first_array_in(state: Mapping[str, Any]) -> Tensor | None:
    """For Adam, the tensor that holds the first moment, packed or not."""
    own = (x for key, x in state.items() if key == PACKED_MOMENTS.key or key not in SLOTS)
    return max((x for x in own if isinstance(x, Tensor)), key=Tensor.dim, default=None)


def has_both_forms(state: Mapping[str, Tensor], pair: Sequence[str]) -> bool:
    """Whether there is an ordinary moment beside packed ones."""
    return PACKED_MOMENTS.key in state and not state.keys().isdisjoint(pair)
