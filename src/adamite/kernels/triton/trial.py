"""Whether the kernel can be trusted on a device: each variant first makes one step on scratch tensors.

Triton builds a kernel on the user's machine, with its compiler, driver and card. That can fail, and a
wrong result would ruin a model in silence.
"""

import importlib.util
import os
from array import array
from typing import NamedTuple

import torch
from torch import Tensor

from adamite.kernels import devices, offload, tables
from adamite.kernels.batch import Batch, Options, Safeguards, Settings, Tick, Ticks
from adamite.kernels.kernel import Member
from adamite.kernels.triton.kernel import Triton
from adamite.kernels.triton.layout import BLOCK
from adamite.maths import rounding, storage
from adamite.maths.algorithms import NADAM
from adamite.maths.coefficients import Algorithm, Clock, Hyperparameters, coefficients
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.rule import Variables
from adamite.maths.slots import EXP_AVG, EXP_AVG_SQ, MU_PRODUCT, PACKED_MOMENTS, STEP, StateOptions
from adamite.maths.storage import PARAM, Formats


class Variant(NamedTuple):
    """All that decides which programs a step compiles."""

    formats: Formats
    has_norm: bool = False
    # The counters' dtypes, if the clock program advances them, and the algorithm that it is written for.
    counters: tuple[torch.dtype, ...] = ()
    algorithm: Algorithm = NADAM


class _Case(NamedTuple):
    elements: slice
    clock: Clock
    hyper: Hyperparameters


# An aligned block with a ragged end, a misaligned one, and a few elements. The gaps must stay as they are.
# The rates are large, so that a missing update cannot pass for rounding. RAdam rectifies the first two.
_CASES = (
    _Case(slice(0, BLOCK + 5), Clock(7.0, 0.25), Hyperparameters(0.25, 0.9, 0.99, 1e-3, 0.5, 0.1, True)),
    _Case(slice(BLOCK + 9, 2 * BLOCK + 10), Clock(40.0, 0.125), Hyperparameters(0.5, 0.4, 0.9, 0.1, 0.25)),
    _Case(
        slice(2 * BLOCK + 16, 2 * BLOCK + 19),
        Clock(1.0, 0.5),
        Hyperparameters(0.25, 0.8, 0.9, 0.1, maximize=True),
    ),
)
_LENGTH = 2 * BLOCK + 32
_MAX_GRAD_NORM, _GRAD_SCALE = 16.0, 2.0

_passed: set[tuple[torch.device, Variant]] = set()
# The pinned word with which each device passed its test. It is kept because releasing it would clear every
# plan.
_host_words: dict[torch.device, Tensor] = {}
# After one failure no further variant is tried on that device.
_failures: dict[torch.device, str] = {}


def absence(device: str) -> str | None:
    """Why there is no Triton to try on this type of device."""
    if device != "cuda" and not (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"the Triton kernel needs a CUDA device, not {device}"
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    return None


def may_work(device: torch.device) -> bool:
    return absence(device.type) is None and device not in _failures


def failure(device: torch.device, variant: Variant) -> str | None:
    """Why a variant must not be used. The first call for each waits for the device."""
    if (device, variant) in _passed:
        return None
    if device not in _failures:
        # The trial has to read its result back, which a capture does not allow.
        if devices.is_capturing(device):
            return (
                "the Triton kernel cannot be checked during a graph capture; take one step before capturing"
            )
        try:
            with torch.no_grad():
                problem = _disagreement(device, variant)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A missing compiler, header or driver shows itself in many ways.
            problem = f"could not be built or run ({type(error).__name__}: {error})"
        if problem is None:
            _passed.add((device, variant))
            return None
        _failures[device] = f"the Triton kernel {problem}"
    return _failures[device]


def host_memory_failure(device: torch.device) -> str | None:
    """Why the kernel must not be given addresses in pinned host memory. The first call waits for the device.

    On some systems a GPU sees that memory at another address, and using the host's would fault.
    """
    from adamite.kernels.triton import programs

    if device in _host_words:
        return None
    if devices.is_capturing(device):
        return "pinned memory cannot be checked during a graph capture; take one step before capturing"
    try:
        word = offload.Region(8, device).cut(1, torch.int64)
        with torch.cuda.device(-1 if device.type == "cpu" else device):
            programs.own_address[(1,)](word)
    except ValueError as error:  # Also Triton's answer to memory that the device cannot see at all.
        return f"{device} cannot reach pinned memory ({error})"
    offload.wait_for([word])
    if word.item() != word.data_ptr():
        return f"{device} does not see pinned memory at the host's address"
    _host_words[device] = word
    return None


def _disagreement(device: torch.device, variant: Variant) -> str | None:
    from adamite.kernels.triton import programs

    if programs.INTERPRETED and device.type != "cpu":
        return "cannot reach a GPU's memory while TRITON_INTERPRET is set"
    ticks = [_tick(case, variant.algorithm) for case in _CASES]
    before = _scratch(variant.formats, ticks[0])
    actual = _by_kernel(device, variant, ticks, before)
    for name, expected in _comparable(variant.formats, _by_rule(variant, ticks, before)).items():
        if not _agree(_comparable(variant.formats, actual)[name], expected, variant.formats, name):
            return f"gave a wrong {name} for {variant.formats.param} on its test batch"
    return None


def _tick(case: _Case, algorithm: Algorithm) -> Tick:
    step, schedule = case.clock.step + 1, algorithm.momentum_schedule
    clock = Clock(step, case.clock.mu_product * schedule(step, case.hyper) if schedule else 1.0)
    return Tick(clock, coefficients(algorithm, clock, case.hyper))


def _scratch(formats: Formats, tick: Tick) -> dict[str, Tensor]:
    """Stored values and a gradient on the CPU. They come from a generator of their own, not the user's."""
    noise = torch.rand(
        5, _LENGTH, generator=torch.Generator().manual_seed(0), dtype=formats.compute, device="cpu"
    )
    grad, p, m, v, v_max = noise
    zeros = {key: torch.zeros_like(p, dtype=dtype) for key, dtype in formats.stored.items()}
    values = Variables(4 * p - 2, 2 * m - 1, v + 0.5, v_max + 0.5)
    bits = torch.zeros_like(p, dtype=torch.int64)
    return storage.store(TENSOR_OPS, formats, tick.k, zeros, values, bits) | {
        "grad": (4 * grad - 2).to(formats.grad)
    }


def _by_rule(variant: Variant, ticks: list[Tick], before: dict[str, Tensor]) -> dict[str, Tensor]:
    after = {key: values.clone() for key, values in before.items()}
    scale = 1 / _GRAD_SCALE if variant.counters else 1.0
    if variant.has_norm:
        after["norm"] = torch.cat([before["grad"][case.elements] for case in _CASES]).double().norm() * scale
        scale *= _MAX_GRAD_NORM / (after["norm"].item() + 1e-6)
    for case, (clock, k) in zip(_CASES, ticks):
        stored = {key: before[key][case.elements] for key in variant.formats.stored}
        grad = before["grad"][case.elements]
        bits = rounding.random_bits(TENSOR_OPS, int(clock.step), torch.arange(len(grad), device="cpu"))
        new = storage.step(TENSOR_OPS, variant.formats, k._replace(scale=k.scale * scale), stored, grad, bits)
        for key, values in new.items():
            after[key][case.elements] = values
    return after | _counters(variant, [tick.clock for tick in ticks])


def _counters(variant: Variant, clocks: list[Clock]) -> dict[str, Tensor]:
    columns = zip((STEP.key, MU_PRODUCT.key), zip(*clocks), variant.counters)
    return {key: torch.tensor(values, dtype=dtype, device="cpu") for key, values, dtype in columns}


def _by_kernel(
    device: torch.device, variant: Variant, ticks: list[Tick], before: dict[str, Tensor]
) -> dict[str, Tensor]:
    counters = _counters(variant, [case.clock for case in _CASES])
    tensors = {key: x.to(device, non_blocking=True, copy=True) for key, x in (before | counters).items()}
    members, batch = _batch(variant, tensors, list(counters))
    safeguards = Safeguards(_MAX_GRAD_NORM if variant.has_norm else None)
    given = Ticks((), range(len(ticks)), table=tables.host_coefficients(ticks))
    if variant.counters:
        grad_scale = torch.full((), _GRAD_SCALE, dtype=torch.float32, device=device)
        safeguards, given = safeguards._replace(grad_scale=grad_scale), Ticks((), (), on_device=True)

    run = Triton(members, batch).with_safeguards(batch, given, safeguards)
    assert run is not None
    if (norm := run()) is not None:
        tensors["norm"] = norm
    # Waiting for an event, unlike a blocking copy, does not trip `torch.cuda.set_sync_debug_mode`.
    after = {key: x.to("cpu", non_blocking=True) for key, x in tensors.items()}
    if device.type != "cpu":
        torch.cuda.current_stream(device).record_event().synchronize()
    return after


def _batch(variant: Variant, tensors: dict[str, Tensor], counters: list[str]) -> tuple[list[Member], Batch]:
    """Each case is a parameter in a group of its own."""
    options, places = Options(StateOptions(variant.algorithm)), range(len(_CASES))
    params, grads = ([tensors[key][case.elements] for case in _CASES] for key in (PARAM, "grad"))
    states = [{key: tensors[key][index] for key in counters} for index in places]
    settings = {index: Settings(options, case.hyper) for index, case in enumerate(_CASES)}
    members = []
    for case, param, state in zip(_CASES, params, states):
        addresses = array("Q", [tensors[key][case.elements].data_ptr() for key in variant.formats.stored])
        row = tables.row_head(param) + addresses.tobytes()
        members.append(Member(variant.formats, row, {key: x.data_ptr() for key, x in state.items()}))
    return members, Batch(params, grads, states, places, places, settings, (), [g.data_ptr() for g in grads])


def _comparable(formats: Formats, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """An array of integers holds bits of some float, so that float is compared in its place."""
    floats = {key: x for key, x in tensors.items() if x.is_floating_point()}
    loaded = zip(storage.VARIABLE_KEYS, storage.load(TENSOR_OPS, formats, tensors))
    return floats | {key: x for key, x in loaded if x is not None}


def _agree(actual: Tensor, expected: Tensor, formats: Formats, name: str) -> bool:
    """Whether the results are close enough.

    A GPU fuses multiplies with adds, which now and then makes a 16-bit value round the other way.
    """
    error = (actual.double() - expected.double()).abs() / (1 + expected.double().abs())
    # A float32 `mu_product` is rounded in the kernel and not here.
    is_off = ~(error <= (1e-6 if formats.compute == torch.float64 else 1e-5))
    is_packed = PACKED_MOMENTS.key in formats.stored and name in (EXP_AVG.key, EXP_AVG_SQ.key)
    one_rounding = 2**-2 if is_packed else 2**-7
    return bool((error <= one_rounding).all()) and int(is_off.sum()) <= error.numel() // 100
