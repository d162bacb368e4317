"""The host's side of the GPU step: it makes the tables, and launches the programs."""

import math
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adamite.kernels import devices, obstacles
from adamite.kernels.batch import Batch, ParamTensors
from adamite.kernels.kernel import Kernel, Scalars
from adamite.kernels.param import Param
from adamite.kernels.safeguards import NO_SCALE_OR_SKIP, Safeguards, ScaleAndSkip
from adamite.kernels.scalars import HostScalars
from adamite.kernels.triton import layout, uploads
from adamite.kernels.triton.layout import HEADER_WORD, Header
from adamite.maths.formats.element_update import Squares
from adamite.maths.tracing.groups import GroupNumbers


class _Resident(NamedTuple):
    """The tables that stay on the device, and the programs' scratch memory."""

    rows: Tensor
    owners: Tensor
    partials: Tensor
    scalars: Tensor


class Triton(Kernel):
    """Takes any mix of formats on one device. If the counters stay there, its clock program advances them."""

    name = "triton"
    takes_addresses = True

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        return obstacles.to_raw_memory(param, tensors, counters) or obstacles.to_aligned_access(tensors)

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        from adamite.kernels.triton import programs

        super().__init__(params, batch)
        self._programs, self._count = programs, len(params)
        self._device, self._device_index = batch.params[0].device, batch.params[0].get_device()
        self._rows = layout.Rows(params, batch, self)
        by_dtype = self._rows.blocks_by_grad_dtype
        # Even a dtype whose tensors are all empty gets a program, so that some program completes the norm.
        shares = [min(max(end - first, 1), layout.NORM_PROGRAMS) for first, end in by_dtype.values()]
        self._norm_starts = list(accumulate(shares, initial=0))
        launches = [
            (key, x) for key, blocks in self._rows.blocks_by_format.items() for x in blocks.launches()
        ]
        self._formats, self._blocks = [formats for formats, _ in launches], [blocks for _, blocks in launches]
        self._updates = [programs.update_variant(self._device, x, self.program.body) for x in self._formats]
        self._clocks = None
        if self.counters_stay_on_device:
            dtypes = tuple(batch.states[0][key].dtype for key in self.program.counters)
            numbers = len(self.program.number_kinds)
            self._clocks = programs.clocks_variant(self._device, self.program.scalars, numbers, dtypes)
        self._kept: tuple[int, _Resident] | None = None

    def scalars(self, batch: Batch, numbers: list[GroupNumbers]) -> Scalars:
        return (Scalars if self.counters_stay_on_device else HostScalars)(self, batch, numbers)

    def sums(self, batch: Batch, scalars: Scalars, stage: int, scale_and_skip: ScaleAndSkip) -> Tensor:
        body, sums = self.program.body, scalars.sums
        if sums is None:
            sums = torch.empty((self._count, body.sum_count), dtype=torch.float64, device=self._device)
        self._launch(batch, Header(), scalars, scale_and_skip, (stage, sums))
        return sums[:, body.sums_in(stage).start : body.sums_in(stage).stop]

    def gradient_norm(self, batch: Batch) -> Tensor:
        norm = torch.empty((), dtype=torch.float64, device=self._device)
        self._launch(batch, Header(norm_address=norm.data_ptr()), None)
        return norm

    def can_apply(self, safeguards: Safeguards) -> bool:
        scaler = [x for x in (safeguards.grad_scale, safeguards.found_inf) if isinstance(x, Tensor)]
        # Only the clock program can unscale, or hold the counters back.
        if self.program.stage_count or (self._clocks is None and (scaler or safeguards.skip_nonfinite)):
            return False
        return all(
            layout.can_address(x, self._device) and x.dtype == torch.float32 and x.numel() == 1
            for x in scaler
        )

    def run(self, batch: Batch, scalars: Scalars, scale_and_skip: ScaleAndSkip) -> Tensor | None:
        if (safeguards := scale_and_skip.left_to_kernel) is None:
            return self._launch(batch, Header(), scalars, scale_and_skip)
        limit = safeguards.max_grad_norm
        header = Header(
            max_grad_norm=0.0 if limit is None or limit == math.inf else limit,
            skip_nonfinite=safeguards.skip_nonfinite,
            norm_address=_address(scale_and_skip.norm),
            skipped_steps_address=_address(safeguards.skipped_steps),
            grad_scale_address=_address(safeguards.grad_scale),
            found_inf_address=_address(safeguards.found_inf),
        )
        return self._launch(batch, header, scalars)

    def _launch(
        self,
        batch: Batch,
        header: Header,
        scalars: Scalars | None,
        scale_and_skip: ScaleAndSkip = NO_SCALE_OR_SKIP,
        sums: tuple[int, Tensor] | None = None,
    ) -> Tensor | None:
        """Upload the step's words and launch its programs.

        Without a table only the norm is computed, and with `sums` only those of that stage.
        """
        data = header.packed() + array("Q", batch.grad_addresses).tobytes()
        # Copies that the clock program will read. They have to outlive the allocations below.
        converted: list[Tensor] = []
        table_start = 0
        if isinstance(scalars, HostScalars):
            data += scalars.rows.tobytes()
            table_start = len(data) // layout.WORD
            data += scalars.values.tobytes()
        elif scalars is not None:
            data += layout.packed_numbers(
                scalars.numbers, self.program.has_tensor_settings, self._device, converted
            )

        with torch.cuda.device(self._device_index):
            stream = self._programs.current_stream(self._device)
            is_captured = devices.is_capturing(self._device)
            resident = self._resident(stream, is_captured)
            words = uploads.upload(data, self._device, is_captured)
            if header.norm_address:
                self._launch_norms(stream, resident, words)
            if scalars is None:
                return None
            if scale_and_skip is not NO_SCALE_OR_SKIP:
                _write_verdict(scale_and_skip, words)

            columns = words
            if self._clocks is not None:
                if not is_captured:
                    uploads.reserve.refill(
                        (len(self._rows.packed) + len(data)) * (1 + self.program.stage_count), self._device
                    )
                columns, programs = resident.scalars, -(-self._count // layout.CLOCKS_IN_PROGRAM)
                arguments = (
                    words if scalars.sums is None else scalars.sums,
                    self._count,
                    len(self.group_ids),
                    int(sums is None),
                )
                self._clocks.launch(stream, programs, resident.rows, words, columns, *arguments)
            tensors = resident.rows, resident.owners, words, columns
            if sums is not None:
                stage, body = sums[0], self.program.body
                variants = [self._programs.sums_variant(self._device, x, body, stage) for x in self._formats]
                self._launch_and_sum(stream, variants, tensors, table_start, sums[1], body.sums_in(stage))
            elif self.formats.track_norms:
                terms = range(len(Squares._fields))
                squares = words.new_empty((self._count, len(terms)), dtype=torch.float64)
                self._launch_and_sum(stream, self._updates, tensors, table_start, squares, terms)
                return squares
            else:
                for variant, (first, end) in zip(self._updates, self._blocks):
                    variant.launch(stream, end - first, *tensors, first, self._count, table_start)
        return None

    def _launch_and_sum(
        self,
        stream: int,
        variants: list[Any],
        tensors: tuple[Tensor, ...],
        table_start: int,
        sums: Tensor,
        terms: range,
    ) -> None:
        """Each launch's variant leaves its blocks' parts, which become these columns of `sums`."""
        rows, blocks = tensors[0], self._rows.blocks
        partials = rows.new_empty(len(terms) * blocks + 1)  # Even with no blocks, it needs an address.
        for variant, (first, end) in zip(variants, self._blocks):
            variant.launch(stream, end - first, *tensors, first, self._count, table_start, partials, blocks)
        arguments = rows, partials, sums, blocks, terms.start, len(terms), sums.shape[1]
        self._programs.totals_variant(self._device).launch(stream, self._count * len(terms), *arguments)

    def _launch_norms(self, stream: int, resident: _Resident, words: Tensor) -> None:
        starts, tensors = self._norm_starts, (resident.rows, resident.owners, words, resident.partials)
        for (dtype, blocks), start, stop in zip(self._rows.blocks_by_grad_dtype.items(), starts, starts[1:]):
            variant = self._programs.norm_variant(self._device, dtype)
            variant.launch(stream, stop - start, *tensors, *blocks, start, starts[-1])

    def _resident(self, stream: int, is_captured: bool) -> _Resident:
        """A stream gets tables of its own, because torch frees memory for reuse in the order of one stream.

        A graph may outlive this kernel. It gets scratch memory of its own, and the tables of an earlier eager
        step are then never freed. If there was none, each replay has to make them.
        """
        if self._kept is not None and is_captured:
            rows, owners, *_ = self._kept[1]
            uploads.keep_for_replays(rows, owners)
            return self._with_scratch(rows, owners)
        if self._kept is not None and self._kept[0] == stream:
            return self._kept[1]
        resident = self._with_scratch(*self._tables(is_captured))
        if not is_captured:
            self._kept = stream, resident
        return resident

    def _tables(self, is_captured: bool) -> tuple[Tensor, Tensor]:
        rows = uploads.upload(self._rows.packed, self._device, is_captured)
        # A billion parameters have a million blocks, so their owners are listed on the device.
        order, block_counts = rows[-self._count :].view(torch.int32).chunk(2)
        return rows, order.repeat_interleave(block_counts, output_size=self._rows.blocks)

    def _with_scratch(self, rows: Tensor, owners: Tensor) -> _Resident:
        table_words = self._count * self.program.body.width if self._clocks else 0
        return _Resident(rows, owners, rows.new_empty(2 * self._norm_starts[-1]), rows.new_empty(table_words))


def _address(value: object) -> int:
    return value.data_ptr() if isinstance(value, Tensor) else 0


def _write_verdict(scale_and_skip: ScaleAndSkip, words: Tensor) -> None:
    """For a verdict that tensor ops have reached, as they do across ranks or across kernels."""
    if isinstance(scale_and_skip.scale, Tensor):
        words.view(torch.float64)[HEADER_WORD["scale"]].copy_(scale_and_skip.scale.detach())
    if isinstance(scale_and_skip.skip, Tensor):
        words[HEADER_WORD["skip"]].copy_(scale_and_skip.skip)
