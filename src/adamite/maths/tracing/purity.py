"""The list of what the sandbox lets a rule use: the constants, functions and objects known to be pure.

Anything that is not listed here makes the rule run unfused. `bytecode.impure_statement` does the same job for
Python's statements.
"""

import argparse
import builtins
import functools
import math
import operator
import sys
from abc import ABC
from collections import OrderedDict
from collections.abc import Callable
from enum import Enum, EnumMeta
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic

import numpy as np
import torch

from adamite.maths import coefficients
from adamite.maths.tracing.tracer import Traced, intercepts

_CONSTANT_TYPES = {
    *(type(None), bool, int, float, str, bytes, range, slice),
    *(torch.dtype, torch.device, torch.finfo, torch.Size, torch.memory_format),
}
_BUILTINS = """
    abs all any bool dict divmod enumerate filter frozenset len list map max min pow range reversed round
    set slice sorted str sum tuple zip
"""
_PURE_FUNCTIONS = [
    *(getattr(builtins, name) for name in _BUILTINS.split()),
    *(x for x in vars(builtins).values() if isinstance(x, type) and issubclass(x, Exception)),
    *(x for module in (math, operator) for x in vars(module).values() if type(x) is type(abs)),
    *(functools.partial, functools.reduce, torch.finfo, torch.no_grad, np.float32, np.float64),
    *(coefficients.Clock, coefficients.Hyperparameters, coefficients.StepSize),
]
_PURE_IDS = {*map(id, _PURE_FUNCTIONS)}

_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names} - {"__main__"}
_READABLE_MODULES = {"builtins", "functools", "math", "operator", "torch", "torch.linalg", "numpy"}
# An instance of these has nothing but its attributes and its items.
_PLAIN_BASES = {
    *(*argparse.Namespace.__mro__, SimpleNamespace, ABC, Generic),
    *(dict, OrderedDict, list, set, frozenset, tuple, np.ndarray, FunctionType),
}


def is_constant(value: Any) -> bool:
    """Tell whether a value is immutable and gives access to none of a user's code."""
    if type(value) in (tuple, frozenset):
        return all(map(is_constant, value))
    if isinstance(value, Enum):
        return is_constant(type(value))
    if isinstance(value, EnumMeta):
        members: list[Enum] = [*value.__members__.values()]
        namespaces = [vars(base) for base in value.__mro__ if not is_library(base)]
        has_code = any(
            _is_user_method(namespace[name])
            for namespace in namespaces
            for name in namespace.keys() - {"__str__", "__repr__"}
        )
        return not has_code and all(is_constant(member.value) for member in members)
    return type(value) in _CONSTANT_TYPES or isinstance(value, np.number | np.bool_)


def _is_user_method(attribute: Any) -> bool:
    if not hasattr(type(attribute), "__get__"):
        return False
    function = getattr(attribute, "fget", None) or getattr(attribute, "__func__", attribute)
    return isinstance(function, FunctionType) and not is_library(function)


def is_pure_function(value: Any) -> bool:
    return id(value) in _PURE_IDS or isinstance(value, np.ufunc) or intercepts(value)


# Adamite's other modules have impure functions too, so there a rule's parts are known by their names' ends.
_PARTS_OF_RULES = "first_state", "update_rule", "_step_size", "nadam_momentum"


def is_built_in(function: Any) -> bool:
    """Tell whether a function is part of a rule that Adamite ships, and so needs no sandbox."""
    function = function.__func__ if type(function) is MethodType else function
    module = function.__globals__.get("__name__") or "" if type(function) is FunctionType else ""
    return module.startswith(("adamite.maths.", "adamite.compat.")) or (
        module.startswith("adamite.") and function.__name__.endswith(_PARTS_OF_RULES)
    )


def is_library(value: type | FunctionType | ModuleType) -> bool:
    """Tell whether a class, function or module belongs to Python, torch or NumPy."""
    if isinstance(value, FunctionType):  # `functools.wraps` gives a wrapper the module of what it wraps.
        module = value.__globals__.get("__name__")
    else:
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def is_readable_library(holder: Any) -> bool:
    """Tell whether `holder` is a namespace of Python, torch or NumPy in which a rule may look names up."""
    return holder is torch.Tensor or (type(holder) is ModuleType and holder.__name__ in _READABLE_MODULES)


def is_plain(holder: Any) -> bool:
    """Tell whether reading an object's attributes and items runs no code but that of its own class."""
    if type(holder) is ModuleType:
        return not is_library(holder)
    return all(
        base in _PLAIN_BASES or (isinstance(holder, type) and base in (type, type(ABC)))
        if is_library(base)
        else vars(base).keys().isdisjoint(("__getattribute__", "__missing__"))
        for base in type(holder).__mro__
    )


def _truncate(x: Any) -> Any:
    return x.abs().floor() * x.sign()


def _log(x: Any, base: Any = None) -> Any:
    return x.log() if base is None else _call_traceable(math.log, x) / _call_traceable(math.log, base)


# Python's functions that would ask a stand-in for its value, each in terms of tensor methods.
_ON_STAND_INS: dict[Any, Callable[..., Any]] = {
    float: lambda x: x + 0.0,
    int: _truncate,
    math.trunc: _truncate,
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


def _call_traceable(function: Any, *args: Any) -> Any:
    if not any(type(arg) is Traced for arg in args):
        return function(*args)
    return _ON_STAND_INS[function](*[arg.item() if type(arg) is Traced else arg for arg in args])


# What the sandbox gives a rule in place of each of those functions, by the function's `id`.
SUBSTITUTES = {id(function): functools.partial(_call_traceable, function) for function in _ON_STAND_INS}
