"""Rules with values for rows and columns, against the plain call."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from helpers import assert_same_bits, give_gradients, parameters, params_of, paths_taken, train
from internals import load_store, sweeps
from namesakes import CASES
from rules import Rule, follow, rule

import adamite

# Tiles, short and long rows, axes of length 1, a square, stacks, and matrices of several tasks.
SHAPES = [
    (5, 40),
    (40, 40),
    (70, 3),
    (2000, 2, 3, 3),
    (3, 2, 5),
    (1, 50),
    (50, 1),
    (4, 3, 1, 1),
    (3, 4500),
    (2, 150, 600),
]


class Everything(Rule):
    """It has each kind of entry and of reduction, and values of rows that wait for a sum over the tensor."""

    @staticmethod
    def first_state(p, group):
        *stack, rows, columns = p.shape
        state = {"columns": p.new_ones((*stack, columns)), "rows": p.new_ones((*stack, rows, 1))}
        return state | {
            "matrices": p.new_ones((*stack, 1, 1)),
            "m": torch.zeros_like(p),
            "size": p.new_ones(()),
        }

    @staticmethod
    def update_rule(p, g, state, group):
        centred = g - g.mean(-1, keepdim=True)
        state["size"] = 0.5 * state["size"] + centred.square().mean() + p.square().mean()
        state["columns"].mul_(0.5).add_(torch.linalg.vector_norm(g, dim=-2))
        state["rows"] = state["rows"] / state["matrices"] + (centred / state["size"]).abs().sum(-1).unsqueeze(
            -1
        )
        state["matrices"] = 1 + state["columns"].mean(-1, keepdim=True).unsqueeze(-2) / p.abs().mean(
            (-2, -1), True
        )
        direction = torch.where(state["rows"] > 1.5, centred, g) / state["columns"].unsqueeze(-2)
        state["m"] = 0.9 * state["m"] + direction / state["rows"].sqrt()
        return p - group["lr"] * state["m"] / (1 + direction.norm())


def test_a_rule_with_rows_and_columns_is_fused_and_is_the_plain_call():
    optimizer = Everything(
        [{"params": parameters(SHAPES[:4]), "maximize": True}, {"params": parameters(SHAPES[4:])}]
    )
    assert paths_taken(follow(optimizer, 3, give_gradients)) == {"fused"}


@pytest.mark.parametrize("label", ["Adafactor", "relative Adafactor"])
def test_adafactor_follows_its_namesake_on_every_kind_of_shape_with_any_number_of_threads(
    label, restore_threads
):
    def trained(threads):
        torch.set_num_threads(threads)
        return train(CASES[label].ours(parameters(SHAPES)), 3)

    ours, theirs = trained(1), train(CASES[label].theirs(parameters(SHAPES)), 3)
    assert paths_taken(ours) == {"fused"}
    torch.testing.assert_close(params_of(ours), params_of(theirs))
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
    assert_same_bits(trained(3), ours)


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(load_store, "piece_limit", lambda tensor: 30)


SLICED = [(50, 7), (40, 40), (30, 2, 3, 3), (1, 150), (150, 1), (70, 3, 1, 1)]


@pytest.mark.parametrize("capturable", [False, True])
def test_without_the_fused_kernel_a_large_tensor_is_updated_in_slices(small_slices, capturable):
    optimizer = Everything(parameters(SLICED), foreach=False, capturable=capturable)
    assert paths_taken(follow(optimizer, 3, give_gradients)) == {"single-tensor"}


@pytest.mark.parametrize("label", ["Adafactor", "relative Adafactor"])
def test_on_a_gpu_slices_take_every_option_without_waiting(gpu, small_slices, label):
    options = {"master_weights": True, "ema_decay": 0.5, "track_norms": True}
    options |= {"max_grad_norm": 1.0, "skip_nonfinite": True}

    def trained(device, is_sliced, **path):
        optimizer = CASES[label].ours(params := parameters(SLICED, torch.bfloat16, device), **options, **path)
        train(optimizer, 1)
        for step, scale in enumerate([float("nan"), 1.0], 1):
            give_gradients(params, step, scale)
            with gpu.busy() if is_sliced else nullcontext():
                optimizer.step()
        states = [
            {key: x for key, x in optimizer.state[p].items() if key != "master_remainder"} for p in params
        ]
        assert paths_taken(optimizer) == {"single-tensor" if is_sliced else "whole tensors"}
        return [*optimizer.master_parameters()], states, adamite.statistics(optimizer)

    actual = trained(gpu.device, is_sliced=True)
    with mock.patch.object(load_store, "piece_limit", lambda tensor: 1 << 20):
        expected = trained("cpu", is_sliced=False, foreach=False)
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-6)


def test_slices_round_bfloat16_without_bias_and_each_with_bits_of_its_own(small_slices):
    weight = torch.ones(200, 25, dtype=torch.bfloat16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    CASES["Trainer's Adafactor"].ours([weight], lr=1e-3, foreach=False).step()
    assert weight.float().mean().item() == pytest.approx(0.999, abs=1e-4)
    assert len(weight.detach().unique(dim=0)) > 190


def square_state(p, group):
    return {"a": p.new_ones(len(p)), "b": p.new_ones(len(p))}


def test_the_rows_and_columns_of_a_square_are_told_apart_by_their_use():
    def update(p, g, state, group):
        state["a"], state["b"] = state["a"] + g.square().mean(0), state["b"] + g.square().mean(1)
        return p - g / state["a"] / (state["b"] / state["b"].mean()).unsqueeze(1)

    optimizer = follow(rule(update, square_state)(parameters([(9, 9)])), 3, give_gradients)
    assert paths_taken(optimizer) == {"fused"}


def writes_through_a_view(p, g, state, group):
    state["a"].unsqueeze(-1).add_(1.0)
    return p - g / state["a"].unsqueeze(-1)


@pytest.mark.parametrize(
    ("shape", "update", "cause"),
    [
        ((4, 4), lambda p, g, *_: p - g.mean(-1), "rows in the place of columns"),
        ((4, 4), lambda p, g, *_: p - (g.mean(0) + g.mean(1)), "rows in the place of columns"),
        ((4, 4), lambda p, g, *_: p - g.mean(0).unsqueeze(1), "rows in the place of columns"),
        ((4, 4, 4), lambda p, g, *_: p - g.mean(-2), "against its own rows or columns"),
        ((4, 4, 4), lambda p, g, *_: p - g.mean(0), "not one of the last two"),
        ((4, 4, 4), lambda p, g, *_: p - g.mean(-1, keepdim=True).sum(), "not one of the last two"),
        ((4, 4), lambda p, g, *_: p - g / g.mean(0).numel(), "`numel` on the values of rows or columns"),
        ((4, 4), writes_through_a_view, "after `squeeze` or `unsqueeze`"),
        ((4,), lambda p, g, *_: p - g.mean(0), "dimension of a vector"),
    ],
)
def test_what_the_kernel_would_get_wrong_runs_as_it_is_written(shape, update, cause):
    first_state = square_state if update is writes_through_a_view else lambda p, group: {}
    optimizer = follow(rule(update, first_state)(parameters([shape])), 2, give_gradients)
    assert paths_taken(optimizer) == {"whole tensors"} and cause in adamite.explain(optimizer)


def test_a_wrong_sweep_is_caught_before_the_rule_is_fused(monkeypatch):
    real = sweeps.Target
    monkeypatch.setattr(sweeps, "Target", lambda key, *how: real(key, *("sum_over", *how[1:])[: len(how)]))
    kind = rule(lambda p, g, *_: p - g.mean(-1, keepdim=True) if p.dim() == 2 else p)
    optimizer = follow(kind(parameters([(5, 7)])), 2, give_gradients)
    assert "gives another weight when it is traced" in adamite.explain(optimizer)


def test_tensors_that_the_kernel_cannot_take_get_the_same_update():
    def build(kind):
        conv, matrix, empty = parameters([(4, 3, 2, 2), (5, 7), (0, 3)])
        conv.data = conv.data.to(memory_format=torch.channels_last)
        return kind([conv, matrix, torch.nn.Parameter(matrix.data), *[empty] * (kind is adamite.Adafactor)])

    ours, theirs = train(build(adamite.Adafactor), 3), train(build(torch.optim.Adafactor), 3)
    torch.testing.assert_close(params_of(ours)[:3], params_of(theirs))
    for cause in ("its rows are not contiguous", "shares memory with another tensor", "it is empty"):
        assert cause in adamite.explain(ours)


def test_adafactor_follows_a_change_of_dtype():
    ours, theirs = (
        train(kind(parameters(SHAPES[:3])), 2) for kind in (adamite.Adafactor, torch.optim.Adafactor)
    )
    for param in (*params_of(ours), *params_of(theirs)):
        param.data, param.grad = param.data.double(), None
    theirs.load_state_dict(theirs.state_dict())  # That casts torch's state.
    torch.testing.assert_close(
        params_of(train(ours, 2, 2)), params_of(train(theirs, 2, 2)), rtol=0, atol=1e-6
    )
    assert paths_taken(ours) == {"fused"}


def test_on_a_gpu_it_runs_unfused_without_waiting_and_fused_is_refused(gpu):
    optimizer = train(adamite.Adafactor(parameters([(5, 7), (9,)], device=gpu.device)), 2)
    expected = train(torch.optim.Adafactor(parameters([(5, 7), (9,)])), 3)
    give_gradients(params_of(optimizer), 2)
    with gpu.busy():
        optimizer.step()
    torch.testing.assert_close(params_of(optimizer), params_of(expected), check_device=False)
    assert paths_taken(optimizer) == {"whole tensors", "triton"}
    with pytest.raises(RuntimeError, match="fused=True, but Adafactor cannot be fused"):
        train(adamite.Adafactor(parameters(device=gpu.device), fused=True), 1)


def test_bfloat16_does_not_shrink_adafactors_first_update():
    """torch takes the precision of bfloat16 for its epsilon, which is larger than these gradients."""
    params = [torch.zeros(8, 8, dtype=dtype, requires_grad=True) for dtype in (torch.bfloat16, torch.float32)]
    (
        train(adamite.Adafactor(params[:1]), 1, scale=1e-3),
        train(torch.optim.Adafactor(params[1:]), 1, scale=1e-3),
    )
    torch.testing.assert_close(params[0].float(), params[1], rtol=0.02, atol=0)


def test_transformers_schedule_reads_the_relative_rate():
    from transformers.optimization import AdafactorSchedule

    def rates(build):
        optimizer = build(parameters(), warmup_init=True)
        schedule = AdafactorSchedule(optimizer)
        for step in range(3):
            train(optimizer, 1, step), schedule.step()
            yield float(schedule.get_last_lr()[0])

    case = CASES["relative Adafactor"]
    assert [*rates(case.ours)] == pytest.approx([*rates(case.theirs)], rel=1e-5)
