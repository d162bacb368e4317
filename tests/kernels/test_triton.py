"""What the shared oracles cannot show of the Triton kernel. They reach it through the `path` fixture."""

import json
import math
import sys

import pytest
import torch
from helpers import (
    RECORDINGS,
    assert_agree,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    reference,
    run_code,
    train,
)

import adamite

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

COMPILE = """
import json, re, torch, triton
from triton.backends.compiler import GPUTarget
from adamite.kernels.triton import program
from adamite.maths.storage import Formats

f64, f32, f16, bf16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
MOMENTS, ALL_MOMENTS = ("exp_avg", "exp_avg_sq"), ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

def kind(param, grad, moments, keys=MOMENTS, stochastic=(), **others):
    return Formats(param, grad, (*((key, moments) for key in keys), *others.items()), stochastic)

KINDS = [
    kind(f32, f32, f32),
    kind(f64, f64, f64),
    kind(f32, f32, f32, ALL_MOMENTS),
    kind(bf16, bf16, bf16),
    kind(f16, f16, f32),
    kind(bf16, f32, f32, master_remainder=torch.int16),
    kind(f16, f16, f32, master_copy=f32),
    kind(bf16, bf16, bf16, stochastic=("param", *MOMENTS)),
    kind(f32, f32, bf16, ALL_MOMENTS, stochastic=ALL_MOMENTS),
]
signature = {"words": "*i64", "coefficients": "*fp64", "late_scale": "*fp64"}
signature |= dict.fromkeys(["has_late_scale", "count"], "i32")
found = []
for formats in KINDS:
    constants = program.constants(formats)
    types = signature | dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(program.update, types, constants)
    ptx = triton.compile(source, GPUTarget("cuda", CAPABILITY, 32), program.COMPILER_OPTIONS).asm["ptx"]
    written = sum(dtype.itemsize for dtype in formats.stored.values())
    per_thread = program.BLOCK // (32 * program.COMPILER_OPTIONS["num_warps"])
    wide = [len(re.findall(rf"{kind}\\.global\\.(v4\\.[bf]32|v2\\.[bf]64)", ptx)) for kind in ("ld", "st")]
    needed = [size * per_thread // 16 for size in (written + formats.grad.itemsize, written)]
    found.append([str(formats), wide, needed, re.findall(r"(?:sqrt|div)\\.(?:approx|full)", ptx)])
print(json.dumps(found))
"""


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kind_of_variant_compiles_to_128_bit_accesses(capability, tmp_path):
    code = COMPILE.replace("CAPABILITY", str(capability))
    for formats, wide, needed, approximate in json.loads(
        run_code(code, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    ):
        assert wide == needed, formats
        assert not approximate, formats


WITHOUT_A_DEVICE = """
from unittest.mock import Mock
import torch, triton
from triton.backends.compiler import GPUTarget
from adamite.kernels.triton import program
from adamite.maths.storage import Formats

driver = Mock(**{"get_current_target.return_value": GPUTarget("cuda", 90, 32)})
driver.utils.get_device_properties.return_value = {"max_shared_mem": 1 << 16}
driver.utils.load_binary.return_value = 1, 1, 32, 0, 1024
triton.runtime.driver.set_active(driver)
triton.knobs.compilation.listener = lambda **details: print("compiled")

for dtype in (torch.float32, torch.bfloat16):
    formats = Formats(dtype, dtype, (("exp_avg", dtype), ("exp_avg_sq", dtype)), ())
    program.warm_up(formats)
    print("ready")
    words, table = torch.zeros(9, dtype=torch.int64), torch.zeros(9, dtype=torch.float64)[1:]
    program.update[(3,)](words, table, table, 0, 5, **program.constants(formats), **program.COMPILER_OPTIONS)
print(driver.launcher_cls.return_value.call_count)
"""


def test_warming_up_compiles_what_a_launch_then_uses(tmp_path):
    """The interpreter never takes this route, so Triton is given a stand-in for its driver."""
    printed = run_code(WITHOUT_A_DEVICE, TRITON_INTERPRET=0, TRITON_CACHE_DIR=tmp_path)
    assert printed.split() == ["compiled", "ready", "compiled", "ready", "2"]


def bits(tensor):
    """With one pattern for every NaN: processors differ in which they produce."""
    canonical = torch.where(tensor.isnan(), math.nan, tensor) if tensor.is_floating_point() else tensor
    return canonical.reshape(-1).view(torch.uint8)


@pytest.mark.skipif(DEVICE == "cuda", reason="recorded in the interpreter, which fuses no multiply-adds")
@pytest.mark.parametrize(
    "case",
    torch.load(RECORDINGS / "triton" / "0.1.0.pt", weights_only=True),
    ids=lambda case: f"{case['class']}-{case['dtype']}-{case['options']}",
)
def test_gives_the_bits_of_the_kernel_that_ran_on_an_h100(case):
    generator = torch.Generator().manual_seed(1)

    def values(size, dtype):
        return (torch.randint(-(2**15), 2**15, (size,), generator=generator) / 2**14).to(dtype)

    params = [torch.nn.Parameter(values(len(param), case["dtype"])) for param in case["params"]]
    params[0].data[:3] = torch.tensor([0.0, -0.0, math.inf])
    optimizer = getattr(adamite, case["class"])(params, lr=0.01, backend="triton", **case["options"])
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


def test_one_launch_for_each_combination_of_dtypes(monkeypatch):
    from adamite.kernels.triton import launch

    params = parameters(device=DEVICE) + parameters(dtype=torch.bfloat16, device=DEVICE)
    optimizer = adamite.NAdam(params, backend="triton")
    give_gradients(params[::2], 0)
    optimizer.step()  # The step counts are now uneven.

    uploads, upload = [], launch.upload
    monkeypatch.setattr(
        launch, "upload", lambda *arguments: uploads.append(upload(*arguments)) or uploads[-1]
    )
    train(optimizer, 2)
    assert len(uploads) == 4
    assert len({table.data_ptr() for table in uploads}) == 4


def test_aligned_and_misaligned_blocks_of_many_tensors():
    sizes = [2048, 0, 4097, 3, 2048, 5000, 1, 0, 2047]
    params = [
        torch.nn.Parameter(x) for x in parameters([(sum(sizes),)], device=DEVICE)[0].detach().split(sizes)
    ]
    theirs = train(reference("RAdam", params), 2)
    ours = train(adamite.RAdam(params, backend="triton"), 2)
    assert paths_taken(ours) == {"triton"}
    assert_agree(ours, theirs)


def test_the_backend_is_refused_on_a_cpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(
        RuntimeError, match="backend='triton' cannot be used: the Triton kernel needs a CUDA device"
    ):
        train(adamite.Adam(parameters(), backend="triton"), 1)


@pytest.mark.cuda
def test_the_host_can_run_many_steps_ahead_on_a_side_stream():
    params = parameters([(100_000,), (7,)], device="cuda")
    theirs = reference("NAdam", params)
    ours = train(adamite.NAdam(params, backend="triton"), 1)
    queued = []
    for step in range(1, 30):
        give_gradients(params, step)
        queued.append([param.grad for param in params])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1_000_000_000)
        for grads in queued:
            for param, grad in zip(params, grads):
                param.grad = grad
            ours.step()
    torch.cuda.synchronize()
    assert_agree(ours, train(theirs, 30))


@pytest.mark.cuda
def test_each_tensor_is_updated_on_its_own_device():
    params = [p for index in range(torch.cuda.device_count()) for p in parameters(device=f"cuda:{index}")]
    theirs = train(reference("AdamW", params), 2)
    torch.testing.assert_close(
        params_of(train(adamite.AdamW(params, backend="triton"), 2)), params_of(theirs), check_device=False
    )
