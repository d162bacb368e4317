"""Python's functions that would ask a stand-in for its value, and what a trace calls in their place."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from adamite.maths.tracing.tracer import Traced


def _truncated(x: Any) -> Any:
    return x.abs().floor() * x.sign()


def _log(x: Any, base: Any = None) -> Any:
    return x.log() if base is None else _call(math.log, x) / _call(math.log, base)


_ON_STAND_INS: dict[Any, Callable[..., Any]] = {
    float: lambda x: x + 0.0,
    int: _truncated,
    math.trunc: _truncated,
    math.floor: lambda x: x.floor(),
    math.ceil: lambda x: -(-x).floor(),
    math.sqrt: lambda x: x.sqrt(),
    np.sqrt: lambda x: x.sqrt(),
    math.exp: lambda x: x.exp(),
    math.log: _log,
    math.pow: lambda x, y: x**y,
    math.fabs: abs,
    math.isnan: lambda x: x.isnan(),
    math.isfinite: lambda x: x.isfinite(),
}


def _call(function: Any, *args: Any) -> Any:
    if not any(type(x) is Traced for x in args):
        return function(*args)
    return _ON_STAND_INS[function](*[x.item() if type(x) is Traced else x for x in args])


TWINS = {function: partial(_call, function) for function in _ON_STAND_INS}
