"""Record this version's checkpoints in tests/recordings/adamite. Run it once, when the version is raised."""

import copy

import torch
from helpers import RECORDINGS, ROWS, give_gradients, parameters, params_of, train, train_rows

import adamite
from adamite.compat.caffe2 import AdamOptimizer
from adamite.compat.timm import Nadam

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16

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
}
# A pickle also keeps what a state dict leaves to the live optimizer.
PICKLED = SAVED | {
    "safeguards": (adamite.AdamW, F32, {"max_grad_norm": 0.5, "skip_nonfinite": True}),
    "tensor_lr": (adamite.AdamW, F32, {"lr": torch.tensor(0.01), "capturable": True}),
    "foreach": (adamite.RAdam, BF16, {"foreach": True}),
    "offload_state": (adamite.AdamW, F32, {"offload_state": True}),
    "timm": (Nadam, F32, {"schedule_decay": 0.1}),
}


def recorded(kind, dtype, settings):
    is_sparse = kind is adamite.SparseAdam or bool(settings.keys() & {"sparse", "use_smart_decay"})
    advance, params = train_rows if is_sparse else train, parameters([(ROWS, 3), (ROWS,)], dtype)
    optimizer = kind(params, **{"alpha" if kind is AdamOptimizer else "lr": 0.05} | settings)
    if optimizer.skip_nonfinite:
        give_gradients(params, 0, torch.nan)
        optimizer.step()
    saved = copy.deepcopy(advance(optimizer, 3))
    case = {"class": kind.__name__, "sparse": is_sparse, "params": [x.detach().clone() for x in params]}
    case["state_dict"] = copy.deepcopy(optimizer.state_dict())
    pickled = {"optimizer": saved, "grad_norm": saved.grad_norm, "skipped_steps": saved.skipped_steps}
    case["next_params"] = [param.detach() for param in params_of(advance(optimizer, 1, 3))]
    return case, case | pickled | {"next_grad_norm": optimizer.grad_norm}


if __name__ == "__main__":
    for suffix, cases, which in (("pt", SAVED, 0), ("pickled.pt", PICKLED, 1)):
        # Mode "x" refuses to replace the file of a released version.
        with (RECORDINGS / "adamite" / f"{adamite.__version__}.{suffix}").open("xb") as file:
            torch.save({name: recorded(*case)[which] for name, case in cases.items()}, file)
