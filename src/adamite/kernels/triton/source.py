"""Generates the Triton functions that depend on a program. `device_code` compiles them and calls them.

Each generator returns a function's parameter list and the lines of its body. Those lines may use any name
that `device_code` defines.
"""

from collections.abc import Sequence
from typing import Any

import torch

from adamite.kernels import addresses
from adamite.kernels.triton import abi, quotients
from adamite.kernels.triton.expressions import TYPES, Expression, QuickSourceOps, SourceOps
from adamite.maths.formats import element_update, rounding, storage
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.graph import Formula
from adamite.maths.tracing.program import FIRST_COUNTER, SCALE, KernelBody


class _LoadedBlock:
    """The first lines of a generated function, which load a block of each array and the row of scalars."""

    # `address_row` and `scalars` are pointers, and `grad` is an address. `late_scale` is the header's scale,
    # which is not known until the norm is. `mask` is None if the whole block lies within the tensor.
    PARAMETERS = "address_row, grad, scalars, late_scale, offsets, mask"

    def __init__(self, xp: SourceOps, formats: Formats, body: KernelBody) -> None:
        self._xp, self._formats, self._body = xp, formats, body

        def pointers_to(address: str, dtype: torch.dtype) -> Expression:
            return xp.assign(f"pointers({address}, offsets, {TYPES[dtype]}, ALIGNED)", dtype)

        def load(pointers: Expression) -> Expression:
            return xp.assign(f"tl.load({pointers}, mask)", pointers.dtype)

        self.pointers = {
            key: pointers_to(f"tl.load(address_row + {column})", dtype)
            for column, (key, dtype) in enumerate(formats.stored.items(), addresses.FIRST_ADDRESS)
        }
        self.stored = {key: load(pointers) for key, pointers in self.pointers.items()}
        self.grad = load(pointers_to("grad", formats.grad))
        self.float64_scalars = [
            xp.bitcast(xp.assign(f"tl.load(scalars + {column})", torch.int64), torch.float64)
            for column in range(body.width)
        ]
        self.float64_scalars[SCALE] *= Expression(xp, "late_scale", torch.float64)
        self.scalars = [
            xp.truth(scalar) if column in body.bool_columns else xp.cast(scalar, formats.compute)
            for column, scalar in enumerate(self.float64_scalars)
        ]

    def update(self, mask: str) -> tuple[list[str], element_update.Squares | None]:
        """Write the lines of `element_update.step`. Return those that store the results, and `Squares`."""
        xp, formats, bits = self._xp, self._formats, None

        def as_int32(value: object) -> Any:
            return xp.assign(f"({value}).to({TYPES[torch.int32]})", torch.int32)

        if formats.stochastic:
            elements = as_int32(f"tl.load(address_row + {addresses.FIRST_ELEMENT})") + as_int32("offsets")
            bits = rounding.random_bits(xp, as_int32(self.float64_scalars[FIRST_COUNTER]), elements)
        body = quotients.approximated(formats, self._body)
        new, squares = element_update.step(xp, formats, body, self.scalars, self.stored, self.grad, bits)
        stores = [
            f"tl.store({self.pointers[key]}, {new[key]}, {mask})" for key in self.pointers if key in new
        ]
        return stores, squares


def update_block(formats: Formats, body: KernelBody) -> tuple[str, list[str]]:
    """Generate a function that loads a block of elements, runs `element_update.step` on it, and stores it.

    For `track_norms`, the function takes a second mask and changes only the elements that are `written`. It
    then returns the block's sums of `Squares`.
    """
    xp = SourceOps(formats.compute)
    block = _LoadedBlock(xp, formats, body)
    lines, squares = block.update("written" if formats.track_norms else "mask")
    if squares is None:
        return f"{block.PARAMETERS}, ALIGNED: tl.constexpr", xp.lines + lines
    old_weight = storage.load_weight(xp, block.stored, formats.compute)
    lines += [
        f"update, weight = {squares.update}, {squares.weight}",
        "if written is not None:",
        f"    update, weight = tl.where(written, update, 0.0), tl.where(written, weight, {old_weight})",
        f"return {', '.join(f'masked_sum({x} * {x}, mask)' for x in (squares.grad, 'update', 'weight'))}",
    ]
    return f"{block.PARAMETERS}, written, ALIGNED: tl.constexpr", xp.lines + lines


def quick_update(formats: Formats, body: KernelBody) -> tuple[str, list[str]] | None:
    """Generate a form of `update_block` that has no rare cases, and returns whether it has stored the block.

    It stores nothing if the scalars do not allow its approximate quotients, or if an element is beyond the
    range of packed moments. What it does store has the bits that `update_block` would give.

    Return None if no quotient is approximate. Beside exact ones, the test would take too many registers.
    """
    if not quotients.approximable(formats, body):
        return None
    xp = QuickSourceOps(formats.compute)
    block = _LoadedBlock(xp, formats, body)
    loads = xp.lines
    stores, _ = block.update("is_stored")
    # The elements are tested last and all together, because each such test makes the threads wait.
    passes = f"instructions.all_of({' & '.join(xp.element_tests)})" if xp.element_tests else "True"
    rest = [*xp.lines[len(loads) :], f"is_stored = {passes}", *stores]
    lines = [*loads, "is_stored = False", f"if {' & '.join(xp.scalar_tests)}:", *(f"    {x}" for x in rest)]
    return f"{block.PARAMETERS}, ALIGNED: tl.constexpr", [*lines, "return is_stored"]


def sum_block(formats: Formats, body: KernelBody, stage: int) -> tuple[str, list[str]]:
    """Generate a function that loads a block of elements, and stores its part of each of a stage's sums."""
    xp = SourceOps(formats.compute)
    block = _LoadedBlock(xp, formats, body)
    inputs = element_update.inputs(xp, formats, body, block.scalars, block.stored, block.grad)
    terms = body.sum_stages[stage].call(xp, inputs)
    stores = [
        f"tl.store(first_sum + {index} * block_count.to(tl.int64), as_word(masked_sum({term}, mask)))"
        for index, term in enumerate(terms)
    ]
    return f"{block.PARAMETERS}, first_sum, block_count, ALIGNED: tl.constexpr", xp.lines + stores


def tick(formula: Formula, number_count: int, counter_dtypes: Sequence[torch.dtype]) -> tuple[str, list[str]]:
    """Generate a function that evaluates `Program.scalars`, with one lane for each parameter.

    It stores the row of scalars where `is_live` is set, and the new counters where `advances` is.
    """
    # The formula takes the group's numbers, the counters, the full tensor's size, and the sums.
    xp, sum_count = SourceOps(), len(formula.inputs) - number_count - len(counter_dtypes) - 1

    def float64(text: str) -> Expression:
        return xp.assign(text, torch.float64)

    counters = [
        xp.assign(f"tl.load(record + {column}).to(tl.pointer_type({TYPES[dtype]}))", dtype)
        for column, dtype in enumerate(counter_dtypes, abi.FIRST_COUNTER_ADDRESS)
    ]
    inputs = [float64(f"group_number(numbers, widths, {index})") for index in range(number_count)]
    inputs += [
        xp.cast(xp.assign(f"tl.load({counter})", counter.dtype), torch.float64) for counter in counters
    ]
    inputs.append(float64(f"tl.load(record + {abi.FULL_SIZE}).to(tl.float64)"))
    inputs += [float64(f"tl.load(sums + param * {sum_count} + {index})") for index in range(sum_count)]

    scalars: list[Any] = [*map(xp.variable, formula.call(xp, inputs))]
    scalars = [xp.number(scalar) if scalar.dtype == torch.bool else scalar for scalar in scalars]
    scalars[SCALE] *= float64("unscale")
    stores = [
        f"tl.store({counter}, {xp.cast(count, counter.dtype)}, advances)"
        for counter, count in zip(counters, scalars[FIRST_COUNTER:])
    ]
    for column, scalar in enumerate(scalars):
        word = xp.bitcast(scalar, torch.int64)
        stores.append(f"tl.store(scalar_rows + param * {len(scalars)} + {column}, {word}, is_live)")
    return "record, numbers, widths, unscale, param, scalar_rows, sums, is_live, advances", xp.lines + stores
