"""Telling the checkpoints of Adam's relatives apart. Their state looks alike, but not their groups."""

from collections.abc import Iterator, Mapping, Set
from typing import Any

from adamite.maths.adam import MU_PRODUCT
from adamite.maths.tracing.groups import Group
from adamite.state import legacy

_NOT_IN_NADAMW = "amsgrad", "differentiable", "fused", "decoupled_weight_decay", "momentum_decay"
# Switches of pytorch-optimizer's classes that make them compute something else.
_OTHER_MATHS = "fixed_decay", "cautious", "stable_adamw", "use_gc", "adanorm"


def _timms_other_algorithm(saved: Group, foreign: Set[str]) -> str | None:
    """These have Adam's state, and compute something else. The live group lacks the `foreign` keys."""
    if foreign >= {"delta", "wd_ratio"}:
        return "AdamP"
    if "clip_exp" in foreign:
        return "Adopt"
    if "mars_type" in foreign:
        return "Mars"
    # No release of torch has had capturable groups that lack all of these.
    if saved.keys() >= {"capturable", "maximize"} and saved.keys().isdisjoint(_NOT_IN_NADAMW):
        return "NAdamW"
    return None


def check_group(saved: Group, live: Group, keys: tuple[str, ...], name: str) -> None:
    foreign = saved.keys() & {"amsgrad", "weight_decay", "momentum_decay", "foreach", "fused"} - set(keys)
    if saved.keys() >= set(keys) and foreign in ({"amsgrad"}, {"weight_decay"}):
        # Another algorithm's group would have more foreign keys than one, so a user or a schedule added this
        # one.
        return
    theirs = saved.keys() - live.keys()
    if timms := _timms_other_algorithm(saved, theirs):
        owner = f"timm's {timms}"
    elif "amsgrad" in theirs:
        owner = "Adam or AdamW"
    elif "momentum_decay" not in keys and theirs & {"momentum_decay", "schedule_decay"}:
        owner = "NAdam"
    elif "legacy_quirks" in theirs:
        owner = "Caffe2's AdamOptimizer"
    elif "weight_decay" in theirs and "betas" in saved:
        owner = "an optimizer with weight decay"
    elif (
        "amsgrad" in keys
        and not saved.keys() & {"amsgrad", "fused"}
        and ("decoupled_weight_decay" in saved or legacy.is_original_radam(saved))
    ):
        owner = "RAdam"
    else:
        return
    raise ValueError(f"it was saved by {owner}, not by {name}")


def refuse_other_maths(saved: Group, name: str) -> None:
    for key in _OTHER_MATHS:
        if legacy.as_flag(saved.get(key)):
            raise ValueError(f"it was trained with {key}=True, which {name} does not implement")


def check_state(state: Mapping[str, Any], wanted: Set[str], name: str) -> None:
    if MU_PRODUCT.key in state and MU_PRODUCT.key not in wanted:
        raise ValueError(f"it has NAdam's {MU_PRODUCT.key!r}, which {name} does not use")
    if "exp_avg_lr_1" in state and "exp_avg_lr_1" not in wanted:  # Its groups do not give it away.
        raise ValueError(f"it was saved by timm's LaProp, not by {name}")


def changes(index: int, saved: Group, loaded: Group, live: Group) -> Iterator[str]:
    """Warnings for a group that will not go on as it was saved, or as it was built."""
    decoupled = loaded.get("decoupled_weight_decay")
    kinds = {live.get("decoupled_weight_decay"), saved.get("decoupled_weight_decay")}
    if loaded.get("weight_decay") and decoupled is not None and (not decoupled) in kinds:
        old, new = ("L2", "decoupled") if decoupled else ("decoupled", "L2")
        yield (
            f"loading changes the weight decay of parameter group {index} from {old} to {new} "
            f"(decoupled_weight_decay={decoupled}): the checkpoint and the optimizer disagree"
        )
