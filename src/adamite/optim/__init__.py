"""`torch.optim`, with Adamite's optimizers in place of torch's: `from adamite import optim`."""

import importlib
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING

# mypy believes the first definition of a name, and Python the last.
if TYPE_CHECKING:
    from adamite.optimizers.adadelta import Adadelta as Adadelta
    from adamite.optimizers.adafactor import Adafactor as Adafactor
    from adamite.optimizers.adagrad import Adagrad as Adagrad
    from adamite.optimizers.adam import Adam as Adam
    from adamite.optimizers.adam import AdamW as AdamW
    from adamite.optimizers.adamax import Adamax as Adamax
    from adamite.optimizers.asgd import ASGD as ASGD
    from adamite.optimizers.muon import Muon as Muon
    from adamite.optimizers.nadam import NAdam as NAdam
    from adamite.optimizers.radam import RAdam as RAdam
    from adamite.optimizers.rmsprop import RMSprop as RMSprop
    from adamite.optimizers.rprop import Rprop as Rprop
    from adamite.optimizers.sgd import SGD as SGD
    from adamite.optimizers.sparse_adam import SparseAdam as SparseAdam

import torch.optim
from torch.optim import *  # type: ignore[assignment]  # noqa: F403

from adamite import functional as _functional
from adamite.tools.counterparts import TORCH_COUNTERPARTS as _COUNTERPARTS

__all__ = list(torch.optim.__all__)

_CLASSES = {kind.__name__: kind for kind in _COUNTERPARTS.values()}
_REPLACEMENTS = _CLASSES | {name: getattr(_functional, name) for name in _functional.__all__}
globals().update(_CLASSES)


def _mirror(name: str) -> ModuleType:
    """Return a submodule of torch.optim or, if Adamite replaces a name in it, a copy with the replacement."""
    original = importlib.import_module(f"torch.optim.{name}")
    replaced = _REPLACEMENTS.keys() & getattr(original, "__all__", ())
    if not replaced:
        return original
    module = module_from_spec(ModuleSpec(f"{__name__}.{name}", loader=None))
    vars(module).update({key: value for key, value in vars(original).items() if not key.startswith("__")})
    vars(module).update({key: _REPLACEMENTS[key] for key in replaced}, __all__=original.__all__)
    return module


for _name in (module.name for module in pkgutil.iter_modules(torch.optim.__path__)):
    if not _name.startswith("_"):
        globals()[_name] = sys.modules[f"{__name__}.{_name}"] = _mirror(_name)
