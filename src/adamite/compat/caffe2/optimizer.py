import warnings
from collections.abc import Iterable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from adamite import _torch
from adamite.compat.caffe2 import policies, rules, settings
from adamite.engine.listing import describe, params_in
from adamite.kernels import sparse
from adamite.kernels.batch import Options, ParamTensors, State
from adamite.maths.coefficients import Clock, Hyperparameters
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.program import CommonScalars
from adamite.optimizers import arguments, step, values
from adamite.optimizers.adam_family import AdamFamily
from adamite.optimizers.radam import radam_step_size
from adamite.optimizers.sparse_adam import sparse_adam_step_size
from adamite.state.conform import replace_contents

_UNADAPTED = (1.0, 0.0)
_NOT_FOR_GROUPS = {"weight_decay", "engine", "iter_val", "amsgrad", "maximize"}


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
        given = {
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
            "adaption": _UNADAPTED,
            "frozen": False,
        }
        AdamFamily.__init__(self, params, settings.renamed(given, {}), {})
        unused = [key for key in kwargs if key in given or key in self.defaults or not self._in_a_group(key)]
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
        group = arguments.checked(settings.renamed(param_group, self.defaults), settings.CHECKS)
        group["frozen"] = bool(group.get("lr", self.defaults["lr"]) <= 0)
        if self.param_groups:
            group["iteration"] = self.param_groups[0]["iteration"]
        keywords = settings.check_together(self._policy_keywords | self.defaults | group)
        for key in keywords.zeroed:
            self._warn_once(f"the policy's {key} is not given, so it is 0, as in Caffe2")
        for key in group.keys() - keywords.used.keys():
            if key in _NOT_FOR_GROUPS:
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
        """Each run of dense or of sparse gradients in a group is a group of its own to the engine."""
        listed = params_in(self.param_groups)
        positions: list[int] = []
        runs: list[int] = []
        run_settings: list[tuple[Options, Group]] = []
        adapted: list[tuple[Group, rules.AdaptedRate]] = []
        stop = 0
        for group in self.param_groups:
            start, stop = stop, stop + len(group["params"])
            if group["frozen"]:
                continue
            rate = policies.rate(group, group["iteration"] + 1)
            factor, shift = _UNADAPTED if group["legacy_quirks"] else group["adaption"]
            own = rules.AdaptedRate(
                rate, factor, shift, float(group["lr_alpha"]), group["normalized_lr_adaption"]
            )
            adapted.append((group, own))
            grads = {i: grad for i in range(start, stop) if (grad := listed[i].grad) is not None}
            for position, grad in grads.items():
                self._check_gradient(group, grad, position)
            for is_sparse, members in groupby(grads, lambda position: grads[position].is_sparse):  # noqa: B023
                positions += members
                runs += [len(run_settings)] * (len(positions) - len(runs))
                run_settings.append(self._run_settings(group, is_sparse, rate, own, listed))

        params = [listed[position] for position in positions]
        options, groups = [options for options, _ in run_settings], [group for _, group in run_settings]
        step.step(self, step.batch_of(self, params, positions, runs, options, groups))
        for group, own in adapted:
            group["adaption"] = own.factor, own.shift
        for group in self.param_groups:
            group["iteration"] += 1

    def _make_options(self, group: Group) -> Options:
        options = super()._make_options(group)
        state = options.state._replace(sparse="rowwise" if group["rowWise"] else "lazy")
        return options._replace(state=state, duplicates=group["sparse_dedup_aggregator"] or "each")

    @_torch.outside_dynamo
    def _complete_groups(self, groups: Iterable[Group]) -> None:
        for group in groups:
            replace_contents(group, settings.renamed(group, {}))

    def _finish_loaded_state(self, state: State, param: Tensor) -> State:
        if "last_seen" not in state:
            return state
        last_seen = torch.as_tensor(state["last_seen"], device=param.device)
        if last_seen.shape != param.shape[:1] or last_seen.is_floating_point():
            raise ValueError(f"last_seen must hold an integer for each of {len(param)} rows")
        return state | {"last_seen": last_seen.long()}

    def _run_settings(
        self, group: Group, is_sparse: bool, rate: float, adapted: rules.AdaptedRate, params: list[Tensor]
    ) -> tuple[Options, Group]:
        options, own = self._options_for_group(group), settings.as_caffe2_holds_them(group)
        formula = radam_step_size if is_sparse and group["enableRAdam"] else sparse_adam_step_size
        unit = formula(
            Clock(_bias_step(group)), Hyperparameters(1.0, own["betas"][0], own["betas"][1], own["eps"])
        )
        algorithm, own["lr"] = (
            rules.ADAPTIVE if unit.root_scale else rules.MOMENTUM_ONLY,
            unit.momentum * rate,
        )
        if group["use_lr_adaption"]:
            own |= {"lr": unit.momentum, "update": partial(adapted.update, algorithm, options.duplicates)}
        elif group["use_smart_decay"] and is_sparse:
            own |= {
                "lr": rate,
                "update": partial(self._decay_smartly, params, _bias_step(group), options.duplicates),
            }
        return options._replace(rule=rules.rule_for(algorithm, "update" in own)), own

    def _decay_smartly(
        self,
        params: list[Tensor],
        t: int,
        duplicates: str,
        entry: ParamTensors,
        formats: Formats,
        k: CommonScalars,
        group: Group,
    ) -> None:
        param = params[entry.position]
        decay = partial(rules.decay_smartly, _last_seen(self.state[param], param), t, group)
        sparse.update_rows(entry, formats, k, duplicates, decay)

    def _check_gradient(self, group: Group, grad: Tensor, position: int) -> None:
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
    if "last_seen" not in state:
        state["last_seen"] = torch.zeros(param.shape[:1], dtype=torch.int64)
    steps: Tensor = state["last_seen"].to(param.device, torch.int64)
    state["last_seen"] = steps
    return steps


def _bias_step(group: Group) -> int:
    """Caffe2 counts the step before making it, and its kernels add one more."""
    return int(group["iteration"]) + (2 if group["legacy_quirks"] else 1)
