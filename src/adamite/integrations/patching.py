"""`patch`, which makes the optimizer classes of torch and of other packages build Adamite's.

The classes stay in their place. Only their `__init__` is wrapped, and `replacing.py` then changes the class
of the new object. So it does not matter what was imported first, and no pickle or registry of classes sees
the patch. This file lists all that is wrapped, and keeps track of the calls of `patch` that are in force.
"""

import json
import os
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import Any

import torch
from typing_extensions import Unpack

from adamite import _torch
from adamite.engine.checks import check_options
from adamite.integrations import deepspeed, lightning_patch, replacing, subclasses
from adamite.integrations.hooks import Hooks
from adamite.integrations.replacing import Original, Patch
from adamite.integrations.report import Report
from adamite.maths.modifiers import MODIFIERS
from adamite.maths.rule import rule_of
from adamite.optimizers import arguments
from adamite.optimizers.adam import Adam
from adamite.optimizers.arguments import UpdateOptions
from adamite.optimizers.base import Optimizer
from adamite.tools.counterparts import TORCH_COUNTERPARTS, third_party_counterpart

# The variable by which `adamite run` passes on its options.
OPTIONS_VARIABLE = "ADAMITE_RUN_OPTIONS"

# This lock guards `_blocks`, and with it `_hooks`.
_lock = threading.RLock()
_blocks: list["_Block"] = []
_hooks = Hooks()


def patch(**options: Unpack[UpdateOptions]) -> AbstractContextManager[None]:
    """Make torch.optim's classes, and [some others](frameworks.md#what-is-replaced), build Adamite's.

    Every setting that a script passes is kept, but its `foreach` and `fused` do not hold the step back. A
    class that could go wrong, such as a subclass with its own `step`, is left as it is. Each optimizer is
    announced on stderr. The trainers of Transformers and Lightning get the callbacks that the options need.

    Args:
        **options: [Adamite's options][adamite.optimizers.arguments.UpdateOptions], for every optimizer of
            Adamite's that can take them. They replace those of an earlier call, and add to the flags of
            `adamite run`.

    Returns:
        A context manager that undoes the patch at its end. Optimizers that were built stay Adamite's.

    Examples:
        >>> import adamite, torch
        >>> with patch(state_dtype="packed"):
        ...     optimizer = torch.optim.AdamW([torch.ones(2, requires_grad=True)])
        >>> isinstance(optimizer, adamite.AdamW), optimizer.defaults["state_dtype"]
        (True, 'packed')
    """
    block = _Block(Patch(check_patch_options(launched_options() | dict(options)), Report()))
    with _lock:
        _blocks.append(block)
        if len(_blocks) == 1:
            _install_hooks()
    return block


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


class _Block(AbstractContextManager[None]):
    """One call of `patch`. It is in force from that call until its block ends, if it has one."""

    def __init__(self, patch: Patch) -> None:
        self.patch = patch
        self.thread, self.is_entered = threading.current_thread(), False

    def __enter__(self) -> None:
        with _lock:
            if self not in _blocks:
                raise RuntimeError("this patch has been undone; call adamite.patch() again")
            self.thread, self.is_entered = threading.current_thread(), True

    def __exit__(self, *exception: object) -> None:
        with _lock:
            _blocks.remove(self)
            if not _blocks:
                _hooks.remove()
        self.patch.report.flush()


def _current_patch() -> Patch | None:
    """Return the latest patch. A thread that is inside a `with patch()` block sees only its own patches."""
    with _lock:
        of_this_thread = [block for block in _blocks if block.thread is threading.current_thread()]
        blocks = of_this_thread if any(block.is_entered for block in of_this_thread) else _blocks
        return blocks[-1].patch if blocks else None


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make a function of a class or a module call `wrapper(patch, original, ...)` while a patch applies."""
    original = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        current = _current_patch()
        return wrapper(current, original, *args, **kwargs) if current else original(*args, **kwargs)

    _hooks.set(owner, name, _torch.wraps_with_signature(original, wrapped))


def _install_hooks() -> None:
    _wrap(Optimizer, "_set_up", replacing.set_up_ours)
    _wrap(torch.optim.Optimizer, "__init__", replacing.init_any)
    for torch_class in TORCH_COUNTERPARTS:
        _wrap(torch_class, "__init__", partial(replacing.init_torchs, torch_class))
    _hooks.set(torch.optim.Optimizer, "__subclasses__", classmethod(subclasses.without_counterparts))
    _hooks.when_imported(HOOKED_MODULES)


def _hook_optimizers(
    module: ModuleType, is_wanted: Callable[[type], object] = third_party_counterpart
) -> None:
    for kind in list(vars(module).values()):
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and is_wanted(kind):
            replacing.third_party_classes.add(kind)
            _wrap(kind, "__init__", partial(replacing.init_third_partys, kind))


def _hook_bitsandbytes(module: ModuleType) -> None:
    # Even for the classes that are never replaced, the line depends on the finished optimizer's bits.
    _hook_optimizers(module, lambda kind: hasattr(kind, "check_overrides"))
    for name in ("override_config", "register_module_override"):
        _wrap(module.GlobalOptimManager, name, replacing.override_in_bitsandbytes)


def _begin_training(patch: Patch, original: Original, *args: Any, **kwargs: Any) -> Any:
    from adamite.integrations import transformers_patch  # It imports Transformers.

    transformers_patch.attach_callbacks(patch)
    return original(*args, **kwargs)


def _hook_lightning(module: ModuleType) -> None:
    package = module.__name__.removesuffix(".strategies.strategy")
    _wrap(module.Strategy, "setup_optimizers", partial(lightning_patch.set_up_optimizers, package))


# What is wrapped in other packages, once the script has imported them. `startup/sitecustomize.py` has these
# names too.
HOOKED_MODULES: dict[str, Callable[[ModuleType], None]] = {
    "bitsandbytes.optim": _hook_bitsandbytes,
    "lion_pytorch.lion_pytorch": _hook_optimizers,
    "schedulefree.adamw_schedulefree": _hook_optimizers,
    "transformers.optimization": _hook_optimizers,
    "transformers.trainer_callback": lambda module: _wrap(
        module.CallbackHandler, "on_train_begin", _begin_training
    ),
    "lightning.pytorch.strategies.strategy": _hook_lightning,
    "pytorch_lightning.strategies.strategy": _hook_lightning,
    "deepspeed.runtime.engine": lambda module: _wrap(
        module, "is_zero_supported_optimizer", deepspeed.is_zero_supported_optimizer
    ),
}
