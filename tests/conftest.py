import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from helpers import PATHS

from adamite.kernels import torch_fused

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path, config):
    """`pytest -m cuda` must run without the libraries that the integration tests import."""
    return (config.option.markexpr == "cuda" and collection_path.name == "integrations") or None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Keep a file's tests on one worker, so that its kernels and ranks are started once."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[pytest.param(p, id=p.name, marks=[pytest.mark.cuda] * p.is_cuda) for p in PATHS])
def path(request, monkeypatch):
    """Each way in which a dense parameter can be updated."""
    if request.param.name == "torch-fused":
        monkeypatch.setattr(torch_fused, "serves", lambda device: True)
    return request.param


@pytest.fixture(params=["Adam", "AdamW", "NAdam", "RAdam"])
def algorithm(request):
    return request.param


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
