"""`patch`, which makes torch.optim's classes build Adamite's.

The classes stay in their place. Only their `__init__` is replaced, by one that changes the class of the new
object. So it does not matter what was imported first, and no pickle or registry of classes sees the patch.
`subclasses.py` handles other people's subclasses.
"""

import json
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from typing_extensions import Unpack

from adamite import _torch
from adamite.engine import shards
from adamite.engine.checks import check_options
from adamite.engine.listing import listings
from adamite.integrations import subclasses
from adamite.maths.modifiers import MODIFIERS
from adamite.maths.rule import rule_of
from adamite.optimizers import arguments
from adamite.optimizers.adam import Adam
from adamite.optimizers.arguments import UpdateOptions
from adamite.optimizers.base import Optimizer
from adamite.optimizers.sparse_adam import SparseAdam
from adamite.tools.from_torch import TORCH_COUNTERPARTS

# The variables by which `adamite run` passes on its options and the paths of its notices.
# `startup/sitecustomize.py` has the second name too.
OPTIONS_VARIABLE, NOTICES_VARIABLE = "ADAMITE_RUN_OPTIONS", "ADAMITE_RUN_NOTICES"

# This lock guards `_patches`, and with it the changes to torch's classes.
_lock = threading.RLock()
_patches: list["_Patch"] = []
_original_inits: dict[type[torch.optim.Optimizer], Callable[..., None]] = {}


def patch(**options: Unpack[UpdateOptions]) -> AbstractContextManager[None]:
    """Make torch.optim's `Adam`, `AdamW`, `NAdam`, `RAdam`, `SparseAdam` and `Muon` build Adamite's.

    Every setting that a script passes is kept, but its `foreach` and `fused` do not hold the step back. A
    subclass that could go wrong, as with its own `step`, is left as it is. The first optimizer is announced
    on stderr.

    Args:
        **options: [Adamite's options][adamite.optimizers.arguments.UpdateOptions], for every class but
            `SparseAdam`. They replace those of an earlier call, and add to the flags of `adamite run`.

    Returns:
        A context manager that undoes the patch at its end. Optimizers that were built stay Adamite's.

    Examples:
        >>> import adamite, torch
        >>> with patch(state_dtype="packed"):
        ...     optimizer = torch.optim.AdamW([torch.ones(2, requires_grad=True)])
        >>> isinstance(optimizer, adamite.AdamW), optimizer.defaults["state_dtype"]
        (True, 'packed')
    """
    new_patch = _Patch(check_patch_options(launched_options() | dict(options)))
    with _lock:
        if not _patches:
            for torch_class in TORCH_COUNTERPARTS:
                _original_inits[torch_class] = vars(torch_class)["__init__"]
                torch_class.__init__ = _replacing_init(torch_class)  # type: ignore[misc]
            torch.optim.Optimizer.__subclasses__ = classmethod(subclasses.without_counterparts)  # type: ignore[assignment, method-assign]
        _patches.append(new_patch)
    return new_patch


def launched_options() -> dict[str, Any]:
    """Return the options that were given to `adamite run`, if it has started this process."""
    return dict(json.loads(os.environ.get(OPTIONS_VARIABLE, "{}")))


def check_patch_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Check the options as a constructor would, and return those that are set."""
    if unknown := options.keys() - UpdateOptions.__optional_keys__:
        known = ", ".join(UpdateOptions.__annotations__)
        raise TypeError(f"patch() got an unexpected keyword argument {min(unknown)!r}; it takes {known}")
    normalised = arguments.checked(options, arguments.checks_for(MODIFIERS))
    check_options(arguments.read_options(normalised, rule_of(Adam), (), arguments.unsaved_defaults(())))
    return {key: value for key, value in normalised.items() if arguments.is_set(key, value)}


class _Patch(AbstractContextManager[None]):
    """One call of `patch`. It is in force from that call until its block ends, if it has one."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.has_replaced = False
        # The subclasses that this patch has reported as left alone.
        self.reported: set[type] = set()
        self.thread, self.is_entered = threading.current_thread(), False

    def __enter__(self) -> None:
        with _lock:
            if self not in _patches:
                raise RuntimeError("this patch has been undone; call adamite.patch() again")
            self.thread, self.is_entered = threading.current_thread(), True

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _patches.remove(self)
            if not _patches:
                for torch_class, original in _original_inits.items():
                    torch_class.__init__ = original  # type: ignore[method-assign]
                del torch.optim.Optimizer.__subclasses__


def _patch_for(kind: type[torch.optim.Optimizer], torch_class: type[torch.optim.Optimizer]) -> _Patch | None:
    """Return the patch that applies to a new optimizer of class `kind`, or None to leave it as it is.

    The latest patch applies. A thread that is inside a `with patch()` block sees only its own patches.
    """
    with _lock:
        of_this_thread = [
            candidate for candidate in _patches if candidate.thread is threading.current_thread()
        ]
        patches = of_this_thread if any(candidate.is_entered for candidate in of_this_thread) else _patches
        if not patches:
            return None
        if not (obstacle := subclasses.find_obstacle(kind, torch_class)):
            return patches[-1]
        if kind not in patches[-1].reported:
            patches[-1].reported.add(kind)
            _report(f"left {_class_path(kind)} as it is, without any options, because {obstacle}")
        return None


def _replacing_init(torch_class: type[torch.optim.Optimizer]) -> Callable[..., None]:
    """Make the `__init__` that turns a new instance of `torch_class` into Adamite's counterpart."""
    original, adamite_class = _original_inits[torch_class], TORCH_COUNTERPARTS[torch_class]

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        kind: Any = type(self)
        # AdamW's own `__init__` calls Adam's, perhaps just after another thread has applied the patch.
        is_outermost = torch_class is next(
            (base for base in kind.__mro__ if base in TORCH_COUNTERPARTS), None
        )
        if isinstance(self, Optimizer) or not is_outermost or not (active := _patch_for(kind, torch_class)):
            return original(self, *args, **kwargs)

        options = {} if adamite_class is SparseAdam else active.options
        self.__class__ = adamite_class if kind is torch_class else subclasses.combined(kind, adamite_class)
        vars(self)["_unsaved"] = {arguments.PATHS_ARE_HINTS: True}  # The constructor keeps this mark.
        adamite_class.__init__(self, *args, **options | kwargs)
        with _lock:
            is_first, active.has_replaced = not active.has_replaced, True
        if is_first:
            _announce(kind, self, {key: kwargs.get(key, value) for key, value in options.items()})
        return None

    return _torch.wraps_with_signature(original, init)


def _announce(kind: type, optimizer: Optimizer, options: Mapping[str, Any]) -> None:
    """Report the first replaced optimizer, and delete the launcher's notices that nothing was replaced."""
    option_list = ", ".join(f"{key}={value!r}" for key, value in options.items()) or "no options"
    count, size = _elements_and_state_bytes(optimizer)
    unit = min(3, (len(str(size)) - 1) // 3)
    amount = f"{size / 1000**unit:.{min(unit, 1)}f} {('bytes', 'kB', 'MB', 'GB')[unit]}"
    if options.get("sparse") == "rowwise":  # Only their gradients will show which parameters are tables.
        amount = f"at most {amount}"
    _report(
        f"replaced {_class_path(kind)}, with {option_list}; its state takes {amount} for {count:,} parameters"
    )
    for notice in filter(None, os.environ.get(NOTICES_VARIABLE, "").split(os.pathsep)):
        with suppress(OSError):  # Another process was first, or this is another machine.
            os.unlink(notice)


def _elements_and_state_bytes(optimizer: Optimizer) -> tuple[int, int]:
    """Count this rank's trained elements, and the bytes of state that they will have once all are stepped."""
    count = size = 0
    for _, _, group, param, _ in listings(optimizer.param_groups, optimizer.state):
        if param.requires_grad and not is_lazy(param):
            options = optimizer._options_for_group(group)
            slots = [slot for slot in options.slots(param, group, {}) if not slot.is_counter]
            elements = shards.local(param).numel()
            count += elements
            size += elements * sum(slot.dtype(param.dtype, options.state).itemsize for slot in slots)
    return count, size


def _class_path(kind: type) -> str:
    return f"{'torch.optim' if kind in TORCH_COUNTERPARTS else kind.__module__}.{kind.__qualname__}"


def _report(message: str) -> None:
    if sys.stderr is not None:
        # A single write keeps the lines of several ranks from running into each other.
        sys.stderr.write(f"adamite: {message}\n")
