"""The functions with which the host evaluates a formula of scalars.

Either table can be the `xp` of `Formula.call`. `FLOATS` computes one row of scalars from Python floats.
`ARRAYS` computes many rows at once with NumPy, which is quicker when there are many groups.
"""

import ctypes
import math
import operator
from itertools import repeat
from types import SimpleNamespace
from typing import Any

import numpy as np


def _reciprocal(x: float) -> float:
    """Return `1 / x`, or infinity for zero. This stands for a tensor's division, which never raises."""
    return 1 / x if x else math.copysign(math.inf, x)


# These functions raise wherever Python's arithmetic does. `single` rounds to float32.
FLOATS = SimpleNamespace(
    where=lambda condition, if_true, if_false: if_true if condition else if_false,
    maximum=lambda x, y: x if x > y or x != x else y,
    minimum=lambda x, y: x if x < y or x != x else y,
    number=float,
    sqrt=math.sqrt,
    power=math.pow,
    reciprocal=_reciprocal,
    exp=math.exp,
    log=math.log,
    floor=lambda x: x // 1.0 if math.isfinite(x) else x,
    remainder=operator.mod,
    single=lambda x: ctypes.c_float(x).value,
)


def _power(x: Any, y: Any) -> Any:
    """Compute the powers one by one, because NumPy's vectorised power may differ in the last bit."""
    if type(x) is type(y) is float:
        return math.pow(x, y)
    if not (np.ndim(x) or np.ndim(y)):
        return np.float64(x) ** y
    bases, exponents = (
        operand.tolist() if np.ndim(operand) else repeat(float(operand)) for operand in (x, y)
    )
    return np.array([*map(math.pow, bases, exponents)])


# These functions give the same bits as `FLOATS`. On NumPy values they give infinity or NaN, as tensors do.
ARRAYS = SimpleNamespace(
    where=np.where,
    maximum=np.maximum,
    minimum=np.minimum,
    number=np.float64,
    sqrt=lambda x: math.sqrt(x) if type(x) is float else np.sqrt(x),
    power=_power,
    reciprocal=lambda x: 1 / np.float64(x),
    exp=np.exp,
    log=np.log,
    floor=np.floor,
    remainder=np.remainder,
    single=lambda x: np.float64(np.float32(x)),
)
