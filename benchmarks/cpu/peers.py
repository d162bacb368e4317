"""Other fast optimizers on ResNet-50's shapes, with the time of their first step. Absent ones are left out.

They come from `pip install deepspeed torch-optimi torchao`. Some need a C++ compiler.
"""

import importlib
import importlib.util
import os
import tempfile

import torch

from benchmarks.common.models import SHAPES, Workload
from benchmarks.common.timing import medians, print_table, seconds, versus

F32, BF16 = torch.float32, torch.bfloat16

# `label: (dtype, module, class, arguments)`. The first of each dtype is the baseline.
CONTENDERS = {
    "torch AdamW fused": (F32, "torch.optim", "AdamW", {"fused": True}),
    "Adamite AdamW": (F32, "adamite", "AdamW", {}),
    "Adamite NAdam": (F32, "adamite", "NAdam", {}),
    "torch NAdam, compiled": (F32, "torch.optim", "NAdam", {}),
    "DeepSpeed CPUAdam": (F32, "deepspeed.ops.adam", "DeepSpeedCPUAdam", {}),
    "optimi AdamW": (F32, "optimi", "AdamW", {}),
    "torch AdamW fused, bfloat16": (BF16, "torch.optim", "AdamW", {"fused": True}),
    "Adamite master_weights": (BF16, "adamite", "AdamW", {"master_weights": True}),
    "Adamite AdamW, bfloat16": (BF16, "adamite", "AdamW", {}),
    "optimi Kahan summation": (BF16, "optimi", "AdamW", {"kahan_sum": True}),
    "torchao stochastic rounding": (BF16, "torchao.optim", "_AdamW", {"bf16_stochastic_round": True}),
}


def main():
    workloads = {dtype: Workload(SHAPES["resnet50"], dtype) for dtype in (F32, BF16)}
    contenders, first_steps, baselines = {}, {}, {}
    for label, (dtype, module, name, arguments) in CONTENDERS.items():
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            continue
        workload, kind = workloads[dtype], getattr(importlib.import_module(module), name)

        def start(label=label, workload=workload, kind=kind, arguments=arguments):
            step = kind(workload.params, lr=1e-3, **arguments).step
            step = torch.compile(step) if "compiled" in label else step
            contenders[label] = workload.contender(step)
            step()

        workload.fresh_gradients()
        first_steps[label] = seconds(start)
        baselines.setdefault(dtype, label)
    times = medians(contenders, 15)
    rows = [[x, versus(times[x], times[baselines[CONTENDERS[x][0]]]), f"{first_steps[x]:.1f}"] for x in times]
    print_table(["ResNet-50", "ms", "first step, s"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        for cache in ("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
            os.environ[cache] = empty
        main()
