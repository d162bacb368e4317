"""Walking through an optimizer's groups, and naming the parameters in them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from adamite.kernels.batch import ParameterError, State
from adamite.maths.tracing.groups import Group


class Listing(NamedTuple):
    """One place where the groups list a parameter. As in torch, a parameter may be listed more than once."""

    # The index of this place, counted through all groups.
    position: int
    group_id: int
    group: Group
    param: Tensor
    # The live state, or an empty dict that belongs to nobody.
    state: State


def listings(groups: Sequence[Group], states: Mapping[Tensor, State]) -> Iterator[Listing]:
    position = 0
    for group_id, group in enumerate(groups):
        for param in group["params"]:
            yield Listing(position, group_id, group, param, states.get(param, {}))
            position += 1


def params_in(groups: Sequence[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


def describe(groups: Sequence[Group], position: int) -> str:
    """Name the parameter at `position` for a message. Without groups, its position is all that is known."""
    index = position
    for group_id, group in enumerate(groups):
        if index < len(group["params"]):
            names = group.get("param_names", ())
            return f"parameter {repr(names[index]) if index < len(names) else index} of group {group_id}"
        index -= len(group["params"])
    return f"parameter {position}"


def named(groups: Sequence[Group], error: ParameterError) -> RuntimeError:
    """Restate an error under the name of its parameter."""
    return RuntimeError(f"{describe(groups, error.position)}: {error.problem}")
