"""The time of a new process's first step, and the memory that it then holds, beyond torch's. Linux only."""

import statistics
import subprocess
import sys

from benchmarks import ROOT
from benchmarks.common.timing import print_table

PROGRAM = """
import mmap, time, torch
from benchmarks.common.models import SHAPES, Workload
workload = Workload(SHAPES["{model}"])
workload.fresh_gradients()
start = time.perf_counter()
from {library} import AdamW
optimizer = AdamW(workload.params)
optimizer.step()
print(time.perf_counter() - start, int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE / 1e6)
"""
LIBRARIES = {"torch": "torch.optim", "Adamite": "adamite"}


def first_step(library, model):
    command = [sys.executable, "-c", PROGRAM.format(library=library, model=model)]
    return [*map(float, subprocess.check_output(command, cwd=ROOT).split())]


if __name__ == "__main__":
    rows = []
    for model in ("resnet50", "mlp"):
        rounds = [[first_step(library, model) for library in LIBRARIES.values()] for _ in range(7)]
        theirs, ours = ([*map(statistics.median, zip(*runs))] for runs in zip(*rounds))
        rows.append(
            [
                model,
                *(f"{x:.2f}" for x in (theirs[0], ours[0], ours[0] - theirs[0])),
                f"{ours[1] - theirs[1]:.0f}",
            ]
        )
    print_table(
        [
            "import, construction and first step",
            "torch, s",
            "Adamite, s",
            "beyond torch's, s",
            "beyond torch's, MB",
        ],
        rows,
    )
