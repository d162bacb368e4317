"""SGD: its class, with its state and its update, and its function."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from adamite.kernels.batch import State
from adamite.maths import modifiers
from adamite.maths.adam import add_scaled
from adamite.maths.coefficients import may_be_nonzero, select
from adamite.maths.formats.slots import OPTIONAL_STEP, STEP, Slot
from adamite.maths.rule import rule_of
from adamite.maths.tracing.groups import Group
from adamite.maths.traits import Traits
from adamite.optimizers import sparse_weights, values
from adamite.optimizers.arguments import UpdateOptions
from adamite.optimizers.built_in import BuiltInOptimizer
from adamite.optimizers.list_step import counts_for_rounding, options_for, step_lists
from adamite.state import group_metadata

_BUFFER = "momentum_buffer"
# A key of `_unsaved`, which spares a step the search for parameters that are themselves sparse.
_HAS_SPARSE_WEIGHTS = "has_sparse_weights"


def refuse_sparse_decay(group: Mapping[str, Any]) -> str | None:
    """Weight decay would have to visit every row. Callers match torch's words."""
    if group["weight_decay"] == 0:
        return None
    return (
        "weight_decay option is not compatible with sparse gradients; give the optimizer or this group "
        "sparse='lazy' to decay only the rows in the gradient"
    )


def _migrated(saved: Any) -> Any:
    """Undo `_state_for_saving`, and drop the None that old releases of torch saved in place of a buffer."""
    if not isinstance(saved, Mapping):
        return saved
    state = {key: value for key, value in saved.items() if not (key == _BUFFER and value is None)}
    if isinstance(state.get(STEP.key), Mapping):
        del state[STEP.key]
        # A distributed load leaves the empty dict of a new optimizer beside the buffer that it has filled.
        if _BUFFER in state and not state[_BUFFER].any():
            state[STEP.key] = 0
    return state or None


class SGD(BuiltInOptimizer, torch.optim.SGD):
    """Stochastic gradient descent, in place of `torch.optim.SGD`.

        g ← g + λ·p
        b ← μ·b + (1 − τ)·g        (the first b is g itself)
        p ← p − lr·b               (with `nesterov`, p − lr·(g + μ·b))

    A sparse gradient gives the result of its dense form, and b is then sparse too.

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        lr: The learning rate.
        momentum: μ. Without it there is no b.
        dampening: τ.
        weight_decay: λ.
        nesterov: Look ahead along the momentum.
        **options: As for [`Adam`][adamite.Adam]. Of those that change the update, it takes `caution`.
    """

    _group_keys = (
        *("lr", "momentum", "dampening", "weight_decay", "nesterov"),
        *("maximize", "foreach", "differentiable", "fused"),
    )
    _optional_keys = (modifiers.CAUTION,)
    _option_keys = (*BuiltInOptimizer._option_keys, "dampening")
    _setting_checks: ClassVar = {"momentum": values.number, "dampening": values.fraction}
    _declared_slots: ClassVar = {_BUFFER: Slot(_BUFFER, may_be_sparse=True)}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[UpdateOptions],
    ) -> None:
        given = lr, momentum, dampening, weight_decay, nesterov, maximize, foreach, differentiable, fused
        if values.flag("nesterov", nesterov) and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        self._set_up(params, dict(zip(SGD._group_keys, given)), options)

    @classmethod
    def first_state(cls, p: Tensor, group: Mapping[str, Any]) -> dict[str, Tensor]:
        return {_BUFFER: torch.zeros_like(p)} if may_be_nonzero(group["momentum"]) else {}

    @classmethod
    def update_rule(cls, p: Tensor, g: Tensor, state: dict[str, Tensor], group: Mapping[str, Any]) -> Tensor:
        momentum, dampening = group["momentum"], group["dampening"]
        direction = g = add_scaled(g, group["weight_decay"], p)
        if momentum != 0 and _BUFFER in state:
            if "step" in state:
                dampening = select(state["step"] == 1, 0.0, dampening)
            direction = state[_BUFFER] = momentum * state[_BUFFER] + (1 - dampening) * g
            if group["nesterov"]:
                direction = g + momentum * direction
        return torch.sub(p, group["lr"] * modifiers.apply_caution(direction, g, group))

    @classmethod
    def _rule_traits(cls) -> Traits:
        return Traits(
            needs_count=lambda group: may_be_nonzero(group["dampening"]),
            sparse_problem=refuse_sparse_decay,
            may_flush=lambda group: 1.0,
        )

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if any(param.layout != torch.strided for param in param_group["params"]):
            self._unsaved[_HAS_SPARSE_WEIGHTS] = True

    def _update_parameters(self) -> None:
        if _HAS_SPARSE_WEIGHTS not in self._unsaved:
            return super()._update_parameters()
        with sparse_weights.updated_by_torch(self):
            return super()._update_parameters()

    def _state_for_saving(self, state: State, param: Tensor, group: Group) -> State:
        """Leave out a count that only `dampening` needs, since a distributed load demands every key.

        A count of 0 becomes an empty dict, which such a load does not demand.
        """
        options = self._options_for_group(group).state
        is_for_dampening = not OPTIONAL_STEP.is_present(param.dtype, options._replace(needs_count=False))
        if not (options.needs_count and is_for_dampening and STEP.key in state):
            return state
        entries = {key: value for key, value in state.items() if key != STEP.key}
        return entries if group_metadata.highest_step([state]) else entries | {STEP.key: {}}

    def _read_saved_group(self, saved: Group, states: list[Any], live: Group) -> tuple[Group, list[Any]]:
        return super()._read_saved_group(saved, [*map(_migrated, states)], live)


def sgd(
    params: list[Tensor],
    d_p_list: list[Tensor],
    momentum_buffer_list: list[Tensor | None],
    has_sparse_grad: bool = False,
    foreach: bool | None = None,
    fused: bool | None = None,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
    *,
    weight_decay: float,
    momentum: float,
    lr: float,
    dampening: float,
    nesterov: bool,
    maximize: bool,
) -> None:
    """One step of [`SGD`][adamite.SGD]. With momentum, it replaces each None in the list by a new buffer."""
    group = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
    group |= {"nesterov": bool(nesterov), "maximize": bool(maximize)}
    state: dict[str, Any] = counts_for_rounding(params)
    groups, buffers = [group], momentum_buffer_list
    if momentum != 0:
        state[_BUFFER] = buffers
        if any([buffer is None for buffer in buffers]):  # noqa: C419
            groups = [group | {"dampening": 0.0} if buffer is None else group for buffer in buffers]
            state[_BUFFER] = [torch.zeros_like(g) if x is None else x for x, g in zip(buffers, d_p_list)]
    is_differentiable = _needs_derivative(params, *d_p_list, *buffers, *group.values())
    paths = (None, False, True, None) if is_differentiable else (foreach, False, False, fused)
    options = options_for(_RULE, *paths, needs_count=STEP.key in state)
    step_lists(params, d_p_list, state, groups, options, grad_scale, found_inf)
    if momentum != 0:
        momentum_buffer_list[:] = state[_BUFFER]


def _needs_derivative(params: list[Tensor], *other_inputs: Any) -> bool:
    """Tell whether autograd would record the update. torch's function has no `differentiable` to say so."""
    if not torch.is_grad_enabled():
        return False
    inputs = [*[param for param in params if not param.is_leaf], *other_inputs]
    return any([isinstance(x, Tensor) and x.requires_grad for x in inputs])  # noqa: C419


_RULE = rule_of(SGD)
