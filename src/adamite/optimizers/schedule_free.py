"""Schedule-free AdamW: its class and its update. `state/evaluation.py` swaps the weights for `eval()`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.engine import counters
from adamite.engine.listing import listings
from adamite.kernels.batch import State
from adamite.kernels.safeguards import Safeguards
from adamite.kernels.tensor_ops.load_store import copy_unless
from adamite.maths import modifiers
from adamite.maths.coefficients import Scalar, select, widest_float
from adamite.maths.tracing.groups import Group
from adamite.optimizers import values
from adamite.optimizers.arguments import AllOptions
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.state import evaluation, legacy


class _Progress(NamedTuple):
    """What a group keeps, under these keys. All its parameters share it, with a gradient or without."""

    k: Any = 0
    scheduled_lr: Any = 0.0
    lr_max: Any = -1.0
    weight_sum: Any = 0.0


def _next(group: Mapping[str, Any]) -> tuple[_Progress, Scalar]:
    """Return a group's progress after the coming step, and the share of that step in the average."""
    step = group["k"] + 1
    lr = group["lr"] * (step / select(step < group["warmup_steps"], group["warmup_steps"], step))
    lr_max = select(lr > group["lr_max"], lr, group["lr_max"])
    weight = step ** group["r"] * lr_max ** group["weight_lr_power"]
    total = group["weight_sum"] + weight
    return _Progress(step, lr, lr_max, total), weight / select(total != 0, total, 1.0)


def _betas(name: str, value: Any) -> Any:
    pair = values.betas(name, value)
    values.positive("betas[0]", pair[0], label="beta parameter at index 0")  # The average divides by it.
    return pair


def _any_float(name: str, value: Any) -> float:
    return float(values.signed(name, value))


class AdamWScheduleFree(BuiltInOptimizer):
    """Schedule-free AdamW (Defazio et al., 2024), in place of the class in `schedulefree`.

    It needs no scheduler. Call `train()` before training, and `eval()` before evaluating or saving the model.
    In between, the parameters hold y, which lies between z and the average x of all z so far:

        z ← z − γ·(g / (√(v/(1 − β₂ᵗ)) + ε) + λ·y)        γ = lr·min(1, t / warmup_steps)
        x ← x + c·(z − x)                                 c = wₜ / (w₁ + … + wₜ)
        y = β₁·x + (1 − β₁)·z

    A 16-bit parameter has [a master](precision.md#master_weights) by default, because rounding errors would
    add up in x. `master_weights=False` does without it, and True keeps v in float32 too.

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The learning rate.
        betas: β₁, which must be above 0, and β₂.
        eps: ε.
        weight_decay: λ.
        warmup_steps: The steps in which the rate rises from zero.
        r: wₜ has the factor tʳ.
        weight_lr_power: Its other factor is the highest γ so far, to this power.
        foreach: As in [`Adam`][adamite.Adam].
        **options: As for `Adam`. Of those that change the update, it takes `clipping_threshold`.
    """

    _optional_keys = (modifiers.CLIPPING,)
    _setting_checks: ClassVar = {
        "betas": _betas,
        "warmup_steps": values.number,
        "train_mode": values.flag,
        "k": values.whole_number,
        **dict.fromkeys(("r", "weight_lr_power", *_Progress._fields[1:]), _any_float),
    }
    # The average is implied by y and z, so it takes in the rounding errors of both. No gradient corrects
    # them, because a step has an ever smaller share in it.
    _has_masters_by_default = True
    _can_be_in_graph = False  # A compiled graph would have each value of `k` as a constant.

    def __init__(  # type: ignore[misc]
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        **options: Unpack[AllOptions],
    ) -> None:
        settings: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "r": r}
        settings |= {"warmup_steps": warmup_steps, "weight_lr_power": weight_lr_power, "foreach": foreach}
        settings |= _Progress()._asdict() | {"train_mode": False}
        super().__init__(params, settings, **options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        return {"z": p.clone(), "exp_avg_sq": torch.zeros_like(p)}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        (beta1, beta2), ((step, lr, *_), share) = group["betas"], _next(group)
        v = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * g * g
        divisor = (1 - beta2**step) ** -0.5 * v.sqrt() + group["eps"]
        direction = modifiers.clip_update(g / divisor, g, divisor, group) + group["weight_decay"] * p
        z = torch.where(state["step"] == 1, p, state["z"])  # Weights may have been loaded since `init_state`.
        state["z"] = z - lr * direction
        return torch.sub(p.lerp(z, share), lr * (1 - beta1 * (1 - share)) * direction)

    def train(self) -> None:
        """Give the parameters the weights that are trained. After `eval()` they have every bit back."""
        self._switch(to_training=True)

    def eval(self) -> None:
        """Give the parameters the average. Until `train()`, the state has a copy of what they held.

        Inside `ema_weights`, this and `train()` take effect when that block ends.
        """
        self._switch(to_training=False)

    def _switch(self, to_training: bool) -> None:
        if self._runtime_state.holds_ema:  # The end of `ema_weights` would undo it.
            self._runtime_state.after_ema.append(partial(self._switch, to_training))
            return
        groups = [group for group in self.param_groups if group["train_mode"] != to_training]
        members: dict[Tensor, tuple[State, Any, Any]] = {
            param: (self.state[param], self._options_for_group(group), group["betas"][0])
            for group in groups
            for param in group["params"]
            if self.state.get(param, {}).get("step")
        }
        if members:
            (evaluation.leave if to_training else evaluation.enter)(members)
        for group in groups:
            group["train_mode"] = to_training

    def state_dict(self) -> dict[str, Any]:
        """Return the state and the groups, in torch's format."""
        self._mark_new_counts()
        return super().state_dict()

    @torch.inference_mode()  # In which any tensor may be written.
    def _mark_new_counts(self) -> None:
        """Write a `step` of 0 as −0 in a group that has never stepped, and as +0 in any other.

        `schedulefree` saves no `step`. A distributed load of its file leaves ours at 0, and the next update
        would discard z. The sign tells such a count from a 0 that a file really holds.
        """
        for _, _, group, _, state in listings(self.param_groups, self.state):
            if isinstance(step := state.get("step"), Tensor):
                is_new = not isinstance(group["k"], Tensor) and group["k"] == 0
                step.masked_fill_(step == 0, -0.0 if is_new else 0.0)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._align_groups()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._align_groups()

    def _align_groups(self) -> None:
        """Put all groups in one mode. `schedulefree` trains a late group, but does not mark it so."""
        for group in self.param_groups:
            group["train_mode"] = self.param_groups[0]["train_mode"]
        self._place_progress(self.param_groups)

    def _place_progress(self, groups: Sequence[Group]) -> None:
        """Move a group's progress to the device if its counters are there, so that a step need not wait."""
        for group in groups:
            if not group["params"] or ((param := group["params"][0]).is_cpu and not group["capturable"]):
                continue
            is_on_device = isinstance(group["lr"], Tensor) and not group["lr"].is_cpu
            if is_on_device or counters.are_created_on_device(param, self._options_for_group(group)):
                place = partial(torch.as_tensor, dtype=widest_float(param.device), device=param.device)
                group.update({key: place(group[key]) for key in _Progress._fields})

    def _prepare_groups_for_update(self, groups: Sequence[Group]) -> None:
        if not all(group["train_mode"] for group in groups):
            raise RuntimeError(
                f"{type(self).__name__} is not in train mode: call optimizer.train() before training, and "
                "optimizer.eval() before evaluating or saving the model. To create its state for a "
                "distributed checkpoint, call adamite.init_state(optimizer)"
            )
        self._place_progress(groups)

    @torch.no_grad()
    def _update_groups_after_step(self, safeguards: Safeguards, norm: Tensor | None) -> None:
        skip = safeguards.skips(norm)
        for group in self.param_groups:
            progress = _next(group)[0]._asdict()
            if isinstance(group["k"], Tensor):
                for key, value in progress.items():
                    copy_unless(skip, group[key], value)
            elif not skip:
                group.update({key: x if key == "k" else float(x) for key, x in progress.items()})

    def _read_saved_group(self, saved: Group, states: list[Any], live: Group) -> tuple[Group, list[Any]]:
        states = legacy.with_step([*map(self._without_unloaded_step, states)], saved.get("k"))
        return super()._read_saved_group(saved, states, live)

    def _without_unloaded_step(self, state: Any) -> Any:
        """Leave out a count that was not loaded although the rest was, so that the group's is taken.

        Only a count of −0 can be one: see `_mark_new_counts`.
        """
        step = state.get("step") if isinstance(state, Mapping) else None
        if not isinstance(step, Tensor) or step.is_meta or not step.eq(0).logical_and(step.signbit()).all():
            return state
        # The file may lack this parameter altogether. If a copy was filled, only the values can show that.
        v, saved_versions = state.get("exp_avg_sq"), self._runtime_state.saved_versions
        if saved_versions.was_written(v) or (isinstance(v, Tensor) and not v.is_meta and v.any()):
            return {key: value for key, value in state.items() if key != "step"}
        return state
