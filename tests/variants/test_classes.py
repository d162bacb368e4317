"""Lion, AdEMAMix, AdamWScheduleFree and Muon get all that AdamW has."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from helpers import (
    AverageOracle,
    assert_agree,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    snapshot,
    through_a_file,
    train,
)
from internals import TENSOR_OPS, packing
from torch._dynamo.testing import CompileCounter

import adamite

BF16 = torch.bfloat16
MATRICES = [(40, 33), (4, 11)]
FUSED = ["Lion", "AdEMAMix", "AdamWScheduleFree"]
every_class = pytest.mark.parametrize("name", [*FUSED, "Muon"])


def build(name, params, **settings):
    if name == "Muon":
        settings = {key: x for key, x in settings.items() if key not in ("fused", "backend")}
    optimizer = getattr(adamite, name)(params, **{"lr": 0.01} | settings)
    getattr(optimizer, "train", list)()
    return optimizer


@every_class
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(BF16, {}), (torch.float16, {"master_weights": True, "ema_decay": 0.9}), (None, {"state_dtype": BF16})],
    ids=str,
)
def test_a_resumed_or_pickled_run_has_the_same_bits(path, name, dtype, options):
    optimizer = train(
        build(name, path.params(MATRICES, dtype or torch.float32), **path.arguments, **options), 3
    )
    resumed, pickled = (
        build(name, copy.deepcopy(params_of(optimizer)), **path.arguments),
        pickle.dumps(optimizer),
    )
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, 3, 3)
    for other in (resumed, pickle.loads(pickled)):
        assert_same_bits(train(other, 3, 3), optimizer)


@every_class
def test_small_steps_add_up_in_bfloat16(name):
    def moved(dtype):
        param = torch.ones(64, 64, dtype=dtype, requires_grad=True)
        optimizer = build(name, [param], lr=3e-4, weight_decay=0)
        for _ in range(100):
            param.grad = torch.eye(64, dtype=dtype)
            optimizer.step()
        return 1 - param.float().diag().mean().item()

    assert moved(BF16) == pytest.approx(moved(torch.float32), rel=0.2)


@every_class
def test_master_weights_follow_float32(name):
    narrow = build(name, parameters(MATRICES, BF16), master_weights=True)
    wide = build(name, [torch.nn.Parameter(x.detach().float()) for x in params_of(narrow)])
    for step in range(5):
        give_gradients(params_of(narrow), step)
        for param, other in zip(params_of(wide), params_of(narrow)):
            param.grad = other.grad.float()
        narrow.step(), wide.step()
    assert_identical([*narrow.master_parameters()], params_of(wide))


@pytest.mark.parametrize(
    ("dtype", "options", "stored"),
    [
        (BF16, {}, BF16),
        (BF16, {"state_dtype": "packed"}, BF16),
        (BF16, {"stochastic_rounding": False}, torch.float32),
        (torch.float32, {"state_dtype": BF16, "stochastic_rounding": False}, BF16),
        (torch.float32, {"state_dtype": "packed"}, torch.float32),
    ],
    ids=str,
)
def test_ademamixs_slow_average_holds_what_it_should(dtype, options, stored):
    param = torch.zeros(512, dtype=dtype, requires_grad=True)
    optimizer = adamite.AdEMAMix([param], lr=0, **options)
    param.grad = torch.ones_like(param)
    for _ in range(20_000):
        optimizer.step()
    slow = optimizer.state[param]["exp_avg_slow"]
    assert slow.dtype == stored and slow.float().mean() == pytest.approx(1 - 0.9999**20_000, abs=0.01)


@pytest.mark.parametrize("state_dtype", [BF16, "packed"], ids=str)
def test_ademamix_moves_a_weight_whose_gradient_has_stopped_as_far_as_in_float32(state_dtype):
    generator = torch.Generator().manual_seed(0)
    params = [torch.zeros(1000, requires_grad=True) for _ in range(2)]
    groups = [{"params": params[:1], "state_dtype": state_dtype}, {"params": params[1:]}]
    optimizer = adamite.AdEMAMix(groups, weight_decay=0)
    for step in range(15_000):
        if step <= 100:
            params[0].grad = params[1].grad = torch.randn(1000, generator=generator) * (step < 100)
        optimizer.step()
    assert params[0].norm().item() == pytest.approx(params[1].norm().item(), rel=0.1)


@pytest.mark.parametrize("beta2", [0.0, 0.9, 0.99])
def test_ademamixs_packed_v_decays_at_its_rate_without_a_gradient(path, beta2):
    (param,) = path.params([(4000,)])
    settings = {"betas": (0.0, beta2, 0.9999), "state_dtype": "packed"}
    optimizer = train(build("AdEMAMix", [param], **path.arguments, **settings), 1)
    first = (1 - beta2) * param.grad.square().mean().item()
    train(optimizer, 52, scale=0.0)
    _, v = packing.unpack(TENSOR_OPS, optimizer.state[param]["packed_moments"].cpu())
    # It decays in lumps of a quarter of an octave, and may be one of them ahead or behind.
    assert v.mean().item() == pytest.approx(first * beta2**52, rel=2**0.25 - 1)
    assert "its rule" not in adamite.explain(optimizer)


def test_ademamix_packs_its_fast_pair(path):
    start = path.params([(4000,)])[0]
    packed, exact = (
        train(build("AdEMAMix", path.params([(4000,)]), **path.arguments, state_dtype=x), 20)
        for x in ("packed", None)
    )
    ((a, state),), ((b, exact_state),) = packed.state.items(), exact.state.items()
    assert state.keys() == {"step", "packed_moments", "exp_avg_slow"}
    torch.testing.assert_close(state["exp_avg_slow"], exact_state["exp_avg_slow"])
    assert (a - b).norm() < 0.15 * (b - start).norm()


@pytest.mark.parametrize("name", ["Lion", "AdamWScheduleFree", "Muon"])
def test_what_cannot_be_packed_names_the_way_out(name):
    with pytest.raises(RuntimeError, match=r"state_dtype=torch\.bfloat16"):
        build(name, parameters(MATRICES), state_dtype="packed")


@every_class
def test_it_clips_skips_and_leaves_the_gradients_alone(path, name):
    optimizer = build(name, path.params(MATRICES), **path.arguments, max_grad_norm=1.0, skip_nonfinite=True)
    expected = build(name, path.params(MATRICES), **path.arguments)
    for step in range(4):
        give_gradients(params_of(optimizer), step), give_gradients(params_of(expected), step)
        if step == 1:
            before = snapshot(optimizer)
            params_of(optimizer)[1].grad[0, 0] = math.nan
            optimizer.step()
            assert_unchanged(optimizer, before)
            continue
        optimizer.step()
        assert_identical([p.grad for p in params_of(optimizer)], [p.grad for p in params_of(expected)])
        for param in params_of(expected):
            param.grad *= 1 / (optimizer.grad_norm.item() + 1e-6)
        expected.step()
    assert_agree(optimizer, expected)


@every_class
def test_it_steps_in_backward_and_keeps_an_average(name):
    optimizer, expected = (build(name, parameters(MATRICES), ema_decay=0.5) for _ in range(2))
    handle, average = adamite.step_in_backward(optimizer), AverageOracle(optimizer, 0.5)
    for step in range(3):
        train(expected, 1, step)
        sum((own * other.grad).sum() for own, other in zip(*map(params_of, (optimizer, expected)))).backward()
        assert_identical(params_of(optimizer), params_of(expected))
        optimizer.step(), average.update()
    average.check(), handle.remove()


@every_class
def test_torch_compile_gives_the_same_and_compiles_a_bounded_number_of_times(name):
    torch.compiler.reset()
    optimizer, expected, counter = *(build(name, parameters(MATRICES)) for _ in range(2)), CompileCounter()
    step = torch.compile(optimizer.step, backend=counter, fullgraph=name in ("Lion", "AdEMAMix"))
    with torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
        for number in range(8):
            give_gradients(params_of(optimizer), number)
            step()
    assert_same_bits(optimizer, train(expected, 8))


@pytest.mark.parametrize("name", FUSED)
def test_the_gpu_step_waits_for_nothing_and_can_be_captured(gpu, name):
    settings = {"capturable": True, "max_grad_norm": 5.0, "skip_nonfinite": True}
    optimizer, expected = (build(name, parameters(MATRICES, device=gpu.device), **settings) for _ in range(2))
    train(optimizer, 1), train(expected, 1)
    assert "triton" in adamite.explain(optimizer)

    def iteration():
        yield
        optimizer.step()

    if (
        gpu.device == "cuda" or name != "AdamWScheduleFree"
    ):  # The stand-in replays only the kernel's launches.
        replay = gpu.capture(iteration)
        for _ in range(3):
            replay(), expected.step()
        assert_same_bits(optimizer, expected)


@every_class
def test_numbers_as_people_write_them(name):
    clean = {"lr": 0.5, "weight_decay": 1.0}
    written = {"lr": np.float32(0.5), "weight_decay": 1}
    own = {
        "Lion": ({"betas": (0.5, 0.75)}, {"betas": np.array([0.5, 0.75])}),
        "AdEMAMix": ({"t_alpha": 4.0, "t_beta3": None}, {"t_alpha": np.int64(4), "t_beta3": 0, "alpha": 5}),
        "AdamWScheduleFree": ({"warmup_steps": 3, "r": 1.0}, {"warmup_steps": np.int32(3), "r": 1}),
        "Muon": (
            {"ns_steps": 2, "ns_coefficients": (3, -4, 2)},
            {"ns_steps": 2.0, "ns_coefficients": [3, -4, 2]},
        ),
    }[name]
    pair = [train(build(name, parameters(MATRICES), **a | b), 3) for a, b in zip((clean, written), own)]
    assert_same_bits(*pair)
    through_a_file(pair[1].state_dict())
    assert_agree(
        train(build(name, parameters(MATRICES), **clean | own[0] | {"lr": torch.tensor(0.5)}), 3), pair[0]
    )


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("Lion", {"betas": (0.9, 1.0)}, r"betas\[1\]"),
        ("Lion", {"lr": -1}, "learning rate"),
        ("AdEMAMix", {"betas": (0.9, 0.999)}, "betas must be 3 numbers"),
        ("AdEMAMix", {"alpha": -1}, "alpha"),
        ("AdEMAMix", {"t_beta3": "1000"}, "t_beta3"),
        ("AdEMAMix", {"optim_bits": 8}, "use state_dtype"),
        ("AdEMAMix", {"is_paged": True}, "offload_state"),
        ("AdamWScheduleFree", {"betas": (0, 0.9)}, r"betas\[0\] must be positive"),
        ("AdamWScheduleFree", {"warmup_steps": -1}, "warmup_steps"),
        ("Muon", {"ns_steps": 100}, "ns_steps"),
        ("Muon", {"ns_steps": 2.5}, "ns_steps must be a whole number"),
        ("Muon", {"ns_coefficients": (1, 2)}, "ns_coefficients must be 3 numbers"),
        ("Muon", {"adjust_lr_fn": "other"}, "adjust_lr_fn"),
        ("Muon", {"nesterov": "no"}, "nesterov"),
    ],
)
def test_a_bad_setting_is_named(name, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(name, parameters(MATRICES), **settings)
