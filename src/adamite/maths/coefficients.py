"""The scalars of the update rule, and how an algorithm supplies them.

Everything here takes Python floats, float64 tensors or `Symbol`s alike. Counters on the host give
floats. Symbols write the GPU's clock program. Tensors serve wherever else nothing may be read back.
"""

from collections.abc import Callable
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

Scalar: TypeAlias = float | Tensor


def as_scalar(name: str, value: object) -> Scalar:
    """A float for any real number, NumPy's included; a one-element tensor as it is."""
    if isinstance(value, float) and type(value) is float:
        return value
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"Tensor {name} must be 1-element")
        return value
    if isinstance(value, (str, bytes)):  # Tuples, because Dynamo cannot trace a union of types.
        raise TypeError(
            f"{name} must be a number, but is the string {value!r}. YAML reads 1e-3 as a string: "
            "write 1.0e-3 there, or convert it with float()"
        )
    number = value.item() if isinstance(value, (np.ndarray, np.generic)) and value.size == 1 else value
    if isinstance(number, bool) or not isinstance(number, (int, Real, Decimal)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(number)


class Hyperparameters(NamedTuple):
    """A group's settings for one step."""

    lr: Scalar
    beta1: Scalar
    beta2: Scalar
    eps: Scalar
    weight_decay: Scalar = 0.0
    momentum_decay: Scalar = 0.0
    decoupled_weight_decay: bool = False
    maximize: bool = False
    ema_decay: Scalar = 0.0

    def converted(self, convert: Callable[[str, Any], Scalar]) -> "Hyperparameters":
        """With `convert(name, value)` for each number, and a bool for each switch."""
        named = zip(self._fields, self)
        return Hyperparameters._make([convert(name, x) if name in NUMBERS else bool(x) for name, x in named])


NUMBERS = tuple(name for name, kind in Hyperparameters.__annotations__.items() if kind is not bool)
SWITCHES = tuple(name for name in Hyperparameters._fields if name not in NUMBERS)


class Clock(NamedTuple):
    """How far one parameter has come, counting the update being made."""

    step: Scalar
    mu_product: Scalar = 1.0


class StepSize(NamedTuple):
    """A parameter moves by `(momentum·m + gradient·g) / (root_scale·√v + offset)`."""

    momentum: Scalar
    root_scale: Scalar
    offset: Scalar
    gradient: Scalar = 0.0


class Algorithm(NamedTuple):
    """All that tells one member of the family from another."""

    name: str
    step_size: Callable[[Clock, Hyperparameters], StepSize]
    # μ as a function of the step, for algorithms that keep its running product in their state.
    momentum_schedule: Callable[[Scalar, Hyperparameters], Scalar] | None = None

    def __hash__(self) -> int:
        # A user's function may be an object that cannot be hashed.
        return hash(self.name)


class Coefficients(NamedTuple):
    """The scalars of one update. Compiled kernels read them as a row of float64, in this order."""

    scale: Scalar
    l2: Scalar
    beta1: Scalar
    # The complements are taken here because 1 − 0.999 keeps only four digits in float32.
    one_minus_beta1: Scalar
    beta2: Scalar
    one_minus_beta2: Scalar
    keep: Scalar
    momentum: Scalar
    root_scale: Scalar
    offset: Scalar
    gradient: Scalar
    # The new weight's share in the average of the weights.
    ema_share: Scalar
    # 1 if an average that has not started is to copy the new weight, as in `AveragedModel`'s first update.
    ema_copies: Scalar


def coefficients(algorithm: Algorithm, clock: Clock, h: Hyperparameters) -> Coefficients:
    scale = -1.0 if h.maximize else 1.0
    l2 = 0.0 if h.decoupled_weight_decay else h.weight_decay
    keep = 1 - h.lr * h.weight_decay if h.decoupled_weight_decay else 1.0
    moments = h.beta1, 1 - h.beta1, h.beta2, 1 - h.beta2
    step_size = algorithm.step_size(clock, h)
    return Coefficients(scale, l2, *moments, keep, *step_size, 1 - h.ema_decay, _is_first(clock, h))


def _is_first(clock: Clock, h: Hyperparameters) -> Scalar:
    if isinstance(h.ema_decay, float) and h.ema_decay == 0:  # Usually there is no average: spare the ops.
        return 0.0
    return select(clock.step > 1, 0.0, 1.0)


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype of scalars that are computed on a device."""
    return torch.float32 if _lacks_float64(device) else torch.float64


def _lacks_float64(device: torch.device) -> bool:
    """As Apple's GPUs and Intel's Arc A cards do."""
    if device.type == "xpu":
        return not torch.xpu.get_device_properties(device).has_fp64
    return device.type == "mps"


class Symbol:
    """A variable of a kernel that is being written. It has Python's arithmetic operators."""

    def select(self, if_true: Scalar, if_false: Scalar) -> Scalar:
        raise NotImplementedError


def select(condition: bool | Tensor | Symbol, if_true: Scalar, if_false: Scalar) -> Scalar:
    """A conditional expression that does not read a tensor condition back."""
    if isinstance(condition, Symbol):
        return condition.select(if_true, if_false)
    if not isinstance(condition, Tensor):
        return if_true if condition else if_false
    if not isinstance(if_true, Tensor) and not isinstance(if_false, Tensor):
        # Two bare floats would be rounded to the default dtype.
        if_true = torch.full_like(condition, if_true, dtype=widest_float(condition.device))
    return torch.where(condition, if_true, if_false)
