"""The one way to make a step. `update` takes tensors and settings, and never an optimizer."""

from adamite.engine.checks import are_plain_rates, check_options, settings
from adamite.engine.plan import Plan, StateKeeper
from adamite.engine.safeguards import NO_SAFEGUARDS, was_skipped
from adamite.engine.step import check, update
from adamite.kernels.batch import Safeguards

__all__ = [
    "NO_SAFEGUARDS",
    "Plan",
    "Safeguards",
    "StateKeeper",
    "are_plain_rates",
    "check",
    "check_options",
    "settings",
    "update",
    "was_skipped",
]
