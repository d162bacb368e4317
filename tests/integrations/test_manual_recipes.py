"""What the manual says about leaving the launcher, about the Hub and about distributed loads."""

import re
import shlex
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from helpers import ROOT, assert_identical, parameters, run_python, train
from trainers import language_model, training_arguments

import adamite

pytestmark = pytest.mark.usefixtures("fresh_accelerate")

# Each run takes two steps, and writes the next file.
SCRIPT = """
import pathlib, torch

folder = pathlib.Path(__file__).parent
done = len(list(folder.glob("*.pt")))
torch.manual_seed(0)
model = torch.nn.Linear(8, 4)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
if done:
    saved = torch.load(folder / f"{done - 1}.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
for _ in range(2):
    optimizer.zero_grad()
    model(torch.ones(8)).square().sum().backward()
    optimizer.step()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / f"{done}.pt")
print(type(optimizer).__module__)
"""


def test_the_manuals_commands_lead_from_packed_moments_back_to_torch(tmp_path):
    page = (ROOT / "docs" / "checkpoints.md").read_text(encoding="utf-8")
    block = re.search(r"^### With only the launcher\n.*?^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]
    (tmp_path / "train.py").write_text(SCRIPT)
    packages = []
    for line in block.splitlines():
        *launcher, python, script = shlex.split(line, comments=True)
        assert python == "python"
        prefix = ["-m", *launcher, sys.executable] if launcher else []
        packages.append(run_python(*prefix, tmp_path / script).partition(".")[0])
    assert packages == ["adamite", "adamite", "torch"]

    packed, last = torch.load(tmp_path / "0.pt"), torch.load(tmp_path / "2.pt")
    assert "packed_moments" in packed["optimizer"]["state"][0]
    model = torch.nn.Linear(8, 4)
    model.load_state_dict(packed["model"])
    optimizer = adamite.AdamW(model.parameters(), state_dtype=torch.float32)
    optimizer.load_state_dict(packed["optimizer"])
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.ones(8)).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(last["model"], model.state_dict())
    torch.testing.assert_close(last["optimizer"]["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_8bit"])
def test_so_does_a_trainer_that_resumes_once_with_float32_moments(tmp_path, optim):
    def run(optim, checkpoint):
        model, rows = language_model()
        arguments = training_arguments(tmp_path, optim=optim, save_steps=2)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=checkpoint and str(tmp_path / checkpoint))
        return trainer

    with adamite.patch(state_dtype="packed"):
        run(optim, None)
    assert "packed_moments" in torch.load(tmp_path / "checkpoint-2" / "optimizer.pt")["state"][0]
    with adamite.patch(state_dtype=torch.float32):
        unpacked = run(optim, "checkpoint-2")
    plain = run("adamw_torch", "checkpoint-4")
    assert type(plain.optimizer.optimizer) is torch.optim.AdamW
    torch.testing.assert_close(plain.model.state_dict(), unpacked.model.state_dict())


@pytest.mark.parametrize("strategy", ["every_save", "checkpoint"])
def test_which_pushes_to_the_hub_have_the_average(tmp_path, monkeypatch, strategy):
    has_average = {}

    def upload_folder(folder_path, path_in_repo="", **_):
        has_average[path_in_repo] = Path(folder_path, "adamite", "ema").exists()
        return mock.Mock()

    hub = types.SimpleNamespace(upload_folder=upload_folder, create_repo=mock.Mock())
    monkeypatch.setattr(transformers.trainer, "hf_api", lambda: hub)
    monkeypatch.setattr(transformers.Trainer, "create_model_card", mock.Mock())
    model, rows = language_model()
    arguments = training_arguments(tmp_path, push_to_hub=True, hub_strategy=strategy)
    with adamite.patch(ema_decay=0.8):
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
    assert has_average == {"": False} | ({"last-checkpoint": True} if strategy == "checkpoint" else {})
    trainer.push_to_hub()
    assert has_average[""]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "options",
    [
        {"master_weights": True},
        {"stochastic_rounding": False},
        {"state_dtype": torch.float32},
        {"ema_decay": 0.5},
        {"sparse": "lazy"},
        {"caution": True},
        {"cautious_weight_decay": True},
        {"corrected_weight_decay": True},
        {"clipping_threshold": 0.5},
    ],
    ids=str,
)
def test_a_distributed_load_keeps_an_option_only_if_it_is_passed_again(tmp_path, options):
    def build(**options):
        optimizer = adamite.AdamW(parameters([(4, 4)], torch.bfloat16), **options)
        adamite.init_state(optimizer)
        return optimizer

    saver, with_options, without = train(build(**options), 2), build(**options), build()
    dcp.save({"optimizer": saver}, checkpoint_id=tmp_path)
    for optimizer in (with_options, without):
        dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path)
    assert_identical(with_options.state_dict()["state"], saver.state_dict()["state"])
    assert options.items() <= with_options.param_groups[0].items()
    assert options.keys().isdisjoint(without.param_groups[0])
