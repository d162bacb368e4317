"""Reading and writing a weight together with its master's extra bits, outside a step."""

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

NARROW_DTYPES = {MASTER_REMAINDER.key: torch.bfloat16, MASTER_COPY.key: torch.float16}


def is_narrow(param: Tensor) -> bool:
    return param.dtype in SIXTEEN_BIT


def read(param: Tensor, state: State, options: Options) -> Tensor:
    """The weight at the precision that it is trained in. It is a new tensor if that is not `param`'s."""
    weight, slot = param.detach(), master_in(state, param, options.state)
    if slot is None:
        return weight.float() if is_narrow(param) else weight
    offload.wait_for([state[slot.key]])
    now, extra = shards.local(weight), shards.local(state[slot.key].to(param.device))
    narrow = now.to(NARROW_DTYPES[slot.key])
    values = storage.load_weight(TENSOR_OPS, {PARAM: narrow, slot.key: extra}, torch.float32)
    if not is_narrow(param):  # An element that needs more than 16 bits was written after the widening.
        values = torch.where(narrow == now, values, now)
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
    # A weight by itself is stored without moments, scalars or random bits.
    unused: Any = None
    new = {PARAM: shards.local(weight).to(param.device, torch.float32)}
    for key, values in storage.store(TENSOR_OPS, formats, unused, targets, new, unused).items():
        targets[key].copy_(values)


@torch.no_grad()
def rounded_for_another_optimizer(param: Tensor, weight: Tensor) -> Tensor:
    """`weight` as bfloat16, but keeping each tie that `param` has rounded as a master's remainder needs."""
    rounded, now = weight.to(param.device, param.dtype, copy=True), shards.local(param)
    by_master = rounding.to_bfloat16(
        TENSOR_OPS, shards.local(weight).to(now.device).float(), rounding.TIES_AWAY
    )
    shards.local(rounded).copy_(torch.where(by_master == now, now, shards.local(rounded)))
    return rounded
