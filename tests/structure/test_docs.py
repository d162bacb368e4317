"""The manual's examples, run as they are written."""

import ast
import contextlib
import copy
import doctest
import importlib
import re

import pytest
import torch
from helpers import ROOT, draw, run_python, train
from sources import TREES

import adamite
from adamite.optimizers.arguments import OPTIONS, AllOptions

EXAMPLES = ROOT / "docs" / "examples"


def blocks(page, language="python"):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def shown_output(page):
    """Each `text` block that directly follows a block of code."""
    return re.findall(
        r"^```\n+```text\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def run_page(page):
    names = {}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)
    return names


PAGES = [page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if blocks(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_page(page)
    assert capsys.readouterr().out == "".join(shown_output(page))


@pytest.mark.parametrize("module", [name for name, tree in TREES.items() if ">>> " in ast.unparse(tree)])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed


def test_a_new_algorithm_takes_under_40_lines_and_gets_every_path(path):
    page = ROOT / "docs" / "architecture.md"
    assert len("".join(blocks(page)).splitlines()) < 40
    (param,) = path.params([(50,)])
    train(run_page(page)["UncorrectedAdamW"]([param], lr=0.1, weight_decay=0.5, **path.arguments), 3)

    expected, m, v = draw((50,), torch.float64, 0), 0, 0
    for step in range(3):
        g = draw((50,), torch.float64, 1000 * (step + 1))
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        expected = expected * (1 - 0.1 * 0.5) - 0.1 * m / (v.sqrt() + 1e-8)
    torch.testing.assert_close(param.cpu(), expected.float())


@pytest.mark.parametrize(
    "flags", [["--optimizer", "NAdam", "--clip", "0.5"], ["--in-backward", ROOT / "LICENSE"]]
)
def test_the_training_example_learns_as_torch_does(flags):
    output = run_python(EXAMPLES / "train.py", "--steps", 30, *flags)
    theirs, ours = (float(line.split()[1]) for line in output.splitlines()[-2:])
    assert "fused" in output
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours < 4.5  # Guessing costs 5.5.


def test_it_trains_a_bfloat16_model_to_float32s_loss_where_torch_falls_behind():
    flags = "--dtype", "bfloat16", "--float32-matmul", "--lr", 3e-5, "--steps", 200
    output = run_python(EXAMPLES / "train.py", *flags)
    exact, theirs, ours = (float(line.split()[2]) for line in output.splitlines()[-3:])
    assert ours == pytest.approx(exact, abs=0.02) and theirs > exact + 0.2


def test_the_embedding_example_learns():
    losses = list(map(float, re.findall(r"loss (\S+)", run_python(EXAMPLES / "embedding.py"))))
    assert losses[-1] < losses[0] / 2


def test_the_page_on_own_rules_names_the_options_that_a_rule_lacks():
    page = ROOT / "docs" / "own-optimizer.md"
    cell = re.search(r"^\|(.*)\| lacks them", page.read_text(encoding="utf-8"), re.MULTILINE)[1]
    lacking, lion = set(re.findall("`(.*?)`", cell)), run_page(page)["Lion"]
    for name in {"amsgrad", *AllOptions.__annotations__}:
        with pytest.raises(TypeError, match=name) if name in lacking else contextlib.nullcontext():
            lion([torch.ones(2, requires_grad=True)], **{name: OPTIONS[name].default})


def test_as_the_page_on_precision_says_state_from_outside_a_step_is_rounded_to_nearest():
    weight = torch.ones(1000, dtype=torch.bfloat16, requires_grad=True)
    optimizer = train(adamite.Adam([weight]), 1)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["exp_avg"] = torch.full((1000,), 1.003)
    optimizer.load_state_dict(saved)
    assert (optimizer.state[weight]["exp_avg"] == 1).all()
