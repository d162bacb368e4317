"""A callback for the `Trainer` of Transformers, and for those of TRL and others that derive from it."""

import json
import shutil
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import Trainer, TrainerCallback

from adamite import _torch
from adamite.engine import shards
from adamite.integrations import best_model, callbacks
from adamite.integrations.callbacks import EMA, FLOAT32
from adamite.optimizers.base import innermost
from adamite.tools.ema import ema_weights
from adamite.tools.owners import ParamOwners

# What we save is one level down. Resuming, Trainer would load an adapter that lay higher as a further one.
_FOLDER = "adamite"
# For `load_best_model_at_end`, in a checkpoint that has no optimizer.pt.
_BEST_MODEL_FILE = "best_model_state.pt"


class WeightsCallback(TrainerCallback):
    """Evaluate and predict with the average, if the optimizer has `ema_decay`, and save what Trainer drops.

    Each checkpoint, and the folder of `save_model`, gets two folders that `from_pretrained` reads:
    `adamite/ema` with the average, and `adamite/float32` with the weights and their masters' extra bits.
    `load_best_model_at_end` brings back the best checkpoint's average and extra bits too.
    With `AdamWScheduleFree`, every saved model and the final one hold the weights of its `eval()`.
    """

    def __init__(self) -> None:
        self._block: ExitStack | None = None
        self._names: dict[Tensor, str] = {}
        # It tells the weights to which the optimizer's average and extra bits belong.
        self._mark: object = None

    def on_train_begin(self, *event: Any, **given: Any) -> None:
        # Trainer has no event before an evaluation, after one that fails, or for a save on pre-emption.
        trainer: Any = _torch.calling(Trainer)
        _owners(trainer)
        fsdp = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin
        if fsdp and "FULL_STATE_DICT" not in str(fsdp.state_dict_type):
            raise ValueError("WeightsCallback saves whole models, so FSDP needs FULL_STATE_DICT")
        callbacks.wrap(trainer, "evaluation_loop", self._evaluate, trainer)
        callbacks.wrap(trainer, "save_model", self._save, trainer)
        self._names = {param: name for name, param in trainer.model.named_parameters()}
        self._mark = _versions(trainer.model)

    def on_step_end(self, *event: Any, **given: Any) -> None:
        # A run that is interrupted has no later event, and a fingerprint takes too long for every step.
        self._mark = _versions(given["model"])

    def on_epoch_end(self, *event: Any, **given: Any) -> None:
        # The end of training would be too late, because Trainer may have loaded its best model by then.
        self._stop_training(_torch.calling(Trainer))

    def _stop_training(self, trainer: Any) -> None:
        """Trainer calls a schedule-free optimizer's `train()` for each step, but not `eval()` to save."""
        for optimizer in callbacks.schedule_free([trainer.optimizer]):
            optimizer.eval()
            self._mark = _versions(trainer.model)

    def on_train_end(self, *event: Any, **given: Any) -> None:
        trainer: Any = _torch.calling(Trainer)
        if trainer.args.load_best_model_at_end and (best := trainer.state.best_model_checkpoint):
            files = Path(best, _FOLDER, _BEST_MODEL_FILE), Path(best, "optimizer.pt")
            best_model.follow_new_parameters(innermost(trainer.optimizer), trainer.model, self._names)
            best_model.restore(_owners(trainer).optimizers[0], next(filter(Path.exists, files), None))
        self._names, self._mark = {}, callbacks.fingerprint(trainer.model)

    def _applies(self, trainer: Any) -> bool:
        if not any(isinstance(x, WeightsCallback) for x in trainer.callback_handler.callbacks):
            return False
        if trainer.optimizer is not None and (
            _torch.is_running(Trainer.train)
            or self._mark in (_versions(trainer.model), callbacks.fingerprint(trainer.model))
        ):
            return True
        warnings.warn(
            "the weights or the optimizer have changed since training, so WeightsCallback has no average and "
            "no extra bits for this model. Exports that it has saved before are of the old one",
            stacklevel=3,
        )
        return False

    def _enter(self, trainer: Any) -> None:
        if self._applies(trainer) and _owners(trainer).has_ema:
            block = ExitStack()
            block.enter_context(ema_weights(trainer.optimizer, trainer.model))
            self._block = block

    def _leave(self, trainer: Any) -> None:
        if self._block is not None:
            block, self._block = self._block, None
            block.close()
            self._mark = callbacks.fingerprint(trainer.model)  # An evaluation may have cast the model.

    def _evaluate(self, trainer: Any, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._block is not None:
            return evaluate(*args, **kwargs)
        self._enter(trainer)
        try:
            return evaluate(*args, **kwargs)
        finally:
            self._leave(trainer)

    def _save(
        self, trainer: Any, save: Callable[..., None], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        is_evaluating = self._block is not None
        self._leave(trainer)
        try:
            if self._applies(trainer):
                self._stop_training(trainer)
                _export(trainer, save, Path(output_dir or trainer.args.output_dir, _FOLDER))
            save(output_dir, *args, **kwargs)
        finally:
            if is_evaluating:
                self._enter(trainer)


def _owners(trainer: Any) -> ParamOwners:
    return callbacks.checked_owners(trainer.model, [trainer.optimizer], "WeightsCallback")


def _versions(model: Module) -> list[tuple[int, int]]:
    return [(id(param), _torch.version(param)) for param in model.parameters()]


def _export(trainer: Any, save: Callable[..., None], folder: Path) -> None:
    owners, args = _owners(trainer), trainer.args
    for name in (FLOAT32, EMA) if owners.has_ema else (FLOAT32,):
        with callbacks.in_state_dict(name, trainer.model, owners) as unread:
            had_values = len(unread)
            save(str(folder / name), _internal_call=True)  # Without this, it would push to the Hub.
            if args.should_save and len(unread) == had_values > 0:
                # A subclass has saved the parameters themselves, which hold other values.
                shutil.rmtree(folder / name, ignore_errors=True)
                (folder / name).mkdir(parents=True)
                torch.save(trainer.model.state_dict(), folder / name / "pytorch_model.bin")
        if args.should_save:
            _widen_config(folder / name / "config.json")

    lacks_file = args.save_only_model or any(map(shards.is_distributed, owners.params))
    if args.load_best_model_at_end and lacks_file and _torch.is_running(Trainer.train):
        saved = best_model.gathered(owners.optimizers[0])
        if args.should_save:
            torch.save(saved, folder / _BEST_MODEL_FILE)


def _widen_config(file: Path) -> None:
    """`from_pretrained` casts the weights to the dtype that it finds there. An adapter has no such file."""
    config = json.loads(file.read_bytes()) if file.exists() else {}
    if narrow := [key for key in ("dtype", "torch_dtype") if config.get(key) in ("bfloat16", "float16")]:
        file.write_text(json.dumps(config | dict.fromkeys(narrow, "float32"), indent=2) + "\n")
