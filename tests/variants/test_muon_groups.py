"""The split of a model between Muon and AdamW, on models that are built from torch's modules."""

import cProfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from helpers import tied_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import adamite


def network():
    return nn.Sequential(
        nn.Embedding(9, 4), nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 5), nn.Linear(5, 9)
    )


def module(**attributes):
    """A module with these attributes. A tuple becomes a parameter of that shape."""
    made = nn.Module()
    for name, value in attributes.items():
        setattr(made, name, nn.Parameter(torch.zeros(value)) if isinstance(value, tuple) else value)
    return made


def layouts(model, **arguments):
    """The layout of each of Muon's parameters, by name."""
    stated = adamite.muon_groups(model, **arguments)[0].get("layouts", {})
    assert all(stated.values())
    return {name: {} for name in hidden(model, **arguments)} | stated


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


def test_the_groups_have_no_needless_key_and_adamws_ends_in_use_muon():
    muon, adamw = adamite.muon_groups(network(), adamw={"use_muon": True, "lr": 0.1}, split={})
    assert [*muon] == ["params", "param_names", "use_muon"]
    assert [*adamw.items()][-1] == ("use_muon", False) and adamw["lr"] == 0.1


def test_a_further_head_is_found_by_its_name_or_its_size():
    model = module(
        inner=nn.Linear(8, 8),
        auxiliary=module(inner=nn.Linear(8, 8), last=nn.Linear(8, 10)),
        head=nn.Linear(8, 10),
        head_dist=nn.Linear(8, 8),
        boxes=nn.Linear(8, 4),
    )
    assert hidden(model) == ["inner.weight", "auxiliary.inner.weight"]


def test_each_of_a_list_of_heads_keeps_its_last_layer_from_muon():
    def branch():
        return nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1))

    model = module(stem=nn.Conv2d(3, 8, 3), heads=nn.ModuleList([branch(), branch()]))
    assert hidden(model) == ["heads.0.0.weight", "heads.1.0.weight"]


def test_the_heads_of_attention_are_hidden():
    attention = module(heads=nn.ModuleList([nn.Linear(8, 4), nn.Linear(8, 4)]))
    assert len(hidden(module(attn=attention, lm_head=nn.Linear(8, 9)))) == 2


def test_a_layer_called_base_layer_does_not_make_its_model_an_adapter():
    assert hidden(Named("base_layer", "head")) == ["base_layer.weight"]


def test_hidden_convolutions_go_to_muon():
    model = nn.Sequential(
        nn.Conv1d(80, 8, 3),
        nn.Conv1d(8, 8, 3, groups=8),
        nn.Conv1d(8, 6, 3),
        nn.ConvTranspose1d(6, 4, 3),
        nn.Conv2d(4, 8, 3, groups=2),
        nn.ConvTranspose2d(8, 6, 2),
        nn.Conv3d(6, 6, 1),
        nn.ConvTranspose2d(6, 3, 2),
    )
    assert layouts(model) == {
        "2.weight": {"batched": False},
        "3.weight": {"batched": False, "outputs": 1},
        "4.weight": {},
        "5.weight": {"outputs": 1},
        "6.weight": {},
    }


def test_each_input_has_its_convolution_and_an_embedding_is_an_input():
    towers = {name: nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)) for name in ("left", "right")}
    assert hidden(module(**towers), head=[]) == ["left.1.weight", "right.1.weight"]
    assert hidden(nn.Sequential(nn.Embedding(9, 8), nn.Conv1d(8, 8, 3), nn.Linear(8, 2))) == ["1.weight"]


def test_weight_norm_gives_muon_the_direction_alone():
    normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 6, 3))
    model = nn.Sequential(nn.Conv1d(1, 8, 3), normed, nn.Linear(6, 2))
    assert layouts(model) == {"1.parametrizations.weight.original1": {"batched": False}}


def test_tables_and_scales_stay_with_adamw():
    odd = {
        "cls_token": (1, 2, 8),
        "latents": (4, 8),
        "codebook": (9, 8),
        "gain": (8, 1, 1),
        "cube": (3, 4, 5),
    }
    model = module(**odd, norm=nn.LayerNorm((4, 8)), inner=nn.Linear(8, 8))
    assert hidden(model, head=[]) == ["inner.weight"]


@pytest.mark.parametrize("router", ["router", "gate", "chooser"])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_experts_go_to_muon_and_their_router_does_not(router, is_stacked):
    listed = nn.ModuleList(module(gate=nn.Linear(8, 6), down=nn.Linear(6, 8)) for _ in range(3))
    experts = module(gate=(3, 6, 8), down=(3, 8, 6), down_bias=(3, 8)) if is_stacked else listed
    model = module(**{router: nn.Linear(8, 3)}, experts=experts)
    assert layouts(model, head=[]) == {
        name: {} for name, _ in experts.named_parameters("experts") if "bias" not in name
    }


@pytest.mark.parametrize("sign", [{"hidden_size": 8}, {"is_transposed": True}, {"router": nn.Linear(8, 3)}])
def test_experts_that_are_stored_as_inputs_by_outputs_are_recognized(sign):
    model = module(num_experts=3, w1=(3, 8, 8), w2=(3, 4, 8), **sign)
    assert layouts(model, head=[], split={"w1": 2}) == {
        "w1": {"outputs": 2, "parts": [4, 4]},
        "w2": {"outputs": 2},
    }


def test_experts_that_are_stacked_in_a_matrix_are_its_parts():
    model = module(num_experts=3, ffn_size=4, w1=(12, 8), router=(3, 8))
    assert layouts(model, head=[]) == {"w1": {"parts": [4, 4, 4]}}
    assert layouts(model, head=[], split={"w1": 1}) == {"w1": {}}


def fused():
    attention = module(qkv=nn.Linear(4, 12), qkv_out=nn.Linear(12, 4))
    return module(attn=attention, head=nn.Linear(4, 2))


@pytest.mark.parametrize("key", ["qkv", "attn.qkv", "qkv.weight", "attn.qkv.weight"])
@pytest.mark.parametrize("wrap", [None, "checkpoint", "compile"])
def test_a_key_matches_whole_components_through_wrappers(key, wrap):
    model = fused()
    if wrap == "checkpoint":
        model.attn = checkpoint_wrapper(model.attn)
    elif wrap == "compile":
        model.attn = torch.compile(model.attn, backend="eager")
        model = torch.compile(model, backend="eager")
    assert [*layouts(model, split={key: 3}).values()] == [{"parts": [4, 4, 4]}, {}]


@pytest.mark.parametrize(
    "value",
    [np.int64(3), 3.0, torch.tensor(3), (4, 4, 4), np.full(3, 4), torch.Size([4] * 3), [np.int8(4)] * 3],
)
def test_the_parts_are_pythons_ints(value):
    parts = layouts(fused(), split={"qkv": value, "attn.qkv": 3})["attn.qkv.weight"]["parts"]
    assert parts == [4, 4, 4] and {*map(type, parts)} == {int}


def test_only_the_second_factor_of_a_users_lora_is_cut():
    model = module(qkv=module(weight=(12, 4), lora_A=(3, 4), lora_B=(12, 3)))
    cut = {"parts": [8, 2, 2]}
    assert [*layouts(model, head=[], split={"qkv": [8, 2, 2]}).values()] == [cut, {}, cut]


@pytest.mark.parametrize(
    ("split", "error", "words"),
    [
        ({"qk": 3}, ValueError, "'qk'. matches no parameter"),
        ({"": 3}, ValueError, "matches no parameter"),
        ({"head": 2}, ValueError, "'head'. matches no parameter of Muon's"),
        ({"qkv.bias": 3}, ValueError, "matches no parameter"),
        ({"qkv": 5}, ValueError, "'qkv'. is 5, which does not divide the 12 outputs of 'attn.qkv.weight'"),
        ({"qkv": [4, 4]}, ValueError, "'qkv'. adds up to 8, but 'attn.qkv.weight' has 12"),
        ({"qkv": 3, "attn": 2}, ValueError, "'qkv'. and split.'attn'. disagree about 'attn.qkv.weight'"),
        *(({"qkv": x}, ValueError, "'qkv'.*positive whole") for x in (0, -3, 1.5, np.nan, [], [12, 0])),
        *(({"qkv": x}, TypeError, "'qkv'.*number of parts") for x in ("3", True, None, {4, 8}, [[12]])),
        ({3: 3}, TypeError, "keys of split"),
        (["qkv"], TypeError, "split must be a dict"),
    ],
)
def test_a_bad_split_is_refused(split, error, words):
    with pytest.raises(error, match=words):
        adamite.muon_groups(fused(), split=split)


def test_the_work_is_linear_in_the_number_of_modules():
    def calls(count):
        with torch.device("meta"):
            experts = nn.ModuleList(module(up=nn.Linear(4, 8), down=nn.Linear(8, 4)) for _ in range(count))
            model = module(gate=nn.Linear(4, count), experts=experts, head=nn.Linear(4, 2))
        with cProfile.Profile() as profile:
            adamite.muon_groups(model, split={"up": 2})
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(400) < 4.2 * calls(100)


@pytest.mark.parametrize("router", [{"router": nn.Linear(8, 3)}, {"w_gate": (8, 3), "w_noise": (8, 3)}])
def test_a_router_shows_that_the_tensors_beside_it_are_experts(router):
    mixture = module(**router, c_fc=(3, 8, 20), b1=(3, 20), c_proj=(3, 20, 8))
    assert layouts(module(mlp=mixture), head=[]) == {f"mlp.{x}": {"outputs": 2} for x in ("c_fc", "c_proj")}


def test_an_inputs_convolution_that_is_called_head_is_not_taken_for_the_head():
    model = module(head=nn.Conv2d(3, 8, 3), body=nn.Conv2d(8, 8, 3), tail=nn.Conv2d(8, 3, 3))
    with pytest.raises(ValueError, match="cannot tell the output head"):
        adamite.muon_groups(model)
    assert hidden(model, head="tail") == ["body.weight"]
