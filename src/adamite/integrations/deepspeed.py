"""Getting the patch's optimizers through the check of DeepSpeed's ZeRO. This imports no DeepSpeed."""

from typing import Any

from adamite.integrations import given_options, subclasses
from adamite.integrations.given_options import FLAT_PIECES, NEED_WHOLE_TENSORS
from adamite.integrations.replacing import Original, Patch
from adamite.integrations.report import class_path
from adamite.optimizers.base import Optimizer


def is_zero_supported_optimizer(patch: Patch, original: Original, optimizer: Any) -> bool:
    """Wrap the check, which knows only exact types, so that it is asked about the script's own class.

    ZeRO is about to swap the parameters for flat pieces, so the options that cannot work on those go.
    """
    if not isinstance(optimizer, Optimizer):
        return bool(original(optimizer))
    kind = subclasses.replaced_class(optimizer) or type(optimizer)
    if keys := given_options.in_use(optimizer, [key for key in patch.options if key in NEED_WHOLE_TENSORS]):
        given_options.withdraw(optimizer, keys)
        patch.report.say_once(
            f"under DeepSpeed's ZeRO, {class_path(kind)} cannot take {', '.join(keys)}: {FLAT_PIECES}"
        )
    return bool(original(object.__new__(kind)))
