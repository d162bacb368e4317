"""Having `torch.compile` trace a step again when a parameter or its gradient has changed.

Dynamo knows an optimizer's parameters by identity alone. After `model.float()` or a change of memory format
it would run the old graph on the new memory. But before each run it does check that every attribute which the
step asked for is still there. So each trace asks for one that exists only while its tensors look the same.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

_PREFIX = "looks_"


class TracedLooks:
    def __init__(self) -> None:
        self._names: dict[Any, str] = {}
        self._noted: dict[str, tuple[list[Tensor], tuple[Any, ...]]] = {}

    def note(self, params: Sequence[Tensor]) -> str:
        """Returns the name of an attribute that exists while these parameters look as they do now."""
        looks = _looks_of(params)
        name = self._names.setdefault((*map(id, params), looks), f"{_PREFIX}{len(self._names)}")
        self._noted[name] = list(params), looks
        return name

    def __getattr__(self, name: str) -> bool:
        if name.startswith(_PREFIX):
            if is_dynamo_compiling():  # The looks have only just been noted.
                return True
            params, looks = self._noted.get(name, ([], None))
            if _looks_of(params) == looks:
                return True
        raise AttributeError(name)


def _looks_of(params: Sequence[Tensor]) -> tuple[Any, ...]:
    tensors = [x for param in params for x in (param, param.grad) if x is not None]
    return tuple([(x.dtype, x.device, x.shape, x.is_sparse or x.stride()) for x in tensors])
