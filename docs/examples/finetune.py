"""Fine-tune distilgpt2 under Hugging Face's Trainer with several optimizers, and compare them.

All get the same seed, batches and clipping. They run one after another, each in a process of its own for the
sake of its peak memory, which is under 3 GB.
"""

import argparse
import importlib.util
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import float32_matmul
import torch
import transformers
from tqdm import tqdm

import adamite

HELD_OUT_ROWS, EVALUATIONS = 32, 4


class Contender(NamedTuple):
    label: str
    # The optimizer that Trainer builds, and the options with which Adamite takes it over, if it does.
    optim: str = "adamw_torch"
    options: dict | None = None
    dtype: torch.dtype = torch.float32


CONTENDERS = {
    "torch": Contender("torch AdamW"),
    "torch-fused": Contender("torch AdamW, fused", "adamw_torch_fused"),
    "adamite": Contender("Adamite", options={}),
    "packed": Contender("Adamite, packed", options={"state_dtype": "packed"}),
    "torch-bfloat16": Contender("torch AdamW, fused, bfloat16", "adamw_torch_fused", dtype=torch.bfloat16),
    "bfloat16": Contender("Adamite, bfloat16", options={}, dtype=torch.bfloat16),
    "bfloat16-packed": Contender(
        "Adamite, bfloat16, packed", options={"state_dtype": "packed"}, dtype=torch.bfloat16
    ),
}
if importlib.util.find_spec("bitsandbytes"):
    CONTENDERS["bitsandbytes"] = Contender("bitsandbytes AdamW8bit", "adamw_bnb_8bit")


class Meter(transformers.TrainerCallback):
    def __init__(self):
        self.steps, self.iterations, self.peak_bytes = [], [], 0

    def on_step_begin(self, args, state, control, **kwargs):
        self.iteration_start = now(args.device)

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        self.step_start = now(args.device)

    def on_optimizer_step(self, args, state, control, **kwargs):
        self.steps.append(now(args.device) - self.step_start)

    def on_step_end(self, args, state, control, **kwargs):
        self.iterations.append(now(args.device) - self.iteration_start)
        self.peak_bytes = peak_bytes(args.device)


def now(device):
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def peak_bytes(device):
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def load_rows(args):
    """Rows to train on, and rows from the end of the text that are held out."""
    text = args.file.read_text(encoding="utf-8") if args.file else "\n\n".join(topics.values())
    # A paragraph that came twice could be both trained on and held out.
    paragraphs = dict.fromkeys(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer("\n".join(paragraphs), verbose=False).input_ids
    rows = [tokens[end - args.length : end] for end in range(args.length, len(tokens) + 1, args.length)]
    if len(rows) < 2 * HELD_OUT_ROWS:
        sys.exit(f"The text has {len(tokens):,} tokens; it needs {2 * HELD_OUT_ROWS * args.length:,}.")
    rows = [{"input_ids": row, "labels": row} for row in rows]
    return rows[:-HELD_OUT_ROWS], rows[-HELD_OUT_ROWS:]


def fine_tune(contender, args, training, held_out):
    """Runs in the contender's own process. Returns its row of the table, and its held-out loss by step."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if args.float32_matmul and contender.dtype != torch.float32:
        float32_matmul.switch_on()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=contender.dtype)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            optim=contender.optim,
            seed=args.seed,
            max_grad_norm=1.0,
            weight_decay=0.01,
            max_steps=args.steps,
            eval_strategy="steps",
            eval_steps=-(-args.steps // EVALUATIONS),
            save_steps=args.steps,
            per_device_train_batch_size=args.batch,
            per_device_eval_batch_size=args.batch,
            dataloader_pin_memory=False,
            disable_tqdm=True,
            report_to="none",
        )
        meter = Meter()
        if contender.options is not None:
            adamite.patch(**contender.options)  # This line is all that your own script needs.
        data = {"train_dataset": training, "eval_dataset": held_out, "callbacks": [meter]}
        trainer = transformers.Trainer(model, arguments, **data)
        trainer.remove_callback(transformers.PrinterCallback)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        checkpoint_bytes = sum(file.stat().st_size for file in Path(folder).glob("checkpoint-*/*"))
        if args.steps % arguments.eval_steps:
            trainer.evaluate()
    step, iteration = (1000 * statistics.median(times) for times in (meter.steps, meter.iterations))
    sizes = (f"{size / 1e6:,.0f} MB" for size in (meter.peak_bytes, checkpoint_bytes))
    losses = {0: before} | {x["step"]: x["eval_loss"] for x in trainer.state.log_history if "eval_loss" in x}
    return [
        f"{before:.4f} → {losses[args.steps]:.4f}",
        f"{step:,.0f} ms",
        f"{iteration:,.0f} ms",
        *sizes,
    ], losses


def compare(names, args):
    rows, results = load_rows(args), {}
    for name in tqdm(names):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(fine_tune, CONTENDERS[name], args, *rows).result()
    return results


def plot(curves, file):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    # Several curves coincide, so each has its own marker.
    for (name, losses), marker in zip(curves.items(), "osD^v+x1"):
        style = "-" if CONTENDERS[name].dtype == torch.float32 else "--"
        axes.plot(
            losses.keys(),
            losses.values(),
            style,
            marker=marker,
            fillstyle="none",
            label=CONTENDERS[name].label,
        )
    axes.set(xlabel="step", ylabel="held-out loss")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(file, dpi=110)


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="UTF-8 text; the default is Python's help topics")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--steps", type=positive, default=60)
    parser.add_argument("--batch", type=positive, default=2, help="rows in a batch")
    parser.add_argument("--length", type=positive, default=128, help="tokens in a row")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--float32-matmul", action="store_true", help="for a processor without bfloat16 arithmetic"
    )
    parser.add_argument("--plot", type=Path, help="an image file for the held-out loss; needs matplotlib")
    args = parser.parse_args()
    if args.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib")

    results = compare(dict.fromkeys(args.only), args)
    print("| Optimizer | Held-out loss | Optimizer step | Whole iteration | Peak memory | Checkpoint |")
    print("|---|---|---|---|---|---|")
    for name, (cells, _) in results.items():
        print("|", " | ".join([CONTENDERS[name].label, *cells]), "|")
    if args.plot:
        plot({name: losses for name, (_, losses) in results.items()}, args.plot)


if __name__ == "__main__":
    main()
