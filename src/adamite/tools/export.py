"""A checkpoint for plain torch.optim, which knows none of Adamite's options."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adamite.engine import shards
from adamite.engine.listing import describe
from adamite.kernels.batch import Options, State
from adamite.maths.formats.slots import SLOTS, StateOptions
from adamite.maths.modifiers import MODIFIERS, PEAK_LR
from adamite.maths.tracing.groups import CHECKED_KEYS, Group
from adamite.optimizers import arguments
from adamite.optimizers.base import unwrapped
from adamite.state import packed_moments, saved_state
from adamite.state.group_metadata import EMA_STEPS

_TORCH_CLASSES = torch.optim.Adam, torch.optim.NAdam, torch.optim.RAdam, torch.optim.SparseAdam


def torch_state_dict(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A state dict from which the optimizer's namesake in `torch.optim` continues, whatever options are on.

    Packed moments come as float32, and a row-wise second moment is repeated along its row. Adamite's own
    options and the extra bits of master weights are left out. The result is a copy on the CPU, apart from
    DTensors, which stay where they are.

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
    ours = unwrapped(optimizer, "torch_state_dict")
    kind, states = ours._group_kind, {}
    if not (
        isinstance(ours, torch.optim.Muon) or (isinstance(ours, _TORCH_CLASSES) and kind.rule.traits.moments)
    ):
        raise TypeError(f"torch_state_dict() cannot serve {type(ours).__name__}, which torch.optim lacks")
    if any(ours._kind_of_group(group) is not kind for group in ours.param_groups):
        raise ValueError(
            "torch_state_dict() cannot serve a group with use_muon=False, which torch's Muon lacks"
        )
    if isinstance(ours, torch.optim.Muon):
        _refuse_what_torchs_muon_ignores(ours.param_groups)
    saved = ours.state_dict()
    members = [
        (param, ours._options_for_group(group)) for group in ours.param_groups for param in group["params"]
    ]
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    for position, (key, (param, options)) in enumerate(zip(keys, members)):
        try:
            if key in saved["state"]:
                states[key] = _state(param, saved["state"][key], options)
        except ValueError as error:
            name = describe(ours.param_groups, position)
            raise ValueError(f"cannot export the state of {name}: {error}") from None
    states |= {key: copy.deepcopy(value) for key, value in saved["state"].items() if key not in states}
    groups = [_group(group, live["params"]) for group, live in zip(saved["param_groups"], ours.param_groups)]
    return saved | {"state": states, "param_groups": groups}


def _state(param: Tensor, state: State, options: Options) -> State:
    on_cpu = {key: _copied(x) for key, x in state.items() if not (key in SLOTS and SLOTS[key].is_disposable)}
    exported = packed_moments.converted(param, on_cpu, Options(options.rule, StateOptions()))
    for key, value in exported.items():
        if (
            key in options.rule.known_slots
            and not options.rule.known_slots[key].is_counter
            and value.dim() < param.dim()
        ):
            # torch's fused operator takes it for granted that all state has the parameter's strides.
            whole = torch.empty_like(param, dtype=value.dtype, device=value.device)
            exported[key] = whole.copy_(value.view(-1, *[1] * (param.dim() - 1)))
    return exported


def _copied(value: Any) -> Any:
    return saved_state.copy_value(value, None if shards.is_distributed(value) else torch.device("cpu"))


def _refuse_what_torchs_muon_ignores(groups: Sequence[Group]) -> None:
    for group in groups:
        if group.get("maximize"):
            raise ValueError("torch_state_dict() cannot serve maximize=True, which torch's Muon would ignore")
        if group["adjust_lr_fn"] == "spectral_unclamped" and torch.__version__ < "2.14":
            raise ValueError("torch_state_dict() needs torch 2.14 for adjust_lr_fn='spectral_unclamped'")


def _group(saved: Group, params: Sequence[Tensor]) -> Group:
    """A group for torch.optim.

    torch obeys the file's `fused` and `capturable`, so a choice that it cannot follow for these parameters is
    switched off.
    """
    ours = *arguments.SAVED_WHILE_SET, *MODIFIERS, PEAK_LR, EMA_STEPS
    group = {key: _copied(value) for key, value in saved.items() if key not in ours}
    if group.get("capturable") and any(param.is_cpu for param in params):
        group["capturable"] = False
    if group.get("fused") and any(param.is_complex() for param in params):
        group["fused"] = None
    # Which settings torch accepts as tensors depends on its path and its release. Floats it always takes.
    group |= {
        key: float(group[key]) for key in CHECKED_KEYS - {"betas"} if isinstance(group.get(key), Tensor)
    }
    return group | {"betas": tuple(map(float, group["betas"]))} if "betas" in group else group
