import gc
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when it is imported. `path` and `stand_in` put the mock GPU in the interpreter's place.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from gpus import Cuda, StandIn, speed_up_interpreter
from helpers import PATHS, USES_MOCK_GPU
from internals import Rule, devices, torch_fused
from mock_gpu.in_process import Compiled
from oracle import orthogonalized

if USES_MOCK_GPU:
    speed_up_interpreter()
if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    torch.set_num_threads(1)
    # Otherwise the idle threads of a test's own processes would spin on the other worker's core.
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

NEED_LIBRARIES = "integrations", "test_oracles.py", "test_manual_examples.py", "test_typing.py"


def pytest_ignore_collect(collection_path, config):
    """`pytest -m cuda` must run without the libraries that those tests import."""
    return (config.option.markexpr == "cuda" and collection_path.name in NEED_LIBRARIES) or None


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Keep a file's tests on one worker, so that its kernels and ranks are started once.

    A machine with a GPU has more cores than there are files, so there the tests are dealt out singly.
    """
    from xdist.scheduler import LoadFileScheduling

    # xdist would leave the files with the fewest tests to the end, and some of those take the longest.
    config.option.loadscopereorder = False
    return None if config.option.markexpr == "cuda" else LoadFileScheduling(config, log)


def pytest_collection_finish():
    """The libraries and the tests are millions of objects, which each garbage collection would go through."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report what is never collected as leaked.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_runtest_logreport(report):
    """After a fault in a kernel every CUDA call fails. A worker that exits is replaced by a sound one."""
    if report.when == "teardown" and "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(f"{report.nodeid} left the device unusable: {error}", file=sys.stderr, flush=True)
            os._exit(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def unexamined():
    """A class remembers which kernel each kind of parameter gets, and tests change what the machine has."""
    for rule in list(Rule.by_token.values()):
        rule.examinations.clear()


@pytest.fixture(scope="session")
def compiled_programs(tmp_path_factory):
    """For the mock GPU. Compiling a variant takes about as long as interpreting 40 launches of it."""
    return Compiled(tmp_path_factory.mktemp("mock_gpu"))


@pytest.fixture(params=[pytest.param(p, id=p.name, marks=[pytest.mark.cuda] * p.is_cuda) for p in PATHS])
def path(request, monkeypatch):
    """Each way in which a dense parameter can be updated."""
    if request.param.name == "torch-fused":
        monkeypatch.setattr(torch_fused, "serves", lambda device: True)
    if request.param.is_mocked:
        request.getfixturevalue("compiled_programs").swap_in(monkeypatch)
    return request.param


@pytest.fixture
def stand_in(request, monkeypatch):
    if not USES_MOCK_GPU:
        pytest.skip("needs the mock GPU, which is used where there is Triton and no GPU")
    request.getfixturevalue("compiled_programs").swap_in(monkeypatch)
    return StandIn(monkeypatch)


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request):
    """A GPU, and the CPU in the part of one. So a test of the GPU step also runs where there is none."""
    return Cuda() if request.param == "cuda" else request.getfixturevalue("stand_in")


@pytest.fixture
def exact_muon(monkeypatch):
    """Take bfloat16's noise out of the stacked Muon and of torch's, so that they can be compared closely."""

    def iterate(matrix, coefficients, steps, eps):
        return orthogonalized(matrix, [coefficients] * steps, eps).to(matrix.dtype)

    monkeypatch.setattr(devices, "multiplies_bfloat16", lambda device: False)
    monkeypatch.setattr("torch.optim._muon._zeropower_via_newtonschulz", iterate)


@pytest.fixture(params=["Adam", "AdamW", "NAdam", "RAdam"])
def algorithm(request):
    return request.param


@pytest.fixture
def fresh_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
