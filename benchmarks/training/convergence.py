"""Whether models train as well with Adamite's options as in float32.

precision  the example model at a low rate, in bfloat16 and with each precision option
packed     a small transformer with rare words, with packed moments
variants   the example model with each further optimizer, beside the class that it replaces
noise      how far packed moments take a weight from float32's path, on made-up gradients
"""

import argparse
import importlib.util
import statistics
import warnings
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from tqdm import tqdm

import adamite
from benchmarks import ROOT
from benchmarks.common import oracles
from benchmarks.common.examples import example, float32_matmul
from benchmarks.common.models import PACKED
from benchmarks.common.timing import print_table
from benchmarks.training import words

# `label: (dtype, options, line style)`. The styles differ because several curves coincide.
SETTINGS = {
    "float32": (torch.float32, {}, "-"),
    "float32, state_dtype=bfloat16": (torch.float32, {"state_dtype": torch.bfloat16}, "--"),
    "bfloat16": (torch.bfloat16, {}, ":"),
    "bfloat16, master_weights": (torch.bfloat16, {"master_weights": True}, "-."),
    "bfloat16, stochastic_rounding=False": (torch.bfloat16, {"stochastic_rounding": False}, "-"),
}
EVALUATIONS = 10
BETAS = [(0.9, 0.999), (0.9, 0.95), (0.99, 0.999)]


# The rates of the variants part. Each is an ordinary one for its class, and none has been tuned.
RATES = {"Lion": 1e-4, "AdamWScheduleFree": 2.5e-3, "Muon": 5e-3}


def curve(dtype, build, seed, args, training, validation):
    """`build` makes the optimizer for a model."""
    torch.manual_seed(seed)
    model = example.build_model().to(dtype)
    optimizer, losses = build(model), []
    for _ in range(EVALUATIONS):
        getattr(optimizer, "train", list)()
        for _ in range(args.steps // EVALUATIONS):
            example.loss_on(model, example.draw_batch(training)).backward()
            optimizer.step()
            model.zero_grad()
        getattr(optimizer, "eval", list)()
        with torch.no_grad():
            losses.append(example.loss_on(model, validation).item())
    return losses


def on_all_parameters(kind, **settings):
    return lambda model: kind(model.parameters(), **settings)


def plot(curves, args):
    steps = [args.steps // EVALUATIONS * (point + 1) for point in range(EVALUATIONS)]
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for label, runs in curves.items():
        points = list(zip(*runs))
        axes.plot(steps, list(map(statistics.mean, points)), SETTINGS[label][2], label=label, linewidth=2)
        axes.fill_between(steps, list(map(min, points)), list(map(max, points)), alpha=0.15)
    axes.set(xlabel="step", ylabel="validation loss, nats a byte")
    axes.set_title(f"AdamW at lr {args.lr:g}: mean and range of {args.seeds} seeds")
    axes.legend(frameon=False)
    figure.savefig(args.plot, dpi=120)


def precision(args):
    windows = example.load_windows()
    curves = {
        label: [
            curve(dtype, on_all_parameters(adamite.AdamW, lr=args.lr, **options), seed, args, *windows)
            for seed in tqdm(range(args.seeds), label)
        ]
        for label, (dtype, options, _) in SETTINGS.items()
    }
    plot(curves, args)
    finals = {label: [run[-1] for run in runs] for label, runs in curves.items()}
    rows = [
        [label, f"{statistics.mean(x):.3f}", f"{min(x):.3f} to {max(x):.3f}"] for label, x in finals.items()
    ]
    print_table(["setting", "final loss", "range"], rows)


def variants(args):
    windows, rows = example.load_windows(), []
    builders = {
        label: [on_all_parameters(kind, lr=RATES.get(label, 5e-4)) for kind in (pair.theirs, pair.ours)]
        for label, pair in oracles.PAIRS.items()
        if label in ("caution", "clipping_threshold", "Lion", "AdEMAMix", "AdamWScheduleFree")
    }
    builders["Muon"] = [
        lambda model, kind=kind: kind(
            adamite.muon_groups(model, adamw={"lr": 5e-4, "weight_decay": 0.01}), lr=RATES["Muon"]
        )
        for kind in (oracles.TorchsTwo, adamite.Muon)
    ]
    for label, (theirs, ours) in builders.items():
        rows.append([label])
        for dtype, build in (
            (torch.float32, theirs),
            (torch.float32, ours),
            (torch.bfloat16, theirs),
            (torch.bfloat16, ours),
        ):
            x = [curve(dtype, build, seed, args, *windows)[-1] for seed in tqdm(range(args.seeds), label)]
            rows[-1].append(f"{statistics.mean(x):.3f} ± {(max(x) - min(x)) / 2:.3f}")
    print_table(["final loss", "oracle", "Adamite", "oracle, bfloat16", "Adamite, bfloat16"], rows)


def packed_contenders():
    """`label: (dtype, optimizer class)`. The first is the one to follow."""
    contenders = {"float32": (torch.float32, adamite.AdamW)}
    for label, (dtype, options) in PACKED.items():
        contenders[label] = dtype, partial(adamite.AdamW, **options)
    if importlib.util.find_spec("bitsandbytes"):
        from bitsandbytes.optim import AdamW8bit

        contenders["float32, bitsandbytes AdamW8bit"] = torch.float32, AdamW8bit
    return contenders


def packed(args):
    data = words.load_rows()

    def losses(dtype, kind, betas, seed):
        torch.manual_seed(seed)
        model = words.Transformer().to(dtype)
        optimizer = kind(model.parameters(), lr=2e-3, betas=betas, weight_decay=0.1)
        return words.train(model, optimizer, args.steps, *data)

    for betas in BETAS:
        rows, baseline = [], None
        for label, contender in packed_contenders().items():
            seeds = tqdm(range(args.seeds), f"{label}, betas {betas}")
            runs = torch.tensor([losses(*contender, betas, seed) for seed in seeds])
            baseline = runs if baseline is None else baseline
            # Runs with one seed start from the same weights and see the same batches.
            loss, (excess, rare_excess) = runs[:, 0], (runs / baseline - 1).T
            spread = f"{loss.mean():.3f} ({loss.min():.3f} to {loss.max():.3f})"
            rows.append([label, spread, *map(percentages, (excess, rare_excess))])
        print_table([f"betas {betas}", "validation loss", "against float32", "on rare words"], rows)
        print(flush=True)


def percentages(shares):
    return f"{shares.mean():+.2%} ({shares.min():+.2%} to {shares.max():+.2%})"


def noise(args):
    def path(gradient, betas, state_dtype):
        torch.manual_seed(0)
        weight = torch.zeros(10_000, requires_grad=True)
        optimizer = adamite.Adam([weight], betas=betas, state_dtype=state_dtype)
        for _ in range(args.steps):
            weight.grad = gradient(torch.randn_like(weight))
            optimizer.step()
        return weight.detach()

    gradients = {
        "steady, with as much noise": lambda draw: 1 + draw,
        "noise alone": lambda draw: draw,
        "on one step in 100": lambda draw: (1 + draw) * (torch.rand_like(draw) < 0.01),
    }
    rows = []
    for label, gradient in gradients.items():
        rows.append([label])
        for betas in BETAS:
            exact, rounded = (path(gradient, betas, dtype) for dtype in (None, "packed"))
            apart, further = (rounded - exact).norm() / exact.norm(), rounded.norm() / exact.norm() - 1
            rows[-1].append(f"{apart:.0%} apart, {further:+.1%}")
    print_table(["gradient", *(f"betas {betas}" for betas in BETAS)], rows)


def main():
    parts = {part.__name__: part for part in (precision, variants, packed, noise)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--lr", type=float, default=5e-5, help="for the precision part")
    parser.add_argument(
        "--plot", type=Path, default=ROOT / "docs" / "convergence.png", help="for the precision part"
    )
    parser.add_argument(
        "--float32-matmul", action="store_true", help="for a processor without bfloat16 arithmetic"
    )
    args = parser.parse_args()
    warnings.filterwarnings("ignore", ".*is poor at betas")  # Those are measured on purpose.
    if args.float32_matmul:
        float32_matmul.switch_on()
    for name in args.parts:
        parts[name](args)
        print()


if __name__ == "__main__":
    main()
