"""Whether the gap between float32 and the smaller formats grows in a long run.

text  a small language model on Python's help topics, by its validation loss
bowl  a noisy quadratic whose best weights are known, by the distance from them

The forward pass is in float32 whatever the weights' dtype, so that a gap is the optimizer's alone. The seeds
are trained side by side as one model, and each has the same start and the same data in every format.
"""

import argparse
from functools import partial

import torch
from torch.nn import functional
from tqdm import tqdm

import adamite
from adamite.compat import caffe2, timm, transformers
from benchmarks.common.examples import example
from benchmarks.common.timing import print_table

# `label: (the weights' dtype, each group's options)`. The first is the one to follow.
FORMATS = {
    "float32": (torch.float32, {}),
    "bfloat16": (torch.bfloat16, {}),
    "packed": (torch.float32, {"state_dtype": "packed"}),
    "bfloat16, packed": (torch.bfloat16, {"state_dtype": "packed"}),
    "bfloat16, master_weights": (torch.bfloat16, {"master_weights": True}),
    "bfloat16, no masters": (torch.bfloat16, {"master_weights": False}),
}
# `label: (class, rate)`. Each rate is an ordinary one for its class, and none has been tuned.
CLASSES = {
    "Adam": (adamite.Adam, 1e-3),
    "AdamW": (adamite.AdamW, 1e-3),
    "NAdam": (adamite.NAdam, 1e-3),
    "RAdam": (adamite.RAdam, 1e-3),
    "SparseAdam": (adamite.SparseAdam, 1e-3),
    "Lion": (adamite.Lion, 1e-4),
    "AdEMAMix": (adamite.AdEMAMix, 3e-4),
    "AdamWScheduleFree": (adamite.AdamWScheduleFree, 2.5e-3),
    "Muon": (adamite.Muon, 1e-3),
    "SGD": (adamite.SGD, 0.1),
    "SGD, momentum": (partial(adamite.SGD, momentum=0.9), 0.01),
    "RMSprop": (adamite.RMSprop, 1e-3),
    "RMSprop, centered": (partial(adamite.RMSprop, centered=True), 1e-3),
    "Adagrad": (adamite.Adagrad, 0.03),
    "Adamax": (adamite.Adamax, 2e-3),
    "Adadelta": (adamite.Adadelta, 1.0),
    "ASGD": (partial(adamite.ASGD, t0=1000), 0.1),
    "Rprop": (partial(adamite.Rprop, step_sizes=(1e-4, 1e-3)), 1e-3),
    "Adafactor": (adamite.Adafactor, 0.01),
    "Transformers' Adafactor": (
        partial(transformers.Adafactor, relative_step=False, scale_parameter=False),
        1e-3,
    ),
    "timm": (timm.Nadam, 1e-3),
    "Caffe2": (caffe2.AdamOptimizer, 1e-3),
}
# The share of the rate that is left when a share of the run is done.
SCHEDULES = {"constant": lambda done: 1.0, "decay": lambda done: 1 - done}


class Text:
    """Predicts a byte from the eight before it, with one hidden layer and 20,480 weights."""

    CONTEXT, BATCH, BYTES, EMBEDDING, WIDTH = 8, 32, 128, 16, 64
    DIGITS, GAP = ".3f", "+.2%"

    def __init__(self, seeds):
        self.seeds = seeds
        rows = (x[:, -self.CONTEXT - 1 :].clamp(max=self.BYTES - 1) for x in example.load_windows())
        self.training, self.validation = (x.long() for x in rows)

    def start(self):
        """The hidden matrices, which Muon needs one by one, and the other weights."""
        inputs = self.CONTEXT * self.EMBEDDING
        hidden = [torch.randn(inputs, self.WIDTH) * inputs**-0.5 for _ in range(self.seeds)]
        embeddings = torch.randn(self.seeds * self.BYTES, self.EMBEDDING)
        return hidden, [embeddings, torch.randn(self.seeds * self.WIDTH, self.BYTES) * self.WIDTH**-0.5]

    def _losses(self, weights, rows):
        *hidden, embeddings, head = (x.float() for x in weights)
        own_rows = rows[..., :-1] + self.BYTES * torch.arange(self.seeds).view(-1, 1, 1)
        x = functional.embedding(own_rows, embeddings).flatten(2)
        logits = (x @ torch.stack(hidden)).relu() @ head.view(self.seeds, self.WIDTH, self.BYTES)
        losses = functional.cross_entropy(logits.flatten(0, 1), rows[..., -1].flatten(), reduction="none")
        return losses.view(self.seeds, -1).mean(1)

    def gradients(self, weights):
        rows = self.training[torch.randint(len(self.training), (self.seeds, self.BATCH))]
        return torch.autograd.grad(self._losses(weights, rows).sum(), weights)

    def score(self, weights):
        return self._losses(weights, self.validation.expand(self.seeds, -1, -1))


class Bowl:
    """No loss that the weights cannot remove hides a gap here, so it shows far smaller ones than `Text`."""

    SHAPE, SIZE, NOISE = (32, 32), 0.05, 0.3
    DIGITS, GAP = ".5f", "+.0%"

    def __init__(self, seeds):
        self.best = self.SIZE * torch.randn(seeds, *self.SHAPE, generator=torch.Generator().manual_seed(1))

    def start(self):
        return [x + 0.015 * torch.randn_like(x) for x in self.best], []

    @torch.no_grad()
    def gradients(self, weights):
        slopes = (torch.stack(weights) - self.best) / self.SIZE
        return (slopes + self.NOISE * torch.randn_like(slopes)).to(weights[0].dtype).unbind()

    def score(self, weights):
        return (torch.stack(weights) - self.best).square().mean((1, 2)).sqrt()


def by_rows(gradient):
    """A sparse gradient that lists the rows which are not zero. `to_sparse` is too slow for every step."""
    rows = gradient.any(1).nonzero().T
    return torch.sparse_coo_tensor(
        rows, gradient[rows[0]], gradient.shape, check_invariants=False, is_coalesced=True
    )


def build(name, hidden, others, options, rate_factor):
    kind, lr = CLASSES[name]
    groups = [{"params": hidden + others, **options}]
    if name == "Muon":  # Only its AdamW has moments to pack.
        groups = [{"params": hidden, **options, "state_dtype": None}]
        groups += [{"params": others, "use_muon": False, "weight_decay": 0.01, **options}] if others else []
    return kind(groups, lr * rate_factor)


def scores(task, name, label, schedule, marks, rate_factor):
    """The score of each seed after each of the `marks`, which count steps. ASGD's is of its average."""
    torch.manual_seed(0)
    dtype, options = FORMATS[label]
    # Every format starts from weights that bfloat16 can hold.
    hidden, others = ([x.bfloat16().to(dtype).requires_grad_() for x in part] for part in task.start())
    optimizer, weights, found = build(name, hidden, others, options, rate_factor), hidden + others, []
    peak = optimizer.param_groups[0]["lr"]
    for first, last in zip([0, *marks], marks):
        getattr(optimizer, "train", list)()
        for step in range(first, last):
            for group in optimizer.param_groups:
                group["lr"] = peak * SCHEDULES[schedule](step / marks[-1])
            for weight, gradient in zip(weights, task.gradients(weights)):
                weight.grad = by_rows(gradient) if name == "SparseAdam" else gradient
            optimizer.step()
        getattr(optimizer, "eval", list)()
        with torch.no_grad():
            found.append(task.score([optimizer.state.get(x, {}).get("ax", x) for x in weights]))
    return torch.stack(found)


def rows_of(task, name, schedule, marks, args):
    run = partial(scores, task, name, schedule=schedule, marks=marks, rate_factor=args.rate_factor)
    exact = run("float32")
    yield [name, "float32", *(f"{x.mean():{task.DIGITS}}" for x in exact)]
    kind = getattr(CLASSES[name][0], "func", CLASSES[name][0])
    cannot_pack = not (task.start()[1] if name == "Muon" else kind.packed_pair)
    for label in args.formats:
        if not (cannot_pack and "packed" in label):
            gaps = run(label) / exact - 1
            spreads = (f"{(x.max() - x.min()) / 2:{task.GAP[1:]}}" for x in gaps)
            yield ["", label, *(f"{x.mean():{task.GAP}} ± {spread}" for x, spread in zip(gaps, spreads))]


def main():
    tasks = {"text": Text, "bowl": Bowl}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", nargs="?", choices=tasks, default="text")
    parser.add_argument("--steps", type=int, default=15_000)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--schedule", choices=SCHEDULES, default="constant", help="decay is linear, to zero")
    parser.add_argument("--rate-factor", type=float, default=1.0, help="multiplies each class's rate")
    parser.add_argument("--only", nargs="+", choices=CLASSES, default=list(CLASSES))
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS)[1:], default=["bfloat16", "packed"])
    args = parser.parse_args()
    torch.set_num_threads(1)  # The tensors are too small to gain from more.
    task, marks = tasks[args.task](args.seeds), [args.steps // 10, args.steps // 3, args.steps]
    rows = [row for name in tqdm(args.only) for row in rows_of(task, name, args.schedule, marks, args)]
    print_table(["class", "format", *(f"{mark:,} steps" for mark in marks)], rows)


if __name__ == "__main__":
    main()
