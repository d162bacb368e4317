"""What the schemas of Adamite's own classes share: strict checks, and the options of `maths.modifiers`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from adamite.maths.modifiers import CAUTIOUS_DECAY, CORRECTED_DECAY, MODIFIERS, PEAK_LR
from adamite.optimizers import arguments, values
from adamite.optimizers.arguments import OPTIONS, Group
from adamite.optimizers.checkpoints import foreign
from adamite.optimizers.schema import Schema
from adamite.optimizers.values import Check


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
            if CORRECTED_DECAY in group and PEAK_LR not in group and group[CORRECTED_DECAY]:
                group[PEAK_LR] = self.peak_lr(group)

    def peak_lr(self, group: Group) -> Any:
        """As in timm, it is the constructor's, even for a group that has a rate of its own."""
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
        if key == CORRECTED_DECAY and not float(values.number(PEAK_LR, group[PEAK_LR])) > 0:
            raise ValueError(
                f"{key} divides by the peak rate, which is 0: build the optimizer with that as its lr, or "
                f"give the group a {PEAK_LR!r}"
            )

    def _has_l2_decay(self, group: Group) -> bool:
        if "decoupled_weight_decay" not in self.group_keys or group.get("decoupled_weight_decay"):
            return False
        return isinstance(group["weight_decay"], Tensor) or bool(group["weight_decay"] != 0)
