"""The GPU step in real loops: graphs, streams, GradScaler, the compiler and one distributed rank."""

import math
import pickle
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from helpers import (
    assert_agree,
    assert_same_bits,
    draw,
    give_gradients,
    parameters,
    params_of,
    paths_taken,
    reference,
    train,
)
from internals import uploads
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import adamite

SAFEGUARDS = {"max_grad_norm": 0.5, "skip_nonfinite": True}
pytestmark = pytest.mark.filterwarnings("error:Adamite is using")


def network(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1, bias=False)).to(device)


def inputs(step, device):
    return draw((4, 5), torch.float32, step).to(device)


def fit(model, optimizer, device, steps=3, clip=False):
    for step in range(steps):
        optimizer.zero_grad()
        model(inputs(step, device)).square().mean().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), SAFEGUARDS["max_grad_norm"])
        optimizer.step()
    return [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        ({}, "triton"),
        ({"fused": True}, "triton"),
        ({"foreach": True}, "foreach"),
        ({"foreach": False}, "single-tensor"),
        ({"fused": False}, "single-tensor"),
    ],
    ids=str,
)
def test_the_path_and_the_counters_follow_torchs_arguments(gpu, algorithm, arguments, path):
    optimizer = getattr(adamite, algorithm)(parameters([(9,)], device=gpu.device), **arguments)
    assert paths_taken(optimizer) == paths_taken(train(optimizer, 1)) == {path}
    (state,) = optimizer.state.values()
    assert state["step"].device.type == (gpu.device if arguments.get("fused") else "cpu")


@pytest.mark.parametrize("options", [{}, SAFEGUARDS | {"ema_decay": 0.5}], ids=["plain", "with options"])
@pytest.mark.parametrize("algorithm", ["AdamW", "NAdam"])
def test_a_graph_replays_a_whole_training_step(gpu, algorithm, options):
    def prepared():
        model, x, lr = network(gpu.device), inputs(0, gpu.device), torch.tensor(0.01, device=gpu.device)
        optimizer = getattr(adamite, algorithm)(model.parameters(), lr=lr, capturable=True, **options)

        def iteration():
            optimizer.zero_grad(set_to_none=False)
            model(x).square().mean().backward()
            yield
            optimizer.step()

        with gpu.side_stream():
            list(iteration())
        return optimizer, iteration, x, lr

    def run(optimizer, step, x, lr):
        for number in range(1, 5):
            x.copy_(inputs(number, gpu.device) * (math.nan if options and number == 2 else 1))
            lr.fill_(0.01 * number)
            step()
        return optimizer

    eager, eager_iteration, *tensors = prepared()
    run(eager, lambda: list(eager_iteration()), *tensors)
    captured, iteration, *tensors = prepared()
    assert_agree(run(captured, gpu.capture(iteration), *tensors), eager)
    assert captured.skipped_steps.item() == (1 if options else 0)
    torch.testing.assert_close(captured.grad_norm, eager.grad_norm)


def one_step(optimizer):
    def iteration():
        yield
        optimizer.step()

    return iteration


def test_a_capture_allocates_no_pinned_memory_and_later_steps_leave_its_tables_alone(gpu, monkeypatch):
    """torch 2.10 cannot allocate any during a capture."""
    ours = train(adamite.AdamW(parameters([(9,)], device=gpu.device), lr=0.1, capturable=True), 1)
    with monkeypatch.context() as patch:
        patch.setattr(uploads, "_pinned", None)
        replay = gpu.capture(one_step(ours))
    train(adamite.AdamW(parameters(device=gpu.device), lr=0.5, capturable=True), 2)
    replay()

    theirs = train(reference("AdamW", parameters([(9,)]), lr=0.1), 1)
    theirs.step()
    assert_agree(ours, theirs)


def test_a_replay_uploads_once_and_outlives_the_cache(gpu, monkeypatch):
    ours = train(adamite.AdamW(parameters([(9,)], device=gpu.device), lr=0.1, capturable=True), 1)
    upload = Mock(wraps=uploads.upload)
    monkeypatch.setattr(uploads, "upload", upload)
    replay = gpu.capture(one_step(ours))
    assert upload.call_count == 1

    ours._runtime_state.planner.clear()
    # These would take the place of any table that had been freed.
    train(adamite.AdamW(parameters([(5,)], device=gpu.device), capturable=True), 1)
    replay()
    theirs = train(reference("AdamW", parameters([(9,)]), lr=0.1), 1)
    theirs.step()
    assert_agree(ours, theirs)


def test_capturing_without_capturable_is_refused(gpu):
    optimizer = train(adamite.AdamW(parameters([(9,)], device=gpu.device)), 1)
    with pytest.raises(RuntimeError, match="capturable"):
        gpu.capture(one_step(optimizer))


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.5}, SAFEGUARDS], ids=str)
def test_the_host_can_run_far_ahead_on_a_side_stream(gpu, options):
    """Each step has gradients at other addresses and another rate, so a reused table would show."""
    steps = 300 if gpu.device == "cuda" else 6
    grads = [draw((100,), torch.float32, step).to(gpu.device) for step in range(steps)]

    def run(surroundings):
        (param,) = parameters([(100,)], device=gpu.device)
        optimizer, norms = train(adamite.NAdam([param], **options), 1), []
        with gpu.side_stream(), surroundings():
            for step, param.grad in enumerate(grads):
                optimizer.param_groups[0]["lr"] = 0.01 / (1 + step % 7)
                optimizer.step()
                norms.append(optimizer.grad_norm)
        return optimizer, norms

    (ahead, norms), (in_time, expected_norms) = run(gpu.busy), run(torch.no_grad)
    assert_same_bits(ahead, in_time)
    assert norms == expected_norms


@pytest.mark.parametrize("options", [{}, SAFEGUARDS], ids=["plain", "safeguarded"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_a_rate_on_the_device_is_not_waited_for(gpu, dtype, options):
    lr = torch.tensor(2**-7, dtype=dtype, device=gpu.device)
    ours = train(adamite.AdamW(parameters([(9,)], device=gpu.device), lr=lr, **options), 1)
    theirs = train(adamite.AdamW(parameters([(9,)]), lr=2**-7, foreach=False, **options), 1)
    with gpu.busy():
        ours.step()
    theirs.step()
    assert_agree(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 0.5}], ids=str)
def test_grad_scaler_does_not_wait_with_fused_true(gpu, options):
    ours = train(adamite.RAdam(parameters([(9,)], device=gpu.device), fused=True, **options), 1)
    theirs = train(adamite.RAdam(parameters([(9,)]), foreach=False, **options), 2)
    scaler = torch.amp.GradScaler(gpu.device, init_scale=1024.0)
    scaler.scale(torch.ones((), device=gpu.device))
    given = []
    ours.register_step_pre_hook(lambda *_: given.append((ours.grad_scale, ours.found_inf, ours.grad_norm)))
    for scale in (math.inf, 512.0):
        give_gradients(params_of(ours), 1, scale)
        with gpu.busy():
            scaler.step(ours)
        scaler.update()
    assert [found_inf.item() for _, found_inf, _ in given] == [1, 0]
    assert_agree(ours, theirs)


@pytest.mark.parametrize("options", [{}, SAFEGUARDS], ids=["plain", "safeguarded"])
def test_the_compiler_sees_one_operator_however_many_parameters_there_are(gpu, options):
    def nodes(count):
        torch.compiler.reset()
        params, counter = (
            parameters([(3,)] * count, device=gpu.device),
            CompileCounterWithBackend("aot_eager"),
        )
        ours = adamite.NAdam(params, **options)
        theirs = train(adamite.NAdam(parameters([(3,)] * count), foreach=False, **options), 2)
        step = torch.compile(ours.step, fullgraph=True, backend=counter)
        for number in range(2):
            give_gradients(params, number)
            step()
        assert_agree(ours, theirs)
        (graph,) = counter.graphs
        return [str(node.target) for node in graph.graph.nodes if node.op.startswith("call")]

    few = nodes(2)
    assert few == nodes(9)
    assert few.count("adamite.step") == 1


@pytest.fixture
def one_rank(gpu):
    dist.init_process_group(gpu.collectives, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("options", [{}, SAFEGUARDS], ids=["plain", "safeguarded"])
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_on_one_rank(gpu, one_rank, wrapper, options):
    model, plain = network(gpu.device), network(gpu.device)
    if wrapper == "DDP":  # Its views of one bucket are misaligned.
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        model = fully_shard(model, mesh=init_device_mesh(gpu.device, (1,)))
    ours = adamite.AdamW(model.parameters(), lr=0.01, **options)
    expected = fit(plain, torch.optim.AdamW(plain.parameters(), lr=0.01), gpu.device, clip=bool(options))
    torch.testing.assert_close(fit(model, ours, gpu.device), expected)
    assert paths_taken(ours) == {"triton"}


@pytest.mark.parametrize("options", [{}, {"fused": True}, SAFEGUARDS], ids=str)
def test_checkpoints_move_both_ways_and_a_pickle_resumes(gpu, options):
    ours = train(adamite.AdamW(parameters([(9,)], device=gpu.device), **options), 2)
    theirs = torch.optim.AdamW([nn.Parameter(p.detach().clone()) for p in params_of(ours)])
    unpickled = pickle.loads(pickle.dumps(ours))
    theirs.load_state_dict(pickle.loads(pickle.dumps(ours.state_dict())))
    # Gradients this small are not clipped.
    assert_agree(train(ours, 1, 2, scale=0.01), train(theirs, 1, 2, scale=0.01))
    assert_same_bits(train(unpickled, 1, 2, scale=0.01), ours)

    ours.load_state_dict(pickle.loads(pickle.dumps(theirs.state_dict())))
    assert_agree(train(ours, 1, 3, scale=0.01), train(theirs, 1, 3, scale=0.01))
