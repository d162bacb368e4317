"""Draw the chart of the benchmarks page from what `step.py --json` wrote."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import ROOT
from benchmarks.cpu.step import BASELINE

BARS = {
    "torch AdamW default": ("torch AdamW, default", "#c4c4c4"),
    BASELINE: ("torch AdamW, fused", "#777777"),
    "adamite AdamW fused": ("Adamite AdamW", "#1f6fb4"),
    "adamite NAdam fused": ("Adamite NAdam", "#7fb8e6"),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path)
parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "speed.png")
args = parser.parse_args()
results = json.loads(args.results.read_text())

figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
for offset, (contender, (label, colour)) in enumerate(BARS.items()):
    speeds = [times[BASELINE] / times[contender] for times in results.values()]
    bars = axes.bar(
        [case + 0.21 * (offset - 1.5) for case in range(len(results))], speeds, 0.2, label=label, color=colour
    )
    axes.bar_label(bars, fmt="%.1f", fontsize=8)
axes.set_xticks(range(len(results)), [case.replace("/", "\n") for case in results])
axes.set_ylabel("speed of step(); torch's fused AdamW = 1")
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False)
figure.savefig(args.plot, dpi=120)
