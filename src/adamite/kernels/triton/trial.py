"""Tests the Triton kernel on a device before it is trusted with a user's weights.

Triton builds its code on the user's machine, with that machine's compiler, driver and card. The build can
fail, and a wrong result would silently ruin a model. So each `Candidate` first takes one step on scratch
tensors, and the result is compared with the same step in tensor ops on the CPU.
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
from adamite.kernels.triton import quotients
from adamite.kernels.triton.abi import BLOCK
from adamite.kernels.triton.kernel import Triton
from adamite.maths.adam import EXP_AVG, EXP_AVG_SQ, AdamRule
from adamite.maths.coefficients import Algorithm, StepSize
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats import element_update, rounding, storage
from adamite.maths.formats.slots import GRAD, PACKED_MOMENTS, PARAM, STEP
from adamite.maths.formats.storage import Formats
from adamite.maths.rule import rule_of
from adamite.maths.tracing.program import FIRST_COUNTER, CommonScalars, InputSpec, KernelBody, Program


class Candidate(NamedTuple):
    """Everything that decides which device code a step compiles."""

    program: Program
    formats: Formats
    has_norm: bool = False
    # The counters' dtypes, if they stay on the device.
    counter_dtypes: tuple[torch.dtype, ...] | None = None

    @property
    def key(self) -> Any:
        """Identify the compiled code, so that rules which compile to the same code are tried only once."""
        return self.program.body, self.counter_dtypes is not None and self.program.scalars, *self[1:]


class _Case(NamedTuple):
    """One parameter of the test batch. Its tensors are slices of the scratch tensors."""

    elements: slice
    step: float
    # Its group's numbers are random, and at most 0.2 above this.
    lowest_number: float


# The cases are an aligned block with a ragged end, a misaligned block, and an aligned block that holds a rare
# case of packed moments. The gaps between them must not change. The numbers are large, so that a missing
# update cannot pass for a rounding error.
# The steps are such that RAdam rectifies in the first two cases.
_CASES = (
    _Case(slice(0, BLOCK + 5), 7.0, 0.78),
    _Case(slice(BLOCK + 9, 2 * BLOCK + 10), 40.0, 0.7),
    _Case(slice(2 * BLOCK + 16, 3 * BLOCK + 16), 0.0, 0.25),
)
_LENGTH = 3 * BLOCK + 32
# The element whose packed second moment is infinite. It is not in the block's first warp.
_RARE_ELEMENT = 3 * BLOCK
_MAX_GRAD_NORM, _GRAD_SCALE = 16.0, 2.0
# Results other than the state have tuples for keys, so that they cannot collide with a key of the state.
_NORM, _SQUARES = ("norm",), "sum of squares"

_passed: set[tuple[torch.device, Any]] = set()
# The pinned word with which each device passed `host_memory_failure`. It is kept, because releasing pinned
# memory makes the engine drop every `Param`.
_host_words: dict[torch.device, Tensor] = {}
# The cause of each failure, by device and candidate. A failure of one of Adam's programs is stored by device
# alone, and then no other candidate is tried on that device.
_failures: dict[Any, str] = {}


def absence(device: str) -> str | None:
    """Say why Triton is not available for this type of device, or return None if it is."""
    if device != "cuda" and not (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"the Triton kernel needs a CUDA device, not {device}"
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    return None


def may_work(device: torch.device) -> bool:
    """Tell whether Triton is available, and has not failed on this device so far. This runs no trial."""
    return absence(device.type) is None and device not in _failures


class _SimplestAdam(AdamRule):
    _algorithm = Algorithm("Adam", lambda clock, h: StepSize(h.lr, root_scale=1.0, offset=h.eps))
    _group_keys = ()


def works_at_all(device: torch.device) -> bool:
    """Run the trial on a simple rule, for a caller that needs an answer before it has a program."""
    moments, float32 = (EXP_AVG.key, EXP_AVG_SQ.key), torch.float32
    layout = InputSpec(float32, device, moments, (), ((STEP.key, float32),))
    program = rule_of(_SimplestAdam).program(layout, (), {"lr": 0.0, "betas": (0.0, 0.0), "eps": 0.0})
    formats = Formats(float32, float32, tuple((key, float32) for key in moments), pair=moments)
    return failure(device, Candidate(program, formats)) is None


def failure(device: torch.device, candidate: Candidate) -> str | None:
    """Say why a candidate must not be used, or return None. Its first trial waits for the device."""
    key = device, candidate.key
    if key in _passed:
        return None
    # Older cards lack the norm's atomics, and ptxas would print a thousand lines if it were asked for them.
    if candidate.has_norm and (capability := _nvidia_capability(device)) and capability < (7, 0):
        return "the Triton kernel's gradient norm needs compute capability 7.0, not {}.{}".format(*capability)
    scope = device if candidate.program.refuses_division_by_zero or device in _failures else key
    if scope not in _failures:
        # The trial has to read its result back, which a capture does not allow.
        if devices.is_capturing(device):
            return (
                "the Triton kernel cannot be checked during a graph capture; take one step before capturing"
            )
        try:
            with torch.no_grad():
                problem = _disagreement(device, candidate)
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
    """Say why the kernel must not be given addresses in pinned host memory, or return None.

    On some systems a GPU sees that memory at another address, and using the host's would fault. The first
    call waits for the device.
    """
    from adamite.kernels.triton import device_code

    if device in _host_words:
        return None
    if devices.is_capturing(device):
        return "pinned memory cannot be checked during a graph capture; take one step before capturing"
    try:
        word = offload.Region(8, device).cut(1, torch.int64)
        with torch.cuda.device(-1 if device.type == "cpu" else device):
            device_code.store_own_address[(1,)](word, enable_fp_fusion=True)
    except ValueError as error:  # Triton also raises this for memory that the device cannot see at all.
        return f"{device} cannot reach pinned memory ({error})"
    offload.wait_for([word])
    if word.item() != word.data_ptr():
        return f"{device} does not see pinned memory at the host's address"
    _host_words[device] = word
    return None


def _disagreement(device: torch.device, candidate: Candidate) -> str | None:
    """Take the test step both ways, and describe the first result that differs, if any does."""
    from adamite.kernels.triton import device_code

    if device_code.INTERPRETED and device.type != "cpu":
        return "cannot reach a GPU's memory while TRITON_INTERPRET is set"
    numbers, before = _test_inputs(candidate)
    actual = _as_floats(candidate, _step_with_kernel(device, candidate, numbers, before))
    # An approximate quotient may give any result between those of the two errors that are furthest apart.
    bounds = [
        _as_floats(candidate, _step_with_tensor_ops(candidate, body, numbers, before))
        for body in quotients.extremes(candidate.formats, candidate.program.body)
    ]
    for name in bounds[0]:
        expected = _nearest_between(actual[name], bounds[0][name], bounds[-1][name])
        if not _agree(actual[name], expected, candidate.formats, name):
            label = name if isinstance(name, str) else name[0]
            return f"gave a wrong {label} for {candidate.formats.param} on its test batch"
    return None


def _test_inputs(candidate: Candidate) -> tuple[list[Any], dict[Any, Tensor]]:
    """Return each case's numbers, and the scratch tensors on the CPU. The global generator is not used."""
    program, formats, generator = candidate.program, candidate.formats, torch.Generator().manual_seed(0)

    def noise(count: int) -> Tensor:
        return torch.rand(count, generator=generator, dtype=formats.compute, device="cpu")

    # A rule may not be defined for these numbers. NumPy's floats then give NaN, where Python's would raise.
    numbers = [
        (*(case.lowest_number + 0.2 * noise(len(program.number_kinds)).double().numpy()),) for case in _CASES
    ]
    values = {key: noise(_LENGTH) + 0.5 for key in program.body.keys} | {PARAM: 4 * noise(_LENGTH) - 2}
    if PACKED_MOMENTS.key in formats.stored:
        values[formats.pair[1]][_RARE_ELEMENT] = torch.inf
    zeros = {key: torch.zeros(_LENGTH, dtype=dtype, device="cpu") for key, dtype in formats.stored.items()}
    bits = torch.zeros(_LENGTH, dtype=torch.int64, device="cpu")
    tensors = storage.store(TENSOR_OPS, formats, CommonScalars(1.0, 1.0, 1.0, 0.0, 1.0), zeros, values, bits)
    tensors[GRAD] = (4 * noise(_LENGTH) - 2).to(formats.grad)
    counter_dtypes = candidate.counter_dtypes or [torch.float64] * len(program.counters)
    for key, dtype in zip(program.counters, counter_dtypes):
        counts = [case.step if key == program.counters[0] else case.lowest_number / 2 for case in _CASES]
        tensors[key] = torch.tensor(counts, dtype=dtype, device="cpu")
    return numbers, tensors


def _step_with_tensor_ops(
    candidate: Candidate, body: KernelBody, numbers: list[Any], before: dict[str, Tensor]
) -> dict[Any, Tensor]:
    """Compute the expected results. Clipping is written out again here, so that a fault in it would show."""
    program, formats = candidate.program, candidate.formats
    after: dict[Any, Tensor] = {key: values.clone() for key, values in before.items()}
    norm = torch.cat([before[GRAD][case.elements] for case in _CASES]).double().norm()
    scale = 1 / _GRAD_SCALE if candidate.counter_dtypes is not None else 1.0
    if candidate.has_norm:
        after[_NORM] = norm * scale
        scale *= _MAX_GRAD_NORM / (after[_NORM].item() + 1e-6)
    for index, case in enumerate(_CASES):
        stored = {key: before[key][case.elements] for key in formats.stored}
        grad = before[GRAD][case.elements]
        scalar_inputs = [*numbers[index], *(before[key][index].item() for key in program.counters), len(grad)]
        inputs = partial(element_update.inputs, TENSOR_OPS, formats, body, stored=stored, grad=grad)
        scalars = program.reference_scalars(scalar_inputs, inputs, scale)
        bits = rounding.random_bits(
            TENSOR_OPS, int(scalars[FIRST_COUNTER]), torch.arange(len(grad), device="cpu")
        )
        new, squares = element_update.step(TENSOR_OPS, formats, body, scalars, stored, grad, bits)
        for key, values in new.items():
            after[key][case.elements] = values
        if squares is not None:
            # The weights' sum is left out, since it would show each weight that was rounded the other way.
            after[_SQUARES, index] = torch.stack([x.double().square().sum() for x in squares[:2]])
        for key, count in zip(program.counters, scalars[FIRST_COUNTER:]):
            after[key][index] = count
    return after


def _step_with_kernel(
    device: torch.device, candidate: Candidate, numbers: list[Any], before: dict[str, Tensor]
) -> dict[Any, Tensor]:
    """Take the step on the device, and return its results on the CPU. Each case is a group of its own."""
    program, formats, on_device = candidate.program, candidate.formats, candidate.counter_dtypes is not None
    tensors: dict[Any, Tensor] = {
        key: x.to(device if on_device or key not in program.counters else "cpu", non_blocking=True, copy=True)
        for key, x in before.items()
    }
    weights, grads = ([tensors[key][case.elements] for case in _CASES] for key in (PARAM, GRAD))
    indices = range(len(_CASES))
    states = [{key: tensors[key][index] for key in program.counters} for index in indices]
    params = [
        Param(
            program=program,
            formats=formats,
            counters_stay_on_device=on_device,
            address_row=addresses.row(
                len(weight), [tensors[key][case.elements].data_ptr() for key in formats.stored]
            ),
            counter_addresses=[counter.data_ptr() for counter in state.values()],
        )
        for case, weight, state in zip(_CASES, weights, states)
    ]
    batch = Batch(
        weights, grads, states, indices, indices, (), (), grad_addresses=[grad.data_ptr() for grad in grads]
    )
    grad_scale = torch.full((), _GRAD_SCALE, dtype=torch.float32, device=device) if on_device else None
    safeguards = Safeguards(_MAX_GRAD_NORM if candidate.has_norm else None, grad_scale=grad_scale)

    kernel = Triton(params, batch)
    with np.errstate(all="ignore"):
        scalars = kernel.scalars(batch, numbers)
        scale_and_skip = (
            safeguards.defer(device)
            if kernel.can_apply(safeguards)
            else safeguards.decide(kernel.gradient_norm(batch) if candidate.has_norm else None)
        )
        for stage in range(kernel.stages):
            scalars.add_sums(stage, kernel.sums(batch, scalars, stage, scale_and_skip))
        scalars.advance(False)
        squares = kernel.run(batch, scalars, scale_and_skip)
    if scale_and_skip.norm is not None:
        tensors[_NORM] = scale_and_skip.norm
    if squares is not None:
        tensors |= {(_SQUARES, index): sums[:2] for index, sums in enumerate(squares)}
    # Waiting for an event, unlike a blocking copy, does not trip `torch.cuda.set_sync_debug_mode`.
    after = {key: x.to("cpu", non_blocking=True) for key, x in tensors.items()}
    if device.type != "cpu":
        torch.cuda.current_stream(device).record_event().synchronize()
    return after


def _as_floats(candidate: Candidate, tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
    """Replace each array of integers with the floats that it encodes, so that a tolerance can apply."""
    floats = {key: x for key, x in tensors.items() if x.is_floating_point()}
    return floats | storage.load(TENSOR_OPS, candidate.formats, tensors)


def _nearest_between(x: Tensor, bound: Tensor, other_bound: Tensor) -> Tensor:
    """Clamp `x` between two bounds in either order. A NaN becomes a bound, so that it cannot pass."""
    low, high = torch.minimum(bound, other_bound), torch.maximum(bound, other_bound)
    return torch.where(x < low, low, torch.where(x <= high, x, high))


def _agree(actual: Tensor, expected: Tensor, formats: Formats, name: str) -> bool:
    """Tell whether a result is close enough to the expected one.

    A GPU fuses multiplies with adds, which now and then makes a 16-bit value round the other way. So one
    element in a hundred may be off by one rounding.
    """
    error = (actual.double() - expected.double()).abs() / (1 + expected.double().abs())
    error = error.masked_fill((actual == expected) | (actual.isnan() & expected.isnan()), 0.0)
    is_off = ~(error <= (1e-6 if formats.compute == torch.float64 else 1e-5))
    one_rounding = 2**-2 if PACKED_MOMENTS.key in formats.stored and name in formats.pair else 2**-7
    return bool((error <= one_rounding).all()) and int(is_off.sum()) <= error.numel() // 100
