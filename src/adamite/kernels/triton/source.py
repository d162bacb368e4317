"""The generated functions of the programs. Each comes as its parameters and the lines of its body."""

from collections.abc import Sequence
from typing import Any

import torch

from adamite.kernels import addresses
from adamite.kernels.triton import layout
from adamite.kernels.triton.expressions import TYPES, Expression, SourceOps
from adamite.maths.formats import element_update, rounding, storage
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.graph import Formula
from adamite.maths.tracing.program import FIRST_COUNTER, SCALE, KernelBody


class _Block:
    """The lines that load a block of elements.

    `row` and `k` point at the parameter's addresses and scalars, and `grad` is its gradient's address.
    """

    PARAMETERS = "row, grad, k, late_scale, offsets, mask"

    def __init__(self, formats: Formats, body: KernelBody) -> None:
        self.xp = xp = SourceOps(formats.compute)

        def pointers(address: str, dtype: torch.dtype) -> Expression:
            return xp.assign(f"pointers({address}, offsets, {TYPES[dtype]}, ALIGNED)", dtype)

        def load(place: Expression) -> Expression:
            return xp.assign(f"tl.load({place}, mask)", place.dtype)

        self.places = {
            key: pointers(f"tl.load(row + {column})", dtype)
            for column, (key, dtype) in enumerate(formats.stored.items(), addresses.FIRST_ADDRESS)
        }
        self.stored = {key: load(place) for key, place in self.places.items()}
        self.grad = load(pointers("grad", formats.grad))
        self.wide = [
            xp.bitcast(xp.assign(f"tl.load(k + {i})", torch.int64), torch.float64) for i in range(body.width)
        ]
        self.wide[SCALE] *= Expression(xp, "late_scale", torch.float64)
        self.row = [
            xp.truth(x) if i in body.bool_columns else xp.cast(x, formats.compute)
            for i, x in enumerate(self.wide)
        ]


def update_block(formats: Formats, body: KernelBody) -> tuple[str, list[str]]:
    """Load a block of elements, run `element_update.step` on it, and store it.

    With `track_norms`, only the `written` elements change, and it returns `Squares`.
    """
    block, bits = _Block(formats, body), None
    xp = block.xp

    def word(value: object) -> Expression:
        return xp.assign(f"({value}).to({TYPES[torch.int32]})", torch.int32)

    if formats.stochastic:
        elements = word(f"tl.load(row + {addresses.FIRST_ELEMENT}) + offsets")
        bits = rounding.random_bits(xp, word(block.wide[FIRST_COUNTER]), elements)
    new, squares = element_update.step(xp, formats, body, block.row, block.stored, block.grad, bits)
    mask = "mask" if squares is None else "written"
    lines = [f"tl.store({place}, {new[key]}, {mask})" for key, place in block.places.items()]
    if squares is None:
        return f"{block.PARAMETERS}, ALIGNED: tl.constexpr", xp.lines + lines
    old = storage.load_weight(xp, block.stored, formats.compute)
    lines += [
        f"update, weight = {squares.update}, {squares.weight}",
        "if written is not None:",
        f"    update, weight = tl.where(written, update, 0.0), tl.where(written, weight, {old})",
        f"return {', '.join(f'total_of({x} * {x}, mask)' for x in (squares.grad, 'update', 'weight'))}",
    ]
    return f"{block.PARAMETERS}, written, ALIGNED: tl.constexpr", xp.lines + lines


def sum_block(formats: Formats, body: KernelBody, stage: int) -> tuple[str, list[str]]:
    """Load a block of elements, and store its part of each of a stage's sums."""
    block = _Block(formats, body)
    inputs = element_update.inputs(block.xp, formats, body, block.row, block.stored, block.grad)
    terms = body.sum_stages[stage].call(block.xp, inputs)
    stores = [
        f"tl.store(own + {i} * blocks.to(tl.int64), as_word(total_of({x}, mask)))"
        for i, x in enumerate(terms)
    ]
    return f"{block.PARAMETERS}, own, blocks, ALIGNED: tl.constexpr", block.xp.lines + stores


def tick(scalars: Formula, numbers: int, counters: Sequence[torch.dtype]) -> tuple[str, list[str]]:
    """Compute each parameter's row of the table, and store its counters, whose dtypes are given."""
    xp, sums = SourceOps(), len(scalars.inputs) - numbers - len(counters) - 1
    places = [
        xp.assign(f"tl.load(row + {column}).to(tl.pointer_type({TYPES[dtype]}))", dtype)
        for column, dtype in enumerate(counters, layout.FIRST_COUNTER_ADDRESS)
    ]
    inputs = [xp.assign(f"group_number(group, widths, {index})", torch.float64) for index in range(numbers)]
    inputs += [xp.cast(xp.assign(f"tl.load({place})", place.dtype), torch.float64) for place in places]
    inputs.append(xp.assign(f"tl.load(row + {layout.WHOLE_SIZE}).to(tl.float64)", torch.float64))
    inputs += [xp.assign(f"tl.load(sums + entry * {sums} + {index})", torch.float64) for index in range(sums)]

    row: list[Any] = [*map(xp.variable, scalars.call(xp, inputs))]
    row = [xp.number(x) if x.dtype == torch.bool else x for x in row]
    row[SCALE] *= xp.assign("unscale", torch.float64)
    stores = [
        f"tl.store({place}, {xp.cast(x, place.dtype)}, advances)"
        for place, x in zip(places, row[FIRST_COUNTER:])
    ]
    for column, x in enumerate(row):
        stores.append(f"tl.store(table + entry * {len(row)} + {column}, {xp.bitcast(x, torch.int64)}, live)")
    return "row, group, widths, unscale, entry, table, sums, live, advances", xp.lines + stores
