"""Interleaved timing. Machines drift, so only contenders timed in the same rounds are compared."""

import multiprocessing
import platform
import random
import re
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

SHORT_CALL = 0.1


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def medians(contenders, budget=10.0, least_rounds=9, warm_up=2, cold=False, timer=seconds):
    """Median seconds for each `name: (setup, call)`, over shuffled rounds that take about `budget`.

    A short call is made a few times before the one that counts, so that the result does not depend
    on how many other contenders have been through the caches since. `cold` leaves that out.
    """
    samples = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    rounds, deadline = -warm_up, None
    while rounds < least_rounds or time.perf_counter() < deadline:
        if rounds == 0:
            deadline = time.perf_counter() + budget
        shuffler.shuffle(order)
        for name in order:
            setup, call = contenders[name]
            for _ in range(1 if cold else 3):
                setup()
                elapsed = timer(call)
                if elapsed > SHORT_CALL:
                    break
            if rounds >= 0:
                samples[name].append(elapsed)
        rounds += 1
    return {name: statistics.median(values) for name, values in samples.items()}


def in_own_process(call, *arguments):
    """malloc keeps much of what earlier contenders have freed, so in one process their gigabytes add up."""
    start = multiprocessing.get_context("spawn"), torch.set_num_threads, [torch.get_num_threads()]
    with ProcessPoolExecutor(1, *start) as process:
        return process.submit(call, *arguments).result()


def processor():
    """A virtual machine may name only the maker, so the family and the model are added."""
    text = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    if "cpu family" not in facts:
        return platform.processor() or platform.machine()
    return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"


def milliseconds(value):
    return f"{value * 1000:.3g}" if value < 0.1 else f"{value * 1000:.0f}"


def versus(value, baseline):
    return f"{milliseconds(value)} ({baseline / value:.2f}×)"


def table(headings, rows):
    """As Markdown, ready for the manual."""
    lines = [list(map(str, line)) for line in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def print_table(headings, rows):
    print(f"{processor()}; threads: {torch.get_num_threads()}; torch {torch.__version__}\n")
    print(table(headings, rows))
