"""`benchmarks/gpu.py`, rehearsed on the CPU, so that time on a GPU is not lost to a typo."""

import os
import re
import subprocess

import pytest
from helpers import ROOT, USES_MOCK_GPU, environment, python_command, run_python

pytestmark = pytest.mark.skipif(not USES_MOCK_GPU, reason="needs Triton's interpreter, and no GPU")
COMMAND = ROOT / "benchmarks" / "gpu.py"
NOT_NEEDED = [
    "llvmlite",
    "transformers",
    "accelerate",
    "lightning",
    "omegaconf",
    "expecttest",
    "tqdm",
    "schedulefree",
    "timm",
    "lion_pytorch",
    "pytorch_optimizer",
]

# Stand-ins for other libraries: one always raises, and one brings its process down once.
PEERS = {
    "optimi": """
def AdamW(params, lr, triton):
    raise RuntimeError("no kernel image")
""",
    "flashoptim": """
import os, pathlib, torch

def FlashAdamW(params, lr, master_weight_bits):
    mark = pathlib.Path(__file__).with_name("has_crashed")
    if not mark.exists():
        mark.touch()
        os._exit(1)
    return torch.optim.AdamW(params, lr)
""",
}


def test_a_rehearsal_needs_few_libraries_and_one_failure_hides_nothing(tmp_path):
    absent = f"import sys\nsys.modules.update(dict.fromkeys({[*NOT_NEEDED, 'bitsandbytes']}))"
    for name, source in (PEERS | {"sitecustomize": absent}).items():
        (tmp_path / f"{name}.py").write_text(source)
    printed = run_python(COMMAND, "--rehearse", "--out", tmp_path, PYTHONPATH=tmp_path)
    report = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert report in printed

    assert re.search(r"^\d{4} skipped in ", report, re.MULTILINE)
    assert "not measured" not in report
    assert "Not installed: bitsandbytes" in report
    rows = re.findall(r"^\| ([^|]+?) +(?:\| [\d.e+-]+ \([\d.]+×\) +){3}\| [\d.,]+ +\|$", report, re.MULTILINE)
    assert rows.count("Adamite") == rows.count("torch default") == rows.count("torch fused") == 9
    assert rows.count("FlashOptim, 8-bit") == 7
    assert rows.count("Adamite packed") == rows.count("Adamite packed, stochastic") == 2
    assert rows.count("Adamite offload_state") == rows.count("Adamite offload_state, packed") == 1
    assert rows.count("Adamite ema_decay") == rows.count("torch fused, _foreach_lerp_") == 1
    for label in ("a rule of one's own", "Adamite Lion", "Adamite AdEMAMix", "Adamite AdamWScheduleFree"):
        assert rows.count(label) == 2
    assert rows.count("Adamite Muon") == 5
    assert rows.count("Adamite SGD") == rows.count("Adamite RMSprop") == rows.count("Adamite Adafactor") == 1
    assert (
        len(re.findall(r"\| \d\.\d{4} +\|$", report.partition("## A whole fine-tune")[2], re.MULTILINE)) == 6
    )

    crash, *errors = report.partition("## Cases without figures")[2].strip().splitlines()
    assert crash == "- 1B, FlashOptim, 8-bit: its process crashed, or ran out of time"
    assert [error.partition("optimi, Triton: ")[2] for error in errors] == [
        "RuntimeError: no kernel image"
    ] * 8


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path):
    result = subprocess.run(
        python_command(COMMAND), cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert result.returncode and "finds no CUDA or ROCm device" in result.stderr
    assert not os.listdir(tmp_path)
