"""The classes of "Write your own optimizer", against timm's."""

import re

import pytest
import torch
from helpers import ROOT, assert_identical, parameters, params_of, paths_taken, train
from packages import timms


@pytest.fixture(scope="module")
def examples():
    text, scope = (ROOT / "docs" / "own-optimizer.md").read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), scope)
    return scope


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Lion", {"weight_decay": 0.1}),
        ("Adopt", {}),
        ("Adopt", {"clip_exp": None, "betas": (0.3, 0.4)}),
        ("Lamb", {}),
        ("Lamb", {"weight_decay": 0.0}),
    ],
    ids=str,
)
def test_it_is_timms(path, examples, name, settings):
    def weights(params):
        with torch.no_grad():
            params[1].zero_()  # As a bias starts.
        return params

    ours = examples[name](weights(path.params(dtype=torch.float64)), lr=0.05, **settings, **path.arguments)
    theirs = timms(name)(weights(parameters(dtype=torch.float64)), lr=0.05, **settings)
    train(ours, 20), train(theirs, 20)
    torch.testing.assert_close(params_of(ours), params_of(theirs), rtol=1e-6, atol=1e-6, check_device=False)
    assert "whole tensors" not in paths_taken(ours)


def test_adopts_first_step_moves_no_weight(path, examples):
    assert_identical(params_of(train(examples["Adopt"](path.params(), **path.arguments), 1)), parameters())
