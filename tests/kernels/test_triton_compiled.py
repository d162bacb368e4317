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
    ("instruction", "exact", "subnormal"), [("sqrt", torch.sqrt, 0.0), ("rcp", torch.reciprocal, torch.inf)]
)
def test_the_mock_has_the_worst_error_that_ptx_documents(tmp_path, instruction, exact, subnormal):
    text = f""".entry k(.param .u64 k_param_0) {{
        ld.param.b64 %rd1, [k_param_0]; mad.wide.u32 %rd1, %tid.x, 4, %rd1; ld.global.b32 %r1, [%rd1];
        {instruction}.approx.ftz.f32 %r2, %r1; st.global.b32 [%rd1], %r2; ret; }}"""
    special = torch.tensor([0.0, torch.inf, torch.nan])
    x = torch.cat([torch.logspace(-37, 37, 1000), special, torch.tensor([1e-39, 3e38])])
    y = x.clone()
    driver.Device(tmp_path).run(text, 1, len(y), [y.data_ptr()])

    true, further = exact(x[:1000].double()), y[:1000].nextafter(torch.tensor(subnormal))
    # The root may be off by 2⁻²³ of its value, and the reciprocal by a unit in its last place.
    allowed = 2.0**-23 * (true if instruction == "sqrt" else true.log2().floor().exp2())
    assert ((y[:1000] - true).abs() <= allowed).all() and ((further - true).abs() > allowed).all()
    torch.testing.assert_close(y[1000:1003], exact(special), rtol=0, atol=0, equal_nan=True)
    assert y[-2] == subnormal and (y[-1] == 0) == (instruction == "rcp")


@pytest.mark.parametrize(
    ("body", "error", "cause"),
    [
        ("add.s64 %rd1, %rd1, 4; ld.global.v2.b32 {%r1, %r2}, [%rd1];", RuntimeError, "misaligned"),
        ("setp.eq.u32 %p1, %tid.x, 3; @%p1 ret; bar.sync 0;", RuntimeError, "not every thread"),
        ("div.approx.f32 %r1, %r2, %r3;", NotImplementedError, "div.approx"),
    ],
)
def test_the_mock_refuses_what_it_should(tmp_path, body, error, cause):
    text = f".entry k(.param .u64 k_param_0) {{ ld.param.b64 %rd1, [k_param_0]; {body} ret; }}"
    memory = torch.zeros(8)
    with pytest.raises(error, match=cause):
        driver.Device(tmp_path).run(text, 1, 32, [memory.data_ptr()])
