"""What a steady GPU step costs: its launches, and the torch ops around them."""

from collections import Counter
from unittest.mock import Mock

import pytest
import torch
from helpers import ROWS, give_gradients, parameters, params_of, row_gradient, train
from internals import uploads
from torch.utils._python_dispatch import TorchDispatchMode

import adamite
from adamite.maths.coefficients import Algorithm, StepSize

# The pinned buffer, and its copy to the device.
UPLOAD = ["aten::empty", "aten::to"]
NORM_TENSOR = ["aten::empty"]


@pytest.fixture
def cost(gpu, monkeypatch):
    """The programs that a step launches, and the torch ops that it calls."""
    from internals import Launcher

    def measure(optimizer):
        launches = []
        with monkeypatch.context() as patch:
            # The variants have had their trial by now, and only what the host does is counted.
            adamite.explain(optimizer)
            patch.setattr(Launcher, "launch", lambda variant, *_: launches.append(variant.function.__name__))
            train(optimizer, 2)
            launches.clear()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                optimizer.step()
        ops = [event for event in profile.events() if event.name.startswith("aten::")]
        return launches, [op.name for op in ops if op.cpu_parent not in ops]

    return measure


def groups_of(params, count):
    return [{"params": params[index::count], "lr": 0.01 / (1 + index)} for index in range(count)]


@pytest.mark.parametrize("groups", [1, 12, 148])
@pytest.mark.parametrize(
    ("options", "launches", "ops"),
    [
        ({}, ["update"], UPLOAD),
        ({"fused": True}, ["clocks", "update"], UPLOAD),
        ({"max_grad_norm": 1.0}, ["norm", "update"], NORM_TENSOR + UPLOAD),
        ({"max_grad_norm": 1.0, "capturable": True}, ["norm", "clocks", "update"], NORM_TENSOR + UPLOAD),
        ({"skip_nonfinite": True, "capturable": True}, ["norm", "clocks", "update"], NORM_TENSOR + UPLOAD),
    ],
    ids=["default", "fused", "clipped", "capturable-clipped", "capturable-skipping"],
)
def test_groups_and_tensors_cost_no_launch_and_no_op(gpu, cost, algorithm, groups, options, launches, ops):
    params = parameters([(3,)] * 150, device=gpu.device)
    assert cost(getattr(adamite, algorithm)(groups_of(params, groups), **options)) == (launches, ops)


def test_tensor_hyperparameters_and_grad_scaler_cost_no_op(gpu, cost):
    lr, beta1, beta2, scale, found_inf = (
        torch.tensor(x, device=gpu.device) for x in (0.1, 0.8, 0.9, 8.0, 0.0)
    )
    optimizer = adamite.NAdam(parameters(device=gpu.device), lr=lr, betas=(beta1, beta2), fused=True)
    optimizer.grad_scale, optimizer.found_inf = scale, found_inf
    assert cost(optimizer) == (["clocks", "update"], UPLOAD)


def test_an_update_for_each_format_and_a_norm_for_each_gradient_dtype(gpu, cost):
    wide, narrow = parameters(device=gpu.device), parameters(dtype=torch.bfloat16, device=gpu.device)
    groups = [{"params": [wide[0], narrow[0]]}, {"params": [narrow[1], wide[1]]}]
    groups.append({"params": [wide[2], narrow[2]], "stochastic_rounding": False})
    launches, ops = cost(adamite.AdamW(groups, max_grad_norm=1.0, fused=True))
    assert launches == ["norm"] * 2 + ["clocks"] + ["update"] * 3
    assert ops == NORM_TENSOR + UPLOAD


def test_uneven_step_counts_cost_nothing(gpu, cost):
    optimizer = adamite.NAdam(parameters(device=gpu.device))
    give_gradients(params_of(optimizer)[::2], 0)
    optimizer.step()
    assert cost(optimizer) == (["update"], UPLOAD)


@pytest.fixture
def launched(gpu, monkeypatch):
    """The programs that a steady step launches, and the number of its uploads."""
    from internals import Launcher

    def measure(optimizer):
        adamite.explain(optimizer)  # This tries the variants, which needs real launches.
        launches, upload = [], Mock(wraps=uploads.upload)
        with monkeypatch.context() as patch:
            patch.setattr(Launcher, "launch", lambda variant, *_: launches.append(variant.function.__name__))
            train(optimizer, 2)
            launches.clear()
            patch.setattr(uploads, "upload", upload)
            optimizer.step()
        return launches, upload.call_count

    return measure


@pytest.mark.parametrize(("foreach", "count"), [(None, 1), (True, 2)])
def test_clipping_across_paths_takes_a_second_upload(gpu, launched, foreach, count):
    first, second = parameters([(9,), (3,)], device=gpu.device)
    groups = [{"params": [first]}, {"params": [second], "foreach": foreach}]
    assert launched(adamite.AdamW(groups, max_grad_norm=1.0)) == (["norm", "update"], count)


def test_an_algorithm_of_your_own_gets_the_clock_program(gpu, launched):
    algorithm = Algorithm("Own", lambda clock, h: StepSize(h.lr / clock.step, 1.0, h.eps))
    optimizer = type("Own", (adamite.AdamW,), {"_algorithm": algorithm})(
        parameters([(9,)], device=gpu.device), capturable=True
    )
    assert launched(optimizer)[0] == ["clocks", "update"]


class OpCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops[str(func)] += func.namespace == "aten"
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "build",
    [adamite.SparseAdam, lambda params: adamite.AdamW(params, sparse="lazy")],
    ids=["SparseAdam", "lazy"],
)
def test_sparse_rows_take_no_more_ops_than_torchs(device, build):
    """Under a dispatch mode the CPU takes the tensor ops that a GPU does."""

    def ops(build):
        (param,) = parameters([(ROWS, 4)], device=device)
        optimizer, param.grad = build([param]), row_gradient(param, [1, 5, 1, 7])
        optimizer.step()
        with OpCounter() as counter:
            optimizer.step()
        return counter.ops

    ours = ops(build)
    assert ours.total() <= ops(torch.optim.SparseAdam).total(), ours
    # torch 2.11 warns about invariant checks whenever a sparse tensor is built, whatever the arguments.
    assert not [name for name in ours if "sparse_coo_tensor" in name]
