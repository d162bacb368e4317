"""Checking a new trace against the plain call of its rule, on a few numbers and with the real group.

Only a rule that has been traced gets here, so it is pure and these calls leave no mark.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from adamite import _torch
from adamite.maths.elementwise import TENSOR_OPS
from adamite.maths.formats.slots import GRAD, PARAM, STEP
from adamite.maths.plain_call import CheckedState, read_only
from adamite.maths.tracing.disguise import Disguise
from adamite.maths.tracing.graph import Unfusable
from adamite.maths.tracing.groups import Group
from adamite.maths.tracing.program import FIRST_COUNTER, SCALE, Layout, Program

_STEPS = 1.0, 2.0, 30.0, 10_000.0
_SHAPE = 2, 4
# What a counter starts as, and a number that cannot be read without waiting for a device.
_SOME_NUMBER = 0.375


def compare(
    program: Program, update_rule: Callable[..., Any], layout: Layout, shape: Any, group: Group
) -> None:
    """Raise `Unfusable` if the two differ, and pass on what the plain call raises.

    `shape` is the parameter's if the rule has read it, and otherwise None.
    """
    with _torch.without_dispatch_modes(), torch.inference_mode(False), torch.no_grad(), torch.device("cpu"):
        # A warm-up starts at a rate of 0, which would hide every mistake in the update.
        if type(group.get("lr")) is float and not group["lr"] and program.fits({**group, "lr": 0.01}):
            group = {**group, "lr": 0.01}
        numbers = [float(_on_host(x)) for x in program.reader.read(group) or ()]
        group = {key: _on_host(x) if key in program.reader.forms else x for key, x in group.items()}
        generator = torch.Generator().manual_seed(0)
        for step in _STEPS:
            old = _sample(layout, step, generator)
            traced, scale = _by_program(program, numbers, old)
            given = {key: x.clone() for key, x in old.items()}
            weight, grad = given.pop(PARAM), given.pop(GRAD) * scale
            state = CheckedState(given | {STEP.key: given[STEP.key].double() + 1}, update_rule)
            try:
                with Disguise("cpu", layout.device, shape):
                    new = update_rule(weight, grad, state, read_only(group))
                plain = state.with_weight(weight.shape, new)
            except (ArithmeticError, ValueError):  # These numbers are outside its domain.
                continue
            for key, value in traced.items():
                if not _agree(value, plain[key], old[key]):
                    what = "weight" if key == PARAM else repr(key)
                    raise Unfusable(f"gives another {what} when it is traced than on plain tensors")


def _on_host(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_on_host, value))
    if isinstance(value, Tensor) and not (value.is_cpu and type(value) in (Tensor, torch.nn.Parameter)):
        return torch.full(value.shape, _SOME_NUMBER, dtype=torch.float64)
    return value.detach() if isinstance(value, Tensor) else value


def _sample(layout: Layout, step: float, generator: torch.Generator) -> dict[str, Tensor]:
    """The weight, the gradient and the state before an update. Arrays are positive, as second moments are."""

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=layout.dtype)

    sample = {key: 2 * uniform(*_SHAPE) - 1 for key in (PARAM, GRAD)}
    sample[PARAM][0] *= 1e-3  # Beside a large weight, a small update would be lost in the tolerance.
    for key in layout.arrays:
        sample[key] = 0.25 + (uniform(_SHAPE[0], 1) if key in layout.per_row else uniform(*_SHAPE))
    for key, dtype in layout.counters:
        sample[key] = torch.tensor(step - 1 if key == STEP.key else _SOME_NUMBER, dtype=dtype)
    return sample


def _by_program(
    program: Program, numbers: list[float], old: dict[str, Tensor]
) -> tuple[dict[str, Any], float]:
    """The new values, and what the gradient was multiplied by."""
    body, arrays = program.body, [old[key] for key in (*program.body.keys, GRAD)]
    given = [*numbers, *(old[key].item() for key in program.counters), old[GRAD].numel()]
    row, mean = program.row(given, lambda row: [*row, *arrays, None]), None
    if body.row_term is not None:
        mean = body.row_term.call(TENSOR_OPS, [*row, *arrays, None])[0].mean(1, keepdim=True)
    new = dict(zip(body.keys, body.update.call(TENSOR_OPS, [*row, *arrays, mean])))
    return new | dict(zip(program.counters, row[FIRST_COUNTER:])), row[SCALE]


def _agree(traced: Any, plain: Tensor, old: Tensor) -> bool:
    """The bound is wide, since the two round differently and a mistake of the tracer's is no small one."""
    plain, old = plain.double(), old.double()
    is_finite = plain.isfinite()
    change = (plain - old).where(is_finite, 0.0).abs().max()
    is_close = (traced - plain).abs() <= 1e-2 * change + 1e-5 * (plain.abs() + old.abs())
    return bool((is_close | ~is_finite).all())
