"""The Python values that a rule can reach beyond its arguments: globals, closures and attributes.

A trace has them as constants, so it holds only for as long as they do. They are found by the names in the
rule's code, which may be more than it reads. Whatever cannot be seen into keeps the rule from being fused.
"""

import argparse
import dis
import enum
import logging
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_LIBRARIES = {"adamite", "torch", "numpy", *sys.stdlib_module_names} - {"__main__"}
# The libraries whose functions give the same for the same arguments, or else show in the trace.
_PURE = {
    "adamite",
    "torch",
    "numpy",
    "math",
    "operator",
    "functools",
    "typing",
    "builtins",
    "logging",
    "warnings",
}
_NOTHING_INSIDE = (
    *(float, int, complex, str, bytes, range, type(None), enum.Enum, logging.Logger, property, np.generic),
    *(torch.Tensor, torch.dtype, torch.device, torch.finfo, np.ufunc),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType),
)
# Instances of these have nothing but the attributes and items that are watched.
_TRANSPARENT = dict, list, set, frozenset, tuple, types.SimpleNamespace, argparse.Namespace
_IMPLICIT = {f"__{name}__" for name in ("call", "getattr", "getitem", "iter", "next", "bool", "float", "int")}
# A stand-in for a number cannot answer these as the number would.
_ASK_FOR_TYPES = {"isinstance", "type", "is_tensor"}
_MOST_VALUES = 1000
# What the library itself looks up on a class.
_ENTRY_POINTS = "update_rule", "_algorithm"


class Outside:
    """What the class of a rule leads to, as it is now.

    Attributes:
        obstacle: Why the values cannot be watched, if they cannot.
    """

    def __init__(self, owner: type, is_deep: bool = True) -> None:
        """Unless `is_deep`, only the entry points are watched."""
        self._readers: list[Callable[[], Any]] = []
        self.obstacle: str | None = None
        if is_deep:
            self._explore(owner)
        else:
            self._attributes(owner, {*_ENTRY_POINTS})
        self._values = [read() for read in self._readers]

    def is_unchanged(self) -> bool:
        try:
            return [read() for read in self._readers] == self._values
        except Exception:  # An array has taken another's place, or an attribute has gone.
            return False

    def _explore(self, owner: type) -> None:
        names: set[str] = {*_ENTRY_POINTS}
        # By `id`: each object, and the names that have been looked up on it.
        seen: dict[int, tuple[Any, set[str]]] = {}
        waiting: list[Any] = [owner]
        while waiting and not self.obstacle:
            value = waiting.pop()
            if not (isinstance(value, _NOTHING_INSIDE) or id(value) in seen):
                seen[id(value)] = value, set()
                waiting += self._contents(value, names)
            if len(seen) > _MOST_VALUES:
                self.obstacle = "can reach too many values outside it"
            if not waiting:  # Any function that has been found may read an attribute of any object.
                for holder, looked_up in seen.values():
                    waiting += self._attributes(holder, names - looked_up)
                    looked_up |= names

    def _contents(self, value: Any, names: set[str]) -> list[Any]:
        if isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.values()]
        if isinstance(value, np.ndarray):
            return [self._watch(value.tobytes)]
        if isinstance(value, types.MethodType | types.BuiltinFunctionType):
            return [getattr(value, "__func__", None), value.__self__]
        if isinstance(value, FunctionType) and hasattr(value, "__wrapped__") and _is_from_torch(value):
            return [value.__wrapped__]  # As `torch.no_grad()` leaves it.
        if isinstance(value, ModuleType | FunctionType | type):
            if _is_library(value):
                if _package_of(value) not in _PURE or _module_of(value).startswith("numpy.random"):
                    self.obstacle = f"uses {_module_of(value)}, which may give another result on each call"
                return []
            self._watch(partial(len, vars(value)))  # An attribute may yet be added.
            if isinstance(value, FunctionType):
                return self._of_function(value, names)
            # `super()` reaches what a subclass has hidden.
            return [base for base in getattr(value, "__mro__", ())[1:] if not _is_library(base)]
        return self._of_instance(value)

    def _of_instance(self, value: Any) -> list[Any]:
        kinds = type(value).__mro__
        if not isinstance(value, _TRANSPARENT) and any(map(_is_library, kinds[:-1])):
            self.obstacle = f"uses a {type(value).__name__} from outside"
            return []
        # Python calls these without naming them.
        found = [
            x
            for kind in kinds
            if not _is_library(kind)
            for name, x in vars(kind).items()
            if name in _IMPLICIT
        ]
        if isinstance(value, tuple | frozenset):
            return [*found, *value]
        if isinstance(value, list | set):
            found += self._watch(partial(list, value))
        if isinstance(value, dict):
            found += self._watch(partial(dict, value)).values()
        if (own := _attribute(value, "__dict__")) is not None:
            self._watch(partial(len, own))
        return found

    def _of_function(self, function: FunctionType, names: set[str]) -> list[Any]:
        instructions, scope = [*_instructions(function.__code__)], function.__globals__
        own = {x.argval for x in instructions if x.opcode in dis.hasname}
        loaded = {x.argval for x in instructions if x.opname == "LOAD_GLOBAL"}
        if asked := (loaded | own & {"is_tensor"}) & _ASK_FOR_TYPES:
            self.obstacle = f"asks for a type, with `{min(asked)}`"
        if own & {"getattr", "hasattr", "vars", "__dict__"}:
            own |= {x.argval for x in instructions if isinstance(x.argval, str)}
        names |= own
        self._watch(partial(getattr, function, "__code__"))
        found = [
            self._watch(partial(scope.get, name))
            for name in (scope if "globals" in loaded else loaded)
            if name in scope
        ]
        found += [
            self._watch(partial(_attribute, cell, "cell_contents")) for cell in function.__closure__ or ()
        ]
        found += [
            self._watch(partial(sys.modules.get, x.argval)) for x in instructions if x.opname == "IMPORT_NAME"
        ]
        return [*found, function.__defaults__, function.__kwdefaults__]

    def _attributes(self, holder: Any, names: set[str]) -> list[Any]:
        if isinstance(holder, ModuleType) and _is_library(holder):
            return [np.random] if holder is np and "random" in names else []
        if isinstance(holder, np.ndarray | tuple | types.MethodType) or type(holder) in (dict, list, set):
            return []
        present = [
            name for name in names if _attribute(holder, name, self) is not self and name != "__dict__"
        ]
        return [self._watch(partial(getattr, holder, name)) for name in present]

    def _watch(self, read: Callable[[], Any]) -> Any:
        self._readers.append(read)
        return read()


def _attribute(holder: Any, name: str, default: Any = None) -> Any:
    try:
        return getattr(holder, name)
    except Exception:  # A `__getattr__` may raise anything.
        return default


def _module_of(value: Any) -> str:
    return str(value.__name__ if isinstance(value, ModuleType) else value.__module__)


def _package_of(value: Any) -> str:
    return _module_of(value).partition(".")[0].lstrip("_")


def _is_from_torch(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith("torch.")


def _is_library(value: Any) -> bool:
    return _module_of(value).partition(".")[0] in _LIBRARIES


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
