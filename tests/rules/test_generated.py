"""Seeded random rules: each path against the rule called on float64 tensors."""

import random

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
"""
SCALARS = """
    k + c; k - c; k * c; k / (1 + c * c); torch.exp(-k.abs()); torch.log(1 + k * k); k.abs() ** 0.3
    0.9 ** k.abs(); torch.where(k > c + 0.01, k, c); k.clamp(max=0.5); k.abs().sqrt(); k * group["lr"]
    k + group["pair"][1]; (t % 2) * k; x.mean(); x.norm() / p.numel(); x.abs().sum() / (1 + y.abs().sum())
    (x > 0.05).to(x.dtype).mean()
"""
SHAPES = [(5, 7), (1030,), (1,)]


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
        {"torch": torch},
    )
    exec(source, scope)

    def first_state(p, group):
        state = {key: torch.zeros_like(p) if index % 2 == 0 else p / 2 for index, key in enumerate(keys)}
        return state | {"scalar": torch.full((), 0.25, dtype=torch.float64)}

    return rule(scope["update_rule"], first_state, pair=(0.11, 0.2)), source


def check(path, seed):
    kind, source = generated(seed)
    print(source)
    dtype, tolerance = (torch.float64, 1e-9) if seed % 2 else (torch.float32, 2e-4)
    first, *rest = path.params(SHAPES, dtype)
    optimizer = kind([{"params": [first], "pair": (0.4, -0.3)}, {"params": rest}], **path.arguments)
    follow(optimizer, 3, give_gradients, rtol=tolerance, atol=tolerance)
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
