"""The callbacks that the patch gives to trainers whose scripts name none."""

import copy
import csv
import pickle

import lightning.pytorch
import pytest
import pytorch_lightning
import schedulefree
import torch
import transformers
from helpers import assert_identical
from internals import _torch
from trainers import QUIET, batches, language_model, network, training_arguments

import adamite
from adamite.integrations.transformers import WeightsCallback

pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate"),
    pytest.mark.filterwarnings(
        "ignore::UserWarning:lightning",
        "ignore::UserWarning:pytorch_lightning",
        "ignore::FutureWarning",
        "error:.*(WeightsCallback|EMACallback)",
    ),
]
READERS = {"ema": adamite.ema_state_dict, "float32": adamite.master_state_dict}
# The options, the model's dtype, and the sets of weights that a checkpoint then gets.
EXPORTS = [
    ({"ema_decay": 0.5, "master_weights": True}, torch.bfloat16, ["ema", "float32"]),
    ({"ema_decay": 0.5, "master_weights": True}, torch.float32, ["ema"]),
    ({"master_weights": True}, torch.bfloat16, ["float32"]),
    ({"state_dtype": "packed"}, torch.bfloat16, []),
]


def trainer_in(folder, dtype=torch.float32, callbacks=None, **settings):
    model, rows = language_model()
    arguments = training_arguments(folder, **{"max_steps": 3, "gradient_accumulation_steps": 1} | settings)
    data = {"train_dataset": rows, "eval_dataset": rows[:2], "callbacks": callbacks}
    return transformers.Trainer(model.to(dtype), arguments, **data)


def saved_in(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.mark.parametrize(("options", "dtype", "names"), EXPORTS, ids=str)
def test_trainer_saves_the_weights_that_the_options_ask_for(tmp_path, options, dtype, names):
    trainer = trainer_in(tmp_path, dtype)
    with adamite.patch(**options):
        trainer.train()
    trainer.save_model(tmp_path / "final")
    expected = {name: READERS[name](trainer.model, trainer.optimizer) for name in names}
    for folder in ("checkpoint-3", "final"):
        assert_identical({x.name: saved_in(x) for x in (tmp_path / folder).glob("adamite/*")}, expected)


def test_trainer_evaluates_with_the_average_also_if_the_script_sees_to_that(tmp_path):
    with adamite.patch(ema_decay=0.5):
        (trainer := trainer_in(tmp_path)).train()
        (own := trainer_in(tmp_path, callbacks=[callback := WeightsCallback()])).train()
    assert [x for x in own.callback_handler.callbacks if isinstance(x, WeightsCallback)] == [callback]
    with adamite.ema_weights(trainer.optimizer):
        expected = trainer.evaluate()["eval_loss"]
        trainer.save_model(tmp_path / "averaged")
    assert trainer.evaluate()["eval_loss"] == own.evaluate()["eval_loss"] == expected
    assert_identical(
        saved_in(tmp_path / "averaged"), adamite.ema_state_dict(trainer.model, trainer.optimizer)
    )


def test_trainer_logs_the_norms_of_the_step_that_it_logs(tmp_path):
    class Logger(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, optimizer, **_):
            seen.append((dict(logs), adamite.statistics(optimizer)))

    seen, trainer = [], trainer_in(tmp_path, callbacks=[Logger()], logging_steps=2, save_strategy="no")
    with adamite.patch(track_norms=True):
        trainer.train()
    (logs, statistics), (summary, _) = seen
    assert {key: logs[f"{key}/model.embed_tokens.weight"] for key in statistics[0]} == statistics[0]
    assert sum("/" in key for key in logs) == 3 * len([*trainer.model.parameters()])
    assert trainer.state.log_history[0] == logs | {"step": 2} and not any("/" in key for key in summary)


def test_a_run_whose_weights_cannot_be_gathered_goes_on_and_is_told(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(_torch, "is_fsdp1_shard", lambda param: True)
    with adamite.patch(ema_decay=0.5, track_norms=True):
        trainer_in(tmp_path).train()
    built, unsaved = (line for line in capsys.readouterr().err.splitlines() if line.startswith("adamite: "))
    assert "cannot take track_norms: it gets only flat pieces" in built
    assert "get no ema weights" in unsaved and "FullyShardedDataParallel" in unsaved
    assert [*tmp_path.glob("*/optimizer.pt")] and not [*tmp_path.glob("*/adamite")]


@pytest.fixture(params=[lightning.pytorch, pytorch_lightning], ids=lambda package: package.__name__)
def package(request):
    return request.param


def fitted(package, kind=torch.optim.AdamW, dtype=torch.float32, validation=None, **settings):
    class Module(package.LightningModule):
        def training_step(self, batch):
            return self.network(batch.to(dtype)).square().mean()

        def validation_step(self, batch):
            self.evaluated = copy.deepcopy(self.state_dict())

        def configure_optimizers(self):
            return kind(self.parameters(), lr=0.05)

    module = Module()
    module.network = network().to(dtype)
    trainer = package.Trainer(accelerator="cpu", max_epochs=2, **QUIET | settings)
    trainer.fit(module, batches(), validation)
    return trainer, module


@pytest.mark.parametrize(("options", "dtype", "names"), EXPORTS, ids=str)
def test_lightning_saves_and_validates_what_the_options_ask_for(package, tmp_path, options, dtype, names):
    with adamite.patch(**options):
        trainer, module = fitted(package, dtype=dtype, validation=batches())
    assert len(trainer.callbacks) == bool(names)
    assert [*map(type, pickle.loads(pickle.dumps(trainer.callbacks)))] == [*map(type, trainer.callbacks)]
    trainer.save_checkpoint(file := tmp_path / "last.ckpt")
    saved, expected = torch.load(file), {name: READERS[name](module, trainer.optimizers) for name in names}
    assert_identical({name: saved[name] for name in saved.keys() & READERS.keys()}, expected)

    in_fit = module.evaluated
    trainer.validate(module, batches(), ckpt_path=file, verbose=False)
    weights = {key: x.to(dtype) for key, x in expected.get("ema", module.state_dict()).items()}
    assert_identical([in_fit, module.evaluated], [weights] * 2)


def test_lightning_lets_a_script_validate_and_save_inside_its_own_block_of_the_average(package, tmp_path):
    with adamite.patch(ema_decay=0.5):
        trainer, module = fitted(package)
    with adamite.ema_weights(trainer.optimizers):
        trainer.validate(module, batches(), verbose=False)
        trainer.save_checkpoint(tmp_path / "average.ckpt", weights_only=True)
    saved = torch.load(tmp_path / "average.ckpt")["state_dict"]
    assert_identical([saved, module.evaluated], [adamite.ema_state_dict(module, trainer.optimizers)] * 2)


@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.5}], ids=str)
def test_lightning_saves_the_average_of_schedule_free(package, tmp_path, options):
    theirs = schedulefree.AdamWScheduleFree((plain := network()).parameters(), lr=0.05)
    theirs.train()
    for batch in [*batches()] * 2:
        plain(batch).square().mean().backward()
        theirs.step(), theirs.zero_grad()
    theirs.eval()

    saver = package.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=8)
    with adamite.patch(**options):
        trainer, module = fitted(
            package, schedulefree.AdamWScheduleFree, callbacks=saver, enable_checkpointing=True
        )
    for weights in (torch.load(saver.best_model_path)["state_dict"], module.state_dict()):
        torch.testing.assert_close([*weights.values()], [*plain.parameters()])
    for _ in range(2):
        trainer.validate(module, batches(), verbose=False)
        expected = adamite.ema_state_dict(module, trainer.optimizers) if options else module.state_dict()
        assert_identical(module.evaluated, expected)


def test_lightning_logs_the_norms_as_often_as_it_logs(package, tmp_path, capsys):
    with adamite.patch(track_norms=True):
        trainer, _ = fitted(package, logger=package.loggers.CSVLogger(tmp_path), log_every_n_steps=4)
        assert "not logged" not in capsys.readouterr().err
        fitted(package)
    assert "the norms are not logged, because Lightning's Trainer has no logger" in capsys.readouterr().err
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        first, last = csv.DictReader(file)
    expected = adamite.statistics(trainer.optimizers[0])[1]
    assert (first["step"], last["step"], len(last)) == ("3", "7", 1 + 3 * 4)
    assert {key: float(last[f"{key}/network.0.bias"]) for key in expected} == expected
