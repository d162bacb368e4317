"""Whole `step()` calls of Adamite's CPU paths and torch's, interleaved, against torch's fused AdamW."""

import argparse
import json
from pathlib import Path

import torch

import adamite
from benchmarks.common.models import SHAPES, Workload
from benchmarks.common.timing import medians, print_table, versus
from benchmarks.cpu import floor

ALGORITHMS = ("Adam", "AdamW", "NAdam", "RAdam")
BASELINE = "torch AdamW fused"
CASES = [*(f"{name}/float32" for name in SHAPES), "gpt2/bfloat16", "resnet50/bfloat16"]


def configurations(tensor_ops):
    """`name: (library, algorithm, arguments)`"""
    slow = {"foreach": {"foreach": True}, "single-tensor": {"foreach": False}} if tensor_ops else {}
    found = {BASELINE: (torch.optim, "AdamW", {"fused": True})}
    found |= {f"adamite {name} fused": (adamite, name, {}) for name in ALGORITHMS}
    found["torch AdamW default"] = (torch.optim, "AdamW", {})
    for path, arguments in slow.items():
        for name in ALGORITHMS:
            found[f"adamite {name} {path}"] = (adamite, name, arguments)
            found[f"torch {name} {path}"] = (torch.optim, name, arguments)
    return found


def started(optimizer, workload, shared):
    """Past RAdam's warm-up. On a large model all optimizers share their moments, to fit in memory."""
    is_large = sum(param.numel() for param in workload.params) > 10**7
    for param in workload.params:
        if not (is_large and param in shared):
            shared[param] = {key: torch.zeros_like(param) for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[param] = {"step": torch.tensor(100.0), **shared[param]}
        if isinstance(optimizer, torch.optim.NAdam):
            optimizer.state[param]["mu_product"] = torch.tensor(1.0)
    return optimizer


def measure(case, budget, tensor_ops, cold):
    name, dtype = case.split("/")
    workload = Workload(SHAPES[name], getattr(torch, dtype))
    moments = {}
    optimizers = {
        label: started(getattr(library, algorithm)(workload.params, **arguments), workload, moments)
        for label, (library, algorithm, arguments) in configurations(tensor_ops).items()
    }
    contenders = {label: workload.contender(optimizer.step) for label, optimizer in optimizers.items()}
    contenders["memory floor"] = floor.cpu_loop(optimizers["adamite AdamW fused"], workload)
    return medians(contenders, budget, cold=cold)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"set/dtype, of the sets {', '.join(SHAPES)}")
    parser.add_argument("--seconds", type=float, default=8, help="time to spend on each case, at least")
    parser.add_argument("--fused-only", action="store_true", help="leave out the tensor-op paths")
    parser.add_argument(
        "--cold", action="store_true", help="time each step straight after another contender's"
    )
    parser.add_argument("--json", type=Path, help="also write the medians here, for chart.py")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    results = {case: measure(case, args.seconds, not args.fused_only, args.cold) for case in args.cases}
    labels = next(iter(results.values()))
    rows = [
        [label, *(versus(times[label], times[BASELINE]) for times in results.values())] for label in labels
    ]
    headings = [case.replace("/", " ") for case in results]
    print_table(["ms", *headings], rows)
    if not args.fused_only:
        print()
        pairs = [f"{name} {path}" for path in ("foreach", "single-tensor") for name in ALGORITHMS]
        rows = [
            [x, *(f"{times[f'torch {x}'] / times[f'adamite {x}']:.2f}" for times in results.values())]
            for x in pairs
        ]
        print_table(["times as fast as torch", *headings], rows)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
