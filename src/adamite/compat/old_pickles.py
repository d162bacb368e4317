"""Letting `pickle` find the private names that releases 0.1.0 to 0.3.0 had.

An optimizer's own `__getstate__` saves none of them. But a subclass that pickles its whole `__dict__` has
saved some, and that file has to go on loading. Each name stands for `Retired`, which `__setstate__` drops.
"""

import importlib
import importlib.util
import sys
from types import ModuleType

from adamite.state.legacy import Retired

_NAMES_BY_MODULE = {
    "compat.caffe2.rules": "_adaptive",
    "compat.caffe2.settings": "Caffe2Schema",
    "compat.timm": "_TimmSchema",
    "maths.algorithms": "adam_step_size nadam_momentum nadam_step_size radam_step_size sparse_adam_step_size",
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


def register() -> None:
    for path, names in _NAMES_BY_MODULE.items():
        name = f"adamite.{path}"
        exists = name in sys.modules or importlib.util.find_spec(name) is not None
        module = importlib.import_module(name) if exists else sys.modules.setdefault(name, ModuleType(name))
        for retired in names.split():
            vars(module).setdefault(retired, Retired)
