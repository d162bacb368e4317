"""Importing llvmlite and compiling loops: at the first fused step and not before."""

import functools
import importlib
from typing import Any

import torch

from adamite.kernels import devices
from adamite.kernels.cpu import threads
from adamite.maths.formats.storage import Formats
from adamite.maths.tracing.program import KernelBody


class CompileError(RuntimeError):
    """From now on `obstacle` gives its cause, so a step that is routed again goes another way."""


# The cause, by the formats and the body that could not be compiled.
_failures: dict[tuple[Formats, KernelBody], str] = {}


@functools.cache
def _load() -> tuple[Any, str | None]:
    """The module of the loops, or what is missing and why."""
    needed = "torch's thread pool"
    try:
        threads.entry_point()
        needed = "llvmlite"
        return importlib.import_module("adamite.kernels.cpu.loops"), None
    except Exception as error:  # A missing or mismatched library shows itself in many ways.
        return None, f"needs {needed}, which could not be loaded ({type(error).__name__}: {error})"


@functools.cache
def address(loop: str, variant: Any, *arguments: Any) -> int:
    """The address of a function in `loops`, compiled for this `jobs.Variant`."""
    loops, _ = _load()
    try:
        return int(loops.compiler.compiled(functools.partial(getattr(loops, loop), variant, *arguments)))
    except RuntimeError as error:
        _failures[variant[:2]] = cause = f"could not be compiled ({error})"
        raise CompileError(cause) from None


def obstacle(formats: Formats, body: KernelBody, required: bool) -> str | None:
    """Why the fused kernel cannot run on this machine, if it cannot."""
    loops, failure = _load()
    if failure := failure or _failures.get((formats, body)):
        problem = f"Adamite's fused CPU kernel {failure}"
        if required:
            raise RuntimeError(f"fused=True cannot be honoured. {problem}")
        devices.warn_once(f"{problem}. Using tensor ops, which are slower.")
        return f"the fused kernel {failure.partition(' (')[0]}"
    if not loops.compiler.CONVERTS_FLOAT16 and torch.float16 in (formats.grad, *formats.stored.values()):
        return "this processor has no float16 conversion"
    return None
