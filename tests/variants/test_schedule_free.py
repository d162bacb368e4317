"""`train()` and `eval()`, and the extra bits that the average of a 16-bit model needs."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    RECORDINGS,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    averages_of,
    give_gradients,
    in_train_mode,
    parameters,
    params_of,
    snapshot,
    through_a_file,
    train,
)

import adamite

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
SHAPES = [(50, 40), (7,)]
every_format = pytest.mark.parametrize(
    ("dtype", "options"),
    [
        *[(dtype, {}) for dtype in (torch.float32, torch.float64, BF16, torch.float16, torch.complex64)],
        *[(dtype, {"master_weights": x}) for dtype in (BF16, F16) for x in (True, False)],
    ],
    ids=str,
)


def original_optimizer(params, **settings):
    import schedulefree  # The GPU tests of this file run without it.

    return schedulefree.AdamWScheduleFree(params, **settings)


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
    if options.get("master_weights", True):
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


def new(params, **options):
    return adamite.AdamWScheduleFree([torch.nn.Parameter(x.detach().clone()) for x in params], **options)


def load_distributed(optimizer, folder, into_copy=False, **planner):
    adamite.init_state(optimizer)
    saved = copy.deepcopy(optimizer.state_dict()) if into_copy else optimizer.state_dict()
    dcp.load(saved, checkpoint_id=folder, planner=dcp.DefaultLoadPlanner(**planner))
    optimizer.load_state_dict(saved)
    return optimizer


@pytest.mark.parametrize(("into_copy", "scale"), [(False, 1.0), (True, 1.0), (False, 0.0)])
def test_a_distributed_file_of_schedulefree_keeps_z_although_it_has_no_step(tmp_path, into_copy, scale):
    theirs = original_optimizer(parameters(SHAPES, torch.float64), lr=0.05, weight_decay=0.5)
    theirs.train()
    for step in range(5):  # The second parameter has no state in the file.
        give_gradients(params_of(theirs)[:1], step, scale)
        theirs.step()
    dcp.save(theirs.state_dict(), checkpoint_id=tmp_path)
    ours = new(map(torch.zeros_like, params_of(theirs)))
    load_distributed(ours, tmp_path, into_copy, allow_partial_load=True)
    torch._foreach_copy_([x.detach() for x in params_of(ours)], [x.detach() for x in params_of(theirs)])
    torch.testing.assert_close(params_of(train(ours, 2, 5)), params_of(train(theirs, 2, 5)))


@pytest.mark.parametrize("way", ["file", "distributed", "distributed, into a copy"])
def test_a_count_that_really_is_zero_stays(tmp_path, way):
    optimizer = trained()
    optimizer.state[params_of(optimizer)[0]]["step"].zero_()
    resumed = new(params_of(optimizer))
    if way == "file":
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    else:
        dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
        load_distributed(resumed, tmp_path, "copy" in way)
    assert_same_bits(train(resumed, 2, 5), train(optimizer, 2, 5))


def test_a_parameter_that_waits_for_its_first_gradient_still_waits_after_two_loads(tmp_path):
    optimizer = new(parameters(SHAPES))
    adamite.init_state(optimizer)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    give_gradients(params_of(optimizer)[:1], 0)
    in_train_mode(optimizer).step()
    params_of(optimizer)[1].detach().add_(1)
    dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
    resumed = load_distributed(new(params_of(optimizer)), tmp_path)
    assert_same_bits(train(resumed, 2, 1), train(optimizer, 2, 1))


def test_a_scheduler_may_change_beta1_in_eval_mode():
    optimizer = trained()
    before = copy.deepcopy(params_of(optimizer))
    optimizer.eval()
    optimizer.param_groups[0]["betas"] = 0.8, 0.999
    optimizer.train()
    assert_identical(params_of(optimizer), before)


@pytest.mark.parametrize(("lr", "offset"), [(2.5e-3, 0.015), (2e-5, 0.002)], ids=["default", "fine-tuning"])
def test_the_average_of_a_long_16_bit_run_is_as_good_as_float32s(lr, offset):
    generator = torch.Generator().manual_seed(0)
    # The best weights of a noisy quadratic. Every dtype can hold them, so nothing keeps an average away.
    best = (0.05 * torch.randn(256, generator=generator)).to(BF16).float()
    start = (best + offset * torch.randn(256, generator=generator)).to(BF16)
    optimizer = in_train_mode(new([start.to(dtype) for dtype in (F32, BF16, F16)], lr=lr))
    for noise in 0.3 * torch.randn(20_000, 256, generator=generator):
        for param in params_of(optimizer):
            param.grad = noise.add(param.detach() - best, alpha=20).to(param.dtype)
        optimizer.step()
    optimizer.eval()
    exact, *narrow = (float((x - best).square().mean().sqrt()) for x in optimizer.master_parameters())
    assert exact < offset / 5 and narrow == pytest.approx([exact, exact], rel=0.03)


def formats(optimizer):
    return {key: x.dtype for key, x in optimizer.state[params_of(optimizer)[0]].items() if key != "step"}


REMAINDER, COPY = {"master_remainder": torch.int16}, {"master_copy": F32}
DEFAULTS = {BF16: {"z": F32, "exp_avg_sq": BF16, **REMAINDER}, F16: {"z": F32, "exp_avg_sq": F32, **COPY}}


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        (F32, {}, {"z": F32, "exp_avg_sq": F32}),
        (BF16, {}, DEFAULTS[BF16]),
        (BF16, {"state_dtype": BF16}, DEFAULTS[BF16]),
        (BF16, {"master_weights": True}, {"z": F32, "exp_avg_sq": F32, **REMAINDER}),
        (BF16, {"stochastic_rounding": False}, {"z": F32, "exp_avg_sq": F32, **REMAINDER}),
        (BF16, {"master_weights": False}, {"z": BF16, "exp_avg_sq": BF16}),
        (F16, {}, DEFAULTS[F16]),
        (F16, {"state_dtype": BF16}, {"z": F32, "exp_avg_sq": BF16, **COPY}),
        (F16, {"master_weights": False}, {"z": F32, "exp_avg_sq": F32}),
    ],
    ids=str,
)
def test_the_options_choose_the_state_and_a_resumed_run_keeps_it(path, dtype, options, expected):
    optimizer = train(in_train_mode(new(path.params(SHAPES, dtype), **path.arguments, **options)), 3)
    assert formats(optimizer) == expected
    resumed, pickled = new(params_of(optimizer), **path.arguments), pickle.dumps(optimizer)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, 2, 3)
    for other in (resumed, pickle.loads(pickled)):
        assert_same_bits(train(other, 2, 3), optimizer)


def test_one_group_can_do_without_masters():
    first, second = parameters(SHAPES, BF16)
    optimizer = adamite.AdamWScheduleFree(
        [{"params": [first]}, {"params": [second], "master_weights": False}]
    )
    train(in_train_mode(optimizer), 1)
    assert ["master_remainder" in optimizer.state[x] for x in (first, second)] == [True, False]


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.filterwarnings("error")
def test_float32_weights_go_in_and_out_with_no_option(dtype):
    model, weights = torch.nn.Linear(8, 3, dtype=dtype), torch.nn.Linear(8, 3).state_dict()
    optimizer = adamite.AdamWScheduleFree(model.parameters())
    adamite.load_master_state_dict(model, optimizer, weights)
    assert_identical(adamite.master_state_dict(model, optimizer), weights)


@every_format
def test_a_distributed_checkpoint_resumes_exactly(tmp_path, dtype, options):
    optimizer = trained(dtype, **options)
    dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
    resumed = load_distributed(new(params_of(optimizer), **options), tmp_path)
    assert_same_bits(train(resumed, 3, 5), train(optimizer, 3, 5))


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("way", ["file", "from_torch"])
def test_a_16_bit_run_of_schedulefree_gets_the_extra_bits(dtype, way):
    theirs = original_optimizer(parameters(SHAPES, dtype), eps=1e-3)
    theirs.train()
    saved = through_a_file(train(theirs, 3).state_dict())
    ours = new(params_of(theirs)) if way == "file" else adamite.from_torch(theirs)
    if way == "file":
        ours.load_state_dict(saved)
    assert_identical(ours.state[params_of(ours)[0]]["z"], saved["state"][0]["z"].float())
    assert formats(train(ours, 1, 3)) == DEFAULTS[dtype]


def released(name):
    """A run of release 0.3.0, which kept no extra bits by default."""
    return torch.load(RECORDINGS / "adamite" / "0.3.0.schedule_free.pt", weights_only=False)[name]


@pytest.mark.parametrize("name", ["bfloat16", "bfloat16_eval", "float16", "float16_eval"])
@pytest.mark.parametrize("way", ["file", "pickle"])
@pytest.mark.parametrize("allocates", [False, True])
def test_a_released_run_without_masters_loads_whole_and_gets_them(name, way, allocates):
    case = released(name)
    saved, optimizer = case["state_dict"], case["optimizer"]
    if way == "file":
        optimizer = new(case["params"])
        optimizer.load_state_dict(saved)
    loaded = optimizer.state_dict()
    assert loaded["param_groups"] == saved["param_groups"]
    torch.testing.assert_close(loaded["state"], saved["state"], rtol=0, atol=0, check_dtype=False)
    if allocates:
        adamite.init_state(optimizer)
    optimizer.train()
    y = [saved["state"][index].get("y", param) for index, param in enumerate(case["params"])]
    assert_identical([*optimizer.master_parameters()], [x.float() for x in y])
    assert formats(train(optimizer, 1, 3)) == DEFAULTS[y[0].dtype]
    torch.testing.assert_close(params_of(optimizer), case["next_params"])


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
@pytest.mark.parametrize("keeps_masters", [None, False])
def test_so_does_its_distributed_checkpoint(tmp_path, name, keeps_masters):
    case = released(name)
    dcp.save(case["state_dict"], checkpoint_id=tmp_path)
    resumed, expected = (new(case["params"], master_weights=keeps_masters) for _ in range(2))
    load_distributed(resumed, tmp_path, allow_partial_load=keeps_masters is None)
    expected.load_state_dict(case["state_dict"])
    assert_same_bits(train(resumed, 2, 3), train(expected, 2, 3))
