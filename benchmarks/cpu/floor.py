"""The memory floor: a loop that reads four arrays, writes three, and computes almost nothing."""

import functools

import torch

from adamite.kernels.cpu import compiler, inner_loops, threads
from adamite.kernels.cpu.words import Variable, for_


def emit(begin, end, job):
    """The job is the number of tensors and a zero, and then each tensor's four addresses and its length."""
    first = Variable(job.builder, job.like(0).value)
    with for_(job.like(0), job[0]) as tensor:
        row = job + 16 + tensor * 40
        grad, *written, length = (row[index] for index in range(5))
        zero = job.builder.trunc(job[1].value, inner_loops.ir.IntType(32))

        def visit(xp, index):
            nothing = xp.load(grad, index, torch.int32) & xp.splat(zero, torch.int32)
            for array in written:
                xp.store(array, index, xp.load(array, index, torch.int32) ^ nothing)

        start = (begin - first.word()).at_least(0)
        inner_loops.sweep(start, (end - first.word()).at_most(length).at_least(start), visit)
        first.set((first.word() + length).value)


loop = functools.cache(lambda: compiler.compile_loop(emit))


def cpu_loop(optimizer, workload):
    """Runs on the optimizer's own arrays and torch's threads. Returns its setup and its call."""
    params, job = workload.params, [len(workload.params), 0]
    words = sum(param.nbytes // 4 for param in params)

    def setup():
        workload.fresh_gradients()
        arrays = [
            (p.grad, p, optimizer.state[p]["exp_avg"], optimizer.state[p]["exp_avg_sq"]) for p in params
        ]
        job[2:] = [word for row in arrays for word in (*(x.data_ptr() for x in row), row[0].nbytes // 4)]

    return setup, lambda: threads.parallel_for(words, 32768, loop(), job)
