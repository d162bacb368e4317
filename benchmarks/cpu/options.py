"""The precision options, clipping, the EMA and sparse rows, each against what torch offers for the job."""

import argparse
import gc
from functools import partial

import torch

import adamite
from benchmarks.common.models import PACKED, SHAPES, Lookups, Workload, followed_by_ema
from benchmarks.common.timing import in_own_process, medians, milliseconds, print_table, versus

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
NEAREST = {"stochastic_rounding": False}


def bytes_per_parameter(optimizer, params):
    tensors = [x for param in params for x in (param, param.grad, *optimizer.state[param].values())]
    return f"{sum(x.nbytes for x in tensors) / sum(param.numel() for param in params):.0f}"


def precision(budget):
    """Each is timed beside its rival alone, or the states would not fit in memory together."""
    # `label: (dtype, arguments, the dtype of torch's fused step that it is compared with)`
    settings = {
        "bfloat16": (BF16, {}, BF16),
        "bfloat16, stochastic_rounding=False": (BF16, NEAREST, BF16),
        "bfloat16, master_weights": (BF16, {"master_weights": True}, F32),
        "float32, state_dtype=bfloat16": (F32, {"state_dtype": BF16}, F32),
    } | {label: (*setting, F32) for label, setting in PACKED.items()}
    workloads, rows = {dtype: Workload(SHAPES["gpt2"], dtype) for dtype in (F32, BF16)}, []
    for label, (dtype, arguments, rival) in settings.items():
        gc.collect()
        own, other = workloads[dtype], workloads[rival]
        ours, theirs = adamite.AdamW(own.params, **arguments), torch.optim.AdamW(other.params, fused=True)
        times = medians({0: own.contender(ours.step), 1: other.contender(theirs.step)}, budget / 2)
        against = f"{str(rival).removeprefix('torch.')}, {milliseconds(times[1])} ms"
        rows.append([label, bytes_per_parameter(ours, own.params), versus(*times.values()), against])
        del ours, theirs
    print_table(["GPT-2, AdamW", "bytes a parameter", "ms", "against torch's fused"], rows)


def tensor_ops(budget):
    workload = Workload(SHAPES["resnet50"])
    optimizers = {
        "torch": torch.optim.AdamW(workload.params, foreach=True),
        "packed": adamite.AdamW(workload.params, foreach=True, state_dtype="packed"),
    }
    contenders = {label: workload.contender(optimizer.step) for label, optimizer in optimizers.items()}
    compare("ResNet-50, AdamW, foreach=True", contenders, budget)


def rounding(budget):
    """What stochastic rounding costs on the tensor-op paths."""
    paths = {
        "foreach": {"foreach": True},
        "single-tensor": {"foreach": False},
        "foreach, capturable": {"foreach": True, "capturable": True},
    }
    rows = []
    for model, dtype in (("gpt2", BF16), ("resnet50", BF16), ("resnet50", F16), ("lora", BF16)):
        workload = Workload(SHAPES[model], dtype)
        rows.append([f"{model}, {str(dtype).removeprefix('torch.')}"])
        for arguments in paths.values():
            optimizers = [adamite.AdamW(workload.params, **arguments, **x) for x in ({}, NEAREST)]
            contenders = dict(enumerate(workload.contender(optimizer.step) for optimizer in optimizers))
            default, nearest = medians(contenders, budget / len(paths)).values()
            rows[-1].append(f"{milliseconds(default)} ({default / nearest:.2f} times)")
    print_table(["ms, and against rounding to nearest", *paths], rows)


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
    """Against torch's fused float32 step and `_foreach_lerp_`, in pairs for the sake of memory."""

    def against_torch(shapes, dtype, **arguments):
        gc.collect()
        workloads = {x: Workload(shapes, x, gradient_sets=1) for x in {F32, dtype}}
        own, other = workloads[dtype], workloads[F32]
        ours = adamite.AdamW(own.params, ema_decay=0.999, **arguments).step
        theirs = followed_by_ema(torch.optim.AdamW(other.params, fused=True).step, other.params)
        return versus(*medians({0: own.contender(ours), 1: other.contender(theirs)}, budget / 2).values())

    rows = [
        [model, against_torch(SHAPES[model], F32), against_torch(SHAPES[model], BF16, master_weights=True)]
        for model in ("gpt2", "resnet50", "lora")
    ]
    print_table(["AdamW with ema_decay, ms", "float32", "bfloat16 with master_weights"], rows)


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


def compare(title, contenders, budget):
    times = medians(contenders, budget)
    first = next(iter(times.values()))
    print_table([title, "ms"], [[label, versus(time, first)] for label, time in times.items()])


def main():
    parts = {part.__name__: part for part in (precision, tensor_ops, rounding, clipping, ema, sparse)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--seconds", type=float, default=10, help="time to spend on each part, at least")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    for name in args.parts:
        in_own_process(parts[name], args.seconds)
        print(flush=True)


if __name__ == "__main__":
    main()
