"""The source of `update_block`: load a block of elements, run `maths.storage.step` on it, and store it."""

import torch

from adamite.kernels import tables
from adamite.kernels.triton.expressions import TYPES, Expression, SourceOps
from adamite.maths import rounding, storage
from adamite.maths.coefficients import Coefficients
from adamite.maths.storage import Formats

# `row` and `k` point at the parameter's rows of the two tables, and `grad` is its gradient's address.
PARAMETERS = "row, grad, k, late_scale, offsets, mask, ALIGNED: tl.constexpr"


def update_block(formats: Formats) -> list[str]:
    """The lines of its body."""
    xp, columns = SourceOps(), tables.address_columns(formats)

    def from_row(column: str) -> str:
        return f"tl.load(row + {columns.index(column)})"

    def scalar(name: str) -> Expression:
        return xp.assign(f"tl.load(k + {tables.COLUMN[name]})", torch.float64)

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
        bits = rounding.random_bits(xp, word(scalar("step")), word(from_row("position")), elements)
    new = storage.step(xp, formats, k, stored, grad, bits)
    return [*xp.lines, *(f"tl.store({place}, {new[key]}, mask)" for key, place in places.items())]
