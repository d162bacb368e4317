"""A callback for the `Trainer` of Transformers, and for those of TRL and others that derive from it."""

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from adamite import _torch
from adamite.engine import shards
from adamite.integrations import callbacks
from adamite.integrations.callbacks import AVERAGE, FLOAT32
from adamite.maths.slots import SLOTS
from adamite.optimizers.base import AdamFamily, unwrapped
from adamite.optimizers.ema import ema_weights
from adamite.optimizers.gathering import gatherable
from adamite.optimizers.holdings import Holdings

# The extra bits and the average, as the optimizer stores them.
_OF_THE_WEIGHTS = [key for key, slot in SLOTS.items() if slot.is_disposable]
# What we save is one level down. Resuming, Trainer would load an adapter that lay higher as a further one.
_OWN_FOLDER = "adamite"
# For `load_best_model_at_end`, a checkpoint has those slots in Trainer's file, or else in ours.
_TRAINERS_FILE, _OWN_FILE = "optimizer.pt", "best_model_state.pt"


class WeightsCallback(TrainerCallback):
    """Evaluate and predict with the average, if the optimizer has `ema_decay`, and save what Trainer drops.

    Each checkpoint, and the folder of `save_model`, gets two folders that `from_pretrained` reads:
    `adamite/ema` with the average, and `adamite/float32` with the weights and their masters' extra bits.
    `load_best_model_at_end` brings back the best checkpoint's average and extra bits too.
    """

    def __init__(self) -> None:
        # The weights to which the optimizer's average and extra bits belong.
        self._stamp: list[tuple[int, int]] | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        # Trainer has no event before an evaluation, after one that fails, or for a save on pre-emption.
        trainer = _torch.calling(Trainer)
        _holdings(trainer)
        if trainer.is_fsdp_enabled and "FULL" not in str(
            trainer.accelerator.state.fsdp_plugin.state_dict_type
        ):
            raise ValueError(
                "WeightsCallback saves whole models, so FSDP's state_dict_type must be FULL_STATE_DICT"
            )
        callbacks.wrap(trainer, "evaluation_loop", self._evaluate, trainer)
        callbacks.wrap(trainer, "save_model", self._save, trainer)
        self._stamp = callbacks.stamp(kwargs["model"])

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._stamp = callbacks.stamp(kwargs["model"])  # A run that is interrupted has no later event.

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer = _torch.calling(Trainer)
        if args.load_best_model_at_end and state.best_model_checkpoint:
            _holdings(trainer)
            _restore(unwrapped(trainer.optimizer, "WeightsCallback"), Path(state.best_model_checkpoint))
        self._stamp = callbacks.stamp(kwargs["model"])

    def _applies(self, trainer: Any) -> bool:
        if self not in trainer.callback_handler.callbacks:
            return False
        if _torch.is_running(Trainer.train) or self._stamp == callbacks.stamp(trainer.model):
            return True
        warnings.warn(
            "the model's weights have changed since training, so WeightsCallback leaves out the optimizer's "
            "average and extra bits, which belong to the old ones",
            stacklevel=3,
        )
        return False

    def _evaluate(self, trainer: Any, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (self._applies(trainer) and _holdings(trainer).has_ema):
            return evaluate(*args, **kwargs)
        try:
            with ema_weights(trainer.optimizer, trainer.model):
                return evaluate(*args, **kwargs)
        finally:
            self._stamp = callbacks.stamp(trainer.model)

    def _save(
        self,
        trainer: Any,
        save: Callable[..., None],
        output_dir: str | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        folder = Path(trainer.args.output_dir if output_dir is None else output_dir, _OWN_FOLDER)
        if self._applies(trainer):
            holdings = _holdings(trainer)
            for name in (FLOAT32, AVERAGE) if holdings.has_ema else (FLOAT32,):
                with callbacks.in_state_dict(name, trainer.model, holdings):
                    save(str(folder / name), _internal_call=True)  # Without this, it would push to the Hub.
                if trainer.args.should_save:
                    _widen_config(folder / name / "config.json")
            lacks_file = trainer.args.save_only_model or any(map(shards.is_distributed, holdings.params))
            if _torch.is_running(Trainer.train) and trainer.args.load_best_model_at_end and lacks_file:
                saved = _of_the_weights(unwrapped(trainer.optimizer, "WeightsCallback"))
                if trainer.args.should_save:
                    torch.save(saved, folder / _OWN_FILE)
        save(output_dir, *args, **kwargs)


def _holdings(trainer: Any) -> Holdings:
    return callbacks.checked_holdings(trainer.model, [trainer.optimizer], "WeightsCallback")


def _widen_config(file: Path) -> None:
    """`from_pretrained` casts the weights to the dtype that it finds there. An adapter has no such file."""
    config = json.loads(file.read_bytes()) if file.exists() else {}
    if narrow := [key for key in ("dtype", "torch_dtype") if config.get(key) in ("bfloat16", "float16")]:
        file.write_text(json.dumps(config | dict.fromkeys(narrow, "float32"), indent=2) + "\n")


def _states(optimizer: AdamFamily) -> list[dict[str, Any]]:
    return [optimizer.state.get(param, {}) for group in optimizer.param_groups for param in group["params"]]


def _of_the_weights(optimizer: AdamFamily) -> dict[str, Any]:
    """That part of the optimizer's state dict, gathered from all ranks."""
    states = enumerate(map(gatherable, _states(optimizer)))
    return {
        "state": {
            i: {key: callbacks.whole(x[key]).to(x[key].dtype) for key in _OF_THE_WEIGHTS if key in x}
            for i, x in states
        }
    }


@torch.no_grad()
def _restore(optimizer: AdamFamily, checkpoint: Path) -> None:
    """What the checkpoint lacks is dropped, and so starts again from the weights."""
    files = [x for x in (checkpoint / _OWN_FOLDER / _OWN_FILE, checkpoint / _TRAINERS_FILE) if x.exists()]
    saved = torch.load(files[0], map_location="cpu", mmap=True, weights_only=True)["state"] if files else {}
    for position, state in enumerate(_states(optimizer)):
        for key in state.keys() & _OF_THE_WEIGHTS:
            value = saved.get(position, {}).get(key)
            if value is None or value.dtype != state[key].dtype:
                del state[key]
            else:
                state[key].copy_(callbacks.placed_like(state[key], value))
