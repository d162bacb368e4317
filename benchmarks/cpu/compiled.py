"""`torch.compile` against eager: `step()` alone, and a whole training step of the example model."""

from functools import partial

import torch

import adamite
from benchmarks.common.examples import example
from benchmarks.common.models import SHAPES, Workload
from benchmarks.common.timing import medians, milliseconds, print_table, versus


def step_alone(name, library, compile):
    workload = Workload(SHAPES[name])
    return workload.contender(compile(library.AdamW(workload.params).step))


def training_step(batches, compile_model, library, compile):
    model, windows = example.build_model(), example.load_windows()[0]
    batch = torch.cat([example.draw_batch(windows) for _ in range(batches)])
    optimizer = library.AdamW(model.parameters(), lr=1e-5)
    step, loss_on = compile(optimizer.step), compile(example.loss_on) if compile_model else example.loss_on
    return optimizer.zero_grad, lambda: (loss_on(model, batch).backward(), step())


CASES = {
    "step(), small MLP": partial(step_alone, "mlp"),
    "step(), ResNet-50": partial(step_alone, "resnet50"),
    "training step, step() compiled": partial(training_step, 1, False),
    "training step, model compiled too": partial(training_step, 1, True),
    "the same, with 16 times the batch": partial(training_step, 16, True),
}


def main():
    rows = []
    for label, build in CASES.items():
        torch.compiler.reset()
        contenders = [build(adamite, lambda function: function)]
        contenders += [build(library, torch.compile) for library in (adamite, torch.optim)]
        eager, *compiled = medians(dict(enumerate(contenders)), 20).values()
        rows.append([label, milliseconds(eager), *(versus(time, eager) for time in compiled)])
    print_table(["AdamW, ms", "eager", "compiled", "torch's, compiled"], rows)


if __name__ == "__main__":
    main()
