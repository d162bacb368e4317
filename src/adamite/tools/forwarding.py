"""Making the original of `from_torch` stand for the result.

Whatever was given the original before the conversion goes on using it, and none of those can be found from
it. So the original forwards its attributes. Methods that were bound earlier, and those that Lightning's
wrappers inherit, are still its old class's. Hooks divert the three of them that would lose the training.
"""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import MutableMapping
from functools import cache
from operator import getitem
from typing import Any

from torch.optim import Optimizer

from adamite import _torch
from adamite.maths.tracing.groups import Group

_LINK = "adamite_link"


def link(original: Optimizer, successor: Optimizer, notes: Any) -> None:
    """From now on `original` stands for `successor`. The link keeps `notes` for the next conversion."""
    if earlier := link_of(original):
        earlier.move_on(successor, notes)
        return
    new = Link(original, successor, notes)
    _torch.share_hooks(original, successor)
    vars(original).update({name: OrderedDict() for name in _torch.HOOKS})
    original.register_step_pre_hook(new.step)
    original.register_state_dict_post_hook(new.state_dict)
    original.register_load_state_dict_pre_hook(new.load_state_dict)
    _torch.set_unscales_in_step(original, False)
    for name in vars(successor).keys() - _torch.HOOKS:  # This frees the original's state.
        vars(original).pop(name, None)
    _torch.mark_as_stepped(original)
    vars(original)[_LINK] = new
    original.__class__ = _forwarding(new.kind)


def link_of(optimizer: object) -> "Link | None":
    return getattr(optimizer, "__dict__", {}).get(_LINK)


class Link:
    """It keeps the result alive, because the caller may go on with the original alone."""

    def __init__(self, original: Optimizer, successor: Optimizer, notes: Any) -> None:
        self.successor, self.notes = successor, notes
        self.kind: Any = type(original)
        self._has_earlier_results = False
        self._first_list = original.param_groups
        # A hook cannot cancel the old class's step, so it gives it this optimizer without parameters.
        # schedulefree's class would refuse a step in another mode.
        group = {**original.defaults, **original.param_groups[0], "params": [], "train_mode": True}
        self._idle = object.__new__(self.kind)
        vars(self._idle).update(vars(original), state=defaultdict(dict), param_groups=[group])
        self._groups = _Groups(original.param_groups, successor)
        self._first_list[:] = self._groups  # For a scheduler that has kept the list.

    def move_on(self, successor: Optimizer, notes: Any) -> None:
        _torch.share_hooks(self.successor, successor)
        self._groups = _Groups(self._groups.updated(), successor)
        self._first_list[:] = self._groups
        self.successor, self.notes, self._has_earlier_results = successor, notes, True

    def groups(self) -> list[Group]:
        """A scheduler drives the results of earlier conversions too, for as long as they are in use."""
        return self._groups.updated() if self._has_earlier_results else self.successor.param_groups

    @_torch.outside_dynamo
    def step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loss = _torch.step_without_global_hooks(self.successor, args[1:], kwargs)
        return (self._idle,), {"closure": lambda: loss}

    def state_dict(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        return self.successor.state_dict()

    def load_state_dict(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        self.successor.load_state_dict(saved)
        # The old class's loader goes on. It gets no state, and what it makes of the groups is dropped.
        vars(optimizer)["__setstate__"] = lambda _: vars(optimizer).pop("__setstate__")
        groups = [x | {"params": [*map(id, x["params"])]} for x in self.successor.param_groups]
        return {"state": {}, "param_groups": groups}


class _Forwarding:
    """Every attribute is the result's, but for those that only the original has."""

    def __getattribute__(self, name: str) -> Any:
        own = object.__getattribute__(self, "__dict__")
        if name in own or name in ("__dict__", "__reduce_ex__", "__setstate__"):
            return object.__getattribute__(self, name)
        link: Link = own[_LINK]
        if name == "__class__":  # Lightning's wrappers derive from this.
            return link.kind
        if name == "optimizer":  # As in a wrapper, so that Adamite's functions find the result.
            return link.successor
        if name == "param_groups":
            return link.groups()
        try:
            return getattr(link.successor, name)
        except AttributeError:
            return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "param_groups":
            value = [x.counterpart() if isinstance(x, _Group) else x for x in value]
        # A method that is assigned mostly wraps the one that was there, and so calls the result's.
        if name in vars(self) or callable(value):
            vars(self)[name] = value
        else:
            setattr(vars(self)[_LINK].successor, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self if name in vars(self) else vars(self)[_LINK].successor, name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Its copy is the result's copy, and the same object if both are copied together."""
        return getitem, ([vars(self)[_LINK].successor], 0)

    def __setstate__(self, state: Any) -> None:
        raise RuntimeError(
            "this optimizer has been converted by from_torch(), and its old class cannot load into the "
            "result: call the result's load_state_dict()"
        )


@cache
def _forwarding(kind: type) -> Any:
    """With `_Forwarding` as a second base, Python might refuse to give an existing object this class."""
    methods = {name: x for name, x in vars(_Forwarding).items() if callable(x)}
    return type(f"Converted{kind.__name__}", (kind,), methods | {"__module__": __name__})


class _Group(dict[str, Any]):
    """Reads come from the successor's group, which a load replaces. Writes reach both."""

    def __init__(self, earlier: Group, successor: Optimizer, index: int) -> None:
        super().__init__(successor.param_groups[index])
        self._earlier, self._successor, self._index = earlier, weakref.ref(successor), index

    def counterpart(self) -> Group:
        successor = self._successor()
        groups = [] if successor is None else successor.param_groups
        return groups[self._index] if self._index < len(groups) else {}

    def __getitem__(self, key: str) -> Any:
        counterpart = self.counterpart()
        return counterpart[key] if key in counterpart else super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._earlier[key] = value  # This reaches the result of an earlier conversion.
        self.counterpart()[key] = value

    # dict's own would go round the two above.
    get, setdefault, update = MutableMapping.get, MutableMapping.setdefault, MutableMapping.update  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


class _Groups(list[Group]):
    def __init__(self, groups: list[Group], successor: Optimizer) -> None:
        super().__init__(_Group(group, successor, index) for index, group in enumerate(groups))
        self._successor = successor

    def updated(self) -> "_Groups":
        """Itself, with as many groups as the successor now has."""
        groups = self._successor.param_groups
        self[len(groups) :] = []
        self.extend([_Group({}, self._successor, index) for index in range(len(self), len(groups))])
        return self

    def append(self, group: Group) -> None:
        self._successor.add_param_group(group)
        self.updated()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._successor.param_groups,)
