"""Rules of one's own: AdamW and RAdam written down, against Adamite's, and the manual's, against timm's."""

import argparse
import re
from functools import partial

import adamite
from benchmarks import ROOT
from benchmarks.common.models import SHAPES, Workload
from benchmarks.common.oracles import timms
from benchmarks.common.own_rule import AdamW, RAdam
from benchmarks.common.timing import medians, print_table, versus


def pairs():
    """`label: (the rule, what it is compared with)`"""
    text, examples = (ROOT / "docs" / "own-optimizer.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), examples)
    found = {"AdamW, against Adamite's": (AdamW, adamite.AdamW)}
    found["RAdam with `if`, against Adamite's"] = RAdam, partial(adamite.RAdam, weight_decay=0.01)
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
