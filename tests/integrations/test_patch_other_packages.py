"""The patch on the classes of other packages, with those packages as the oracles."""

import copy
import pickle
import re
from functools import partial

import bitsandbytes as bnb
import lion_pytorch
import pytest
import schedulefree
import torch
import torch.distributed.fsdp
from helpers import (
    assert_are_nearest,
    assert_same_bits,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    through_a_file,
    train,
)
from transformers.optimization import Adafactor, AdafactorSchedule

import adamite
from adamite.compat import transformers as compat

SHAPES = [(70, 70), (7,)]
SAME_MATHS = {
    "Adafactor": (Adafactor, compat.Adafactor, (0.01, (1e-20, 1e-2), 0.5, -0.7, 0.9, 0.5, False, False)),
    "Lion": (lion_pytorch.Lion, adamite.Lion, (0.01, (0.8, 0.9), 0.5)),
    "schedule-free": (
        schedulefree.AdamWScheduleFree,
        adamite.AdamWScheduleFree,
        (0.01, (0.8, 0.9), 1e-4, 0.5, 3),
    ),
    "Adam": (bnb.optim.Adam, adamite.AdamW, (0.01, (0.8, 0.9), 1e-4, 0.5, True)),
    "AdamW32bit": (bnb.optim.AdamW32bit, adamite.AdamW, (0.01, "(0.8, 0.9)")),
    "AdEMAMix32bit": (bnb.optim.AdEMAMix32bit, adamite.AdEMAMix, (0.01, (0.8, 0.9, 0.99), 3.0, 4, 5)),
}

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")


@pytest.fixture(autouse=True)
def manager(monkeypatch):
    monkeypatch.setattr(bnb.optim.GlobalOptimManager, "_instance", None)
    return bnb.optim.GlobalOptimManager.get_instance()


def ready(optimizer):
    getattr(optimizer, "train", bool)()
    return optimizer


@pytest.mark.parametrize("has_arguments", [False, True], ids=["defaults", "arguments"])
@pytest.mark.parametrize("name", SAME_MATHS)
def test_it_computes_what_the_package_does_and_resumes_from_its_file(name, has_arguments, capsys):
    kind, ours, arguments = SAME_MATHS[name]

    def start(params):
        return ready(kind(params, *arguments * has_arguments))

    theirs = train(start(parameters(SHAPES)), 2)
    with adamite.patch():
        whole, resumed = start(parameters(SHAPES)), start(copy.deepcopy(params_of(theirs)))
    assert f"{kind.__name__} by adamite.{ours.__name__}, with" in capsys.readouterr().err.replace(
        "compat.transformers.", ""
    )
    assert isinstance(whole, kind) and isinstance(whole, ours) and vars(theirs).keys() <= vars(whole).keys()
    resumed.load_state_dict(through_a_file(theirs.state_dict()))
    unpickled = pickle.loads(pickle.dumps(train(whole, 2)))
    expected = params_of(train(theirs, 3, 2))
    for optimizer in (whole, resumed, unpickled):
        torch.testing.assert_close(params_of(train(optimizer, 3, 2)), expected)
    assert type(unpickled) is type(whole) and paths_taken(whole) == paths_taken(ours(parameters(SHAPES)))


@pytest.mark.parametrize(
    ("kind", "state_dtype"),
    [
        (bnb.optim.AdamW8bit, "packed"),
        (partial(bnb.optim.AdamW, optim_bits=8), "packed"),
        (partial(bnb.optim.Adam8bit, weight_decay=0.01), "packed"),
        (bnb.optim.AdamW, torch.float32),
    ],
)
def test_bitsandbytes_bits_choose_the_format_unless_the_patch_has_one(kind, state_dtype, manager):
    model = torch.nn.ParameterList(parameters(SHAPES, torch.bfloat16))
    with adamite.patch():
        optimizer = kind(model.parameters())
        manager.register_module_override(model, "0", {"optim_bits": 32})  # Trainer does so for embeddings.
    optimizer.load_state_dict(optimizer.state_dict(), move_to_device=False)
    expected = adamite.AdamW(parameters(SHAPES, torch.bfloat16), state_dtype=state_dtype)
    assert_same_bits(train(optimizer, 2), train(expected, 2))
    with adamite.patch(state_dtype=torch.bfloat16):
        assert kind(parameters()).param_groups[0]["state_dtype"] == torch.bfloat16


def test_an_8_bit_file_is_resumed_with_the_nearest_packed_moments():
    theirs = train(bnb.optim.AdamW8bit(parameters(SHAPES)), 3)
    with adamite.patch():
        resumed = bnb.optim.AdamW8bit(params_of(theirs))
    resumed.load_state_dict(through_a_file(theirs.state_dict()))
    decoded = adamite.from_torch(theirs)
    for param in params_of(resumed):
        assert_are_nearest(resumed.state[param], decoded.state[param])
    torch.optim.AdamW(params_of(resumed)).load_state_dict(adamite.torch_state_dict(resumed))


def test_a_script_may_step_bitsandbytes_parameters_one_by_one():
    def step_singly(optimizer, number):
        give_gradients(params_of(optimizer), number)
        for group_id, group in enumerate(optimizer.param_groups):
            (param,) = group["params"]
            if not optimizer.state[param]:
                optimizer.init_state(group, param, group_id, 0)
            optimizer.prefetch_state(param)
            optimizer.update_step(group, param, group_id, 0)

    def groups():
        return [{"params": [param], "lr": lr} for param, lr in zip(parameters(SHAPES), (0.1, 0.2))]

    with adamite.patch(ema_decay=0.5):
        optimizer = bnb.optim.AdamW8bit(groups())
    for number in range(3):
        step_singly(optimizer, number)
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_same_bits(optimizer, train(adamite.AdamW(groups(), state_dtype="packed", ema_decay=0.5), 3))
    optimizer.max_grad_norm = 1.0
    with pytest.raises(ValueError, match="max_grad_norm needs a whole step"):
        step_singly(optimizer, 3)


def test_transformers_schedule_reads_the_rate_of_a_replaced_or_converted_adafactor():
    with adamite.patch():
        replaced = Adafactor(parameters(SHAPES), warmup_init=True)
    theirs, original = (train(Adafactor(parameters(SHAPES), warmup_init=True), 2) for _ in range(2))
    converted = adamite.from_torch(original)
    assert type(converted) is compat.Adafactor
    train(theirs, 1, 2)
    for ours in (train(replaced, 3), train(converted, 1, 2)):
        torch.testing.assert_close(params_of(ours), params_of(theirs))
        torch.testing.assert_close(AdafactorSchedule(ours).get_lr(), AdafactorSchedule(theirs).get_lr())


@pytest.mark.parametrize("kind", [Adafactor, torch.optim.Adafactor])
def test_adafactor_takes_a_flat_parameter_of_fully_sharded_data_parallel_for_a_vector(kind):
    flat = torch.distributed.fsdp.FlatParameter(parameters([(20,)])[0].detach())
    with adamite.patch():
        optimizer = train(kind([flat]), 2)
    assert isinstance(optimizer, adamite.Optimizer)
    torch.testing.assert_close([flat.data], params_of(train(kind(parameters([(20,)])), 2)))


class ScalesItsUpdate(lion_pytorch.Lion):
    def __init__(self, params):
        super().__init__(params)
        self.update_fn = lambda p, grad, *_: p.sub_(grad)


class HasItsOwnState(bnb.optim.AdamW):
    def init_state(self, group, p, *indices):
        super().init_state(group, p, *indices)
        self.state[p]["state2"].fill_(1)


class StepsByName(bnb.optim.AdamW):
    def advance(self):
        bnb.optim.AdamW.step(self)


def complex_lion(params):
    return lion_pytorch.Lion([torch.nn.Parameter(param.detach().cfloat()) for param in params])


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (bnb.optim.PagedAdamW8bit, "pages its state .* optim='adamw_8bit'"),
        (partial(bnb.optim.AdEMAMix, is_paged=True), "pages its state"),
        (bnb.optim.Lion8bit, "as little state.* choose adamite.Lion"),
        (bnb.optim.AdEMAMix8bit, "as little state.* choose adamite.AdEMAMix"),
        (bnb.optim.Lion, "knows no class.* choose adamite.Lion"),
        (partial(bnb.optim.AdamW8bit, betas=(0.99, 0.999)), "poor at its betas"),
        (partial(lion_pytorch.Lion, weight_decay=0.1, decoupled_weight_decay=True), "divides the decay"),
        (partial(lion_pytorch.Lion, betas=(0.9, 1.0)), "refuses its arguments .*beta"),
        (complex_lion, "complex parameter"),
        (schedulefree.RAdamScheduleFree, "knows no class"),
        (ScalesItsUpdate, "its own update_fn"),
        (HasItsOwnState, "its own init_state"),
        (StepsByName, "bitsandbytes's step by name"),
    ],
)
def test_what_would_differ_or_need_more_memory_is_left_and_its_line_says_why(kind, words, capsys):
    expected = train(ready(kind(parameters(SHAPES))), 2)
    with adamite.patch(ema_decay=0.5):
        optimizer = train(ready(kind(parameters(SHAPES))), 2)
    assert type(optimizer) is type(expected) and vars(optimizer).keys() == vars(expected).keys()
    assert optimizer.state_dict()["param_groups"] == expected.state_dict()["param_groups"]
    assert_same_bits(optimizer, expected)
    (line,) = capsys.readouterr().err.splitlines()
    assert re.match(f"adamite: left .*{type(expected).__name__} as it is.*{words}", line)


@pytest.mark.parametrize("is_early", [True, False], ids=["before building", "after building"])
def test_bitsandbytes_keeps_an_optimizer_that_has_a_rate_for_one_parameter(is_early, manager, capsys):
    def start():
        params = parameters(SHAPES)
        optimizer = None if is_early else bnb.optim.AdamW8bit(params)
        manager.override_config(params[1], "lr", 0.5)
        return optimizer or bnb.optim.AdamW8bit(params)

    expected = train(start(), 2)
    with adamite.patch(ema_decay=0.5):
        optimizer = train(start(), 2)
    assert type(optimizer) is bnb.optim.AdamW8bit
    assert_same_bits(optimizer, expected)
    assert "lr=0.5 for parameter 1 of group 0" in capsys.readouterr().err.splitlines()[-1]


def test_such_a_rate_is_refused_once_the_optimizer_has_adamites_state(manager):
    with adamite.patch():
        optimizer = train(bnb.optim.AdamW8bit(parameters(SHAPES)), 1)
        with pytest.raises(RuntimeError, match=r"lr=0\.5 .* without `adamite run`"):
            manager.override_config(params_of(optimizer)[1], "lr", 0.5)


class Warm(schedulefree.AdamWScheduleFree):
    def __init__(self, params, warmup_steps=2):
        super().__init__(params, 0.1, warmup_steps=warmup_steps)
        self.switches = 0
        self.train()

    def train(self):
        super().train()
        self.switches += 1


def test_a_subclass_gets_adamites_methods_in_place_of_the_packages():
    with adamite.patch(ema_decay=0.5):
        optimizer = Warm(parameters())
    assert isinstance(optimizer, Warm) and optimizer.switches == 1
    expected = ready(adamite.AdamWScheduleFree(parameters(), 0.1, warmup_steps=2, ema_decay=0.5))
    assert_same_bits(train(copy.deepcopy(optimizer), 3), train(expected, 3))


def test_a_script_may_edit_its_groups_build_another_of_the_type_and_convert():
    with adamite.patch(ema_decay=0.5):
        optimizer = lion_pytorch.Lion([group := {"params": parameters()}], lr=0.5)
        another = type(optimizer)(parameters(), use_triton=False, **optimizer.defaults)
        converted = adamite.from_torch(train(lion_pytorch.Lion(parameters(), lr=0.5), 1), max_grad_norm=1e9)
    assert optimizer.param_groups[0] is group and type(another) is type(optimizer)
    assert type(converted) is adamite.Lion
    expected = train(adamite.Lion(parameters(), lr=0.5, ema_decay=0.5), 2)
    for each in (train(optimizer, 1), train(another, 1), converted):
        assert_same_bits(train(each, 1, 1), expected)


def test_a_name_that_lightnings_command_line_looks_up_stays_unique():
    def subclasses(kind):
        return {found for child in kind.__subclasses__() for found in (child, *subclasses(child))}

    with adamite.patch():
        lion_pytorch.Lion(parameters())
        found = {kind for kind in subclasses(torch.optim.Optimizer) if kind.__name__ == "Lion"}
    # A user's own rule of that name, as other tests have, is rightly listed.
    ours = {kind for kind in found if issubclass(kind, adamite.Lion)}
    assert lion_pytorch.Lion in found and not ours
