"""The base of Adam, AdamW, NAdam and RAdam.

Each of them is this class, an `Algorithm` and a signature. The rest is in these places:

- The update that they share is `AdamRule.update_rule`, in `maths/adam.py`.
- A step is `step`, in `optimizers/step.py`. `engine/routing.py` chooses each parameter's path.
- The paths are `kernels/single_tensor.py`, `kernels/foreach.py`, `kernels/cpu/` and `kernels/triton/`. None
  has code for a particular algorithm: each runs the traced `update_rule`.
- `Optimizer.__setstate__`, in `optimizers/base.py`, restores old checkpoints through `state/legacy.py`.
"""

from collections.abc import Mapping
from typing import Any

from torch.optim.optimizer import ParamsT

from adamite.maths.adam import AdamRule
from adamite.maths.tracing.groups import Group
from adamite.optimizers.base import GroupKind
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.state import bitsandbytes, foreign


class AdamFamily(AdamRule, BuiltInOptimizer):
    """An optimizer with Adam's update and torch's checkpoints.

    Its subclasses also inherit their namesake in torch, because tools test for it with `isinstance`. None of
    that behaviour is wanted, so the methods of torch's base class are called directly, not by `super()`.
    """

    def __init__(self, params: ParamsT, settings: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """`settings` are the named arguments of the subclass, and `options` its `**options`."""
        self._set_up(params, settings, options)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # A subclass may assign `_algorithm` on the instance, even after `__init__`. That changes the rule.
        if name == "_algorithm" and "_group_kind" in vars(self):
            self._set_group_kind()

    def _set_group_kind(self, rule_owner: type | None = None) -> None:
        if "_algorithm" in vars(self):  # A rule sees only a class, so such an instance needs one of its own.
            kind = type(self)
            rule_owner = type(
                kind.__name__, (kind,), {"_algorithm": self._algorithm, "__module__": kind.__module__}
            )
        super()._set_group_kind(rule_owner)

    def _read_saved_group(self, saved: Group, states: list[Any], live: Group) -> tuple[Group, list[Any]]:
        # As in torch, each saved state needs a `step` of its own, so none is taken from the group.
        return read_saved_adam_group(self._group_kind, saved, states, live), states


def read_saved_adam_group(kind: GroupKind, saved: Group, states: list[Any], live: Group) -> Group:
    """Translate a group that bitsandbytes has saved, and refuse one of another relative of Adam."""
    if kind.rule.traits.adam_moments:
        saved = bitsandbytes.as_torch_group(saved, states)
    foreign.check_group(saved, live, kind.keys, kind.name)
    return saved
