import math
from decimal import Decimal

import numpy as np
import pytest
import torch
from helpers import (
    assert_agree,
    assert_same_bits,
    assert_unchanged,
    parameters,
    reference,
    snapshot,
    through_a_file,
    train,
)

import adamite


@pytest.mark.parametrize(
    ("written", "clean"),
    [
        ({"betas": (0, 0.99)}, {"betas": (0.0, 0.99)}),
        ({"betas": [0.5, 0.75]}, {"betas": (0.5, 0.75)}),
        ({"betas": np.array([0.5, 0.75])}, {"betas": (0.5, 0.75)}),
        ({"lr": np.float32(0.25), "eps": np.float64(1e-6)}, {"lr": 0.25, "eps": 1e-6}),
        ({"lr": 1, "weight_decay": np.int64(0)}, {"lr": 1.0, "weight_decay": 0.0}),
        ({"lr": np.array(0.5), "eps": Decimal("0.001")}, {"lr": 0.5, "eps": 0.001}),
        ({"maximize": np.True_, "foreach": 1}, {"maximize": True, "foreach": True}),
        ({"state_dtype": "bfloat16"}, {"state_dtype": torch.bfloat16}),
    ],
)
@pytest.mark.parametrize("in_group", [False, True])
def test_values_as_people_write_them(algorithm, written, clean, in_group):
    build = getattr(adamite, algorithm)
    optimizer = build([{"params": parameters(), **written}]) if in_group else build(parameters(), **written)
    assert_same_bits(train(optimizer, 2), train(build(parameters(), **clean), 2))
    (group,) = through_a_file(optimizer.state_dict())["param_groups"]
    assert repr({key: group[key] for key in clean}) == repr(clean)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"lr": "1e-3"}, TypeError, "lr must be a number, but is the string '1e-3'. YAML"),
        ({"betas": (0.9, "0.99")}, TypeError, r"betas\[1\] must be a number, but is the string"),
        ({"betas": "(0.9, 0.99)"}, TypeError, "betas must be a pair of numbers, but is the string"),
        ({"maximize": "false"}, TypeError, "maximize must be True or False, but is the string"),
        ({"lr": None}, TypeError, "lr must be a number"),
        ({"lr": True}, TypeError, "lr must be a number"),
        ({"lr": -1}, ValueError, "Invalid learning rate: -1"),
        ({"lr": math.nan}, ValueError, "Invalid learning rate: nan"),
        ({"lr": math.inf}, ValueError, "Invalid learning rate: inf"),
        ({"lr": torch.ones(2)}, ValueError, "Tensor lr must be 1-element"),
        ({"eps": -1e-8}, ValueError, "Invalid epsilon value"),
        ({"weight_decay": -1}, ValueError, "Invalid weight_decay value"),
        ({"betas": (1.0, 0.9)}, ValueError, "Invalid beta parameter at index 0: 1.0"),
        ({"betas": (0.9, math.nan)}, ValueError, "Invalid beta parameter at index 1"),
        ({"betas": 0.9}, TypeError, "betas must be a pair"),
        ({"betas": {0.9, 0.99}}, TypeError, "betas must be a pair"),
        ({"betas": (0.9, 0.9, 0.9)}, ValueError, "betas must be a pair"),
        ({"sparse": True}, ValueError, "sparse must be 'lazy', 'rowwise' or None"),
        ({"backend": "cuda"}, ValueError, "backend must be 'triton' or None"),
        ({"state_dtype": torch.float16}, ValueError, "state_dtype must be"),
        ({"max_grad_norm": 0}, ValueError, "Invalid max_grad_norm"),
        ({"fused": True, "foreach": True}, RuntimeError, "cannot be `True` together"),
        ({"fused": True, "differentiable": True}, RuntimeError, "does not support `differentiable`"),
        ({"foreach": True, "differentiable": True}, RuntimeError, "does not support `differentiable`"),
        ({"master_weights": True, "differentiable": True}, RuntimeError, "do not support `differentiable`"),
        ({"backend": "triton", "fused": False}, RuntimeError, "cannot be combined"),
    ],
)
def test_bad_settings_are_refused_in_the_constructor_and_in_groups(algorithm, settings, error, message):
    build = getattr(adamite, algorithm)
    with pytest.raises(error, match=message):
        build(parameters(), **settings)
    optimizer = build(parameters())
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": parameters(), **settings})
    assert len(optimizer.param_groups) == 1


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match="unexpected keyword argument 'master_weight'"):
        adamite.AdamW(parameters(), master_weight=True)


@pytest.mark.parametrize("option", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}])
def test_options_over_all_gradients_are_refused_in_a_group(option):
    with pytest.raises(ValueError, match="not a group option"):
        adamite.AdamW([{"params": parameters(), **option}])


def test_custom_group_keys_are_kept():
    optimizer = train(adamite.AdamW([{"params": parameters(), "name": "body", "lr_scale": [1, 2]}]), 1)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert optimizer.param_groups[0].items() >= {"name": "body"}.items()
    assert optimizer.param_groups[0]["lr_scale"] == [1, 2]


@pytest.mark.parametrize("lr", [-1e-3, np.float32(0.25), 1])
def test_what_a_scheduler_writes_is_used_and_reloads(path, lr):
    params = path.params()
    ours, theirs = path.optimizer("AdamW", params), reference("AdamW", params)
    ours.param_groups[0]["lr"], theirs.param_groups[0]["lr"] = lr, float(lr)
    ours.load_state_dict(through_a_file(train(ours, 1).state_dict()))
    assert_agree(train(ours, 1, 1), train(theirs, 2))


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [({"lr": "1e-3"}, TypeError, "lr must be a number"), ({"betas": (1.0, 0.9)}, ValueError, "betas=")],
)
def test_an_unusable_value_written_later_changes_nothing(edit, error, message):
    first, *rest = parameters()
    optimizer = train(adamite.AdamW([{"params": [first]}, {"params": rest}]), 1)
    optimizer.param_groups[1].update(edit)
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        optimizer.step()
    assert_unchanged(optimizer, before)
