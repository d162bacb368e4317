"""Reading the state of bitsandbytes' Adam, AdamW and AdEMAMix, without importing it.

Its `state1` and `state2` are the two moments. They are float32, or else bytes that index a table, `qmap`,
whose entries are scaled by one `absmax` for each block.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite.engine.listing import describe
from adamite.kernels.batch import Options, State
from adamite.maths.adam import EXP_AVG, EXP_AVG_SQ
from adamite.maths.formats import slots
from adamite.maths.formats.slots import PACKED_MOMENTS
from adamite.maths.tracing.groups import Group
from adamite.state import packed_moments

# Newer releases save the tensors one level down, under this key.
_NESTED = "__bnb_optimizer_quant_state__"
_TENSORS = {f"{name}{number}" for name in ("state", "qmap", "absmax") for number in (1, 2)}
# Before release 0.44 it was the larger one.
_BLOCK_SIZES = 256, 2048
_ADEMAMIX_SETTINGS = {"alpha", "t_alpha", "t_beta3"}
_OTHER_UPDATES = {
    "unorm_vec": "max_unorm, as LAMB is",
    "gnorm_vec": "percentile_clipping",
    "max1": "block_wise=False",
}
_NEUTRAL_SETTINGS = {"max_unorm": 0, "skip_zeros": False, "percentile_clipping": 100}


class _Codes(NamedTuple):
    codes: Tensor
    table: Tensor
    scales: Tensor
    block: int


def is_its_state(state: Any) -> bool:
    """Beside Adam's own moments, these keys are a user's."""
    has_its_keys = isinstance(state, Mapping) and ("state1" in state or _NESTED in state)
    return has_its_keys and state.keys().isdisjoint((EXP_AVG.key, PACKED_MOMENTS.key))


def as_torch_group(group: Group, states: list[Any]) -> Group:
    """`group` itself, unless it or the states of its parameters show that bitsandbytes saved it."""
    has_its_keys = group.keys() >= _ADEMAMIX_SETTINGS and "amsgrad" not in group
    if not (has_its_keys or any(map(is_its_state, states))):
        return group
    if group.get("alpha"):
        raise ValueError("it was saved by bitsandbytes' AdEMAMix, so load it into adamite.AdEMAMix")
    # Its Adam decays the weights as its AdamW does, and both ignore `amsgrad`.
    kept = {key: value for key, value in group.items() if key not in _ADEMAMIX_SETTINGS}
    return kept | {"amsgrad": False, "decoupled_weight_decay": True}


def _flattened(saved: Mapping[str, Any]) -> State:
    return {key: value for key, value in saved.items() if key != _NESTED} | dict(saved.get(_NESTED, {}))


def as_ademamix_state(saved: Any) -> Any:
    """`saved` itself, unless it is from bitsandbytes. There, `state1` is the fast and the slow average."""
    if not is_its_state(saved):
        return saved
    state = _flattened(saved)
    both, second = state.get("state1"), state.get("state2")
    if not (isinstance(both, Tensor) and isinstance(second, Tensor) and both.shape == (2, *second.shape)):
        raise ValueError("it was saved by another of bitsandbytes' optimizers than AdEMAMix")
    _refuse_unknown_order("state2", second)
    found = [*both, second]
    if "qmap1" in state:
        halves = [
            state | {"state1": x, "absmax1": scales}
            for x, scales in zip(both, state.get("absmax1", (None, None)))
        ]
        fast, slow = (_checked_codes(half, 1) for half in halves)
        sources = _with_scales_in_place(fast, slow, _checked_codes(state, 2))
        found = [_decoded_piece(*x, slice(0, second.numel() + x.block)).view(second.shape) for x in sources]
    rest = {key: value for key, value in state.items() if key not in _TENSORS}
    return rest | dict(zip((EXP_AVG.key, "exp_avg_slow", EXP_AVG_SQ.key), found))


def _with_scales_in_place(fast: _Codes, slow: _Codes, second: _Codes) -> list[_Codes]:
    """Give each average its scales, whichever device wrote the two rows of `absmax1`.

    The CPU code has a row for each. The GPU kernels start the slow one's at the flat index n // block, which
    is one place earlier unless the blocks are whole. A file may have been moved, so its device says nothing.
    """
    if slow.codes.numel() % slow.block == 0:
        return [fast, slow, second]
    # Only on a GPU do the second row's scales end before the last block that has had a gradient. A block that
    # has had none is filled with one code, and has no second moment.
    used = slow.scales.nonzero()
    end = int(used[-1]) + 1 if len(used) else 0
    codes = slow.codes[end * slow.block :][: slow.block]
    if not (second.scales[end : end + 1].any() or (codes != codes[:1]).any()):
        return [fast, slow, second]
    # Two blocks share one scale there, and the kernel's next step would use it for both. In a block that has
    # had no gradient, it would turn the filling into an average that is divided by ε alone.
    first, last = (fast.scales[-1:] * (second.scales[index] != 0) for index in (0, -1))
    return [
        fast._replace(scales=torch.cat([fast.scales[:-1], last])),
        slow._replace(scales=torch.cat([first, slow.scales[:-1]])),
        second,
    ]


def _refuse_unknown_order(key: str, moment: Tensor) -> None:
    if not moment.is_contiguous():
        raise ValueError(
            f"{key} is not contiguous, as for a channels_last weight. bitsandbytes then orders its "
            "elements in one way on a GPU and in another on a CPU, and the file does not say which"
        )


def split(saved: Mapping[str, Any], param: Tensor, options: Options) -> tuple[State, State]:
    """A parameter's state in Adamite's keys: what is still the file's, and what is newly decoded."""
    state = _flattened(saved)
    if "state2" not in state:
        raise ValueError("it has one moment, so neither bitsandbytes' Adam nor its AdamW saved it")
    if key := min(state.keys() & _OTHER_UPDATES.keys(), default=None):
        raise ValueError(
            f"bitsandbytes trained it with {_OTHER_UPDATES[key]}, which Adamite does not implement"
        )
    for key in ("state1", "state2"):
        EXP_AVG._replace(key=key).check(state.get(key), param, options.state)
        _refuse_unknown_order(key, state[key])
    rest = {key: value for key, value in state.items() if key not in _TENSORS}
    if "qmap1" not in state and state["state1"].is_floating_point() and state["state2"].is_floating_point():
        return rest | {EXP_AVG.key: state["state1"], EXP_AVG_SQ.key: state["state2"]}, {}
    return rest, _decoded(state, param, options)


def _decoded(state: State, param: Tensor, options: Options) -> State:
    """In pieces, and straight into the optimizer's format, so that no float32 copy of a moment exists."""
    sources = [_checked_codes(state, number) for number in (1, 2)]
    is_packed = slots.is_packed(param.dtype, options.state)
    made = {
        slot.key: torch.empty(param.shape, dtype=slot.dtype(param.dtype, options.state), device=param.device)
        for slot in ((PACKED_MOMENTS,) if is_packed else (EXP_AVG, EXP_AVG_SQ))
    }
    for start in range(0, param.numel(), packed_moments.PIECE_ELEMENTS):
        piece = slice(start, start + packed_moments.PIECE_ELEMENTS)
        values = [_decoded_piece(*source, piece) for source in sources]
        for target, value in zip(made.values(), packed_moments.pack(*values) if is_packed else values):
            target.view(-1)[piece].copy_(value)
    return made


def _decoded_piece(codes: Tensor, table: Tensor, scales: Tensor, block: int, piece: slice) -> Tensor:
    part = codes[piece].to(table.device, torch.int32)
    scales = scales[piece.start // block : piece.stop // block].repeat_interleave(block)
    return table[part].mul_(scales[: len(part)])


def _checked_codes(state: State, number: int) -> _Codes:
    codes, table, scales = (state.get(f"{name}{number}") for name in ("state", "qmap", "absmax"))
    assert codes is not None
    if codes.dtype != torch.uint8 or not isinstance(table, Tensor) or table.shape != (256,):
        raise ValueError(f"state{number} must be uint8 with 256 values in qmap{number}, or float32 with none")
    for block in _BLOCK_SIZES:
        if isinstance(scales, Tensor) and scales.shape == (math.ceil(codes.numel() / block),):
            return _Codes(codes.view(-1), table.to(scales.device, torch.float32), scales.float(), block)
    raise ValueError(f"absmax{number} must have one value for each 256 or 2048 elements of state{number}")


def prepare_to_convert(optimizer: Any) -> None:
    """Refuse the settings that its groups do not show, and wait until paged state can be read."""
    optimizer.check_overrides()
    groups = optimizer.param_groups
    members = [(number, i) for number, group in enumerate(groups) for i in range(len(group["params"]))]
    for position, (number, index) in enumerate(members):
        expected = _NEUTRAL_SETTINGS | {
            key: groups[number][key] for key in ("lr", "betas", "eps", "weight_decay")
        }
        for key, value in optimizer.get_config(number, index, groups[number]).items():
            if key in expected and value is not expected[key] and value != expected[key]:
                name = describe(groups, position)
                raise ValueError(f"from_torch() cannot keep bitsandbytes' {key}={value!r} for {name}")
    for device in {param.device for param in optimizer.state if optimizer.is_paged and not param.is_cpu}:
        torch.accelerator.synchronize(device)
