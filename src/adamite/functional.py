"""The updates as functions, with the signatures of their namesakes in `torch.optim`.

Each changes its parameters and state in place, never writes a gradient, and checks everything
before it writes anything. `has_complex` is a hint that is not needed: complex tensors are
recognised whatever it says.
"""

from adamite.optimizers.adam import adam, adamw
from adamite.optimizers.nadam import nadam
from adamite.optimizers.radam import radam
from adamite.optimizers.sparse_adam import sparse_adam

__all__ = ["adam", "adamw", "nadam", "radam", "sparse_adam"]
