"""Hugging Face Trainer, Accelerate and Lightning: train, stop and resume, beside torch's AdamW."""

import re
import sys

import accelerate
import lightning
import omegaconf
import pytest
import torch
import transformers
from helpers import ROOT, assert_same_bits, parameters, paths_taken, run_python, through_a_file, train
from trainers import QUIET, batches, language_model, network

import adamite

either_saver = pytest.mark.parametrize("saver", [adamite.AdamW, torch.optim.AdamW], ids=["adamite", "torch"])
pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning"),
    pytest.mark.usefixtures("fresh_accelerate"),
]


def hugging_face(folder, optimizer=None, as_instance=False, resume=None):
    model, rows = language_model()
    settings = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 4, "use_cpu": True}
    arguments = transformers.TrainingArguments(
        folder, learning_rate=0.01, weight_decay=0.1, report_to="none", disable_tqdm=True, **settings
    )
    choice = {"optimizer_cls_and_kwargs": optimizer and (optimizer, {"lr": 0.01})}
    if as_instance:
        choice = {"optimizers": (optimizer(model.parameters(), lr=0.01), None)}
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, **choice)
    trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-3"))
    return model.state_dict(), trainer.optimizer.optimizer


@pytest.mark.parametrize("saver", [adamite.AdamW, None], ids=["adamite", "Trainer's default"])
def test_hugging_face_trainer(tmp_path, saver):
    expected, _ = hugging_face(tmp_path / "torch")
    torch.testing.assert_close(hugging_face(tmp_path / "first", saver)[0], expected)
    weights, optimizer = hugging_face(tmp_path / "second", adamite.AdamW, resume=tmp_path / "first")
    torch.testing.assert_close(weights, expected)
    assert paths_taken(optimizer) == {"fused"}
    torch.testing.assert_close(hugging_face(tmp_path / "third", resume=tmp_path / "first")[0], expected)


def test_hugging_face_trainer_given_an_instance(tmp_path):
    ours, theirs = (
        hugging_face(tmp_path, kind, as_instance=True)[0] for kind in (adamite.AdamW, torch.optim.AdamW)
    )
    torch.testing.assert_close(ours, theirs)


@either_saver
def test_accelerate(tmp_path, saver):
    def run(kind, epochs, resume=False):
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), network()
        optimizer = kind(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, batches(), scheduler)
        if resume:
            accelerator.load_state(tmp_path)
        for batch in (batch for _ in range(epochs) for batch in loader):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        return model.state_dict()

    expected = run(torch.optim.AdamW, 4)
    run(saver, 2)
    torch.testing.assert_close(run(adamite.AdamW, 2, resume=True), expected)


def test_explain_looks_through_accelerates_wrapper():
    model = network()
    optimizer = accelerate.Accelerator(cpu=True).prepare(adamite.AdamW(model.parameters()))
    assert paths_taken(optimizer) == {"fused"}


class Module(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.network = kind, network()

    def training_step(self, batch):
        return self.network(batch).square().mean()

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


@either_saver
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning_with_gradient_clipping(tmp_path, saver, precision):
    def run(kind, epochs, resume=None):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, precision=precision, gradient_clip_val=0.1, **QUIET
        )
        module = Module(kind)
        trainer.fit(module, batches(), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.state_dict()

    run(saver, 1)
    torch.testing.assert_close(run(adamite.AdamW, 2, tmp_path / "1.ckpt"), run(torch.optim.AdamW, 2))


def test_settings_from_a_config_library():
    config = omegaconf.OmegaConf.create("lr: 1e-2\nbetas: [0, 0.99]")
    optimizer = train(adamite.AdamW(parameters(), **config), 2)
    assert through_a_file(optimizer.state_dict())["param_groups"][0]["betas"] == (0.0, 0.99)
    assert_same_bits(optimizer, train(adamite.AdamW(parameters(), lr=0.01, betas=(0.0, 0.99)), 2))


def fine_tuned(*flags):
    """`label: [loss before, loss after, step, iteration, peak memory, checkpoint]`"""
    output = run_python(ROOT / "docs" / "examples" / "finetune.py", "--length", 16, *flags)
    rows = [line.replace(",", "").strip("| ").split(" | ", 1) for line in output.splitlines()[2:]]
    return {label: list(map(float, re.findall(r"[\d.]+", cells))) for label, cells in rows}


@pytest.mark.skipif(sys.platform == "win32", reason="the example reads its peak memory from `resource`")
def test_the_fine_tuning_example_follows_torch_and_saves_what_it_should(tmp_path):
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(tmp_path)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=96, n_layer=1, n_head=2))
    model.save_pretrained(tmp_path)
    names = "torch-fused", "adamite", "bfloat16-packed"
    theirs, ours, small = fine_tuned(
        "--model", tmp_path, "--steps", 3, "--float32-matmul", "--only", *names
    ).values()
    for before, after, step, iteration, _, _ in (theirs, ours, small):
        assert after < before and 0 < step < iteration
    assert ours[:2] == pytest.approx(theirs[:2], abs=2e-4)
    # A parameter takes 12 bytes in a checkpoint, or 4. The table rounds to whole megabytes.
    sizes = [size * model.num_parameters() / 1e6 for size in (12, 12, 4)]
    assert [row[-1] for row in (theirs, ours, small)] == pytest.approx(sizes, abs=0.6)
