"""What is fused, what is called as it is written, and what a mistake in a rule does."""

import itertools
import math
import os
import random
import sys
import traceback
from random import random as draw
from types import ModuleType, SimpleNamespace

import internals
import numpy as np
import pytest
import torch
from helpers import (
    assert_identical,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    snapshot,
    train,
)
from internals import foreach
from rules import AdamW, Lion, Plain, Rule, follow, rule, zeros

import adamite

OUTSIDE = torch.tensor(0.5)
FACTOR = 1.0
MODULE = torch.nn.Hardtanh()
SCRIPTED = torch.jit.CompilationUnit("def halve(x):\n    x.mul_(0.5)\n").halve

UNFUSABLE = {
    "calls `cumsum`": lambda p, g, state, group: p - 0.1 * g.cumsum(0),
    "calls `sum` in a way": lambda p, g, state, group: p - 0.1 * g.sum(dtype=g.dtype),
    "calls `exp`": lambda p, g, state, group: p - (-g.abs()).exp(),
    "takes a whole tensor for one number": lambda p, g, state, group: p - g if g.numel() > 1 or g > 0 else p,
    "calls `flip`": lambda p, g, state, group: p - g.flip(0) if state["step"] == 3 else p - g,
    "as a Python float": lambda p, g, state, group: p - g * math.cos(state["step"]),
    "takes the `max` of a whole tensor": lambda p, g, state, group: p - g / g.abs().max(),
    "takes the `min` of a whole tensor": lambda p, g, state, group: p - g * torch.min(g),
    "calls `clamp` on a mask": lambda p, g, state, group: p - g * (g > 0).clamp(max=p > 0),
    "tensor from outside": lambda p, g, state, group: p - OUTSIDE * g,
    "uses a tensor": lambda p, g, state, group: p - OUTSIDE.item() * g,
    "calls `randn_like`": lambda p, g, state, group: p - torch.randn_like(g.float(), dtype=torch.float32),
    "calls `rand`": lambda p, g, state, group: p - torch.rand(()).item() * g,
    "uses random,": lambda p, g, state, group: p - g * (random.random() < 0.5),
    "uses numpy.random": lambda p, g, state, group: p - g * np.random.rand(),
    "uses a Random from": lambda p, g, state, group: p - g * draw(),
    "calls `linalg_norm`": lambda p, g, state, group: p - g / torch.linalg.norm(g, 2 if g.ndim < 3 else None),
    "in a set or a dict": lambda p, g, state, group: p - g * (state["step"].item() in {2, 3}),
    "calls `is_tensor`": lambda p, g, state, group: p - g * (1 if torch.is_tensor(group["lr"]) else 2),
    "bits of a number": lambda p, g, state, group: p - g * (group["bits"] & 2),
    "uses a ScriptFunction": lambda p, g, state, group: (SCRIPTED(g), p - g)[1],
    "uses a Hardtanh": lambda p, g, state, group: p - MODULE(g),
    "uses os,": lambda p, g, state, group: p - g * len(os.environ.get("HOME", "")) / 100,
    "which is a function": lambda p, g, state, group: p - group["function"](g),
}


def seed(number):
    torch.manual_seed(number), random.seed(number), np.random.seed(number)


@pytest.mark.parametrize("cause", UNFUSABLE)
def test_what_cannot_be_fused_is_called_and_named(cause):
    kind = rule(UNFUSABLE[cause], function=lambda x: x.tanh(), bits=1)
    if cause == "calls `randn_like`":
        kind = rule(lambda p, g, state, group: p - torch.randn_like(g, dtype=torch.float32))
    optimizer = kind(parameters())
    plain = Plain(optimizer)
    for step in range(4):
        give_gradients(params_of(optimizer), step)
        seed(step), optimizer.step(), seed(step), plain.step()
        optimizer.param_groups[0]["lr"] *= 0.9
    plain.check()
    assert paths_taken(optimizer) == {"whole tensors"} and cause in adamite.explain(optimizer)

    with pytest.raises(RuntimeError, match="fused=True, but Own cannot be fused: its rule") as caught:
        train(refused := kind(parameters(), fused=True), 1)
    assert cause in str(caught.value) and not refused.state


def test_explain_names_the_line_before_any_step():
    text = adamite.explain(rule(UNFUSABLE["calls `exp`"])(parameters()))
    assert f"test_tracing.py:{UNFUSABLE['calls `exp`'].__code__.co_firstlineno}" in text


def test_a_rule_that_catches_the_tracers_exception_is_not_fused():
    def update_rule(p, g, state, group):
        try:
            return p - g.tanh()
        except Exception:
            return p

    follow(rule(update_rule)(parameters()), 2, give_gradients)


def test_a_rule_that_counts_its_calls_is_called_for_every_update():
    calls, ticket = [], itertools.count()
    for update_rule in (lambda p, g, *_: calls.append(1) or p - g, lambda p, g, *_: next(ticket) * 0 + p - g):
        optimizer = train(rule(update_rule)(parameters()), 1)
        before = len(calls) + next(ticket)
        train(optimizer, 2)
        assert len(calls) + next(ticket) - before == 7


def helper(g):
    return FACTOR * g


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("place", ["global", "closure", "class", "object", "dict", "list", "array", "method"])
def test_a_value_from_outside_is_not_frozen(place, compiled, monkeypatch):
    factor, config, table, listed, array = 1.0, SimpleNamespace(x=1.0), {"x": 1.0}, [1.0], np.ones(1)

    class Own(Rule):
        own = 1.0

        @classmethod
        def update_rule(cls, p, g, state, group):
            return p - helper(g) * factor * cls.own * config.x * table["x"] * listed[0] * array[0]

    torch.compiler.reset()
    optimizer = Own(parameters())
    plain, step = (
        Plain(optimizer),
        torch.compile(optimizer.step, backend="eager") if compiled else optimizer.step,
    )
    for number in range(5):
        if number == 3:
            factor = 0.5 if place == "closure" else factor
            {
                "global": lambda: monkeypatch.setitem(globals(), "FACTOR", 0.5),
                "class": lambda: setattr(Own, "own", 0.5),
                "object": lambda: setattr(config, "x", 0.5),
                "dict": lambda: table.update(x=0.5),
                "list": lambda: listed.insert(0, 0.5),
                "array": lambda: array.fill(0.5),
                "method": lambda: setattr(Own, "update_rule", staticmethod(lambda p, g, *_: p + g)),
            }.get(place, int)()
        give_gradients(params_of(optimizer), number)
        step(), plain.step()
    plain.check()
    assert paths_taken(optimizer) == {"fused"}


class Attributes(dict):
    __getattr__ = dict.__getitem__


class Table:
    def __getitem__(self, key):
        return self.value


def test_values_that_come_later_or_by_a_detour_are_not_frozen(monkeypatch):
    late, attributes, table, module = (
        SimpleNamespace(),
        Attributes(k=1.0),
        Table(),
        ModuleType("own_settings"),
    )
    table.value = helper.value = module.scale = 1.0
    monkeypatch.setitem(sys.modules, "own_settings", module)

    @torch.no_grad()
    def update_rule(p, g, state, group):
        from own_settings import scale

        return p - g * getattr(late, "k", 1.0) * attributes.k * table["k"] * helper.value * scale

    optimizer = rule(update_rule)(parameters())
    plain = Plain(optimizer)
    for step, (holder, name) in enumerate(
        [(late, "k"), (table, "value"), (helper, "value"), (module, "scale"), (None, "")]
    ):
        train(optimizer, 1, step), plain.step()
        attributes.update(k=0.5) if holder is None else setattr(holder, name, 0.5)
    train(optimizer, 1), plain.step(), plain.check()
    assert paths_taken(optimizer) == {"fused"}


def test_a_rule_may_log_into_its_class():
    class Logging(Rule):
        @classmethod
        def update_rule(cls, p, g, state, group):
            cls.last_norm = g.norm().item()
            return p - g

    optimizer = train(Logging(parameters()), 2)
    assert Logging.last_norm == params_of(optimizer)[-1].grad.norm().item()


def with_aliases(p, g, state, group):
    state["size"].float().mul_(0.5).add_(g.norm())
    torch.as_tensor(state["start"]).add_(g)
    return p.addcdiv_(-0.1, g, 1 + g.abs()) * (state["step"] % math.inf)


@pytest.mark.filterwarnings("ignore:This overload of addcdiv_")
def test_aliases_and_torchs_older_signature(path):
    def first_state(p, group):
        start = torch.zeros_like(p)
        start.data.copy_(p)
        return {"start": start, "size": torch.zeros(())}

    optimizer = follow(rule(with_aliases, first_state)(path.params(), **path.arguments), 2, give_gradients)
    assert "whole tensors" not in paths_taken(optimizer)


@pytest.mark.parametrize("floor", [torch.finfo(torch.float32).tiny, 1e-40])
def test_a_zero_gradient_over_a_tiny_norm_moves_nothing(path, floor):
    kind = rule(lambda p, g, state, group: p - group["lr"] * p.norm() * (g / (g.norm() + floor)), lr=10.0)
    assert_identical(params_of(train(kind(path.params(), **path.arguments), 1, scale=0.0)), parameters())


def test_an_unfused_rule_can_change_neither_a_tensor_rate_nor_the_kind_of_an_entry():
    def update_rule(p, g, state, group):
        state["count"] = state["count"] + (1 if state["step"] < 2 else 0.5)
        return p - group["lr"].mul_(0.5) * g

    kind = rule(update_rule, lambda p, group: {"count": torch.tensor(0)})
    (weight,) = parameters([(3,)])
    optimizer, weight.grad = kind([weight], lr=torch.tensor(0.5)), torch.ones(3)
    with torch.device("meta"):
        optimizer.step()
    assert optimizer.param_groups[0]["lr"] == 0.5 and optimizer.state[weight]["count"] == 1
    with pytest.raises(ValueError, match="first_state has made it of integers"):
        optimizer.step()


def with_options(p, g, state, group):
    if group["limit"] is not None:
        g = g.clamp(-group["limit"], group["limit"])
    if group["mode"] == "sign" and p.ndim > 1:
        g = g.sign()
    return p - group["lr"] * (2 if group["double"] else 1) * group.get("extra", 1.0) * g


def test_a_groups_constants_choose_a_branch_and_may_change(path):
    first, *rest = path.params()
    kind = rule(with_options, limit=None, mode="plain", double=False)
    optimizer = kind(
        [{"params": [first], "mode": "sign", "name": "first"}, {"params": rest}], **path.arguments
    )
    plain = Plain(optimizer)
    edits = [
        {},
        {"limit": 0.5},
        {"double": 1},
        {"double": 0, "mode": "sign"},
        {"extra": np.float32(3)},
        {"limit": None},
    ]
    for step, edit in enumerate(edits):
        optimizer.param_groups[1].update(edit)
        train(optimizer, 1, step), plain.step()
    plain.check()
    assert "whole tensors" not in paths_taken(optimizer)


def test_new_numbers_and_new_optimizers_cost_no_trace_and_no_compile(monkeypatch):
    optimizer = train(Lion(parameters()), 1)
    monkeypatch.setattr(internals.compiler, "compile_loop", None)
    monkeypatch.setattr(internals.rule, "trace", None)
    optimizer.param_groups[0].update(lr=1, betas=[0.8, np.float64(0.95)])
    follow(Lion(parameters([(3,), (4, 4)]), lr=0.3, weight_decay=0), 2, give_gradients)
    assert train(optimizer, 1).state[params_of(optimizer)[0]]["step"] == 2


@pytest.mark.parametrize(("kind", "count"), [(adamite.AdamW, 7), (adamite.NAdam, 7), (AdamW, 9)])
def test_the_foreach_path_takes_few_operators(kind, count, monkeypatch):
    calls = []

    class Counted(foreach.ListOps):
        def __getattribute__(self, name):
            calls.append(name)
            return super().__getattribute__(name)

    monkeypatch.setattr(foreach, "LISTS", Counted())
    train(kind(parameters(), foreach=True), 1)
    assert len(calls) <= count, calls


def test_keys_are_text_and_never_source(path):
    key = "x'\"):\n    raise SystemExit  # {0}"

    def update_rule(p, g, state, group):
        state[key] = state[key] + g * group[key]
        return p - state[key] * (group["mode"] == key)

    follow(
        rule(update_rule, zeros(key), **{key: 0.5, "mode": key})(path.params(), **path.arguments),
        2,
        give_gradients,
    )


def test_entries_can_take_each_others_old_values(path):
    def update_rule(p, g, state, group):
        state["a"], state["b"], state["c"] = state["b"], p, g
        return state["a"] + state["c"]

    follow(rule(update_rule, zeros("a", "b", "c"))(path.params(), **path.arguments), 4, give_gradients)


def test_a_branch_that_divides_by_zero_and_is_not_taken(path):
    kind = rule(
        lambda p, g, state, group: torch.where(state["step"] > 1, p - g / (state["step"] - 1) ** 0.5, p)
    )
    follow(kind(path.params([(3,)] * 14), **path.arguments), 3, give_gradients)


MASKS = [
    lambda p, g: torch.maximum(g > 0, p > 0) + (p > 1),
    lambda p, g: torch.minimum(g > 0, p > 0) + True,
    lambda p, g: (g > 0).masked_fill(p > 0, 0.5) + (p > 1),
    lambda p, g: (g > 0).copy_(p) + (g > 1),
    lambda p, g: torch.where(p > 0, g > 0, g < 1) + (p > 1),
    lambda p, g: (g > 0) + 1 + (p > 0),
]


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_is_bool_for_as_long_as_in_torch(path, mask):
    kind = rule(lambda p, g, state, group: p - 0.1 * mask(p, g))
    optimizer = follow(kind(path.params(), **path.arguments), 2, give_gradients)
    assert "whole tensors" not in paths_taken(optimizer)


def test_a_mask_that_becomes_one_value_in_some_steps(path):
    def update_rule(p, g, state, group):
        zeros = torch.zeros_like(p).masked_fill(state["step"] > 0, 0.0)
        return p.masked_fill(zeros != g.masked_fill(state["step"] != 2, 0.0), group["lr"]) - g

    follow(rule(update_rule)(path.params(), **path.arguments), 3, give_gradients)


def test_arithmetic_that_python_refuses_is_refused():
    optimizer = train(rule(lambda p, g, _, group: p - g * (1 / group["lr"] + 1))(parameters()), 1)
    optimizer.param_groups[0]["lr"] = 0.0
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"Own cannot take step 2 with lr=0: .*division by zero"):
        optimizer.step()
    assert_unchanged(optimizer, before)


def reads_an_unknown_key(p, g, state, group):
    return p - state["exp_avgg"]


def writes_an_unknown_key(p, g, state, group):
    state["other"] = g
    return p


def writes_a_sum_for_an_array(p, g, state, group):
    state["exp_avg"] = g.sum()
    return p


def fails_on_the_last_shape(p, g, state, group):
    state["exp_avg"] = g.T if g.ndim == 2 and len(g) == 3 else g
    return p.sub_(g)


def counts_for_itself(p, g, state, group):
    state["step"] += 1
    return p


def edits_its_group(p, g, state, group):
    group["lr"] = 0.0
    return p


def defaults_a_setting(p, g, state, group):
    return p - group.setdefault("count", 0)


def misspells_a_setting(p, g, state, group):
    return p - group["rate"] * g


def returns_nothing(p, g, state, group):
    p.sub_(g)


def returns_a_number(p, g, state, group):
    return p.mean()


MISTAKES = {
    reads_an_unknown_key: (KeyError, "'exp_avgg' is not in the state"),
    writes_an_unknown_key: (KeyError, "'other' is not in the state"),
    writes_a_sum_for_an_array: (
        ValueError,
        r"state\['exp_avg'\] must be a tensor of shape \(4,\), not one of shape \(\)",
    ),
    fails_on_the_last_shape: (ValueError, r"of shape \(3, 2\), not one of shape \(2, 3\)"),
    counts_for_itself: (ValueError, "already counts this update"),
    edits_its_group: (TypeError, r"writes to group\['lr'\], .* does not support item assignment"),
    defaults_a_setting: (TypeError, r"writes to group\['count'\], .* Keep a value that changes in the state"),
    misspells_a_setting: (KeyError, "rate"),
    returns_nothing: (ValueError, "must return the new weight, of shape .*, not None"),
    returns_a_number: (ValueError, "must return the new weight"),
}


# With `fused=True`, a transpose is refused before the rule is ever called.
EVERY_MISTAKE = [
    (mistake, arguments)
    for mistake in MISTAKES
    for arguments in ({}, {"fused": mistake is not fails_on_the_last_shape}, {"foreach": True})
]


@pytest.mark.parametrize(("mistake", "arguments"), EVERY_MISTAKE)
def test_a_mistake_is_raised_at_the_users_line_and_nothing_is_written(mistake, arguments):
    shapes, (error, message) = [(4,), (3, 2)], MISTAKES[mistake]
    optimizer = rule(mistake, zeros("exp_avg"))(parameters(shapes), **arguments)
    with pytest.raises(error, match=message) as caught:
        train(optimizer, 1)
    first = mistake.__code__.co_firstlineno
    if "return" in mistake.__name__:
        assert f'test_tracing.py", line {first}' in str(caught.value)
    else:
        assert (mistake.__code__, first + 1) in [(x.f_code, line) for x, line in traceback.walk_tb(caught.tb)]
    assert not optimizer.state
    assert_identical(params_of(optimizer), parameters(shapes))


@pytest.mark.parametrize(
    ("first_state", "error", "message"),
    [
        (lambda p, group: None, TypeError, "must return a dict of tensors"),
        (lambda p, group: {"step": torch.zeros(())}, ValueError, "'step', which is .* Adamite's own"),
        (lambda p, group: {"count": 0}, TypeError, "a number can be a 0-d one"),
        (lambda p, group: {"history": []}, TypeError, "must give 'history' a dense tensor"),
        (lambda p, group: {"x": p * group["missing"]}, KeyError, "missing"),
    ],
)
def test_a_mistake_in_first_state(first_state, error, message):
    with pytest.raises(error, match=message):
        train(optimizer := rule(lambda p, g, *_: p - g, first_state)(parameters()), 1)
    assert not optimizer.state


def test_a_first_state_may_need_values_and_depend_on_the_group():
    def first_state(p, group):
        return {"scale": torch.full_like(p, p.abs().max().item())} | (
            {"count": torch.zeros(())} if group["lr"] > 0.07 else {}
        )

    def update_rule(p, g, state, group):
        if "count" in state:
            state["count"] = state["count"] + 1
        return p - state["scale"] * g * state.get("count", 0.5)

    first, *rest = parameters()
    optimizer = rule(update_rule, first_state)([{"params": [first], "lr": 1.0}, {"params": rest}])
    plain = Plain(optimizer)
    for step in range(2):
        train(optimizer, 1, step), plain.step()
    torch.testing.assert_close(params_of(optimizer), [x.float() for x in plain.weights.values()])
    assert paths_taken(optimizer) == {"fused"}


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda p: adamite.Optimizer(p, {}), TypeError, "needs a static method update_rule"),
        (
            lambda p: type("A", (Lion,), {"update_rule": lambda self, p: p})(p),
            TypeError,
            "must be a @staticmethod",
        ),
        (lambda p: Lion(p, lr="1e-3"), TypeError, "YAML"),
        (lambda p: rule(Lion.update_rule, ema_decay=0.9)(p), ValueError, "pass it as a keyword"),
        (
            lambda p: type("A", (Lion,), {"update_rule": torch.no_grad()(lambda self: 0)})(p),
            TypeError,
            "without `self`",
        ),
        (lambda p: Lion(p, lr=-1), ValueError, "lr must be"),
        (lambda p: Lion([{"params": p, "betas": (0.9, math.nan)}]), ValueError, r"group 0: .*betas\[1\]"),
        (lambda p: Lion(p, amsgrad=True), TypeError, "unexpected keyword argument 'amsgrad'"),
        (lambda p: Lion(p, sparse="rowwise"), RuntimeError, "can use sparse='lazy'"),
    ],
)
def test_a_bad_class_or_argument_is_refused_at_once(build, error, message):
    with pytest.raises(error, match=message):
        build(parameters())


def test_an_unfused_rule_may_hand_its_arrays_round():
    """It is given the stored tensors themselves, where they have the dtype that it computes in."""

    def update_rule(p, g, state, group):
        new, state["a"], state["b"], state["c"] = state["a"].T, state["b"].add_(g), p, state["c"].T
        state["c"].add_(g.tril_())
        return new

    follow(rule(update_rule, zeros("a", "b", "c"))(parameters([(4, 4)])), 4, give_gradients)
