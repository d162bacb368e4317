"""Swaps the weights for the schedule-free optimizer's `eval()` and `train()`.

In train mode a parameter holds y = β₁·x + (1 − β₁)·z, where z is in the state. In eval mode it holds the
average x. Rounding keeps either from following exactly from the other, so eval mode keeps a copy of y in the
state. It then makes no difference to a run how often it is evaluated, or whether it is resumed in eval mode.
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

# The state has these keys in eval mode. β₁ is kept too, because a scheduler may change it before `train()`.
_SAVED_Y, _SAVED_BETA1 = "y", "beta1_of_y"

# Maps each parameter to its state, its options and its β₁.
ParamsToSwap: TypeAlias = Mapping[Tensor, tuple[State, Options, Scalar]]


# Lightning validates in inference mode, and a copy made in it could not be used afterwards.
@torch.inference_mode(False)
@torch.no_grad()
def enter(params: ParamsToSwap) -> None:
    """Enter eval mode: save each y in the state, and write the average x into the parameter."""
    _prepare_to_swap(params)
    # All are copied before any is written, since parameters may share memory.
    copies = {
        param: _read_weight(param, state, options).clone() for param, (state, options, _) in params.items()
    }
    for param, (state, options, beta1) in params.items():
        state[_SAVED_Y], state[_SAVED_BETA1] = copies[param], float(beta1)
        _write_weight(param, state, options, _lerp_to_z(copies[param], state, 1 - 1 / state[_SAVED_BETA1]))


@torch.no_grad()
def leave(params: ParamsToSwap) -> None:
    """Leave eval mode: restore the saved y, or compute y from any weight that has changed meanwhile."""
    _prepare_to_swap(params)
    for param, (state, options, beta1) in params.items():
        x, beta1 = _read_weight(param, state, options), state.pop(_SAVED_BETA1, beta1)
        y = _lerp_to_z(x, state, 1 - beta1)
        if (saved_y := state.pop(_SAVED_Y, None)) is not None and saved_y.shape == x.shape:
            saved_y = saved_y.to(x.device)
            if not shards.is_distributed(saved_y):
                saved_y = shards.distribute_like(x, saved_y)
            # The weight may have gained or lost its master since `enter`.
            narrower = min(x.dtype, saved_y.dtype, key=lambda dtype: dtype.itemsize)
            # An element that is no longer the average has been loaded or edited, which must not be undone.
            is_average = _lerp_to_z(saved_y, state, 1 - 1 / beta1).to(narrower) == x
            y = torch.where(is_average, saved_y.to(y.dtype), y)
        _write_weight(param, state, options, y)


def _read_weight(param: Tensor, state: State, options: Options) -> Tensor:
    """Return the weight with its master's extra bits, or in its own dtype if it has no master."""
    return masters.read(param, state, options) if master_in(state, param, options.state) else param.detach()


def _lerp_to_z(weight: Tensor, state: State, share: Scalar) -> Tensor:
    """Compute weight + share·(z − weight), in float32 at least.

    These operators each round once, so the result has the same bits on any device and in any layout.
    """
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    return state["z"].to(wide.device, wide.dtype).sub(wide).mul_(float(share)).add_(wide)  # type: ignore[no-any-return]


def _write_weight(param: Tensor, state: State, options: Options, weight: Tensor) -> None:
    slot = master_in(state, param, options.state)
    if slot is not None and masters.is_narrow(param):
        masters.write(param, state, slot, weight)
        return
    param.copy_(weight)
    if slot is not None:  # The parameter has been widened, and now has all the bits itself.
        del state[slot.key]


def _prepare_to_swap(params: ParamsToSwap) -> None:
    """Wait for offloaded state, and discard the copies of the weights that autocast and FSDP2 cache."""
    offload.wait_for(value for state, *_ in params.values() for value in state.values())
    torch.clear_autocast_cache()
    # FSDP2 keeps unsharded copies of a module's weights after a forward pass that has no backward.
    if any(map(shards.is_distributed, params)):
        for module in _torch.fully_sharded_modules():
            module.reshard()
