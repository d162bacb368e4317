"""A run that leaves the range of packed moments is told so."""

import warnings
from unittest.mock import Mock

import pytest
import torch
from helpers import ROWS, give_gradients, parameters, params_of, row_gradient, train
from internals import devices

import adamite

PACKED = {"state_dtype": "packed"}
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning:adamite")


def fit_exponential(scale, steps=200, wrap=lambda optimizer: optimizer.step, **options):
    """The mean of the targets is 1, and their median 0.69."""
    calm, mean = torch.zeros(9, requires_grad=True), torch.zeros((), requires_grad=True)
    optimizer = adamite.Adam([("calm", calm), ("mean", mean)], lr=0.01, **PACKED, **options)
    step = wrap(optimizer)
    for target in torch.empty(steps).exponential_():
        optimizer.zero_grad()
        (scale * (mean - target).square() / 2 + calm.sum()).backward()
        step()


def in_backward(optimizer):
    adamite.step_in_backward(optimizer)
    return optimizer.step


@pytest.mark.parametrize(
    "arguments", [{}, {"foreach": True}, {"capturable": True}, {"wrap": in_backward}], ids=lambda x: str([*x])
)
def test_large_gradients_are_reported_once_with_the_parameter_and_the_way_out(arguments):
    with pytest.warns(
        RuntimeWarning, match=r"'mean' of group 0: .*exceed.*state_dtype=torch\.bfloat16"
    ) as caught:
        fit_exponential(1e6, **arguments)
    assert len(caught) == 1


def test_also_from_a_compiled_step():
    torch.compiler.reset()
    with pytest.warns(RuntimeWarning, match="parameter 1: .*exceed"):
        fit_exponential(1e6, wrap=lambda x: torch.compile(x.step, backend="aot_eager"))


def test_also_for_sparse_rows():
    (table,) = parameters([(ROWS, 4)])
    optimizer, table.grad = adamite.Adam([table], sparse="lazy", **PACKED), row_gradient(table, [3, 3]) * 1e6
    with pytest.warns(RuntimeWarning, match="exceed"):
        for _ in range(20):
            optimizer.step()


def test_small_gradients_are_reported_where_eps_does_not_hide_them():
    with pytest.warns(RuntimeWarning, match=r"'mean' of group 0: .*below 3e-15"):
        fit_exponential(1e-17, eps=1e-20)


@pytest.mark.parametrize(
    ("scale", "options"),
    [(1e3, {}), (1e6, {"max_grad_norm": 1.0}), (1e-17, {}), (1e-9, {"eps": 1e-20}), (0.0, {"eps": 1e-20})],
    ids=str,
)
def test_a_run_that_the_format_holds_is_left_in_peace(scale, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit_exponential(scale, **options)
    assert not caught


def test_so_is_one_with_a_spike():
    optimizer = train(adamite.Adam(parameters(), **PACKED), 1, scale=1e9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(optimizer, 100)
    assert not caught


def test_the_host_reads_only_what_has_arrived(monkeypatch):
    stream, late_read = Mock(), devices.AsyncHostCopy
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    monkeypatch.setattr(devices, "AsyncHostCopy", lambda *tensors, has_stream: late_read(*tensors))
    stream.record_event().query.return_value = False
    optimizer = train(adamite.Adam(parameters(), **PACKED), 100, scale=1e6)
    stream.record_event().query.return_value = True
    with pytest.warns(RuntimeWarning, match=r"parameter 0 of group 0 \(and 2 more\)"):
        train(optimizer, 1)


@pytest.mark.cuda
def test_a_look_does_not_wait_for_the_device():
    from gpus import Cuda

    # CUDA loads each of torch's kernels on its first use, and may wait for the device to do so.
    train(adamite.Adam(parameters(device="cuda"), **PACKED), 30)
    optimizer = train(adamite.Adam(parameters(device="cuda"), **PACKED), 2, scale=1e6)
    with Cuda().busy():
        for _ in range(30):
            optimizer.step()
    torch.cuda.synchronize()
    with pytest.warns(RuntimeWarning, match="exceed"):
        optimizer.step()


@pytest.mark.parametrize("betas", [(0.99, 0.999), (0.9, 0.99999), (0.99, 0.99999), (0.9, 0.5)])
def test_poor_betas_are_reported_at_once_however_they_arrive(betas):
    message = r"group 0: state_dtype='packed' is poor at betas.*state_dtype=torch\.bfloat16"
    with pytest.warns(RuntimeWarning, match=message):
        adamite.Adam(parameters(), betas=betas, **PACKED)
    optimizer = train(adamite.Adam(parameters(), **PACKED), 1)
    optimizer.param_groups[0]["betas"] = betas
    give_gradients(params_of(optimizer), 1)
    with pytest.warns(RuntimeWarning, match=message) as caught:
        optimizer.step(), optimizer.step()
    assert len(caught) == 1


@pytest.mark.parametrize("betas", [(0.0, 0.99), (0.95, 0.95), (0.9, torch.tensor(0.9999))], ids=str)
def test_usual_betas_are_not(betas):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(adamite.Adam(parameters(), betas=betas, **PACKED), 1)
    assert not caught
