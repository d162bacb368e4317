"""Translates the checkpoints of bitsandbytes' Adam, AdamW and AdEMAMix, without importing that package.

Its `state1` and `state2` are the first and the second moment. They are either float32 or quantized to bytes.
Each byte indexes a codebook, `qmap`, and the value there is multiplied by its block's scale in `absmax`.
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
_NESTED_KEY = "__bnb_optimizer_quant_state__"
_TENSOR_KEYS = {f"{name}{number}" for name in ("state", "qmap", "absmax") for number in (1, 2)}
# Blocks had 2048 elements before release 0.44, and have had 256 since.
_BLOCK_SIZES = 256, 2048
_ADEMAMIX_SETTINGS = {"alpha", "t_alpha", "t_beta3"}
# The state keys that show an update which Adamite lacks, and the setting that causes each.
_OTHER_UPDATES = {
    "unorm_vec": "max_unorm, as LAMB is",
    "gnorm_vec": "percentile_clipping",
    "max1": "block_wise=False",
}
# The values at which these settings of bitsandbytes have no effect.
_NEUTRAL_SETTINGS = {"max_unorm": 0, "skip_zeros": False, "percentile_clipping": 100}


class _Quantized(NamedTuple):
    """A flattened 8-bit moment. Element i is `codebook[codes[i]] * scales[i // block_size]`."""

    codes: Tensor
    codebook: Tensor
    scales: Tensor
    block_size: int


def is_bitsandbytes_state(state: Any) -> bool:
    """Tell whether bitsandbytes saved a state. Beside Adam's own moments, its keys would be a user's."""
    has_its_keys = isinstance(state, Mapping) and ("state1" in state or _NESTED_KEY in state)
    return has_its_keys and state.keys().isdisjoint((EXP_AVG.key, PACKED_MOMENTS.key))


def as_torch_group(group: Group, states: list[Any]) -> Group:
    """Translate a group if its keys or its `states` show that bitsandbytes saved it. Otherwise return it."""
    has_its_keys = group.keys() >= _ADEMAMIX_SETTINGS and "amsgrad" not in group
    if not (has_its_keys or any(map(is_bitsandbytes_state, states))):
        return group
    if group.get("alpha"):
        raise ValueError("it was saved by bitsandbytes' AdEMAMix, so load it into adamite.AdEMAMix")
    # Its Adam decays the weights as its AdamW does, and both ignore `amsgrad`.
    settings = {key: value for key, value in group.items() if key not in _ADEMAMIX_SETTINGS}
    return settings | {"amsgrad": False, "decoupled_weight_decay": True}


def _flattened(saved: Mapping[str, Any]) -> State:
    return {key: value for key, value in saved.items() if key != _NESTED_KEY} | dict(
        saved.get(_NESTED_KEY, {})
    )


def as_ademamix_state(saved: Any) -> Any:
    """Translate a state of bitsandbytes' AdEMAMix, and return any other as it is.

    Its `state1` is the fast and the slow average of the gradient, stacked along the first dimension.
    """
    if not is_bitsandbytes_state(saved):
        return saved
    state = _flattened(saved)
    averages, second = state.get("state1"), state.get("state2")
    if not (
        isinstance(averages, Tensor) and isinstance(second, Tensor) and averages.shape == (2, *second.shape)
    ):
        raise ValueError("it was saved by another of bitsandbytes' optimizers than AdEMAMix")
    _refuse_unknown_order("state2", second)
    moments = [*averages, second]
    if "qmap1" in state:
        halves = [
            state | {"state1": average, "absmax1": scales}
            for average, scales in zip(averages, state.get("absmax1", (None, None)))
        ]
        fast, slow = (_read_quantized(half, 1) for half in halves)
        sources = _realign_scales(fast, slow, _read_quantized(state, 2))
        moments = [
            _decode_piece(source, slice(0, second.numel() + source.block_size)).view(second.shape)
            for source in sources
        ]
    rest = {key: value for key, value in state.items() if key not in _TENSOR_KEYS}
    return rest | dict(zip((EXP_AVG.key, "exp_avg_slow", EXP_AVG_SQ.key), moments))


def _realign_scales(fast: _Quantized, slow: _Quantized, second: _Quantized) -> list[_Quantized]:
    """Return the three moments with the right scale for each block, whichever device wrote `absmax1`.

    `absmax1` has two rows. The CPU code puts each average's scales into its own row. The GPU kernels start
    the slow average's at the flat index n // block_size, which is one place earlier unless n is a multiple of
    the block size. A file may have been moved since it was written, so its device does not tell which it was.
    """
    if slow.codes.numel() % slow.block_size == 0:
        return [fast, slow, second]
    # Only on a GPU do the second row's scales end before the last block that has had a gradient. A block that
    # has had none is filled with one code, and has no second moment.
    nonzero = slow.scales.nonzero()
    end = int(nonzero[-1]) + 1 if len(nonzero) else 0
    codes = slow.codes[end * slow.block_size :][: slow.block_size]
    if not (second.scales[end : end + 1].any() or (codes != codes[:1]).any()):
        return [fast, slow, second]
    # The fast average's last block and the slow one's first share a scale, which bitsandbytes' next step
    # would use for both. A block that has had no gradient gets a scale of zero instead. Otherwise its filler
    # code would turn into an average that the update divides by ε alone.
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


def as_adam_state(saved: Mapping[str, Any], param: Tensor, options: Options) -> tuple[State, State]:
    """Translate a state of bitsandbytes' Adam or AdamW to Adamite's keys.

    Returns:
        The entries that still hold the file's values, and those that hold newly decoded tensors.
    """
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
    rest = {key: value for key, value in state.items() if key not in _TENSOR_KEYS}
    if "qmap1" not in state and state["state1"].is_floating_point() and state["state2"].is_floating_point():
        return rest | {EXP_AVG.key: state["state1"], EXP_AVG_SQ.key: state["state2"]}, {}
    return rest, _decode_moments(state, param, options)


def _decode_moments(state: State, param: Tensor, options: Options) -> State:
    """Decode both moments piece by piece into the optimizer's format, so as to need no float32 copy."""
    sources = [_read_quantized(state, number) for number in (1, 2)]
    is_packed = slots.is_packed(param.dtype, options.state)
    decoded = {
        slot.key: torch.empty(param.shape, dtype=slot.dtype(param.dtype, options.state), device=param.device)
        for slot in ((PACKED_MOMENTS,) if is_packed else (EXP_AVG, EXP_AVG_SQ))
    }
    for start in range(0, param.numel(), packed_moments.PIECE_ELEMENTS):
        piece = slice(start, start + packed_moments.PIECE_ELEMENTS)
        values = [_decode_piece(source, piece) for source in sources]
        for target, value in zip(decoded.values(), packed_moments.pack(*values) if is_packed else values):
            target.view(-1)[piece].copy_(value)
    return decoded


def _decode_piece(moment: _Quantized, piece: slice) -> Tensor:
    """Decode a range of elements to float32. The range must start at a block's first element."""
    codes, size = moment.codes[piece].to(moment.codebook.device, torch.int32), moment.block_size
    scales = moment.scales[piece.start // size : piece.stop // size].repeat_interleave(size)
    return moment.codebook[codes].mul_(scales[: len(codes)])


def _read_quantized(state: State, number: int) -> _Quantized:
    """Check and collect the tensors of moment 1 or 2. The block size follows from the number of scales."""
    codes, codebook, scales = (state.get(f"{name}{number}") for name in ("state", "qmap", "absmax"))
    assert codes is not None
    if codes.dtype != torch.uint8 or not isinstance(codebook, Tensor) or codebook.shape != (256,):
        raise ValueError(f"state{number} must be uint8 with 256 values in qmap{number}, or float32 with none")
    for block_size in _BLOCK_SIZES:
        if isinstance(scales, Tensor) and scales.shape == (math.ceil(codes.numel() / block_size),):
            return _Quantized(
                codes.view(-1), codebook.to(scales.device, torch.float32), scales.float(), block_size
            )
    raise ValueError(f"absmax{number} must have one value for each 256 or 2048 elements of state{number}")


def is_its_optimizer(optimizer: object) -> bool:
    return any(base.__module__.startswith("bitsandbytes.") for base in type(optimizer).__mro__)


def find_hidden_setting(optimizer: Any) -> str | None:
    """Describe the first setting of an optimizer of bitsandbytes that its groups do not show, if it has one.

    The number of bits does not count, because it only says how the state is stored.
    """
    optimizer.check_overrides()
    groups = optimizer.param_groups
    places = [
        (group_id, index) for group_id, group in enumerate(groups) for index in range(len(group["params"]))
    ]
    for position, (group_id, index) in enumerate(places):
        shown_keys = groups[group_id].keys() & {"lr", "betas", "eps", "weight_decay", *_ADEMAMIX_SETTINGS}
        expected = _NEUTRAL_SETTINGS | {key: groups[group_id][key] for key in shown_keys}
        for key, value in optimizer.get_config(group_id, index, groups[group_id]).items():
            if key in expected and value is not expected[key] and value != expected[key]:
                return f"{key}={value!r} for {describe(groups, position)}"
    return None


def prepare_to_convert(optimizer: Any) -> None:
    """Prepare an optimizer of bitsandbytes for `from_torch`.

    This refuses the settings that its groups do not show, and waits until its paged state can be read.
    """
    if setting := find_hidden_setting(optimizer):
        raise ValueError(f"from_torch() cannot keep bitsandbytes' {setting}")
    for device in {param.device for param in optimizer.state if optimizer.is_paged and not param.is_cpu}:
        torch.accelerator.synchronize(device)
