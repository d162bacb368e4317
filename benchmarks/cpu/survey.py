"""Every class and option against torch's default, on shapes that nothing was tuned to. It finds weak spots.

classes  each class that torch has too: built directly, called as a function, and built under the patch
options  AdamW with each option, against torch's plain AdamW
"""

import argparse
import contextlib
import io
from functools import partial

import torch

import adamite
from benchmarks.common.models import Workload
from benchmarks.common.timing import medians, print_table
from benchmarks.cpu.classes import last_call

F32, BF16 = torch.float32, torch.bfloat16
# A small policy network with a recurrent cell, and a speech model of 19 million weights. Few sizes are round.
SMALL = [
    (13, 3, 5, 5),
    (13,),
    (27, 13, 3, 3),
    (27,),
    (300, 243),
    (300, 75),
    (300,),
    (300,),
    (7, 75),
    (7,),
    (1,),
]
LARGE = [(5003, 610), *[(1830, 610), (1830,), (610, 1, 31), (2333, 610), (610, 2333), (610,), (610,)] * 4]
COLUMNS = {
    "small": (SMALL, F32),
    "small, bfloat16": (SMALL, BF16),
    "large": (LARGE, F32),
    "large, bfloat16": (LARGE, BF16),
}
CLASSES = {
    **{name: (name, {}) for name in ("Adam", "AdamW", "NAdam", "RAdam", "SGD")},
    "SGD with momentum": ("SGD", {"momentum": 0.9}),
    **{
        name: (name, {})
        for name in ("Adagrad", "RMSprop", "Adamax", "Adadelta", "ASGD", "Rprop", "Adafactor")
    },
}
OPTIONS = [
    ("amsgrad", True),
    ("maximize", True),
    ("lr", torch.tensor(1e-3)),
    ("fused", True),
    ("foreach", True),
    ("foreach", False),
    ("capturable", True),
    ("master_weights", True),
    ("state_dtype", BF16),
    ("state_dtype", "packed"),
    ("ema_decay", 0.999),
    ("max_grad_norm", 1.0),
    ("skip_nonfinite", True),
    ("track_norms", True),
    ("cautious_weight_decay", True),
    ("corrected_weight_decay", True),
    ("caution", True),
    ("clipping_threshold", 1.0),
]


def ratios(workload, pairs, seconds):
    """How many times as fast the first call of each pair is as the second."""
    calls = dict.fromkeys(call for pair in pairs for call in pair)
    times = medians({call: workload.contender(call) for call in calls}, seconds, least_rounds=3, warm_up=1)
    return " / ".join(f"{times[theirs] / times[ours]:.2f}" for ours, theirs in pairs)


def class_cell(name, settings, workload, seconds):
    ours, theirs = (partial(getattr(x, name), workload.params, **settings) for x in (adamite, torch.optim))
    # The launcher only starts the script inside this patch.
    with contextlib.redirect_stderr(io.StringIO()), adamite.patch():
        patched = theirs()
    default = theirs().step
    functions = [last_call(theirs(), workload, library) for library in (adamite.functional, None)]
    return ratios(workload, [(ours().step, default), functions, (patched.step, default)], seconds)


def option_cell(option, workload, seconds):
    pair = adamite.AdamW(workload.params, **option).step, torch.optim.AdamW(workload.params).step
    return ratios(workload, [pair], seconds)


def main():
    parts = {
        "classes": {label: partial(class_cell, *case) for label, case in CLASSES.items()},
        "options": {"`{}={!r}`".format(*x): partial(option_cell, dict([x])) for x in OPTIONS},
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--seconds", type=float, default=0.5, help="time to spend on each cell, at least")
    args = parser.parse_args()
    workloads = [Workload(*column) for column in COLUMNS.values()]
    for part in args.parts:
        rows = [[label, *(cell(x, args.seconds) for x in workloads)] for label, cell in parts[part].items()]
        print_table(["class / function / patch" if part == "classes" else "AdamW", *COLUMNS], rows)
        print(flush=True)


if __name__ == "__main__":
    main()
