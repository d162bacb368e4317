"""What the interpreter cannot show: that the programs compile, and how the compiled ones are launched."""

import json

import pytest
import without_a_device
from helpers import HAS_TRITON, run_python

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton, which exists only for Linux")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    cache = tmp_path_factory.mktemp("triton")
    return json.loads(run_python(without_a_device.__file__, TRITON_INTERPRET=0, TRITON_CACHE_DIR=cache))


@pytest.mark.parametrize("target", without_a_device.TARGETS)
def test_each_launch_is_of_a_kernel_that_was_compiled_once(built, target):
    assert built[target]["launched"] == ["norm", "clocks", "update"] * 3
    assert built[target]["compiled"] == ["norm", "clocks", "update"]
    assert built[target]["warnings"] == []


def test_every_kind_of_update_has_128_bit_accesses(built):
    assert len(built["updates"]) == len(without_a_device.KINDS)
    for formats, wide, needed, *_ in built["updates"]:
        assert wide == needed, formats


def test_only_weights_that_are_rounded_stochastically_get_approximate_instructions(built):
    for (dtype, options), (formats, *_, approximate, _) in zip(without_a_device.KINDS, built["updates"]):
        is_rounded = dtype.itemsize == 2 and options.get(
            "stochastic_rounding", "master_weights" not in options
        )
        assert approximate == ["rcp.approx.ftz.f32", "sqrt.approx.ftz.f32"] * is_rounded, formats


def test_updates_in_float32_leave_registers_for_five_programs_on_each_multiprocessor(built):
    for formats, *_, registers in built["updates"]:
        assert "float64" in formats or 5 * 128 * registers <= 65536, (formats, registers)


@pytest.mark.parametrize(("name", "most"), [("bfloat16", 50), ("packed, bfloat16 weights", 80)])
def test_bfloat16_weights_take_few_instructions_and_spill_nothing(built, name, most):
    """The limits are for Triton 3.9. The compiler of 3.6 needs up to 1.4 more, as the manual says."""
    import triton

    instructions, _, spilled = built["costs"][name]
    is_older = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)
    assert most / 2 < instructions <= most + 1.5 * is_older
    assert spilled == 0


def test_the_probe_for_pinned_memory_stores_one_word(built):
    assert built["probe"].count("st.global.b64") == 1


def test_bfloat16_keeps_its_128_bit_accesses_on_amds_wavefronts(built):
    assert built["wavefront"] == 3
