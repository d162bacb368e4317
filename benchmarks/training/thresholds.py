"""Where two habits start to harm a bfloat16 run.

accumulation  adding up many micro-batches' gradients in bfloat16, against doing so in float32
rounds        a new optimizer every few steps, on gradients that hardly vary, against float32 weights
"""

import argparse

import torch
from tqdm import tqdm

import adamite
from benchmarks.common.timing import print_table
from benchmarks.training.long_runs import Text

# A step computes this many gradients, and adds each as often as it takes to reach the count of micro-batches.
# So every count has the same exact sum. Fresh micro-batches would cancel more, and stall the sum later.
DISTINCT = 32
MICRO_BATCHES = 32, 128, 512, 2048, 8192
VARIATIONS = 0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3
ROUND_LENGTHS = 1, 10


def mean_and_spread(values, style):
    return f"{values.mean():{style}} ± {(values.max() - values.min()) / 2:{style.lstrip('+')}}"


def accumulated_loss(task, count, dtype, steps):
    """Train bfloat16 weights on gradients that are added up in `dtype`, and return each seed's loss."""
    torch.manual_seed(0)
    weights = [x.bfloat16().requires_grad_() for part in task.start() for x in part]
    optimizer = adamite.AdamW(weights, lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        parts = [torch.cat([x.flatten() for x in task.gradients(weights)]) / count for _ in range(DISTINCT)]
        total = torch.zeros_like(parts[0], dtype=dtype)
        for part in parts * (count // DISTINCT):
            total += part
        for weight, gradient in zip(weights, total.split([x.numel() for x in weights])):
            weight.grad_dtype = dtype
            weight.grad = gradient.view_as(weight)
        optimizer.step()
        scheduler.step()
    with torch.no_grad():
        return task.score(weights)


def accumulation(args):
    task = Text(args.seeds)
    exact = accumulated_loss(task, DISTINCT, torch.float32, args.steps)
    rows = [["any, in float32", f"{exact.mean():.3f}", ""]]
    for count in tqdm(MICRO_BATCHES):
        loss = accumulated_loss(task, count, torch.bfloat16, args.steps)
        rows.append([f"{count:,}", f"{loss.mean():.3f}", mean_and_spread(loss / exact - 1, "+.2%")])
    print_table(["micro-batches", "validation loss", "against float32"], rows)


def progress_in_rounds(dtype, variation, length, seeds):
    """Minimize Σ slope · |weight - best|, and return the share of that loss that each seed removes.

    This is the worst case: apart from the noise, a gradient stays the same until its weight has arrived.
    """
    torch.manual_seed(0)
    start = (1 + torch.rand(seeds, 4096)).bfloat16().float()
    best, slopes = start + 0.25 * torch.randn_like(start).sign(), 0.5 + torch.rand_like(start)
    weight = start.to(dtype, copy=True).requires_grad_()
    for step in range(3000):
        if step % length == 0:
            optimizer = adamite.Adam([weight], lr=2e-4)
        noise = 1 + variation * torch.randn_like(start)
        weight.grad = (slopes * (weight.detach() - best).sign() * noise).to(dtype)
        optimizer.step()
    before, after = ((slopes * (x - best).abs()).sum(1) for x in (start, weight.detach()))
    return 1 - after / before


def rounds(args):
    rows = []
    for variation in tqdm(VARIATIONS):
        rows.append([f"{variation:.1%}"])
        for length in ROUND_LENGTHS:
            exact, rounded = (
                progress_in_rounds(dtype, variation, length, args.seeds)
                for dtype in (torch.float32, torch.bfloat16)
            )
            rows[-1].append(mean_and_spread(rounded / exact, ".1%"))
    print("Share of float32's progress")
    print_table(["gradients vary by", *(f"rounds of {length}" for length in ROUND_LENGTHS)], rows)


def main():
    parts = {part.__name__: part for part in (accumulation, rounds)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument("--steps", type=int, default=300, help="for the accumulation part")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)  # The tensors are too small to gain from more.
    for name in args.parts:
        parts[name](args)
        print(flush=True)


if __name__ == "__main__":
    main()
