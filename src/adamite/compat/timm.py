"""The `Nadam` of timm 0.4."""

from collections.abc import Iterable

from torch.optim.optimizer import ParamsT

from adamite.maths.tracing.groups import Group
from adamite.optimizers.nadam import NAdam

__all__ = ["Nadam"]


class Nadam(NAdam):
    """[`NAdam`][adamite.NAdam] with timm's signature, where `momentum_decay` is called `schedule_decay`.

    Groups and checkpoints hold it under torch's name.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        schedule_decay: float = 4e-3,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, momentum_decay=schedule_decay)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._add_derived_keys([param_group])
        super().add_param_group(param_group)

    def _add_derived_keys(self, groups: Iterable[Group]) -> None:
        """Rename `schedule_decay`, which a user may write into a group at any time."""
        for group in groups:
            if "schedule_decay" in group:
                group["momentum_decay"] = group.pop("schedule_decay")
            super()._add_derived_keys([group])
