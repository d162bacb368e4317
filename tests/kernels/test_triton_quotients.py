"""The GPU kernel's approximate quotients, and the rare cases that its quick update leaves out.

The mock gives each approximate instruction the worst error that PTX documents.
"""

import itertools
import math
import sys
from unittest import mock

import pytest
import torch
from helpers import NEAREST, draw, give_gradients, parameters, paths_taken, train
from internals import TENSOR_OPS, devices, packing, quotients, trial, triton, triton_abi
from rules import rule, zeros

import adamite

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")
BLOCK, BF16 = triton_abi.BLOCK, torch.bfloat16
each_state_dtype = pytest.mark.parametrize("state_dtype", [None, "packed"])


def bits(tensor):
    return tensor.detach().cpu().view(torch.int16)


# Which quotients are approximate


@pytest.fixture
def count_approximate(stand_in, monkeypatch):
    """Counts the approximate quotients of an optimizer's update, without compiling it."""
    from internals import Launcher, device_code

    monkeypatch.setattr(trial, "failure", lambda *_: None)
    monkeypatch.setattr(Launcher, "launch", lambda *_: None)
    monkeypatch.setattr(device_code, "update_launcher", asked := mock.Mock())

    def count(kind, dtype=BF16, **options):
        assert paths_taken(train(kind(parameters([(4,)], dtype), **options), 1)) == {"triton"}
        return len(quotients.approximable(*asked.call_args.args[1:]))

    return count


@pytest.mark.parametrize(
    ("dtype", "options", "count"),
    [
        (BF16, {}, 1),
        (torch.float16, {}, 1),
        (BF16, {"state_dtype": "packed"}, 1),
        (BF16, {"state_dtype": torch.float32, "amsgrad": True}, 1),
        (BF16, {"ema_decay": 0.9, "track_norms": True}, 1),
        (BF16, NEAREST, 0),
        (BF16, {"master_weights": True}, 0),
        (torch.float16, {"master_weights": True, "stochastic_rounding": True}, 0),
        (torch.float32, {"state_dtype": BF16}, 0),
        (torch.float32, {"state_dtype": "packed"}, 0),
    ],
    ids=str,
)
def test_only_a_weight_that_is_rounded_stochastically_has_one(count_approximate, dtype, options, count):
    assert count_approximate(adamite.AdamW, dtype, **options) == count


def with_quotient(finish):
    """A rule whose new weight is `finish(p, q, state)`, where `q` is Adam's kind of quotient."""

    def update_rule(p, g, state, group):
        state["v"] = 0.9 * state["v"] + g * g
        return finish(p, g / (state["v"].sqrt() + 1e-8), state)

    return rule(update_rule, zeros("v", "other"))


def keeps_the_quotient(p, q, state):
    state["other"] = 0.9 * state["other"] + q
    return p - 0.1 * q


def keeps_the_new_weight(p, q, state):
    state["other"] = torch.lerp(state["other"], p - q, 0.1)
    return p - q


def keeps_the_root(p, q, state):
    state["other"] = state["v"].sqrt()
    return p - 0.1 * q


def counts_large_quotients(p, q, state):
    state["other"] = state["other"] + (q >= 1)
    return p - 0.1 * q


USES = {
    "a term": (lambda p, q, state: 0.99 * p - 0.1 * (q + 0.01 * p), 1),
    "a masked term": (lambda p, q, state: torch.where(p > 0, p - q, p), 1),
    "a term whose root is kept": (keeps_the_root, 1),
    "state": (keeps_the_quotient, 0),
    "an average of the weight": (keeps_the_new_weight, 0),
    "a count": (counts_large_quotients, 0),
    "a comparison": (lambda p, q, state: torch.where(q >= 1, p, p - q), 0),
    "a condition": (lambda p, q, state: torch.where((q - 1).bool(), p, p - q), 0),
    "a sign": (lambda p, q, state: p - (q - 1).sign(), 0),
    "a root": (lambda p, q, state: p - (1 - q).sqrt(), 0),
    "a divisor": (lambda p, q, state: p - 1 / (1 - q), 0),
    "a factor on the weight": (lambda p, q, state: p * q, 0),
    "the weight as the dividend": (lambda p, q, state: (p - 1) / (state["v"].sqrt() + 1), 0),
    "another kind of divisor": (lambda p, q, state: p - 1 / (state["v"].sqrt() + state["other"]), 0),
}


@pytest.mark.parametrize("use", USES)
def test_a_quotient_is_exact_if_anything_could_keep_or_magnify_its_error(count_approximate, use):
    finish, count = USES[use]
    assert count_approximate(with_quotient(finish)) == count


def test_float32_state_and_sums_get_exact_values_beside_an_approximate_update(gpu):
    def first_state(p, group):
        return zeros("v", "root")(p, group) | {"total": torch.zeros(())}

    def update_rule(p, g, state, group):
        state["v"] = g * g
        state["root"] = state["v"].sqrt()
        quotient = g / (state["root"] + 2.0**-30)
        state["total"] = (quotient.abs() == 1).sum()
        return p - group["lr"] * quotient

    (param,) = parameters([(BLOCK + 3,)], BF16, gpu.device)
    optimizer = rule(update_rule, first_state)([param], state_dtype=torch.float32)
    param.grad = (draw(param.shape, BF16, 1).abs() + 1).to(gpu.device)
    optimizer.step()
    assert paths_taken(optimizer) == {"triton"}
    assert optimizer.state[param]["root"].equal(param.grad.float())
    assert optimizer.state[param]["total"] == len(param)


# What they compute


def adamw_step(device, weight, grad, m, v, offset=0, **options):
    """Take one step from this state, with the weight `offset` elements into its memory."""
    param = torch.nn.Parameter(torch.cat([weight[:offset], weight]).to(device)[offset:])
    optimizer = adamite.AdamW([param], **options)
    adamite.init_state(optimizer)
    state = optimizer.state[param]
    if "packed_moments" in state:
        state["packed_moments"].copy_(packing.pack(TENSOR_OPS, m, v, torch.tensor(packing.TO_NEAREST)))
    else:
        state["exp_avg"].copy_(m), state["exp_avg_sq"].copy_(v)
    param.grad = grad.to(device, weight.dtype)
    optimizer.step()
    assert paths_taken(optimizer) == {"triton"}
    return param.detach().cpu(), {key: x.cpu() for key, x in state.items() if x.dim()}


@pytest.mark.parametrize("eps", [0.0, 1e-40, 1e-30, 1e-15, 2.0**-34, 1e-8, 2.0**20, 1e18])
def test_extreme_moments_give_a_neighbour_of_the_true_weight(gpu, eps):
    """This has subnormal squares, zero and huge divisors, infinities and NaN, in whole and ragged blocks."""
    sizes = [0.0, 1e-40, 1e-38, 2e-38, 1e-30, 1e-18, 1e-3, 1.0, 1e18, 1e30, 3e38, math.inf, math.nan]
    pairs = torch.tensor([*itertools.product([*sizes, -1.0, -math.inf], sizes)]).to(BF16).float()
    m, v = pairs.repeat(7, 1).T
    zero = torch.zeros(len(m), dtype=BF16)
    # With these betas and a step size of 1, no rounding comes before the root and the quotient.
    weight, _ = adamw_step(gpu.device, zero, zero, m, v, lr=0.25, betas=(0.75, 0.75), eps=eps)

    new_m, new_v = torch.lerp(m, torch.zeros(()), 0.25), 0.75 * v
    true = (-new_m.double() / (2 * new_v.double().sqrt() + torch.tensor(eps).item())).float()
    # The tolerance is one bfloat16 rounding, of a normal or a subnormal number.
    torch.testing.assert_close(weight.float(), true, rtol=2**-7, atol=2**-133, equal_nan=True)


@pytest.mark.parametrize(("scale", "eps"), [(2.0**63, 2.0**30), (2.0**63, 1.0), (-(2.0**63), 1.0)])
def test_a_divisor_whose_reciprocal_is_subnormal_gives_the_true_quotient(gpu, scale, eps):
    def update_rule(p, g, state, group):
        return p - g / (group["scale"] * g.sqrt() + group["eps"])

    param = torch.zeros(BLOCK + 3, dtype=BF16, device=gpu.device, requires_grad=True)
    param.grad = torch.full_like(param, 2.25 * 2.0**126)
    optimizer = rule(update_rule, scale=scale, eps=eps)([param])
    optimizer.step()
    assert paths_taken(optimizer) == {"triton"}
    assert (param == -math.copysign(1.5, scale)).all()


def test_the_error_is_within_its_bound_and_shows_on_the_mock(gpu):
    """Each weight is its own update, rounded. So the new weight keeps the update's last float32 bits."""
    m, v = draw((2, 16 * BLOCK), BF16, 0).float().abs() + 0.5
    m, v, zero = m.to(BF16).float(), v.to(BF16).float(), torch.zeros(len(m), dtype=BF16)
    exact = 0.75 * m / (2 * (0.75 * v).sqrt() + 1e-8)
    settings = {"lr": 0.25, "betas": (0.75, 0.75), "weight_decay": 0.0}
    weight, _ = adamw_step(gpu.device, exact.to(BF16), zero, m, v, **settings)

    rest = exact.to(BF16).float() - exact
    # The tolerance is the documented error, and one bfloat16 rounding of the rest.
    assert ((weight - rest).abs() <= quotients.ERROR * exact * (1 + 2**-7) + 2**-7 * rest.abs()).all()
    tiny = rest.abs() < 2**-16 * exact
    assert gpu.device == "cuda" or ((weight - rest) / exact)[tiny].mean() < -(2**-24)


RARE_MOMENTS = [(1.0, math.inf), (math.nan, 1.0), (3e4, packing.LARGEST_V), (28.0, 1.0), (0.0, 1e-40)]
RARE_GRADIENTS = [math.inf, math.nan, 1e8, 1e30, 1e-20]


@each_state_dtype
def test_an_element_gets_the_same_bits_in_a_quick_a_declined_and_a_misaligned_block(gpu, state_dtype):
    """Each rare value is in another block and thread. Clipping's factor would show a fused product."""
    rare_count = len(RARE_MOMENTS) + len(RARE_GRADIENTS)
    weight, grad, m, v = draw((4, (rare_count + 20) * BLOCK), torch.float32, 0)
    weight, v = (weight / 64).to(BF16), v * v + 0.1
    places = [index * (BLOCK + 101) for index in range(rare_count)]
    m[places[:5]], v[places[:5]] = torch.tensor(RARE_MOMENTS).T
    finite_grad = grad.clone()
    grad[places[5:]] = torch.tensor(RARE_GRADIENTS)

    for gradient, options in (grad, {}), (finite_grad, {"max_grad_norm": 70.0}):
        options |= {"state_dtype": state_dtype, "lr": 0.01}
        (aligned, state), (misaligned, other_state) = (
            adamw_step(gpu.device, weight, gradient, m, v, offset, **options) for offset in (0, 1)
        )
        assert bits(aligned).equal(bits(misaligned))
        assert all(bits(state[key]).equal(bits(other_state[key])) for key in state)


@each_state_dtype
def test_over_a_long_run_updates_below_a_rounding_add_up_without_bias(gpu, state_dtype):
    (param,), steps, lr = parameters([(4 * BLOCK,)], BF16, gpu.device), 1000, 2.0**-12
    param.data.fill_(1.5)
    exact = torch.nn.Parameter(param.detach().float())
    ours = adamite.AdamW([param], lr=lr, weight_decay=0.0, state_dtype=state_dtype)
    theirs = torch.optim.AdamW([exact], lr=lr, weight_decay=0.0)
    for _ in range(steps):
        param.grad = (1 + 0.3 * torch.randn_like(exact)).to(BF16)
        exact.grad = param.grad.float()
        ours.step(), theirs.step()

    assert paths_taken(ours) == {"triton"}
    # A rounding has a variance of at most lr times the spacing. This allows four standard errors of the mean.
    assert abs((param - exact).mean()) < 4 * (steps * lr * 2**-7 / len(param)) ** 0.5
    assert exact.mean() < 1.3


# The trial


@pytest.fixture
def with_fault(stand_in, monkeypatch):
    """Returns a function that takes a step with a change to the source of the quick update."""
    from internals import device_code

    monkeypatch.setattr(trial, "_passed", set())
    monkeypatch.setattr(trial, "_failures", {})
    monkeypatch.setattr(device_code, "update_launcher", device_code.update_launcher.__wrapped__)
    devices.warn_once.cache_clear()
    generate = triton.source.quick_update

    def step(old, new, dtype, **options):
        def faulty(*arguments):
            signature, lines = generate(*arguments)
            assert any(old in line for line in lines)
            return signature, [line.replace(old, new) for line in lines]

        monkeypatch.setattr(triton.source, "quick_update", faulty)
        give_gradients(params := parameters([(9,)], dtype), 0)
        adamite.AdamW(params, backend="triton", **options).step()

    return step


def test_the_trial_catches_a_quotient_that_is_off_by_a_thousandth(with_fault):
    with pytest.raises(RuntimeError, match="gave a wrong param"):
        with_fault("= instructions.quick_divide", "= 1.001 * instructions.quick_divide", BF16)


def test_the_trial_catches_a_rare_value_that_is_overlooked(with_fault):
    with pytest.raises(RuntimeError, match="gave a wrong"):
        with_fault("instructions.all_of(", "instructions.all_of(True | ", BF16, state_dtype="packed")


def test_the_trial_allows_the_documented_error_even_where_it_tips_many_roundings(gpu):
    def update_rule(p, g, state, group):
        # The two large terms cancel, but for the error of the first.
        return p - 256 * (g.sign() / ((g * 0 + 1).sqrt() + 1) - g.sign() / 2)

    optimizer = rule(update_rule)(parameters([(9,)], torch.float16, gpu.device), backend="triton")
    assert paths_taken(train(optimizer, 1)) == {"triton"}
