"""`from_torch`. The frameworks that need it are in `integrations/test_recipes.py`."""

import contextlib
import copy
import functools
import gc
import pickle
import types
import weakref

import pytest
import torch
from helpers import (
    ROWS,
    assert_agree,
    assert_are_nearest,
    assert_same_bits,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    snapshot,
    through_a_file,
    train,
    train_rows,
)
from torch.optim.optimizer import register_optimizer_step_post_hook

import adamite

pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning:torch.jit._script")


def in_groups(algorithm, **settings):
    first, second, third = zip("abc", parameters())
    groups = [
        {"params": [first], "weight_decay": 0.0, "lr_scale": 0.5},
        {"params": [second, third], "lr": 0.1},
    ]
    return getattr(torch.optim, algorithm)(groups, betas=(0.8, 0.95), eps=1e-5, weight_decay=0.1, **settings)


@pytest.mark.parametrize("steps", [0, 3])
def test_it_has_the_same_groups_and_continues_alike(algorithm, steps):
    theirs = train(in_groups(algorithm, maximize=True), steps)
    twin, before = copy.deepcopy(theirs), snapshot(theirs)
    ours = adamite.from_torch(theirs)
    assert type(ours) is getattr(adamite, algorithm)
    assert ours.defaults == theirs.defaults
    assert ours.state_dict()["param_groups"] == before["param_groups"]
    assert list(map(id, params_of(ours))) == list(map(id, params_of(theirs)))
    assert_same_bits(ours, twin)

    assert_agree(train(ours, 3, steps), train(twin, 3, steps))
    assert paths_taken(ours) == {"fused"}
    assert_unchanged(theirs, snapshot(ours))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("Adam", {"amsgrad": True, "decoupled_weight_decay": True}),
        ("NAdam", {"momentum_decay": 0.1, "decoupled_weight_decay": True}),
        ("AdamW", {"lr": torch.tensor(0.05)}),
    ],
    ids=str,
)
def test_each_classs_own_settings(algorithm, settings):
    theirs = train(in_groups(algorithm, **settings), 2)
    twin = copy.deepcopy(theirs)
    assert_agree(train(adamite.from_torch(theirs), 2, 2), train(twin, 2, 2))


def test_sparse_adam():
    theirs = train_rows(torch.optim.SparseAdam(parameters([(ROWS, 4)]), lr=0.1), 2)
    theirs.load_state_dict(theirs.state_dict())
    twin = copy.deepcopy(theirs)
    assert_agree(train_rows(adamite.from_torch(theirs), 2, 2), train_rows(twin, 2, 2))


@pytest.mark.parametrize(
    ("settings", "options", "path"),
    [
        ({"fused": True}, {}, "fused"),
        ({"fused": True}, {"master_weights": True, "ema_decay": 0.9}, "fused"),
        ({"fused": True, "foreach": False}, {}, "fused"),
        ({"foreach": True}, {}, "foreach"),
        ({"foreach": True}, {"foreach": None}, "fused"),
    ],
    ids=str,
)
def test_the_path_is_kept_unless_it_is_replaced(settings, options, path):
    ours = adamite.from_torch(train(in_groups("AdamW", **settings), 1), **options)
    assert paths_taken(train(ours, 1)) == {path}
    assert all(group.items() >= (settings | options).items() for group in ours.param_groups)


def test_options_shape_the_state_and_hold_for_every_group():
    theirs = train(in_groups("AdamW"), 3)
    theirs.param_groups[0]["ema_decay"] = 0.5
    state = theirs.state
    ours = adamite.from_torch(theirs, state_dtype="packed", ema_decay=0.9, max_grad_norm=1.0)
    for param in params_of(ours):
        assert_are_nearest(ours.state[param], state[param])
    assert [group.get("ema_decay") for group in ours.param_groups] == [0.9, 0.9]
    assert train(ours, 1).grad_norm > 1


def test_hooks_and_the_users_own_state_come_along():
    theirs, calls = train(in_groups("Adam"), 1), []
    theirs.state["rounds"], theirs.state[params_of(theirs)[0]]["mask"] = 7, torch.ones(2, dtype=torch.bool)
    theirs.register_step_pre_hook(lambda optimizer, *_: calls.append(type(optimizer)))
    theirs.register_state_dict_post_hook(lambda optimizer, saved: saved | {"note": 1})
    theirs.param_groups[1]["params"].pop(), theirs.param_groups[1]["param_names"].pop()
    ours = train(adamite.from_torch(theirs), 1)
    assert calls == [adamite.Adam] and ours.state_dict()["note"] == 1
    assert ours.state["rounds"] == 7 and ours.state[params_of(ours)[0]]["mask"].dtype == torch.bool
    assert len(ours.state) == 3


SCHEDULERS = {
    "ExponentialLR": lambda x: torch.optim.lr_scheduler.ExponentialLR(x, 0.5),
    "OneCycleLR": lambda x: torch.optim.lr_scheduler.OneCycleLR(x, 0.1, total_steps=10),
    "ReduceLROnPlateau": lambda x: torch.optim.lr_scheduler.ReduceLROnPlateau(x, patience=0),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("lr", [0.05, torch.tensor(0.05)], ids=["float", "tensor"])
def test_the_originals_scheduler_drives_the_result_through_loads_and_edits(name, lr):
    def run(convert):
        theirs = in_groups("AdamW", lr=copy.deepcopy(lr))
        scheduler, optimizer, rates = SCHEDULERS[name](theirs), convert(theirs), []
        for step in range(6):
            train(optimizer, 1, step)
            if step == 2:
                optimizer.load_state_dict(optimizer.state_dict())
                optimizer.param_groups[1]["lr"] = 0.3
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
            rates.append([(float(group["lr"]), group["betas"]) for group in optimizer.param_groups])
        return optimizer, rates

    (ours, rates), (theirs, expected) = run(adamite.from_torch), run(lambda theirs: theirs)
    assert rates == expected
    assert_agree(ours, theirs)


def test_it_also_drives_a_group_that_is_added_later_and_every_conversion():
    theirs = in_groups("AdamW")
    scheduler = SCHEDULERS["ExponentialLR"](theirs)
    first, second = adamite.from_torch(theirs, state_dtype="packed"), adamite.from_torch(theirs)
    second.add_param_group({"params": [("d", *parameters([(2,)]))], "lr": 1.0})
    train(second, 1), scheduler.step()
    assert [group["lr"] for group in second.param_groups] == [5e-4, 0.05, 0.5]
    assert [group["lr"] for group in first.param_groups] == [5e-4, 0.05]
    assert "state_dtype" not in second.param_groups[0]


OPTIONS = {"state_dtype": "packed", "ema_decay": 0.5, "max_grad_norm": 0.5}


def expected_after(steps):
    return train(adamite.from_torch(in_groups("AdamW"), **OPTIONS), steps)


def test_the_original_keeps_the_result_alive_and_is_copied_as_the_result():
    theirs = train(in_groups("AdamW"), 1)
    moment = weakref.ref(theirs.state[params_of(theirs)[0]]["exp_avg"])
    ours = weakref.ref(adamite.from_torch(theirs, **OPTIONS))
    gc.collect()
    twin = pickle.loads(pickle.dumps(theirs))
    assert moment() is None and type(twin) is adamite.AdamW and isinstance(theirs, torch.optim.AdamW)
    assert (type(twin.param_groups), type(twin.param_groups[0])) == (list, dict)
    train(theirs, 1, 1)
    assert_same_bits(train(twin, 1, 1), ours())
    del theirs
    gc.collect()
    assert ours() is None


def step_of_a_scheduled(theirs):
    torch.optim.lr_scheduler.StepLR(theirs, 100)
    return lambda *args, **kwargs: theirs.step(*args, **kwargs)


STEPS = {
    "looked up": lambda theirs: lambda *args, **kwargs: theirs.step(*args, **kwargs),
    "bound": lambda theirs: theirs.step,
    "by name": lambda theirs: functools.partial(torch.optim.AdamW.step, theirs),
    "scheduled": step_of_a_scheduled,
}


@pytest.mark.parametrize("way", STEPS)
def test_a_step_of_the_original_is_one_step_of_the_result(way, request):
    theirs, calls = in_groups("AdamW"), []
    step, early = STEPS[way](theirs), theirs.register_step_pre_hook(lambda *_: calls.append("early"))
    ours = adamite.from_torch(theirs, **OPTIONS)
    theirs.register_step_post_hook(lambda optimizer, *_: calls.append(optimizer))
    everywhere = register_optimizer_step_post_hook(lambda *_: calls.append("global"))
    request.addfinalizer(everywhere.remove)

    def closure(number):
        calls.append(torch.is_grad_enabled())
        give_gradients(params_of(ours), number)
        return number + 0.5

    assert step(lambda: closure(0)) == 0.5
    early.remove()
    assert step(closure=lambda: closure(1)) == 1.5
    assert calls == ["early", True, ours, "global", True, ours, "global"]
    assert_same_bits(ours, expected_after(2))


@pytest.mark.parametrize("is_patched", [False, True])
@pytest.mark.parametrize("is_bound", [False, True], ids=["looked up", "bound"])
def test_the_original_saves_loads_and_edits_the_result(is_bound, is_patched):
    with adamite.patch() if is_patched else contextlib.nullcontext():
        theirs = in_groups("AdamW")
    names = "step", "zero_grad", "state_dict", "load_state_dict", "add_param_group"
    held = types.SimpleNamespace(**{name: getattr(theirs, name) for name in names}) if is_bound else theirs
    ours = train(adamite.from_torch(theirs, **OPTIONS), 2)
    saved, weights = through_a_file(held.state_dict()), snapshot(ours)["params"]
    assert saved["param_groups"] == ours.state_dict()["param_groups"]

    train(ours, 2, 7), held.load_state_dict(saved)
    for param, weight in zip(params_of(ours), weights):
        param.data.copy_(weight)
    give_gradients(params_of(ours), 2), held.step()
    assert_same_bits(ours, expected_after(3))
    assert theirs.state is ours.state and theirs.grad_norm is ours.grad_norm

    held.add_param_group({"params": [("d", *parameters([(2,)]))]})
    give_gradients(params_of(ours), 3), held.step(), held.zero_grad()
    assert [(int(ours.state[p]["step"]), p.grad) for p in params_of(ours)] == [(4, None)] * 3 + [(1, None)]


@pytest.mark.parametrize(("before", "after"), [(None, None), (True, True), (True, None), (None, True)])
def test_a_scaler_that_steps_the_original_unscales_once_and_skips(before, after):
    theirs = in_groups("AdamW", fused=before)
    torch.optim.lr_scheduler.StepLR(theirs, 100)
    ours, expected = (adamite.from_torch(x, fused=after, **OPTIONS) for x in (theirs, in_groups("AdamW")))
    for optimizer in (theirs, expected):
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for number, factor in enumerate([1.0, torch.inf, 1.0]):
            give_gradients(params_of(optimizer), number, factor * scaler.scale(torch.ones(())).item())
            scaler.step(optimizer), scaler.update()
    assert_same_bits(ours, expected)
    assert ours.grad_norm == expected.grad_norm and [x["step"] for x in ours.state.values()] == [2] * 3
    assert not hasattr(ours, "found_inf")


@pytest.mark.parametrize("way", ["looked up", "scheduled"])
@pytest.mark.filterwarnings("ignore")
def test_a_compiled_function_that_steps_the_original_steps_the_result(way):
    torch.compiler.reset()
    step = torch.compile(STEPS[way](theirs := in_groups("AdamW")), backend="eager")
    ours = adamite.from_torch(theirs, **OPTIONS)
    for number in range(3):
        give_gradients(params_of(ours), number), step()
    assert_same_bits(ours, expected_after(3))


def test_a_second_conversion_goes_on_from_the_first_and_takes_its_place():
    theirs, twin, calls = in_groups("AdamW"), in_groups("AdamW"), []
    step, _ = theirs.step, theirs.register_step_pre_hook(lambda optimizer, *_: calls.append(optimizer))
    first = train(adamite.from_torch(theirs, ema_decay=0.5), 2)
    first.param_groups[0]["lr"] = train(twin, 2).param_groups[0]["lr"] = 0.3
    second = adamite.from_torch(theirs)
    give_gradients(params_of(second), 2), step()
    assert_agree(second, train(twin, 1, 2))
    assert calls == [first, first, second]
    dropped = weakref.ref(first)
    del first, calls[:]
    gc.collect()
    assert dropped() is None


def test_a_result_that_steps_in_backward_is_not_replaced():
    theirs = in_groups("AdamW")
    adamite.step_in_backward(adamite.from_torch(theirs))
    with pytest.raises(ValueError, match="steps in backward"):
        adamite.from_torch(theirs)


def test_an_option_of_one_conversion_does_not_reach_the_next():
    theirs = in_groups("AdamW")
    _first = adamite.from_torch(theirs, lr=0.7)
    assert adamite.from_torch(theirs).param_groups[1]["lr"] == 0.1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_scheduler_and_the_result_can_be_copied_together(duplicate):
    theirs = in_groups("AdamW")
    scheduler, ours = duplicate((SCHEDULERS["ReduceLROnPlateau"](theirs), adamite.from_torch(theirs)))
    scheduler.step(1.0), scheduler.step(1.0)
    assert ours.param_groups[1]["lr"] == pytest.approx(0.01)


class Cautious(torch.optim.AdamW):
    pass


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (torch.optim.LBFGS, r"other than LBFGS, .* not a torch\.optim\.lbfgs\.LBFGS$"),
        (Cautious, "Cautious; a subclass may compute something else"),
        (adamite.AdamW, "Adamite's own AdamW"),
        (list, r"not a builtins\.list"),
    ],
)
def test_other_classes_are_refused(kind, message):
    with pytest.raises(TypeError, match=message):
        adamite.from_torch(kind(parameters()))


def test_a_bad_option_is_refused_and_changes_nothing():
    theirs = train(in_groups("AdamW", amsgrad=True), 1)
    before = snapshot(theirs)
    for options, message in [({"ema": 0.9}, "'ema'"), ({"state_dtype": "packed"}, "amsgrad")]:
        with pytest.raises((TypeError, RuntimeError), match=message):
            adamite.from_torch(theirs, **options)
    assert_unchanged(theirs, before)


def test_amsgrad_can_be_turned_on_only_before_the_first_step():
    theirs = torch.optim.Adam(parameters())
    assert adamite.from_torch(theirs, amsgrad=True).param_groups[0]["amsgrad"]
    with pytest.raises(ValueError, match="cannot turn on amsgrad"):
        adamite.from_torch(train(torch.optim.Adam(parameters()), 1), amsgrad=True)
