"""What the patch's options need from a trainer, for `transformers_patch.py` and `lightning_patch.py`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from adamite.engine.listing import params_in
from adamite.integrations import given_options
from adamite.integrations.callbacks import EMA, FLOAT32, checked_owners
from adamite.integrations.replacing import Patch
from adamite.optimizers.base import Optimizer, innermost
from adamite.state import masters
from adamite.tools.statistics import statistics


def ours_among(optimizers: Sequence[Any]) -> list[Optimizer]:
    """Return Adamite's optimizers, from inside any wrappers. Those of DeepSpeed and ZeRO count too."""
    found = []
    for optimizer in optimizers:
        while not isinstance(optimizer := innermost(optimizer), Optimizer) and optimizer is not None:
            optimizer = getattr(optimizer, "optimizer", getattr(optimizer, "optim", None))
        found.append(optimizer)
    return [optimizer for optimizer in found if optimizer is not None]


def holds_ema(optimizers: Sequence[Any]) -> bool:
    return any(optimizer._runtime_state.holds_ema for optimizer in ours_among(optimizers))


def takes(optimizers: Sequence[Any], patch: Patch, key: str) -> bool:
    """Tell whether the patch has this option, and one of these optimizers uses it."""
    return key in patch.options and any(given_options.in_use(x, [key]) for x in ours_among(optimizers))


def exports_for(patch: Patch, model: Module, optimizers: Sequence[Any]) -> tuple[str, ...]:
    """Return the sets of weights that the patch's options ask for, if they can be saved."""
    names = [EMA] if takes(optimizers, patch, "ema_decay") else []
    if takes(optimizers, patch, "master_weights") and any(map(masters.is_narrow, model.parameters())):
        names.append(FLOAT32)
    return tuple(names) if names and can_save(patch, names, model, optimizers) else ()


def can_save(patch: Patch, names: Sequence[str], model: Module, optimizers: Sequence[Any]) -> bool:
    """Tell whether a callback could gather these sets of weights. If not, say why, and let the run go on."""
    try:
        checked_owners(model, optimizers, "the callback")
    except (TypeError, ValueError) as error:
        report_unsaved(patch, names, str(error).partition(". ")[0])
        return False
    return True


def report_unsaved(patch: Patch, names: Sequence[str], reason: str) -> None:
    patch.report.say_once(f"the checkpoints get no {' and no '.join(names)} weights: {reason}")


def norms_to_log(model: Module, optimizers: Sequence[Any]) -> dict[str, float]:
    """Return the last step's norms under keys such as `grad_norm/encoder.weight`."""
    names: dict[Tensor, str] = {param: name for name, param in model.named_parameters()}
    norms: dict[str, float] = {}
    for optimizer in ours_among(optimizers):
        if given_options.in_use(optimizer, ["track_norms"]):
            params = params_in(optimizer.param_groups)
            for key, values in statistics(optimizer).items():
                name = names.get(params[key], key) if isinstance(key, int) else key
                norms |= {f"{norm}/{name}": value for norm, value in values.items()}
    return norms
