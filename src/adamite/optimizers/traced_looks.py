"""Having `torch.compile` trace a step again when a parameter or its gradient has changed.

Dynamo knows an optimizer's parameters by identity alone. After `model.float()` or a change of memory format
it would run the old graph on the new memory.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class TracedLooks:
    """What some parameters and their gradients looked like when a step was traced."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params = list(params)
        self._looks = self._now()
        self.key = (*map(id, params), self._looks)

    @property
    def holds(self) -> bool:
        return self._now() == self._looks

    def _now(self) -> tuple[Any, ...]:
        tensors = [x for param in self._params for x in (param, param.grad) if x is not None]
        return tuple([(x.dtype, x.device, x.shape, x.is_sparse or x.stride()) for x in tensors])
