"""Which of Adamite's classes computes what another optimizer does, and with which arguments.

`from_torch` and the patch both build their optimizer from the `Recipe` that is read here.
"""

from typing import Any, NamedTuple

import torch

from adamite import _torch
from adamite.compat import transformers
from adamite.maths.modifiers import MODIFIERS
from adamite.maths.tracing.groups import Group
from adamite.optimizers import ademamix, arguments
from adamite.optimizers.adadelta import Adadelta
from adamite.optimizers.adafactor import Adafactor
from adamite.optimizers.adagrad import Adagrad
from adamite.optimizers.adam import Adam, AdamW
from adamite.optimizers.adamax import Adamax
from adamite.optimizers.asgd import ASGD
from adamite.optimizers.base import Optimizer
from adamite.optimizers.lion import Lion
from adamite.optimizers.muon import Muon
from adamite.optimizers.muon_layouts import LAYOUTS
from adamite.optimizers.nadam import NAdam
from adamite.optimizers.radam import RAdam
from adamite.optimizers.rmsprop import RMSprop
from adamite.optimizers.rprop import Rprop
from adamite.optimizers.schedule_free import AdamWScheduleFree
from adamite.optimizers.sgd import SGD
from adamite.optimizers.sparse_adam import SparseAdam
from adamite.state import bitsandbytes, keller_jordan

# Adamite's class for each of torch's. Only the exact type counts: a subclass may compute something else.
TORCH_COUNTERPARTS: dict[type, Any] = {
    getattr(torch.optim, ours.__name__): ours
    for ours in (
        *(Adam, AdamW, NAdam, RAdam, SparseAdam, Muon),
        *(SGD, RMSprop, Adagrad, Adamax, Adadelta, ASGD, Rprop, Adafactor),
    )
}
# The keys are paths, so that these packages need not be imported. A module stands for its public classes.
THIRD_PARTY_COUNTERPARTS: dict[str, Any] = {
    "bitsandbytes.optim.adam": AdamW,  # Its Adam has decoupled weight decay too.
    "bitsandbytes.optim.adamw": AdamW,
    "bitsandbytes.optim.ademamix": ademamix.AdEMAMix,
    "lion_pytorch.lion_pytorch.Lion": Lion,
    **{f"{keller_jordan.MODULE}.{name}": Muon for name in keller_jordan.CLASSES},
    "pytorch_optimizer.optimizer.ademamix.AdEMAMix": ademamix.AdEMAMix,
    "schedulefree.adamw_schedulefree.AdamWScheduleFree": AdamWScheduleFree,
    "timm.optim.adamw.AdamWLegacy": AdamW,
    "timm.optim.lion.Lion": Lion,
    "transformers.optimization.Adafactor": transformers.Adafactor,
}


class Recipe(NamedTuple):
    """The class and the arguments from which a conversion builds its result, before the caller's options."""

    kind: Any
    settings: Group
    groups: list[Group]
    # The names of the options that the caller gave, which a later conversion has to take back.
    options: tuple[str, ...] = ()


def third_party_counterpart(kind: type) -> Any:
    """Return Adamite's class for a class of another package, or None if there is none."""
    for_module = None if kind.__name__.startswith("_") else THIRD_PARTY_COUNTERPARTS.get(kind.__module__)
    return THIRD_PARTY_COUNTERPARTS.get(f"{kind.__module__}.{kind.__qualname__}", for_module)


def read_recipe(original: torch.optim.Optimizer, kind: Any) -> Recipe:
    """Read the arguments with which Adamite's class `kind` computes what `original` does."""
    defaults, groups = original.defaults, original.param_groups
    accepted_keys = {*_torch.constructor_arguments(kind), *MODIFIERS, "maximize", "capturable"}
    if isinstance(original, Optimizer):  # `patch` has built it, so its `foreach` and `fused` are only hints.
        hints = dict.fromkeys(defaults.keys() & {"foreach", "fused"})
        defaults, groups = original._unsaved | defaults | hints, [group | hints for group in groups]
        accepted_keys |= arguments.OwnOptions.__optional_keys__
    elif type(original) not in TORCH_COUNTERPARTS:
        defaults, *groups = _third_party_groups(original, kind)
    elif kind is Muon:  # If its groups are from `muon_groups`, torch's class has ignored this key.
        groups = [{key: value for key, value in group.items() if key != LAYOUTS} for group in groups]
    settings = {key: value for key, value in defaults.items() if key in accepted_keys}
    if isinstance(settings.get("lr"), torch.Tensor):  # A scheduler may have written into it.
        initial_lrs = (group.get("initial_lr") for group in groups if group["lr"] is settings["lr"])
        settings["lr"] = next((lr for lr in initial_lrs if lr is not None), settings["lr"])
    return Recipe(kind, settings, groups)


def _third_party_groups(optimizer: Any, kind: Any) -> list[Group]:
    """Translate another package's defaults and groups, in that order, with the settings in its attributes."""
    groups = [optimizer.defaults, *optimizer.param_groups]
    # In those packages `foreach` chooses the quickest path. In Adamite it would choose a slow one.
    groups = [{key: value for key, value in group.items() if key != "foreach"} for group in groups]
    if bitsandbytes.is_its_optimizer(optimizer):
        bitsandbytes.prepare_to_convert(optimizer)
        return [bitsandbytes.as_torch_group(group, []) for group in groups] if kind is AdamW else groups
    if kind is Muon:
        return keller_jordan.as_our_groups(optimizer)
    if kind is ademamix.AdEMAMix:
        return [group | ademamix.renamed(group) | {"maximize": optimizer.maximize} for group in groups]
    if getattr(optimizer, "decoupled_wd", False):  # lion-pytorch then divides the decay by its first rate.
        return [group | {"weight_decay": group["weight_decay"] / groups[0]["lr"]} for group in groups]
    return groups
