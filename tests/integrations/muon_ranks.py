"""Muon on three gloo ranks, and on meshes of four. `test_muon_on_ranks.py` runs these scenarios."""

import copy
import pickle
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import muon as keller_jordan
import pytest
import ranks
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import assert_identical, draw, parameters, params_of, paths_taken, through_a_file, train
from internals import devices, distribute_like, stacked
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import OneCycleLR
from two_ranks import load, save, whole

import adamite

F64 = torch.float64
SCENARIOS = {3: [], 4: []}
# On three ranks, 7 rows are uneven, and 4 or 2 rows leave a rank nothing.
WEIGHTS = {
    "uneven": ((7, 20), None),
    "alike": ((7, 20), None),
    "four rows": ((4, 9), None),
    "two rows": ((2, 5), None),
    "tall": ((21, 4), None),
    "experts": ((4, 6, 5), None),
    "turned experts": ((7, 5, 8), {"outputs": 2, "parts": [4, 4]}),
    "Conv1d": ((8, 3, 2), {"batched": False}),
    "Conv2d": ((5, 4, 2, 2), None),
    "qkv": ((13, 4), {"parts": [7, 3, 3]}),
    "Conv1D": ((4, 12), {"outputs": 1}),
}
OPTIONS = {"caution": True, "ema_decay": 0.5, "track_norms": True, "max_grad_norm": 5.0}


def on(count):
    return SCENARIOS[count].append


def build(place=lambda x: x, dtype=F64, weights=WEIGHTS, **settings):
    named = [
        (name, nn.Parameter(place(draw(shape, dtype, seed))))
        for seed, (name, (shape, _)) in enumerate(weights.items())
    ]
    layouts = {name: layout for name, (_, layout) in weights.items() if layout}
    return adamite.Muon([{"params": named, "use_muon": True, "layouts": layouts}], lr=0.1, **settings)


def fit(optimizer, steps=range(3), params=None):
    params = params or params_of(optimizer)
    for step in steps:
        for index, param in enumerate(params):
            param.grad = distribute_like(param, draw(param.shape, param.dtype, 100 * step + index + 50))
        optimizer.step()
    return whole(params)


def placed(mesh, *placements):
    return lambda tensor: distribute_tensor(tensor, mesh, placements, src_data_rank=None)


@contextmanager
def watched():
    """Yields the calls of each collective, and a function that counts this rank's products."""
    with ExitStack() as stack:
        calls = {
            name: stack.enter_context(mock.patch.object(module, name, wraps=getattr(module, name)))
            for module, name in (
                (dist, "all_to_all_single"),
                (dist, "all_gather"),
                (stacked, "orthogonalize_stack"),
            )
        }

        def products():
            shapes = [call.args[0].shape for call in calls["orthogonalize_stack"].call_args_list]
            return sum(count * min(sizes) ** 2 * (2 * max(sizes) + min(sizes)) for count, *sizes in shapes)

        yield calls, products


def assert_shared_fairly(collectives, place=lambda x: x, **settings):
    """Twelve blocks of a transformer, and a layer of experts."""
    shapes = [(24, 8), (8, 8), (32, 8), (8, 32)] * 12 + [(12, 16, 8)]
    weights = {str(index): (shape, None) for index, shape in enumerate(shapes)}
    with watched() as (_, products):
        fit(build(weights=weights), range(1))
        alone = products()
    optimizer = build(place, weights=weights, **settings)
    for param in params_of(optimizer):
        param.grad = torch.ones_like(param)
    with watched() as (calls, products):
        optimizer.step()
        assert 0 < products() <= 1.15 * alone / dist.get_world_size()
        assert [calls[name].call_count for name in ("all_to_all_single", "all_gather")] == collectives


@on(3)
def shards_end_with_the_result_of_one_process(folder):
    mesh = init_device_mesh("cpu", (3,))
    for placement in (Shard(0), Shard(1), Replicate()):
        for options in ({}, OPTIONS, {"foreach": True}):
            optimizer, alone = build(placed(mesh, placement), **options), build(**options)
            torch.testing.assert_close(fit(optimizer), fit(alone), rtol=0, atol=1e-10)
            assert paths_taken(optimizer) == {"stacked"}
            if options is OPTIONS:
                torch.testing.assert_close(adamite.statistics(optimizer), adamite.statistics(alone))
    plain = build(placed(mesh, Shard(0)), foreach=False)
    assert_identical(fit(plain), fit(build(foreach=False)))


@on(3)
def so_they_do_in_many_rounds_and_with_missing_gradients(folder):
    place = placed(init_device_mesh("cpu", (3,)), Shard(0))
    with mock.patch.object(stacked, "_LARGE", 30):
        optimizers = build(place), build(process_group=dist.group.WORLD), build()
        for optimizer in optimizers:
            fit(optimizer), optimizer.zero_grad(), fit(optimizer, params=params_of(optimizer)[1::3])
    *shared, alone = (whole(params_of(optimizer)) for optimizer in optimizers)
    torch.testing.assert_close(shared, [alone, alone], rtol=0, atol=1e-10)


@on(3)
def ranks_whose_processors_differ_exchange_the_same_dtype(folder):
    place, alone = placed(init_device_mesh("cpu", (3,)), Shard(0)), fit(build(dtype=torch.float32))
    with mock.patch.object(devices, "multiplies_bfloat16", lambda device: dist.get_rank() == 1):
        for optimizer in (
            build(place, torch.float32),
            build(dtype=torch.float32, process_group=dist.group.WORLD),
        ):
            torch.testing.assert_close(result := fit(optimizer), alone, rtol=0, atol=0.03)
    dist.all_gather_object(replicas := [None] * 3, result)
    assert_identical(replicas[1:], replicas[:2])


@on(3)
def each_matrix_has_one_owner(folder):
    assert_shared_fairly([2, 0], placed(init_device_mesh("cpu", (3,)), Shard(0)))
    assert_shared_fairly([0, 1], process_group=dist.group.WORLD)


@on(3)
def experts_that_are_whole_on_a_rank_need_no_collective(folder):
    optimizer = build(placed(init_device_mesh("cpu", (3,)), Shard(0)), weights={"experts": ((4, 6, 5), None)})
    fit(optimizer)
    with watched() as (calls, _):
        optimizer.step()
    assert calls["all_to_all_single"].call_count == calls["all_gather"].call_count == 0


def network(dtype=F64):
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 1), nn.Conv1d(4, 7, 3, padding=1), nn.Tanh(), nn.Linear(5, 8), nn.Linear(8, 2)
    return nn.Sequential(*layers).to(dtype)


def learn(model, optimizer, steps=range(3), of_ranks=None, after_step=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        batch = torch.cat([draw((2, 2, 5), F64, 10 * step + rank) for rank in of_ranks or [dist.get_rank()]])
        model(batch.to(next(model.parameters()).dtype)).square().mean().backward()
        optimizer.step(), after_step()
    return whole(model.parameters())


def groups(model):
    return adamite.muon_groups(model, split={"3": [5, 3]})


def alone(**settings):
    return learn(model := network(), adamite.Muon(groups(model), lr=0.02, **settings), of_ranks=range(3))


@on(3)
def models_train_under_fsdp2_and_ddp(folder):
    for in_backward in (False, True):
        optimizer = adamite.Muon(groups(model := fully_shard(network())), lr=0.02)
        in_backward and adamite.step_in_backward(optimizer)
        torch.testing.assert_close(learn(model, optimizer), alone())
    model = DistributedDataParallel(network())
    optimizer = adamite.Muon(groups(model), lr=0.02, process_group=dist.group.WORLD)
    torch.testing.assert_close(learn(model, optimizer), alone())
    with watched() as (calls, _):
        train(pickle.loads(pickle.dumps(optimizer)), 1)
    assert calls["all_gather"].call_count == 0


@on(3)
def a_process_group_that_would_be_ignored_is_refused(folder):
    with pytest.raises(ValueError, match="foreach=False"):
        build(process_group=dist.group.WORLD, foreach=False)
    with pytest.raises(ValueError, match=r"'uneven'.* is a DTensor"):
        build(placed(init_device_mesh("cpu", (3,)), Shard(0)), process_group=dist.group.WORLD)


@on(3)
def zero_leaves_adamw_its_own_settings_and_each_weight_its_layout(folder):
    settings = {"momentum": 0.8, "eps": 1e-5}
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(groups(model), adamite.Muon, lr=0.02, **settings)
    torch.testing.assert_close(learn(model, optimizer), alone(**settings))
    optimizer.add_param_group(
        {"params": [("late", nn.Parameter(torch.ones(3, dtype=F64)))], "use_muon": False}
    )
    optimizer.step()
    for adamw in optimizer.optim.param_groups[1:]:
        assert (adamw["lr"], adamw["betas"], adamw["eps"]) == (1e-3, (0.9, 0.999), 1e-8)

    own = adamite.muon_groups(network(), adamw={"lr": 0.02, "eps": 1e-5})
    adamw = ZeroRedundancyOptimizer(own, adamite.Muon, lr=0.02, **settings).optim.param_groups[1]
    assert (adamw["lr"], adamw["eps"]) == (0.02, 1e-5)


@on(3)
def zero_loads_a_plain_checkpoint_and_its_own(folder):
    learn(model := network(), plain := adamite.Muon(groups(model)), of_ranks=range(3))
    resumed = DistributedDataParallel(copy.deepcopy(model))
    optimizer = ZeroRedundancyOptimizer(groups(resumed), adamite.Muon)
    optimizer.load_state_dict(through_a_file(plain.state_dict()))
    learn(resumed, optimizer, range(3, 4))
    optimizer.optim.load_state_dict(through_a_file(optimizer.optim.state_dict()))
    optimizer.consolidate_state_dict(to=1)
    assert dist.get_rank() != 1 or len(through_a_file(optimizer.state_dict())["state"]) == 8
    expected = learn(model, plain, range(3, 5), of_ranks=range(3))
    torch.testing.assert_close(learn(resumed, optimizer, range(4, 5)), expected)


@on(3)
def a_scheduler_cycles_both_momenta_under_zero(folder):
    def cycled(model, optimizer, **arguments):
        return learn(model, optimizer, after_step=OneCycleLR(optimizer, 0.01, 5).step, **arguments)

    model, single = DistributedDataParallel(network()), network()
    optimizer = ZeroRedundancyOptimizer(groups(model), adamite.Muon, lr=0.02, momentum=0.9)
    expected = cycled(single, adamite.Muon(groups(single)), of_ranks=range(3))
    torch.testing.assert_close(cycled(model, optimizer), expected)


@on(3)
def a_distributed_checkpoint_has_the_layouts(folder):
    def start(**arguments):
        model = fully_shard(network(torch.bfloat16))
        return model, adamite.Muon(adamite.muon_groups(model, **arguments), lr=0.02)

    for flattens in (False, True):
        options = StateDictOptions(flatten_optimizer_state_dict=flattens)
        learn(*(first := start(split={"3": [5, 3]})))
        dcp.save(
            dict(zip("mo", get_state_dict(*first, options=options))), checkpoint_id=folder / f"{flattens}"
        )
        state = dict(zip("mo", get_state_dict(*(resumed := start()), options=options)))
        dcp.load(state, checkpoint_id=folder / f"{flattens}")
        with pytest.warns(UserWarning, match="the checkpoint's layouts"):
            set_state_dict(
                *resumed, model_state_dict=state["m"], optim_state_dict=state["o"], options=options
            )
        assert_identical(learn(*resumed, range(3, 5)), learn(*first, range(3, 5)))


@on(3)
def so_it_may_have_an_empty_group_of_adamw(folder):
    def start():
        torch.manual_seed(0)
        model = fully_shard(nn.Sequential(nn.Linear(5, 7, bias=False), nn.Linear(7, 4, bias=False)))
        return model, adamite.Muon(adamite.muon_groups(model, head=[]), lr=0.02)

    learn(*(first := start()))
    assert first[1].param_groups[1]["params"] == []
    save(*first, folder / "empty")
    load(*(resumed := start()), folder / "empty")
    assert_identical(learn(*resumed, range(3, 5)), learn(*first, range(3, 5)))


@on(3)
def a_distributed_checkpoint_with_another_split_needs_that_split(folder):
    def start(for_muon):
        named = [*(model := fully_shard(network())).named_parameters()]
        old = [
            {"params": [x for x in named if (x[0] in for_muon) == y], "use_muon": y} for y in (True, False)
        ]
        return model, adamite.Muon(old if for_muon else adamite.muon_groups(model), lr=0.02)

    learn(*(first := start(["3.weight"])))
    save(*first, folder / "old")
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        load(*start([]), folder / "old")
    with pytest.raises(ValueError, match="another split"):
        load(*start([]), folder / "old", planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    learn(*(both_ways := start(["3.weight", "4.weight"])))
    with pytest.raises(ValueError, match="another split"):
        set_optimizer_state_dict(*start([]), get_state_dict(*both_ways)[1])
    load(*(resumed := start(["3.weight"])), folder / "old")
    assert_identical(learn(*resumed, range(3, 5)), learn(*first, range(3, 5)))


@on(3)
def keller_jordans_ranks_keep_their_momenta_when_they_are_converted(folder):
    params = parameters([(4, 9)] * 3 + [(6, 2)] * 3)
    theirs = keller_jordan.Muon(params)
    single = keller_jordan.SingleDeviceMuon(copies := copy.deepcopy(params))
    fit(theirs, params=params), fit(single, params=copies)
    if dist.get_rank():
        with pytest.raises(ValueError, match="the replicas would drift apart"):
            adamite.Muon(params).load_state_dict(theirs.state_dict())
    ours, expected = adamite.from_torch(theirs), adamite.from_torch(single)
    with watched() as (calls, _):
        result = fit(ours, range(3, 5), params)
    torch.testing.assert_close(result, fit(expected, range(3, 5), copies))
    assert calls["all_gather"].call_count == 2


@on(4)
def meshes_of_two_dimensions_end_with_the_result_of_one_process(folder):
    mesh, expected = init_device_mesh("cpu", (2, 2)), fit(build(**OPTIONS))
    for placements in (
        (Replicate(), Shard(0)),
        (Shard(0), Shard(1)),
        (Shard(1), Shard(0)),
        (Shard(0), Shard(0)),
        (Replicate(), Replicate()),
    ):
        result = fit(build(placed(mesh, *placements), **OPTIONS))
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-10)


@on(4)
def hsdp_shares_the_work_among_its_replicas_too(folder):
    assert_shared_fairly([2, 2], placed(init_device_mesh("cpu", (2, 2)), Replicate(), Shard(0)))


@on(4)
def so_do_fsdp2_and_tensor_parallelism_together(folder):
    def layers():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 8, bias=False), nn.Linear(8, 6, bias=False)).double()

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(layers(), mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    optimizer = adamite.Muon(fully_shard(model, mesh=mesh["data"]).parameters(), lr=0.1)
    torch.testing.assert_close(fit(optimizer), fit(adamite.Muon(layers().parameters(), lr=0.1)))


@on(4)
def a_rank_outside_the_mesh_has_nothing_to_do(folder):
    optimizer = build(placed(DeviceMesh("cpu", [0, 1, 2]), Shard(0)))
    if dist.get_rank() < 3:
        torch.testing.assert_close(fit(optimizer), fit(build()))
    else:
        for param in params_of(optimizer):
            param.grad = torch.zeros_like(param)
        optimizer.step()
        assert all(param.to_local().numel() == 0 for param in params_of(optimizer))


if __name__ == "__main__":
    # Stacks of other sizes may round differently, which bfloat16 would make too large to compare.
    devices.multiplies_bfloat16 = lambda device: False
    ranks.main(SCENARIOS[int(sys.argv[2])])
