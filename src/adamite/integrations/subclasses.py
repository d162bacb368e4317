"""What the patch does about other people's subclasses of torch's optimizers."""

from functools import cache
from typing import Any

from torch.optim import Optimizer

from adamite import _torch
from adamite.optimizers.tools.counterparts import NAMESAKES


def obstacle(kind: type[Optimizer], theirs: type[Optimizer]) -> str | None:
    """Why `kind` might compute something else with Adamite's class in the place of its base `theirs`."""
    if not _torch.steps_as_torch(kind, theirs):
        return "it has its own step"
    # Called by its full name, torch's loader would cast master weights and the average to 16 bits.
    load = kind.load_state_dict
    if load is not theirs.load_state_dict and "super" not in load.__code__.co_names:
        return "its load_state_dict does not call super()"
    # Adamite's classes do not call `super()`, so they would pass such a base over.
    behind = kind.__mro__[kind.__mro__.index(theirs) :]
    if others := [base.__name__ for base in behind if base not in theirs.__mro__]:
        return f"its base {others[0]} comes after {theirs.__name__}"
    return None


@cache
def combined(kind: Any, ours: Any) -> Any:
    """`kind` as if it had been derived from `ours`."""
    namespace = {
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        # torch may have copied its own step into `kind`, to wrap it for hooks.
        "step": ours.step,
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
        shown += without_namesakes(subclass) if subclass in NAMESAKES.values() else [subclass]
    return shown
