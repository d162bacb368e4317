"""Run the CUDA tests and then the GPU benchmark, and write a report.

With 14 cores or more it ends within eight minutes. With fewer, the tests get more time in proportion.
It needs torch, Triton, NumPy, pytest, pytest-xdist and hypothesis. Adamite is taken from this checkout.
"""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks import ROOT
from benchmarks.common.timing import processor
from benchmarks.gpu.cases import OTHER_MUONS, PEERS
from benchmarks.gpu.measure import read_results
from benchmarks.gpu.report import benchmark_sections, failures

# The tests spend their time compiling, so their seconds are divided among the workers. The benchmark also
# gets whatever the tests leave.
TEST_SECONDS, BENCHMARK_SECONDS, GRACE = 3500, 200, 10
# Each has a CUDA context, which takes about half a gigabyte of the device.
MOST_WORKERS = 14
LIBRARIES = {
    "torch",
    "triton",
    "pytorch-triton-rocm",
    "triton-rocm",
    "bitsandbytes",
    "flashoptim",
    "torch-optimi",
    "timm",
    "muon-optimizer",
}


def run_python(arguments, log, deadline):
    """Returns whether it succeeded. At the deadline it is interrupted, so that pytest still sums up."""
    search = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    command, variables = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": search}
    with log.open("ab") as file:
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=file, stderr=subprocess.STDOUT)
    try:
        return process.wait(deadline - time.monotonic()) == 0
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        return False
    finally:
        process.kill()


def run_tests(log, deadline, workers):
    """Returns whether all passed, and the report's sections."""
    arguments = ["-m", "cuda", "-n", workers, "-q", "-rfE", "--tb=short", "--color=no"]
    arguments += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    passed = run_python(["-m", "pytest", *arguments], log, deadline)
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    shown = [line for line in lines if line.startswith(("FAILED ", "ERROR "))][:40] + lines[-1:]
    if time.monotonic() > deadline:
        shown.append("Time ran out, so some tests were not run.")
    return passed, ["## Tests", "\n".join(["```text", *shown, "```"])]


def run_benchmark(results, log, deadline, rehearse):
    """Start a new process after each one that a case has brought down, as long as they get any further."""
    arguments = ["-m", "benchmarks.gpu.measure", results, *["--rehearse"] * rehearse]
    while time.monotonic() < deadline:
        count = len(read_results(results))
        if run_python(arguments, log, deadline) or len(read_results(results)) == count:
            break
    return read_results(results)


def surroundings():
    versions = {x.name: x.version for x in importlib.metadata.distributions() if x.name in LIBRARIES}
    versions |= {"torch": torch.__version__, "Python": platform.python_version()}
    return (
        ", ".join([*(f"{name} {version}" for name, version in sorted(versions.items())), processor()]) + "."
    )


def main():
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-report"), help="a folder for the report and logs"
    )
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument(
        "--workers",
        type=int,
        choices=range(1, MOST_WORKERS + 1),
        default=min(len(os.sched_getaffinity(0)), MOST_WORKERS),
        metavar=f"1..{MOST_WORKERS}",
        help="processes for the tests; by default one for each core that this command may use",
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="check this script on the CPU, with tiny tensors"
    )
    args = parser.parse_args()
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error(f"torch {torch.__version__} finds no CUDA or ROCm device; --rehearse runs without one")

    args.out.mkdir(parents=True, exist_ok=True)
    files = [
        args.out.resolve() / name for name in ("report.md", "tests.log", "benchmark.log", "results.jsonl")
    ]
    for file in files:
        file.write_bytes(b"")
    report, test_log, benchmark_log, results_file = files

    title = "# A rehearsal on the CPU: its figures mean nothing" if args.rehearse else "# Adamite on a GPU"
    sections, is_sound = [title, surroundings()], True
    tests_end = start + TEST_SECONDS / args.workers
    if args.only != "benchmark":
        print(f"Running the CUDA tests; see {test_log}", file=sys.stderr)
        is_sound, found = run_tests(test_log, tests_end, args.workers)
        sections += found
    if args.only != "tests":
        print(f"Running the benchmark; see {benchmark_log}", file=sys.stderr)
        results = run_benchmark(results_file, benchmark_log, tests_end + BENCHMARK_SECONDS, args.rehearse)
        sections += benchmark_sections(results)
        is_sound &= all(label in PEERS | OTHER_MUONS for _, label in failures(results))

    text = "\n\n".join(sections) + "\n"
    report.write_text(text, encoding="utf-8")
    print(text)
    print(f"Wrote {report} after {time.monotonic() - start:.0f} s", file=sys.stderr)
    return 0 if is_sound else 1
