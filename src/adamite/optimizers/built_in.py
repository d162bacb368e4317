"""What the schemas of Adamite's own classes share: strict checks, and the options of `maths.modifiers`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from adamite.maths.coefficients import widest_float
from adamite.maths.modifiers import CAUTIOUS_DECAY, CORRECTED_DECAY, MODIFIERS, PEAK_LR
from adamite.optimizers import arguments, values
from adamite.optimizers.arguments import OPTIONS, Group
from adamite.optimizers.schema import Schema
from adamite.optimizers.values import Check
from adamite.state import foreign


class BuiltInSchema(Schema):
    optional: ClassVar[tuple[str, ...]] = MODIFIERS
    watched = (*Schema.watched, *MODIFIERS)
    # For the settings that the table of options lacks, or has with another meaning.
    own_checks: ClassVar[Mapping[str, Check]] = {}

    def checks(self, for_checkpoint: bool = False) -> dict[str, Check]:
        return {
            key: (for_checkpoint and option.check_saved) or option.check
            for key, option in OPTIONS.items()
            if option.in_every_class or key in self.group_keys or key in self.optional
        } | dict(self.own_checks)

    def warnings_for(self, index: int, saved: Group, loaded: Group, live: Group) -> list[str]:
        return [*foreign.changes(index, saved, loaded, live)]

    def complete_settings(self, groups: Iterable[Group]) -> None:
        for group in groups:
            if group.get(CORRECTED_DECAY):
                if PEAK_LR not in group:
                    group[PEAK_LR] = self.peak_lr(group)
                if isinstance(lr := group["lr"], Tensor) and _must_move(group[PEAK_LR], lr):
                    group[PEAK_LR] = _as_tensor(group[PEAK_LR], lr.device)

    def after_step(self, groups: Sequence[Group], was_skipped: Callable[[], bool | Tensor]) -> None:
        """Raise the peak rates. Only a step does, since a scheduler may replace a rate before it is used."""
        for group in groups:
            if group.get(CORRECTED_DECAY):
                lr, peak = group["lr"], group[PEAK_LR]
                if is_dynamo_compiling() and not isinstance(peak, Tensor):
                    # A graph would be compiled again for each float that it writes into a group.
                    peak = group[PEAK_LR] = _as_tensor(peak, torch.device("cpu"))
                    # Dynamo pretends that every group is capturable, and an edit would make that true.
                    if all([param.is_cpu for param in group["params"]]):  # noqa: C419
                        group["capturable"] = False
                if isinstance(peak, Tensor):
                    rate = lr.detach().reshape(()) if isinstance(lr, Tensor) else lr * torch.ones_like(peak)
                    peak.copy_(peak.maximum(rate))
                elif lr > peak:
                    group[PEAK_LR] = float(lr)

    def peak_lr(self, group: Group) -> Any:
        """As in timm, it starts as the constructor's, even for a group that has a rate of its own."""
        return self.unsaved.get(arguments.FIRST_LR)

    def check_groups(self, groups: Sequence[Group]) -> None:
        super().check_groups(groups)
        for group in groups:
            for key in MODIFIERS:
                if key in group and OPTIONS[key].check(key, group[key]):
                    self.of(group).check_option(key, group)

    def check_option(self, key: str, group: Group) -> None:
        if key not in self.optional:
            raise ValueError(f"{key} has no meaning for {self.name}")
        if key in (CAUTIOUS_DECAY, CORRECTED_DECAY) and self._has_l2_decay(group):
            raise ValueError(f"{key} changes decoupled decay, so it needs decoupled_weight_decay=True")
        if (
            key == CORRECTED_DECAY
            and _can_read_peak(group)
            and not values.number(PEAK_LR, group[PEAK_LR]) > 0
        ):
            raise ValueError(
                f"{key} divides by the peak rate, which is 0: build the optimizer with that as its lr, or "
                f"give the group a {PEAK_LR!r}"
            )

    def _has_l2_decay(self, group: Group) -> bool:
        if "decoupled_weight_decay" not in self.group_keys or group.get("decoupled_weight_decay"):
            return False
        return isinstance(group["weight_decay"], Tensor) or bool(group["weight_decay"] != 0)


def _must_move(peak: Any, lr: Tensor) -> bool:
    """Beside a tensor `lr` the peak is a tensor too, so that a step can raise it without reading either.

    A value that `check_option` will refuse stays as it is.
    """
    if isinstance(peak, Tensor):
        is_in_place = lr.is_cpu or peak.device == lr.device
        return not (is_in_place and peak.shape == (1,) and peak.dtype == widest_float(peak.device))
    return isinstance(peak, (int, float)) and not isinstance(peak, bool) and 0 < peak < math.inf


def _as_tensor(peak: Any, device: torch.device) -> Tensor:
    """It has one dimension, because the compiler takes a 0-d float64 for a float, and drops writes to it."""
    one = torch.ones(1, dtype=widest_float(device), device=device)
    return one.copy_(peak.detach().reshape(1)) if isinstance(peak, Tensor) else one * float(peak)


def _can_read_peak(group: Group) -> bool:
    """Whether it can be read without waiting for a device."""
    peak = group[PEAK_LR]
    return not isinstance(peak, Tensor) or (peak.is_cpu and not group.get("capturable"))
