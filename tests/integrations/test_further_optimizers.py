"""Schedule-free AdamW under the two trainers."""

import copy

import lightning
import pytest
import torch
import transformers
from helpers import assert_identical
from lightning.pytorch.callbacks import ModelCheckpoint
from trainers import QUIET, Regression, batches, language_model, training_arguments

import adamite
from adamite.integrations.lightning import ScheduleFreeCallback
from adamite.integrations.transformers import WeightsCallback

pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate"),
    pytest.mark.filterwarnings(
        "ignore::UserWarning:lightning", "ignore::FutureWarning", "error:.*WeightsCallback"
    ),
]


def trainer_in(folder, options=(), dtype=torch.float32, **settings):
    model, rows = language_model()
    model.to(dtype)
    arguments = training_arguments(folder, lr_scheduler_type="constant", **settings)
    optimizer = adamite.AdamWScheduleFree(model.parameters(), lr=0.05, **dict(options))
    given = {"train_dataset": rows, "eval_dataset": rows[:2], "callbacks": [WeightsCallback()]}
    return transformers.Trainer(model, arguments, optimizers=(optimizer, None), **given), optimizer


def saved_in(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def test_trainer_saves_and_ends_with_the_average_and_resumes_exactly(tmp_path):
    unsaved, optimizer = trainer_in(tmp_path / "unsaved", save_strategy="no")
    unsaved.train()
    assert not optimizer.param_groups[0]["train_mode"]
    expected = unsaved.model.state_dict()

    saving, _ = trainer_in(tmp_path)
    saving.train()
    evaluating, _ = trainer_in(tmp_path / "evaluating", eval_strategy="steps", eval_steps=1)
    evaluating.train()
    assert_identical(saved_in(tmp_path / "checkpoint-3"), saved_in(tmp_path / "evaluating" / "checkpoint-3"))
    resumed, _ = trainer_in(tmp_path / "resumed")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    averaging, _ = trainer_in(tmp_path / "averaging", {"ema_decay": 0.5}, eval_strategy="steps", eval_steps=2)
    averaging.train()
    for trainer in (saving, evaluating, resumed, averaging):
        assert_identical(trainer.model.state_dict(), expected)
    saving.save_model(str(tmp_path / "final"))
    assert_identical(saved_in(tmp_path / "final"), expected)


def test_trainer_resumes_a_bfloat16_model_with_its_extra_bits(tmp_path):
    first, optimizer = trainer_in(tmp_path, dtype=torch.bfloat16)
    first.train()
    second, resumed = trainer_in(tmp_path / "resumed", dtype=torch.bfloat16)
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    averages = [*optimizer.master_parameters()]
    assert any(not x.equal(x.bfloat16().float()) for x in averages)
    assert_identical([*resumed.master_parameters()], averages)


def test_trainers_best_model_is_left_as_it_was_saved(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer, _ = trainer_in(tmp_path, eval_strategy="steps", eval_steps=3, max_steps=7, **best)
    trainer.train()
    assert trainer.state.best_model_checkpoint.endswith("-3")
    assert_identical(trainer.model.state_dict(), saved_in(trainer.state.best_model_checkpoint))


class ScheduleFree(Regression):
    def configure_optimizers(self):
        return adamite.AdamWScheduleFree(self.parameters(), lr=0.05)


def fitted(*callbacks, validation=None, epochs=2, **arguments):
    settings = QUIET | {"enable_checkpointing": bool(callbacks), "max_epochs": epochs, "accelerator": "cpu"}
    trainer = lightning.Trainer(callbacks=[*callbacks, ScheduleFreeCallback()], **settings)
    trainer.fit(module := ScheduleFree(), batches(), validation, **arguments)
    return module


def test_lightning_validates_saves_and_ends_with_the_average(tmp_path):
    optimizer = (plain := ScheduleFree()).configure_optimizers()
    after_each_epoch = []
    for _ in range(2):
        optimizer.train()
        for batch in batches():
            plain.training_step(batch).backward()
            optimizer.step(), optimizer.zero_grad()
        optimizer.eval()
        after_each_epoch.append(copy.deepcopy(plain.state_dict()))

    validated, saver = fitted(validation=batches()), ModelCheckpoint(tmp_path)
    fitted(saver, epochs=1)
    assert_identical(torch.load(saver.best_model_path)["state_dict"], after_each_epoch[0])
    resumed = fitted(ckpt_path=saver.best_model_path)
    for weights in (validated.evaluated, validated.state_dict(), resumed.state_dict()):
        assert_identical(weights, after_each_epoch[1])
