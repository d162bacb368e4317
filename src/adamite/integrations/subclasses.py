"""The classes that the patch derives, for subclasses and for the classes of other packages.

`combined` derives a class from the script's and from Adamite's. `find_obstacle` first looks through a
subclass's bytecode for anything that would then behave differently. If there is any, the patch leaves the
subclass alone.
"""

import dis
import sys
from abc import ABCMeta
from collections.abc import Iterator
from functools import cache, cached_property, partialmethod
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.optim import Optimizer

from adamite import _torch
from adamite.compat import transformers
from adamite.integrations import bitsandbytes_methods
from adamite.maths import bytecode
from adamite.optimizers.arguments import NOT_PER_GROUP, OPTIONS, PATHS_ARE_HINTS
from adamite.tools.counterparts import THIRD_PARTY_COUNTERPARTS, TORCH_COUNTERPARTS, third_party_counterpart

# Attributes of Adamite's that a subclass may also define, for its own training loop.
_SHARED_NAMES = *NOT_PER_GROUP, "grad_norm", "skipped_steps"
# torch's versions of these methods know nothing of Adamite's state. Its loader would cast the masters.
_REPLACED_METHODS = "step", "add_param_group", "state_dict", "load_state_dict", "__getstate__", "__setstate__"


def find_obstacle(kind: type[Optimizer], replaced: type[Optimizer], adamite_class: type) -> str | None:
    """Say why `kind` might compute something else with `adamite_class` in place of its base `replaced`."""
    if not _torch.inherits_step(kind, replaced):
        return "it has its own step"
    # Adamite's classes do not call `super()`, so they would skip a base that comes after the replaced one.
    later_bases = kind.__mro__[kind.__mro__.index(replaced) :]
    if skipped := [base.__name__ for base in later_bases if base not in replaced.__mro__]:
        return f"its base {skipped[0]} comes after {replaced.__name__}"
    if type(kind) not in (type, ABCMeta):
        return f"its metaclass {type(kind).__name__} would see the class that the patch derives from it"
    reasons = (
        _obstacle_in(base, replaced, adamite_class) for base in kind.__mro__ if base not in replaced.__mro__
    )
    return next(filter(None, reasons), None)


def _obstacle_in(base: type, replaced: type, adamite_class: type) -> str | None:
    """Look for an obstacle in one class, which is the subclass or a base of it that `replaced` lacks."""
    if "__init_subclass__" in vars(base):
        return "its __init_subclass__ would see the class that the patch derives from it"
    if clashes := _names_set_by(base) & _reserved_names(adamite_class).difference(dir(replaced)):
        return f"it has its own {min(clashes)}, a name that Adamite's class needs"
    if clashes := _names_set_by(base) & _bypassed_names(replaced, adamite_class):
        return (
            f"it has its own {min(clashes)}, which Adamite's class would not use as {replaced.__name__} does"
        )
    for name, member in vars(base).items():
        calls = [call for function in _functions(member) for call in _base_calls(function, replaced)]
        if name in ("load_state_dict", "__getstate__", "__setstate__") and "super()" not in calls:
            return f"its {name} does not call super()"
        # `__init__` has made that call by the time the object's class changes.
        if "super(own class)" in calls and name != "__init__":
            return f"its {name} passes the object's own class to super()"
        if called := next((method for method in _REPLACED_METHODS if method in calls), None):
            return f"its {name} calls {_package_of(replaced)}'s {called} by name"
    return None


def _package_of(member: Any) -> str:
    return str(member.__module__).partition(".")[0]


def _base_calls(function: FunctionType, replaced: type) -> Iterator[str]:
    """Yield the ways in which a function reaches its base classes.

    These are "super()", "super(own class)" as in `super(type(self), self)`, and the name of each of
    `_REPLACED_METHODS` that it takes directly from a class of torch's or of `replaced`'s package.
    """
    cells = zip(function.__code__.co_freevars, function.__closure__ or ())
    scope = function.__globals__ | {name: bytecode.cell_contents(cell) for name, cell in cells}
    classes = vars(torch.optim) | {base.__name__: base for base in replaced.__mro__}
    packages = "torch", _package_of(replaced)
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
                owner = (classes if first.opname == "LOAD_ATTR" else scope).get(str(first.argval))
                is_optimizer = isinstance(owner, type) and issubclass(owner, Optimizer)
                if is_optimizer and _package_of(getattr(owner, second.argval)) in packages:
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


@cache
def _bypassed_names(replaced: type, adamite_class: type) -> set[str]:
    """Return the attributes through which a subclass could change the step of another package's class.

    `add_param_group` is among them, because both that class's constructor and Adamite's call it.
    """
    if not (bases := [base for base in replaced.__mro__ if base not in adamite_class.__mro__]):
        return set()
    names = {name for base in bases for name in _names_set_by(base) if not name.startswith("__")}
    return names - {"step", "state_dict", "load_state_dict", "train", "eval"} | {"add_param_group"}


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


def switch_class(optimizer: Any, adamite_class: Any) -> None:
    """Give an optimizer the class that stands for its own. Adamite's constructor has to run next."""
    kind: Any = type(optimizer)
    optimizer.__class__ = adamite_class if kind in TORCH_COUNTERPARTS else combined(kind, adamite_class)
    vars(optimizer)["_unsaved"] = {PATHS_ARE_HINTS: True}  # The constructor keeps this mark.


def replaced_class(optimizer: Any) -> Any:
    """Return the class that the script asked for, or None if the patch has not replaced this optimizer."""
    if PATHS_ARE_HINTS not in vars(optimizer).get("_unsaved", {}):
        return None
    namesakes = {ours: theirs for theirs, ours in TORCH_COUNTERPARTS.items()}
    return namesakes.get(type(optimizer)) or getattr(optimizer, "_replaced_class", None)


@cache
def combined(kind: Any, adamite_class: Any) -> Any:
    """Return a subclass of `kind` in which `adamite_class` comes just before the base that it replaces."""
    replaced = next(
        base for base in kind.__mro__ if base in TORCH_COUNTERPARTS or third_party_counterpart(base)
    )
    codes = {code for base in kind.__mro__ if base not in replaced.__mro__ for code in _codes_in(base)}
    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "_replaced_class": kind,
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

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        """Serve `type(optimizer)(params, **optimizer.defaults)` with the arguments of the other package."""
        for key in kwargs.keys() & OPTIONS.keys() - _torch.constructor_arguments(replaced):
            del kwargs[key]
        self.__class__ = kind
        kind.__init__(self, *args, **kwargs)

    if kind is replaced and _package_of(kind) == "bitsandbytes":
        namespace |= bitsandbytes_methods.METHODS
    bases: tuple[type, ...] = kind, adamite_class
    if replaced not in TORCH_COUNTERPARTS:  # Adamite's class does not inherit from it.
        bases = (adamite_class, kind) if kind is replaced else (kind, combined(replaced, adamite_class))
        namespace["__init__"] = init
    combined_class: Any = type(kind)(kind.__name__, bases, namespace | {"__reduce_ex__": reduce})
    return combined_class


def blank(kind: Any, adamite_class: Any) -> Any:
    """Create an empty instance of a combined class. Pickles name this, since the class cannot be imported."""
    return object.__new__(combined(kind, adamite_class))


def without_counterparts(kind: type) -> list[type]:
    """List the subclasses of `kind`, without those of Adamite's that replace a class of an imported package.

    This stands in for `__subclasses__`, where LightningCLI looks `AdamW` up by name and refuses to find two.
    """
    # Whatever is imported, our class for Transformers' Adafactor has the name of torch's.
    hidden = {*TORCH_COUNTERPARTS.values(), transformers.Adafactor} | {
        ours for path, ours in THIRD_PARTY_COUNTERPARTS.items() if path.rpartition(".")[0] in sys.modules
    }
    shown: list[type] = []
    for subclass in list[type](type.__subclasses__(kind)):
        if "_replaced_class" not in vars(subclass):
            shown += without_counterparts(subclass) if subclass in hidden else [subclass]
    return shown
