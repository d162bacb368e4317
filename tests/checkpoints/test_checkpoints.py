"""Saving and loading today's checkpoints, good and bad."""

import copy
import json
import math
import pickle
import sys
import warnings

import pytest
import torch
from helpers import (
    FLOAT_DTYPES,
    LIBRARIES,
    assert_agree,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    draw,
    loaded,
    parameters,
    params_of,
    paths_taken,
    reference,
    snapshot,
    through_a_file,
    train,
)

import adamite


def clones(optimizer, device=None):
    return [torch.nn.Parameter(p.detach().to(device, copy=True)) for p in params_of(optimizer)]


@pytest.mark.parametrize("dtype", [*FLOAT_DTYPES, torch.complex64])
def test_resuming_is_bit_exact(path, algorithm, dtype):
    original = train(path.optimizer(algorithm, path.params(dtype=dtype), lr=0.01, weight_decay=0.1), 3)
    resumed = path.optimizer(algorithm, clones(original))
    resumed.load_state_dict(through_a_file(original.state_dict()))
    assert_same_bits(train(resumed, 4, 3), train(original, 4, 3))


def test_checkpoints_pass_to_torch_and_back(path, algorithm):
    params = path.params()
    uninterrupted = train(reference(algorithm, params, lr=0.01, weight_decay=0.1), 9)
    ours = train(path.optimizer(algorithm, params, lr=0.01, weight_decay=0.1), 3)

    theirs = reference(algorithm, params)
    saved = through_a_file(ours.state_dict())
    saved["param_groups"][0]["capturable"] = False  # torch's does not run on a CPU.
    theirs.load_state_dict(saved)
    for state in theirs.state.values():
        state["step"] = state["step"].cpu()
    train(theirs, 3, 3)

    again = path.optimizer(algorithm, clones(theirs, path.device))
    again.load_state_dict(through_a_file(theirs.state_dict()))
    assert_agree(train(again, 3, 6), uninterrupted)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_carry_on_by_themselves(path, algorithm, duplicate):
    original = train(path.optimizer(algorithm, path.params(), max_grad_norm=0.5, skip_nonfinite=True), 2)
    twin, before = duplicate(original), snapshot(original)
    train(twin, 2, 2)
    assert_unchanged(original, before)
    assert_same_bits(twin, train(original, 2, 2))
    assert paths_taken(twin) == paths_taken(original)


def last_state(saved):
    return saved["state"][2]


DAMAGE = {
    "wrong shape": (
        lambda s: last_state(s).update(exp_avg=torch.zeros(3)),
        r"'c' of group 1: exp_avg has shape",
    ),
    "same size": (lambda s: last_state(s).update(exp_avg_sq=torch.zeros(24)), "exp_avg_sq has shape"),
    "missing moment": (lambda s: last_state(s).pop("exp_avg_sq"), "'c' of group 1: it has no 'exp_avg_sq'"),
    "missing step": (lambda s: last_state(s).pop("step"), "it has no 'step'"),
    "negative step": (lambda s: last_state(s).update(step=-1), "step is -1.0"),
    "nan step": (lambda s: last_state(s).update(step=torch.tensor(math.nan)), "step is nan"),
    "vector step": (lambda s: last_state(s).update(step=torch.ones(2)), "step must be 1-element"),
    "not a tensor": (lambda s: last_state(s).update(exp_avg=None), "exp_avg is a NoneType"),
    "complex": (
        lambda s: last_state(s).update(exp_avg=torch.zeros(2, 3, 4) * 1j),
        "exp_avg is torch.complex64",
    ),
    "nan lr": (lambda s: s["param_groups"][1].update(lr=math.nan), "group 1: Invalid learning rate"),
    "string eps": (lambda s: s["param_groups"][1].update(eps="1e-8"), "group 1: eps must be a number"),
    "no betas": (lambda s: s["param_groups"][1].pop("betas"), "group 1: it has no 'betas'"),
    "group missing": (lambda s: s["param_groups"].pop(), "different number of parameter groups"),
    "param missing": (lambda s: s["param_groups"][1]["params"].pop(), "doesn't match the size"),
    "no state": (lambda s: s.pop("state"), "no 'state' entry"),
    "stray moments": (lambda s: s["state"].update({7: s["state"].pop(2)}), "moments under the key 7"),
}


def in_two_groups(algorithm, **settings):
    named = list(zip("abc", parameters()))
    return getattr(adamite, algorithm)([{"params": named[:1]}, {"params": named[1:]}], **settings)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_checkpoint_names_its_fault_and_changes_nothing(algorithm, damage):
    saved = through_a_file(train(in_two_groups(algorithm, lr=0.5), 3).state_dict())
    spoil, message = DAMAGE[damage]
    spoil(saved)
    optimizer = train(in_two_groups(algorithm, lr=torch.tensor(0.01)), 1)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("saver", ["Adam", "NAdam", "RAdam", "SGD", "RMSprop", "Adamax", "Adagrad"])
@pytest.mark.parametrize("loader", ["Adam", "NAdam", "RAdam"])
def test_only_its_own_algorithms_checkpoint_loads(saver, loader):
    saved = train(getattr(torch.optim, saver)(parameters(), lr=0.1), 1).state_dict()
    optimizer = getattr(adamite, loader)(parameters())
    if saver == loader:
        optimizer.load_state_dict(saved)
    else:
        with pytest.raises(ValueError, match="cannot load"):
            optimizer.load_state_dict(saved)
    assert bool(optimizer.state) == (saver == loader)


def test_load_hooks_run_around_the_checks():
    saved = through_a_file(train(adamite.Adam(parameters()), 1).state_dict())
    last_state(saved)["exp_avg"] = last_state(saved)["exp_avg"].flatten()

    def mend(optimizer, saved):
        last_state(saved)["exp_avg"] = last_state(saved)["exp_avg"].view(2, 3, 4)

    optimizer, seen = adamite.Adam(parameters()), []
    optimizer.register_load_state_dict_pre_hook(mend)
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(saved)
    assert seen == [3]


def test_a_json_round_trip_resumes(algorithm):
    original = train(getattr(adamite, algorithm)(parameters()), 3)
    resumed = getattr(adamite, algorithm)(clones(original))
    resumed.load_state_dict(json.loads(json.dumps(original.state_dict(), default=torch.Tensor.tolist)))
    assert_same_bits(train(resumed, 2, 3), train(original, 2, 3))


def test_torch_restarts_moments_whose_keys_json_made_strings():
    saved = train(torch.optim.Adam(parameters([(3,)])), 3).state_dict()
    saved = json.loads(json.dumps(saved, default=torch.Tensor.tolist))
    optimizers = [train(loaded(library, saved, parameters([(3,)])), 1) for library in LIBRARIES]
    assert [x.state[params_of(x)[0]]["step"] for x in optimizers] == [1, 4]


def test_a_load_copies_the_callers_tensors(path, algorithm):
    source = train(path.optimizer(algorithm, path.params(), lr=torch.tensor(0.1)), 2)
    before = snapshot(source)
    loader = path.optimizer(algorithm, path.params())
    loader.load_state_dict(source.state_dict())
    train(loader, 2).param_groups[0]["lr"].zero_()
    assert_unchanged(source, before)


@pytest.mark.parametrize("options", [{}, {"master_weights": True}])
def test_a_round_trip_keeps_the_tensors_it_already_owns(path, options):
    optimizer = train(path.optimizer("NAdam", path.params(dtype=torch.bfloat16), **options), 1)
    held = [tensor for state in optimizer.state.values() for tensor in state.values()]
    optimizer.load_state_dict(optimizer.state_dict())
    now = [tensor for state in optimizer.state.values() for tensor in state.values()]
    assert [id(tensor) for tensor in now] == [id(tensor) for tensor in held]


def test_state_is_laid_out_like_its_parameter(path):
    theirs = train(reference("AdamW", parameters([(2, 3, 4, 5)])), 2)
    param = torch.nn.Parameter(
        params_of(theirs)[0].detach().to(path.device, memory_format=torch.channels_last)
    )
    ours = path.optimizer("AdamW", [param])
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[param]["exp_avg"].stride() == ours.state[param]["exp_avg_sq"].stride() == param.stride()
    assert_agree(train(ours, 2, 2), train(theirs, 2, 2))


def test_torch_shares_the_files_tensors_with_their_strides():
    saved = train(torch.optim.Adam(parameters([(5, 7)])), 1).state_dict()
    moment = saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].t().contiguous().t()
    theirs, ours = (
        loaded(library, saved, parameters([(5, 7)])).state_dict()["state"][0]["exp_avg"]
        for library in LIBRARIES
    )
    assert theirs.is_set_to(moment)
    assert ours.is_contiguous() and ours.data_ptr() != moment.data_ptr()


@pytest.mark.parametrize(("rates", "shared"), [((0.5, 0.5), True), ((0.5, 0.25), False)])
def test_a_tensor_lr_is_refilled_in_place(rates, shared):
    saved = in_two_groups("Adam").state_dict()
    for group, rate in zip(saved["param_groups"], rates):
        group["lr"] = rate
    lr = torch.tensor(0.1)
    optimizer = in_two_groups("Adam", lr=lr)
    optimizer.load_state_dict(saved)
    first, second = (group["lr"] for group in optimizer.param_groups)
    assert first is lr
    assert (second is lr, first.item(), second.item()) == (shared, *rates)


def test_a_load_changes_the_rate_of_an_optimizer_that_shares_it_unlike_in_torch():
    def others_rate(library):
        lr = torch.tensor(0.25)
        other = library.Adam(parameters(), lr=lr)
        loaded(library, library.Adam(parameters(), lr=torch.tensor(0.5)).state_dict(), parameters(), lr=lr)
        return other.param_groups[0]["lr"].item()

    assert [others_rate(library) for library in LIBRARIES] == [0.25, 0.5]


def test_a_load_makes_calls_in_proportion_to_the_parameters():
    def calls(count):
        optimizer = train(adamite.Adam([(f"p{i}", p) for i, p in enumerate(parameters([(2,)] * count))]), 1)
        saved, made = through_a_file(optimizer.state_dict()), []
        sys.setprofile(lambda *_: made.append(None))
        try:
            optimizer.load_state_dict(saved)
        finally:
            sys.setprofile(None)
        return len(made)

    assert calls(500) < 11 * calls(50)


def test_the_path_and_our_options_stay_and_all_else_comes_from_the_file():
    saved = train(
        torch.optim.Adam(parameters(), 0.5, amsgrad=True, maximize=True, foreach=False), 1
    ).state_dict()
    saved["param_groups"][0].update(capturable=True, differentiable=True, state_dtype=torch.float32)
    optimizer = adamite.Adam(parameters(), state_dtype=torch.bfloat16, max_grad_norm=1.0)
    optimizer.load_state_dict(saved)
    expected = {"lr": 0.5, "amsgrad": True, "maximize": True, "state_dtype": torch.bfloat16}
    expected |= {"foreach": None, "capturable": False, "differentiable": False}
    assert optimizer.param_groups[0].items() >= expected.items()
    assert paths_taken(train(optimizer, 1)) == {"fused"}
    assert optimizer.grad_norm is not None


def test_torch_takes_the_path_from_the_file():
    flags = dict.fromkeys(["foreach", "fused", "capturable", "differentiable"], True)
    saved = torch.optim.Adam(parameters()).state_dict()
    saved["param_groups"][0].update(flags)
    theirs, ours = (loaded(library, saved, parameters()).param_groups[0] for library in LIBRARIES)
    assert all(theirs[key] and not ours[key] for key in flags)


def test_options_that_the_constructor_left_off_come_from_each_file_in_turn():
    params = parameters(dtype=torch.bfloat16)
    optimizer = adamite.Adam(params)
    optimizer.load_state_dict(train(adamite.Adam(params, master_weights=True), 1).state_dict())
    assert "master_remainder" in optimizer.state[params[0]]
    optimizer.load_state_dict(train(adamite.Adam(params), 1).state_dict())
    assert "master_weights" not in optimizer.param_groups[0]


def test_parameters_are_matched_by_name():
    named = list(zip("abc", parameters([(4,)] * 3)))
    original = train(adamite.Adam(named), 2)
    reordered = adamite.Adam(named[::-1])
    reordered.load_state_dict(original.state_dict())
    assert reordered.param_groups[0]["param_names"] == ["c", "b", "a"]
    assert_identical([reordered.state[p] for _, p in named], [original.state[p] for _, p in named])


@pytest.mark.parametrize(
    ("saver", "loader", "change"),
    [
        ("AdamW", "Adam", "from L2 to decoupled"),
        ("Adam", "AdamW", "from L2 to decoupled"),
        ("AdamW", "AdamW", ""),
    ],
)
def test_a_change_in_the_kind_of_decay_warns(saver, loader, change):
    saved = getattr(torch.optim, saver)(parameters(), weight_decay=0.1).state_dict()
    optimizer = getattr(adamite, loader)(parameters(), weight_decay=0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.load_state_dict(saved)
    assert [change in str(warning.message) for warning in caught] == [True] * bool(change)
    assert optimizer.param_groups[0]["decoupled_weight_decay"]


def test_torch_narrows_the_moments_of_float16_parameters():
    """The documented exception to resuming in torch."""
    params = parameters(dtype=torch.float16)
    theirs = torch.optim.Adam(params)
    theirs.load_state_dict(train(adamite.Adam(params), 1).state_dict())
    assert theirs.state[params[0]]["exp_avg_sq"].dtype == torch.float16


@pytest.mark.parametrize(
    ("dtype", "key"),
    [(torch.bfloat16, "mu_product"), (torch.float16, "exp_avg_sq"), (torch.bfloat16, "mine")],
    ids=str,
)
def test_float32_state_that_torch_casts_is_kept(dtype, key):
    saved = train(adamite.NAdam(parameters([(3,)], dtype)), 1).state_dict()
    saved["state"][0]["mine"] = draw((3,), torch.float32, 0)
    theirs, ours = (
        loaded(library, saved, parameters([(3,)], dtype), "NAdam").state_dict()["state"][0][key]
        for library in LIBRARIES
    )
    assert (theirs.dtype, ours.dtype) == (dtype, torch.float32)
    assert_identical(ours, saved["state"][0][key])


def test_a_users_own_state_entries_survive():
    params = parameters(dtype=torch.bfloat16)
    original = train(adamite.Adam(params), 1)
    original.state[params[0]].update(note="text", codes=torch.arange(3))
    resumed = adamite.Adam(params)
    resumed.load_state_dict(through_a_file(original.state_dict()))
    state = train(resumed, 1).state[params[0]]
    assert state["note"] == "text"
    assert_identical(state["codes"], torch.arange(3))
