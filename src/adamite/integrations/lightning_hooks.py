"""What the callbacks for Lightning do.

Lightning comes as `lightning.pytorch` and as `pytorch_lightning`, each with a `Callback` of its own. So this
module imports neither, and its classes are mixed with the `Callback` that is needed.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from adamite.engine import shards
from adamite.integrations import callbacks
from adamite.integrations.callbacks import EMA, FLOAT32
from adamite.tools.ema import ema_weights, swapped_in
from adamite.tools.owners import ParamOwners, Readers, abbreviate

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

# An export gets this prefix if the module or another callback has already taken its key in the checkpoint.
_KEY_PREFIX = "adamite_"


class EMAHooks(callbacks.EMASwapper):
    """The methods of `EMACallback`."""

    # The state dicts that each checkpoint gets.
    _exported: tuple[str, ...] = (EMA, FLOAT32)

    def __init__(self) -> None:
        self._is_fitting = False
        # The fingerprint of the weights to which the EMA belongs. It is compared only outside `fit`.
        self._fingerprint: list[int] | None = None
        # The two state dicts, if they have come from a file and not from the optimizer.
        self._loaded: dict[str, Mapping[str, Tensor]] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning has no event before a save, and tells callbacks nothing of files without optimizers.
        callbacks.wrap_method(trainer, "save_checkpoint", self._save_real_weights, trainer)
        earlier = callbacks.wrap_method(trainer.strategy, "save_checkpoint", self._save_with_exports, trainer)
        callbacks.wrap_method(trainer.strategy, "load_model_state_dict", self._load_with_exports, trainer)
        # `configure_callbacks` makes a new callback for each run of a trainer, so take over the last one's.
        self._fingerprint, self._loaded = (earlier._fingerprint, earlier._loaded) if earlier else (None, {})

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_fitting, self._loaded = True, {}
        self._fingerprint = callbacks.fingerprint(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _owners(trainer)  # This refuses an unsuitable optimizer before any training is lost.

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The end of `fit` would be too late, because a callback such as SWA may have replaced the weights.
        self._fingerprint = callbacks.fingerprint(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_fitting = False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._swap_out(trainer)
        if self._is_fitting:
            self._is_fitting, self._fingerprint = False, callbacks.fingerprint(pl_module)

    def _has_ema(self, trainer: Trainer, consequence: str) -> bool:
        """Tell whether the EMA belongs to the model's current weights, and warn if it does not."""
        if self._is_fitting or self._fingerprint == callbacks.fingerprint(trainer.lightning_module):
            return True
        warnings.warn(
            f"EMACallback has no average of these weights, so {consequence}. It has one only for the weights "
            "that fit has left in this process, and for those from a ckpt_path that has an average",
            stacklevel=1,
        )
        return False

    def _on_evaluation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_in(trainer)

    def _on_evaluation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._swap_out(trainer)

    on_validation_start = on_test_start = on_predict_start = _on_evaluation_start
    on_validation_end = on_test_end = on_predict_end = _on_evaluation_end

    def _ema_block(self, trainer: Trainer) -> AbstractContextManager[None] | None:
        if EMA not in self._exported or not self._has_ema(trainer, "they are evaluated as they are"):
            return None
        if self._loaded:
            return self._loaded_ema_block(trainer.lightning_module)
        _owners(trainer)  # Its errors name the callback, and say how to turn the EMA on.
        return ema_weights(trainer.optimizers, trainer.lightning_module)

    def _loaded_ema_block(self, module: LightningModule) -> AbstractContextManager[None]:
        ema, params = self._loaded[EMA], dict(module.named_parameters())
        if missing := [key for key, param in params.items() if param.requires_grad and key not in ema]:
            raise ValueError(
                f"the checkpoint's {EMA!r} entry has no {abbreviate(missing)}; its keys are "
                f"{abbreviate(list(ema))}. To evaluate the file's real weights, leave EMACallback out"
            )
        readers: Readers = {
            param: partial(shards.distribute_like, param, ema[key])
            for key, param in params.items()
            if key in ema
        }
        return swapped_in(readers, module)

    def _save_real_weights(
        self, trainer: Trainer, save: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        with self._real_weights(trainer):
            save(*args, **kwargs)

    def _save_with_exports(
        self, trainer: Trainer, save: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._exported and self._has_ema(trainer, "the checkpoint gets none"):
            exports = self._loaded or _exports(trainer, self._exported, checkpoint.get("state_dict"))
            for name, weights in exports.items():
                checkpoint[_KEY_PREFIX + name if name in checkpoint else name] = weights
        save(checkpoint, *args, **kwargs)

    def _load_with_exports(
        self, trainer: Trainer, load: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any
    ) -> None:
        load(checkpoint, *args, **kwargs)
        if not self._is_fitting:
            saved = {
                name: checkpoint.get(_KEY_PREFIX + name, checkpoint.get(name)) for name in (EMA, FLOAT32)
            }
            self._loaded = {name: weights for name, weights in saved.items() if isinstance(weights, Mapping)}
            is_complete = self._loaded.keys() & self._exported[:1]
            self._fingerprint = callbacks.fingerprint(trainer.lightning_module) if is_complete else None


class ScheduleFreeHooks:
    """The methods of `ScheduleFreeCallback`."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks.wrap_method(trainer, "save_checkpoint", self._save_in_eval_mode, trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not callbacks.schedule_free_optimizers(trainer.optimizers):
            raise ValueError("ScheduleFreeCallback needs an adamite.AdamWScheduleFree among the optimizers")

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        for optimizer in callbacks.schedule_free_optimizers(trainer.optimizers):
            optimizer.train()

    def _switch_to_eval(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        for optimizer in callbacks.schedule_free_optimizers(trainer.optimizers):
            optimizer.eval()

    on_validation_start = on_train_end = on_exception = _switch_to_eval

    def _save_in_eval_mode(
        self, trainer: Trainer, save: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        training = [
            optimizer
            for optimizer in callbacks.schedule_free_optimizers(trainer.optimizers)
            if optimizer.param_groups[0]["train_mode"]
        ]
        self._switch_to_eval(trainer)
        try:
            save(*args, **kwargs)
        finally:
            for optimizer in training:
                optimizer.train()


def _owners(trainer: Trainer) -> ParamOwners:
    owners = callbacks.checked_owners(trainer.lightning_module, trainer.optimizers, "EMACallback")
    if not owners.has_ema:
        raise ValueError(
            "EMACallback needs an optimizer with ema_decay: give it to the optimizer, to adamite.patch() or "
            "to `adamite run` as --ema-decay"
        )
    return owners


def _exports(
    trainer: Trainer, names: tuple[str, ...], saved: Mapping[str, Any] | None
) -> dict[str, Mapping[str, Tensor]]:
    """Return the full state dicts of these names, for a checkpoint whose own state dict is `saved`."""
    module = trainer.lightning_module
    owners = callbacks.checked_owners(module, trainer.optimizers, "EMACallback")
    # The module may have taken its frozen weights out of the file.
    frozen = {key for key, param in module.named_parameters() if not param.requires_grad}
    left_out = frozen.difference(saved or frozen)
    exports: dict[str, Mapping[str, Tensor]] = {}
    for name in names:
        with callbacks.substitute_in_state_dict(name, module, owners):
            values = module.state_dict()
        exports[name] = {
            key: callbacks.gather_full(value) for key, value in values.items() if key not in left_out
        }
    return exports
