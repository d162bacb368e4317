"""Which optimizers get the patch's options, and the lines that say so."""

import pickle
import sys
import time

import pytest
import torch
from helpers import assert_same_bits, in_train_mode, parameters, through_a_file, train

import adamite
from adamite.compat.caffe2 import AdamOptimizer
from adamite.compat.timm import Nadam

MATRICES = [(4, 6), (3, 3)]
EVERY_OPTION = {"state_dtype": torch.bfloat16, "stochastic_rounding": False, "sparse": "lazy"}
EVERY_OPTION |= dict.fromkeys(["ema_decay", "max_grad_norm", "clipping_threshold"], 0.5)
EVERY_OPTION |= dict.fromkeys(["master_weights", "skip_nonfinite", "track_norms", "caution"], True)
EVERY_OPTION |= dict.fromkeys(["cautious_weight_decay", "corrected_weight_decay"], True)


class SignSGD(adamite.Optimizer):
    def __init__(self, params, **options):
        super().__init__(params, {"lr": 0.1}, **options)

    @staticmethod
    def update_rule(p, g, state, group):
        return p - group["lr"] * g.sign()


@pytest.fixture
def lines(capsys):
    return lambda: [line.removeprefix("adamite: ") for line in capsys.readouterr().err.splitlines()]


def state_bytes(optimizer):
    return sum(x.nbytes for state in optimizer.state.values() for x in state.values() if x.dim())


def accepts(kind, key, value):
    try:
        kind(parameters(MATRICES), **{key: value})
    except (TypeError, ValueError, RuntimeError):
        return False
    return True


OUR_CLASSES = [kind for kind in map(vars(adamite).get, adamite.__all__) if isinstance(kind, type)]


@pytest.mark.parametrize(
    "kind", [*(x for x in OUR_CLASSES if x not in (adamite.Optimizer, adamite.SparseAdam)), SignSGD]
)
def test_a_class_gets_the_options_that_its_constructor_takes_and_its_line_names_the_rest(kind, lines):
    def start(**options):
        return in_train_mode(kind(parameters(MATRICES, torch.bfloat16), foreach=False, **options))

    taken = {key: value for key, value in EVERY_OPTION.items() if accepts(kind, key, value)}
    expected = train(start(**taken), 2)
    with adamite.patch(**EVERY_OPTION):
        optimizer = train(start(), 1)
    twin = pickle.loads(pickle.dumps(optimizer))
    twin.load_state_dict(through_a_file(optimizer.state_dict()))
    for each in (optimizer, twin):
        assert_same_bits(train(each, 1, 1), expected)
        assert each.state_dict()["param_groups"] == expected.state_dict()["param_groups"]
        assert each.defaults == expected.defaults and adamite.statistics(each) == adamite.statistics(expected)
    (line,) = lines()
    assert line.startswith("built ") and f"its state takes {state_bytes(optimizer)} bytes for 33 " in line
    assert {key for key in EVERY_OPTION if f" {key}=" in line.partition(";")[0]} == taken.keys()
    assert {key for key in EVERY_OPTION if f"cannot take {key}:" in line} == EVERY_OPTION.keys() - taken


def test_what_the_script_passes_goes_before_the_patchs_options():
    first, second = parameters()[:2]
    with adamite.patch(state_dtype="packed", ema_decay=0.5, max_grad_norm=1.0):
        own = adamite.AdamW([first], state_dtype=None, ema_decay=0.9, max_grad_norm=2.0)
        grouped = Nadam([{"params": [first], "ema_decay": None}, {"params": [second], "ema_decay": 0.9}])
    assert "state_dtype" not in own.defaults and (own.defaults["ema_decay"], own.max_grad_norm) == (0.9, 2.0)
    grouped.add_param_group({"params": parameters([(2,)])})
    assert [group.get("ema_decay") for group in grouped.param_groups] == [None, 0.9, 0.5]


def test_packed_moments_go_to_the_optimizers_and_groups_that_can_have_them(lines):
    def groups():
        matrix, vector = parameters([(4, 6), (5,)])
        return [{"params": [matrix]}, {"params": [vector], "use_muon": False}]

    with adamite.patch(state_dtype="packed"):
        muon, mixed = torch.optim.Muon(parameters(MATRICES)), adamite.Muon(groups())
        amsgrad = torch.optim.Adam(parameters(), amsgrad=True)
        torch.optim.SparseAdam(parameters()), AdamOptimizer(parameters())
    reason = "state_dtype='packed' needs two moments, and Muon has one"
    assert [line.partition(" parameters. It cannot take state_dtype: ")[2] for line in lines()] == [
        reason,
        f"{reason} (group 0)",
        "state_dtype='packed' does not support `amsgrad`",
        "SparseAdam takes no options",
        "AdamOptimizer takes no options",
    ]
    assert_same_bits(train(muon, 2), train(adamite.Muon(parameters(MATRICES)), 2))
    assert_same_bits(train(amsgrad, 2), train(adamite.Adam(parameters(), amsgrad=True), 2))
    for_muon, for_adamw = groups()
    expected = adamite.Muon([for_muon, for_adamw | {"state_dtype": "packed"}])
    assert_same_bits(train(mixed, 2), train(expected, 2))


def test_each_optimizer_is_announced_with_the_size_that_its_state_will_have(lines):
    params = parameters([(100, 100), (500,), (7,)], torch.bfloat16)
    params[2].requires_grad_(False)
    with adamite.patch(state_dtype="packed", master_weights=True, skip_nonfinite=False):
        optimizer = torch.optim.AdamW(params)
        torch.optim.AdamW(params[1:]), torch.optim.LBFGS(params), torch.optim.LBFGS(params)
        said = lines()
    options = "with state_dtype='packed', master_weights=True"
    assert said == [
        f"replaced torch.optim.AdamW, {options}; its state takes 42.0 kB for 10,500 parameters",
        f"replaced torch.optim.AdamW, {options}; its state takes 2.0 kB for 500 parameters",
        "left torch.optim.LBFGS as it is, without any options, because the patch knows no class of "
        "Adamite's that computes the same. For Adamite's step, choose adamite.AdamW",
    ]
    adamite.init_state(optimizer)
    assert state_bytes(optimizer) == 42_000


def test_many_of_one_class_share_a_line_that_does_not_wait_for_the_end(lines):
    shared = "replaced {} more of torch.optim.Adam, with no options; their state takes {} for {} parameters"
    with adamite.patch():
        for param in parameters([(10,)] * 23):
            torch.optim.Adam([param])
        said, deadline = lines(), time.monotonic() + 60
        while len(said) < 4 and time.monotonic() < deadline:
            time.sleep(0.05)
            said += lines()
        torch.optim.Adam([param])
    said += lines()
    assert (
        said[:3]
        == ["replaced torch.optim.Adam, with no options; its state takes 80 bytes for 10 parameters"] * 3
    )
    assert said[3:] == [shared.format(20, "1.6 kB", 200), shared.format(1, "80 bytes", 10)]


ENGINE = """
import torch

def is_zero_supported_optimizer(optimizer):
    return type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)

def accepts(optimizer):
    return is_zero_supported_optimizer(optimizer)
"""


@pytest.fixture
def deepspeed_engine(tmp_path, monkeypatch):
    """A function that imports a stand-in for the module in which DeepSpeed checks an optimizer for ZeRO."""
    (tmp_path / "deepspeed" / "runtime").mkdir(parents=True)
    (tmp_path / "deepspeed" / "runtime" / "engine.py").write_text(ENGINE)
    (tmp_path / "deepspeed" / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda: __import__("deepspeed.runtime.engine").runtime.engine
    for name in ("deepspeed", "deepspeed.runtime", "deepspeed.runtime.engine"):
        del sys.modules[name]


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_deepspeeds_zero_accepts_what_it_would_have_accepted(deepspeed_engine, is_imported_first, lines):
    if is_imported_first:
        deepspeed_engine()
    with adamite.patch(state_dtype="packed", max_grad_norm=0.1, track_norms=True, caution=True):
        optimizer, engine = torch.optim.AdamW(parameters()), deepspeed_engine()
        assert engine.accepts(optimizer) and not engine.accepts(torch.optim.RAdam(parameters()))
    assert not engine.accepts(optimizer)
    assert "ZeRO, torch.optim.AdamW cannot take max_grad_norm, track_norms, caution: it gets" in lines()[1]
    assert_same_bits(train(optimizer, 2), train(adamite.AdamW(parameters(), state_dtype="packed"), 2))
