"""Which formats a parameter has, and how its values are loaded and stored in them.

`stored` always maps `PARAM` and the key of each array slot to its value as it lies in memory. `variables`
holds the weight and the rule's own arrays as the rule sees them, in the compute dtype. A value is a tensor,
or a variable of the kernel that `xp` is generating.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite.maths.elementwise import Elementwise, Value
from adamite.maths.formats import averaging, master_bits, packing, rounding
from adamite.maths.formats.dtypes import SIXTEEN_BIT, real_dtype
from adamite.maths.formats.slots import (
    MASTER_COPY,
    MASTER_REMAINDER,
    PACKED_MOMENTS,
    PARAM,
    SLOTS,
    WEIGHT_EMA,
    StateOptions,
)
from adamite.maths.tracing.program import CommonScalars


class Formats(NamedTuple):
    """How all tensors of one parameter are stored. Complex tensors count as pairs of reals.

    It is hashable, and a compiled kernel is specialized for one value of it.
    """

    param: torch.dtype
    grad: torch.dtype
    # The key and dtype of each array slot. The keys show whether there is a master, an EMA or packing.
    state: tuple[tuple[str, torch.dtype], ...]
    # The keys of the arrays that are rounded stochastically.
    stochastic: tuple[str, ...] = ()
    # The keys of the arrays that have one value for each row.
    rowwise: tuple[str, ...] = ()
    # The keys of the rule's first and second moment, if they are packed or are Adam's own.
    pair: tuple[str, ...] = ()
    # The key of the 16-bit moment that `add_entropy` mixes into the random bits.
    entropy_key: str | None = None
    # Whether the update also sums the squares that `element_update.Squares` lists.
    track_norms: bool = False

    @property
    def compute(self) -> torch.dtype:
        """The dtype in which the rule runs."""
        return torch.float64 if self.param == torch.float64 else torch.float32

    @property
    def stored(self) -> dict[str, torch.dtype]:
        """The dtype of each array that a step writes, by key."""
        return {PARAM: self.param, **dict(self.state)}

    @property
    def is_plain(self) -> bool:
        """Whether only the rule's variables are stored, each in an array of its own, however rounded."""
        return all([key not in SLOTS for key, _ in self.state])  # noqa: C419


def formats_of(
    param: Tensor,
    grad: Tensor,
    arrays: Mapping[str, Tensor],
    options: StateOptions,
    differentiable: bool,
    pair: tuple[str, ...],
    zero_initialized: Sequence[str],
    track_norms: bool,
) -> Formats:
    """Describe how a parameter's tensors are stored, and decide which of them are rounded stochastically.

    `zero_initialized` has the keys of the rule's arrays that start at zero.
    """
    state = tuple([(key, real_dtype(array.dtype)) for key, array in arrays.items()])
    is_stochastic = not differentiable if options.stochastic_rounding is None else options.stochastic_rounding
    has_master = MASTER_COPY.key in arrays or MASTER_REMAINDER.key in arrays
    stochastic = []
    if is_stochastic and param.dtype in SIXTEEN_BIT and not has_master:
        stochastic.append(PARAM)
    # Moments that `state_dtype` has made narrow could never decay if they were rounded to nearest.
    if is_stochastic or options.state_dtype is not None:
        stochastic += [key for key, array in arrays.items() if array.dtype in SIXTEEN_BIT]
    entropy_key = zero_initialized[0] if zero_initialized and zero_initialized[0] in stochastic else None
    if PACKED_MOMENTS.key in arrays:
        stochastic.append(PACKED_MOMENTS.key)
    rowwise = tuple([key for key, array in arrays.items() if array.dim() < param.dim()])
    dtypes = real_dtype(param.dtype), real_dtype(grad.dtype)
    return Formats(*dtypes, state, tuple(stochastic), rowwise, pair, entropy_key, track_norms)


def load(xp: Elementwise, formats: Formats, stored: Mapping[str, Value]) -> dict[str, Value]:
    """Decode the stored values into the rule's variables."""
    variables = {PARAM: load_weight(xp, stored, formats.compute)}
    if PACKED_MOMENTS.key in stored:
        variables.update(zip(formats.pair, _packing(xp).unpack(xp, stored[PACKED_MOMENTS.key])))
    for key, _ in formats.state:
        if key not in SLOTS:
            variables[key] = xp.cast(stored[key], formats.compute)
    return variables


def load_weight(xp: Elementwise, stored: Mapping[str, Value], compute: torch.dtype) -> Value:
    """Return the weight in the compute dtype, with the extra bits of its master if it has one."""
    weight = stored[PARAM]
    if MASTER_REMAINDER.key in stored:
        return master_bits.join(xp, weight, stored[MASTER_REMAINDER.key])
    if MASTER_COPY.key in stored:
        # A copy that does not round to the weight is stale, and is ignored. The two are compared as bits,
        # because a compiler may drop a round trip through float16.
        master = stored[MASTER_COPY.key]
        rounded = xp.bitcast(xp.cast(master, torch.float16), torch.int16)
        return xp.where(rounded == xp.bitcast(weight, torch.int16), master, xp.cast(weight, compute))
    return xp.cast(weight, compute)


def load_gradient(
    xp: Elementwise, formats: Formats, scale: Value, variables: Mapping[str, Value], grad: Value
) -> Value:
    """Return the gradient in the compute dtype, limited to what packed moments can hold but not scaled."""
    wide = xp.cast(grad, formats.compute)
    is_packed = PACKED_MOMENTS.key in dict(formats.state)
    return _packing(xp).limit_gradient(xp, scale, variables[formats.pair[1]], wide) if is_packed else wide


def store(
    xp: Elementwise,
    formats: Formats,
    common: CommonScalars,
    stored: Mapping[str, Value],
    variables: Mapping[str, Value],
    bits: Value,
) -> dict[str, Value]:
    """Encode the rule's new variables, and return the values that replace `stored`.

    `bits` come from `add_entropy`, and are only read if some format is stochastic.
    """
    dtypes, encoded = formats.stored, {}
    # A rounding is unbiased if its nudge is uniform, so all arrays share one. That keeps v's maximum above v.
    nudge = xp.cast(bits >> 16, torch.int32) if formats.stochastic else None
    for key, value in variables.items():
        if key in formats.stochastic:
            narrow = rounding.to_bfloat16 if dtypes[key] == torch.bfloat16 else rounding.to_float16
            encoded[key] = narrow(xp, xp.cast(value, torch.float32), nudge)
        elif key == PARAM and MASTER_REMAINDER.key in stored:
            encoded[key] = rounding.to_bfloat16(xp, value, rounding.TIES_AWAY)
        elif key in stored:
            encoded[key] = xp.cast(value, dtypes[key])
    # The tensor-op paths may have packed the moments already.
    if PACKED_MOMENTS.key in stored and PACKED_MOMENTS.key not in variables:
        m, v = variables[formats.pair[0]], variables[formats.pair[1]]
        encoded[PACKED_MOMENTS.key] = _packing(xp).pack(xp, m, v, bits)
    if MASTER_REMAINDER.key in stored:
        encoded[MASTER_REMAINDER.key] = master_bits.remainder(xp, variables[PARAM])
    if MASTER_COPY.key in stored:
        encoded[MASTER_COPY.key] = variables[PARAM]
    if WEIGHT_EMA.key in stored:
        weight = weight_after_store(xp, formats, variables[PARAM], encoded)
        encoded[WEIGHT_EMA.key] = next_average(xp, common, stored, formats.pair, weight, formats.compute)
    return encoded


def weight_after_store(
    xp: Elementwise, formats: Formats, exact: Value, encoded: Mapping[str, Value]
) -> Value:
    """Return the weight that the next load will see. Without a master, a 16-bit weight has been rounded."""
    if formats.param == formats.compute or MASTER_COPY.key in encoded or MASTER_REMAINDER.key in encoded:
        return exact
    return xp.widened(encoded[PARAM])


def next_average(
    xp: Elementwise,
    common: CommonScalars,
    stored: Mapping[str, Value],
    pair: Sequence[str],
    new_weight: Value,
    compute: torch.dtype,
) -> Value:
    """Move the EMA towards the new weight, and encode it. `stored` has the values from before the update."""
    start = xp.where(common.ema_copies != 0.0, new_weight, load_weight(xp, stored, compute))
    average = averaging.load_average(xp, stored, pair, start)
    return averaging.encode(xp, averaging.lerp(xp, common.ema_share, average, new_weight))


def add_entropy(
    xp: Elementwise, formats: Formats, bits: Value, stored: Mapping[str, Value], grad: Value
) -> Value:
    """Make `rounding.random_bits` depend on the element's gradient, and on a 16-bit first moment too.

    Otherwise the same bits would come again whenever a step number does, as in an optimizer that is built
    anew for each round. A wider moment is left out, because its last bits differ between paths. The weight is
    left out because it would linger at each value whose bits seldom round it away, which is a bias.
    """
    entropy = _float_bits(xp, grad)
    if PACKED_MOMENTS.key in formats.stochastic:
        entropy = entropy + (xp.cast(stored[PACKED_MOMENTS.key], torch.int32) << (16 + rounding.MOMENT_SHIFT))
    elif formats.entropy_key is not None:
        entropy = entropy + (_float_bits(xp, stored[formats.entropy_key]) << rounding.MOMENT_SHIFT)
    return rounding.mix_in(xp, bits, entropy)


def _float_bits(xp: Elementwise, value: Value) -> Value:
    return xp.bitcast(xp.cast(value, torch.float32), torch.int32)


def _packing(xp: Elementwise) -> Any:
    """Return the `packing` module, or the quicker functions with the same results that `xp` has for it."""
    return getattr(xp, "packing", packing)
