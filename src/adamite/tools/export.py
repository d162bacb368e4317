"""`torch_state_dict`, which writes a checkpoint for torch.optim, without any of Adamite's formats."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adamite.engine import shards
from adamite.engine.listing import describe, listings
from adamite.kernels.batch import Options, State
from adamite.maths.formats.slots import SLOTS, StateOptions
from adamite.maths.modifiers import MODIFIERS, PEAK_LR
from adamite.maths.tracing.groups import CHECKED_KEYS, Group
from adamite.maths.tracing.purity import is_built_in
from adamite.optimizers import arguments
from adamite.optimizers.base import Optimizer, unwrapped
from adamite.optimizers.muon_layouts import LAYOUTS
from adamite.state import packed_moments, saved_state
from adamite.state.group_metadata import EMA_STEPS
from adamite.tools.counterparts import TORCH_COUNTERPARTS


def torch_state_dict(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Return a state dict from which the `torch.optim` class of the same name can go on training.

    This works whatever options are on. Packed moments come as float32, and a row-wise second moment is
    repeated along its row. Adamite's own options and the extra bits of master weights are left out. The
    result is a copy on the CPU, apart from DTensors, which stay where they are.

    Args:
        optimizer: One of Adamite's, by itself or as Accelerate or Lightning wrap it.

    Examples:
        >>> import adamite
        >>> weight = torch.ones(8, requires_grad=True)
        >>> weight.sum().backward()
        >>> optimizer = adamite.AdamW([weight], state_dtype="packed")
        >>> optimizer.step()
        >>> torch.optim.AdamW([weight]).load_state_dict(torch_state_dict(optimizer))
    """
    inner = unwrapped(optimizer, "torch_state_dict")
    _check_torch_has_algorithm(inner)
    saved, states = inner.state_dict(), {}
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    for key, (position, _, group, param, _) in zip(keys, listings(inner.param_groups, inner.state)):
        options = inner._options_for_group(group)
        try:
            if key in saved["state"]:
                states[key] = _export_state(param, saved["state"][key], options)
        except ValueError as error:
            name = describe(inner.param_groups, position)
            raise ValueError(f"Cannot export the state of {name}: {error}") from None
    states |= {key: copy.deepcopy(value) for key, value in saved["state"].items() if key not in states}
    groups = [
        _export_group(group, live["params"]) for group, live in zip(saved["param_groups"], inner.param_groups)
    ]
    return saved | {"state": states, "param_groups": groups}


def _export_state(param: Tensor, state: State, options: Options) -> State:
    """Copy one parameter's state, with its moments unpacked and at the parameter's full shape."""
    on_cpu = {
        key: _copy_to_cpu(value)
        for key, value in state.items()
        if not (key in SLOTS and SLOTS[key].is_disposable)
    }
    exported = packed_moments.converted(param, on_cpu, Options(options.rule, StateOptions()))
    for key, value in exported.items():
        slot = options.rule.known_slots.get(key)
        if slot is not None and not slot.is_counter and value.dim() < param.dim():
            # torch's fused operator assumes that all state has the parameter's strides.
            expanded = torch.empty_like(param, dtype=value.dtype, device=value.device)
            exported[key] = expanded.copy_(value.view(-1, *[1] * (param.dim() - 1)))
    return exported


def _copy_to_cpu(value: Any) -> Any:
    """Copy a value to the CPU. A DTensor is copied on its own device."""
    return saved_state.copy_value(value, None if shards.is_distributed(value) else torch.device("cpu"))


def _check_torch_has_algorithm(optimizer: Optimizer) -> None:
    """Raise unless a class of torch.optim computes what `optimizer` does in every group."""
    kind, groups = optimizer._group_kind, optimizer.param_groups
    is_muon = isinstance(optimizer, torch.optim.Muon)
    has_own_rule = not (is_built_in(optimizer.update_rule) and is_built_in(optimizer.first_state))
    if not (is_muon or (isinstance(optimizer, (*TORCH_COUNTERPARTS,)) and not has_own_rule)):
        raise TypeError(f"Cannot export {type(optimizer).__name__}: torch.optim has no such optimizer")
    if any(optimizer._kind_of_group(group) is not kind for group in groups):
        raise ValueError("Cannot export a group with use_muon=False: torch's Muon has no such groups")
    for group in groups if is_muon else ():
        if group.get("maximize"):
            raise ValueError("Cannot export a group with maximize=True: torch's Muon would ignore it")
        if group.get(LAYOUTS) or any(param.dim() > 2 for param in group["params"]):
            raise ValueError("Cannot export convolutions, experts or layouts: torch's Muon has only matrices")
        if not isinstance(group["ns_coefficients"][0], float) or group["adjust_lr_fn"] == "last_two_sizes":
            raise ValueError("Cannot export these ns_coefficients or this adjust_lr_fn to torch's Muon")
        if group["adjust_lr_fn"] == "spectral_unclamped" and torch.__version__ < "2.14":
            raise ValueError("torch_state_dict() needs torch 2.14 for adjust_lr_fn='spectral_unclamped'")


def _export_group(saved: Group, params: Sequence[Tensor]) -> Group:
    """Copy a saved group without Adamite's keys, and with settings that torch accepts.

    torch obeys the file's `fused` and `capturable`, so a choice that it cannot follow for these parameters is
    switched off.
    """
    adamite_keys = *arguments.SAVED_WHILE_SET, *MODIFIERS, PEAK_LR, EMA_STEPS
    group = {key: _copy_to_cpu(value) for key, value in saved.items() if key not in adamite_keys}
    if group.get("capturable") and any(param.is_cpu for param in params):
        group["capturable"] = False
    if group.get("fused") and any(param.is_complex() for param in params):
        group["fused"] = None
    # Which settings torch accepts as tensors depends on its path and its release. Floats always work.
    group |= {
        key: float(group[key]) for key in CHECKED_KEYS - {"betas"} if isinstance(group.get(key), Tensor)
    }
    return group | {"betas": tuple(map(float, group["betas"]))} if "betas" in group else group
