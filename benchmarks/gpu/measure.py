"""The process in which `command` measures. It takes the cases that a results file lacks, and adds them to it.

A fault in a kernel spoils a whole process, so each case is marked as failed before it starts. The next
process then goes on after it.
"""

import argparse
import faulthandler
import gc
import json
import os
import time
import traceback
import warnings
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.common.timing import medians, seconds
from benchmarks.gpu.cases import CONTENDERS, FINE_TUNE, SETS, cases
from benchmarks.gpu.finetune import TINY, Size, fine_tune

COPY = ("device", "copy")
SECONDS_FOR_A_CASE = 45
# More than any card's clock rate, so that a pause is never too short.
CYCLES_A_SECOND = 3e9


def whole_seconds(call):
    return seconds(lambda: (call(), torch.cuda.synchronize()))


def device_seconds(call, host_seconds):
    """The device is held up until the host has queued all its work, so the time includes no idling."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int((host_seconds + 1e-3) * CYCLES_A_SECOND))
    start.record()
    call()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1000


class Bench:
    def __init__(self, rehearse):
        self.device, self.tiny = ("cpu", True) if rehearse else ("cuda", False)
        rounds = {"budget": 0, "least_rounds": 1} if rehearse else {"budget": 0.25, "least_rounds": 7}
        self.medians = partial(medians, warm_up=0, cold=True, **rounds)

    def copy(self):
        source = torch.rand(1 << (10 if self.tiny else 27), device=self.device)
        contenders = {"copy": (torch.cuda.synchronize, partial(torch.empty_like(source).copy_, source))}
        taken = self.medians(contenders, timer=partial(device_seconds, host_seconds=0))["copy"]
        return {"bandwidth": 2 * source.nbytes / taken, "name": torch.cuda.get_device_name()}

    def case(self, name, label):
        """Each time comes as the contender's and its rival's."""
        if name == FINE_TUNE:
            return fine_tune(label, self.device, TINY if self.tiny else Size())
        each, rival = SETS[name], CONTENDERS[label].rival
        workload_in = cache(lambda dtype: each._replace(dtype=dtype).workload(self.device, self.tiny))

        def workload_of(label):
            return workload_in(torch.float32 if CONTENDERS[label].in_float32 else each.dtype)

        def setup(workload):
            workload.fresh_gradients()
            torch.cuda.synchronize()

        def started(label):
            workload = workload_of(label)
            step = CONTENDERS[label].build(workload.params, each.one_group_each)
            for _ in range(3):
                setup(workload)
                step()
            return partial(setup, workload), step

        workload = workload_of(label)
        setup(workload)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        pair = {label: started(label)}
        memory = torch.cuda.max_memory_allocated() - before
        if rival != label:
            pair[rival] = started(rival)

        host = self.medians(pair)
        times = {
            "whole": self.medians(pair, timer=whole_seconds),
            "device": self.medians(pair, timer=partial(device_seconds, host_seconds=max(host.values()))),
            "host": host,
        }
        sizes = {"memory": memory, "weights": sum(param.nbytes for param in workload.params)}
        return sizes | {key: (both[label], both[rival]) for key, both in times.items()}


def read_results(path):
    """`(set, contender): result`. A later line replaces an earlier one."""
    lines = map(json.loads, path.read_text(encoding="utf-8").splitlines())
    return {tuple(case): result for case, result in lines}


def add_result(path, case, result):
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps([case, result]), file=file)


def use_cpu_as_gpu():
    """Triton's interpreter takes the steps, and mocks with the real signatures take the calls to CUDA."""
    os.environ["TRITON_INTERPRET"] = "1"
    from adamite.kernels import offload, triton

    triton.DEVICES = offload.DEVICES = {"cpu"}
    offload.pin = offload.unpin = lambda *_: None

    class Event:
        def __init__(self, enable_timing):
            self.time = None

        def record(self):
            self.time = time.perf_counter()

        def elapsed_time(self, end):
            return 1000 * (end.time - self.time)

    torch.cuda.Event = Event
    answers = dict.fromkeys(["synchronize", "_sleep", "reset_peak_memory_stats", "empty_cache"])
    answers |= {"memory_allocated": 0, "max_memory_allocated": 0, "get_device_name": "no GPU"}
    for name, answer in answers.items():
        mock.patch.object(torch.cuda, name, autospec=True, return_value=answer).start()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    if args.rehearse:
        use_cpu_as_gpu()
    # A figure for the slower path must not pass for the kernel's.
    warnings.filterwarnings("error", "Adamite is using")

    bench, done = Bench(args.rehearse), read_results(args.results)
    for case in [case for case in (COPY, *cases()) if case not in done]:
        print(*case, sep=": ", flush=True)
        add_result(args.results, case, {"error": "its process crashed, or ran out of time"})
        faulthandler.dump_traceback_later(SECONDS_FOR_A_CASE, exit=True)
        torch.manual_seed(0)
        try:
            result = bench.copy() if case == COPY else bench.case(*case)
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
        add_result(args.results, case, result)
        gc.collect()
        gc.freeze()  # Or each collection would go through all of torch's modules again.
        torch.cuda.synchronize()  # Raises if the device has become unusable.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
