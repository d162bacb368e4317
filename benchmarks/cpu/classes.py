"""SGD, RMSprop and the rest of torch.optim, and Transformers' Adafactor, against their namesakes.

large      GPT-2's and ResNet-50's shapes, against the namesake's fastest path
small      LoRA's shapes and a small MLP, against its default
functions  adamite.functional, against the function of torch's, on the small shapes
"""

import argparse
import importlib
from functools import partial
from unittest import mock

import torch
from transformers import optimization

import adamite
from adamite.compat import transformers
from benchmarks.common.models import MATRICES, SHAPES, Workload
from benchmarks.common.timing import in_own_process, medians, milliseconds, print_table
from benchmarks.cpu.variants import eager_paths

TRAINERS_SETTINGS = {"lr": 1e-3, "relative_step": False, "scale_parameter": False}
SETS = SHAPES | {"lora": MATRICES["96 LoRA matrices"] * 4}


def pair(name, **settings):
    return [partial(getattr(library, name), **settings) for library in (adamite, torch.optim)]


# `label: (ours, theirs)`
CLASSES = {
    "SGD": pair("SGD"),
    "SGD with momentum": pair("SGD", momentum=0.9),
    **{
        name: pair(name)
        for name in ("Adagrad", "RMSprop", "Adamax", "Adadelta", "ASGD", "Rprop", "Adafactor")
    },
    "Transformers' Adafactor": [
        partial(x.Adafactor, **TRAINERS_SETTINGS) for x in (transformers, optimization)
    ],
}


def their_paths(build, params, dtype):
    optimizer = build(params)
    # torch's fused SGD does not move bfloat16 weights on a CPU.
    has_fused = "fused" in optimizer.defaults and dtype == torch.float32
    return [build(params, fused=True).step] if has_fused else eager_paths(optimizer)


def cell(label, shapes, dtype, part, seconds):
    workload, (ours, theirs) = (
        Workload(SETS[shapes], dtype, gradient_sets=1 if part == "large" else 2),
        CLASSES[label],
    )
    params = workload.params
    if part == "functions":
        steps = [last_call(theirs(params), workload, library) for library in (adamite.functional, None)]
    else:
        others = their_paths(theirs, params, dtype) if part == "large" else [theirs(params).step]
        steps = [ours(params).step, *others]
    contenders = dict(enumerate(map(workload.contender, steps)))
    own, *rest = medians(contenders, seconds, least_rounds=5, warm_up=1).values()
    return f"{milliseconds(own)} ({min(rest) / own:.2f}×)"


def last_call(optimizer, workload, library):
    """Return the call that torch's class makes to its function, or the same call to the library's."""
    module = importlib.import_module(optimizer.step.__module__)
    name = module.__name__.rpartition(".")[2].lstrip("_")
    workload.fresh_gradients()
    with mock.patch.object(module, name, wraps=getattr(module, name)) as spy:
        optimizer.step()
    return partial(
        torch.no_grad()(getattr(library or module, name)), *spy.call_args.args, **spy.call_args.kwargs
    )


def main():
    columns = {
        "large": [(x, dtype) for dtype in (torch.float32, torch.bfloat16) for x in ("gpt2", "resnet50")],
        "small": [(x, torch.float32) for x in ("lora", "mlp")],
    }
    columns["functions"] = columns["small"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(columns), help=f"any of {', '.join(columns)}")
    parser.add_argument("--only", nargs="*", choices=CLASSES, default=list(CLASSES))
    parser.add_argument("--seconds", type=float, default=2, help="time to spend on each cell, at least")
    args = parser.parse_args()
    for part in args.parts:
        run = partial(in_own_process, cell) if part == "large" else cell
        labels = [label for label in args.only if part != "functions" or "Transformers" not in label]
        rows = [[label, *(run(label, *x, part, args.seconds) for x in columns[part])] for label in labels]
        print_table([f"{part}, ms", *(f"{x}, {str(dtype)[6:]}" for x, dtype in columns[part])], rows)
        print()


if __name__ == "__main__":
    main()
