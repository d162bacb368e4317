"""Gives a `Trainer` of Lightning the callbacks without which the patch's options would have no effect."""

from functools import cache
from importlib import import_module
from typing import Any

from adamite.integrations import attaching, callbacks
from adamite.integrations.lightning_hooks import EMAHooks, ScheduleFreeHooks
from adamite.integrations.replacing import Original, Patch


def set_up_optimizers(package: str, patch: Patch, original: Original, strategy: Any, trainer: Any) -> None:
    """Wrap the method that builds the optimizers for `fit`, and add the callbacks that they need."""
    original(strategy, trainer)
    module, optimizers = trainer.lightning_module, trainer.optimizers

    def find(hooks: type) -> Any:
        return next((callback for callback in trainer.callbacks if isinstance(callback, hooks)), None)

    def attach(hooks: type) -> Any:
        trainer.callbacks.append(callback := new_callback(hooks, package))
        callback.setup(trainer, module, "fit")  # Lightning has called this for its other callbacks by now.
        return callback

    if callbacks.schedule_free_optimizers(optimizers) and not find(ScheduleFreeHooks):
        attach(_AttachedScheduleFree)
    if find(_AttachedExports) or not find(EMAHooks):
        names = attaching.exports_for(patch, module, optimizers)
        if exports := find(_AttachedExports) or (names and attach(_AttachedExports)):
            exports._exported = names
            exports.on_fit_start(trainer, module)  # A tuner saves checkpoints before the last such event.
    if attaching.takes(optimizers, patch, "track_norms") and not find(_NormsLogger):
        attach(_NormsLogger)
        if not trainer.loggers:
            patch.report.say_once("the norms are not logged, because Lightning's Trainer has no logger")


def new_callback(hooks: type, package: str) -> Any:
    """Make a callback of this package from a class that has only the methods. Pickles name this function."""
    return _callback_class(hooks, package)()


@cache
def _callback_class(hooks: type, package: str) -> type:
    def reduce(self: Any) -> Any:
        return new_callback, (hooks, package), vars(self)

    bases = hooks, import_module(package).Callback
    return type(hooks.__name__, bases, {"__module__": __name__, "__reduce__": reduce})


class _AttachedScheduleFree(ScheduleFreeHooks):
    def on_train_start(self, *args: Any) -> None:
        """Refuse nothing. A later `fit` of the same trainer may have another optimizer."""


class _AttachedExports(EMAHooks):
    """Saves only what was asked for, and gives way to a script's own use of the EMA."""

    def on_train_start(self, *args: Any) -> None:
        """Refuse nothing. `exports_for` has checked the optimizers."""

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # The weights that `fit` leaves are those of `eval()`, and the average has to be known as theirs.
        for optimizer in callbacks.schedule_free_optimizers(trainer.optimizers):
            optimizer.eval()
        super().on_train_epoch_end(trainer, pl_module)

    def _has_ema(self, trainer: Any, consequence: str) -> bool:
        return not attaching.holds_ema(trainer.optimizers) and super()._has_ema(trainer, consequence)


class _NormsLogger:
    """Sends the norms to the trainer's loggers, once in `log_every_n_steps` steps of the optimizers."""

    _last_step = 0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._last_step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *args: Any) -> None:
        last_step, self._last_step, every = self._last_step, trainer.global_step, trainer.log_every_n_steps
        if every and trainer.loggers and trainer.global_step // every > last_step // every:
            norms = attaching.norms_to_log(pl_module, trainer.optimizers)
            for logger in trainer.loggers:
                logger.log_metrics(norms, trainer.global_step - 1)  # Lightning's own rows count from zero.
