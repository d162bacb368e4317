"""Making the optimizer that `from_torch` has converted forward everything to the result.

Schedulers and wrappers that were given the original go on using it, and the original does not know who they
are. So it gets a new class that forwards its attributes. Methods that were bound earlier, and those that
Lightning's wrappers inherit, are still the old class's. Hooks divert the three of them that would lose the
training: `step`, `state_dict` and `load_state_dict`.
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


def link(original: Optimizer, result: Optimizer, recipe: Any) -> None:
    """Make `original` forward to `result` from now on, and keep `recipe` for the next conversion."""
    if earlier_link := link_of(original):
        earlier_link.retarget(result, recipe)
        return
    new_link = Link(original, result, recipe)
    _torch.share_hooks(original, result)
    vars(original).update({name: OrderedDict() for name in _torch.HOOKS})
    original.register_step_pre_hook(new_link.step)
    original.register_state_dict_post_hook(new_link.state_dict)
    original.register_load_state_dict_pre_hook(new_link.load_state_dict)
    _torch.set_unscales_in_step(original, False)
    for name in vars(result).keys() - _torch.HOOKS:  # This frees the original's state.
        vars(original).pop(name, None)
    _torch.mark_as_stepped(original)
    vars(original)[_LINK] = new_link
    original.__class__ = _forwarding_class(new_link.kind)


def link_of(optimizer: object) -> "Link | None":
    return getattr(optimizer, "__dict__", {}).get(_LINK)


class Link:
    """The connection from a converted optimizer to its result, with the hooks that divert the old class.

    It keeps the result alive, because the caller may go on with the original alone.
    """

    def __init__(self, original: Optimizer, result: Optimizer, recipe: Any) -> None:
        self.result, self.recipe = result, recipe
        self.kind: Any = type(original)
        self._has_earlier_results = False
        self._original_list = original.param_groups
        # A hook cannot cancel the old class's step, so `step` hands it an optimizer without parameters.
        # schedulefree's class refuses to step unless `train_mode` is set.
        group = {**original.defaults, **original.param_groups[0], "params": [], "train_mode": True}
        self._empty_optimizer = object.__new__(self.kind)
        vars(self._empty_optimizer).update(vars(original), state=defaultdict(dict), param_groups=[group])
        self._groups = _ForwardingGroups(original.param_groups, result)
        self._original_list[:] = self._groups  # A scheduler may have kept this list.

    def retarget(self, result: Optimizer, recipe: Any) -> None:
        """Forward to the result of a further conversion."""
        _torch.share_hooks(self.result, result)
        self._groups = _ForwardingGroups(self._groups.synced(), result)
        self._original_list[:] = self._groups
        self.result, self.recipe, self._has_earlier_results = result, recipe, True

    def groups(self) -> list[Group]:
        """Return the original's groups. Writes to them also reach earlier results, which may be in use."""
        return self._groups.synced() if self._has_earlier_results else self.result.param_groups

    @_torch.outside_dynamo
    def step(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Step the result, then make the old class's step do nothing but return the loss."""
        loss = _torch.step_without_global_hooks(self.result, args[1:], kwargs)
        return (self._empty_optimizer,), {"closure": lambda: loss}

    def state_dict(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        return self.result.state_dict()

    def load_state_dict(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        self.result.load_state_dict(saved)
        # The old class's loader still runs. It gets no state, and this `__setstate__` discards its groups.
        vars(optimizer)["__setstate__"] = lambda _: vars(optimizer).pop("__setstate__")
        groups = [group | {"params": [*map(id, group["params"])]} for group in self.result.param_groups]
        return {"state": {}, "param_groups": groups}


class _Forwarding:
    """The methods of a converted optimizer. They forward each attribute that it does not have itself."""

    def __getattribute__(self, name: str) -> Any:
        attributes = object.__getattribute__(self, "__dict__")
        if name in attributes or name in ("__dict__", "__reduce_ex__", "__setstate__"):
            return object.__getattribute__(self, name)
        link: Link = attributes[_LINK]
        if name == "__class__":  # Lightning's wrappers derive from this.
            return link.kind
        if name == "optimizer":  # As in a wrapper, so that Adamite's functions find the result.
            return link.result
        if name == "param_groups":
            return link.groups()
        try:
            return getattr(link.result, name)
        except AttributeError:
            return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "param_groups":
            value = [group.target() if isinstance(group, _ForwardingGroup) else group for group in value]
        # An assigned method stays on the original. It usually wraps the old one, and so calls the result's.
        if name in vars(self) or callable(value):
            vars(self)[name] = value
        else:
            setattr(vars(self)[_LINK].result, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self if name in vars(self) else vars(self)[_LINK].result, name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copy or pickle as the result, so that copying both together gives one object."""
        return getitem, ([vars(self)[_LINK].result], 0)

    def __setstate__(self, state: Any) -> None:
        raise RuntimeError(
            "this optimizer has been converted by from_torch(), and its old class cannot load into the "
            "result: call the result's load_state_dict()"
        )


@cache
def _forwarding_class(kind: type) -> Any:
    """Derive a class from `kind` that has the methods of `_Forwarding`.

    The methods are copied, because Python may refuse to assign `__class__` if `_Forwarding` is a second
    base.
    """
    methods = {name: member for name, member in vars(_Forwarding).items() if callable(member)}
    return type(f"Converted{kind.__name__}", (kind,), methods | {"__module__": __name__})


class _ForwardingGroup(dict[str, Any]):
    """A group of the original. It reads from the result's group, and writes to that and to the older one.

    The result's group is looked up by its index each time, because a load replaces it.
    """

    def __init__(self, earlier: Group, result: Optimizer, index: int) -> None:
        super().__init__(result.param_groups[index])
        self._earlier, self._result, self._index = earlier, weakref.ref(result), index

    def target(self) -> Group:
        result = self._result()
        groups = [] if result is None else result.param_groups
        return groups[self._index] if self._index < len(groups) else {}

    def __getitem__(self, key: str) -> Any:
        target = self.target()
        return target[key] if key in target else super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._earlier[key] = value  # This reaches the result of an earlier conversion.
        self.target()[key] = value

    # dict's versions of these would bypass `__getitem__` and `__setitem__`.
    get, setdefault, update = MutableMapping.get, MutableMapping.setdefault, MutableMapping.update  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


class _ForwardingGroups(list[Group]):
    """The original's `param_groups`. Appending to it adds a group to the result."""

    def __init__(self, groups: list[Group], result: Optimizer) -> None:
        super().__init__(_ForwardingGroup(group, result, index) for index, group in enumerate(groups))
        self._result = result

    def synced(self) -> "_ForwardingGroups":
        """Resize this list to the result's current number of groups, and return it."""
        groups = self._result.param_groups
        self[len(groups) :] = []
        self.extend([_ForwardingGroup({}, self._result, index) for index in range(len(self), len(groups))])
        return self

    def append(self, group: Group) -> None:
        self._result.add_param_group(group)
        self.synced()

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._result.param_groups,)
