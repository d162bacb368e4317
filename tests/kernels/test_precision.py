"""`master_weights`, `stochastic_rounding` and `state_dtype`."""

import math
from itertools import product

import pytest
import torch
from helpers import (
    FUSED,
    assert_identical,
    assert_same_bits,
    give_gradients,
    parameters,
    params_of,
    reference,
    through_a_file,
    train,
)
from internals import TENSOR_OPS, master_bits, rounding

import adamite

BF16 = torch.bfloat16
SETTINGS = [
    (BF16, {"master_weights": True}),
    (torch.float16, {"master_weights": True}),
    (BF16, {"stochastic_rounding": True}),
    (BF16, {"stochastic_rounding": True, "state_dtype": torch.float32}),
    (BF16, {"master_weights": True, "state_dtype": BF16, "amsgrad": True}),
    (torch.float32, {"state_dtype": BF16}),
    (torch.float64, {"state_dtype": BF16}),
]
each_setting = pytest.mark.parametrize(("dtype", "options"), SETTINGS, ids=str)


def ones(path, count, dtype=BF16):
    return torch.ones(count, dtype=dtype, device=path.device, requires_grad=True)


def test_weight_and_remainder_are_exactly_the_float32():
    """Every upper half, with the lower halves at which rounding can go wrong."""
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    x = (upper | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(torch.float32)
    weight, remainder = (
        rounding.to_bfloat16(TENSOR_OPS, x, rounding.TIES_AWAY),
        master_bits.remainder(TENSOR_OPS, x),
    )
    assert_identical(weight.isnan(), x.isnan())
    # Beside a zero weight a remainder is taken for stale, which loses magnitudes below 5e-41.
    assert_identical(master_bits.join(TENSOR_OPS, weight, remainder), torch.where(weight == 0, 0, x))
    not_a_tie = remainder != -(2**15)
    assert_identical(weight[not_a_tie], x.bfloat16()[not_a_tie])


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_master_weights_follow_the_float32_trajectory(path, algorithm, dtype):
    params = path.params(dtype=dtype)
    wide = [torch.nn.Parameter(param.detach().float()) for param in params]
    ours = path.optimizer(algorithm, params, weight_decay=0.1, master_weights=True)
    theirs = reference(algorithm, wide, weight_decay=0.1)
    for step in range(10):
        train(ours, 1, step)
        for param, twin in zip(params, params_of(theirs)):
            twin.grad = param.grad.float().cpu()
        theirs.step()
    masters = list(ours.master_parameters())
    torch.testing.assert_close(masters, params_of(theirs), check_device=False, rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(params, masters, check_dtype=False, rtol=torch.finfo(dtype).eps / 2, atol=1e-7)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 0.9), ({"master_weights": True}, 0.9), ({"stochastic_rounding": False}, 1.0)],
    ids=str,
)
def test_small_updates_add_up(path, options, expected):
    param = ones(path, 2000)
    optimizer = path.optimizer("Adam", [param], lr=1e-3, **options)
    param.grad = torch.ones_like(param)
    for _ in range(100):
        optimizer.step()
    assert param.float().mean().item() == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(BF16, {"stochastic_rounding": True}), (torch.float32, {"state_dtype": BF16})],
    ids=str,
)
def test_bfloat16_moments_really_decay(path, dtype, options):
    param = ones(path, 2000, dtype)
    optimizer = train(path.optimizer("Adam", [param], **options), 1)
    optimizer.state[param]["exp_avg_sq"].fill_(1)
    train(optimizer, 100, scale=0.0)
    assert optimizer.state[param]["exp_avg_sq"].float().mean().item() == pytest.approx(0.999**100, abs=0.002)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("written", [0.0, -0.0, 3.0, math.inf])
def test_an_overwritten_weight_keeps_its_new_value(path, dtype, written):
    (param,) = path.params([(200,)], dtype)
    optimizer = train(path.optimizer("Adam", [param], master_weights=True), 3)
    param.data[::2] = written
    untouched = next(optimizer.master_parameters())[1::2]
    optimizer.param_groups[0]["lr"] = 0.0
    (master,) = train(optimizer, 1).master_parameters()
    assert (param[::2] == written).all()
    assert (master[::2].to(dtype) if written else master[::2]).eq(written).all()
    assert_identical(master[1::2], untouched)


@each_setting
def test_nan_stays_nan(path, dtype, options):
    (param,) = path.params([(40,)], dtype)
    optimizer = train(path.optimizer("Adam", [param], **options), 1)
    # All ones is the NaN that a carry would turn into a zero.
    param.grad.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize])[[1, 39]] = -1
    optimizer.step(), optimizer.step()
    for tensor in (param, optimizer.state[param]["exp_avg"], *optimizer.master_parameters()):
        assert tensor.isnan().nonzero().flatten().tolist() == [1, 39]


@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": True}], ids=str)
def test_a_nan_that_clipping_spreads_stays_nan(path, options):
    (narrow,), (wide,) = path.params([(100,)], torch.bfloat16), path.params([(4,)])
    optimizer = path.optimizer("AdamW", [narrow, wide], max_grad_norm=1.0, **options)
    narrow.grad, wide.grad = torch.ones_like(narrow), torch.ones_like(wide)
    wide.grad.view(torch.int32)[0] = 0x7FFFFFFF  # The NaN that NVIDIA's GPUs make.
    optimizer.step()
    assert narrow.isnan().all()


@each_setting
def test_every_path_rounds_alike(path, dtype, options):
    """With the same random bits, paths differ only where float32 noise crosses a rounding boundary."""
    shapes = [(30, 100), (50,)]
    ours = train(path.optimizer("Adam", path.params(shapes, dtype), lr=0.01, **options), 2)
    plain = train(adamite.Adam(parameters(shapes, dtype), lr=0.01, foreach=False, **options), 2)
    for param, twin in zip(params_of(ours), params_of(plain)):
        moments = [(ours.state[param][key], plain.state[twin][key]) for key in ("exp_avg", "exp_avg_sq")]
        for actual, expected in [(param, twin), *moments]:
            assert torch.isclose(actual.cpu(), expected, rtol=1e-5, atol=1e-7).float().mean() > 0.97


@each_setting
def test_resuming_is_bit_exact_whatever_the_global_generator_does(path, dtype, options):
    original = train(path.optimizer("Adam", path.params(dtype=dtype), **options), 3)
    resumed = path.optimizer("Adam", [torch.nn.Parameter(p.detach().clone()) for p in params_of(original)])
    resumed.load_state_dict(through_a_file(original.state_dict()))
    generator = torch.get_rng_state()
    train(original, 3, 3)
    assert_identical(torch.get_rng_state(), generator)
    torch.manual_seed(1)
    assert_same_bits(train(resumed, 3, 3), original)


def test_random_bits_differ_between_steps_and_elements():
    elements = torch.arange(100_000)
    streams = [
        rounding.random_bits(TENSOR_OPS, step, elements + shift)
        for step, shift in [(1, 0), (2, 0), (3, 0), (1, 1)]
    ]
    for shift in (0, 8, 16):
        nudges = ((torch.stack(streams) >> shift) & 0xFFFF).double() / 2**16
        assert (nudges.mean(1) - 0.5).abs().max() < 0.004
        assert (nudges.corrcoef() - torch.eye(4)).abs().max() < 0.015


def drift(rounds, first_step=0, noise=0.3, count=2000, steps=2000, **options):
    """Small steps from 1.5, by an optimizer that is built anew for each round."""
    weight, generator = torch.full((count,), 1.5, dtype=BF16, requires_grad=True), torch.Generator()
    for _ in range(rounds):
        optimizer = adamite.Adam([weight], lr=0.2 / steps, stochastic_rounding=True, **options)
        adamite.init_state(optimizer)
        optimizer.state[weight]["step"].fill_(first_step)
        for _ in range(steps // rounds):
            weight.grad = (1 + noise * torch.randn(count, generator=generator)).to(BF16)
            optimizer.step()
    return weight.detach().float()


@pytest.mark.parametrize(
    ("noise", "options"),
    [
        *product([0.1, 0.3], [{}, {"state_dtype": "packed"}, {"foreach": True}]),
        (0.3, {"state_dtype": torch.float32}),
    ],
    ids=str,
)
def test_an_optimizer_that_is_rebuilt_every_five_steps_rounds_like_an_unbroken_one(noise, options):
    rebuilt, unbroken = (drift(rounds, noise=noise, **options) for rounds in (400, 1))
    assert rebuilt.mean().item() == pytest.approx(1.3, abs=0.01)
    assert rebuilt.std() < 1.4 * unbroken.std()
    assert (rebuilt < 1.5).all()


def test_rounding_stays_unbiased_after_the_count_has_stopped():
    late, unbroken = drift(1, 2**24, betas=(0.9, 0.9)), drift(1, betas=(0.9, 0.9))
    assert late.mean().item() == pytest.approx(unbroken.mean().item(), abs=0.01)
    assert late.std() < 1.1 * unbroken.std()


@pytest.mark.parametrize(
    ("dtype", "options", "size"),
    [
        (BF16, {"master_weights": True}, 14),
        (BF16, {"stochastic_rounding": True}, 8),
        (torch.float32, {"state_dtype": BF16}, 12),
        (torch.float16, {"master_weights": True}, 16),
    ],
)
def test_bytes_per_parameter(dtype, options, size):
    (param,) = parameters([(10,)], dtype)
    state = train(adamite.AdamW([param], **options), 1).state[param]
    assert sum(x.nbytes for x in (param, param.grad, *state.values()) if x.dim()) == 10 * size


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_harmless_on_parameters_they_do_not_apply_to(path, dtype):
    mixed = [*path.params(dtype=dtype), ones(path, 3)]
    train(path.optimizer("Adam", mixed, master_weights=True, stochastic_rounding=True), 3)
    assert_identical(mixed[:-1], params_of(train(path.optimizer("Adam", path.params(dtype=dtype)), 3)))


def test_options_can_be_set_for_one_group():
    plain, precise = ones(FUSED, 3), ones(FUSED, 3)
    optimizer = train(adamite.Adam([{"params": [plain]}, {"params": [precise], "master_weights": True}]), 1)
    assert ["master_weights" in group for group in optimizer.param_groups] == [False, True]
    assert [bool((master != 1).any()) for master in optimizer.master_parameters()] == [False, True]


@each_setting
def test_a_torch_checkpoint_loads(dtype, options):
    params = parameters(dtype=dtype)
    theirs = train(torch.optim.Adam(params, eps=1e-3, amsgrad=options.get("amsgrad", False)), 3)
    ours = adamite.Adam(params, **options)
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0].items() >= options.items()
    loaded = ours.state[params[0]]["exp_avg"]
    assert_identical(loaded, theirs.state[params[0]]["exp_avg"].to(loaded.dtype))
    assert all(master.isfinite().all() for master in train(ours, 1).master_parameters())


def test_a_remainder_that_has_been_through_torch_is_discarded():
    params = parameters(dtype=BF16)
    theirs = torch.optim.AdamW(params)
    theirs.load_state_dict(through_a_file(train(adamite.AdamW(params, master_weights=True), 3).state_dict()))
    ours = adamite.AdamW(params, master_weights=True)
    ours.load_state_dict(through_a_file(train(theirs, 1).state_dict()))
    ours.param_groups[0]["lr"] = 0.0
    give_gradients(params, 0), ours.step()
    assert_identical(list(ours.master_parameters()), [param.float() for param in params])
