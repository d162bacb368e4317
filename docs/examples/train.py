"""Train a small byte-level language model with torch.optim and with Adamite, from the same seed."""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics

import float32_matmul
import torch
from torch import nn
from tqdm import tqdm

import adamite

CONTEXT = 16
BATCH = 128


def build_model(width=512):
    """Predicts the next byte from the `CONTEXT` before it."""
    return nn.Sequential(
        nn.Embedding(256, 32),
        nn.Flatten(),
        nn.Linear(CONTEXT * 32, width),
        nn.GELU(),
        nn.Linear(width, width),
        nn.GELU(),
        nn.Linear(width, 256),
    )


def load_windows(file=None):
    """Training and validation rows, each a context and the byte that follows it."""
    text = file.read_bytes() if file else "\n".join(topics.values()).encode()
    if len(text) < 1000:
        raise SystemExit(f"{file} has {len(text)} bytes; training needs at least 1,000")
    data = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    split = len(data) * 9 // 10
    training, validation = (part.unfold(0, CONTEXT + 1, 1) for part in (data[:split], data[split:]))
    return training, validation[:: len(validation) // 4096 + 1]


def loss_on(model, windows):
    windows = windows.long()
    return nn.functional.cross_entropy(model(windows[:, :-1]).float(), windows[:, -1])


def draw_batch(training):
    return training[torch.randint(len(training), (BATCH,))]


def train(library, dtype, args, training, validation):
    torch.manual_seed(args.seed)
    model, ours = build_model().to(dtype), library is adamite
    clipping = {"max_grad_norm": args.clip, "skip_nonfinite": args.skip_nonfinite} if ours else {}
    optimizer = getattr(library, args.optimizer)(model.parameters(), lr=args.lr, **clipping)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    if ours and args.in_backward:
        adamite.step_in_backward(optimizer)

    label = f"{library.__name__}.{args.optimizer}"
    if args.dtype != "float32":
        label += f" {str(dtype).removeprefix('torch.')}"
    optimizing, start = 0.0, time.perf_counter()
    for _ in tqdm(range(args.steps), label):
        loss_on(model, draw_batch(training)).backward()
        before = time.perf_counter()
        if args.clip and not ours:
            nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
        optimizing += time.perf_counter() - before
        optimizer.zero_grad()
        scheduler.step()
    total = time.perf_counter() - start

    if ours:
        print(f"\n{adamite.explain(optimizer)}\n")
    with torch.no_grad():
        loss = loss_on(model, validation).item()
    optimizer_time = "in backward" if ours and args.in_backward else f"{optimizing:.1f} s"
    return f"{label:28}{loss:16.4f}{optimizer_time:>16}{total:10.1f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a file to learn (default: Python's help topics)")
    parser.add_argument("--optimizer", choices=("Adam", "AdamW", "NAdam", "RAdam"), default="AdamW")
    parser.add_argument(
        "--dtype", choices=("float32", "bfloat16"), default="float32", help="bfloat16 is shown beside float32"
    )
    parser.add_argument(
        "--float32-matmul", action="store_true", help="for a processor without bfloat16 arithmetic"
    )
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clip", type=float, metavar="NORM", help="max_grad_norm, against clip_grad_norm_")
    parser.add_argument("--skip-nonfinite", action="store_true", help="let Adamite skip NaN gradients")
    parser.add_argument("--in-backward", action="store_true", help="let Adamite step during backward")
    args = parser.parse_args()
    if args.in_backward and (args.clip or args.skip_nonfinite):
        parser.error("--clip and --skip-nonfinite need all gradients, so they exclude --in-backward")
    if args.text and not args.text.is_file():
        parser.error(f"{args.text} is not a file")

    if args.float32_matmul:
        float32_matmul.switch_on()

    windows, dtype = load_windows(args.text), getattr(torch, args.dtype)
    runs = dict.fromkeys([(torch.optim, torch.float32), (torch.optim, dtype), (adamite, dtype)])
    rows = [train(*run, args, *windows) for run in runs]
    print(f"{'':28}{'validation loss':>16}{'optimizer time':>16}{'total time':>12}", *rows, sep="\n")


if __name__ == "__main__":
    main()
