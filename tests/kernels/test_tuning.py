"""The CPU loops are tuned for each processor. Every tuning is compiled here, whatever runs the tests."""

import functools

import pytest
import torch
from helpers import assert_identical, parameters, train

import adamite

CONSTANTS = "PAIRED_WIDTH", "PACKED_WIDTH", "UPDATE_PREFETCH_BYTES", "NORM_PREFETCH_BYTES"
# The float32 in a register, and those constants.
TUNINGS = {
    "no AVX2": (8, (16, 16, None, None)),
    "Zen 3": (8, (16, 32, 512, 1024)),
    "Zen 4": (16, (32, 64, 256, None)),
    "Zen 5": (16, (32, 64, 2048, None)),
}
FORMATS = {
    "bfloat16": (torch.bfloat16, {}),
    "packed and clipped": (torch.float32, {"state_dtype": "packed", "max_grad_norm": 1.0}),
    "packed, stochastic": (torch.bfloat16, {"state_dtype": "packed", "stochastic_rounding": True}),
}


@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("kind", FORMATS)
def test_another_processor_s_tuning_gives_the_same_bits(kind, tuning, monkeypatch):
    # These import llvmlite, and the GPU tests must be collectable without it.
    from adamite.kernels.cpu import loader, spans

    dtype, options = FORMATS[kind]

    def run():
        params = parameters([(1023,), (64,), (33, 3)], dtype)
        return params, train(adamite.AdamW(params, **options), 3).state_dict()["state"]

    expected = run()
    register, values = TUNINGS[tuning]
    monkeypatch.setattr(spans.VectorOps, "REGISTER", register)
    for name, value in zip(CONSTANTS, values, strict=True):
        monkeypatch.setattr(spans, name, value)
    # The cache has to miss, or this processor's own loop would run again.
    monkeypatch.setattr(loader, "address", functools.cache(loader.address.__wrapped__))
    assert_identical(run(), expected)
    assert loader.address.cache_info().misses
