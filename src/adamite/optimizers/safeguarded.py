"""An optimizer's side of clipping, skipping and unscaling: the settings, and what steps report back."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from adamite import _torch
from adamite.optimizers.arguments import NOT_PER_GROUP
from adamite.optimizers.freed_grad import needs_all_gradients
from adamite.optimizers.report import Report
from adamite.optimizers.schema import Schema
from adamite.optimizers.stepping import Stepper


class Safeguarded(_torch.Optimizer):
    """Part of `Optimizer`, which gives it the attributes below."""

    _schema: Schema
    _stepper: Stepper
    _report: Report
    _is_under_zero = False
    _has_plain_step: ClassVar[bool]
    # The safeguards whose names a subclass has given to arguments of its own constructor.
    _named_by_subclass: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._named_by_subclass |= _torch.constructor_arguments(cls).intersection(NOT_PER_GROUP)

    def _safeguards_assigned_early(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """What a subclass assigned before it called `__init__`, to be taken as arguments.

        A subclass that takes such an argument and does not hand it on sees to that job itself, as BertAdam
        does with `max_grad_norm=-1`. The name then stays in `vars(self)`, as an ordinary attribute.
        """
        ours = {key for key in NOT_PER_GROUP if getattr(type(self), key) is getattr(Safeguarded, key)}
        kept = (ours & self._named_by_subclass) - options.keys()
        for key in kept:
            vars(self).setdefault(key, None)
        return {key: vars(self).pop(key) for key in ours - kept if key in vars(self)}

    @property
    def max_grad_norm(self) -> float | None:
        """The constructor's argument. It can be set at any time, and is checked in the same way."""
        limit: float | None = self._safeguard("max_grad_norm")
        return limit

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        self._set_safeguard("max_grad_norm", value)

    @property
    def skip_nonfinite(self) -> bool:
        """The constructor's argument. It can be set at any time, and is checked in the same way."""
        skips: bool = self._safeguard("skip_nonfinite")
        return skips

    @skip_nonfinite.setter
    def skip_nonfinite(self, value: bool) -> None:
        self._set_safeguard("skip_nonfinite", value)

    def _itself(self) -> "Safeguarded":
        """The real optimizer.

        Lightning's wrappers make themselves a subclass of the optimizer that they hold.
        """
        inner = getattr(self, "optimizer", None)
        return inner if "_stepper" not in vars(self) and isinstance(inner, Safeguarded) else self

    def _safeguard(self, key: str) -> Any:
        itself = self._itself()
        return vars(itself)[key] if key in vars(itself) else itself._schema.unsaved[key]

    def _set_safeguard(self, key: str, value: Any) -> None:
        # A subclass may keep the name for itself, or have yet to call `__init__`.
        if key in vars(self) or not hasattr(self, "_stepper"):
            vars(self)[key] = value
            return
        if self._itself() is not self:
            setattr(self._itself(), key, value)
            return
        value = self._schema.checks()[key](key, value)
        self._check_safeguard(key, value)
        if value and self._stepper.before_step is not None:
            raise ValueError(needs_all_gradients(key))
        self._schema.set_unsaved(key, value)
        if not any(self._schema.unsaved[key] for key in NOT_PER_GROUP):
            self._report.grad_norm = None

    def _check_safeguard(self, key: str, value: Any) -> None:
        if value and self._is_under_zero:
            raise ValueError(
                f"{key} does not work under ZeroRedundancyOptimizer, where each rank's optimizer sees "
                "only some of the gradients"
            )
        if value and not self._has_plain_step:
            raise ValueError(f"{type(self).__name__} does not support {key}")

    def _ensure_report(self) -> Report:
        """A subclass may assign `grad_norm` or `skipped_steps` before it calls `__init__`."""
        if "_report" not in vars(self):
            self._report = Report()
        return self._report

    @property
    def grad_norm(self) -> Tensor | None:
        """The last step's gradient norm before clipping, as a float64 tensor.

        None until a step with `max_grad_norm` or `skip_nonfinite` has measured one.
        """
        return self._report.grad_norm

    @grad_norm.setter
    def grad_norm(self, value: Tensor | None) -> None:
        self._ensure_report().grad_norm = value

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps `skip_nonfinite` has skipped, as an int64 tensor."""
        return self._report.skipped_steps

    @skipped_steps.setter
    def skipped_steps(self, value: Tensor | int) -> None:
        # The tensor is refilled and not replaced, because a captured graph may still use it.
        self._ensure_report().skipped_steps.fill_(int(value))

    def _announce_amp_support(self) -> None:
        # The step offers to unscale only with `fused=True`, because Lightning refuses to clip gradients for
        # an optimizer that does.
        if self._schema.options(self.defaults).fused:
            _torch.set_unscales_in_step(self, True)

    def _must_unscale(self) -> bool:
        # GradScaler refuses float16 gradients, because they would underflow in place.
        return self._has_plain_step and any(
            param.grad is not None and param.grad.dtype == torch.float16
            for group in self.param_groups
            if group.get("master_weights")
            for param in group["params"]
        )

    def _place_skip_count(self) -> None:
        """Move the count of skipped steps to the parameters' device.

        A traced or captured step could not move it.
        """
        params = (param for group in self.param_groups for param in group["params"] if self.state.get(param))
        if self._schema.unsaved["skip_nonfinite"] and (first := next(params, None)) is not None:
            self._report.skipped_steps_on(first.device)
