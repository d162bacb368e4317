"""Whether the kernel can be trusted on a device: each variant first makes one step on scratch tensors.

Triton builds a kernel on the user's machine, with its compiler, driver and card. That can fail, and a
wrong result would ruin a model in silence.
"""

import importlib.util
import os
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adamite.kernels import addresses, devices, offload
from adamite.kernels.batch import Batch
from adamite.kernels.param import Param
from adamite.kernels.safeguards import Safeguards
from adamite.kernels.triton.kernel import Triton
from adamite.kernels.triton.layout import BLOCK
from adamite.maths.adam import EXP_AVG, EXP_AVG_SQ, AdamRule
from adamite.maths.coefficients import Algorithm, StepSize
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import element_update, rounding, storage
from adamite.maths.formats.slots import GRAD, PACKED_MOMENTS, PARAM, STEP
from adamite.maths.formats.storage import Formats
from adamite.maths.rule import rule_of
from adamite.maths.tracing.program import FIRST_COUNTER, CommonScalars, InputSpec, Program


class Variant(NamedTuple):
    """All that decides which programs a step compiles."""

    program: Program
    formats: Formats
    has_norm: bool = False
    # The counters' dtypes, if the clock program advances them.
    counters: tuple[torch.dtype, ...] = ()

    @property
    def key(self) -> Any:
        """Rules that compile to the same are tried once."""
        return self.program.body, self.counters and self.program.scalars, *self[1:]


class _Case(NamedTuple):
    elements: slice
    step: float
    # The group's numbers lie between this and 0.2 more.
    lowest: float


# An aligned block with a ragged end, a misaligned one, and a few elements. The gaps must stay as they are.
# The numbers are large, so that a missing update cannot pass for rounding. RAdam rectifies the first two.
_CASES = (
    _Case(slice(0, BLOCK + 5), 7.0, 0.78),
    _Case(slice(BLOCK + 9, 2 * BLOCK + 10), 40.0, 0.7),
    _Case(slice(2 * BLOCK + 16, 2 * BLOCK + 19), 0.0, 0.25),
)
_LENGTH = 2 * BLOCK + 32
_MAX_GRAD_NORM, _GRAD_SCALE = 16.0, 2.0
# For keys beside those of the state, which are strings.
_NORM, _SQUARES = ("norm",), "sum of squares"

_passed: set[tuple[torch.device, Any]] = set()
# The pinned word with which each device passed its test. It is kept because releasing it would clear every
# record.
_host_words: dict[torch.device, Tensor] = {}
# By device and variant, or by device alone once one of Adam's has failed: then no other is tried there.
_failures: dict[Any, str] = {}


def absence(device: str) -> str | None:
    """Why there is no Triton to try on this type of device."""
    if device != "cuda" and not (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"the Triton kernel needs a CUDA device, not {device}"
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    return None


def may_work(device: torch.device) -> bool:
    return absence(device.type) is None and device not in _failures


class _SimplestAdam(AdamRule):
    _algorithm = Algorithm("Adam", lambda clock, h: StepSize(h.lr, root_scale=1.0, offset=h.eps))
    _group_keys = ()


def works_at_all(device: torch.device) -> bool:
    """Try a simple rule, for a caller that has to know before it has a program of its own."""
    moments, single = (EXP_AVG.key, EXP_AVG_SQ.key), torch.float32
    layout = InputSpec(single, device, moments, (), ((STEP.key, single),))
    program = rule_of(_SimplestAdam).program(layout, (), {"lr": 0.0, "betas": (0.0, 0.0), "eps": 0.0})
    formats = Formats(single, single, tuple((key, single) for key in moments), pair=moments)
    return failure(device, Variant(program, formats)) is None


def failure(device: torch.device, variant: Variant) -> str | None:
    """Why a variant must not be used. The first call for each waits for the device."""
    key = device, variant.key
    if key in _passed:
        return None
    # Asked to compile the norm's atomics for such a card, ptxas would print a thousand lines.
    if variant.has_norm and (capability := _nvidia_capability(device)) and capability < (7, 0):
        return "the Triton kernel's gradient norm needs compute capability 7.0, not {}.{}".format(*capability)
    scope = device if variant.program.refuses_division_by_zero or device in _failures else key
    if scope not in _failures:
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
            _passed.add(key)
            return None
        _failures[scope] = f"the Triton kernel {problem}"
    return _failures[scope]


def _nvidia_capability(device: torch.device) -> tuple[int, int] | None:
    return (
        torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else None
    )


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
            programs.own_address[(1,)](word, enable_fp_fusion=True)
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
    numbers, before = _scratch(variant)
    actual = _comparable(variant, _by_kernel(device, variant, numbers, before))
    for name, expected in _comparable(variant, _by_formulas(variant, numbers, before)).items():
        if not _agree(actual[name], expected, variant.formats, name):
            label = name if isinstance(name, str) else name[0]
            return f"gave a wrong {label} for {variant.formats.param} on its test batch"
    return None


def _scratch(variant: Variant) -> tuple[list[Any], dict[Any, Tensor]]:
    """Each case's numbers, and all tensors on the CPU. The user's generator is left alone."""
    program, formats, generator = variant.program, variant.formats, torch.Generator().manual_seed(0)

    def noise(count: int) -> Tensor:
        return torch.rand(count, generator=generator, dtype=formats.compute, device="cpu")

    # As NumPy's, they give NaN where Python's would raise for a rule that needs other numbers.
    numbers = [(*(case.lowest + 0.2 * noise(len(program.number_kinds)).double().numpy()),) for case in _CASES]
    values = {key: noise(_LENGTH) + 0.5 for key in program.body.keys} | {PARAM: 4 * noise(_LENGTH) - 2}
    zeros = {key: torch.zeros(_LENGTH, dtype=dtype, device="cpu") for key, dtype in formats.stored.items()}
    bits = torch.zeros(_LENGTH, dtype=torch.int64, device="cpu")
    tensors = storage.store(TENSOR_OPS, formats, CommonScalars(1.0, 1.0, 1.0, 0.0, 1.0), zeros, values, bits)
    tensors[GRAD] = (4 * noise(_LENGTH) - 2).to(formats.grad)
    for key, dtype in zip(program.counters, variant.counters or [torch.float64] * len(program.counters)):
        counts = [case.step if key == program.counters[0] else case.lowest / 2 for case in _CASES]
        tensors[key] = torch.tensor(counts, dtype=dtype, device="cpu")
    return numbers, tensors


def _by_formulas(variant: Variant, numbers: list[Any], before: dict[str, Tensor]) -> dict[Any, Tensor]:
    program, formats, body = variant.program, variant.formats, variant.program.body
    after: dict[Any, Tensor] = {key: values.clone() for key, values in before.items()}
    norm = torch.cat([before[GRAD][case.elements] for case in _CASES]).double().norm()
    scale = 1 / _GRAD_SCALE if variant.counters else 1.0
    if variant.has_norm:
        after[_NORM] = norm * scale
        scale *= _MAX_GRAD_NORM / (after[_NORM].item() + 1e-6)
    for index, case in enumerate(_CASES):
        stored, grad = (
            {key: before[key][case.elements] for key in formats.stored},
            before[GRAD][case.elements],
        )
        given = [*numbers[index], *(before[key][index].item() for key in program.counters), len(grad)]
        inputs = partial(element_update.inputs, TENSOR_OPS, formats, body, stored=stored, grad=grad)
        row = program.reference_scalars(given, inputs, scale)
        bits = rounding.random_bits(
            TENSOR_OPS, int(row[FIRST_COUNTER]), torch.arange(len(grad), device="cpu")
        )
        new, squares = element_update.step(TENSOR_OPS, formats, body, row, stored, grad, bits)
        for key, values in new.items():
            after[key][case.elements] = values
        if squares is not None:  # The weights' sum would show each rounding that has gone the other way.
            after[_SQUARES, index] = torch.stack([x.double().square().sum() for x in squares[:2]])
        for key, count in zip(program.counters, row[FIRST_COUNTER:]):
            after[key][index] = count
    return after


def _by_kernel(
    device: torch.device, variant: Variant, numbers: list[Any], before: dict[str, Tensor]
) -> dict[Any, Tensor]:
    """Each case is a parameter in a group of its own."""
    program, formats, on_device = variant.program, variant.formats, bool(variant.counters)
    tensors: dict[Any, Tensor] = {
        key: x.to(device if on_device or key not in program.counters else "cpu", non_blocking=True, copy=True)
        for key, x in before.items()
    }
    params, grads = ([tensors[key][case.elements] for case in _CASES] for key in (PARAM, GRAD))
    places = range(len(_CASES))
    states = [{key: tensors[key][index] for key in program.counters} for index in places]
    checked = [
        Param(
            program=program,
            formats=formats,
            counters_stay_on_device=on_device,
            address_row=addresses.row(
                len(param), [tensors[key][case.elements].data_ptr() for key in formats.stored]
            ),
            counter_addresses=[x.data_ptr() for x in state.values()],
        )
        for case, param, state in zip(_CASES, params, states)
    ]
    batch = Batch(
        params, grads, states, places, places, (), (), grad_addresses=[grad.data_ptr() for grad in grads]
    )
    grad_scale = torch.full((), _GRAD_SCALE, dtype=torch.float32, device=device) if on_device else None
    safeguards = Safeguards(_MAX_GRAD_NORM if variant.has_norm else None, grad_scale=grad_scale)

    kernel = Triton(checked, batch)
    with np.errstate(all="ignore"):
        scalars = kernel.scalars(batch, numbers)
        scale_and_skip = (
            safeguards.defer(device)
            if kernel.can_apply(safeguards)
            else safeguards.decide(kernel.gradient_norm(batch) if variant.has_norm else None)
        )
        for stage in range(kernel.stages):
            scalars.add_sums(stage, kernel.sums(batch, scalars, stage, scale_and_skip))
        scalars.advance(False)
        squares = kernel.run(batch, scalars, scale_and_skip)
    if scale_and_skip.norm is not None:
        tensors[_NORM] = scale_and_skip.norm
    if squares is not None:
        tensors |= {(_SQUARES, index): row[:2] for index, row in enumerate(squares)}
    # Waiting for an event, unlike a blocking copy, does not trip `torch.cuda.set_sync_debug_mode`.
    after = {key: x.to("cpu", non_blocking=True) for key, x in tensors.items()}
    if device.type != "cpu":
        torch.cuda.current_stream(device).record_event().synchronize()
    return after


def _comparable(variant: Variant, tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """An array of integers holds bits of some float, so that float is compared in its place."""
    floats = {key: x for key, x in tensors.items() if x.is_floating_point()}
    return floats | storage.load(TENSOR_OPS, variant.formats, tensors)


def _agree(actual: Tensor, expected: Tensor, formats: Formats, name: str) -> bool:
    """Whether the results are close enough.

    A GPU fuses multiplies with adds, which now and then makes a 16-bit value round the other way.
    """
    error = (actual.double() - expected.double()).abs() / (1 + expected.double().abs())
    error = error.masked_fill((actual == expected) | (actual.isnan() & expected.isnan()), 0.0)
    is_off = ~(error <= (1e-6 if formats.compute == torch.float64 else 1e-5))
    one_rounding = 2**-2 if PACKED_MOMENTS.key in formats.stored and name in formats.pair else 2**-7
    return bool((error <= one_rounding).all()) and int(is_off.sum()) <= error.numel() // 100
