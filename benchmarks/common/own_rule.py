"""AdamW and RAdam as a user would write them down from their papers."""

import math

import torch

import adamite


class AdamW(adamite.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @staticmethod
    def first_state(p, group):
        return {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}

    @staticmethod
    def update_rule(p, g, state, group):
        (beta1, beta2), step = group["betas"], state["step"]
        m = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * g
        v = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * g**2
        update = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + group["eps"])
        return p - group["lr"] * (update + group["weight_decay"] * p)


class RAdam(AdamW):
    """It branches on a setting and on the step."""

    @staticmethod
    def update_rule(p, g, state, group):
        (beta1, beta2), step = group["betas"], int(state["step"])
        if group["weight_decay"] != 0:
            g = g + group["weight_decay"] * p
        m = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * g
        v = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * g**2
        lr, limit = group["lr"] / (1 - beta1**step), 2 / (1 - beta2) - 1
        rho = limit - 2 * step * beta2**step / (1 - beta2**step)
        if rho <= 5:
            return p - lr * m
        lr *= math.sqrt((1 - beta2**step) * (rho - 4) * (rho - 2) * limit / (limit - 4) / (limit - 2) / rho)
        return p - lr * m / (v.sqrt() + group["eps"])
