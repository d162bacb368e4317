"""Muon's update: how it sees each shape, how exact it is, and that stacking changes nothing."""

import math
from unittest import mock

import pytest
import torch
from helpers import (
    assert_agree,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    draw,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    snapshot,
    train,
)
from internals import devices, newton_schulz, stacked
from oracle import orthogonalized
from torch.utils.flop_counter import FlopCounterMode

import adamite

BF16, F64 = torch.bfloat16, torch.float64
MIXED = [(6, 20), (20, 6), (6, 20), (5, 6, 20), (6, 5, 2, 2), (7, 7), (0, 3), (6, 20)]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def muon(params, **settings):
    return adamite.Muon([{"params": params, "use_muon": True}], **{"lr": 0.05} | settings)


def direction(grad, layout=None, kind=adamite.Muon, **settings):
    """The first step, which goes against the orthogonalized gradient."""
    weight = torch.zeros_like(grad, requires_grad=True)
    weight.grad = grad
    group = {"params": [("w", weight)], "use_muon": True} | ({"layouts": {"w": layout}} if layout else {})
    kind([group], lr=1, **settings).step()
    return -weight.detach()


def linear(grad):
    """The direction of an `nn.Linear`."""
    return orthogonalized(grad) * max(1, grad.shape[0] / grad.shape[1]) ** 0.5


def each(function, tensors, dim=0):
    return torch.cat([*map(function, tensors)], dim)


def experts(grad):
    return torch.stack([*map(linear, grad)])


def flattened(grad):
    return linear(grad.flatten(1)).view(grad.shape)


SHAPES = {
    "linear": ((12, 5), None, linear),
    "experts": ((3, 12, 5), None, experts),
    "Conv2d": ((20, 2, 3, 2), None, flattened),
    "Conv3d": ((4, 2, 3, 2, 2), None, flattened),
    "Conv1d": ((20, 3, 2), {"batched": False}, flattened),
    "Conv1D of GPT-2": ((5, 20), {"outputs": 1}, lambda g: linear(g.T).T),
    "experts as (in, out)": ((3, 5, 20), {"outputs": 2}, lambda g: experts(g.mT).mT),
    "ConvTranspose2d": (
        (2, 20, 2, 2),
        {"outputs": 1},
        lambda g: flattened(g.transpose(0, 1)).transpose(0, 1),
    ),
    "qkv": ((16, 4), {"parts": [10, 3, 3]}, lambda g: each(linear, g.split([10, 3, 3]))),
    "qkv of GPT-2": ((4, 16), {"outputs": 1, "parts": [8, 8]}, lambda g: each(linear, g.T.split(8)).T),
    "gate and up": ((3, 12, 4), {"parts": [6, 6]}, lambda g: each(experts, g.split(6, 1), 1)),
    "fused convolutions": ((12, 2, 1, 2), {"parts": [8, 4]}, lambda g: each(flattened, g.split([8, 4]))),
}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("order", ["contiguous", "reversed"])
def test_each_shape_moves_as_its_matrices_would_in_linear_layers(name, order, exact_muon):
    shape, layout, expected = SHAPES[name]
    grad = draw(shape, F64, 1)
    if order == "reversed":
        dims = [*reversed(range(len(shape)))]
        grad = grad.permute(dims).contiguous().permute(dims)
    torch.testing.assert_close(direction(grad, layout), expected(grad), rtol=0, atol=1e-10)


class Subclass(adamite.Muon):
    @classmethod
    def update_rule(cls, p, g, state, group):
        return super().update_rule(p, g, state, group)


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("settings", [{"foreach": False}, {"kind": Subclass}], ids=["foreach", "subclass"])
def test_so_it_does_one_matrix_at_a_time(name, settings):
    shape, layout, expected = SHAPES[name]
    grad = draw(shape, torch.float32, 1)
    assert error(direction(grad, layout, **settings), expected(grad)) < 0.04


def error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm()).item()


def with_spectrum(shape, name, seed):
    size = min(shape)
    index = torch.arange(1, size + 1, dtype=F64)
    values = {"flat": index**0, "1/i": 1 / index, "1/i²": index**-2, "2⁻ⁱ": 0.5**index, "rank 4": index <= 4}
    left, right = (torch.linalg.qr(draw((n, size), F64, 2 * seed + i)).Q for i, n in enumerate(shape))
    return (left * values[name] @ right.T).float()


def iterated_in_bfloat16(matrix, triples):
    """torch's rounding. The products are taken in float32, which is quick on every processor."""

    def rounded(x):
        return x.bfloat16().float()

    x = rounded(matrix.T if len(matrix) > len(matrix.T) else matrix)
    x = rounded(x / rounded(x.norm()))
    for a, b, c in triples:
        gram = rounded(x @ x.T)
        x = rounded(a * x + rounded(b * gram + c * gram @ gram) @ x)
    return x.T if len(matrix) > len(matrix.T) else x


@pytest.mark.parametrize("spectrum", ["flat", "1/i", "1/i²", "2⁻ⁱ", "rank 4"])
@pytest.mark.parametrize(
    "shape", [(8, 768), (128, 64), (48, 48), (520, 1100), (1100, 520), (520, 520)], ids=str
)
@pytest.mark.parametrize("steps", [5, 9])
def test_in_float32_it_is_far_more_exact_than_torchs(spectrum, shape, steps, exact_muon):
    grad, triples = with_spectrum(shape, spectrum, 0), [(3.4445, -4.775, 2.0315)] * steps
    exact, ours = orthogonalized(grad, triples), direction(grad, ns_steps=steps)
    ours /= max(1, shape[0] / shape[1]) ** 0.5
    assert error(ours, exact) < error(iterated_in_bfloat16(grad, triples), exact) / 20
    assert torch.linalg.matrix_norm(ours, 2) < 1.21


def test_so_it_is_on_a_constant_matrix_whose_rounding_errors_all_add_up(exact_muon):
    grad, triples = torch.full((520, 1100), 0.3), [(3.4445, -4.775, 2.0315)] * 5
    exact = orthogonalized(grad)
    assert error(direction(grad), exact) < error(iterated_in_bfloat16(grad, triples), exact)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spectrum", ["flat", "1/i", "2⁻ⁱ", "rank 4"])
@pytest.mark.parametrize("shape", [(24, 96), (96, 24), (40, 40)], ids=str)
def test_in_bfloat16_it_is_as_exact_as_torchs(spectrum, shape, device, monkeypatch):
    """Both errors are noise, so they are averaged over many matrices."""
    monkeypatch.setattr(devices, "multiplies_bfloat16", lambda device: True)
    grads = torch.stack([with_spectrum(shape, spectrum, seed) for seed in range(64)]).to(device)
    theirs = torch.stack([direction(grad, kind=torch.optim.Muon) for grad in grads])
    assert error(direction(grads), experts(grads)) < 1.1 * error(theirs, experts(grads))


@pytest.mark.parametrize(
    ("shape", "most"), [((512, 2048), 0.55), ((2048, 512), 0.55), ((768, 768), 0.8), ((8, 768), 0.25)]
)
def test_symmetry_and_the_gram_form_save_products(shape, most, exact_muon):
    with FlopCounterMode(display=False) as counter:
        direction(torch.zeros(shape))
    short, long = sorted(shape)
    assert 0 < counter.get_total_flops() < most * (20 * long + 10 * short) * short**2


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(2, 150, 200), (2, 200, 150)], ids=str)
def test_bands_in_bfloat16_are_as_exact_as_whole_products(shape, device, monkeypatch):
    monkeypatch.setattr(devices, "multiplies_bfloat16", lambda device: True)
    grads = torch.stack([with_spectrum(shape[1:], "1/i", seed) for seed in range(2)]).to(device)
    whole = direction(grads)
    monkeypatch.setattr(newton_schulz, "_CPU_BAND", 64), monkeypatch.setattr(newton_schulz, "_GPU_BAND", 64)
    assert error(direction(grads), experts(grads)) < 1.1 * error(whole, experts(grads))


@pytest.mark.parametrize("limit", [1, 150, 400])
@pytest.mark.parametrize("options", [{}, {"caution": True, "track_norms": True, "ema_decay": 0.5}], ids=str)
def test_rounds_and_stacks_change_nothing(limit, options, monkeypatch, exact_muon):
    together = train(muon(parameters(MIXED, F64), **options), 3)
    monkeypatch.setattr(stacked, "_CPU_ROUND", 2 * limit), monkeypatch.setattr(stacked, "_CPU_STACK", limit)
    with mock.patch.object(stacked, "orthogonalize_stack", wraps=stacked.orthogonalize_stack) as calls:
        apart = train(muon(parameters(MIXED, F64), **options), 3)
    assert_agree(apart, together)
    assert all(len(call.args[0]) == 1 or call.args[0].numel() <= limit for call in calls.call_args_list)
    if options:
        torch.testing.assert_close(adamite.statistics(apart), adamite.statistics(together))


def test_equal_shapes_share_a_stack_across_groups_but_keep_their_settings(exact_muon):
    settings = [
        {"lr": 0.1},
        {"lr": 0.2, "momentum": 0.5},
        {"ns_steps": 2},
        {"adjust_lr_fn": "match_rms_adamw"},
    ]
    groups = [{"params": [x], **own} for x, own in zip(parameters([(4, 9)] * 4), settings)]
    theirs = train(torch.optim.Muon([x | {"params": [x["params"][0].detach().clone()]} for x in groups]), 3)
    with mock.patch.object(stacked, "orthogonalize_stack", wraps=stacked.orthogonalize_stack) as calls:
        torch.testing.assert_close(params_of(train(adamite.Muon(groups), 3)), params_of(theirs))
    assert [len(call.args[0]) for call in calls.call_args_list] == [2, 1, 1] * 3


def test_a_matrix_that_is_zero_or_not_finite_does_not_touch_its_neighbours():
    grads = draw((4, 5, 12), torch.float32, 0)
    clean = direction(grads)
    grads[1], grads[2, 0, 0] = 0, math.inf
    result = direction(grads)
    assert_identical(result[::3], clean[::3])
    assert not result[1].any() and result[2].isnan().all()


def test_parameters_may_go_without_a_gradient(exact_muon):
    ours, theirs = (x.Muon(parameters([(4, 9)] * 5), lr=0.1) for x in (adamite, torch.optim))
    for step in range(6):
        for optimizer in (ours, theirs):
            give_gradients(params := params_of(optimizer), step)
            params[step % 5].grad = params[2 * step % 5].grad = None
            optimizer.step()
    torch.testing.assert_close(params_of(ours), params_of(theirs))
    assert [ours.state[param]["step"] for param in params_of(ours)] == [4, 4, 4, 4, 4]


def test_autocast_does_not_reach_the_products(exact_muon):
    with torch.autocast("cpu", torch.float16):
        inside = train(muon(parameters(MIXED)), 2)
    assert_same_bits(inside, train(muon(parameters(MIXED)), 2))


def test_a_failure_in_the_products_leaves_their_parameters_as_they_were():
    before = snapshot(optimizer := train(muon(parameters(MIXED), ema_decay=0.5), 1))
    failing = mock.patch.object(stacked, "orthogonalize_stack", side_effect=torch.OutOfMemoryError)
    with failing, pytest.raises(torch.OutOfMemoryError):
        train(optimizer, 1, 1)
    assert_unchanged(optimizer, before)


def test_the_gradients_are_only_read():
    optimizer = train(muon(parameters(MIXED), max_grad_norm=0.1), 1)
    give_gradients(others := parameters(MIXED), 0)
    assert_identical(*[[param.grad for param in params] for params in (params_of(optimizer), others)])


def test_layouts_hold_in_backward():
    def trained(in_backward):
        weights = parameters([(12, 4), (6, 2, 3)])
        layouts = {"a": {"parts": [8, 4]}, "b": {"batched": False}}
        optimizer = adamite.Muon([{"params": [*zip("ab", weights)], "use_muon": True, "layouts": layouts}])
        in_backward and adamite.step_in_backward(optimizer)
        for _ in range(3):
            optimizer.zero_grad(), sum(weight.sin().sum() for weight in weights).backward(), optimizer.step()
        return optimizer

    assert_same_bits(trained(True), trained(False))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"ema_decay": 0.5, "track_norms": True}),
        (torch.float32, {"max_grad_norm": 1.0, "skip_nonfinite": True, "caution": True}),
        (BF16, {"master_weights": True, "cautious_weight_decay": True, "maximize": True}),
    ],
    ids=str,
)
def test_the_gpu_kernel_makes_the_passes(gpu, dtype, options, exact_muon, monkeypatch):
    from internals import Launcher

    with mock.patch.object(Launcher, "launch", autospec=True, side_effect=Launcher.launch) as launches:
        ours = train(muon(parameters(MIXED, dtype, gpu.device), **options), 3)
    expected = train(muon(parameters(MIXED, dtype), foreach=True, **options), 3)
    assert launches.call_count >= 6 and paths_taken(ours) == {"stacked"}
    torch.testing.assert_close(*[[*x.master_parameters()] for x in (ours, expected)], check_device=False)
    assert [state["step"] for state in ours.state.values()] == [3] * len(MIXED)


def test_a_skip_on_the_device_writes_nothing(gpu):
    optimizer = train(muon(parameters(MIXED, BF16, gpu.device), skip_nonfinite=True, ema_decay=0.5), 2)
    before = snapshot(optimizer)
    params_of(optimizer)[3].grad[0, 0, 0] = math.nan
    optimizer.step()
    assert_unchanged(optimizer, before)
    assert optimizer.skipped_steps == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options", [{}, {"skip_nonfinite": True, "max_grad_norm": 1.0}, {"caution": True}], ids=str
)
def test_a_step_does_not_wait_for_the_gpu(options):
    from gpus import Cuda

    optimizer, other = (train(muon(parameters(MIXED, BF16, "cuda"), **options), 2) for _ in range(2))
    with Cuda().busy():
        optimizer.step(), optimizer.step()
    other.step(), torch.cuda.synchronize(), other.step()
    assert_same_bits(optimizer, other)


@pytest.mark.cuda
def test_a_captured_step_replays():
    lr = torch.tensor(0.05, device="cuda")
    captured, eager = (
        train(muon(parameters(MIXED, BF16, "cuda"), lr=lr, capturable=True, ema_decay=0.5), 2)
        for _ in range(2)
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    for _ in range(3):
        lr.mul_(0.5), graph.replay(), eager.step()
        torch.full((10_000,), math.nan, device="cuda")  # It takes any memory that the graph has let go of.
    assert_same_bits(captured, eager)
