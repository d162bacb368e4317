"""Using Adamite in programs that were not written for it: the patch, the launcher and callbacks."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Import a module of callbacks only when it is asked for, because it imports its framework."""
    if name not in ("lightning", "transformers"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
