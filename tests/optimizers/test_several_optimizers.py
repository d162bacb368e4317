"""Exports and the EMA's block for a model that several optimizers train. ZeRO is in `two_ranks.py`."""

import pytest
import torch
from helpers import assert_identical, train
from torch import nn

import adamite

pytestmark = pytest.mark.filterwarnings("error")
each_export = pytest.mark.parametrize("export", [adamite.master_state_dict, adamite.ema_state_dict])


def trained(steps=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).bfloat16()
    options = {"lr": 0.1, "master_weights": True, "ema_decay": 0.75}
    return model, [train(adamite.AdamW(layer.parameters(), **options), steps) for layer in model]


def layer_by_layer(export, model, optimizers):
    parts = [export(layer, optimizer) for layer, optimizer in zip(model, optimizers)]
    return {f"{index}.{key}": value for index, part in enumerate(parts) for key, value in part.items()}


@each_export
def test_an_export_takes_them_as_arguments_or_as_a_list(export):
    model, optimizers = trained()
    expected = layer_by_layer(export, model, optimizers)
    assert_identical([export(model, *optimizers), export(model, optimizers)], [expected] * 2)


@each_export
def test_a_warning_names_what_none_of_them_holds(export):
    model, (first, _) = trained()
    with pytest.warns(UserWarning, match=r"'1\.weight', '1\.bias', which no optimizer") as caught:
        export(model, first)
    assert caught[0].filename == __file__
    model[1].requires_grad_(False)
    assert_identical(export(model, first)["1.bias"], model[1].bias.detach())


@each_export
def test_one_of_another_class_may_be_among_them(export):
    model, (first, _) = trained()
    other = torch.optim.SGD(model[1].parameters())
    exported = export(model, other, first)
    assert_identical(exported["0.bias"], export(model[0], first)["bias"])
    assert_identical(exported["1.bias"], model[1].bias.detach().float())
    for bad in ([other], [], [first, "second"]):
        with pytest.raises(TypeError, match="needs an Adamite optimizer"):
            export(model, bad)


@each_export
def test_of_two_that_list_a_parameter_the_one_with_the_value_counts(export):
    model, optimizers = trained()
    plain = adamite.AdamW(model.parameters())
    assert_identical(export(model, plain, *optimizers), export(model, optimizers))


def test_the_block_takes_them_all():
    model, optimizers = trained()
    before, expected = (
        {k: x.clone() for k, x in model.state_dict().items()},
        adamite.ema_state_dict(model, optimizers),
    )
    with adamite.ema_weights(optimizers, model):
        assert_identical(model.state_dict(), {key: value.bfloat16() for key, value in expected.items()})
        for optimizer in optimizers:
            with pytest.raises(RuntimeError, match="ema_weights"):
                optimizer.step()
    assert_identical(model.state_dict(), before)
    with pytest.warns(UserWarning, match=r"'1\.weight'"), adamite.ema_weights(optimizers[0], model):
        pass


def test_so_does_a_load_of_master_weights():
    exported, (model, optimizers) = adamite.master_state_dict(*trained()), trained(0)
    adamite.load_master_state_dict(model, optimizers, exported)
    assert_identical(adamite.master_state_dict(model, optimizers), exported)


@pytest.mark.parametrize("use", [adamite.step_in_backward, lambda *x: adamite.ema_weights(*x).__enter__()])
def test_a_wrong_model_is_refused(use):
    _, (optimizer, _) = trained()
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        use(optimizer, "model")
    with pytest.raises(ValueError, match="none of this model's parameters"):
        use(optimizer, nn.Linear(1, 1))
