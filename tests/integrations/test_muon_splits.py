"""`muon_groups` on the models of Transformers, timm and PEFT."""

import sys
from importlib import import_module
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from trainers import language_model

import adamite

SMALL = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
}


@pytest.fixture(scope="module")
def sweep():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2])
        return import_module("benchmarks.training.muon_splits")


@pytest.fixture(scope="module")
def timm(sweep):
    yield sweep.import_timm()
    # Other tests import parts of timm in their own way.
    for name in [name for name in sys.modules if name.partition(".")[0] == "timm"]:
        del sys.modules[name]


def build(name, **settings):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        return kind(kind.config_class(**settings))


def layouts(model, **arguments):
    """The layout of each of Muon's parameters, by name."""
    muon, _ = adamite.muon_groups(model, **arguments)
    return {name: {} for name in muon["param_names"]} | muon.get("layouts", {})


def left_to_adamw(model, **arguments):
    """The names of AdamW's parameters that are no vectors."""
    _, adamw = adamite.muon_groups(model, **arguments)
    return [name for name, x in zip(adamw["param_names"], adamw["params"]) if x.squeeze().dim() > 1]


@pytest.mark.parametrize("kind", ["tied", "untied", "classifier", "gpt2", "lora", "two heads"])
def test_muon_gets_the_blocks_of_a_transformer(kind):
    model, _ = language_model()
    if kind == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2))
    elif kind == "two heads":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.BertForPreTraining(transformers.BertConfig(**sizes))
    elif kind == "lora":
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "embed_tokens", "lm_head"])
        )
    elif kind != "tied":
        model.config.tie_word_embeddings = False
        model = (
            transformers.LlamaForCausalLM if kind == "untied" else transformers.LlamaForSequenceClassification
        )(model.config)
    in_blocks = [
        name for name, x in model.named_parameters() if x.dim() == 2 and (".0." in name or "pooler" in name)
    ]
    assert adamite.muon_groups(model)[0]["param_names"] == in_blocks != []


@pytest.mark.parametrize(
    ("name", "router", "layout"),
    [
        ("MixtralForCausalLM", "mlp.gate", {}),
        ("Qwen3MoeForCausalLM", "mlp.gate", {}),
        ("GptOssForCausalLM", "mlp.router", {"outputs": 2}),
        ("Llama4ForCausalLM", "feed_forward.router", {"outputs": 2}),
    ],
)
def test_muon_gets_stacked_experts_but_not_their_router(name, router, layout):
    model = build(name, **SMALL)
    left = [name for name in left_to_adamw(model) if not name.endswith("bias")]
    assert left == ["model.embed_tokens.weight", f"model.layers.0.{router}.weight", "lm_head.weight"]
    experts = f"model.layers.0.{router.partition('.')[0]}.experts"
    size = model.get_parameter(f"{experts}.gate_up_proj").shape[layout.get("outputs", 1)] // 2
    found = layouts(model, split={"gate_up_proj": 2})
    assert found[f"{experts}.gate_up_proj"] == layout | {"parts": [size, size]}
    assert found[f"{experts}.down_proj"] == layout


def test_dbrxs_experts_are_the_parts_of_a_matrix():
    ffn = {"ffn_hidden_size": 24, "moe_num_experts": 4, "hidden_size": 16}
    attention = {"rope_theta": 1e4, "clip_qkv": 8}
    model = build("DbrxForCausalLM", d_model=16, n_heads=2, n_layers=1, ffn_config=ffn, attn_config=attention)
    found = {name.rpartition("ffn.")[2]: x for name, x in layouts(model).items() if "ffn." in name}
    assert found == {f"experts.mlp.{name}": {"parts": [24] * 4} for name in ("w1", "v1", "w2")}


def test_gpt2s_layers_have_their_outputs_last():
    found = layouts(build("GPT2LMHeadModel", n_embd=16, n_layer=1, n_head=2), split={"c_attn": 3})
    assert [*found.values()] == [{"outputs": 1, "parts": [16] * 3}, *[{"outputs": 1}] * 3]


def test_whispers_first_convolution_reads_the_input():
    found = layouts(build("WhisperForConditionalGeneration"))
    assert {name: x for name, x in found.items() if "conv" in name} == {
        "model.encoder.conv2.weight": {"batched": False}
    }


def test_fsmts_output_projection_is_a_head():
    model = build("FSMTForConditionalGeneration", encoder_layers=1, decoder_layers=1)
    assert "model.decoder.output_projection.weight" in left_to_adamw(model)


@pytest.mark.parametrize("depth", [1, 2])
def test_only_the_last_layer_of_vitmaes_decoder_is_its_head(depth):
    model = build("ViTMAEForPreTraining", num_hidden_layers=1, decoder_num_hidden_layers=depth)
    left = [name for name in left_to_adamw(model) if name.startswith("decoder") and "pos" not in name]
    assert left == ["decoder.decoder_pred.weight"]


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("resnet50", ["conv1.weight", "fc.weight"]),
        (
            "deit_tiny_distilled_patch16_224",
            ["pos_embed", "patch_embed.proj.weight", "head.weight", "head_dist.weight"],
        ),
    ],
)
def test_timms_models_leave_only_their_ends_to_adamw(timm, name, left):
    with torch.device("meta"):
        assert left_to_adamw(timm.create_model(name)) == left


@pytest.mark.parametrize("head", ["head", "fc", "projection"])
def test_a_backbone_of_timm_is_split_under_a_users_head(timm, head):
    with torch.device("meta"):
        backbone = timm.create_model("resnet18", num_classes=0)
        model = nn.ModuleDict({"backbone": backbone, head: nn.Linear(512, 512)})
    assert left_to_adamw(model) == ["backbone.conv1.weight", f"{head}.weight"]
    assert left_to_adamw(backbone) == ["conv1.weight"]


def test_a_backbone_whose_get_classifier_fails_is_split(timm):
    with torch.device("meta"):
        model = nn.Sequential(timm.create_model("shvit_s1", num_classes=0), nn.Linear(320, 5))
    assert left_to_adamw(model)[-1] == "1.weight"


@pytest.mark.parametrize("is_tied", [False, True])
def test_trainable_tokens_stay_with_adamw(is_tied):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, tie_word_embeddings=is_tied))
    config = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1, 2, 3])
    assert all(".layers.0." in name for name in layouts(peft.get_peft_model(model, config)))


def adapters(model, split=None, **settings):
    """The layouts of the trained parameters that Muon gets, by the end of their names."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=6, **settings))
    return {
        name.removeprefix("base_model.model.").removeprefix("model.layers.0.").replace(".default", ""): x
        for name, x in layouts(model, split=split).items()
        if model.get_parameter(name).requires_grad
    }


@pytest.mark.parametrize("key", ["qkv_proj", "self_attn.qkv_proj.weight"])
def test_only_the_factor_of_lora_that_has_the_fused_outputs_is_cut(key):
    model = transformers.Phi3ForCausalLM(transformers.Phi3Config(**SMALL))
    assert adapters(model, {key: 3}, target_modules=["qkv_proj"], use_dora=True) == {
        "self_attn.qkv_proj.lora_A.weight": {},
        "self_attn.qkv_proj.lora_B.weight": {"parts": [16] * 3},
    }


def test_lora_on_stacked_experts_is_cut_by_the_name_of_their_parameter():
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**SMALL))
    targets = ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]
    found = adapters(model, {"gate_up_proj": 2}, target_modules=[], target_parameters=targets)
    assert found == {
        "mlp.experts.base_layer.lora_A.weight": {},
        "mlp.experts.base_layer.lora_B.weight": {"parts": [24, 24]},
        "mlp.experts.lora_A.weight": {},
        "mlp.experts.lora_B.weight": {},
    }


def test_lora_on_a_convolution_goes_where_the_convolution_goes():
    model = nn.Sequential(nn.Conv1d(3, 8, 3), nn.Conv1d(8, 8, 3), nn.Conv1d(8, 2, 1))
    assert adapters(model, target_modules=["0", "1", "2"]) == {
        f"1.lora_{factor}.weight": {"batched": False} for factor in "AB"
    }


def test_a_saved_copy_is_split_like_its_original():
    model = transformers.GptOssForCausalLM(transformers.GptOssConfig(**SMALL))
    saved = ["mlp", "embed_tokens", "lm_head"]
    found = adapters(model, {"gate_up_proj": 2}, target_modules=["q_proj"], modules_to_save=saved)
    assert {name: x for name, x in found.items() if "lora" not in name} == {
        "mlp.modules_to_save.experts.gate_up_proj": {"outputs": 2, "parts": [24, 24]},
        "mlp.modules_to_save.experts.down_proj": {"outputs": 2},
    }


def test_the_sweep_finds_nothing_suspicious_in_mixtral(sweep):
    outcome, share, remarks = sweep.examine(lambda: build("MixtralForCausalLM", num_hidden_layers=1))
    assert (outcome, remarks) == ("split", []) and share > 0.999
