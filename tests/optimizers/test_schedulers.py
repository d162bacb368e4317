import inspect

import pytest
import torch
from helpers import assert_agree, parameters, train
from torch.optim import lr_scheduler, swa_utils

import adamite

SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.8),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "ConstantLR": lambda o: lr_scheduler.ConstantLR(o),
    "LinearLR": lambda o: lr_scheduler.LinearLR(o),
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.8),
    "PolynomialLR": lambda o: lr_scheduler.PolynomialLR(o),
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, step_size_up=3),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)], [3]
    ),
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]
    ),
    "SWALR": lambda o: swa_utils.SWALR(o, 0.01, anneal_epochs=4),
}


def test_all_of_torchs_schedulers_are_covered():
    classes = {name for name in lr_scheduler.__all__ if inspect.isclass(getattr(lr_scheduler, name))}
    assert classes - SCHEDULERS.keys() == {"LRScheduler"}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("as_lr", [float, torch.tensor])
def test_a_scheduler_has_the_effect_it_has_in_torch(algorithm, name, as_lr):
    def run(library):
        optimizer = getattr(library, algorithm)(parameters(), lr=as_lr(0.05), weight_decay=0.1)
        scheduler = SCHEDULERS[name](optimizer)
        for step in range(8):
            train(optimizer, 1, step)
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
        return optimizer

    assert_agree(run(adamite), run(torch.optim))


def test_a_scheduler_stepped_first_still_warns():
    with pytest.warns(UserWarning, match=r"`lr_scheduler.step\(\)` before `optimizer.step\(\)`"):
        lr_scheduler.StepLR(adamite.AdamW(parameters()), 1).step()


@pytest.mark.parametrize("average", [swa_utils.get_ema_multi_avg_fn(0.5), swa_utils.get_swa_multi_avg_fn()])
def test_averaged_models(average):
    def run(library):
        model = torch.nn.ParameterList(parameters())
        optimizer = library.AdamW(model.parameters(), lr=0.1)
        averaged = swa_utils.AveragedModel(model, multi_avg_fn=average)
        for step in range(5):
            train(optimizer, 1, step)
            averaged.update_parameters(model)
        return averaged.state_dict()

    torch.testing.assert_close(run(adamite), run(torch.optim))
