"""The further optimizers and options, against torch's fused AdamW and against the packages that they replace.

fused   each of them, on GPT-2's shapes
norms   what track_norms adds to a step
"""

import argparse
import gc
from functools import partial

import torch

import adamite
from benchmarks.common.models import SHAPES, Workload
from benchmarks.common.oracles import PAIRS
from benchmarks.common.timing import in_own_process, medians, milliseconds, print_table


def eager_paths(optimizer):
    """One optimizer serves both, so that its state is there only once."""

    def step(foreach):
        optimizer.param_groups[0]["foreach"] = foreach
        optimizer.step()

    return [partial(step, x) for x in ((False, True) if "foreach" in optimizer.defaults else (None,))]


def speed_up(workload, ours, others, args):
    """Our median, and how many times as long the quickest of the others takes in the same rounds."""
    gc.collect()  # The contenders before these hold gigabytes.
    own, *rest = medians(dict(enumerate(map(workload.contender, [ours, *others]))), args.seconds).values()
    return own, min(rest) / own


def fused_row(label, args):
    workload, pair = Workload(SHAPES["gpt2"], gradient_sets=1), PAIRS[label]
    step = pair.ours(workload.params).step
    own, ratio = speed_up(workload, step, [torch.optim.AdamW(workload.params, fused=True).step], args)
    _, gain = speed_up(workload, step, eager_paths(pair.theirs(workload.params)), args)
    return [label, milliseconds(own), f"{ratio:.2f}×", pair.package, f"{gain:.1f}×"]


def fused(args):
    rows = [in_own_process(fused_row, label, args) for label in args.only or PAIRS]
    print_table(["", "ms", "torch's fused AdamW", "oracle", "its fastest eager path"], rows)


def norms(args):
    cases = {
        "AdamW": (torch.float32, adamite.AdamW),
        "AdamW, bfloat16": (torch.bfloat16, adamite.AdamW),
        "AdamW, packed": (torch.float32, partial(adamite.AdamW, state_dtype="packed")),
        "Lion": (torch.float32, adamite.Lion),
    }
    rows = []
    for label, (dtype, kind) in cases.items():
        workload = Workload(SHAPES["gpt2"], dtype, gradient_sets=1)
        optimizer = kind(workload.params)
        tracking = kind(workload.params, track_norms=True)
        tracking.state = optimizer.state  # Where the state lies in memory can make more difference than this.
        own, ratio = speed_up(workload, optimizer.step, [tracking.step], args)
        rows.append([label, milliseconds(own), f"{ratio - 1:+.1%}"])
        del workload, optimizer, tracking
    print_table(["", "ms", "with track_norms"], rows)


def main():
    parts = {part.__name__: part for part in (fused, norms)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--only", nargs="*", choices=PAIRS, help="rows of the first part")
    parser.add_argument("--seconds", type=float, default=5, help="time to spend on each pair, at least")
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)
        print()


if __name__ == "__main__":
    main()
