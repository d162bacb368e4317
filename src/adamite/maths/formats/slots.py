"""Slots: the declarations of the tensors in a parameter's state.

A rule's own slots follow from its `first_state`. The slots that options add to any rule are declared at the
end of this module, one for each format that needs a tensor of its own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from adamite.maths.formats.dtypes import SIXTEEN_BIT

PACKED: Final = "packed"
StateDtype: TypeAlias = torch.dtype | Literal["packed"] | None
# The keys of the weight and its gradient, where they are listed together with the state.
PARAM, GRAD = "param", "grad"


class StateOptions(NamedTuple):
    """The options that decide how a rule's state is stored, and what is added to it."""

    amsgrad: bool = False
    master_weights: bool = False
    # The default, None, turns it on unless the step is differentiable.
    stochastic_rounding: bool | None = None
    state_dtype: StateDtype = None
    sparse: str | None = None
    ema: bool = False
    # A class sets this if its rule needs a master although the user has not asked for one. Unlike
    # `master_weights`, it does not widen the moments.
    needs_master: bool = False
    # The answers of the rule's traits of these names, for this group.
    needs_count: bool = True
    needs_float32: bool = False

    @property
    def has_master(self) -> bool:
        return self.master_weights or self.needs_master


class Shape(Enum):
    """The shape of a state tensor, relative to its parameter."""

    # A single float. These are called counters, and are kept wherever `step` is.
    SCALAR = auto()
    LIKE_PARAM = auto()
    # Like the parameter, except that a table with `sparse="rowwise"` has one value for each row.
    LIKE_PARAM_OR_ROWS = auto()
    # Any other shape or dtype. It stays as `first_state` made it, and every rank has all of it.
    OTHER = auto()


def is_packed(param: torch.dtype, options: StateOptions) -> bool:
    """Tell whether a parameter of this dtype has packed moments. Complex and float64 ones never do."""
    return options.state_dtype == PACKED and not (param.is_complex or param == torch.float64)


def weight_dtype(param: torch.dtype, options: StateOptions) -> torch.dtype:
    """Choose the dtype of a state array that needs as much precision as the weight."""
    if param.is_complex:
        return torch.promote_types(param, torch.complex64)
    # In float16, g² underflows for |g| below about 0.005, and eps with it.
    widened = param == torch.float16 or (
        param == torch.bfloat16 and (options.has_master or options.needs_float32)
    )
    return torch.float32 if widened else param


def moment_dtype(param: torch.dtype, options: StateOptions) -> torch.dtype:
    """Choose the dtype of a state array that starts at zero. `state_dtype` applies only to these."""
    if isinstance(options.state_dtype, torch.dtype) and not param.is_complex:
        return options.state_dtype
    stays_narrow = param == torch.bfloat16 and not (options.master_weights or options.needs_float32)
    return param if stays_narrow else weight_dtype(param, options)


class Slot(NamedTuple):
    """The declaration of one tensor of a parameter's state.

    Attributes:
        key: Its key in the state, and so in checkpoints.
        dtype: Gives its dtype from the parameter's. Counters have the dtype that torch gives `step` instead.
        fill: The number that it starts as, or None if `first_state` has to be asked.
        late_copy_of: The key of the tensor that it copies if it is added to a state that has been stepped.
        own_shape: Its shape, if `shape` is `Shape.OTHER`.
        is_present: Tells whether a parameter of this dtype has it. A rule's own slots never set this.
        is_disposable: Whether it can be added at any time, and is dropped when its option is switched off.
        is_master: Whether it holds extra bits of a 16-bit weight, which a cast would destroy.
        may_be_sparse: Whether it is sparse if the gradient is, as SGD's momentum is. The update of an element
            whose gradient and whose value here are both zero must then change nothing.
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
    may_be_sparse: bool = False

    @property
    def is_counter(self) -> bool:
        return self.shape is Shape.SCALAR

    def may_be_rowwise(self, options: StateOptions) -> bool:
        return self.shape is Shape.LIKE_PARAM_OR_ROWS and options.sparse == "rowwise"

    def allows_layout(self, value: Tensor) -> bool:
        return value.layout == torch.strided or (self.may_be_sparse and value.is_sparse)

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
        if (value.is_complex() and not param.is_complex()) or not self.allows_layout(value):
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


def _is_count_wanted(param: torch.dtype, options: StateOptions) -> bool:
    may_round = options.stochastic_rounding is not False and param in SIXTEEN_BIT
    return options.needs_count or options.ema or may_round or options.state_dtype == torch.bfloat16


STEP = Slot("step", Shape.SCALAR)
# This takes the place of `STEP` for a rule that can do without a count. Random bits are drawn from it.
OPTIONAL_STEP = STEP._replace(is_present=_is_count_wanted, is_disposable=True)

# A rule's first and second moment in one int16, which replaces both of their slots. See `packing`.
PACKED_MOMENTS = Slot("packed_moments", dtype=lambda param, options: torch.int16, is_present=is_packed)

# The lower half of the float32 weight, which rounding to bfloat16 drops. See `master_bits`.
MASTER_REMAINDER = Slot(
    "master_remainder",
    dtype=lambda param, options: torch.int16,
    is_present=lambda param, options: options.has_master and param == torch.bfloat16,
    is_disposable=True,
    is_master=True,
)

# The float32 value of a float16 weight. It can start at zero, because a copy that does not match its weight
# is ignored.
MASTER_COPY = Slot(
    "master_copy",
    dtype=lambda param, options: torch.float32,
    is_present=lambda param, options: options.has_master and param == torch.float16,
    is_disposable=True,
    is_master=True,
)

# The EMA of the weight. See `averaging`. It is zero until the first update copies the weight into it. If it
# is added after the optimizer has stepped, it starts from the weight.
WEIGHT_EMA = Slot(
    "weight_ema",
    dtype=lambda param, options: torch.promote_types(param, torch.float32),
    is_present=lambda param, options: options.ema,
    is_disposable=True,
)

# The arrays that options add, in the order of a state dict.
ADDED = PACKED_MOMENTS, MASTER_REMAINDER, MASTER_COPY, WEIGHT_EMA
SLOTS = {slot.key: slot for slot in (STEP, *ADDED)}


def first_array_in(state: Mapping[str, Any]) -> Tensor | None:
    """Find the rule's first array of the highest rank. For Adam that is the first moment, packed or not."""
    values = (value for key, value in state.items() if key == PACKED_MOMENTS.key or key not in SLOTS)
    return max((value for value in values if isinstance(value, Tensor)), key=Tensor.dim, default=None)


def has_both_forms(state: Mapping[str, Tensor], pair: Sequence[str]) -> bool:
    """Tell whether the state has an ordinary moment beside packed ones."""
    return PACKED_MOMENTS.key in state and not state.keys().isdisjoint(pair)
