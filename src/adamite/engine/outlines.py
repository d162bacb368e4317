"""What the compiled operator's arguments cannot say about a step. The graph keeps only its number."""

from typing import Any, NamedTuple

import torch

from adamite.kernels.batch import Options


class Outline(NamedTuple):
    positions: tuple[int, ...]
    groups: tuple[int, ...]
    # The keys of each parameter's state.
    keys: tuple[tuple[str, ...], ...]
    # Each group, with its options and the values of its `SWITCHES`.
    settings: tuple[tuple[int, Options, tuple[bool, ...]], ...]


FILED: list[Outline] = []


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def file(*fields: Any) -> int:
    """Runs for real while the step is traced, and returns the outline's place in `FILED`."""
    outline = Outline(*fields)
    if outline not in FILED:
        FILED.append(outline)
    return FILED.index(outline)
