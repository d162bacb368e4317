"""Compiles and caches the CPU loops. llvmlite is imported here, at the first fused step and not before."""

import functools
import importlib
from typing import Any

import torch

from adamite.kernels import devices
from adamite.kernels.cpu import threads
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.program import KernelBody


class CompileError(RuntimeError):
    """A loop failed to compile. `obstacle` now reports the cause, so routing will choose another kernel."""


# The cause of each failure to compile, by formats and body.
_failures: dict[tuple[Formats, KernelBody], str] = {}


@functools.cache
def _load() -> tuple[Any, str | None]:
    """Return the module `outer_loops` and None, or else None and a description of what failed to load."""
    needed = "torch's thread pool"
    try:
        threads.entry_point()
        needed = "llvmlite"
        return importlib.import_module("adamite.kernels.cpu.outer_loops"), None
    except Exception as error:  # A missing or mismatched library shows itself in many ways.
        return None, f"needs {needed}, which could not be loaded ({type(error).__name__}: {error})"


@functools.cache
def address(name: str, spec: Any, *arguments: Any) -> int:
    """Compile the loop that the function `name` of `outer_loops` emits, and return its address.

    `spec` is an `abi.LoopSpec`, or else a tuple of what little the loop depends on.
    """
    outer_loops, _ = _load()
    emit = functools.partial(getattr(outer_loops, name), spec, *arguments)
    try:
        return int(outer_loops.compiler.compile_loop(emit))
    except RuntimeError as error:
        _failures[spec[:2]] = cause = f"could not be compiled ({error})"
        raise CompileError(cause) from None


def obstacle(formats: Formats, body: KernelBody, required: bool) -> str | None:
    """Say why the fused kernel cannot run on this machine, or return None if it can.

    A failure to load or to compile warns once. If the kernel is `required`, it raises instead.
    """
    outer_loops, failure = _load()
    if failure := failure or _failures.get((formats, body)):
        problem = f"Adamite's fused CPU kernel {failure}"
        if required:
            raise RuntimeError(f"fused=True cannot be honoured. {problem}")
        devices.warn_once(f"{problem}. Using tensor ops, which are slower.")
        return f"the fused kernel {failure.partition(' (')[0]}"
    has_float16 = torch.float16 in (formats.grad, *formats.stored.values())
    if has_float16 and not outer_loops.compiler.CONVERTS_FLOAT16:
        return "this processor has no float16 conversion"
    return None
