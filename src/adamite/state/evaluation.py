"""Putting a schedule-free optimizer's average x into the parameters, and the trained weights y back.

Neither follows exactly from the other, so y is kept in the state. How often a run is evaluated, or whether it
is saved and resumed meanwhile, then makes no difference to it.
"""

from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import shards
from adamite.kernels import offload
from adamite.kernels.batch import Options, State
from adamite.maths.coefficients import Scalar
from adamite.maths.formats.master_bits import master_in
from adamite.state import masters

# Keys of the state in eval mode. A scheduler may change β₁ before it ends.
TRAINED, BETA = "y", "beta1_of_y"

# Each parameter's state, options and β₁.
Members: TypeAlias = Mapping[Tensor, tuple[State, Options, Scalar]]


# Lightning validates in inference mode, and a copy made in it could not be used afterwards.
@torch.inference_mode(False)
@torch.no_grad()
def enter(members: Members) -> None:
    _prepare(members)
    # All are copied before any is written, since parameters may share memory.
    copies = {param: _held(param, state, options).clone() for param, (state, options, _) in members.items()}
    for param, (state, options, beta1) in members.items():
        state[TRAINED], state[BETA] = copies[param], float(beta1)
        _assign(param, state, options, _towards_z(copies[param], state, 1 - 1 / state[BETA]))


@torch.no_grad()
def leave(members: Members) -> None:
    _prepare(members)
    for param, (state, options, beta1) in members.items():
        x, beta1 = _held(param, state, options), state.pop(BETA, beta1)
        y = _towards_z(x, state, 1 - beta1)
        if (kept := state.pop(TRAINED, None)) is not None and kept.shape == x.shape:
            # A weight that is no longer the average has been loaded or edited, and that must not be undone.
            kept = (
                kept.to(x.device)
                if shards.is_distributed(kept)
                else shards.distribute_like(x, kept.to(x.device))
            )
            # The weight may have gained or lost its master since then.
            narrower = min(x.dtype, kept.dtype, key=lambda dtype: dtype.itemsize)
            is_average = _towards_z(kept, state, 1 - 1 / beta1).to(narrower) == x
            y = torch.where(is_average, kept.to(y.dtype), y)
        _assign(param, state, options, y)


def _held(param: Tensor, state: State, options: Options) -> Tensor:
    """The weight, in no wider a dtype than it needs."""
    return masters.read(param, state, options) if master_in(state, param, options.state) else param.detach()


def _towards_z(weight: Tensor, state: State, share: Scalar) -> Tensor:
    """Each operator rounds once, so the result has the same bits on any device and in any layout."""
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    return state["z"].to(wide.device, wide.dtype).sub(wide).mul_(float(share)).add_(wide)  # type: ignore[no-any-return]


def _assign(param: Tensor, state: State, options: Options, weight: Tensor) -> None:
    slot = master_in(state, param, options.state)
    if slot is not None and masters.is_narrow(param):
        masters.write(param, state, slot, weight)
        return
    param.copy_(weight)
    if slot is not None:  # The parameter has been widened, and now has all the bits itself.
        del state[slot.key]


def _prepare(members: Members) -> None:
    offload.wait_for(value for state, *_ in members.values() for value in state.values())
    torch.clear_autocast_cache()
    # FSDP2 keeps whole copies of a module's weights after a forward pass that has no backward.
    if any(map(shards.is_distributed, members)):
        for module in _torch.fully_sharded_modules():
            module.reshard()
