"""Paths, parameters and gradients that the tests share."""

import copy
import io
import os
import subprocess
import sys
import textwrap
from collections import OrderedDict
from importlib.util import find_spec
from pathlib import Path as FilePath
from typing import NamedTuple

import torch
from internals import TENSOR_OPS, offload, packing
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import adamite

ROOT = FilePath(__file__).parents[2]
RECORDINGS = ROOT / "tests" / "recordings"
SHAPES = [(5, 7), (33,), (2, 3, 4)]
ROWS = 12
NEAREST = {"stochastic_rounding": False}
LIBRARIES = torch.optim, adamite
FLOAT_DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
# The `test` extra installs Triton on Linux, the only system that it exists for. `.ci/arm` leaves it out.
HAS_TRITON = sys.platform == "linux" and find_spec("triton") is not None
USES_MOCK_GPU = HAS_TRITON and not torch.cuda.is_available()


class Path(NamedTuple):
    name: str
    arguments: dict
    device: str = "cpu"

    @property
    def is_cuda(self):
        return self.device == "cuda"

    @property
    def is_mocked(self):
        return self.name.startswith("triton")

    def params(self, shapes=SHAPES, dtype=torch.float32):
        return parameters(shapes, dtype, self.device)

    def optimizer(self, algorithm, params, **settings):
        return getattr(adamite, algorithm)(params, **self.arguments | settings)


FUSED = Path("fused", {})
PATHS = [
    FUSED,
    Path("foreach", {"foreach": True}),
    Path("single", {"foreach": False}),
    Path("fused-capturable", {"capturable": True}),
    Path("foreach-capturable", {"foreach": True, "capturable": True}),
    Path("single-capturable", {"foreach": False, "capturable": True}),
    Path("torch-fused", {"fused": True}),
    Path("cuda-triton", {}, "cuda"),
    Path("cuda-triton-fused", {"fused": True}, "cuda"),
    Path("cuda-triton-capturable", {"capturable": True}, "cuda"),
    Path("cuda-foreach", {"foreach": True}, "cuda"),
    Path("cuda-foreach-capturable", {"foreach": True, "capturable": True}, "cuda"),
    Path("cuda-single", {"foreach": False}, "cuda"),
]
if USES_MOCK_GPU:
    PATHS += [
        Path("triton", {"backend": "triton"}),
        Path("triton-fused", {"backend": "triton", "fused": True}),
    ]


def draw(shape, dtype, seed):
    """Values that depend only on the seed, and are the same in each dtype as far as it can hold them."""
    generator = torch.Generator().manual_seed(seed)
    base = torch.complex64 if dtype.is_complex else torch.float32
    return torch.randn(shape, generator=generator, dtype=base).to(dtype)


def parameters(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    return [torch.nn.Parameter(draw(shape, dtype, seed).to(device)) for seed, shape in enumerate(shapes)]


def tied_model(dtype=torch.float32, seed=0):
    """It has tied weights, a frozen layer and buffers."""
    torch.manual_seed(seed)
    layers = OrderedDict(
        embedding=nn.Embedding(6, 4),
        frozen=nn.Linear(4, 4).requires_grad_(False),
        norm=nn.BatchNorm1d(4),
        head=nn.Linear(4, 6),
    )
    layers["head"].weight = layers["embedding"].weight
    return nn.Sequential(layers).to(dtype)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def give_gradients(params, step, scale=1.0):
    for index, param in enumerate(params):
        param.grad = (draw(param.shape, param.dtype, 1000 * (step + 1) + index) * scale).to(param.device)


def has_gradient(param):
    """The stand-in that `step_in_backward` leaves does not count."""
    return type(param.grad) is torch.Tensor


def in_train_mode(optimizer):
    if isinstance(optimizer, adamite.AdamWScheduleFree):
        optimizer.train()
    return optimizer


def train(optimizer, steps, first=0, scale=1.0):
    for step in range(first, first + steps):
        give_gradients(params_of(optimizer), step, scale)
        optimizer.step()
    return optimizer


def row_gradient(param, rows, seed=0):
    values = draw((len(rows), *param.shape[1:]), param.dtype, 100 + seed)
    indices = torch.tensor([rows], dtype=torch.int64)
    return torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False).to(param.device)


def train_rows(optimizer, steps, first=0):
    for step in range(first, first + steps):
        for param in params_of(optimizer):
            param.grad = row_gradient(param, [step % ROWS, 3, 7, 3, (5 * step) % ROWS], step)
        optimizer.step()
    return optimizer


def reference(algorithm, params, **settings):
    """torch's single-tensor optimizer on CPU copies of `params`."""
    copies = [torch.nn.Parameter(param.detach().cpu().contiguous().clone()) for param in params]
    return getattr(torch.optim, algorithm)(copies, foreach=False, **settings)


def snapshot(optimizer):
    """Everything that a step or a load can change."""
    saved = copy.deepcopy(optimizer.state_dict())
    return {"params": [param.detach().clone() for param in params_of(optimizer)], **saved}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_unchanged(optimizer, before):
    now = snapshot(optimizer)
    assert repr(now["param_groups"]) == repr(before["param_groups"])
    assert_identical([now["params"], now["state"]], [before["params"], before["state"]])


def _values(optimizer):
    params = params_of(optimizer)
    states = [dict(optimizer.state.get(param, {})) for param in params]
    offload.wait_for(value for state in states for value in state.values())
    return {"params": params, "state": states}


def assert_same_bits(optimizer, other):
    assert_identical(_values(optimizer), _values(other))


def assert_agree(optimizer, other, **tolerance):
    """Parameters and state, to torch's default tolerance for their dtype."""
    torch.testing.assert_close(_values(optimizer), _values(other), check_device=False, **tolerance)


def assert_are_nearest(packed, plain):
    """A packed state is within half a code of an ordinary one."""
    m, v = packing.unpack(TENSOR_OPS, packed["packed_moments"].cpu())
    exact_m, exact_v = plain["exp_avg"].float(), plain["exp_avg_sq"].float()
    assert ((v - exact_v).abs() <= exact_v / 16).all()
    assert ((m - exact_m).abs() <= (exact_m.abs() + v.sqrt() / 8) / 8).all()


def averages_of(optimizer):
    return [*adamite.ema_state_dict(nn.ParameterList(params_of(optimizer)), optimizer).values()]


class AverageOracle:
    """torch's average of the weights, at the precision that they are trained in."""

    def __init__(self, optimizer, decay):
        self.optimizer = optimizer
        self.averaged = AveragedModel(self.weights(), multi_avg_fn=get_ema_multi_avg_fn(decay))

    def weights(self):
        return nn.ParameterList(x.clone() for x in self.optimizer.master_parameters())

    def update(self, decay=None):
        if decay is not None:
            self.averaged.multi_avg_fn = get_ema_multi_avg_fn(float(decay))
        self.averaged.update_parameters(self.weights())

    def check(self):
        torch.testing.assert_close(averages_of(self.optimizer), list(self.averaged.parameters()))


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def loaded(library, saved, params, kind="Adam", **arguments):
    optimizer = getattr(library, kind)(params, **arguments)
    optimizer.load_state_dict(saved)
    return optimizer


def paths_taken(optimizer):
    rows = adamite.explain(optimizer).splitlines()[1:-1]
    return {row.split(maxsplit=1)[1].split("  ")[0] for row in rows}


def python_command(*arguments):
    return [sys.executable, *map(str, arguments)]


def environment(**changes):
    search = os.pathsep.join([str(FilePath(adamite.__file__).parent.parent), str(FilePath(__file__).parent)])
    return {**os.environ, "PYTHONPATH": search, **{key: str(value) for key, value in changes.items()}}


def run_python(*arguments, **variables):
    """Run a new interpreter, and return what it printed."""
    result = subprocess.run(
        python_command(*arguments),
        env=environment(**variables),
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
    return result.stdout


def run_code(code, **variables):
    return run_python("-c", textwrap.dedent(code), **variables)
