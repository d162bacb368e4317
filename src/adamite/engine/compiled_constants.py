"""Functions that Dynamo runs at trace time and treats as constants.

They are apart from `compiled.py` because their decorator imports Dynamo, which takes over a second.
"""

from typing import Any, NamedTuple

import torch

from adamite.kernels import triton
from adamite.kernels.batch import Options


class StaticArgs(NamedTuple):
    """All that the operator needs and that is not a tensor. A graph holds only its index in `STATIC_ARGS`."""

    positions: tuple[int, ...]
    group_ids: tuple[int, ...]
    state_keys: tuple[tuple[str, ...], ...]
    # For each group: its index, its rule's token, its other options, and its entries. In an entry, a
    # placeholder stands for each number.
    groups: tuple[tuple[int, str, tuple[Any, ...], tuple[tuple[str, Any], ...]], ...]


STATIC_ARGS: list[StaticArgs] = []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def register(*fields: Any) -> int:
    """Keep these fields in `STATIC_ARGS`, and return their index there."""
    args = StaticArgs(*fields)
    for index, other in enumerate(STATIC_ARGS):
        if other == args and repr(other) == repr(args):  # A member of an enum may equal a string.
            return index
    STATIC_ARGS.append(args)
    return len(STATIC_ARGS) - 1


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def have_fused_kernels(devices: tuple[torch.device, ...], option_fields: tuple[tuple[Any, ...], ...]) -> bool:
    """Tell whether all groups would get one of Adamite's kernels on all these devices.

    A mix of the CPU and GPUs does not count, because the operator takes all its numbers on one device.
    """
    all_options = [Options(None, *fields) for fields in option_fields]  # type: ignore[arg-type]
    if all(device.type == "cpu" for device in devices):
        return all(options.wants_fused_kernel for options in all_options)
    return all(
        triton.is_wanted(device.type, options) and triton.trial.may_work(device)
        for device in devices
        for options in all_options
    )
