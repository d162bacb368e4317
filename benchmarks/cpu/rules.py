"""Rules of one's own: AdamW written down, against Adamite's, and the manual's examples, against timm's."""

import argparse
import re

import torch

import adamite
from benchmarks import ROOT
from benchmarks.common.models import SHAPES, Workload
from benchmarks.common.oracles import timms
from benchmarks.common.timing import medians, print_table, versus


class AdamW(adamite.Optimizer):
    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @staticmethod
    def first_state(p, group):
        return {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}

    @staticmethod
    def update_rule(p, g, state, group):
        (beta1, beta2), step = group["betas"], state["step"]
        m = state["exp_avg"] = beta1 * state["exp_avg"] + (1 - beta1) * g
        v = state["exp_avg_sq"] = beta2 * state["exp_avg_sq"] + (1 - beta2) * g**2
        update = m / (1 - beta1**step) / ((v / (1 - beta2**step)).sqrt() + group["eps"])
        return p - group["lr"] * (update + group["weight_decay"] * p)


def pairs():
    """`label: (the rule, what it is compared with)`"""
    text, examples = (ROOT / "docs" / "own-optimizer.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), examples)
    found = {"AdamW, against Adamite's": (AdamW, adamite.AdamW)}
    return found | {f"{x}, against timm's": (examples[x], timms(x)) for x in ("Lion", "Adopt", "Lamb")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sets", nargs="*", default=["gpt2", "resnet50", "lora", "mlp"], help=f"any of {', '.join(SHAPES)}"
    )
    parser.add_argument("--seconds", type=float, default=3, help="time to spend on each pair, at least")
    args = parser.parse_args()

    rows = {label: [label] for label in pairs()}
    for name in args.sets:
        workload = Workload(SHAPES[name])
        for label, kinds in pairs().items():
            contenders = {kind: workload.contender(kind(workload.params).step) for kind in kinds}
            rows[label].append(versus(*medians(contenders, args.seconds).values()))
            del contenders
    print_table(["ms", *args.sets], rows.values())


if __name__ == "__main__":
    main()
