"""What the shared oracles cannot show of the Triton kernel. They reach it through the `path` fixture."""

import math
from functools import partial
from itertools import product

import pytest
import torch
from helpers import (
    HAS_TRITON,
    NEAREST,
    RECORDINGS,
    assert_agree,
    parameters,
    params_of,
    paths_taken,
    reference,
    train,
)
from internals import TENSOR_OPS, rounding, storage, triton_abi

import adamite

pytestmark = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton, which exists only for Linux")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def bits(tensor):
    """With one pattern for every NaN: processors differ in which they produce."""
    canonical = torch.where(tensor.isnan(), math.nan, tensor) if tensor.is_floating_point() else tensor
    return canonical.reshape(-1).view(torch.uint8)


@pytest.fixture
def its_random_bits(monkeypatch):
    """That kernel hashed the step, the parameter's position and the element. Each array had its own nudge."""
    from internals import device_code

    def random_bits(xp, step, element):
        # Only the second parameter has five elements.
        position = (
            0 if xp is TENSOR_OPS else xp.assign("(tl.load(address_row) == 5).to(tl.uint32)", torch.int32)
        )
        return rounding.mix(xp, rounding.mix(xp, rounding.mix(xp, step) + position) + element)

    def store(xp, formats, k, stored, new, bits, store=storage.store):
        values = store(xp, formats, k, stored, new, bits)
        for key, shift in (("param", 16), ("exp_avg", 8)):
            if key in formats.stochastic:
                values[key] = store(xp, formats, k, stored, new, xp.low32(bits << shift))[key]
        return values

    monkeypatch.setattr(rounding, "random_bits", random_bits)
    monkeypatch.setattr(storage, "add_entropy", lambda xp, formats, bits, stored, grad: bits)
    monkeypatch.setattr(storage, "store", store)
    monkeypatch.setattr(device_code, "update_launcher", device_code.update_launcher.__wrapped__)


@pytest.mark.skipif(DEVICE == "cuda", reason="recorded in the interpreter, which fuses no multiply-adds")
@pytest.mark.parametrize(
    "case",
    torch.load(RECORDINGS / "triton" / "0.1.0.pt", weights_only=True),
    ids=lambda case: f"{case['class']}-{case['dtype']}-{case['options']}",
)
def test_gives_the_bits_of_the_kernel_that_ran_on_an_h100(case, its_random_bits):
    generator = torch.Generator().manual_seed(1)

    def values(size, dtype):
        return (torch.randint(-(2**15), 2**15, (size,), generator=generator) / 2**14).to(dtype)

    params = [torch.nn.Parameter(values(len(param), case["dtype"])) for param in case["params"]]
    params[0].data[:3] = torch.tensor([0.0, -0.0, math.inf])
    optimizer = getattr(adamite, case["class"])(
        params, lr=0.01, backend="triton", **NEAREST | case["options"]
    )
    for _ in range(3):
        for param in params:
            param.grad_dtype = case["grad_dtype"]
            param.grad = values(len(param), case["grad_dtype"])
        params[0].grad[3] = 0
        if "max_grad_norm" not in case["options"]:
            params[0].grad[4:6] = torch.tensor([math.nan, math.inf])
        optimizer.step()

    assert paths_taken(optimizer) == {"triton"}
    for param, expected, state in zip(params, case["params"], case["state"].values()):
        assert bits(param.detach()).equal(bits(expected))
        assert [key for key, x in state.items() if not bits(optimizer.state[param][key]).equal(bits(x))] == []


def test_aligned_and_misaligned_blocks_of_many_tensors():
    sizes = [2048, 0, 4097, 3, 2048, 5000, 1, 0, 2047]
    params = [
        torch.nn.Parameter(x) for x in parameters([(sum(sizes),)], device=DEVICE)[0].detach().split(sizes)
    ]
    theirs = train(reference("RAdam", params), 2)
    ours = train(adamite.RAdam(params, backend="triton"), 2)
    assert paths_taken(ours) == {"triton"}
    assert_agree(ours, theirs)


@pytest.mark.parametrize("programs", [1, 2, triton_abi.MOST_NORM_INSTANCES])
def test_the_norm_covers_every_block_of_every_dtype(gpu, monkeypatch, programs):
    monkeypatch.setattr(triton_abi, "MOST_NORM_INSTANCES", programs)
    params = [
        *parameters([(3100,), (0,), (5,)], device=gpu.device),
        *parameters([(1025,)], torch.bfloat16, gpu.device),
        *parameters([(0,)], torch.float64, gpu.device),
    ]
    optimizer = train(adamite.Adam(params, max_grad_norm=1.0), 1)
    expected = torch.cat([param.grad.double() for param in params]).norm()
    torch.testing.assert_close(optimizer.grad_norm, expected, rtol=1e-14, atol=0)


@pytest.mark.parametrize("as_tensors", [False, True])
def test_the_clock_program_gives_the_hosts_coefficients(gpu, algorithm, as_tensors):
    """In float64, where any error in a coefficient shows in the weights. A schedule may leave β₁ below 0."""
    cases = list(product([(0.9, 0.999), (0.0, 0.9999), (0.5, 0.0), (-0.25, 0.9)], [0, 5, 1000, 10**7]))

    def run(device, convert, **arguments):
        groups = [{"params": parameters([(4,)], torch.float64, device)} for _ in cases]
        optimizer = train(getattr(adamite, algorithm)(groups, weight_decay=0.25, **arguments), 1)
        for number, (group, (betas, step)) in enumerate(zip(groups, cases)):
            group.update(lr=convert(0.5), betas=tuple(map(convert, betas)), maximize=number % 3 == 0)
            group.update(decoupled_weight_decay=number % 5 < 2 or algorithm == "AdamW")
            optimizer.state[group["params"][0]]["step"].fill_(step)
        return train(optimizer, 1, 1)

    convert = partial(torch.tensor, dtype=torch.float64, device=gpu.device) if as_tensors else float
    ours = run(gpu.device, convert, fused=True)
    assert paths_taken(ours) == {"triton"}
    assert_agree(ours, run("cpu", float, foreach=False), rtol=1e-10, atol=1e-12)


def test_more_parameters_than_one_clock_program_takes(gpu):
    params = parameters([(0,)] * 2 * triton_abi.CLOCKS_PER_INSTANCE + [(3,)], device=gpu.device)
    theirs = train(reference("NAdam", params), 2)
    assert_agree(train(adamite.NAdam(params, capturable=True), 2), theirs)


def test_the_backend_is_refused_on_a_cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(
        RuntimeError, match="backend='triton' cannot be used: the Triton kernel needs a CUDA device"
    ):
        train(adamite.Adam(parameters(), backend="triton"), 1)


@pytest.mark.cuda
def test_each_tensor_is_updated_on_its_own_device():
    params = [p for index in range(torch.cuda.device_count()) for p in parameters(device=f"cuda:{index}")]
    theirs = train(reference("AdamW", params), 2)
    torch.testing.assert_close(
        params_of(train(adamite.AdamW(params, backend="triton"), 2)), params_of(theirs), check_device=False
    )
