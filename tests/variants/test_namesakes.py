"""SGD, RMSprop, Adagrad, Adamax, Adadelta, ASGD, Rprop and both Adafactors, against their namesakes."""

import copy
import importlib
import inspect
import math
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    AverageOracle,
    assert_agree,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    snapshot,
    through_a_file,
    train,
)
from namesakes import CASES, ELEMENTWISE, OF_TORCH
from torch._dynamo.testing import CompileCounter
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import adamite

BF16 = torch.bfloat16
SHAPES = [(5, 7), (33,), (2, 3, 4), ()]


def each(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def assert_same_run(ours, theirs, **tolerance):
    """The weights, and the state as it is saved. Only the values' types may differ, as 1 does from 1.0."""
    actual, expected = ({"params": params_of(x), "state": x.state_dict()["state"]} for x in (ours, theirs))
    torch.testing.assert_close(actual, expected, check_device=False, **tolerance)


def assert_same_weights(optimizer, other):
    torch.testing.assert_close(params_of(optimizer), params_of(other), check_device=False)


@each(CASES)
def test_every_path_computes_what_its_namesake_does(path, case):
    # Only the CPU's kernel takes a mean over rows or columns.
    wanted = {"fused", "backend"} if case.is_factored and (path.is_cuda or path.is_mocked) else set()
    arguments = {key: value for key, value in path.arguments.items() if key not in wanted}
    ours, theirs = case.ours(path.params(SHAPES), **arguments), case.theirs(parameters(SHAPES))
    for step in range(6):
        for optimizer in (ours, theirs):
            give_gradients(params := params_of(optimizer), step)
            params[step % 2].grad = None
            optimizer.step()
            if optimizer.param_groups[0]["lr"] is not None:
                optimizer.param_groups[0]["lr"] *= 0.9
    assert_same_run(ours, theirs)
    assert case.is_factored or "whole tensors" not in paths_taken(ours)


@each(OF_TORCH)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_wide_and_complex_parameters_with_maximize(case, dtype):
    ours, theirs = (build(parameters(SHAPES, dtype), maximize=True) for build in (case.ours, case.theirs))
    if case.is_factored and dtype.is_complex:
        with pytest.raises(RuntimeError, match=r"parameter 0.*does not support complex parameters"):
            train(ours, 1)
        assert not ours.state
    else:
        assert_same_run(train(ours, 5), train(theirs, 5))


@each(CASES)
def test_it_has_the_signature_and_the_groups_of_its_namesake(case):
    ours, theirs = case.ours(parameters()), case.theirs(parameters())
    own, wanted = (inspect.signature(type(x)).parameters for x in (ours, theirs))
    assert [(x.name, x.kind, x.default) for x in own.values() if x.name in wanted] == [
        (x.name, x.kind, x.default) for x in wanted.values()
    ]
    assert ours.defaults == theirs.defaults
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    assert ours.state_dict()["state"].keys() == theirs.state_dict()["state"].keys()
    if case in OF_TORCH.values():
        assert isinstance(ours, type(theirs)) and getattr(adamite.optim, case.name) is type(ours)


@each(CASES)
def test_checkpoints_move_both_ways(case):
    expected = train(case.theirs(parameters(SHAPES)), 9)
    optimizer = train(case.theirs(parameters(SHAPES)), 3)
    for turn, build in enumerate((case.ours, case.theirs), 1):
        saved, optimizer = through_a_file(optimizer.state_dict()), build(params_of(optimizer))
        optimizer.load_state_dict(saved)
        train(optimizer, 3, 3 * turn)
    assert_same_run(optimizer, expected)


@each(CASES)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoints_move_both_ways(case, tmp_path):
    expected = train(case.theirs(parameters(SHAPES)), 9)
    model = torch.nn.ParameterList(parameters(SHAPES))
    optimizer = train(case.theirs(model.parameters()), 3)
    for turn, build in enumerate((case.ours, case.theirs), 1):
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / str(turn))
        model.zero_grad()
        weights, optimizer = copy.deepcopy(model.state_dict()), build(model.parameters())
        dcp.load(saved := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path / str(turn))
        set_optimizer_state_dict(model, optimizer, saved), model.load_state_dict(weights)
        train(optimizer, 3, 3 * turn)
    assert_same_run(optimizer, expected)


@each(CASES)
def test_another_algorithms_checkpoint_is_refused(case):
    optimizer = train(case.ours(parameters()), 1)
    before = snapshot(optimizer)
    others = [x.theirs for x in CASES.values() if x.name != case.name]
    for build in (*others, torch.optim.Adam):
        with pytest.raises(ValueError, match="cannot load"):
            optimizer.load_state_dict(train(build(parameters()), 1).state_dict())
    assert_unchanged(optimizer, before)


@each(CASES)
@pytest.mark.parametrize(
    ("dtype", "options"), [(BF16, {}), (torch.float16, {"master_weights": True, "ema_decay": 0.9})], ids=str
)
def test_a_resumed_or_pickled_16_bit_run_has_the_same_bits(case, dtype, options):
    optimizer = train(case.ours(parameters(SHAPES, dtype), **options), 3)
    resumed, pickled = case.ours(copy.deepcopy(params_of(optimizer))), pickle.dumps(optimizer)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    case.theirs(params_of(optimizer)).load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, 3, 3)
    for other in (resumed, pickle.loads(pickled)):
        assert_same_bits(train(other, 3, 3), optimizer)


@each(OF_TORCH)
def test_the_export_for_torch_has_none_of_our_options(case):
    optimizer = train(case.ours(parameters(), ema_decay=0.9, master_weights=True), 3)
    theirs = case.theirs(params_of(optimizer))
    theirs.load_state_dict(exported := adamite.torch_state_dict(optimizer))
    expected = train(case.theirs(parameters()), 5)
    assert exported["param_groups"] == expected.state_dict()["param_groups"]
    assert_same_weights(train(theirs, 2, 3), expected)


@each(CASES)
def test_master_weights_follow_float32(case):
    narrow = case.ours(parameters(SHAPES, BF16), master_weights=True)
    wide = case.ours([torch.nn.Parameter(x.detach().float()) for x in params_of(narrow)])
    for step in range(5):
        give_gradients(params_of(narrow), step)
        for param, other in zip(params_of(wide), params_of(narrow)):
            param.grad = other.grad.float()
        narrow.step(), wide.step()
    torch.testing.assert_close([*narrow.master_parameters()], params_of(wide))


SMALL_RATES = {
    "plain SGD": {"lr": 5e-4},
    "SGD": {"lr": 5e-5, "weight_decay": 0},
    "RMSprop": {"lr": 5e-4, "alpha": 0.999, "weight_decay": 0},
    "centered RMSprop": {"lr": 2e-4, "alpha": 0.999},
    "Adagrad": {"lr": 0.02, "lr_decay": 0, "weight_decay": 0},
    "Adamax": {"lr": 1e-3, "weight_decay": 0},
    "Adadelta": {"lr": 0.05, "rho": 0.999, "weight_decay": 0},
    "ASGD": {"lr": 1e-3, "lambd": 0, "t0": 3000, "weight_decay": 0},
    "Rprop": {"lr": 3e-4, "step_sizes": (3e-4, 1e-3)},
    "Adafactor": {"lr": 5e-4, "weight_decay": 0},
    "Trainer's Adafactor": {"lr": 5e-4},
}


@pytest.mark.parametrize("label", SMALL_RATES)
def test_bfloat16_keeps_up_with_float32_for_ten_thousand_steps(label):
    """Weights near 1 go to a target through noise, by steps that rounding to nearest would lose."""
    generator = torch.Generator().manual_seed(0)
    target, noises = (
        torch.rand(16, 32, generator=generator) + 1.5,
        torch.randn(997, 16, 32, generator=generator),
    )
    noises -= noises.mean(0)
    params = [torch.ones(16, 32, dtype=dtype, requires_grad=True) for dtype in (BF16, torch.float32)]
    optimizer = CASES[label].ours(params, **SMALL_RATES[label])
    for pick in torch.randint(len(noises), (10_000,), generator=generator).tolist():
        for param in params:
            param.grad = (param.detach() - target + noises[pick]).to(param.dtype)
        optimizer.step()
    narrow, wide = (optimizer.state.get(param, {}).get("ax", param).detach().float() for param in params)
    assert (wide - target).abs().mean() < 0.1  # The run has arrived, from a distance of 1.
    assert (narrow - wide).mean().abs() < 0.01 and (narrow - wide).std() < 0.07
    for key, value in optimizer.state.get(params[1], {}).items():
        if key not in ("momentum_buffer", "exp_avg", "grad_avg", "prev"):  # Those are mostly noise.
            narrow_mean = optimizer.state[params[0]][key].float().mean().item()
            assert narrow_mean == pytest.approx(value.mean().item(), rel=0.03)


@pytest.mark.parametrize(
    ("label", "options", "size"),
    [
        *[("plain SGD", {}, 0), ("SGD", {}, 2), ("RMSprop", {}, 2), ("centered RMSprop", {}, 12)],
        *[("Adagrad", {}, 4), ("Adagrad", {"state_dtype": BF16}, 2), ("ASGD", {}, 4), ("Rprop", {}, 4)],
        *[("Adamax", {}, 4), ("Adadelta", {}, 6), ("Adadelta", {"master_weights": False}, 4)],
    ],
    ids=str,
)
def test_the_bytes_of_state_for_a_bfloat16_weight_are_the_manuals(label, options, size):
    (state,) = train(CASES[label].ours(parameters([(10,)], BF16), **options), 1).state.values()
    assert sum(x.nbytes for x in state.values() if x.dim()) == 10 * size


@each(CASES)
def test_it_clips_skips_measures_and_leaves_the_gradients_alone(case):
    optimizer = case.ours(parameters(), max_grad_norm=1.0, skip_nonfinite=True, track_norms=True)
    expected = case.theirs(parameters())
    for step in range(5):
        give_gradients(params_of(optimizer), step), give_gradients(params_of(expected), step)
        before = [param.detach().clone() for param in params_of(optimizer)]
        if step in (0, 2):
            params_of(optimizer)[1].grad[0] = math.nan
            optimizer.step()
            assert_identical(params_of(optimizer), before)
            continue
        optimizer.step()
        assert_identical([p.grad for p in params_of(optimizer)], [p.grad for p in params_of(expected)])
        torch.nn.utils.clip_grad_norm_(params_of(expected), 1.0), expected.step()
    assert_same_run(optimizer, expected)
    moves = [(param - old).norm().item() for param, old in zip(params_of(optimizer), before)]
    assert [x["update_norm"] for x in adamite.statistics(optimizer).values()] == pytest.approx(
        moves, rel=1e-3
    )


@each(CASES)
def test_it_steps_in_backward_and_keeps_an_average(case):
    optimizer, expected = case.ours(parameters(), ema_decay=0.5), case.theirs(parameters())
    handle, average = adamite.step_in_backward(optimizer), AverageOracle(optimizer, 0.5)
    for step in range(3):
        train(expected, 1, step)
        sum((own * other.grad).sum() for own, other in zip(*map(params_of, (optimizer, expected)))).backward()
        assert_same_weights(optimizer, expected)
        optimizer.step(), average.update()
    average.check(), handle.remove()


@each(CASES)
def test_state_that_is_made_early_changes_nothing(case):
    adamite.init_state(early := case.ours(parameters()))
    expected = case.ours(parameters())
    if early.defaults["lr"] is not None:
        for optimizer in (early, expected):
            torch.optim.lr_scheduler.LinearLR(optimizer, 0.5)
    assert_same_bits(train(early, 3), train(expected, 3))


@each(CASES)
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_state_that_is_made_early_can_be_saved_and_loaded_in_place(case, steps, tmp_path):
    adamite.init_state(first := case.ours(parameters()))
    dcp.save({"optimizer": train(first, steps)}, checkpoint_id=tmp_path)
    resumed, copied = (case.ours(copy.deepcopy(params_of(first))) for _ in range(2))
    adamite.init_state(resumed), dcp.load({"optimizer": resumed}, checkpoint_id=tmp_path)
    copied.load_state_dict(through_a_file(first.state_dict()))
    train(first, 2, steps)
    for other in (resumed, copied):
        assert_identical(params_of(train(other, 2, steps)), params_of(first))


@each(CASES)
def test_it_compiles_into_one_graph(case):
    torch.compiler.reset()
    optimizer, expected, counter = case.ours(parameters()), case.ours(parameters()), CompileCounter()
    step = torch.compile(optimizer.step, backend=counter, fullgraph=True)
    for number in range(4):
        give_gradients(params_of(optimizer), number)
        step()
    assert counter.frame_count == 1
    assert_same_bits(optimizer, train(expected, 4))


@each(ELEMENTWISE)
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_the_gpu_step_can_be_captured(gpu, case, dtype):
    settings = {"capturable": True, "max_grad_norm": 5.0, "skip_nonfinite": True}
    optimizer, expected = (case.ours(parameters(dtype=dtype, device=gpu.device), **settings) for _ in "ab")
    train(optimizer, 1), train(expected, 1)
    assert paths_taken(optimizer) == {"triton"}

    def iteration():
        yield
        optimizer.step()

    replay = gpu.capture(iteration)
    for _ in range(3):
        replay(), expected.step()
    assert_same_bits(optimizer, expected)


def unrolled(build, start, grads, lr):
    """Return the weight after some differentiable steps, whose gradients depend on it."""
    weight = start.clone()
    optimizer = build([weight], lr=lr, differentiable=True)
    for grad in grads:
        weight.grad = grad + 0.1 * weight.clone()
        optimizer.step()
    return weight


@pytest.mark.parametrize(
    "build",
    [
        *(case.ours for case in CASES.values() if "lr" in case.settings or not case.is_factored),
        adamite.AdEMAMix,
    ],
)
@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_differentiable_step_has_the_right_derivatives(build):
    start, grads = (x.detach().requires_grad_() for x in parameters([(2, 3), (3, 2, 3)], torch.float64))
    assert torch.autograd.gradcheck(lambda *inputs: unrolled(build, *inputs, 0.01), (start, grads))
    plain = build([weight := start.detach().clone()], lr=0.01)
    for grad in grads.detach():
        weight.grad = grad + 0.1 * weight
        plain.step()
    torch.testing.assert_close(unrolled(build, start, grads, 0.01), weight)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_muon_can_be_differentiated_too():
    """Its products are in bfloat16, so the oracle is the derivative of its formula in float64."""
    start, grads, probe = parameters([(4, 6), (1, 4, 6), (4, 6)], torch.float64)
    (actual,) = torch.autograd.grad((unrolled(adamite.Muon, start, grads, 1.0) * probe).sum(), grads)
    x = (g := grads[0] + 0.1 * start) / g.norm()
    for _ in range(5):
        x = 3.4445 * x + (-4.7750 * (gram := x @ x.T) + 2.0315 * gram @ gram) @ x
    (expected,) = torch.autograd.grad((-x * probe).sum(), grads)
    assert torch.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.98


@each(OF_TORCH)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_function_takes_what_torchs_class_gives_to_torchs(case, dtype):
    name = case.name.lower()
    module = importlib.import_module(getattr(torch.optim, case.name).step.__module__)
    ours, theirs = getattr(adamite.functional, name), getattr(module, name)
    own, wanted = (inspect.signature(x).parameters.values() for x in (ours, theirs))
    assert [(x.name, x.kind, x.default) for x in own] == [(x.name, x.kind, x.default) for x in wanted]
    with mock.patch.object(module, name, ours):
        optimizer = train(case.theirs(parameters(SHAPES, dtype)), 5)
    assert_agree(optimizer, train(case.theirs(parameters(SHAPES, dtype)), 5))


@each(CASES)
def test_numbers_as_people_write_them(case):
    written = case.ours(parameters(), **{key: np.array(value)[()] for key, value in case.settings.items()})
    assert_same_bits(train(written, 3), expected := train(case.ours(parameters()), 3))
    through_a_file(written.state_dict())
    if (lr := expected.defaults["lr"]) is not None:
        assert_agree(train(case.ours(parameters(), lr=torch.tensor([lr])), 3), expected)


@pytest.mark.parametrize(
    ("label", "settings", "message"),
    [
        ("SGD", {"dampening": 0.1}, "Nesterov momentum requires a momentum and zero dampening"),
        ("SGD", {"momentum": "0.9"}, "momentum"),
        ("SGD", {"clipping_threshold": 1.0}, "clipping_threshold"),
        ("SGD", {"state_dtype": "packed"}, "needs a pair of moments"),
        ("RMSprop", {"alpha": -1}, "Invalid alpha value: -1"),
        ("RMSprop", {"centered": "no"}, "centered"),
        ("centered RMSprop", {"state_dtype": BF16}, "state_dtype.*centered"),
        ("Adagrad", {"initial_accumulator_value": -1}, "Invalid initial_accumulator_value value: -1"),
        ("ASGD", {"t0": math.nan}, "t0"),
        ("Rprop", {"step_sizes": 1.0}, "step_sizes must be a pair"),
        ("Adafactor", {"eps": 1e-3}, "eps must be a pair"),
        ("Trainer's Adafactor", {"relative_step": True}, "Cannot combine manual `lr`"),
        ("Trainer's Adafactor", {"warmup_init": True}, "`warmup_init=True` requires"),
        ("Trainer's Adafactor", {"lr": None}, "needs an lr"),
    ],
)
def test_a_bad_setting_is_named(label, settings, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        train(CASES[label].ours(parameters(), **settings), 1)
