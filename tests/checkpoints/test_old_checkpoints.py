"""Checkpoints recorded from old releases of torch, timm and the original RAdam."""

import json

import numpy as np
import pytest
import torch
from helpers import (
    LIBRARIES,
    RECORDINGS,
    assert_agree,
    assert_are_nearest,
    assert_identical,
    loaded,
    parameters,
    params_of,
    paths_taken,
    train,
)

import adamite
from adamite.compat.timm import Nadam

FOLDER = RECORDINGS / "checkpoints"
CASES = json.loads((FOLDER / "index.json").read_text())["cases"]
# These say how a file is laid out, not that its program computed something else.
HARMLESS = {"timm_key_names", "liu_decoupled_decay"}


def cases(wanted=lambda case: True):
    return pytest.mark.parametrize("case", [pytest.param(c, id=c["name"]) for c in CASES if wanted(c)])


class Run:
    def __init__(self, case):
        self.case, self.arrays = case, dict(np.load(FOLDER / f"{case['name']}.npz"))
        self.count = self.arrays["has_grad"].shape[1]

    def params_after(self, steps):
        arrays = [
            self.arrays[f"p{i}.param"][steps - 1] if steps else self.arrays[f"p{i}.init"]
            for i in range(self.count)
        ]
        return [torch.nn.Parameter(torch.tensor(array)) for array in arrays]

    def groups(self, params):
        return [{"params": [params[i] for i in group["params"]]} for group in self.case["groups"]]

    def saved(self):
        return torch.load(FOLDER / f"{self.case['name']}.state_dict.pt", weights_only=True)

    def play(self, optimizer, params, first):
        """Yields the number of each finished step."""
        for step in range(first, self.case["steps"]):
            for i, param in enumerate(params):
                present = self.arrays["has_grad"][step, i]
                param.grad = torch.tensor(self.arrays[f"p{i}.grad"][step]) if present else None
            optimizer.step()
            yield step + 1

    def assert_follows(self, optimizer, params, first):
        for steps in self.play(optimizer, params, first):
            torch.testing.assert_close(params, self.params_after(steps), atol=1e-5, rtol=0)

    def resumed(self, library, saved):
        params = self.params_after(self.case["saved_after"])
        optimizer = getattr(library, self.case["family"])(self.groups(params))
        optimizer.load_state_dict(saved)
        return optimizer, params


pytestmark = pytest.mark.filterwarnings("ignore:loading changes the weight decay")


@cases(lambda case: HARMLESS.issuperset(case["quirks"]))
def test_continues_to_the_recorded_values(case):
    run = Run(case)
    optimizer, params = run.resumed(adamite, run.saved())
    run.assert_follows(optimizer, params, case["saved_after"])
    assert paths_taken(optimizer) == {"fused"}


@cases(lambda case: "amsgrad" not in case["name"])
def test_loads_into_packed_moments(case):
    run = Run(case)
    plain, _ = run.resumed(adamite, run.saved())
    params = run.params_after(case["saved_after"])
    packed = getattr(adamite, case["family"])(run.groups(params), state_dtype="packed")
    packed.load_state_dict(run.saved())
    assert len(packed.state) == len(plain.state)
    for ours, theirs in zip(packed.state.values(), plain.state.values()):
        assert_are_nearest(ours, theirs)
        assert ours["step"] == theirs["step"]

    list(run.play(packed, params, case["saved_after"]))
    assert paths_taken(packed) == {"fused"}


@cases(lambda case: not HARMLESS.issuperset(case["quirks"]))
def test_a_quirky_run_continues_with_todays_maths(case):
    run = Run(case)
    for_torch = run.saved()
    for group in for_torch["param_groups"] if "liu_decoupled_decay" in case["quirks"] else ():
        group["decoupled_weight_decay"] = True
    ours, theirs = run.resumed(adamite, run.saved()), run.resumed(torch.optim, for_torch)
    for _ in zip(run.play(*ours, case["saved_after"]), run.play(*theirs, case["saved_after"])):
        assert_agree(ours[0], theirs[0])


@cases(lambda case: HARMLESS.issuperset(case["quirks"]))
def test_setstate_migrates_as_a_load_does(case):
    run = Run(case)
    saved, params = run.saved(), run.params_after(case["saved_after"])
    groups = [old | new for old, new in zip(saved["param_groups"], run.groups(params))]
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    listed = [param for group in groups for param in group["params"]]
    state = {param: saved["state"][key] for param, key in zip(listed, keys) if key in saved["state"]}
    defaults = {key: value for key, value in groups[0].items() if key != "params"}

    kind = getattr(adamite, case["family"])
    optimizer = kind.__new__(kind)
    optimizer.__setstate__({"defaults": defaults, "state": state, "param_groups": groups})
    assert all(isinstance(state["step"], torch.Tensor) for state in optimizer.state.values() if state)
    run.assert_follows(optimizer, params, case["saved_after"])


@cases(lambda case: case["pickled"] and not case["quirks"] and "multi" not in case["name"])
def test_a_pickled_torch_optimizer_hands_over_its_state(case):
    run = Run(case)
    old = torch.load(FOLDER / f"{case['name']}.optimizer.pt", weights_only=False)
    run.assert_follows(*run.resumed(adamite, old.state_dict()), case["saved_after"])


def test_steps_of_every_kind_in_one_file(algorithm):
    original = train(getattr(adamite, algorithm)(parameters()), 3)
    saved = original.state_dict()
    saved["state"] = {
        1000 + key: state | {"step": step}
        for (key, state), step in zip(saved["state"].items(), (3, 3.0, torch.tensor([3.0])))
    }
    saved["param_groups"][0]["params"] = [1000, 1001, 1002]
    resumed = getattr(adamite, algorithm)(
        [torch.nn.Parameter(p.detach().clone()) for p in params_of(original)]
    )
    resumed.load_state_dict(saved)
    assert_agree(train(resumed, 2, 3), train(original, 2, 3), atol=0, rtol=0)


@cases(lambda case: case["name"].startswith("timm"))
@pytest.mark.parametrize("from_checkpoint", [False, True])
def test_timm_nadam_reproduces_timm(case, from_checkpoint):
    run, first = Run(case), case["saved_after"] if from_checkpoint else 0
    params = run.params_after(first)
    optimizer = Nadam([old | new for old, new in zip(case["groups"], run.groups(params))], **case["kwargs"])
    if from_checkpoint:
        optimizer.load_state_dict(run.saved())
    run.assert_follows(optimizer, params, first)


def test_timm_schedule_decay_is_momentum_decay():
    def groups(key):
        first, *rest = parameters()
        return [{"params": [first], key: 0.5}, {"params": rest}]

    ours = train(Nadam(groups("schedule_decay"), schedule_decay=0.1), 3)
    theirs = train(torch.optim.NAdam(groups("momentum_decay"), momentum_decay=0.1), 3)
    ours.param_groups[1]["schedule_decay"] = theirs.param_groups[1]["momentum_decay"] = 0.9
    assert_agree(train(ours, 3, 3), train(theirs, 3, 3))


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
