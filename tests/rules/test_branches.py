"""Python's `if`, `min`, `max` and `math` on a group's numbers, on `step` and on sums."""

import itertools
import math
from unittest import mock

import pytest
import torch
from helpers import (
    assert_agree,
    assert_same_bits,
    assert_unchanged,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    snapshot,
    train,
)
from internals import cpu_abi, loader
from internals import rule as rules
from rules import Plain, follow, rule, zeros

import adamite
from adamite.maths.coefficients import Algorithm, StepSize


def sgd(p, g, state, group):
    assert group["lr"] >= 0
    if group["weight_decay"] != 0:
        g = g + group["weight_decay"] * p
    if group["momentum"] > 0:
        if state["step"] == 1:
            state["buffer"] = g.clone()
        else:
            state["buffer"].mul_(group["momentum"]).add_(g, alpha=1 - group["dampening"])
        g = state["buffer"]
    return p - min(group["lr"], 0.04) * g


def radam(p, g, state, group):
    (beta1, beta2), step = group["betas"], int(state["step"])
    m = state["m"].mul_(beta1).add_(g, alpha=1 - beta1)
    v = state["v"].mul_(beta2).addcmul_(g, g, value=1 - beta2)
    lr = group["lr"] / group["warmup"] * step if step < group["warmup"] else group["lr"]
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * step * beta2**step / (1 - beta2**step)
    if group["weight_decay"]:
        p.mul_(1 - lr * group["weight_decay"])
    if rho <= 5:
        return p - lr / (1 - beta1**step) * m
    rectifier = math.sqrt((1 - beta2**step) * (rho - 4) * (rho - 2) * limit / (limit - 4) / (limit - 2) / rho)
    return p.addcdiv_(m, v.sqrt() + 1e-8, value=-lr * rectifier / (1 - beta1**step))


def lars(p, g, state, group):
    g = g + group["weight_decay"] * p
    weight_norm, grad_norm = p.norm().item(), float(g.norm())
    trust = weight_norm / grad_norm if weight_norm > 0 and grad_norm > 0 else 1.0
    return p - group["lr"] * max(0.5, min(trust, 1.1)) / max(1, math.log(state["step"], 2)) * g


def sgd_state(p, group):
    return {"buffer": torch.zeros_like(p)} if group["momentum"] > 0 else {}


Sgd = rule(sgd, sgd_state, weight_decay=0.1, momentum=0.9, dampening=0.5)
Radam = rule(radam, zeros("m", "v"), weight_decay=0.1, betas=(0.9, 0.99), warmup=4)
Lars = rule(lars, weight_decay=0.1)
natural = pytest.mark.parametrize("kind", [Sgd, Radam, Lars], ids=["sgd", "radam", "lars"])


def at_different_steps(params, step):
    give_gradients(params, step)
    for late in params[1 + step :: 2] if step < 3 else ():
        late.grad = None


def with_two_groups(kind, params, **arguments):
    others = {"weight_decay": 0, "momentum": 0, "warmup": 0}
    return kind([{"params": params[:3]}, {"params": params[3:], **others}], **arguments)


@natural
def test_natural_rules_fuse_on_every_path(path, kind):
    params = path.params([(5, 7), (33,), (1030,), (4,), (2, 3)])
    optimizer = follow(with_two_groups(kind, params, **path.arguments), 9, at_different_steps)
    assert paths_taken(optimizer) == paths_taken(
        train(rule(lambda p, g, *_: p - g)(params, **path.arguments), 1)
    )
    assert len({state["step"].item() for state in optimizer.state.values()}) > 1


@natural
def test_a_compiled_step_has_them_in_its_graph(kind):
    torch.compiler.reset()
    compiled, eager = (with_two_groups(kind, parameters([(3,)] * 4)) for _ in range(2))
    step = torch.compile(compiled.step, backend="aot_eager", fullgraph=True)
    for number in range(7):
        give_gradients(params_of(compiled), number)
        step(), train(eager, 1, number)
        for group in (*compiled.param_groups, *eager.param_groups):
            group["lr"] *= 0.9
    assert_same_bits(compiled, eager)


def warmed_up_step_size(clock, h):
    lr = h.lr * clock.step / 3 if clock.step < 3 else h.lr / math.sqrt(clock.step - 2)
    return StepSize(lr / (1 - h.beta1**clock.step), 1 / math.sqrt(1 - h.beta2**clock.step), h.eps)


class WarmedUp(adamite.AdamW):
    _algorithm = Algorithm("WarmedUp", warmed_up_step_size)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_algorithm_of_the_family_may_have_them_too(path, compiled):
    torch.compiler.reset()
    optimizer, expected = WarmedUp(path.params(), lr=0.1, **path.arguments), adamite.AdamW(parameters())
    step = torch.compile(optimizer.step, backend="eager", disable=not compiled)
    for number, lr in enumerate([0.1 / 3, 0.2 / 3, 0.1, 0.1 / 2**0.5]):
        give_gradients(params_of(optimizer), number)
        expected.param_groups[0].update(lr=lr, weight_decay=0.01 * 0.1 / lr)
        step(), train(expected, 1, number)
    assert_agree(optimizer, expected)
    assert "whole tensors" not in paths_taken(optimizer)


def test_a_compiled_rule_gets_a_tensor_setting_as_a_tensor():
    torch.compiler.reset()
    kind = rule(lambda p, g, state, group: p - group["lr"].sqrt() * g)
    optimizer = kind(parameters(), lr=torch.tensor(0.25))
    plain = Plain(optimizer)
    give_gradients(params_of(optimizer), 0)
    torch.compile(optimizer.step, backend="eager", fullgraph=True)(), plain.step()
    plain.check()


@natural
def test_a_captured_step_takes_the_branch_of_each_replay(gpu, kind):
    lr = 0.05 if kind is Sgd else torch.tensor(0.05, device=gpu.device)  # An `assert` needs it on the host.
    optimizer = train(kind(parameters(device=gpu.device), lr=lr, capturable=True), 1)
    grads = [p.grad for p in params_of(optimizer)]

    def iteration():
        yield
        optimizer.step()

    replay, eager = gpu.capture(iteration), train(kind(parameters(), foreach=False), 1)
    for _ in range(7):
        replay(), train(eager, 1)
    assert_agree(optimizer, eager, rtol=1e-5, atol=1e-5)
    assert paths_taken(optimizer) == {"triton"} and grads


def test_a_branch_that_the_group_switches_off_may_have_anything():
    def update_rule(p, g, state, group):
        if group["noise"] > 0:
            g = g + group["noise"] * g.flip(0)
        return p - g

    optimizer = rule(update_rule, noise=0.0)(parameters())
    plain = Plain(optimizer)
    for step, noise in enumerate([0.0, 0.5, 0]):
        optimizer.param_groups[0]["noise"] = noise
        train(optimizer, 1, step), plain.step()
        assert paths_taken(optimizer) == {"whole tensors" if noise else "fused"}
    plain.check()


def periodic(periods, choose):
    def update_rule(p, g, state, group):
        for period in periods:
            p = choose(state["step"] % period == 0, p - period * 1e-3 * g, p)
        return p

    return rule(update_rule)


def python_if(condition, if_true, if_false):
    return if_true if condition else if_false


@pytest.mark.parametrize(("count", "choose"), [(8, torch.where), (6, python_if)])
def test_many_conditions_take_one_trace_and_few_kernels(count, choose):
    kind = periodic((2, 3, 5, 7, 11, 13, 17, 19)[:count], choose)
    compiled_before = loader.address.cache_info().misses
    with mock.patch.object(rules, "trace", wraps=rules.trace) as traced:
        optimizer = follow(kind(parameters([(9,)]), fused=True), 300, give_gradients)
    assert traced.call_count == 1 and 0 < loader.address.cache_info().misses - compiled_before <= 9
    # Branches that each add a term are merged into a graph of that size, and not into one for each way.
    program = optimizer._runtime_state.planner._params[0].program
    assert len(program.body.update.source.splitlines()) < 5 * count


def test_the_kernel_that_knows_no_condition_gives_the_same_bits(monkeypatch):
    specialized = train(Radam(parameters()), 8), train(adamite.RAdam(parameters(), weight_decay=0.1), 8)
    monkeypatch.setattr(cpu_abi, "_specialized", {}), monkeypatch.setattr(cpu_abi, "_MOST_SPECIALIZED", 0)
    assert_same_bits(train(Radam(parameters()), 8), specialized[0])
    assert_same_bits(train(adamite.RAdam(parameters(), weight_decay=0.1), 8), specialized[1])


def halves_for_ever(p, g, state, group):
    left = state["step"].item()
    while left > 1:
        left /= 2
    return p - left * g


@pytest.mark.parametrize("kind", [periodic((2, 3, 5, 7, 11, 13, 17), python_if), rule(halves_for_ever)])
def test_too_many_ways_run_unfused(kind):
    optimizer = follow(kind(parameters()), 7, give_gradients)
    assert "has more than 64 ways" in adamite.explain(optimizer)


@pytest.mark.parametrize(("count", "path_taken"), [(5, "fused"), (8, "whole tensors")])
def test_conditions_on_a_scheduled_group_take_few_traces(count, path_taken):
    def update_rule(p, g, state, group):
        for index in range(count):
            if group["switches"][index] > 0:
                p = p - 1e-3 * (index + 1) * g
        return p

    optimizer = rule(update_rule, switches=(0.0,) * count)(parameters([(9,)]))
    plain = Plain(optimizer)
    with mock.patch.object(rules, "trace", wraps=rules.trace) as traced:
        for step, switches in enumerate(itertools.product((0.0, 1.0), repeat=count)):
            optimizer.param_groups[0]["switches"] = switches
            train(optimizer, 1, step), plain.step()
    plain.check()
    assert traced.call_count <= 18 and paths_taken(optimizer) == {path_taken}


@pytest.mark.parametrize(
    ("update_rule", "cause"),
    [
        (lambda p, g, state, _: p - g * math.sqrt(2.5 - state["step"]), "root of a negative number"),
        (
            lambda p, g, state, _: p - g / (3 - state["step"].item()) ** 2 * (1 / (3 - int(state["step"]))),
            "zero",
        ),
        (lambda p, g, state, _: p - g * (1 / g.norm().item() if state["step"] > 2 else 1.0), "zero"),
    ],
)
@pytest.mark.parametrize("arguments", [{}, {"foreach": True}], ids=str)
def test_what_python_would_raise_in_the_branch_taken_is_refused(update_rule, cause, arguments):
    optimizer = train(rule(update_rule)(parameters(), **arguments), 2, scale=0.0)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=f"Own cannot take step 3.*{cause}"):
        optimizer.step()
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("divisor", [0.1, -0.1, 0.3, 3, -2, math.inf])
def test_floor_division_and_the_remainder_are_pythons(path, divisor):
    def update_rule(p, g, state, group):
        state["quotient"], state["rest"] = state["step"] // group["by"], -state["step"].item() % group["by"]
        return p - g

    def first_state(p, group):
        return {key: torch.zeros((), dtype=torch.float64) for key in ("quotient", "rest")}

    optimizer = rule(update_rule, first_state, by=divisor)(path.params([(3,)]), **path.arguments)
    for step in range(1, 5):
        (state,) = train(optimizer, 1).state.values()
        assert state["quotient"].item() == step // divisor
        assert state["rest"].item() == pytest.approx(-step % divisor, abs=1e-15)
    assert "whole tensors" not in paths_taken(optimizer)


def test_a_float32_entry_is_compared_as_float32():
    kind = rule(
        lambda p, g, state, group: p - g if state["level"] > group["lr"] else p + g,
        lambda p, group: {"level": torch.tensor(group["lr"])},
    )
    assert paths_taken(follow(kind(parameters()), 1, give_gradients)) == {"fused"}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tensor_setting_is_compared_in_its_own_dtype(compiled):
    torch.compiler.reset()
    kind = rule(lambda p, g, state, group: p - g if group["lr"] > 0.1 else p + g)
    optimizer = kind(parameters(), lr=torch.tensor(0.05))
    plain, step = Plain(optimizer), torch.compile(optimizer.step, backend="eager", disable=not compiled)
    for number, lr in enumerate([torch.tensor(0.05), torch.tensor(0.1), torch.tensor(0.1).double()]):
        optimizer.param_groups[0]["lr"] = lr
        give_gradients(params_of(optimizer), number)
        step(), plain.step()
    plain.check()
    assert paths_taken(optimizer) == {"fused"}


def rprop(p, g, state, group):
    if g.is_sparse or torch.is_complex(p):
        raise RuntimeError("not supported")
    sign = (g * state["previous"]).sign()
    sign[sign > 0], sign[sign < 0] = 1.2, 0.5
    sign[sign == 0] = 1
    state["size"] = (
        torch.ones_like(g, dtype=g.dtype) * group["lr"] if state["step"] == 1 else state["size"] * sign
    )
    state["previous"] = g.clone(memory_format=torch.preserve_format)
    return p - state["size"] * g.sign() * (1 - torch.tensor(0.99999) ** state["step"]) * 1e5


def test_a_rule_in_the_manner_of_torchs_own_is_fused(path):
    optimizer = rule(rprop, zeros("previous", "size"))(path.params(), **path.arguments)
    assert "whole tensors" not in paths_taken(follow(optimizer, 3, give_gradients))


def test_a_mistake_in_a_later_branch_writes_nothing():
    def update_rule(p, g, state, group):
        p.sub_(state["m"].add_(g))
        return p.lerp_(state["slwo"], 0.5) if state["step"] % 3 == 0 else p

    optimizer = train(rule(update_rule, zeros("m"))(parameters()), 2)
    before = snapshot(optimizer)
    with pytest.raises(KeyError, match="'slwo' is not in the state"):
        optimizer.step()
    assert_unchanged(optimizer, before)
