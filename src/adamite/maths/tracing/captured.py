"""The values that a trace has read from outside the rule's arguments: globals, closures and attributes.

The sandbox records them, and each step checks that they are unchanged.
"""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, MethodType
from typing import Any, TypeAlias

import numpy as np

# Reads a captured value again. Its arguments are the object that holds the value, and any names or keys, as
# in `partial(getattr, config, "scale")`.
Source: TypeAlias = partial[Any]

# Each read may give a new object of these types, so they are compared by value.
_COMPARED_BY_VALUE = float, int, str, np.generic, BuiltinFunctionType
_NUMBER_TYPES = {float, int, np.float64, np.float32, np.int64}


class CapturedValues:
    """The outside values that one trace has taken as constants, each with its source."""

    def __init__(self) -> None:
        self._reads: dict[Hashable, tuple[Source, Any]] = {}

    @property
    def source_keys(self) -> set[Hashable]:
        return {*self._reads}

    def add(self, source: Source, value: Any) -> None:
        self._reads[source_key(source)] = source, value

    def are_unchanged(self) -> bool:
        try:
            for source, value in self._reads.values():
                if (current := source()) is not value and not is_same(current, value):
                    return False
        except Exception:  # An attribute or an item has gone.
            return False
        return True

    def changed_numbers(self) -> set[Hashable]:
        """Return the keys of the sources that held a number or a tuple of numbers, and have changed."""
        changed = set()
        for key, (source, value) in self._reads.items():
            with suppress(Exception):
                is_numeric = all(map(is_number, value if type(value) is tuple else [value]))
                if is_numeric and not is_same(source(), value):
                    changed.add(key)
        return changed


def source_key(source: Source) -> Hashable:
    """Return a key that is equal for sources which read the same thing from the same object."""
    holder, *keys = source.args
    return source.func, id(holder), repr(keys)


def item_sources(source: Source, length: int) -> list[Source]:
    """Split the source of a tuple into one for each item. Those give None once the length has changed."""
    holder, *keys = source.args
    return [partial(_read_item, holder, source.func, keys, index, length) for index in range(length)]


def _read_item(holder: Any, read: Callable[..., Any], keys: list[Any], index: int, length: int) -> Any:
    items = read(holder, *keys)
    return items[index] if type(items) is tuple and len(items) == length else None


def is_number(value: Any) -> bool:
    return type(value) in _NUMBER_TYPES


def read_number(source: Source) -> float | None:
    """Return the number that a source holds now, or None if it holds something else."""
    try:
        return float(value) if is_number(value := source()) else None
    except Exception:
        return None


def is_same(current: Any, recorded: Any) -> bool:
    """Tell whether a trace that has read `recorded` also holds for `current`.

    Most objects must be identical. Being equal is not enough, because one of them may be changed later.
    """
    if type(current) is MethodType:  # Every rule has one, which a step reads each time.
        return type(recorded) is MethodType and current == recorded
    if current is recorded or type(current) is not type(recorded):
        return current is recorded
    if type(current) in (tuple, list):
        return len(current) == len(recorded) and all(map(is_same, current, recorded))
    return isinstance(current, _COMPARED_BY_VALUE) and bool(
        current == recorded or (current != current and recorded != recorded)
    )
