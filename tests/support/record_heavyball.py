"""Record HeavyBall's cautious weight decay, where it is an oracle: no update is zero, and ε is negligible."""

import heavyball
import torch
from helpers import RECORDINGS, parameters, params_of, train

heavyball.utils.compile_mode = None
SETTINGS = {
    "lr": 0.01,
    "betas": (0.9, 0.99),
    "eps": 1e-12,
    "weight_decay": 0.5,
    "cautious_weight_decay": True,
}

optimizer = train(heavyball.AdamW(parameters(dtype=torch.float64), **SETTINGS, storage_dtype="float64"), 30)
weights = [param.detach() for param in params_of(optimizer)]
torch.save(
    {"settings": SETTINGS, "steps": 30, "weights": weights}, RECORDINGS / "heavyball_cautious_decay.pt"
)
