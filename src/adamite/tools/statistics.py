"""`statistics`, which reports the norms that a step measures under `track_norms`."""

from collections import Counter

import torch

from adamite.engine import norms
from adamite.engine.listing import listings
from adamite.maths.formats.dtypes import as_real
from adamite.maths.formats.element_update import Squares
from adamite.optimizers.base import unwrapped
from adamite.state import masters


def statistics(optimizer: torch.optim.Optimizer) -> dict[str | int, dict[str, float]]:
    """Return the L2 norms of each parameter's gradient, update and weight in the last step.

    `"grad_norm"` is before clipping, `"update_norm"` before any rounding to 16 bits, and `"weight_norm"` is
    of the new weight. A parameter is listed by its name in the optimizer, or else by its index, if it had a
    gradient and its group has `track_norms=True`. A sharded parameter's norms are those of the full tensor,
    and one rank may call this without the others.

    Args:
        optimizer: One of Adamite's, by itself or as Accelerate or Lightning wrap it.

    Examples:
        >>> import adamite
        >>> weight = torch.full((4,), 3.0, requires_grad=True)
        >>> optimizer = adamite.Lion([("weight", weight)], lr=0.5, track_norms=True)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> statistics(optimizer)
        {'weight': {'grad_norm': 2.0, 'update_norm': 1.0, 'weight_norm': 5.0}}
    """
    inner = unwrapped(optimizer, "statistics")
    runtime = inner._runtime_state
    if not (
        runtime.measured or any(inner._options_for_group(group).track_norms for group in inner.param_groups)
    ):
        raise ValueError(
            "statistics() needs an optimizer with track_norms=True, and no group of this one has it"
        )
    listed = [*listings(inner.param_groups, inner.state)]
    results = {}
    for positions, _, squares, grad_scale, are_sparse in runtime.measured:
        scale = 1.0 if grad_scale is None else grad_scale.item()
        for position, roots, is_sparse in zip(positions, squares.cpu().sqrt().tolist(), are_sparse):
            grad, update, weight = Squares._make(roots)
            if is_sparse and position < len(listed):  # The step has measured only the rows that it updated.
                _, _, group, param, state = listed[position]
                table = masters.read(param, state, inner._options_for_group(group))
                weight = norms.of(as_real(table)).item()
            results[position] = {"grad_norm": grad / scale, "update_norm": update, "weight_norm": weight}
    return {name: results[position] for position, name in enumerate(_names(inner)) if position in results}


def _names(optimizer: torch.optim.Optimizer) -> list[str | int]:
    """Label each parameter by its name or its index. Two models may share a name, which then gets both."""
    names = [
        name
        for group in optimizer.param_groups
        for name in group.get("param_names") or [None] * len(group["params"])
    ]
    counts = Counter(names)
    return [
        index if name is None else f"{name} ({index})" if counts[name] > 1 else name
        for index, name in enumerate(names)
    ]
