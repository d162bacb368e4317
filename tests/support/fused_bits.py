"""Print a hash of what the fused CPU kernel computes for every class and format.

The output must be the same on every system, and on every processor that has a fused multiply-add. `.ci/arm`
compares two of them. `fingerprints.py` covers the other paths too, but only compares a machine with itself.
"""

import hashlib
import itertools
from functools import partial

import torch
from fingerprints import feed
from helpers import in_train_mode, paths_taken
from namesakes import CASES

import adamite

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
# The first is shared out among threads, and each ends in a part of a vector.
SHAPES = [(301, 211), (33,), (2, 3, 5)]
NAMES = ["Adam", "AdamW", "NAdam", "RAdam", "Lion", "AdEMAMix", "AdamWScheduleFree"]
CLASSES = {name: partial(getattr(adamite, name), weight_decay=0.1) for name in NAMES}
CLASSES |= {label: case.ours for label, case in CASES.items()}
FORMATS = [(F32, {}), (BF16, {})]
# The formats are the same code in every class, so one class tries the rest.
ADAMW_FORMATS = [
    (torch.float64, {}),
    (F16, {}),
    (F16, {"master_weights": True}),
    (BF16, {"master_weights": True, "ema_decay": 0.9}),
    (BF16, {"stochastic_rounding": False}),
    (BF16, {"state_dtype": "packed"}),
    (F32, {"state_dtype": "packed"}),
    (F32, {"state_dtype": BF16, "amsgrad": True, "maximize": True}),
    (F32, {"max_grad_norm": 0.5, "skip_nonfinite": True}),
    (F32, {"caution": True, "clipping_threshold": 0.5}),
]


def draw(shape, dtype, generator):
    """Draw integers and scale them exactly, because `torch.randn` gives other bits on another processor."""
    return (torch.randint(-(2**23), 2**23, shape, generator=generator) * 2.0**-23).to(dtype)


def fingerprint(build, dtype, options):
    generator = torch.Generator().manual_seed(0)
    params = [draw(shape, dtype, generator).requires_grad_() for shape in SHAPES]
    optimizer = in_train_mode(build(params, **options))
    for _ in range(7):  # RAdam begins to rectify at the sixth step.
        for param in params:
            param.grad = draw(param.shape, dtype, generator)
        optimizer.step()
    assert paths_taken(optimizer) == {"fused"}, adamite.explain(optimizer)
    feed(digest := hashlib.sha256(), [params, optimizer.state_dict()["state"]])
    return digest.hexdigest()[:16]


if __name__ == "__main__":
    torch.set_num_threads(2)
    for name, (dtype, options) in [
        *itertools.product(CLASSES, FORMATS),
        *itertools.product(["AdamW"], ADAMW_FORMATS),
    ]:
        print(fingerprint(CLASSES[name], dtype, options), name, dtype, options, flush=True)
