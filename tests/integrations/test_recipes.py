"""Frameworks that are handed one of Adamite's optimizers, or whose own is converted."""

import copy
import importlib.util
import re
import types

import accelerate
import lightning
import pytest
import stable_baselines3
import torch
import transformers
from helpers import (
    ROOT,
    assert_identical,
    give_gradients,
    params_of,
    paths_taken,
    run_code,
    tied_model,
    train,
)
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import nn
from trainers import QUIET, Regression, batches, language_model, network, training_arguments

import adamite

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore::UserWarning:lightning", "ignore::FutureWarning", "error:.*from_torch"
    ),
    pytest.mark.usefixtures("fresh_accelerate"),
]


def recipe(heading):
    page = (ROOT / "docs" / "frameworks.md").read_text(encoding="utf-8")
    return re.search(rf"^## {heading}\n.*?^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)[1]


def test_a_trainer_that_converts_its_optimizer_trains_as_before_and_resumes_from_torchs(tmp_path):
    class Converting(transformers.Trainer):
        def create_optimizer(self, *args, **kwargs):
            if self.optimizer is None:
                self.optimizer = adamite.from_torch(super().create_optimizer(*args, **kwargs))
            return self.optimizer

    (expected, dataset), (model, _) = language_model(), language_model()
    transformers.Trainer(expected, training_arguments(tmp_path / "torch"), train_dataset=dataset).train()
    trainer = Converting(model, training_arguments(tmp_path / "ours"), train_dataset=dataset)
    for checkpoint in (None, str(tmp_path / "torch" / "checkpoint-3")):
        trainer.train(resume_from_checkpoint=checkpoint)
        torch.testing.assert_close(model.state_dict(), expected.state_dict())
        assert paths_taken(trainer.optimizer) == {"fused"}


def test_stepping_in_backward_under_trainer_logs_the_true_norm_and_refuses_to_clip(tmp_path):
    def run(limit, in_backward):
        model, dataset = language_model()
        optimizer = adamite.AdamW(model.parameters(), lr=0.01)
        if in_backward:
            adamite.step_in_backward(optimizer)
        arguments = training_arguments(
            tmp_path, max_grad_norm=limit, gradient_accumulation_steps=1, logging_steps=1
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=dataset, optimizers=(optimizer, None))
        trainer.train()
        return [entry["grad_norm"] for entry in trainer.state.log_history[:-1]], model.lm_head.weight

    norms, weight = run(0, False)
    assert len(norms) == 6 and min(norms) > 0.01
    assert_identical(run(0, True), (norms, weight))
    with pytest.raises(RuntimeError, match="max_grad_norm=0"):
        run(0.01, True)


def test_lightnings_clipping_is_refused_when_stepping_in_backward():
    def run(limit, in_backward):
        module = Regression()
        optimizer = adamite.AdamW(module.parameters(), lr=0.01)
        if in_backward:
            adamite.step_in_backward(optimizer)
        module.configure_optimizers = lambda: optimizer
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, gradient_clip_val=limit, **QUIET)
        trainer.fit(module, batches())
        return module.network[0].weight

    unclipped = run(None, False)
    assert_identical(run(None, True), unclipped)
    with pytest.raises(RuntimeError, match="gradient_clip_val=None"):
        run(0.01, True)


@pytest.mark.filterwarnings("ignore:::lightning.pytorch.cli")
def test_lightning_cli_takes_a_full_class_path_or_under_the_patch_a_name(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train.py"])

    def optimizer(*arguments):
        cli = LightningCLI(Regression, run=False, args=list(arguments), trainer_defaults=QUIET)
        return cli.model.configure_optimizers()

    ours = optimizer("--optimizer=adamite.AdamW", "--optimizer.ema_decay=0.9")
    assert type(ours) is adamite.AdamW and ours.defaults["ema_decay"] == 0.9
    assert type(optimizer("--optimizer=torch.optim.AdamW")) is torch.optim.AdamW
    with pytest.raises(SystemExit):
        optimizer("--optimizer=AdamW")
    assert "full class path" in " ".join(capsys.readouterr().err.split())

    # bitsandbytes, which other tests import, has an AdamW too. `test_unedited_programs.py` tries that name.
    with adamite.patch():
        assert type(optimizer("--optimizer=NAdam")) is adamite.NAdam
        ours = optimizer("--optimizer=adamite.AdamW", "--optimizer.ema_decay=0.9")
    assert ours.defaults["ema_decay"] == 0.9


def by_fabric(optimizer):
    return lightning.Fabric(accelerator="cpu").setup_optimizers(optimizer)


def by_accelerate(optimizer):
    return accelerate.Accelerator(cpu=True).prepare(optimizer)


@pytest.mark.parametrize("wrap", [by_accelerate, LightningOptimizer, by_fabric], ids=lambda x: x.__name__)
def test_every_function_takes_a_wrapped_optimizer(wrap):
    model, exact = tied_model(torch.bfloat16), tied_model(seed=1).state_dict()
    theirs = wrap(torch.optim.AdamW(model.parameters(), lr=0.1))
    with pytest.warns(UserWarning, match="wrap the result again"):
        optimizer = adamite.from_torch(theirs, master_weights=True, ema_decay=0.9)
    wrapped = wrap(optimizer)
    adamite.init_state(wrapped)
    assert len(optimizer.state) == 4
    adamite.load_master_state_dict(model, wrapped, exact)
    assert_identical(adamite.master_state_dict(model, wrapped)["head.bias"], exact["head.bias"])

    expected = adamite.ema_state_dict(model, train(optimizer, 3))
    assert_identical(adamite.ema_state_dict(model, wrapped), expected)
    with pytest.raises(RuntimeError, match="ema_weights"), adamite.ema_weights(wrapped):
        assert_identical(model.head.bias, expected["head.bias"].bfloat16())
        optimizer.step()

    optimizer.zero_grad()
    adamite.step_in_backward(wrapped)
    model.head.bias.sum().backward()
    assert optimizer.state[model.head.bias]["step"] == 4


def by_accelerate_with_a_scaler(optimizer):
    """It keeps the original's bound `step`, and assigns it back on every step."""
    accelerate.Accelerator(cpu=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
    scaler.scale(torch.ones(()))
    return accelerate.optimizer.AcceleratedOptimizer(optimizer, scaler=scaler)


def by_lightning(optimizer):
    wrapped = LightningOptimizer(optimizer)
    wrapped._strategy = types.SimpleNamespace(
        optimizer_step=lambda inner, closure: inner.step(closure=closure)
    )
    return wrapped


@pytest.mark.parametrize("is_earlier", [True, False], ids=["wrapped first", "converted first"])
@pytest.mark.parametrize("wrap", [by_accelerate, by_accelerate_with_a_scaler, by_lightning, by_fabric])
def test_a_wrapper_of_the_original_steps_saves_and_loads_the_result(wrap, is_earlier):
    models, options = [tied_model(torch.bfloat16) for _ in "ab"], {"master_weights": True, "ema_decay": 0.5}
    theirs = torch.optim.AdamW(models[0].parameters())
    wrapped = wrap(theirs) if is_earlier else None
    adamite.from_torch(theirs, **options)
    wrapped, expected = wrapped or wrap(theirs), adamite.AdamW(models[1].parameters(), **options)
    for optimizer in (wrapped, expected):
        saved = copy.deepcopy(train(optimizer, 2).state_dict())
        train(optimizer, 2, 2).load_state_dict(saved)
        train(optimizer, 1, 4).zero_grad()
    assert_identical(wrapped.state_dict()["state"], expected.state_dict()["state"])
    assert_identical(*map(adamite.ema_state_dict, models, (wrapped, expected)))
    assert all(param.grad is None for param in models[0].parameters())


def test_the_limit_can_be_set_through_lightnings_wrapper():
    optimizer = train(adamite.Adam(network().parameters()), 1)
    wrapped = LightningOptimizer(optimizer)
    wrapped.max_grad_norm = 2.0
    optimizer.load_state_dict(optimizer.state_dict())
    wrapped.max_grad_norm = 0.5
    assert optimizer.max_grad_norm == wrapped.max_grad_norm == 0.5 and train(optimizer, 1).grad_norm > 0.5


TIMM = """
import copy, importlib.util, re, sys, warnings
from unittest.mock import MagicMock
import pytest, torch, adamite
from helpers import assert_agree, parameters, params_of, paths_taken, train

# timm imports torchvision, but its optimizers and this model do not use it.
if importlib.util.find_spec("torchvision") is None:
    for name in ("", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"):
        sys.modules["torchvision" + name] = MagicMock(FrozenBatchNorm2d=object, ToTensor=object)
import timm.optim, timm.scheduler

def run(convert):
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(8, 4, embed_dim=8, depth=2, num_heads=2, num_classes=3)
    names = {"timm": timm, "model": model, "adamite": MagicMock(from_torch=convert)}
    exec(RECIPE, names)
    for epoch in range(4):
        names["scheduler"].step(epoch)
        train(names["optimizer"], 1, epoch)
    return names["optimizer"]

ours = run(adamite.from_torch)
assert_agree(ours, run(lambda theirs: theirs))
assert paths_taken(ours) == {"fused"} and len({group["lr"] for group in ours.param_groups}) == 4

theirs = torch.optim.AdamW(parameters(), lr=1.0)
scheduler, late = timm.scheduler.StepLRScheduler(theirs, 1, 0.5), adamite.from_torch(theirs)
scheduler.step(2)
assert late.param_groups[0]["lr"] == 0.25

def converted(name):
    return adamite.from_torch(timm.optim.create_optimizer_v2(torch.nn.Linear(2, 2), name))

for name in ("nadamw", "radamlegacy"):
    pytest.raises(TypeError, converted, name)

# Whether training goes on as in timm, and the keys that are warned of.
def loaded(name, kind, decouples=True, **settings):
    theirs = train(timm.optim.create_optimizer_v2(parameters(), name, 0.1, 0.1, **settings), 7)
    ours = kind(copy.deepcopy(params_of(theirs)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours.load_state_dict(theirs.state_dict())
    if name == "radamlegacy" and decouples:
        ours.param_groups[0]["decoupled_weight_decay"] = True
    for optimizer in (theirs, ours):
        optimizer.param_groups[0]["lr"] = 0.05
    pairs = zip(params_of(train(ours, 2, 7)), params_of(train(theirs, 2, 7)))
    keys = [re.search("([a-z_]+)=", str(warning.message))[1] for warning in caught]
    return all(torch.allclose(x, y, atol=1e-6) for x, y in pairs), *keys

assert loaded("adamwlegacy", adamite.AdamW) == loaded("radamlegacy", adamite.RAdam) == (True,)
assert loaded("nadamlegacy", adamite.NAdam) == (True,)
assert loaded("radamlegacy", adamite.RAdam, decouples=False) == (False,)
assert loaded("adam", adamite.Adam) == loaded("adamw", adamite.AdamW) == (True,)
assert loaded("nadam", adamite.NAdam) == loaded("radam", adamite.RAdam) == (True,)
assert loaded("radamw", adamite.RAdam) == (True, "decoupled_weight_decay")
assert loaded("cadamw", adamite.AdamW) == (True,)
assert loaded("adamc", adamite.AdamW) == (True,)
assert loaded("adamwlegacy", adamite.AdamW, clipping_threshold=0.5) == (True,)
for name in ("NAdamW", "Adopt", "LaProp", "AdamP", "Mars"):
    for kind in (adamite.Adam, adamite.AdamW, adamite.RAdam):
        pytest.raises(ValueError, loaded, name.lower(), kind).match(f"saved by timm's {name}")
    pytest.raises(ValueError, loaded, name.lower(), adamite.NAdam)
print(*[type(converted(name)).__name__ for name in ("adam", "adamw", "nadam", "radam", "radamw")])
"""


@pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="needs `pip install --no-deps timm`")
def test_timms_factory_scheduler_and_checkpoints():
    printed = run_code(TIMM.replace("RECIPE", repr(recipe("timm"))))
    assert printed.split() == ["Adam", "AdamW", "NAdam", "RAdam", "RAdam"]


def test_stable_baselines3_learns_as_with_its_own_optimizer_and_loads_again(tmp_path):
    agent = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0)
    agent.policy.optimizer = adamite.from_torch(agent.policy.optimizer)
    agent.learn(128)
    theirs = stable_baselines3.PPO("MlpPolicy", "CartPole-v1", n_steps=64, seed=0).learn(128)
    assert agent.policy.optimizer.defaults["eps"] == 1e-5
    assert paths_taken(agent.policy.optimizer) == {"fused"}
    torch.testing.assert_close(agent.policy.state_dict(), theirs.policy.state_dict())

    agent.save(tmp_path / "agent")
    loaded = adamite.from_torch(stable_baselines3.PPO.load(tmp_path / "agent").policy.optimizer)
    assert_identical(loaded.state_dict()["state"], agent.policy.optimizer.state_dict()["state"])


@pytest.mark.parametrize(("grad_dtype", "total"), [(torch.bfloat16, 0.5), (torch.float32, 1.0)])
def test_a_float32_gradient_keeps_what_accumulating_in_bfloat16_loses(grad_dtype, total):
    weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    weight.grad_dtype = grad_dtype
    optimizer = adamite.AdamW([weight], master_weights=True)
    for _ in range(512):
        (weight / 512).sum().backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.state[weight]["exp_avg"], torch.full((3,), 0.1 * total))


def test_pruning_works_if_it_slices_every_tensor_shaped_like_the_parameter():
    whole, pruned = (
        train(
            adamite.Adam([torch.ones(6).bfloat16().requires_grad_()], master_weights=True, ema_decay=0.5), 2
        )
        for _ in range(2)
    )
    (old,), (weight,) = params_of(whole), params_of(pruned)
    state = pruned.state[weight]
    state.update({key: x[2:].clone() for key, x in state.items() if x.shape == weight.shape})
    give_gradients([old], 2)
    weight.grad, weight.data = None, weight.data[2:].clone()
    weight.grad = old.grad[2:].clone()
    whole.step(), pruned.step()
    assert_identical(state, {key: x[2:] if x.dim() else x for key, x in whole.state[old].items()})


def test_lightnings_wrapper_can_be_copied_and_passes_on_what_is_assigned():
    ours = adamite.AdamW([torch.ones(2, requires_grad=True)], skip_nonfinite=True)
    wrapped = lightning.pytorch.core.optimizer.LightningOptimizer(ours)
    assert copy.deepcopy(wrapped).param_groups[0]["lr"] == 1e-3
    wrapped.skipped_steps, wrapped.max_grad_norm = 5, 2.0
    assert (ours.skipped_steps, ours.max_grad_norm) == (5, 2.0)
