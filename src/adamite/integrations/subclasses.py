"""How the patch treats other people's subclasses of torch's optimizers.

`combined` derives a class from such a subclass and from Adamite's class. `find_obstacle` first looks through
the subclass's bytecode for anything that would then behave differently. If there is any, the patch leaves the
subclass alone.
"""

import dis
from abc import ABCMeta
from collections.abc import Iterator
from functools import cache, cached_property, partialmethod
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.optim import Optimizer

from adamite import _torch
from adamite.maths import bytecode
from adamite.optimizers.arguments import NOT_PER_GROUP
from adamite.tools.from_torch import TORCH_COUNTERPARTS

# Attributes of Adamite's that a subclass may also define, for its own training loop.
_SHARED_NAMES = *NOT_PER_GROUP, "grad_norm", "skipped_steps"
# torch's versions of these methods know nothing of Adamite's state. Its loader would cast the masters.
_REPLACED_METHODS = "step", "add_param_group", "state_dict", "load_state_dict", "__getstate__", "__setstate__"


def find_obstacle(kind: type[Optimizer], torch_class: type[Optimizer]) -> str | None:
    """Return the reason why `kind` might compute something else on top of Adamite's class, or None."""
    if not _torch.has_torch_step(kind, torch_class):
        return "it has its own step"
    # Adamite's classes do not call `super()`, so they would skip a base that comes after torch's.
    later_bases = kind.__mro__[kind.__mro__.index(torch_class) :]
    if skipped := [base.__name__ for base in later_bases if base not in torch_class.__mro__]:
        return f"its base {skipped[0]} comes after {torch_class.__name__}"
    if type(kind) not in (type, ABCMeta):
        return f"its metaclass {type(kind).__name__} would see the class that the patch derives from it"
    reasons = (
        _obstacle_in(base, TORCH_COUNTERPARTS[torch_class])
        for base in kind.__mro__
        if base not in torch_class.__mro__
    )
    return next(filter(None, reasons), None)


def _obstacle_in(base: type, adamite_class: type) -> str | None:
    """Look for an obstacle in one class, which is the subclass or one of its bases other than torch's."""
    if "__init_subclass__" in vars(base):
        return "its __init_subclass__ would see the class that the patch derives from it"
    if clashes := _names_set_by(base) & _reserved_names(adamite_class):
        return f"it has its own {min(clashes)}, a name that Adamite's class needs"
    for name, member in vars(base).items():
        calls = [call for function in _functions(member) for call in _base_calls(function)]
        if name in ("load_state_dict", "__getstate__", "__setstate__") and "super()" not in calls:
            return f"its {name} does not call super()"
        # `__init__` has made that call by the time the object's class changes.
        if "super(own class)" in calls and name != "__init__":
            return f"its {name} passes the object's own class to super()"
        if called := next((method for method in _REPLACED_METHODS if method in calls), None):
            return f"its {name} calls torch's {called} by name"
    return None


def _base_calls(function: FunctionType) -> Iterator[str]:
    """Yield the ways in which a function reaches its base classes.

    These are "super()", "super(own class)" as in `super(type(self), self)`, and the name of each of
    `_REPLACED_METHODS` that it takes directly from a class of torch's.
    """
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    scope = function.__globals__ | {name: bytecode.cell_contents(cell) for name, cell in cells}
    for code in bytecode.codes(function.__code__):
        instructions = (
            instruction
            for instruction in dis.get_instructions(code)
            if instruction.opname not in ("PUSH_NULL", "EXTENDED_ARG")
        )
        for first, second in pairwise(instructions):
            if first.argval == "super":
                yield "super()"
                if second.opname.startswith("LOAD_FAST") or second.argval in ("type", "self"):
                    yield "super(own class)"
            elif second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _REPLACED_METHODS:
                # An attribute, as in `torch.optim.AdamW`, is known by its name alone.
                owner = (vars(torch.optim) if first.opname == "LOAD_ATTR" else scope).get(str(first.argval))
                is_optimizer = isinstance(owner, type) and issubclass(owner, Optimizer)
                if is_optimizer and getattr(owner, second.argval).__module__.startswith("torch."):
                    yield second.argval


def _functions(member: Any) -> Iterator[FunctionType]:
    """Yield the Python functions behind a member of a class."""
    if isinstance(member, FunctionType):
        yield member
    if isinstance(
        member, FunctionType | property | classmethod | staticmethod | cached_property | partialmethod
    ):
        for name in ("__wrapped__", "fget", "fset", "func"):
            yield from _functions(getattr(member, name, None))


def _codes_in(kind: type) -> list[CodeType]:
    """List the code of a class's methods, but for `step`, which torch copies into all its subclasses."""
    members = [member for name, member in vars(kind).items() if name != "step"]
    return [
        code
        for member in members
        for function in _functions(member)
        for code in bytecode.codes(function.__code__)
    ]


def _names_set_by(kind: type) -> set[str]:
    """Return the names of a class's members, and of the attributes that its methods assign."""
    instructions = (instruction for code in _codes_in(kind) for instruction in dis.get_instructions(code))
    assigned = {instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR"}
    return {*vars(kind), *assigned}


@cache
def _reserved_names(adamite_class: type) -> set[str]:
    """Return the attributes that Adamite's class adds to torch's and cannot share with a subclass."""
    adamite_bases = [base for base in adamite_class.__mro__ if base.__module__.startswith("adamite.")]
    private_names = {name for base in adamite_bases for name in _names_set_by(base) if name.startswith("_")}
    torch_names = {
        name for base in adamite_class.__mro__ if base not in adamite_bases for name in _names_set_by(base)
    }
    added = {*dir(adamite_class), *private_names} - torch_names
    return {name for name in added if not name.startswith("__") and name not in _SHARED_NAMES}


class _SharedAttribute:
    """A descriptor that is Adamite's property until a method of the subclass assigns the attribute."""

    def __init__(self, name: str, adamite_class: type, codes: set[CodeType]) -> None:
        self._name, self._adamite_property, self._codes = name, getattr(adamite_class, name), codes

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        if self._name in vars(optimizer):
            return vars(optimizer)[self._name]
        # A method that asks `hasattr` gets torch's answer, unless Adamite has been asked to fill these in.
        if _torch.is_in_method(optimizer, self._codes) and not _has_safeguards(optimizer):
            raise AttributeError(f"{type(optimizer).__name__!r} object has no attribute {self._name!r}")
        return self._adamite_property.__get__(optimizer)

    def __set__(self, optimizer: Any, value: Any) -> None:
        if self._name in vars(optimizer) or _torch.is_in_method(optimizer, self._codes):
            vars(optimizer)[self._name] = value
        else:
            self._adamite_property.__set__(optimizer, value)

    def __delete__(self, optimizer: Any) -> None:
        if vars(optimizer).pop(self._name, self) is self:
            raise AttributeError(self._name)


def _has_safeguards(optimizer: Any) -> bool:
    return any(optimizer._unsaved[key] for key in NOT_PER_GROUP)


@cache
def combined(kind: Any, adamite_class: Any) -> Any:
    """Return a class that behaves as `kind` would if it had been derived from `adamite_class`."""
    codes = {code for base in kind.__mro__ if base not in adamite_class.__mro__ for code in _codes_in(base)}
    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        # torch may have copied its own step into `kind`, to wrap it for hooks.
        "step": adamite_class.step,
        **{
            name: _SharedAttribute(name, adamite_class, codes)
            for name in _SHARED_NAMES
            if not hasattr(kind, name)
        },
    }

    def reduce(self: Any, protocol: int) -> Any:
        reduced: Any = super(combined_class, self).__reduce_ex__(protocol)
        names_the_class = reduced[1][:1] == (combined_class,)
        return (blank, (kind, adamite_class), *reduced[2:]) if names_the_class else reduced

    combined_class: Any = type(kind)(
        kind.__name__, (kind, adamite_class), namespace | {"__reduce_ex__": reduce}
    )
    return combined_class


def blank(kind: Any, adamite_class: Any) -> Any:
    """Create an empty instance of a combined class. Pickles name this, since the class cannot be imported."""
    return object.__new__(combined(kind, adamite_class))


def without_counterparts(kind: type) -> list[type]:
    """List the subclasses of `kind`, with those that replace torch's classes left out.

    This stands in for `__subclasses__`, where LightningCLI looks `AdamW` up by name and refuses to find two.
    """
    shown: list[type] = []
    for subclass in list[type](type.__subclasses__(kind)):
        shown += without_counterparts(subclass) if subclass in TORCH_COUNTERPARTS.values() else [subclass]
    return shown
