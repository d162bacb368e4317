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
    """Import a private name, or return `fallback` if this release of torch lacks it."""
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return fallback


_TensorGuards = _optional("torch._C._dynamo.guards", "TensorGuards", None)


def guard(*tensors: Tensor) -> object:
    """Record the tensors' metadata for `guard_holds`, without keeping a reference to them."""
    return _TensorGuards and _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


# `guard_holds(guard, *others)` compares type, dtype, device, shape, strides and dispatch keys, which
# include lazy negation and any active dispatch mode. It also fails for a tensor that is listed twice.
# Without torch's guards it always fails, and every step checks every tensor in full.
guard_holds: Callable[..., bool] = _TensorGuards.check if _TensorGuards else lambda guard, *others: False


# `torch.compiler.disable` imports Dynamo at once, which takes over a second. This waits for the first call.
_disable_dynamo = _optional("torch._compile", "_disable_dynamo", torch.compiler.disable)


def outside_dynamo(function: Function) -> Function:
    """Wrap `function` so that `torch.compile` calls it and does not trace it."""
    disabled: Function = _disable_dynamo(function)
    return disabled


# Tells whether Dynamo would try to trace the next Python call. If not, `outside_dynamo` is needless overhead.
dynamo_is_watching: Callable[[], object] = _optional(
    "torch._C._dynamo.eval_frame", "get_eval_frame_callback", lambda: True
)

foreach_devices: Callable[[], Sequence[str]] = _optional(
    "torch.utils._foreach_utils", "_get_foreach_kernels_supported_devices", lambda: ("cuda", "xpu")
)

_graph_task_id: Callable[[], int] = _optional("torch._C", "_current_graph_task_id", lambda: -1)


def running_backward() -> int | None:
    """Return a number that only the running backward has, or None if `call_after_backward` cannot be used."""
    return None if (number := _graph_task_id()) < 0 else number


def call_after_backward(callback: Callable[[], None]) -> None:
    """Have the running backward call this before it returns. It does not if it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


_global_pre_hooks = _optional("torch.optim.optimizer", "_global_optimizer_pre_hooks", True)
_global_post_hooks = _optional("torch.optim.optimizer", "_global_optimizer_post_hooks", True)
_profiler = torch.autograd.profiler
if not hasattr(_profiler, "_is_profiler_enabled"):
    _profiler = SimpleNamespace(_is_profiler_enabled=True)  # type: ignore[assignment]


def _wrap_step(func: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `step` so that torch's wrapper is entered only if a hook or the profiler needs it.

    Opening that wrapper's profiler range takes as long as updating a small model.
    """
    step_with_hooks = torch.optim.Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        needs_hooks = getattr(self, "_optimizer_step_pre_hooks", True) or _global_pre_hooks
        needs_hooks = needs_hooks or getattr(self, "_optimizer_step_post_hooks", True) or _global_post_hooks
        if not is_dynamo_compiling():
            vars(self)["_opt_called"] = True
            needs_hooks = needs_hooks or _profiler._is_profiler_enabled
        return (step_with_hooks if needs_hooks else func)(self, *args, **kwargs)

    # Without this mark a scheduler adds a wrapper that Dynamo refuses to trace, only to set `_opt_called`.
    vars(step)["_wrapped_by_lr_sched"] = True
    return step


# Optimizers


class _UnscalesIfNeeded:
    """GradScaler's flag, which exists only while `_must_unscale`, unless `set_unscales_in_step` sets it."""

    def __get__(self, optimizer: "Optimizer | None", owner: type) -> bool:
        if optimizer is None or not optimizer._must_unscale():
            raise AttributeError("_step_supports_amp_scaling")
        return True


class Optimizer(torch.optim.Optimizer):
    """torch's base class, with the methods that torch looks for by a private name."""

    profile_hook_step = staticmethod(_wrap_step)
    _step_supports_amp_scaling = _UnscalesIfNeeded()

    def _must_unscale(self) -> bool:
        """Tell whether the coming step has gradients that it can unscale and GradScaler cannot."""
        raise NotImplementedError

    def _list_for_dynamo(self, group: dict[str, Any], *lists: list[Any]) -> None:
        """Fill the empty `lists` from the real group. See `list_under_dynamo`."""
        raise NotImplementedError

    def _init_group(self, group: dict[str, Any], *lists: list[Any], for_dynamo: bool = False) -> Any:
        """List a group for Dynamo, which runs a method of this name eagerly. torch's step calls it too."""
        if not for_dynamo:
            raise TypeError(
                f"torch's step was called by name on Adamite's {type(self).__name__}, whose state it cannot "
                "update: call optimizer.step(), or super().step() in a subclass"
            )
        self._opt_called = True
        self._list_for_dynamo(group, *lists)


def constructor_arguments(kind: type[Optimizer]) -> set[str]:
    return set(inspect.signature(kind.__init__).parameters)


def inherits_step(kind: type[torch.optim.Optimizer], base: type[torch.optim.Optimizer]) -> bool:
    """Tell whether `kind` inherits the step of `base`, with no wrappers but torch's and its package's."""
    packages = "torch.", base.__module__.partition(".")[0] + "."

    def is_foreign(function: Any) -> bool:
        return not getattr(function, "__globals__", {}).get("__name__", "").startswith(packages)

    def is_inherited(name: str) -> bool:
        actual, inherited = (inspect.unwrap(getattr(cls, name), stop=is_foreign) for cls in (kind, base))
        return actual is inherited and not is_foreign(actual)

    return all(is_inherited(name) for name in ("step", "_init_group") if hasattr(base, name))


def wraps_with_signature(original: Callable[..., Any], wrapper: Function) -> Function:
    """Apply `functools.wraps`, and set the signature too, which `inspect.getfullargspec` needs."""
    vars(functools.wraps(original)(wrapper))["__signature__"] = inspect.signature(original)
    return wrapper


def list_under_dynamo(optimizer: Optimizer, group: dict[str, Any], *lists: list[Any]) -> None:
    """Make Dynamo run `_list_for_dynamo` eagerly, once, and go on with what that has put in `lists`."""
    optimizer._init_group(group, *lists, for_dynamo=True)


def guard_graph(watched: object, attribute: str) -> None:
    """Make the graph that Dynamo is building valid only while this bool attribute keeps its value.

    Call this from `_list_for_dynamo`. Dynamo holds `watched` weakly, so the caller has to keep it.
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
    """Tell whether `torch.optim.preserve_state_dtype_on_load()` is in force. It came with torch 2.16."""
    policy = getattr(sys.modules["torch.optim.optimizer"], "_preserve_state_dtype_on_load", None)
    return policy is not None and bool(policy.get())


def load_pre_hooks(optimizer: Optimizer) -> Iterable[Callable[..., Any]]:
    return optimizer._optimizer_load_state_dict_pre_hooks.values()


def load_post_hooks(optimizer: Optimizer) -> Iterable[Callable[..., Any]]:
    return optimizer._optimizer_load_state_dict_post_hooks.values()


# The attributes in which an optimizer keeps its hooks.
HOOKS = [
    name
    for method in ("step", "state_dict", "load_state_dict")
    for name in (f"_optimizer_{method}_pre_hooks", f"_optimizer_{method}_post_hooks")
]


def share_hooks(source: torch.optim.Optimizer, target: torch.optim.Optimizer) -> None:
    """Give `target` the same dicts of hooks, not copies, so that the hooks' handles can still remove them."""
    vars(target).update({name: getattr(source, name) for name in HOOKS})


def step_without_global_hooks(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Step with only the optimizer's own hooks, inside another step that calls the global ones."""
    mark_as_stepped(optimizer)
    args = optimizer, *args
    for hook in optimizer._optimizer_step_pre_hooks.values():
        args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
    loss = type(optimizer).step.__wrapped__(*args, **kwargs)
    for hook in optimizer._optimizer_step_post_hooks.values():
        hook(optimizer, args, kwargs)
    return loss


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that it is being stepped before its optimizer."""
    vars(optimizer)["_opt_called"] = True


def set_unscales_in_step(optimizer: torch.optim.Optimizer, unscales: bool) -> None:
    """Set whether GradScaler leaves the gradients alone and passes `grad_scale` and `found_inf` instead."""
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
    """Return the types of device on which torch.optim accepts `fused=True`."""
    return torch.utils._foreach_utils._get_fused_kernels_supported_devices()


def fused_adam(decoupled_weight_decay: bool) -> Callable[..., None]:
    return torch._fused_adamw_ if decoupled_weight_decay else torch._fused_adam_


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices and values. The public methods refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


def version(tensor: Tensor) -> int:
    """Return the version counter, which rises whenever the tensor is written."""
    return tensor._version


def is_virtual(tensor: Tensor) -> bool:
    """Tell whether a tensor never had memory of its own, so that its null address is no error."""
    return tensor._is_zerotensor() or torch._is_functional_tensor(tensor)


def without_dispatch_modes() -> AbstractContextManager[object]:
    """Suspend dispatch modes, for work on scratch tensors that needs real values and that none should see."""
    return _disable_current_modes()


def dispatch_mode_is_active() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


# Distributed wrappers, under which this rank's gradient may be unfinished or partial


def is_fsdp1_shard(param: Tensor) -> bool:
    return bool(getattr(param, "_fsdp_flattened", False) or getattr(param, "_is_flat_param", False))


def fully_sharded_modules() -> list[Any]:
    """List every module that FSDP2 manages, since a parameter has no reference to its module."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    from torch.distributed._composable_state import _module_state_mapping

    return [module for module in _module_state_mapping if isinstance(module, fsdp.FSDPModule)]


def averages_gradients(module: torch.nn.Module) -> bool:
    """Tell whether this is DistributedDataParallel, or a module to which `replicate` has applied it."""
    composable = getattr(sys.modules.get("torch.distributed._composable.replicate"), "DDP", ())
    return isinstance(module, (DistributedDataParallel, composable))


def is_inside_ddp_forward() -> bool:
    return DistributedDataParallel._get_active_ddp_module() is not None


# Wrappers of modules

# Activation checkpointing and torch.compile keep the module that they wrap under these names.
WRAPPED_MODULE_NAMES = "_checkpoint_wrapped_module", "_orig_mod"


# The processor


def cpu_multiplies_bfloat16() -> bool:
    """Tell whether oneDNN multiplies bfloat16 matrices with the processor's own instructions.

    With AVX-512 alone it accepts them too, but is slower than in float32.
    """
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    return not torch.cpu._is_avx512_supported() or torch.cpu._is_avx512_bf16_supported()


# Looking through the call stack, for callers that do not make themselves known


def _is_called_from(*modules: str) -> bool:
    return any(
        frame.f_globals.get("__name__", "").startswith(modules) for frame, _ in traceback.walk_stack(None)
    )


def calling_zero() -> Any:
    """Return the ZeroRedundancyOptimizer that is building an optimizer or adding a group to it."""
    return find_caller(sys.modules["torch.distributed.optim"].ZeroRedundancyOptimizer)


def called_by_zero() -> bool:
    """Tell whether ZeroRedundancyOptimizer is a caller. It leaves no mark on the optimizer that it builds."""
    module = "torch.distributed.optim.zero_redundancy_optimizer"
    return module in sys.modules and _is_called_from(module)


def is_flattened(param: Tensor) -> bool:
    """Tell whether this is a flat piece of other parameters. DeepSpeed's are known only by their caller."""
    flatteners = (f"deepspeed.runtime.{name}" for name in ("zero.", "bf16_optimizer", "fp16.fused_optimizer"))
    return is_fsdp1_shard(param) or ("deepspeed" in sys.modules and _is_called_from(*flatteners))


def find_caller(kind: type[Caller]) -> Caller:
    """Return the innermost `kind` whose method is running. Trainer does not pass itself to its callbacks."""
    objects = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next(candidate for candidate in objects if isinstance(candidate, kind))


def is_running(function: Callable[..., Any]) -> bool:
    code = inspect.unwrap(function).__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_stack(None))


def is_in_method(owner: object, codes: Container[CodeType]) -> bool:
    """Tell whether one of these functions is running with `owner` among its variables."""
    frame = inspect.currentframe()  # `walk_stack` would skip the innermost frames.
    while frame is not None:
        if frame.f_code in codes and any(value is owner for value in frame.f_locals.values()):
            return True
        frame = frame.f_back
    return False


# Pointing at a user's code


def innermost_user_line(error: BaseException) -> tuple[str, int] | None:
    """Return the last file and line in an exception's traceback that are neither Adamite's nor torch's."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("adamite", "torch", "collections")
    ]
    return places[-1] if places else None


def place_of(function: Callable[..., Any]) -> str:
    """Return a function's name, file and line, in the format of a traceback."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    name = getattr(function, "__qualname__", repr(function))
    return name if code is None else f'{name} (File "{code.co_filename}", line {code.co_firstlineno})'
