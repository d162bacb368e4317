"""What the patch does about other people's subclasses of torch's optimizers."""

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

# A subclass may well have these attributes for its own loop.
_SHARED_NAMES = *NOT_PER_GROUP, "grad_norm", "skipped_steps"
# torch's versions of these methods know nothing of Adamite's state. Its loader would cast the masters.
_REPLACED = "step", "add_param_group", "state_dict", "load_state_dict", "__getstate__", "__setstate__"


def obstacle(kind: type[Optimizer], theirs: type[Optimizer]) -> str | None:
    """Why `kind` might compute something else with Adamite's class in the place of its base `theirs`."""
    if not _torch.steps_as_torch(kind, theirs):
        return "it has its own step"
    # Adamite's classes do not call `super()`, so they would pass such a base over.
    behind = kind.__mro__[kind.__mro__.index(theirs) :]
    if others := [base.__name__ for base in behind if base not in theirs.__mro__]:
        return f"its base {others[0]} comes after {theirs.__name__}"
    if type(kind) not in (type, ABCMeta):
        return f"its metaclass {type(kind).__name__} would see the class that the patch derives from it"
    found = (
        _obstacle_in(base, TORCH_COUNTERPARTS[theirs]) for base in kind.__mro__ if base not in theirs.__mro__
    )
    return next(filter(None, found), None)


def _obstacle_in(base: type, ours: type) -> str | None:
    """`base` is the subclass, or one of the bases that it has beside torch's."""
    if "__init_subclass__" in vars(base):
        return "its __init_subclass__ would see the class that the patch derives from it"
    if taken := _names_set_by(base) & _names_of(ours):
        return f"it has its own {min(taken)}, a name that Adamite's class needs"
    for name, member in vars(base).items():
        uses = [use for function in _functions(member) for use in _uses(function)]
        if name in ("load_state_dict", "__getstate__", "__setstate__") and "super()" not in uses:
            return f"its {name} does not call super()"
        # `__init__` has made that call by the time the object's class changes.
        if "super(own class)" in uses and name != "__init__":
            return f"its {name} passes the object's own class to super()"
        if called := next((x for x in _REPLACED if x in uses), None):
            return f"its {name} calls torch's {called} by name"
    return None


def _uses(function: FunctionType) -> Iterator[str]:
    """How a function uses `super`, and the methods of torch's that it takes from an optimizer's class."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    scope = function.__globals__ | {name: bytecode.cell_contents(cell) for name, cell in cells}
    for code in bytecode.codes(function.__code__):
        instructions = (
            x for x in dis.get_instructions(code) if x.opname not in ("PUSH_NULL", "EXTENDED_ARG")
        )
        for first, second in pairwise(instructions):
            if first.argval == "super":
                yield "super()"
                if second.opname.startswith("LOAD_FAST") or second.argval in ("type", "self"):
                    yield "super(own class)"
            elif second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _REPLACED:
                # An attribute, as in `torch.optim.AdamW`, is known by its name alone.
                owner = (vars(torch.optim) if first.opname == "LOAD_ATTR" else scope).get(str(first.argval))
                is_optimizer = isinstance(owner, type) and issubclass(owner, Optimizer)
                if is_optimizer and getattr(owner, second.argval).__module__.startswith("torch."):
                    yield second.argval


def _functions(member: Any) -> Iterator[FunctionType]:
    """The Python functions behind a member of a class."""
    if isinstance(member, FunctionType):
        yield member
    if isinstance(
        member, FunctionType | property | classmethod | staticmethod | cached_property | partialmethod
    ):
        for name in ("__wrapped__", "fget", "fset", "func"):
            yield from _functions(getattr(member, name, None))


def _codes_in(kind: type) -> list[CodeType]:
    """`step` is left out, since torch copies its own into subclasses, and shares that code among all."""
    members = [member for name, member in vars(kind).items() if name != "step"]
    return [code for member in members for x in _functions(member) for code in bytecode.codes(x.__code__)]


def _names_set_by(kind: type) -> set[str]:
    """Its members, and the attributes that its methods assign."""
    instructions = (x for code in _codes_in(kind) for x in dis.get_instructions(code))
    return {*vars(kind), *(x.argval for x in instructions if x.opname == "STORE_ATTR")}


@cache
def _names_of(ours: type) -> set[str]:
    """The attributes that Adamite's class adds to torch's, and that it cannot share."""
    own = [base for base in ours.__mro__ if base.__module__.startswith("adamite.")]
    private = {name for base in own for name in _names_set_by(base) if name.startswith("_")}
    theirs = {name for base in ours.__mro__ if base not in own for name in _names_set_by(base)}
    return {x for x in {*dir(ours), *private} - theirs - {*_SHARED_NAMES} if not x.startswith("__")}


class _Shared:
    """An attribute that is the subclass's own once its methods have set it, and until then Adamite's."""

    def __init__(self, name: str, ours: type, codes: set[CodeType]) -> None:
        self._name, self._ours, self._codes = name, getattr(ours, name), codes

    def __get__(self, optimizer: Any, owner: type | None = None) -> Any:
        if optimizer is None:
            return self
        if self._name in vars(optimizer):
            return vars(optimizer)[self._name]
        # A method that asks `hasattr` gets torch's answer, unless Adamite has been asked to fill these in.
        if _torch.is_in_method(optimizer, self._codes) and not _has_safeguards(optimizer):
            raise AttributeError(f"{type(optimizer).__name__!r} object has no attribute {self._name!r}")
        return self._ours.__get__(optimizer)

    def __set__(self, optimizer: Any, value: Any) -> None:
        if self._name in vars(optimizer) or _torch.is_in_method(optimizer, self._codes):
            vars(optimizer)[self._name] = value
        else:
            self._ours.__set__(optimizer, value)

    def __delete__(self, optimizer: Any) -> None:
        if vars(optimizer).pop(self._name, self) is self:
            raise AttributeError(self._name)


def _has_safeguards(optimizer: Any) -> bool:
    return any(optimizer._unsaved[key] for key in NOT_PER_GROUP)


@cache
def combined(kind: Any, ours: Any) -> Any:
    """`kind` as if it had been derived from `ours`."""
    codes = {code for base in kind.__mro__ if base not in ours.__mro__ for code in _codes_in(base)}
    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        # torch may have copied its own step into `kind`, to wrap it for hooks.
        "step": ours.step,
        **{name: _Shared(name, ours, codes) for name in _SHARED_NAMES if not hasattr(kind, name)},
    }

    def reduce(self: Any, protocol: int) -> Any:
        reduced: Any = super(made, self).__reduce_ex__(protocol)
        names_the_class = reduced[1][:1] == (made,)
        return (blank, (kind, ours), *reduced[2:]) if names_the_class else reduced

    made: Any = type(kind)(kind.__name__, (kind, ours), namespace | {"__reduce_ex__": reduce})
    return made


def blank(kind: Any, ours: Any) -> Any:
    """Pickles name this function, since a combined class cannot be imported."""
    return object.__new__(combined(kind, ours))


def without_namesakes(kind: type) -> list[type]:
    """For `__subclasses__`. LightningCLI finds `AdamW` among those by name, and refuses if there are two."""
    shown: list[type] = []
    for subclass in list[type](type.__subclasses__(kind)):
        shown += without_namesakes(subclass) if subclass in TORCH_COUNTERPARTS.values() else [subclass]
    return shown
