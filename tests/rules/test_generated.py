"""Seeded random rules: each path against the rule called on float64 tensors."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
from helpers import FUSED, give_gradients, paths_taken
from rules import follow, rule

# x, y and z are arrays, k and c are scalars. Every form is defined everywhere, and none grows quickly.
ARRAYS = """
    x + y; x - y; k - x; x + k; -x; k * x; x * y / (1 + y * y); x / (1 + k * k); k / (1 + x.abs()); abs(x)
    x.square() / 4; x.abs().sqrt(); torch.rsqrt(1 + x * x); (x.abs() + 0.5) ** k; 0.7 ** x.abs()
    (x / 2) ** 3; (1 + x.abs()) ** -2; x.sign(); torch.lerp(x, y, k); x.lerp(y, z.abs() / (1 + z.abs()))
    torch.lerp(x, torch.ones_like(x), k); x.add(y, alpha=0.5); torch.addcmul(x, y, z, value=0.1)
    x.addcdiv(y, 1 + z.abs(), value=group["lr"]); x - k * y / (2 * z.abs() + 0.5)
    x - (k * y + c * z) / (k * k * x.abs() + 1); x.clamp(-1, 1); x.clamp(min=k); torch.minimum(x, y)
    x.maximum(y); torch.where(x > y + 0.01, z, k); torch.where((x > 0.1) & (y <= k), x, 0.5)
    x.where(~(y < 0.2) | (k > 0.3), z); torch.where(k > 0.3, x, y); torch.where(k > 0.3, x, 0.25)
    ((x >= k + 0.01) ^ (y > c + 0.02)) * z; torch.zeros_like(x) + k; x.masked_fill(y > 0.3, 0.0)
    x.clone().mul_(k).add_(y).sub_(x, alpha=0.25); x
    x if t == 1 else y; x + y if t % 2 == 0 else x - k * z; x * k if k > 0.3 else y.abs().sqrt()
    x - 0.5 * y if group["pair"][0] > 0.2 else x; y / (1 + y * y) if OUTSIDE.flag else x; OUTSIDE.scale * x
    (torch.maximum(x > 0.1, y > 0.2) + (z > 0.3)) * x; ((x > 0.1) * (k > 0.3) + (y < 0.2)).to(x.dtype)
    x.masked_fill(torch.zeros_like(x) != y.masked_fill(t != 2, 0.0), 0.5); x.masked_fill(t > 1, 0.25)
    torch.where(torch.where(x > 0.1, y > 0.2, t > 1), y, z); x * (1 + (y > 0.1) + (t == 2))
"""
SCALARS = """
    k + c; k - c; k * c; k / (1 + c * c); torch.exp(-k.abs()); torch.log(1 + k * k); k.abs() ** 0.3
    0.9 ** k.abs(); torch.where(k > c + 0.01, k, c); k.clamp(max=0.5); k.abs().sqrt(); k * group["lr"]
    k + group["pair"][1]; (t % 2) * k; x.mean(); x.norm() / p.numel(); x.abs().sum() / (1 + y.abs().sum())
    (x > 0.05).to(x.dtype).mean(); min(k, c + 0.01); k * max(group["lr"], 0.042); k * math.sqrt(t)
    k * math.sqrt(t - 2.5) if t > 2 else c; k + t // 0.1 % 3; c * TABLE["rate"]
    k * (1 if OUTSIDE.flag else -1)
"""
SHAPES = [(5, 7), (1030,), (1,)]
OUTSIDE, TABLE = SimpleNamespace(), {}


def forms(text):
    return [form.strip() for line in text.splitlines() for form in line.split(";") if form.strip()]


def generated(seed):
    chance = random.Random(seed)
    keys = [f"array {index}" for index in range(chance.randint(0, 3))]
    arrays, scalars = (
        ["p", "g", *(f"state[{key!r}]" for key in keys)],
        ["(1 / t)", "state['scalar']", "(t * group['pair'][0])"],
    )
    lines = ["t = state['step']"]
    for index in range(chance.randint(4, 12)):
        kind, names = (SCALARS, scalars) if chance.random() < 0.3 else (ARRAYS, arrays)
        # The latest values are the likeliest, so that the lines depend on each other.
        picks = [
            pool[-min(len(pool), 1 + int(chance.expovariate(0.4)))] for pool in [arrays] * 3 + [scalars] * 2
        ]
        lines += [f"x, y, z, k, c = {', '.join(picks)}", f"v{index} = {chance.choice(forms(kind))}"]
        names.append(f"v{index}")
    results = [chance.choice(arrays) for _ in keys] + [chance.choice(scalars)]
    lines.append(f"new = p - group['lr'] * {arrays[-1]}")
    lines.append(f"{', '.join(f'state[{key!r}]' for key in [*keys, 'scalar'])} = {', '.join(results)}")
    source, scope = (
        "def update_rule(p, g, state, group):\n" + "".join(f"    {x}\n" for x in [*lines, "return new"]),
        {"torch": torch, "math": math, "OUTSIDE": OUTSIDE, "TABLE": TABLE},
    )
    exec(source, scope)

    def first_state(p, group):
        state = {key: torch.zeros_like(p) if index % 2 == 0 else p / 2 for index, key in enumerate(keys)}
        return state | {"scalar": torch.full((), 0.25, dtype=torch.float64)}

    return rule(scope["update_rule"], first_state, pair=(0.11, 0.2)), source


def change_everything(params, step):
    """The values outside the rule change on every step, and the second parameter is a step behind."""
    OUTSIDE.scale, OUTSIDE.flag, TABLE["rate"] = 0.5 + step / 8, step != 1, step % 2
    give_gradients(params, step)
    params[1].grad = params[1].grad if step else None


def check(path, seed):
    kind, source = generated(seed)
    print(source)
    dtype, tolerance = (torch.float64, 1e-9) if seed % 2 else (torch.float32, 2e-4)
    first, *rest = path.params(SHAPES, dtype)
    optimizer = kind([{"params": [first], "pair": (0.4, -0.3)}, {"params": rest}], **path.arguments)
    follow(optimizer, 4, change_everything, rtol=tolerance, atol=tolerance)
    return paths_taken(optimizer)


def test_a_few_on_every_path(path):
    expected = {"torch": "fused"}.get(kind := path.name.removeprefix("cuda-").split("-")[0], kind)
    for seed in range(10):
        assert {x.split("-")[0] for x in check(path, seed)} == {expected}


@pytest.mark.parametrize("seed", range(10, 120))
def test_many_on_the_cpu(seed):
    for arguments in (
        {"fused": True},
        {"foreach": True},
        {"foreach": False},
        {"foreach": True, "capturable": True},
    ):
        assert "whole tensors" not in check(FUSED._replace(arguments=arguments), seed)
