import copy
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers
import trl
from helpers import assert_identical
from safetensors.torch import load_file
from trainers import TRAINING, language_model, save_language_model, training_arguments

import adamite
from adamite.integrations.transformers import WeightsCallback

pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate", "patched"),
    pytest.mark.filterwarnings("error:.*WeightsCallback"),
]
EVALUATING = {"eval_strategy": "steps", "eval_steps": 3}


@pytest.fixture
def patched():
    with adamite.patch(ema_decay=0.8, master_weights=True):
        yield


def exports(trainer):
    pair = trainer.model, trainer.optimizer
    return copy.deepcopy({"ema": adamite.ema_state_dict(*pair), "float32": adamite.master_state_dict(*pair)})


class Witness(transformers.TrainerCallback):
    """What there was after each step, and the weights of each batch that was evaluated."""

    def __init__(self, trainer):
        self.trainer, self.after, self.evaluated = trainer, {}, []
        trainer.add_callback(self)

    def on_step_end(self, args, state, control, **_):
        self.after[state.global_step] = exports(self.trainer)

    def on_prediction_step(self, args, state, control, model, **_):
        self.evaluated.append(copy.deepcopy(model.state_dict()))


def build(folder, dtype=torch.bfloat16, **settings):
    model, rows = language_model()
    arguments, held_out = training_arguments(folder, **settings), {"a": rows[:2], "b": rows[2:4]}
    trainer = transformers.Trainer(
        model.to(dtype), arguments, train_dataset=rows, eval_dataset=held_out, callbacks=[WeightsCallback()]
    )
    return trainer, Witness(trainer)


def saved_in(folder, load=transformers.AutoModelForCausalLM.from_pretrained):
    return {name: load(folder / "adamite" / name).state_dict() for name in ("ema", "float32")}


def rounded(weights):
    return {key: value.bfloat16() for key, value in weights.items()}


def test_each_checkpoint_and_the_final_model_get_both_exports_and_resume_exactly(tmp_path):
    trainer, witness = build(tmp_path, **EVALUATING)
    trainer.train()
    trainer.save_model(str(tmp_path / "final"))
    for name, step in {"checkpoint-3": 3, "checkpoint-6": 6, "final": 6}.items():
        assert_identical(saved_in(tmp_path / name), witness.after[step])
    final = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert_identical(final.state_dict(), trainer.model.state_dict())
    assert not any(torch.equal(x, x.bfloat16().float()) for x in witness.after[6]["float32"].values())

    resumed, _ = build(tmp_path / "again")
    resumed.remove_callback(WeightsCallback)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_identical(exports(resumed), witness.after[6])


def test_every_evaluation_uses_the_average(tmp_path):
    trainer, witness = build(tmp_path, **EVALUATING, eval_on_start=True)
    first = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    trained = copy.deepcopy(trainer.model.state_dict())
    trainer.evaluate(), trainer.predict(trainer.eval_dataset["a"])
    at_3, at_6 = (rounded(witness.after[step]["ema"]) for step in (3, 6))
    assert_identical(witness.evaluated, [first] * 2 + [at_3] * 2 + [at_6] * 5)

    trainer.remove_callback(WeightsCallback)
    trainer.evaluate()
    assert_identical(witness.evaluated[-1], trained)


def test_after_a_failed_evaluation_the_real_weights_are_saved_and_others_get_no_stale_average(tmp_path):
    trainer, witness = build(tmp_path, torch.float32, **EVALUATING)
    trainer.compute_metrics = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.save_model()
    assert_identical(saved_in(tmp_path), witness.after[3])
    assert_identical(trainer.model.state_dict(), witness.after[3]["float32"])

    trainer.compute_metrics = None
    trainer.model.load_state_dict(other := language_model()[0].state_dict())
    with pytest.warns(UserWarning, match="changed since training"):
        trainer.evaluate()
    assert_identical(witness.evaluated[-1], other)


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_comes_with_its_own_average_and_extra_bits(tmp_path, save_only_model):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "a_step", "greater_is_better": False}
    trainer, witness = build(
        tmp_path, **EVALUATING, **best, save_only_model=save_only_model, save_total_limit=1
    )
    trainer.compute_metrics = lambda _: {"step": trainer.state.global_step}
    trainer.train()
    assert_identical(exports(trainer), witness.after[3])
    trainer.save_model()
    assert_identical(saved_in(tmp_path), witness.after[3])


def test_a_save_on_preemption_gets_the_exports(tmp_path):
    trainer, witness = build(tmp_path, enable_jit_checkpoint=True, save_strategy="no")
    (jit,) = (x.jit_manager for x in trainer.callback_handler.callbacks if hasattr(x, "jit_manager"))
    witness.on_substep_end = lambda _, state, *a, **k: setattr(
        jit, "is_checkpoint_requested", state.global_step == 2
    )
    trainer.train()
    assert_identical(saved_in(tmp_path / "checkpoint-2"), witness.after[2])


def test_without_an_average_there_is_only_the_float32_export(tmp_path):
    trainer, witness = build(tmp_path, **EVALUATING)
    trainer.remove_callback(witness)
    with adamite.patch(master_weights=True):
        trainer.train()
    assert [x.name for x in (tmp_path / "checkpoint-6" / "adamite").iterdir()] == ["float32"]


def test_another_optimizer_is_refused_before_the_first_step(tmp_path):
    trainer, _ = build(tmp_path, optim="schedule_free_sgd")
    with pytest.raises(TypeError, match=r"WeightsCallback.*SGD.*adamite run"):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_under_trl_with_lora_the_exports_are_adapters(tmp_path, dtype):
    texts = datasets.Dataset.from_dict({"text": save_language_model(tmp_path, torch.bfloat16)})

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")

    def train(checkpoint=None):
        config = trl.SFTConfig(str(tmp_path / "run"), **TRAINING, bf16=False)
        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
        trainer = trl.SFTTrainer(
            base(), config, train_dataset=texts, peft_config=lora, callbacks=[WeightsCallback()]
        )
        for param in trainer.model.parameters():
            param.data = param.data.to(dtype if param.requires_grad else param.dtype)
        witness = Witness(trainer)
        trainer.train(resume_from_checkpoint=checkpoint)
        return witness.after

    after, checkpoint = train(), tmp_path / "run" / "checkpoint-3"
    assert_identical(
        saved_in(checkpoint, lambda folder: peft.PeftModel.from_pretrained(base(), folder)), after[3]
    )
    if dtype == torch.float32:  # PEFT widens any other adapter as it resumes.
        assert_identical(train(str(checkpoint))[6], after[6])


def test_the_best_adapter_keeps_its_average_when_peft_replaces_its_parameters(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "step", "greater_is_better": False}
    model, rows = language_model()
    trainer = transformers.Trainer(
        peft.get_peft_model(model, peft.LoraConfig(r=2, modules_to_save=["norm"])).bfloat16(),
        training_arguments(tmp_path, **EVALUATING, **best, label_names=["labels"]),
        train_dataset=rows,
        eval_dataset=rows[:2],
        callbacks=[WeightsCallback()],
        compute_metrics=lambda _: {"step": trainer.state.global_step},
    )
    trainer.train()
    trainer.save_model()
    for name in ("ema", "float32"):
        file = f"adamite/{name}/adapter_model.safetensors"
        assert_identical(load_file(tmp_path / file), load_file(tmp_path / "checkpoint-3" / file))


def test_a_trainer_that_saves_the_parameters_themselves_still_gets_true_exports(tmp_path):
    trainer, witness = build(tmp_path)

    def save_parameters(folder, **_):
        Path(folder).mkdir(parents=True, exist_ok=True)
        torch.save(dict(trainer.model.named_parameters()), Path(folder, "parameters.pt"))

    trainer.save_model = save_parameters
    trainer.train()
    files = (tmp_path / "checkpoint-3" / "adamite").glob("*/*")
    assert_identical({file.parent.name: torch.load(file) for file in files}, witness.after[3])


def test_a_save_during_an_evaluation_or_without_the_optimizer_has_the_real_weights(tmp_path):
    trainer, witness = build(tmp_path, torch.float32, **EVALUATING)
    trainer.compute_metrics = lambda _: trainer.save_model(str(tmp_path / "during")) or {}
    trainer.train()
    assert_identical(saved_in(tmp_path / "during"), witness.after[6])
    trainer.optimizer = None
    with pytest.warns(UserWarning, match="changed since training"):
        trainer.save_model(str(tmp_path / "after"))
    for name in ("during", "after"):
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert_identical(saved.state_dict(), witness.after[6]["float32"])
