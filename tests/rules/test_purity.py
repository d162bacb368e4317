"""Only what is known to be pure is fused, and neither a trace nor a first call leaves a mark on a run."""

import dataclasses
import enum
import functools
import itertools
import math
import operator
import pickle
import random
from argparse import Namespace
from collections import OrderedDict, defaultdict
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import (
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
from internals import graph
from internals import rule as rules
from rules import Plain, Rule, follow, rule, zeros
from torch.utils._python_dispatch import TorchDispatchMode

import adamite

CONFIG = SimpleNamespace(scale=1.0)
LAST = None


class Rates:
    @property
    def factor(self):
        return CONFIG.scale

    @functools.cached_property
    def first(self):
        return 0.5

    def __call__(self, g):
        return self.factor * g

    def __rmul__(self, g):
        return self(g)


@dataclasses.dataclass(slots=True)
class Slotted:
    config: SimpleNamespace


class Pair(NamedTuple):
    config: SimpleNamespace
    other: float


def scaled(g, scale=None, *, config=CONFIG):
    return (config.scale if scale is None else scale) * g


RATES, SLOTTED, PAIR, NESTED = Rates(), Slotted(CONFIG), Pair(CONFIG, 2.0), {"a": [Namespace(b=CONFIG)]}
ORDERED = OrderedDict(config=CONFIG)
BOUND, PARTIAL = RATES.__call__, functools.partial(scaled, config=CONFIG)

# Each reads `CONFIG.scale` by another way.
FUSED_READS = {
    "property": lambda g: RATES.factor * g,
    "call": lambda g: RATES(g),
    "operator": lambda g: g * RATES,
    "bound method": lambda g: BOUND(g),
    "default": lambda g: scaled(g),
    "partial": lambda g: PARTIAL(g),
    "slots": lambda g: SLOTTED.config.scale * g,
    "named tuple": lambda g: PAIR.config.scale * PAIR[1] * g,
    "containers": lambda g: sum(x.b.scale for x in NESTED.get("a", ())) * g,
    "getattr": lambda g: getattr(CONFIG, "sca" + "le", 1.0) * g,
    "reduce": lambda g: functools.reduce(operator.mul, [CONFIG.scale, np.sqrt(2), math.pi], g),
    "ordered dict": lambda g: ORDERED["config"].scale * g,
    "numpy": lambda g: np.sqrt(CONFIG.scale) * g,
    "condition": lambda g: g if CONFIG.scale > 2.5 else -g,
    "range": lambda g: sum(g for _ in range(int(CONFIG.scale))),
}
UNFUSED_READS = {
    "new object": lambda g: Rates().factor * g,
    "vars": lambda g: scaled(g, **vars(CONFIG)),
    "dunder": lambda g: CONFIG.__dict__["scale"] * g,
    "attrgetter": lambda g: operator.attrgetter("scale")(CONFIG) * g,
    "globals": lambda g: globals()["CONFIG"].scale * g,
    "eval": lambda g: eval("CONFIG.scale") * g,
    "text": lambda g: float(str(CONFIG)[16:-1]) * g,
    "format": lambda g: float(f"{CONFIG}"[16:-1]) * g,
    "equality": lambda g: g * (SimpleNamespace(scale=2.0) == CONFIG),
    "state of torch": lambda g: g * torch.initial_seed() * CONFIG.scale,
}


@pytest.mark.parametrize("way", FUSED_READS | UNFUSED_READS)
def test_a_rule_follows_a_value_however_it_reads_it(way, monkeypatch):
    direction = (FUSED_READS | UNFUSED_READS)[way]
    optimizer = rule(lambda p, g, state, group: p - group["lr"] * direction(g))(parameters())
    plain = Plain(optimizer)
    for step in range(4):
        monkeypatch.setattr(CONFIG, "scale", 1.0 + step), torch.manual_seed(step)
        train(optimizer, 1, step), plain.step()
    plain.check()
    assert paths_taken(optimizer) == {"fused" if way in FUSED_READS else "whole tensors"}


def test_a_number_from_outside_that_keeps_changing_is_traced_twice(path, monkeypatch):
    table, listed = {"epoch": 0, "pair": (0.0, 1.0)}, [0.0, 0.0]

    def update_rule(p, g, state, group):
        first, second = listed
        return p - (CONFIG.scale / math.sqrt(1 + table["epoch"]) + first * second + table["pair"][0]) * g

    kind = rule(update_rule)
    optimizer = kind(path.params(), **path.arguments)
    plain = Plain(optimizer)
    with mock.patch.object(rules, "trace", wraps=rules.trace) as traced:
        for step in range(6):
            monkeypatch.setattr(CONFIG, "scale", 0.9**step), table.update(epoch=step, pair=(step / 8, 1))
            listed[:] = np.float32(step), 0.125
            train(optimizer, 1, step), plain.step()
    plain.check()
    assert traced.call_count == 2 and "whole tensors" not in paths_taken(optimizer)


def test_an_equal_object_in_anothers_place_is_followed():
    holder = SimpleNamespace(config=SimpleNamespace(scale=1.0), rows=np.ones((2, 2)))
    for update_rule in (
        lambda p, g, *_: p - holder.config.scale * g,
        lambda p, g, *_: p - holder.rows[0][1] * g,
    ):
        optimizer = rule(update_rule)(parameters())
        plain = Plain(optimizer)
        for step in range(4):
            if step % 2:
                holder.config, holder.rows = SimpleNamespace(**vars(holder.config)), holder.rows.copy()
            else:
                holder.config.scale = holder.rows[0, 1] = 0.5 + step
            train(optimizer, 1, step), plain.step()
        plain.check()


def test_shapes_that_read_different_values_each_follow_their_own():
    rates = {1: 0.5, 2: 0.5}
    optimizer = rule(lambda p, g, *_: p - rates[p.ndim] * g)(parameters([(3,), (3, 2)]))
    plain = Plain(optimizer)
    for step in range(2):
        train(optimizer, 1, step), plain.step()
        rates[2] = 0.25
    plain.check()


def keepers(kept):
    """Ways for a rule to put a value into a user's variable, and for the test to get it back."""
    table, made, holder, cell = {}, defaultdict(list), SimpleNamespace(), None

    def in_a_cell(x):
        nonlocal cell
        cell = x
        kept.append(x)

    def in_a_global(x):
        global LAST
        LAST = x
        kept.append(x)

    def in_a_default(x, default=kept):
        default += [x]

    def in_an_attribute(x):
        holder.x = x
        kept.append(x)

    def after_an_error(x):
        try:
            x.cumsum(0)
        finally:
            kept.append(x)

    return [
        *(kept.append, in_a_cell, in_a_global, in_a_default, in_an_attribute, after_an_error),
        lambda x: list.append(kept, x),
        lambda x: operator.iadd(kept, [x]),
        lambda x: kept.append(table.setdefault("x", x)),
        lambda x: (made["x"].append(x), kept.append(x)),
        functools.lru_cache(0)(lambda x: kept.append(x)),
    ]


@pytest.mark.parametrize("index", range(len(keepers([]))))
@pytest.mark.parametrize("in_first_state", [False, True])
def test_only_real_values_reach_a_users_variable_and_only_once(index, in_first_state):
    keep = keepers(kept := [])[index]

    def first_state(p, group):
        keep(p.clone()) if in_first_state else None
        return {}

    def update_rule(p, g, state, group):
        None if in_first_state else keep(p.clone())
        return p - g

    optimizer = rule(update_rule, first_state)(parameters([(3,)]))
    adamite.explain(optimizer), train(optimizer, 1).state_dict(), adamite.explain(optimizer)
    assert [type(x) for x in kept] == [torch.Tensor]
    assert_identical(kept, parameters([(3,)]))


def test_a_constant_that_is_made_on_first_use():
    cache = {}

    def update_rule(p, g, state, group):
        if "eps" not in cache:
            cache["eps"] = torch.tensor(1e-8)
        return p - group["lr"] * g / (g.abs() + cache["eps"])

    follow(rule(update_rule)(parameters()), 3, give_gradients)
    assert type(cache["eps"]) is torch.Tensor and cache["eps"] == 1e-8


DRAWS = {
    "torch": lambda: functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(1)),
    "numpy": lambda: np.random.default_rng(1).random,
    "python": lambda: random.Random(1).random,
    "counter": lambda: itertools.count().__next__,
}


@pytest.mark.parametrize("source", DRAWS)
def test_a_rule_draws_from_its_own_generator_as_plain_calls_do(source):
    def first_state(p, group):
        return {"noise": torch.full_like(p, float(draw()))}

    kind = rule(lambda p, g, state, group: p - g * (state["noise"] + float(draw())), first_state)
    for _ in range(2):  # The first run of a process is like any other.
        draw, params = DRAWS[source](), parameters([(3,), (3,), (4,)])
        adamite.explain(optimizer := kind(params))
        train(optimizer, 2)

        draw, expected = DRAWS[source](), [x.detach() for x in parameters([(3,), (3,), (4,)])]
        states = [first_state(x, {}) for x in expected]
        for step in range(2):
            give_gradients(expected, step)
            expected = [kind.update_rule(x, x.grad, state, {}) for x, state in zip(expected, states)]
        assert_identical(params, expected)


@pytest.mark.parametrize("has_state", [False, True])
def test_a_mistake_on_a_later_shape_takes_the_whole_step_back(has_state):
    def update_rule(p, g, state, group):
        state["m"].add_(g.cumsum(0))
        return p.sub_(g) if len(p) != 5 else None

    params = [*parameters([(3,), (4,)]), *parameters([(3,), (5,)], torch.bfloat16)]
    optimizer = rule(update_rule, zeros("m"))(params, ema_decay=0.5, skip_nonfinite=True)
    if has_state:  # A skipped step makes the state, and does not call the rule.
        train(optimizer, 1, scale=math.nan)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="must return the new weight"):
        train(optimizer, 1)
    assert_unchanged(optimizer, before)
    assert bool(optimizer.state) == has_state


class Mode(enum.IntEnum):
    PLAIN, SIGN = 1, 2


class Word(str, enum.Enum):
    PLAIN, SIGN = "plain", "sign"


class WithMethod(enum.Enum):
    PLAIN, SIGN = 1, 2

    def scale(self):
        return CONFIG.scale


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("modes", [Mode, Word, WithMethod])
def test_an_enum_in_a_group_is_itself(modes, compiled):
    torch.compiler.reset()
    kind = rule(lambda p, g, _, group: p - (g.sign() if group["mode"] is modes.SIGN else g), mode=modes.SIGN)
    optimizer = kind(parameters())
    plain, step = Plain(optimizer), torch.compile(optimizer.step, backend="eager", disable=not compiled)
    for number, mode in enumerate([modes.SIGN, modes.SIGN.value, modes.PLAIN, modes.SIGN]):
        optimizer.param_groups[0]["mode"] = mode
        give_gradients(params_of(optimizer), number)
        step(), plain.step()
    plain.check()
    assert paths_taken(optimizer) == {"whole tensors" if modes is WithMethod else "fused"}


@pytest.mark.parametrize("pair", [[1.0, 2.0], (1.0, 2.0)])
def test_a_list_in_a_group_is_no_tuple(pair):
    kind = rule(lambda p, g, _, group: p - g * (group["pair"] == (1.0, 2.0)), pair=pair)
    follow(kind(parameters()), 1, give_gradients)


class Tagged(torch.nn.Parameter):
    is_exempt = True


ASKS_FOR_AN_ATTRIBUTE = [
    lambda p: getattr(p, "is_exempt", False),
    lambda p: hasattr(p, "is_exempt"),
    lambda p: isinstance(p, Tagged) or "is_exempt" in vars(p),
    lambda p: getattr(p, "kind", None) == "bias",
    lambda p: p.grad is not None and p.requires_grad and hasattr(p, "kind"),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
@pytest.mark.parametrize("is_exempt", ASKS_FOR_AN_ATTRIBUTE)
def test_a_parameters_attribute_has_its_true_value(is_exempt, dtype):
    def first_state(p, group):
        return {"rate": torch.tensor(0.5 if hasattr(p, "is_exempt") else 0.25)}

    plain, marked = (torch.nn.Parameter(torch.ones(3, dtype=dtype)) for _ in range(2))
    marked.is_exempt, of_a_class = True, Tagged(torch.ones(3, dtype=dtype))
    marked.kind = of_a_class.kind = "bias"
    kind = rule(lambda p, g, state, _: p * (1.0 if is_exempt(p) else 0.5) * state["rate"], first_state)
    train(kind([plain, marked, of_a_class]), 1)
    assert [x[0].real.item() for x in (plain, marked, of_a_class)] == [0.125, 0.5, 0.5]


def is_listed(weight, listed):
    return id(weight) in listed


def wrapped(function):
    @functools.wraps(function)
    def wrapper(*args):
        with torch.autocast("cpu", enabled=False):
            return function(*args)

    return wrapper


def in_a_loop(p, g, state, group):
    for other in group["params"]:
        if other is p:
            return p
    return p - g


def widens(p, g, state, group):
    wide = p.float()
    wide.add_(g, alpha=-0.1)
    if wide is not p and p is not None and p.dtype is g.dtype:
        p.copy_(wide)
    return p


def test_is_on_a_rules_own_values_is_fused():
    assert paths_taken(follow(rule(widens)(parameters()), 1, give_gradients)) == {"fused"}


def test_asking_which_parameter_it_is_is_refused():
    params = parameters()
    exempt, ids, rates, config = {params[0]}, {id(params[0])}, {params[0]: 0.5}, Namespace(bias=params[0])
    for function in [
        lambda p, g, *_: p - g * (p in exempt),
        lambda p, g, *_: p - g.cumsum(0) * rates.get(p, 1.0),
        lambda p, g, *_: p - g.cumsum(0) * (id(p) in ids),
        lambda p, g, *_: p - g * is_listed(p, ids),
        lambda p, g, *_: p - g.cumsum(0) * is_listed(p, ids),
        wrapped(lambda p, g, *_: p - g * (id(p) in ids)),
        in_a_loop,
        lambda p, g, *_: p - g * any(p is q for q in exempt),
        lambda p, g, *_: p - g * (p is not config.bias),
        lambda p, g, *_: p - g * (params[0] is p),
        lambda p, g, _, group: p - g * (p is group["params"][0]),
    ]:
        for kind in (
            rule(function),
            rule(lambda p, g, *_: p - g, lambda p, x, f=function: {"x": f(p, p, 0, x)}),
        ):
            with pytest.raises(
                TypeError, match=r"not the parameter object itself, but .* a group of their own"
            ):
                train(optimizer := kind(params), 1)
            assert not optimizer.state
            assert_identical(params, parameters())


def test_an_unfused_rule_can_hand_its_weight_to_compiled_code():
    torch.compiler.reset()
    direction = torch.compile(lambda p, g: (p * g).cumsum(0), backend="aot_eager")
    follow(rule(lambda p, g, *_: p - 0.1 * direction(p, g))(parameters()), 2, give_gradients)


def test_a_trace_that_disagrees_with_the_plain_call_is_not_used(monkeypatch):
    monkeypatch.setitem(graph.OPERATIONS, "minimum", graph.OPERATIONS["maximum"])
    optimizer = rule(lambda p, g, _, group: p - group["lr"] * g.clamp(max=0.25))(parameters(), lr=0.0)
    train(optimizer, 1).param_groups[0]["lr"] = 1e-4
    assert "gives another weight when it is traced than on plain tensors" in adamite.explain(optimizer)
    with pytest.raises(AttributeError, match="'float' object has no attribute 'sqrt'"):
        train(rule(lambda p, g, _, group: p - group["lr"].sqrt() * g)(parameters()), 1)


@pytest.mark.parametrize(
    "base", [adamite.Adam, adamite.AdamW, adamite.NAdam, adamite.RAdam, adamite.Lion, adamite.AdEMAMix]
)
@pytest.mark.parametrize("options", [{}, {"caution": True, "maximize": True, "weight_decay": 0.1}], ids=str)
def test_our_own_rules_pass_that_check(base, options):
    class Same(base):
        @classmethod
        def update_rule(cls, p, g, state, group):
            return super().update_rule(p, g, state, group)

    optimizer = train(Same(parameters(), **options), 3)
    assert paths_taken(optimizer) == {"fused"}
    assert_identical(params_of(optimizer), params_of(train(base(parameters(), **options), 3)))


def test_a_dispatch_mode_sees_nothing_of_tracing():
    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    kind, runs = rule(lambda p, g, state, _: p - state["m"] - g.sign(), zeros("m")), []
    for _ in range(2):
        seen, optimizer = [], kind(parameters())
        give_gradients(params_of(optimizer), 0)
        with Listing():
            optimizer.step()
        runs.append([x for x in seen if x is not torch.ops.aten.alias.default])
    assert runs[0] == runs[1]


def through_numpy(x):
    x.numpy()[:] = 3
    return x


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.nn.init.orthogonal_(torch.zeros_like(p)),
        lambda p: torch.nn.init.trunc_normal_(torch.zeros(4, 4)),
        lambda p: through_numpy(torch.zeros_like(p)),
        lambda p: torch.zeros_like(p) if p.is_meta or p.device.type != "cpu" else torch.ones_like(p),
        lambda p: torch.ones_like(p) if p.device.type == "cpu" else torch.zeros(2),
        lambda p: torch.ones_like(p) if p[0, 0] > 0 else torch.ones(2),
        lambda p: torch.ones(int((p > 0).sum())),
    ],
)
def test_the_first_state_is_that_of_the_real_weight(make):
    kind = rule(lambda p, g, state, group: p - g, lambda p, group: {"a": make(p)})
    params = [*parameters([(3, 4)] * 2), torch.nn.Parameter(-parameters([(3, 4)])[0].detach())]
    torch.manual_seed(5)
    expected = [make(p.detach()) for p in params]
    torch.manual_seed(5)
    adamite.explain(optimizer := kind(params, state_dtype=torch.bfloat16))
    assert_identical([x["a"] for x in train(optimizer, 2).state.values()], expected)


def with_momentum(p, g, state, group):
    return p - (state["m"].mul_(0.9).add_(g) if "m" in state else g)


def momentum_if_asked(p, group):
    return {"m": torch.full_like(p, group["start"])} if group.get("momentum") else {}


WithMomentum = type("WithMomentum", (rule(with_momentum, momentum_if_asked, momentum=True, start=0.5),), {})


def test_a_compiled_step_knows_what_first_state_has_read():
    torch.compiler.reset()
    optimizer = WithMomentum(parameters())
    step = torch.compile(optimizer.step, backend="aot_eager", fullgraph=True)
    for number in range(3):
        give_gradients(params_of(optimizer), number)
        step()
    assert_same_bits(optimizer, train(WithMomentum(parameters()), 3))


def test_an_entry_stays_when_the_setting_that_made_it_changes():
    whole = train(WithMomentum(parameters()), 1)
    whole.param_groups[0]["momentum"] = False
    saved, pickled = through_a_file(whole.state_dict()), pickle.dumps(whole)
    resumed = WithMomentum([torch.nn.Parameter(p.detach().clone()) for p in params_of(whole)])
    train(whole, 2, 1)
    for restore in (lambda: resumed.load_state_dict(saved) or resumed, lambda: pickle.loads(pickled)):
        rules.rule_of(WithMomentum).first_state._predictions.clear()  # As in a new process.
        assert_same_bits(train(restore(), 2, 1), whole)
    assert_identical(params_of(whole), params_of(train(WithMomentum(parameters()), 3)))


def test_first_state_is_told_that_it_has_no_gradient():
    kind = rule(with_momentum, lambda p, group: {} if p.grad is None else {"m": p.grad.clone()})
    with pytest.raises(TypeError, match=r"first_state cannot read p\.grad"):
        train(kind(parameters()), 1)


def test_a_refusal_to_fuse_does_not_call_the_rule():
    calls = []
    kind = rule(lambda p, g, _, group: (round(group["lr"]), calls.append(1), p - g)[-1])
    with pytest.raises(RuntimeError, match="cannot be fused: its rule cannot be traced"):
        train(kind(parameters(), fused=True), 1)
    assert not calls


def test_each_group_has_its_own_first_state():
    def first_state(p, group):
        return {"v": torch.ones_like(p) if SimpleNamespace(**group).warm else torch.zeros_like(p)}

    warm, cold = parameters([(3,)] * 2)
    groups = [{"params": [warm], "warm": True}, {"params": [cold], "warm": False}]
    optimizer = train(rule(lambda p, g, *_: p - g, first_state)(groups, state_dtype=torch.bfloat16), 2)
    assert_identical([x["v"] for x in optimizer.state.values()], [torch.ones(3), torch.zeros(3).bfloat16()])


GENERATOR = torch.Generator()


class Projected(Rule):
    @staticmethod
    def first_state(p, group):
        return {
            "m": torch.zeros_like(p),
            "basis": torch.randn(len(p), 2, generator=GENERATOR) + torch.rand(()),
        }

    @staticmethod
    def update_rule(p, g, state, group):
        return p - state["m"].lerp_(g, 0.5) * state["basis"][:, 0]


def test_a_random_first_state_resumes_and_is_checked_without_a_draw():
    whole = train(Projected(parameters([(3,), (4,)], torch.bfloat16)), 2)
    saved, pickled = through_a_file(whole.state_dict()), pickle.dumps(whole)
    resumed = Projected([torch.nn.Parameter(p.detach().clone()) for p in params_of(whole)])
    generators = torch.get_rng_state(), GENERATOR.get_state()
    train(whole, 2, 2)
    for restore in (lambda: resumed.load_state_dict(saved) or resumed, lambda: pickle.loads(pickled)):
        rules.rule_of(Projected).first_state._observed.clear()  # As in a new process.
        assert_same_bits(train(restore(), 2, 2), whole)
    assert_identical([torch.get_rng_state(), GENERATOR.get_state()], generators)

    saved["state"][0]["basis"] = torch.zeros(3, 5)
    with pytest.raises(ValueError, match=r"first_state gives it \(3, 2\)"):
        resumed.load_state_dict(saved)
