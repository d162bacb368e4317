"""The values that a trace has read from outside the rule's arguments: globals, closures and attributes."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy as np

# Each read gives a new object of these types, so they are compared by value.
_COMPARED_BY_VALUE = float, int, str, np.generic, MethodType, BuiltinFunctionType
_NUMBER_TYPES = {float, int, np.float64, np.float32, np.int64}


class CapturedValues:
    """A trace has these as constants, so it holds only for as long as they do."""

    def __init__(self) -> None:
        self._reads: dict[Hashable, tuple[Callable[[], Any], Any]] = {}

    @property
    def places(self) -> set[Hashable]:
        return {*self._reads}

    def add(self, read: partial[Any], value: Any) -> None:
        self._reads[place_of(read)] = read, value

    def are_unchanged(self) -> bool:
        try:
            for read, value in self._reads.values():
                if (now := read()) is not value and not is_same(now, value):
                    return False
        except Exception:  # An attribute or an item has gone.
            return False
        return True

    def changed_numbers(self) -> set[Hashable]:
        """The places that held a number or a tuple of them, and now hold something else."""
        found = set()
        for place, (read, value) in self._reads.items():
            with suppress(Exception):
                if all(map(is_number, value if type(value) is tuple else [value])) and not is_same(
                    read(), value
                ):
                    found.add(place)
        return found


def item_readers(read: partial[Any], length: int) -> list[partial[Any]]:
    """For a place that holds a tuple: a read of each item, which fails if the length changes."""
    holder, *keys = read.args
    return [partial(_item, holder, read.func, keys, index, length) for index in range(length)]


def _item(holder: Any, function: Callable[..., Any], keys: list[Any], index: int, length: int) -> Any:
    items = function(holder, *keys)
    return items[index] if type(items) is tuple and len(items) == length else None


def place_of(read: partial[Any]) -> Hashable:
    """What identifies a read, which is a function, the object that it reads from, and a name or a key."""
    holder, *keys = read.args
    return read.func, id(holder), repr(keys)


def is_number(value: Any) -> bool:
    return type(value) in _NUMBER_TYPES


def number_from(read: Callable[[], Any]) -> float | None:
    """The number that a place holds now, or None if it holds something else."""
    try:
        return float(value) if is_number(value := read()) else None
    except Exception:
        return None


def is_same(now: Any, then: Any) -> bool:
    """Equal objects are not enough in general, because one of them may be changed later."""
    if now is then or type(now) is not type(then):
        return now is then
    if type(now) in (tuple, list):
        return len(now) == len(then) and all(map(is_same, now, then))
    return isinstance(now, _COMPARED_BY_VALUE) and bool(now == then or (now != now and then != then))
