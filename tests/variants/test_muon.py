"""Muon and AdamW as one optimizer, and the split of a model between them."""

import copy
import math
import pickle
from collections import OrderedDict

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
    tied_model,
    train,
)
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR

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
def test_it_is_torchs_two_optimizers_under_one_norm_and_scheduler(cycles):
    ours, groups = whole(max_grad_norm=1.0), adamite.muon_groups(network())
    theirs = torch.optim.Muon(groups[0]["params"], lr=0.02), torch.optim.AdamW(groups[1]["params"], **ADAMW)
    schedulers = [OneCycleLR(x, 0.01, 9) if cycles else CosineAnnealingLR(x, 5) for x in (ours, *theirs)]
    params = [*params_of(theirs[0]), *params_of(theirs[1])]
    for step in range(4):
        give_gradients(params_of(ours), step), give_gradients(params, step)
        ours.step()
        assert ours.grad_norm == pytest.approx(nn.utils.get_total_norm([p.grad for p in params]).item())
        # Muon rounds to bfloat16, so the gradients have to be clipped to the same bits.
        for param in params:
            param.grad *= 1 / (ours.grad_norm.item() + 1e-6)
        for stepper in (*theirs, *schedulers):
            stepper.step()
    torch.testing.assert_close(params_of(ours), params)
    assert paths_taken(ours) == {"whole tensors", "fused"}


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


def test_an_adamw_group_has_adamws_defaults_but_the_constructors_rate_and_decay():
    group = whole({}, weight_decay=0.25).param_groups[1]
    assert [group[key] for key in ADAMW] == [0.02, (0.9, 0.999), 1e-8, 0.25]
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
    ours = train(adamite.Muon(parameters([shape]), 0.02, 0, adjust_lr_fn="spectral_unclamped"), 3)
    assert_identical(
        params_of(ours), params_of(train(torch.optim.Muon(parameters([shape]), 0.02 * ratio, 0), 3))
    )
    # That release would load the name, and then adjust nothing.
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.13.0"))
    with pytest.raises(ValueError, match=r"needs torch 2\.14 for adjust_lr_fn"):
        adamite.torch_state_dict(ours)


def test_the_patch_the_namespace_and_the_export_cover_it():
    with adamite.patch(ema_decay=0.5):
        patched = torch.optim.Muon(parameters([(3, 4)]), 0.02, nesterov=False)
    assert type(patched) is adamite.Muon is adamite.optim.Muon and isinstance(patched, torch.optim.Muon)
    theirs = torch.optim.Muon(copy.deepcopy(params_of(train(patched, 2))))
    theirs.load_state_dict(adamite.torch_state_dict(patched))
    assert_identical(params_of(train(patched, 2, 2)), params_of(train(theirs, 2, 2)))
    assert adamite.from_torch(patched).param_groups[0]["ema_decay"] == 0.5


class Named(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.pos_emb, self.token = nn.Parameter(torch.zeros(5, 4)), nn.Parameter(torch.zeros(1, 4))
        self.stem = nn.Conv2d(3, 4, 3)
        for name in names:
            self.add_module(name, nn.Linear(4, 4))


def hidden(model, **arguments):
    muon, adamw = adamite.muon_groups(model, **arguments)
    assert (muon["use_muon"], adamw["use_muon"]) == (True, False)
    named = dict(
        zip(muon["param_names"] + adamw["param_names"], muon["params"] + adamw["params"], strict=True)
    )
    assert named == dict(model.named_parameters())
    return muon["param_names"]


def test_the_head_is_found():
    assert hidden(network()) == ["1.weight", "3.weight"]
    assert hidden(tied_model()) == ["frozen.weight"]
    assert hidden(Named("inner", "lm_head")) == ["inner.weight"]
    assert hidden(nn.ModuleDict({"module": Named("inner", "fc")})) == ["module.inner.weight"]
    ends_in_a_block = nn.Sequential(
        OrderedDict(a=nn.Linear(4, 4), b=nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    )
    assert hidden(ends_in_a_block) == ["a.weight"]
    assert hidden(Named("head", "fc", "v_head")) == ["fc.weight"]
    odd = Named("head")
    odd.membrane, odd.A_log = (nn.Parameter(torch.zeros(4, 4)) for _ in range(2))
    odd.table = nn.utils.parametrizations.weight_norm(nn.Embedding(4, 4))
    assert hidden(odd) == ["membrane"]
    tied = Named("decoder", "inner")
    tied.table = nn.Embedding(4, 4)
    tied.decoder.weight = tied.table.weight
    assert hidden(tied) == ["inner.weight"]


def test_a_head_that_cannot_be_told_is_named():
    model = Named("fc", "a", "b")
    with pytest.raises(ValueError, match="cannot tell the output head of this Named"):
        adamite.muon_groups(model)
    for head in ("a", "a.weight", model.a, model.a.weight, ["a"]):
        assert hidden(model, head=head) == ["fc.weight", "b.weight"]
    assert hidden(model, head=("a", model.b)) == ["fc.weight"]
    assert len(hidden(model, head=[])) == 3
    for head in ("c", nn.Linear(4, 4), torch.zeros(4, 4)):
        with pytest.raises(ValueError, match="neither a parameter of the model"):
            adamite.muon_groups(model, head=head)
    with pytest.raises(ValueError, match="Muon would train nothing"):
        adamite.muon_groups(Named("fc"))


@pytest.mark.parametrize("edit", [{"ns_steps": 2.5}, {"ns_coefficients": (1, 2)}, {"adjust_lr_fn": "other"}])
def test_a_bad_edit_of_its_own_settings_is_refused_before_any_write(edit):
    optimizer = train(adamite.Muon(parameters([(3, 4), (4, 3)])), 1)
    optimizer.param_groups[0].update(edit)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=next(iter(edit))):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_a_cycled_momentum_reaches_adamw_whatever_else_is_written_into_its_group():
    matrix, vector = parameters([(4, 4), (4,)])
    optimizer = adamite.Muon([{"params": [matrix]}, {"params": [vector], "use_muon": False}])
    assert optimizer.param_groups[1]["betas"] == (0.9, 0.999)
    for group in optimizer.param_groups:
        group.update(momentum=0.8, ns_steps=3)
    assert train(optimizer, 1).param_groups[1]["betas"] == (0.8, 0.999)
