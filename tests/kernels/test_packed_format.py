"""The 16 bits that hold both moments: what each code means, and how values are rounded to codes."""

import itertools
import math

import numpy as np
import pytest
import torch
from helpers import FUSED, RECORDINGS, Path, assert_identical
from internals import TENSOR_OPS, packing, rounding, storage
from internals import packed as packed_ops

import adamite

CODES = torch.arange(1 << 16).to(torch.int16)
SMALLEST_V, LARGEST_V = 1.125 * 2.0**-97, 1.75 * 2.0**30
INFINITY, NAN = 0x7FE0, 0x7FFF


def meaning(code):
    """As the manual describes it, with no bit tricks."""
    sign, v_code, m_code = code >> 15, code >> 5 & 1023, code & 31
    if v_code == 1023:
        return (math.nan, math.nan) if m_code else (0.0, math.inf)
    exponent = v_code // 8 - 97
    units = (1 + m_code % 4 / 4) * 2.0 ** (m_code // 4 - 3) - 1 / 8
    v = (1 + v_code % 8 / 8) * 2.0**exponent if v_code else 0.0
    return (-1) ** sign * units * 2.0 ** (exponent // 2), v


def unpack(packed):
    return packing.unpack(TENSOR_OPS, packed)


def pack(m, v, bits=packing.TO_NEAREST):
    m, v, bits = torch.broadcast_tensors(torch.as_tensor(m), torch.as_tensor(v), torch.as_tensor(bits))
    return packing.pack(TENSOR_OPS, m.contiguous(), v.contiguous(), bits)


def some_bits(count):
    return rounding.random_bits(TENSOR_OPS, 1, torch.arange(count))


def stepped(path, packed, grad, dtype=torch.float32, **settings):
    """The weights, from zero, and the moments after one step from these codes."""
    param = torch.nn.Parameter(torch.zeros(packed.shape, dtype=dtype, device=path.device))
    optimizer = path.optimizer("Adam", [param], state_dtype="packed", **settings)
    optimizer.state[param] = {"step": torch.tensor(1e6), "packed_moments": packed.to(path.device, copy=True)}
    param.grad = grad.to(path.device, dtype).expand_as(param).contiguous()
    optimizer.step()
    return param.detach().cpu(), optimizer.state[param]["packed_moments"].cpu()


def test_every_code_means_what_the_manual_says():
    assert_identical(torch.stack(unpack(CODES), 1), torch.tensor([meaning(code) for code in range(1 << 16)]))


def test_every_code_means_what_was_recorded():
    recorded = np.load(RECORDINGS / "packed" / "codes.npz")
    assert_identical(unpack(CODES), (torch.tensor(recorded["m"]), torch.tensor(recorded["v"])))


def test_the_range_and_the_spacing_of_packed_codes():
    m, v = packing.unpack(TENSOR_OPS, torch.arange(2**15, dtype=torch.int16))
    zero, *sizes = v[v.isfinite()].unique().tolist()
    steps = [after / before - 1 for before, after in itertools.pairwise(sizes)]
    assert (zero, f"{sizes[0]:.1e}", f"{sizes[-1]:.1e}") == (0, "7.1e-30", "1.9e+09")
    assert (round(min(steps), 2), max(steps)) == (0.07, 0.125)

    # The unit is 2 here, as √v is a little under 4.
    units = (m[v == 15] / 2).tolist()
    far = [after / before - 1 for before, after in itertools.pairwise(units) if before > 3]
    assert (units[:2], round(units[-1], 1)) == ([0, 1 / 32], 27.9)
    assert (min(far), max(far)) == pytest.approx((0.14, 0.25), abs=0.01)


@pytest.mark.parametrize("bits", [0, packing.TO_NEAREST, 0xFFFFFFFF, some_bits(1 << 16)], ids=range(4))
def test_a_value_that_has_a_code_is_never_rounded(bits):
    m, v = unpack(CODES)
    expected = torch.where(v.isnan(), NAN, torch.where(v.isinf(), INFINITY, CODES)).to(torch.int16)
    assert_identical(pack(m, v, bits), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_path_reads_and_writes_every_code(path, dtype):
    """With β₁ = β₂ = ½ and no gradient, the arithmetic is exact. So the codes must be the same to the bit."""
    weights, packed = stepped(path, CODES, torch.zeros(()), dtype, lr=1.0, betas=(0.5, 0.5), eps=2.0**-60)
    m, v = (x / 2 for x in unpack(CODES))
    bits = rounding.random_bits(TENSOR_OPS, 10**6 + 1, torch.arange(1 << 16))
    formats = storage.Formats(dtype, dtype, (), stochastic=("packed_moments",))
    bits = storage.add_entropy(TENSOR_OPS, formats, bits, {"packed_moments": CODES}, torch.zeros(()))
    assert_identical(unpack(packed), unpack(pack(m, v, bits)))
    torch.testing.assert_close(weights, (-m / (v.sqrt() + 2.0**-60)).to(dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("odd_one", ["infinite", "nan", "full", "huge gradient", "nan gradient"])
def test_one_element_beyond_the_range_is_noticed_in_any_lane(dtype, odd_one):
    """The CPU loop tests a whole vector at once. As every 65th element, the odd one visits each lane."""
    usual, full = (pack(torch.tensor(0.5), torch.tensor(v), packing.TO_NEAREST) for v in (1.0, 2.0**30))
    codes, grad = usual.repeat(65 * 64), torch.ones(65 * 64)
    codes[::65] = {"infinite": INFINITY, "nan": NAN, "full": full}.get(odd_one, usual)
    grad[::65] = {"full": 1e5, "huge gradient": 1e12, "nan gradient": torch.nan}.get(odd_one, 1.0)
    tensor_ops = Path("single", {"foreach": False})
    (weights, packed), (their_weights, their_packed) = (
        stepped(path, codes, grad, dtype, lr=1.0, betas=(0.75, 1 - 2.0**-10)) for path in (FUSED, tensor_ops)
    )
    assert_identical(unpack(packed), unpack(their_packed))
    torch.testing.assert_close(weights, their_weights, equal_nan=True)


def test_a_neighbour_beyond_the_range_changes_no_bit_of_an_element():
    generator = torch.Generator().manual_seed(0)
    m, root, grad = torch.randn(3, 4096, generator=generator)
    codes, others = pack(m, m**2 + root**2), torch.arange(4096) % 16 != 0
    usual, beside_nan = (stepped(FUSED, x, grad) for x in (codes, codes.where(others, NAN)))
    assert_identical([x[others] for x in beside_nan], [x[others] for x in usual])


@pytest.mark.parametrize("v", [3e-27, 1.03, 1.93, 3.99, 7e8])
@pytest.mark.parametrize("ratio", [0.0, 0.003, -0.13, 0.97, -7.2])
def test_both_roundings_are_unbiased(ratio, v):
    count, m = 1 << 18, ratio * v**0.5
    for value, rounded in zip((m, v), unpack(pack(m, v, some_bits(count)))):
        rounded = rounded.double()
        assert abs(rounded.mean() - value) <= 4 * rounded.std() / count**0.5


def test_rounding_to_nearest_finds_the_nearest_code():
    v = 2.0 ** (torch.rand(300) * 120 - 92)
    m = v.sqrt() * torch.randn(300)
    packed = pack(m, v).int()
    every_m, every_v = (x.view(2, 1024, 32) for x in unpack(CODES))
    v_code = packed >> 5 & 1023
    assert_identical(v_code.long(), (every_v[0, :-1, 0] - v[:, None]).abs().argmin(1))
    assert_identical((packed & 31).long(), (every_m[0, v_code] - m.abs()[:, None]).abs().argmin(1))


@pytest.mark.parametrize("bits", [0, 0xFFFFFFFF])
def test_what_is_not_finite_does_not_come_back_finite(bits):
    payloads = torch.tensor([0x7F800001, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    odd = torch.cat([torch.tensor([math.inf, -math.inf, math.nan]), payloads])
    others = torch.cat([torch.tensor([0.0, 1e-40, 1.0, 3e38]), odd])[:, None]
    assert not unpack(pack(odd, others, bits))[0].isfinite().any()
    assert not unpack(pack(others, odd, bits))[1].isfinite().any()
    assert unpack(pack(1.0, math.inf, bits))[1] == math.inf


@pytest.mark.parametrize("bits", [0, 0xFFFFFFFF])
def test_a_value_beyond_the_range_saturates_and_asks_for_no_larger_step(bits):
    v = 2.0 ** torch.linspace(31, 127.9, 997)[:, None]
    m = v.sqrt() * torch.tensor([0.15, -0.3, 1.0, 7.0, -1e4])
    new_m, new_v = unpack(pack(m, v, bits))
    assert (new_v == LARGEST_V).all()
    assert (new_m.abs() / new_v.sqrt() <= m.abs() / v.sqrt()).all()
    assert (new_m * m >= 0).all()

    assert unpack(pack(0.0, torch.tensor([1e-45, 1e-31]), bits))[1].tolist() == [SMALLEST_V] * 2
    assert unpack(pack(torch.tensor([3e38, -30.0]), 1.0, bits))[0].tolist() == [27.875, -27.875]


def test_a_step_keeps_what_is_not_finite(path):
    grad = torch.tensor([math.nan, math.inf, -math.inf, 1e30, 1.0]).repeat(8)
    _, packed = stepped(path, pack(torch.zeros(40), 1.0), grad)
    _, packed = stepped(path, packed, torch.ones(()))
    m, v = unpack(packed)
    assert m.isfinite().tolist() == [False, False, False, True, True] * 8
    assert v.isfinite().tolist() == [False, False, False, False, True] * 8


@pytest.mark.parametrize("size", [1e5, 1e12])
def test_gradients_beyond_the_range_move_a_weight_no_further_than_in_float32(path, size):
    def distance(**options):
        param = torch.nn.Parameter(torch.zeros(512, device=path.device))
        optimizer = path.optimizer("Adam", [param], lr=1.0, betas=(0.9, 0.95), **options)
        for _ in range(20):
            param.grad = torch.full_like(param, size)
            optimizer.step()
        return -param.mean().item()

    assert 0 < distance(state_dtype="packed") <= distance()


@pytest.mark.parametrize("maximize", [False, True])
def test_a_huge_gradient_on_a_saturated_moment_makes_the_step_of_an_ordinary_one(path, maximize):
    grad = torch.tensor([1e12, -1e12]).repeat(20)
    weights, _ = stepped(path, pack(torch.zeros(40), 1e24), grad, lr=1.0, maximize=maximize)
    # In float32 the gradient would be as large as √v, and the step 1 − β₁.
    torch.testing.assert_close(weights, grad.sign() * (0.1 if maximize else -0.1))


def test_a_step_saturates_the_first_moment_and_leaves_the_second_right(path):
    _, packed = stepped(path, pack(torch.full((40,), -24.0), 1.0), torch.zeros(()), betas=(0.999, 1 / 256))
    assert_identical(unpack(packed), (torch.full((40,), -27.875 / 16), torch.full((40,), 1 / 256)))


def test_the_second_moment_decays_at_a_rate_far_below_one_code():
    param = torch.nn.Parameter(torch.zeros(4096))
    optimizer = adamite.Adam([param], betas=(0.9, 0.9999), state_dtype="packed")
    optimizer.state[param] = {"step": torch.tensor(1.0), "packed_moments": pack(torch.ones(4096), 1.0)}
    param.grad = torch.zeros_like(param)
    for _ in range(2000):
        optimizer.step()
    m, v = unpack(optimizer.state[param]["packed_moments"])
    assert v.mean().item() == pytest.approx(0.9999**2000, rel=0.01)
    assert not m.any()


@pytest.mark.parametrize("is_on_a_cpu", [True, False])
@pytest.mark.parametrize("largest", [0x7FFFFFFF, 0x4E000000])
def test_the_tensor_op_paths_pack_any_floats_as_the_pure_function_does(monkeypatch, is_on_a_cpu, largest):
    if not is_on_a_cpu:
        monkeypatch.setattr(packed_ops, "_may_exceed", lambda x, limit: True)
    m, v = torch.randint(largest, (2, 1 << 16), dtype=torch.int32).view(torch.float32)
    m[::2], v[::5], m[::7] = -m[::2], 0, 0
    m[1::3] = v[1::3].sqrt() * torch.randn(len(v[1::3]))
    if largest == 0x7FFFFFFF:
        v[::11], v[::13], m[::17], v[::19] = math.inf, -v[::13], math.inf, -0.0
    bits = some_bits(1 << 16)
    assert_identical(packed_ops.pack(m.clone(), v, bits.int()).short(), pack(m, v, bits))
