"""What sets other accelerators apart, with CPU and meta tensors in their place."""

import math
import warnings
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    NEAREST,
    ROWS,
    assert_agree,
    assert_unchanged,
    give_gradients,
    parameters,
    paths_taken,
    reference,
    row_gradient,
    run_code,
    snapshot,
    train,
)
from internals import SkipWatch, _torch, coefficients, norms, shards, torch_fused
from torch._dynamo.testing import CompileCounter
from torch._dynamo.variables.optimizer import OptimizerVariable

import adamite


def test_addresses_with_the_top_bit_set():
    """As on Intel's GPUs. The paths that those take compare addresses, and never follow one."""
    code = """
        import torch

        for kind in (torch.Tensor, torch.UntypedStorage):
            kind.data_ptr = lambda self, real=kind.data_ptr: real(self) | 0xFFFF << 48

        import adamite
        from internals import torch_fused
        from helpers import assert_agree, parameters, paths_taken, reference, train

        torch_fused.serves = lambda device: True
        for count in (3, 40):
            for arguments in ({"foreach": True}, {"foreach": False}, {"fused": True}):
                params = parameters([(5,)] * count)
                theirs, ours = reference("AdamW", params), adamite.AdamW(params, **arguments)
                assert_agree(train(ours, 3), train(theirs, 3))
                params[1].data = params[0].data
                print(sorted(paths_taken(train(ours, 1))))

        params = parameters()
        optimizer = adamite.AdamW(params, foreach=True)
        adamite.step_in_backward(optimizer)
        params[0].sum().backward()
        print(len(optimizer.state))
    """
    paths = ["['foreach', 'single-tensor']", "['single-tensor']", "['single-tensor', 'torch fused']"]
    assert run_code(code).splitlines() == [*paths, *paths, "1"]


@pytest.fixture
def old_mps(monkeypatch):
    """Before torch 2.13, the fused operator there accepts `found_inf` and `grad_scale` and ignores them."""
    real, heeds = _torch.fused_adam, torch_fused.heeds_scaler_arguments

    def careless(decoupled):
        return lambda *tensors, found_inf=None, grad_scale=None, **rest: real(decoupled)(*tensors, **rest)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "__version__", type(torch.__version__)("2.12.1"))
        is_heeded = heeds("mps")
    monkeypatch.setattr(_torch, "fused_adam", careless)
    monkeypatch.setattr(torch_fused, "serves", lambda device: True)
    monkeypatch.setattr(torch_fused, "heeds_scaler_arguments", lambda device: is_heeded)


@pytest.mark.parametrize("capturable", [False, True])
def test_old_mps_skips(old_mps, capturable):
    optimizer = train(adamite.AdamW(parameters(), fused=True, capturable=capturable, skip_nonfinite=True), 1)
    before = snapshot(optimizer)
    assert_unchanged(train(optimizer, 1, scale=math.nan), before)
    assert (optimizer.skipped_steps, paths_taken(optimizer)) == (1, {"torch fused"})


def test_old_mps_clips_bfloat16(old_mps):
    settings = {"fused": True, "max_grad_norm": 0.5, **NEAREST}
    optimizer = train(adamite.AdamW(parameters(dtype=torch.bfloat16), **settings), 1)
    moments = torch.cat([state["exp_avg"].flatten() for state in optimizer.state.values()])
    assert moments.float().norm().item() == pytest.approx(0.1 * 0.5, rel=0.01)
    assert paths_taken(optimizer) == {"torch fused"}


def on_meta(algorithm, **arguments):
    return train(getattr(adamite, algorithm)(parameters(device="meta"), **arguments), 2)


def test_fused_true_takes_torchs_operator_on_every_device_in_torchs_list(monkeypatch):
    """Meta tensors stand for those of HPU, MTIA or an NPU, which have no addresses either."""
    assert all(map(torch_fused.serves, ["cuda", "mps", "xpu", "hpu", "mtia", "privateuseone"]))
    with pytest.raises(RuntimeError, match=r"torch has no fused Adam .* on meta"):
        on_meta("AdamW", fused=True)

    monkeypatch.setattr(_torch, "fused_devices", lambda: ["meta"])
    assert paths_taken(on_meta("AdamW", fused=True)) == {"torch fused"}
    with pytest.raises(RuntimeError, match=r"torch has no fused NAdam .* needs a CUDA device"):
        on_meta("NAdam", fused=True)


@pytest.mark.parametrize(("listed", "path"), [([], "single-tensor"), (["meta"], "foreach")])
def test_without_triton_the_default_is_torchs_choice(monkeypatch, listed, path):
    monkeypatch.setattr(_torch, "foreach_devices", lambda: listed)
    assert paths_taken(on_meta("NAdam")) == {path}


@pytest.fixture
def without_triton(monkeypatch):
    """Meta tensors stand for those of a device that has torch's fused operator."""
    monkeypatch.setattr(_torch, "fused_devices", lambda: ["meta"])


@pytest.mark.parametrize(
    ("kind", "dtype", "options"),
    [
        ("NAdam", torch.float32, {}),
        ("RAdam", torch.float32, {}),
        ("AdamW", torch.complex64, {}),
        ("AdamW", torch.bfloat16, {"master_weights": True}),
        ("AdamW", torch.float32, {"state_dtype": torch.bfloat16}),
        ("AdamW", torch.float32, {"state_dtype": "packed"}),
        ("AdamW", torch.bfloat16, {"state_dtype": torch.float32, **NEAREST}),
        ("AdamW", torch.float16, NEAREST),
    ],
    ids=str,
)
def test_what_torchs_fused_operator_cannot_do_is_an_error(without_triton, kind, dtype, options):
    optimizer = getattr(adamite, kind)(parameters([(9,)], dtype, "meta"), fused=True, **options)
    with pytest.raises(RuntimeError, match=f"torch has no fused {kind.removesuffix('W')}"):
        train(optimizer, 1)


def test_tensor_betas_take_foreach_ops_in_its_place(monkeypatch):
    monkeypatch.setattr(torch_fused, "serves", lambda device: True)
    ours = adamite.AdamW(parameters(), betas=(torch.tensor(0.5), torch.tensor(0.75)), fused=True)
    assert_agree(train(ours, 2), train(reference("AdamW", parameters(), betas=(0.5, 0.75)), 2))
    assert paths_taken(ours) == {"foreach"}


def test_to_clip_it_gets_copies_of_the_gradients_a_bucket_at_a_time(monkeypatch):
    operator, params = Mock(wraps=_torch.fused_adam(True)), parameters([(2**19,)] * 4)
    monkeypatch.setattr(torch_fused, "serves", lambda device: True)
    monkeypatch.setattr(_torch, "fused_adam", lambda decoupled: operator)
    train(adamite.AdamW(params, fused=True, max_grad_norm=1.0), 1)
    buckets = [call.args[1] for call in operator.call_args_list]
    assert len(buckets) > 1 and sum(x.numel() for bucket in buckets for x in bucket) == 2**21
    assert not {x.data_ptr() for bucket in buckets for x in bucket} & {p.grad.data_ptr() for p in params}


def test_a_capture_on_another_accelerator_needs_capturable(monkeypatch):
    optimizer = train(adamite.AdamW(parameters()), 1)
    before = snapshot(optimizer)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch.xpu, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.xpu, "is_current_stream_capturing", lambda: True, raising=False)
    with pytest.raises(RuntimeError, match="capturable"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize(("has_fp64", "widest"), [(True, torch.float64), (False, torch.float32)])
def test_some_intel_gpus_lack_float64(monkeypatch, has_fp64, widest):
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda _: SimpleNamespace(has_fp64=has_fp64))
    assert coefficients.widest_float(torch.device("xpu")) == widest


@pytest.mark.parametrize("arguments", [{"foreach": True}, {"foreach": True, "capturable": True}], ids=str)
def test_a_device_without_float64_is_asked_for_none(monkeypatch, algorithm, arguments):
    def build():
        return getattr(adamite, algorithm)(parameters(), max_grad_norm=0.5, skip_nonfinite=True, **arguments)

    class NoFloat64(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            assert getattr(result, "dtype", None) != torch.float64, func
            return result

    expected, optimizer = train(build(), 2), build()
    monkeypatch.setattr(coefficients, "_lacks_float64", lambda device: True)
    for step in range(2):
        give_gradients(optimizer.param_groups[0]["params"], step)
        with NoFloat64():
            optimizer.step()
    assert_agree(optimizer, expected)


@pytest.mark.parametrize(
    ("norm", "skips_a_step", "expected"), [(math.nan, 1, 2), (math.nan, 0.05, 0), (1, 1, 0)]
)
def test_the_warning_about_skips_reads_only_what_has_arrived(monkeypatch, norm, skips_a_step, expected):
    stream, watch = Mock(), SkipWatch()
    batch = Mock(grads=[torch.ones(2), torch.tensor([1.0, norm])], positions=[4, 7])
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)

    def warnings_in(steps, has_arrived):
        stream.record_event().query.return_value = has_arrived
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for step in steps:
                watch.see(torch.tensor(norm), torch.tensor(int(step * skips_a_step)), batch, False, ())
        assert all(str(warning.message).endswith("for parameter 7") for warning in caught)
        return len(caught)

    assert warnings_in(range(150), has_arrived=False) == 0
    assert warnings_in(range(150, 250), has_arrived=True) == expected


def test_the_count_of_skips_is_on_the_device_before_a_step_is_traced_or_captured():
    def build():
        return adamite.AdamW(parameters([(3,)], device="meta"), capturable=True, skip_nonfinite=True)

    loaded = build()
    loaded.load_state_dict(train(adamite.AdamW(parameters([(3,)])), 1).state_dict())
    assert loaded.skipped_steps.is_meta

    torch.compiler.reset()
    traced, counter = build(), CompileCounter()
    step = torch.compile(traced.step, fullgraph=True, backend=counter)
    for number in range(2):
        give_gradients(traced.param_groups[0]["params"], number)
        step()
    assert counter.frame_count == 1


def test_a_compiled_sparse_step_is_not_made_capturable(monkeypatch):
    """Dynamo sets that flag in the real groups, if their parameters are on a GPU."""
    (param,) = parameters([(ROWS, 3)])
    optimizer = adamite.Adam([param], sparse="lazy")
    param.grad = row_gradient(param, [0, 3, 7, 3, 0])
    real = OptimizerVariable._set_capturable

    def as_on_a_gpu(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.Parameter, "is_cuda", True)
            real(*arguments)

    monkeypatch.setattr(OptimizerVariable, "_set_capturable", as_on_a_gpu)
    torch.compiler.reset()
    torch.compile(optimizer.step, backend="eager")()
    assert optimizer.state[param]["step"] == 1 and not optimizer.param_groups[0]["capturable"]


def test_the_norm_of_offloaded_shards_is_gathered_on_the_meshs_device(monkeypatch):
    """With `CPUOffloadPolicy` the shards are on the CPU, for which an NCCL-only group has no backend."""
    mesh, norm, devices = Mock(device_type="meta", size=lambda dim: 2), torch.tensor(3.0).double(), []

    def all_gather(gathered, own, group):
        devices.extend(x.device.type for x in (own, *gathered))
        gathered[:] = [norm, norm + 1]

    monkeypatch.setattr(torch.distributed, "all_gather", all_gather)
    assert shards.across(((mesh, 0),), norm, norms.combined) == 5 and devices == ["meta"] * 3
