"""Time and memory at ten times the tensors, the groups and the elements. Linux only."""

import argparse

import adamite
from benchmarks.common.models import Workload
from benchmarks.common.resident import fix_mmap_threshold, megabytes, peak
from benchmarks.common.timing import medians, milliseconds, print_table

# `what grows: (tensors, groups, elements in each tensor)`, before and after.
GROWTH = {
    "tensors": [(1000, 1, 64), (10_000, 1, 64)],
    "groups, of one tensor each": [(1000, 1000, 64), (10_000, 10_000, 64)],
    "groups, of the same tensors": [(10_000, 1000, 64), (10_000, 10_000, 64)],
    "elements": [(100, 1, 200_000), (100, 1, 2_000_000)],
}


def started(tensors, groups, size):
    """A contender, and the memory that its groups, state and records took."""
    workload, built = Workload([(size,)] * tensors), []
    workload.fresh_gradients()

    def start():
        built.append(
            adamite.AdamW({"params": workload.params[i::groups], "lr": 1e-3 / (1 + i)} for i in range(groups))
        )
        built[0].step()

    size = peak(start)
    return workload.contender(built[0].step), size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="time to spend, at least")
    args = parser.parse_args()

    fix_mmap_threshold()
    started(100, 100, 64)  # Loading the kernel takes memory too.
    contenders, sizes = {}, {}
    for case in dict.fromkeys(case for pair in GROWTH.values() for case in pair):
        contenders[case], sizes[case] = started(*case)
    times = medians(contenders, args.seconds)

    def growth(values, show, small, large):
        return f"{show(values[small])} → {show(values[large])} ({values[large] / values[small]:.1f}×)"

    rows = [
        [
            label,
            " → ".join("{:,} / {:,} / {:,}".format(*case) for case in pair),
            growth(times, milliseconds, *pair),
            growth(sizes, megabytes, *pair),
        ]
        for label, pair in GROWTH.items()
    ]
    print_table(["ten times the", "tensors / groups / elements each", "ms a step", "MB"], rows)


if __name__ == "__main__":
    main()
