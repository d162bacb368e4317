"""The checks for single values that a user writes. `arguments.py` assigns them to the options.

Each takes the value's name and the value. It returns the value in its normal form, or raises TypeError or
ValueError.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from adamite.maths.coefficients import Scalar, as_scalar
from adamite.maths.formats.slots import PACKED, StateDtype

Check: TypeAlias = Callable[[str, Any], Any]


def number(name: str, value: Any, *, label: str = "", low: float = 0.0, below: float = math.inf) -> Scalar:
    """Check a finite number or one-element tensor in [low, below). `label` names it as torch's error does."""
    scalar = as_scalar(name, value)
    actual = scalar.item() if isinstance(scalar, Tensor) else scalar
    if not (math.isfinite(actual) and low <= actual < below):
        bounds = f" in [{low:g}, {below:g})" if low > -math.inf else ""
        raise ValueError(
            f"Invalid {label or f'{name} value'}: {value} ({name} must be a finite number{bounds})"
        )
    return scalar


def positive(name: str, value: Any, *, label: str = "") -> Scalar:
    scalar = number(name, value, label=label)
    if scalar == 0:
        raise ValueError(f"Invalid {label or f'{name} value'}: {value} ({name} must be positive)")
    return scalar


def fraction(name: str, value: Any) -> Scalar:
    if (scalar := number(name, value)) > 1:
        raise ValueError(f"Invalid {name} value: {value} ({name} must be in [0, 1])")
    return scalar


def signed(name: str, value: Any) -> Scalar:
    """Check a finite number of either sign."""
    return number(name, value, low=-math.inf)


def limit(name: str, value: Any) -> Scalar:
    """Check a number that may also be infinite, which means that it is never reached."""
    scalar = as_scalar(name, value)
    return scalar if abs(scalar) == math.inf else signed(name, value)


def threshold(name: str, value: Any) -> float | None:
    """Check a positive number that None or False turns off."""
    return None if value is None or value is False else float(positive(name, value))


def whole_number(name: str, value: Any, *, below: float = math.inf) -> int:
    if not (count := float(number(name, value, below=below))).is_integer():
        raise ValueError(f"Invalid {name} value: {value} ({name} must be a whole number)")
    return int(count)


def items(name: str, value: Any, count: int) -> list[Any]:
    """Check an ordered collection of `count` items, and return them as a list."""
    requirement = f"{name} must be {'a pair of' if count == 2 else count} numbers"
    if isinstance(value, str):
        raise TypeError(f"{requirement}, but is the string {value!r}")
    try:
        if isinstance(value, set | frozenset | Mapping):
            raise TypeError
        elements = list(value)
    except TypeError:
        raise TypeError(f"{requirement}, not {value!r}") from None
    if len(elements) != count:
        raise ValueError(f"{requirement}, but has {len(elements)}: {value!r}")
    return elements


def betas(name: str, value: Any, *, count: int = 2) -> tuple[Scalar, ...]:
    return tuple(
        number(f"betas[{index}]", beta, label=f"beta parameter at index {index}", below=1.0)
        for index, beta in enumerate(items(name, value, count))
    )


def flag(name: str, value: Any) -> bool:
    if isinstance(value, str):  # "false" would count as true.
        raise TypeError(f"{name} must be True or False, but is the string {value!r}")
    if value is not None and not (isinstance(value, int | np.integer | np.bool_) and value in (0, 1)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def optional_flag(name: str, value: Any) -> bool | None:
    return None if value is None else flag(name, value)


def choice(name: str, value: Any, *, among: tuple[str, ...]) -> str | None:
    if value is None or value is False:
        return None
    if value not in among:
        raise ValueError(f"{name} must be {', '.join(map(repr, among))} or None, not {value!r}")
    return str(value)


def state_dtype(name: str, value: Any) -> StateDtype:
    if value == PACKED:
        return PACKED
    for dtype in (torch.float32, torch.bfloat16):
        if value in (dtype, str(dtype), str(dtype).removeprefix("torch.")):
            return dtype
    if value is not None:
        raise ValueError(f"{name} must be torch.float32, torch.bfloat16, 'packed' or None, not {value!r}")
    return None


def max_grad_norm(name: str, value: Any) -> float | None:
    if value is None:
        return None
    norm = float(as_scalar(name, value))
    if not norm > 0:
        raise ValueError(
            f"Invalid max_grad_norm value: {value} (it must be positive; None turns clipping off)"
        )
    return norm


def ema_decay(name: str, value: Any) -> Scalar | None:
    if value is None or value is False:
        return None
    decay = as_scalar(name, value)
    if not 0 <= decay <= 1:
        raise ValueError(f"Invalid ema_decay value: {value} (it must be in [0, 1]; None keeps no average)")
    return decay


def setting(name: str, value: Any, low: float = 0.0) -> Any:
    """Check a setting of a user's rule. It may be anything but NaN, unless it has one of Adam's names."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if type(value) in (tuple, list):
        return type(value)([setting(f"{name}[{index}]", item, low) for index, item in enumerate(value)])
    if value is not None and name.partition("[")[0] in ("lr", "betas", "eps", "weight_decay"):
        return number(name, value, low=low)
    if isinstance(value, float) and math.isnan(value):
        raise ValueError(f"Invalid {name} value: nan")
    return value


def saved_setting(name: str, value: Any) -> Any:
    """Check a user's setting in a checkpoint, where a schedule may have left a rate just below zero."""
    return setting(name, value, -math.inf)
