"""Record this version's checkpoints in tests/recordings/adamite. Run it once, when the version is raised."""

import copy

import torch
from helpers import RECORDINGS, ROWS, give_gradients, in_train_mode, parameters, params_of, train, train_rows

import adamite
from adamite.compat.caffe2 import AdamOptimizer
from adamite.compat.timm import Nadam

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
}
# A pickle also keeps what a state dict leaves to the live optimizer.
PICKLED = SAVED | {
    "safeguards": (adamite.AdamW, F32, {"max_grad_norm": 0.5, "skip_nonfinite": True}),
    "tensor_lr": (adamite.AdamW, F32, {"lr": torch.tensor(0.01), "capturable": True}),
    "foreach": (adamite.RAdam, BF16, {"foreach": True}),
    "offload_state": (adamite.AdamW, F32, {"offload_state": True}),
    "timm": (Nadam, F32, {"schedule_decay": 0.1}),
}


def recorded(name, kind, dtype, settings):
    is_sparse = kind is adamite.SparseAdam or bool(settings.keys() & {"sparse", "use_smart_decay"})
    advance, params = train_rows if is_sparse else train, parameters([(ROWS, 3), (ROWS,)], dtype)
    groups = (
        [{"params": params[:1]}, {"params": params[1:], "use_muon": False}]
        if kind is adamite.Muon
        else params
    )
    optimizer = in_train_mode(kind(groups, **{"alpha" if kind is AdamOptimizer else "lr": 0.05} | settings))
    if optimizer.skip_nonfinite:
        give_gradients(params, 0, torch.nan)
        optimizer.step()
    advance(optimizer, 3)
    if name.endswith("_eval"):
        optimizer.eval()
    saved = copy.deepcopy(optimizer)
    case = {"class": kind.__name__, "sparse": is_sparse, "params": [x.detach().clone() for x in params]}
    case["state_dict"] = copy.deepcopy(optimizer.state_dict())
    pickled = {"optimizer": saved, "grad_norm": saved.grad_norm, "skipped_steps": saved.skipped_steps}
    case["next_params"] = [param.detach() for param in params_of(advance(in_train_mode(optimizer), 1, 3))]
    return case, case | pickled | {"next_grad_norm": optimizer.grad_norm}


if __name__ == "__main__":
    for suffix, cases, which in (("pt", SAVED, 0), ("pickled.pt", PICKLED, 1)):
        # Mode "x" refuses to replace the file of a released version.
        with (RECORDINGS / "adamite" / f"{adamite.__version__}.{suffix}").open("xb") as file:
            torch.save({name: recorded(name, *case)[which] for name, case in cases.items()}, file)
