"""Print a hash of what every class computes and saves, on every path and with every option.

A change that should alter no result must leave the output as it is:

    python tests/support/fingerprints.py > before.txt
    python tests/support/fingerprints.py | diff before.txt -

The hashes depend on the processor and on torch's release, so none is kept in the repository. An argument
selects the cases whose label contains it. Without a GPU, the Triton kernel runs on the mock.
"""

import hashlib
import itertools
import os
import pickle
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import helpers
import rules
from gpus import StandIn
from mock_gpu.in_process import Compiled

import adamite
from adamite.compat import caffe2, timm

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
SHAPES = [(helpers.ROWS, 90), (helpers.ROWS, 3), (helpers.ROWS, 3), (helpers.ROWS, 5)]
BUILT_IN = ["Adam", "AdamW", "NAdam", "RAdam", "Lion", "AdEMAMix", "AdamWScheduleFree", "Muon"]
CLASSES = {name: getattr(adamite, name) for name in BUILT_IN}
CLASSES |= {f"own {x.__name__}": x for x in (rules.AdamW, rules.InPlace, rules.Sums, rules.Factored)}
PATHS = {
    "default": {},
    "foreach": {"foreach": True},
    "single": {"foreach": False},
    "capturable": {"foreach": True, "capturable": True},
}
# Triton takes about a second to compile a variant, so only AdamW tries every option on these paths.
GPU_PATHS = {"triton": {}, "triton fused": {"fused": True}}
FORMATS = [
    (F32, {}),
    (torch.float64, {}),
    (torch.complex64, {}),
    (BF16, {}),
    (F16, {"master_weights": True}),
    (BF16, {"master_weights": True, "ema_decay": 0.9}),
    (BF16, {"stochastic_rounding": False}),
    (BF16, {"state_dtype": "packed"}),
]
OPTIONS = [
    (F32, {"state_dtype": "packed", "ema_decay": 0.9}),
    (F32, {"state_dtype": BF16, "maximize": True}),
    (F32, {"max_grad_norm": 0.5, "track_norms": True}),
    (F32, {"skip_nonfinite": True, "ema_decay": 0.9}),
    (F32, {"lr": torch.tensor(0.01)}),
    (F32, {"amsgrad": True}),
    (F32, {"caution": True, "clipping_threshold": 0.5}),
    (F32, {"cautious_weight_decay": True, "corrected_weight_decay": True}),
    (F32, {"sparse": "lazy", "ema_decay": 0.9, "track_norms": True}),
    (BF16, {"sparse": "rowwise"}),
    (F32, {"offload_state": True}),
]
CAFFE2 = [
    {},
    {"sparse_dedup_aggregator": "mean", "enableRAdam": True},
    {"use_lr_adaption": True, "legacy_quirks": False},
    {"use_smart_decay": True, "sparse_dedup_aggregator": "sum"},
    {"rowWise": True},
]


def feed(digest, value):
    if isinstance(value, torch.Tensor):
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        digest.update(f"{value.dtype} {value.shape} {value.device}".encode() + data)
    elif isinstance(value, dict):
        feed(digest, [*value.items()])
    elif isinstance(value, list | tuple):
        for item in value:
            feed(digest, item)
    else:
        digest.update(repr(value).encode())


def train(optimizer, steps, is_sparse):
    """One step lacks a gradient, and in one that can be skipped a gradient is not finite."""
    params = helpers.params_of(helpers.in_train_mode(optimizer))
    for step in steps:
        helpers.give_gradients(params, step)
        for param in params if is_sparse else ():
            param.grad = helpers.row_gradient(param, [step, 3, 7, 3], step)
        if step == 2:
            params[1].grad = None
        if step == 3 and optimizer.skip_nonfinite:
            params[0].grad[0, 0] = torch.nan
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9


def run_class(kind, dtype, options, device="cpu", is_sparse=False):
    def build(params):
        own = {key: x.clone() if isinstance(x, torch.Tensor) else x for key, x in options.items()}
        return kind([{"params": params[:3]}, {"params": params[3:], "lr": 0.02}], **own)

    is_sparse = is_sparse or "sparse" in options
    params = helpers.parameters(SHAPES, dtype, device)
    train(first := build(params), range(4), is_sparse)
    yield adamite.explain(first), first.grad_norm, first.skipped_steps
    second = build(params)
    second.load_state_dict(helpers.through_a_file(first.state_dict()))
    train(second, range(4, 6), is_sparse)
    train(third := pickle.loads(pickle.dumps(second)), range(6, 8), is_sparse)
    yield third.state_dict(), helpers.params_of(third), [*third.master_parameters()]
    if "track_norms" in options:
        yield adamite.statistics(third)
    if "ema_decay" in options:
        yield helpers.averages_of(third)
    if isinstance(third, torch.optim.Adam):
        yield adamite.torch_state_dict(third)


def run_function(name, dtype, options):
    params = [param.detach() for param in helpers.parameters(SHAPES, dtype)]
    lists = [[torch.zeros_like(param) for param in params] for _ in range(2 + ("adam" in name[:4]))]
    lists += [[torch.ones(()) for _ in params]] if name == "nadam" else []
    lists.append([torch.zeros(()) for _ in params])
    settings = {"beta1": 0.9, "beta2": 0.99, "lr": 0.01, "weight_decay": 0.1, "eps": 1e-8, "maximize": False}
    settings |= {"nadam": {"momentum_decay": 0.004}, "radam": {}}.get(name, {"amsgrad": True})
    for step in range(7):
        grads = [helpers.draw(param.shape, dtype, step) for param in params]
        getattr(adamite.functional, name)(params, grads, *lists, **settings, **options)
    yield params, lists


def cases():
    for (name, kind), (path, choice) in itertools.product(CLASSES.items(), PATHS.items()):
        for dtype, options in FORMATS + OPTIONS:
            yield f"{name}, {path}, {dtype}, {options}", partial(run_class, kind, dtype, choice | options)
    yield "timm", partial(run_class, timm.Nadam, F32, {})
    yield "SparseAdam", partial(run_class, adamite.SparseAdam, F32, {}, is_sparse=True)
    for options, is_sparse in itertools.product(CAFFE2, (False, True)):
        run = partial(run_class, caffe2.AdamOptimizer, F32, options, is_sparse=is_sparse)
        yield f"Caffe2, {options}, sparse={is_sparse}", run
    for name, path, dtype in itertools.product(["adam", "adamw", "nadam", "radam"], PATHS, (F32, BF16)):
        yield f"functional.{name}, {path}, {dtype}", partial(run_function, name, dtype, PATHS[path])

    with pytest.MonkeyPatch.context() as monkeypatch, tempfile.TemporaryDirectory() as folder:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if device == "cpu":
            Compiled(Path(folder)).swap_in(monkeypatch)
            (stand_in := StandIn(monkeypatch)).allow_offloading()
        for (name, kind), (path, choice) in itertools.product(CLASSES.items(), GPU_PATHS.items()):
            for dtype, options in FORMATS + OPTIONS if name == "AdamW" else FORMATS[:1]:
                run = partial(run_class, kind, dtype, choice | options, device)
                yield f"{name}, {path}, {dtype}, {options}", run
        if device == "cpu":
            stand_in.release_offloaded_state()


def main(selection=""):
    warnings.simplefilter("ignore")
    for label, run in cases():
        if selection in label:
            digest = hashlib.sha256()
            try:
                feed(digest, [*run()])
                print(digest.hexdigest()[:16], label, flush=True)
            except (RuntimeError, TypeError, ValueError) as error:
                print(type(error).__name__.ljust(16), label, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
