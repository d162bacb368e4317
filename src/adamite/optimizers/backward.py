"""Updating each parameter as soon as backward has finished its gradient."""

import threading
import weakref
from collections.abc import Collection, Iterator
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
from adamite.kernels.batch import Batch, Options
from adamite.kernels.safeguards import NO_SAFEGUARDS, NO_SCALE_OR_SKIP
from adamite.maths.tracing.groups import Group
from adamite.optimizers import arguments, step
from adamite.optimizers.base import Optimizer, check_model, innermost
from adamite.optimizers.freed_grad import (
    FreedGradient,
    is_stand_in,
    needs_all_gradients,
    refuse_scaling,
    replace_gradient,
    second_gradient,
)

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


class _Places(NamedTuple):
    """The places where an optimizer lists one parameter. There may be more than one."""

    group_ids: list[int]
    indices_in_group: list[int]
    positions: list[int]

    def are_current(self, groups: list[Group], param: Tensor) -> bool:
        try:
            for group_id, index in zip(self.group_ids, self.indices_in_group):
                if groups[group_id]["params"][index] is not param:
                    return False
        except IndexError:
            return False
        return True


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
        self._places: dict[int, _Places] = {}
        self._updated: dict[int, tuple[Tensor, FreedGradient]] = {}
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
        self._updated = {}

    def _on_gradient(self, param: Tensor) -> None:
        if is_dynamo_compiling() or _torch.dynamo_is_watching():
            self._update_outside_dynamo(param)
        else:
            self._update(param)

    def _update(self, param: Tensor) -> None:
        optimizer = self._optimizer()
        with self._lock:
            if optimizer is None or not (places := self._locate(optimizer, param)):
                return
            name_of, grad = partial(describe, optimizer.param_groups, places.positions[0]), param.grad
            if id(param) in self._updated:
                param.grad = None
                raise RuntimeError(second_gradient(name_of()))
            if self._accumulating_depth or grad is None:  # A custom Function may return None.
                return
            if is_stand_in(grad):
                raise RuntimeError(
                    f"{name_of()}: another optimizer that steps in backward has taken its gradient"
                )
            if not self._wrappers_checked:  # The model may have been wrapped since the handle was made.
                _refuse_conflicts(optimizer, self._model)
                self._wrappers_checked, self._model = True, None
                for hook in self._forward_hooks:
                    hook.remove()

            self._step_parameter(optimizer, param, grad, places)
            self._updated[id(param)] = param, replace_gradient(param, name_of)

    _update_outside_dynamo = _torch.outside_dynamo(_update)

    def _step_parameter(self, optimizer: Optimizer, param: Tensor, grad: Tensor, places: _Places) -> None:
        """Collect, plan and run a step on one parameter, once for each place where it is listed."""
        groups, group_ids = optimizer.param_groups, places.group_ids
        its_groups = [*map(groups.__getitem__, group_ids)]
        optimizer._add_derived_keys(its_groups)
        if len(its_groups) > 1 or not its_groups[0].keys().isdisjoint(optimizer._watched_keys):
            optimizer._check_edited_groups(its_groups)
        optimizer._prepare_groups_for_update(its_groups)
        options = {group_id: optimizer._options_for_group(groups[group_id]) for group_id in group_ids}
        count, state = len(group_ids), optimizer.state.get(param, {})
        batch = Batch(
            [param] * count, [grad] * count, [state] * count, places.positions, group_ids, options, groups
        )
        planned = step.plan(optimizer, batch)
        step.run(optimizer, planned, NO_SAFEGUARDS, NO_SCALE_OR_SKIP)
        for group_id, checked in zip(group_ids, planned.checked_params):
            if group_id not in self._settings_used:
                keys = {*optimizer._group_keys, *checked.program.setting_kinds} - {"params"}
                self._settings_used[group_id] = keys, _snapshot(options[group_id], groups[group_id], keys)

    def _locate(self, optimizer: Optimizer, param: Tensor) -> _Places | None:
        """Find where the optimizer lists a parameter.

        Users may edit the groups, so the remembered place is checked first.
        """
        groups, places = optimizer.param_groups, self._places.get(id(param))
        if places is None or not places.are_current(groups, param):
            self._places = {}
            listed = ((n, i, p) for n, group in enumerate(groups) for i, p in enumerate(group["params"]))
            for position, (group_id, index, member) in enumerate(listed):
                places = self._places.setdefault(id(member), _Places([], [], []))
                places.group_ids.append(group_id)
                places.indices_in_group.append(index)
                places.positions.append(position)
        return self._places.get(id(param))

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
