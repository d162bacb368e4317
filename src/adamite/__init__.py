"""The Adam family for PyTorch: torch's results and checkpoints from a faster, safer step.

To read the source, start with an algorithm such as `optimizers/radam.py`, and then `optimizers/step.py`.
Six concepts explain the rest:

- A **Rule** (`maths/rule.py`) is a class's `first_state` and `update_rule`.
- A **Program** (`maths/tracing/`) is a traced rule, with the guards under which the trace holds.
- A **Format** (`maths/formats/`) is how a weight or a state tensor is stored, loaded and rounded.
- A **Param** (`kernels/param.py`) is the record of one checked parameter: its program, formats and kernel.
- A **Plan** (`engine/plan.py`) is the Params that step together, shared out among kernels.
- A **Kernel** (`kernels/`) runs a program on tensors: single-tensor, foreach, fused CPU or Triton.
"""

from adamite.integrations import affinity  # isort: skip  # noqa: F401  (It has to come before torch.)

from adamite import functional
from adamite.compat import old_pickles
from adamite.integrations.patching import patch
from adamite.optimizers.adadelta import Adadelta
from adamite.optimizers.adafactor import Adafactor
from adamite.optimizers.adagrad import Adagrad
from adamite.optimizers.adam import Adam, AdamW
from adamite.optimizers.adamax import Adamax
from adamite.optimizers.ademamix import AdEMAMix
from adamite.optimizers.asgd import ASGD
from adamite.optimizers.backward import step_in_backward
from adamite.optimizers.base import Optimizer
from adamite.optimizers.lion import Lion
from adamite.optimizers.muon import Muon
from adamite.optimizers.nadam import NAdam
from adamite.optimizers.radam import RAdam
from adamite.optimizers.rmsprop import RMSprop
from adamite.optimizers.rprop import Rprop
from adamite.optimizers.schedule_free import AdamWScheduleFree
from adamite.optimizers.sgd import SGD
from adamite.optimizers.sparse_adam import SparseAdam
from adamite.tools.ema import ema_state_dict, ema_weights
from adamite.tools.explain import explain
from adamite.tools.export import torch_state_dict
from adamite.tools.from_torch import from_torch
from adamite.tools.init_state import init_state
from adamite.tools.muon_groups import muon_groups
from adamite.tools.statistics import statistics
from adamite.tools.weights import load_master_state_dict, master_state_dict

from adamite import optim  # isort: skip  (It re-exports the classes above.)

old_pickles.register()

__version__ = "0.4.0"

__all__ = [
    "ASGD",
    "SGD",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Lion",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "Rprop",
    "SparseAdam",
    "ema_state_dict",
    "ema_weights",
    "explain",
    "from_torch",
    "functional",
    "init_state",
    "load_master_state_dict",
    "master_state_dict",
    "muon_groups",
    "optim",
    "patch",
    "statistics",
    "step_in_backward",
    "torch_state_dict",
]
