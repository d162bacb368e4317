"""Reads and writes a 16-bit weight together with its master, which holds the weight's extra bits.

This is for code outside a step, such as exports. The kernels use `maths/formats/storage.py` directly.
"""

from typing import Any

import torch
from torch import Tensor

from adamite.engine import shards
from adamite.kernels import offload
from adamite.kernels.batch import Options, State
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import rounding, storage
from adamite.maths.formats.dtypes import SIXTEEN_BIT
from adamite.maths.formats.master_bits import master_in
from adamite.maths.formats.slots import MASTER_COPY, MASTER_REMAINDER, PARAM, Slot
from adamite.maths.formats.storage import Formats

# The dtype of the parameter that each kind of master is made for.
_NARROW_DTYPES = {MASTER_REMAINDER.key: torch.bfloat16, MASTER_COPY.key: torch.float16}


def is_narrow(param: Tensor) -> bool:
    return param.dtype in SIXTEEN_BIT


def read(param: Tensor, state: State, options: Options) -> Tensor:
    """Return the weight at the precision that it is trained in.

    That is a new tensor if the parameter has 16 bits or a master, and otherwise the detached parameter.
    """
    weight, slot = param.detach(), master_in(state, param, options.state)
    if slot is None:
        return weight.float() if is_narrow(param) else weight
    offload.wait_for([state[slot.key]])
    current, master = shards.local(weight), shards.local(state[slot.key].to(param.device))
    narrow = current.to(_NARROW_DTYPES[slot.key])
    values = storage.load_weight(TENSOR_OPS, {PARAM: narrow, slot.key: master}, torch.float32)
    if not is_narrow(param):
        # The parameter has been cast to a wider dtype. An element that no longer fits into 16 bits was
        # written after that, so the master does not apply to it.
        values = torch.where(narrow == current, values, current)
    wide = torch.empty_like(weight, dtype=values.dtype)
    shards.local(wide).copy_(values)
    return wide


@torch.no_grad()
def write(param: Tensor, state: State, slot: Slot, weight: Tensor) -> None:
    """Store a weight in `param` and in its master `slot`, in place and as a step would.

    The caller has to wait for offloaded state first.
    """
    master = state[slot.key]
    formats = Formats(param.dtype, param.dtype, ((slot.key, master.dtype),))
    targets = {PARAM: shards.local(param), slot.key: shards.local(master)}
    # Storing only a weight needs no scalars and no random bits.
    unused: Any = None
    new_values = {PARAM: shards.local(weight).to(param.device, torch.float32)}
    for key, values in storage.store(TENSOR_OPS, formats, unused, targets, new_values, unused).items():
        targets[key].copy_(values)


@torch.no_grad()
def rounded_for_another_optimizer(param: Tensor, weight: Tensor) -> Tensor:
    """Round `weight` to bfloat16 for a parameter whose master, if it has one, is in another optimizer.

    A cast rounds ties to even, but a master remainder needs them rounded away from zero. So an element of
    `param` that already is `weight` rounded in that way keeps its value.
    """
    rounded, current = weight.to(param.device, param.dtype, copy=True), shards.local(param)
    ties_away = rounding.to_bfloat16(
        TENSOR_OPS, shards.local(weight).to(current.device).float(), rounding.TIES_AWAY
    )
    shards.local(rounded).copy_(torch.where(ties_away == current, current, shards.local(rounded)))
    return rounded
