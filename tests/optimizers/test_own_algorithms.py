"""Algorithms that users add, as docs/architecture.md shows, need not be as tame as the built-in ones."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
from helpers import assert_identical, assert_unchanged, give_gradients, parameters, params_of, snapshot, train

import adamite
from adamite.maths.coefficients import Algorithm, StepSize

MANY = 100


def optimizer_of(algorithm, params, **arguments):
    kind = type("Own", (adamite.AdamW,), {"_algorithm": algorithm})
    return kind(params, weight_decay=0, **arguments)


def groups():
    return [
        {"params": [p], "lr": (i + 1) / 997} for i, p in enumerate(parameters([(3,)] * MANY, torch.float64))
    ]


@dataclass
class Scaled:
    """Cannot be hashed, and can be changed."""

    factor: float

    def __call__(self, clock, h):
        return StepSize(self.factor * h.lr, 1.0, h.eps)


@pytest.mark.parametrize(
    "algorithm",
    [
        Algorithm("Capped", lambda clock, h: StepSize(min(h.lr, 0.01), 1.0, h.eps)),
        Algorithm(
            "Scheduled",
            lambda clock, h: StepSize(h.lr / (1 - clock.mu_product), 1.0, h.eps),
            lambda step, h: h.beta1 * (1 - h.lr),
        ),
    ],
    ids=lambda algorithm: algorithm.name,
)
def test_many_groups_get_the_bits_that_each_would_alone(algorithm):
    together = train(optimizer_of(algorithm, groups()), 3)
    alone = [optimizer_of(algorithm, [group]) for group in groups()]
    params = [param for optimizer in alone for param in params_of(optimizer)]
    for number in range(3):
        give_gradients(params, number)
        for optimizer in alone:
            optimizer.step()
    assert_identical(params_of(together), params)


def test_a_root_of_a_negative_rate_is_refused_in_the_last_of_many_groups():
    optimizer = train(
        optimizer_of(Algorithm("Root", lambda _, h: StepSize(h.lr**0.5, 1.0, h.eps)), groups()), 1
    )
    optimizer.param_groups[-1]["lr"] = -1e-9
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="root of a negative number"):
        optimizer.step()
    assert_unchanged(optimizer, before)


def test_a_function_with_a_changing_constant_is_asked_each_time():
    algorithm = Algorithm("Scaled", Scaled(1.0))
    moved = train(optimizer_of(algorithm, parameters()), 1)
    algorithm.step_size.factor = 0.0
    still = train(optimizer_of(algorithm, parameters()), 1)
    assert_identical(params_of(still), parameters())
    assert not params_of(moved)[0].equal(parameters()[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_an_algorithm_can_be_assigned_to_an_instance(compiled):
    params = parameters()
    optimizer = adamite.AdamW(params, weight_decay=0)
    optimizer._algorithm = Algorithm("Still", lambda clock, h: StepSize(0.0, 1.0, h.eps))
    give_gradients(params, 0)
    (torch.compile(optimizer.step, backend="eager", fullgraph=True) if compiled else optimizer.step)()
    assert_identical(params, parameters())
    assert optimizer.state[params[0]]["step"] == 1


def without_correction(clock, h):
    return StepSize(h.lr, 1.0, h.eps)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_an_algorithm_that_was_assigned(duplicate):
    optimizer = adamite.AdamW(parameters())
    optimizer._algorithm = Algorithm("Uncorrected", without_correction)
    twin = duplicate(train(optimizer, 1))
    assert_identical(params_of(train(twin, 2, 1)), params_of(train(optimizer, 2, 1)))
