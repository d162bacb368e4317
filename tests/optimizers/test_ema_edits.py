"""The average stays right when parameters wait, and when users edit the state or move it about."""

import copy
import json
import math
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    ROWS,
    AverageOracle,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    averages_of,
    give_gradients,
    parameters,
    params_of,
    row_gradient,
    snapshot,
    through_a_file,
    train,
    train_rows,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import adamite
from adamite.compat.caffe2 import AdamOptimizer

BF16, F16 = torch.bfloat16, torch.float16
FORMATS = [
    (torch.float32, {}),
    (torch.float64, {}),
    (torch.complex64, {}),
    (BF16, {}),
    (BF16, {"master_weights": True, "state_dtype": "packed"}),
    (F16, {"master_weights": True}),
]
each_format = pytest.mark.parametrize(("dtype", "options"), FORMATS, ids=str)
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


# Parameters without a gradient


def with_heads(params):
    """The last starts at zero, as adapters do."""
    params[-1].detach().zero_()
    return params


def take_turn(optimizer, number, step=None):
    """The trunk is frozen after two steps, and two heads take turns."""
    trunk, *heads = params_of(optimizer)
    optimizer.zero_grad()
    give_gradients([heads[number % 2], *[trunk] * (number < 2)], number)
    (step or optimizer.step)()


def follow_turns(optimizer, steps=5, step=None):
    oracle = AverageOracle(optimizer, 0.75)
    for number in range(steps):
        take_turn(optimizer, number, step)
        oracle.update()
        oracle.check()
    return optimizer


@each_format
def test_frozen_layers_and_heads_that_take_turns_equal_averaged_model(path, dtype, options):
    params = with_heads(path.params([(9,), (), (2, 3)], dtype))
    follow_turns(path.optimizer("AdamW", params, lr=0.1, ema_decay=0.75, **options), 4)


@pytest.mark.parametrize("kind", [adamite.NAdam, AdamOptimizer])
@pytest.mark.parametrize("prepare", [adamite.init_state, lambda _: None], ids=["init_state", "lazily"])
def test_so_do_other_classes_and_state_that_was_made_in_advance(kind, prepare):
    optimizer = kind([{"params": with_heads(parameters()), "lr": 0.1, "ema_decay": 0.75}])
    prepare(optimizer)
    follow_turns(optimizer)


def test_a_large_frozen_layer_is_averaged_in_pieces():
    params = with_heads(parameters([(3, 400_000), (2,), (2,)], BF16))
    follow_turns(adamite.Adam(params, lr=0.1, ema_decay=0.75, master_weights=True))


def test_a_step_without_any_gradient_moves_the_average_too():
    optimizer = train(adamite.Adam(parameters(), lr=0.1, ema_decay=0.75), 2)
    before = averages_of(optimizer)
    optimizer.zero_grad(), optimizer.step()
    expected = [old.lerp(param, 0.25) for old, param in zip(before, params_of(optimizer))]
    torch.testing.assert_close(averages_of(optimizer), expected)


@pytest.mark.parametrize("foreach", [None, True])
def test_a_compiled_step_averages_them_too_on_a_schedule(foreach):
    torch.compiler.reset()
    optimizer = adamite.AdamW(with_heads(parameters()), lr=0.1, ema_decay=0.75, foreach=foreach)
    counter = CompileCounterWithBackend("aot_eager")
    step = torch.compile(optimizer.step, backend=counter, fullgraph=True)
    oracle = AverageOracle(optimizer, 0)
    for number in range(12):
        optimizer.param_groups[0]["ema_decay"] = decay = 0.3 + number / 20
        take_turn(optimizer, number, step)
        oracle.update(decay)
    oracle.check()
    assert counter.frame_count <= 5


def test_stepping_in_backward_averages_each_parameter_once():
    params = with_heads(parameters())
    optimizer = adamite.AdamW(params, lr=0.1, ema_decay=0.75)
    adamite.step_in_backward(optimizer)
    oracle = AverageOracle(optimizer, 0.75)
    for number in range(5):
        (params[1 + number % 2].sum() + (params[0].square().sum() if number < 2 else 0)).backward()
        optimizer.step(), oracle.update()
    oracle.check()


def test_a_skipped_step_leaves_theirs_alone_too(path):
    optimizer = path.optimizer("AdamW", path.params(), lr=0.1, ema_decay=0.75, skip_nonfinite=True)
    before, (first, *_) = averages_of(train(optimizer, 2)), params_of(optimizer)
    optimizer.zero_grad()
    give_gradients([first], 0, math.nan)
    optimizer.step()
    assert_identical(averages_of(optimizer), before)


def test_so_does_one_that_grad_scaler_skips():
    optimizer = train(adamite.AdamW(parameters(), lr=0.1, ema_decay=0.75, fused=True), 2)
    before, scaler = averages_of(optimizer), torch.amp.GradScaler("cpu")
    optimizer.zero_grad()
    scaler.scale(params_of(optimizer)[0].sum() * math.inf).backward()
    scaler.step(optimizer)
    assert_identical(averages_of(optimizer), before)


@pytest.mark.parametrize("split", [1, 2, 3])
def test_a_run_with_heads_resumes_exactly(split):
    first = follow_turns(adamite.AdamW(with_heads(parameters()), lr=0.1, ema_decay=0.75), split)
    resumed, unpickled = adamite.AdamW(copy.deepcopy(params_of(first))), pickle.loads(pickle.dumps(first))
    resumed.load_state_dict(through_a_file(first.state_dict()))
    for optimizer in (first, resumed, unpickled):
        take_turn(optimizer, split), take_turn(optimizer, split + 1)
    assert_same_bits(resumed, first), assert_same_bits(unpickled, first)


def test_an_average_that_is_switched_off_does_not_wait_beside_a_frozen_layer():
    optimizer = train(adamite.Adam(parameters(), ema_decay=0.75), 2)
    optimizer.param_groups[0]["ema_decay"] = None
    take_turn(optimizer, 2)
    assert not any("weight_ema" in state for state in optimizer.state.values())


@pytest.mark.parametrize("fault", ["shape", "freed"])
def test_a_frozen_layer_that_cannot_be_averaged_stops_the_step(fault):
    optimizer = train(adamite.Adam(parameters(), ema_decay=0.75), 2)
    trunk, *heads = params_of(optimizer)
    before = copy.deepcopy(heads)
    if fault == "shape":
        trunk.data = trunk.data[:2]
    else:
        trunk.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=f"parameter 0 of group 0: .*{fault}"):
        take_turn(optimizer, 2)
    assert_identical(heads, before)


# Edited state


@each_format
def test_restarting_adam_keeps_the_average(path, dtype, options):
    optimizer = path.optimizer("AdamW", path.params([(9,)], dtype), lr=0.1, ema_decay=0.75, **options)
    oracle, (param,) = AverageOracle(optimizer, 0.75), params_of(optimizer)
    for step in range(3):
        if step == 2:
            for key in optimizer.state[param].keys() & {"step", "exp_avg", "exp_avg_sq", "packed_moments"}:
                optimizer.state[param][key].zero_()
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
            oracle.check()
        train(optimizer, 1, step), oracle.update()
    oracle.check()


@pytest.mark.parametrize("restarts", [False, True])
def test_the_average_follows_overwritten_weights_unless_it_is_deleted(restarts):
    (param,) = parameters([(9,)])
    optimizer = train(adamite.AdamW([param], lr=0.1, ema_decay=0.75), 2)
    start = optimizer.state[param]["weight_ema"].clone()
    param.detach().fill_(5.0)
    if restarts:
        del optimizer.state[param]["weight_ema"]
        start.fill_(5.0)
    torch.testing.assert_close(train(optimizer, 1, 2).state[param]["weight_ema"], start.lerp(param, 0.25))


@pytest.mark.parametrize("restarts", [False, True])
def test_an_average_that_is_truly_zero_is_kept(path, restarts):
    (param,) = path.params([(9,)])
    param.detach().zero_()
    first = train(path.optimizer("Adam", [param], lr=0.0, ema_decay=0.75), 2, scale=float(not restarts))
    if restarts:
        first.state[param]["step"].zero_()
    param.detach().fill_(4.0)
    resumed = path.optimizer("Adam", [param], ema_decay=0.75)
    adamite.init_state(resumed)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    assert (averages_of(resumed)[0] == 0).all()
    assert (averages_of(train(resumed, 1))[0] == 1).all()


@pytest.mark.parametrize("distributed", [False, True])
def test_so_is_one_in_a_file_of_an_earlier_release(tmp_path, distributed):
    first, resumed = (adamite.Adam(parameters(), ema_decay=0.75) for _ in range(2))
    saved = train(first, 2).state_dict()
    del saved["param_groups"][0]["ema_steps"]
    for state in saved["state"].values():
        state["weight_ema"].zero_()
    if distributed:
        dcp.save({"optimizer": saved}, checkpoint_id=tmp_path)
        adamite.init_state(resumed)
        dcp.load({"optimizer": resumed}, checkpoint_id=tmp_path)
    else:
        resumed.load_state_dict(saved)
    assert not any(average.any() for average in averages_of(resumed))


def with_more_rows(optimizer, count=3):
    """As gsplat does it: a new parameter takes over the state, which is padded with zeros."""
    (old,) = params_of(optimizer)
    new = nn.Parameter(torch.cat([old.detach(), old.new_full((count, *old.shape[1:]), 5.0)]))
    optimizer.state[new] = {
        key: torch.cat([x, x.new_zeros(count, *x.shape[1:])]) if x.dim() else x
        for key, x in optimizer.state.pop(old).items()
    }
    optimizer.param_groups[0]["params"] = [new]
    return new


def check_new_rows(optimizer, give_gradient):
    (before,) = averages_of(optimizer)
    param = with_more_rows(optimizer)
    start = torch.cat([before, before.new_full((3, 2), 5.0)])
    assert_identical(averages_of(optimizer), [start])
    with adamite.ema_weights(optimizer):
        assert (param[ROWS:] == 5).all()
    give_gradient(param)
    optimizer.step()
    (weight,) = optimizer.master_parameters()
    torch.testing.assert_close(averages_of(optimizer), [start.lerp(weight, 0.25)])


@each_format
def test_the_average_of_appended_rows_starts_from_their_weights(path, dtype, options):
    optimizer = path.optimizer("Adam", path.params([(ROWS, 2)], dtype), lr=0.1, ema_decay=0.75, **options)
    check_new_rows(train(optimizer, 2), lambda param: give_gradients([param], 2))


@each_format
def test_also_if_the_next_step_has_no_gradient_for_them(dtype, options):
    optimizer = adamite.Adam(parameters([(ROWS, 2)], dtype), lr=0.1, ema_decay=0.75, **options)
    check_new_rows(train(optimizer, 2), lambda param: None)


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("sparse", ["lazy", "rowwise"])
def test_also_in_a_sparse_table(sparse, foreach):
    (table,) = parameters([(ROWS, 2)])
    optimizer = adamite.Adam([table], lr=0.1, ema_decay=0.75, sparse=sparse, foreach=foreach)
    table.grad = row_gradient(table, [1, 4])
    optimizer.step(), optimizer.step()
    check_new_rows(optimizer, lambda param: setattr(param, "grad", row_gradient(param, [1, ROWS, ROWS])))


def test_a_sparse_table_whose_group_has_no_decay_keeps_no_average():
    table, other = parameters([(ROWS, 4)] * 2)
    groups = [{"params": [table], "ema_decay": None}, {"params": [other]}]
    optimizer = train_rows(adamite.AdamW(groups, sparse="lazy", ema_decay=0.5), 2)
    assert ["weight_ema" in optimizer.state[param] for param in (table, other)] == [False, True]


# Checkpoints


@pytest.mark.parametrize(
    "save",
    [
        lambda x: x.state_dict(),
        lambda x: x.load_state_dict({}),
        adamite.torch_state_dict,
        pickle.dumps,
        copy.deepcopy,
    ],
)
def test_the_optimizer_cannot_be_saved_or_loaded_while_the_weights_are_averages(save):
    optimizer = train(adamite.Adam(parameters(), ema_decay=0.75), 2)
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match="inside `with ema_weights"), adamite.ema_weights(optimizer):
        save(optimizer)
    assert_unchanged(optimizer, before)


@pytest.mark.parametrize("own_steps", [1, 3])
@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize("way_back", ["load", "from_torch"])
def test_an_average_that_has_missed_torchs_steps_restarts_with_a_warning(own_steps, steps, way_back):
    ours = train(adamite.Adam(parameters(), lr=0.1, ema_decay=0.9), own_steps)
    ours.load_state_dict(ours.state_dict())  # As Accelerate does.
    theirs, before = torch.optim.Adam(params_of(ours)), averages_of(ours)
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    train(theirs, steps)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if way_back == "load":
            ours.load_state_dict(through_a_file(theirs.state_dict()))
        else:
            ours = adamite.from_torch(theirs)
    assert ["has missed steps" in str(warning.message) for warning in caught] == [True] * bool(steps)
    assert_identical(averages_of(ours), params_of(ours) if steps else before)
    assert "ema_steps" not in ours.param_groups[0]


def test_an_average_that_a_partial_load_leaves_out_restarts_after_torchs_priming_step_too(tmp_path):
    saver, model = nn.ParameterList(parameters()), nn.ParameterList(parameters())
    dcp.save(get_optimizer_state_dict(saver, train(torch.optim.Adam(saver), 3)), checkpoint_id=tmp_path)
    ours = adamite.Adam(model.parameters(), ema_decay=0.9)
    saved = get_optimizer_state_dict(model, ours)
    dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_optimizer_state_dict(model, ours, saved)
    model.load_state_dict(saver.state_dict())
    assert_identical(averages_of(ours), list(saver))


def test_so_does_one_whose_head_alone_has_been_trained_by_torch():
    ours = train(adamite.Adam(parameters(), lr=0.1, ema_decay=0.9), 1)
    trunk, *heads = params_of(ours)
    theirs = torch.optim.Adam(params_of(ours))
    for optimizer, params, steps in ((ours, [trunk], 9), (theirs, heads, 2)):
        optimizer.load_state_dict(through_a_file(ours.state_dict()))
        for step in range(steps):
            optimizer.zero_grad(), give_gradients(params, step), optimizer.step()
    with pytest.warns(UserWarning, match="has missed steps"):
        ours.load_state_dict(through_a_file(theirs.state_dict()))


def test_saved_groups_are_plain_enough_for_json_and_for_a_live_group():
    optimizer = train(adamite.Adam(parameters(dtype=BF16), ema_decay=0.9, stochastic_rounding=False), 1)
    twin, (saved,) = copy.deepcopy(optimizer), json.loads(json.dumps(optimizer.state_dict()["param_groups"]))
    optimizer.param_groups[0].update(saved, params=params_of(optimizer))
    assert_same_bits(train(optimizer, 1, 1), train(twin, 1, 1))


@pytest.mark.parametrize("edit", ["loaded in inference mode", "moments deleted", "retired"])
def test_the_state_of_a_frozen_layer_may_be_unusual(edit):
    optimizer = train(adamite.Adam(with_heads(parameters()), lr=0.1, ema_decay=0.75), 2)
    trunk = params_of(optimizer)[0]
    optimizer.state[trunk]["weight_ema"][0] = -0.0
    expected = optimizer.state[trunk]["weight_ema"].lerp(trunk, 0.25)
    if edit == "loaded in inference mode":
        with torch.inference_mode():
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    elif edit == "moments deleted":
        optimizer.state[trunk] = {"weight_ema": optimizer.state[trunk]["weight_ema"]}
    else:
        trunk.data, expected = torch.empty(0), optimizer.state[trunk]["weight_ema"].clone()
    take_turn(optimizer, 2)
    torch.testing.assert_close(optimizer.state[trunk]["weight_ema"], expected)
