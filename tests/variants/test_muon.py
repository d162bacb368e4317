"""Muon and AdamW as one optimizer: their settings and their checkpoints."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from helpers import (
    AverageOracle,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    snapshot,
    through_a_file,
    train,
)
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, CyclicLR, OneCycleLR

import adamite

ADAMW = {"lr": 0.003, "betas": (0.8, 0.9), "eps": 1e-5, "weight_decay": 0.5}


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(9, 4), nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 5), nn.Linear(5, 9)
    )


def whole(adamw=ADAMW, **options):
    return adamite.Muon(adamite.muon_groups(network(), adamw=adamw), lr=0.02, **options)


@pytest.mark.parametrize("cycles", [False, True])
def test_it_is_torchs_two_optimizers_under_one_norm_and_scheduler(cycles, exact_muon):
    ours, groups = whole(max_grad_norm=1.0), adamite.muon_groups(network())
    theirs = torch.optim.Muon(groups[0]["params"], lr=0.02), torch.optim.AdamW(groups[1]["params"], **ADAMW)
    schedulers = [OneCycleLR(x, 0.01, 9) if cycles else CosineAnnealingLR(x, 5) for x in (ours, *theirs)]
    params = [*params_of(theirs[0]), *params_of(theirs[1])]
    for step in range(4):
        give_gradients(params_of(ours), step), give_gradients(params, step)
        ours.step()
        assert ours.grad_norm == pytest.approx(nn.utils.get_total_norm([p.grad for p in params]).item())
        for param in params:
            param.grad *= 1 / (ours.grad_norm.item() + 1e-6)
        for stepper in (*theirs, *schedulers):
            stepper.step()
    torch.testing.assert_close(params_of(ours), params)
    assert paths_taken(ours) == {"stacked", "fused"}


@pytest.mark.parametrize("group", [0, 1])
def test_a_skip_and_the_average_cover_the_whole_model(group):
    optimizer = whole(ema_decay=0.5)
    optimizer.skip_nonfinite, average = True, AverageOracle(optimizer, 0.5)
    for step in range(3):
        train(optimizer, 1, step), average.update()
    before = snapshot(optimizer)
    optimizer.param_groups[group]["params"][0].grad[0] = math.nan
    optimizer.step()
    assert_unchanged(optimizer, before)
    average.check()


def test_an_adamw_group_has_adamws_defaults_but_the_constructors_decay():
    group = whole({}, weight_decay=0.25).param_groups[1]
    assert [group[key] for key in ADAMW] == [0.001, (0.9, 0.999), 1e-8, 0.25]
    assert "momentum" not in group
    groups = whole(corrected_weight_decay=True).param_groups
    assert [group["max_lr_snapshot"] for group in groups] == [0.02, 0.003]


def test_an_adamw_group_takes_adamws_options():
    options = ADAMW | {"state_dtype": "packed", "clipping_threshold": 0.5}
    optimizer = whole(options, state_dtype=torch.bfloat16, maximize=True)
    alone = adamite.AdamW(copy.deepcopy(optimizer.param_groups[1]["params"]), **options, maximize=True)
    for step in range(3):
        train(optimizer, 1, step)
        for param, other in zip(params_of(alone), optimizer.param_groups[1]["params"]):
            param.grad = other.grad
        alone.step()
    assert_identical(optimizer.param_groups[1]["params"], params_of(alone))
    assert optimizer.state[params_of(optimizer)[0]]["momentum_buffer"].dtype == torch.bfloat16

    resumed = whole({})
    torch._foreach_copy_([param.detach() for param in params_of(resumed)], params_of(optimizer))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    pickled = pickle.loads(pickle.dumps(optimizer))
    train(optimizer, 2, 3)
    for other in (resumed, pickled):
        assert_same_bits(train(other, 2, 3), optimizer)


def test_a_group_of_the_other_kind_is_not_loaded():
    muon, adamw = (train(adamite.Muon([{"params": parameters([(3, 3)]), "use_muon": x}]), 1) for x in (1, 0))
    with pytest.raises(ValueError, match="saved as a group of AdamW, but is now one of Muon"):
        muon.load_state_dict(adamw.state_dict())
    with pytest.raises(ValueError, match="use_muon=False"):
        adamite.torch_state_dict(adamw)
    with pytest.raises(ValueError, match="maximize=True"):
        adamite.torch_state_dict(adamite.Muon(parameters([(3, 3)]), maximize=True))


@pytest.mark.parametrize(
    ("param", "error", "torch_s_words"),
    [
        (torch.zeros(3), ValueError, "only supports 2D parameters"),
        (torch.zeros(2, 2, 2), ValueError, "only supports 2D parameters"),
        (torch.zeros(2, 2, dtype=torch.cfloat), RuntimeError, "does not support complex parameters"),
    ],
)
def test_what_is_no_real_matrix_is_refused(param, error, torch_s_words):
    optimizer = adamite.Muon([("good", torch.zeros(2, 2))])
    with pytest.raises(error, match=f"'bad' of group 1: Muon {torch_s_words}.*use_muon"):
        optimizer.add_param_group({"params": [("bad", param)]})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize(("shape", "ratio"), [((2, 8), 0.5), ((8, 2), 1)])
def test_the_unclamped_adjustment_shortens_the_steps_of_wide_matrices(shape, ratio, monkeypatch):
    settings = {"adjust_lr_fn": "spectral_unclamped", "foreach": False}
    ours = train(adamite.Muon(parameters([shape]), 0.02, 0, **settings), 3)
    assert_identical(
        params_of(ours), params_of(train(torch.optim.Muon(parameters([shape]), 0.02 * ratio, 0), 3))
    )
    # That release would load the name, and then adjust nothing.
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
    with pytest.raises(ValueError, match=r"needs torch 2\.14 for adjust_lr_fn"):
        adamite.torch_state_dict(ours)


def test_the_patch_the_namespace_and_the_export_cover_it(exact_muon):
    with adamite.patch(ema_decay=0.5):
        patched = torch.optim.Muon(parameters([(3, 4)]), 0.02, nesterov=False)
    assert type(patched) is adamite.Muon is adamite.optim.Muon and isinstance(patched, torch.optim.Muon)
    theirs = torch.optim.Muon(copy.deepcopy(params_of(train(patched, 2))))
    theirs.load_state_dict(adamite.torch_state_dict(patched))
    torch.testing.assert_close(params_of(train(patched, 2, 2)), params_of(train(theirs, 2, 2)))
    assert adamite.from_torch(patched).param_groups[0]["ema_decay"] == 0.5


@pytest.mark.parametrize(
    "edit",
    [
        {"ns_steps": 2.5},
        {"ns_coefficients": (1, 2)},
        {"adjust_lr_fn": "other"},
        {"momentum": math.nan},
        {"ns_coefficients": [(1, 2, 3)]},
    ],
)
def test_a_bad_edit_of_its_own_settings_is_refused_before_any_write(edit):
    optimizer = train(adamite.Muon(parameters([(3, 4), (4, 3)])), 1)
    optimizer.param_groups[0].update(edit)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=next(iter(edit))):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("foreach", [None, False])
def test_a_vector_that_is_put_into_its_group_is_refused_before_any_write(foreach):
    optimizer = train(adamite.Muon(parameters([(3, 4)]), foreach=foreach), 1)
    optimizer.param_groups[0]["params"] += parameters([(3,)])
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=r"parameter 1.*needs real matrices"):
        train(optimizer, 1)
    assert_unchanged(optimizer, before)


def test_only_a_scheduler_that_cycles_the_momentum_reaches_adamw():
    optimizer = whole({})
    for group in optimizer.param_groups:  # A warm-up of Muon's momentum.
        group.update(momentum=0.8, ns_steps=3)
    assert train(optimizer, 1).param_groups[1]["betas"] == (0.9, 0.999)
    assert optimizer.param_groups[0]["momentum"] == 0.8
    CyclicLR(optimizer, 1e-4, 1e-3, max_momentum=0.7)
    assert train(optimizer, 1).param_groups[1]["betas"] == (0.7, 0.999)


@pytest.mark.parametrize(
    ("settings", "adamw", "expected"),
    [
        ({"lr": 0.02}, {}, 1e-3),
        ({"lr": 3e-4}, {}, 3e-4),
        ({"lr": 0.02}, {"lr": 0.02}, 0.02),
        ({"lr": 0.02, "adjust_lr_fn": "match_rms_adamw"}, {}, 0.02),
        ({"lr": torch.tensor(0.02)}, {}, 1e-3),
    ],
    ids=str,
)
def test_an_inherited_rate_is_one_that_adamw_can_bear(settings, adamw, expected):
    optimizer = adamite.Muon(adamite.muon_groups(network(), adamw=adamw), **settings)
    optimizer.add_param_group({"params": [("late", torch.zeros(3))], "use_muon": False, **adamw})
    muon, *others = (group["lr"] for group in optimizer.param_groups)
    assert muon == settings["lr"] and [*map(float, others)] == [pytest.approx(expected)] * 2
    assert {type(lr) for lr in others} == {type(muon)}


def test_muons_own_group_can_ask_for_adamws_rates():
    muon, adamw = adamite.muon_groups(network())
    optimizer = adamite.Muon([muon | {"adjust_lr_fn": "match_rms_adamw"}, adamw], lr=0.02)
    assert optimizer.param_groups[1]["lr"] == 0.02


def test_a_group_is_the_callers_dict_and_is_changed_only_if_it_is_accepted():
    optimizer, vector = adamite.Muon(parameters([(3, 3)])), torch.zeros(3)
    for refused in ({"params": vector}, {"params": vector, "use_muon": False, "lr": -1}):
        before = dict(refused)
        with pytest.raises(ValueError, match=r"2D|learning rate"):
            optimizer.add_param_group(refused)
        assert refused == before
    optimizer.add_param_group(accepted := {"params": [vector], "use_muon": False})
    assert optimizer.param_groups[1] is accepted and accepted["eps"] == 1e-8


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"ns_coefficients": "polar"}, ValueError, "or 'polar_express', not 'polar'"),
        ({"ns_coefficients": [(3, -4, 2)] * 4}, ValueError, "for 4 iterations, but ns_steps is 5"),
        (
            {"ns_coefficients": [(3, -4, 2), (1, 2)], "ns_steps": 2},
            ValueError,
            r"ns_coefficients\[1\] must be 3",
        ),
        ({"ns_coefficients": [(3, -4, math.nan)], "ns_steps": 1}, ValueError, r"ns_coefficients\[0\]"),
        ({"ns_coefficients": []}, ValueError, "ns_coefficients must be 3 numbers"),
        ({"process_group": True}, TypeError, "process_group must be a group"),
    ],
    ids=str,
)
def test_bad_settings_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        whole(**settings)


@pytest.mark.parametrize("form", [np.array, torch.tensor, lambda rows: [*map(np.array, rows)]])
def test_coefficients_may_be_arrays(form):
    triples = [[3, -4.5, 2], [1.5, -0.5, 0]]
    optimizer = train(whole(ns_coefficients=form(triples), ns_steps=2), 2)
    assert_same_bits(optimizer, train(whole(ns_coefficients=triples, ns_steps=2), 2))
    resumed = whole()
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert resumed.param_groups[0]["ns_coefficients"] == ((3, -4.5, 2), (1.5, -0.5, 0))


def convolutional():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 4, 3), nn.Conv1d(4, 6, 3), nn.Linear(4, 6), nn.Linear(6, 2))


def split_by_names(model, for_muon):
    """Groups as release 0.3.0 made them, which gave Muon no convolution and no layout."""
    named = [*model.named_parameters()]
    return [
        {"params": [(name, x) for name, x in named if (name in for_muon) == uses_muon], "use_muon": uses_muon}
        for uses_muon in (True, False)
    ]


@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_checkpoint_resumes_with_its_own_split(prefix):
    old = train(adamite.Muon(split_by_names(model := convolutional(), ["2.weight"]), ema_decay=0.5), 3)
    model = copy.deepcopy(nn.ModuleDict({"module": model}) if prefix else model)
    resumed = train(adamite.Muon(adamite.muon_groups(model, split={"2": 2}), lr=0), 1)
    assert resumed.param_groups[0]["param_names"] == [f"{prefix}1.weight", f"{prefix}2.weight"]
    scheduler = CosineAnnealingLR(resumed, 5)
    with pytest.warns(UserWarning, match="some parameters in another group"):
        resumed.load_state_dict(through_a_file(old.state_dict()))
    assert resumed.state_dict()["param_groups"] == old.state_dict()["param_groups"]
    assert_same_bits(train(resumed, 3, 3), train(old, 3, 3))
    assert scheduler.optimizer.param_groups is resumed.param_groups


def test_a_refused_checkpoint_leaves_the_split_as_it_was():
    saved = train(adamite.Muon(split_by_names(convolutional(), ["2.weight"])), 1).state_dict()
    saved["state"][0]["momentum_buffer"] = torch.zeros(2, 2)
    before = snapshot(optimizer := train(adamite.Muon(adamite.muon_groups(convolutional())), 1))
    with pytest.raises(ValueError, match=r"'2\.weight'.*has shape"):
        optimizer.load_state_dict(saved)
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(("saved_split", "live_split"), [(None, {"2": 2}), ({"2": [2, 4]}, None)])
def test_a_checkpoint_resumes_with_its_own_layouts(saved_split, live_split):
    old = train(adamite.Muon(adamite.muon_groups(model := convolutional(), split=saved_split)), 3)
    resumed = adamite.Muon(adamite.muon_groups(copy.deepcopy(model), split=live_split))
    with pytest.warns(UserWarning, match="the checkpoint's layouts"):
        resumed.load_state_dict(through_a_file(old.state_dict()))
    pickled = pickle.loads(pickle.dumps(old))
    train(old, 3, 3)
    for other in (resumed, pickled):
        assert_same_bits(train(other, 3, 3), old)


@pytest.mark.filterwarnings("error")
def test_layouts_follow_their_parameters_into_a_wrapped_model():
    old = train(adamite.Muon(adamite.muon_groups(model := convolutional())), 3)
    resumed = adamite.Muon(adamite.muon_groups(nn.ModuleDict({"module": copy.deepcopy(model)})))
    resumed.load_state_dict(through_a_file(old.state_dict()))
    assert_same_bits(train(resumed, 3, 3), train(old, 3, 3))


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        ({"layouts": {"3.weight": {"outputs": 1}}}, ValueError, "'3.weight', which is not among"),
        ({"layouts": {"2.weight": {"parts": [3, 4]}}}, ValueError, "does not fit parameter '2.weight'"),
        ({"layouts": {"1.weight": {"outputs": 0}}}, ValueError, "does not fit parameter '1.weight'"),
        ({"layouts": {"2.weight": {"transposed": True}}}, TypeError, "must be a dict with some of"),
        ({"layouts": {"2.weight": {"parts": [6, 0]}}}, ValueError, "must be positive"),
        (
            {"param_names": ["1.weight"], "layouts": {"1.weight": {}}},
            ValueError,
            "has 2 params and 1 param_names",
        ),
    ],
    ids=str,
)
def test_layouts_that_do_not_fit_are_refused(edit, error, message):
    muon, adamw = adamite.muon_groups(convolutional())
    with pytest.raises(error, match=message):
        adamite.Muon([muon | edit, adamw])


@pytest.mark.parametrize(
    "edit",
    [
        lambda group: [group | {"params": group["params"][::-1]}],
        lambda group: [group | {"params": [param]} for param in group["params"]],
        lambda group: [
            group | {"params": [param], "param_names": [name]}
            for name, param in zip(group["param_names"], group["params"])
        ],
    ],
    ids=["sorted", "filtered", "filtered with the names"],
)
def test_layouts_follow_their_parameters_when_a_user_rearranges_the_groups(edit):
    def trained(edit):
        groups = edit(adamite.muon_groups(model := convolutional(), split={"2": 2})[0])
        optimizer = adamite.Muon(groups)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        give_gradients([*model.parameters()], 0), optimizer.step()
        return [*model.parameters()]

    assert_identical(trained(edit), trained(lambda group: [group]))


def test_a_run_that_has_dropped_a_parameter_can_load_its_checkpoint():
    optimizer = adamite.Muon(adamite.muon_groups(convolutional()))
    del optimizer.param_groups[0]["params"][0], optimizer.param_groups[0]["param_names"][0]
    optimizer.load_state_dict(through_a_file(train(optimizer, 1).state_dict()))
    assert optimizer.param_groups[0]["layouts"] == {}


def test_from_torch_leaves_out_the_layouts_that_torch_has_ignored():
    theirs, original = (
        torch.optim.Muon(adamite.muon_groups(network(), split={"1": 2})[:1]) for _ in range(2)
    )
    theirs.load_state_dict(through_a_file(theirs.state_dict()))
    ours = adamite.from_torch(original, foreach=False)
    assert_identical(params_of(train(ours, 2)), params_of(train(theirs, 2)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: adamite.Muon(adamite.muon_groups(convolutional())[:1]),
        lambda: adamite.Muon(adamite.muon_groups(network(), split={"1": 2})[:1]),
        lambda: adamite.Muon(parameters([(3, 3)]), ns_coefficients="polar_express"),
        lambda: adamite.Muon(parameters([(3, 3)]), adjust_lr_fn="last_two_sizes"),
    ],
)
def test_what_torchs_muon_would_misread_is_not_exported(build):
    with pytest.raises(ValueError, match="Cannot export"):
        adamite.torch_state_dict(build())
