"""Importing numba, which is slow, and compiling loops: at the first fused step and not before."""

import functools
import importlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from adamite.kernels import devices
from adamite.kernels.cpu import threads
from adamite.kernels.cpu.jobs import Terms
from adamite.maths.storage import Formats

Result = TypeVar("Result")


def _uninterrupted(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` anywhere but on the main thread, which is the only one that Ctrl-C reaches.

    numba fills global registries while it is imported and at its first compile. Stopped half way, it
    stays broken for the rest of the process.
    """
    if threading.current_thread() is not threading.main_thread():
        return function(*arguments)
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@functools.cache
def _load() -> tuple[Any, tuple[str, str] | None]:
    """The module of the loops, or what is missing and why."""
    try:
        threads.entry_point()
    except (OSError, AttributeError) as error:
        return None, ("torch's thread pool", f"{type(error).__name__}: {error}")
    try:
        return _uninterrupted(importlib.import_module, "adamite.kernels.cpu.loops"), None
    except Exception as error:  # A mismatched NumPy or LLVM shows itself in many ways.
        return None, ("numba", f"{type(error).__name__}: {error}")


@functools.cache
def address(loop: str, formats: Formats, terms: Terms | None = None) -> int:
    """The address of a function in `loops`, compiled for these formats and terms."""
    module, _ = _load()
    return int(_uninterrupted(module.compiled, getattr(module, loop), formats, terms).address)


def obstacle(formats: Formats, required: bool) -> str | None:
    """Why the fused kernel cannot run on this machine, if it cannot."""
    module, failure = _load()
    if failure:
        needed, cause = failure
        problem = f"Adamite's fused CPU kernel needs {needed}, which could not be loaded ({cause})"
        if required:
            raise RuntimeError(f"fused=True cannot be honoured. {problem}")
        devices.warn_once(f"{problem}. Using tensor ops, which are slower.")
        return f"{needed} could not be loaded"
    if not module.CONVERTS_FLOAT16 and torch.float16 in (formats.grad, *formats.stored.values()):
        return "this processor has no float16 conversion"
    return None
