"""Every private name of torch that Adamite uses. `tests/structure/test_private_torch.py` watches each.

The names in the first section only buy speed. If a release of torch drops one, Adamite runs slower.
"""

import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager
from types import CodeType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import _disable_current_modes

Caller = TypeVar("Caller")
Function = TypeVar("Function", bound=Callable[..., Any])


# Speed


def _optional(module: str, name: str, fallback: Any) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return fallback


_TensorGuards = _optional("torch._C._dynamo.guards", "TensorGuards", None)


def guard(*tensors: Tensor) -> object:
    """What the tensors look like. It keeps no reference to them."""
    return _TensorGuards and _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


# `guard_holds(guard, *others)` compares type, dtype, device, shape, strides and dispatch keys, which
# include lazy negation and any active dispatch mode. It also says no to a tensor that is listed twice.
# If it never holds, every step checks every tensor from the start.
guard_holds: Callable[..., bool] = _TensorGuards.check if _TensorGuards else lambda guard, *others: False


# `torch.compiler.disable` imports Dynamo at once, which takes over a second. This one waits for a call.
_disable_dynamo = _optional("torch._compile", "_disable_dynamo", torch.compiler.disable)


def outside_dynamo(function: Function) -> Function:
    """A version of `function` that `torch.compile` calls and does not trace."""
    disabled: Function = _disable_dynamo(function)
    return disabled


# Whether Dynamo would try to trace the next Python call. If not, `outside_dynamo` need not be paid for.
dynamo_is_watching: Callable[[], object] = _optional(
    "torch._C._dynamo.eval_frame", "get_eval_frame_callback", lambda: True
)

foreach_devices: Callable[[], Sequence[str]] = _optional(
    "torch.utils._foreach_utils", "_get_foreach_kernels_supported_devices", lambda: ("cuda", "xpu")
)

_global_pre_hooks = _optional("torch.optim.optimizer", "_global_optimizer_pre_hooks", True)
_global_post_hooks = _optional("torch.optim.optimizer", "_global_optimizer_post_hooks", True)
_profiler = torch.autograd.profiler
if not hasattr(_profiler, "_is_profiler_enabled"):
    _profiler = SimpleNamespace(_is_profiler_enabled=True)  # type: ignore[assignment]


def _wrap_step(func: Callable[..., Any]) -> Callable[..., Any]:
    """torch's wrapper of `step`, entered only if there is a hook to call or a profiler to tell.

    Opening its profiler range takes as long as updating a small model.
    """
    observed = torch.optim.Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        watched = getattr(self, "_optimizer_step_pre_hooks", True) or _global_pre_hooks
        watched = watched or getattr(self, "_optimizer_step_post_hooks", True) or _global_post_hooks
        if not is_dynamo_compiling():
            vars(self)["_opt_called"] = True
            watched = watched or _profiler._is_profiler_enabled
        return (observed if watched else func)(self, *args, **kwargs)

    # Without this mark a scheduler adds a wrapper that Dynamo refuses to trace, only to set `_opt_called`.
    vars(step)["_wrapped_by_lr_sched"] = True
    return step


# Optimizers


class _UnscalesIfNeeded:
    """GradScaler's flag, for an optimizer on which `set_unscales_in_step` has not set it."""

    def __get__(self, optimizer: "Optimizer | None", owner: type) -> bool:
        if optimizer is None or not optimizer._must_unscale():
            raise AttributeError("_step_supports_amp_scaling")
        return True


class Optimizer(torch.optim.Optimizer):
    """torch's base class, with the methods that torch looks for by a private name."""

    profile_hook_step = staticmethod(_wrap_step)
    _step_supports_amp_scaling = _UnscalesIfNeeded()

    def _must_unscale(self) -> bool:
        """Whether the coming step has gradients that it can unscale and GradScaler cannot."""
        raise NotImplementedError

    def _list_for_tracing(self, group: dict[str, Any], *lists: list[Any]) -> None:
        """Fill the empty `lists` from the real group. See `list_while_tracing`."""
        raise NotImplementedError

    def _init_group(self, group: dict[str, Any], *lists: list[Any], for_tracing: bool = False) -> Any:
        if not for_tracing:
            raise TypeError(
                f"torch's step was called by name on Adamite's {type(self).__name__}, whose state it cannot "
                "update: call optimizer.step(), or super().step() in a subclass"
            )
        self._opt_called = True
        self._list_for_tracing(group, *lists)


def constructor_arguments(kind: type[Optimizer]) -> set[str]:
    return set(inspect.signature(kind.__init__).parameters)


def steps_as_torch(kind: type[torch.optim.Optimizer], base: type[torch.optim.Optimizer]) -> bool:
    """Whether it has the step of torch's class `base`, inside no wrappers but torch's own."""

    def is_foreign(function: Any) -> bool:
        return not getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.")

    def is_inherited(name: str) -> bool:
        own, inherited = (inspect.unwrap(getattr(x, name), stop=is_foreign) for x in (kind, base))
        return own is inherited and not is_foreign(own)

    return all(is_inherited(name) for name in ("step", "_init_group") if hasattr(base, name))


def wraps_for_every_probe(original: Callable[..., Any], wrapper: Function) -> Function:
    """`functools.wraps` is not enough for `inspect.getfullargspec`."""
    vars(functools.wraps(original)(wrapper))["__signature__"] = inspect.signature(original)
    return wrapper


def list_while_tracing(optimizer: Optimizer, group: dict[str, Any], *lists: list[Any]) -> None:
    """Have Dynamo run `_list_for_tracing` for real, once, and trace on with what it put in `lists`."""
    optimizer._init_group(group, *lists, for_tracing=True)


def guard_trace(watched: object, attribute: str) -> None:
    """From `_list_for_tracing`: the graph being traced is used only while this bool keeps its value.

    Dynamo holds `watched` weakly, so the caller has to keep it.
    """
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, GlobalWeakRefSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if torch._guards.TracingContext.try_get() is not None:  # After a graph break, the listing runs eagerly.
        name = InstructionTranslator.current_tx().store_global_weakref_by_id("__adamite", watched)
        install_guard(
            AttrSource(GlobalWeakRefSource(name), attribute).make_guard(GuardBuilder.CONSTANT_MATCH)
        )


def preserves_state_dtype() -> bool:
    """Whether this is inside `torch.optim.preserve_state_dtype_on_load()`, which came with torch 2.16."""
    policy = getattr(sys.modules["torch.optim.optimizer"], "_preserve_state_dtype_on_load", None)
    return policy is not None and bool(policy.get())


def load_pre_hooks(optimizer: Optimizer) -> Iterable[Callable[..., Any]]:
    return optimizer._optimizer_load_state_dict_pre_hooks.values()


def load_post_hooks(optimizer: Optimizer) -> Iterable[Callable[..., Any]]:
    return optimizer._optimizer_load_state_dict_post_hooks.values()


HOOKS = [
    name
    for method in ("step", "state_dict", "load_state_dict")
    for name in (f"_optimizer_{method}_pre_hooks", f"_optimizer_{method}_post_hooks")
]


def share_hooks(source: torch.optim.Optimizer, target: torch.optim.Optimizer) -> None:
    """`target` gets the very tables, from which the hooks' handles remove them."""
    vars(target).update({name: getattr(source, name) for name in HOOKS})


def step_without_global_hooks(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a step within another optimizer's, which calls those."""
    mark_as_stepped(optimizer)
    args = optimizer, *args
    for hook in optimizer._optimizer_step_pre_hooks.values():
        args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
    loss = type(optimizer).step.__wrapped__(*args, **kwargs)
    for hook in optimizer._optimizer_step_post_hooks.values():
        hook(optimizer, args, kwargs)
    return loss


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Or its scheduler would warn that it is being stepped first."""
    vars(optimizer)["_opt_called"] = True


def set_unscales_in_step(optimizer: torch.optim.Optimizer, unscales: bool) -> None:
    """If so, GradScaler leaves the gradients alone and gives the optimizer `grad_scale` and `found_inf`."""
    if unscales:
        vars(optimizer)["_step_supports_amp_scaling"] = True
    else:
        vars(optimizer).pop("_step_supports_amp_scaling", None)


# Tensors and operators


class Foreach:
    """The foreach ops: `Foreach().add_` is `torch._foreach_add_`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, f"_foreach_{name}")


foreach = Foreach()


def fused_devices() -> Sequence[str]:
    """The types of device on which torch.optim accepts `fused=True`."""
    return torch.utils._foreach_utils._get_fused_kernels_supported_devices()


def fused_adam(decoupled_weight_decay: bool) -> Callable[..., None]:
    return torch._fused_adamw_ if decoupled_weight_decay else torch._fused_adam_


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values. The public methods refuse a tensor that may list an index twice."""
    return tensor._indices(), tensor._values()


def version(tensor: Tensor) -> int:
    """A number that rises whenever the tensor is written."""
    return tensor._version


def is_virtual(tensor: Tensor) -> bool:
    """Whether a tensor with a null address is sound, because it never had memory of its own."""
    return tensor._is_zerotensor() or torch._is_functional_tensor(tensor)


def without_dispatch_modes() -> AbstractContextManager[object]:
    """For work on scratch tensors that needs their values, and that no user's mode should see."""
    return _disable_current_modes()


def dispatch_mode_is_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


# Distributed wrappers under which a gradient is not yet, or not all, on this rank


def is_fsdp1_shard(param: Tensor) -> bool:
    return bool(getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False))


def fully_sharded_modules() -> list[Any]:
    """All that FSDP2 manages. Nothing leads from a parameter to its module."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    from torch.distributed._composable_state import _module_state_mapping

    return [module for module in _module_state_mapping if isinstance(module, fsdp.FSDPModule)]


def averages_gradients(module: torch.nn.Module) -> bool:
    """Whether this is DistributedDataParallel, or a module to which `replicate` has applied it."""
    composable = getattr(sys.modules.get("torch.distributed._composable.replicate"), "DDP", ())
    return isinstance(module, (DistributedDataParallel, composable))


def is_inside_ddp_forward() -> bool:
    return DistributedDataParallel._get_active_ddp_module() is not None


def _is_called_from(*modules: str) -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith(modules) for frame, _ in traceback.walk_stack(None)
    )


def called_by_zero() -> bool:
    """ZeroRedundancyOptimizer tells the optimizer that it builds nothing about itself."""
    return _is_called_from("torch.distributed.optim.zero_redundancy_optimizer")


def is_flattened(param: Tensor) -> bool:
    """Whether this is a flat piece of other parameters. DeepSpeed leaves no mark on those that it makes."""
    flatteners = (f"deepspeed.runtime.{name}" for name in ("zero.", "bf16_optimizer", "fp16.fused_optimizer"))
    return is_fsdp1_shard(param) or ("deepspeed" in sys.modules and _is_called_from(*flatteners))


def find_caller(kind: type[Caller]) -> Caller:
    """The innermost object of this class whose method is running. Trainer gives no callback itself."""
    objects = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next(x for x in objects if isinstance(x, kind))


def is_running(function: Callable[..., Any]) -> bool:
    code = inspect.unwrap(function).__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def is_in_method(owner: object, codes: Container[CodeType]) -> bool:
    """Whether one of these functions is running, with `owner` among its variables."""
    frame = inspect.currentframe()  # `walk_stack` would skip the innermost frames.
    while frame is not None:
        if frame.f_code in codes and any(x is owner for x in frame.f_locals.values()):
            return True
        frame = frame.f_back
    return False


# Pointing at a user's code


def innermost_user_line(error: BaseException) -> tuple[str, int] | None:
    """The last file and line in an exception's traceback that are neither Adamite's nor torch's."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("adamite", "torch", "collections")
    ]
    return places[-1] if places else None


def place_of(function: Callable[..., Any]) -> str:
    """A function's name and where it is defined, as a traceback has them."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = getattr(function, "__qualname__", repr(function))
    return name if code is None else f'{name} (File "{code.co_filename}", line {code.co_firstlineno})'
