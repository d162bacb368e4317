"""Changing attributes of other packages in a way that can be undone, without importing those packages."""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Hooks:
    """A set of changed attributes, and the import hook that makes the changes which have to wait."""

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._waiting: dict[str, Callable[[ModuleType], None]] = {}

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a class or a module until `remove` is called."""
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, value)

    def when_imported(self, callbacks: Mapping[str, Callable[[ModuleType], None]]) -> None:
        """Call each function with the module of that name, now or as soon as someone has imported it."""
        self._waiting = dict(callbacks)
        # The list is replaced and not edited, because another thread may be walking through it.
        sys.meta_path = [self, *sys.meta_path]
        for name in callbacks:
            if (module := sys.modules.get(name)) is not None:
                callbacks[name](module)

    def remove(self) -> None:
        self._waiting = {}
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        self._undo.close()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Find a module as the later finders do, and have its loader call us once it has run."""
        if name not in self._waiting:
            return None
        later = [x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                # The hooks may have been removed by now, and one loader may serve many modules.
                if module.__name__ == name and name in self._waiting:
                    self._waiting[name](module)

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec
