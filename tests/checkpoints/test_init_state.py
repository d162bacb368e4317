"""`init_state`, and distributed checkpoints in one process."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    NEAREST,
    ROWS,
    assert_agree,
    assert_identical,
    assert_same_bits,
    assert_unchanged,
    parameters,
    params_of,
    row_gradient,
    snapshot,
    through_a_file,
    train,
    train_rows,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import adamite
from adamite.compat.caffe2 import AdamOptimizer

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
ALL_ON = {"master_weights": True, "ema_decay": 0.5, "state_dtype": "packed"}


def initialized(optimizer):
    adamite.init_state(optimizer)
    return optimizer


def test_training_goes_on_as_it_would_have(path):
    first, second = (path.optimizer("NAdam", path.params([(9,)], torch.bfloat16), **ALL_ON) for _ in "ab")
    before = snapshot(initialized(first))
    assert_identical(before["params"], params_of(second))
    assert params_of(first)[0].grad is None
    assert_same_bits(train(first, 2), train(second, 2))
    assert before["state"][0].keys() == first.state_dict()["state"][0].keys()


def test_torch_continues_from_it_as_from_nothing(algorithm):
    ours = initialized(getattr(adamite, algorithm)(parameters()))
    loaded, fresh = (getattr(torch.optim, algorithm)(parameters()) for _ in "ab")
    loaded.load_state_dict(ours.state_dict())
    assert_same_bits(train(loaded, 2), train(fresh, 2))


@pytest.mark.parametrize(
    "build",
    [
        adamite.SparseAdam,
        lambda params: adamite.AdamW(params, sparse="rowwise", amsgrad=True),
        lambda params: AdamOptimizer(params, rowWise=True),
    ],
    ids=["SparseAdam", "rowwise", "Caffe2"],
)
def test_sparse_tables(build):
    first, second = initialized(build(parameters([(ROWS, 4)]))), build(parameters([(ROWS, 4)]))
    assert_same_bits(train_rows(first, 2), train_rows(second, 2))


def test_a_table_that_has_a_sparse_gradient_gets_rowwise_state():
    (table,) = parameters([(ROWS, 4)])
    table.grad = row_gradient(table, [1])
    assert initialized(adamite.Adam([table], sparse="rowwise")).state[table]["exp_avg_sq"].shape == (ROWS,)


def test_it_keeps_what_exists_and_leaves_frozen_parameters_out():
    params = parameters()
    params[0].requires_grad_(False)
    optimizer = train(adamite.Adam(params[1:2]), 2)
    before, kept = snapshot(optimizer), optimizer.state[params[1]]["exp_avg"]
    assert_unchanged(initialized(optimizer), before)
    optimizer.add_param_group({"params": params[::2]})
    assert [int(state["step"]) for state in initialized(optimizer).state.values()] == [2, 0]
    assert params[0] not in optimizer.state and optimizer.state[params[1]]["exp_avg"] is kept


def test_a_refusal_allocates_nothing():
    optimizer = adamite.Adam(nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2)).named_parameters())
    with pytest.raises(RuntimeError, match=r"parameter '1\.weight' of group 0: it has no shape yet"):
        adamite.init_state(optimizer)
    assert not optimizer.state
    with pytest.raises(TypeError, match=r"init_state\(\) needs an Adamite optimizer"):
        adamite.init_state(torch.optim.Adam(parameters()))


def with_optimizer(dtype=torch.float32, kind=adamite.AdamW, **options):
    model = nn.ParameterList(parameters(dtype=dtype))
    return {"model": model, "optimizer": kind(model.parameters(), lr=0.1, **options)}


@pytest.mark.parametrize(("dtype", "options"), [(torch.float32, {}), (torch.bfloat16, ALL_ON)], ids=str)
def test_dcp_loads_into_a_new_optimizer(tmp_path, dtype, options):
    first, resumed = with_optimizer(dtype, **options), with_optimizer(dtype, **options)
    train(first["optimizer"], 3)
    dcp.save(first, checkpoint_id=tmp_path)
    adamite.init_state(resumed["optimizer"])
    dcp.load(resumed, checkpoint_id=tmp_path)
    assert_same_bits(train(resumed["optimizer"], 2, 3), train(first["optimizer"], 2, 3))


def test_get_optimizer_state_dict_makes_no_step(algorithm):
    model = nn.ParameterList(parameters())
    ours = initialized(getattr(adamite, algorithm)(model.parameters()))
    set_optimizer_state_dict(model, ours, get_optimizer_state_dict(model, ours))
    assert_agree(train(ours, 1), train(getattr(torch.optim, algorithm)(parameters()), 1))


def test_an_average_that_a_partial_load_leaves_out_starts_from_the_loaded_weights(tmp_path):
    first, resumed = with_optimizer(kind=torch.optim.AdamW), with_optimizer(ema_decay=0.9)
    train(first["optimizer"], 3)
    dcp.save(first, checkpoint_id=tmp_path)
    adamite.init_state(resumed["optimizer"])
    dcp.load(resumed, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert_identical(adamite.ema_state_dict(**resumed), first["model"].state_dict())


def test_such_an_average_waits_for_a_model_that_is_loaded_last(tmp_path):
    first, resumed = with_optimizer(), with_optimizer(ema_decay=0.9)
    dcp.save(train(first["optimizer"], 3).state_dict(), checkpoint_id=tmp_path)
    saved = copy.deepcopy(initialized(resumed["optimizer"]).state_dict())
    dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    resumed["optimizer"].load_state_dict(saved)
    resumed["model"].load_state_dict(first["model"].state_dict())
    assert_identical(adamite.ema_state_dict(**resumed), first["model"].state_dict())


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("prepare", [adamite.init_state, lambda x: train(x, 2)], ids=["new", "trained"])
@pytest.mark.parametrize(("saver", "loader"), [(None, "packed"), ("packed", None)])
def test_a_partial_load_between_packed_and_ordinary_moments_is_refused(
    tmp_path, saver, loader, prepare, steps
):
    first, resumed = with_optimizer(state_dtype=saver), with_optimizer(state_dtype=loader)
    train(first["optimizer"], steps)
    dcp.save(first, checkpoint_id=tmp_path)
    prepare(resumed["optimizer"])
    with pytest.raises(
        ValueError, match=r"parameter 0 of group 0: .*its moments were not.*allow_partial_load"
    ):
        dcp.load(resumed, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))


def test_moments_that_really_are_zero_load_and_so_do_a_new_parameter_and_an_edited_count(tmp_path):
    first, resumed = with_optimizer(), with_optimizer()
    params_of(first["optimizer"])[0].requires_grad_(False).grad = None
    for _ in range(3):
        for param in params_of(first["optimizer"])[1:]:
            param.grad = torch.zeros_like(param)
        first["optimizer"].step()
    dcp.save(first, checkpoint_id=tmp_path)
    optimizer = initialized(resumed["optimizer"])
    dcp.load(resumed, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    saved = optimizer.state_dict()
    saved["state"][2]["step"].fill_(7)
    optimizer.load_state_dict(saved)
    assert [state["step"] for state in optimizer.state.values()] == [0, 3, 7]


@pytest.mark.parametrize("weight_decay", [0, 0.1], ids=["zeros", "primed by L2 decay"])
@pytest.mark.parametrize("how", ["copy", "full_state_dict"])
@pytest.mark.parametrize(("saver", "loader"), [(None, "packed"), ("packed", None)])
def test_also_where_the_load_goes_into_copies(tmp_path, saver, loader, how, weight_decay):
    first, resumed = (
        with_optimizer(kind=adamite.Adam, state_dtype=x, weight_decay=weight_decay).values()
        for x in (saver, loader)
    )
    train([*first][1], 3)
    options = StateDictOptions(full_state_dict=how == "full_state_dict")
    saved = through_a_file(get_optimizer_state_dict(*first))
    if how == "copy":
        dcp.save(saved, checkpoint_id=tmp_path)
        saved = copy.deepcopy(get_optimizer_state_dict(*resumed))
        dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    saved["param_groups"][0].pop("state_dtype", None)  # torch fails on a setting that only the file has.
    with pytest.raises(ValueError, match="its moments were not"):
        set_optimizer_state_dict(*resumed, saved, options=options)


@pytest.mark.filterwarnings("error::UserWarning:test_init_state")
@pytest.mark.parametrize("duplicate", [lambda x: x, copy.deepcopy], ids=["in place", "in a copy"])
@pytest.mark.parametrize("steps", [0, 2, 7])
def test_a_trained_optimizer_goes_back_or_on_to_any_distributed_checkpoint(tmp_path, steps, duplicate):
    first, other = (with_optimizer(torch.bfloat16, **ALL_ON, **NEAREST)["optimizer"] for _ in range(2))
    dcp.save(train(initialized(first), steps).state_dict(), checkpoint_id=tmp_path)
    saved = duplicate(train(other, 4).state_dict())
    dcp.load(saved, checkpoint_id=tmp_path)
    other.load_state_dict(saved)
    assert_identical(other.state_dict()["state"], first.state_dict()["state"])


def test_ordinary_loads_are_never_taken_for_partial_ones():
    """New tensors turn up at the addresses of those that an earlier state dict had."""
    first, optimizer = (with_optimizer(torch.bfloat16, **ALL_ON)["optimizer"] for _ in range(2))
    saved = train(first, 3).state_dict()
    for _ in range(20):
        optimizer.state_dict()
        for _ in range(3):
            optimizer.load_state_dict(through_a_file(saved))
            assert_identical([*optimizer.state.values()], [*first.state.values()])


def load_a_file(saver, loader, folder):
    loader["optimizer"].load_state_dict(through_a_file(saver["optimizer"].state_dict()))


def load_a_pickle_whose_counts_are_edited(saver, loader, folder):
    saved = pickle.loads(pickle.dumps(saver["optimizer"].state_dict()))
    for state in saved["state"].values():
        state["step"].add_(0)
    loader["optimizer"].load_state_dict(saved)


def load_from_memory(saver, loader, folder):
    (group,) = saver["optimizer"].param_groups
    group.update({key: x / 2 for key, x in group.items() if type(x) is float})
    loader["optimizer"].load_state_dict(saver["optimizer"].state_dict())


def load_into_a_copy(saver, loader, folder):
    dcp.save(saver["optimizer"].state_dict(), checkpoint_id=folder)
    dcp.load(saved := copy.deepcopy(loader["optimizer"].state_dict()), checkpoint_id=folder)
    loader["optimizer"].load_state_dict(saved)


def load_a_full_state_dict(saver, loader, folder):
    saved = through_a_file(get_optimizer_state_dict(*saver.values()))
    set_optimizer_state_dict(*loader.values(), saved, options=StateDictOptions(full_state_dict=True))


every_whole_load = pytest.mark.parametrize(
    "load",
    [
        load_a_file,
        load_a_pickle_whose_counts_are_edited,
        load_from_memory,
        load_into_a_copy,
        load_a_full_state_dict,
    ],
)


@every_whole_load
@pytest.mark.parametrize(
    ("options", "reset"),
    [
        ({}, ["exp_avg"]),
        ({}, ["exp_avg", "exp_avg_sq"]),
        ({"state_dtype": "packed"}, ["packed_moments"]),
        ({"kind": adamite.Lion}, ["exp_avg"]),
    ],
    ids=str,
)
def test_moments_that_were_reset_are_not_taken_for_a_partial_load(tmp_path, load, options, reset):
    saver, loader = with_optimizer(**options), with_optimizer(**options)
    for state in train(saver["optimizer"], 5).state.values():
        state.update({key: torch.zeros_like(state[key]) for key in reset})
    initialized(loader["optimizer"]).state_dict()
    load(saver, loader, tmp_path)
    assert_identical(*[x["optimizer"].state_dict()["state"] for x in (loader, saver)])


@every_whole_load
def test_an_average_that_equals_the_new_optimizers_is_kept(tmp_path, load):
    """The model holds the averaged weights, as for evaluation, when torch primes its optimizer."""
    saver, loader = with_optimizer(ema_decay=0.9), with_optimizer(ema_decay=0.9)
    train(saver["optimizer"], 5)
    loader["model"].load_state_dict(adamite.ema_state_dict(**saver))
    get_optimizer_state_dict(*loader.values())
    load(saver, loader, tmp_path)
    assert_identical(*[x["optimizer"].state_dict()["state"] for x in (loader, saver)])


def test_a_trained_average_may_be_put_into_torchs_file():
    ours = train(with_optimizer(ema_decay=0.9)["optimizer"], 3)
    saved, own = (
        through_a_file(train(with_optimizer(kind=torch.optim.AdamW)["optimizer"], 5).state_dict()),
        ours.state_dict(),
    )
    for key, state in saved["state"].items():
        state["weight_ema"] = own["state"][key]["weight_ema"]
    ours.load_state_dict(saved)
    assert_identical(ours.state_dict()["state"], saved["state"])
