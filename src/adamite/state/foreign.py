"""Refuses a checkpoint that a similar algorithm saved, and warns if a load changes the kind of weight decay.

Adam's relatives keep state with the same keys and shapes, so their files would load without an error. Mostly
it is the keys of their groups that tell them apart.
"""

from collections.abc import Mapping, Set
from typing import Any

from adamite.maths.adam import MU_PRODUCT
from adamite.maths.tracing.groups import Group
from adamite.state import legacy

# Each of torch's capturable groups has at least one of these keys, and timm's NAdamW has none.
_NOT_IN_NADAMW = "amsgrad", "differentiable", "fused", "decoupled_weight_decay", "momentum_decay"
# The flags with which pytorch-optimizer's classes compute another update than ours.
_UNIMPLEMENTED_FLAGS = "fixed_decay", "cautious", "stable_adamw", "use_gc", "adanorm"


def check_group(saved: Group, live: Group, keys: tuple[str, ...], name: str) -> None:
    """Raise ValueError if another relative of Adam saved this group. Class `name` has these `keys`."""
    extra_keys = saved.keys() & {"amsgrad", "weight_decay", "momentum_decay", "foreach", "fused"} - set(keys)
    if saved.keys() >= set(keys) and extra_keys in ({"amsgrad"}, {"weight_decay"}):
        # Another algorithm's group would have several extra keys, so a user or a schedule added this one.
        return
    unknown_keys = saved.keys() - live.keys()
    if timm_class := _recognise_timm_class(saved, unknown_keys):
        saved_by = f"timm's {timm_class}"
    elif "amsgrad" in unknown_keys:
        saved_by = "Adam or AdamW"
    elif "momentum_decay" not in keys and unknown_keys & {"momentum_decay", "schedule_decay"}:
        saved_by = "NAdam"
    elif "legacy_quirks" in unknown_keys:
        saved_by = "Caffe2's AdamOptimizer"
    elif "weight_decay" in unknown_keys and "betas" in saved:
        saved_by = "an optimizer with weight decay"
    elif (
        "amsgrad" in keys
        and not saved.keys() & {"amsgrad", "fused"}
        and ("decoupled_weight_decay" in saved or legacy.is_original_radam(saved))
    ):
        saved_by = "RAdam"
    else:
        return
    raise ValueError(f"it was saved by {saved_by}, not by {name}")


def _recognise_timm_class(saved: Group, unknown_keys: Set[str]) -> str | None:
    """Name the optimizer of timm's that saved this group, if it has Adam's state but another update."""
    if unknown_keys >= {"delta", "wd_ratio"}:
        return "AdamP"
    if "clip_exp" in unknown_keys:
        return "Adopt"
    if "mars_type" in unknown_keys:
        return "Mars"
    if saved.keys() >= {"capturable", "maximize"} and saved.keys().isdisjoint(_NOT_IN_NADAMW):
        return "NAdamW"
    return None


def refuse_other_maths(saved: Group, name: str) -> None:
    """Raise ValueError if the group was trained with a flag that class `name` does not implement."""
    for key in _UNIMPLEMENTED_FLAGS:
        if legacy.as_flag(saved.get(key)):
            raise ValueError(f"it was trained with {key}=True, which {name} does not implement")


def check_state(state: Mapping[str, Any], needed_keys: Set[str], name: str) -> None:
    """Raise ValueError if a parameter's state has an entry that marks it as another algorithm's."""
    if MU_PRODUCT.key in state and MU_PRODUCT.key not in needed_keys:
        raise ValueError(f"it has NAdam's {MU_PRODUCT.key!r}, which {name} does not use")
    if "exp_avg_lr_1" in state and "exp_avg_lr_1" not in needed_keys:  # Its groups look like Adam's.
        raise ValueError(f"it was saved by timm's LaProp, not by {name}")


def weight_decay_warnings(index: int, saved: Group, loaded: Group, live: Group) -> list[str]:
    """Return a warning if the loaded group's kind of decay differs from the saved or the live group's."""
    decoupled = loaded.get("decoupled_weight_decay")
    earlier = {live.get("decoupled_weight_decay"), saved.get("decoupled_weight_decay")}
    if not loaded.get("weight_decay") or decoupled is None or (not decoupled) not in earlier:
        return []
    old, new = ("L2", "decoupled") if decoupled else ("decoupled", "L2")
    return [
        f"loading changes the weight decay of parameter group {index} from {old} to {new} "
        f"(decoupled_weight_decay={decoupled}): the checkpoint and the optimizer disagree"
    ]
