"""Lets SGD update a parameter that is itself a sparse tensor, as torch's SGD can.

No kernel takes such a parameter, since an update may change which elements it stores. So torch's own function
updates it, and Adamite's options, which that function would ignore, are refused.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim.sgd import sgd

from adamite.engine.listing import describe, listings
from adamite.maths.modifiers import CAUTION
from adamite.maths.tracing.groups import CHECKED_KEYS, checked_number
from adamite.optimizers import arguments
from adamite.optimizers.base import Optimizer

_SETTINGS = "lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize"
_OPTIONS = *arguments.OwnOptions.__annotations__, CAUTION


@contextmanager
def updated_by_torch(optimizer: Optimizer) -> Iterator[None]:
    """Hide the gradients of sparse parameters from the step inside the block, and apply them after it."""
    groups, hidden = optimizer.param_groups, []
    for position, _, group, param, _ in listings(groups, optimizer.state):
        if param.layout != torch.strided and param.grad is not None:
            given = optimizer._unsaved | group
            # With `fused=True`, GradScaler leaves the unscaling to the step.
            for key in (*_OPTIONS, "fused"):
                if given.get(key):
                    raise RuntimeError(f"{describe(groups, position)}: it is sparse, so it cannot take {key}")
            for key in CHECKED_KEYS & {*_SETTINGS}:
                checked_number(key, group[key])
            hidden.append((group, param, param.grad))
    try:
        for _, param, _ in hidden:
            param.grad = None
        yield
    finally:
        for _, param, grad in hidden:
            param.grad = grad
    for group, param, grad in hidden:
        buffers = [optimizer.state.get(param, {}).get("momentum_buffer")]
        with torch.set_grad_enabled(group["differentiable"]):
            sgd([param], [grad], buffers, foreach=False, **{key: group[key] for key in _SETTINGS})
        if buffers[0] is not None:
            optimizer.state[param]["momentum_buffer"] = buffers[0]
