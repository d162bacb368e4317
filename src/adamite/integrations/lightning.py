"""A callback for Lightning's `Trainer`."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from adamite.integrations import callbacks
from adamite.integrations.callbacks import AVERAGE, FLOAT32
from adamite.optimizers.ema import ema_weights, swapped_in
from adamite.optimizers.holdings import Holdings


class EMACallback(Callback):
    """Validate, test and predict with the average that an optimizer's `ema_decay` keeps.

    Every checkpoint gets two more state dicts: the average as `"ema"`, and the weights with their masters'
    extra bits as `"float32"`. Its `"state_dict"` has the real weights, whenever it is saved.
    """

    def __init__(self) -> None:
        self._block: ExitStack | None = None
        self._is_fitting = False
        # Outside `fit`: the weights to which an average belongs, and that average if a file has brought it.
        self._stamp: list[tuple[int, int]] | None = None
        self._loaded: Mapping[str, Tensor] | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        # Lightning has no event before a save, and tells callbacks nothing of files without optimizers.
        callbacks.wrap(trainer, "save_checkpoint", self._save_real_weights, trainer)
        callbacks.wrap(trainer.strategy, "save_checkpoint", self._add_weights, trainer)
        callbacks.wrap(trainer.strategy, "load_model_state_dict", self._take_average, trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_fitting, self._loaded = True, None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _holdings(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._is_fitting, self._stamp = False, callbacks.stamp(pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._leave(trainer, pl_module)
        if self._is_fitting:
            self.on_fit_end(trainer, pl_module)

    def _has_average(self, module: LightningModule) -> bool:
        return self._is_fitting or self._stamp == callbacks.stamp(module)

    def _enter(self, trainer: Trainer, pl_module: LightningModule) -> None:
        block = ExitStack()
        if not self._has_average(pl_module):
            warnings.warn(
                "EMACallback has no average of these weights, so they are evaluated as they are. To evaluate "
                "a checkpoint's average, pass ckpt_path",
                stacklevel=1,
            )
            return
        if self._loaded is None:
            _holdings(trainer)
            block.enter_context(ema_weights(trainer.optimizers, pl_module))
        else:
            listed = [
                (p, self._loaded[key]) for key, p in pl_module.named_parameters() if key in self._loaded
            ]
            readers: Any = {param: partial(callbacks.placed_like, param, value) for param, value in listed}
            block.enter_context(swapped_in(readers, pl_module))
        self._block = block

    def _leave(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._block is not None:
            block, self._block = self._block, None
            block.close()
            self._stamp = callbacks.stamp(pl_module)

    on_validation_start = on_test_start = on_predict_start = _enter
    on_validation_end = on_test_end = on_predict_end = _leave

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
        self,
        trainer: Trainer,
        save: Callable[..., None],
        checkpoint: dict[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        module = trainer.lightning_module
        if self._loaded is not None and self._has_average(module):
            checkpoint[AVERAGE] = self._loaded
        elif self._has_average(module):
            holdings = _holdings(trainer)
            # The module may have taken its frozen weights out of the file.
            frozen = {key for key, param in module.named_parameters() if not param.requires_grad}
            left_out = frozen.difference(checkpoint["state_dict"] or frozen)
            for name in (AVERAGE, FLOAT32):
                with callbacks.in_state_dict(name, module, holdings):
                    values = module.state_dict()
                checkpoint[name] = {
                    key: callbacks.whole(x) for key, x in values.items() if key not in left_out
                }
        save(checkpoint, *args, **kwargs)

    def _take_average(
        self,
        trainer: Trainer,
        load: Callable[..., None],
        checkpoint: Mapping[str, Any],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        load(checkpoint, *args, **kwargs)
        if not self._is_fitting:
            self._loaded = checkpoint.get(AVERAGE)
            self._stamp = None if self._loaded is None else callbacks.stamp(trainer.lightning_module)


def _holdings(trainer: Trainer) -> Holdings:
    holdings = callbacks.checked_holdings(trainer.lightning_module, trainer.optimizers, "EMACallback")
    if not holdings.has_ema:
        raise ValueError(
            "EMACallback needs an optimizer with ema_decay: give it to the optimizer, to adamite.patch() or "
            "to `adamite run` as --ema-decay"
        )
    return holdings
