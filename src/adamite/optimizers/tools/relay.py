"""Passing what a scheduler writes into a converted optimizer on to the one that has replaced it.

No scheduler can be found from its optimizer, and timm's leave no trace on it. But they all go through
`param_groups` on every call.
"""

import weakref
from collections.abc import Iterator, MutableMapping
from typing import Any

from torch.optim import Optimizer

from adamite import _torch
from adamite.maths.tracing.groups import CHECKED_KEYS
from adamite.optimizers.arguments import Group


def link(original: Optimizer, successor: Optimizer) -> None:
    """The groups are not simply shared: a load replaces them, and the successor's options are its own."""
    groups = _Groups(original.param_groups, successor)
    original.param_groups[:] = groups  # For a scheduler that has kept the list.
    original.param_groups = groups
    _torch.mark_as_stepped(original)


class _Group(dict[str, Any]):
    """Writes reach the successor's group too. Reads of what may be on a schedule come from there."""

    def __init__(self, group: Group, successor: Optimizer, index: int) -> None:
        super().__init__(group)
        self._earlier, self._successor, self._index = group, weakref.ref(successor), index

    def _counterpart(self) -> Group:
        successor = self._successor()
        groups = [] if successor is None else successor.param_groups
        return groups[self._index] if self._index < len(groups) else {}

    def __getitem__(self, key: str) -> Any:
        counterpart = self._counterpart() if key in CHECKED_KEYS else {}
        return counterpart[key] if key in counterpart else super().__getitem__(key)

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        self._earlier[key] = value  # This reaches the result of an earlier conversion.
        if key not in ("params", "param_names"):
            self._counterpart()[key] = value

    # dict's own would go round the two above.
    get, setdefault, update = MutableMapping.get, MutableMapping.setdefault, MutableMapping.update  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)


class _Groups(list[Group]):
    """It also lists the groups that are added to the successor later."""

    def __init__(self, groups: list[Group], successor: Optimizer) -> None:
        super().__init__(_Group(group, successor, index) for index, group in enumerate(groups))
        self._successor = weakref.ref(successor)

    def __len__(self) -> int:
        if (successor := self._successor()) is not None:
            for index in range(super().__len__(), len(successor.param_groups)):
                self.append(_Group(successor.param_groups[index], successor, index))
        return super().__len__()

    def __iter__(self) -> Iterator[Group]:
        return map(self.__getitem__, range(len(self)))

    def __reduce__(self) -> tuple[Any, ...]:
        """If both optimizers are copied or pickled together, the copies share their groups."""
        successor = self._successor()
        return list, (list(self) if successor is None else successor.param_groups,)
