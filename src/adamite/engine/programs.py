"""The program and the storage formats of one parameter, which follow from its slots."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from adamite.kernels.batch import Entry, Options, Settings
from adamite.maths.formats.slots import PACKED_MOMENTS, SLOTS, Shape, Slot, moment_dtype
from adamite.maths.formats.storage import Formats, compute_dtype, formats_of
from adamite.maths.tracing.program import Layout, Program


def keys_by_kind(slots: Sequence[Slot]) -> tuple[tuple[str, ...], ...]:
    """Those of the arrays, of the other entries, and of the counters."""
    kinds = (Shape.LIKE_PARAM, Shape.LIKE_PARAM_OR_ROWS), (Shape.OTHER,), (Shape.SCALAR,)
    return tuple([tuple([slot.key for slot in slots if slot.shape in kind]) for kind in kinds])


def formats_for(entry: Entry, slots: Iterable[Slot], options: Options) -> Formats:
    pair = options.rule.pair if PACKED_MOMENTS.key in entry.arrays else options.rule.traits.moments
    moments = [slot.key for slot in slots if slot.key in entry.arrays and slot.dtype is moment_dtype]
    given = entry.param, entry.grad, entry.arrays, options.state, options.differentiable, pair, moments
    return formats_of(*given, bool(options.track_norms))


def program_and_formats(
    entry: Entry,
    counters: Mapping[str, Tensor],
    slots: Sequence[Slot],
    settings: Settings,
    shape: Sequence[int],
) -> tuple[Program, Formats]:
    formats, dtypes = formats_for(entry, slots, settings.options), [x.dtype for x in counters.values()]
    return program_for(entry.param, slots, formats.rowwise, dtypes, settings, shape), formats


def program_for(
    param: Tensor,
    slots: Sequence[Slot],
    per_row: tuple[str, ...],
    counter_dtypes: Iterable[torch.dtype],
    settings: Settings,
    shape: Sequence[int],
) -> Program:
    rule, (stored, others, counters) = settings.options.rule, keys_by_kind(slots)
    arrays = (
        *(rule.pair if PACKED_MOMENTS.key in stored else ()),
        *(key for key in stored if key not in SLOTS),
    )
    layout = Layout(
        compute_dtype(param.dtype), param.device, arrays, per_row, (*zip(counters, counter_dtypes),), others
    )
    return rule.program(layout, shape, settings.group)
