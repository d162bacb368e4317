"""What programs written for torch.optim can see."""

import importlib.util
import inspect

import pytest
import torch
from helpers import (
    assert_agree,
    assert_identical,
    give_gradients,
    parameters,
    paths_taken,
    reference,
    run_code,
    train,
)

import adamite
from adamite import optim


def described(function, without=()):
    found = inspect.signature(function).parameters.values()
    return [(p.name, p.kind, p.default) for p in found if p.name not in without]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "NAdam", "RAdam", "SparseAdam"])
def test_signatures_and_groups_are_torchs(name):
    ours, theirs = getattr(adamite, name), getattr(torch.optim, name)
    added = {"options"} | ({"fused"} if name in ("NAdam", "RAdam") else set())
    assert described(ours, added) == described(theirs)
    params = parameters()
    assert isinstance(ours(params), theirs)
    assert ours.__name__ == theirs.__name__
    assert ours(params).defaults == theirs(params).defaults
    assert ours(params).state_dict() == theirs(params).state_dict()


@pytest.mark.parametrize("name", adamite.functional.__all__)
def test_functional_signatures_are_torchs(name):
    module = importlib.import_module(
        "torch.optim." + {"sparse_adam": "_functional", "adafactor": "_adafactor"}.get(name, name)
    )
    assert described(getattr(adamite.functional, name)) == described(getattr(module, name))


def test_state_has_torchs_keys_in_torchs_order(algorithm):
    params = parameters()
    theirs = train(reference(algorithm, params), 1).state_dict()["state"][0]
    ours = train(getattr(adamite, algorithm)(params), 1).state_dict()["state"][0]
    assert [(key, x.dtype, x.shape) for key, x in ours.items()] == [
        (key, x.dtype, x.shape) for key, x in theirs.items()
    ]


def test_options_that_do_not_shape_the_state_stay_out_of_checkpoints(algorithm):
    params = parameters()
    options = {"max_grad_norm": 1.0, "skip_nonfinite": True, "master_weights": False, "sparse": None}
    (ours,) = getattr(adamite, algorithm)(params, fused=True, **options).state_dict()["param_groups"]
    assert ours.keys() == reference(algorithm, params).param_groups[0].keys()


def test_optim_mirrors_torch_optim():
    from adamite.optim.adamw import AdamW, adamw
    from adamite.optim.lr_scheduler import StepLR
    from adamite.optim.swa_utils import AveragedModel

    assert (AdamW, adamw) == (adamite.AdamW, adamite.functional.adamw)
    assert (StepLR, AveragedModel) == (torch.optim.lr_scheduler.StepLR, torch.optim.swa_utils.AveragedModel)
    for name in set(torch.optim.__all__) - {"functional", "Optimizer"}:
        assert getattr(optim, name) is getattr(adamite, name, getattr(torch.optim, name))
    assert optim.Optimizer is torch.optim.Optimizer
    assert hasattr(optim, "functional") == hasattr(torch.optim, "functional")
    if theirs := getattr(torch.optim, "functional", None):  # It came with torch 2.16.
        for name in theirs.__all__:
            assert getattr(optim.functional, name) is getattr(adamite.functional, name, getattr(theirs, name))
    assert importlib.import_module("torch.optim.adamw").AdamW is not adamite.AdamW


def test_import_loads_no_compiler():
    code = "import sys, adamite; print([*{'llvmlite', 'triton', 'torch._dynamo'} & sys.modules.keys()])"
    assert run_code(code).strip() == "[]"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "fused"),
        ({"foreach": False}, "single-tensor"),
        ({"foreach": True}, "foreach"),
        ({"fused": True}, "fused"),
        ({"fused": True, "foreach": False}, "fused"),
        ({"fused": False}, "single-tensor"),
        ({"fused": False, "foreach": True}, "foreach"),
    ],
)
def test_arguments_choose_the_path(algorithm, arguments, expected):
    optimizer = getattr(adamite, algorithm)(parameters(), **arguments)
    assert paths_taken(optimizer) == {expected}
    assert paths_taken(train(optimizer, 1)) == {expected}


def test_fused_is_an_error_on_a_device_without_a_kernel():
    param = torch.zeros(3, device="meta", requires_grad=True)
    param.grad = torch.zeros_like(param)
    with pytest.raises(RuntimeError, match=r"parameter 0 of group 0: fused=True.*meta"):
        adamite.NAdam([param], fused=True).step()


def test_explain_gives_names_reasons_and_state_bytes():
    plain, strided = torch.zeros(10, requires_grad=True), torch.zeros(12)[::2].requires_grad_()
    optimizer = train(adamite.AdamW([("plain", plain), ("strided", strided)]), 1)
    optimizer.add_param_group({"params": [("frozen", torch.zeros(2))]})
    lines = [" ".join(line.split()) for line in adamite.explain(optimizer).splitlines()]
    assert lines[1:] == [
        "0 fused default on cpu float32 cpu 1 10 84 plain",
        "0 single-tensor param has gaps between its elements float32 cpu 1 6 52 strided",
        "1 none does not require a gradient float32 cpu 1 2 0 frozen",
        "total 3 18 136",
    ]


def test_explain_refuses_other_optimizers():
    with pytest.raises(TypeError, match="needs an Adamite optimizer"):
        adamite.explain(torch.optim.AdamW(parameters()))


def test_step_hooks_fire_once(algorithm):
    adamite.Adam(parameters())  # Wraps the base class's step first.
    optimizer, calls = getattr(adamite, algorithm)(parameters()), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))
    train(optimizer, 2)
    assert calls == ["pre", "post"] * 2


def test_global_step_hooks_fire():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    calls = []
    with register_optimizer_step_post_hook(lambda *_: calls.append("post")):
        train(adamite.AdamW(parameters()), 2)
    assert calls == ["post"] * 2


def test_the_profiler_sees_torchs_label():
    optimizer = adamite.AdamW(parameters())
    with torch.profiler.profile() as profile:
        train(optimizer, 1)
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.events()}


def test_a_subclass_can_override_step():
    class Halving(adamite.AdamW):
        def step(self, closure=None):
            self.param_groups[0]["lr"] /= 2
            return super().step(closure)

    params = parameters()
    theirs = reference("AdamW", params, lr=0.05)
    assert_agree(train(Halving(params, lr=0.1), 1), train(theirs, 1))


def test_empty_groups_and_no_gradients_leave_no_state(algorithm):
    optimizer = getattr(adamite, algorithm)([{"params": []}, {"params": parameters()}])
    optimizer.step()
    assert not optimizer.state


def functional_call(name, library, **changes):
    params = [param.detach() for param in parameters()]
    give_gradients(params, 0)
    moments = [[torch.full_like(param, 0.1) for param in params] for _ in range(3)]
    steps, products = ([torch.tensor(value) for _ in params] for value in (6.0, 0.1))
    arguments = {"params": params, "grads": [param.grad for param in params], "state_steps": steps}
    arguments |= {"exp_avgs": moments[0], "exp_avg_sqs": moments[1]}
    arguments |= {"beta1": 0.8, "beta2": 0.9, "lr": 0.1, "weight_decay": 0.1, "eps": 1e-6, "maximize": True}
    arguments |= {
        "nadam": {"mu_products": products, "momentum_decay": 0.01},
        "radam": {"decoupled_weight_decay": True},
    }.get(name, {"max_exp_avg_sqs": moments[2], "amsgrad": True})
    for _ in range(2):
        getattr(library, name)(**arguments | changes)
    return arguments


@pytest.mark.parametrize("name", ["adam", "adamw", "nadam", "radam"])
@pytest.mark.parametrize("flags", [{}, {"foreach": True}, {"foreach": False}, {"capturable": True}])
def test_functional_matches_torch_and_advances_the_steps(name, flags):
    ours = functional_call(name, adamite.functional, **flags)
    torch.testing.assert_close(ours, functional_call(name, importlib.import_module(f"torch.optim.{name}")))
    assert [step.item() for step in ours["state_steps"]] == [8] * 3


@pytest.mark.parametrize("name", ["adam", "adamw", "nadam", "radam"])
def test_functional_refuses_bad_lists(name):
    with pytest.raises(RuntimeError, match="`state_steps` argument must contain a list of singleton tensors"):
        functional_call(name, adamite.functional, state_steps=[1, 1, 1])
    with pytest.raises(ValueError, match="`grads` has 0 entries, but `params` has 3"):
        functional_call(name, adamite.functional, grads=[])
    with pytest.raises(RuntimeError, match="parameter 0: its exp_avg has shape"):
        functional_call(name, adamite.functional, exp_avgs=[torch.zeros(1) for _ in range(3)])


@pytest.mark.parametrize("name", ["adam", "adamw", "nadam", "radam"])
def test_functional_takes_stacked_counters_for_a_list(name):
    steps = torch.full((3,), 6.0)
    stacked = functional_call(name, adamite.functional, state_steps=steps)
    assert_identical(stacked["params"], functional_call(name, adamite.functional)["params"])
    assert steps.tolist() == [8] * 3


def test_functional_unscales_and_skips():
    skipped = functional_call("adam", adamite.functional, found_inf=torch.ones(()))
    torch.testing.assert_close(skipped["params"], parameters(), rtol=0, atol=0)
    assert [step.item() for step in skipped["state_steps"]] == [6] * 3

    plain = functional_call("adam", adamite.functional)
    grads = [grad * 8 for grad in plain["grads"]]
    scaled = functional_call("adam", adamite.functional, grads=grads, grad_scale=torch.tensor(8.0))
    torch.testing.assert_close(scaled["params"], plain["params"])


def test_a_subclass_can_use_the_obvious_attribute_names():
    class Counting(adamite.AdamW):
        def __init__(self, params):
            self._step, self.grad_norm, self.skipped_steps = 0, 1.5, 2
            super().__init__(params)

    params = parameters()
    theirs, ours = reference("AdamW", params), Counting(params)
    assert_agree(train(ours, 2), train(theirs, 2))
    assert (ours.grad_norm, ours.skipped_steps) == (1.5, 2)


def test_mirrored_modules_can_be_found():
    assert importlib.util.find_spec("adamite.optim.adam").name == "adamite.optim.adam"


def test_explain_before_a_lazy_module_is_initialized():
    assert paths_taken(adamite.Adam(torch.nn.LazyLinear(2).parameters())) == {"none"}
