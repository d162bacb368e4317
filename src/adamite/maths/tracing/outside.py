"""The Python values that a rule can reach beyond its arguments: globals, closures and attributes.

A trace has them as constants, so it holds only for as long as they do. They are found by the names in the
rule's code, which may be more than it reads, but not fewer.
"""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_LIBRARIES = {"adamite", "torch", "numpy", *sys.stdlib_module_names} - {"__main__"}
_CHANGE_BY_THEMSELVES = {"random", "numpy.random", "secrets", "time", "datetime"}
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, Iterator
_NOTHING_INSIDE = float, int, str, bytes, type(None), Tensor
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
        except (RuntimeError, ValueError):  # An array has taken another's place.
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
        module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
        if module in _CHANGE_BY_THEMSELVES or isinstance(value, _GENERATORS):
            self.obstacle = "draws a random number, or reads a clock or an iterator"
        elif isinstance(value, FunctionType):
            return [] if _is_library(value) else self._of_function(value, names)
        elif isinstance(value, partial):
            return [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, np.ndarray):
            self._watch(value.tobytes)
        elif isinstance(value, Mapping):
            return [*self._watch(partial(dict, value)).values()]
        elif isinstance(value, tuple):
            return [*value]
        elif isinstance(value, list | set):
            return [*self._watch(value.copy)]
        elif isinstance(value, type):  # `super()` reaches what a subclass has hidden.
            return [base for base in value.__mro__[1:] if not _is_library(base)]
        elif callable(value):
            return [getattr(value, name, None) for name in ("__func__", "__self__")] + [type(value).__call__]
        return []

    def _of_function(self, function: FunctionType, names: set[str]) -> list[Any]:
        own = set(_names_in(function.__code__))
        names |= own
        self._watch(partial(getattr, function, "__code__"))
        scope = function.__globals__
        found = [self._watch(partial(scope.get, name)) for name in own & scope.keys()]
        found += [self._watch(partial(_held_by, cell)) for cell in function.__closure__ or ()]
        # A module may be imported inside the function.
        found += [sys.modules.get(name) for name in (own - scope.keys()) & _CHANGE_BY_THEMSELVES]
        return [*found, function.__defaults__, function.__kwdefaults__]

    def _attributes(self, holder: Any, names: set[str]) -> list[Any]:
        if isinstance(holder, ModuleType) and _is_library(holder):
            return [np.random] if holder is np and "random" in names else []
        if isinstance(holder, FunctionType | np.ndarray | tuple) or type(holder) in (dict, list, set):
            return []
        readers = [partial(getattr, holder, name, None) for name in names if hasattr(holder, name)]
        return [*map(self._watch, readers)]

    def _watch(self, read: Callable[[], Any]) -> Any:
        self._readers.append(read)
        return read()


def _is_library(value: Any) -> bool:
    module = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and "getattr" in code.co_names:
            yield constant


def _held_by(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None
