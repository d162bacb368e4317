"""`AdamOptimizer`, which turns Caffe2's settings into the options and groups of an ordinary step.

`settings.py` checks the groups, `policies.py` gives the learning rate, and `rules.py` has the updates.
"""

import warnings
from collections.abc import Iterable
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from adamite import _torch
from adamite.compat.caffe2 import policies, rules, settings
from adamite.engine.listing import describe, params_in
from adamite.kernels import sparse
from adamite.kernels.batch import Batch, Options, ParamTensors, State
from adamite.maths.coefficients import Clock, Hyperparameters
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.program import CommonScalars
from adamite.optimizers import arguments, step, values
from adamite.optimizers.adam_family import AdamFamily
from adamite.optimizers.radam import radam_step_size
from adamite.optimizers.sparse_adam import sparse_adam_step_size
from adamite.state.conform import replace_contents

# Keys that a user might expect to work in a group. They are ignored, with a warning.
_IGNORED_IN_GROUPS = {"weight_decay", "engine", "iter_val", "amsgrad", "maximize"}


class _Run(NamedTuple):
    """Consecutive parameters of one group whose gradients are all dense or all sparse.

    The two kinds follow different formulas, so the engine gets each run as a group of its own. The runs keep
    the parameters in order, on which an adapted rate depends.
    """

    positions: list[int]
    options: Options
    group: Group


class AdamOptimizer(AdamFamily):
    """Caffe2's Adam as a torch optimizer, for dense and sparse gradients.

    One counter n serves all parameters. With η = alpha·policy(n), and t = n + 1:

        p ← p − η · √(1 − β₂ᵗ)/(1 − β₁ᵗ) · m / (√v + ε)

    Groups hold `alpha` as `lr`, the two betas as `betas` and `epsilon` as `eps`, so torch's
    schedulers work. A group may be given with either set of names.

    Args:
        params: Tensors, `(name, tensor)` pairs, or dicts that define groups.
        alpha: The base rate. At or below zero, the parameters are frozen for good.
        beta1: β₁.
        beta2: β₂.
        epsilon: ε.
        policy: The name of one of Caffe2's rate policies.
        use_lr_adaption: Change η after each parameter, by how its gradient and direction agree.
        lr_alpha: The size of that change.
        normalized_lr_adaption: Scale η by the cosine between the two, instead of adding their product.
        sparse_dedup_aggregator: `"sum"` or `"mean"`. With None, a row is updated once for each listing.
        rowWise: Keep one second moment for each row. Gradients must be sparse.
        engine: Ignored, as it is by Caffe2.
        enableRAdam: Rectify the updates of sparse gradients.
        use_smart_decay: Let a sparse row catch up on the decay that it has missed.
        iter_val: The starting value of n.
        legacy_quirks: If False, t = n and an adapted rate carries into the next step.
        **kwargs: The policy's keywords.
    """

    _algorithm = rules.ADAPTIVE
    _group_keys = tuple(settings.CHECKS)
    _optional_keys = ()
    _option_keys = (*AdamFamily._option_keys, "rowWise", "sparse_dedup_aggregator")
    _setting_checks = settings.CHECKS
    _has_plain_step = False

    def __init__(
        self,
        params: ParamsT,
        alpha: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        policy: str = "fixed",
        use_lr_adaption: bool = False,
        lr_alpha: float = 0.01,
        normalized_lr_adaption: bool = True,
        sparse_dedup_aggregator: str | None = None,
        rowWise: bool = False,
        engine: str = "",
        enableRAdam: bool = False,
        use_smart_decay: bool = False,
        iter_val: int = 0,
        *,
        legacy_quirks: bool = True,
        **kwargs: Any,
    ) -> None:
        self._warned: set[str] = set()
        self._policy_keywords = kwargs
        defaults = {
            "alpha": alpha,
            "beta1": beta1,
            "beta2": beta2,
            "epsilon": epsilon,
            "policy": policy,
            "use_lr_adaption": use_lr_adaption,
            "lr_alpha": lr_alpha,
            "normalized_lr_adaption": normalized_lr_adaption,
            "sparse_dedup_aggregator": sparse_dedup_aggregator,
            "rowWise": rowWise,
            "enableRAdam": enableRAdam,
            "use_smart_decay": use_smart_decay,
            "legacy_quirks": legacy_quirks,
            "iteration": iter_val,
            "adaption": rules.UNADAPTED,
            "frozen": False,
        }
        AdamFamily.__init__(self, params, settings.with_torch_names(defaults, {}), {})
        unused = [
            key for key in kwargs if key in defaults or key in self.defaults or not self._in_a_group(key)
        ]
        for key in unused + (["engine"] if engine else []):
            self._warn_once(f"{key} is ignored, as it is by Caffe2")

    def _in_a_group(self, key: str) -> bool:
        return any(key in group for group in self.param_groups)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_warned": self._warned, "_policy_keywords": self._policy_keywords}

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"AdamOptimizer: {message}", stacklevel=3)

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        group = arguments.checked(settings.with_torch_names(param_group, self.defaults), settings.CHECKS)
        group["frozen"] = bool(group.get("lr", self.defaults["lr"]) <= 0)
        if self.param_groups:
            group["iteration"] = self.param_groups[0]["iteration"]
        keywords = settings.check_combination(self._policy_keywords | self.defaults | group)
        for key in keywords.zeroed:
            self._warn_once(f"the policy's {key} is not given, so it is 0, as in Caffe2")
        for key in group.keys() - keywords.used.keys():
            if key in _IGNORED_IN_GROUPS:
                self._warn_once(f"{key} is ignored in a group")
            elif policies.KEYWORD.fullmatch(str(key)):
                self._warn_once(f"{key} is ignored in a group whose policy does not take it")
        super().add_param_group(group | keywords.used)

    def scale_learning_rate(self, scale: float) -> None:
        """Multiply the rate of every group, from the next step on."""
        factor = float(values.number("scale", scale))
        for group in self.param_groups:
            group["lr"] = group["lr"] * factor
            group["adaption"] = (group["adaption"][0], group["adaption"][1] * factor)

    @_torch.outside_dynamo
    def _update_parameters(self) -> None:
        """Step all groups that are not frozen, then save their adapted rates and count the iteration."""
        params = params_in(self.param_groups)
        rates: list[tuple[Group, rules.AdaptedRate]] = []
        runs: list[_Run] = []
        stop = 0
        for group in self.param_groups:
            start, stop = stop, stop + len(group["params"])
            if not group["frozen"]:
                rate = rules.AdaptedRate(group)
                rates.append((group, rate))
                runs += self._split_into_runs(group, rate, params, range(start, stop))

        step.step(self, self._batch_of_runs(runs, params))
        for group, rate in rates:
            group["adaption"] = rate.factor, rate.shift
        for group in self.param_groups:
            group["iteration"] += 1

    def _split_into_runs(
        self, group: Group, rate: rules.AdaptedRate, params: list[Tensor], positions: range
    ) -> list[_Run]:
        """Check the gradients of a group, which has `positions` in `params`, and list its runs."""
        grads = {position: grad for position in positions if (grad := params[position].grad) is not None}
        for position, grad in grads.items():
            self._check_gradient(group, grad, position)
        return [
            _Run([*members], *self._engine_settings(group, is_sparse, rate, params))
            for is_sparse, members in groupby(grads, lambda position: grads[position].is_sparse)
        ]

    def _batch_of_runs(self, runs: list[_Run], params: list[Tensor]) -> Batch:
        positions = [position for run in runs for position in run.positions]
        group_ids = [group_id for group_id, run in enumerate(runs) for _ in run.positions]
        options, groups = [run.options for run in runs], [run.group for run in runs]
        with_grads = [params[position] for position in positions]
        return step.batch_of(self, with_grads, positions, group_ids, options, groups)

    def _make_engine_options(self, group: Group) -> Options:
        options = super()._make_engine_options(group)
        state = options.state._replace(sparse="rowwise" if group["rowWise"] else "lazy")
        return options._replace(state=state, duplicates=group["sparse_dedup_aggregator"] or "each")

    @_torch.outside_dynamo
    def _add_derived_keys(self, groups: Iterable[Group]) -> None:
        for group in groups:
            replace_contents(group, settings.with_torch_names(group, {}))

    def _finish_loaded_state(self, state: State, param: Tensor) -> State:
        if "last_seen" not in state:
            return state
        last_seen = torch.as_tensor(state["last_seen"], device=param.device)
        if last_seen.shape != param.shape[:1] or last_seen.is_floating_point():
            raise ValueError(f"last_seen must hold an integer for each of {len(param)} rows")
        return state | {"last_seen": last_seen.long()}

    def _engine_settings(
        self, group: Group, is_sparse: bool, rate: rules.AdaptedRate, params: list[Tensor]
    ) -> tuple[Options, Group]:
        """Return the options and the group under which the engine updates one run."""
        options, run_group = self._options_for_group(group), settings.rounded_to_float32(group)
        (beta1, beta2), bias_step = run_group["betas"], _bias_step(group)
        formula = radam_step_size if is_sparse and group["enableRAdam"] else sparse_adam_step_size
        # With a rate of 1, the step size is the bias correction alone, and RAdam's rectification.
        correction = formula(Clock(bias_step), Hyperparameters(1.0, beta1, beta2, run_group["eps"]))
        algorithm = rules.ADAPTIVE if correction.root_scale else rules.MOMENTUM_ONLY
        if group["use_lr_adaption"]:
            run_group["lr"] = correction.momentum
            run_group["update"] = partial(rate.update, algorithm, options.duplicates)
        elif group["use_smart_decay"] and is_sparse:
            run_group["lr"] = rate.policy_rate
            run_group["update"] = partial(self._decay_smartly, params, bias_step, options.duplicates)
        else:
            run_group["lr"] = correction.momentum * rate.policy_rate
        return options._replace(rule=rules.rule_for(algorithm, "update" in run_group)), run_group

    def _decay_smartly(
        self,
        params: list[Tensor],
        bias_step: int,
        duplicates: str,
        tensors: ParamTensors,
        formats: Formats,
        scalars: CommonScalars,
        group: Group,
    ) -> None:
        param = params[tensors.position]
        decay = partial(rules.decay_smartly, _last_seen(self.state[param], param), bias_step, group)
        sparse.update_rows(tensors, formats, scalars, duplicates, decay)

    def _check_gradient(self, group: Group, grad: Tensor, position: int) -> None:
        """Refuse a gradient that the group's settings cannot take, and warn of settings that it ignores."""
        if not grad.is_sparse:
            if group["rowWise"]:
                raise RuntimeError(f"{describe(self.param_groups, position)}: rowWise needs sparse gradients")
            for key in ("enableRAdam", "use_smart_decay", "sparse_dedup_aggregator"):
                if group[key]:
                    self._warn_once(f"{key} is ignored for dense gradients, as it is by Caffe2")
        elif grad.sparse_dim() != 1:
            raise RuntimeError(
                f"{describe(self.param_groups, position)}: its gradient must list rows; use to_sparse(1)"
            )
        elif (aggregator := group["sparse_dedup_aggregator"]) not in (None, "sum", "mean"):
            raise ValueError(f"sparse_dedup_aggregator must be 'sum', 'mean' or None, not {aggregator!r}")


def _last_seen(state: State, param: Tensor) -> Tensor:
    """Return the step at which each row was last updated, creating that state or moving it as needed."""
    if "last_seen" not in state:
        state["last_seen"] = torch.zeros(param.shape[:1], dtype=torch.int64)
    steps: Tensor = state["last_seen"].to(param.device, torch.int64)
    state["last_seen"] = steps
    return steps


def _bias_step(group: Group) -> int:
    """Return the bias correction's t. Caffe2 counts a step before making it, and its kernels add one more."""
    return int(group["iteration"]) + (2 if group["legacy_quirks"] else 1)
