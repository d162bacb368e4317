"""The first step of a new process, with the kernel cache empty and filled, beyond torch's own first step."""

import os
import statistics
import subprocess
import sys
import tempfile

from benchmarks import ROOT
from benchmarks.common.timing import print_table

PROGRAM = """
import time, torch
from benchmarks.common.models import SHAPES, Workload
workload = Workload(SHAPES["resnet50"])
workload.fresh_gradients()
start = time.perf_counter()
from {library} import AdamW
AdamW(workload.params).step()
print(time.perf_counter() - start)
"""


def first_step(library, cache):
    command = [sys.executable, "-c", PROGRAM.format(library=library)]
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    return float(subprocess.check_output(command, cwd=ROOT, env=environment))


def one_round():
    with tempfile.TemporaryDirectory() as cache:
        return [first_step(library, cache) for library in ("torch.optim", "adamite", "adamite")]


if __name__ == "__main__":
    theirs, cold, warm = map(statistics.median, zip(*(one_round() for _ in range(5))))
    rows = {"torch": theirs, "Adamite, empty cache": cold, "Adamite, filled cache": warm}
    print_table(
        ["import, construction and first step", "s", "beyond torch's"],
        [[label, f"{time:.2f}", f"{time - theirs:.2f}"] for label, time in rows.items()],
    )
