"""The arguments of a rule that is called on real tensors, and the checks of what it does with them."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from adamite import _torch
from adamite.maths.formats.slots import PARAM, STEP
from adamite.maths.identity import IdentityError


class GroupWriteError(TypeError):
    def __str__(self) -> str:
        return (
            f"the rule writes to group[{self.args[0]!r}], but a rule's group does not support item "
            "assignment. Keep a value that changes in the state, where it can be a 0-d tensor"
        )


class Weight(torch.nn.Parameter):
    """A parameter's values as a user's rule gets them, with that parameter's Python attributes."""

    __slots__ = "_gradient", "_param"
    _gradient: Tensor | None
    _param: Tensor

    @staticmethod
    def of(param: Tensor, values: Tensor, gradient: Tensor | None = None) -> Tensor:
        if type(values) is not Tensor:  # A subclass has to keep its own behaviour.
            vars(values).update(vars(param) | vars(values))
            return values
        weight = values.as_subclass(Weight)
        weight.__dict__, weight._param, weight._gradient = vars(param), param, gradient
        return weight

    def __getattr__(self, name: str) -> Any:
        if name in Weight.__slots__ or self.__class__ is Weight:
            raise AttributeError(f"the parameter has no attribute {name!r}")
        return getattr(self._param, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. torch's classes are left out, as a DTensor's methods would not fit here."""
        kind = type(self._param)
        return Weight if kind.__module__.startswith("torch") else kind

    @property
    def grad(self) -> Tensor:  # type: ignore[override]
        if self._gradient is None:
            raise TypeError(
                "first_state cannot read p.grad, because it may be called before there is one. Start the "
                "entry in update_rule, under `if state['step'] == 1`"
            )
        return self._gradient

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return self._param.requires_grad

    def __hash__(self) -> int:
        raise IdentityError("the rule looks it up in a set or a dict")

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


class ReadOnlyGroup(dict[str, Any]):
    def __setitem__(self, key: str, value: Any = None) -> NoReturn:
        raise GroupWriteError(key)

    __delitem__ = pop = setdefault = __setitem__

    def update(self, *others: Any, **entries: Any) -> NoReturn:
        raise GroupWriteError(next(iter(dict(*others, **entries)), None))

    __ior__ = clear = popitem = update

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is the rule's own to change."""
        return dict, (dict(self),)


def read_only(group: Mapping[str, Any]) -> ReadOnlyGroup:
    """A tensor is copied, since a rule may compute in place."""
    return ReadOnlyGroup({key: x.clone() if isinstance(x, Tensor) else x for key, x in group.items()})


class CheckedState(dict[str, Any]):
    """The state as a rule gets it. A wrong key or value is raised from the rule's own line."""

    def __init__(self, given: Mapping[str, Tensor], update_rule: Any) -> None:
        super().__init__(given)
        self._shapes, self._update_rule = {key: x.shape for key, x in given.items()}, update_rule
        self._integers = {key for key, x in given.items() if not (x.is_floating_point() or x.is_complex())}
        self._step = (
            given[STEP.key],
            _torch.version(given[STEP.key]) if not given[STEP.key].is_inference() else None,
        )

    def __missing__(self, key: str) -> Any:
        raise KeyError(
            f"{key!r} is not in the state. first_state has to make it; the state has {[*self._shapes]}"
        )

    def __setitem__(self, key: str, value: Any) -> None:
        if key == STEP.key:
            raise ValueError("state['step'] is supplied, and already counts this update: do not assign it")
        super().__setitem__(key, self._checked(key, value))

    def _checked(self, key: str, value: Any) -> Tensor:
        shape = self._shapes[key] if key in self._shapes else self.__missing__(key)
        if isinstance(value, float | int) and not shape:
            value = torch.tensor(
                value, dtype=torch.float64 if isinstance(value, float) else None, device="cpu"
            )
        if not isinstance(value, Tensor) or value.shape != shape:
            raise ValueError(f"state[{key!r}] must be a tensor of shape {(*shape,)}, not {_described(value)}")
        if value.is_floating_point() and key in self._integers:
            raise ValueError(f"state[{key!r}] cannot hold {value.dtype}: first_state has made it of integers")
        return value

    def with_weight(self, shape: torch.Size, weight: Any) -> dict[str, Tensor]:
        """Also notices what has gone round `__setitem__`."""
        where, (step, writes) = partial(_torch.place_of, self._update_rule), self._step
        if not isinstance(weight, Tensor) or weight.shape != shape:
            raise ValueError(
                f"{where()} must return the new weight, of shape {(*shape,)}, not {_described(weight)}"
            )
        if missing := self._shapes.keys() - self.keys():
            raise ValueError(f"{where()} has removed {min(missing)!r} from the state")
        if self[STEP.key] is not step or (writes is not None and _torch.version(step) != writes):
            raise ValueError(
                f"{where()} changes state['step'], which is supplied and already counts this update"
            )
        try:
            new = {PARAM: weight, **{key: self._checked(key, value) for key, value in self.items()}}
        except (KeyError, ValueError) as error:
            raise type(error)(f"{where()}: {error.args[0]}") from None
        return {key: x.as_subclass(Tensor) if type(x) is Weight else x for key, x in new.items()}


def _described(value: Any) -> str:
    return f"one of shape {(*value.shape,)}" if isinstance(value, Tensor) else repr(value)
