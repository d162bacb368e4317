"""Other packages' optimizers."""

import functools
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType


@functools.cache
def timms(name):
    """Importing timm itself would need torchvision, which its optimizers do not."""
    folder = Path(find_spec("timm").origin).parent
    for package, path in (("timm", folder), ("timm.optim", folder / "optim")):
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(path)]
    try:
        return getattr(import_module(f"timm.optim.{name.lower().removesuffix('legacy')}"), name)
    finally:
        for module in [module for module in sys.modules if module.partition(".")[0] == "timm"]:
            del sys.modules[module]
