"""Compares a new program with the unfused rule, on a few sample numbers and with the real group.

Only a rule that has been traced gets here. It is therefore pure, and the extra calls have no side effects.
"""

from collections.abc import Callable, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from adamite import _torch
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats.slots import GRAD, PARAM, STEP
from adamite.maths.plain_call import CheckedState, read_only
from adamite.maths.tracing.graph import Axes, Unfusable
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.matrices import Dims, Matrices
from adamite.maths.tracing.program import FIRST_COUNTER, SCALE, InputSpec, KernelBody, Program
from adamite.maths.tracing.sweeps import Target
from adamite.maths.tracing.torch_ops import FakeMetadata

_SAMPLE_STEPS = 1.0, 2.0, 30.0, 10_000.0
_SAMPLE_SHAPE: tuple[int, ...] = 2, 4
# The value of each counter but `step`, and of each setting that could be read only by waiting for a device.
_SAMPLE_NUMBER = 0.375


def compare_with_unfused(
    program: Program,
    update_rule: Callable[..., Any],
    spec: InputSpec,
    shape: tuple[int, ...] | None,
    group: Group,
    matrices: Matrices | None,
    reading: Mapping[str, Dims],
) -> None:
    """Raise `Unfusable` if the program and `update_rule` disagree, and pass on a mistake in the rule.

    `shape` is the parameter's if the rule has read it, and otherwise None. `matrices` are its own if the rule
    works along rows or columns, and `reading` then has the dims of the state's other entries.
    """
    sample_shape = _SAMPLE_SHAPE
    if matrices is not None:
        sizes = (size if axis else 1 for size, axis in zip(_SAMPLE_SHAPE, matrices.dims))
        sample_shape = (*[1] * len(matrices.stack_shape), *sizes)
    with _torch.without_dispatch_modes(), torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        # A warm-up starts at a rate of 0, which would hide every mistake in the update.
        if type(group.get("lr")) is float and not group["lr"] and program.fits({**group, "lr": 0.01}):
            group = {**group, "lr": 0.01}
        numbers = [float(_on_host(number)) for number in program.read_numbers(group) or ()]
        group = group | {key: _on_host(group[key]) for key in program.setting_kinds if key in group}
        generator = torch.Generator().manual_seed(0)
        for step in _SAMPLE_STEPS:
            old = _sample(spec, sample_shape, program.body, step, generator)
            actual, scale = _run_program(program, numbers, old)
            copies = {key: tensor.clone() for key, tensor in old.items()}
            copies |= {
                key: copies[key].view(Matrices(sample_shape).shape_of(x)) for key, x in reading.items()
            }
            weight, grad = copies.pop(PARAM), copies.pop(GRAD) * scale
            try:
                with FakeMetadata("cpu", spec.device, shape):
                    state = CheckedState(copies | {STEP.key: copies[STEP.key].double() + 1}, update_rule)
                    new_weight = update_rule(weight, grad, state, read_only(group))
                    expected = state.checked_results(weight.shape, new_weight)
            except (ArithmeticError, ValueError):  # The sample is outside the rule's domain.
                continue
            for key, value in actual.items():
                if not _is_close(
                    value, expected[key].view_as(old[key]) if key in reading else expected[key], old[key]
                ):
                    name = "weight" if key == PARAM else repr(key)
                    raise Unfusable(f"gives another {name} when it is traced than on plain tensors")


def _on_host(value: Any) -> Any:
    """Return a setting with a sample number in place of each tensor that is not a plain CPU tensor."""
    if type(value) in (tuple, list):
        return type(value)(map(_on_host, value))
    if isinstance(value, Tensor) and not (value.is_cpu and type(value) in (Tensor, torch.nn.Parameter)):
        return torch.full(value.shape, _SAMPLE_NUMBER, dtype=torch.float64)
    return value.detach() if isinstance(value, Tensor) else value


def _sample(
    spec: InputSpec, shape: tuple[int, ...], body: KernelBody, step: float, generator: torch.Generator
) -> dict[str, Tensor]:
    """Draw a weight, a gradient and a state. The arrays are positive, as second moments must be."""

    def uniform(axes: Axes) -> Tensor:
        return torch.rand(axes.shape_for(shape), generator=generator, dtype=spec.dtype)

    sample = {key: 2 * uniform(Axes.BOTH) - 1 for key in (PARAM, GRAD)}
    sample[PARAM][..., 0, :] *= 1e-3  # Beside a large weight, a small update would be lost in the tolerance.
    axes_by_key = dict(zip(body.keys, body.axes)) | dict.fromkeys(spec.rowwise, Axes.ROWS)
    for key in (*spec.arrays, *(key for key, *_ in spec.others)):
        sample[key] = 0.25 + uniform(axes_by_key.get(key, Axes.BOTH))
    for key, dtype in spec.counters:
        sample[key] = torch.tensor(step - 1 if key == STEP.key else _SAMPLE_NUMBER, dtype=dtype)
    return sample


def _run_program(
    program: Program, numbers: list[float], old: dict[str, Tensor]
) -> tuple[dict[str, Any], float]:
    """Return the new weight and state that the program computes, and its factor on the gradient."""
    body, grad = program.body, old[GRAD]
    # Every array gets the parameter's shape. Scratch memory starts with any values.
    arrays = {key: old.get(key, grad) for key in body.keys}
    arrays |= {key: arrays[key].expand_as(grad) for key, _ in zip(body.keys, body.axes)}

    def inputs_after_sweeps(scalars: list[Any], are_last: bool = False) -> list[Any]:
        for _, formula, targets, stage in body.sweeps:
            if (stage is None) == are_last:
                outputs = formula.call(TENSOR_OPS, [*scalars, *arrays.values(), grad, None])
                arrays.update({x.key: _reduced(x, output, grad) for x, output in zip(targets, outputs)})
        return [*scalars, *arrays.values(), grad, None]

    scalar_inputs = [*numbers, *(old[key].item() for key in program.counters), grad.numel()]
    scalars = program.reference_scalars(scalar_inputs, inputs_after_sweeps)
    inputs = inputs_after_sweeps(scalars)
    if body.row_term is not None:
        inputs[-1] = body.row_term.call(TENSOR_OPS, inputs)[0].mean(1, keepdim=True)
    updated = dict(zip(body.keys, body.update.call(TENSOR_OPS, inputs)))
    inputs_after_sweeps(scalars, are_last=True)
    updated |= {key: arrays[key] for key, axes in zip(body.keys, body.axes) if axes != Axes.BOTH}
    new_arrays = {key: updated[key] for key in body.keys if key in old}
    return new_arrays | dict(zip(program.counters, scalars[FIRST_COUNTER:])), scalars[SCALE]


def _reduced(target: Target, output: Any, grad: Tensor) -> Tensor:
    full = output * torch.ones_like(grad)
    if target.reduction:
        reduce = torch.sum if target.reduction == "sum_over" else torch.mean
        full = reduce(full, -2 if target.axis is Axes.ROWS else -1, keepdim=True)
    return cast(Tensor, full).expand_as(grad)


def _is_close(actual: Any, expected: Tensor, old: Tensor) -> bool:
    """Compare with a wide tolerance: the two round differently, and a bug in the tracer is no small error."""
    expected, old = expected.double(), old.double()
    is_finite = expected.isfinite()
    change = (expected - old).where(is_finite, 0.0).abs().max()
    is_close = (actual - expected).abs() <= 1e-2 * change + 1e-5 * (expected.abs() + old.abs())
    return bool((is_close | ~is_finite).all())
