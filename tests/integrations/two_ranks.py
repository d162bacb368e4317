"""Scenarios that need two gloo ranks. `test_distributed.py` runs them all in one pair of processes."""

import copy
import gc
import math
import pickle
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import NEAREST, assert_identical, draw, paths_taken, through_a_file
from internals import distribute_like
from namesakes import CASES
from ranks import main as run_as_a_rank
from rules import Factored, InPlace, Sums, rule
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import adamite

ALGORITHMS = ("Adam", "AdamW", "NAdam", "RAdam")
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def network(dtype=torch.float32):
    """Seven rows shard unevenly, and one row leaves the second rank an empty shard."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).to(dtype)


def sharded(dtype=torch.float32):
    return fully_shard(network(dtype), mesh=init_device_mesh("cpu", (2,)))


def backward(model, step, ranks=None):
    """This rank's batch or, in a single process, those of all `ranks`."""
    seeds = [2 * step + rank for rank in ranks or [dist.get_rank()]]
    batch = torch.cat([torch.randn(4, 5, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
    model(batch.to(next(model.parameters()).dtype)).square().mean().backward()


def whole(tensors):
    return [x.full_tensor().detach() if isinstance(x, DTensor) else x.detach() for x in tensors]


def fit(model, optimizer, steps=range(7), ranks=None, before_step=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        backward(model, step, ranks)
        before_step()
        optimizer.step()
    return whole(model.parameters())


def unsharded_torch(algorithm="AdamW", steps=range(7)):
    model = network()
    return fit(model, getattr(torch.optim, algorithm)(model.parameters(), lr=0.01), steps, ranks=(0, 1))


def save(model, optimizer, folder):
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))), checkpoint_id=folder)


def load(model, optimizer, folder, **arguments):
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    dcp.load(state, checkpoint_id=folder, **arguments)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


@scenario
def ddp(folder):
    for algorithm in ALGORITHMS:
        for views in (False, True):
            model = DistributedDataParallel(network(), gradient_as_bucket_view=views)
            optimizer = getattr(adamite, algorithm)(model.parameters(), lr=0.01)
            torch.testing.assert_close(fit(model, optimizer), unsharded_torch(algorithm))
            assert paths_taken(optimizer) == {"fused"}


@scenario
def ddp_replicas_round_alike(folder):
    model = DistributedDataParallel(network(torch.bfloat16))
    torch.manual_seed(dist.get_rank())
    replicas = [None, None]
    dist.all_gather_object(replicas, fit(model, adamite.AdamW(model.parameters(), stochastic_rounding=True)))
    assert_identical(*replicas)


@scenario
def zero_redundancy(folder):
    for algorithm in ALGORITHMS:
        model = DistributedDataParallel(network())
        optimizer = ZeroRedundancyOptimizer(model.parameters(), getattr(adamite, algorithm), lr=0.01)
        torch.testing.assert_close(fit(model, optimizer), unsharded_torch(algorithm))


@scenario
def zero_redundancy_refuses_options_over_all_gradients(folder):
    for option in ({"max_grad_norm": 1.0}, {"skip_nonfinite": True}):
        with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
            ZeroRedundancyOptimizer(network().parameters(), adamite.AdamW, **option)
        with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
            ZeroRedundancyOptimizer(network().parameters(), partial(adamite.AdamW, **option))
        with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
            setattr(ZeroRedundancyOptimizer(network().parameters(), adamite.AdamW).optim, *option, 1)


@scenario
def fsdp1_trains_and_refuses_what_needs_whole_gradients(folder):
    for original in (False, True):

        def wrapped():
            cpu = torch.device("cpu")
            return FullyShardedDataParallel(network(), device_id=cpu, use_orig_params=original)  # noqa: B023

        for option in ({"max_grad_norm": 1.0}, {"skip_nonfinite": True}):
            model = wrapped()
            with pytest.raises(RuntimeError, match="sharded by FullyShardedDataParallel"):
                fit(model, adamite.AdamW(model.parameters(), **option))
        with pytest.raises(ValueError, match="FullyShardedDataParallel"):
            adamite.step_in_backward(adamite.AdamW(wrapped().parameters()))

        for kind in (Sums, Factored):
            model = wrapped()
            with pytest.raises(RuntimeError, match="needs each tensor whole"):
                fit(model, kind(model.parameters()))

        # With the original parameters some are empty on a rank, which torch's Adafactor cannot take.
        for name in ("AdamW", "SGD") if original else ("AdamW", "SGD", "Adafactor"):
            models, kinds = (wrapped(), wrapped()), (getattr(adamite, name), getattr(torch.optim, name))
            torch.testing.assert_close(
                *[fit(m, kind(m.parameters(), lr=0.01)) for m, kind in zip(models, kinds)]
            )


@scenario
def fsdp2(folder):
    paths = {"fused": {}, "foreach": {"foreach": True}, "single-tensor": {"foreach": False}}
    for algorithm in ALGORITHMS:
        for name, arguments in paths.items():
            model = sharded()
            optimizer = getattr(adamite, algorithm)(model.parameters(), lr=0.01, **arguments)
            version = model[0].weight._version
            torch.testing.assert_close(fit(model, optimizer), unsharded_torch(algorithm))
            assert paths_taken(optimizer) == {name}
            assert model[0].weight._version >= version + 7


@scenario
def fsdp2_compiled(folder):
    model = sharded()
    optimizer = adamite.AdamW(model.parameters(), lr=0.01)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    torch.testing.assert_close(fit(model, optimizer), unsharded_torch())


@scenario
def fsdp2_clips_by_the_global_norm(folder):
    model, plain, norms = sharded(), network(), []
    optimizer = adamite.AdamW(model.parameters(), lr=0.01, max_grad_norm=0.05)
    expected = fit(
        plain,
        torch.optim.AdamW(plain.parameters(), lr=0.01),
        ranks=(0, 1),
        before_step=lambda: norms.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.05)),
    )
    torch.testing.assert_close(fit(model, optimizer), expected)
    torch.testing.assert_close(optimizer.grad_norm.float(), norms[-1])


@scenario
def fsdp2_skips_on_all_ranks_alike(folder):
    model = sharded()
    optimizer = adamite.AdamW(model.parameters(), lr=0.01, skip_nonfinite=True)

    def spoil_one_rank():
        if dist.get_rank() == 1:
            model[0].bias.grad.to_local()[0] = math.nan

    fit(model, optimizer, range(1), before_step=spoil_one_rank)
    assert optimizer.skipped_steps == 1
    torch.testing.assert_close(fit(model, optimizer), unsharded_torch())


@scenario
def a_partial_gradient_is_reduced_first(folder):
    mesh = init_device_mesh("cpu", (2,))
    replicated = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Replicate()]))
    columns = nn.Parameter(distribute_tensor(torch.ones(2, 3), mesh, [Shard(1)]))
    replicated.grad = DTensor.from_local(torch.full((4,), [1.0, -3.0][dist.get_rank()]), mesh, [Partial()])
    columns.grad = distribute_tensor(torch.ones(2, 3), mesh, [Shard(1)])
    optimizer = adamite.Adam([replicated, columns], lr=0.5, max_grad_norm=100)
    optimizer.step()
    torch.testing.assert_close(whole([replicated, columns]), [torch.full((4,), 1.5), torch.full((2, 3), 0.5)])
    assert optimizer.grad_norm.item() == pytest.approx((4 * 2**2 + 6) ** 0.5)


@scenario
def step_in_backward_refuses_ddp(folder):
    model = network()
    optimizer = adamite.AdamW(model.parameters())
    handle = adamite.step_in_backward(optimizer, model)
    wrapped = DistributedDataParallel(model)
    gc.freeze()
    with pytest.raises(ValueError, match="combined with DistributedDataParallel"):
        backward(wrapped, 0)
    handle.remove()
    with pytest.raises(ValueError, match="combined with DistributedDataParallel"):
        adamite.step_in_backward(optimizer, wrapped)
    with pytest.raises(ValueError, match=r"call step_in_backward\(optimizer, model\)"):
        adamite.step_in_backward(optimizer)
    gc.unfreeze()
    assert_identical(whole(model.parameters()), whole(network().parameters()))

    parts = nn.ModuleDict({"generator": network()})
    optimizer = adamite.AdamW(parts.parameters())
    adamite.step_in_backward(optimizer, parts)
    with pytest.raises(ValueError, match="combined with DistributedDataParallel"):
        backward(DistributedDataParallel(parts["generator"]), 0)
    assert not optimizer.state

    replicated = replicate(network())
    with pytest.raises(ValueError, match="combined with DistributedDataParallel"):
        adamite.step_in_backward(adamite.AdamW(replicated.parameters()), replicated)


@scenario
def step_in_backward_trains_a_model_that_is_not_replicated(folder):
    model = network()
    optimizer = adamite.AdamW(model.parameters(), lr=0.01)
    adamite.step_in_backward(optimizer, model)
    torch.testing.assert_close(fit(model, optimizer, ranks=(0, 1)), unsharded_torch())
    pickle.dumps(model)  # No hook is left on it.


@scenario
def step_in_backward_refuses_fsdp1_that_came_later(folder):
    model = network()
    optimizer = adamite.AdamW(model.parameters())
    adamite.step_in_backward(optimizer, model)
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    with pytest.raises(ValueError, match="FullyShardedDataParallel"):
        fit(wrapped, optimizer, range(1))
    assert not optimizer.state


@scenario
def step_in_backward_under_fsdp2(folder):
    model = sharded()
    optimizer = adamite.AdamW(model.parameters(), lr=0.01)
    adamite.step_in_backward(optimizer)
    torch.testing.assert_close(fit(model, optimizer), unsharded_torch())
    assert all(param.grad is None for param in model.parameters())

    plain = network()
    plain.load_state_dict(dict(zip(plain.state_dict(), whole(model.parameters()))))
    backward(model, 7), backward(plain, 7, ranks=(0, 1))
    norms = [nn.utils.clip_grad_norm_(each.parameters(), 100.0) for each in (model, plain)]
    torch.testing.assert_close(*whole(norms))
    optimizer.step()
    with pytest.raises(RuntimeError, match="was not clipped"):
        fit(model, optimizer, before_step=lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e-3))
    backward(model, 8)
    with pytest.raises(RuntimeError, match="second gradient before step"):
        backward(model, 9)


@scenario
def distributed_checkpoints_interchange_with_torch(folder):
    for algorithm in ALGORITHMS:
        for saver, loader in ((adamite, torch.optim), (torch.optim, adamite)):
            model, place = sharded(), folder / f"{algorithm}-{saver.__name__}"
            optimizer = getattr(saver, algorithm)(model.parameters(), lr=0.01)
            fit(model, optimizer, range(3))
            save(model, optimizer, place)
            model = sharded()
            optimizer = getattr(loader, algorithm)(model.parameters())
            load(model, optimizer, place)
            torch.testing.assert_close(fit(model, optimizer, range(3, 7)), unsharded_torch(algorithm))


PRECISIONS = [
    {"master_weights": True},
    {"stochastic_rounding": True},
    {"master_weights": True, "state_dtype": torch.bfloat16},
]


@scenario
def precision_options_resume_exactly(folder):
    for number, options in enumerate(PRECISIONS):
        model, resumed = sharded(torch.bfloat16), sharded(torch.bfloat16)
        optimizers = [adamite.AdamW(each.parameters(), amsgrad=True, **options) for each in (model, resumed)]
        fit(model, optimizers[0], range(3))
        save(model, optimizers[0], folder / f"precision-{number}")
        load(resumed, optimizers[1], folder / f"precision-{number}")
        fit(model, optimizers[0], range(3, 7)), fit(resumed, optimizers[1], range(3, 7))
        assert_identical(*[whole(optimizer.master_parameters()) for optimizer in optimizers])


def unsharded(kind, **options):
    model = network()
    return fit(model, kind(model.parameters(), **options), ranks=(0, 1))


@scenario
def a_rule_sees_the_whole_of_a_sharded_tensor(folder):
    for kind in (InPlace, Sums, Factored):
        for options in ({}, {"foreach": True, "max_grad_norm": 0.5}, {"foreach": False, "capturable": True}):
            model = sharded()
            torch.testing.assert_close(
                fit(model, kind(model.parameters(), **options)), unsharded(kind, **options)
            )
        model = sharded()
        adamite.step_in_backward(optimizer := kind(model.parameters()))
        torch.testing.assert_close(fit(model, optimizer), unsharded(kind))


@scenario
def a_rules_sums_take_one_collective_for_each_stage(folder):
    model = sharded()
    fit(model, optimizer := Sums(model.parameters()), range(1))
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathered:
        optimizer.step()
    assert gathered.call_count == 3


@scenario
def an_unfused_rule_gathers_alike_after_one_rank_has_stepped_alone(folder):
    for kind in (adamite.Muon, Factored):

        def trained(model, kind=kind, **arguments):
            return fit(model, kind([p for p in model.parameters() if p.dim() == 2]), range(2), **arguments)

        if dist.get_rank() == 0:
            trained(network(), ranks=(0, 1))
        torch.testing.assert_close(trained(sharded()), trained(network(), ranks=(0, 1)), rtol=0, atol=1e-4)


@scenario
def a_sharded_parameter_has_its_attributes_and_its_whole_first_state(folder):
    def trained(model, **arguments):
        model[0].weight.is_frozen = True
        kind = rule(
            lambda p, g, state, _: p if hasattr(p, "is_frozen") else p - 0.1 * g * state["scale"],
            lambda p, _: {"scale": torch.full_like(p, p.abs().max().item())},
        )
        return fit(model, kind(model.parameters()), range(2), **arguments)

    torch.testing.assert_close(result := trained(sharded()), trained(network(), ranks=(0, 1)))
    torch.testing.assert_close(result[0], network()[0].weight)


@scenario
def a_rule_that_only_one_rank_can_fuse_is_refused_on_all(folder):
    rank, log, model = dist.get_rank(), [], sharded()
    kind = rule(lambda p, g, *_: (rank == 0 and log.append(g), p - g)[1])
    with pytest.raises(RuntimeError, match="can be fused on some ranks only"):
        fit(model, optimizer := kind(model.parameters()))
    assert not optimizer.state and not log
    kind = rule(lambda p, g, *_: (dist.get_rank() == 0 and log.append(g), p - g)[1])
    fit(model, kind(model.parameters()), range(1))
    assert bool(log) == (rank == 0)


@scenario
def a_sharded_rule_resumes_exactly(folder):
    for kind in (InPlace, Sums, Factored):
        model, resumed = sharded(), sharded()
        optimizers = [kind(each.parameters()) for each in (model, resumed)]
        fit(model, optimizers[0], range(3))
        save(model, optimizers[0], folder / kind.__name__)
        load(resumed, optimizers[1], folder / kind.__name__)
        assert_identical(fit(model, optimizers[0], range(3, 7)), fit(resumed, optimizers[1], range(3, 7)))


@scenario
def a_sharded_rule_with_sums_compiles(folder):
    model = sharded()
    optimizer = Sums(model.parameters())
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    torch.testing.assert_close(fit(model, optimizer), unsharded(Sums))


@scenario
def random_bits_do_not_depend_on_sharding(folder):
    model, plain = sharded(torch.bfloat16), network(torch.bfloat16)
    for each in (model, plain):
        for param in each.parameters():
            param.grad = torch.ones_like(param)
        adamite.AdamW(each.parameters(), stochastic_rounding=True).step()
    assert_identical(whole(model.parameters()), whole(plain.parameters()))


@scenario
def torchs_checkpoint_loads_into_master_weights(folder):
    model, resumed = sharded(torch.bfloat16), sharded(torch.bfloat16)
    theirs, ours = (
        torch.optim.AdamW(model.parameters()),
        adamite.AdamW(resumed.parameters(), master_weights=True),
    )
    fit(model, theirs, range(3))
    save(model, theirs, folder / "plain")
    load(resumed, ours, folder / "plain", planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    assert ours.param_groups[0]["master_weights"]
    assert_identical(whole(ours.master_parameters()), [x.float() for x in whole(model.parameters())])
    moments = [whole(state["exp_avg"].float() for state in each.state.values()) for each in (ours, theirs)]
    assert_identical(*moments)


PACKED = {"state_dtype": "packed", "stochastic_rounding": True}


def fit_to_given_gradients(model, optimizer, steps):
    """Unlike those of a backward, these have the same bits on any number of ranks."""
    for step in steps:
        for index, param in enumerate(model.parameters()):
            grad = draw(param.shape, param.dtype, 10 * step + index)
            is_sharded = isinstance(param, DTensor)
            param.grad = distribute_tensor(grad, param.device_mesh, param.placements) if is_sharded else grad
        optimizer.step()
    states = adamite.torch_state_dict(optimizer)["state"].values()
    return whole([*model.parameters(), *(x[key] for x in states for key in ("exp_avg", "exp_avg_sq"))])


def unsharded_packed(steps=range(7)):
    model = network(torch.bfloat16)
    return fit_to_given_gradients(model, adamite.AdamW(model.parameters(), lr=0.01, **PACKED), steps)


@scenario
def packed_moments_do_not_depend_on_sharding_and_resume_exactly(folder):
    model, resumed = sharded(torch.bfloat16), sharded(torch.bfloat16)
    optimizer, other = (adamite.AdamW(each.parameters(), lr=0.01, **PACKED) for each in (model, resumed))
    assert_identical(fit_to_given_gradients(model, optimizer, range(3)), unsharded_packed(range(3)))
    save(model, optimizer, folder / "packed")
    load(resumed, other, folder / "packed")
    assert_identical(fit_to_given_gradients(resumed, other, range(3, 7)), unsharded_packed())


@scenario
def packed_moments_come_from_torch_and_go_back(folder):
    model, resumed = sharded(), sharded()
    theirs = torch.optim.AdamW(model.parameters(), lr=0.01)
    fit(model, theirs, range(3))
    save(model, theirs, folder / "unpacked")

    with pytest.raises(ValueError, match="its moments were not"):
        hasty = adamite.AdamW(resumed.parameters(), state_dtype="packed")
        load(resumed, hasty, folder / "unpacked", planner=dcp.DefaultLoadPlanner(allow_partial_load=True))

    ours = adamite.AdamW(resumed.parameters())
    load(resumed, ours, folder / "unpacked")
    for group in ours.param_groups:
        group["state_dtype"] = "packed"
    fit(resumed, ours, range(3, 5))
    assert all(isinstance(state["packed_moments"], DTensor) for state in ours.state.values())

    theirs = torch.optim.AdamW(resumed.parameters())
    theirs.load_state_dict(adamite.torch_state_dict(ours))
    # A weight moves by up to 0.04 in the four steps that have seen rounded moments.
    torch.testing.assert_close(fit(resumed, theirs, range(5, 7)), unsharded_torch(), rtol=0, atol=0.006)


def in_layers(dtype):
    """The inner layer is resharded after a forward, and the root's own parameters are not."""
    model, mesh = network(dtype), init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


AVERAGED = {"lr": 0.01, "master_weights": True, "ema_decay": 0.75}


@scenario
def float32_weights_go_into_shards_and_come_out(folder):
    exact, inputs = network().state_dict(), torch.ones(5, dtype=torch.bfloat16)
    model, other, plain = in_layers(torch.bfloat16), in_layers(torch.bfloat16), network(torch.bfloat16)
    optimizers = {each: adamite.AdamW(each.parameters(), **AVERAGED) for each in (model, other, plain)}
    with torch.no_grad():
        model(inputs)
    for each in (model, plain):
        adamite.load_master_state_dict(each, optimizers[each], exact)
        assert_identical(whole(adamite.master_state_dict(each, optimizers[each]).values()), [*exact.values()])
        fit_to_given_gradients(each, optimizers[each], range(3))
    for export in (adamite.master_state_dict, adamite.ema_state_dict):
        shards = export(model, optimizers[model])
        assert all(isinstance(shard, DTensor) for shard in shards.values())
        assert_identical(whole(shards.values()), whole(export(plain, optimizers[plain]).values()))
        adamite.load_master_state_dict(other, optimizers[other], shards)
        loaded = adamite.master_state_dict(other, optimizers[other])
        assert_identical(whole(loaded.values()), whole(shards.values()))
    with pytest.raises(ValueError, match="not sharded as the model's"):
        adamite.load_master_state_dict(plain, optimizers[plain], shards)


@scenario
def a_sharded_model_computes_with_its_averages_and_then_without(folder):
    model, plain, inputs = in_layers(torch.float32), network(), torch.ones(5)
    outputs = []
    for each in (model, plain):
        optimizer = adamite.AdamW(each.parameters(), **AVERAGED)
        fit_to_given_gradients(each, optimizer, range(3))
        with torch.no_grad():
            before = each(inputs)
            gc.freeze()
            with adamite.ema_weights(optimizer, each):
                outputs.append(each(inputs))
            gc.unfreeze()
            assert torch.equal(each(inputs), before) and not torch.equal(outputs[-1], before)
    assert_identical(*outputs)


@scenario
def the_block_refuses_a_sharded_model_that_it_cannot_reach(folder):
    model = in_layers(torch.float32)
    optimizer = adamite.AdamW(model.parameters(), **AVERAGED)
    before = fit(model, optimizer, range(2))
    for given in (None, model[0]):
        with pytest.raises(ValueError, match=r"ema_weights\(optimizer, model\) with the root"):
            adamite.ema_weights(optimizer, given).__enter__()
    assert_identical(whole(model.parameters()), before)


@scenario
def a_sharded_layer_that_is_frozen_is_still_averaged(folder):
    averages = []
    for model in (sharded(torch.bfloat16), network(torch.bfloat16)):
        optimizer = adamite.AdamW(model.parameters(), **AVERAGED)
        fit_to_given_gradients(model, optimizer, range(2))
        optimizer.zero_grad()
        fit_to_given_gradients(model[0], optimizer, range(2, 4))
        averages.append(whole(adamite.ema_state_dict(model, optimizer).values()))
    assert_identical(*averages)


@scenario
def exports_and_the_block_cover_every_rank_of_zero(folder):
    model, plain = network(torch.bfloat16), network(torch.bfloat16)
    zero = ZeroRedundancyOptimizer(model.parameters(), adamite.AdamW, **AVERAGED)
    optimizer, exact = adamite.AdamW(plain.parameters(), **AVERAGED), network().state_dict()
    exact["0.bias"].fill_(1 + 2**-8)  # A tie, which torch would round the other way.
    for each in ((model, zero), (plain, optimizer)):
        adamite.load_master_state_dict(*each, exact)
    assert_identical(model.state_dict(), plain.state_dict())
    fit(model, zero, range(3), ranks=(0, 1)), fit(plain, optimizer, range(3), ranks=(0, 1))
    for export in (adamite.master_state_dict, adamite.ema_state_dict):
        assert_identical(export(model, zero), export(plain, optimizer))
        with pytest.warns(UserWarning, match="ZeroRedundancyOptimizer itself"):
            export(model, zero.optim)
    with adamite.ema_weights(zero), adamite.ema_weights(optimizer):
        assert_identical(model.state_dict(), plain.state_dict())
    assert_identical(model.state_dict(), plain.state_dict())


INT16 = {"lr": 0.01, "master_weights": True, "state_dtype": "packed", "ema_decay": 0.75, **NEAREST}


def with_int16_state(steps=0, build=sharded):
    model = build(torch.bfloat16)
    optimizer = adamite.AdamW(model.parameters(), **INT16)
    if steps:
        fit_to_given_gradients(model, optimizer, range(steps))
        optimizer.zero_grad()
    return model, optimizer


def assert_resumes_exactly(model, optimizer):
    for param, trained in zip(model.parameters(), with_int16_state(3)[0].parameters()):
        param.detach().copy_(trained)
    runs = (model, optimizer), with_int16_state(3)
    assert_identical(*[fit_to_given_gradients(*run, range(3, 5)) for run in runs])
    for export in (adamite.master_state_dict, adamite.ema_state_dict):
        assert_identical(*[whole(export(*run).values()) for run in runs])


@scenario
def int16_state_is_gathered_and_broadcast(folder):
    for broadcasts in (True, False):
        # With both set, these are Accelerate's options.
        options = StateDictOptions(
            full_state_dict=True, cpu_offload=broadcasts, broadcast_from_rank0=broadcasts
        )
        saved = through_a_file(get_optimizer_state_dict(*with_int16_state(3), options=options))
        if saved:
            plain = with_int16_state(build=network)
            set_optimizer_state_dict(*plain, saved)
            assert_identical(
                plain[1].state_dict()["state"], with_int16_state(3, network)[1].state_dict()["state"]
            )
        resumed = with_int16_state()
        set_optimizer_state_dict(*resumed, saved, options=options)
        assert_resumes_exactly(*resumed)


@scenario
def a_broadcast_between_packed_and_ordinary_moments_is_refused_on_every_rank(folder):
    options = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
    saved, model = get_optimizer_state_dict(*with_int16_state(3), options=options), sharded(torch.bfloat16)
    with pytest.raises(ValueError, match="its moments were not"):
        set_optimizer_state_dict(
            model, adamite.AdamW(model.parameters()), through_a_file(saved), options=options
        )


@scenario
def a_sharded_state_dict_is_int16_and_shares_the_live_memory(folder):
    model, optimizer = with_int16_state(3)
    live, saved = dict(optimizer.state[model[0].weight]), optimizer.state_dict()
    for key in ("packed_moments", "master_remainder"):
        assert saved["state"][0][key].dtype == torch.int16
        assert saved["state"][0][key].to_local().data_ptr() == live[key].to_local().data_ptr()
    optimizer.load_state_dict(saved)
    assert all(optimizer.state[model[0].weight][key] is value for key, value in live.items())

    for duplicate in (through_a_file, copy.deepcopy):
        resumed = with_int16_state()
        resumed[1].load_state_dict(duplicate(optimizer.state_dict()))
        assert_resumes_exactly(*resumed)


@scenario
def files_of_an_earlier_release_load_into_shards(folder):
    _, optimizer = with_int16_state(3)
    saved = torch.optim.Optimizer.state_dict(optimizer)  # Plain int16 DTensors, and no note in the group.
    dcp.save({"optimizer": saved}, checkpoint_id=folder / "released")
    resumed = with_int16_state()
    adamite.init_state(resumed[1])
    dcp.load({"optimizer": resumed[1]}, checkpoint_id=folder / "released")
    assert_resumes_exactly(*resumed)

    resumed = with_int16_state()
    resumed[1].load_state_dict(torch.optim.Optimizer.state_dict(with_int16_state(3, network)[1]))
    assert_resumes_exactly(*resumed)


@scenario
def init_state_lets_a_sharded_checkpoint_resume_exactly_or_start_an_average(folder):
    def started(**options):
        model = sharded(torch.bfloat16)
        optimizer = adamite.AdamW(model.parameters(), **AVERAGED | options)
        adamite.init_state(optimizer)
        return model, optimizer

    for decay in (0.75, None):
        first, resumed = started(ema_decay=decay), started()
        save(*first, folder / "blank")
        fit(*first, range(3))
        save(*first, folder / f"ema-{decay}")
        load(*resumed, folder / f"ema-{decay}", planner=dcp.DefaultLoadPlanner(allow_partial_load=not decay))
        first[1].param_groups[0]["ema_decay"] = 0.75
        fit(*first, range(3, 5)), fit(*resumed, range(3, 5))
        assert first[1].state[first[0][0].bias]["step"] == 5
        assert_identical(*[whole(adamite.ema_state_dict(*each).values()) for each in (first, resumed)])


@scenario
def a_sharded_optimizer_is_converted(folder):
    model = sharded()
    theirs = torch.optim.AdamW(model.parameters(), lr=0.01)
    fit(model, theirs, range(3))
    torch.testing.assert_close(fit(model, adamite.from_torch(theirs), range(3, 7)), unsharded_torch())


@scenario
def ddp_clips_and_skips_on_all_ranks_alike(folder):
    model, plain, norms = DistributedDataParallel(network()), network(), []
    optimizer = adamite.AdamW(model.parameters(), lr=0.01, max_grad_norm=0.05, skip_nonfinite=True)
    model(torch.full((5,), [1.0, math.nan][dist.get_rank()])).backward()
    optimizer.step()
    assert optimizer.skipped_steps == 1
    expected = fit(
        plain,
        torch.optim.AdamW(plain.parameters(), lr=0.01),
        ranks=(0, 1),
        before_step=lambda: norms.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.05)),
    )
    torch.testing.assert_close(fit(model, optimizer), expected)
    torch.testing.assert_close(optimizer.grad_norm.float(), norms[-1])
    of_each_rank = [None, None]
    dist.all_gather_object(of_each_rank, optimizer.grad_norm)
    assert_identical(*of_each_rank)


@scenario
def pipeline_stages_clip_and_skip_by_their_own_parameters(folder):
    stage = nn.Parameter(torch.ones(4))
    stage.grad = torch.full((4,), [3.0, math.inf][dist.get_rank()])
    optimizer = adamite.AdamW([stage], max_grad_norm=1.0, skip_nonfinite=True)
    optimizer.step()
    assert optimizer.skipped_steps == dist.get_rank()
    assert dist.get_rank() or optimizer.grad_norm == 6


@scenario
def init_state_lets_checkpoints_pass_to_and_from_torch(folder):
    model = sharded()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for turn, library in enumerate((adamite, torch.optim)):
        fit(model, optimizer, range(2 * turn, 2 * turn + 2))
        save(model, optimizer, folder / f"turn-{turn}")
        model = sharded()
        optimizer = library.AdamW(model.parameters())
        if library is adamite:
            adamite.init_state(optimizer)
        load(model, optimizer, folder / f"turn-{turn}")
    torch.testing.assert_close(fit(model, optimizer, range(4, 7)), unsharded_torch())


def accumulated(model, before_each=lambda is_last: None):
    """The sum that the optimizer sees of a gradient of 1 and four that bfloat16 would lose beside it."""
    optimizer = adamite.AdamW(model.parameters(), betas=(0.0, 0.0), master_weights=True)
    for number, size in enumerate([1.0] + [2**-9] * 4):
        before_each(number == 4)
        model(torch.full((2,), size, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    (total,) = whole(state["exp_avg"] for state in optimizer.state.values())
    return total.unique().item()


def bfloat16_layer():
    return nn.Linear(2, 2, bias=False, dtype=torch.bfloat16)


@scenario
def fsdp2_accumulates_in_float32_by_its_policy_and_without_syncing(folder):
    mesh, policy = init_device_mesh("cpu", (2,)), MixedPrecisionPolicy(reduce_dtype=torch.float32)
    model, syncing = (fully_shard(bfloat16_layer(), mesh=mesh, mp_policy=policy) for _ in range(2))
    assert accumulated(model, model.set_requires_gradient_sync) == 1 + 2**-7
    assert accumulated(syncing) == 1


@scenario
def ddp_does_not_support_a_float32_gradient(folder):
    alone, replicated = bfloat16_layer(), bfloat16_layer()
    alone.weight.grad_dtype = replicated.weight.grad_dtype = torch.float32
    assert accumulated(alone) == 1 + 2**-7
    with pytest.raises(RuntimeError, match="Expected BFloat16"):
        accumulated(DistributedDataParallel(replicated))


def deep_network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3), nn.Linear(3, 1)).to(dtype)


def with_the_same_gradients(build, steps=4):
    """A sharded model and a whole one with their optimizers, after steps on the very same gradients."""
    models = fully_shard(deep_network(), mesh=init_device_mesh("cpu", (2,))), deep_network()
    optimizers = [*map(build, models)]
    for model, optimizer in zip(models, optimizers):
        getattr(optimizer, "train", list)()
        for step in range(steps):
            for index, param in enumerate(model.parameters()):
                param.grad = distribute_like(param, draw(param.shape, param.dtype, 10 * step + index))
            optimizer.step()
    return models, optimizers


@scenario
def the_further_optimizers_and_their_norms_cover_whole_tensors(folder):
    options = {"lr": 0.05, "track_norms": True, "max_grad_norm": 1e3}
    for build in (
        lambda model: adamite.AdamW(
            model.named_parameters(), caution=True, clipping_threshold=0.5, **options
        ),
        lambda model: adamite.AdEMAMix(model.parameters(), caution=True, foreach=True, **options),
        lambda model: adamite.Lion(model.parameters(), caution=True, **options),
        lambda model: adamite.AdamWScheduleFree(model.parameters(), clipping_threshold=0.5, **options),
        lambda model: adamite.Muon(adamite.muon_groups(model), ema_decay=0.5, **options),
    ):
        models, optimizers = with_the_same_gradients(build)
        torch.testing.assert_close(*[whole(model.parameters()) for model in models])
        torch.testing.assert_close(*[optimizer.grad_norm for optimizer in optimizers])
        if dist.get_rank() == 0:  # It must not wait for the other.
            torch.testing.assert_close(*map(adamite.statistics, optimizers), rtol=1e-5, atol=0)


@scenario
def norms_are_whole_in_backward_and_in_a_skipped_step(folder):
    found = []
    for in_backward in (False, True):
        optimizer = adamite.AdamW((model := sharded()).parameters(), track_norms=True)
        handle = in_backward and adamite.step_in_backward(optimizer)
        fit(model, optimizer, range(2))
        found.append(adamite.statistics(optimizer))
    assert found[0] == found[1] and len(found[0]) == 4
    handle.remove(), backward(model, 0)
    optimizer.skip_nonfinite = True
    model[2].bias.grad.to_local().fill_(math.nan)  # Only the first rank has any of it.
    optimizer.step()
    skipped = adamite.statistics(optimizer)
    assert [math.isnan(x["grad_norm"]) for x in skipped.values()] == [False, False, False, True]
    assert skipped[0]["weight_norm"] == pytest.approx(found[0][0]["weight_norm"])


@scenario
def muon_with_adamw_resumes_from_one_distributed_checkpoint(folder):
    def build():
        model = fully_shard(deep_network(torch.bfloat16), mesh=init_device_mesh("cpu", (2,)))
        groups = adamite.muon_groups(model, adamw={"lr": 0.01, "state_dtype": "packed"})
        return model, adamite.Muon(groups, lr=0.05, skip_nonfinite=True)

    fit(*(first := build()), range(3))
    save(*first, folder / "muon")
    adamite.init_state((resumed := build())[1])
    load(*resumed, folder / "muon")
    assert_identical(fit(*resumed, range(3, 6)), fit(*first, range(3, 6)))


@scenario
def evaluating_does_not_change_a_sharded_schedule_free_run(folder):
    def run(evaluates):
        model = sharded(torch.bfloat16)
        optimizer = adamite.AdamWScheduleFree(model.parameters(), lr=0.2, master_weights=True)
        optimizer.train()
        fit(model, optimizer, range(3))
        if evaluates:
            with torch.no_grad():  # FSDP2 keeps its copies after each of these passes.
                at_y = model(ones := torch.ones(5, dtype=torch.bfloat16))
                optimizer.eval()
                assert model(ones) != at_y
            optimizer.train()
        return fit(model, optimizer, range(3, 6))

    assert_identical(run(True), run(False))


@scenario
def the_rest_of_torch_optim_is_sharded_and_resumes_from_distributed_checkpoints(folder):
    for number, case in enumerate(CASES.values()):
        expected = fit(plain := network(), case.ours(plain.parameters()), range(6), ranks=(0, 1))
        # These namesakes cannot step DTensors.
        first, second = case.ours if case.name == "Rprop" or case.is_factored else case.theirs, case.ours
        fit(model := sharded(), optimizer := first(model.parameters()), range(2))
        for turn, build in enumerate((second, first), 1):
            save(model, optimizer, checkpoint := folder / f"namesake-{number}-{turn}")
            load(model := sharded(), optimizer := build(model.parameters()), checkpoint)
            actual = fit(model, optimizer, range(2 * turn, 2 * turn + 2))
        torch.testing.assert_close(actual, expected, msg=lambda text, case=case: f"{case}: {text}")


@scenario
def the_rest_of_torch_optim_steps_bfloat16_shards_in_backward(folder):
    for case in CASES.values():
        ordinary, model = in_layers(torch.bfloat16), in_layers(torch.bfloat16)
        adamite.step_in_backward(optimizer := case.ours(model.parameters()))
        assert_identical(
            fit(model, optimizer, range(3)), fit(ordinary, case.ours(ordinary.parameters()), range(3))
        )


if __name__ == "__main__":
    run_as_a_rank(SCENARIOS)
