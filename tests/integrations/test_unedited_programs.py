"""Programs that know nothing of Adamite, under `adamite run`."""

import json
import shlex
import subprocess
import sys
import sysconfig
import textwrap

import pytest
import safetensors.torch
import stable_baselines3
import torch
import transformers
from helpers import ROOT, assert_identical, environment, python_command
from trainers import TRAINING, language_model, save_language_model, training_arguments

import adamite

TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2"

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
    pytest.mark.usefixtures("fresh_accelerate"),
]


@pytest.fixture
def run(tmp_path):
    """Returns Adamite's lines on stderr."""

    def run(command, program=""):
        (tmp_path / "train.py").write_text(textwrap.dedent(program))
        variables = environment(HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "cache", GLOO_SOCKET_IFNAME="lo")
        variables["PATH"] = f"{sysconfig.get_path('scripts')}:{variables['PATH']}"
        variables["OMP_NUM_THREADS"] = "1"
        arguments = python_command("-m", "adamite", "run", *shlex.split(command))
        result = subprocess.run(
            arguments, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == 0, result.stderr[-5000:]
        return [line for line in result.stderr.splitlines() if line.startswith("adamite: ")]

    return run


def weights_in(folder):
    (file,) = folder.glob("*.safetensors")
    return safetensors.torch.load_file(file)


def test_trainer_trains_as_with_torch_and_resumes_exactly(run, tmp_path):
    (said,) = run(
        # This is `accelerate launch`. Its other commands import timm, which needs torchvision.
        "python -m accelerate.commands.launch --cpu train.py",
        """
        import transformers
        from trainers import language_model, training_arguments

        for folder, checkpoint in (("whole", None), ("resumed", "whole/checkpoint-3")):
            model, rows = language_model()
            transformers.Trainer(model, training_arguments(folder), train_dataset=rows).train(checkpoint)
        """,
    )
    assert said.startswith("adamite: replaced torch.optim.AdamW, with no options")
    ours = weights_in(tmp_path / "whole" / "checkpoint-6")
    assert_identical(weights_in(tmp_path / "resumed" / "checkpoint-6"), ours)
    for checkpoint in (None, str(tmp_path / "whole" / "checkpoint-3")):
        model, rows = language_model()
        transformers.Trainer(model, training_arguments(tmp_path), train_dataset=rows).train(checkpoint)
        torch.testing.assert_close(ours, weights_in(tmp_path / "checkpoint-6"))


def test_trls_command_line_trains_an_adapter_with_packed_moments_and_resumes_exactly(run, tmp_path):
    save_language_model(tmp_path)
    settings = TRAINING | {"bf16": False, "model_name_or_path": "model", "dataset_name": "data"}
    settings |= {"use_peft": True, "lora_r": 2, "lora_dropout": 0.0, "adam_epsilon": 0.001}
    (tmp_path / "sft.yaml").write_text(json.dumps(settings))
    command = "--state-dtype packed trl sft --config sft.yaml --output_dir"
    (said,) = run(f"{command} whole")
    assert "state_dtype='packed'" in said
    run(f"{command} resumed --resume_from_checkpoint whole/checkpoint-3")
    assert_identical(weights_in(tmp_path / "resumed"), weights_in(tmp_path / "whole"))

    saved = torch.load(tmp_path / "resumed" / "checkpoint-6" / "optimizer.pt")
    assert [(x["step"], x["packed_moments"].dtype) for x in saved["state"].values()] == [(6, torch.int16)] * 4
    expected = {"initial_lr": 0.01, "betas": (0.8, 0.9), "eps": 0.001, "weight_decay": 0.1}
    assert saved["param_groups"][0].items() >= expected.items()


def test_stable_baselines3_goes_on_from_its_own_file_with_packed_moments(run, tmp_path):
    (said,) = run(
        "--state-dtype packed python train.py",
        """
        from stable_baselines3 import PPO

        PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0).learn(64).save("first")
        agent = PPO.load("first", PPO("MlpPolicy", "CartPole-v1").env)
        agent.save("loaded")
        agent.learn(64).save("second")
        """,
    )
    assert said.startswith("adamite: replaced torch.optim.Adam, with state_dtype='packed'")
    with adamite.patch():
        first, loaded, second = (
            stable_baselines3.PPO.load(tmp_path / name).policy.optimizer
            for name in ("first", "loaded", "second")
        )
    assert_identical(loaded.state_dict()["state"], first.state_dict()["state"])
    assert second.param_groups[0].items() >= {"eps": 1e-5, "lr": 3e-4, "state_dtype": "packed"}.items()
    assert {(int(x["step"]), x["packed_moments"].dtype) for x in second.state.values()} == {(20, torch.int16)}
    assert stable_baselines3.PPO.load(tmp_path / "second").predict([0.0] * 4)[0] in (0, 1)


def test_lightnings_command_line_finds_adamw_by_name_on_each_rank(run, tmp_path):
    said = run(
        "--ema-decay 0.9 python train.py fit --optimizer=AdamW --optimizer.lr=0.02 --trainer.max_epochs=1 "
        "--trainer.accelerator=cpu --trainer.devices=2 --trainer.logger=false "
        "--trainer.callbacks+=adamite.integrations.lightning.EMACallback",
        """
        import torch
        from lightning.pytorch.cli import LightningCLI
        from trainers import Regression, batches

        class Model(Regression):
            def train_dataloader(self):
                return batches()

        cli = LightningCLI(Model)
        cli.trainer.test(cli.model, batches())
        torch.save(cli.model.evaluated, f"tested{cli.trainer.global_rank}.pt")
        """,
    )
    assert len(said) == 2 and all("replaced torch.optim.AdamW, with ema_decay=0.9" in line for line in said)
    saved = torch.load(next(tmp_path.rglob("*.ckpt")), weights_only=False)
    (state_dict,) = saved["optimizer_states"]
    assert state_dict["param_groups"][0]["lr"] == 0.02
    assert_identical([*saved["ema"].values()], [x["weight_ema"] for x in state_dict["state"].values()])
    assert_identical(torch.load(tmp_path / "tested1.pt"), saved["ema"])


def test_two_ranks_under_torchrun(run, tmp_path):
    said = run(
        f"--state-dtype packed {TORCHRUN} train.py",
        """
        import torch

        torch.distributed.init_process_group("gloo")
        rank, layer = torch.distributed.get_rank(), torch.nn.Linear(3, 1, bias=False)
        torch.nn.init.ones_(layer.weight)
        model = torch.nn.parallel.DistributedDataParallel(layer)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=True)
        for step in range(4):
            optimizer.zero_grad()
            model(torch.tensor([step, rank, 1.0])).backward()
            optimizer.step()
        torch.save([layer.weight, optimizer.state_dict()["state"]], f"rank{rank}.pt")
        torch.distributed.barrier()
        """,
    )
    assert len(said) == 2 and all("state_dtype='packed'" in line for line in said)
    weight = torch.ones(1, 3, requires_grad=True)
    optimizer = adamite.AdamW([weight], lr=0.1, state_dtype="packed")
    for step in range(4):
        weight.grad = torch.tensor([[step, 0.5, 1.0]])
        optimizer.step()
    for rank in range(2):
        assert_identical(torch.load(tmp_path / f"rank{rank}.pt"), [weight, optimizer.state_dict()["state"]])


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_callback_on_two_ranks_of_fsdp2(run, framework):
    program = shlex.quote(str(ROOT / "tests" / "integrations" / "sharded_callbacks.py"))
    assert len(run(f"--ema-decay 0.8 --master-weights {TORCHRUN} {program} {framework}")) == 2
