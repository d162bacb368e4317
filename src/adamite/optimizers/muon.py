"""Muon: its update and its class. The same class updates the rest of a model as AdamW does.

`update_rule` defines the update, one matrix at a time. By default `kernels/stacked.py` makes it for many at
once, from the two elementwise halves that are given here. `maths/newton_schulz.py` has the iteration.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite import _torch
from adamite.engine import shards
from adamite.engine.listing import describe, params_in
from adamite.kernels.batch import Batch
from adamite.kernels.stacked import DIRECTION, LAYOUT, Stacked
from adamite.maths import modifiers
from adamite.maths.formats.slots import PACKED
from adamite.maths.layouts import DEFAULT_LAYOUT
from adamite.maths.newton_schulz import Triple, orthogonalize, triples_for
from adamite.maths.rule import rule_of
from adamite.maths.tracing.groups import Group
from adamite.maths.traits import Traits
from adamite.optimizers import muon_layouts, muon_settings, values
from adamite.optimizers.adam import AdamW
from adamite.optimizers.adam_family import read_saved_adam_group
from adamite.optimizers.arguments import AllOptions
from adamite.optimizers.base import GroupKind, Optimizer
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.optimizers.muon_layouts import LAYOUTS
from adamite.optimizers.muon_settings import ADAMW_DEFAULTS, USE_MUON, uses_muon
from adamite.optimizers.values import Check
from adamite.state import keller_jordan, legacy

MOMENTUM = "momentum_buffer"
_ADAMW = GroupKind("AdamW", rule_of(AdamW), ("lr", "weight_decay", *ADAMW_DEFAULTS))
_FOR_ADAMW_ALONE = f"give it only to the groups that have {USE_MUON!r}: False"


class _Lookahead:
    """The pass before the products, which gives the matrix that is to be orthogonalized."""

    @staticmethod
    def first_state(p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        return {MOMENTUM: torch.zeros_like(p)}

    @staticmethod
    def update_rule(p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        m = state[MOMENTUM].lerp(g, 1 - group["momentum"])
        return g.lerp(m, group["momentum"]) if group["nesterov"] else m

    @staticmethod
    def _rule_traits() -> Traits:
        return Traits(name="Muon", counts_steps=False, counts_on_device=True)


class _Move:
    """The pass after the products, which updates the momentum and the weight."""

    @staticmethod
    def first_state(p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        return {MOMENTUM: torch.zeros_like(p), DIRECTION: torch.zeros_like(p)}

    @staticmethod
    def update_rule(p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        state[MOMENTUM] = state[MOMENTUM].lerp(g, 1 - group["momentum"])
        decay = modifiers.decay_factor(p, state[DIRECTION], group["lr"], group["weight_decay"], group)
        moved: Tensor = p * decay - group["lr"] * modifiers.apply_caution(state[DIRECTION], g, group)
        return moved

    @staticmethod
    def _rule_traits() -> Traits:
        return Traits(name="Muon", counts_on_device=True)


class _Kernel(Stacked):
    before, after = rule_of(_Lookahead), rule_of(_Move)


class Muon(BuiltInOptimizer, torch.optim.Muon):  # type: ignore[misc]
    """Muon (Jordan et al., 2024), in place of `torch.optim.Muon`, and AdamW for the rest of the model.

        m ← μ·m + (1 − μ)·g
        p ← p·(1 − lr·λ) − lr·s·orthogonalized(μ·m + (1 − μ)·g)

    In a group that says `"use_muon": True`, a 3-D tensor is a batch of matrices, and a larger one is
    flattened to (outputs, the rest). A group with `"use_muon": False` is updated as by
    [`AdamW`][adamite.AdamW]. [`muon_groups`][adamite.muon_groups] makes both groups, and
    [the manual](muon.md) has their settings.

    Args:
        params: Matrices, `(name, matrix)` pairs, or dicts that define groups.
        lr: The learning rate.
        weight_decay: λ.
        momentum: μ.
        nesterov: False orthogonalizes m itself.
        ns_coefficients: The three coefficients of the Newton-Schulz iteration, a list with three for each
            iteration, or `"polar_express"`.
        eps: The least norm that the iteration divides its input by.
        ns_steps: How many iterations there are, below 100.
        adjust_lr_fn: How s follows from a matrix's shape: √max(1, outputs / inputs) for None and
            `"original"`, √(outputs / inputs) for `"spectral_unclamped"`, and 0.2·√max(outputs, inputs) for
            `"match_rms_adamw"`, which suits the rates of AdamW. `"last_two_sizes"` is `"original"` on the
            last two sizes of the tensor, which is how Keller Jordan's classes scale a convolution.
        process_group: Under DistributedDataParallel, the ranks that share out the matrices. They must all
            have the same parameters and gradients. FSDP2's ranks share them without this.
        **options: As for [`Adam`][adamite.Adam]. `foreach=False` takes one matrix at a time in bfloat16, and
            so gives torch's bits. `clipping_threshold`, packed moments and `fused=True` are for the groups of
            AdamW alone.
    """

    # torch's Muon lacks the last three, and distributed checkpoints need the same keys on both sides.
    _optional_keys = (*modifiers.MODIFIERS, "maximize", "foreach", "capturable")
    _option_keys = (*BuiltInOptimizer._option_keys, USE_MUON)
    _watched_keys = (*BuiltInOptimizer._watched_keys, "state_dtype", "foreach")
    _setting_checks: ClassVar = {USE_MUON: values.flag}
    _group_keys = (
        *("lr", "weight_decay", "momentum", "nesterov"),
        *("ns_coefficients", "eps", "ns_steps", "adjust_lr_fn"),
    )
    # A process group cannot be pickled, so a copy of the optimizer does all the work by itself.
    _process_group: Any = None
    # ZeroRedundancyOptimizer gives this rank some of a group's parameters, but the names of all. These are
    # the places of this rank's among those names, by the index of the group.
    _places_under_zero: Mapping[int, Sequence[int]] = {}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Triple | Sequence[Triple] | Literal["polar_express"] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        **options: Unpack[AllOptions],
    ) -> None:
        if process_group is not None:
            self._process_group = muon_settings.checked_process_group(process_group)
        given = lr, weight_decay, momentum, nesterov, ns_coefficients, eps, ns_steps, adjust_lr_fn
        self._set_up(params, dict(zip(Muon._group_keys, given)), options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        return {MOMENTUM: torch.zeros_like(p)}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        # This rule is never fused, so it saves memory by working in place.
        lr, momentum = group["lr"], group["momentum"]
        stacks_of = partial(group.get(LAYOUT, DEFAULT_LAYOUT).stacks, adjustment=group["adjust_lr_fn"])
        triples = triples_for(group["ns_coefficients"], group["ns_steps"])

        m = state[MOMENTUM].lerp_(g, 1 - momentum)
        direction = g.lerp(m, momentum) if group["nesterov"] else m.clone()
        # Autograd allows no write into the views that iterating over a stack gives.
        for matrix in (stack[i] for stack, _ in stacks_of(direction) for i in range(len(stack))):
            matrix.copy_(orthogonalize(matrix.flatten(1), triples, group["eps"]).view_as(matrix))

        p.mul_(modifiers.decay_factor(p, direction, lr, group["weight_decay"], group))
        direction = modifiers.apply_caution(direction, g, group)
        for (weights, factor), (directions, _) in zip(stacks_of(p), stacks_of(direction)):
            if isinstance(lr, Tensor):  # A tensor cannot be an `alpha` without being read back.
                weights.addcmul_(directions, -lr * factor)
            else:
                weights.sub_(directions, alpha=lr * factor)
        return p

    @classmethod
    def _rule_traits(cls) -> Traits:
        # With counters on the host, `caution` or a tensor `lr` would make the passes wait for a GPU.
        return Traits(kernel=_Kernel, counts_on_device=True)

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        # The caller's dict changes only if it is accepted.
        group, index = dict(param_group), len(self.param_groups)
        zero = _torch.calling_zero() if self._is_under_zero and _torch.called_by_zero() else None
        if not values.flag(USE_MUON, group.get(USE_MUON, True)):
            own = group if zero is None else muon_settings.without_inherited(group, zero.defaults)
            group |= muon_settings.adamw_defaults(self.defaults, self.param_groups) | own
        Optimizer.add_param_group(self, group)

        # ZeRO has the whole group, and overwrites this one's settings with its own before every step.
        whole = group if zero is None else zero.param_groups[index]
        whole |= {key: group[key] for key in ("lr", "eps")}
        if isinstance(found := param_group.get(LAYOUTS), muon_layouts.FoundLayouts):
            muon_layouts.settle(whole, found)
            group |= {key: whole[key] for key in whole.keys() & {"param_names", LAYOUTS}}
        if zero is not None:
            places = muon_layouts.places_under_zero(group, whole)
            self._places_under_zero = {**self._places_under_zero, index: places}

        try:
            if uses_muon(group):
                self._check_matrices(group)
                muon_layouts.check(group, self._places_under_zero.get(index))
        except (TypeError, ValueError, RuntimeError):
            self.param_groups.pop()
            raise
        param_group.clear()
        param_group |= group
        self.param_groups[index] = param_group

    def _check_matrices(self, group: Group) -> None:
        """Refuse a parameter of the last group that Muon cannot update. Callers match torch's words."""
        first = len(params_in(self.param_groups[:-1]))
        for position, param in enumerate(group["params"], first):
            name = partial(describe, self.param_groups, position)
            advice = f"Give its group {USE_MUON!r}: False, as muon_groups(model) does"
            if param.dim() < 2 or (param.dim() > 2 and USE_MUON not in group):
                if param.dim() > 2:
                    advice = f"Give its group {USE_MUON!r}: True for Muon, or False for AdamW"
                raise ValueError(
                    f"{name()}: Muon only supports 2D parameters, not {(*param.shape,)}. {advice}"
                )
            if param.is_complex():
                raise RuntimeError(f"{name()}: Muon does not support complex parameters. {advice}")
            if self._process_group is not None and shards.is_distributed(param):
                raise ValueError(f"{name()} is a DTensor, whose mesh shares out the work: omit process_group")

    def state_dict(self) -> dict[str, Any]:
        state_dict = super().state_dict()
        for group in state_dict.get("param_groups", ()):
            muon_layouts.encode(group)
        return state_dict

    def _kind_of_group(self, group: Mapping[str, Any]) -> GroupKind:
        return self._group_kind if uses_muon(group) else _ADAMW

    def _checks_for_group(self, group: Group, for_checkpoint: bool = False) -> dict[str, Check]:
        checks = super()._checks_for_group(group, for_checkpoint)
        return checks | muon_settings.CHECKS | {LAYOUTS: muon_layouts.checked} if uses_muon(group) else checks

    def _add_derived_keys(self, groups: Iterable[Group]) -> None:
        for group in groups:
            if "momentum" in group and not uses_muon(group):
                # Only a scheduler that cycles the momentum means AdamW's too. It marks every group so.
                momentum = group.pop("momentum")
                if "max_momentum" in group:
                    group["betas"] = momentum, group["betas"][1]
            super()._add_derived_keys([group])

    def _first_peak_lr(self, group: Group) -> Any:
        """Return the group's own rate, because the rates of Muon and of AdamW are far apart."""
        return float(next(group[key] for key in ("max_lr", "initial_lr", "lr") if key in group))

    def _check_edited_groups(self, groups: Sequence[Group]) -> None:
        super()._check_edited_groups(groups)
        for group in filter(uses_muon, groups):
            muon_settings.check_iterations(group)
            if group.get("state_dtype") == PACKED:
                raise RuntimeError(
                    f"state_dtype='packed' needs two moments, and Muon has one: {_FOR_ADAMW_ALONE}, or use "
                    "state_dtype=torch.bfloat16"
                )
            is_plain = group.get("foreach") is False or not self._group_kind.rule.traits.kernel
            if is_plain and self._process_group is not None:
                raise ValueError("process_group cannot be used with foreach=False or another update_rule")

    def _check_modifier(self, key: str, group: Group) -> None:
        if key == modifiers.CLIPPING and uses_muon(group):
            raise ValueError(
                f"{key} has no meaning for Muon, whose update is already normalized: {_FOR_ADAMW_ALONE}"
            )
        super()._check_modifier(key, group)

    def _prepare_groups_for_update(self, groups: Sequence[Group]) -> None:
        for group in filter(uses_muon, groups):
            muon_settings.check_before_step(group)
            if not isinstance(group.get(LAYOUTS, {}), dict):  # ZeRO copies a saved group as it is.
                group[LAYOUTS] = muon_layouts.checked(LAYOUTS, group[LAYOUTS])

    def _batch_for_engine(self, batch: Batch) -> Batch:
        if self._process_group is None and not any(LAYOUTS in group for group in self.param_groups):
            return batch
        return muon_layouts.regrouped(batch, self.param_groups, self._places_under_zero, self._process_group)

    def _groups_for_loading(self, saved_groups: list[Group]) -> list[Group]:
        return muon_layouts.split_as_saved(self.param_groups, saved_groups)

    def _read_saved_group(self, saved: Group, states: list[Any], live: Group) -> tuple[Group, list[Any]]:
        if not uses_muon(live):
            return read_saved_adam_group(_ADAMW, saved, states, live), states
        if "conv_mode" in saved:
            raise ValueError(f"it was saved by timm's Muon, not by {type(self).__name__}")
        if keller_jordan.is_his_muon_group(saved):
            states = keller_jordan.in_live_order(states, live["params"])
            saved = keller_jordan.completed(saved, live["params"])
        if any(param.dim() > 2 for param in live["params"]):
            saved = saved | {USE_MUON: True}
        index = next(index for index, group in enumerate(self.param_groups) if group is live)
        loaded = {"param_names": live.get("param_names", ()), **saved, "params": live["params"]}
        muon_layouts.check(loaded, self._places_under_zero.get(index))
        return saved, legacy.with_step(states, 1)  # The update needs no count, so torch keeps none.

    def _warnings_for_loaded_group(self, index: int, saved: Group, loaded: Group, live: Group) -> list[str]:
        warnings = super()._warnings_for_loaded_group(index, saved, loaded, live)
        return warnings + muon_layouts.warnings_for_load(index, loaded, live)
