"""What Adam, AdamW, NAdam and RAdam share beyond their rule: torch's arguments and torch's checkpoints."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from adamite.maths.adam import AdamRule
from adamite.maths.rule import Rule, rule_of
from adamite.optimizers import arguments
from adamite.optimizers.arguments import Group
from adamite.optimizers.base import Optimizer
from adamite.optimizers.built_in import BuiltInSchema
from adamite.optimizers.schema import Schema
from adamite.state import bitsandbytes, foreign


class AdamSchema(BuiltInSchema):
    def translated(self, saved: Group, states: list[Any]) -> tuple[Group, list[Any]]:
        return bitsandbytes.as_torch_group(saved, states) if self.rule.traits.moments else saved, states

    def check_saved(self, saved: Group, states: list[Any], live: Group) -> None:
        foreign.check_group(saved, live, self.group_keys, self.name)


class AdamFamily(AdamRule, Optimizer):
    """A member is this class, an `Algorithm` and a signature.

    Members also inherit their namesake in torch, because tools test for it with `isinstance`. None of its
    behaviour is wanted, so the methods of torch's base class are called directly, not by `super()`.
    """

    _schema_type: ClassVar[type[Schema]] = AdamSchema

    def __init__(self, params: ParamsT, settings: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """`settings` are the named arguments of the subclass, and `options` its `**options`."""
        self._set_up(params, settings, options)

    def _find_rule(self) -> Rule:
        kind = type(self)
        if "_algorithm" in vars(self):  # A rule sees only a class.
            kind = type(
                kind.__name__, (kind,), {"_algorithm": self._algorithm, "__module__": kind.__module__}
            )
        return rule_of(kind)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # An algorithm with a constant of its own is assigned to the instance, perhaps after `__init__`.
        if name == "_algorithm" and "_schema" in vars(self):
            self._schema = self._make_schema()


def turn_into(kind: type[Optimizer], optimizer: torch.optim.Optimizer) -> None:
    """Change the class of a torch optimizer whose `__init__` has yet to run. Call `kind`'s in its place."""
    optimizer.__class__ = kind
    vars(optimizer)["_unsaved"] = {arguments.PATHS_ARE_HINTS: True}
