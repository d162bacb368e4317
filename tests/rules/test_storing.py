"""The results of a large unfused rule are stored by a fused kernel, with the bits that tensor ops give."""

import math
from unittest import mock

import pytest
import torch
from helpers import assert_agree, assert_same_bits, assert_unchanged, parameters, params_of, snapshot, train
from internals import passes
from rules import Factored, rule, zeros

import adamite

BF16, F16 = torch.bfloat16, torch.float16
SHAPES = [(130, 130), (3, 5)]


def unfused_adam(p, g, state, group):
    m = state["m"] = state["m"].lerp(g, 0.1)
    v = state["v"] = state["v"].lerp(g * g, 0.01)
    return p - group["lr"] * (m / (v.sqrt() + 1e-3)).flip(0)


def shares_its_results(p, g, state, group):
    """One result is returned twice, one is expanded, one is transposed and one is narrower."""
    state["same"] = new = p - group["lr"] * (g + state["expanded"] + state["turned"] + state["narrow"])
    state["expanded"] = g.mean(0, keepdim=True).expand_as(p)
    state["turned"], state["narrow"] = g.T.contiguous().T, g.half()
    return new


RULES = {
    "factored": Factored,
    "adam": type("Packable", (rule(unfused_adam, zeros("m", "v")),), {"packed_pair": ("m", "v")}),
    "sharing": rule(shares_its_results, zeros("same", "expanded", "turned", "narrow")),
    "stateless": rule(lambda p, g, state, group: p - group["lr"] * g.flip(0)),
    "from ones": rule(
        lambda p, g, state, group: p - state["a"].mul_(0.9) * state["b"].add_(g).flip(0),
        lambda p, group: {"a": torch.ones_like(p), "b": torch.zeros_like(p)},
    ),
}
FORMATS = [
    (BF16, {}),
    (F16, {}),
    (BF16, {"master_weights": True}),
    (F16, {"master_weights": True, "max_grad_norm": 1.0}),
    (torch.float32, {"state_dtype": BF16, "ema_decay": 0.5}),
]


def both_ways(name, dtype, device="cpu", **options):
    def trained():
        return train(RULES[name](parameters(SHAPES, dtype, device), **options), 3, scale=0.1)

    with mock.patch.object(passes, "storing", wraps=passes.storing) as storing:
        fused = trained()
    assert storing.call_count == 3
    with mock.patch.object(passes, "_FEWEST_ELEMENTS", math.inf):
        return fused, trained()


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
def test_it_stores_what_tensor_ops_do(name, dtype, options):
    (assert_agree if "ema_decay" in options else assert_same_bits)(*both_ways(name, dtype, **options))


def test_it_packs_what_tensor_ops_do():
    assert_same_bits(*both_ways("adam", BF16, state_dtype="packed"))


def test_it_measures_what_tensor_ops_do():
    norms = map(adamite.statistics, both_ways("factored", BF16, track_norms=True))
    torch.testing.assert_close(*norms, rtol=1e-5, atol=0)


def test_so_does_the_gpu_kernel_and_it_can_skip(gpu):
    fused, plain = both_ways("factored", BF16, gpu.device, skip_nonfinite=True)
    assert_same_bits(fused, plain)
    before = snapshot(fused)
    params_of(fused)[1].grad[0, 0] = math.nan
    fused.step()
    assert_unchanged(fused, before)


def test_a_tensor_that_the_rule_keeps_is_not_written():
    kept = torch.full(SHAPES[0], 1 / 3)
    kind = rule(lambda p, g, state, group: kept)
    (weight,) = params_of(train(kind(parameters(SHAPES[:1], BF16)), 2))
    assert (kept == 1 / 3).all() and weight.float().mean().item() == pytest.approx(1 / 3, rel=1e-4)
