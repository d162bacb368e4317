"""What is settled for real while a step is traced: whether it is one operator, and its outline.

An outline is what the operator's arguments cannot say about a step. The graph keeps only its number.
"""

from typing import Any, NamedTuple

import torch

from adamite.engine import routing
from adamite.kernels.batch import Options


class Outline(NamedTuple):
    positions: tuple[int, ...]
    groups: tuple[int, ...]
    # The keys of each parameter's state.
    keys: tuple[tuple[str, ...], ...]
    # For each group: its number, its rule's token, its other options, and its entries. A number among those
    # is `...` or the mark of a tensor, and a sequence is a tuple.
    settings: tuple[tuple[int, str, tuple[Any, ...], tuple[tuple[str, Any], ...]], ...]


FILED: list[Outline] = []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def file(*fields: Any) -> int:
    """Returns the outline's place in `FILED`."""
    outline = Outline(*fields)
    for number, other in enumerate(FILED):
        if other == outline and repr(other) == repr(outline):  # A member of an enum may equal a string.
            return number
    FILED.append(outline)
    return len(FILED) - 1


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def have_fused_kernels(devices: tuple[torch.device, ...], given: tuple[tuple[Any, ...], ...]) -> bool:
    """Not with a mix of the CPU and GPUs, because the operator takes all its numbers on one device."""
    groups = [Options(None, *fields) for fields in given]  # type: ignore[arg-type]
    if all(device.type == "cpu" for device in devices):
        return all(options.wants_fused_kernel for options in groups)
    return all(routing.takes_triton(device, options) for device in devices for options in groups)
