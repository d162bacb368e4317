"""Record this version's checkpoints in tests/recordings/adamite. Run it once, when the version is raised."""

import copy

import torch
from helpers import RECORDINGS, ROWS, give_gradients, in_train_mode, parameters, params_of, train, train_rows

import adamite
from adamite.compat.caffe2 import AdamOptimizer
from adamite.compat.timm import Nadam
from adamite.compat.transformers import Adafactor as TransformersAdafactor

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
DECAYS = {"cautious_weight_decay": True, "corrected_weight_decay": True}

# `name: (class, dtype, settings)`
SAVED = {
    "plain": (adamite.NAdam, F32, {}),
    "remainder": (adamite.AdamW, BF16, {"master_weights": True, "amsgrad": True}),
    "copy": (adamite.RAdam, F16, {"master_weights": True}),
    "stochastic": (adamite.AdamW, BF16, {"stochastic_rounding": True}),
    "state_dtype": (adamite.Adam, F32, {"state_dtype": BF16}),
    "packed": (adamite.AdamW, F32, {"state_dtype": "packed"}),
    "packed_master": (adamite.NAdam, BF16, {"state_dtype": "packed", "master_weights": True}),
    "packed_stochastic": (adamite.AdamW, BF16, {"state_dtype": "packed", "stochastic_rounding": True}),
    "packed_lazy": (adamite.Adam, F32, {"state_dtype": "packed", "sparse": "lazy"}),
    "ema": (adamite.AdamW, F32, {"ema_decay": 0.9}),
    "ema_master": (adamite.AdamW, BF16, {"ema_decay": 0.9, "master_weights": True}),
    "rowwise": (adamite.AdamW, F32, {"sparse": "rowwise"}),
    "SparseAdam": (adamite.SparseAdam, F32, {}),
    "smart_decay": (AdamOptimizer, F32, {"use_smart_decay": True, "policy": "exp", "gamma": 0.9}),
    "adaption": (AdamOptimizer, F32, {"use_lr_adaption": True}),
    "float16": (adamite.AdamW, F16, {}),
    "nearest": (adamite.AdamW, BF16, {"stochastic_rounding": False}),
    "modified": (adamite.AdamW, F32, {"caution": True, "clipping_threshold": 0.5, **DECAYS}),
    "track_norms": (adamite.AdamW, F32, {"track_norms": True}),
    "Lion": (adamite.Lion, BF16, {"master_weights": True}),
    "AdEMAMix": (adamite.AdEMAMix, F32, {"t_alpha": 10, "t_beta3": 10}),
    "AdEMAMix_packed": (adamite.AdEMAMix, BF16, {"state_dtype": "packed"}),
    "schedule_free": (adamite.AdamWScheduleFree, F32, {"warmup_steps": 5}),
    "schedule_free_eval": (adamite.AdamWScheduleFree, BF16, {"master_weights": True}),
    "schedule_free_bfloat16": (adamite.AdamWScheduleFree, BF16, {}),
    "schedule_free_float16_eval": (adamite.AdamWScheduleFree, F16, {}),
    # Without matrix products, whose rounding depends on the processor.
    "Muon": (adamite.Muon, F32, {"ns_steps": 0, "ema_decay": 0.9}),
    "Muon_shapes": (adamite.Muon, F32, {"ns_steps": 0}),
    "Muon_shapes_master": (adamite.Muon, BF16, {"ns_steps": 0, "master_weights": True}),
    "SGD": (adamite.SGD, F32, {}),
    "SGD_momentum": (adamite.SGD, F32, {"momentum": 0.9, "dampening": 0.1}),
    "SGD_bfloat16": (adamite.SGD, BF16, {"momentum": 0.9, "nesterov": True}),
    "SGD_sparse": (adamite.SGD, F32, {"momentum": 0.9}),
    "RMSprop": (adamite.RMSprop, F32, {"momentum": 0.9}),
    "RMSprop_centered": (adamite.RMSprop, BF16, {"centered": True}),
    "Adagrad": (adamite.Adagrad, BF16, {"lr_decay": 0.1}),
    "Adagrad_sparse": (adamite.Adagrad, F32, {}),
    "Adamax": (adamite.Adamax, BF16, {}),
    "Adadelta": (adamite.Adadelta, BF16, {}),
    "ASGD": (adamite.ASGD, BF16, {"t0": 1}),
    "Rprop": (adamite.Rprop, F32, {}),
    "Adafactor": (adamite.Adafactor, F32, {}),
    "Adafactor_bfloat16": (adamite.Adafactor, BF16, {}),
    "transformers_Adafactor": (TransformersAdafactor, F32, {"lr": None}),
    "transformers_Adafactor_bfloat16": (TransformersAdafactor, BF16, {"relative_step": False, "beta1": 0.9}),
}
# A pickle also keeps what a state dict leaves to the live optimizer.
PICKLED = SAVED | {
    "safeguards": (adamite.AdamW, F32, {"max_grad_norm": 0.5, "skip_nonfinite": True}),
    "tensor_lr": (adamite.AdamW, F32, {"lr": torch.tensor(0.01), "capturable": True}),
    "foreach": (adamite.RAdam, BF16, {"foreach": True}),
    "offload_state": (adamite.AdamW, F32, {"offload_state": True}),
    "timm": (Nadam, F32, {"schedule_decay": 0.1}),
}


MUON_SHAPES = {
    "experts": (2, 4, 3),
    "conv1d": (4, 3, 2),
    "conv2d": (4, 2, 3, 3),
    "c_fc": (3, 8),
    "qkv": (6, 4),
}
MUON_LAYOUTS = {"conv1d": {"batched": False}, "c_fc": {"outputs": 1}, "qkv": {"parts": [4, 1, 1]}}


def muon_groups_of(params):
    """The last parameter is AdamW's. The cases with all of `MUON_SHAPES` have names and layouts too."""
    if len(params) == 2:
        return [{"params": params[:1]}, {"params": params[1:], "use_muon": False}]
    *matrices, bias = zip([*MUON_SHAPES, "bias"], params)
    return [
        {"params": matrices, "use_muon": True, "layouts": MUON_LAYOUTS},
        {"params": [bias], "use_muon": False},
    ]


def as_recorded(optimizer):
    """The recordings of Muon have the rounding of the path that takes one matrix at a time."""
    if isinstance(optimizer, adamite.Muon):
        optimizer.param_groups[0]["foreach"] = False
    return in_train_mode(optimizer)


def recorded(name, kind, dtype, settings):
    is_sparse = "sparse" in name.lower() or bool(settings.keys() & {"sparse", "use_smart_decay"})
    shapes = [*MUON_SHAPES.values()] if name.startswith("Muon_shapes") else [(ROWS, 3)]
    advance, params = train_rows if is_sparse else train, parameters([*shapes, (ROWS,)], dtype)
    groups = muon_groups_of(params) if kind is adamite.Muon else params
    optimizer = in_train_mode(kind(groups, **{"alpha" if kind is AdamOptimizer else "lr": 0.05} | settings))
    if optimizer.skip_nonfinite:
        give_gradients(params, 0, torch.nan)
        optimizer.step()
    advance(optimizer, 3)
    if name.endswith("_eval"):
        optimizer.eval()
    saved = copy.deepcopy(optimizer)
    class_name = "TransformersAdafactor" if kind is TransformersAdafactor else kind.__name__
    case = {"class": class_name, "sparse": is_sparse, "params": [x.detach().clone() for x in params]}
    case["state_dict"] = copy.deepcopy(optimizer.state_dict())
    pickled = {"optimizer": saved, "grad_norm": saved.grad_norm, "skipped_steps": saved.skipped_steps}
    case["next_params"] = [param.detach() for param in params_of(advance(as_recorded(optimizer), 1, 3))]
    return case, case | pickled | {"next_grad_norm": optimizer.grad_norm}


if __name__ == "__main__":
    for suffix, cases, which in (("pt", SAVED, 0), ("pickled.pt", PICKLED, 1)):
        # Mode "x" refuses to replace the file of a released version.
        with (RECORDINGS / "adamite" / f"{adamite.__version__}.{suffix}").open("xb") as file:
            torch.save({name: recorded(name, *case)[which] for name, case in cases.items()}, file)
