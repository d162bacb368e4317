"""The updates as functions, with the signatures of their namesakes in `torch.optim`.

Each changes its parameters and state in place, never writes a gradient, and checks everything
before it writes anything. `has_complex` is a hint that is not needed: complex tensors are
recognised whatever it says.
"""

from adamite.optimizers.adadelta import adadelta
from adamite.optimizers.adafactor import adafactor
from adamite.optimizers.adagrad import adagrad
from adamite.optimizers.adam import adam, adamw
from adamite.optimizers.adamax import adamax
from adamite.optimizers.asgd import asgd
from adamite.optimizers.nadam import nadam
from adamite.optimizers.radam import radam
from adamite.optimizers.rmsprop import rmsprop
from adamite.optimizers.rprop import rprop
from adamite.optimizers.sgd import sgd
from adamite.optimizers.sparse_adam import sparse_adam

__all__ = [
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "asgd",
    "nadam",
    "radam",
    "rmsprop",
    "rprop",
    "sgd",
    "sparse_adam",
]
