"""Reading the norms that `track_norms` has a step measure."""

from collections import Counter

from torch.optim import Optimizer

from adamite.engine import norms
from adamite.maths.formats.dtypes import as_real
from adamite.maths.formats.element_update import Squares
from adamite.optimizers.base import unwrapped
from adamite.state import masters


def statistics(optimizer: Optimizer) -> dict[str | int, dict[str, float]]:
    """The L2 norms of each parameter's gradient, update and weight in the last step.

    `"grad_norm"` is before clipping, `"update_norm"` before any rounding to 16 bits, and `"weight_norm"` is
    of the new weight. A parameter is listed by its name in the optimizer, or else by its index, if it had a
    gradient and its group has `track_norms=True`. Sharded parameters count whole, and one rank may call this
    without the others.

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
    ours = unwrapped(optimizer, "statistics")
    runtime = ours._runtime_state
    if not (
        runtime.measured or any(ours._options_for_group(group).track_norms for group in ours.param_groups)
    ):
        raise ValueError(
            "statistics() needs an optimizer with track_norms=True, and no group of this one has it"
        )
    members = [(param, group) for group in ours.param_groups for param in group["params"]]
    found = {}
    for positions, _, squares, grad_scale, are_sparse in runtime.measured:
        scale = 1.0 if grad_scale is None else grad_scale.item()
        for position, row, is_sparse in zip(positions, squares.cpu().sqrt().tolist(), are_sparse):
            grad, update, weight = Squares._make(row)
            if is_sparse and position < len(members):
                param, group = members[position]
                table = masters.read(param, ours.state.get(param, {}), ours._options_for_group(group))
                weight = norms.of(as_real(table)).item()
            found[position] = {"grad_norm": grad / scale, "update_norm": update, "weight_norm": weight}
    return {name: found[position] for position, name in enumerate(_names(ours)) if position in found}


def _names(optimizer: Optimizer) -> list[str | int]:
    """Two models in one optimizer may use the same names. Those get their index too."""
    given = [
        name for x in optimizer.param_groups for name in x.get("param_names") or [None] * len(x["params"])
    ]
    uses = Counter(given)
    return [
        i if name is None else f"{name} ({i})" if uses[name] > 1 else name for i, name in enumerate(given)
    ]
