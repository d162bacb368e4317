"""`train()` and `eval()`."""

import copy

import pytest
import torch
from helpers import (
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    averages_of,
    give_gradients,
    parameters,
    params_of,
    snapshot,
    through_a_file,
    train,
)

import adamite

BF16 = torch.bfloat16
every_format = pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *[(dtype, {}) for dtype in (torch.float32, torch.float64, BF16, torch.float16, torch.complex64)],
        *[(dtype, {"master_weights": True}) for dtype in (BF16, torch.float16)],
    ],
    ids=str,
)


def trained(dtype=torch.float32, steps=5, **options):
    optimizer = adamite.AdamWScheduleFree(parameters([(50, 40), (7,)], dtype), lr=0.05, **options)
    optimizer.train()
    return train(optimizer, steps)


def averages(optimizer):
    pairs = zip(optimizer.master_parameters(), params_of(optimizer))
    return [(y - 0.1 * optimizer.state[param]["z"].to(y.dtype)) / 0.9 for y, param in pairs]


@every_format
def test_eval_gives_the_average_and_train_every_bit_back(dtype, options):
    optimizer = trained(dtype, **options)
    before, expected = snapshot(optimizer), averages(optimizer)
    for _ in range(2):
        optimizer.eval()
        torch.testing.assert_close(params_of(optimizer), [x.to(dtype) for x in expected])
    if options:
        torch.testing.assert_close([*optimizer.master_parameters()], expected)
    optimizer.train(), optimizer.train()
    assert_unchanged(optimizer, before)


@every_format
def test_a_checkpoint_of_eval_mode_resumes_exactly(dtype, options):
    optimizer = trained(dtype, **options)
    optimizer.eval()
    resumed = adamite.AdamWScheduleFree(copy.deepcopy(params_of(optimizer)))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed.train()
    assert_same_bits(train(resumed, 3, 5), trained(dtype, 8, **options))


def test_weights_that_are_loaded_in_eval_mode_are_kept():
    optimizer, untouched = trained(), trained()
    optimizer.eval()
    param = params_of(optimizer)[0]
    param.detach()[0] = 3.0
    optimizer.train()
    torch.testing.assert_close(averages(optimizer)[0][0], torch.full((40,), 3.0))
    assert torch.equal(param[1:], params_of(untouched)[0][1:])


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_step_in_eval_mode_is_refused(in_backward):
    new, paused = adamite.AdamWScheduleFree(parameters()), trained()
    paused.eval(), paused.zero_grad()
    for optimizer in (new, paused):
        before, handle = snapshot(optimizer), in_backward and adamite.step_in_backward(optimizer)
        with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
            params_of(optimizer)[0].sum().backward()
            assert not handle
            optimizer.step()
        assert_unchanged(optimizer, before)


def test_a_group_that_is_added_takes_the_present_mode():
    optimizer = trained()
    optimizer.add_param_group({"params": parameters([(3,)])})
    expected = averages(train(optimizer, 3))
    optimizer.eval()
    torch.testing.assert_close(params_of(optimizer), expected)
    assert [group["k"] for group in optimizer.param_groups] == [8, 3]


def test_a_switch_inside_ema_weights_takes_effect_after_it():
    optimizer = trained(ema_decay=0.5)
    before, ema, expected = snapshot(optimizer), averages_of(optimizer), averages(optimizer)
    with adamite.ema_weights(optimizer):
        optimizer.eval()
        assert_identical(params_of(optimizer), ema)
    torch.testing.assert_close(params_of(optimizer), expected)
    optimizer.train()
    assert_unchanged(optimizer, before)


def test_it_can_be_evaluated_in_inference_mode_and_under_autocast():
    layer = torch.nn.Linear(40, 50)
    optimizer, ones = adamite.AdamWScheduleFree(layer.parameters(), lr=0.5), torch.ones(40)
    optimizer.train()
    before = snapshot(train(optimizer, 4))
    with torch.autocast("cpu"):
        at_y = layer(ones)
        with torch.inference_mode():
            optimizer.eval()
        assert not torch.equal(layer(ones), at_y)
    optimizer.train()
    assert_unchanged(optimizer, before)


def test_an_overflow_under_grad_scaler_does_not_count():
    optimizer, scaler = trained(fused=True), torch.amp.GradScaler("cpu")
    before = snapshot(optimizer)
    scaler.scale(torch.zeros(()))
    give_gradients(params_of(optimizer), 0, scale=torch.inf)
    scaler.step(optimizer)
    assert_unchanged(optimizer, before)


def test_a_capturable_group_counts_in_tensors_that_stay():
    optimizer, plain = trained(capturable=True, warmup_steps=7), trained(warmup_steps=7)
    count = optimizer.param_groups[0]["k"]
    assert train(optimizer, 1, 5).param_groups[0]["k"] is count and count == 6
    optimizer.load_state_dict(plain.state_dict())
    assert optimizer.param_groups[0]["k"] is count and count == 5
    plain.load_state_dict(optimizer.state_dict())
    assert type(plain.param_groups[0]["k"]) is int


def test_weights_that_are_loaded_after_init_state_are_what_is_trained():
    optimizer = adamite.AdamWScheduleFree(
        [torch.zeros(x, requires_grad=True) for x in ((50, 40), (7,))], lr=0.05
    )
    adamite.init_state(optimizer)
    torch._foreach_copy_([param.detach() for param in params_of(optimizer)], parameters([(50, 40), (7,)]))
    optimizer.train()
    assert_same_bits(train(optimizer, 5), trained())


def test_a_distributed_load_that_has_no_step_keeps_z():
    optimizer = trained()
    saved = through_a_file(optimizer.state_dict())
    for state in saved["state"].values():
        state["step"].zero_()
    optimizer.load_state_dict(saved)
    assert_same_bits(train(optimizer, 2, 5), trained(steps=7))


def test_a_scheduler_may_change_beta1_in_eval_mode():
    optimizer = trained()
    before = copy.deepcopy(params_of(optimizer))
    optimizer.eval()
    optimizer.param_groups[0]["betas"] = 0.8, 0.999
    optimizer.train()
    assert_identical(params_of(optimizer), before)
