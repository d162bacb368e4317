"""What is known to be pure: the constants, functions and Python statements that a traced rule may use."""

import argparse
import builtins
import functools
import math
import operator
import sys
from abc import ABC
from collections import OrderedDict
from enum import Enum, EnumMeta
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic

import numpy as np
import torch

from adamite.maths import coefficients
from adamite.maths.bytecode import instructions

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
    """Whether the value can neither change nor lead to any code."""
    if type(value) in (tuple, frozenset):
        return all(map(is_constant, value))
    if isinstance(value, Enum):
        return is_constant(type(value))
    if isinstance(value, EnumMeta):
        members: list[Enum] = [*value.__members__.values()]
        own = [vars(kind) for kind in value.__mro__ if not is_library(kind)]
        has_code = any(_is_users_code(x[name]) for x in own for name in x.keys() - {"__str__", "__repr__"})
        return not has_code and all(is_constant(member.value) for member in members)
    return type(value) in _CONSTANT_TYPES or isinstance(value, np.number | np.bool_)


def _is_users_code(attribute: Any) -> bool:
    if not hasattr(type(attribute), "__get__"):
        return False
    function = getattr(attribute, "fget", None) or getattr(attribute, "__func__", attribute)
    return isinstance(function, FunctionType) and not is_library(function)


def is_pure_function(value: Any) -> bool:
    return id(value) in _PURE_IDS or isinstance(value, np.ufunc)


def is_built_in(function: Any) -> bool:
    """Whether the function is part of a rule that Adamite ships, and so needs no sandbox."""
    function = function.__func__ if type(function) is MethodType else function
    module = function.__globals__.get("__name__") or "" if type(function) is FunctionType else ""
    return module.startswith(("adamite.maths.", "adamite.compat.")) or (
        module.startswith("adamite.") and function.__name__ in ("first_state", "update_rule")
    )


def is_library(value: type | FunctionType | ModuleType) -> bool:
    if isinstance(value, FunctionType):  # `functools.wraps` gives a wrapper the module of what it wraps.
        module = value.__globals__.get("__name__")
    else:
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def is_readable_library(holder: Any) -> bool:
    """Whether this is a namespace of Python's, torch's or NumPy's that has pure functions."""
    return holder is torch.Tensor or (type(holder) is ModuleType and holder.__name__ in _READABLE_MODULES)


def is_plain(holder: Any) -> bool:
    """Whether reading the object's attributes and items runs no code but that of its own class."""
    if type(holder) is ModuleType:
        return not is_library(holder)
    return all(
        kind in _PLAIN_BASES or (isinstance(holder, type) and kind in (type, type(ABC)))
        if is_library(kind)
        else vars(kind).keys().isdisjoint(("__getattribute__", "__missing__"))
        for kind in type(holder).__mro__
    )


@functools.lru_cache(maxsize=256)
def impure_statement(code: CodeType) -> str | None:
    """What a function does that no proxy of the outside could notice. The text completes "the rule ..."."""
    for this, following in pairwise(instructions(code)):
        verb, _, place = this.opname.partition("_")
        is_outer = place == "DEREF" and this.argval in code.co_freevars
        if verb in ("STORE", "DELETE") and (place in ("ATTR", "GLOBAL") or is_outer):
            return f"changes `{this.argval}`, which may be outside it"
        if verb == "LOAD" and place.endswith(("ATTR", "METHOD")) and this.argval.startswith("__"):
            return f"reads `{this.argval}`"
        # A stand-in raises other exceptions than a real value, and matches other patterns.
        is_handler = this.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START"
        if is_handler or this.opname == "SETUP_FINALLY":
            return "has a `try` statement"
        if verb == "MATCH":
            return "matches a sequence, a mapping or a class"
    return None


@functools.lru_cache(maxsize=256)
def global_names(code: CodeType) -> tuple[str, ...]:
    return (*dict.fromkeys(x.argval for x in instructions(code) if x.opname == "LOAD_GLOBAL"),)
