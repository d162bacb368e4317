"""What Adamite's own classes share: strict checks of their settings, and the modifiers of the update."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import ParamsT

from adamite.kernels.batch import Options
from adamite.kernels.safeguards import Safeguards
from adamite.maths.coefficients import widest_float
from adamite.maths.modifiers import CAUTIOUS_DECAY, CORRECTED_DECAY, MODIFIERS, PEAK_LR
from adamite.maths.tracing.groups import Group
from adamite.optimizers import arguments, values
from adamite.optimizers.arguments import OPTIONS
from adamite.optimizers.base import Optimizer
from adamite.optimizers.values import Check
from adamite.state import foreign


class BuiltInOptimizer(Optimizer):
    """The base of the classes that Adamite ships.

    In these, each setting means what the table in `arguments.py` says. They also take the options of
    `maths/modifiers.py`. A user's class gets no behaviour from keys with those names.
    """

    _optional_keys: ClassVar[tuple[str, ...]] = MODIFIERS
    _watched_keys = (*Optimizer._watched_keys, *MODIFIERS)
    # The checks of the settings that the table lacks, or has with another meaning.
    _setting_checks: ClassVar[Mapping[str, Check]] = {}
    # Whether 16-bit parameters have masters unless a group has `master_weights=False`.
    _has_masters_by_default: ClassVar[bool] = False

    def _set_up(self, params: ParamsT, settings: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        undecided = {"master_weights": None} if self._has_masters_by_default else {}
        super()._set_up(params, settings, {**undecided, **options})

    def _make_engine_options(self, group: Group) -> Options:
        if not self._has_masters_by_default:
            return super()._make_engine_options(group)
        options = super()._make_engine_options({"master_weights": None} | group)
        if options.state.master_weights is not None or options.differentiable:
            return options
        # Rounded to nearest, a bfloat16 moment would never decay, so the moments are then widened too.
        widens = options.state.stochastic_rounding is False
        return options._replace(state=options.state._replace(needs_master=True, master_weights=widens))

    def _checks_for_group(self, group: Group, for_checkpoint: bool = False) -> dict[str, Check]:
        keys = *self._kind_of_group(group).keys, *self._optional_keys
        undecided = {"master_weights": values.optional_flag} if self._has_masters_by_default else {}
        return arguments.checks_for(keys, for_checkpoint) | undecided | dict(self._setting_checks)

    def _warnings_for_loaded_group(self, index: int, saved: Group, loaded: Group, live: Group) -> list[str]:
        return foreign.weight_decay_warnings(index, saved, loaded, live)

    def _check_edited_groups(self, groups: Sequence[Group]) -> None:
        super()._check_edited_groups(groups)
        for group in groups:
            for key in MODIFIERS:
                if key in group and OPTIONS[key].check(key, group[key]):
                    self._check_modifier(key, group)

    def _check_modifier(self, key: str, group: Group) -> None:
        """Refuse a modifier that is switched on in a group which cannot honour it."""
        kind = self._kind_of_group(group)
        if key not in self._optional_keys:
            raise ValueError(f"{key} has no meaning for {kind.name}")
        if key in (CAUTIOUS_DECAY, CORRECTED_DECAY) and _has_l2_decay(group, kind.keys):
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

    def _add_derived_keys(self, groups: Iterable[Group]) -> None:
        """Give each group that has `corrected_weight_decay` its peak rate."""
        for group in groups:
            if group.get(CORRECTED_DECAY):
                if PEAK_LR not in group:
                    group[PEAK_LR] = self._first_peak_lr(group)
                if isinstance(lr := group["lr"], Tensor) and _must_move(group[PEAK_LR], lr):
                    group[PEAK_LR] = _as_tensor(group[PEAK_LR], lr.device)

    def _first_peak_lr(self, group: Group) -> Any:
        """Return the constructor's `lr`. As in timm, it holds even for a group with a rate of its own."""
        return self._unsaved.get(arguments.FIRST_LR)

    def _update_groups_after_step(self, safeguards: Safeguards, norm: Tensor | None) -> None:
        """Raise the peak rates. Only a step does, since a scheduler may replace a rate before it is used."""
        for group in self.param_groups:
            if group.get(CORRECTED_DECAY):
                _raise_peak(group)


def _raise_peak(group: Group) -> None:
    lr, peak = group["lr"], group[PEAK_LR]
    if is_dynamo_compiling() and not isinstance(peak, Tensor):
        # A graph would be compiled again for each float that it writes into a group.
        peak = group[PEAK_LR] = _as_tensor(peak, torch.device("cpu"))
        # Dynamo sets `capturable=True` while it traces, and would write that back into an edited group.
        if all([param.is_cpu for param in group["params"]]):  # noqa: C419
            group["capturable"] = False
    if isinstance(peak, Tensor):
        rate = lr.detach().reshape(()) if isinstance(lr, Tensor) else lr * torch.ones_like(peak)
        peak.copy_(peak.maximum(rate))
    elif lr > peak:
        group[PEAK_LR] = float(lr)


def _has_l2_decay(group: Group, keys: tuple[str, ...]) -> bool:
    if "decoupled_weight_decay" not in keys or group.get("decoupled_weight_decay"):
        return False
    return isinstance(group["weight_decay"], Tensor) or bool(group["weight_decay"] != 0)


def _must_move(peak: Any, lr: Tensor) -> bool:
    """Tell whether the peak must become a tensor on `lr`'s device, so that raising it needs no wait.

    A value that `_check_modifier` will refuse stays as it is.
    """
    if isinstance(peak, Tensor):
        is_in_place = lr.is_cpu or peak.device == lr.device
        return not (is_in_place and peak.shape == (1,) and peak.dtype == widest_float(peak.device))
    return isinstance(peak, (int, float)) and not isinstance(peak, bool) and 0 < peak < math.inf


def _as_tensor(peak: Any, device: torch.device) -> Tensor:
    """Make a tensor of shape (1,). The compiler takes a 0-d float64 for a float, and drops writes to it."""
    one = torch.ones(1, dtype=widest_float(device), device=device)
    return one.copy_(peak.detach().reshape(1)) if isinstance(peak, Tensor) else one * float(peak)


def _can_read_peak(group: Group) -> bool:
    """Tell whether the peak can be read without waiting for a device."""
    peak = group[PEAK_LR]
    return not isinstance(peak, Tensor) or (peak.is_cpu and not group.get("capturable"))
