"""The generated functions of the programs. Each comes as its parameters and the lines of its body."""

from collections.abc import Sequence
from typing import Any

import torch

from adamite.kernels import tables
from adamite.kernels.triton import layout
from adamite.kernels.triton.expressions import TYPES, Expression, SourceOps
from adamite.maths import rounding, storage
from adamite.maths.coefficients import SWITCHES, Algorithm, Clock, Coefficients, Hyperparameters, coefficients
from adamite.maths.storage import Formats


def update_block(formats: Formats) -> tuple[str, list[str]]:
    """Load a block of elements, run `maths.storage.step` on it, and store it.

    `row` and `k` point at the parameter's addresses and coefficients, and `grad` is its gradient's address.
    """
    xp, columns = SourceOps(), tables.address_columns(formats)

    def from_row(column: str) -> str:
        return f"tl.load(row + {columns.index(column)})"

    def scalar(name: str) -> Expression:
        return xp.bitcast(xp.assign(f"tl.load(k + {tables.COLUMN[name]})", torch.int64), torch.float64)

    def pointers(address: str, dtype: torch.dtype) -> Expression:
        return xp.assign(f"pointers({address}, offsets, {TYPES[dtype]}, ALIGNED)", dtype)

    def load(place: Expression) -> Expression:
        return xp.assign(f"tl.load({place}, mask)", place.dtype)

    def word(value: object) -> Expression:
        return xp.assign(f"({value}).to({TYPES[torch.int32]})", torch.int32)

    places = {key: pointers(from_row(key), dtype) for key, dtype in formats.stored.items()}
    stored, grad = {key: load(place) for key, place in places.items()}, load(pointers("grad", formats.grad))
    wide = {name: scalar(name) for name in Coefficients._fields}
    wide["scale"] *= Expression(xp, "late_scale", torch.float64)
    k = Coefficients(**{name: xp.cast(value, formats.compute) for name, value in wide.items()})
    bits = None
    if formats.stochastic:
        elements = word(f"{from_row('first_element')} + offsets")
        bits = rounding.random_bits(xp, word(scalar("step")), elements)
    new = storage.step(xp, formats, k, stored, grad, bits)
    stores = [f"tl.store({place}, {new[key]}, mask)" for key, place in places.items()]
    return "row, grad, k, late_scale, offsets, mask, ALIGNED: tl.constexpr", xp.lines + stores


def tick(algorithm: Algorithm, counters: Sequence[torch.dtype]) -> tuple[str, list[str]]:
    """Advance the counters, whose dtypes are given, and run `maths.coefficients` on them.

    `row`, `group` and `k` point at each parameter's row, hyperparameters and coefficients.
    """
    xp = SourceOps()
    hyper = Hyperparameters._make(
        xp.assign(f"hyperparameter(group, widths, {index})", torch.float64)
        for index in range(len(Hyperparameters._fields))
    )
    places = [
        xp.assign(f"tl.load(row + {column}).to(tl.pointer_type({TYPES[dtype]}))", dtype)
        for column, dtype in enumerate(counters, layout.FIRST_COUNTER_ADDRESS)
    ]
    step, *product = [xp.assign(f"tl.load({place})", place.dtype) for place in places]

    clock: Any = Clock(xp.cast(step, torch.float64) + 1)
    if algorithm.momentum_schedule:
        mu: Any = algorithm.momentum_schedule(clock.step, hyper)
        # Rounded as it will be stored, so that a resumed run sees the same number.
        clock = Clock(clock.step, xp.cast(product[0] * xp.cast(mu, product[0].dtype), torch.float64))
    k = _coefficients_for_any_switches(xp, algorithm, clock, hyper, SWITCHES)
    k = k._replace(scale=k.scale * xp.assign("unscale", torch.float64))

    stores = [
        f"tl.store({place}, {xp.cast(value, place.dtype)}, live)" for place, value in zip(places, clock)
    ]
    words = [xp.bitcast(xp.number(x), torch.int64) for x in (*k, *clock)]
    stores += [f"tl.store(k + {column}, {word}, live)" for column, word in enumerate(words)]
    return "row, group, widths, unscale, k, live", xp.lines + stores


def _coefficients_for_any_switches(
    xp: SourceOps, algorithm: Algorithm, clock: Clock, hyper: Any, switches: Sequence[str]
) -> Any:
    """`coefficients` branches on the switches, and groups may differ in them, so both ways are written."""
    if not switches:
        return Coefficients._make(map(xp.number, coefficients(algorithm, clock, hyper)))
    name, *rest = switches
    on, off = (
        _coefficients_for_any_switches(xp, algorithm, clock, hyper._replace(**{name: value}), rest)
        for value in (True, False)
    )
    is_on = getattr(hyper, name) != 0
    return Coefficients._make(x if x is y else xp.where(is_on, x, y) for x, y in zip(on, off))
