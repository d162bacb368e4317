"""Bringing back a checkpoint's average and extra bits, after Trainer has loaded only its weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from adamite.engine import shards
from adamite.integrations import callbacks
from adamite.maths.formats.slots import SLOTS
from adamite.state.distributed import gatherable

# The average and the extra bits, as the optimizer stores them.
_KEYS = [key for key, slot in SLOTS.items() if slot.is_disposable]


def gathered(optimizer: Optimizer) -> dict[str, Any]:
    """The part of the optimizer's state dict that `restore` needs. Every rank has to make this call."""
    parts = [
        {key: callbacks.whole(state[key]).to(state[key].dtype) for key in _KEYS if key in state}
        for state in map(gatherable, _states(optimizer))
    ]
    return {"state": dict(enumerate(parts))}


@torch.no_grad()
def restore(optimizer: Optimizer, file: Path | None) -> None:
    """What the file lacks is dropped, and so starts again from the weights."""
    saved = torch.load(file, map_location="cpu", mmap=True, weights_only=True)["state"] if file else {}
    for position, state in enumerate(_states(optimizer)):
        for key in state.keys() & _KEYS:
            value = saved.get(position, {}).get(key)
            if value is None or value.dtype != state[key].dtype:
                del state[key]
            else:
                state[key].copy_(shards.distribute_like(state[key], value))


def follow_new_parameters(optimizer: Optimizer, model: Module, names: Mapping[Tensor, str]) -> None:
    """PEFT replaces the parameters of a 16-bit adapter as it loads one. `names` are those of the old ones."""
    named = dict(model.named_parameters())
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = named.get(names.get(old, ""), old)
            if new is not old and old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)


def _states(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [optimizer.state.get(param, {}) for group in optimizer.param_groups for param in group["params"]]
