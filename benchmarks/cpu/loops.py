"""Training loops that change something between steps, with AdamW on 64×64 tensors and one thread."""

import argparse
import itertools
import random
import warnings
from functools import partial

import torch
from torch.optim.adamw import adamw as torch_adamw

import adamite
from benchmarks.common.models import Workload
from benchmarks.common.timing import medians, milliseconds, print_table

SHAPE = (64, 64)
# `label: (class, function, arguments)`
CONTENDERS = {
    "Adamite": (adamite.AdamW, adamite.functional.adamw, {}),
    "torch default": (torch.optim.AdamW, torch_adamw, {}),
    "torch fused": (torch.optim.AdamW, torch_adamw, {"fused": True}),
}


def some_have_gradients(shared, choices, size, chosen, build):
    """`shared` tensors always have gradients. Of `choices` sets of `size` more, `chosen` says which do."""
    workload = Workload([SHAPE] * (shared + choices * size))

    def setup():
        workload.fresh_gradients()
        for unused in set(range(choices)).difference(next(chosen)):
            for param in workload.params[shared + unused * size :][:size]:
                param.grad = None

    # Every parameter starts with state, so that no timed step allocates any.
    workload.fresh_gradients()
    optimizer = build(workload.params)
    optimizer.step()
    return setup, optimizer.step


def experts(build, function):
    router = random.Random(0)
    return some_have_gradients(4, 120, 4, (router.sample(range(120), 60) for _ in itertools.count()), build)


def heads(build, function):
    return some_have_gradients(80, 5, 20, ([head] for head in itertools.cycle(range(5))), build)


def clamped(build, function):
    workload = Workload([SHAPE] * 200)

    def setup():
        workload.fresh_gradients()
        workload.params[100].data = workload.params[100].data.clamp(-1, 1)

    return setup, build(workload.params).step


def listed_twice(build, function):
    workload = Workload([SHAPE] * 200)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*duplicate parameters")
        return workload.contender(build([*workload.params, workload.params[100]]).step)


def groups(count, build, function):
    workload = Workload([SHAPE] * count)
    optimizer = build([{"params": [p], "lr": 1e-3 / (1 + i)} for i, p in enumerate(workload.params)])

    def setup():
        workload.fresh_gradients()
        for group in optimizer.param_groups:  # As a scheduler would.
            group["lr"] *= 0.9999

    return setup, optimizer.step


def one_call_each(build, function):
    workload = Workload([SHAPE] * 257)
    states = [(torch.zeros(SHAPE), torch.zeros(SHAPE), torch.zeros(())) for _ in workload.params]
    settings = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-3, "weight_decay": 0.01, "eps": 1e-8}

    @torch.no_grad()
    def step():
        for param, (m, v, count) in zip(workload.params, states):
            function([param], [param.grad], [m], [v], [], [count], amsgrad=False, maximize=False, **settings)

    return workload.contender(step)


def new_optimizer(build, function):
    workload = Workload([SHAPE] * 20)
    return workload.contender(lambda: build(workload.params).step())


def in_backward(build, function):
    """torch's contenders make an ordinary step after backward."""
    model = torch.nn.Sequential(*[torch.nn.Linear(*SHAPE, bias=False) for _ in range(200)])
    for layer in model:
        torch.nn.init.orthogonal_(layer.weight)  # Otherwise so deep a model computes in denormals.
    optimizer, batch = build(model.parameters(), lr=1e-6), torch.randn(8, SHAPE[1])
    if isinstance(optimizer, adamite.AdamW):
        adamite.step_in_backward(optimizer)
    return optimizer.zero_grad, lambda: (model(batch).sum().backward(), optimizer.step())


# `name: (label, loop)`
LOOPS = {
    "experts": ("484 tensors; a random half of the experts has gradients", experts),
    "heads": ("five task heads in turn", heads),
    "clamped": ("`p.data = p.data.clamp(…)` on 1 of 200", clamped),
    "twice": ("1 of 200 listed twice", listed_twice),
    "groups": ("500 groups of one tensor, each with its own rate", partial(groups, 500)),
    "more-groups": ("5,000 such groups", partial(groups, 5000)),
    "functional": ("`functional.adamw`, one call for each of 257 tensors", one_call_each),
    "new": ("a new optimizer on 20 tensors, and one step", new_optimizer),
    "backward": ("a 200-tensor training step with `step_in_backward`", in_backward),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loops", nargs="*", default=list(LOOPS), help=f"any of {', '.join(LOOPS)}")
    parser.add_argument("--seconds", type=float, default=8, help="time to spend on each loop, at least")
    args = parser.parse_args()

    torch.set_num_threads(1)
    rows = []
    for label, loop in map(LOOPS.__getitem__, args.loops):
        contenders = {
            name: loop(partial(kind, **arguments), partial(function, **arguments))
            for name, (kind, function, arguments) in CONTENDERS.items()
        }
        ours, *theirs = medians(contenders, args.seconds).values()
        rows.append([label, *map(milliseconds, (ours, *theirs)), *(f"{x / ours:.2f}×" for x in theirs)])
    print_table(["ms a step", *CONTENDERS, "against default", "against fused"], rows)


if __name__ == "__main__":
    main()
