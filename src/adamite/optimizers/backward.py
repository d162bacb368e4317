"""Updating parameters during backward, as soon as it has finished their gradients.

A step has a fixed cost that is far more than the update of one small tensor. So a hook only queues its
parameter, and the queue is updated when it is full or when backward ends.
"""

import threading
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from adamite import _torch
from adamite.engine import shards
from adamite.engine.listing import describe, params_in
from adamite.engine.overlaps import Spans
from adamite.kernels import memory
from adamite.kernels.batch import Options
from adamite.kernels.safeguards import NO_SAFEGUARDS, NO_SCALE_OR_SKIP
from adamite.maths.tracing.groups import Group
from adamite.optimizers import arguments, step
from adamite.optimizers.base import Optimizer, check_model, innermost
from adamite.optimizers.freed_grad import (
    FreedGradient,
    is_stand_in,
    needs_all_gradients,
    refuse_scaling,
    replace_gradients,
    second_gradient,
)

# A queue is full when its gradients take this much memory. The peak is higher by no more than that.
_QUEUE_BYTES = 4 << 20
_AVERAGED_LATER = (
    "step_in_backward cannot be combined with DistributedDataParallel or FullyShardedDataParallel: "
    "each rank would apply its own gradient before it is averaged. It works with fully_shard"
)


def step_in_backward(optimizer: torch.optim.Optimizer, model: Module | None = None) -> "BackwardHandle":
    """Update each parameter during `backward()` and free its gradient, so that few exist at once.

    The training loop stays as it is, and so do its results, given one backward for each `step()`. Until then
    `.grad` holds a stand-in, of which only the 2-norm can be read. `step()` raises if clipping would have
    changed it.

    Args:
        optimizer: One of Adamite's, by itself or as Accelerate or Lightning wrap it.
        model: The module that is trained. It is needed once a process group exists, unless `fully_shard`
            manages every parameter, because only the model shows whether gradients are still to be averaged.

    Raises:
        ValueError: If something needs all gradients before any update: `max_grad_norm`,
            `skip_nonfinite` or DistributedDataParallel. `clipping_threshold` clips without them.
    """
    optimizer = innermost(optimizer)
    if not isinstance(optimizer, Optimizer) or not optimizer._has_plain_step:
        kind = type(optimizer)
        raise TypeError(
            "step_in_backward() needs an optimizer of Adamite's other than SparseAdam and Caffe2's, "
            f"not {kind.__module__}.{kind.__name__}"
        )
    if model is not None:
        check_model(model, params_in(optimizer.param_groups))
    return BackwardHandle(optimizer, model)


class _Place(NamedTuple):
    """A place where an optimizer lists a parameter."""

    position: int
    group_id: int
    index_in_group: int


def _are_current(places: list[_Place], groups: list[Group], param: Tensor) -> bool:
    try:
        for _, group_id, index in places:
            if groups[group_id]["params"][index] is not param:
                return False
    except IndexError:
        return False
    return True


class _Queue:
    """Parameters whose gradients are complete, by `id`. They wait to be updated together."""

    def __init__(self) -> None:
        self.params: dict[int, Tensor] = {}
        self.gradient_bytes = 0

    def emptied(self) -> Iterable[Tensor]:
        """Take all parameters out."""
        params, self.params, self.gradient_bytes = self.params, {}, 0
        return params.values()


class BackwardHandle:
    """The handle that [`step_in_backward`][adamite.step_in_backward] returns."""

    def __init__(self, optimizer: Optimizer, model: Module | None) -> None:
        runtime = optimizer._runtime_state
        if runtime.finish_backward is not None:
            raise ValueError("this optimizer already steps in backward; remove() that handle first")
        _refuse_conflicts(optimizer, model)
        # The reference is weak, so that the parameters' hooks do not keep a discarded optimizer training.
        self._optimizer = weakref.ref(optimizer)
        # The model is kept only until the first update, for the same reason.
        self._model = model
        self._runtime = runtime
        # These two are keyed by `id`, because hashing a tensor is a call into Python.
        self._places: dict[int, list[_Place]] = {}
        self._updated: dict[int, tuple[Tensor, FreedGradient]] = {}
        self._queues: dict[Hashable, _Queue] = {}
        # For each group, the settings that this backward began with, so that `step()` can notice a change.
        self._settings_used: dict[int, Any] = {}
        self._accumulating_depth = 0
        self._wrappers_checked = False
        # Each device has a backward thread of its own.
        self._lock = threading.Lock()

        params = _ready_in_backward(optimizer)
        hooks = [param.register_post_accumulate_grad_hook(self._on_gradient) for param in params]
        # DistributedDataParallel leaves no mark on the module that it wraps, but shows while that runs.
        modules = () if model is None else model.modules()
        self._forward_hooks = [module.register_forward_pre_hook(_refuse_inside_ddp) for module in modules]
        self._remove_hooks = weakref.finalize(optimizer, self._clean_up, hooks + self._forward_hooks)
        runtime.finish_backward = self._finish_backward
        # This flag makes GradScaler pass its scale to `step()`, which can then notice the scaler and refuse
        # it.
        _torch.set_unscales_in_step(optimizer, True)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Within this block, backward only accumulates gradients. The next one outside it updates."""
        self._accumulating_depth += 1
        try:
            yield
        finally:
            self._accumulating_depth -= 1

    def remove(self) -> None:
        """Go back to updating in `step()`."""
        optimizer = self._optimizer()
        if optimizer is not None and self._remove_hooks.alive:
            self._remove_hooks()
            self._runtime.finish_backward = None
            _torch.set_unscales_in_step(
                optimizer, bool(optimizer._options_for_group(optimizer.defaults).fused)
            )

    def _clean_up(self, hooks: list[RemovableHandle]) -> None:
        for hook in hooks:
            hook.remove()
        self._drop_stand_ins()

    def _drop_stand_ins(self) -> None:
        for param, _ in self._updated.values():
            if is_stand_in(param.grad):
                param.grad = None
        self._updated, self._queues = {}, {}

    def _on_gradient(self, param: Tensor) -> None:
        if is_dynamo_compiling() or _torch.dynamo_is_watching():
            self._take_outside_dynamo(param)
        else:
            self._take(param)

    def _take(self, param: Tensor) -> None:
        """Queue a parameter whose gradient is complete, and update the queue if that fills it."""
        with self._lock:
            if id(param) in self._updated:
                param.grad = None
                raise RuntimeError(second_gradient(self._updated[id(param)][1].name_of()))
            if self._accumulating_depth or (grad := param.grad) is None:  # A custom Function may return None.
                return
            if (queue := self._queue_for(grad)) is None:
                self._update([param])
                return
            queue.params[id(param)] = param
            queue.gradient_bytes += grad.nbytes
            if queue.gradient_bytes >= _QUEUE_BYTES:
                self._update(queue.emptied())

    _take_outside_dynamo = _torch.outside_dynamo(_take)

    def _queue_for(self, grad: Tensor) -> _Queue | None:
        """Return the queue in which a gradient can wait, or None if it has to be applied at once."""
        backward_id = _torch.running_backward()
        # FSDP2 finishes a sharded gradient on a stream of its own, and compiled autograd runs no callback.
        is_plain = type(grad) is Tensor and not grad.is_sparse and (grad.is_cpu or grad.is_cuda)
        if not is_plain or backward_id is None:
            return None
        # A gradient from another stream may not be ready yet. One from a backward that has failed may be
        # about to be computed again.
        key = backward_id, None if grad.is_cpu else torch.accelerator.current_stream(grad.device)
        if key not in self._queues:
            self._queues[key] = _Queue()
            _torch.call_after_backward(partial(self._update_rest, key))
        return self._queues[key]

    @_torch.outside_dynamo
    def _update_rest(self, key: Hashable) -> None:
        with self._lock:
            self._update(self._queues.pop(key, _Queue()).emptied())

    def _update(self, params: Iterable[Tensor]) -> None:
        """Update these parameters together, and put stand-ins in place of their gradients."""
        if (optimizer := self._optimizer()) is None:
            return
        groups = optimizer.param_groups
        places: list[_Place] = []
        for param in params:
            # Another hook, or a backward inside this one, may have taken the gradient while it was waiting.
            if (grad := param.grad) is None or id(param) in self._updated:
                continue
            its_places = self._locate(groups, param)
            if its_places and type(grad) is not Tensor and is_stand_in(grad):
                raise RuntimeError(
                    f"{describe(groups, its_places[0].position)}: another optimizer that steps in backward "
                    "has taken its gradient"
                )
            places += its_places
        if not places:
            return
        if not self._wrappers_checked:  # The model may have been wrapped since the handle was made.
            _refuse_conflicts(optimizer, self._model)
            self._wrappers_checked, self._model = True, None
            for hook in self._forward_hooks:
                hook.remove()
        places.sort()
        listed = [groups[group_id]["params"][index] for _, group_id, index in places]
        positions, group_ids, _ = map(list, zip(*places))
        self._step(optimizer, listed, positions, group_ids)
        # A parameter that is listed twice gets one stand-in, under the name of its first place.
        ready = dict(zip(map(id, listed), listed))
        names = [partial(describe, groups, self._places[key][0].position) for key in ready]
        stand_ins = replace_gradients([*ready.values()], names)
        self._updated.update(zip(ready, zip(ready.values(), stand_ins)))

    def _step(
        self, optimizer: Optimizer, params: list[Tensor], positions: list[int], group_ids: list[int]
    ) -> None:
        """Collect, plan and run a step on these parameters."""
        groups = optimizer.param_groups
        its_groups = {group_id: groups[group_id] for group_id in group_ids}
        optimizer._add_derived_keys(its_groups.values())
        optimizer._prepare_groups_for_update([*its_groups.values()])
        options = dict(zip(its_groups, step.options_of_each(optimizer, [*its_groups.values()])))
        planned = step.plan(
            optimizer, step.batch_of(optimizer, params, positions, group_ids, options, groups)
        )
        step.run(optimizer, planned, NO_SAFEGUARDS, NO_SCALE_OR_SKIP)
        for group_id, checked in zip(group_ids, planned.checked_params):
            if group_id not in self._settings_used:
                keys = {*optimizer._group_keys, *checked.program.setting_kinds} - {"params"}
                self._settings_used[group_id] = keys, _snapshot(options[group_id], groups[group_id], keys)

    def _locate(self, groups: list[Group], param: Tensor) -> list[_Place]:
        """Find where the optimizer lists a parameter. It may do so more than once, or no longer.

        Users may edit the groups, so the remembered places are checked first.
        """
        places = self._places.get(id(param))
        if places and _are_current(places, groups, param):
            return places
        self._places = {}
        listed = ((n, i, p) for n, group in enumerate(groups) for i, p in enumerate(group["params"]))
        for position, (group_id, index, member) in enumerate(listed):
            self._places.setdefault(id(member), []).append(_Place(position, group_id, index))
        return self._places.get(id(param), [])

    def _finish_backward(self) -> Collection[int]:
        """End this backward's updates, and return the `id` of each parameter that had one.

        `step()` then updates whatever still has a gradient.
        """
        optimizer = self._optimizer()
        assert optimizer is not None
        updated, settings_used = self._updated, self._settings_used
        self._drop_stand_ins()
        self._settings_used = {}
        if not self._wrappers_checked:  # Under FullyShardedDataParallel the hooks are never called.
            _refuse_conflicts(optimizer, self._model)
        if hasattr(optimizer, "found_inf"):
            raise RuntimeError(
                "step_in_backward does not work with GradScaler, which must see all gradients first. "
                "The last backward has applied scaled ones: restore the weights, "
                "then remove() the handle or use bfloat16"
            )
        for param, freed in updated.values():
            if param.grad is not None:
                raise RuntimeError(
                    f"{freed.name_of()} was updated in backward, but something has given it a gradient "
                    "since; step_in_backward cannot be combined with code that writes .grad"
                )
        refuse_scaling(freed for _, freed in updated.values())
        for group_id, (keys, used) in settings_used.items():
            group = optimizer.param_groups[group_id]
            if used != _snapshot(optimizer._options_for_group(group), group, keys):
                raise RuntimeError(
                    f"the settings of parameter group {group_id} changed between backward() and step(), "
                    "after step_in_backward had used the old ones; set them before backward() or after "
                    "step()"
                )
        return updated


def _ready_in_backward(optimizer: Optimizer) -> list[Tensor]:
    """List the parameters that can be updated during backward.

    Those that share memory cannot, because the backward of one may still need values that the update of
    another would change.
    """
    params = list(dict.fromkeys(params_in(optimizer.param_groups)))
    spans = {p: span for p in params if (span := memory.span(shards.local(p))) and span.start and span.length}
    starts, ends = np.array(list(spans.values()), np.uint64).reshape(-1, 2).T
    placed = list(spans)
    shared = {placed[index] for index in Spans(starts, ends).shared()}
    return [param for param in params if param.requires_grad and param not in shared]


def _snapshot(options: Options, group: Group, keys: Collection[str]) -> list[Any]:
    """Copy a group's settings in a form that can be compared without reading a tensor."""

    def comparable(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), _torch.version(value)
        if isinstance(value, np.ndarray):
            return value.tolist()
        return [*map(comparable, value)] if isinstance(value, tuple | list) else value

    return [options, *[comparable(group.get(key)) for key in keys]]


def _refuse_conflicts(optimizer: Optimizer, model: Module | None) -> None:
    for key in arguments.NOT_PER_GROUP:
        if optimizer._unsaved[key]:
            raise ValueError(needs_all_gradients(key))
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("step_in_backward cannot be combined with differentiable=True")
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    params = params_in(optimizer.param_groups)
    modules = () if model is None else model.modules()
    if any(map(_torch.is_fsdp1_shard, params)) or any(map(_torch.averages_gradients, modules)):
        raise ValueError(_AVERAGED_LATER)
    if model is None and not all(map(shards.is_distributed, params)):
        raise ValueError(
            "in a distributed run, call step_in_backward(optimizer, model): it has to make sure that "
            "DistributedDataParallel does not manage these parameters"
        )


def _refuse_inside_ddp(module: Module, inputs: object) -> None:
    if _torch.is_inside_ddp_forward():
        raise ValueError(_AVERAGED_LATER)
