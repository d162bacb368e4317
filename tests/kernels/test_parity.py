"""Every path against two oracles: torch.optim, and the papers in float64."""

import math
import struct

import numpy as np
import pytest
import torch
from helpers import (
    FLOAT_DTYPES,
    LIBRARIES,
    NEAREST,
    assert_agree,
    assert_identical,
    draw,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    reference,
    train,
)
from hypothesis import given
from hypothesis import strategies as st
from internals import BLOCK, threads
from oracle import Oracle, as_array
from strategies import configurations

import adamite

shapes = st.lists(st.lists(st.integers(0, 9), max_size=3).map(tuple), min_size=1, max_size=3)


@given(configurations(), shapes, st.sampled_from([torch.float32, torch.float64, torch.complex64]), st.data())
def test_matches_torch(path, configuration, shapes, dtype, data):
    algorithm, settings = configuration
    params = path.params(shapes, dtype)
    ours, theirs = path.optimizer(algorithm, params, **settings), reference(algorithm, params, **settings)
    for step in range(7):
        absent = data.draw(st.integers(0, 3 * len(shapes)))
        for optimizer in (ours, theirs):
            give_gradients(params_of(optimizer), step)
            for param in params_of(optimizer)[absent : absent + 1]:
                param.grad = None
            optimizer.step()
    assert_agree(ours, theirs)


@given(configurations(), shapes)
def test_matches_the_papers_in_float64(path, configuration, shapes):
    algorithm, settings = configuration
    params = path.params(shapes, torch.float64)
    optimizer = path.optimizer(algorithm, params, **settings)
    oracles = [Oracle(algorithm, param, **settings) for param in params]
    for step in range(7):
        train(optimizer, 1, step)
        for oracle, param in zip(oracles, params):
            oracle.step(param.grad)
    # NAdam's product is float32 in the state, as in torch.
    tolerance = 1e-7 if algorithm == "NAdam" else 1e-12
    for oracle, param in zip(oracles, params):
        np.testing.assert_allclose(as_array(param), oracle.w, rtol=tolerance, atol=tolerance)


@given(configurations(), st.sampled_from([torch.bfloat16, torch.float16]))
def test_16_bit_tensors_are_computed_in_float32_and_rounded_once(path, configuration, dtype):
    algorithm, settings = configuration
    (param,) = path.params([(1000,)], dtype)
    ours = train(path.optimizer(algorithm, [param], **settings, **NEAREST), 6)
    theirs = reference(algorithm, [param.float()], **settings)
    theirs.load_state_dict({**theirs.state_dict(), "state": ours.state_dict()["state"]})
    (wide,) = params_of(theirs)
    theirs.state[wide] = {key: value.to("cpu", copy=True) for key, value in theirs.state[wide].items()}

    train(ours, 1, 6)
    wide.grad = param.grad.float().cpu()
    theirs.step()
    pairs = [(param, wide), *((ours.state[param][key], value) for key, value in theirs.state[wide].items())]
    for stored, exact in pairs:
        # Half a unit in the last place for the one rounding, and room for float32's own.
        half_ulp = torch.finfo(stored.dtype).eps / 2 * 2 ** exact.abs().log2().floor()
        assert ((stored.cpu().float() - exact).abs() <= half_ulp + 1e-6 * (1 + exact.abs())).all()


def test_torch_rounds_bfloat16_more_than_once():
    def share_rounded_once(library, **options):
        (param,) = parameters([(1000,)], torch.bfloat16)
        exact = reference("AdamW", [param.float()], lr=0.1, weight_decay=0.1)
        train(library.AdamW([param], lr=0.1, weight_decay=0.1, **options), 1)
        params_of(exact)[0].grad = param.grad.float()
        exact.step()
        return (param == params_of(exact)[0].bfloat16()).float().mean()

    assert share_rounded_once(torch.optim) < 0.95 and share_rounded_once(adamite, **NEAREST) > 0.995


@pytest.mark.parametrize("steps", [10, 1000])
def test_float32_error_is_at_most_twice_torchs(path, algorithm, steps):
    settings = {"lr": 1e-2, "weight_decay": 0.01}
    (param,) = path.params([(1024,)])
    ours, theirs = path.optimizer(algorithm, [param], **settings), reference(algorithm, [param], **settings)
    oracle = Oracle(algorithm, param, **settings)
    for step in range(steps):
        train(ours, 1, step), train(theirs, 1, step)
        oracle.step(param.grad)

    def errors(optimizer):
        (p,) = params_of(optimizer)
        state = optimizer.state[p]
        pairs = (p, oracle.w), (state["exp_avg"], oracle.m), (state["exp_avg_sq"], oracle.v)
        return np.array([np.linalg.norm(as_array(actual) - exact) for actual, exact in pairs])

    assert (errors(ours) <= 2 * errors(theirs)).all(), errors(ours) / errors(theirs)


def test_each_path_is_the_one_that_runs(path):
    expected = {"single": "single-tensor", "torch": "torch fused"}
    name = path.name.removeprefix("cuda-").split("-")[0]
    assert paths_taken(train(path.optimizer("AdamW", path.params()), 1)) == {expected.get(name, name)}


def test_defaults_match_torch(path, algorithm):
    params = path.params()
    theirs = reference(algorithm, params)
    assert_agree(train(path.optimizer(algorithm, params), 12), train(theirs, 12))


@pytest.mark.parametrize("uneven", [False, True])
def test_many_tensors(path, uneven):
    params = path.params([(3,)] * 70)
    optimizers = path.optimizer("NAdam", params), reference("NAdam", params)
    for optimizer in optimizers:
        give_gradients(params_of(optimizer)[:: 1 + uneven], 0)
        optimizer.step()
        train(optimizer, 3)
    assert_agree(*optimizers)


def test_tensors_larger_than_a_block_a_chunk_or_a_piece(path):
    shapes = [(700, 1001), (1,), (70_001,)]
    params = path.params(shapes)
    theirs = reference("NAdam", params, weight_decay=0.1)
    assert_agree(train(path.optimizer("NAdam", params, weight_decay=0.1), 3), train(theirs, 3))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_moments_have_the_parameters_dtype_except_for_float16(path, dtype):
    (param,) = path.params([(4,)], dtype)
    state = train(path.optimizer("Adam", [param], amsgrad=True), 1).state[param]
    expected = torch.float32 if dtype == torch.float16 else dtype
    assert [value.dtype for value in state.values()] == [torch.float32, expected, expected, expected]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32_has_complex64_moments():
    (param,) = parameters([(5,)], torch.complex32)
    state = train(adamite.Adam([param]), 1).state[param]
    assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == torch.complex64
    torch.testing.assert_close(state["exp_avg"], 0.1 * param.grad.to(torch.complex64))


def test_float16_survives_zero_and_tiny_gradients(path):
    (param,) = path.params([(2,)], torch.float16)
    start = param.detach().clone()
    optimizer = path.optimizer("Adam", [param], lr=0.01)
    param.grad = torch.tensor([0.0, 1e-4]).to(param)
    optimizer.step()
    torch.testing.assert_close((start - param).cpu().float(), torch.tensor([0.0, 0.01]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_are_never_written(path, algorithm, dtype):
    params = path.params(dtype=dtype)
    optimizer = path.optimizer(algorithm, params, weight_decay=0.1, maximize=True, max_grad_norm=0.1)
    give_gradients(params, 0)
    before = [(param.grad.clone(), param.grad._version) for param in params]
    optimizer.step()
    assert_identical([(param.grad, param.grad._version) for param in params], before)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_tensor_lr_and_betas(path, algorithm, shape):
    lr, beta1, beta2 = (torch.full(shape, x, dtype=torch.float64) for x in (0.01, 0.8, 0.9))
    params = path.params()
    theirs = reference(algorithm, params, lr=0.01, betas=(0.8, 0.9))
    ours = path.optimizer(algorithm, params, lr=lr, betas=(beta1, beta2))
    train(ours, 4), train(theirs, 4)
    lr.fill_(0.03), beta1.fill_(0.4)
    theirs.param_groups[0].update(lr=0.03, betas=(0.4, 0.9))
    assert_agree(train(ours, 4, 4), train(theirs, 4, 4))


def test_a_zero_coefficient_drops_its_term(path, algorithm):
    """An infinite weight without decay, and an infinite second moment, must not become 0·∞."""
    (param,) = path.params([(20,)])
    param.data[0] = math.inf
    ours = path.optimizer(algorithm, [param], weight_decay=0)
    theirs = reference(algorithm, [param], weight_decay=0)
    for optimizer in (ours, theirs):
        give_gradients(params_of(optimizer), 0)
        params_of(optimizer)[0].grad[1] = 1e30
        optimizer.step()
    assert not param.isnan().any()
    assert_agree(ours, theirs)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nonfinite_gradient_spoils_its_own_element_only(path, dtype, bad):
    (param,) = path.params([(40,)], dtype)
    optimizer = path.optimizer("Adam", [param], amsgrad=True)
    give_gradients([param], 0)
    param.grad[[3, 38]] = bad
    optimizer.step()
    assert param.isnan().nonzero().flatten().tolist() == [3, 38]


def test_groups_closures_and_names(path, algorithm):
    def run(params, build):
        named = [(f"p{i}", param) for i, param in enumerate(params)]
        optimizer = build([{"params": named[:1], "lr": 0.1}, {"params": named[1:2], "betas": (0.5, 0.6)}])
        optimizer.add_param_group({"params": named[2:], "weight_decay": 0.3})

        def closure():
            optimizer.zero_grad()
            loss = sum((param**2).sum() for param in params)
            loss.backward()
            return loss

        with torch.no_grad():
            return optimizer, [optimizer.step(closure).item() for _ in range(5)]

    ours, our_losses = run(path.params(), lambda groups: path.optimizer(algorithm, groups))
    theirs, their_losses = run(parameters(), getattr(torch.optim, algorithm))
    assert our_losses == pytest.approx(their_losses, rel=1e-6)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("steps", [2, 7], ids=["before RAdam rectifies", "after"])
def test_differentiable_step_has_the_right_derivatives(algorithm, steps):
    def run(start, grad, lr, beta1, beta2, decay):
        param = start.clone()
        settings = {"lr": lr, "betas": (beta1, beta2), "weight_decay": decay, "differentiable": True}
        optimizer = getattr(adamite, algorithm)([param], **settings)
        for step in range(steps):
            param.grad = grad * (step + 1)
            optimizer.step()
        return param

    values = [draw((3,), torch.float64, 0), draw((3,), torch.float64, 1), 0.1, 0.8, 0.9, 0.05]
    inputs = [torch.as_tensor(x, dtype=torch.float64).requires_grad_() for x in values]
    torch.set_default_dtype(torch.float64)  # So that NAdam's product is.
    try:
        assert torch.autograd.gradcheck(run, inputs)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("options", [{}, {"stochastic_rounding": True, "max_grad_norm": 1.0}])
def test_fused_bits_do_not_depend_on_the_thread_count(algorithm, dtype, options, restore_threads):
    def run(count):
        torch.set_num_threads(count)
        params = parameters([(100_003,), (7,), (301, 211)], dtype)
        optimizer = train(getattr(adamite, algorithm)(params, **options), 3)
        return params, optimizer.state_dict()["state"], optimizer.grad_norm

    first = run(1)
    for count in (2, 5):
        assert_identical(run(count), first)


@pytest.mark.parametrize("starters", [[0], [2], [4, 3, 2, 1, 0]], ids=str)
def test_threads_that_run_update_the_share_of_those_that_are_late_exactly_once(
    starters, monkeypatch, restore_threads
):
    def in_turn(count, grain, loop, job):
        assert count == 5
        words = struct.pack("q" * len(job), *job)
        for share in starters:
            assert threads.entry_point()(share, share + 1, 1, loop, words) == 0

    def run():
        return params_of(train(adamite.AdamW(parameters([(5 * BLOCK + 1,), (0,), (7,), (2 * BLOCK,)])), 2))

    torch.set_num_threads(1)
    expected = run()
    torch.set_num_threads(5)
    monkeypatch.setattr(threads, "parallel_for", in_turn)
    assert_identical(run(), expected)


def test_bfloat16_ties_round_to_even(path):
    """With β₁ = ½ the new first moment is a mean, and that of two neighbouring values is a tie."""
    codes = torch.arange(0x2000, 0x5000, 7, dtype=torch.int16)
    m, g = (torch.cat([x, -x]) for x in (codes.view(torch.bfloat16), (codes + 1).view(torch.bfloat16)))
    (param,) = path.params([m.shape], torch.bfloat16)
    optimizer = train(path.optimizer("Adam", [param], betas=(0.5, 0.9), **NEAREST), 1)
    optimizer.state[param]["exp_avg"].copy_(m)
    param.grad.copy_(g)
    optimizer.step()
    assert_identical(optimizer.state[param]["exp_avg"].cpu(), ((m.float() + g.float()) / 2).bfloat16())


@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_bfloat16_tensors_of_any_layout_share_a_foreach_bucket(grad_dtype):
    def run(foreach):
        values = [
            draw(shape, torch.bfloat16, 0) for shape in [(), (0, 3), (2, 3, 4, 5), (6, 8), (6, 8), (9,)]
        ]
        values[2] = values[2].to(memory_format=torch.channels_last)
        values[3], values[4] = values[3].t(), values[4][::2, ::2]
        params = [torch.nn.Parameter(value) for value in values]
        optimizer = adamite.AdamW(params, lr=0.1, amsgrad=True, foreach=foreach)
        for step in range(3):
            for index, param in enumerate(params):
                param.grad_dtype, param.grad = grad_dtype, None
                param.grad = draw(param.shape, grad_dtype, 10 * step + index)
            optimizer.step()
        return optimizer

    joined, apart = run(True), run(False)
    assert set(paths_taken(joined)) == {"foreach"}
    torch.testing.assert_close(params_of(joined), params_of(apart))
    torch.testing.assert_close(joined.state_dict()["state"], apart.state_dict()["state"])


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_fused_bits_do_not_depend_on_where_an_element_sits(algorithm, dtype):
    """The same elements as one tensor, and cut so that most fall in scalar tails."""
    sizes = [1, 15, 16, 17, 3, 4099, 31]
    (whole,) = parameters([(sum(sizes),)], dtype)
    pieces = [torch.nn.Parameter(piece.clone()) for piece in whole.detach().split(sizes)]
    optimizers = [getattr(adamite, algorithm)(x, weight_decay=0.1, **NEAREST) for x in ([whole], pieces)]
    for step in range(7):
        give_gradients([whole], step)
        for piece, grad in zip(pieces, whole.grad.split(sizes)):
            piece.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_identical(torch.cat(pieces), whole)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_gradient_of_exactly_zero_has_a_finite_meta_gradient(algorithm, dtype):
    """ε is large, so that finite differences can follow the step through zero."""

    def stepped(grad, lr):
        weight = torch.ones(3, dtype=dtype, requires_grad=True).clone()
        extra = {"amsgrad": True} if algorithm == "AdamW" else {}
        optimizer = getattr(adamite, algorithm)([weight], lr=lr, eps=0.5, differentiable=True, **extra)
        weight.grad = grad
        for _ in range(7):
            optimizer.step()
        return weight

    grad = torch.tensor([0.5, 0.0, -2.0], dtype=dtype, requires_grad=True)
    assert torch.autograd.gradcheck(stepped, (grad, torch.tensor(0.1, dtype=torch.float64).requires_grad_()))


def test_torchs_meta_gradient_is_nan_at_a_gradient_of_zero():
    def is_finite(library):
        weight, grad = torch.ones(2, requires_grad=True).clone(), torch.tensor([0.0, 1.0], requires_grad=True)
        weight.grad = grad
        library.Adam([weight], differentiable=True).step()
        return torch.autograd.grad(weight.sum(), grad)[0].isfinite().tolist()

    assert [is_finite(library) for library in LIBRARIES] == [[False, True], [True, True]]


def test_it_is_finite_for_a_batch_of_tasks_too():
    def stepped(grad):
        weight, m, v = grad * 0 + 1, grad * 0, grad * 0
        settings = {"beta1": 0.9, "beta2": 0.999, "lr": 0.1, "weight_decay": 0, "eps": 0.5, "maximize": False}
        lists = [weight], [grad], [m], [v], [], [torch.zeros(())]
        adamite.functional.adam(*lists, differentiable=True, amsgrad=False, **settings)
        return weight

    grads = torch.tensor([[0.0, 1.0], [2.0, 0.0]], requires_grad=True)
    torch.vmap(stepped)(grads).sum().backward()
    torch.testing.assert_close(grads.grad, -0.1 * 0.5 / (grads.detach() + 0.5) ** 2)
