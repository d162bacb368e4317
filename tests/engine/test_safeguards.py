"""`max_grad_norm`, `skip_nonfinite` and GradScaler."""

import copy
import math
import warnings

import pytest
import torch
from helpers import (
    FLOAT_DTYPES,
    LIBRARIES,
    assert_agree,
    assert_identical,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    reference,
    snapshot,
    through_a_file,
    train,
)

import adamite
from adamite.compat.caffe2 import AdamOptimizer


def in_groups(params):
    return [{"params": params[:1], "weight_decay": 0.1}, {"params": params[1:], "maximize": True}]


@pytest.mark.parametrize("limit", [0.5, 1e3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_clipping_equals_clip_grad_norm_then_step(path, algorithm, dtype, limit):
    ours = path.optimizer(algorithm, in_groups(path.params(dtype=dtype)), lr=0.01, max_grad_norm=limit)
    theirs = getattr(torch.optim, algorithm)(in_groups(parameters(dtype=dtype)), lr=0.01)
    for step in range(4):
        train(ours, 1, step, scale=step + 1)
        give_gradients(params_of(theirs), step, scale=step + 1)
        norm = torch.nn.utils.clip_grad_norm_(params_of(theirs), limit)
        theirs.step()
        assert ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
def test_large_finite_gradients_do_not_overflow_the_norm(path, dtype):
    (param,) = path.params([(100,)], dtype)
    largest = min(torch.finfo(dtype).max / 16, 1e300)
    param.grad = torch.full_like(param, largest)
    optimizer = path.optimizer("Adam", [param], max_grad_norm=1.0, skip_nonfinite=True)
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(10 * param.grad[0].item(), rel=1e-12)
    assert optimizer.state[param]["exp_avg"].float().mean().item() == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize("arguments", [{}, {"foreach": True}])
def test_the_norm_of_many_elements_is_accurate_for_any_thread_count(arguments, restore_threads):
    param = torch.zeros(20_000_003, requires_grad=True)
    param.grad = torch.full_like(param, 0.1)
    optimizer, norms = adamite.Adam([param], max_grad_norm=1.0, **arguments), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        optimizer.step()
        norms.append(optimizer.grad_norm.item())
    assert norms[0] == norms[1] == pytest.approx(param.grad[0].item() * len(param) ** 0.5, rel=1e-12)


def test_the_norm_covers_every_mix_of_paths_once():
    params = parameters([(5, 7), (9,), (4, 4), (3,)])
    params[1].data = params[1].data.bfloat16()
    params[2].data = torch.zeros(4, 8)[:, ::2]
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = train(adamite.Adam([*params, params[3]], max_grad_norm=1.0), 1)
    torch.testing.assert_close(
        optimizer.grad_norm, torch.cat([p.grad.double().flatten() for p in params]).norm()
    )


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0}])
def test_a_nonfinite_step_is_skipped_and_counted(path, algorithm, bad, options):
    skipping = train(path.optimizer(algorithm, in_groups(path.params()), skip_nonfinite=True, **options), 2)
    before = snapshot(skipping)
    params_of(skipping)[2].grad[0, 0, 0] = bad
    skipping.step()
    assert_unchanged(skipping, before)
    plain = train(path.optimizer(algorithm, in_groups(path.params()), **options), 4)
    assert_agree(train(skipping, 2, 2), plain)
    assert_identical(skipping.skipped_steps, torch.tensor(1))


def test_each_of_several_optimizers_clips_and_skips_by_its_own_parameters():
    params = parameters([(4,)] * 2)
    sound, spoilt = (adamite.Adam([param], max_grad_norm=1.0, skip_nonfinite=True) for param in params)
    (3 * params[0].sum() + math.nan * params[1].sum()).backward()
    spoilt.step(), sound.step()
    assert (sound.grad_norm, sound.skipped_steps, spoilt.skipped_steps) == (6, 0, 1)


@pytest.mark.parametrize(("capturable", "expected"), [(False, 1), (True, 0)])
def test_a_run_that_keeps_skipping_gets_a_warning(capturable, expected):
    optimizer = adamite.Adam(parameters(), skip_nonfinite=True, capturable=capturable)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            train(train(optimizer, 9, scale=math.nan), 1)
        assert not caught
        train(optimizer, 25, scale=math.nan)
    assert ["keeps skipping" in str(warning.message) for warning in caught] == [True] * expected


def test_both_survive_a_copy_and_a_load():
    optimizer = train(adamite.AdamW(parameters(), max_grad_norm=0.1, skip_nonfinite=True), 1, scale=math.nan)
    optimizer = copy.deepcopy(optimizer)
    optimizer.load_state_dict(through_a_file(torch.optim.AdamW(parameters()).state_dict()))
    train(train(optimizer, 1, scale=math.nan), 1)
    assert optimizer.skipped_steps == 2
    moments = torch.cat([state["exp_avg"].flatten() for state in optimizer.state.values()])
    assert moments.norm().item() == pytest.approx(0.01, rel=1e-5)


def test_a_program_may_assign_both_attributes():
    optimizer = adamite.AdamW(parameters(), skip_nonfinite=True)
    optimizer.grad_norm, optimizer.skipped_steps = 1.5, 7
    assert optimizer.grad_norm == 1.5
    assert train(optimizer, 1, scale=math.nan).skipped_steps == 8


def scaled_step(optimizer, scaler, step, overflow=False, unscale_first=False):
    params = params_of(optimizer)
    give_gradients(params, step)
    loss = sum((param * param.grad.clone()).sum() for param in params)
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    if overflow:
        params[-1].grad[0] = math.inf
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("in_kernel", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("limit", [None, 0.5])
def test_grad_scaler_on_every_path(path, in_kernel, unscale_first, limit):
    params = path.params()
    theirs = reference("NAdam" if limit else "AdamW", params)
    ours = path.optimizer(type(theirs).__name__, params, max_grad_norm=limit)
    if in_kernel:  # The flag can outlive `fused=True`, so every path has to honour it.
        ours._step_supports_amp_scaling = True
    scaler = torch.amp.GradScaler(path.device, init_scale=1024.0)
    for step in range(3):
        scaled_step(ours, scaler, step, unscale_first=unscale_first)
        before = snapshot(ours)
        scaled_step(ours, scaler, step, overflow=True, unscale_first=unscale_first)
        assert_unchanged(ours, before)
        give_gradients(params_of(theirs), step)
        torch.nn.utils.clip_grad_norm_(params_of(theirs), limit or math.inf)
        theirs.step()
    assert scaler.get_scale() == 128
    assert_agree(ours, theirs)


@pytest.mark.parametrize("fused", [None, True])
def test_only_fused_true_unscales_inside_the_kernel(algorithm, fused):
    params = parameters()
    optimizer = copy.deepcopy(getattr(adamite, algorithm)(params, fused=fused))
    scaled_step(optimizer, torch.amp.GradScaler("cpu", init_scale=1024.0), 0)
    give_gradients(params, 0)
    assert_identical(params_of(optimizer)[0].grad, params[0].grad * (1024 if fused else 1))


def test_torchs_fused_step_overwrites_a_scaled_gradient():
    def gradient(library):
        param, scaler = torch.ones((), requires_grad=True), torch.amp.GradScaler("cpu", init_scale=8.0)
        scaler.scale(param).backward()
        scaler.step(library.Adam([param], fused=True))
        return param.grad.item()

    assert [gradient(library) for library in LIBRARIES] == [1, 8]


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


def test_an_infinite_limit_only_measures(path):
    ours, plain = (
        path.optimizer("Adam", path.params(), max_grad_norm=math.inf),
        path.optimizer("Adam", path.params()),
    )
    for optimizer in (ours, plain):
        give_gradients(params_of(optimizer), 0)
        params_of(optimizer)[0].grad[0, 0] = math.inf
        optimizer.step()
    assert ours.grad_norm == math.inf
    assert_agree(ours, plain, equal_nan=True)


@pytest.mark.parametrize(("chosen", "written"), [(None, 1.0), (1.0, 2.0), (1.0, None)])
def test_a_group_can_neither_set_the_limit_nor_opt_out(chosen, written):
    with pytest.raises(ValueError, match=r"max_grad_norm .* not a group option"):
        adamite.Adam([{"params": parameters(), "max_grad_norm": written}], max_grad_norm=chosen)
    optimizer = train(adamite.Adam(parameters(), max_grad_norm=chosen), 1)
    optimizer.param_groups[0]["max_grad_norm"] = written
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"max_grad_norm .* not a group option"):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_a_scaled_step_that_failed_can_be_retried():
    ours, plain = (train(adamite.Adam(parameters(), fused=True), 1) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    scaler.scale(torch.ones(()))
    give_gradients(params_of(ours), 1, scale=1024.0)
    state = ours.state[params_of(ours)[0]]
    moment = state.pop("exp_avg")
    with pytest.raises(RuntimeError, match="exp_avg"):
        scaler.step(ours)
    state["exp_avg"] = moment
    scaler.step(ours)
    assert_agree(ours, train(plain, 1, first=1))


def test_resetting_the_count_keeps_its_tensor():
    optimizer = train(adamite.Adam(parameters(), skip_nonfinite=True), 2, scale=math.nan)
    count = optimizer.skipped_steps
    optimizer.skipped_steps = 0
    assert optimizer.skipped_steps is count and count == 0


@pytest.mark.parametrize("limit", [None, 0.5])
def test_grad_scaler_trains_float16_weights_that_have_a_master(path, limit):
    """The gradients are so small that unscaling them in float16 would leave only zeros."""
    model = torch.nn.ParameterList(path.params([(9,)], torch.float32))
    ours = path.optimizer("AdamW", model.parameters(), eps=1e-12, master_weights=True, max_grad_norm=limit)
    (weight,) = model.half()
    theirs, scaler = reference("AdamW", [weight.float()], eps=1e-12), torch.amp.GradScaler(path.device)
    for overflow in (False, True, False):
        before, (twin,) = snapshot(ours), params_of(theirs)
        ours.zero_grad()
        scaler.scale(weight.float().sum() * (1e9 if overflow else 2.0**-28)).backward()
        scaler.step(ours), scaler.update()
        if overflow:
            assert_unchanged(ours, before)
        else:
            twin.grad = torch.full_like(twin, 2.0**-28)
            theirs.step()
    assert scaler.get_scale() == 2**15
    torch.testing.assert_close(list(ours.master_parameters()), params_of(theirs), check_device=False)


@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "master"),
    [
        (torch.float16, torch.float16, False),
        (torch.float16, torch.float32, True),
        (torch.float32, None, True),
    ],
    ids=str,
)
def test_otherwise_grad_scaler_keeps_the_job(dtype, grad_dtype, master):
    """Lightning and Accelerate can clip only then."""
    (weight,) = parameters([(3,)], dtype)
    weight.grad_dtype = grad_dtype
    optimizer = adamite.AdamW([weight], master_weights=master)
    weight.sum().backward()
    assert not hasattr(optimizer, "_step_supports_amp_scaling")


def test_both_options_can_be_read_and_set_in_mid_run(path):
    ours, theirs = path.optimizer("Adam", path.params([(9,)])), reference("Adam", parameters([(9,)]))
    assert (ours.max_grad_norm, ours.skip_nonfinite) == (None, False)
    for step, limit in enumerate([None, 1, 0.25, None]):
        ours.max_grad_norm = limit
        assert ours.max_grad_norm == limit
        train(ours, 1, step), give_gradients(params_of(theirs), step)
        torch.nn.utils.clip_grad_norm_(params_of(theirs), limit or math.inf)
        theirs.step()
    assert ours.grad_norm is None
    ours.skip_nonfinite = True
    assert train(ours, 1, scale=math.nan).skipped_steps == 1
    assert_agree(ours, theirs)
    assert copy.deepcopy(ours).skip_nonfinite is True


def test_a_compiled_step_notices_a_new_limit():
    torch.compiler.reset()
    ours, eager = adamite.Adam(parameters()), adamite.Adam(parameters())
    step = torch.compile(ours.step, fullgraph=True, backend="aot_eager")
    for number, limit in enumerate([None, 1.0, 0.25, None]):
        ours.max_grad_norm = eager.max_grad_norm = limit
        give_gradients(params_of(ours), number), step(), train(eager, 1, number)
    assert_agree(ours, eager)


@pytest.mark.parametrize(
    ("key", "value"), [("max_grad_norm", x) for x in (0, -1, math.nan, "1")] + [("skip_nonfinite", "no")]
)
def test_a_bad_value_is_refused_as_the_argument_is(key, value):
    optimizer = adamite.Adam(parameters(), max_grad_norm=2, skip_nonfinite=True)
    with pytest.raises((TypeError, ValueError), match=key):
        setattr(optimizer, key, value)
    assert (optimizer.max_grad_norm, optimizer.skip_nonfinite) == (2, True)


@pytest.mark.parametrize("key", ["max_grad_norm", "skip_nonfinite"])
def test_setting_one_is_refused_where_it_could_not_work(key):
    in_backward = adamite.Adam(parameters())
    adamite.step_in_backward(in_backward)
    for optimizer in (in_backward, adamite.SparseAdam(parameters()), AdamOptimizer(parameters())):
        with pytest.raises(ValueError, match=f"(combined with|does not support) {key}"):
            setattr(optimizer, key, 1)
        assert not getattr(optimizer, key)


def test_a_subclass_can_keep_the_name_for_itself():
    class Own(adamite.Adam):
        max_grad_norm = None

        def __init__(self, params):
            self.max_grad_norm = 0
            super().__init__(params)

    optimizer = Own(parameters())
    assert optimizer.max_grad_norm == 0
    optimizer.max_grad_norm = -1
    assert train(optimizer, 1).grad_norm is None


@pytest.mark.parametrize("assigns_first", [False, True])
@pytest.mark.parametrize("limit", [-1, 0, 0.01])
def test_a_subclass_that_does_not_hand_its_argument_on_keeps_the_attribute(limit, assigns_first):
    class BertAdam(adamite.Adam):
        def __init__(self, params, max_grad_norm, skip_nonfinite="never"):
            if assigns_first:
                self.max_grad_norm = max_grad_norm
            super().__init__(params)
            self.max_grad_norm, self.skip_nonfinite = max_grad_norm, skip_nonfinite

    class Derived(BertAdam):
        def __init__(self, *args):
            super().__init__(*args)

    optimizer = train(Derived(parameters(), limit), 2)
    assert (optimizer.max_grad_norm, optimizer.skip_nonfinite, optimizer.grad_norm) == (limit, "never", None)
    assert_agree(optimizer, train(adamite.Adam(parameters()), 2))


def test_a_subclass_that_hands_its_argument_on_can_change_the_limit():
    class Clipping(adamite.Adam):
        def __init__(self, params, max_grad_norm=None):
            super().__init__(params, max_grad_norm=max_grad_norm)

    optimizer = Clipping(parameters())
    optimizer.max_grad_norm = 0.5
    assert_agree(train(optimizer, 2), train(adamite.Adam(parameters(), max_grad_norm=0.5), 2))


def test_a_subclass_can_set_the_limit_before_it_calls_init():
    class Clipping(adamite.Adam):
        def __init__(self, params):
            self.max_grad_norm = 0.5
            assert self.max_grad_norm == 0.5
            super().__init__(params)

    assert_agree(train(Clipping(parameters()), 2), train(adamite.Adam(parameters(), max_grad_norm=0.5), 2))
