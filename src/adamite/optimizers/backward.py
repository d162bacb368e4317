"""Updating each parameter as soon as backward has finished its gradient."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adamite import _torch
from adamite.engine import shards
from adamite.engine.overlaps import Footprint
from adamite.kernels import memory
from adamite.optimizers import arguments, stepping
from adamite.optimizers.base import AdamFamily, internals
from adamite.optimizers.schema import describe


def step_in_backward(optimizer: torch.optim.Optimizer) -> "BackwardHandle":
    """Update each parameter during `backward()` and free its gradient, so that few exist at once.

    The training loop stays as it is, and so do its results, given one backward for each `step()`
    and nothing else that reads `.grad`.

    Raises:
        ValueError: If something needs all gradients before any update: `max_grad_norm`,
            `skip_nonfinite` or DistributedDataParallel.
    """
    if not isinstance(optimizer, AdamFamily) or not internals(optimizer).can_step_in_backward:
        kind = type(optimizer)
        raise TypeError(
            "step_in_backward() needs Adamite's Adam, AdamW, NAdam or RAdam, "
            f"not {kind.__module__}.{kind.__name__}"
        )
    return BackwardHandle(optimizer)


class _Place(NamedTuple):
    """Where an optimizer lists a parameter."""

    group: int
    index_in_group: int
    position: int


class BackwardHandle:
    """What [`step_in_backward`][adamite.step_in_backward] returns."""

    _instances: ClassVar["weakref.WeakSet[BackwardHandle]"] = weakref.WeakSet()

    def __init__(self, optimizer: AdamFamily) -> None:
        stepper = internals(optimizer).stepper
        if stepper.before_step is not None:
            raise ValueError("this optimizer already steps in backward; remove() that handle first")
        _refuse_conflicts(optimizer)
        # Weak, so that the parameters' hooks do not keep a discarded optimizer training.
        self._optimizer = weakref.ref(optimizer)
        self._places: dict[Tensor, list[_Place]] = {}
        self._updated: dict[Tensor, int] = {}
        self._settings: dict[int, Any] = {}
        self._held = 0
        self._wrappers_checked = False
        # Each device has a backward thread of its own.
        self._lock = threading.Lock()

        self._instances.add(self)
        params = _ready_in_backward(optimizer)
        hooks = [param.register_post_accumulate_grad_hook(self._on_gradient) for param in params]
        self._remove_hooks = weakref.finalize(optimizer, lambda: [hook.remove() for hook in hooks])
        stepper.before_step = self._before_step
        # With this flag GradScaler shows itself to `step()`, which can then refuse it.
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
            schema, stepper, _ = internals(optimizer)
            stepper.before_step = None
            _torch.set_unscales_in_step(optimizer, bool(schema.options(optimizer.defaults).fused))

    @_torch.outside_dynamo
    def _on_gradient(self, param: Tensor) -> None:
        optimizer = self._optimizer()
        with self._lock:
            if optimizer is None or not (places := self._locate(optimizer, param)):
                return
            position = places[0].position
            if param in self._updated:
                param.grad = None
                raise RuntimeError(
                    f"{describe(optimizer.param_groups, position)} got a second gradient before step(), "
                    "but the first has been applied. To accumulate, run all but the last backward "
                    "in `with handle.accumulating():`"
                )
            if self._held:
                return
            if param.grad is None:  # A custom Function may return None.
                if any(param in handle._updated for handle in self._instances):
                    raise RuntimeError(
                        f"{describe(optimizer.param_groups, position)}: another optimizer that steps in "
                        "backward has taken its gradient"
                    )
                return
            if not self._wrappers_checked:  # The model may have been wrapped since the handle was made.
                _refuse_conflicts(optimizer)
                self._wrappers_checked = True

            schema, stepper, _ = internals(optimizer)
            numbers, positions = [place.group for place in places], [place.position for place in places]
            for number in numbers:
                if number not in self._settings:
                    schema.rename_settings([optimizer.param_groups[number]])
                    self._settings[number] = _settings(optimizer, number)
            stepper.update(
                optimizer, stepping.batch_of(optimizer, schema, [param] * len(places), positions, numbers)
            )
            self._updated[param] = position
            param.grad = None

    def _locate(self, optimizer: AdamFamily, param: Tensor) -> list[_Place]:
        """Each listing of `param`. Users may edit the groups."""
        groups = optimizer.param_groups
        try:
            if all(groups[number]["params"][index] is param for number, index, _ in self._places[param]):
                return self._places[param]
        except (KeyError, IndexError):
            pass
        self._places = {}
        listed = ((n, i, p) for n, group in enumerate(groups) for i, p in enumerate(group["params"]))
        for position, (number, index, member) in enumerate(listed):
            self._places.setdefault(member, []).append(_Place(number, index, position))
        return self._places.get(param, [])

    def _before_step(self) -> None:
        """Close the round. `step()` then updates whatever still has a gradient."""
        optimizer = self._optimizer()
        assert optimizer is not None
        updated, settings = self._updated, self._settings
        self._updated, self._settings = {}, {}
        if hasattr(optimizer, "found_inf"):
            raise RuntimeError(
                "step_in_backward does not work with GradScaler, which must see all gradients first. "
                "The last backward has applied scaled ones: restore the weights, "
                "then remove() the handle or use bfloat16"
            )
        for param, position in updated.items():
            if param.grad is not None:
                raise RuntimeError(
                    f"{describe(optimizer.param_groups, position)} was updated in backward, but something "
                    "has given it a gradient since; step_in_backward cannot be combined with code that "
                    "writes .grad"
                )
        for number, used in settings.items():
            if used != _settings(optimizer, number):
                raise RuntimeError(
                    f"the settings of parameter group {number} changed between backward() and step(), after "
                    "step_in_backward had used the old ones; set them before backward() or after step()"
                )


def _ready_in_backward(optimizer: AdamFamily) -> list[Tensor]:
    """Not those that share memory: the backward of one may still need what the update of another changes."""
    params = list(dict.fromkeys(param for group in optimizer.param_groups for param in group["params"]))
    spans = {p: span for p in params if (span := memory.span(shards.local(p))) and span.start and span.length}
    starts, ends = np.array(list(spans.values()), np.int64).reshape(-1, 2).T
    placed = list(spans)
    shared = {placed[index] for index in Footprint(starts, ends).shared()}
    return [param for param in params if param.requires_grad and param not in shared]


def _settings(optimizer: AdamFamily, number: int) -> list[Any]:
    """A group's settings in a form that compares without reading a tensor."""
    settings = internals(optimizer).schema.settings(optimizer.param_groups[number])
    values = (*settings.hyper, settings.options)
    return [(id(value), _torch.version(value)) if isinstance(value, Tensor) else value for value in values]


def _refuse_conflicts(optimizer: AdamFamily) -> None:
    for key in arguments.NOT_PER_GROUP:
        if internals(optimizer).schema.unsaved[key]:
            raise ValueError(
                f"step_in_backward cannot be combined with {key}, which needs all gradients first"
            )
    if any(group["differentiable"] for group in optimizer.param_groups):
        raise ValueError("step_in_backward cannot be combined with differentiable=True")
    if _torch.averaged_after_backward({p for group in optimizer.param_groups for p in group["params"]}):
        raise ValueError(
            "step_in_backward cannot be combined with DistributedDataParallel or FullyShardedDataParallel: "
            "each rank would apply its own gradient before it is averaged. It works with fully_shard"
        )
