"""The Triton programs as a GPU gets them: compiled for sm_90, launched by Triton, and run by `mock_gpu`."""

import on_the_mock_gpu
import pytest
import torch
from helpers import HAS_TRITON, run_python
from mock_gpu import driver

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton, which exists only for Linux")


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    file = tmp_path_factory.mktemp("mock") / "results.pt"
    run_python(on_the_mock_gpu.__file__, file)
    return torch.load(file)


@pytest.mark.parametrize("case", on_the_mock_gpu.CASES)
def test_it_computes_what_the_cpu_kernel_does(ran, case):
    """The two compilers fuse other multiplies with adds. Once in a while, that tips a rounding to 16 bits."""
    compiled, expected = ran["results"][case], on_the_mock_gpu.trained(*on_the_mock_gpu.CASES[case])
    torch.testing.assert_close(compiled["norm"], expected["norm"], rtol=1e-14, atol=0)
    exact = {"rtol": 1e-13, "atol": 1e-14} if case == "float64" else {}
    torch.testing.assert_close(compiled["values"], expected["values"], **exact)
    narrow = [x != y for x, y in zip(compiled["values"], expected["values"]) if x.itemsize == 2]
    assert sum(x.sum() for x in narrow) <= sum(x.numel() for x in narrow) / 10_000


def test_the_driver_gets_each_launch_as_it_was_asked_for(ran):
    assert {name for name, *_ in ran["launches"]} == {"norm", "clocks", "update"}
    for launch, (*settings, words) in zip(ran["launches"], ran["requests"], strict=True):
        # Triton adds the addresses of scratch memory, which these programs do not have.
        assert launch == (*settings, words + [0] * (len(launch[-1]) - len(words)))


@pytest.mark.parametrize(
    ("body", "error", "cause"),
    [
        ("add.s64 %rd1, %rd1, 4; ld.global.v2.b32 {%r1, %r2}, [%rd1];", RuntimeError, "misaligned"),
        ("setp.eq.u32 %p1, %tid.x, 3; @%p1 ret; bar.sync 0;", RuntimeError, "not every thread"),
        ("sqrt.approx.f32 %r1, %r2;", NotImplementedError, "sqrt.approx"),
    ],
)
def test_the_mock_refuses_what_it_should(tmp_path, body, error, cause):
    text = f".entry k(.param .u64 k_param_0) {{ ld.param.b64 %rd1, [k_param_0]; {body} ret; }}"
    memory = torch.zeros(8)
    with pytest.raises(error, match=cause):
        driver.Device(tmp_path).run(text, 1, 32, [memory.data_ptr()])
