"""Callbacks for Lightning's `Trainer`."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from adamite.engine import shards
from adamite.integrations import callbacks
from adamite.integrations.callbacks import EMA, FLOAT32
from adamite.tools.ema import ema_weights, swapped_in
from adamite.tools.owners import ParamOwners, abbreviate

# In front of a key that the module or another callback has taken.
_PREFIX = "adamite_"


class EMACallback(Callback):
    """Validate, test and predict with the average that an optimizer's `ema_decay` keeps.

    Every checkpoint gets two more state dicts: the average as `"ema"`, and the weights with their masters'
    extra bits as `"float32"`. Its `"state_dict"` has the real weights, whenever it is saved.
    """

    def __init__(self) -> None:
        self._block: ExitStack | None = None
        self._is_fitting = False
        # Outside `fit`: of the weights to which the average belongs.
        self._fingerprint: list[int] | None = None
        # The two state dicts, if they have come from a file and not from the optimizer.
        self._loaded: dict[str, Mapping[str, Tensor]] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning has no event before a save, and tells callbacks nothing of files without optimizers.
        earlier = callbacks.wrap(trainer, "save_checkpoint", self._save_real_weights, trainer)
        callbacks.wrap(trainer.strategy, "save_checkpoint", self._add_weights, trainer)
        callbacks.wrap(trainer.strategy, "load_model_state_dict", self._take_weights, trainer)
        # These follow the trainer: `configure_callbacks` makes a new callback for each of its runs.
        self._fingerprint, self._loaded = (earlier._fingerprint, earlier._loaded) if earlier else (None, {})

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_fitting, self._loaded = True, {}
        self._fingerprint = callbacks.fingerprint(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _owners(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # By the end of `fit`, other weights may have taken their place, as those of SWA do.
        self._fingerprint = callbacks.fingerprint(pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_fitting = False

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave(trainer, pl_module)
        if self._is_fitting:
            self._is_fitting, self._fingerprint = False, callbacks.fingerprint(pl_module)

    def _has_average(self, trainer: Trainer, or_else: str) -> bool:
        if self._is_fitting or self._fingerprint == callbacks.fingerprint(trainer.lightning_module):
            return True
        warnings.warn(
            f"EMACallback has no average of these weights, so {or_else}. They are neither those that fit has "
            "left in this process, nor from a ckpt_path that has an average",
            stacklevel=1,
        )
        return False

    def _enter(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_average(trainer, "they are evaluated as they are"):
            block = ExitStack()
            block.enter_context(
                self._from_the_file(pl_module) if self._loaded else _from_the_optimizer(trainer)
            )
            self._block = block

    def _leave(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._block is not None:
            block, self._block = self._block, None
            block.close()

    on_validation_start = on_test_start = on_predict_start = _enter
    on_validation_end = on_test_end = on_predict_end = _leave

    def _from_the_file(self, module: LightningModule) -> AbstractContextManager[None]:
        average, params = self._loaded[EMA], dict(module.named_parameters())
        if missing := [key for key, param in params.items() if param.requires_grad and key not in average]:
            raise ValueError(
                f"the checkpoint's {EMA!r} entry has no {abbreviate(missing)}; its keys are "
                f"{abbreviate(list(average))}. To evaluate the file's real weights, leave EMACallback out"
            )
        readers: dict[Tensor, Callable[[], Tensor]] = {
            param: partial(shards.distribute_like, param, average[key])
            for key, param in params.items()
            if key in average
        }
        return swapped_in(readers, module)

    def _save_real_weights(
        self, trainer: Trainer, save: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        is_evaluating = self._block is not None
        self._leave(trainer, trainer.lightning_module)
        try:
            save(*args, **kwargs)
        finally:
            if is_evaluating:
                self._enter(trainer, trainer.lightning_module)

    def _add_weights(
        self, trainer: Trainer, save: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._has_average(trainer, "the checkpoint gets none"):
            for name, weights in (self._loaded or _exports(trainer, checkpoint.get("state_dict"))).items():
                checkpoint[_PREFIX + name if name in checkpoint else name] = weights
        save(checkpoint, *args, **kwargs)

    def _take_weights(
        self, trainer: Trainer, load: Callable[..., None], checkpoint: Any, *args: Any, **kwargs: Any
    ) -> None:
        load(checkpoint, *args, **kwargs)
        if not self._is_fitting:
            found = {name: checkpoint.get(_PREFIX + name, checkpoint.get(name)) for name in (EMA, FLOAT32)}
            self._loaded = {name: weights for name, weights in found.items() if isinstance(weights, Mapping)}
            self._fingerprint = (
                callbacks.fingerprint(trainer.lightning_module) if EMA in self._loaded else None
            )


class ScheduleFreeCallback(Callback):
    """Call `train()` and `eval()` of an `AdamWScheduleFree`, which Lightning does not.

    Validation, every checkpoint and the model after `fit` then have the weights that are meant for use.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks.wrap(trainer, "save_checkpoint", self._save_the_average, trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not callbacks.schedule_free(trainer.optimizers):
            raise ValueError("ScheduleFreeCallback needs an adamite.AdamWScheduleFree among the optimizers")

    def on_train_batch_start(self, trainer: Trainer, *event: Any, **given: Any) -> None:
        for optimizer in callbacks.schedule_free(trainer.optimizers):
            optimizer.train()

    def _evaluate(self, trainer: Trainer, *event: Any) -> None:
        for optimizer in callbacks.schedule_free(trainer.optimizers):
            optimizer.eval()

    on_validation_start = on_train_end = on_exception = _evaluate  # type: ignore[assignment]

    def _save_the_average(
        self, trainer: Trainer, save: Callable[..., None], *args: Any, **kwargs: Any
    ) -> None:
        training = [x for x in callbacks.schedule_free(trainer.optimizers) if x.param_groups[0]["train_mode"]]
        self._evaluate(trainer)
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


def _from_the_optimizer(trainer: Trainer) -> AbstractContextManager[None]:
    _owners(trainer)
    return ema_weights(trainer.optimizers, trainer.lightning_module)


def _exports(trainer: Trainer, saved: Mapping[str, Any] | None) -> dict[str, Mapping[str, Tensor]]:
    module, owners = trainer.lightning_module, _owners(trainer)
    # The module may have taken its frozen weights out of the file.
    frozen = {key for key, param in module.named_parameters() if not param.requires_grad}
    left_out = frozen.difference(saved or frozen)
    exports: dict[str, Mapping[str, Tensor]] = {}
    for name in (EMA, FLOAT32):
        with callbacks.in_state_dict(name, module, owners):
            values = module.state_dict()
        exports[name] = {key: callbacks.whole(x) for key, x in values.items() if key not in left_out}
    return exports
