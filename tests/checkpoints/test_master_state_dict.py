"""Float32 weights out of a 16-bit model, and back in."""

import copy
import math

import pytest
import torch
from helpers import (
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    give_gradients,
    parameters,
    snapshot,
    through_a_file,
    tied_model,
    train,
)
from torch import nn

import adamite

BF16, F16 = torch.bfloat16, torch.float16
narrow = pytest.mark.parametrize("dtype", [BF16, F16])
pytestmark = pytest.mark.filterwarnings("error:load_master_state_dict")


def with_optimizer(model, **options):
    """The groups are in another order than the model, as Trainer's are."""
    trained = [param for param in model.parameters() if param.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == dims]} for dims in (1, 2)]
    return model, adamite.AdamW(groups, **{"master_weights": True} | options)


def train_in_float32(model, optimizer, steps, first=0):
    """The gradients do not depend on the model's dtype."""
    for step in range(first, first + steps):
        for index, param in enumerate(model.parameters()):
            param.grad = torch.full_like(param, (-1) ** index * (1 + step)) if param.requires_grad else None
        optimizer.step()
    return model, optimizer


@narrow
def test_the_export_is_the_float32_run_under_the_models_keys(dtype):
    model, optimizer = train_in_float32(*with_optimizer(tied_model(dtype)), 3)
    wide, _ = train_in_float32(*with_optimizer(tied_model(dtype).float()), 3)
    exported, plain = adamite.master_state_dict(model, optimizer), model.state_dict()
    assert list(exported) == list(plain) and exported._metadata == plain._metadata
    assert exported["embedding.weight"] is exported["head.weight"]
    for key, value in exported.items():
        is_trained = key.startswith(("embedding", "head", "norm.weight", "norm.bias"))
        assert_identical(value, (wide.state_dict() if is_trained else plain)[key])
        assert type(value) is torch.Tensor and not value.requires_grad


@narrow
@pytest.mark.parametrize("options", [{}, {"state_dtype": "packed"}, {"ema_decay": 0.5}], ids=str)
def test_loading_is_the_exact_inverse(dtype, options):
    model, optimizer = with_optimizer(tied_model(dtype), **options)
    model(torch.arange(4))
    train(optimizer, 3)
    exported = through_a_file(adamite.master_state_dict(model, optimizer))
    other = with_optimizer(tied_model(dtype, seed=1), **options)
    other[1].load_state_dict(train(copy.deepcopy(other[1]), 1).state_dict())
    adamite.load_master_state_dict(*other, exported)
    assert_identical(other[0].state_dict(), model.state_dict())
    assert_identical(adamite.master_state_dict(*other), exported)


@narrow
def test_a_float32_checkpoint_seeds_the_master_before_the_first_step(path, dtype):
    wide = nn.ParameterList(path.params([(37,)]))
    # A tie, which a master rounds away from zero, and values that only just have or lack an extra bit.
    wide[0].detach()[:4] = torch.tensor([1 + 2**-8, -1 - 2**-8, 1 + 2**-23, 0.0])
    model = nn.ParameterList(path.params([(37,)], dtype))
    optimizer = path.optimizer("AdamW", model.parameters(), master_weights=True)
    adamite.load_master_state_dict(model, optimizer, wide.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())  # As Accelerate does.
    assert_identical(adamite.master_state_dict(model, optimizer), wide.state_dict())

    train_in_float32(model, optimizer, 2)
    train_in_float32(wide, torch.optim.AdamW(wide.parameters()), 2)
    torch.testing.assert_close(adamite.master_state_dict(model, optimizer), wide.state_dict())


def test_two_optimizers_can_each_load_their_share():
    """Values from float16 have many ties."""
    exact = nn.ParameterList(x.float() for x in parameters([(200,)] * 2, F16)).state_dict()
    model = nn.ParameterList(torch.zeros(200, dtype=BF16) for _ in range(2))
    optimizers = [adamite.Adam([param], master_weights=True) for param in model]
    for optimizer in optimizers:
        adamite.load_master_state_dict(model, optimizer, exact)
    assert_identical([next(each.master_parameters()) for each in optimizers], [*exact.values()])


def test_one_key_is_enough_for_tied_weights():
    saved, pair = tied_model(seed=1).state_dict(), with_optimizer(tied_model(BF16))
    for absent in ("head.weight", "embedding.weight"):
        adamite.load_master_state_dict(*pair, {key: x for key, x in saved.items() if key != absent})
        assert_identical(adamite.master_state_dict(*pair)[absent], saved[absent])


def test_a_parameter_that_was_frozen_after_training_keeps_its_bits():
    model, optimizer = with_optimizer(tied_model(BF16))
    before = adamite.master_state_dict(model, train(optimizer, 2))
    optimizer.add_param_group({"params": model.frozen.parameters()})
    assert_identical(adamite.master_state_dict(model.requires_grad_(False), optimizer), before)


def test_a_load_of_master_weights_rounds_frozen_parameters_and_buffers():
    exact, model = tied_model(seed=1), tied_model(BF16)
    exact(torch.arange(4))
    optimizer = adamite.AdamW(model.parameters(), master_weights=True)
    adamite.load_master_state_dict(model, optimizer, exact.state_dict())
    exported = adamite.master_state_dict(model, optimizer)
    for key in ("frozen.weight", "norm.running_mean"):
        assert_identical(exported[key], exact.state_dict()[key].bfloat16())


def test_without_a_master_the_export_is_still_float32_and_a_load_that_rounds_warns():
    pair = with_optimizer(tied_model(BF16), master_weights=False)
    exported = adamite.master_state_dict(*pair)
    assert exported["head.bias"].dtype == torch.float32
    adamite.load_master_state_dict(*pair, exported)
    with pytest.warns(UserWarning, match="rounds 'embedding.weight'.*master_weights"):
        adamite.load_master_state_dict(*pair, tied_model(seed=1).state_dict())
    assert_identical(pair[0].state_dict(), tied_model(BF16, seed=1).state_dict())


def test_a_modules_extra_state_goes_through():
    class Tagged(nn.Linear):
        tag = "old"

        def get_extra_state(self):
            return {"tag": self.tag}

        def set_extra_state(self, state):
            self.tag = state["tag"]

    first, second = (with_optimizer(Tagged(2, 2, dtype=BF16)) for _ in range(2))
    first[0].tag = "new"
    adamite.load_master_state_dict(*second, adamite.master_state_dict(*first))
    assert second[0].tag == "new"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("head.bias", None, "lacks 'head.bias'"),
        ("tail.bias", torch.ones(6), "has 'tail.bias'"),
        ("head.bias", torch.ones(1), r"'head.bias' has shape \(1,\), but the model has \(6,\)"),
        ("norm.running_var", torch.ones(5), "'norm.running_var' has shape"),
        ("head.bias", [0.0] * 6, "'head.bias' is a list"),
        ("head.bias", torch.ones(6, dtype=torch.complex64), "'head.bias' is torch.complex64"),
        ("head.bias", torch.ones(6).to_sparse(), "'head.bias' is .* torch.sparse_coo"),
        ("head.bias", torch.ones(6, device="meta"), "'head.bias' is on the meta device"),
        ("head.weight", torch.ones(6, 4), "'head.weight' and 'embedding.weight' are tied"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_refused_load_changes_nothing(key, value, message, steps):
    model, optimizer = with_optimizer(tied_model(BF16))
    before = snapshot(train(optimizer, steps)), copy.deepcopy(model.state_dict())
    saved = {k: x for k, x in (tied_model(seed=1).state_dict() | {key: value}).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        adamite.load_master_state_dict(model, optimizer, saved)
    assert_unchanged(optimizer, before[0])
    assert_identical(model.state_dict(), before[1])


def test_the_wrong_model_or_optimizer_is_refused():
    model, optimizer = with_optimizer(tied_model(BF16))
    with pytest.raises(ValueError, match="none of this model's parameters"):
        adamite.master_state_dict(copy.deepcopy(model), optimizer)
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not a dict"):
        adamite.master_state_dict({}, optimizer)
    with pytest.raises(TypeError, match="needs an Adamite optimizer"):
        adamite.master_state_dict(model, torch.optim.AdamW(model.parameters()))
    with pytest.raises(TypeError, match="state_dict must be a dict, not a str"):
        adamite.load_master_state_dict(model, optimizer, "weights.pt")

    model.register_state_dict_post_hook(lambda _, saved, *__: saved.update({"head.bias": torch.ones(6)}))
    with pytest.raises(ValueError, match=r"replaces the trained parameter 'head\.bias'"):
        adamite.master_state_dict(model, optimizer)
    lazy = nn.LazyLinear(2)
    with pytest.raises(ValueError, match="'weight' has no shape yet"):
        adamite.master_state_dict(lazy, adamite.Adam(lazy.parameters()))


# A model that is widened in mid-run


def widened_and_twin(dtype, wide=torch.float32, device="cpu", **arguments):
    """The twin is given the extra bits by hand."""
    pairs = []
    for by_hand in (False, True):
        model = nn.ParameterList(parameters([(37,)], dtype, device))
        optimizer = train(adamite.AdamW(model.parameters(), master_weights=True, **arguments), 2)
        exact = adamite.master_state_dict(model, optimizer)
        model.to(wide)
        if by_hand:
            model.load_state_dict(exact)
            optimizer.state[model[0]].pop("master_remainder" if dtype == BF16 else "master_copy")
        pairs.append((model, optimizer))
    return pairs


@narrow
def test_a_widened_parameter_keeps_its_extra_bits(path, dtype):
    (model, optimizer), (twin, other) = widened_and_twin(dtype, device=path.device, **path.arguments)
    assert not torch.equal(model[0], twin[0])
    assert_identical(adamite.master_state_dict(model, optimizer), twin.state_dict())
    assert_same_bits(train(optimizer, 1, 2), train(other, 1, 2))


@narrow
@pytest.mark.parametrize("wide", [torch.float32, torch.float64])
def test_the_extra_bits_outlast_a_checkpoint_a_refused_step_and_the_option(dtype, wide):
    (_, optimizer), (_, other) = widened_and_twin(dtype, wide)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.add_param_group({"params": [torch.ones(1).expand(2).requires_grad_()]})
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="overlaps itself"):
        train(optimizer, 1, 2)
    assert_unchanged(optimizer, before)

    optimizer.param_groups.pop()
    optimizer.param_groups[0]["master_weights"] = False
    assert_same_bits(train(optimizer, 1, 2), train(other, 1, 2))


@narrow
def test_the_extra_bits_are_not_added_to_weights_that_were_written_since(dtype):
    (model, optimizer), (twin, other) = widened_and_twin(dtype)
    model.load_state_dict(twin.state_dict())
    for each in (model, twin):
        each[0].detach()[:3] = torch.tensor([0.0, math.pi, -math.e])
    assert_same_bits(train(optimizer, 1, 2), train(other, 1, 2))

    (model, optimizer), _ = widened_and_twin(dtype)
    rounded = copy.deepcopy(model.state_dict())
    adamite.load_master_state_dict(model, optimizer, rounded)
    give_gradients(model, 0)
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert_identical(model.state_dict(), rounded)
