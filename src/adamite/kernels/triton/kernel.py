"""`Triton`: the host's side of the GPU step. It uploads the step's data, and launches the device code."""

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
from adamite.kernels.triton import abi, uploads
from adamite.kernels.triton.abi import HEADER_FORMAT, HEADER_WORD, Header
from adamite.maths.formats.element_update import Squares
from adamite.maths.tracing.groups import GroupNumbers

_NO_SAFEGUARDS_HEADER = Header()


class _Buffers(NamedTuple):
    """The device memory that is kept from step to step. `abi` describes the first two."""

    records: Tensor
    block_owners: Tensor
    # Scratch memory for the partial sums of `norm`, and for the rows of scalars that `clocks` writes.
    norm_sums: Tensor
    scalars: Tensor


class _Upload(NamedTuple):
    """One upload of step data, with all else that the launches after it need."""

    stream: int
    buffers: _Buffers
    step_data: Tensor
    # The word of `step_data` at which the rows of scalars start, or 0 if `clocks` computes them.
    scalars_start: int
    # Converted copies of the groups' tensors. Their memory must not be reused before `clocks` is launched.
    copies: list[Tensor]


class Triton(Kernel):
    """Updates all parameters of one device, in any mix of formats, with one upload and a few launches.

    A step launches `norm` if the safeguards need it, then `clocks` if the counters stay on the device, and
    then `update` once for each format.
    """

    name = "triton"
    takes_addresses = True

    @classmethod
    def obstacle(cls, param: Param, tensors: ParamTensors, counters: Mapping[str, Tensor]) -> str | None:
        return obstacles.to_raw_memory(param, tensors, counters) or obstacles.to_aligned_access(tensors)

    @classmethod
    def sharing_key(cls, param: Param, tensors: ParamTensors) -> bool:
        """Take all formats together, so that they share an upload and a launch of `clocks`."""
        return param.formats.track_norms

    def __init__(self, params: Sequence[Param], batch: Batch) -> None:
        from adamite.kernels.triton import device_code

        super().__init__(params, batch)
        self._device_code, self._count = device_code, len(params)
        self._device, self._device_index = batch.params[0].device, batch.params[0].get_device()
        self._records = records = abi.ParamRecords(params, batch, self)

        # `norm` is launched for each dtype of gradient. Even one whose tensors are all empty gets a program
        # instance, so that some instance always completes the norm.
        norm_grids = [
            min(max(end - first, 1), abi.MOST_NORM_INSTANCES)
            for first, end in records.blocks_by_grad_dtype.values()
        ]
        self._norm_starts = list(accumulate(norm_grids, initial=0))

        # These three lists have an item for each launch of `update`.
        grids = [(key, grid) for key, blocks in records.blocks_by_format.items() for grid in blocks.grids()]
        self._grid_formats, self._grids = [formats for formats, _ in grids], [grid for _, grid in grids]
        self._updates = [
            device_code.update_launcher(self._device, formats, self.program.body)
            for formats in self._grid_formats
        ]

        self._clocks: Any = None
        if self.counters_stay_on_device:
            dtypes = tuple(batch.states[0][key].dtype for key in self.program.counters)
            number_count = len(self.program.number_kinds)
            self._clocks = device_code.clocks_launcher(
                self._device, self.program.scalars, number_count, dtypes
            )

        # The buffers of the last eager step, and the stream that it ran on.
        self._kept_buffers: _Buffers | None = None
        self._kept_stream = 0

    def scalars(self, batch: Batch, numbers: list[GroupNumbers]) -> Scalars:
        return (Scalars if self.counters_stay_on_device else HostScalars)(self, batch, numbers)

    def can_apply(self, safeguards: Safeguards) -> bool:
        scaler_tensors = [x for x in (safeguards.grad_scale, safeguards.found_inf) if isinstance(x, Tensor)]
        # Only `clocks` can unscale, or keep the counters from advancing in a skipped step.
        if self.program.stage_count or (
            self._clocks is None and (scaler_tensors or safeguards.skip_nonfinite)
        ):
            return False
        return all(
            abi.can_address(tensor, self._device) and tensor.dtype == torch.float32 and tensor.numel() == 1
            for tensor in scaler_tensors
        )

    def gradient_norm(self, batch: Batch) -> Tensor:
        norm = torch.empty((), dtype=torch.float64, device=self._device)
        with torch.cuda.device(self._device_index):
            self._launch_norm(
                self._upload(batch, Header(norm_address=norm.data_ptr()), None, NO_SCALE_OR_SKIP)
            )
        return norm

    def sums(self, batch: Batch, scalars: Scalars, stage: int, scale_and_skip: ScaleAndSkip) -> Tensor:
        body, sums = self.program.body, scalars.sums
        columns = body.sums_in(stage)
        if sums is None:
            sums = torch.empty((self._count, body.sum_count), dtype=torch.float64, device=self._device)
        launchers = [
            self._device_code.sums_launcher(self._device, formats, body, stage)
            for formats in self._grid_formats
        ]
        with torch.cuda.device(self._device_index):
            upload = self._upload(batch, _NO_SAFEGUARDS_HEADER, scalars, scale_and_skip)
            if self._clocks is not None:
                self._launch_clocks(upload, scalars, advances=False)
            self._launch_and_total(upload, launchers, sums, columns)
        return sums[:, columns.start : columns.stop]

    def run(self, batch: Batch, scalars: Scalars, scale_and_skip: ScaleAndSkip) -> Tensor | None:
        header = _NO_SAFEGUARDS_HEADER
        if (safeguards := scale_and_skip.left_to_kernel) is not None:
            limit = safeguards.max_grad_norm
            header = Header(
                max_grad_norm=0.0 if limit is None or limit == math.inf else limit,
                skip_nonfinite=safeguards.skip_nonfinite,
                norm_address=_address_or_zero(scale_and_skip.norm),
                skipped_steps_address=_address_or_zero(safeguards.skipped_steps),
                grad_scale_address=_address_or_zero(safeguards.grad_scale),
                found_inf_address=_address_or_zero(safeguards.found_inf),
            )
        with torch.cuda.device(self._device_index):
            upload = self._upload(batch, header, scalars, scale_and_skip)
            if header.norm_address:
                self._launch_norm(upload)
            if self._clocks is not None:
                self._launch_clocks(upload, scalars, advances=True)
            if not self.formats.track_norms:
                self._launch_on_blocks(upload, self._updates)
                return None
            squares = upload.step_data.new_empty((self._count, len(Squares._fields)), dtype=torch.float64)
            self._launch_and_total(upload, self._updates, squares, range(len(Squares._fields)))
            return squares

    def _upload(
        self, batch: Batch, header: Header, scalars: Scalars | None, scale_and_skip: ScaleAndSkip
    ) -> _Upload:
        """Pack the step data as `abi` describes it, and send it to the device. The norm needs no scalars."""
        stream = self._device_code.current_stream(self._device)
        is_captured = devices.is_capturing(self._device)
        data = HEADER_FORMAT.pack(*header) + array("Q", batch.grad_addresses).tobytes()
        copies: list[Tensor] = []
        scalars_start = 0
        if isinstance(scalars, HostScalars):
            data += scalars.rows.tobytes()
            scalars_start = len(data) // abi.WORD
            data += scalars.values.tobytes()
        elif scalars is not None:
            data += abi.pack_numbers(scalars.numbers, self.program.has_tensor_settings, self._device, copies)
            if not is_captured:  # A later step may be captured, since the counters are on the device.
                step_bytes = (len(self._records.packed) + len(data)) * (1 + self.stages)
                uploads.reserve.refill(step_bytes, self._device)

        buffers = self._kept_buffers
        if buffers is None or is_captured or stream != self._kept_stream:
            buffers = self._new_buffers(stream, is_captured)
        step_data = uploads.upload(data, self._device, is_captured)

        # Tensor ops have decided the scale and the skip if the step spans several ranks or several kernels.
        if scale_and_skip is not NO_SCALE_OR_SKIP:
            if isinstance(scale_and_skip.scale, Tensor):
                step_data.view(torch.float64)[HEADER_WORD["scale"]].copy_(scale_and_skip.scale.detach())
            if isinstance(scale_and_skip.skip, Tensor):
                step_data[HEADER_WORD["skip"]].copy_(scale_and_skip.skip)
        return _Upload(stream, buffers, step_data, scalars_start, copies)

    def _new_buffers(self, stream: int, is_captured: bool) -> _Buffers:
        """Make the buffers for a first step, for a step on another stream, or for a graph capture.

        A stream needs buffers of its own, because torch reuses freed memory in the order of one stream.

        A graph may outlive this kernel. It gets scratch memory of its own, and shares the records of an
        earlier eager step, which are then never freed. If there was no such step, each replay uploads them.
        """
        if is_captured and self._kept_buffers is not None:
            records, block_owners = self._kept_buffers.records, self._kept_buffers.block_owners
            uploads.keep_for_replays(records, block_owners)
        else:
            records = uploads.upload(self._records.packed, self._device, is_captured)
            # A billion weights have a million blocks, so the list of their owners is built on the device.
            order, block_counts = records[-self._count :].view(torch.int32).chunk(2)
            block_owners = order.repeat_interleave(block_counts, output_size=self._records.block_count)
        norm_sums = records.new_empty(2 * self._norm_starts[-1])
        scalars = records.new_empty(self._count * self.program.body.width if self._clocks else 0)
        buffers = _Buffers(records, block_owners, norm_sums, scalars)
        if not is_captured:
            self._kept_buffers, self._kept_stream = buffers, stream
        return buffers

    def _launch_norm(self, upload: _Upload) -> None:
        buffers, starts = upload.buffers, self._norm_starts
        tensors = buffers.records, buffers.block_owners, upload.step_data, buffers.norm_sums
        for (dtype, blocks), start, stop in zip(
            self._records.blocks_by_grad_dtype.items(), starts, starts[1:]
        ):
            launcher = self._device_code.norm_launcher(self._device, dtype)
            launcher.launch(upload.stream, stop - start, *tensors, *blocks, start, starts[-1])

    def _launch_clocks(self, upload: _Upload, scalars: Scalars, advances: bool) -> None:
        # A program without sums never reads that argument, but it has to be some tensor.
        sums = upload.step_data if scalars.sums is None else scalars.sums
        tensors = upload.buffers.records, upload.step_data, upload.buffers.scalars, sums
        grid_size = -(-self._count // abi.CLOCKS_PER_INSTANCE)
        self._clocks.launch(
            upload.stream, grid_size, *tensors, self._count, len(self.group_ids), int(advances)
        )

    def _launch_on_blocks(self, upload: _Upload, launchers: list[Any], *more_arguments: object) -> None:
        """Launch a program instance for every block. `launchers` has a launcher for each of `_grids`."""
        stream, buffers, step_data, scalars_start, _ = upload
        scalars = step_data if self._clocks is None else buffers.scalars
        tensors = buffers.records, buffers.block_owners, step_data, scalars
        for launcher, (first, end) in zip(launchers, self._grids):
            launcher.launch(stream, end - first, *tensors, first, self._count, scalars_start, *more_arguments)

    def _launch_and_total(self, upload: _Upload, launchers: list[Any], sums: Tensor, columns: range) -> None:
        """Launch code that stores each block's partial sums, and total them into these columns of `sums`."""
        records, block_count = upload.buffers.records, self._records.block_count
        # The extra word gives the tensor an address even if there are no blocks.
        block_sums = records.new_empty(len(columns) * block_count + 1)
        self._launch_on_blocks(upload, launchers, block_sums, block_count)
        arguments = records, block_sums, sums, block_count, columns.start, len(columns), sums.shape[1]
        totals = self._device_code.totals_launcher(self._device)
        totals.launch(upload.stream, self._count * len(columns), *arguments)


def _address_or_zero(value: object) -> int:
    return value.data_ptr() if isinstance(value, Tensor) else 0
