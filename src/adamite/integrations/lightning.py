"""Callbacks for Lightning's `Trainer`. `lightning_hooks.py` has their code."""

from lightning.pytorch import Callback

from adamite.integrations.lightning_hooks import EMAHooks, ScheduleFreeHooks


class EMACallback(EMAHooks, Callback):
    """Validate, test and predict with the EMA that an optimizer's `ema_decay` keeps.

    Every checkpoint gets two more state dicts: the EMA as `"ema"`, and the weights with their masters'
    extra bits as `"float32"`. Its `"state_dict"` has the real weights, whenever it is saved.
    """


class ScheduleFreeCallback(ScheduleFreeHooks, Callback):
    """Call `train()` and `eval()` of an `AdamWScheduleFree`, which Lightning does not.

    Validation, every checkpoint and the model after `fit` then have the weights that are meant for use.
    """
