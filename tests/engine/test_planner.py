"""A loop that changes pays for what has changed, and for no more. These count work; benchmarks time it."""

import gc
import random
import weakref

import pytest
import torch
from helpers import (
    assert_agree,
    assert_identical,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    reference,
    train,
)
from internals import Examination, Plan, checks, run, threads

import adamite

SHAPES = [(4, 3), (4,)] * 30


def calls_to(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(None) or original(*arguments))
    return calls


@pytest.fixture
def new_params(monkeypatch):
    return calls_to(monkeypatch, Examination, "param_for")


@pytest.fixture
def launches(monkeypatch):
    return calls_to(monkeypatch, threads, "parallel_for")


def with_some_gradients(optimizer, steps):
    router = random.Random(0)
    for number in range(steps):
        optimizer.zero_grad()
        give_gradients(router.sample(params_of(optimizer), 30), number)
        optimizer.step()
    return optimizer


def test_missing_gradients_cost_no_new_param(algorithm, new_params, launches):
    params = parameters(SHAPES)
    theirs, ours = reference(algorithm, params), getattr(adamite, algorithm)(params)
    assert_agree(with_some_gradients(ours, 20), with_some_gradients(theirs, 20))
    assert (len(new_params), len(launches)) == (len(params), 20)


def test_layers_that_look_alike_are_checked_and_routed_once(monkeypatch):
    examined = calls_to(monkeypatch, checks, "check_tensors")
    train(adamite.AdamW(parameters(SHAPES)), 3)
    assert len(examined) == len(set(SHAPES))


def test_a_new_optimizer_finds_what_an_earlier_one_has_examined(monkeypatch):
    examined = calls_to(monkeypatch, checks, "check_tensors")
    first, second = (train(adamite.AdamW(parameters(SHAPES)), 3) for _ in range(2))
    assert len(examined) == len(set(SHAPES))
    assert_identical(params_of(first), params_of(second))


@pytest.mark.parametrize("other", [{"maximize": True}, {"lr": torch.tensor(0.5)}, {"amsgrad": True}], ids=str)
def test_what_was_examined_under_other_settings_is_not_used(other):
    train(adamite.AdamW(parameters(SHAPES)), 2)
    params = parameters(SHAPES)
    theirs, ours = reference("AdamW", params, **other), adamite.AdamW(params, **other)
    assert_agree(train(ours, 3), train(theirs, 3))


def test_what_a_class_has_examined_keeps_no_tensor_alive():
    optimizer = train(adamite.AdamW(parameters(SHAPES)), 3)
    tensors = [x for param, state in optimizer.state.items() for x in (param, param.grad, *state.values())]
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    del optimizer, tensors
    gc.collect()
    assert storages and not any(storage() is not None for storage in storages)


def test_a_fault_in_one_of_many_that_look_alike_is_found():
    params = parameters(SHAPES)
    optimizer = adamite.AdamW(params)
    give_gradients(params, 0)
    params[40].grad.untyped_storage().resize_(16)
    with pytest.raises(RuntimeError, match="parameter 40 of group 0: its gradient has had its storage freed"):
        optimizer.step()


def test_a_moved_tensor_costs_its_own_param(new_params):
    params = parameters(SHAPES)
    theirs, ours = reference("AdamW", params), adamite.AdamW(params)
    for optimizer in (theirs, ours):
        for number in range(6):
            moved = params_of(optimizer)[7 * number]
            moved.data = moved.data.clamp(-0.5, 0.5)
            train(optimizer, 1, number)
    assert_agree(ours, theirs)
    assert len(new_params) == len(params) + 5


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
def test_a_parameter_listed_twice_slows_only_itself(new_params, launches):
    params, copies = parameters(SHAPES), parameters(SHAPES)
    theirs = train(torch.optim.AdamW([*copies, copies[9]], foreach=False), 4)
    ours = train(adamite.AdamW([*params, params[9]]), 4)
    assert_agree(ours, theirs)
    assert (len(new_params), len(launches)) == (len(params) + 1, 4)
    assert paths_taken(ours) == {"fused", "single-tensor"}


def test_a_parameter_that_moves_into_another_is_updated_in_order():
    params = parameters(SHAPES)
    theirs, ours = reference("AdamW", params), adamite.AdamW(params)
    for optimizer in (theirs, ours):
        listed = params_of(train(optimizer, 3))
        listed[58].data = listed[0].data
        train(optimizer, 2, 3)
    assert_agree(ours, theirs)
    assert paths_taken(ours) == {"fused", "single-tensor"}


@pytest.mark.parametrize("varied", [["lr"], ["lr", "weight_decay"], ["lr", "eps"]], ids=" ".join)
@pytest.mark.parametrize("count", [5, 200])
def test_groups_share_a_call_and_get_the_bits_that_each_would_alone(algorithm, count, varied, launches):
    def groups():
        params = parameters([(3,)] * count, torch.float64)
        return [{"params": [p]} | dict.fromkeys(varied, i / 997) for i, p in enumerate(params)]

    kind = getattr(adamite, algorithm)
    together, alone = kind(groups()), [kind([group]) for group in groups()]
    train(together, 7)
    assert len(launches) == 7
    for number in range(7):
        give_gradients([param for optimizer in alone for param in params_of(optimizer)], number)
        for optimizer in alone:
            optimizer.step()
    assert_identical(params_of(together), [param for optimizer in alone for param in params_of(optimizer)])


def test_a_planner_does_not_grow_with_the_number_of_steps():
    def plans():
        gc.collect()
        return sum(type(found) is Plan for found in gc.get_objects())

    before = plans()
    optimizer = with_some_gradients(adamite.AdamW(parameters(SHAPES)), 200)
    assert optimizer.state and plans() - before <= 10


def functional_step(params, states):
    settings = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-3, "weight_decay": 0.01, "eps": 1e-8}
    for param, (m, v, count) in zip(params, states):
        adamite.functional.adamw(
            [param], [param.grad], [m], [v], [], [count], amsgrad=False, maximize=False, **settings
        )


def test_functions_remember_any_number_of_tensors_until_they_are_released(new_params):
    shared = run._SHARED_PLANNER
    # What earlier tests have left could be forgotten at any moment, and spoil the count.
    for key in list(shared._params):
        shared._forget(key, None)
    params = parameters([(2,)] * 3000)
    states = [(torch.zeros(2), torch.zeros(2), torch.zeros(())) for _ in params]
    theirs = train(reference("AdamW", params), 2)
    for number in range(2):
        give_gradients(params, number)
        functional_step(params, states)
    torch.testing.assert_close(params, params_of(theirs))
    assert len(new_params) == len(shared._params) == len(params)

    del states
    assert not shared._params
    assert not shared._plans


def with_masters():
    params = parameters([(3,)] * 4, torch.bfloat16)
    return params, adamite.AdamW(params, master_weights=True, state_dtype=torch.float32)


def test_a_slot_is_dropped_by_the_retry_of_a_refused_step():
    params, optimizer = with_masters()
    train(optimizer, 2).param_groups[0]["master_weights"] = False
    params[-1].grad = params[-1].grad.to_sparse()
    with pytest.raises(RuntimeError, match="does not support sparse gradients"):
        optimizer.step()
    assert all("master_remainder" in state for state in optimizer.state.values())
    assert not any("master_remainder" in state for state in train(optimizer, 1).state.values())


def test_a_slot_is_dropped_when_earlier_options_come_back():
    params, optimizer = with_masters()
    for number, (is_on, count) in enumerate([(False, 4), (True, 3), (False, 4)]):
        optimizer.param_groups[0]["master_weights"] = is_on
        optimizer.zero_grad()
        give_gradients(params[:count], number)
        optimizer.step()
        assert ("master_remainder" in optimizer.state[params[0]]) == is_on
