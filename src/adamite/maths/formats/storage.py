"""How weights and state are stored: load wide, update, round once on store.

`stored` always maps `PARAM` and the key of each array slot to its value as it lies in memory. The
variables are the weight and the rule's own arrays as the rule sees them, by the same keys.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite.maths.elementwise import Elementwise, Value
from adamite.maths.formats import averaging, packing, rounding
from adamite.maths.formats.slots import (
    MASTER_COPY,
    MASTER_REMAINDER,
    PACKED_MOMENTS,
    PARAM,
    SLOTS,
    WEIGHT_EMA,
    StateOptions,
)
from adamite.maths.tracing.program import CommonScalars, KernelBody

SIXTEEN_BIT = torch.bfloat16, torch.float16
_REAL_DTYPES = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
SUPPORTED_DTYPES = {torch.bfloat16, *_REAL_DTYPES, *_REAL_DTYPES.values()}


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return _REAL_DTYPES.get(dtype, dtype)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj().resolve_neg()) if tensor.is_complex() else tensor


def compute_dtype(param: torch.dtype) -> torch.dtype:
    return torch.float64 if real_dtype(param) == torch.float64 else torch.float32


class Formats(NamedTuple):
    """How one parameter's tensors are stored. Complex ones count as pairs of reals."""

    param: torch.dtype
    grad: torch.dtype
    # The key and dtype of each array slot.
    state: tuple[tuple[str, torch.dtype], ...]
    # The keys of the arrays that are rounded stochastically.
    stochastic: tuple[str, ...] = ()
    # The keys of the slots that have one value for each row.
    rowwise: tuple[str, ...] = ()
    # The keys of the rule's first and second moment, if they are packed or Adam's own.
    pair: tuple[str, ...] = ()
    # The key of a 16-bit moment whose bits go into the random ones. See `stirred`.
    stirrer: str | None = None
    # Whether the step sums the squares that `Squares` names.
    is_measured: bool = False

    @property
    def compute(self) -> torch.dtype:
        return torch.float64 if self.param == torch.float64 else torch.float32

    @property
    def stored(self) -> dict[str, torch.dtype]:
        """The dtype of each array that a step writes."""
        return {PARAM: self.param, **dict(self.state)}

    @property
    def is_plain(self) -> bool:
        """Whether nothing is stored but the rule's variables, each in an array of its own."""
        return all([key not in SLOTS for key, _ in self.state])  # noqa: C419


class Squares(NamedTuple):
    """The values whose squares `track_norms` sums, or those sums."""

    # As it is stored, before any scaling.
    grad: Value
    # Before the new weight is rounded.
    update: Value
    weight: Value


def formats_of(
    param: Tensor,
    grad: Tensor,
    arrays: Mapping[str, Tensor],
    options: StateOptions,
    differentiable: bool,
    pair: tuple[str, ...],
    moments: Sequence[str],
    is_measured: bool,
) -> Formats:
    """`moments` are the keys of the rule's arrays that start at zero."""
    state = tuple([(key, real_dtype(array.dtype)) for key, array in arrays.items()])
    stochastic = []
    is_on = not differentiable if options.stochastic_rounding is None else options.stochastic_rounding
    if (
        is_on
        and param.dtype in SIXTEEN_BIT
        and MASTER_COPY.key not in arrays
        and MASTER_REMAINDER.key not in arrays
    ):
        stochastic.append(PARAM)
    # Moments that `state_dtype` has made narrow could never decay if they were rounded to nearest.
    if is_on or options.state_dtype is not None:
        stochastic += [key for key, x in arrays.items() if x.dtype in SIXTEEN_BIT]
    stirrer = moments[0] if moments and moments[0] in stochastic else None
    if PACKED_MOMENTS.key in arrays:
        stochastic.append(PACKED_MOMENTS.key)
    rowwise = tuple([key for key, x in arrays.items() if x.dim() < param.dim()])
    dtypes = real_dtype(param.dtype), real_dtype(grad.dtype)
    return Formats(*dtypes, state, tuple(stochastic), rowwise, pair, stirrer, is_measured)


def _packing(xp: Elementwise) -> Any:
    """A kernel may have a quicker way to the same bits."""
    return getattr(xp, "packing", packing)


def load_weight(xp: Elementwise, stored: Mapping[str, Value], compute: torch.dtype) -> Value:
    weight = stored[PARAM]
    if MASTER_REMAINDER.key in stored:
        return rounding.join(xp, weight, stored[MASTER_REMAINDER.key])
    if MASTER_COPY.key in stored:
        master = stored[MASTER_COPY.key]
        # Compared as bits, since a compiler may drop a round trip through float16.
        rounded = xp.bitcast(xp.cast(master, torch.float16), torch.int16)
        return xp.where(rounded == xp.bitcast(weight, torch.int16), master, xp.cast(weight, compute))
    return xp.cast(weight, compute)


def load(xp: Elementwise, formats: Formats, stored: Mapping[str, Value]) -> dict[str, Value]:
    """The variables."""
    variables = {PARAM: load_weight(xp, stored, formats.compute)}
    if PACKED_MOMENTS.key in stored:
        variables.update(zip(formats.pair, _packing(xp).unpack(xp, stored[PACKED_MOMENTS.key])))
    for key, _ in formats.state:
        if key not in SLOTS:
            variables[key] = xp.cast(stored[key], formats.compute)
    return variables


def load_gradient(
    xp: Elementwise, formats: Formats, scale: Value, old: Mapping[str, Value], grad: Value
) -> Value:
    wide = xp.cast(grad, formats.compute)
    is_packed = PACKED_MOMENTS.key in dict(formats.state)
    return _packing(xp).limit_gradient(xp, scale, old[formats.pair[1]], wide) if is_packed else wide


def stirred(
    xp: Elementwise, formats: Formats, bits: Value, stored: Mapping[str, Value], grad: Value
) -> Value:
    """`rounding.random_bits`, made to depend on the element's gradient and on a 16-bit first moment too.

    Otherwise the same bits would come again whenever a step number does, as in an optimizer that is built
    anew for each round. A wider moment stays out, because its last bits differ between paths. So does the
    weight: it would linger at each value whose bits seldom round it away, which is a bias.
    """
    word = _float_bits(xp, grad)
    if PACKED_MOMENTS.key in formats.stochastic:
        word = word + (xp.cast(stored[PACKED_MOMENTS.key], torch.int32) << (16 + rounding.MOMENT_SHIFT))
    elif formats.stirrer is not None:
        word = word + (_float_bits(xp, stored[formats.stirrer]) << rounding.MOMENT_SHIFT)
    return rounding.stir(xp, bits, word)


def _float_bits(xp: Elementwise, x: Value) -> Value:
    return xp.bitcast(xp.cast(x, torch.float32), torch.int32)


def store(
    xp: Elementwise,
    formats: Formats,
    k: CommonScalars,
    stored: Mapping[str, Value],
    new: Mapping[str, Value],
    bits: Value,
) -> dict[str, Value]:
    """What replaces `stored`. `bits` come from `stirred`, if `formats` needs any."""
    dtypes, values = formats.stored, {}
    # A rounding is unbiased if its nudge is uniform, so all share one. That keeps v's maximum above v.
    nudge = xp.cast(bits >> 16, torch.int32) if formats.stochastic else None
    for key, value in new.items():
        if key in formats.stochastic:
            narrow = rounding.to_bfloat16 if dtypes[key] == torch.bfloat16 else rounding.to_float16
            values[key] = narrow(xp, xp.cast(value, torch.float32), nudge)
        elif key == PARAM and MASTER_REMAINDER.key in stored:
            values[key] = rounding.to_bfloat16(xp, value, rounding.TIES_AWAY)
        elif key in stored:
            values[key] = xp.cast(value, dtypes[key])
    if PACKED_MOMENTS.key in stored and PACKED_MOMENTS.key not in new:
        values[PACKED_MOMENTS.key] = _packing(xp).pack(xp, new[formats.pair[0]], new[formats.pair[1]], bits)
    if MASTER_REMAINDER.key in stored:
        values[MASTER_REMAINDER.key] = rounding.remainder(xp, new[PARAM])
    if MASTER_COPY.key in stored:
        values[MASTER_COPY.key] = new[PARAM]
    if WEIGHT_EMA.key in stored:
        weight = _new_weight(xp, formats, new[PARAM], values)
        values[WEIGHT_EMA.key] = next_average(xp, k, stored, formats.pair, weight, formats.compute)
    return values


def load_average(xp: Elementwise, stored: Mapping[str, Value], pair: Sequence[str], start: Value) -> Value:
    """With `start` wherever it has not started."""
    average = stored[WEIGHT_EMA.key]
    if not xp.may_hold_zero(average):
        return average
    if PACKED_MOMENTS.key in stored:
        return averaging.started(xp, average, xp.cast(stored[PACKED_MOMENTS.key], torch.int32), start)
    # A user may have deleted the moments of a frozen layer.
    second_moment = stored.get(pair[1], average) if pair else average
    return averaging.started(xp, average, xp.cast(second_moment, torch.float32), start)


def next_average(
    xp: Elementwise,
    k: CommonScalars,
    stored: Mapping[str, Value],
    pair: Sequence[str],
    weight: Value,
    compute: torch.dtype,
) -> Value:
    """`stored` is as it was before the update that gave `weight`."""
    start = xp.where(k.ema_copies != 0.0, weight, load_weight(xp, stored, compute))
    return averaging.marked(
        xp, averaging.moved(xp, k.ema_share, load_average(xp, stored, pair, start), weight)
    )


def _new_weight(xp: Elementwise, formats: Formats, exact: Value, rounded: Mapping[str, Value]) -> Value:
    """Without a master, the bits that rounding drops are no part of a 16-bit weight."""
    if formats.param == formats.compute or MASTER_COPY.key in rounded or MASTER_REMAINDER.key in rounded:
        return exact
    return xp.widened(rounded[PARAM])


def inputs(
    xp: Elementwise,
    formats: Formats,
    body: KernelBody,
    row: Sequence[Value],
    stored: Mapping[str, Value],
    grad: Value,
    row_mean: Value = None,
) -> list[Value]:
    """What the body's formulas take, given a row of the table with bools for its conditions."""
    old = load(xp, formats, stored)
    return [*row, *[old[key] for key in body.keys], load_gradient(xp, formats, row[0], old, grad), row_mean]


def step(
    xp: Elementwise,
    formats: Formats,
    body: KernelBody,
    row: Sequence[Value],
    stored: Mapping[str, Value],
    grad: Value,
    bits: Value,
    row_mean: Value = None,
) -> tuple[dict[str, Value], Squares | None]:
    """A whole update, from stored values to stored values. This is the body of every compiled kernel.

    `bits` are `rounding.random_bits`, if `formats` needs any.
    """
    new = body.update.call(xp, inputs(xp, formats, body, row, stored, grad, row_mean))
    if formats.stochastic:
        bits = stirred(xp, formats, bits, stored, grad)
    wide = {key: xp.cast(x, formats.compute) for key, x in zip(body.keys, new)}
    values = store(xp, formats, common_of(row), stored, wide, bits)
    if not formats.is_measured:
        return values, None
    # The cast keeps a compiler from fusing the weight's last product into this difference.
    update = xp.bitcast(wide[PARAM], formats.compute) - load_weight(xp, stored, formats.compute)
    return values, Squares(
        xp.cast(grad, formats.compute), update, _new_weight(xp, formats, wide[PARAM], values)
    )


def common_of(row: Sequence[Value]) -> CommonScalars:
    return CommonScalars._make(row[: len(CommonScalars._fields)])
