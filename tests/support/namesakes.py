"""The classes that replace torch's SGD and its relatives, each with settings that use all of its rule."""

from typing import NamedTuple

import torch

import adamite
from adamite.compat.transformers import Adafactor


class Case(NamedTuple):
    name: str
    settings: dict

    @property
    def is_factored(self):
        return "Adafactor" in self.name

    def ours(self, params, **settings):
        kind = Adafactor if self.name == "TransformersAdafactor" else getattr(adamite, self.name)
        if self.name == "SGD":  # It can be captured as it is.
            settings.pop("capturable", None)
        return kind(params, **self.settings | settings)

    def theirs(self, params, **settings):
        if self.name != "TransformersAdafactor":
            return getattr(torch.optim, self.name)(params, **self.settings | settings)
        from transformers import optimization

        return optimization.Adafactor(params, **self.settings | settings)


FIXED_RATE = {"lr": 0.01, "relative_step": False, "scale_parameter": False}
CASES = {
    "plain SGD": Case("SGD", {"lr": 0.1}),
    "SGD": Case("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
    "dampened SGD": Case("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    "RMSprop": Case("RMSprop", {"alpha": 0.9, "weight_decay": 0.1}),
    "centered RMSprop": Case("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True}),
    "Adagrad": Case("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    "Adamax": Case("Adamax", {"lr": 0.01, "weight_decay": 0.1}),
    "Adadelta": Case("Adadelta", {"weight_decay": 0.1}),
    "ASGD": Case("ASGD", {"lambd": 0.5, "t0": 2, "weight_decay": 0.1}),
    "Rprop": Case("Rprop", {"step_sizes": (0.004, 0.015)}),
    "Adafactor": Case("Adafactor", {"lr": 0.6, "weight_decay": 0.1}),
    "Trainer's Adafactor": Case("TransformersAdafactor", FIXED_RATE),
    "relative Adafactor": Case("TransformersAdafactor", {"beta1": 0.9, "weight_decay": 0.1}),
}
OF_TORCH = {label: case for label, case in CASES.items() if case.name != "TransformersAdafactor"}
ELEMENTWISE = {label: case for label, case in CASES.items() if not case.is_factored}
