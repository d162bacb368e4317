"""The host's side of the GPU step: it makes the tables, and launches the programs."""

import math
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from adamite.kernels import devices, tables
from adamite.kernels.batch import Batch, Safeguards, Ticks, Verdict
from adamite.kernels.kernel import Kernel, Member, Run
from adamite.kernels.triton import layout, uploads
from adamite.kernels.triton.layout import HEADER_WORD, Header

_NO_VERDICT = Verdict()


class _Resident(NamedTuple):
    """The tables that stay on the device, and the programs' scratch memory."""

    rows: Tensor
    owners: Tensor
    partials: Tensor
    coefficients: Tensor


class Triton(Kernel):
    """Takes any mix of formats on one device. If its members have `counters`, it advances them itself."""

    def __init__(self, members: Sequence[Member], batch: Batch) -> None:
        from adamite.kernels.triton import programs

        self._programs, self._count = programs, len(members)
        self._device, self._device_index = batch.params[0].device, batch.params[0].get_device()
        self._rows = layout.Rows(members, batch)
        by_dtype = self._rows.blocks_by_grad_dtype
        # Even a dtype whose tensors are all empty gets a program, so that some program completes the norm.
        shares = [min(max(end - first, 1), layout.NORM_PROGRAMS) for first, end in by_dtype.values()]
        self._norm_starts = list(accumulate(shares, initial=0))
        self._updates = [
            (programs.update_variant(self._device, formats), blocks)
            for formats, blocks in self._rows.blocks_by_format.items()
            if blocks.first < blocks.end
        ]
        self._clocks = None
        if members[0].counters:
            dtypes = tuple(batch.states[0][key].dtype for key in members[0].counters)
            algorithm = batch.settings_of(0).options.state.algorithm
            self._clocks = programs.clocks_variant(self._device, algorithm, dtypes)
        self._kept: tuple[int, _Resident] | None = None

    def prepare(self, batch: Batch, ticks: Ticks) -> Run:
        return partial(self._launch, batch, Header(), ticks)

    def gradient_norm(self, batch: Batch) -> Tensor:
        norm = torch.empty((), dtype=torch.float64, device=self._device)
        self._launch(batch, Header(norm_address=norm.data_ptr()), None)
        return norm

    def with_safeguards(
        self, batch: Batch, ticks: Ticks, safeguards: Safeguards
    ) -> Callable[[], Tensor | None] | None:
        scaler = [x for x in (safeguards.grad_scale, safeguards.found_inf) if isinstance(x, Tensor)]
        # Only the clock program can unscale, or hold the counters back.
        if self._clocks is None and (scaler or safeguards.skip_nonfinite):
            return None
        for x in scaler:
            if not (layout.can_address(x, self._device) and x.dtype == torch.float32 and x.numel() == 1):
                return None
        return partial(self._run_with_safeguards, batch, ticks, safeguards)

    def _run_with_safeguards(self, batch: Batch, ticks: Ticks, safeguards: Safeguards) -> Tensor | None:
        norm = torch.empty((), dtype=torch.float64, device=self._device) if safeguards.need_norm() else None
        limit = safeguards.max_grad_norm
        header = Header(
            max_grad_norm=0.0 if limit is None or limit == math.inf else limit,
            skip_nonfinite=safeguards.skip_nonfinite,
            norm_address=_address(norm),
            skipped_steps_address=_address(safeguards.skipped_steps),
            grad_scale_address=_address(safeguards.grad_scale),
            found_inf_address=_address(safeguards.found_inf),
        )
        self._launch(batch, header, ticks)
        return norm

    def _launch(
        self, batch: Batch, header: Header, ticks: Ticks | None, verdict: Verdict = _NO_VERDICT
    ) -> None:
        """Upload the step's table and launch its programs. Without ticks, only the norm is computed."""
        data = header.packed() + array("Q", batch.grad_addresses).tobytes()
        # Copies that the clock program will read. They have to outlive the allocations below.
        converted: list[Tensor] = []
        table_start = 0
        if ticks is not None and self._clocks is not None:
            data += layout.packed_settings(batch.settings, self._device, converted)
        elif ticks is not None and not ticks.on_device:
            data += array("q", ticks.rows).tobytes()
            table_start = len(data) // layout.WORD
            data += ticks.table.tobytes()

        with torch.cuda.device(self._device_index):
            stream = self._programs.current_stream(self._device)
            is_captured = devices.is_capturing(self._device)
            resident = self._resident(stream, is_captured)
            words = uploads.upload(data, self._device, is_captured)
            if header.norm_address:
                self._launch_norms(stream, resident, words)
            if ticks is None:
                return
            if verdict is not _NO_VERDICT:
                _write_verdict(verdict, words)
            if ticks.on_device and not is_captured:
                uploads.reserve.refill(len(self._rows.packed) + len(data), self._device)

            table = words
            if self._clocks is not None:
                table, programs = resident.coefficients, -(-self._count // layout.CLOCKS_IN_PROGRAM)
                self._clocks.launch(
                    stream, programs, resident.rows, words, table, self._count, len(batch.settings)
                )
            elif ticks.on_device:
                table = tables.device_coefficients(ticks, _NO_VERDICT).view(torch.int64)
            for variant, (first, end) in self._updates:
                arguments = resident.rows, resident.owners, words, table, first, self._count, table_start
                variant.launch(stream, end - first, *arguments)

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
        table_words = self._count * len(tables.COEFFICIENT_COLUMNS) if self._clocks else 0
        return _Resident(rows, owners, rows.new_empty(2 * self._norm_starts[-1]), rows.new_empty(table_words))


def _address(value: object) -> int:
    return value.data_ptr() if isinstance(value, Tensor) else 0


def _write_verdict(verdict: Verdict, words: Tensor) -> None:
    """For a verdict that tensor ops have reached, as they do across ranks or across kernels."""
    if isinstance(verdict.scale, Tensor):
        words.view(torch.float64)[HEADER_WORD["scale"]].copy_(verdict.scale.detach())
    if isinstance(verdict.skip, Tensor):
        words[HEADER_WORD["skip"]].copy_(verdict.skip)
