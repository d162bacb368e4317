"""`AdamOptimizer` against recordings of Caffe2 itself."""

import copy
import json
import math
import warnings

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
    parameters,
    params_of,
    snapshot,
    through_a_file,
    train,
    train_rows,
)

from adamite.compat.caffe2 import AdamOptimizer, policies

FOLDER = RECORDINGS / "caffe2"
pytestmark = pytest.mark.filterwarnings("ignore:AdamOptimizer")


def recorded(file):
    return json.loads((FOLDER / file).read_text())["cases"]


def cases(file):
    return pytest.mark.parametrize("case", [pytest.param(case, id=case["name"]) for case in recorded(file)])


class Run:
    def __init__(self, case):
        self.case = case
        self.arrays = {
            key: torch.tensor(value) for key, value in np.load(FOLDER / f"{case['name']}.npz").items()
        }
        self.params = {
            p["name"]: torch.nn.Parameter(self.arrays[f"{p['name']}.init"]) for p in case["params"]
        }
        self.optimizer = AdamOptimizer(
            self.params.values(), legacy_quirks=case["driver"] == "class", **case["kwargs"]
        )
        if "scale_before_build" in case:
            self.optimizer.scale_learning_rate(case["scale_before_build"])

    def step(self, step):
        for name, param in self.params.items():
            if f"{name}.grad" in self.arrays:
                param.grad = self.arrays[f"{name}.grad"][step]
            else:
                listed = slice(*self.arrays[f"{name}.offsets"][step : step + 2])
                indices, values = (self.arrays[f"{name}.{key}"][listed] for key in ("indices", "values"))
                param.grad = torch.sparse_coo_tensor(
                    indices[None], values, param.shape, check_invariants=True
                )
        self.optimizer.step()


@cases("index.json")
def test_reproduces_the_recording(case):
    run = Run(case)
    for step in range(case["steps"]):
        run.step(step)
        for name, param in run.params.items():
            torch.testing.assert_close(param.detach(), run.arrays[f"{name}.param"][step], atol=1e-5, rtol=0)
    for name, param in run.params.items():
        state = run.optimizer.state.get(param, {})
        for theirs, ours in {"m": "exp_avg", "v": "exp_avg_sq", "last_seen": "last_seen"}.items():
            if (expected := run.arrays.get(f"{name}.{theirs}")) is None:
                assert ours not in state
            else:
                torch.testing.assert_close(state[ours], expected, atol=1e-4 * expected.abs().max(), rtol=0)


@cases("index.json")
def test_resumes_exactly(case):
    original, resumed = Run(case), Run(case)
    for step in range(5):
        original.step(step)
    for param, saved in zip(resumed.params.values(), original.params.values()):
        param.data.copy_(saved)
    resumed.optimizer = AdamOptimizer(resumed.params.values())
    resumed.optimizer.load_state_dict(through_a_file(original.optimizer.state_dict()))
    resumed.optimizer = copy.deepcopy(resumed.optimizer, {id(p): p for p in resumed.params.values()})
    for step in range(5, 10):
        original.step(step), resumed.step(step)
    assert_same_bits(resumed.optimizer, original.optimizer)


@cases("lr_policies.json")
def test_policy_rates(case):
    (group,) = AdamOptimizer(parameters(), **case["kwargs"]).param_groups
    rates = [policies.rate(group, n + 1) for n in range(len(case["lr"]))]
    np.testing.assert_allclose(rates, case["lr"], rtol=1e-5, atol=1e-8)


def test_all_18_policies_are_recorded():
    assert {case["kwargs"]["policy"] for case in recorded("lr_policies.json")} == policies.POLICIES.keys()
    assert len(policies.POLICIES) == 18


# Caffe2 refuses ints for floats, and runs with a negative epsilon until a denominator is zero.
INTS = [{"policy": "exp", "gamma": 1}, {"alpha": 1}, {"beta1": 0}]


@pytest.mark.parametrize("case", recorded("outcomes.json"), ids=lambda case: str(case["kwargs"]))
def test_doubtful_settings_run_or_raise_clearly(case):
    def run():
        optimizer = AdamOptimizer(parameters([(ROWS, 3)]), **case["kwargs"])
        (train if case["gradient"] == "dense" else train_rows)(optimizer, 3)
        return optimizer.param_groups[0]["params"][0]

    if case["kwargs"] in INTS or (case["outcome"] == "runs" and "epsilon" not in case["kwargs"]):
        assert run().isfinite().all()
    else:
        errors = NotImplementedError if "NotImplemented" in case["outcome"] else (ValueError, RuntimeError)
        with pytest.raises(errors, match="|".join(case["kwargs"])):
            run()


@pytest.mark.parametrize(
    "ignored",
    [
        {"enableRAdam": True},
        {"use_smart_decay": True},
        {"sparse_dedup_aggregator": "mean"},
        {"engine": "SIMD"},
        {"weight_decay": 0.5},
        {"gamma": 0.5},
    ],
    ids=str,
)
def test_what_caffe2_ignores_warns_once(ignored):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = train(AdamOptimizer(parameters(), **ignored), 3)
    assert [f"{next(iter(ignored))} is ignored" in str(warning.message) for warning in caught] == [True]
    assert_same_bits(optimizer, train(AdamOptimizer(parameters()), 3))


@cases("lr_policies.json")
def test_a_group_warns_of_keywords_that_its_policy_does_not_take(case):
    keywords = policies.Keywords(case["kwargs"])
    policies.POLICIES[case["kwargs"]["policy"]](keywords)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        AdamOptimizer([{"params": parameters(), "name": "mine", **keywords.used}], policy="fixed")
    assert {str(warning.message).split()[1] for warning in caught} == keywords.used.keys()


def test_scale_learning_rate_and_schedulers_work_at_any_time():
    scaled, scheduled = (AdamOptimizer(parameters(), alpha=0.1) for _ in range(2))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(scheduled, 0.5)
    for step in range(3):
        train(scaled, 1, step).scale_learning_rate(0.5)
        train(scheduled, 1, step), scheduler.step()
    by_policy = train(AdamOptimizer(parameters(), alpha=0.2, policy="exp", gamma=0.5), 3)
    assert_agree(scaled, by_policy)
    assert_agree(scheduled, by_policy)


def test_a_later_rate_of_zero_still_updates_the_state():
    params = parameters()
    optimizer = AdamOptimizer(params)
    optimizer.scale_learning_rate(0)
    assert train(optimizer, 1).state[params[0]]["exp_avg"].all()
    assert_identical(params, parameters())


def test_groups_take_caffe2s_names():
    first, second = parameters([(3,), (3,)])
    grouped = AdamOptimizer(
        [{"params": [first], "alpha": 0.1, "beta1": 0.5}, {"params": [second], "alpha": 0}]
    )
    alone = train(AdamOptimizer(parameters([(3,)]), alpha=0.1, beta1=0.5), 3)
    train(grouped, 3)
    assert_identical([first, second], [alone.param_groups[0]["params"][0], parameters([(3,), (3,)])[1]])


def test_a_policy_without_a_rate_changes_nothing():
    optimizer = train(AdamOptimizer(parameters(), policy="poly", max_iter=2, power=0.5), 2)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="policy 'poly' has no finite rate at iteration 3"):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_caffe2s_names_can_be_written_between_steps():
    edited = AdamOptimizer(parameters())
    edited.param_groups[0].update(alpha=0.5, beta1=0.5)
    assert_same_bits(train(edited, 2), train(AdamOptimizer(parameters(), alpha=0.5, beta1=0.5), 2))
    edited.param_groups[0]["policy"] = "stpe"
    with pytest.raises(ValueError, match="unknown policy 'stpe'"):
        edited.step()


def test_a_beta_that_float32_rounds_to_one_is_refused():
    with pytest.raises(ValueError, match="beta2 must be below 1 in float32"):
        AdamOptimizer(parameters(), beta2=1 - 1e-9)


def test_a_run_whose_rate_has_become_nan_still_loads():
    ours, resumed = (AdamOptimizer(parameters(), use_lr_adaption=True) for _ in range(2))
    resumed.load_state_dict(train(ours, 1, scale=np.nan).state_dict())
    assert np.isnan(resumed.param_groups[0]["adaption"][0])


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


def first_rectified_step(optimizer):
    """Until then a steady gradient moves a weight by the rate, and from then on by far less."""
    (param,) = params_of(optimizer)
    for step in range(1, 20):
        before, param.grad = param.detach().clone(), torch.ones_like(param).to_sparse(1)
        optimizer.step()
        if (before - param).max() < optimizer.param_groups[0]["lr"] / 2:
            return step
    return None


@pytest.mark.parametrize("beta2", [0.99, 0.999, 0.99999])
def test_caffe2s_radam_rectifies_at_t_6_whatever_beta2(beta2):
    """With Caffe2's quirk the first step has t = 2."""
    for quirks, expected in ((False, 6), (True, 5)):
        settings = {"beta1": 0.0, "beta2": beta2, "enableRAdam": True, "legacy_quirks": quirks}
        optimizer = AdamOptimizer(parameters([(ROWS, 2)]), **settings)
        assert first_rectified_step(optimizer) == expected
