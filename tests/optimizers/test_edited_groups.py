"""Whatever a schedule has written into a group, the step is torch's and the checkpoint loads."""

import math

import numpy as np
import pytest
import torch
from helpers import (
    ROWS,
    assert_agree,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    reference,
    snapshot,
    through_a_file,
    train,
    train_rows,
)

import adamite


@pytest.mark.parametrize("algorithm", ["NAdam", "RAdam"])
def test_amsgrad_means_nothing_to_a_class_without_it(algorithm):
    params = parameters()
    theirs, ours = reference(algorithm, params), getattr(adamite, algorithm)(params)
    for optimizer in (ours, theirs):
        optimizer.param_groups[0]["amsgrad"] = True
        train(train(optimizer, 4), 4, scale=0.01)
    assert_agree(ours, theirs)
    resumed = getattr(adamite, algorithm)(params)
    resumed.load_state_dict(ours.state_dict())
    assert_same_bits(resumed, ours)


def test_weight_decay_means_nothing_to_sparse_adam():
    ours, plain = (adamite.SparseAdam(parameters([(ROWS, 3)])) for _ in range(2))
    ours.param_groups[0]["weight_decay"] = 0.5
    assert_same_bits(train_rows(ours, 3), train_rows(plain, 3))
    plain.load_state_dict(ours.state_dict())
    assert plain.param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize(
    "written",
    [
        {"betas": [np.float64(0.5), np.float32(0.75)]},
        {"betas": np.array([0.5, 0.75])},
        {"lr": np.array(0.25)},
        {"weight_decay": -1e-9},
    ],
    ids=str,
)
def test_its_own_checkpoint_loads(written):
    ours, resumed = adamite.AdamW(parameters()), adamite.AdamW(parameters())
    ours.param_groups[0].update(written)
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    assert_same_bits(train(resumed, 2), train(ours, 2))


@pytest.mark.parametrize("make", [lambda: torch.tensor(1), torch.inference_mode()(lambda: torch.tensor(1.0))])
def test_a_rate_that_cannot_be_refilled_is_replaced(make):
    ours = adamite.Adam(parameters(), lr=make())
    ours.load_state_dict(adamite.Adam(parameters(), lr=0.25).state_dict())
    assert ours.param_groups[0]["lr"] == 0.25


@pytest.mark.parametrize("key", ["state", "params", "param_names"])
def test_none_for_a_list_is_named(key):
    ours = adamite.Adam(parameters())
    saved = ours.state_dict()
    (saved if key == "state" else saved["param_groups"][0])[key] = None
    with pytest.raises(ValueError, match=f"'{key}'.* is None"):
        ours.load_state_dict(saved)


def test_a_users_own_state_follows_its_parameter():
    saved = train(adamite.Adam(parameters()), 1).state_dict()
    saved["state"][0]["average"] = torch.ones(5, 7)
    ours = adamite.Adam(parameters(device="meta"))
    ours.load_state_dict(saved)
    assert ours.state[params_of(ours)[0]]["average"].is_meta


def many_groups(params):
    return [{"params": [p], "lr": 0.1 / (1 + i), "weight_decay": i % 3 / 8} for i, p in enumerate(params)]


@pytest.mark.parametrize("number", [0, 9])
def test_one_of_many_groups_can_differ_in_anything(number):
    edits = [{"lr": 1}, {"lr": torch.tensor(0.25)}, {"weight_decay": np.float64(0.5)}, {"eps": 0.5}]
    edits += [{"betas": (0.5, 0.75)}, {"betas": [0.5, 0.75]}, {"momentum_decay": 0.5}, {"maximize": True}]
    edits += [{"decoupled_weight_decay": True}, {"foreach": True}]
    for edit in edits:
        ours = train(adamite.NAdam(many_groups(parameters([(3,)] * 10))), 1)
        theirs = train(torch.optim.NAdam(many_groups(parameters([(3,)] * 10))), 1)
        for optimizer in (ours, theirs):
            optimizer.param_groups[number].update(edit)
        assert_agree(train(ours, 2, 1), train(theirs, 2, 1))
    assert paths_taken(ours) == {"fused", "foreach"}


def test_many_groups_with_rates_of_their_own_and_two_dtypes(path):
    def build(make):
        return make(many_groups(path.params([(3,)] * 5) + path.params([(3,)] * 5, torch.float64)))

    ours = build(lambda groups: path.optimizer("AdamW", groups))
    assert_agree(train(ours, 2), train(build(torch.optim.AdamW), 2))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"lr": 1e20}, "lr is 1e"),
        ({"weight_decay": -1e20}, "weight_decay is"),
        ({"lr": "1e-3"}, "lr must be"),
    ],
    ids=str,
)
def test_a_bad_rate_in_the_last_of_many_groups_changes_nothing(edit, cause):
    ours = train(adamite.AdamW(many_groups(parameters([(3,)] * 10))), 1)
    ours.param_groups[-1].update(edit)
    before = snapshot(ours)
    with pytest.raises((ValueError, TypeError), match=cause):
        ours.step()
    assert_unchanged(ours, before)


@pytest.mark.parametrize("groups", [1, 12])
@pytest.mark.parametrize("key", ["lr", "weight_decay", "eps", "betas", "momentum_decay"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_setting_that_is_not_finite_stops_the_step(path, groups, key, value):
    listed = [{"params": [param]} for param in path.params([(3,)] * groups)]
    optimizer = path.optimizer("NAdam", listed)
    give_gradients(params_of(optimizer), 0)
    optimizer.param_groups[-1][key] = (0.9, value) if key == "betas" else value
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=f"{key.replace('betas', 'beta2')} is (nan|inf)"):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_so_does_a_tensor_rate_of_nan():
    optimizer = train(adamite.AdamW(parameters(), lr=torch.tensor(0.1)), 1)
    optimizer.param_groups[0]["lr"].fill_(math.nan)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="lr is nan"):
        optimizer.step()
    assert_identical(params_of(optimizer), before["params"])


@pytest.mark.parametrize("first_is_on", [False, True])
def test_among_many_groups_a_decay_of_zero_is_not_taken_for_false(first_is_on):
    optimizer = adamite.AdamW([{"params": [param]} for param in parameters([(3,)] * 10)])
    are_on = [first_is_on, not first_is_on] * 5
    for group, is_on in zip(optimizer.param_groups, are_on):
        group["ema_decay"] = 0.0 if is_on else False
    assert ["weight_ema" in state for state in train(optimizer, 1).state.values()] == are_on
