"""The memory floor: a loop that reads four arrays, writes three, and computes almost nothing."""

from array import array

import numba

from adamite.kernels.cpu import threads
from adamite.kernels.cpu.intrinsics import words_at


def cpu_loop(optimizer, workload):
    """Runs on the optimizer's own arrays and torch's threads. Returns its setup and its call."""

    @numba.cfunc("void(int64, int64, CPointer(int64))")
    def loop(begin, end, job):
        zero, first = job[1], 0
        for tensor in range(job[0]):
            row = 2 + 5 * tensor
            p, g, m, v = (
                words_at(job[row]),
                words_at(job[row + 1]),
                words_at(job[row + 2]),
                words_at(job[row + 3]),
            )
            for i in range(max(begin - first, 0), min(end - first, job[row + 4])):
                nothing = g[i] & zero
                p[i] ^= nothing
                m[i] ^= nothing
                v[i] ^= nothing
            first += job[row + 4]

    params = workload.params
    job = array("q", [len(params), 0])
    words = sum(param.nbytes // 8 for param in params)

    def setup():
        workload.fresh_gradients()
        arrays = [
            (p, p.grad, optimizer.state[p]["exp_avg"], optimizer.state[p]["exp_avg_sq"]) for p in params
        ]
        job[2:] = array(
            "q", [word for row in arrays for word in (*(x.data_ptr() for x in row), row[0].nbytes // 8)]
        )

    return setup, lambda: threads.parallel_for(words, 16384, loop.address, job)
