"""Reading a user's function without calling it."""

import dis
from collections.abc import Iterator
from types import CellType, CodeType
from typing import Any


def codes(code: CodeType) -> Iterator[CodeType]:
    """The code of a function, and of those that are defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for each in codes(code):
        yield from dis.get_instructions(each)


def cell_contents(cell: CellType, default: Any = None) -> Any:
    """The value of a closure's variable, or `default` if it has not been assigned yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return default
