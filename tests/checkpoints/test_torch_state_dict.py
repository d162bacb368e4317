"""`adamite.torch_state_dict`: plain torch.optim continues from it, whatever options were on."""

import copy
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    ROWS,
    assert_identical,
    assert_unchanged,
    parameters,
    params_of,
    snapshot,
    through_a_file,
    train,
    train_rows,
)

import adamite
from adamite.compat.caffe2 import AdamOptimizer

f32, bf16 = torch.float32, torch.bfloat16
CASES = [
    (f32, {}),
    (f32, {"state_dtype": "packed"}),
    (f32, {"state_dtype": bf16, "sparse": "lazy"}),
    (bf16, {"state_dtype": "packed", "master_weights": True}),
    (bf16, {"state_dtype": "packed", "stochastic_rounding": True}),
    (torch.float16, {"master_weights": True}),
    (torch.complex64, {"state_dtype": "packed", "fused": True}),
    (f32, {"capturable": True, "max_grad_norm": 100.0, "skip_nonfinite": True, "offload_state": True}),
    (f32, {"lr": torch.tensor(0.01), "betas": (torch.tensor(0.8), torch.tensor(0.9)), "foreach": True}),
]


def continued_by_torch(ours, weights=None):
    copies = [torch.nn.Parameter(x.detach().clone()) for x in weights or params_of(ours)]
    theirs = getattr(torch.optim, type(ours).__name__)(copies)
    keys, saved = set(theirs.param_groups[0]), through_a_file(adamite.torch_state_dict(ours))
    assert saved["param_groups"][0].keys() == keys
    theirs.load_state_dict(saved)
    return theirs


@pytest.mark.parametrize(("dtype", "options"), CASES, ids=str)
def test_torch_makes_the_same_next_step(algorithm, dtype, options):
    ours = train(getattr(adamite, algorithm)(parameters(dtype=dtype), **{"lr": 0.1} | options), 6)
    before = snapshot(ours)
    theirs = continued_by_torch(ours, list(ours.master_parameters()))
    assert_unchanged(ours, before)
    for state in theirs.state.values():
        assert state.keys() - {"mu_product"} == {"step", "exp_avg", "exp_avg_sq"}

    train(ours, 1, 6)
    for param, other in zip(params_of(ours), params_of(theirs)):
        other.grad = param.grad.to(other.dtype)
    theirs.step()
    tolerance = {"rtol": 2**-7, "atol": 1e-5} if options.get("stochastic_rounding") else {}
    torch.testing.assert_close(list(ours.master_parameters()), params_of(theirs), **tolerance)


def test_without_options_it_is_a_copy_of_the_state_dict():
    ours = train(adamite.Adam(torch.nn.Linear(3, 2).named_parameters(), amsgrad=True), 2)
    ours.state["notes"] = {"epoch": [1]}
    exported, expected = adamite.torch_state_dict(ours), copy.deepcopy(ours.state_dict())
    train(ours, 1).state["notes"]["epoch"].append(2)
    assert_identical(exported["state"], expected["state"])
    assert exported["param_groups"] == expected["param_groups"]


def test_a_row_wise_moment_is_repeated_along_its_row():
    ours = train_rows(adamite.Adam(parameters([(ROWS, 2, 3)]), sparse="rowwise", amsgrad=True), 3)
    (state,), (exported,) = ours.state.values(), continued_by_torch(ours).state.values()
    for key in ("exp_avg_sq", "max_exp_avg_sq"):
        assert_identical(exported[key], state[key][:, None, None].repeat(1, 2, 3))
    assert train(continued_by_torch(ours), 1).state_dict()["state"][0]["step"] == 4


def test_sparse_adam():
    ours = train_rows(adamite.SparseAdam([{"params": parameters([(ROWS, 4)]), "state_dtype": "packed"}]), 3)
    theirs = continued_by_torch(ours)
    torch.testing.assert_close(params_of(train_rows(ours, 1, 3)), params_of(train_rows(theirs, 1, 3)))


def test_wrappers_are_looked_through_and_other_classes_are_refused():
    ours = train(adamite.AdamW(parameters(), state_dtype="packed"), 1)
    wrapped = SimpleNamespace(optimizer=ours)
    assert_identical(adamite.torch_state_dict(wrapped)["state"], adamite.torch_state_dict(ours)["state"])
    with pytest.raises(TypeError, match=r"needs an Adamite optimizer, not a torch\.optim\.sgd\.SGD"):
        adamite.torch_state_dict(torch.optim.SGD(parameters()))
    with pytest.raises(TypeError, match="AdamOptimizer"):
        adamite.torch_state_dict(AdamOptimizer(parameters()))


def test_spoilt_state_is_named():
    ours = train(adamite.AdamW(parameters(), state_dtype="packed"), 1)
    ours.state[params_of(ours)[2]]["packed_moments"] = torch.zeros(3, dtype=torch.int16)
    with pytest.raises(ValueError, match="parameter 2 of group 0: packed_moments has shape"):
        adamite.torch_state_dict(ours)


def test_a_repeated_moment_has_its_parameters_strides():
    table = torch.nn.Parameter(torch.randn(4, ROWS).T)
    (state,) = adamite.torch_state_dict(train_rows(adamite.Adam([table], sparse="rowwise"), 1))[
        "state"
    ].values()
    assert state["exp_avg_sq"].stride() == table.stride()
