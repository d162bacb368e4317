"""The types in which a member of the Adam family defines its step size, and helpers for scalars.

A scalar here is a Python float, a float64 tensor, or a stand-in for one while a rule is traced.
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
    """Convert any real number, NumPy's included, to a float. Return a one-element tensor as it is."""
    if type(value) is float or isinstance(value, Symbol):
        return value  # type: ignore[return-value]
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


class Clock(NamedTuple):
    """The counters of one parameter, including the update that is being made."""

    step: Scalar
    mu_product: Scalar = 1.0


class StepSize(NamedTuple):
    """The coefficients of an update, which is `(momentum·m + gradient·g) / (root_scale·√v + offset)`."""

    momentum: Scalar
    root_scale: Scalar
    offset: Scalar
    gradient: Scalar = 0.0


class Algorithm(NamedTuple):
    """The definition of one member of the Adam family."""

    name: str
    step_size: Callable[[Clock, Hyperparameters], StepSize]
    # μ as a function of the step, for algorithms that keep its running product in their state.
    momentum_schedule: Callable[[Scalar, Hyperparameters], Scalar] | None = None


def widest_float(device: torch.device) -> torch.dtype:
    """Return the dtype in which scalars are computed on a device: float64, if the device has it."""
    return torch.float32 if _lacks_float64(device) else torch.float64


def _lacks_float64(device: torch.device) -> bool:
    """Tell whether a device has no float64. Apple's GPUs and Intel's Arc A cards have none."""
    if device.type == "xpu":
        return not torch.xpu.get_device_properties(device).has_fp64
    return device.type == "mps"


class Symbol:
    """The base class of the tracer's stand-ins, so that the maths can recognize one without importing it."""

    def choose(self, if_true: Any, if_false: Any) -> Any:
        """Record a `select` with this value as the condition."""
        raise NotImplementedError

    def mean_like(self, model: Any) -> Any:
        """Record the mean of each row if `model` has one value for each row, and otherwise return self."""
        raise NotImplementedError


def select(condition: bool | Tensor, if_true: Scalar, if_false: Scalar) -> Scalar:
    """Choose between two values as `if` would, without reading a tensor condition back to the host."""
    if isinstance(condition, Symbol):
        chosen: Scalar = condition.choose(if_true, if_false)
        return chosen
    if not isinstance(condition, Tensor):
        return if_true if condition else if_false
    if not isinstance(if_true, Tensor) and not isinstance(if_false, Tensor):
        # Two bare floats would be rounded to the default dtype.
        if_true = torch.full_like(condition, if_true, dtype=widest_float(condition.device))
    return torch.where(condition, if_true, if_false)


def may_be_nonzero(setting: Scalar) -> bool:
    """Tell whether a setting is nonzero, or is a tensor, which could become so without a step noticing."""
    return isinstance(setting, Tensor) or setting != 0
