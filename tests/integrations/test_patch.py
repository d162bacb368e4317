"""`adamite.patch`. Whole programs are in `test_launcher.py` and `test_unedited_programs.py`."""

import copy
import functools
import inspect
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import (
    assert_agree,
    assert_same_bits,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    run_code,
    through_a_file,
    train,
    train_rows,
)
from internals import _torch
from torch.optim import AdamW as ImportedEarly

import adamite

NAMES = ["Adam", "AdamW", "NAdam", "RAdam", "SparseAdam"]
SETTINGS = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "maximize": True}
OTHER_SETTINGS = {
    "SGD": {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
    "RMSprop": {"alpha": 0.9, "momentum": 0.5, "centered": True},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "Adamax": {"betas": (0.8, 0.9), "maximize": True},
    "Adadelta": {"rho": 0.8, "foreach": True},
    "ASGD": {"lambd": 0.01, "t0": 1},
    "Rprop": {"etas": (0.4, 1.3)},
    "Adafactor": {"d": 1.5, "weight_decay": 0.1},
}


class WithDefaults(torch.optim.AdamW):
    def __init__(self, params, scale=2):
        super().__init__(params, lr=0.01 * scale)
        self.scale = scale

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)


class Damped(torch.optim.AdamW):
    @functools.wraps(torch.optim.AdamW.step)
    def step(self, closure=None):
        super().step(closure)
        for state in self.state.values():
            state["exp_avg"].mul_(0.5)


class LoadsByName(torch.optim.AdamW):
    def load_state_dict(self, state_dict):
        torch.optim.AdamW.load_state_dict(self, state_dict)


class Counting(torch.optim.Optimizer):
    def add_param_group(self, group):
        super().add_param_group(group | {"number": len(self.param_groups)})


class WithLateMixin(torch.optim.Adam, Counting):
    pass


class PassesItsClass(torch.optim.AdamW):
    def zero_grad(self):
        super(self.__class__, self).zero_grad()


class PassesItsType(torch.optim.Adam):
    def state_dict(self):
        return super(type(self), self).state_dict()


class StepsByName(torch.optim.AdamW):
    def step_and_clear(self):
        torch.optim.AdamW.step(self)


class StepsByItsParent(WithDefaults):
    def step_and_clear(self):
        WithDefaults.step(self)


class SavesByAlias(ImportedEarly):
    @torch.no_grad()
    def state_dict(self):
        return ImportedEarly.state_dict(self)


class GetsItsState(torch.optim.AdamW):
    def __getstate__(self):
        return {key: getattr(self, key) for key in ("defaults", "state", "param_groups")}


class SetsItsState(torch.optim.AdamW):
    def __setstate__(self, state):
        vars(self).update(state)


class Registering(torch.optim.AdamW):
    def __init_subclass__(cls, *, name):
        cls.name = name


class Registered(Registering, name="mine"):
    pass


class WithMetaclass(torch.optim.AdamW, metaclass=type("Registry", (type,), {})):
    pass


class Reports(torch.optim.AdamW):
    def __init__(self, params):
        super().__init__(params)
        self._runtime_state = []


class HasARule(torch.optim.AdamW):
    update_rule = "decoupled"


class OldButSound(torch.optim.AdamW):
    """It comes close to each of the things for which a class is left alone."""

    def __init__(self, params):
        super(self.__class__, self).__init__(params)
        self.scheduler, self.is_trained = torch.optim.lr_scheduler.StepLR(self, 100), type(self).__name__

    def advance(self):
        self.step(), self.scheduler.step()

    def zero_grad(self):
        torch.optim.AdamW.zero_grad(self)

    def __getstate__(self):
        return super(OldButSound, self).__getstate__() | {"is_trained": self.is_trained}  # noqa: UP008

    def __setstate__(self, state):
        super().__setstate__(state)
        self.restored = type(self).__name__


class Logged(torch.optim.AdamW):
    """It keeps numbers for a training loop that may or may not clip."""

    def __init__(self, params, config, is_early=False):
        if is_early:
            self.configure(config)
        super().__init__(params)
        if not is_early:
            self.configure(config)

    def configure(self, config):
        for key, value in config.items():
            setattr(self, key, value)

    def count(self):
        self.skipped_steps = getattr(self, "skipped_steps", 0.5) + 1

    def last_norm(self):
        return self.grad_norm


def test_each_class_builds_ours_with_the_scripts_settings(algorithm):
    expected = train(getattr(torch.optim, algorithm)(parameters(), **SETTINGS), 7)
    with adamite.patch():
        optimizer = getattr(torch.optim, algorithm)(parameters(), *list(SETTINGS.values())[:4], maximize=True)
    assert type(optimizer) is getattr(adamite, algorithm) and optimizer.defaults == expected.defaults
    assert_agree(train(optimizer, 7), expected)


@pytest.mark.parametrize("name", OTHER_SETTINGS)
def test_the_rest_of_torch_optim_is_replaced_converted_and_resumed(name):
    def start(params=None):
        return getattr(torch.optim, name)(params or parameters(), lr=0.02, **OTHER_SETTINGS[name])

    class Derived(getattr(torch.optim, name)):
        pass

    theirs = train(start(), 2)
    with adamite.patch():
        whole, resumed = train(start(), 2), start(copy.deepcopy(params_of(theirs)))
        derived = train(Derived(parameters(), lr=0.02, **OTHER_SETTINGS[name]), 2)
        converted_twice = adamite.from_torch(train(start(), 2))
    resumed.load_state_dict(through_a_file(theirs.state_dict()))
    assert type(whole) is getattr(adamite, name) and whole.defaults == theirs.defaults
    expected = params_of(train(theirs, 2, 2))
    for optimizer in (whole, resumed, derived, converted_twice, adamite.from_torch(train(start(), 2))):
        assert isinstance(optimizer, getattr(adamite, name))
        torch.testing.assert_close(params_of(train(optimizer, 2, 2)), expected)


def test_lbfgs_is_the_only_class_of_torch_optim_that_is_left():
    classes = [kind for kind in map(vars(torch.optim).get, torch.optim.__all__) if isinstance(kind, type)]
    with adamite.patch():
        built = [kind(parameters([(2, 3)])) for kind in classes if kind is not torch.optim.Optimizer]
    assert [type(x) for x in built if not isinstance(x, adamite.Optimizer)] == [torch.optim.LBFGS]


def test_options_are_defaults_and_sparse_adam_takes_none():
    with adamite.patch(state_dtype="packed", max_grad_norm=np.float32(2), ema_decay=0.5):
        dense, own = ImportedEarly(parameters()), torch.optim.Adam(parameters(), ema_decay=0.9)
        sparse = torch.optim.SparseAdam(parameters([(12, 3)]))
    expected = adamite.AdamW(parameters(), state_dtype="packed", max_grad_norm=2, ema_decay=0.5)
    assert_same_bits(train(dense, 3), train(expected, 3))
    assert own.defaults["ema_decay"] == 0.9
    assert type(sparse) is adamite.SparseAdam
    assert_agree(train_rows(sparse, 3), train_rows(torch.optim.SparseAdam(parameters([(12, 3)])), 3))


def test_it_is_undone_completely_and_in_any_order():
    def attributes():
        classes = *(getattr(torch.optim, name) for name in (*NAMES, "Optimizer")), adamite.Optimizer
        return [*(dict(vars(kind)) for kind in classes), [*sys.meta_path]]

    before = attributes()
    outer, inner = adamite.patch(ema_decay=0.5), adamite.patch(master_weights=True)
    assert "ema_decay" not in torch.optim.Adam(parameters()).defaults
    with pytest.raises(KeyError), inner:
        with outer:
            pass
        assert torch.optim.Adam(parameters()).defaults["master_weights"]
        raise KeyError
    assert attributes() == before
    assert type(torch.optim.AdamW(parameters())) is torch.optim.AdamW
    with pytest.raises(RuntimeError, match="undone"), inner:
        pass


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"state_type": "packed"}, TypeError, "'state_type'; it takes .*state_dtype"),
        ({"lr": 0.1}, TypeError, "'lr'"),
        ({"state_dtype": "int8"}, ValueError, "state_dtype"),
        ({"ema_decay": 2}, ValueError, "ema_decay"),
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm"),
        ({"master_weights": "false"}, TypeError, "master_weights"),
        ({"state_dtype": "packed", "sparse": "rowwise"}, RuntimeError, "rowwise"),
    ],
)
def test_bad_options_are_refused_at_the_call(options, error, cause):
    with pytest.raises(error, match=cause):
        adamite.patch(**options)
    assert type(torch.optim.Adam(parameters())) is torch.optim.Adam


@pytest.mark.parametrize(
    "hint", [{"foreach": True}, {"foreach": False}, {"fused": False}, {"fused": True}], ids=str
)
def test_hints_are_saved_for_torch_and_do_not_choose_the_path(hint):
    first, second = parameters()[:2]
    with adamite.patch():
        optimizer = torch.optim.AdamW([first], **hint)
    optimizer.add_param_group({"params": [second], "foreach": True})
    optimizer.load_state_dict(through_a_file(train(optimizer, 1).state_dict()))
    assert optimizer.state_dict()["param_groups"][0].items() >= hint.items()
    for each in (optimizer, pickle.loads(pickle.dumps(optimizer))):
        assert paths_taken(train(each, 1)) == {"fused"}


def test_a_hint_does_not_stand_against_the_backend(gpu):
    with adamite.patch(backend="triton"):
        optimizer = torch.optim.AdamW(parameters(device=gpu.device), foreach=True)
    assert paths_taken(train(optimizer, 1)) == {"triton"}


@pytest.mark.parametrize(("options", "path"), [({}, "torch fused"), ({"state_dtype": "packed"}, "foreach")])
def test_without_triton_fused_true_is_followed_as_far_as_the_options_allow(monkeypatch, options, path):
    monkeypatch.setattr(_torch, "fused_devices", lambda: ["meta"])
    monkeypatch.setattr(_torch, "foreach_devices", lambda: ["meta"])
    with adamite.patch(**options):
        optimizer = torch.optim.AdamW(parameters(device="meta"), fused=True)
    assert paths_taken(train(optimizer, 2)) == {path}


def test_types_and_signatures_look_as_they_did():
    def probes():
        classes = [getattr(torch.optim, name) for name in NAMES]
        return [(kind, inspect.signature(kind), inspect.getfullargspec(kind.__init__)) for kind in classes]

    before = probes()
    with adamite.patch():
        assert probes() == before and "fused" in inspect.signature(torch.optim.AdamW).parameters
        optimizer = torch.optim.AdamW(parameters())
        assert isinstance(optimizer, torch.optim.AdamW) and isinstance(optimizer, torch.optim.Adam)
        assert not isinstance(torch.optim.Adam(parameters()), torch.optim.AdamW)


def test_a_subclass_that_inherits_the_step_gets_ours():
    class Unused(torch.optim.AdamW):
        pass

    # torch does this to the class of the first optimizer that it builds.
    Unused.step = torch.optim.Optimizer.profile_hook_step(Unused.step)
    expected, calls = train(adamite.AdamW(parameters(), lr=0.03, state_dtype="packed"), 2), []
    with adamite.patch(state_dtype="packed"):
        optimizers = WithDefaults(parameters(), scale=3), Unused(parameters(), lr=0.03)
    for optimizer in optimizers:
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        assert_same_bits(train(optimizer, 2), expected)
    assert len(calls) == 4 and isinstance(optimizers[0], WithDefaults) and optimizers[0].scale == 3
    assert_same_bits(train(copy.deepcopy(optimizers[0]), 1, 2), train(expected, 1, 2))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (Damped, "its own step"),
        (LoadsByName, "super()"),
        (WithLateMixin, "Counting comes after"),
        (PassesItsClass, "zero_grad passes the object's own class"),
        (PassesItsType, "state_dict passes the object's own class"),
        (StepsByName, "step_and_clear calls torch's step by name"),
        (StepsByItsParent, "torch's step by name"),
        (SavesByAlias, "torch's state_dict by name"),
        (GetsItsState, "__getstate__ does not call super()"),
        (SetsItsState, "__setstate__ does not call super()"),
        (Registered, "__init_subclass__"),
        (WithMetaclass, "metaclass Registry"),
        (Reports, "its own _runtime_state"),
        (HasARule, "its own update_rule"),
    ],
)
def test_a_subclass_that_may_compute_something_else_is_left_and_named_once(kind, cause, capsys):
    expected = train(kind(parameters()), 3)
    with adamite.patch(state_dtype="packed"):
        optimizer, _ = kind(parameters()), kind(parameters())
        assert_same_bits(train(optimizer, 3), expected)
    assert type(optimizer) is kind and optimizer.param_groups[0].keys() == expected.param_groups[0].keys()
    (line,) = capsys.readouterr().err.splitlines()
    assert kind.__name__ in line and cause in line and "choose adamite.Adam" in line


def test_a_subclass_that_defers_to_its_base_gets_ours():
    expected = train(adamite.AdamW(parameters(), state_dtype="packed", max_grad_norm=0.5), 3)
    with adamite.patch(state_dtype="packed", max_grad_norm=0.5):
        optimizer = train(OldButSound(parameters()), 1)
    give_gradients(params_of(optimizer), 1)
    optimizer.advance(), optimizer.zero_grad()
    twin = pickle.loads(pickle.dumps(optimizer))
    twin.load_state_dict(through_a_file(optimizer.state_dict()))
    assert (twin.is_trained, twin.restored, twin.max_grad_norm) == ("OldButSound", "OldButSound", 0.5)
    assert_same_bits(train(twin, 1, 2), expected)


def test_torchs_step_called_by_name_from_outside_is_refused(algorithm):
    with adamite.patch():
        optimizer = train(getattr(torch.optim, algorithm)(parameters()), 1)
    with pytest.raises(TypeError, match=r"called by name.*call optimizer\.step\(\)"):
        getattr(torch.optim, algorithm).step(optimizer)
    assert_same_bits(optimizer, train(getattr(adamite, algorithm)(parameters()), 1))


def test_every_attribute_of_our_class_is_known_to_the_patch(algorithm):
    kinds = getattr(adamite, algorithm), getattr(torch.optim, algorithm)
    ours, theirs = ({*dir(train(kind(parameters()), 1))} for kind in kinds)
    shared = {"max_grad_norm", "skip_nonfinite", "grad_norm", "skipped_steps"}
    shared |= {"_opt_called", "_step_supports_amp_scaling"}  # torch sets these too, with the same meaning.
    names = {name for name in ours - theirs - shared if not name.startswith("__")}
    with adamite.patch():
        built = {name: type("Own", kinds[1:], {name: None})(parameters()) for name in names}
    assert len(names) > 10 and [name for name, x in built.items() if isinstance(x, adamite.Optimizer)] == []


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 2.0}], ids=str)
def test_what_a_subclass_sets_for_its_own_loop_stays_its_own(options, is_early):
    config = {"max_grad_norm": 0.1, "skip_nonfinite": "warn", "grad_norm": [], "skipped_steps": 0.25}
    with adamite.patch(state_dtype="packed", **options):
        optimizer = train(Logged(parameters(), config, is_early), 2)
    assert {key: getattr(optimizer, key) for key in config} == config
    optimizer.max_grad_norm = -1
    expected = train(adamite.AdamW(parameters(), state_dtype="packed", **options), 3)
    assert_same_bits(train(optimizer, 1, 2), expected)


def test_what_a_subclass_has_not_set_is_ours():
    with adamite.patch():
        optimizer = Logged(parameters(), {})
    optimizer.count()
    assert optimizer.skipped_steps == 1.5 and optimizer.max_grad_norm is None
    optimizer.max_grad_norm = 0.5
    expected = train(adamite.AdamW(parameters(), max_grad_norm=0.5), 2)
    assert_same_bits(train(optimizer, 2), expected)
    assert optimizer.grad_norm == optimizer.last_norm() == expected.grad_norm


def test_threads_enter_and_leave_at_once_and_each_gets_its_own_options(request):
    def attributes():
        return [
            vars(getattr(torch.optim, name)).get(key)
            for name in (*NAMES, "Optimizer")
            for key in ("__init__", "__subclasses__")
        ]

    def build(decay):
        found = set()
        for _ in range(150):
            with adamite.patch(ema_decay=decay):
                found.add(torch.optim.AdamW([weight]).defaults.get("ema_decay"))
            assert type(torch.optim.AdamW([weight])) in (torch.optim.AdamW, adamite.AdamW)
        return found

    before, (weight,), decays = attributes(), parameters([(2,)]), [0.1, 0.2, 0.3]
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(len(decays)) as pool:
        assert [*pool.map(build, decays)] == [{decay} for decay in decays]
        assert attributes() == before
        with adamite.patch():
            assert type(pool.submit(torch.optim.AdamW, [weight]).result()) is adamite.AdamW


def test_torchs_class_is_left_if_a_script_has_wrapped_its_step(monkeypatch, capsys):
    step, calls = torch.optim.Adam.step, []
    monkeypatch.setattr(
        torch.optim.Adam, "step", functools.wraps(step)(lambda self: calls.append(step(self)))
    )
    with adamite.patch():
        train(torch.optim.Adam(parameters()), 2)
    assert len(calls) == 2 and "left torch.optim.Adam as it is" in capsys.readouterr().err


def test_pickles_and_checkpoints_load_in_a_process_that_is_not_patched(tmp_path):
    with adamite.patch():
        plain = train(torch.optim.AdamW(parameters(), fused=True), 2)
    with adamite.patch(state_dtype="packed"):
        packed, derived = train(torch.optim.AdamW(parameters()), 2), train(WithDefaults(parameters()), 2)
        torch.save([torch.optim.AdamW, plain, packed, derived], tmp_path / "saved")
    torch.save([params_of(train(x, 1, 2)) for x in (plain, packed, derived)], tmp_path / "expected")
    run_code(f"""
        import copy, sys, torch, adamite
        from helpers import assert_identical, params_of, train
        sys.path.append({str(inspect.getfile(Damped).rpartition("test_patch")[0])!r})
        kind, *optimizers = torch.load({str(tmp_path / "saved")!r}, weights_only=False)
        expected = torch.load({str(tmp_path / "expected")!r})

        for kind, saved, weights in zip([kind, adamite.AdamW], optimizers, expected):
            new = kind(copy.deepcopy(params_of(saved)))
            new.load_state_dict(copy.deepcopy(saved.state_dict()))
            assert type(new) is kind
            torch.testing.assert_close(params_of(train(new, 1, 2)), weights)
        assert_identical([params_of(train(x, 1, 2)) for x in optimizers], expected)
        assert type(optimizers[2]).__name__ == "WithDefaults"
    """)


def test_a_script_that_converts_its_optimizer_keeps_working():
    with adamite.patch(state_dtype="packed", max_grad_norm=0.5):
        converted = adamite.from_torch(
            train(torch.optim.AdamW(parameters(), foreach=False), 1), ema_decay=0.5
        )
    expected = train(adamite.AdamW(parameters(), state_dtype="packed", max_grad_norm=0.5), 1)
    expected.param_groups[0]["ema_decay"] = 0.5
    assert_same_bits(train(converted, 2, 1), train(expected, 2, 1))
    assert paths_taken(converted) == {"fused"}


def test_a_patched_step_compiles_without_a_break():
    expected = train(torch.optim.AdamW(parameters()), 2)
    with adamite.patch():
        optimizer = torch.optim.AdamW(parameters(), foreach=True)
        optimizer.step = torch.compile(optimizer.step, backend="eager", fullgraph=True)
        assert_agree(train(optimizer, 2), expected)


def test_importing_adamite_imports_no_framework_until_its_callback_is_named():
    code = """
        import sys, adamite
        print(*{"lightning", "transformers", "bitsandbytes"} & sys.modules.keys())
        print(adamite.integrations.lightning.EMACallback.__name__)
    """
    assert run_code(code).splitlines() == ["", "EMACallback"]
