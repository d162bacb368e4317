"""Refusing a rule that asks which parameter its weight is.

The weight is another object than the parameter, so `id(p)` and `p is other` would give a wrong answer, and no
object can notice either of them by itself. They are looked for in the rule's bytecode.
"""

import dis
import functools
from enum import Enum, auto
from itertools import pairwise
from types import CodeType, FunctionType, MethodType
from typing import Any

from adamite import _torch
from adamite.maths.bytecode import cell_contents, instructions


class IdentityError(TypeError):
    def __str__(self) -> str:
        return (
            f"a rule's weight is not the parameter object itself, but {self.args[0]}. To treat some "
            "parameters differently, put them in a group of their own, or give them an attribute"
        )


class _Token(Enum):
    WEIGHT = auto()
    # A constant or a local variable, as in `if widened is not p`.
    OWN_VALUE = auto()
    # A global, a closure's variable, a loop's variable, or an attribute or item of anything.
    OUTER_VALUE = auto()
    ID = auto()
    IS = auto()
    OTHER = auto()


def check_argument(function: FunctionType, name: str) -> None:
    """Raise if the function tests the identity of its argument `name`, which is the weight."""
    tokens = _tokens(function.__code__, name)
    compared = ({left, right} for left, right, op in zip(tokens, tokens[1:], tokens[2:]) if op is _Token.IS)
    if {_Token.WEIGHT, _Token.OUTER_VALUE} in compared:
        raise IdentityError(f"{_torch.place_of(function)} compares it with `is`")
    _refuse_id(function, name)


def check_unfused(owner: type, method: str) -> None:
    """A trace checks only the functions that it reaches, so this checks the rest of the rule's module.

    There it is not known which argument is the weight, but the others have no lasting `id` either.
    """
    waiting, seen = [getattr(owner, method)], set()
    entry = _unwrapped(waiting[0])
    if not isinstance(entry, FunctionType):
        return
    for name in _arguments(entry)[:1]:
        check_argument(entry, name)
    while waiting:
        function = _unwrapped(waiting.pop())
        if (
            isinstance(function, FunctionType)
            and function.__globals__ is entry.__globals__
            and function not in seen
        ):
            seen.add(function)
            for name in _arguments(function):
                _refuse_id(function, name)
            names = {x.argval for x in instructions(function.__code__) if x.opcode in dis.hasname}
            scopes = function.__globals__, *map(vars, owner.__mro__)
            waiting += [scope[name] for scope in scopes for name in names if name in scope]
            waiting += function.__defaults__ or ()
            waiting += map(cell_contents, function.__closure__ or ())


def _unwrapped(value: Any) -> Any:
    while isinstance(value, MethodType | staticmethod | classmethod | FunctionType):
        if (inner := getattr(value, "__func__", None) or getattr(value, "__wrapped__", None)) is None:
            break
        value = inner
    return value


def _arguments(function: FunctionType) -> list[str]:
    code = function.__code__
    return [name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")]


def _refuse_id(function: FunctionType, name: str) -> None:
    if (_Token.ID, _Token.WEIGHT) in pairwise(_tokens(function.__code__, name)):
        raise IdentityError(f"{_torch.place_of(function)} takes `id({name})`")


@functools.lru_cache(maxsize=256)
def _tokens(code: CodeType, weight: str) -> list[_Token]:
    """The code as operands and operators, in the order in which Python's stack gets them."""
    tokens: list[_Token] = []
    loop_variables = set()
    for previous, x in pairwise([None, *instructions(code)]):
        assert x is not None
        names = list(x.argval) if "FAST" in x.opname and isinstance(x.argval, tuple) else [x.argval]
        if x.opname.startswith("STORE_FAST"):  # One instruction may store a variable and load another.
            stored = names.pop(0)
            loop_variables |= {stored} if previous and previous.opname == "FOR_ITER" else set()
            tokens.append(_Token.OTHER)
        if "LOAD_FAST" in x.opname or x.opname in ("LOAD_DEREF", "LOAD_GLOBAL"):
            for name in names:
                is_own = "FAST" in x.opname and name not in loop_variables
                other = _Token.OWN_VALUE if is_own else _Token.OUTER_VALUE
                tokens.append({weight: _Token.WEIGHT, "id": _Token.ID}.get(name, other))
        elif x.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            tokens.append(_Token.OWN_VALUE)
        elif x.opname == "LOAD_ATTR":
            tokens[-1:] = [_Token.OUTER_VALUE]
        elif x.opname == "BINARY_SUBSCR" or (x.opname, x.argrepr) == ("BINARY_OP", "[]"):
            tokens[-2:] = [_Token.OUTER_VALUE]
        elif x.opname != "PUSH_NULL":
            tokens.append(_Token.IS if x.opname == "IS_OP" else _Token.OTHER)
    return tokens
