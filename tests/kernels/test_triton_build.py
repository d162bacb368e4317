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


def test_every_kind_of_update_has_128_bit_accesses_and_exact_arithmetic(built):
    assert len(built["updates"]) == len(without_a_device.KINDS)
    for formats, wide, needed, approximate, _ in built["updates"]:
        assert wide == needed, formats
        assert not approximate, formats


def test_updates_in_float32_leave_registers_for_five_programs_on_each_multiprocessor(built):
    for formats, *_, registers in built["updates"]:
        assert "float64" in formats or 5 * 128 * registers <= 65536, (formats, registers)


def test_the_probe_for_pinned_memory_stores_one_word(built):
    assert built["probe"].count("st.global.b64") == 1


def test_bfloat16_keeps_its_128_bit_accesses_on_amds_wavefronts(built):
    assert built["wavefront"] == 3
