"""An optimizer's attributes `max_grad_norm` and `skip_nonfinite`, which a subclass may claim for itself.

If a subclass takes such an argument and does not pass it on, we assume that it clips or skips by itself, as
BertAdam does. The name then stays in `vars(optimizer)`, as an ordinary attribute.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from adamite.optimizers.arguments import NOT_PER_GROUP, OPTIONS
from adamite.optimizers.freed_grad import needs_all_gradients

if TYPE_CHECKING:
    from adamite.optimizers.base import Optimizer


def take_early_assignments(optimizer: "Optimizer", options: Mapping[str, Any]) -> dict[str, Any]:
    """Remove and return what a subclass assigned before it called `__init__`, to be taken as arguments."""
    kind = type(optimizer)
    base = next(base for base in reversed(kind.__mro__) if "_named_by_subclass" in vars(base))
    inherited = {key for key in NOT_PER_GROUP if getattr(kind, key) is getattr(base, key)}
    claimed = (inherited & optimizer._named_by_subclass) - options.keys()
    for key in claimed:
        vars(optimizer).setdefault(key, None)
    return {key: vars(optimizer).pop(key) for key in inherited - claimed if key in vars(optimizer)}


def get(optimizer: "Optimizer", key: str) -> Any:
    optimizer = behind_wrapper(optimizer)
    return vars(optimizer)[key] if key in vars(optimizer) else optimizer._unsaved[key]


def assign(optimizer: "Optimizer", key: str, value: Any) -> None:
    # A subclass may keep the name for itself, or have yet to call `__init__`.
    if key in vars(optimizer) or not hasattr(optimizer, "_group_kind"):
        vars(optimizer)[key] = value
        return
    if behind_wrapper(optimizer) is not optimizer:
        setattr(behind_wrapper(optimizer), key, value)
        return
    runtime, value = optimizer._runtime_state, OPTIONS[key].check(key, value)
    check(optimizer, key, value)
    if value and runtime.finish_backward is not None:
        raise ValueError(needs_all_gradients(key))
    optimizer._unsaved[key] = value
    runtime.known_options.clear()
    if not any(optimizer._unsaved[key] for key in NOT_PER_GROUP):
        runtime.grad_norm = None


def check(optimizer: "Optimizer", key: str, value: Any) -> None:
    """Refuse a safeguard that this optimizer could not honour."""
    if value and optimizer._is_under_zero:
        raise ValueError(
            f"{key} does not work under ZeroRedundancyOptimizer, where each rank's optimizer sees "
            "only some of the gradients"
        )
    if value and not optimizer._has_plain_step:
        raise ValueError(f"{type(optimizer).__name__} does not support {key}")


def behind_wrapper(optimizer: "Optimizer") -> "Optimizer":
    """Look through Lightning's wrapper, which makes itself a subclass of the optimizer that it holds."""
    inner: Any = getattr(optimizer, "optimizer", None)
    is_wrapper = "_runtime_state" not in vars(optimizer) and hasattr(inner, "_group_kind")
    return inner if is_wrapper else optimizer
