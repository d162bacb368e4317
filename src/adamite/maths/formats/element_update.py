"""The update of one element, from stored values to stored values: load, run the traced rule, store.

This is the body of both compiled kernels. The CPU kernel calls it with an `xp` that emits vector
instructions, and the Triton kernel with one that writes source. `scalars` is a row of the step's scalars,
with bools for its conditions. `row_mean` is the mean that a row-wise second moment needs.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from adamite.maths.elementwise import Elementwise, Value
from adamite.maths.formats import storage
from adamite.maths.formats.slots import PARAM
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.program import SCALE, CommonScalars, KernelBody


class Squares(NamedTuple):
    """The three values whose squares `track_norms` sums, or those sums."""

    # The gradient as it is stored, before any scaling.
    grad: Value
    # The change of the weight, before the new weight is rounded.
    update: Value
    # The new weight.
    weight: Value


def step(
    xp: Elementwise,
    formats: Formats,
    body: KernelBody,
    scalars: Sequence[Value],
    stored: Mapping[str, Value],
    grad: Value,
    bits: Value,
    row_mean: Value = None,
) -> tuple[dict[str, Value], Squares | None]:
    """Return the values that replace `stored`, and with `track_norms` the values to be squared and summed.

    An array of the state that the rule only reads is left out, so that it is not written back. `bits` come
    from `rounding.random_bits`. They are only read if some format is stochastic.
    """
    arguments = inputs(xp, formats, body, scalars, stored, grad, row_mean)
    results = body.update.call(xp, arguments)
    if formats.stochastic:
        bits = storage.add_entropy(xp, formats, bits, stored, grad)
    variables = {
        key: xp.cast(new, formats.compute)
        for key, old, new in zip(body.keys, arguments[body.width :], results)
        if new is not old or key == PARAM or key in formats.pair
    }
    new_stored = storage.store(xp, formats, common_of(scalars), stored, variables, bits)
    if not formats.track_norms:
        return new_stored, None
    # The bitcast keeps a compiler from fusing the weight's last product into this difference.
    update = xp.bitcast(variables[PARAM], formats.compute) - storage.load_weight(xp, stored, formats.compute)
    return new_stored, Squares(
        xp.cast(grad, formats.compute),
        update,
        storage.weight_after_store(xp, formats, variables[PARAM], new_stored),
    )


def inputs(
    xp: Elementwise,
    formats: Formats,
    body: KernelBody,
    scalars: Sequence[Value],
    stored: Mapping[str, Value],
    grad: Value,
    row_mean: Value = None,
) -> list[Value]:
    """Load an element, and list the inputs of the body's formulas in their order."""
    variables = storage.load(xp, formats, stored)
    wide_grad = storage.load_gradient(xp, formats, scalars[SCALE], variables, grad)
    return [*scalars, *[variables[key] for key in body.keys], wide_grad, row_mean]


def common_of(scalars: Sequence[Value]) -> CommonScalars:
    """Take the scalars that every rule has from the start of a row of scalars."""
    return CommonScalars._make(scalars[: len(CommonScalars._fields)])
