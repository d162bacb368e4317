import copy
import pickle

import lightning
import pytest
import torch
from helpers import assert_identical
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from trainers import QUIET, Regression, batches, network

import adamite
from adamite.integrations.lightning import EMACallback

pytestmark = pytest.mark.filterwarnings(
    "ignore::UserWarning:lightning", "ignore::FutureWarning", "error:EMACallback"
)


class Averaged(Regression):
    def configure_optimizers(self):
        return adamite.AdamW(self.parameters(), lr=0.01, ema_decay=0.9, master_weights=True)

    def on_train_batch_end(self, *_):
        optimizer = self.trainer.optimizers
        exports = adamite.ema_state_dict(self, optimizer), adamite.master_state_dict(self, optimizer)
        self.expected = copy.deepcopy(
            dict(zip(["state_dict", "ema", "float32"], [self.state_dict(), *exports]))
        )


def trainer_with(*callbacks, **settings):
    has_saver = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    settings = QUIET | {"enable_checkpointing": has_saver, "max_epochs": 2} | settings
    return lightning.Trainer(accelerator="cpu", callbacks=[*callbacks, EMACallback()], **settings)


def fitted(module, *callbacks, **settings):
    trainer = trainer_with(*callbacks, **settings)
    trainer.fit(module, batches(), batches())
    return trainer


def weights_in(file):
    saved = torch.load(file)
    return {key: saved[key] for key in ("state_dict", "ema", "float32")}


def test_it_validates_with_torchs_average_and_trains_as_without_it():
    fitted(module := Averaged())
    plain = network()
    theirs = torch.optim.AdamW(plain.parameters(), lr=0.01)
    update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)
    averaged = torch.optim.swa_utils.AveragedModel(plain, multi_avg_fn=update)
    for batch in [*batches()] * 2:
        plain(batch).square().mean().backward()
        theirs.step(), theirs.zero_grad(), averaged.update_parameters(plain)
    torch.testing.assert_close([*module.parameters()], [*plain.parameters()])
    torch.testing.assert_close([*module.evaluated.values()], [*averaged.parameters()])


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_checkpoint_has_all_three_sets_of_weights(tmp_path, weights_only, dtype):
    saver = ModelCheckpoint(tmp_path, save_weights_only=weights_only, save_on_train_epoch_end=False)
    trainer = fitted(module := Averaged().to(dtype), saver)
    trainer.save_checkpoint(tmp_path / "after.ckpt", weights_only)
    for file in (saver.best_model_path, tmp_path / "after.ckpt"):
        assert_identical(weights_in(file), module.expected)


def test_a_save_during_validation_stores_each_as_itself_and_resumes_exactly(tmp_path):
    class Preempted(Averaged):
        def validation_step(self, batch):
            if self.global_step == 4 and not (tmp_path / "now.ckpt").exists():
                self.trainer.save_checkpoint(tmp_path / "now.ckpt")
                assert_identical(weights_in(tmp_path / "now.ckpt"), self.expected)
                assert_identical(
                    self.state_dict(), {k: x.bfloat16() for k, x in self.expected["ema"].items()}
                )

    fitted(whole := Preempted().bfloat16())
    resumed = Averaged().bfloat16()
    trainer_with().fit(resumed, batches(), batches(), ckpt_path=tmp_path / "now.ckpt")
    assert_identical(resumed.expected, whole.expected)


def test_the_weights_come_back_when_validation_fails(tmp_path):
    class Failing(Averaged):
        def validation_step(self, batch):
            assert self.trainer.sanity_checking

    with pytest.raises(AssertionError):
        fitted(module := Failing(), ModelCheckpoint(tmp_path), OnExceptionCheckpoint(tmp_path, "last"))
    assert_identical(weights_in(tmp_path / "last.ckpt"), module.expected)
    assert_identical(module.state_dict(), module.expected["state_dict"])


@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_after_fit_the_average_is_that_of_the_weights_that_are_evaluated(tmp_path, method):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_weights_only=True)
    trainer, first = fitted(module := Averaged(), saver), tmp_path / "epoch=0.ckpt"

    def evaluated(trainer, **arguments):
        module.evaluated = None
        getattr(trainer, method)(module, batches(), **arguments)
        return module.evaluated

    assert_identical([evaluated(trainer), evaluated(trainer)], [module.expected["ema"]] * 2)
    for each in (trainer, trainer_with()):
        assert_identical([evaluated(each, ckpt_path=first), evaluated(each)], [weights_in(first)["ema"]] * 2)
        assert_identical(module.state_dict(), weights_in(first)["state_dict"])

    module.load_state_dict(other := Regression().state_dict())
    with pytest.warns(UserWarning, match="no average of these weights"):
        assert_identical(evaluated(trainer), other)


def test_frozen_weights_that_the_module_leaves_out_stay_out(tmp_path):
    class Lean(Averaged):
        def on_save_checkpoint(self, checkpoint):
            del checkpoint["state_dict"]["network.0.weight"]

    (module := Lean()).network[0].weight.requires_grad_(False)
    fitted(module).save_checkpoint(tmp_path / "lean.ckpt")
    kept = ["network.0.bias", "network.2.weight", "network.2.bias"]
    assert [list(weights) for weights in weights_in(tmp_path / "lean.ckpt").values()] == [kept] * 3


@pytest.mark.parametrize(
    ("kind", "error", "cause"),
    [(adamite.Adam, ValueError, "ema_decay"), (torch.optim.Adam, TypeError, "adamite run")],
)
def test_an_optimizer_without_an_average_is_refused_before_the_first_step(kind, error, cause):
    module, trainer = Regression(), trainer_with()
    module.configure_optimizers = lambda: kind(module.parameters())
    with pytest.raises(error, match=cause):
        trainer.fit(module, batches())
    assert trainer.global_step == 0


def test_the_trainer_and_the_module_can_still_be_pickled():
    trainer = fitted(module := Averaged())
    assert pickle.loads(pickle.dumps(trainer)).global_step == 8
    assert b"EMACallback" not in pickle.dumps(module)


def test_weights_that_replace_the_trained_ones_or_are_edited_get_no_stale_average(tmp_path):
    class Replaced(Averaged):
        def on_train_end(self):
            self.network[0].weight.data.zero_()

    trainer = fitted(module := Replaced())
    with pytest.warns(UserWarning, match="evaluated as they are"):
        trainer.test(module, batches(), verbose=False)
    assert_identical(module.evaluated, module.state_dict())
    with pytest.warns(UserWarning, match="the checkpoint gets none"):
        trainer.save_checkpoint(tmp_path / "edited.ckpt")
    assert "ema" not in torch.load(tmp_path / "edited.ckpt")


def test_a_modules_own_entry_is_kept_and_a_callback_that_it_makes_anew_knows_the_average(tmp_path):
    class Own(Averaged):
        def configure_callbacks(self):
            return EMACallback()

        def on_save_checkpoint(self, checkpoint):
            checkpoint["ema"] = {"shadow": 1}

    trainer = fitted(module := Own())
    trainer.save_checkpoint(file := tmp_path / "own.ckpt")
    saved = torch.load(file)
    assert saved["ema"] == {"shadow": 1}
    for arguments in ({}, {"ckpt_path": file}):
        trainer.test(module, batches(), verbose=False, **arguments)
        assert_identical(module.evaluated, module.expected["ema"])

    del saved["adamite_ema"]
    torch.save(saved, file)
    with pytest.raises(ValueError, match=r"no 'network\.0\.weight'.*its keys are 'shadow'"):
        trainer.test(module, batches(), ckpt_path=file)
