"""The results of `measure` as Markdown."""

import textwrap

from benchmarks.common.timing import table, versus
from benchmarks.gpu.cases import CLIPPED, FINE_TUNE, PACKED, PACKED_STOCHASTIC, PEERS, SETS, cases
from benchmarks.gpu.measure import COPY

# On an H100: `set: the least speed against the rival`, for a whole step.
SPEED_TARGETS = {
    "Adamite": {name: 1.1 for name in SETS if "Adamite" in SETS[name].contenders}
    | {"LoRA": 1.6, "GPT-2, 148 groups": 3},
    CLIPPED: {"1B": 1.3, "GPT-2": 1.3, "ResNet-50": 3, "LoRA": 3, "1,000 vectors": 3, "MLP": 3},
    PACKED: {"1B": 1.6},
    PACKED_STOCHASTIC: {"1B, bfloat16": 2.5},
}
# `set: the least share of a copy's bandwidth`, for the default's device time.
BANDWIDTH_TARGETS = {"1B": 0.95, "GPT-2": 0.95, "1B, bfloat16": 0.85, "GPT-2, bfloat16": 0.85}
# AdamW reads the weight, the gradient and both moments, and writes all but the gradient.
PASSES = 7

LEGEND = """\
AdamW unless named. Times are medians in ms. In brackets is the speed against torch's fused AdamW, which was
timed in the same rounds; for clipping against `clip_grad_norm_` and it, for packed moments against it on
float32 weights, and for sparse rows and Muon against torch's own class.
A whole step runs from an idle device until its work ends, and host time until `step()` returns.
Peak memory is state and scratch on the device, without weights and gradients."""


def failures(results):
    """`case: cause` for each one that has no figures."""
    missing = {"error": "not reached"}
    return {case: cause for case in (COPY, *cases()) if (cause := results.get(case, missing).get("error"))}


def targets(measured):
    def row(name, what, value, least, form):
        found = (
            ("", "not measured") if value is None else (form(value), "met" if value >= least else "MISSED")
        )
        return [name, what, f"≥ {form(least)}", *found]

    rows = []
    for name, least in BANDWIDTH_TARGETS.items():
        share = None
        if COPY in measured and (name, "Adamite") in measured:
            result = measured[name, "Adamite"]
            share = PASSES * result["weights"] / result["device"][0] / measured[COPY]["bandwidth"]
        rows.append(row(name, "Adamite, share of copy bandwidth", share, least, "{:.1%}".format))
    for label, by_set in SPEED_TARGETS.items():
        for name, least in by_set.items():
            speed = None
            if (name, label) in measured:
                ours, theirs = measured[name, label]["whole"]
                speed = theirs / ours
            rows.append(row(name, f"{label}, whole step", speed, least, "{:.2f}×".format))
    return table(["Set", "Measure", "Target on an H100", "Measured", ""], rows)


def set_table(name, measured):
    rows = [
        [
            label,
            *(versus(*result[key]) for key in ("whole", "device", "host")),
            f"{result['memory'] / 1e6:,.1f}",
        ]
        for (of_set, label), result in measured.items()
        if of_set == name
    ]
    return table([name, "whole step", "device", "host", "peak memory, MB"], rows)


def fine_tune_table(measured):
    rows = [
        [label, f"{x['speed']:,.0f}", f"{x['memory'] / 1e6:,.0f}", f"{x['loss']:.4f}"]
        for (name, label), x in measured.items()
        if name == FINE_TUNE
    ]
    return table(
        ["GPT-2's layers, under autocast", "tokens a second", "peak memory, MB", "held-out loss"], rows
    )


def benchmark_sections(results):
    failed = failures(results)
    measured = {case: result for case, result in results.items() if case not in failed}
    sections = ["## Targets"]
    if copy := measured.get(COPY):
        sections.append(f"{copy['name']}. A device copy moves {copy['bandwidth'] / 1e9:,.0f} GB/s.")
    sections += [targets(measured), "## Steps", LEGEND, *(set_table(name, measured) for name in SETS)]
    sections += ["## A whole fine-tune", fine_tune_table(measured)]
    if absent := [label for label, peer in PEERS.items() if not peer.is_installed]:
        sections.append(f"Not installed: {'; '.join(absent)}.")
    if failed:
        lines = [f"- {name}, {label}: {textwrap.shorten(why, 300)}" for (name, label), why in failed.items()]
        sections += ["## Cases without figures", "\n".join(lines)]
    return sections
