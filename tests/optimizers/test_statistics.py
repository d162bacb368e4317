"""`track_norms` and `statistics`, and the names in the warning about skips."""

import copy
import json
import math

import pytest
import torch
from helpers import (
    NEAREST,
    ROWS,
    assert_same_bits,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    train,
    train_rows,
)
from rules import Factored, InPlace, Sums

import adamite

BF16 = torch.bfloat16
# Several chunks and blocks, a ragged end, a few elements, one, and none.
SHAPES = [(70, 1001), (33,), (), (0, 3)]


def weights(optimizer):
    return [x.clone() for x in optimizer.master_parameters()]


def norm(x):
    x = x.to_dense().flatten()
    return x.to(torch.complex128).norm().item()


def assert_norms(optimizer, updates, rel=2e-5):
    found = adamite.statistics(optimizer)
    assert [*found] == [*range(len(updates))]
    for own, param, update, weight in zip(found.values(), params_of(optimizer), updates, weights(optimizer)):
        expected = {"grad_norm": norm(param.grad), "update_norm": norm(update), "weight_norm": norm(weight)}
        assert own == pytest.approx(expected, rel=rel, nan_ok=True)


def assert_measures_a_step(optimizer, make_step=lambda optimizer: train(optimizer, 1, 9)):
    before = weights(optimizer)
    make_step(optimizer)
    assert_norms(optimizer, [new - old for new, old in zip(weights(optimizer), before)])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {}),
        (torch.float64, {"max_grad_norm": 0.1, "maximize": True}),
        (torch.complex64, {"caution": True}),
        (torch.float32, {"state_dtype": "packed", "ema_decay": 0.5}),
        (BF16, {"master_weights": True, "state_dtype": "packed"}),
        (torch.float16, {"master_weights": True}),
    ],
    ids=str,
)
def test_it_measures_the_step_and_does_not_change_it(path, dtype, options):
    tracked, plain = (
        train(path.optimizer("NAdam", path.params(SHAPES, dtype), lr=0.1, track_norms=x, **options), 2)
        for x in (True, False)
    )
    assert_measures_a_step(tracked)
    assert_same_bits(tracked, train(plain, 1, 9))
    assert paths_taken(tracked) == paths_taken(plain)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(BF16, {}), (BF16, NEAREST), (BF16, {"state_dtype": "packed"}), (torch.float16, {})],
    ids=str,
)
def test_the_update_is_taken_before_rounding_and_the_weight_after(path, dtype, options):
    for lr in (1e-4, 0.3):
        params = path.params(SHAPES, dtype)
        optimizer = train(path.optimizer("Adam", params, lr=lr, eps=1e-12, track_norms=True, **options), 1)
        found = adamite.statistics(optimizer)
        for own, param in zip(found.values(), params, strict=True):
            assert own["update_norm"] == pytest.approx(lr * norm(param.grad.sign()), rel=2e-3)
            assert own["weight_norm"] == pytest.approx(norm(param), rel=2e-6)


@pytest.mark.parametrize("kind", [InPlace, Sums, Factored, adamite.Lion, adamite.AdEMAMix, adamite.Muon])
def test_any_rule_is_measured(path, kind):
    is_unfused = kind in (Factored, adamite.Muon)
    arguments = {
        key: x for key, x in path.arguments.items() if not is_unfused or key not in ("fused", "backend")
    }
    assert_measures_a_step(
        train(kind(path.params([(40, 33), (4, 5)]), lr=0.1, track_norms=True, **arguments), 1)
    )


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_a_skipped_step_shows_which_gradient_was_to_blame(path, dtype):
    settings = {"skip_nonfinite": True, "track_norms": True, "master_weights": True}
    optimizer = train(path.optimizer("AdamW", path.params(SHAPES, dtype), **settings), 1)
    params_of(optimizer)[1].grad[3] = math.inf
    assert_measures_a_step(optimizer, lambda optimizer: optimizer.step())
    assert [own["update_norm"] for own in adamite.statistics(optimizer).values()] == [0] * len(SHAPES)


def test_the_gradient_is_unscaled(path):
    optimizer = path.optimizer("AdamW", path.params(), track_norms=True, fused=True, foreach=None)
    scaler = torch.amp.GradScaler(path.device, init_scale=64, growth_interval=1)
    scaler.scale(sum(param.sum() for param in params_of(optimizer))).backward()
    scaler.step(optimizer), scaler.update()
    assert adamite.statistics(optimizer)[1]["grad_norm"] == pytest.approx(33**0.5)


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("sparse", ["lazy", "rowwise"])
@pytest.mark.parametrize("width", [3, 5000])
def test_a_sparse_gradient_and_its_whole_table(sparse, foreach, width):
    optimizer = adamite.AdamW(
        parameters([(ROWS, width)]), lr=0.1, sparse=sparse, foreach=foreach, track_norms=True
    )
    assert_measures_a_step(train_rows(optimizer, 1), lambda optimizer: train_rows(optimizer, 1, 1))
    if sparse == "rowwise":
        assert_measures_a_step(optimizer)


def test_it_lists_only_the_last_steps_parameters_of_the_groups_that_ask():
    a, b, c = parameters()
    optimizer = adamite.AdamW([{"params": [a], "track_norms": False}, {"params": [b, c]}], track_norms=True)
    assert adamite.statistics(optimizer) == {}
    assert [*adamite.statistics(train(optimizer, 1))] == [1, 2]
    b.grad, optimizer.param_groups[0]["track_norms"] = None, True
    optimizer.step()
    assert [*adamite.statistics(optimizer)] == [0, 2]
    assert "track_norms" not in optimizer.state_dict()["param_groups"][0]
    optimizer.zero_grad(), optimizer.step()
    assert adamite.statistics(optimizer) == {}
    assert [*adamite.statistics(train(copy.deepcopy(optimizer), 1))] == [0, 1, 2]
    with pytest.raises(ValueError, match="track_norms=True"):
        adamite.statistics(train(adamite.AdamW(parameters()), 1))


def test_names_are_the_optimizers_own_and_never_collide():
    optimizer = adamite.AdamW(zip(["weight", "bias", "weight"], parameters()), track_norms=True)
    found = adamite.statistics(train(optimizer, 1))
    assert [*found] == ["weight (0)", "bias", "weight (2)"] and json.loads(json.dumps(found)) == found


def test_parameters_that_share_memory_are_measured():
    (base,) = parameters([(10,)])
    optimizer = adamite.Lion([base.detach()[:6], base.detach()[4:]], lr=0.5, track_norms=True)
    found = adamite.statistics(train(optimizer, 1))
    assert [own["update_norm"] for own in found.values()] == pytest.approx([0.5 * 6**0.5] * 2)


@pytest.mark.parametrize("how", ["backward", "compiled"])
def test_in_backward_and_under_torch_compile(how):
    optimizer, expected = (adamite.AdamW(parameters(), track_norms=True) for _ in range(2))
    torch.compiler.reset()
    handle = how == "backward" and adamite.step_in_backward(optimizer)
    step = optimizer.step if handle else torch.compile(optimizer.step, backend="eager")
    for number in range(2):
        train(expected, 1, number)
        sum((own * other.grad).sum() for own, other in zip(*map(params_of, (optimizer, expected)))).backward()
        step(), optimizer.zero_grad()
        assert adamite.statistics(optimizer) == adamite.statistics(expected)


def test_threads_do_not_change_the_norms(restore_threads):
    found = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        found.append(adamite.statistics(train(adamite.AdamW(parameters(SHAPES), track_norms=True), 1)))
    assert found[0] == found[1]


def test_the_gpu_is_not_waited_for_and_a_replay_is_measured(gpu):
    params = parameters(SHAPES, device=gpu.device)
    optimizer = train(adamite.AdamW(params, lr=0.1, capturable=True, track_norms=True), 1)

    def queued(optimizer):
        with gpu.busy():
            optimizer.step()

    def iteration():
        yield
        optimizer.step()

    assert_measures_a_step(optimizer, queued)
    replay = gpu.capture(iteration)
    for _ in range(2):
        assert_measures_a_step(optimizer, lambda _: replay())
    assert paths_taken(optimizer) == {"triton"}


def test_the_warning_about_skips_names_the_gradients():
    optimizer = adamite.AdamW(zip("abc", params := parameters()), skip_nonfinite=True)

    def step_with_nan_in(index):
        give_gradients(params, 0)
        params[index].grad.view(-1)[0] = math.nan
        optimizer.step()

    step_with_nan_in(1), train(optimizer, 1)
    with pytest.warns(RuntimeWarning, match="for parameter 'a' of group 0, parameter 'c' of group 0$"):
        for number in range(10):
            step_with_nan_in(2 * (number < 3))
