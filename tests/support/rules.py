"""Rules as users write them, and their oracle: the same two functions called on plain float64 tensors."""

import torch
from helpers import params_of

import adamite


class Rule(adamite.Optimizer):
    settings = {"lr": 0.05}  # noqa: RUF012

    def __init__(self, params, **given):
        own = {key: given.pop(key, value) for key, value in self.settings.items()}
        super().__init__(params, own, **given)


def rule(update_rule, first_state=lambda p, group: {}, **settings):
    methods = {"update_rule": staticmethod(update_rule), "first_state": staticmethod(first_state)}
    return type("Own", (Rule,), methods | {"settings": {"lr": 0.05} | settings})


def zeros(*keys):
    return lambda p, group: {key: torch.zeros_like(p) for key in keys}


class Lion(Rule):
    settings = {"lr": 0.05, "betas": (0.9, 0.99), "weight_decay": 0.1}  # noqa: RUF012
    first_state = staticmethod(zeros("exp_avg"))

    @staticmethod
    def update_rule(p, g, state, group):
        beta1, beta2 = group["betas"]
        direction = torch.lerp(g, state["exp_avg"], beta1).sign()
        state["exp_avg"] = torch.lerp(g, state["exp_avg"], beta2)
        return p * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * direction


class AdamW(Rule):
    settings = {"lr": 0.05, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}  # noqa: RUF012
    packed_pair = "exp_avg", "exp_avg_sq"
    first_state = staticmethod(zeros("exp_avg", "exp_avg_sq"))

    @staticmethod
    def update_rule(p, g, state, group):
        (beta1, beta2), t = group["betas"], state["step"]
        m = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * g
        v = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * g**2
        direction = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"])
        return p * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * direction


class InPlace(Rule):
    """As optimizers are usually written, with an entry that starts from the weights and a running scalar."""

    settings = {"lr": 0.05, "beta": 0.9, "nesterov": True}  # noqa: RUF012

    @staticmethod
    def first_state(p, group):
        return {
            "start": p.clone(),
            "velocity": torch.zeros_like(p),
            "total": torch.zeros((), dtype=torch.float64),
        }

    @staticmethod
    def update_rule(p, g, state, group):
        g.add_(p - state["start"], alpha=0.1)
        state["velocity"].mul_(group["beta"]).add_(g)
        state["total"] += group["lr"]
        if group["nesterov"]:
            g += group["beta"] * state["velocity"]
        return p.addcdiv_(g, g.abs().add_(1), value=-group["lr"]).lerp_(
            state["start"], 0.01 * state["total"].item()
        )


class Sums(Rule):
    """It has sums of what needs other sums, and keeps one of them."""

    @staticmethod
    def first_state(p, group):
        return {"exp_avg": torch.zeros_like(p), "size": torch.ones(())}

    @staticmethod
    def update_rule(p, g, state, group):
        centred = g - g.mean()
        state["size"] = 0.5 * (state["size"] + centred.norm())
        m = state["exp_avg"] = 0.9 * state["exp_avg"] + centred / (state["size"] + 1)
        agrees = (m * g > 0).to(g.dtype)
        return p - group["lr"] * m * agrees / agrees.mean().clamp(min=0.01) * (1 + p.abs().sum() / p.numel())


class Factored(Rule):
    """It cannot be fused, and its state has other shapes and dtypes."""

    @staticmethod
    def first_state(p, group):
        state = {"exp_avg": torch.zeros_like(p), "calls": torch.zeros((), dtype=torch.int64)}
        return state | ({"rows": p.new_zeros(len(p), 1)} if p.dim() == 2 else {})

    @staticmethod
    def update_rule(p, g, state, group):
        state["calls"] += 1
        m = state["exp_avg"] = 0.9 * state["exp_avg"] + g
        if p.dim() == 2:
            state["rows"] = state["rows"] + g.square().sum(1, keepdim=True)
            m = (m + 0.1 * m @ m.T @ m) / (state["rows"] + 1)
        return p - group["lr"] * m / state["calls"]


class Plain:
    """The meaning of a rule. It has its own float64 weights, and the optimizer's gradients and groups."""

    def __init__(self, optimizer, dtype=torch.float64):
        self.optimizer, self.dtype, self.state = optimizer, dtype, {}
        self.weights = {
            p: self._plain(x) for p, x in zip(params_of(optimizer), optimizer.master_parameters())
        }

    def _plain(self, x):
        x = x.detach().cpu()
        return (torch.view_as_real(x) if x.is_complex() else x).to(self.dtype, copy=True)

    def step(self, scale=1.0):
        kind = type(self.optimizer)
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    p, g = (
                        self.weights[param],
                        self._plain(param.grad) * (-scale if group["maximize"] else scale),
                    )
                    if param not in self.state:
                        self.state[param] = kind.first_state(p.clone(), group) | {
                            "step": torch.zeros((), dtype=torch.float64)
                        }
                    self.state[param]["step"] += 1
                    self.weights[param] = kind.update_rule(p.clone(), g, self.state[param], group).clone()

    def check(self, **tolerance):
        optimizer = self.optimizer
        for param, weight in zip(params_of(optimizer), optimizer.master_parameters()):
            expected = {"weight": self.weights[param], **self.state.get(param, {})}
            actual = {"weight": weight, **optimizer.state.get(param, {})}
            actual = {key: self._plain(actual[key]) for key in expected}
            torch.testing.assert_close(
                actual, expected, check_dtype=False, **tolerance or {"rtol": 2e-5, "atol": 2e-5}
            )


def follow(optimizer, steps, give_gradients, **tolerance):
    """Train it beside its oracle, with a rate that changes on every step."""
    plain = Plain(optimizer)
    for step in range(steps):
        give_gradients(params_of(optimizer), step)
        before = [None if p.grad is None else p.grad.clone() for p in params_of(optimizer)]
        optimizer.step(), plain.step()
        torch.testing.assert_close([p.grad for p in params_of(optimizer)], before, rtol=0, atol=0)
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * 0.9
    plain.check(**tolerance)
    return optimizer
