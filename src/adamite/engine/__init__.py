"""The one way to make a step. `update` takes tensors and settings, and never an optimizer."""

from adamite.engine.cache import Cache, StateKeeper
from adamite.engine.checks import check_options
from adamite.engine.safeguards import NO_SAFEGUARDS, was_skipped
from adamite.engine.step import check, update
from adamite.kernels.batch import Safeguards

__all__ = [
    "NO_SAFEGUARDS",
    "Cache",
    "Safeguards",
    "StateKeeper",
    "check",
    "check_options",
    "update",
    "was_skipped",
]
