"""Record the checkpoints of the installed bitsandbytes: `python record_bitsandbytes.py FOLDER`."""

import copy
import sys
from pathlib import Path

import bitsandbytes as bnb
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The first is quantized, with a last block that is not full. The second is too small for that.
SHAPES = [(30, 23), (7,)]
SETTINGS = {"lr": 0.01, "weight_decay": 0.1, "min_8bit_size": 256}
ADAMS = ["Adam8bit", "AdamW8bit", "PagedAdamW8bit", "Adam32bit", "AdamW32bit", "PagedAdamW32bit"]
OTHERS = ["Lion8bit", "AdEMAMix8bit", "LAMB8bit"]


def moment(state, number):
    stored = state[f"state{number}"]
    if stored.dtype != torch.uint8:
        return stored
    scales, code = state[f"absmax{number}"], state[f"qmap{number}"]
    return bnb.functional.dequantize_blockwise(stored, absmax=scales, code=code, blocksize=256)


def record(name, dtype=torch.float32, shapes=SHAPES, layout=lambda tensor: tensor):
    torch.manual_seed(0)
    params = [layout(torch.randn(shape, device=DEVICE, dtype=dtype)).requires_grad_() for shape in shapes]
    optimizer = getattr(bnb.optim, name)(params, **SETTINGS)
    sizes = [(2 * torch.randn_like(param)).exp() for param in params]

    def step():
        for param, size in zip(params, sizes):
            param.grad = size * torch.randn_like(param)
        optimizer.step()
        return [param.detach().clone() for param in params]

    for _ in range(5):
        weights = step()
    case = {"params": weights, "state_dict": optimizer.state_dict()}
    if name in ADAMS:
        case["moments"] = [[moment(optimizer.state[param], number) for number in (1, 2)] for param in params]
    case = copy.deepcopy(case)
    return case | {"params_after": step(), "grads": [param.grad for param in params]}


if __name__ == "__main__":
    cases = {name: record(name) for name in ADAMS + OTHERS}
    cases["AdamW8bit, bfloat16"] = record("AdamW8bit", torch.bfloat16)
    for name in ("AdamW8bit", "AdamW32bit"):
        cases[f"{name}, channels_last"] = record(
            name, shapes=[(5, 8, 3, 3)], layout=lambda tensor: tensor.to(memory_format=torch.channels_last)
        )
    torch.save(cases, Path(sys.argv[1]) / f"{bnb.__version__}-{DEVICE}.pt")
