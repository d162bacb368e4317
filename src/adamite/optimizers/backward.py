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
from adamite.engine.listing import describe
from adamite.engine.overlaps import Spans
from adamite.kernels import memory
from adamite.kernels.batch import Batch, Options
from adamite.optimizers import arguments
from adamite.optimizers.arguments import Group
from adamite.optimizers.base import Optimizer, innermost, internals
from adamite.optimizers.freed_grad import (
    SpentGradient,
    is_spent,
    needs_all_gradients,
    refuse_scaling,
    replace_gradient,
    second_gradient,
)
from adamite.tools.owners import check_model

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
    if not isinstance(optimizer, Optimizer) or not internals(optimizer).has_plain_step:
        kind = type(optimizer)
        raise TypeError(
            "step_in_backward() needs an optimizer of Adamite's other than SparseAdam and Caffe2's, "
            f"not {kind.__module__}.{kind.__name__}"
        )
    if model is not None:
        check_model(model, [param for group in optimizer.param_groups for param in group["params"]])
    return BackwardHandle(optimizer, model)


class _Places(NamedTuple):
    """Where an optimizer lists a parameter, which may be more than once."""

    groups: list[int]
    indices_in_group: list[int]
    positions: list[int]

    def hold(self, groups: list[Group], param: Tensor) -> bool:
        try:
            for number, index in zip(self.groups, self.indices_in_group):
                if groups[number]["params"][index] is not param:
                    return False
        except IndexError:
            return False
        return True


class BackwardHandle:
    """What [`step_in_backward`][adamite.step_in_backward] returns."""

    def __init__(self, optimizer: Optimizer, model: Module | None) -> None:
        stepper = internals(optimizer).stepper
        if stepper.before_step is not None:
            raise ValueError("this optimizer already steps in backward; remove() that handle first")
        _refuse_conflicts(optimizer, model)
        # Weak, so that the parameters' hooks do not keep a discarded optimizer training.
        self._optimizer = weakref.ref(optimizer)
        # Only until the first update, for the same reason.
        self._model = model
        self._stepper = stepper
        # These two are keyed by `id`, because hashing a tensor is a call into Python.
        self._places: dict[int, _Places] = {}
        self._updated: dict[int, tuple[Tensor, SpentGradient]] = {}
        # For each group, the settings that this backward began with, so that `step()` can notice a change.
        self._stamps: dict[int, Any] = {}
        self._held = 0
        self._wrappers_checked = False
        # Each device has a backward thread of its own.
        self._lock = threading.Lock()

        params = _ready_in_backward(optimizer)
        hooks = [param.register_post_accumulate_grad_hook(self._on_gradient) for param in params]
        # DistributedDataParallel leaves no mark on the module that it wraps, but shows while that runs.
        modules = () if model is None else model.modules()
        self._forward_hooks = [module.register_forward_pre_hook(_refuse_inside_ddp) for module in modules]
        self._remove_hooks = weakref.finalize(optimizer, self._clean_up, hooks + self._forward_hooks)
        stepper.before_step = self._before_step
        # This flag makes GradScaler pass its scale to `step()`, which can then notice the scaler and refuse
        # it.
        _torch.set_unscales_in_step(optimizer, True)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Within this block, backward only accumulates gradients. The next one outside it updates."""
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1

    def remove(self) -> None:
        """Go back to updating in `step()`."""
        optimizer = self._optimizer()
        if optimizer is not None and self._remove_hooks.alive:
            self._remove_hooks()
            self._stepper.before_step = None
            schema = internals(optimizer).schema
            _torch.set_unscales_in_step(optimizer, bool(schema.options(optimizer.defaults).fused))

    def _clean_up(self, hooks: list[RemovableHandle]) -> None:
        for hook in hooks:
            hook.remove()
        self._drop_stand_ins()

    def _drop_stand_ins(self) -> None:
        for param, _ in self._updated.values():
            if is_spent(param.grad):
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
            if self._held or grad is None:  # A custom Function may return None.
                return
            if is_spent(grad):
                raise RuntimeError(
                    f"{name_of()}: another optimizer that steps in backward has taken its gradient"
                )
            if not self._wrappers_checked:  # The model may have been wrapped since the handle was made.
                _refuse_conflicts(optimizer, self._model)
                self._wrappers_checked, self._model = True, None
                for hook in self._forward_hooks:
                    hook.remove()

            schema, groups, numbers = internals(optimizer).schema, optimizer.param_groups, places.groups
            schema.complete_settings(own := [*map(groups.__getitem__, numbers)])
            if not own[0].keys().isdisjoint(schema.watched):
                schema.check_groups(own)
            schema.check_update(own)
            options = {number: schema.options(groups[number]) for number in numbers}
            count, state = len(numbers), optimizer.state.get(param, {})
            batch = Batch(
                [param] * count, [grad] * count, [state] * count, places.positions, numbers, options, groups
            )
            self._stepper.update(optimizer, batch)
            for number, position in zip(numbers, places.positions):
                if number not in self._stamps:
                    keys = {
                        *schema.group_keys,
                        *self._stepper.planner.param_at(position).program.setting_kinds,
                    } - {"params"}
                    self._stamps[number] = keys, _stamp(options[number], groups[number], keys)
            self._updated[id(param)] = param, replace_gradient(param, name_of)

    _update_outside_dynamo = _torch.outside_dynamo(_update)

    def _locate(self, optimizer: Optimizer, param: Tensor) -> _Places | None:
        """Where the optimizer lists a parameter.

        Users may edit the groups, so the remembered place is checked first.
        """
        groups, places = optimizer.param_groups, self._places.get(id(param))
        if places is None or not places.hold(groups, param):
            self._places = {}
            listed = ((n, i, p) for n, group in enumerate(groups) for i, p in enumerate(group["params"]))
            for position, (number, index, member) in enumerate(listed):
                places = self._places.setdefault(id(member), _Places([], [], []))
                places.groups.append(number)
                places.indices_in_group.append(index)
                places.positions.append(position)
        return self._places.get(id(param))

    def _before_step(self) -> Collection[int]:
        """End this backward's updates, and return the `id` of each parameter that had one.

        `step()` then updates whatever still has a gradient.
        """
        optimizer = self._optimizer()
        assert optimizer is not None
        updated, stamps = self._updated, self._stamps
        self._drop_stand_ins()
        self._stamps = {}
        if not self._wrappers_checked:  # Under FullyShardedDataParallel the hooks are never called.
            _refuse_conflicts(optimizer, self._model)
        if hasattr(optimizer, "found_inf"):
            raise RuntimeError(
                "step_in_backward does not work with GradScaler, which must see all gradients first. "
                "The last backward has applied scaled ones: restore the weights, "
                "then remove() the handle or use bfloat16"
            )
        for param, spent in updated.values():
            if param.grad is not None:
                raise RuntimeError(
                    f"{spent.name_of()} was updated in backward, but something has given it a gradient "
                    "since; step_in_backward cannot be combined with code that writes .grad"
                )
        refuse_scaling(spent for _, spent in updated.values())
        for number, (keys, used) in stamps.items():
            group = optimizer.param_groups[number]
            if used != _stamp(internals(optimizer).schema.options(group), group, keys):
                raise RuntimeError(
                    f"the settings of parameter group {number} changed between backward() and step(), after "
                    "step_in_backward had used the old ones; set them before backward() or after step()"
                )
        return updated


def _ready_in_backward(optimizer: Optimizer) -> list[Tensor]:
    """The parameters that can be updated during backward.

    Those that share memory cannot, because the backward of one may still need values that the update of
    another would change.
    """
    params = list(dict.fromkeys(param for group in optimizer.param_groups for param in group["params"]))
    spans = {p: span for p in params if (span := memory.span(shards.local(p))) and span.start and span.length}
    starts, ends = np.array(list(spans.values()), np.uint64).reshape(-1, 2).T
    placed = list(spans)
    shared = {placed[index] for index in Spans(starts, ends).shared()}
    return [param for param in params if param.requires_grad and param not in shared]


def _stamp(options: Options, group: Group, keys: Collection[str]) -> list[Any]:
    """Settings in a form that compares without reading a tensor."""

    def stamped(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), _torch.version(value)
        if isinstance(value, np.ndarray):
            return value.tolist()
        return [*map(stamped, value)] if isinstance(value, tuple | list) else value

    return [options, *[stamped(group.get(key)) for key in keys]]


def _refuse_conflicts(optimizer: Optimizer, model: Module | None) -> None:
    for key in arguments.NOT_PER_GROUP:
        if internals(optimizer).schema.unsaved[key]:
            raise ValueError(needs_all_gradients(key))
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ValueError("step_in_backward cannot be combined with differentiable=True")
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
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
