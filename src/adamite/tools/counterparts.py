"""Which of Adamite's classes computes what another package's does. None of those packages is imported."""

from typing import Any

import torch

from adamite.maths.tracing.groups import Group
from adamite.optimizers import ademamix
from adamite.optimizers.adam import Adam, AdamW
from adamite.optimizers.lion import Lion
from adamite.optimizers.muon import Muon
from adamite.optimizers.nadam import NAdam
from adamite.optimizers.radam import RAdam
from adamite.optimizers.schedule_free import AdamWScheduleFree
from adamite.optimizers.sparse_adam import SparseAdam
from adamite.state import bitsandbytes

# Both go by exact type, because a subclass may compute something else.
NAMESAKES: dict[type, Any] = {
    getattr(torch.optim, ours.__name__): ours for ours in (Adam, AdamW, NAdam, RAdam, SparseAdam, Muon)
}
# By the class's path or, if it goes for all of a module's classes, by the module.
_OF_OTHER_PACKAGES: dict[str, Any] = {
    "bitsandbytes.optim.adam": AdamW,  # Its Adam has decoupled weight decay too.
    "bitsandbytes.optim.adamw": AdamW,
    "bitsandbytes.optim.ademamix": ademamix.AdEMAMix,
    "lion_pytorch.lion_pytorch.Lion": Lion,
    "pytorch_optimizer.optimizer.ademamix.AdEMAMix": ademamix.AdEMAMix,
    "schedulefree.adamw_schedulefree.AdamWScheduleFree": AdamWScheduleFree,
    "timm.optim.adamw.AdamWLegacy": AdamW,
    "timm.optim.lion.Lion": Lion,
}


def of_another_package(kind: type) -> Any:
    """Adamite's class, or None."""
    path = f"{kind.__module__}.{kind.__qualname__}"
    return _OF_OTHER_PACKAGES.get(path, _OF_OTHER_PACKAGES.get(kind.__module__))


def settings_of(optimizer: Any) -> list[Group]:
    """Its defaults and then its groups, in Adamite's terms and with what it keeps in attributes."""
    kind, groups = of_another_package(type(optimizer)), [optimizer.defaults, *optimizer.param_groups]
    # There, `foreach` chooses the quickest path. Here it would choose a slow one.
    groups = [{key: value for key, value in group.items() if key != "foreach"} for group in groups]
    if type(optimizer).__module__.startswith("bitsandbytes."):
        bitsandbytes.prepare_to_convert(optimizer)
        return [bitsandbytes.as_torch_group(group, []) for group in groups] if kind is AdamW else groups
    if kind is ademamix.AdEMAMix:
        return [group | ademamix.renamed(group) | {"maximize": optimizer.maximize} for group in groups]
    if getattr(optimizer, "decoupled_wd", False):  # lion-pytorch then divides the decay by its first rate.
        return [group | {"weight_decay": group["weight_decay"] / groups[0]["lr"]} for group in groups]
    return groups
