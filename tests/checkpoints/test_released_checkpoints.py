"""Checkpoints that released versions saved. Every later version must load them whole."""

import pickle

import pytest
import record_whole_dicts
import torch
from helpers import RECORDINGS, assert_identical, params_of, train, train_rows
from record_release import as_recorded, muon_groups_of

import adamite
from adamite.compat.caffe2 import AdamOptimizer
from adamite.compat.transformers import Adafactor

COMPAT_CLASSES = {"AdamOptimizer": AdamOptimizer, "TransformersAdafactor": Adafactor}


def cases(pattern, **arguments):
    found = [
        pytest.param(case, id=f"{file.stem}-{name}")
        for file in sorted((RECORDINGS / "adamite").glob(pattern))
        for name, case in torch.load(file, **arguments).items()
    ]
    assert found
    return pytest.mark.parametrize("case", found)


@cases("*[0-9].pt", weights_only=True)
def test_loads_whole_and_continues(case):
    kind = COMPAT_CLASSES.get(case["class"]) or getattr(adamite, case["class"])
    params = [torch.nn.Parameter(param.clone()) for param in case["params"]]
    optimizer = kind(muon_groups_of(params) if kind is adamite.Muon else params)
    optimizer.load_state_dict(case["state_dict"])
    assert_identical(optimizer.state_dict()["state"], case["state_dict"]["state"])
    assert optimizer.state_dict()["param_groups"] == case["state_dict"]["param_groups"]
    (train_rows if case["sparse"] else train)(as_recorded(optimizer), 1, 3)
    torch.testing.assert_close(params_of(optimizer), case["next_params"])


@cases("*.pickled.pt", weights_only=False)
def test_a_pickled_optimizer_loads_whole_and_continues(case):
    optimizer = case["optimizer"]
    assert_identical(optimizer.state_dict()["state"], case["state_dict"]["state"])
    assert optimizer.state_dict()["param_groups"] == case["state_dict"]["param_groups"]
    assert (optimizer.grad_norm, optimizer.skipped_steps) == (case["grad_norm"], case["skipped_steps"])
    (train_rows if case["sparse"] else train)(as_recorded(optimizer), 1, 3)
    torch.testing.assert_close(params_of(optimizer), case["next_params"])
    torch.testing.assert_close(optimizer.grad_norm, case["next_grad_norm"])


@cases("*.whole_dict.pt", weights_only=False)
def test_so_does_a_subclass_that_pickles_every_attribute(case):
    for optimizer in (pickle.loads(pickle.dumps(case["optimizer"])), case["optimizer"]):
        assert (optimizer.own_attribute, optimizer.grad_norm) == (7, case["grad_norm"])
        torch.testing.assert_close(record_whole_dicts.step(as_recorded(optimizer)), case["next_weight"])
