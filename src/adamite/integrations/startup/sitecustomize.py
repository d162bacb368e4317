"""`adamite run` puts this folder on PYTHONPATH, so every Python that the command starts runs this file first.

That may be an old Python, or one without Adamite, and most never import torch. So this imports next to
nothing, and waits.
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


class PatchAfterImport:
    """A finder that lets the others find torch and Adamite, and patches once neither is half imported."""

    def __init__(self) -> None:
        self.importing = 0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in ("torch", "adamite"):
            return None
        later = [x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                self.importing += 1
                try:
                    execute(module)
                finally:
                    self.importing -= 1
                if not self.importing and self in sys.meta_path:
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
    """The watcher would do this too, but only after the shell's prompt, or the end of a container."""
    if os.environ.get("ADAMITE_RUN_PID") == str(os.getpid()):
        notice = os.environ.get("ADAMITE_RUN_NOTICES", "").split(os.pathsep)[0]
        try:
            with open(notice) as file:
                os.write(2, file.read().encode())
            os.unlink(notice)
        except OSError:
            pass


def run_the_users_own() -> None:
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    this = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # type: ignore[import-not-found, unused-ignore]  # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = this


if __name__ == "sitecustomize":
    atexit.register(show_notice)
    if "torch" in sys.modules:  # A .pth file has imported it.
        patch()
    else:
        sys.meta_path.insert(0, PatchAfterImport())
    run_the_users_own()
