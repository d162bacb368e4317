"""What the GPU benchmarks compare: parameter sets, and the optimizers that step them."""

import importlib
import importlib.util
from typing import NamedTuple

import torch

from benchmarks.common.models import MATRICES, SHAPES, Lookups, Workload, block, followed_by_ema, llama_1b
from benchmarks.common.packages import timms


class Contender(NamedTuple):
    """`rival` is timed in the same rounds. `clips_first` calls `clip_grad_norm_` before each step.

    `in_float32` steps float32 weights, whatever the dtype of the set. `averages_after` follows each step
    with torch's EMA update.
    """

    kind: str
    arguments: dict
    rival: str = "torch fused"
    clips_first: bool = False
    in_float32: bool = False
    averages_after: bool = False

    @property
    def is_installed(self):
        return importlib.util.find_spec(self.kind.partition(".")[0]) is not None

    def build(self, params, one_group_each=False, lr=1e-3):
        """Returns the function that steps."""
        module, _, name = self.kind.rpartition(".")
        groups = [{"params": [param], "lr": lr * 0.99**index} for index, param in enumerate(params)]
        kind = timms(name) if module == "timm" else getattr(importlib.import_module(module), name)
        optimizer = kind(groups if one_group_each else params, lr=lr, **self.arguments)
        getattr(optimizer, "train", list)()

        def clip_and_step():
            torch.nn.utils.clip_grad_norm_(params, 1.0)
            optimizer.step()

        if self.averages_after:
            return followed_by_ema(optimizer.step, params)
        return clip_and_step if self.clips_first else optimizer.step


TORCH_CLIPPED, CLIPPED = "clip_grad_norm_, torch fused", "Adamite max_grad_norm"
PLAIN = {
    "torch fused": Contender("torch.optim.AdamW", {"fused": True}),
    "torch default": Contender("torch.optim.AdamW", {}),
    "Adamite": Contender("adamite.AdamW", {}),
}
VARIED = {
    "Adamite fused=True": Contender("adamite.AdamW", {"fused": True}),
    TORCH_CLIPPED: Contender("torch.optim.AdamW", {"fused": True}, TORCH_CLIPPED, clips_first=True),
    CLIPPED: Contender("adamite.AdamW", {"max_grad_norm": 1.0}, TORCH_CLIPPED),
    "torch NAdam": Contender("torch.optim.NAdam", {}),
    "Adamite NAdam": Contender("adamite.NAdam", {}),
}
PRECISE = {
    "Adamite master_weights": Contender("adamite.AdamW", {"master_weights": True}),
    "Adamite, rounding to nearest": Contender("adamite.AdamW", {"stochastic_rounding": False}),
}
# Packed moments are compared with what they replace: torch's fused AdamW on float32 weights.
PACKED, PACKED_STOCHASTIC, TORCH_FLOAT32 = (
    "Adamite packed",
    "Adamite packed, stochastic",
    "torch fused, float32",
)
SMALL_STATE = {
    PACKED: Contender("adamite.AdamW", {"state_dtype": "packed"}),
    "Adamite offload_state": Contender("adamite.AdamW", {"offload_state": True}),
    "Adamite offload_state, packed": Contender(
        "adamite.AdamW", {"offload_state": True, "state_dtype": "packed"}
    ),
}
SMALL_AND_PRECISE = {
    TORCH_FLOAT32: Contender("torch.optim.AdamW", {"fused": True}, TORCH_FLOAT32, in_float32=True),
    "Adamite packed, master_weights": Contender(
        "adamite.AdamW", {"state_dtype": "packed", "master_weights": True}, TORCH_FLOAT32
    ),
    PACKED_STOCHASTIC: Contender("adamite.AdamW", {"state_dtype": "packed"}, TORCH_FLOAT32),
}
TORCH_AVERAGED = "torch fused, _foreach_lerp_"
AVERAGED = {
    TORCH_AVERAGED: Contender("torch.optim.AdamW", {"fused": True}, TORCH_AVERAGED, averages_after=True),
    "Adamite ema_decay": Contender("adamite.AdamW", {"ema_decay": 0.999}, TORCH_AVERAGED),
}
FURTHER = {
    "a rule of one's own": Contender("benchmarks.common.own_rule.AdamW", {}),
    **{f"Adamite {x}": Contender(f"adamite.{x}", {}) for x in ("Lion", "AdEMAMix", "AdamWScheduleFree")},
    **{
        f"Adamite {key}": Contender("adamite.AdamW", {key: 1})
        for key in ("cautious_weight_decay", "caution", "clipping_threshold", "track_norms")
    },
}
# The rest of torch.optim, each against its namesake's default.
NAMESAKES = {
    f"{label} {name}": Contender(f"{library}.{name}", arguments, f"torch {name}")
    for name, arguments in {"SGD": {"momentum": 0.9}, "RMSprop": {}, "Adafactor": {}}.items()
    for label, library in (("torch", "torch.optim"), ("Adamite", "adamite"))
}
MUON = {
    "torch Muon": Contender("torch.optim.Muon", {}, "torch Muon"),
    "Adamite Muon": Contender("adamite.Muon", {}, "torch Muon"),
}
OTHER_MUONS = {
    "timm Muon": Contender("timm.Muon", {"nesterov": True}, "torch Muon"),
    "Keller Jordan's Muon": Contender("muon.SingleDeviceMuon", {}, "torch Muon"),
}
MUON |= OTHER_MUONS
SPARSE = {
    "torch SparseAdam": Contender("torch.optim.SparseAdam", {}, "torch SparseAdam"),
    "Adamite SparseAdam": Contender("adamite.SparseAdam", {}, "torch SparseAdam"),
}
PEERS = {
    "bitsandbytes, 8-bit": Contender("bitsandbytes.optim.AdamW8bit", {}),
    "FlashOptim, 8-bit": Contender("flashoptim.FlashAdamW", {"master_weight_bits": None}),
    "optimi, Triton": Contender("optimi.AdamW", {"triton": True}),
}
CONTENDERS = PLAIN | VARIED | PRECISE | SMALL_STATE | SMALL_AND_PRECISE | AVERAGED | SPARSE | PEERS
CONTENDERS |= FURTHER | NAMESAKES | MUON
# `label: (contender, the model's dtype)`
FINE_TUNE = "fine-tune"
FINE_TUNES = {
    **{x: (x, torch.float32) for x in ("torch fused", "Adamite", PACKED, "bitsandbytes, 8-bit")},
    **{f"{x}, bfloat16": (x, torch.bfloat16) for x in ("torch fused", "Adamite", PACKED)},
}


class ParameterSet(NamedTuple):
    """Without shapes, an embedding table with sparse gradients."""

    shapes: list | None
    contenders: dict = PLAIN | VARIED | PEERS
    dtype: torch.dtype = torch.float32
    one_group_each: bool = False

    def workload(self, device, tiny=False):
        if self.shapes is None:
            return Lookups(100, 4, 10, device) if tiny else Lookups(device=device)
        shapes = [[min(size, 3) for size in shape] for shape in self.shapes[:2]] if tiny else self.shapes
        return Workload(shapes, self.dtype, device)


SETS = {
    "1B": ParameterSet(llama_1b(), PLAIN | VARIED | {PACKED: SMALL_STATE[PACKED]} | PEERS),
    "GPT-2": ParameterSet(
        SHAPES["gpt2"], PLAIN | VARIED | SMALL_STATE | AVERAGED | FURTHER | NAMESAKES | PEERS
    ),
    "ResNet-50": ParameterSet(SHAPES["resnet50"]),
    "LoRA": ParameterSet(SHAPES["lora"]),
    "1,000 vectors": ParameterSet(SHAPES["vectors"]),
    "MLP": ParameterSet(SHAPES["mlp"]),
    "GPT-2, 148 groups": ParameterSet(SHAPES["gpt2"], PLAIN | VARIED, one_group_each=True),
    "1B, bfloat16": ParameterSet(llama_1b(), PLAIN | PRECISE | SMALL_AND_PRECISE | PEERS, torch.bfloat16),
    "GPT-2, bfloat16": ParameterSet(
        SHAPES["gpt2"], PLAIN | PRECISE | SMALL_AND_PRECISE | FURTHER | PEERS, torch.bfloat16
    ),
    "GPT-2's hidden matrices": ParameterSet(block(768) * 12, MUON),
    "GPT-2's hidden matrices, bfloat16": ParameterSet(block(768) * 12, MUON, torch.bfloat16),
    "1B's hidden matrices, bfloat16": ParameterSet(
        [shape for shape in llama_1b()[1:] if len(shape) == 2], MUON, torch.bfloat16
    ),
    **{name: ParameterSet(MATRICES[name], MUON) for name in ("96 LoRA matrices", "64 experts of 128×64")},
    "sparse rows": ParameterSet(None, SPARSE),
}


def cases():
    """Each `(set, contender)` that can be run. Other libraries come last, in case time runs out."""
    found = [(name, x) for name, each in SETS.items() for x in each.contenders if CONTENDERS[x].is_installed]
    found += [(FINE_TUNE, label) for label, (x, _) in FINE_TUNES.items() if CONTENDERS[x].is_installed]
    return sorted(found, key=lambda case: case[1] in PEERS | OTHER_MUONS)
