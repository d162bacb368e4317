"""`cautious_weight_decay`, `corrected_weight_decay`, `caution` and `clipping_threshold`."""

import copy
import pickle

import numpy as np
import pytest
import torch
from helpers import (
    RECORDINGS,
    ROWS,
    assert_agree,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    draw,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    snapshot,
    through_a_file,
    train,
    train_rows,
)
from oracle import Oracle, as_array
from torch._dynamo.testing import CompileCounterWithBackend

import adamite

F64 = torch.float64
ALL = {
    "cautious_weight_decay": True,
    "corrected_weight_decay": True,
    "caution": True,
    "clipping_threshold": 0.8,
}
EACH = [{key: value} for key, value in ALL.items()]
every_choice = pytest.mark.parametrize("options", [*EACH, ALL], ids=[*ALL, "all"])
DECAY = {"lr": 0.05, "weight_decay": 0.4}


def modified(w, g, u, root, lr, options):
    """The specification, given an algorithm's update `u` and √v̂ + ε."""
    rate = lr * DECAY["weight_decay"] * (lr / DECAY["lr"] if options.get("corrected_weight_decay") else 1)
    w = w * (1 - rate * ((u * w >= 0) if options.get("cautious_weight_decay") else 1))
    if options.get("caution"):
        u = u * (u * g > 0) / max((u * g > 0).mean(), 0.001)
    if options.get("clipping_threshold"):
        u = u / max(1, np.sqrt(((g / root) ** 2).mean()) / options["clipping_threshold"])
    return w - lr * u


def gradient(shape, step):
    """Half its rows are zero until the fourth step, and it has a spike."""
    grad = draw(shape, F64, step) * (20 if step == 7 else 1)
    grad[::2] *= step > 2
    return grad


@every_choice
def test_the_adam_family_follows_the_specification(path, algorithm, options):
    (param,) = path.params([(16, 9)], F64)
    decoupled = {} if algorithm == "AdamW" else {"decoupled_weight_decay": True}
    optimizer = path.optimizer(algorithm, [param], **DECAY, **decoupled, **options)
    w, plain = as_array(param), Oracle(algorithm, param, 1.0)
    for step in range(10):
        lr = optimizer.param_groups[0]["lr"] = 0.05 * 0.9**step
        param.grad, plain.w = gradient(param.shape, step).to(param.device), np.zeros_like(w)
        optimizer.step(), plain.step(param.grad)
        root = np.sqrt(plain.v / (1 - 0.999 ** (step + 1))) + 1e-8
        w = modified(w, as_array(param.grad), -plain.w, root, lr, options)
    # NAdam keeps its product in float32, as torch does.
    np.testing.assert_allclose(as_array(param), w, rtol=0, atol=1e-6 if algorithm == "NAdam" else 1e-12)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[("AdEMAMix", x) for x in (*EACH, ALL)],
        *[(name, x) for name in ("Lion", "Muon") for x in EACH[:3]],
    ],
    ids=str,
)
def test_the_other_classes_modify_their_own_direction(name, options):
    (param,), probe = parameters([(16, 9)], F64), torch.zeros(16, 9, dtype=F64, requires_grad=True)
    kind, w = getattr(adamite, name), as_array(param)
    optimizer, plain = kind([param], **DECAY, **options), kind([probe], lr=1.0, weight_decay=0)
    for step in range(10):
        lr = optimizer.param_groups[0]["lr"] = 0.05 * 0.9**step
        param.grad = probe.grad = gradient(param.shape, step)
        probe.detach().zero_()
        optimizer.step(), plain.step()
        root = (plain.state[probe].get("exp_avg_sq", probe) / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8
        w = modified(w, as_array(param.grad), -as_array(probe), as_array(root), lr, options)
    np.testing.assert_allclose(as_array(param), w, rtol=0, atol=1e-12)


def test_schedule_free_clips_the_normalized_gradient():
    param = torch.zeros(4, requires_grad=True)
    optimizer = adamite.AdamWScheduleFree([param], lr=1.0, clipping_threshold=0.25)
    optimizer.train()
    train(optimizer, 1)
    torch.testing.assert_close(param, -0.25 * param.grad.sign())


def test_cautious_decay_is_heavyballs():
    recorded = torch.load(RECORDINGS / "heavyball_cautious_decay.pt")
    ours = train(adamite.AdamW(parameters(dtype=F64), **recorded["settings"]), recorded["steps"])
    torch.testing.assert_close(params_of(ours), recorded["weights"], rtol=0, atol=1e-7)


def test_signs_are_compared_where_a_product_would_underflow(path):
    param = torch.tensor([1e-25, -1e-25], device=path.device, requires_grad=True)
    param.grad = torch.full_like(param, 1e-25)
    path.optimizer("AdamW", [param], lr=0.5, weight_decay=1, eps=1e5, cautious_weight_decay=True).step()
    assert (param * 1e25).tolist() == pytest.approx([0.5, -1], abs=1e-4)
    param.detach().zero_()
    path.optimizer("AdamW", [param], lr=1.0, eps=1.0, caution=True).step()
    assert (param * 1e25).tolist() == pytest.approx([-1, -1])


def test_empty_scalar_and_complex_parameters(path):
    params = [*path.params([(0, 3), ()]), *path.params([(5,)], torch.complex64)]
    reals = [
        torch.nn.Parameter((torch.view_as_real(p) if p.is_complex() else p).detach().clone()) for p in params
    ]
    optimizer, expected = (
        path.optimizer("AdamW", params, **ALL),
        adamite.AdamW(reals, differentiable=False, **ALL),
    )
    for step in range(3):
        give_gradients(params, step)
        for real, param in zip(reals, params):
            real.grad = torch.view_as_real(param.grad) if param.is_complex() else param.grad
        optimizer.step(), expected.step()
    torch.testing.assert_close([*params[:2], torch.view_as_real(params[2])], reals)


def test_with_none_set_the_groups_are_torchs(algorithm):
    off = dict.fromkeys(ALL, False) | {"clipping_threshold": None}
    ours = train(getattr(adamite, algorithm)([{"params": parameters(), **off}], **off), 2)
    theirs = getattr(torch.optim, algorithm)(parameters())
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert ours.defaults == theirs.defaults


def test_a_group_can_opt_in_or_out():
    a, b = parameters([(40,), (40,)]), parameters([(40,), (40,)])
    opts_in = adamite.AdamW([{"params": a[:1], **ALL}, {"params": a[1:]}], **DECAY)
    opts_out = adamite.AdamW(
        [{"params": b[:1]}, {"params": b[1:], **dict.fromkeys(ALL, False)}], **DECAY, **ALL
    )
    assert_same_bits(train(opts_in, 4), train(opts_out, 4))
    plain = params_of(train(adamite.AdamW(parameters([(40,), (40,)]), **DECAY), 4))
    assert torch.equal(a[1], plain[1]) and not torch.allclose(a[0], plain[0])


@every_choice
@pytest.mark.parametrize("state_dtype", [None, "packed"])
@pytest.mark.parametrize("how", ["step", "backward", "compiled", "pickle"])
def test_it_is_switched_on_in_mid_run(options, state_dtype, how):
    """A scheduler has written into the constructor's tensor by then."""
    optimizer = adamite.AdamW(parameters(), torch.tensor(0.5), weight_decay=0.4, state_dtype=state_dtype)
    optimizer.param_groups[0]["lr"].fill_(0.125)
    torch.compiler.reset()
    step = torch.compile(optimizer.step, fullgraph=True, backend="eager") if how == "compiled" else None
    for number in range(3):
        give_gradients(params_of(optimizer), number)
        (step or optimizer.step)()
    expected = adamite.AdamW(copy.deepcopy(params_of(optimizer)), 0.5, state_dtype=state_dtype, **options)
    expected.load_state_dict(through_a_file(optimizer.state_dict()))

    optimizer = pickle.loads(pickle.dumps(optimizer)) if how == "pickle" else optimizer
    optimizer.param_groups[0].update(options)
    handle = adamite.step_in_backward(optimizer) if how == "backward" else None
    train(expected, 1, 3)
    optimizer.zero_grad()
    sum((own * other.grad).sum() for own, other in zip(*map(params_of, (optimizer, expected)))).backward()
    (step or optimizer.step)()
    assert_agree(optimizer, expected)
    assert paths_taken(optimizer) == {"fused"} and (handle is None or params_of(optimizer)[0].grad is None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_packed_moments_stay_close_and_resume_exactly(path, dtype):
    def build(**more):
        return path.optimizer("AdamW", path.params([(4000,)], dtype), **DECAY, **ALL, **more)

    start, exact, packed = params_of(build())[0], train(build(), 20), train(build(state_dtype="packed"), 10)
    resumed = path.optimizer("AdamW", copy.deepcopy(params_of(packed)))
    resumed.load_state_dict(through_a_file(packed.state_dict()))
    assert_same_bits(train(packed, 10, 10), train(resumed, 10, 10))
    (a,), (b,) = params_of(packed), params_of(exact)
    assert (a - b).norm() < 0.15 * (b - start).norm()


def test_a_load_keeps_live_flags_and_takes_the_files_numbers():
    saved = adamite.AdamW(parameters(), 0.25, corrected_weight_decay=True, clipping_threshold=2).state_dict()
    optimizer = adamite.AdamW(parameters(), 0.5, **ALL)
    optimizer.load_state_dict(saved)
    (group,) = optimizer.param_groups
    assert (group["caution"], group["clipping_threshold"], group["max_lr_snapshot"]) == (True, 2, 0.25)

    plain = adamite.AdamW(parameters())
    plain.load_state_dict(saved)
    assert plain.param_groups[0]["clipping_threshold"] == 2
    assert adamite.torch_state_dict(plain)["param_groups"][0].keys().isdisjoint(ALL)
    plain.load_state_dict(torch.optim.AdamW(parameters()).state_dict())
    assert plain.param_groups[0].keys().isdisjoint(ALL)


@pytest.mark.parametrize(
    ("name", "settings", "error", "message"),
    [
        ("AdamW", {"caution": "false"}, TypeError, "caution must be True or False"),
        ("AdamW", {"clipping_threshold": 0}, ValueError, "clipping_threshold must be positive"),
        ("AdamW", {"clipping_threshold": True}, TypeError, "clipping_threshold must be a number"),
        ("AdamW", {"corrected_weight_decay": True, "max_lr_snapshot": 0}, ValueError, "peak rate"),
        (
            "Adam",
            {"cautious_weight_decay": True, "weight_decay": 0.1},
            ValueError,
            "decoupled_weight_decay=True",
        ),
        (
            "RAdam",
            {"corrected_weight_decay": True, "weight_decay": 1},
            ValueError,
            "decoupled_weight_decay=True",
        ),
        ("Lion", {"clipping_threshold": 1}, ValueError, "no meaning for Lion"),
        ("Muon", {"clipping_threshold": 1}, ValueError, "only to the groups that have 'use_muon': False"),
        ("AdamWScheduleFree", {"caution": True}, ValueError, "no meaning for AdamWScheduleFree"),
    ],
)
def test_what_cannot_be_honoured_is_refused_whenever_it_is_written(name, settings, error, message):
    kind = getattr(adamite, name)
    with pytest.raises(error, match=message):
        kind([{"params": parameters([(3, 3)]), **settings}])
    optimizer = kind(parameters([(3, 3)]))
    getattr(optimizer, "train", list)()
    train(optimizer, 1).param_groups[0].update(settings)
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_corrected_decay_needs_a_rate_above_zero():
    with pytest.raises(ValueError, match="build the optimizer with that as its lr"):
        adamite.AdamW(parameters(), lr=0, corrected_weight_decay=True)


RATES = [0.0, 0.0005, 0.02, 0.06, 0.1, 0.08, 0.05, 0.01, 0.2, 0.1]
CORRECTED = {"lr": 0.001, "weight_decay": 0.5, "corrected_weight_decay": True}


def decayed(optimizer, rates, step=None):
    """The share of a weight of 1 that is left after steps without any gradient to follow."""
    for rate in rates:
        group = optimizer.param_groups[0]
        group["lr"] = group["lr"].fill_(rate) if torch.is_tensor(group["lr"]) else rate
        optimizer.zero_grad()
        (0 * group["params"][0]).sum().backward()
        (step or optimizer.step)()
    return params_of(optimizer)[0].detach().mean().item()


def left_by(rates):
    peaks = np.maximum.accumulate(np.maximum(rates, CORRECTED["lr"]))
    return pytest.approx(np.prod(1 - CORRECTED["weight_decay"] * np.square(rates) / peaks), rel=1e-6)


def ones(device="cpu"):
    return [torch.ones(3, 3, device=device, requires_grad=True)]


def with_rate(as_lr):
    return CORRECTED | {"lr": as_lr(CORRECTED["lr"])}


@pytest.mark.parametrize("as_lr", [float, torch.tensor])
@pytest.mark.parametrize("name", ["AdamW", "Lion", "AdEMAMix"])
def test_a_rate_above_the_peak_raises_it(path, name, as_lr):
    optimizer = path.optimizer(name, ones(path.params()[0].device), **with_rate(as_lr))
    assert decayed(optimizer, RATES) == left_by(RATES)


@pytest.mark.parametrize("as_lr", [float, torch.tensor])
@pytest.mark.parametrize("way", ["Muon", "Muon's AdamW", "patch", "from_torch", "backward"])
def test_the_peak_is_raised_however_the_step_is_made(way, as_lr):
    settings, option = {"lr": as_lr(0.001), "weight_decay": 0.5}, {"corrected_weight_decay": True}
    if way == "patch":
        with adamite.patch(**option):
            optimizer = torch.optim.AdamW(ones(), **settings)
    elif way == "backward":
        adamite.step_in_backward(optimizer := adamite.AdamW(ones(), **settings, **option))
    elif way == "from_torch":
        optimizer = adamite.from_torch(torch.optim.AdamW(ones(), **settings), **option)
    else:
        optimizer = adamite.Muon([{"params": ones(), "use_muon": way == "Muon"}], **settings, **option)
    assert decayed(optimizer, RATES) == left_by(RATES)


def test_a_groups_own_rate_decays_as_usual_and_a_rate_that_is_never_used_is_no_peak():
    groups = [{"params": ones(), "lr": 0.1}, {"params": ones(), "lr": 0.7, "max_lr_snapshot": 0.05}]
    optimizer = adamite.AdamW(groups, **CORRECTED)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.param_groups[1]["lr"] = 0.01
    assert decayed(optimizer, [0.1] * 5) == pytest.approx(0.95**5)
    assert [group["max_lr_snapshot"] for group in optimizer.param_groups] == [0.1, 0.05]


@pytest.mark.parametrize(("as_lr", "graphs"), [(float, 2), (torch.tensor, 1)])
@pytest.mark.parametrize(("name", "foreach"), [("AdamW", None), ("AdamW", True), ("Lion", None)])
def test_a_rising_peak_is_not_compiled_again_and_again(name, foreach, as_lr, graphs):
    torch.compiler.reset()
    optimizer = getattr(adamite, name)(ones(), **with_rate(as_lr), foreach=foreach)
    counter = CompileCounterWithBackend("aot_eager")
    step, rates = torch.compile(optimizer.step, fullgraph=True, backend=counter), RATES[2:]
    decayed(optimizer, rates[:3], step), decayed(optimizer, rates[3:5])
    assert decayed(optimizer, rates[5:], step) == left_by(rates)
    assert counter.frame_count <= graphs and not optimizer.param_groups[0]["capturable"]
    assert type(optimizer.state_dict()["param_groups"][0]["max_lr_snapshot"]) is float


@pytest.mark.parametrize("as_lr", [float, torch.tensor])
def test_the_peak_of_one_cycle_is_saved(as_lr):
    first, rates = adamite.AdamW(ones(), **with_rate(as_lr)), []
    scheduler = torch.optim.lr_scheduler.OneCycleLR(first, 0.1, total_steps=20)
    for _ in range(12):
        rates.append(float(first.param_groups[0]["lr"]))
        decayed(first, rates[-1:]), scheduler.step()
    resumed = adamite.AdamW(copy.deepcopy(params_of(first)), **with_rate(as_lr))
    peak = resumed.param_groups[0]["max_lr_snapshot"]
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert resumed.param_groups[0]["max_lr_snapshot"] == max(rates) == pytest.approx(0.1)
    # A captured graph holds on to the tensor.
    assert (resumed.param_groups[0]["max_lr_snapshot"] is peak) == (as_lr is torch.tensor)
    for optimizer in (resumed, pickle.loads(pickle.dumps(first))):
        assert decayed(optimizer, [0.03]) == left_by([*rates, 0.03])


@pytest.mark.parametrize("arguments", [{"foreach": False}, {"differentiable": True}], ids=str)
def test_the_peak_of_a_tensor_rate_suits_a_parameter_without_dimensions(arguments):
    param = torch.ones((), requires_grad=True).clone() if "differentiable" in arguments else torch.ones(())
    optimizer = adamite.AdamW([{"params": [param], **arguments}], **with_rate(torch.tensor), **arguments)
    for rate in RATES:
        param.grad = torch.zeros(())
        optimizer.param_groups[0]["lr"] = torch.tensor(rate, requires_grad="differentiable" in arguments)
        optimizer.step()
    assert param.item() == left_by(RATES)


def test_a_file_whose_rate_is_above_its_peak_goes_on_with_ordinary_decay():
    """Release 0.3.0 never raised the peak."""
    saved = adamite.AdamW(ones(), **CORRECTED).state_dict()
    saved["param_groups"][0]["lr"] = 0.1
    (optimizer := adamite.AdamW(ones())).load_state_dict(saved)
    assert decayed(optimizer, [0.1, 0.05]) == left_by([0.1, 0.05])


def test_a_rule_of_ones_own_keeps_the_names_for_itself():
    class Own(adamite.Optimizer):
        @staticmethod
        def update_rule(p, g, state, group):
            return p - (2 if group["caution"] == "double" else 1)

    (param,) = params_of(train(Own([torch.zeros(1, requires_grad=True)], {"caution": "double"}), 1))
    assert param == -2
    with pytest.raises(TypeError, match="unexpected keyword argument 'caution'"):
        Own([param], {}, caution=True)


def test_only_the_decays_take_a_sparse_gradient():
    options = {"sparse": "lazy", "cautious_weight_decay": True, "corrected_weight_decay": True}
    fused, single = (
        adamite.AdamW(parameters([(ROWS, 3)]), **options, **DECAY, foreach=x) for x in (None, False)
    )
    assert_agree(train_rows(fused, 3), train_rows(single, 3))
    with pytest.raises(RuntimeError, match="cannot take a sparse gradient"):
        train_rows(adamite.AdamW(parameters([(ROWS, 3)]), sparse="lazy", caution=True), 1)


def test_the_refusal_to_clip_in_backward_names_the_way_that_works():
    with pytest.raises(ValueError, match="clipping_threshold"):
        adamite.step_in_backward(adamite.AdamW(parameters(), max_grad_norm=1))
    optimizer = adamite.AdamW(params := parameters())
    handle = adamite.step_in_backward(optimizer)
    with pytest.raises(ValueError, match="clipping_threshold"):
        optimizer.max_grad_norm = 1
    params[0].sum().backward()
    torch.nn.utils.clip_grad_norm_(params, 0.1)
    with pytest.raises(RuntimeError, match="clipping_threshold"):
        optimizer.step()
    handle.remove()


@pytest.mark.parametrize("arguments", [{"differentiable": True}, {"foreach": True}], ids=str)
def test_autograd_and_dynamo_call_the_rule_itself(arguments):
    params = [param.clone() if "differentiable" in arguments else param for param in parameters()]
    optimizer = adamite.AdamW([{"params": params, **arguments}], **arguments, **DECAY, **ALL)
    torch.compiler.reset()
    step = (
        torch.compile(optimizer.step, fullgraph=True, backend="eager")
        if "foreach" in arguments
        else optimizer.step
    )
    for number in range(3):
        give_gradients(params, number)
        step()
    torch.testing.assert_close(params, params_of(train(adamite.AdamW(parameters(), **DECAY, **ALL), 3)))


def test_the_patch_and_from_torch_pass_them_on():
    with adamite.patch(**ALL):
        patched = torch.optim.AdamW(parameters(), **DECAY)
    converted = adamite.from_torch(torch.optim.AdamW(parameters(), **DECAY), **ALL)
    expected = params_of(train(adamite.AdamW(parameters(), **DECAY, **ALL), 3))
    assert_identical([params_of(train(x, 3)) for x in (patched, converted)], [expected] * 2)


def test_from_torch_finds_the_peak_rate_that_a_warm_up_has_overwritten():
    theirs = torch.optim.AdamW(parameters(), lr=(lr := torch.tensor(0.5)))
    torch.optim.lr_scheduler.LinearLR(theirs, 0.01)
    (group,) = adamite.from_torch(theirs, corrected_weight_decay=True).param_groups
    assert group["max_lr_snapshot"] == 0.5 and group["lr"] is lr
