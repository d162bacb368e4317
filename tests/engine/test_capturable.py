"""`capturable=True`: nothing is read back, so a graph can replay the step."""

import math

import pytest
import torch
from helpers import assert_agree, assert_identical, give_gradients, parameters, params_of, reference, train
from torch.utils._python_dispatch import TorchDispatchMode

import adamite


class NoReadBack(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_grad_norm": 1.0},
        {"skip_nonfinite": True},
        {"master_weights": True, "state_dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_no_scalar_is_read_back(algorithm, foreach, options):
    params = parameters(dtype=torch.bfloat16)
    settings = {
        "lr": torch.tensor(0.01),
        "betas": (torch.tensor(0.9), torch.tensor(0.99)),
        "weight_decay": 0.1,
    }
    optimizer = getattr(adamite, algorithm)(params, capturable=True, foreach=foreach, **settings, **options)
    give_gradients(params, 0)
    with NoReadBack():
        optimizer.step(), optimizer.step()
    assert optimizer.state[params[0]]["step"] == 2


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_peak_rate_is_raised_in_place_without_being_read(device):
    lr, params = torch.tensor(0.25), parameters(device=device)
    optimizer = adamite.AdamW(params, lr, capturable=True, corrected_weight_decay=True)
    lr = optimizer.param_groups[0]["lr"] = lr.to(device)
    peak = train(optimizer, 1).param_groups[0]["max_lr_snapshot"]
    with NoReadBack():
        for rate in (0.5, 0.125):
            lr.fill_(rate), optimizer.step()
    assert optimizer.param_groups[0]["max_lr_snapshot"] is peak and peak.device == lr.device
    assert peak.is_meta or peak == 0.5


@pytest.mark.parametrize("lr", [0.0, torch.tensor(0.0)])
def test_a_rate_of_zero_changes_no_weight(path, algorithm, lr):
    params = path.params()
    train(train(path.optimizer(algorithm, params, lr=lr), 1, scale=0.0), 7)
    assert_identical(params, parameters())


def test_radam_rectifies_at_the_right_step(path):
    params = path.params()
    ours = path.optimizer("RAdam", params, lr=0.1, betas=(0.9, 0.9999))
    theirs = reference("RAdam", params, lr=0.1, betas=(0.9, 0.9999))
    for step in range(8):
        assert_agree(train(ours, 1, step), train(theirs, 1, step))


CUDA_PATHS = pytest.mark.parametrize(
    "arguments", [{}, {"fused": True}, {"foreach": True}, {"foreach": False}], ids=str
)


@pytest.mark.cuda
@CUDA_PATHS
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "skip_nonfinite": True}], ids=str)
def test_a_cuda_graph_replays_the_step(algorithm, arguments, options):
    lr, params = torch.tensor(0.01, device="cuda"), parameters(device="cuda")
    captured = getattr(adamite, algorithm)(params, lr=lr, capturable=True, **arguments, **options)
    eager = getattr(adamite, algorithm)(parameters(), lr=0.01, foreach=False, **options)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(captured, 2)
    torch.cuda.current_stream().wait_stream(side)
    train(eager, 2)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured.step()
    for step in range(2, 9):
        lr.fill_(0.01 * step)
        eager.param_groups[0]["lr"] = 0.01 * step
        train(eager, 1, step, scale=math.nan if options and step == 4 else 1.0)
        for param, twin in zip(params, params_of(eager)):
            param.grad.copy_(twin.grad)
        graph.replay()
    assert_agree(captured, eager)
    assert captured.skipped_steps.item() == eager.skipped_steps.item()


@pytest.mark.cuda
@CUDA_PATHS
def test_a_step_does_not_wait_for_the_device(algorithm, arguments):
    optimizer = train(
        getattr(adamite, algorithm)(parameters(device="cuda"), max_grad_norm=1.0, **arguments), 2
    )
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [state["step"].item() for state in optimizer.state.values()] == [3] * 3
