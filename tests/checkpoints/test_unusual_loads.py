"""Files that a framework has altered, models that have no shape yet, and torch's policy for dtypes."""

import contextlib
import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
    assert_agree,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    parameters,
    params_of,
    paths_taken,
    snapshot,
    through_a_file,
    train,
)
from internals import _torch
from torch import nn

import adamite

BF16 = torch.bfloat16


def lazy_twin(model, optimizer, **options):
    lazy = nn.LazyLinear(3, dtype=model.weight.dtype)
    resumed = type(optimizer)(lazy.parameters(), **options)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed.load_state_dict(resumed.state_dict())
    return lazy, resumed


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (BF16, {"master_weights": True, "state_dtype": "packed", "ema_decay": 0.5})],
    ids=str,
)
def test_a_load_into_a_lazy_module_resumes(algorithm, dtype, options):
    model = nn.Linear(4, 3, dtype=dtype)
    original = train(getattr(adamite, algorithm)(model.parameters(), **options), 2)
    lazy, resumed = lazy_twin(model, original)
    lazy.load_state_dict(model.state_dict())
    assert_same_bits(train(resumed, 2, 2), train(original, 2, 2))
    assert paths_taken(resumed) == {"fused"}


@pytest.mark.parametrize("options", [{}, {"state_dtype": "packed"}], ids=str)
def test_its_shape_is_checked_at_the_first_step(options):
    model = nn.Linear(4, 3)
    lazy, resumed = lazy_twin(model, train(adamite.Adam(model.parameters()), 2), **options)
    lazy(torch.ones(5))
    before = snapshot(resumed)
    with pytest.raises(RuntimeError, match=r"parameter 0 .* shape \(3, 4\), but the parameter has \(3, 5\)"):
        train(resumed, 1)
    assert_unchanged(resumed, before)


def converted(value, convert):
    if isinstance(value, dict):
        return {key: converted(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [converted(item, convert) for item in value]
    return convert(value) if isinstance(value, int | float) else value


@pytest.mark.parametrize(
    "convert",
    [torch.tensor, np.array, lambda x: torch.tensor(float(x))],
    ids=["tensors", "arrays", "floats"],
)
@pytest.mark.filterwarnings("error")
def test_a_file_in_which_every_number_and_flag_became_a_tensor_loads(algorithm, convert):
    kind = getattr(adamite, algorithm)
    original = train(kind(parameters(), maximize=True, foreach=False, master_weights=True), 2)
    resumed = kind(copy.deepcopy(params_of(original)))
    resumed.load_state_dict(converted(original.state_dict(), convert))
    (group,) = resumed.param_groups
    assert group["maximize"] is True and group["master_weights"] is True
    assert_agree(train(resumed, 2, 2), train(original, 2, 2))


def groups_are(value):
    return lambda saved: saved.update(param_groups=value)


def in_group(**values):
    return lambda saved: saved["param_groups"][0].update(values)


def in_state(**values):
    return lambda saved: saved["state"][1].update(values)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (groups_are(None), "'param_groups' .* is None, not a list"),
        (groups_are(3), "'param_groups' .* is 3, not a list"),
        (groups_are({"lr": 0.1}), "'param_groups' .* not a list"),
        (groups_are("x"), "'param_groups' .* not a list"),
        (groups_are([None]), "group 0: it is None, not a dict"),
        (groups_are([["params"]]), "group 0: .* not a dict"),
        (in_group(params="abc"), "group 0: its 'params' is 'abc'"),
        (in_group(params=[[0], [1], [2]]), "group 0: its 'params' is"),
        (in_group(params=torch.tensor(3)), "group 0: its 'params' is"),
        (in_group(params=torch.tensor(0.5)), "group 0: its 'params' is"),
        (in_group(param_names=[["a"], ["b"], ["c"]]), "group 0: its 'param_names' is"),
        (in_group(maximize=torch.tensor(2)), "group 0: maximize must be True or False"),
        (in_group(maximize=torch.ones(2)), "group 0: maximize must be True or False"),
        (in_state(master_remainder=torch.ones(2, dtype=torch.int16)), r"1 .* master_remainder has shape"),
        (in_state(master_remainder=torch.ones(2)), r"parameter 1 .* master_remainder has shape \(2,\)"),
        (in_state(master_copy=torch.ones(2)), r"parameter 1 .* master_copy has shape \(2,\)"),
        (in_state(master_remainder=None), "parameter 1 .* master_remainder is a NoneType"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.parametrize("master", [False, True])
def test_a_malformed_file_is_refused_with_the_cause(damage, message, master):
    optimizer = train(adamite.Adam(parameters(dtype=BF16), master_weights=master), 1)
    saved, before = through_a_file(optimizer.state_dict()), snapshot(optimizer)
    damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("saved", [None, "optimizer.pt", [1, 2]])
def test_what_is_no_dict_is_refused(saved):
    with pytest.raises(ValueError, match="a state dict must be a dict, not a"):
        adamite.Adam(parameters()).load_state_dict(saved)


@pytest.mark.parametrize("key", ["master_remainder", "exp_avg_sq", "weight_ema"])
def test_a_step_names_a_state_tensor_by_its_key(key):
    optimizer = train(adamite.Adam(parameters(dtype=BF16), master_weights=True, ema_decay=0.5), 1)
    state = optimizer.state[params_of(optimizer)[1]]
    state[key] = state[key][:2]
    with pytest.raises(RuntimeError, match=f"parameter 1 of group 0: its {key} has shape"):
        optimizer.step()


def preserving():
    """torch's context or, before torch 2.16, its effect on Adamite."""
    if hasattr(torch.optim, "preserve_state_dtype_on_load"):
        return adamite.optim.preserve_state_dtype_on_load()
    return mock.patch.object(_torch, "preserves_state_dtype", lambda: True)


def moment_dtypes(optimizer):
    return [state[key].dtype for state in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]


def test_preserved_float32_moments_train_a_bfloat16_model(path):
    def build(**options):
        return path.optimizer("AdamW", path.params([(9,)], BF16), amsgrad=True, **options)

    saved = train(torch.optim.AdamW(parameters([(9,)]), amsgrad=True), 2).state_dict()
    ours, explicit = build(), build(state_dtype=torch.float32)
    explicit.load_state_dict(saved)
    with preserving():
        ours.load_state_dict(saved)
    assert_identical(ours.state_dict()["state"][0]["exp_avg"], saved["state"][0]["exp_avg"])
    assert ours.state_dict()["param_groups"][0].keys() == saved["param_groups"][0].keys()
    assert_same_bits(train(ours, 2, 2), train(explicit, 2, 2))


def test_each_parameter_keeps_its_own_dtype_until_it_changes_or_another_file_is_loaded():
    saved_in = torch.float32, BF16, torch.float64
    saved = train(torch.optim.Adam([p for x in saved_in for p in parameters([(3,)], x)]), 1).state_dict()
    model = nn.ParameterList(p for x in (BF16, torch.float32, torch.float64) for p in parameters([(3,)], x))
    optimizer, expected = adamite.Adam(model.parameters()), [x for x in saved_in for _ in "mv"]
    with preserving():
        optimizer.load_state_dict(saved)
    optimizer.load_state_dict(optimizer.state_dict())
    model[0].data = model[0].data.clone()
    adamite.init_state(optimizer)
    for each in (optimizer, pickle.loads(pickle.dumps(optimizer))):
        assert moment_dtypes(train(each, 1)) == expected

    reloaded = copy.deepcopy(optimizer)
    reloaded.load_state_dict(saved)
    assert moment_dtypes(train(reloaded, 1)) == [param.dtype for param in model for _ in "mv"]
    model.double()
    assert set(moment_dtypes(train(optimizer, 1))) == {torch.float64}


@pytest.mark.parametrize("context", [preserving, contextlib.nullcontext])
def test_an_explicit_state_dtype_comes_first(context):
    optimizer = adamite.Adam(parameters(), state_dtype=BF16)
    with context():
        optimizer.load_state_dict(train(torch.optim.Adam(parameters()), 1).state_dict())
    assert set(moment_dtypes(train(optimizer, 1))) == {BF16}


def test_preserved_bfloat16_moments_still_decay():
    saved = train(torch.optim.Adam(parameters([(2000,)], BF16)), 1).state_dict()
    saved["state"][0]["exp_avg_sq"].fill_(1)
    optimizer = adamite.Adam(parameters([(2000,)]))
    with preserving():
        optimizer.load_state_dict(saved)
    (state,) = train(optimizer, 100, scale=0.0).state.values()
    assert state["exp_avg_sq"].dtype == BF16
    assert state["exp_avg_sq"].float().mean().item() == pytest.approx(0.999**100, abs=0.002)


def test_moments_that_differ_take_the_wider_dtype_and_float16_is_widened_with_a_warning():
    saved = train(torch.optim.Adam(parameters([(3,)] * 2, torch.float16)), 1).state_dict()
    saved["state"][1]["exp_avg_sq"] = saved["state"][1]["exp_avg_sq"].double()
    optimizer = adamite.Adam(parameters([(3,)] * 2, BF16))
    with preserving(), pytest.warns(UserWarning, match="float16 moments would underflow") as caught:
        optimizer.load_state_dict(saved)
    assert moment_dtypes(optimizer) == [torch.float32] * 2 + [torch.float64] * 2
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.skipif(not hasattr(torch.optim, "preserve_state_dtype_on_load"), reason="needs torch 2.16")
def test_from_torch_keeps_moments_that_torch_has_preserved():
    theirs = torch.optim.Adam(parameters(dtype=BF16))
    with preserving():
        theirs.load_state_dict(train(torch.optim.Adam(parameters()), 1).state_dict())
    assert set(moment_dtypes(train(adamite.from_torch(theirs), 1))) == {torch.float32}
