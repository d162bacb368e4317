"""Each class and option beside the package that it replaces: results, checkpoints and `from_torch`."""

import copy
from functools import partial

import bitsandbytes
import lion_pytorch
import pytest
import pytorch_optimizer
import schedulefree
import torch
from helpers import assert_identical, assert_unchanged, draw, parameters, params_of, snapshot, through_a_file
from packages import timms

import adamite

F64 = torch.float64
MATRICES = [(16, 9), (4, 11), (6, 6)]
# No rate of `run` is above this one. There, timm's corrected decay would exceed ordinary decay.
DECAY = {"lr": 0.04, "weight_decay": 0.3}
ALL_THREE = {"caution": True, "corrected_weight_decay": True, "clipping_threshold": 0.7}
SLOW = {"betas": (0.9, 0.99, 0.999), "alpha": 3.0}


def same(ours, theirs, **settings):
    return ours, DECAY | settings, theirs, DECAY | settings


def timm(name):
    return lambda params, **settings: timms(name)(params, **settings)


def ademamix(ours, theirs):
    return adamite.AdEMAMix, DECAY | SLOW | ours, pytorch_optimizer.AdEMAMix, DECAY | SLOW | theirs


# Our class and its arguments, then theirs.
CASES = {
    **{key: same(adamite.AdamW, timm("AdamWLegacy"), **{key: x}) for key, x in ALL_THREE.items()},
    "all three": same(adamite.AdamW, timm("AdamWLegacy"), **ALL_THREE, amsgrad=True, maximize=True),
    "Lion": same(adamite.Lion, lion_pytorch.Lion),
    "timm's Lion": same(adamite.Lion, timm("Lion"), caution=True, corrected_weight_decay=True, maximize=True),
    "AdEMAMix": ademamix({}, {"weight_decouple": True}),
    "AdEMAMix, L2": ademamix({"decoupled_weight_decay": False}, {}),
    "AdEMAMix, warm-up": ademamix(
        {"t_alpha": 9, "t_beta3": 9}, {"weight_decouple": True, "t_alpha_beta3": 9}
    ),
    "schedule-free": same(adamite.AdamWScheduleFree, schedulefree.AdamWScheduleFree),
    "schedule-free, warm-up": same(
        adamite.AdamWScheduleFree, schedulefree.AdamWScheduleFree, warmup_steps=9, r=0.5, weight_lr_power=1
    ),
    "Muon": same(adamite.Muon, torch.optim.Muon),
    "Muon, other settings": same(
        adamite.Muon,
        torch.optim.Muon,
        nesterov=False,
        momentum=0.8,
        ns_steps=3,
        adjust_lr_fn="match_rms_adamw",
    ),
}
every_case = pytest.mark.parametrize("case", CASES)


def build(kind, params, **settings):
    first, *rest = params
    optimizer = kind([{"params": [first], "lr": 0.03}, {"params": rest}], **settings)
    getattr(optimizer, "train", list)()
    return optimizer


def run(optimizer, steps):
    """With a rate that rises and falls, spikes, and rows without a gradient."""
    for step in steps:
        for number, group in enumerate(optimizer.param_groups):
            group["lr"] = 0.01 * (1 + number + step % 5) / 2
        for index, param in enumerate(params_of(optimizer)):
            grad = draw(param.shape, param.dtype, 1000 * step + index + 7) * (30 if step % 6 == 5 else 1)
            grad[step % 2 :: 2] *= index
            param.grad = grad.to(param.device)
        optimizer.step()
    return optimizer


def copies(optimizer):
    return [torch.nn.Parameter(param.detach().clone()) for param in params_of(optimizer)]


def assert_level(ours, theirs, tolerance=1e-12):
    close = partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance, check_device=False)
    close(params_of(ours), params_of(theirs))
    for own, other in zip(params_of(ours), params_of(theirs)):
        arrays = theirs.state[other].keys() - {"step"}
        assert arrays == ours.state[own].keys() - {"step"}
        close(
            {key: ours.state[own][key] for key in arrays}, {key: theirs.state[other][key] for key in arrays}
        )


@every_case
@pytest.mark.parametrize(("dtype", "tolerance"), [(F64, 1e-12), (torch.float32, 2e-5)], ids=["f64", "f32"])
def test_it_computes_what_its_oracle_does(path, case, dtype, tolerance, request):
    if path.arguments.get("foreach") is not False:  # That path of Muon's has torch's own rounding.
        request.getfixturevalue("exact_muon")
    kind, settings, oracle, their_settings = CASES[case]
    arguments = {
        k: x for k, x in path.arguments.items() if "Muon" not in case or k not in ("fused", "backend")
    }
    ours = run(build(kind, path.params(MATRICES, dtype), **settings, **arguments), range(14))
    theirs = run(build(oracle, path.params(MATRICES, dtype), **their_settings), range(14))
    assert_level(ours, theirs, tolerance)


def test_muon_has_torchs_groups_and_one_matrix_at_a_time_its_bits():
    ours, theirs = (run(build(x.Muon, parameters(MATRICES)), range(6)) for x in (adamite, torch.optim))
    plain = run(build(adamite.Muon, parameters(MATRICES), foreach=False), range(6))
    assert_identical(params_of(plain), params_of(theirs))
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]


@every_case
@pytest.mark.parametrize("way", ["file", "from_torch"])
@pytest.mark.filterwarnings("error", "ignore:loading changes the weight decay")
def test_a_run_of_the_oracles_goes_on_by_the_same_maths(case, way, exact_muon):
    kind, _, oracle, settings = CASES[case]
    theirs = run(build(oracle, parameters(MATRICES, F64), **settings), range(5))
    if way == "file":
        ours = build(kind, copies(theirs))
        ours.load_state_dict(through_a_file(theirs.state_dict()))
    else:
        original = run(build(oracle, parameters(MATRICES, F64), **settings), range(5))
        ours = adamite.from_torch(original)
        assert type(ours) is kind
    assert_level(run(ours, range(5, 12)), run(theirs, range(5, 12)))
    assert ("stacked" if kind is adamite.Muon else "default on cpu") in adamite.explain(ours)


@every_case
def test_a_step_that_was_bound_before_the_conversion_steps_the_result(case):
    _, _, oracle, settings = CASES[case]
    original, other = (run(build(oracle, parameters(MATRICES, F64), **settings), range(2)) for _ in range(2))
    step, results = original.step, [adamite.from_torch(x, ema_decay=0.5) for x in (original, other)]
    for result, make_step in zip(results, (step, results[1].step)):
        for param in params_of(result):
            param.grad = draw(param.shape, F64, 2)
        assert make_step(lambda: 1.5) == 1.5
    assert_identical(*[[params_of(x), x.state_dict()["state"]] for x in results])


@pytest.mark.parametrize("case", [case for case in CASES if "AdEMAMix" not in case])
def test_the_oracle_continues_our_run(case, exact_muon):
    kind, settings, oracle, _ = CASES[case]
    ours = run(build(kind, parameters(MATRICES, F64), **settings), range(5))
    theirs = build(oracle, copies(ours))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    assert_level(run(ours, range(5, 12)), run(theirs, range(5, 12)))


@pytest.mark.parametrize(
    "oracle",
    [
        partial(lion_pytorch.Lion, lr=0.02, weight_decay=0.01, decoupled_weight_decay=True),
        partial(pytorch_optimizer.AdEMAMix, maximize=True),
    ],
    ids=["lion-pytorch", "pytorch-optimizer"],
)
def test_from_torch_keeps_what_is_not_in_the_groups(oracle):
    original, theirs = (run(build(oracle, parameters(MATRICES, F64)), range(3)) for _ in range(2))
    assert_level(run(adamite.from_torch(original), range(3, 6)), run(theirs, range(3, 6)))


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("way", ["file", "from_torch"])
def test_a_run_of_bitsandbytes_ademamix_goes_on(bits, way):
    settings = DECAY | SLOW | {"t_alpha": 5, "t_beta3": 8, "optim_bits": bits, "min_8bit_size": 1}
    original, theirs = (
        run(build(bitsandbytes.optim.AdEMAMix, parameters([(32, 16), (16, 16)]), **settings), range(4))
        for _ in range(2)
    )
    if way == "file":
        ours = build(adamite.AdEMAMix, copies(original))
        ours.load_state_dict(through_a_file(original.state_dict()))
    else:
        ours = adamite.from_torch(original)
    # In 8 bits they differ from the second step on, because only bitsandbytes rounds its state again.
    steps = range(4, 10 if bits == 32 else 5)
    torch.testing.assert_close(params_of(run(ours, steps)), params_of(run(theirs, steps)))


def test_schedule_free_counts_for_a_whole_group_as_its_oracle_does():
    pair = [
        build(x.AdamWScheduleFree, parameters(MATRICES, F64), warmup_steps=4) for x in (adamite, schedulefree)
    ]
    for optimizer in pair:
        for step in range(9):
            for index, param in enumerate(params_of(optimizer)):
                param.grad = draw(param.shape, F64, step) if step > index and step % 3 != index else None
            optimizer.step()
    assert_level(*pair)
    for ours, theirs in zip(*[optimizer.param_groups for optimizer in pair]):
        shared = theirs.keys() - {"params", "foreach"}
        assert {key: ours[key] for key in shared} == {key: theirs[key] for key in shared}
        assert type(ours["k"]) is int

    for optimizer in pair:
        optimizer.eval()
    torch.testing.assert_close(*map(params_of, pair), rtol=1e-12, atol=1e-12)
    resumed = adamite.AdamWScheduleFree(
        [{"params": x["params"]} for x in copy.deepcopy(pair[1]).param_groups]
    )
    resumed.load_state_dict(through_a_file(pair[1].state_dict()))
    resumed.train(), pair[1].train()
    assert_level(run(resumed, range(3)), run(pair[1], range(3)))


OTHERS = {
    "AdamW": torch.optim.AdamW,
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "Lion": lion_pytorch.Lion,
    "Lion with L2": partial(pytorch_optimizer.Lion, weight_decay=0.1, weight_decouple=False),
    "AdEMAMix": pytorch_optimizer.AdEMAMix,
    "AdEMAMix with fixed decay": partial(pytorch_optimizer.AdEMAMix, fixed_decay=True),
    "AdEMAMix with caution": partial(pytorch_optimizer.AdEMAMix, cautious=True),
    "AdamWScheduleFree": schedulefree.AdamWScheduleFree,
    "RAdamScheduleFree": schedulefree.RAdamScheduleFree,
    "Muon": torch.optim.Muon,
    "Muon of timm": timm("Muon"),
    "Adam of bitsandbytes": bitsandbytes.optim.AdamW,
}


@pytest.mark.parametrize("saver", OTHERS)
def test_the_file_of_another_algorithm_is_refused(saver):
    saved = run(build(OTHERS[saver], parameters(MATRICES)), range(2)).state_dict()
    for name in {"Lion", "AdEMAMix", "AdamWScheduleFree", "Muon"} - {saver}:
        ours = run(build(getattr(adamite, name), parameters(MATRICES)), range(1))
        before = snapshot(ours)
        with pytest.raises(ValueError, match="cannot load"):
            ours.load_state_dict(saved)
        assert_unchanged(ours, before)


@pytest.mark.parametrize("saver", ["Lion", "AdEMAMix", "AdamWScheduleFree", "Muon"])
def test_adamw_refuses_their_files(saver):
    saved = run(build(getattr(adamite, saver), parameters(MATRICES)), range(2)).state_dict()
    with pytest.raises(ValueError, match="cannot load"):
        build(adamite.AdamW, parameters(MATRICES)).load_state_dict(saved)


def test_from_torch_refuses_a_subclass_of_an_oracle():
    with pytest.raises(TypeError, match=r"not a \w+\.Own"):
        adamite.from_torch(type("Own", (lion_pytorch.Lion,), {})(parameters()))
