"""Checks too large for the test suite: a tensor of over 2³¹ elements, and its norm. Needs 18 GB."""

import math

import torch

import adamite

SIZE = 2**31 + 4099

param = torch.zeros(SIZE, dtype=torch.bfloat16, requires_grad=True)
param.grad = torch.ones_like(param)
param.grad[2**31 :] = -1
optimizer = adamite.AdamW([param], lr=0.5, max_grad_norm=math.inf)
optimizer.step()

for part, expected in ((param[: 2**31], -0.5), (param[2**31 :], 0.5)):
    assert all(piece.eq(expected).all() for piece in part.split(1 << 24))
error = abs(optimizer.grad_norm.item() / math.sqrt(SIZE) - 1)
assert error < 1e-12
print(f"All {SIZE:,} elements are right, and the norm's relative error is {error:.1g}.")
