"""Gives a `Trainer` of Transformers the callbacks without which the patch's options would have no effect."""

from collections.abc import Callable
from typing import Any

from transformers import Trainer

from adamite import _torch
from adamite.integrations import attaching, callbacks
from adamite.integrations.replacing import Patch
from adamite.integrations.transformers import WeightsCallback, saves_shards


def attach_callbacks(patch: Patch) -> None:
    """Add to the trainer that is about to begin training. Only now is its optimizer known."""
    try:
        trainer: Any = _torch.find_caller(Trainer)
    except StopIteration:  # Some libraries use Trainer's callbacks in a trainer of their own.
        return
    optimizers, handler = [trainer.optimizer], trainer.callback_handler
    if attaching.takes(optimizers, patch, "track_norms"):
        callbacks.wrap_method(trainer, "log", _log_with_norms, trainer)

    handler.remove_callback(_AttachedCallback)  # An earlier run of this trainer may have had other needs.
    if any(isinstance(callback, WeightsCallback) for callback in handler.callbacks):
        return
    names = attaching.exports_for(patch, trainer.model, optimizers)
    if not (names or callbacks.schedule_free_optimizers(optimizers)):
        return
    if saves_shards(trainer):
        attaching.report_unsaved(patch, names or ["averaged"], "FSDP needs FULL_STATE_DICT for that")
    elif names or attaching.can_save(patch, ["averaged"], trainer.model, optimizers):
        handler.add_callback(_AttachedCallback(names))


class _AttachedCallback(WeightsCallback):
    """Saves only what was asked for, and gives way to a script's own use of the EMA."""

    def __init__(self, names: tuple[str, ...]) -> None:
        super().__init__()
        self._exported = names

    def _exports(self, trainer: Any) -> tuple[str, ...]:
        return self._exported

    def _applies(self, trainer: Any) -> bool:
        return not attaching.holds_ema([trainer.optimizer]) and super()._applies(trainer)


def _log_with_norms(
    trainer: Any, log: Callable[..., None], logs: dict[str, float], *args: Any, **kwargs: Any
) -> None:
    """Wrap `Trainer.log`. A callback's `on_log` would come after the history and the other loggers."""
    if "loss" in logs:  # Evaluations and the summary of a run have other keys.
        logs.update(attaching.norms_to_log(trainer.model, [trainer.optimizer]))
    log(logs, *args, **kwargs)
