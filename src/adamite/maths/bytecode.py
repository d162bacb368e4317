"""Inspects the bytecode of a user's function, for what no stand-in or proxy can notice while it runs.

There are two such things. Some statements, such as an assignment to a global, are impure in themselves, and
keep a rule from being fused. Tests of identity, `id(p)` and `p is other`, are refused in any rule: its weight
is another object than the parameter, so they would silently give the wrong answer.
"""

import dis
import functools
from collections.abc import Iterator
from enum import Enum, auto
from itertools import pairwise
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from adamite import _torch
from adamite.maths.plain_call import IdentityError


def codes(code: CodeType) -> Iterator[CodeType]:
    """Yield the code of a function, and that of each function which is defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for nested in codes(code):
        yield from dis.get_instructions(nested)


def cell_contents(cell: CellType, default: Any = None) -> Any:
    """Return the value of a closure's variable, or `default` if it has not been assigned yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return default


@functools.lru_cache(maxsize=256)
def global_names(code: CodeType) -> tuple[str, ...]:
    return (*dict.fromkeys(op.argval for op in _instructions(code) if op.opname == "LOAD_GLOBAL"),)


@functools.lru_cache(maxsize=256)
def impure_statement(code: CodeType) -> str | None:
    """Describe the first statement that the sandbox cannot run safely. The text completes "the rule ..."."""
    for op, following in pairwise(_instructions(code)):
        verb, _, target = op.opname.partition("_")
        is_nonlocal = target == "DEREF" and op.argval in code.co_freevars
        if verb in ("STORE", "DELETE") and (target in ("ATTR", "GLOBAL") or is_nonlocal):
            return f"changes `{op.argval}`, which may be outside it"
        if verb == "LOAD" and target.endswith(("ATTR", "METHOD")) and op.argval.startswith("__"):
            return f"reads `{op.argval}`"
        # A stand-in raises other exceptions than a real value, and matches other patterns.
        is_handler = op.opname == "PUSH_EXC_INFO" and following.opname != "WITH_EXCEPT_START"
        if is_handler or op.opname == "SETUP_FINALLY":
            return "has a `try` statement"
        if verb == "MATCH":
            return "matches a sequence, a mapping or a class"
    return None


class _Token(Enum):
    """An operand or an operator, in just enough detail to recognise a test of the weight's identity."""

    WEIGHT = auto()
    # A constant or a local variable. Comparing the weight with one is fine, as in `if widened is not p`.
    LOCAL_VALUE = auto()
    # A value that may be a parameter: a global, a closure's or a loop's variable, an attribute or an item.
    OUTER_VALUE = auto()
    ID = auto()
    IS = auto()
    OTHER = auto()


def refuse_identity_tests(function: FunctionType, weight_name: str) -> None:
    """Raise `IdentityError` if the function tests the identity of its argument `weight_name`."""
    tokens = _tokenize(function.__code__, weight_name)
    compared = ({left, right} for left, right, op in zip(tokens, tokens[1:], tokens[2:]) if op is _Token.IS)
    if {_Token.WEIGHT, _Token.OUTER_VALUE} in compared:
        raise IdentityError(f"{_torch.place_of(function)} compares it with `is`")
    _refuse_id_call(function, weight_name)


def refuse_identity_tests_in_module(owner: type, method: str) -> None:
    """Check a method that could not be traced, and the functions of its module that it refers to.

    The sandbox checks only the functions that it reaches before the trace stops. In the others it is not
    known which argument is the weight, so `id` is refused for all: no argument has a lasting `id` anyway.
    """
    pending, visited = [getattr(owner, method)], set()
    entry = _unwrap(pending[0])
    if not isinstance(entry, FunctionType):
        return
    for name in _argument_names(entry)[:1]:
        refuse_identity_tests(entry, name)
    while pending:
        function = _unwrap(pending.pop())
        if (
            isinstance(function, FunctionType)
            and function.__globals__ is entry.__globals__
            and function not in visited
        ):
            visited.add(function)
            for name in _argument_names(function):
                _refuse_id_call(function, name)
            names = {op.argval for op in _instructions(function.__code__) if op.opcode in dis.hasname}
            scopes = function.__globals__, *map(vars, owner.__mro__)
            pending += [scope[name] for scope in scopes for name in names if name in scope]
            pending += function.__defaults__ or ()
            pending += map(cell_contents, function.__closure__ or ())


def _unwrap(value: Any) -> Any:
    """Return the innermost function of a method or a decorated function, and any other value as it is."""
    while isinstance(value, MethodType | staticmethod | classmethod | FunctionType):
        if (inner := getattr(value, "__func__", None) or getattr(value, "__wrapped__", None)) is None:
            break
        value = inner
    return value


def _argument_names(function: FunctionType) -> list[str]:
    code = function.__code__
    return [name for name in code.co_varnames[: code.co_argcount] if name not in ("self", "cls")]


def _refuse_id_call(function: FunctionType, name: str) -> None:
    if (_Token.ID, _Token.WEIGHT) in pairwise(_tokenize(function.__code__, name)):
        raise IdentityError(f"{_torch.place_of(function)} takes `id({name})`")


@functools.lru_cache(maxsize=256)
def _tokenize(code: CodeType, weight_name: str) -> list[_Token]:
    """Return the code's operands and operators, in the order in which Python's stack gets them."""
    tokens: list[_Token] = []
    loop_variables = set()
    for previous, op in pairwise([None, *_instructions(code)]):
        assert op is not None
        names = list(op.argval) if "FAST" in op.opname and isinstance(op.argval, tuple) else [op.argval]
        if op.opname.startswith("STORE_FAST"):  # One instruction may store a variable and load another.
            stored = names.pop(0)
            loop_variables |= {stored} if previous and previous.opname == "FOR_ITER" else set()
            tokens.append(_Token.OTHER)
        if "LOAD_FAST" in op.opname or op.opname in ("LOAD_DEREF", "LOAD_GLOBAL"):
            for name in names:
                is_local = "FAST" in op.opname and name not in loop_variables
                default = _Token.LOCAL_VALUE if is_local else _Token.OUTER_VALUE
                tokens.append({weight_name: _Token.WEIGHT, "id": _Token.ID}.get(name, default))
        elif op.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            tokens.append(_Token.LOCAL_VALUE)
        elif op.opname == "LOAD_ATTR":
            tokens[-1:] = [_Token.OUTER_VALUE]
        elif op.opname == "BINARY_SUBSCR" or (op.opname, op.argrepr) == ("BINARY_OP", "[]"):
            tokens[-2:] = [_Token.OUTER_VALUE]
        elif op.opname != "PUSH_NULL":
            tokens.append(_Token.IS if op.opname == "IS_OP" else _Token.OTHER)
    return tokens
