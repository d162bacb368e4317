"""Updating 16-bit or packed pieces that lie end to end in float32 scratch memory.

Such pieces have to be widened into scratch memory anyway. Joined there, they need one operator for each step
of the rounding, however many they are, and usually for each step of the rule too.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite import _torch
from adamite.kernels import memory
from adamite.kernels.batch import ParamTensors
from adamite.kernels.tensor_ops import packed, stochastic
from adamite.maths.formats import storage
from adamite.maths.formats.dtypes import SIXTEEN_BIT
from adamite.maths.formats.slots import GRAD, PACKED_MOMENTS, PARAM, SLOTS
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.program import CommonScalars


def can_be_joined(formats: Formats, shares_scalars: bool) -> bool:
    """Tell whether only the rule's variables are stored, and some of them are packed or 16-bit."""
    if PACKED_MOMENTS.key in formats.stored:
        return shares_scalars and formats.stored.keys() & SLOTS.keys() == {PACKED_MOMENTS.key}
    dtypes = set(formats.stored.values())
    return formats.is_plain and dtypes != {torch.float32} and dtypes <= {torch.float32, *SIXTEEN_BIT}


class _Layout(NamedTuple):
    """The places of a bucket in the scratch memory."""

    # One flat tensor for each key, and each piece's part of it.
    lines: dict[str, Tensor]
    views: dict[str, Sequence[Tensor]]
    # The int32 memory for the random bits.
    bits: Tensor


class JoinedUpdate:
    """Updates one bucket after another during a step, all in the same scratch memory.

    Args:
        formats: The formats that all pieces have.
        keys: The keys of the variables, in the order in which the schedule takes them.
    """

    def __init__(self, formats: Formats, keys: Sequence[str]) -> None:
        self._formats, self._keys, dtypes = formats, keys, formats.stored
        self._is_packed = PACKED_MOMENTS.key in dtypes
        # Unpacked moments exist only joined, so beside them every other array is joined too.
        self._written = [key for key, dtype in dtypes.items() if self._is_packed or dtype in SIXTEEN_BIT]
        self._joins_all = len(self._written) == len(dtypes)
        self._scratch: Tensor | None = None
        # Making the views takes longer than a small operator, and a model repeats its shapes.
        self._layouts: dict[Hashable, _Layout] = {}

    def run(
        self,
        pieces: Sequence[ParamTensors],
        common: CommonScalars,
        run_on_tensors: Callable[..., Any] | None,
        run_on_lists: Callable[..., Any] | None = None,
    ) -> None:
        """Load a bucket, run the schedule on it, and store it.

        Args:
            pieces: The bucket.
            common: Its `step` may be a tensor with an element for each piece.
            run_on_tensors: Runs the schedule on one tensor for each variable. It is None if the pieces'
                scalars may differ.
            run_on_lists: Runs it on a list of pieces for each variable. A single piece does not need this.
        """
        formats = self._formats
        params, grads, arrays, _, _, _ = zip(*pieces)
        sources = {PARAM: params, GRAD: grads, **dict(zip(arrays[0], zip(*map(dict.values, arrays))))}
        lines, views, bits = self._layout_for(params)
        for key, targets in views.items():
            _torch.foreach.copy_(targets, sources[key])
        if formats.stochastic:
            moment = lines.get(PACKED_MOMENTS.key if self._is_packed else formats.entropy_key or "")
            stochastic.write_random_bits(bits, pieces, common.step, lines[GRAD], moment)

        variables = dict(lines)
        if self._is_packed:
            moments = packed.UNPACKING.packing.unpack(packed.UNPACKING, lines[PACKED_MOMENTS.key])
            variables.update(zip(formats.pair, moments))
            variables[GRAD] = storage.load_gradient(
                packed.UNPACKING, formats, common.scale, variables, lines[GRAD]
            )
        if run_on_tensors and self._joins_all:
            run_on_tensors(*map(variables.get, self._keys), variables[GRAD])
        else:
            lists = [*map((sources | views).__getitem__, self._keys), views[GRAD]]
            if run_on_lists:
                run_on_lists(*lists)
            elif run_on_tensors:
                run_on_tensors(*[piece for (piece,) in lists])

        if formats.stochastic:
            stochastic.round_(formats, variables, bits)
        if self._is_packed:
            lines[PACKED_MOMENTS.key].copy_(variables[PACKED_MOMENTS.key])
        for key in self._written:
            _torch.foreach.copy_(sources[key], views[key])

    def _layout_for(self, params: Sequence[Tensor]) -> _Layout:
        shapes = (*map(Tensor.size, params), *map(Tensor.stride, params))
        if (layout := self._layouts.get(shapes)) is not None:
            return layout
        keys = [GRAD, *self._written]
        *offsets, size = accumulate(map(Tensor.numel, params), initial=0)
        if self._scratch is None or self._scratch.shape[1] < size:
            # The old memory goes first, so that the peak holds only the new.
            self._scratch, self._layouts = None, {}
            self._scratch = params[0].new_empty((len(keys) + 1, size), dtype=torch.float32)
        *floats, bits = self._scratch[:, :size].unbind()
        lines = dict(zip(keys, floats))
        views: dict[str, Sequence[Tensor]] = dict(zip(keys, _views(self._scratch[:-1], params, offsets)))
        if self._is_packed:
            codes = lines[PACKED_MOMENTS.key].view(torch.int16)[:size]
            lines[PACKED_MOMENTS.key] = codes
            (views[PACKED_MOMENTS.key],) = _views(codes[None], params, offsets)
        layout = self._layouts[shapes] = _Layout(lines, views, bits.view(torch.int32))
        return layout


def _views(matrix: Tensor, params: Sequence[Tensor], offsets: Sequence[int]) -> list[Sequence[Tensor]]:
    """For each line of a matrix, list a view that is shaped like each parameter and starts at its offset.

    The views have the memory order of the parameters, so that copies to and from them need not transpose.
    """
    count, width, first, by_param = len(matrix), matrix.stride(0), matrix.storage_offset(), []
    for param, offset in zip(params, offsets):
        template = param if memory.is_dense(param) else torch.empty_like(param, device="meta")
        stack = matrix.as_strided((count, *param.shape), (width, *template.stride()), first + offset)
        by_param.append(stack.unbind())
    return [*zip(*by_param)]
