"""Subclasses that pickle their whole `__dict__`, and so the private objects of their release too.

Run this with a release's `src` on PYTHONPATH to record them in tests/recordings/adamite.
"""

import copy
import importlib
from pathlib import Path

import torch

import adamite
from adamite.compat.caffe2 import AdamOptimizer
from adamite.compat.timm import Nadam

NAMES = "AdamW", "NAdam", "RAdam", "SparseAdam", "Lion", "AdEMAMix", "AdamWScheduleFree", "Muon"
NAMES += "SGD", "RMSprop", "Adagrad", "Adamax", "Adadelta", "ASGD", "Rprop", "Adafactor"
# An early release lacks some of them.
BASES = [AdamOptimizer, Nadam, *(getattr(adamite, name) for name in NAMES if hasattr(adamite, name))]
# LightningCLI finds optimizers by name, so these must not have the names of their bases.
CLASSES = {
    name: type(name, (base,), {"__getstate__": lambda self: self.__dict__, "__module__": __name__})
    for name, base in ((f"Own{base.__name__}", base) for base in BASES)
}


class RestoresItself(adamite.AdamW):
    def __getstate__(self):
        return self.__dict__

    def __setstate__(self, state):
        self.__dict__.update(state)


class BorrowsAnAlgorithm(adamite.Adam):
    """It pickles in the ordinary way, which keeps an algorithm that is assigned to the instance."""

    def __init__(self, params):
        self._algorithm = adamite.RAdam._algorithm
        super().__init__(params)

    def __getstate__(self):
        return super().__getstate__() | {"own_attribute": self.own_attribute}


CLASSES["RestoresItself"] = RestoresItself
if hasattr(adamite, "Lion"):
    CLASSES["BorrowsAnAlgorithm"] = BorrowsAnAlgorithm

    class SignSGD(adamite.Optimizer):
        def __init__(self, params):
            super().__init__(params, {"lr": 0.1})

        def __getstate__(self):
            return self.__dict__

        @staticmethod
        def update_rule(p, g, state, group):
            return p - group["lr"] * g.sign()

    CLASSES["SignSGD"] = SignSGD
globals().update(CLASSES)


def step(optimizer):
    """Returns the new weight."""
    (weight,) = optimizer.param_groups[0]["params"]
    grad = torch.tensor([[1.0, -2.0], [0.5, 3.0]])
    weight.grad = grad.to_sparse(1) if isinstance(optimizer, adamite.SparseAdam) else grad
    getattr(optimizer, "train", list)()
    optimizer.step()
    return weight.detach()


def record():
    cases = {}
    for name, kind in CLASSES.items():
        # Muon does without matrix products, whose rounding depends on the processor.
        settings = {"OwnAdamW": {"max_grad_norm": 0.5}, "OwnMuon": {"ns_steps": 0}}.get(name, {})
        step(optimizer := kind([torch.ones(2, 2, requires_grad=True)], **settings))
        optimizer.own_attribute = 7
        saved = {"optimizer": copy.deepcopy(optimizer), "grad_norm": optimizer.grad_norm}
        if name == "OwnMuon":  # The tests go on with this path too.
            optimizer.param_groups[0]["foreach"] = False
        cases[name] = saved | {"next_weight": step(optimizer)}
    folder = Path(__file__).parents[1] / "recordings" / "adamite"
    with (folder / f"{adamite.__version__}.whole_dict.pt").open("xb") as file:
        torch.save(cases, file)


if __name__ == "__main__":
    importlib.import_module("record_whole_dicts").record()  # So that the pickles do not name `__main__`.
