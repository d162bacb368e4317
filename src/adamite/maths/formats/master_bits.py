"""Master weights: the extra bits that give a 16-bit weight the precision of float32.

A bfloat16 weight is the upper half of a float32, so its master is only the lower half, the remainder. A
float16 weight has a full float32 copy, which `storage` loads and stores without an encoding.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from adamite.maths.elementwise import Elementwise, Value
from adamite.maths.formats.slots import MASTER_COPY, MASTER_REMAINDER, Slot, StateOptions


def remainder(xp: Elementwise, weight: Value) -> Value:
    """Return the int16 that restores a float32 weight after `rounding.TIES_AWAY` has rounded it to bfloat16.

    Ties have to go away from zero, because a remainder can be −2¹⁵ but not +2¹⁵.
    """
    return xp.cast(xp.bitcast(weight, torch.int32), torch.int16)


def join(xp: Elementwise, weight: Value, remainder: Value) -> Value:
    """Restore the float32 weight from a bfloat16 weight and its remainder.

    The remainder is stale if a user has overwritten the weight. That is harmless for most weights, because
    the sum rounds back to them. For a zero or an infinity it may not, so there the remainder is dropped.
    """
    wide = xp.cast(weight, torch.float32)
    joined = xp.bitcast(xp.bitcast(wide, torch.int32) + xp.cast(remainder, torch.int32), torch.float32)
    return xp.where((joined == joined) & (wide != 0.0), joined, wide)


def master_in(state: Mapping[str, Any], param: Tensor, options: StateOptions) -> Slot | None:
    """Find the slot of the master in `state` whose bits belong to the weight."""
    for slot in (MASTER_REMAINDER, MASTER_COPY):
        if slot.key in state and (slot.is_present(param.dtype, options) or is_left_over_master(slot, param)):
            value = state[slot.key]
            if is_intact_master(slot, value, param, options) and not slot.problem(value, param, options):
                return slot
    return None


def is_left_over_master(slot: Slot, param: Tensor) -> bool:
    """Tell whether this is the master of a parameter that has since been widened, as by `model.float()`."""
    return slot.is_master and param.dtype in (torch.float32, torch.float64)


def is_intact_master(slot: Slot, value: Any, param: Tensor, options: StateOptions) -> bool:
    """Tell whether a master is usable. torch's loader destroys one by casting it to the weight's dtype."""
    return isinstance(value, Tensor) and value.dtype == slot.dtype(param.dtype, options)
