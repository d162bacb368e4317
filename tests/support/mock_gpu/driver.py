"""Triton's own CUDA driver, on `libcuda.c`. Call `install` before the programs are imported."""

import ctypes
import os
import random
import subprocess
import traceback
from functools import cache, wraps
from pathlib import Path
from typing import NamedTuple

from mock_gpu import ptx

HERE = Path(__file__).parent
# Too wide for 32 bits, so that a launcher that truncates it is caught.
STREAM = 0x7F12_3456_7890
FAULTS = {1: "a misaligned access", 2: "a barrier that not every thread reaches"}


class Launch(NamedTuple):
    name: str
    blocks: tuple[int, ...]
    stream: int
    arguments: list[int]


class LaunchConfig(ctypes.Structure):
    """The start of CUlaunchConfig."""

    _fields_ = (
        ("blocks", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
    )


def build(source, library, *flags):
    # C must not fuse what the PTX keeps apart, nor assume that signed integers stay in range.
    command = ["gcc", "-shared", "-fPIC", "-w", "-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing"]
    subprocess.run(
        [*command, f"-I{HERE}", "-xc", "-", "-lm", "-o", library, *flags], input=source.encode(), check=True
    )
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL if flags else ctypes.RTLD_LOCAL)


def reporting(function):
    """An exception cannot pass through C. It is printed, and Triton raises for the status."""

    @wraps(function)
    def call(*arguments):
        try:
            function(*arguments)
        except Exception:
            traceback.print_exc()
            return 1
        return 0

    return call


class Device:
    """An sm_90 whose memory is the host's. `launches` lists what has reached the driver."""

    def __init__(self, folder):
        self.launches, self._folder = [], Path(folder)
        # The name and PTX of each compiled kernel: by its cubin, and once it is loaded by its handle.
        self._compiled, self._loaded = {}, [None]
        self._order = random.Random(0)
        self._runner = cache(self._build_runner)

    def note_compiled(self, metadata, metadata_group, **_):
        files = {Path(name).suffix: Path(path) for name, path in metadata_group.items()}
        self._compiled[files[".cubin"].read_bytes()] = metadata["name"], files[".ptx"].read_text()

    def load(self, handle, cubin):
        # The driver is not told the image's length, so a candidate is read only as far as it agrees.
        agrees = ctypes.CDLL(None).memcmp
        image = next(
            x for x in self._compiled if not agrees(ctypes.c_void_p(cubin), x, ctypes.c_size_t(len(x)))
        )
        handle[0] = len(self._loaded)
        self._loaded.append(self._compiled[image])

    def launch(self, config, handle, pointers):
        (name, text), config = self._loaded[handle], config.contents
        sizes = enumerate(ptx.parameter_bytes(text))
        arguments = [int.from_bytes(ctypes.string_at(pointers[i], size), "little") for i, size in sizes]
        self.launches.append(Launch(name, tuple(config.blocks), config.stream, arguments))
        self.run(text, config.blocks[0], config.threads[0], arguments)

    def run(self, text, blocks, threads, arguments):
        """The blocks run in a shuffled order, as no kernel may count on one."""
        run_block, words = self._runner(text), (ctypes.c_uint64 * len(arguments))(*arguments)
        for block in self._order.sample(range(blocks), blocks):
            if fault := run_block(words, threads, block, blocks):
                raise RuntimeError(f"block {block} has {FAULTS[fault]}")

    def _build_runner(self, text):
        return build(ptx.to_c(text), self._folder / f"kernel{self._runner.cache_info().misses}.so").run_block


def install(folder):
    """From now on, Triton launches on the device that this returns. `folder` takes what is compiled."""
    folder, device = Path(folder), Device(folder)
    library = build((HERE / "libcuda.c").read_text(), folder / "libcuda.so.1", "-Wl,-soname,libcuda.so.1")
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    os.environ |= {
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_CACHE_DIR": str(folder),
        "TRITON_INTERPRET": "0",
    }

    pointer, pointers = ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
    # The device keeps these alive.
    device.callbacks = {
        "on_load": ctypes.CFUNCTYPE(ctypes.c_int, pointers, pointer)(reporting(device.load)),
        "on_launch": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(LaunchConfig), pointer, pointers)(
            reporting(device.launch)
        ),
    }
    for name, callback in device.callbacks.items():
        pointer.in_dll(library, name).value = ctypes.cast(callback, pointer).value

    import triton
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    # These three would ask torch.
    driver.get_current_device = lambda: 0
    driver.get_device_capability = lambda index: (9, 0)
    driver.get_current_stream = lambda index: STREAM
    triton.runtime.driver.set_active(driver)
    triton.knobs.compilation.listener = device.note_compiled
    return device
