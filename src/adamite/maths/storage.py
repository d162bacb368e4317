"""How weights and state are stored: load wide, update, round once on store.

`stored` always maps `PARAM` and the key of each array slot to its value as it lies in memory.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from adamite.maths import averaging, packing, rounding, rule
from adamite.maths.coefficients import Coefficients
from adamite.maths.elementwise import Elementwise, Value
from adamite.maths.rule import Variables
from adamite.maths.slots import (
    EXP_AVG,
    EXP_AVG_SQ,
    MASTER_COPY,
    MASTER_REMAINDER,
    MAX_EXP_AVG_SQ,
    PACKED_MOMENTS,
    SLOTS,
    WEIGHT_EMA,
    Shape,
    StateOptions,
)

PARAM = "param"
# Where each variable of the rule is stored.
VARIABLE_KEYS = Variables(p=PARAM, m=EXP_AVG.key, v=EXP_AVG_SQ.key, v_max=MAX_EXP_AVG_SQ.key)

SIXTEEN_BIT = torch.bfloat16, torch.float16
_REAL_DTYPES = {
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
SUPPORTED_DTYPES = {torch.bfloat16, *_REAL_DTYPES, *_REAL_DTYPES.values()}


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    return _REAL_DTYPES.get(dtype, dtype)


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
        return all([key in VARIABLE_KEYS for key, _ in self.state])  # noqa: C419


def formats_of(
    param: Tensor, grad: Tensor, arrays: Mapping[str, Tensor], options: StateOptions, differentiable: bool
) -> Formats:
    state = tuple([(key, real_dtype(array.dtype)) for key, array in arrays.items()])
    stochastic, rowwise = [], []
    is_on = not differentiable if options.stochastic_rounding is None else options.stochastic_rounding
    if is_on and param.dtype in SIXTEEN_BIT and not any([SLOTS[key].is_master for key in arrays]):  # noqa: C419
        stochastic.append(PARAM)
    # Moments that `state_dtype` has made narrow could never decay if they were rounded to nearest.
    if is_on or options.state_dtype is not None:
        stochastic += [key for key, x in arrays.items() if x.dtype in SIXTEEN_BIT and key in VARIABLE_KEYS]
    if PACKED_MOMENTS.key in arrays:
        stochastic.append(PACKED_MOMENTS.key)
    if options.sparse == "rowwise":
        by_rows = [key for key in arrays if SLOTS[key].shape is Shape.LIKE_PARAM_OR_ROWS]
        rowwise = [key for key in by_rows if arrays[key].dim() < param.dim()]
    return Formats(real_dtype(param.dtype), real_dtype(grad.dtype), state, tuple(stochastic), tuple(rowwise))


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


def load(xp: Elementwise, formats: Formats, stored: Mapping[str, Value]) -> Variables:
    def moment(key: str) -> Value:
        return xp.cast(stored[key], formats.compute) if key in stored else None

    keys, weight = VARIABLE_KEYS, load_weight(xp, stored, formats.compute)
    if PACKED_MOMENTS.key in stored:
        return Variables(weight, *packing.unpack(xp, stored[PACKED_MOMENTS.key]))
    return Variables(weight, moment(keys.m), moment(keys.v), moment(keys.v_max))


def load_gradient(xp: Elementwise, formats: Formats, k: Coefficients, old: Variables, grad: Value) -> Value:
    wide = xp.cast(grad, formats.compute)
    is_packed = PACKED_MOMENTS.key in dict(formats.state)
    return packing.limit_gradient(xp, k.scale, old.v, wide) if is_packed else wide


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
    elif EXP_AVG.key in formats.stochastic:
        word = word + (_float_bits(xp, stored[EXP_AVG.key]) << rounding.MOMENT_SHIFT)
    return rounding.stir(xp, bits, word)


def _float_bits(xp: Elementwise, x: Value) -> Value:
    return xp.bitcast(xp.cast(x, torch.float32), torch.int32)


def store(
    xp: Elementwise,
    formats: Formats,
    k: Coefficients,
    stored: Mapping[str, Value],
    new: Variables,
    bits: Value,
) -> dict[str, Value]:
    """What replaces `stored`. `bits` come from `stirred`, if `formats` needs any."""
    dtypes, values = formats.stored, {}
    # A rounding is unbiased if its nudge is uniform, so all share one. That keeps v's maximum above v.
    nudge = xp.cast(bits >> 16, torch.int32) if formats.stochastic else None
    for key, value in zip(VARIABLE_KEYS, new):
        if key in formats.stochastic:
            narrow = rounding.to_bfloat16 if dtypes[key] == torch.bfloat16 else rounding.to_float16
            values[key] = narrow(xp, xp.cast(value, torch.float32), nudge)
        elif key == PARAM and MASTER_REMAINDER.key in stored:
            values[key] = rounding.to_bfloat16(xp, value, rounding.TIES_AWAY)
        elif key in stored:
            values[key] = xp.cast(value, dtypes[key])
    if PACKED_MOMENTS.key in stored:
        values[PACKED_MOMENTS.key] = packing.pack(xp, new.m, new.v, bits)
    for key, dtype in formats.state:
        if key == WEIGHT_EMA.key:
            values[key] = next_average(xp, k, stored, _new_weight(xp, formats, new.p, values), dtype)
        elif (update := SLOTS[key].update) is not None:
            values[key] = xp.cast(update(xp, k, stored[key], _new_weight(xp, formats, new.p, values)), dtype)
    return values


def load_average(xp: Elementwise, stored: Mapping[str, Value], start: Value) -> Value:
    """With `start` wherever it has not started."""
    average = stored[WEIGHT_EMA.key]
    if not xp.may_hold_zero(average):
        return average
    if PACKED_MOMENTS.key in stored:
        return averaging.started(xp, average, xp.cast(stored[PACKED_MOMENTS.key], torch.int32), start)
    # A user may have deleted the moments of a frozen layer.
    return averaging.started(xp, average, xp.cast(stored.get(EXP_AVG_SQ.key, average), torch.float32), start)


def next_average(
    xp: Elementwise, k: Coefficients, stored: Mapping[str, Value], weight: Value, compute: torch.dtype
) -> Value:
    """`stored` is as it was before the update that gave `weight`."""
    start = xp.where(k.ema_copies != 0.0, weight, load_weight(xp, stored, compute))
    return averaging.marked(xp, averaging.moved(xp, k, load_average(xp, stored, start), weight))


def _new_weight(xp: Elementwise, formats: Formats, exact: Value, rounded: Mapping[str, Value]) -> Value:
    """Without a master, the bits that rounding drops are no part of a 16-bit weight."""
    if formats.param == formats.compute or any([SLOTS[key].is_master for key, _ in formats.state]):  # noqa: C419
        return exact
    # Inductor drops a round trip through a 16-bit float, unless an integer operation stands in between.
    bits = xp.bitcast(rounded[PARAM], torch.int16) | 0
    return xp.cast(xp.bitcast(bits, formats.param), formats.compute)


def step(
    xp: Elementwise,
    formats: Formats,
    k: Coefficients,
    stored: Mapping[str, Value],
    grad: Value,
    bits: Value,
    square: Value = None,
) -> dict[str, Value]:
    """A whole update, from stored values to stored values. This is the body of every compiled kernel.

    `bits` are `rounding.random_bits`, if `formats` needs any.
    """
    old = load(xp, formats, stored)
    new = rule.update(xp, k, old, load_gradient(xp, formats, k, old, grad), square)
    if formats.stochastic:
        bits = stirred(xp, formats, bits, stored, grad)
    return store(xp, formats, k, stored, new, bits)
