"""Runs a user's function so that it can read the world outside it, but cannot change that world.

The sandbox runs a copy of the function, whose globals, closure and defaults are proxies. A proxy lets
constants and pure functions through, records each read, and raises `Unfusable` at any other use. So no
stand-in that the function is given can end up in a user's variable.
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

from adamite.maths import bytecode
from adamite.maths.coefficients import Clock
from adamite.maths.tracing import purity
from adamite.maths.tracing.captured import CapturedValues, Source, is_same
from adamite.maths.tracing.graph import Unfusable

_ABSENT: Any = object()
# If a rule iterates over a list or a dict, each step has to read all of it again. This limits the cost.
_MAX_ITEMS = 1000
# The methods of Python's containers that only read.
_LOOKUP_METHODS = "__getitem__", "__contains__", "__len__", "get"
_ITERATION_METHODS = "__iter__", "keys", "values", "items"
_C_METHODS = MethodDescriptorType, WrapperDescriptorType
_NAMED_TUPLE_FIELD = type(vars(Clock)["step"])
_PLAIN_DESCRIPTORS = FunctionType, staticmethod, classmethod, MemberDescriptorType, _NAMED_TUPLE_FIELD


class Sandbox:
    """The proxies of one trace, and the record of what has been read through them.

    Args:
        as_input: Given a source and its value, returns a stand-in, or None to keep the value a constant.

    Attributes:
        weight: The stand-in for the weight, which the caller sets.
        captured: Every constant that has been read.
        has_user_code: Whether anything was called that Adamite does not ship.
    """

    def __init__(self, as_input: Callable[[Source, Any], Any] = lambda *_: None) -> None:
        self._as_input = as_input
        self.weight: object = _ABSENT
        self.captured, self.has_user_code = CapturedValues(), False
        # Each object has one proxy, so that `is` gives the true answer. The proxy keeps the `id` in use.
        self._proxies: dict[int, Proxy] = {}
        # For `super()`: the class and the first argument of each running function.
        self._frames: list[tuple[Any, ...]] = []
        self._substitutes: dict[int, Any] = {id(getattr): self._getattr, id(hasattr): self._hasattr}
        self._substitutes |= {id(super): self._super, **purity.SUBSTITUTES}

    def proxy(self, value: Any) -> Any:
        """Return what sandboxed code gets in place of an outside value."""
        if id(value) in self._substitutes:
            return self._substitutes[id(value)]
        if purity.is_constant(value) or purity.is_pure_function(value):
            return value
        if type(value) is tuple:
            return (*map(self.proxy, value),)
        return self._proxies.setdefault(id(value), Proxy(self, value))

    def refuse(self, value: Any) -> NoReturn:
        self.has_user_code = True
        if isinstance(value, ModuleType):
            raise Unfusable(f"uses {value.__name__}, which is not known to be pure")
        raise Unfusable(
            f"uses a {'tensor' if isinstance(value, Tensor) else type(value).__name__} from outside"
        )

    def _read(self, function: Callable[..., Any], holder: Any, *keys: Any) -> Any:
        """Return a proxy of `function(holder, *keys)`, and record the read so that each step repeats it."""
        value = (source := partial(function, holder, *keys))()
        if not is_same(source(), value):  # For example, a row of an array is a new object each time.
            self.refuse(value)
        if (stand_in := self._as_input(source, value)) is not None:
            return stand_in
        self.captured.add(source, value)
        return value if value is _ABSENT else self.proxy(value)

    def attribute(self, holder: Any, name: str) -> Any:
        """Look up `holder.name` in Python's order, and run any property or `__getattr__` in the sandbox."""
        if purity.is_readable_library(holder):
            return self.proxy(getattr(holder, name))
        if not purity.is_plain(holder):
            self.refuse(holder)
        on_class = _class_attribute(holder if isinstance(holder, type) else type(holder), name)
        if type(on_class) is property and not isinstance(holder, type):
            self.captured.add(partial(getattr, type(holder), name), on_class)
            return self.call(on_class.fget, self.proxy(holder))
        if not isinstance(holder, type) and _instance_attribute(holder, name) is not _ABSENT:
            on_class = on_class if hasattr(type(on_class), "__set__") else None  # The instance's comes first.
        if isinstance(on_class, _C_METHODS) and not isinstance(holder, type):
            return partial(self._call_container_method, on_class, holder)
        if hasattr(type(on_class), "__get__") and not isinstance(on_class, _PLAIN_DESCRIPTORS + _C_METHODS):
            self.refuse(on_class)
        if on_class is not _ABSENT or _instance_attribute(holder, name) is not _ABSENT:
            return self._read(getattr, holder, name)

        # The attribute is absent. That is recorded too, since it may be added later.
        self._read(_stored_attribute, holder, name)
        if isinstance(holder, ModuleType) and "__getattr__" in vars(holder):
            return self.call(holder.__getattr__, name)
        if hasattr(type(holder), name):  # A metaclass has it.
            self.refuse(holder)
        if _class_attribute(type(holder), "__getattr__") is not _ABSENT:
            return self.call_special(holder, "__getattr__", name)
        raise AttributeError(f"{type(holder).__name__!r} object has no attribute {name!r}")

    def call_special(self, holder: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """Call a special method, such as `__getitem__`, which Python looks up on the class."""
        method = _class_attribute(type(holder), name)
        if not purity.is_plain(holder) or (method is _ABSENT and name != "__bool__"):
            self.refuse(holder)
        if method is _ABSENT:
            return _class_attribute(type(holder), "__len__") is _ABSENT or len(self.proxy(holder)) > 0
        if isinstance(method, _C_METHODS):
            return self._call_container_method(method, holder, *args)
        return self._read(_class_attribute, type(holder), name)(self.proxy(holder), *args, **kwargs)

    def _call_container_method(self, method: Any, holder: Any, *args: Any) -> Any:
        """Call a method of one of Python's containers, provided that it only reads."""
        name = method.__name__
        if name == "get" and len(args) == 2:
            is_present = self._call_container_method(dict.__contains__, holder, args[0])
            return self._call_container_method(method, holder, args[0]) if is_present else args[1]
        if name in _LOOKUP_METHODS and purity.is_constant(args):
            return self._read(method, holder, *args)
        if name in _LOOKUP_METHODS and any(isinstance(x, Tensor) for x in args):
            raise Unfusable("looks a value up in a container from outside")
        if name not in _ITERATION_METHODS or len(holder) > _MAX_ITEMS:
            self.refuse(holder)
        items = self._read(_list_items, holder, method)
        return iter(items) if name == "__iter__" else items

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function directly if Adamite ships it, and as a sandboxed copy if it is a user's."""
        if type(function) is MethodType:
            return self.call(function.__func__, self.proxy(function.__self__), *args, **kwargs)
        if type(function) is partial:
            keywords = {key: self.proxy(value) for key, value in function.keywords.items()}
            return self.proxy(function.func)(*self.proxy(function.args), *args, **keywords | kwargs)
        if purity.is_built_in(function):
            return function(*args, **kwargs)
        self.has_user_code = True
        if type(function) is FunctionType and not purity.is_library(function):
            return self._call_copy(function, args, kwargs)
        if type(function) is FunctionType and function.__globals__["__name__"] == "torch.utils._contextlib":
            return self.call(vars(function)["__wrapped__"], *args, **kwargs)  # `@torch.no_grad()` made it.
        if isinstance(function, BuiltinFunctionType) and not isinstance(function.__self__, ModuleType | None):
            self.refuse(function.__self__)
        if isinstance(function, (FunctionType, BuiltinFunctionType, type, *_C_METHODS)):
            raise Unfusable(f"calls `{function.__name__}`")
        return self.call_special(function, "__call__", *args, **kwargs)

    def _call_copy(self, function: FunctionType, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        code = function.__code__
        for name, value in (*zip(code.co_varnames[: code.co_argcount], args), *kwargs.items()):
            if value is self.weight:
                bytecode.refuse_identity_tests(function, name)
        if statement := bytecode.impure_statement(code):
            raise Unfusable(f"{statement}, in {function.__name__}")
        self.captured.add(partial(getattr, function, "__code__"), code)

        scope = {"__name__": function.__module__, "__builtins__": {"__import__": self._import}}
        for name in bytecode.global_names(code):
            if (value := self._read(_global, function.__globals__, name)) is not _ABSENT:
                scope[name] = value
        free_values = [
            self._read(bytecode.cell_contents, cell, _ABSENT) for cell in function.__closure__ or ()
        ]
        cells = tuple(CellType() if value is _ABSENT else CellType(value) for value in free_values)
        defaults = function.__defaults__ and self._read(getattr, function, "__defaults__")
        copy = FunctionType(code, scope, function.__name__, defaults, cells)
        if function.__kwdefaults__:
            copy.__kwdefaults__ = dict(self._read(getattr, function, "__kwdefaults__"))

        self._frames.append((dict(zip(code.co_freevars, free_values)).get("__class__"), *args[:1]))
        try:
            return copy(*args, **kwargs)
        finally:
            self._frames.pop()

    # The methods below take the place of Python's builtins.

    def _import(self, name: str, scope: Any, _: Any, names: Any, level: int) -> Any:
        if level or name not in sys.modules:
            raise Unfusable(f"imports {name}")
        return self._read(_global, sys.modules, name if names else name.partition(".")[0])

    def _super(self, *args: Any) -> Any:
        cls, instance = (_unpack(proxy)[1] for proxy in args or self._frames[-1])
        return _Super(partial(self._inherited, cls, instance))

    def _getattr(self, holder: Any, name: str, *default: Any) -> Any:
        if isinstance(holder, Tensor) or name.startswith("__"):
            raise Unfusable(f"asks for the attribute {name!r}")
        return getattr(holder, name, *default)

    def _hasattr(self, holder: Any, name: str) -> bool:
        return self._getattr(holder, name, _ABSENT) is not _ABSENT

    def _inherited(self, cls: type, instance: Any, name: str) -> Any:
        """Return the attribute `name` of `super(cls, instance)`."""
        owner = instance if isinstance(instance, type) else type(instance)
        bases = owner.__mro__[owner.__mro__.index(cls) + 1 :]
        method = next((vars(base)[name] for base in bases if name in vars(base)), None)
        if not isinstance(method, FunctionType | staticmethod | classmethod):
            raise Unfusable(f"reads `super().{name}`")
        return self._read(_super_attribute, instance, cls, name)


class Proxy:
    """Stands in for an outside object, and hands each use of it to the sandbox."""

    def __init__(self, sandbox: Sandbox, value: Any) -> None:
        object.__setattr__(self, "target", (sandbox, value))

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):  # Only Python and torch ask for these.
            return object.__getattribute__(self, name)
        sandbox, value = _unpack(self)
        return sandbox.attribute(value, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, value = _unpack(self)
        return sandbox.call(value, *args, **kwargs)


def _unpack(proxy: Proxy) -> tuple[Sandbox, Any]:
    pair: tuple[Sandbox, Any] = object.__getattribute__(proxy, "target")
    return pair


def _forward_to_sandbox(name: str) -> None:
    def method(proxy: Proxy, *args: Any) -> Any:
        sandbox, value = _unpack(proxy)
        return sandbox.call_special(value, name, *args)

    setattr(Proxy, name, method)


# Without these, a proxy would answer for itself as any object does, or raise an error that names no cause.
_SPECIAL_METHODS = "getitem setitem contains len iter bool float index eq ne hash repr str format lt le gt ge"
_OPERATORS = "add", "sub", "mul", "truediv", "pow"
for _name in (*_SPECIAL_METHODS.split(), *_OPERATORS, *(f"r{name}" for name in _OPERATORS)):
    _forward_to_sandbox(f"__{_name}__")


class _Super:
    """The result of `super()` in the sandbox."""

    def __init__(self, look_up: Callable[[str], Any]) -> None:
        self._look_up = look_up

    def __getattr__(self, name: str) -> Any:
        return self._look_up(name)


def _class_attribute(cls: type, name: str) -> Any:
    """Return an attribute as its class stores it, before any descriptor has run."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), _ABSENT)


def _instance_attribute(holder: Any, name: str) -> Any:
    return vars(holder).get(name, _ABSENT) if type(holder).__dictoffset__ else _ABSENT


def _stored_attribute(holder: Any, name: str) -> Any:
    if (value := _instance_attribute(holder, name)) is not _ABSENT:
        return value
    return _class_attribute(holder if isinstance(holder, type) else type(holder), name)


def _super_attribute(instance: Any, cls: Any, name: str) -> Any:
    return getattr(super(cls, instance), name)


def _global(scope: dict[str, Any], name: str) -> Any:
    return scope[name] if name in scope else getattr(builtins, name, _ABSENT)


def _list_items(holder: Any, method: Any) -> tuple[Any, ...]:
    return (*islice(method(holder), _MAX_ITEMS + 1),)
