"""`offload_state`: optimizer state in pinned host memory, which the GPU reads and writes directly.

No step copies anything. The Triton kernel is simply given host addresses, so offloading comes down to three
calls: routing and allocation ask whether it `applies`, state is allocated by `zeros_like`, and any code that
touches state on the host first calls `wait_for`.

torch's pinned allocator rounds each block up to a power of two, and would hand a dropped one out again while
a queued step still uses it. So the memory is mapped and pinned here, and released only after a wait.
"""

import ctypes
import mmap
import os
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import ClassVar

import torch
from torch import Tensor

from adamite.kernels import devices, memory
from adamite.kernels.batch import Options

# The types of device that can reach the host's memory. ROCm's are called "cuda" too.
DEVICES = {"cuda"}

# Memory is pinned in whole pages. A tensor smaller than this shares a region with others, so that the
# unused end of a region is always less than a tenth of it.
_SMALL_BYTES = 12 * mmap.PAGESIZE
_SHARED_REGION_BYTES = 12 * _SMALL_BYTES
# The Triton kernel needs this alignment for its widest loads.
_ALIGNMENT = 16
# The flags cudaHostRegisterPortable and cudaHostRegisterMapped.
_PORTABLE_AND_MAPPED = 0x01 | 0x02


def applies(param: Tensor, options: Options) -> bool:
    """Tell whether a parameter's state is to be offloaded. There is no need if it is on the CPU or empty."""
    return options.offload_state and (not param.is_cpu or "cpu" in DEVICES) and param.numel() > 0


def obstacle(param: Tensor) -> str | None:
    """Say why this parameter's state cannot be offloaded, or return None if it can."""
    if type(param) not in memory.PLAIN_TYPES:
        name = type(param).__name__
        hint = "; give fully_shard its own CPUOffloadPolicy" if name == "DTensor" else ""
        return f"offload_state=True does not support a {name}{hint}"
    if param.device.type not in DEVICES:
        return f"offload_state=True needs a CUDA device, not {param.device.type}"
    return None


def pin(address: int, size: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        _check(int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE_AND_MAPPED)), device)


def unpin(address: int, device: torch.device) -> None:
    with torch.cuda.device(device):
        _check(int(torch.cuda.cudart().cudaHostUnregister(address)), device)


def _check(status: int, device: torch.device) -> None:
    """Raise if a call of the CUDA runtime has failed."""
    if status:
        # CUDA keeps an error until it is asked for, and the user's next kernel would raise it. torch has no
        # call that only asks, but does so after each launch.
        with suppress(RuntimeError):
            torch.ones(1, device=device)
        torch.cuda.check_error(status)


def synchronize(device: torch.device) -> None:
    """Wait for all of the device's streams, since a step may have been queued on any, or by a graph."""
    torch.cuda.synchronize(device)


class Region(mmap.mmap):
    """Pinned pages for one device. The tensors that are cut from a region keep it alive."""

    # How many regions have been released. After a release, ordinary memory may turn up at the same address.
    releases: ClassVar[int] = 0
    # The id of the process that has pinned it.
    _pinned_by: int | None = None

    def __new__(cls, size: int, device: torch.device) -> "Region":
        return super().__new__(cls, -1, _round_up(size, mmap.PAGESIZE))

    def __init__(self, size: int, device: torch.device) -> None:
        self.device, self.used = device, 0
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self))
        try:
            pin(self.address, len(self), device)
        except torch.cuda.CudaError as error:  # CUDA's own message would suggest that the GPU is full.
            raise ValueError(
                f"offload_state=True could not pin {size:,} bytes of host memory: {error}"
            ) from None
        self._pinned_by = os.getpid()

    def cut(self, count: int, dtype: torch.dtype) -> Tensor:
        """Allocate a flat tensor of zeros. Its storage has just its size, so saving it saves nothing else."""
        tensor = torch.frombuffer(self, dtype=dtype, count=count, offset=self.used)
        self.used += _round_up(tensor.nbytes, _ALIGNMENT)
        _regions[tensor.data_ptr()] = self
        return tensor

    def __del__(self) -> None:
        # A forked data loader must not touch the device, and a process that is ending need not.
        if sys.is_finalizing() or self._pinned_by != os.getpid():
            return
        if devices.is_capturing(self.device):  # A wait would ruin the capture.
            _never_released.append(self)
            return
        Region.releases += 1
        try:
            synchronize(self.device)
        finally:  # The pages are about to be unmapped, even after Ctrl-C.
            unpin(self.address, self.device)


# The region of each offloaded tensor, by the tensor's address.
_regions: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()
# For each device, the region that small tensors are being cut from.
_shared: weakref.WeakValueDictionary[torch.device, Region] = weakref.WeakValueDictionary()
# Regions that were dropped during a graph capture. They stay pinned until the process ends.
_never_released: list[Region] = []


def zeros_like(param: Tensor, dtype: torch.dtype) -> Tensor:
    """Allocate zeros in pinned host memory, with the strides that `torch.zeros_like` would give."""
    if problem := obstacle(param):
        raise ValueError(problem)
    device, size = param.device, param.numel() * dtype.itemsize
    if devices.is_capturing(device):
        raise ValueError("offload_state=True cannot pin memory during a graph capture; take one step first")
    if size >= _SMALL_BYTES:
        region = Region(size, device)
    elif (shared := _shared.get(device)) is not None and shared.used + size <= len(shared):
        region = shared
    else:
        region = _shared[device] = Region(_SHARED_REGION_BYTES, device)
    strides = torch.empty_like(param, device="meta").stride()
    return region.cut(param.numel(), dtype).as_strided(param.shape, strides).detach()


def device_of(value: object) -> torch.device | None:
    """Return the device for which a tensor was offloaded, or None if `value` is no offloaded tensor."""
    if not (_regions and isinstance(value, Tensor) and value.is_cpu and memory.span(value)):
        return None
    region = _regions.get(value.untyped_storage().data_ptr())
    return None if region is None else region.device


def wait_for(values: Iterable[object]) -> None:
    """Let queued steps finish if any of these values is offloaded, so that the host can touch them."""
    if _regions:
        for device in filter(None, set(map(device_of, values))):
            synchronize(device)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
