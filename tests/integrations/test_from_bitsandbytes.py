"""`from_torch` on live optimizers of bitsandbytes. Its files are in `checkpoints/test_bitsandbytes.py`."""

import bitsandbytes as bnb
import pytest
import torch
from helpers import assert_are_nearest, assert_identical, draw, parameters, params_of, through_a_file, train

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


def test_its_bound_step_steps_the_result_and_its_bound_loader_is_refused():
    theirs = train(bnb.optim.AdamW8bit(parameters(SHAPES)), 2)
    step, load, saved = theirs.step, theirs.load_state_dict, theirs.state_dict()
    ours = adamite.from_torch(theirs)
    step()
    with pytest.raises(RuntimeError, match="call the result's load_state_dict"):
        load(saved)
    assert [state["step"] for state in ours.state.values()] == [3, 3]
    theirs.load_state_dict(saved)
    assert [state["step"] for state in ours.state.values()] == [2, 2]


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
    manager.register_module_override(layer, "weight", {"alpha": 2.0})
    with pytest.raises(ValueError, match=r"alpha=2\.0 for parameter 0 of group 0"):
        adamite.from_torch(bnb.optim.AdEMAMix(layer.parameters()))


@pytest.mark.parametrize("way", ["file", "from_torch"])
@pytest.mark.parametrize("layout", ["CPU", "GPU, slow scale last", "GPU, fast scale last"])
@pytest.mark.parametrize(
    ("size", "used"),
    [
        *[(5050, range(end)) for end in (5050, 4864, 700, 9, 0)],
        *[(size, range(size)) for size in (4097, 100)],
        (5050, range(300, 5050)),
        (5120, range(700)),
    ],
    ids=str,
)
def test_ademamix_is_read_as_the_device_that_wrote_it_would(size, used, layout, way):
    """Only the `used` elements have had a gradient. On a GPU, two blocks race to write one scale."""
    (param,) = parameters([(size,)])
    theirs, index = bnb.optim.AdEMAMix8bit([param], min_8bit_size=1), torch.arange(size)
    for step in range(3):
        param.grad = draw((size,), torch.float32, step) * 1.5 ** (index // 256 % 7)
        param.grad[: used.start] = param.grad[used.stop :] = 0
        theirs.step()
    state = theirs.state[param]
    scales, (fast, slow) = state["absmax1"].view(-1), state["absmax1"].clone()
    start = len(fast) if layout == "CPU" else size // 256
    scales.zero_()[start : start + len(slow)] = slow
    if layout != "GPU, slow scale last" or start == len(fast):
        scales[: len(fast)] = fast
    else:
        scales[:start] = fast[:-1]
    places = torch.stack([index // 256, start + index // 256])
    expected = state["qmap1"][state["state1"].long()] * scales[places] * (state["absmax2"] != 0)[index // 256]

    if way == "file":
        ours = adamite.AdEMAMix([param])
        ours.load_state_dict(through_a_file(theirs.state_dict()))
    else:
        ours = adamite.from_torch(theirs)
    assert_identical([ours.state[param][key] for key in ("exp_avg", "exp_avg_slow")], [*expected])


@pytest.mark.parametrize("bits", [8, 32])
def test_ademamix_on_a_channels_last_weight_is_refused(bits):
    param = torch.nn.Parameter(torch.ones(4, 3, 2, 2).to(memory_format=torch.channels_last))
    theirs = bnb.optim.AdEMAMix([param], optim_bits=bits, min_8bit_size=1)
    theirs.init_state(theirs.param_groups[0], param, 0, 0)
    with pytest.raises(ValueError, match="channels_last"):
        adamite.from_torch(theirs)
