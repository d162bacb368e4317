"""The arguments for an unfused call of a rule on plain tensors, and the checks of what it does with them.

They turn a misuse of the weight, the group or the state into an error that says what to do instead.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from adamite import _torch
from adamite.maths.formats.slots import PARAM, STEP


class IdentityError(TypeError):
    """A rule asks which parameter its weight is. The argument says how it does so."""

    def __str__(self) -> str:
        return (
            f"a rule's weight is not the parameter object itself, but {self.args[0]}. To treat some "
            "parameters differently, put them in a group of their own, or give them an attribute"
        )


class GroupWriteError(TypeError):
    """A rule writes to its group. The argument is the key."""

    def __str__(self) -> str:
        return (
            f"the rule writes to group[{self.args[0]!r}], but a rule's group does not support item "
            "assignment. Keep a value that changes in the state, where it can be a 0-d tensor"
        )


def real_shape(shape: Sequence[int], dtype: torch.dtype) -> tuple[int, ...]:
    """Return the shape that a rule sees, in which a complex number is a pair of reals."""
    return (*shape, 2) if dtype.is_complex else (*shape,)


class Weight(torch.nn.Parameter):
    """The weight that a user's rule gets: a parameter's values, with that parameter's Python attributes."""

    __slots__ = "_gradient", "_param"
    _gradient: Tensor | None
    _param: Tensor

    @staticmethod
    def of(param: Tensor, values: Tensor, gradient: Tensor | None = None) -> Tensor:
        """Return `values` with the attributes of `param`, and with `gradient` as their `grad`."""
        if type(values) is not Tensor:  # A tensor subclass has to keep its own behaviour.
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
        """Report the parameter's class to `isinstance`.

        torch's own classes are left out, since the methods of a DTensor would not work on this tensor.
        """
        param_class = type(self._param)
        return Weight if param_class.__module__.startswith("torch") else param_class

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
    """A copy of a group that raises on any write, since the write would be lost."""

    def __setitem__(self, key: str, value: Any = None) -> NoReturn:
        raise GroupWriteError(key)

    __delitem__ = pop = setdefault = __setitem__

    def update(self, *others: Any, **entries: Any) -> NoReturn:
        raise GroupWriteError(next(iter(dict(*others, **entries)), None))

    __ior__ = clear = popitem = update

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a copy of the group a plain dict, which the rule is free to change."""
        return dict, (dict(self),)


def read_only(group: Mapping[str, Any]) -> ReadOnlyGroup:
    """Return the group that a rule gets. Tensors are cloned, since a rule may compute in place."""
    return ReadOnlyGroup({key: x.clone() if isinstance(x, Tensor) else x for key, x in group.items()})


class CheckedState(dict[str, Any]):
    """The state that a rule gets. It raises for a wrong key or value at once, from the rule's own line."""

    def __init__(self, state: Mapping[str, Tensor], update_rule: Any) -> None:
        super().__init__(state)
        self._shapes, self._update_rule = {key: x.shape for key, x in state.items()}, update_rule
        self._integer_keys = {
            key for key, x in state.items() if not (x.is_floating_point() or x.is_complex())
        }
        self._step = state[STEP.key]
        self._step_version = None if self._step.is_inference() else _torch.version(self._step)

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
            raise ValueError(f"state[{key!r}] must be a tensor of shape {(*shape,)}, not {_describe(value)}")
        if value.is_floating_point() and key in self._integer_keys:
            raise ValueError(f"state[{key!r}] cannot hold {value.dtype}: first_state has made it of integers")
        return value

    def checked_results(self, shape: torch.Size, weight: Any) -> dict[str, Tensor]:
        """Check the `weight` that the rule has returned and the state that it has left, and return both.

        This also catches changes that bypass `__setitem__`, such as those of `update` and `pop`.
        """
        where, step, version = partial(_torch.place_of, self._update_rule), self._step, self._step_version
        if not isinstance(weight, Tensor) or weight.shape != shape:
            raise ValueError(
                f"{where()} must return the new weight, of shape {(*shape,)}, not {_describe(weight)}"
            )
        if missing := self._shapes.keys() - self.keys():
            raise ValueError(f"{where()} has removed {min(missing)!r} from the state")
        if self[STEP.key] is not step or (version is not None and _torch.version(step) != version):
            raise ValueError(
                f"{where()} changes state['step'], which is supplied and already counts this update"
            )
        try:
            results = {PARAM: weight, **{key: self._checked(key, value) for key, value in self.items()}}
        except (KeyError, ValueError) as error:
            raise type(error)(f"{where()}: {error.args[0]}") from None
        return {key: x.as_subclass(Tensor) if type(x) is Weight else x for key, x in results.items()}


def _describe(value: Any) -> str:
    return f"one of shape {(*value.shape,)}" if isinstance(value, Tensor) else repr(value)
