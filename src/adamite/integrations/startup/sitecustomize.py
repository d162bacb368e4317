"""`adamite run` puts this folder on PYTHONPATH, so every Python that the command starts runs this file first.

The interpreter may be old or lack Adamite, and most processes never import torch. So this file imports almost
nothing, and applies the patch only once torch has been imported.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# The patch looks into these modules. Each may be the first to import torch, and is then only half done.
NEEDED_WHOLE = (
    "torch",
    "adamite",
    "bitsandbytes.optim",
    "lion_pytorch.lion_pytorch",
    "schedulefree.adamw_schedulefree",
    "transformers.optimization",
    "transformers.trainer_callback",
    "lightning.pytorch.strategies.strategy",
    "pytorch_lightning.strategies.strategy",
    "deepspeed.runtime.engine",
)


class PatchAfterImport:
    """An import hook that applies the patch once torch is imported and none of those is half imported."""

    def __init__(self) -> None:
        self.imports_in_progress, self.has_torch = 0, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in NEEDED_WHOLE:
            return None
        later_finders = [
            finder
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]
            if hasattr(finder, "find_spec")
        ]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later_finders)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                self.imports_in_progress += 1
                try:
                    execute(module)
                    self.has_torch |= name == "torch"
                finally:  # A script may go on after a package has imported torch and then failed.
                    self.imports_in_progress -= 1
                    if self.has_torch and not self.imports_in_progress and self in sys.meta_path:
                        sys.meta_path.remove(self)
                        patch()

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def patch() -> None:
    try:
        from adamite.integrations.patching import patch
    except ImportError as error:
        # The variable keeps this interpreter's workers from saying it again.
        if os.environ.get("ADAMITE_RUN_MISSING") != sys.executable:
            os.environ["ADAMITE_RUN_MISSING"] = sys.executable
            sys.stderr.write(f"adamite: {sys.executable} keeps torch's optimizers: {error}\n")
    else:
        patch()


def show_notice() -> None:
    """Print the notice at exit. The watcher would be too late for a shell's prompt or a container's end."""
    if os.environ.get("ADAMITE_RUN_PID") == str(os.getpid()):
        notice = os.environ.get("ADAMITE_RUN_NOTICE", "")
        try:
            with open(notice) as file:
                os.write(2, file.read().encode())
            os.unlink(notice)
        except OSError:
            pass


def run_users_sitecustomize() -> None:
    """Import the `sitecustomize` that this file hides, if there is one."""
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    this_module = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found, unused-ignore]  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = this_module


if __name__ == "sitecustomize":
    atexit.register(show_notice)
    if "torch" in sys.modules:  # A .pth file has imported it.
        patch()
    else:
        sys.meta_path.insert(0, PatchAfterImport())
    run_users_sitecustomize()
