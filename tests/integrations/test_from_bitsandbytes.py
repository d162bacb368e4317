"""`from_torch` on live optimizers of bitsandbytes. Its files are in `checkpoints/test_bitsandbytes.py`."""

import bitsandbytes as bnb
import pytest
import torch
from helpers import assert_are_nearest, parameters, params_of, train

import adamite

SHAPES = [(70, 70), (7,)]

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adam8bit", "AdamW8bit", "PagedAdamW8bit", "AdamW32bit"])
def test_the_next_step_is_the_one_that_it_would_have_made(name, steps):
    def start():
        first, second = parameters(SHAPES)
        groups = [{"params": [first]}, {"params": [second], "lr": 0.03}]
        optimizer = getattr(bnb.optim, name)(groups, lr=0.01, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.5)
        return train(optimizer, steps)

    ours = adamite.from_torch(start())
    assert type(ours) is adamite.AdamW
    assert ours.param_groups[0].keys() == adamite.AdamW(parameters()).param_groups[0].keys()
    torch.testing.assert_close(params_of(train(ours, 1, steps)), params_of(train(start(), 1, steps)))


def test_it_takes_options_and_keeps_the_scheduler():
    theirs = train(bnb.optim.AdamW8bit(parameters(SHAPES), lr=1.0), 2)
    scheduler, plain = torch.optim.lr_scheduler.StepLR(theirs, 1, 0.5), adamite.from_torch(theirs)
    packed = adamite.from_torch(theirs, state_dtype="packed")
    for param in params_of(theirs):
        assert_are_nearest(packed.state[param], plain.state[param])
    scheduler.step()
    assert packed.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("name", ["Lion8bit", "LAMB"])
def test_its_other_algorithms_are_refused(name):
    with pytest.raises(TypeError, match=f"not a bitsandbytes.*{name}"):
        adamite.from_torch(getattr(bnb.optim, name)(parameters(), lr=0.1))


def test_a_setting_for_one_parameter_is_refused_unless_it_only_chooses_the_bits(monkeypatch):
    monkeypatch.setattr(bnb.optim.GlobalOptimManager, "_instance", None)
    manager, layer = bnb.optim.GlobalOptimManager.get_instance(), torch.nn.Linear(2, 2)
    manager.register_module_override(layer, "weight", {"optim_bits": 32})
    assert type(adamite.from_torch(bnb.optim.AdamW8bit(layer.parameters()))) is adamite.AdamW
    manager.register_module_override(layer, "bias", {"lr": 0.5})
    with pytest.raises(ValueError, match=r"lr=0\.5 for parameter 1 of group 0"):
        adamite.from_torch(bnb.optim.AdamW8bit(layer.parameters()))
