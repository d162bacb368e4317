"""A callback for the `Trainer` of Transformers, and for those of TRL and others that derive from it."""

import json
import shutil
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from transformers import Trainer, TrainerCallback

from adamite import _torch
from adamite.engine import shards
from adamite.engine.listing import listings
from adamite.integrations import callbacks
from adamite.integrations.callbacks import EMA, FLOAT32
from adamite.maths.formats.slots import SLOTS
from adamite.optimizers.base import innermost
from adamite.state.distributed import gatherable
from adamite.tools.ema import ema_weights
from adamite.tools.owners import ParamOwners

# The exports go into this subfolder. On resuming, Trainer loads any adapter in a checkpoint's direct
# subfolders as a further adapter, so they must lie one level deeper.
_FOLDER = "adamite"
# The state that belongs to the weights: the EMA and the masters' extra bits. `load_best_model_at_end` loads
# only the model, so the callback restores this state.
_WEIGHT_STATE_KEYS = [key for key, slot in SLOTS.items() if slot.is_disposable]
# The file that holds that state in a checkpoint without an optimizer.pt.
_BEST_MODEL_FILE = "best_model_state.pt"


class WeightsCallback(TrainerCallback, callbacks.EMASwapper):
    """Evaluate and predict with the EMA, if the optimizer has `ema_decay`, and save what Trainer drops.

    Each checkpoint, and the folder of `save_model`, gets two folders that `from_pretrained` reads:
    `adamite/ema` with the EMA, and `adamite/float32` with the weights and their masters' extra bits.
    `load_best_model_at_end` brings back the best checkpoint's EMA and extra bits too.
    With `AdamWScheduleFree`, every saved model and the final one hold the weights of its `eval()`.
    """

    def __init__(self) -> None:
        self._names: dict[Tensor, str] = {}
        # The versions or the fingerprint of the weights to which the EMA and the extra bits belong.
        self._weights_token: object = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        # Trainer has no event before an evaluation, after one that fails, or for a save on pre-emption.
        trainer: Any = _torch.find_caller(Trainer)
        _owners(trainer)  # This refuses an unsuitable optimizer before any training is lost.
        if saves_shards(trainer):
            raise ValueError("WeightsCallback saves whole models, so FSDP needs FULL_STATE_DICT")
        callbacks.wrap_method(trainer, "evaluation_loop", self._evaluate, trainer)
        callbacks.wrap_method(trainer, "save_model", self._save, trainer)
        self._names = {param: name for name, param in trainer.model.named_parameters()}
        self._weights_token = _versions(trainer.model)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        # A run that is interrupted has no later event, and a fingerprint takes too long for every step.
        self._weights_token = _versions(kwargs["model"])

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        # The end of training would be too late, because Trainer may have loaded its best model by then.
        self._switch_to_eval(_torch.find_caller(Trainer))

    def _switch_to_eval(self, trainer: Any) -> None:
        """Call a schedule-free optimizer's `eval()`. Trainer calls `train()` to step, but nothing to save."""
        for optimizer in callbacks.schedule_free_optimizers([trainer.optimizer]):
            optimizer.eval()
            self._weights_token = _versions(trainer.model)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        trainer: Any = _torch.find_caller(Trainer)
        if trainer.args.load_best_model_at_end and (best := trainer.state.best_model_checkpoint):
            files = Path(best, _FOLDER, _BEST_MODEL_FILE), Path(best, "optimizer.pt")
            _follow_new_parameters(innermost(trainer.optimizer), trainer.model, self._names)
            _restore_weight_state(_owners(trainer).optimizers[0], next(filter(Path.exists, files), None))
        self._names, self._weights_token = {}, callbacks.fingerprint(trainer.model)

    def _applies(self, trainer: Any) -> bool:
        """Tell whether the callback is still installed and the optimizer's state belongs to these weights."""
        if not any(isinstance(callback, WeightsCallback) for callback in trainer.callback_handler.callbacks):
            return False
        if trainer.optimizer is not None and (
            _torch.is_running(Trainer.train)
            or self._weights_token in (_versions(trainer.model), callbacks.fingerprint(trainer.model))
        ):
            return True
        warnings.warn(
            "the weights or the optimizer have changed since training, so WeightsCallback has no average and "
            "no extra bits for this model. Its earlier exports are of the model as it was then",
            stacklevel=3,
        )
        return False

    def _ema_block(self, trainer: Any) -> AbstractContextManager[None] | None:
        if self._applies(trainer) and EMA in self._exports(trainer):
            return ema_weights(trainer.optimizer, trainer.model)
        return None

    def _after_swap_out(self, trainer: Any) -> None:
        self._weights_token = callbacks.fingerprint(trainer.model)  # An evaluation may have cast the model.

    def _evaluate(self, trainer: Any, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._swap is not None:
            return evaluate(*args, **kwargs)
        self._swap_in(trainer)
        try:
            return evaluate(*args, **kwargs)
        finally:
            self._swap_out(trainer)

    def _exports(self, trainer: Any) -> tuple[str, ...]:
        return (FLOAT32, EMA) if _owners(trainer).has_ema else (FLOAT32,)

    def _save(
        self, trainer: Any, save: Callable[..., None], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        with self._real_weights(trainer):
            if self._applies(trainer):
                self._switch_to_eval(trainer)
                folder = Path(output_dir or trainer.args.output_dir, _FOLDER)
                _export(trainer, save, folder, self._exports(trainer))
            save(output_dir, *args, **kwargs)


def saves_shards(trainer: Any) -> bool:
    fsdp = trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin
    return bool(fsdp) and "FULL_STATE_DICT" not in str(fsdp.state_dict_type)


def _owners(trainer: Any) -> ParamOwners:
    return callbacks.checked_owners(trainer.model, [trainer.optimizer], "WeightsCallback")


def _versions(model: Module) -> list[tuple[int, int]]:
    """Return a token that changes when a parameter is written or replaced, without reading any."""
    return [(id(param), _torch.version(param)) for param in model.parameters()]


def _export(trainer: Any, save: Callable[..., None], folder: Path, names: tuple[str, ...]) -> None:
    """Save the sets of weights with these names below `folder`, through Trainer's own `save`."""
    owners, args = _owners(trainer), trainer.args
    for name in names:
        with callbacks.substitute_in_state_dict(name, trainer.model, owners) as unread:
            substitute_count = len(unread)
            save(str(folder / name), _internal_call=True)  # Without this, it would push to the Hub.
            if args.should_save and len(unread) == substitute_count > 0:
                # A subclass of Trainer has bypassed the state dict, and so has saved the wrong values.
                shutil.rmtree(folder / name, ignore_errors=True)
                (folder / name).mkdir(parents=True)
                torch.save(trainer.model.state_dict(), folder / name / "pytorch_model.bin")
        if args.should_save:
            _widen_config(folder / name / "config.json")

    lacks_optimizer_file = args.save_only_model or any(map(shards.is_distributed, owners.params))
    if args.load_best_model_at_end and lacks_optimizer_file and _torch.is_running(Trainer.train):
        saved = _gather_weight_state(owners.optimizers[0])
        if args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(saved, folder / _BEST_MODEL_FILE)


def _widen_config(file: Path) -> None:
    """Set float32 in a saved config, since `from_pretrained` casts to its dtype. An adapter has none."""
    config = json.loads(file.read_bytes()) if file.exists() else {}
    if narrow_keys := [key for key in ("dtype", "torch_dtype") if config.get(key) in ("bfloat16", "float16")]:
        file.write_text(json.dumps(config | dict.fromkeys(narrow_keys, "float32"), indent=2) + "\n")


def _gather_weight_state(optimizer: Optimizer) -> dict[str, Any]:
    """Return the part of the state dict that `_restore_weight_state` reads. Every rank has to call this."""
    saved = {}
    for position, _, _, _, state in listings(optimizer.param_groups, optimizer.state):
        tensors = gatherable(state)
        saved[position] = {
            key: callbacks.gather_full(tensors[key]).to(tensors[key].dtype)
            for key in _WEIGHT_STATE_KEYS
            if key in tensors
        }
    return {"state": saved}


@torch.no_grad()
def _restore_weight_state(optimizer: Optimizer, file: Path | None) -> None:
    """Load the EMA and the extra bits. Drop any that the file lacks, so they restart from the weights."""
    saved = torch.load(file, map_location="cpu", mmap=True, weights_only=True)["state"] if file else {}
    for position, _, _, _, state in listings(optimizer.param_groups, optimizer.state):
        for key in state.keys() & _WEIGHT_STATE_KEYS:
            value = saved.get(position, {}).get(key)
            if value is None or value.dtype != state[key].dtype:
                del state[key]
            else:
                state[key].copy_(shards.distribute_like(state[key], value))


def _follow_new_parameters(optimizer: Optimizer, model: Module, names: Mapping[Tensor, str]) -> None:
    """Put the model's current parameters into the optimizer, given the `names` of the old ones.

    PEFT replaces the parameters of a 16-bit adapter when it loads one.
    """
    params_by_name = dict(model.named_parameters())
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = group["params"][index] = params_by_name.get(names.get(old, ""), old)
            if new is not old and old in optimizer.state:
                optimizer.state[new] = optimizer.state.pop(old)
