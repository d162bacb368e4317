"""What a user's type checker makes of the package."""

import re

from helpers import ROOT
from mypy import api

PROGRAM = """
import torch
from adamite import optim
from adamite.optim import NAdam
from adamite.optim.adamw import AdamW

params = [torch.ones(1)]
optimizer = optim.AdamW(params, master_weights=True)
optimizer.max_grad_norm = 1.0
optim.lr_scheduler.StepLR(optimizer, 1)
reveal_type((optimizer, optim.Adam(params), optim.RAdam(params), optim.SparseAdam(params)))
reveal_type((NAdam(params, ema_decay=0.9), AdamW(params, state_dtype="packed"), optim.SGD(params)))
reveal_type(optim.LBFGS(params))
optim.AdamW(params, master_weight=True)
"""


def test_the_names_in_optim_have_our_signatures(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # For the project's settings, and for mypy's cache of torch.
    monkeypatch.setenv("MYPYPATH", str(ROOT / "src"))
    (tmp_path / "program.py").write_text(PROGRAM)
    report, _, _ = api.run(["--follow-imports=silent", str(tmp_path / "program.py")])
    revealed = " ".join(re.findall('Revealed type is "(.*)"', report))
    assert re.findall(r"(\w+)\.optim", revealed) == ["adamite"] * 7 + ["torch"], report
    assert re.findall(r'error: (.*?".*?")', report) == ['Unexpected keyword argument "master_weight"']
