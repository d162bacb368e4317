"""The CPU loops are tuned for each processor. Every tuning is compiled here, whatever runs the tests."""

import functools

import pytest
import torch
from helpers import assert_identical, parameters, run_code, train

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
    from internals import inner_loops, loader

    dtype, options = FORMATS[kind]

    def run():
        params = parameters([(1023,), (64,), (33, 3)], dtype)
        return params, train(adamite.AdamW(params, **options), 3).state_dict()["state"]

    expected = run()
    register, values = TUNINGS[tuning]
    monkeypatch.setattr(inner_loops.VectorOps, "REGISTER", register)
    for name, value in zip(CONSTANTS, values, strict=True):
        monkeypatch.setattr(inner_loops, name, value)
    # The cache has to miss, or this processor's own loop would run again.
    monkeypatch.setattr(loader, "address", functools.cache(loader.address.__wrapped__))
    assert_identical(run(), expected)
    assert loader.address.cache_info().misses


def test_an_arm_core_gets_no_sve_which_may_be_switched_off():
    """A step's loop is compiled as on a Neoverse V2, and read instead of run."""
    code = r"""
        import re, sys
        from llvmlite import binding

        binding.initialize_all_targets(), binding.initialize_all_asmprinters()
        binding.get_process_triple = lambda: "aarch64-unknown-linux-gnu"
        binding.get_host_cpu_name = lambda: "neoverse-v2"

        def count_registers(module, machine):
            assembly = machine.emit_assembly(module)
            print(*(len(re.findall(rf"\b{kind}\d+\.[bhsd4]", assembly)) for kind in "vz"))
            sys.exit()

        binding.create_mcjit_compiler = count_registers

        import adamite
        from helpers import parameters, train

        train(adamite.AdamW(parameters()), 1)
    """
    neon, sve = map(int, run_code(code).split())
    assert neon > 0 and sve == 0
