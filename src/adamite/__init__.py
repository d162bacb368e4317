"""Adam, AdamW, NAdam and RAdam for PyTorch: torch's results and checkpoints from a faster, safer step."""

from adamite import functional
from adamite.optimizers.adam import Adam, AdamW
from adamite.optimizers.backward import step_in_backward
from adamite.optimizers.explain import explain
from adamite.optimizers.export import torch_state_dict
from adamite.optimizers.nadam import NAdam
from adamite.optimizers.radam import RAdam
from adamite.optimizers.sparse_adam import SparseAdam

from adamite import optim  # isort: skip  (It re-exports the classes above.)

__version__ = "0.1.0"

__all__ = [
    "Adam",
    "AdamW",
    "NAdam",
    "RAdam",
    "SparseAdam",
    "explain",
    "functional",
    "optim",
    "step_in_backward",
    "torch_state_dict",
]
