"""Makes bfloat16 models usable on a processor without bfloat16 arithmetic, such as one with only AVX2.

torch's own bfloat16 matrix products are up to 80 times slower there than float32 ones. This has nothing to do
with the optimizer, and would slow down a processor that does have the arithmetic.
"""

import warnings
from functools import partial

import torch

_library = torch.library.Library("aten", "IMPL")


def _widened(product, *tensors, **scalars):
    result = torch.empty(0, dtype=torch.promote_types(tensors[0].dtype, torch.float32))
    return product(*(x.to(result.dtype) for x in tensors), **scalars, out=result).to(tensors[0].dtype)


def switch_on():
    """From now on, this process computes 16-bit matrix products on the CPU in float32 and rounds them."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch points out that a kernel is being replaced.
        for name in ("mm", "addmm", "bmm", "baddbmm"):
            _library.impl(name, partial(_widened, getattr(torch, name)), "CPU")
