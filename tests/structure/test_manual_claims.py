"""What the manual's other tables claim, where no test of the feature itself shows it."""

import copy
import itertools
import json
import math
import sys
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    NEAREST,
    RECORDINGS,
    ROWS,
    assert_agree,
    assert_identical,
    assert_same_bits,
    draw,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    reference,
    row_gradient,
    tied_model,
    train,
    train_rows,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import adamite
from adamite import _torch
from adamite.compat.caffe2 import AdamOptimizer
from adamite.kernels import offload
from adamite.kernels.tensor_ops import torch_fused
from adamite.kernels.triton import uploads
from adamite.maths import packing
from adamite.maths.coefficients import Algorithm, StepSize
from adamite.maths.elementwise import TENSOR_OPS

BF16, F16 = torch.bfloat16, torch.float16
LIBRARIES = torch.optim, adamite


# usage.md


class OutOfMemory(TorchDispatchMode):
    """The op with this number fails."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.left -= func.namespace == "aten"
        if self.left == -1 and func.namespace == "aten":
            raise torch.OutOfMemoryError
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("foreach", [True, False])
@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {}), (BF16, {"master_weights": True, "ema_decay": 0.5})], ids=str
)
def test_running_out_of_memory_at_any_op_loses_no_state_and_a_checkpoint_resumes(foreach, dtype, options):
    start = train(adamite.AdamW(parameters([(3,), (2,)], dtype), foreach=foreach, **options), 2)
    expected = train(copy.deepcopy(start), 1, 2)
    for number in itertools.count():
        optimizer = copy.deepcopy(start)
        give_gradients(params_of(optimizer), 2)
        try:
            with OutOfMemory(number):
                optimizer.step()
            break
        except torch.OutOfMemoryError:
            pass
        for state, sound in zip(optimizer.state.values(), start.state.values(), strict=True):
            assert state.keys() == sound.keys() and state["exp_avg_sq"].all()
        for state in train(optimizer, 1, 3).state.values():
            assert state["step"] in (3, 4) and all(x.isfinite().all() for x in state.values())

        for param, saved in zip(params_of(optimizer), params_of(start)):
            param.detach().copy_(saved)
        optimizer.load_state_dict(start.state_dict())
        assert_same_bits(train(optimizer, 1, 2), expected)
    assert number > 5


# differences.md. Adamite's side of most rows is tested with the feature, so these are mainly torch's.


def test_torch_rounds_bfloat16_more_than_once():
    def share_rounded_once(library, **options):
        (param,) = parameters([(1000,)], BF16)
        exact = reference("AdamW", [param.float()], lr=0.1, weight_decay=0.1)
        train(library.AdamW([param], lr=0.1, weight_decay=0.1, **options), 1)
        params_of(exact)[0].grad = param.grad.float()
        exact.step()
        return (param == params_of(exact)[0].bfloat16()).float().mean()

    assert share_rounded_once(torch.optim) < 0.95 and share_rounded_once(adamite, **NEAREST) > 0.995


def test_torchs_float16_moments_underflow():
    param = torch.ones(2, dtype=F16, requires_grad=True)
    param.grad = torch.tensor([0.0, 1e-4], dtype=F16)
    torch.optim.Adam([param]).step()
    assert param[0].isnan() and param[1].abs() > 100


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_complex32_has_complex64_moments():
    (param,) = parameters([(5,)], torch.complex32)
    state = train(adamite.Adam([param]), 1).state[param]
    assert state["exp_avg"].dtype == state["exp_avg_sq"].dtype == torch.complex64
    torch.testing.assert_close(state["exp_avg"], 0.1 * param.grad.to(torch.complex64))


@pytest.fixture
def torch_captures_on_a_cpu(monkeypatch):
    for kind in (torch.optim.Adam, torch.optim.RAdam):
        module = sys.modules[kind.__module__]
        monkeypatch.setattr(module, "_get_capturable_supported_devices", lambda **_: ["cpu"])


def test_torchs_capturable_step_gives_nan_at_a_rate_of_zero(torch_captures_on_a_cpu):
    optimizer = train(reference("Adam", parameters([(3,)]), lr=0.0, capturable=True), 1, scale=0.0)
    assert params_of(optimizer)[0].isnan().all()


def first_rectified_step(optimizer, gradient=torch.ones_like):
    """Until then a steady gradient moves a weight by the rate, and from then on by far less."""
    (param,) = params_of(optimizer)
    for step in range(1, 20):
        before, param.grad = param.detach().clone(), gradient(param)
        optimizer.step()
        if (before - param).max() < optimizer.param_groups[0]["lr"] / 2:
            return step
    return None


def test_torchs_capturable_radam_rectifies_at_the_wrong_step(torch_captures_on_a_cpu):
    plain, capturable = (
        first_rectified_step(reference("RAdam", parameters([(3,)]), betas=(0.9, 0.9999), capturable=x))
        for x in (False, True)
    )
    assert plain == 6 != capturable


@pytest.mark.parametrize(("dtype", "tiny"), [(torch.float32, 1e-39), (torch.float64, 1e-309)], ids=str)
def test_denormal_moments_are_flushed_only_if_every_groups_eps_allows_it(dtype, tiny):
    from adamite.kernels.cpu.intrinsics import IS_X86

    def are_kept(library, other_eps):
        first, second = parameters([(64,), (64,)], dtype)
        optimizer = train(library.Adam([{"params": [first]}, {"params": [second], "eps": other_eps}]), 1)
        optimizer.state[first]["exp_avg"].fill_(tiny)
        return bool(train(optimizer, 1, scale=0.0).state[first]["exp_avg"].any())

    assert are_kept(torch.optim, 1e-15) and are_kept(adamite, 1e-16)
    assert are_kept(adamite, 1e-15) != IS_X86


def test_torchs_fused_step_overwrites_a_scaled_gradient():
    def gradient(library):
        param, scaler = torch.ones((), requires_grad=True), torch.amp.GradScaler("cpu", init_scale=8.0)
        scaler.scale(param).backward()
        scaler.step(library.Adam([param], fused=True))
        return param.grad.item()

    assert [gradient(library) for library in LIBRARIES] == [1, 8]


def test_torchs_fused_step_is_wrong_for_a_gradient_with_other_strides():
    def is_right(library):
        (param,) = parameters([(5, 7)])
        expected = train(reference("Adam", [param], lr=0.1), 1)
        param.grad = params_of(expected)[0].grad.t().contiguous().t()
        library.Adam([param], lr=0.1, fused=True).step()
        return torch.allclose(param, params_of(expected)[0])

    assert [is_right(library) for library in LIBRARIES] == [False, True]


def test_torchs_meta_gradient_is_nan_at_a_gradient_of_zero():
    def is_finite(library):
        weight, grad = torch.ones(2, requires_grad=True).clone(), torch.tensor([0.0, 1.0], requires_grad=True)
        weight.grad = grad
        library.Adam([weight], differentiable=True).step()
        return torch.autograd.grad(weight.sum(), grad)[0].isfinite().tolist()

    assert [is_finite(library) for library in LIBRARIES] == [[False, True], [True, True]]


def test_only_torchs_fused_step_lets_a_stale_graph_through():
    def stale_gradient(library):
        (param,) = parameters([(3,)])
        loss = param.square().sum()
        train(library.Adam([param], fused=True), 1)
        return torch.autograd.grad(loss, param)[0], 2 * param.detach()

    assert_identical(*stale_gradient(torch.optim))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale_gradient(adamite)


def loaded(library, saved, params, kind="Adam", **arguments):
    optimizer = getattr(library, kind)(params, **arguments)
    optimizer.load_state_dict(saved)
    return optimizer


@pytest.mark.parametrize("fault", ["shape", "entry", "algorithm"])
def test_torch_loads_a_bad_file_and_fails_later(fault):
    saver = torch.optim.Adamax if fault == "algorithm" else torch.optim.Adam
    saved = train(saver(parameters([(4 if fault == "shape" else 3,)])), 1).state_dict()
    if fault == "entry":
        del saved["state"][0]["exp_avg"]
    theirs = loaded(torch.optim, saved, parameters([(3,)]))
    with pytest.raises((RuntimeError, KeyError)):
        train(theirs, 1)


def test_torch_takes_the_path_from_the_file():
    flags = dict.fromkeys(["foreach", "fused", "capturable", "differentiable"], True)
    saved = torch.optim.Adam(parameters()).state_dict()
    saved["param_groups"][0].update(flags)
    theirs, ours = (loaded(library, saved, parameters()).param_groups[0] for library in LIBRARIES)
    assert all(theirs[key] and not ours[key] for key in flags)


@pytest.mark.parametrize(
    ("dtype", "key"), [(BF16, "mu_product"), (F16, "exp_avg_sq"), (BF16, "mine")], ids=str
)
def test_float32_state_that_torch_casts_is_kept(dtype, key):
    saved = train(adamite.NAdam(parameters([(3,)], dtype)), 1).state_dict()
    saved["state"][0]["mine"] = draw((3,), torch.float32, 0)
    theirs, ours = (
        loaded(library, saved, parameters([(3,)], dtype), "NAdam").state_dict()["state"][0][key]
        for library in LIBRARIES
    )
    assert (theirs.dtype, ours.dtype) == (dtype, torch.float32)
    assert_identical(ours, saved["state"][0][key])


def test_torch_shares_the_files_tensors_with_their_strides():
    saved = train(torch.optim.Adam(parameters([(5, 7)])), 1).state_dict()
    moment = saved["state"][0]["exp_avg"] = saved["state"][0]["exp_avg"].t().contiguous().t()
    theirs, ours = (
        loaded(library, saved, parameters([(5, 7)])).state_dict()["state"][0]["exp_avg"]
        for library in LIBRARIES
    )
    assert theirs.is_set_to(moment)
    assert ours.is_contiguous() and ours.data_ptr() != moment.data_ptr()


def test_a_load_changes_the_rate_of_an_optimizer_that_shares_it_unlike_in_torch():
    def others_rate(library):
        lr = torch.tensor(0.25)
        other = library.Adam(parameters(), lr=lr)
        loaded(library, library.Adam(parameters(), lr=torch.tensor(0.5)).state_dict(), parameters(), lr=lr)
        return other.param_groups[0]["lr"].item()

    assert [others_rate(library) for library in LIBRARIES] == [0.25, 0.5]


def test_torch_matches_names_by_position():
    named = list(zip("ab", parameters([(3,)] * 2)))
    original = train(torch.optim.Adam(named), 1)
    theirs = loaded(torch.optim, original.state_dict(), named[::-1])
    assert_identical(theirs.state[named[0][1]], original.state[named[1][1]])


def test_torch_restarts_moments_whose_keys_json_made_strings():
    saved = train(torch.optim.Adam(parameters([(3,)])), 3).state_dict()
    saved = json.loads(json.dumps(saved, default=torch.Tensor.tolist))
    optimizers = [train(loaded(library, saved, parameters([(3,)])), 1) for library in LIBRARIES]
    assert [x.state[params_of(x)[0]]["step"] for x in optimizers] == [1, 4]


@pytest.mark.filterwarnings("error")
def test_torch_changes_the_kind_of_decay_silently():
    saved = torch.optim.AdamW(parameters(), weight_decay=0.1).state_dict()
    theirs = loaded(torch.optim, saved, parameters(), weight_decay=0.1)
    assert theirs.param_groups[0]["decoupled_weight_decay"]


def old_file(name):
    """With parameters that fit it."""
    saved = torch.load(RECORDINGS / "checkpoints" / f"{name}.state_dict.pt", weights_only=True)
    keys = [group["params"] for group in saved["param_groups"]]
    shapes = {key: state["exp_avg"].shape for key, state in saved["state"].items()}
    return saved, [{"params": parameters([shapes.get(key, (1,)) for key in group])} for group in keys]


def test_timms_names_become_nadams_where_torch_fails():
    saved, groups = old_file("timm_nadam")
    ours = loaded(adamite, saved, groups, "NAdam").state_dict()
    old, new = saved["param_groups"][0], ours["param_groups"][0]
    assert new["momentum_decay"] == old["schedule_decay"] and "schedule_decay" not in new
    assert ours["state"][0].keys() == {"step", "mu_product", "exp_avg", "exp_avg_sq"}
    assert_identical(ours["state"][0]["mu_product"], torch.tensor(saved["state"][0]["m_schedule"]))
    with pytest.raises(KeyError):
        train(loaded(torch.optim, *old_file("timm_nadam"), "NAdam"), 1)


@pytest.mark.filterwarnings("ignore:loading changes the weight decay")
def test_the_original_radams_buffer_is_dropped_and_its_decay_decoupled_unlike_in_torch():
    theirs, ours = (loaded(library, *old_file("liu_radam"), "RAdam").param_groups[0] for library in LIBRARIES)
    assert ours["decoupled_weight_decay"] and "buffer" not in ours
    assert theirs["weight_decay"] and not theirs["decoupled_weight_decay"]


# precision.md and memory.md


def test_a_load_of_master_weights_rounds_frozen_parameters_and_buffers():
    exact, model = tied_model(seed=1), tied_model(BF16)
    exact(torch.arange(4))
    optimizer = adamite.AdamW(model.parameters(), master_weights=True)
    adamite.load_master_state_dict(model, optimizer, exact.state_dict())
    exported = adamite.master_state_dict(model, optimizer)
    for key in ("frozen.weight", "norm.running_mean"):
        assert_identical(exported[key], exact.state_dict()[key].bfloat16())


def test_zeroing_the_packed_moments_resets_both():
    ours, theirs = (
        train(x, 3)
        for x in (adamite.Adam(parameters(), state_dtype="packed"), reference("Adam", parameters()))
    )
    for param, twin in zip(params_of(ours), params_of(theirs)):
        twin.detach().copy_(param)
        ours.state[param]["packed_moments"].zero_()
        theirs.state[twin]["exp_avg"].zero_(), theirs.state[twin]["exp_avg_sq"].zero_()
    torch.testing.assert_close(params_of(train(ours, 1, 3)), params_of(train(theirs, 1, 3)))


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


def test_a_sparse_table_trains_beside_offloaded_state_once_its_group_opts_out(gpu):
    def run(device, offloads):
        table, weight = parameters([(ROWS, 2), (9,)], device=device)
        groups = [{"params": [table], "sparse": "lazy", "offload_state": False}, {"params": [weight]}]
        optimizer = adamite.AdamW(groups, offload_state=offloads)
        table.grad = row_gradient(table, [1, 5, 1])
        give_gradients([weight], 0)
        optimizer.step()
        return optimizer

    gpu.allow_offloading()
    try:
        ours = run(gpu.device, True)
        assert [bool(offload.device_of(x["exp_avg"])) for x in ours.state.values()] == [False, True]
        assert_agree(ours, run("cpu", False))
    finally:
        if gpu.device == "cpu":
            gpu.release_offloaded_state()


# ema.md


@pytest.mark.parametrize("restarts", [False, True])
def test_the_average_follows_overwritten_weights_unless_it_is_deleted(restarts):
    (param,) = parameters([(9,)])
    optimizer = train(adamite.AdamW([param], lr=0.1, ema_decay=0.75), 2)
    start = optimizer.state[param]["weight_ema"].clone()
    param.detach().fill_(5.0)
    if restarts:
        del optimizer.state[param]["weight_ema"]
        start.fill_(5.0)
    torch.testing.assert_close(train(optimizer, 1, 2).state[param]["weight_ema"], start.lerp(param, 0.25))


def test_a_sparse_table_whose_group_has_no_decay_keeps_no_average():
    table, other = parameters([(ROWS, 4)] * 2)
    groups = [{"params": [table], "ema_decay": None}, {"params": [other]}]
    optimizer = train_rows(adamite.AdamW(groups, sparse="lazy", ema_decay=0.5), 2)
    assert ["weight_ema" in optimizer.state[param] for param in (table, other)] == [False, True]


# gradients.md


@pytest.mark.parametrize("fused", [None, True])
def test_under_grad_scaler_the_norm_is_unscaled_and_only_fused_true_counts_overflows(fused):
    param, scaler = torch.ones(4, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = adamite.AdamW([param], fused=fused, max_grad_norm=1.0, skip_nonfinite=True)
    for factor in (math.inf, 3.0):
        optimizer.zero_grad()
        scaler.scale(param.sum() * factor).backward()
        scaler.step(optimizer), scaler.update()
    assert (optimizer.grad_norm, optimizer.state[param]["step"]) == (6, 1)
    assert optimizer.skipped_steps == (1 if fused else 0)


def test_each_of_several_optimizers_clips_and_skips_by_its_own_parameters():
    params = parameters([(4,)] * 2)
    sound, spoilt = (adamite.Adam([param], max_grad_norm=1.0, skip_nonfinite=True) for param in params)
    (3 * params[0].sum() + math.nan * params[1].sum()).backward()
    spoilt.step(), sound.step()
    assert (sound.grad_norm, sound.skipped_steps, spoilt.skipped_steps) == (6, 0, 1)


def in_backward(*params, **options):
    optimizer = adamite.AdamW(params, lr=0.1, **options)
    adamite.step_in_backward(optimizer)
    return optimizer


def test_a_layer_shared_between_reentrant_checkpoints_counts_as_a_second_backward():
    layer, x = nn.Linear(3, 3), torch.ones(3, requires_grad=True)
    _optimizer = in_backward(*layer.parameters())
    for _ in range(2):
        x = checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="second gradient before step"):
        x.sum().backward()


def gan(steps_in_backward, freezes):
    torch.manual_seed(0)
    generator, critic = nn.Linear(3, 3), nn.Linear(3, 1)
    build = in_backward if steps_in_backward else lambda *params: adamite.AdamW(params, lr=0.1)
    for_generator, for_critic = build(*generator.parameters()), build(*critic.parameters())
    for noise in torch.randn(3, 3):
        for_critic.zero_grad()
        critic.requires_grad_(True)(generator(noise).detach()).backward()
        for_critic.step()
        for_generator.zero_grad()
        critic.requires_grad_(not freezes)(generator(noise)).neg().backward()
        for_generator.step()
    return [*generator.parameters(), *critic.parameters()]


def test_a_gans_discriminator_must_be_frozen_for_the_generators_backward():
    assert_identical(gan(True, freezes=True), gan(False, freezes=False))
    with pytest.raises(RuntimeError, match="second gradient before step"):
        gan(True, freezes=False)


def test_zeroed_gradients_do_not_move_a_parameter_that_a_step_in_backward_leaves_out():
    used, unused = parameters([(3,)] * 2)
    optimizer = in_backward(used, unused)
    (used + unused).sum().backward()
    optimizer.step(), optimizer.zero_grad(set_to_none=False)
    before = unused.detach().clone()
    used.sum().backward()
    optimizer.step()
    assert_identical(unused, before)
    assert [optimizer.state[param]["step"] for param in (used, unused)] == [2, 1]


@pytest.mark.parametrize(
    "read",
    [lambda x, w: x * w.data, lambda x, w: checkpoint(lambda y: y * w.detach(), x, use_reentrant=False)],
    ids=["data", "checkpoint"],
)
def test_a_weight_that_is_read_behind_autograds_back_shows_its_new_value(read):
    weight, x = (torch.ones(3, requires_grad=True) for _ in range(2))
    _optimizer = in_backward(weight)
    (read(x, weight) * weight).sum().backward()
    assert (weight < 1).all()
    assert_identical(x.grad, weight.detach())


def test_one_update_has_used_scaled_gradients_when_grad_scaler_is_refused():
    weight, scaler = torch.ones(3, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = in_backward(weight)
    scaler.scale(weight.sum()).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)
    assert optimizer.state[weight]["step"] == 1
    torch.testing.assert_close(optimizer.state[weight]["exp_avg"], torch.full((3,), 102.4))


# migration.md


def test_a_scaled_rate_lasts_until_a_scheduler_sets_one_from_its_own_base():
    optimizer = AdamOptimizer(parameters(), alpha=0.5)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    optimizer.scale_learning_rate(0.5)
    assert_same_bits(train(optimizer, 1), train(AdamOptimizer(parameters(), alpha=0.25), 1))
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize(("given", "absent"), [("gamma", "power"), ("power", "gamma")])
def test_a_policys_gamma_or_power_that_is_left_out_is_zero_with_a_warning(given, absent):
    with pytest.warns(UserWarning, match=f"{absent} is not given, so it is 0"):
        ours = AdamOptimizer(parameters(), policy="inv", **{given: 0.5})
    explicit = AdamOptimizer(parameters(), policy="inv", **{given: 0.5, absent: 0.0})
    assert_same_bits(train(ours, 3), train(explicit, 3))


@pytest.mark.parametrize(
    "settings",
    [
        {"beta1": 1.0},
        {"beta2": 1.5},
        {"epsilon": -1e-8},
        {"alpha": math.inf},
        {"policy": "step", "gamma": 0.5},
        {"rowWise": True, "enableRAdam": True},
    ],
    ids=str,
)
def test_these_caffe2_settings_raise_value_error(settings):
    with pytest.raises(ValueError, match="|".join([*settings, "stepsize", "rate"])):
        AdamOptimizer(parameters(), **settings)


def test_row_wise_with_a_dense_gradient_raises_runtime_error():
    with pytest.raises(RuntimeError, match="rowWise"):
        train(AdamOptimizer(parameters(), rowWise=True), 1)


@pytest.mark.parametrize("beta2", [0.99, 0.999, 0.99999])
def test_caffe2s_radam_rectifies_at_t_6_whatever_beta2(beta2):
    """With Caffe2's quirk the first step has t = 2."""
    for quirks, expected in ((False, 6), (True, 5)):
        settings = {"beta1": 0.0, "beta2": beta2, "enableRAdam": True, "legacy_quirks": quirks}
        optimizer = AdamOptimizer(parameters([(ROWS, 2)]), **settings)
        assert first_rectified_step(optimizer, lambda x: torch.ones_like(x).to_sparse(1)) == expected


# gpu.md


@pytest.fixture
def launched(gpu, monkeypatch):
    """The programs that a steady step launches, and the number of its uploads."""
    from adamite.kernels.triton.programs import Variant

    def measure(optimizer):
        adamite.explain(optimizer)  # This tries the variants, which needs real launches.
        launches, upload = [], Mock(wraps=uploads.upload)
        with monkeypatch.context() as patch:
            patch.setattr(Variant, "launch", lambda variant, *_: launches.append(variant.program.__name__))
            train(optimizer, 2)
            launches.clear()
            patch.setattr(uploads, "upload", upload)
            optimizer.step()
        return launches, upload.call_count

    return measure


@pytest.mark.parametrize(("foreach", "count"), [(None, 1), (True, 2)])
def test_clipping_across_paths_takes_a_second_upload(gpu, launched, foreach, count):
    first, second = parameters([(9,), (3,)], device=gpu.device)
    groups = [{"params": [first]}, {"params": [second], "foreach": foreach}]
    assert launched(adamite.AdamW(groups, max_grad_norm=1.0)) == (["norm", "update"], count)


def test_an_algorithm_of_your_own_gets_its_coefficients_from_torch_ops(gpu, launched):
    steps = []

    def step_size(clock, h):
        steps.append(clock.step)
        return StepSize(h.lr, 1.0, h.eps)

    kind = type("Own", (adamite.AdamW,), {"_algorithm": Algorithm("Own", step_size)})
    assert launched(kind(parameters([(9,)], device=gpu.device), capturable=True))[0] == ["update"]
    assert steps[-1].device.type == gpu.device and steps[-1].eq(3).all()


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
        ("AdamW", BF16, {"master_weights": True}),
        ("AdamW", torch.float32, {"state_dtype": BF16}),
        ("AdamW", torch.float32, {"state_dtype": "packed"}),
        ("AdamW", BF16, {"state_dtype": torch.float32, **NEAREST}),
        ("AdamW", F16, NEAREST),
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
