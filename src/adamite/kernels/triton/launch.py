"""Uploading the tables and launching. Triton is imported only when a plan needs it."""

import importlib.util
import os
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from adamite.kernels import tables
from adamite.kernels.batch import Batch, Ticks, Verdict
from adamite.kernels.kernel import Kernel, Member, Run

# A captured graph copies its table from the same host memory on every replay, for as long as it lives.
_captured_uploads: list[Tensor] = []


def obstacle(device: str) -> str | None:
    if device != "cuda" and not (device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"):
        return f"the Triton kernel needs a CUDA device, not {device}"
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    return None


def upload(words: NDArray[np.int64], device: torch.device) -> Tensor:
    """Copy a table to the device without waiting, through buffers that no later step writes to.

    torch's allocators hand neither buffer out again before the work queued on it has run.
    """
    if device.type == "cpu":
        return torch.from_numpy(words)
    pinned = torch.empty(len(words), dtype=torch.int64, device="cpu", pin_memory=True)
    pinned.numpy()[:] = words
    if torch.cuda.is_current_stream_capturing():
        _captured_uploads.append(pinned)
    return pinned.to(device, non_blocking=True)


class Triton(Kernel):
    def __init__(self, members: Sequence[Member], batch: Batch) -> None:
        from adamite.kernels.triton import program

        self._device = batch.params[0].device
        addresses = np.reshape(tables.address_table(members, batch), (len(members), -1))
        block_ends = (-(-addresses[:, tables.SIZE] // program.BLOCK)).cumsum()
        self._fixed_words = np.concatenate([addresses.ravel(), block_ends])
        self._blocks = int(block_ends[-1])
        settings = program.constants(members[0].formats) | program.COMPILER_OPTIONS
        self._launch = partial(program.update[(self._blocks,)], count=len(members), **settings)
        if self._device.type == "cuda":
            # Compile now: a failure must not come after another kernel has written.
            with torch.cuda.device(self._device):
                program.warm_up(members[0].formats)

    def prepare(self, batch: Batch, ticks: Ticks) -> Run:
        return partial(self._run, batch, ticks)

    def _run(self, batch: Batch, ticks: Ticks, verdict: Verdict) -> None:
        if not self._blocks:
            return
        # The kernel multiplies in a scale on the device, so a table made on the host need not wait for it.
        scale = verdict.scale.to(self._device, torch.float64) if isinstance(verdict.scale, Tensor) else None
        columns = np.array([batch.grad_addresses, tables.coefficient_rows(ticks)], np.int64)
        words = np.concatenate([self._fixed_words, columns.ravel()])
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            if ticks.on_device:
                coefficients = tables.device_coefficients(ticks, Verdict(skip=verdict.skip))
                uploaded = upload(words, self._device)
            else:
                from_host = np.asarray(ticks.table).view(np.int64)
                uploaded = upload(np.concatenate([words, from_host]), self._device)
                coefficients = uploaded[len(words) :].view(torch.float64)
            self._launch(
                uploaded, coefficients, coefficients if scale is None else scale, int(scale is not None)
            )
