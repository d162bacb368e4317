"""`ema_decay`, against torch's `AveragedModel`, and the two ways to use the average."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from helpers import (
    ROWS,
    AverageOracle,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    averages_of,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    snapshot,
    through_a_file,
    tied_model,
    train,
    train_rows,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import adamite
from adamite.compat.caffe2 import AdamOptimizer

SHAPES = [(5, 7), (33,)]
BF16, F16 = torch.bfloat16, torch.float16


def follow(optimizer, decay, steps=4, train=train):
    oracle = AverageOracle(optimizer, decay)
    for step in range(steps):
        train(optimizer, 1, step)
        oracle.update()
        oracle.check()
    return optimizer


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float64, {}),
        (torch.complex64, {}),
        (BF16, {}),
        (BF16, {"master_weights": True}),
        (F16, {"master_weights": True}),
        (BF16, {"stochastic_rounding": True, "state_dtype": "packed"}),
    ],
    ids=str,
)
def test_it_equals_averaged_model_and_changes_nothing_else(path, dtype, options):
    ours, plain = (
        path.optimizer("AdamW", path.params([(37,)], dtype), lr=0.05, ema_decay=decay, **options)
        for decay in (0.75, None)
    )
    # On a CPU, another kernel steps in for torch's operator, unless the weights are rounded stochastically.
    if path.name == "torch-fused" and paths_taken(plain) == {"torch fused"}:
        plain.param_groups[0]["fused"] = None
    follow(ours, 0.75, 3), train(plain, 3)
    torch.testing.assert_close(list(ours.master_parameters()), list(plain.master_parameters()))
    assert paths_taken(ours) == paths_taken(plain)


@pytest.mark.parametrize("decay", [0, 0.3, 0.999, 1, np.float32(0.5), torch.tensor(0.9)], ids=repr)
def test_every_algorithm_takes_any_decay(algorithm, decay):
    follow(getattr(adamite, algorithm)(parameters(), lr=0.1, ema_decay=decay), float(decay))


def test_the_ends_of_the_range_are_exact(path):
    params = path.params(SHAPES)
    groups = [{"params": params[:1], "ema_decay": 0}, {"params": params[1:], "ema_decay": 1}]
    optimizer = train(path.optimizer("Adam", groups, lr=0.1), 1)
    first = params[1].detach().clone()
    assert_identical(averages_of(train(optimizer, 1, 1)), [params[0], first])


def test_it_follows_a_bfloat16_weight_whose_own_average_would_not_move():
    weight = nn.Parameter(torch.ones(4, dtype=BF16))
    optimizer = adamite.Adam([weight], lr=1e-4, master_weights=True, ema_decay=0.999)
    weight.grad = torch.ones_like(weight)
    for _ in range(3000):
        optimizer.step()
    lag = 1e-4 * 999 * (1 - 0.999**2999)
    torch.testing.assert_close(averages_of(optimizer)[0], torch.full((4,), 0.7 + lag), rtol=0, atol=2e-4)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_schedule_may_start_at_zero(path, as_tensor):
    decay = torch.zeros((), device=path.device) if as_tensor else 0
    optimizer = path.optimizer("NAdam", path.params([(9,)]), lr=0.1, ema_decay=decay)
    oracle = AverageOracle(optimizer, 0)
    for step, value in enumerate([0, 0, np.float64(0.4), 0.9]):
        optimizer.param_groups[0]["ema_decay"] = decay.fill_(value) if as_tensor else value
        train(optimizer, 1, step), oracle.update(value)
    oracle.check()


@pytest.mark.parametrize("decays", [[0.5] * 9, [0.1 * n for n in range(9)]], ids=["alike", "different"])
def test_many_groups(decays):
    params = parameters([(3,)] * 9)
    groups = [{"params": [p], "lr": 0.1 + x, "ema_decay": x} for p, x in zip(params, decays)]
    optimizer = train(adamite.Adam(groups), 1)
    first = [param.detach().clone() for param in params]
    train(optimizer, 1, 1)
    expected = [old.lerp(new, 1 - decay) for old, new, decay in zip(first, params, decays)]
    torch.testing.assert_close(averages_of(optimizer), expected)


def test_a_group_can_opt_out_and_in():
    params = parameters(SHAPES, BF16)
    groups = [{"params": params[:1]}, {"params": params[1:], "ema_decay": None}]
    optimizer = train(adamite.Adam(groups, lr=0.1, ema_decay=0.75, master_weights=True), 3)
    assert "weight_ema" not in optimizer.state[params[1]] and "ema_decay" not in optimizer.param_groups[1]
    _, before = optimizer.master_parameters()
    assert_identical(averages_of(optimizer)[1], before)

    optimizer.param_groups[0]["ema_decay"], optimizer.param_groups[1]["ema_decay"] = None, 0.75
    first, after = train(optimizer, 1, 3).master_parameters()
    assert "weight_ema" not in optimizer.state[params[0]]
    torch.testing.assert_close(averages_of(optimizer), [first, before.lerp(after, 0.25)])


def test_a_skipped_step_leaves_it_alone(path):
    params = path.params([(9,), (3,)])
    optimizer = path.optimizer("AdamW", params, lr=0.1, ema_decay=0.5, skip_nonfinite=True)
    for steps in (0, 2):
        before = averages_of(train(optimizer, steps))
        train(optimizer, 1, scale=math.nan)
        assert_identical(averages_of(optimizer), before)


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("sparse", ["lazy", "rowwise"])
@pytest.mark.parametrize(("dtype", "master"), [(torch.float32, False), (BF16, False), (BF16, True)])
def test_the_rows_that_a_sparse_gradient_leaves_out_are_averaged_too(foreach, sparse, dtype, master):
    settings = {"sparse": sparse, "foreach": foreach, "master_weights": master, "skip_nonfinite": True}
    optimizer = adamite.AdamW(parameters([(ROWS, 4)], dtype), lr=0.1, ema_decay=0.75, **settings)
    before = averages_of(follow(optimizer, 0.75, train=train_rows))
    params_of(optimizer)[0].grad *= math.nan
    optimizer.step()
    assert_identical(averages_of(optimizer), before)


@pytest.mark.parametrize("kind", [adamite.SparseAdam, AdamOptimizer])
def test_the_classes_for_sparse_gradients_take_it_in_a_group(kind):
    follow(kind([{"params": parameters([(ROWS, 4)]), "lr": 0.1, "ema_decay": 0.75}]), 0.75, train=train_rows)


def test_a_large_table_is_averaged_in_pieces():
    optimizer = adamite.Adam(parameters([(ROWS, 100_000)], BF16), lr=0.1, sparse="lazy", ema_decay=0.75)
    follow(optimizer, 0.75, 2, train_rows)


@pytest.mark.parametrize(("foreach", "dtype"), [(None, BF16), (True, BF16), (True, F16)], ids=str)
def test_a_compiled_step_takes_a_schedule_and_refuses_to_run_inside_the_block(foreach, dtype):
    torch.compiler.reset()
    optimizer = adamite.AdamW(parameters(SHAPES, dtype), lr=0.1, ema_decay=0.1, foreach=foreach)
    counter, oracle = CompileCounterWithBackend("inductor"), AverageOracle(optimizer, 0)
    step = torch.compile(optimizer.step, backend=counter)
    for number in range(5):
        optimizer.param_groups[0]["ema_decay"] = decay = 0.1 + 0.2 * number
        give_gradients(params_of(optimizer), number)
        step(), oracle.update(decay)
    oracle.check()
    assert counter.frame_count <= 2

    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="ema_weights"), adamite.ema_weights(optimizer):
        step()
    assert_unchanged(optimizer, before)


def test_it_is_kept_when_stepping_in_backward():
    models = tied_model(), tied_model()
    optimizers = [adamite.AdamW(model.parameters(), lr=0.1, ema_decay=0.5) for model in models]
    adamite.step_in_backward(optimizers[0])
    for model, optimizer in list(zip(models, optimizers)) * 3:
        optimizer.zero_grad()
        model(torch.arange(4)).square().mean().backward()
        optimizer.step()
    assert_same_bits(*optimizers)

    before = snapshot(optimizers[0])
    with pytest.raises(RuntimeError, match="ema_weights"), adamite.ema_weights(optimizers[0]):
        models[0](torch.arange(4)).sum().backward()
    assert_unchanged(optimizers[0], before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_it_survives_a_change_of_dtype(dtype):
    model = nn.ParameterList(parameters(SHAPES, BF16))
    optimizer = train(adamite.Adam(model.parameters(), lr=0.1, ema_decay=1.0), 3)
    before = averages_of(optimizer)
    model.to(dtype)
    assert_identical(averages_of(train(optimizer, 1, 3)), [x.to(dtype) for x in before])


# Checkpoints


@pytest.mark.parametrize("live", [None, 0.9], ids=["off", "another decay"])
def test_a_resumed_run_has_the_same_bits_and_the_files_decay(live):
    first = adamite.AdamW(parameters(SHAPES, BF16), lr=0.1, master_weights=True, ema_decay=0.9)
    train(first, 2).param_groups[0]["ema_decay"] = np.float64(0.5)
    resumed = adamite.AdamW(copy.deepcopy(params_of(first)), ema_decay=live)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    unpickled = pickle.loads(pickle.dumps(first))
    train(first, 2, 2)
    for other in (resumed, unpickled):
        assert_same_bits(train(other, 2, 2), first)


@pytest.mark.parametrize("saver", [torch.optim, adamite])
def test_it_starts_from_the_weights_when_a_file_has_none(saver):
    first = train(saver.AdamW(parameters(SHAPES), lr=0.1), 3)
    params = [nn.Parameter(torch.zeros(shape)) for shape in SHAPES]
    resumed = train(adamite.AdamW(params, ema_decay=0.75), 2)
    resumed.load_state_dict(first.state_dict())
    before = [param.detach().copy_(saved).clone() for param, saved in zip(params, params_of(first))]
    assert_identical(averages_of(resumed), before)
    train(resumed, 1, 3)
    torch.testing.assert_close(averages_of(resumed), [x.lerp(p, 0.25) for x, p in zip(before, params)])


def test_an_average_that_torch_has_narrowed_is_still_used():
    ours = train(adamite.Adam(parameters(SHAPES, BF16), lr=0.1, ema_decay=0.9), 3)
    theirs, before = torch.optim.Adam(params_of(ours)), averages_of(ours)
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert_identical(averages_of(ours), [x.bfloat16().float() for x in before])


def test_the_checkpoint_for_torch_leaves_it_out():
    saved = adamite.torch_state_dict(train(adamite.Adam(parameters(), ema_decay=0.9), 1))
    assert "ema_decay" not in saved["param_groups"][0]
    assert saved["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_an_average_of_the_wrong_shape_is_refused_everywhere():
    optimizer = train(adamite.Adam(parameters(), ema_decay=0.9), 1)
    state = optimizer.state[params_of(optimizer)[1]]
    state["weight_ema"] = state["weight_ema"][:1]
    for use in (lambda x: x.load_state_dict(x.state_dict()), lambda x: train(x, 1), averages_of):
        with pytest.raises((ValueError, RuntimeError), match=r"parameter 1 of group 0.*weight_ema has shape"):
            use(optimizer)


# Using it


def trained_model(dtype=BF16, steps=3):
    model = tied_model(dtype)
    optimizer = adamite.AdamW(model.parameters(), lr=0.1, ema_decay=0.75, master_weights=True)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.arange(4)).float().square().mean().backward()
        optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_the_export_has_the_models_keys_and_is_a_copy(dtype, steps):
    model, optimizer = trained_model(dtype, steps)
    exported, plain = adamite.ema_state_dict(model, optimizer), model.state_dict()
    assert list(exported) == list(plain)
    assert exported["embedding.weight"] is exported["head.weight"]
    for key in ("frozen.weight", "norm.running_mean", "norm.num_batches_tracked"):
        assert_identical(exported[key], plain[key])
    assert exported["head.bias"].dtype == torch.float32
    assert torch.equal(exported["head.bias"], plain["head.bias"].float()) == (steps == 0)

    before = snapshot(optimizer)
    exported["head.bias"].add_(1)
    assert_unchanged(optimizer, before)
    tied_model().load_state_dict(exported)


@pytest.mark.parametrize("dtype", [torch.float32, BF16, F16])
def test_the_block_shows_the_average_and_restores_every_bit(dtype):
    model, optimizer = trained_model(dtype)
    before, expected = snapshot(optimizer), adamite.ema_state_dict(model, optimizer)
    with pytest.raises(KeyboardInterrupt), adamite.ema_weights(optimizer):
        with adamite.ema_weights(optimizer):
            assert_identical(adamite.ema_state_dict(model, optimizer), expected)
        shown = model.state_dict()
        assert_identical(shown, {key: value.to(shown[key].dtype) for key, value in expected.items()})
        assert not torch.equal(model.head.weight, before["params"][0])
        for refused in (
            optimizer.step,
            lambda: adamite.master_state_dict(model, optimizer),
            lambda: adamite.load_master_state_dict(model, optimizer, expected),
            lambda: list(optimizer.master_parameters()),
        ):
            with pytest.raises(RuntimeError, match="inside `with ema_weights"):
                refused()
        raise KeyboardInterrupt
    assert_unchanged(optimizer, before)
    optimizer.step()


def test_the_block_works_under_autocast_and_inference_mode():
    model = nn.Linear(3, 3)
    optimizer, inputs = train(adamite.Adam(model.parameters(), lr=0.5, ema_decay=0.9), 3), torch.ones(3)
    with torch.autocast("cpu"):
        before = model(inputs)
        with adamite.ema_weights(optimizer):
            assert not torch.equal(model(inputs), before)
        assert torch.equal(model(inputs), before)
    saved = snapshot(optimizer)
    with torch.inference_mode(), adamite.ema_weights(optimizer):
        model(inputs)
    assert_unchanged(optimizer, saved)
    train(optimizer, 1)


def test_parameters_that_share_memory_are_restored():
    memory = torch.randn(6)
    optimizer = train(adamite.Adam([nn.Parameter(memory[:4]), nn.Parameter(memory[2:])], ema_decay=0.9), 3)
    before = memory.clone()
    with adamite.ema_weights(optimizer):
        assert not torch.equal(memory, before)
    assert_identical(memory, before)


def test_without_a_decay_there_is_nothing_to_use():
    optimizer = train(adamite.Adam(parameters()), 1)
    with pytest.raises(ValueError, match="needs an optimizer with ema_decay"):
        averages_of(optimizer)
    with pytest.raises(ValueError, match="needs an optimizer with ema_decay"), adamite.ema_weights(optimizer):
        pass


@pytest.mark.parametrize("decay", [-0.1, 1.5, math.nan, True, "0.9", [0.9, 0.99]], ids=repr)
def test_a_bad_decay_is_refused(decay):
    with pytest.raises((TypeError, ValueError), match="ema_decay"):
        adamite.Adam(parameters(), ema_decay=decay)
    with pytest.raises((TypeError, ValueError), match=r"group 0.*ema_decay"):
        adamite.Adam([{"params": parameters(), "ema_decay": decay}])


def test_it_is_refused_with_differentiable():
    with pytest.raises(RuntimeError, match="`ema_decay` does not support `differentiable`"):
        adamite.Adam(parameters(), ema_decay=0.9, differentiable=True)


@pytest.mark.parametrize("decay", [-0.1, 999, math.nan, torch.tensor(1.5)], ids=repr)
def test_a_bad_decay_from_a_schedule_stops_the_step(decay):
    optimizer = train(adamite.Adam(parameters(), ema_decay=0.9), 1)
    optimizer.param_groups[0]["ema_decay"] = decay
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"ema_decay is .* must be in"):
        optimizer.step()
    assert_unchanged(optimizer, before)
