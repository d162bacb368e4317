"""The host's side of the GPU step, on a machine without a GPU. Launches do nothing, and tensors are tiny.

A GPU adds the cost of a real upload and of real launches to each figure.
"""

import argparse
import cProfile

from benchmarks.common.models import Workload
from benchmarks.common.timing import medians, print_table
from benchmarks.gpu.cases import CONTENDERS, SETS
from benchmarks.gpu.measure import use_cpu_as_gpu

LABELS = ["Adamite", "Adamite fused=True", "Adamite max_grad_norm", "Adamite NAdam", "torch fused"]
NAMES = ["MLP", "GPT-2", "LoRA", "1,000 vectors", "GPT-2, 148 groups"]


def contenders(name):
    workload = Workload([(4,) * len(shape) for shape in SETS[name].shapes])
    steps = {x: CONTENDERS[x].build(workload.params, SETS[name].one_group_each) for x in LABELS}
    return {label: workload.contender(step) for label, step in steps.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="time to spend on each set, at least")
    parser.add_argument("--profile", nargs=2, metavar=("SET", "CONTENDER"), help="list where its time goes")
    args = parser.parse_args()

    use_cpu_as_gpu()
    from adamite.kernels.triton import device_code, trial

    device_code.Launcher.launch = trial.failure = lambda *_: None
    if args.profile:
        setup, step = contenders(args.profile[0])[args.profile[1]]
        profile = cProfile.Profile()
        for _ in range(2000):
            setup()
            profile.runcall(step)
        profile.print_stats("tottime")
        return

    results = [medians(contenders(name), args.seconds) for name in NAMES]
    print_table(
        ["µs a step", *NAMES], [[x, *(f"{times[x] * 1e6:,.0f}" for times in results)] for x in LABELS]
    )


if __name__ == "__main__":
    main()
