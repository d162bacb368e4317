"""A state tensor with an elementwise update takes edits to `maths/` and the option table, and no others."""

import shutil
import sys

import torch
from helpers import run_code
from sources import PACKAGE

# In a copy of the package, `old` becomes `new`.
EDITS = [
    (
        "maths/slots.py",
        "    sparse: str | None = None\n",
        "    sparse: str | None = None\n    total: bool = False\n",
    ),
    (
        "maths/slots.py",
        "\n\ndef present(",
        """
SLOTS["total"] = Slot(
    "total",
    Shape.LIKE_PARAM,
    is_present=lambda param, options: options.total,
    dtype=lambda param, options: torch.float32,
    first_value=lambda param, state: param.detach(),
    can_start_late=True,
    in_torch=False,
    update=lambda xp, k, old, weight: old + weight,
)

def present(""",
    ),
    (
        "optimizers/arguments.py",
        "OPTIONS = {\n",
        'OPTIONS = {\n    "total": _own(flag, False, Saved.WHILE_SET),\n',
    ),
    ("optimizers/arguments.py", "    master_weights: bool\n", "    master_weights: bool\n    total: bool\n"),
]

USE = """
import sys
sys.path.insert(0, FOLDER)
import torch, adamite
from helpers import PATHS, give_gradients, parameters, paths_taken, through_a_file, train_rows

def check(optimizer, step):
    (param,) = optimizer.param_groups[0]["params"]
    expected = param.detach().clone()
    for number in range(3):
        give_gradients([param], number)
        step()
        expected += param.detach()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    torch.testing.assert_close(optimizer.state[param]["total"], expected)
    print(*paths_taken(optimizer))

for path in PATHS:
    if not path.is_cuda:
        optimizer = path.optimizer("NAdam", path.params([(50,)]), total=True)
        check(optimizer, optimizer.step)

optimizer = adamite.AdamW(parameters([(50,)]), total=True)
check(optimizer, torch.compile(optimizer.step, backend="aot_eager"))

(table,) = parameters([(12, 4)])
before = table.detach().clone()
optimizer = train_rows(adamite.AdamW([table], sparse="lazy", total=True), 1)
total = optimizer.state[table]["total"]
torch.testing.assert_close([total[3], total[1]], [before[3] + table[3], before[1]])
"""


def test_a_running_total_of_the_weights_works_on_every_path(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "adamite", ignore=shutil.ignore_patterns("__pycache__"))
    for name, old, new in EDITS:
        text = (copy / name).read_text(encoding="utf-8")
        assert text.count(old) == 1
        (copy / name).write_text(text.replace(old, new), encoding="utf-8")

    taken = set(run_code(USE.replace("FOLDER", repr(str(tmp_path)))).split())
    assert taken >= {"fused", "foreach", "single-tensor"}
    assert "triton" in taken or sys.platform != "linux" or torch.cuda.is_available()
