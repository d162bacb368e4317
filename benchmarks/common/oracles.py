"""The optimizers beyond torch's Adam family, each with the class that it replaces."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import lion_pytorch
import pytorch_optimizer
import schedulefree
import torch

import adamite
from benchmarks.common.packages import timms


class Pair(NamedTuple):
    ours: Callable
    package: str
    theirs: Callable


def in_train_mode(kind):
    def build(*arguments, **settings):
        optimizer = kind(*arguments, **settings)
        optimizer.train()
        return optimizer

    return build


def option(**settings):
    return Pair(partial(adamite.AdamW, **settings), "timm", partial(timms("AdamWLegacy"), **settings))


PAIRS = {
    # No package has it in eager ops for AdamW, so it is compared with a step that leaves it out.
    "cautious_weight_decay": option()._replace(ours=partial(adamite.AdamW, cautious_weight_decay=True)),
    "corrected_weight_decay": option(corrected_weight_decay=True),
    "caution": option(caution=True),
    "clipping_threshold": option(clipping_threshold=1.0),
    "Lion": Pair(adamite.Lion, "timm", timms("Lion")),
    "Lion, again": Pair(adamite.Lion, "lion-pytorch", lion_pytorch.Lion),
    "AdEMAMix": Pair(
        adamite.AdEMAMix,
        "pytorch-optimizer",
        partial(pytorch_optimizer.AdEMAMix, weight_decay=0.01, weight_decouple=True),
    ),
    "AdamWScheduleFree": Pair(
        in_train_mode(adamite.AdamWScheduleFree),
        "schedulefree",
        in_train_mode(schedulefree.AdamWScheduleFree),
    ),
}


class TorchsTwo:
    """torch's Muon and AdamW, on the groups of `adamite.muon_groups`."""

    def __init__(self, groups, **settings):
        kinds = torch.optim.Muon, torch.optim.AdamW
        self.both = [kind([group], **settings) for kind, group in zip(kinds, groups)]

    def step(self):
        for optimizer in self.both:
            optimizer.step()
