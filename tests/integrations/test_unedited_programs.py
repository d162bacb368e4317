"""Programs that know nothing of Adamite, under `adamite run`."""

import json
import runpy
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


# Values of Trainer's `optim`, and what the launcher says of each.
OPTIMS = {
    "adamw_torch": "torch.optim.AdamW, with no options",
    "adamw_8bit": "bitsandbytes.optim.adamw.AdamW by adamite.AdamW, with state_dtype='packed'",
    "adafactor": "transformers.optimization.Adafactor by adamite.compat.transformers.Adafactor, "
    "with no options",
    "schedule_free_adamw": "schedulefree.adamw_schedulefree.AdamWScheduleFree by adamite.AdamWScheduleFree, "
    "with no options",
    "sgd": "torch.optim.SGD, with no options",
    "rmsprop": "torch.optim.RMSprop, with no options",
}


def test_trainer_goes_on_from_each_optimizers_own_file_and_resumes_exactly_in_bfloat16(run, tmp_path):
    expected = {}
    for optim in OPTIMS:
        model, rows = language_model()
        arguments = training_arguments(tmp_path / optim / "theirs", optim=optim)
        (trainer := transformers.Trainer(model, arguments, train_dataset=rows)).train()
        trainer.optimizer.eval()  # Without Adamite, Trainer saves schedule-free's other weights.
        expected[optim] = model.state_dict()
    said = run(
        # This is `accelerate launch`. Its other commands import timm, which needs torchvision.
        f"python -m accelerate.commands.launch --cpu train.py {' '.join(OPTIMS)}",
        """
        import sys, torch, transformers
        from trainers import language_model, training_arguments

        def train(optim, folder, dtype, earlier=None):
            model, rows = language_model()
            arguments = training_arguments(f"{optim}/{folder}", optim=optim)
            trainer = transformers.Trainer(model.to(dtype), arguments, train_dataset=rows)
            trainer.train(earlier and f"{optim}/{earlier}/checkpoint-3")

        for optim in sys.argv[1:]:
            train(optim, "taken_over", torch.float32, "theirs")
            train(optim, "whole", torch.bfloat16)
            train(optim, "resumed", torch.bfloat16, "whole")
        """,
    )
    assert [line.partition(";")[0] for line in said] == [
        f"adamite: replaced {what}" for what in OPTIMS.values() for _ in range(3)
    ]
    for optim, weights in expected.items():
        halfway, taken_over, whole, resumed = (
            weights_in(tmp_path / optim / folder)
            for folder in (
                "theirs/checkpoint-3",
                *(f"{x}/checkpoint-6" for x in ("taken_over", "whole", "resumed")),
            )
        )
        assert_identical(resumed, whole)
        weights = {key: weights[key] for key in taken_over}  # A file has tied weights once.
        if optim == "adamw_8bit":  # Packed moments have few bits, so only the whole movement is compared.
            assert distance(taken_over, weights) < 0.15 * distance(halfway, weights)
        else:
            torch.testing.assert_close(taken_over, weights)


def distance(weights, others):
    return sum((weights[key] - others[key]).square().sum() for key in weights).sqrt()


def test_trls_command_line_trains_an_adapter_with_packed_moments_and_resumes_exactly(
    run, tmp_path, monkeypatch
):
    save_language_model(tmp_path)
    settings = TRAINING | {"bf16": False, "model_name_or_path": "model", "dataset_name": "data"}
    settings |= {"use_peft": True, "lora_r": 2, "lora_dropout": 0.0, "adam_epsilon": 0.001}
    (tmp_path / "sft.yaml").write_text(json.dumps(settings))
    (said,) = run("--state-dtype packed trl sft --config sft.yaml --output_dir whole")
    assert "state_dtype='packed'" in said

    # That command runs this module. Here it need not import everything again.
    arguments = "sft --config sft.yaml --output_dir resumed --resume_from_checkpoint whole/checkpoint-3"
    monkeypatch.setattr("sys.argv", arguments.split())
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    with adamite.patch(state_dtype="packed"):
        runpy.run_module("trl.scripts.sft", run_name="__main__")
    assert_identical(weights_in(tmp_path / "resumed"), weights_in(tmp_path / "whole"))

    saved = torch.load(tmp_path / "resumed" / "checkpoint-6" / "optimizer.pt")
    assert [(x["step"], x["packed_moments"].dtype) for x in saved["state"].values()] == [(6, torch.int16)] * 4
    expected = {"initial_lr": 0.01, "betas": (0.8, 0.9), "eps": 0.001, "weight_decay": 0.1}
    assert saved["param_groups"][0].items() >= expected.items()


def test_stable_baselines3_goes_on_from_its_own_file_and_a2c_learns_as_with_torch(run, tmp_path):
    of_a2c, said, *_ = run(
        "--state-dtype packed python train.py",
        """
        from stable_baselines3 import A2C, PPO

        A2C("MlpPolicy", "CartPole-v1", seed=0).learn(20).save("a2c")
        PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0).learn(64).save("first")
        agent = PPO.load("first", PPO("MlpPolicy", "CartPole-v1").env)
        agent.save("loaded")
        agent.learn(64).save("second")
        """,
    )
    assert said.startswith("adamite: replaced torch.optim.Adam, with state_dtype='packed'")
    assert of_a2c.startswith("adamite: replaced torch.optim.RMSprop, with no options")
    assert "It cannot take state_dtype" in of_a2c
    ours = stable_baselines3.A2C.load(tmp_path / "a2c").policy
    theirs = stable_baselines3.A2C("MlpPolicy", "CartPole-v1", seed=0).learn(20).policy
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(*(policy.optimizer.state_dict()["state"] for policy in (ours, theirs)))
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
        "--trainer.accelerator=cpu --trainer.devices=2 --trainer.logger=false",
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
