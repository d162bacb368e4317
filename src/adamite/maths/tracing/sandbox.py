"""Running a user's function so that it can read the world outside it, and can do nothing else to it.

A copy of the function is run, whose globals, closure and defaults are proxies. A proxy passes on constants
and pure functions, notes each read, and raises `Unfusable` at any other use. So nothing that the function is
given can end up in a user's variable.
"""

import builtins
import sys
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NoReturn

from torch import Tensor

from adamite.maths import identity
from adamite.maths.bytecode import cell_contents
from adamite.maths.coefficients import Clock
from adamite.maths.tracing import purity, tracer
from adamite.maths.tracing.captured import CapturedValues, is_same
from adamite.maths.tracing.graph import Unfusable
from adamite.maths.tracing.twins import TWINS

_ABSENT: Any = object()
# Each step reads a list or a dict again if the rule has gone through it.
_MOST_ITEMS = 1000
# The methods of Python's containers that only read. The second kind gives an iterable.
_LOOKUPS, _LISTINGS = (
    ("__getitem__", "__contains__", "__len__", "get"),
    ("__iter__", "keys", "values", "items"),
)
_C_METHODS = MethodDescriptorType, WrapperDescriptorType
_NAMED_TUPLE_FIELD = type(vars(Clock)["step"])
_PLAIN_DESCRIPTORS = FunctionType, staticmethod, classmethod, MemberDescriptorType, _NAMED_TUPLE_FIELD


class Sandbox:
    """Makes the proxies for one trace.

    Args:
        as_input: Given how to read a value and the value, a stand-in for it, or None to keep it a constant.

    Attributes:
        weight: The stand-in for the weight, which the caller sets.
        captured: Every constant that has been read.
        has_users_code: Whether anything was called that Adamite does not ship.
    """

    def __init__(self, as_input: Callable[[partial[Any], Any], Any] = lambda *_: None) -> None:
        self._as_input = as_input
        self.weight: object = _ABSENT
        self.captured, self.has_users_code = CapturedValues(), False
        # By `id`, so that `is` gives the true answer. The proxy keeps its object alive.
        self._proxies: dict[int, Proxy] = {}
        # For `super()`: the class and the first argument of each running function.
        self._running: list[tuple[Any, ...]] = []
        self._twins: dict[int, Any] = {id(getattr): self._getattr, id(hasattr): self._hasattr}
        self._twins |= {id(super): self._super, **{id(x): twin for x, twin in TWINS.items()}}

    def proxy(self, value: Any) -> Any:
        if id(value) in self._twins:
            return self._twins[id(value)]
        if purity.is_constant(value) or purity.is_pure_function(value) or tracer.intercepts(value):
            return value
        if type(value) is tuple:
            return (*map(self.proxy, value),)
        return self._proxies.setdefault(id(value), Proxy(self, value))

    def refuse(self, value: Any) -> NoReturn:
        self.has_users_code = True
        if isinstance(value, ModuleType):
            raise Unfusable(f"uses {value.__name__}, which is not known to be pure")
        raise Unfusable(
            f"uses a {'tensor' if isinstance(value, Tensor) else type(value).__name__} from outside"
        )

    def _read(self, function: Callable[..., Any], holder: Any, *keys: Any) -> Any:
        """A proxy of `function(holder, *keys)`, which each step will check."""
        value = (read := partial(function, holder, *keys))()
        if not is_same(read(), value):  # As a row of an array is a new object each time.
            self.refuse(value)
        if (stand_in := self._as_input(read, value)) is not None:
            return stand_in
        self.captured.add(read, value)
        return value if value is _ABSENT else self.proxy(value)

    def attribute(self, holder: Any, name: str) -> Any:
        if purity.is_readable_library(holder):
            return self.proxy(getattr(holder, name))
        if not purity.is_plain(holder):
            self.refuse(holder)
        found = _class_attribute(holder if isinstance(holder, type) else type(holder), name)
        if type(found) is property and not isinstance(holder, type):
            self.captured.add(partial(getattr, type(holder), name), found)
            return self.call(found.fget, self.proxy(holder))
        if not isinstance(holder, type) and _own_attribute(holder, name) is not _ABSENT:
            found = found if hasattr(type(found), "__set__") else None  # The instance's own comes first.
        if isinstance(found, _C_METHODS) and not isinstance(holder, type):
            return partial(self._call_method, found, holder)
        if hasattr(type(found), "__get__") and not isinstance(found, _PLAIN_DESCRIPTORS + _C_METHODS):
            self.refuse(found)
        if found is not _ABSENT or _own_attribute(holder, name) is not _ABSENT:
            return self._read(getattr, holder, name)

        self._read(_stored_attribute, holder, name)
        if isinstance(holder, ModuleType) and "__getattr__" in vars(holder):
            return self.call(holder.__getattr__, name)
        if hasattr(type(holder), name):  # A metaclass has it.
            self.refuse(holder)
        if _class_attribute(type(holder), "__getattr__") is not _ABSENT:
            return self.special(holder, "__getattr__", name)
        raise AttributeError(f"{type(holder).__name__!r} object has no attribute {name!r}")

    def special(self, holder: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a method that Python looks up on the class, as for `holder[key]`."""
        method = _class_attribute(type(holder), name)
        if not purity.is_plain(holder) or (method is _ABSENT and name != "__bool__"):
            self.refuse(holder)
        if method is _ABSENT:
            return _class_attribute(type(holder), "__len__") is _ABSENT or len(self.proxy(holder)) > 0
        if isinstance(method, _C_METHODS):
            return self._call_method(method, holder, *args)
        return self._read(_class_attribute, type(holder), name)(self.proxy(holder), *args, **kwargs)

    def _call_method(self, method: Any, holder: Any, *args: Any) -> Any:
        """For a method of one of Python's containers."""
        name = method.__name__
        if name == "get" and len(args) == 2:
            is_present = self._call_method(dict.__contains__, holder, args[0])
            return self._call_method(method, holder, args[0]) if is_present else args[1]
        if name in _LOOKUPS and purity.is_constant(args):
            return self._read(method, holder, *args)
        if name in _LOOKUPS and any(isinstance(x, Tensor) for x in args):
            raise Unfusable("looks a value up in a container from outside")
        if name not in _LISTINGS or len(holder) > _MOST_ITEMS:
            self.refuse(holder)
        items = self._read(_listed, holder, method)
        return iter(items) if name == "__iter__" else items

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is MethodType:
            return self.call(function.__func__, self.proxy(function.__self__), *args, **kwargs)
        if type(function) is partial:
            given = {key: self.proxy(value) for key, value in function.keywords.items()}
            return self.proxy(function.func)(*self.proxy(function.args), *args, **given | kwargs)
        if purity.is_built_in(function):
            return function(*args, **kwargs)
        self.has_users_code = True
        if type(function) is FunctionType and not purity.is_library(function):
            return self._call_copy(function, args, kwargs)
        if type(function) is FunctionType and function.__globals__["__name__"] == "torch.utils._contextlib":
            return self.call(vars(function)["__wrapped__"], *args, **kwargs)  # `@torch.no_grad()` made it.
        if isinstance(function, BuiltinFunctionType) and not isinstance(function.__self__, ModuleType | None):
            self.refuse(function.__self__)
        if isinstance(function, (FunctionType, BuiltinFunctionType, type, *_C_METHODS)):
            raise Unfusable(f"calls `{function.__name__}`")
        return self.special(function, "__call__", *args, **kwargs)

    def _call_copy(self, function: FunctionType, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        code = function.__code__
        for name, value in (*zip(code.co_varnames[: code.co_argcount], args), *kwargs.items()):
            if value is self.weight:
                identity.check_argument(function, name)
        if statement := purity.impure_statement(code):
            raise Unfusable(f"{statement}, in {function.__name__}")
        self.captured.add(partial(getattr, function, "__code__"), code)

        scope = {"__name__": function.__module__, "__builtins__": {"__import__": self._import}}
        for name in purity.global_names(code):
            if (value := self._read(_global, function.__globals__, name)) is not _ABSENT:
                scope[name] = value
        free = [self._read(cell_contents, cell, _ABSENT) for cell in function.__closure__ or ()]
        cells = tuple(CellType() if value is _ABSENT else CellType(value) for value in free)
        defaults = function.__defaults__ and self._read(getattr, function, "__defaults__")
        copy = FunctionType(code, scope, function.__name__, defaults, cells)
        if function.__kwdefaults__:
            copy.__kwdefaults__ = dict(self._read(getattr, function, "__kwdefaults__"))

        self._running.append((dict(zip(code.co_freevars, free)).get("__class__"), *args[:1]))
        try:
            return copy(*args, **kwargs)
        finally:
            self._running.pop()

    # The methods below take the place of Python's builtins.

    def _import(self, name: str, scope: Any, _: Any, names: Any, level: int) -> Any:
        if level or name not in sys.modules:
            raise Unfusable(f"imports {name}")
        return self._read(_global, sys.modules, name if names else name.partition(".")[0])

    def _super(self, *args: Any) -> Any:
        kind, first = (_unpacked(x)[1] for x in args or self._running[-1])
        return _Super(partial(self._inherited, kind, first))

    def _getattr(self, holder: Any, name: str, *default: Any) -> Any:
        if isinstance(holder, Tensor) or name.startswith("__"):
            raise Unfusable(f"asks for the attribute {name!r}")
        return getattr(holder, name, *default)

    def _hasattr(self, holder: Any, name: str) -> bool:
        return self._getattr(holder, name, _ABSENT) is not _ABSENT

    def _inherited(self, kind: type, first: Any, name: str) -> Any:
        """The attribute `name` of `super(kind, first)`."""
        owner = first if isinstance(first, type) else type(first)
        later = owner.__mro__[owner.__mro__.index(kind) + 1 :]
        found = next((vars(base)[name] for base in later if name in vars(base)), None)
        if not isinstance(found, FunctionType | staticmethod | classmethod):
            raise Unfusable(f"reads `super().{name}`")
        return self._read(_super_attribute, first, kind, name)


class Proxy:
    """What a sandboxed function has in place of an object from outside."""

    def __init__(self, sandbox: Sandbox, value: Any) -> None:
        object.__setattr__(self, "target", (sandbox, value))

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):  # Only Python and torch ask for these.
            return object.__getattribute__(self, name)
        sandbox, value = _unpacked(self)
        return sandbox.attribute(value, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, value = _unpacked(self)
        return sandbox.call(value, *args, **kwargs)


def _unpacked(proxy: Proxy) -> tuple[Sandbox, Any]:
    pair: tuple[Sandbox, Any] = object.__getattribute__(proxy, "target")
    return pair


def _forward(name: str) -> None:
    def method(proxy: Proxy, *args: Any) -> Any:
        sandbox, value = _unpacked(proxy)
        return sandbox.special(value, name, *args)

    setattr(Proxy, name, method)


# Without these, a proxy would answer for itself as any object does, or raise an error that names no cause.
_SPECIAL_METHODS = "getitem setitem contains len iter bool float index eq ne hash repr str format lt le gt ge"
_OPERATORS = "add", "sub", "mul", "truediv", "pow"
for _name in (*_SPECIAL_METHODS.split(), *_OPERATORS, *(f"r{name}" for name in _OPERATORS)):
    _forward(f"__{_name}__")


class _Super:
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __getattr__(self, name: str) -> Any:
        return self._look_up(name)


def _class_attribute(kind: type, name: str) -> Any:
    """The attribute as a class stores it, before any descriptor has run."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _ABSENT)


def _own_attribute(holder: Any, name: str) -> Any:
    return vars(holder).get(name, _ABSENT) if type(holder).__dictoffset__ else _ABSENT


def _stored_attribute(holder: Any, name: str) -> Any:
    own = _own_attribute(holder, name)
    return (
        _class_attribute(holder if isinstance(holder, type) else type(holder), name)
        if own is _ABSENT
        else own
    )


def _super_attribute(first: Any, kind: Any, name: str) -> Any:
    return getattr(super(kind, first), name)


def _global(scope: dict[str, Any], name: str) -> Any:
    return scope[name] if name in scope else getattr(builtins, name, _ABSENT)


def _listed(holder: Any, method: Any) -> tuple[Any, ...]:
    return (*islice(method(holder), _MOST_ITEMS + 1),)
