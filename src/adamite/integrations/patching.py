"""Making torch.optim's classes build Adamite's.

The classes stay in their place, and only their `__init__` is replaced, by one that changes the class of the
new object. So it does not matter what was imported first, and no pickle or table of classes sees the patch.
"""

import json
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from typing_extensions import Unpack

from adamite import _torch
from adamite.engine import shards
from adamite.engine.checks import check_options
from adamite.integrations import subclasses
from adamite.maths.modifiers import MODIFIERS
from adamite.maths.rule import rule_of
from adamite.optimizers import arguments
from adamite.optimizers.adam import Adam
from adamite.optimizers.arguments import UpdateOptions
from adamite.optimizers.base import Optimizer as Ours
from adamite.optimizers.sparse_adam import SparseAdam
from adamite.tools.from_torch import TORCH_COUNTERPARTS

# What `adamite run` tells the processes of its command. `startup/sitecustomize.py` has these names too.
OPTIONS_VARIABLE, NOTICES_VARIABLE = "ADAMITE_RUN_OPTIONS", "ADAMITE_RUN_NOTICES"

# Held while `_patches`, and with it torch's classes, are read or changed.
_lock = threading.RLock()
_patches: list["_Patch"] = []
_original_inits: dict[type[Optimizer], Callable[..., None]] = {}


def patch(**options: Unpack[UpdateOptions]) -> AbstractContextManager[None]:
    """From now on, torch.optim's `Adam`, `AdamW`, `NAdam`, `RAdam`, `SparseAdam` and `Muon` build Adamite's.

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
    new = _Patch(check_patch_options(launched_options() | dict(options)))
    with _lock:
        if not _patches:
            for theirs in TORCH_COUNTERPARTS:
                _original_inits[theirs] = vars(theirs)["__init__"]
                theirs.__init__ = _replacing_init(theirs)  # type: ignore[misc]
            Optimizer.__subclasses__ = classmethod(subclasses.without_namesakes)  # type: ignore[assignment, method-assign]
        _patches.append(new)
    return new


def launched_options() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(OPTIONS_VARIABLE, "{}")))


def check_patch_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that make a difference. Raises as a constructor would."""
    if unknown := options.keys() - UpdateOptions.__optional_keys__:
        known = ", ".join(UpdateOptions.__annotations__)
        raise TypeError(f"patch() got an unexpected keyword argument {min(unknown)!r}; it takes {known}")
    plain = arguments.checked(options, arguments.checks_for(MODIFIERS))
    check_options(arguments.read_options(plain, rule_of(Adam), (), arguments.unsaved_defaults(())))
    return {key: value for key, value in plain.items() if arguments.is_set(key, value)}


class _Patch(AbstractContextManager[None]):
    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options
        self.has_replaced = False
        self.left: set[type] = set()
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
                for theirs, original in _original_inits.items():
                    theirs.__init__ = original  # type: ignore[method-assign]
                del Optimizer.__subclasses__


def _patch_for(kind: type[Optimizer], theirs: type[Optimizer]) -> _Patch | None:
    """The last patch counts. Inside a `with` block, it is the last of that thread's own."""
    with _lock:
        own = [x for x in _patches if x.thread is threading.current_thread()]
        patches = own if any(x.is_entered for x in own) else _patches
        if not patches:
            return None
        if not (obstacle := subclasses.obstacle(kind, theirs)):
            return patches[-1]
        if kind not in patches[-1].left:
            patches[-1].left.add(kind)
            _say(f"left {_path(kind)} as it is, without any options, because {obstacle}")
        return None


def _replacing_init(theirs: type[Optimizer]) -> Callable[..., None]:
    original, ours = _original_inits[theirs], TORCH_COUNTERPARTS[theirs]

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        kind: Any = type(self)
        # AdamW's own `__init__` calls Adam's, perhaps just after another thread has applied the patch.
        is_outermost = theirs is next((base for base in kind.__mro__ if base in TORCH_COUNTERPARTS), None)
        if isinstance(self, Ours) or not is_outermost or not (active := _patch_for(kind, theirs)):
            return original(self, *args, **kwargs)

        options = {} if ours is SparseAdam else active.options
        self.__class__ = ours if kind is theirs else subclasses.combined(kind, ours)
        vars(self)["_unsaved"] = {arguments.PATHS_ARE_HINTS: True}  # The constructor keeps this mark.
        ours.__init__(self, *args, **options | kwargs)
        with _lock:
            is_first, active.has_replaced = not active.has_replaced, True
        if is_first:
            _announce(kind, self, {key: kwargs.get(key, value) for key, value in options.items()})
        return None

    return _torch.wraps_for_every_probe(original, init)


def _announce(kind: type, optimizer: Ours, options: Mapping[str, Any]) -> None:
    listed = ", ".join(f"{key}={value!r}" for key, value in options.items()) or "no options"
    count, size = _elements_and_state_bytes(optimizer)
    unit = min(3, (len(str(size)) - 1) // 3)
    amount = f"{size / 1000**unit:.{min(unit, 1)}f} {('bytes', 'kB', 'MB', 'GB')[unit]}"
    if options.get("sparse") == "rowwise":  # Only their gradients will show which parameters are tables.
        amount = f"at most {amount}"
    _say(f"replaced {_path(kind)}, with {listed}; its state takes {amount} for {count:,} parameters")
    for notice in filter(None, os.environ.get(NOTICES_VARIABLE, "").split(os.pathsep)):
        with suppress(OSError):  # Another process was first, or this is another machine.
            os.unlink(notice)


def _elements_and_state_bytes(optimizer: Ours) -> tuple[int, int]:
    """Of what is trained on this rank, once every parameter has had a gradient."""
    count = size = 0
    for group in optimizer.param_groups:
        options = optimizer._options_for_group(group)
        for param in group["params"]:
            if param.requires_grad and not is_lazy(param):
                arrays = [slot for slot in options.slots(param, group, {}) if not slot.is_counter]
                elements = shards.local(param).numel()
                count += elements
                size += elements * sum(slot.dtype(param.dtype, options.state).itemsize for slot in arrays)
    return count, size


def _path(kind: type) -> str:
    return f"{'torch.optim' if kind in TORCH_COUNTERPARTS else kind.__module__}.{kind.__qualname__}"


def _say(message: str) -> None:
    if sys.stderr is not None:
        # In one piece, or the lines of several ranks would run into each other.
        sys.stderr.write(f"adamite: {message}\n")
