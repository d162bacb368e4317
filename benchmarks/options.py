"""The precision options, clipping, the EMA and sparse rows, each against what torch offers for the job."""

import argparse
from functools import partial

import torch
from models import PACKED, SHAPES, Lookups, Workload, elements, followed_by_ema
from timing import medians, milliseconds, print_table, versus

import adamite

F32, BF16 = torch.float32, torch.bfloat16


def bytes_per_parameter(optimizer, params):
    tensors = [x for param in params for x in (param, param.grad, *optimizer.state[param].values())]
    return f"{sum(x.nbytes for x in tensors) / sum(param.numel() for param in params):.0f}"


def precision(budget):
    workloads = {dtype: Workload(SHAPES["gpt2"], dtype) for dtype in (F32, BF16)}
    # `label: (dtype, library, arguments, what it is compared with)`
    settings = {
        "torch fused, float32": (F32, torch.optim, {"fused": True}, "torch fused, float32"),
        "torch fused, bfloat16": (BF16, torch.optim, {"fused": True}, "torch fused, bfloat16"),
        "bfloat16, master_weights": (BF16, adamite, {"master_weights": True}, "torch fused, float32"),
        "bfloat16, stochastic_rounding": (
            BF16,
            adamite,
            {"stochastic_rounding": True},
            "torch fused, bfloat16",
        ),
        "float32, state_dtype=bfloat16": (F32, adamite, {"state_dtype": BF16}, "torch fused, float32"),
    }
    for label, (dtype, arguments) in PACKED.items():
        settings[label] = dtype, adamite, arguments, "torch fused, float32"
    optimizers = {
        label: library.AdamW(workloads[dtype].params, **arguments)
        for label, (dtype, library, arguments, _) in settings.items()
    }
    times = medians({x: workloads[settings[x][0]].contender(optimizers[x].step) for x in settings}, budget)
    rows = [
        [
            x,
            bytes_per_parameter(optimizers[x], workloads[dtype].params),
            versus(times[x], times[rival]),
            rival,
        ]
        for x, (dtype, _, _, rival) in settings.items()
    ]
    print_table(["GPT-2, AdamW", "bytes a parameter", "ms", "against"], rows)


def tensor_ops(budget):
    workload = Workload(SHAPES["resnet50"])
    optimizers = {
        "torch": torch.optim.AdamW(workload.params, foreach=True),
        "packed": adamite.AdamW(workload.params, foreach=True, state_dtype="packed"),
    }
    contenders = {label: workload.contender(optimizer.step) for label, optimizer in optimizers.items()}
    compare("ResNet-50, AdamW, foreach=True", contenders, budget)


def clipping(budget):
    workload = Workload(SHAPES["gpt2"])
    theirs = torch.optim.AdamW(workload.params, fused=True)

    def clip_then_step():
        torch.nn.utils.clip_grad_norm_(workload.params, 1.0)
        theirs.step()

    calls = {
        "clip_grad_norm_, then torch fused": clip_then_step,
        "max_grad_norm": adamite.AdamW(workload.params, max_grad_norm=1.0).step,
        "max_grad_norm and skip_nonfinite": adamite.AdamW(
            workload.params, max_grad_norm=1.0, skip_nonfinite=True
        ).step,
    }
    compare(
        "GPT-2, AdamW, float32", {label: workload.contender(call) for label, call in calls.items()}, budget
    )


def ema(budget):
    for model in ("gpt2", "resnet50", "lora"):
        workload, narrow = Workload(SHAPES[model]), Workload(SHAPES[model], BF16)
        theirs = followed_by_ema(torch.optim.AdamW(workload.params, fused=True).step, workload.params)
        ours = adamite.AdamW(workload.params, ema_decay=0.999)
        with_master = adamite.AdamW(narrow.params, ema_decay=0.999, master_weights=True)
        contenders = {
            "torch fused, then _foreach_lerp_": workload.contender(theirs),
            "ema_decay": workload.contender(ours.step),
            "ema_decay, bfloat16 with master_weights": narrow.contender(with_master.step),
        }
        compare(f"{model}, AdamW", contenders, budget)


def sparse(budget):
    workload = Lookups()
    builders = {
        "torch SparseAdam": torch.optim.SparseAdam,
        "SparseAdam": adamite.SparseAdam,
        'AdamW, sparse="lazy"': partial(adamite.AdamW, sparse="lazy"),
        'AdamW, sparse="rowwise"': partial(adamite.AdamW, sparse="rowwise"),
    }
    contenders = {x: (workload.fresh_gradients, build(workload.params).step) for x, build in builders.items()}
    compare(workload.title, contenders, budget)


def scaling(budget):
    sets = {
        "1,000 tensors of 64": [(64,)] * 1000,
        "10,000 tensors of 64": [(64,)] * 10_000,
        "100 tensors of 200,000": [(200_000,)] * 100,
        "100 tensors of 2,000,000": [(2_000_000,)] * 100,
    }
    workloads = {label: Workload(shapes) for label, shapes in sets.items()}
    times = medians({x: w.contender(adamite.AdamW(w.params).step) for x, w in workloads.items()}, budget)
    rows = [[x, milliseconds(times[x]), f"{times[x] / elements(sets[x]) * 1e9:.2f}"] for x in sets]
    print_table(["AdamW, float32", "ms", "ns an element"], rows)


def compare(title, contenders, budget):
    times = medians(contenders, budget)
    first = next(iter(times.values()))
    print_table([title, "ms"], [[label, versus(time, first)] for label, time in times.items()])


def main():
    parts = {part.__name__: part for part in (precision, tensor_ops, clipping, ema, sparse, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--seconds", type=float, default=10, help="time to spend on each part, at least")
    args = parser.parse_args()
    for name in args.parts:
        torch.manual_seed(0)
        parts[name](args.seconds)
        print()


if __name__ == "__main__":
    main()
