"""The default rounding of 16-bit parameters."""

import copy
import math
import pickle
import sys

import internals
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    NEAREST,
    ROWS,
    assert_identical,
    assert_same_bits,
    draw,
    parameters,
    params_of,
    paths_taken,
    through_a_file,
    train,
)
from internals import TENSOR_OPS, _torch, rounding, stochastic
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import adamite
from adamite import functional
from adamite.compat.caffe2 import AdamOptimizer
from adamite.compat.timm import Nadam

BF16, F16 = torch.bfloat16, torch.float16
each_dtype = pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
# On Windows, torch's ops fuse a multiplication with an addition in whole vectors, but not in the remainder.
# So an element's last bit depends on where a thread's share begins, unless the settings make products exact.
tensor_op_settings = pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"betas": (0.5, 0.5), "eps": 0.0, "weight_decay": 0.0}, id="exact products"),
        pytest.param(
            {},
            id="defaults",
            marks=pytest.mark.skipif(sys.platform == "win32", reason="torch's own bits depend on the place"),
        ),
    ],
)


def filled(value, dtype, shape=(2000,), device="cpu"):
    param = torch.full(shape, value, dtype=dtype, device=device, requires_grad=True)
    param.grad = torch.ones_like(param)
    return param


def spacing(value, dtype):
    return max(2 ** math.floor(math.log2(abs(value))), torch.finfo(dtype).tiny) * torch.finfo(dtype).eps


@each_dtype
@pytest.mark.parametrize("value", [1.5, -3.0, 2.0**-20], ids=["positive", "negative", "subnormal in float16"])
def test_a_step_lands_on_a_neighbour_with_the_right_odds(path, dtype, value):
    gap = spacing(value * 1.25, dtype)
    param = filled(value * 1.25, dtype, (4000,), path.device)
    path.optimizer("Adam", [param], lr=0.3 * gap).step()
    moves = (value * 1.25 - param.detach().double()) / gap
    assert moves.unique().tolist() == [0, 1]
    assert moves.mean().item() == pytest.approx(0.3, abs=0.025)


@pytest.mark.parametrize("x", [1.0001, -1.9999, 6.1e-5, 6.2e-5, -3e-6, 1e-8, 65490.0])
def test_over_all_nudges_float16_is_right_on_average(x):
    nudges, exact = torch.arange(2**16, dtype=torch.int32), torch.tensor(x)
    rounded = rounding.to_float16(TENSOR_OPS, exact.expand(2**16), nudges).double()
    assert len(rounded.unique()) == 2
    assert rounded.mean().item() == pytest.approx(exact.item(), abs=spacing(x, F16) / 2**13)


@each_dtype
def test_a_value_that_fits_stays_as_it_is(path, dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    # The fused CPU kernel flushes what is denormal in float32.
    values = values[~(values.float().abs() < torch.finfo(torch.float32).tiny) | (values == 0)]
    param = nn.Parameter(values.to(path.device, copy=True))
    train(path.optimizer("Adam", [param], lr=0.0), 2)
    assert_identical(param.detach(), values)


def test_chance_never_makes_a_float16_weight_infinite(path):
    params = [filled(sign * 65504.0, F16, device=path.device) for sign in (1, -1)]
    params[0].grad.neg_()
    path.optimizer("Adam", params, lr=10.0).step()
    assert all((param.abs() == 65504).all() for param in params)
    path.optimizer("Adam", params, lr=100.0).step()
    assert all(param.isinf().all() for param in params)


@each_dtype
@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1], ids=hex)
def test_a_float32_nan_with_every_bit_set_stays_nan(path, dtype, bits):
    (param,) = path.params([(40,)], dtype)
    param.grad_dtype = torch.float32
    param.grad = torch.full((40,), bits, dtype=torch.int32, device=path.device).view(torch.float32)
    optimizer = path.optimizer("Adam", [param])
    optimizer.step()
    assert all(
        x.isnan().all() for x in (param, *(optimizer.state[param][k] for k in ("exp_avg", "exp_avg_sq")))
    )


@each_dtype
@pytest.mark.parametrize(
    "kind",
    [adamite.Adam, adamite.AdamW, adamite.NAdam, adamite.RAdam, Nadam, adamite.SparseAdam, AdamOptimizer],
)
def test_every_class_follows_float32_with_torchs_keys(kind, dtype):
    def run(dtype):
        param = filled(1.5, dtype, (ROWS, 200))
        param.grad = param.grad.to_sparse(1) if kind is adamite.SparseAdam else param.grad
        optimizer = kind([param], 2e-4)
        for _ in range(200):
            optimizer.step()
        saved = optimizer.state_dict()
        return 1.5 - param.double().mean().item(), saved["state"][0].keys(), saved["param_groups"]

    (moved, *keys), (expected, *expected_keys) = run(dtype), run(torch.float32)
    assert moved == pytest.approx(expected, rel=0.1) and keys == expected_keys


@each_dtype
@pytest.mark.parametrize("name", ["adam", "adamw", "nadam", "radam"])
def test_so_does_functional(name, dtype):
    def run(dtype):
        param, grad = torch.full((2000,), 1.5, dtype=dtype), torch.ones(2000, dtype=dtype)
        third = {"nadam": [[torch.tensor(1.0)]], "radam": []}.get(name, [[]])
        state = [[torch.zeros_like(param)], [torch.zeros_like(param)], *third, [torch.tensor(0.0)]]
        settings = {"lr": 2e-4, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
        settings |= {"nadam": {"momentum_decay": 4e-3}, "radam": {}}.get(name, {"amsgrad": False})
        for _ in range(200):
            getattr(functional, name)([param], [grad], *state, maximize=False, **settings)
        return 1.5 - param.double().mean().item()

    assert run(dtype) == pytest.approx(run(torch.float32), rel=0.1)


@each_dtype
def test_it_can_be_turned_off_and_is_off_in_a_differentiable_step(dtype):
    params = [filled(1.5, dtype) for _ in range(3)]
    adamite.Adam(params[:1], lr=2e-4, **NEAREST).step()
    adamite.Adam([{"params": params[1:2], **NEAREST}, {"params": params[2:]}], lr=2e-4).step()
    assert [bool((param != 1.5).any()) for param in params] == [False, False, True]

    leaf = filled(1.5, dtype)
    weight = leaf.clone()
    weight.grad = leaf.grad
    adamite.Adam([weight], lr=2e-4, differentiable=True).step()
    assert (weight == 1.5).all() and (torch.autograd.grad(weight.sum(), leaf)[0] == 1).all()


@pytest.mark.parametrize(
    ("dtype", "options"), [(BF16, {}), (F16, {}), (BF16, {"state_dtype": "packed"})], ids=str
)
def test_equal_tensors_with_equal_gradients_round_alike_wherever_they_are_listed(path, dtype, options):
    alone, first, _, second = (path.params([shape], dtype)[0] for shape in [(99,), (99,), (7,), (99,)])
    groups = [{"params": [first]}, {"params": [_, second]}]
    optimizers = [path.optimizer("AdamW", listed, **options) for listed in ([alone], groups)]
    for step in range(3):
        for param in (alone, first, _, second):
            param.grad = draw(param.shape, dtype, step).to(path.device)
        for optimizer in optimizers:
            optimizer.step()
    states = [[param, optimizer.state[param]] for optimizer in optimizers for param in params_of(optimizer)]
    assert_identical([states[1], states[3]], [states[0]] * 2)


def on_threads(count, dtype, **settings):
    torch.set_num_threads(count)
    return train(adamite.AdamW(parameters([(stochastic.PERIOD + 1001,), (3,)], dtype), **settings), 2)


@each_dtype
def test_the_thread_count_changes_no_bit_in_the_fused_kernel(dtype, restore_threads):
    assert_same_bits(on_threads(1, dtype), on_threads(3, dtype))


@each_dtype
@pytest.mark.parametrize("foreach", [True, False])
@tensor_op_settings
def test_the_thread_count_changes_no_bit_in_tensor_ops(dtype, foreach, settings, restore_threads):
    assert_same_bits(*(on_threads(count, dtype, foreach=foreach, **settings) for count in (1, 3)))


@each_dtype
@pytest.mark.parametrize("foreach", [True, False])
@tensor_op_settings
def test_the_in_place_ops_give_the_bits_of_the_pure_functions(dtype, foreach, settings, monkeypatch):
    def run():
        params = parameters([(stochastic.PERIOD + 9,), (), (2, 3, 4, 5)], dtype)
        params[2].data = params[2].data.to(memory_format=torch.channels_last) / 1000
        return train(adamite.AdamW(params, foreach=foreach, amsgrad=True, **settings), 2)

    quick = run()
    monkeypatch.setattr(stochastic, "applies", lambda entry, formats: False)
    monkeypatch.setattr(internals.joined, "can_be_joined", lambda *_: False)
    assert_same_bits(quick, run())


@each_dtype
def test_a_compiled_step_rounds_stochastically(dtype):
    torch.compiler.reset()
    compiled, eager = (adamite.Adam([filled(1.5, dtype)], lr=2e-4, foreach=True) for _ in range(2))
    torch.compile(compiled.step, fullgraph=True, backend="aot_eager")(), eager.step()
    assert (params_of(compiled)[0] != 1.5).any()
    assert_identical(params_of(compiled), params_of(eager))


@each_dtype
@pytest.mark.parametrize("kind", ["AdamW", "NAdam"])
def test_tensor_ops_stand_in_for_torchs_fused_operator(monkeypatch, dtype, kind):
    monkeypatch.setattr(_torch, "fused_devices", lambda: ["meta"])
    optimizer = getattr(adamite, kind)(parameters([(9,)], dtype, "meta"), fused=True)
    assert "cannot round stochastically" in adamite.explain(optimizer)
    assert paths_taken(train(optimizer, 1)) == {"foreach"}
    assert "cannot round stochastically" in adamite.explain(optimizer)


# Checkpoints


@each_dtype
@pytest.mark.parametrize("steps", [0, 1, 3])
def test_a_run_that_rounds_to_nearest_resumes_as_such(dtype, steps):
    first = train(adamite.AdamW(parameters(dtype=dtype), **NEAREST), steps)
    resumed, unpickled = adamite.AdamW(copy.deepcopy(params_of(first))), pickle.loads(pickle.dumps(first))
    for _ in range(2):  # Saving straight after a load keeps the option too.
        resumed.load_state_dict(through_a_file((resumed if resumed.state else first).state_dict()))
    train(first, 2, 3)
    for other in (resumed, unpickled):
        assert_same_bits(train(other, 2, 3), first)


def test_the_live_choice_comes_before_the_files():
    for live, saved in ((False, True), (True, False)):
        optimizer = adamite.AdamW(parameters(), stochastic_rounding=live)
        optimizer.load_state_dict(adamite.AdamW(parameters(), stochastic_rounding=saved).state_dict())
        assert optimizer.param_groups[0]["stochastic_rounding"] is live


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("prepare", [adamite.init_state, lambda _: None], ids=["init_state", "torch's step"])
def test_turning_it_off_demands_no_key_of_a_distributed_checkpoint(tmp_path, prepare):
    model = nn.ParameterList(parameters(dtype=BF16))
    dcp.save(get_optimizer_state_dict(model, train(torch.optim.AdamW(model), 3)), checkpoint_id=tmp_path)
    model.zero_grad()
    ours = adamite.AdamW(model.parameters(), **NEAREST)
    prepare(ours)
    saved = get_optimizer_state_dict(model, ours)
    dcp.load(saved, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, ours, saved)
    assert ours.param_groups[0]["stochastic_rounding"] is False and ours.state[model[0]]["step"] == 3
