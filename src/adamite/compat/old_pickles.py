"""Letting `pickle` find the private names that releases 0.1.0 to 0.3.0 had.

An optimizer's own `__getstate__` saves only the functions of an `_algorithm` that was assigned to it.
A subclass that pickles its whole `__dict__` has saved more, and such a file has to go on loading. The classes
that no longer exist stand for `Retired`, which `__setstate__` drops.
"""

import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from adamite.optimizers.adam import adam_step_size
from adamite.optimizers.base import Optimizer
from adamite.optimizers.nadam import nadam_momentum, nadam_step_size
from adamite.optimizers.radam import radam_step_size
from adamite.optimizers.sparse_adam import sparse_adam_step_size
from adamite.state.legacy import Retired

_RETIRED = {
    "compat.caffe2.rules": "_adaptive",
    "compat.caffe2.settings": "Caffe2Schema",
    "compat.timm": "_TimmSchema",
    "optimizers.ademamix": "_AdEMAMixSchema",
    "optimizers.family": "AdamSchema",
    "optimizers.lion": "_LionSchema",
    "optimizers.muon": "_MuonSchema",
    "optimizers.report": "Report",
    "optimizers.schedule_free": "_ScheduleFreeSchema",
    "optimizers.schema": "Schema",
    "optimizers.sparse_adam": "_SparseSchema",
    "optimizers.stepping": "Report Stepper",
}


_MOVED_FROM_ALGORITHMS = (
    adam_step_size,
    nadam_momentum,
    nadam_step_size,
    radam_step_size,
    sparse_adam_step_size,
)


def register() -> None:
    for path, names in _RETIRED.items():
        for name in names.split():
            vars(_module(path)).setdefault(name, Retired)
    vars(_module("maths.algorithms")).update(
        {function.__name__: function for function in _MOVED_FROM_ALGORITHMS}
    )
    for name in ("_runtime_state", "_group_kind"):
        setattr(Optimizer, name, _MigrateOnFirstUse(name))


def _module(path: str) -> ModuleType:
    """Import one of Adamite's modules or, if it no longer exists, register an empty one under its name."""
    name = f"adamite.{path}"
    exists = name in sys.modules or importlib.util.find_spec(name) is not None
    return importlib.import_module(name) if exists else sys.modules.setdefault(name, ModuleType(name))


class _MigrateOnFirstUse:
    """An attribute that an old pickle lacks if its subclass has a `__setstate__` that skips ours."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Optimizer | None, owner: type) -> Any:
        if optimizer is None:
            return self
        if not isinstance(vars(optimizer).get("_stepper"), Retired):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        pickled = dict(vars(optimizer))
        vars(optimizer).clear()
        Optimizer.__setstate__(optimizer, pickled)
        return vars(optimizer)[self._name]
